"""What made a set of features."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from reelqa.common.errors import ReelError
from reelqa.common.files import check_format, json_digest, read_json

from .migration import upgraded_spec

FORMAT = 3  # of specs, shards, manifests and runs
DECODING = 2  # rises with a change to decoding that concerns only some videos; decode/revisions.py says which
KIND_NAME = r"[a-z][a-z0-9_]+"  # no hyphen, since one follows it in an id, and no single letter, which --inputs has
BUILT_IN_KINDS = ("clip", "i3d", "boxes")  # for messages and names; the cache holds any kind
MAIN_SETTINGS = ("frames", "stride", "backend")  # that are always shown
LOW_PRECISIONS = ("fp8", "int8")  # each has feature sets of its own
LOOSE = "loose"  # a cache within the cache, for the features of `predict --videos`
RUN_RECORD = "run.json"


@dataclass(frozen=True, kw_only=True)
class FeatureSpec:
    """`settings` holds, as JSON values, all that decides the features: backbone, weights' hash, sampling,
    preprocessing, precision class and the kind's revision. Different settings never share a folder.
    """

    kind: str
    dim: int
    settings: dict[str, Any]
    origin: str = ""  # the name or path that finds the weights; the same weights from elsewhere are the same set
    per_person: bool = False  # its rows are of a clip's people, and not of its frames

    @classmethod
    def from_stored(cls, record: dict[str, Any]) -> Self:
        return cls(**upgraded_spec(record))

    @cached_property
    def id(self) -> str:
        return f"{self.kind}-{json_digest([self.kind, self.dim, self.settings])[:12]}"

    @property
    def imported(self) -> bool:
        return bool(self.settings.get("imported"))

    def described(self, settings: Mapping[str, Any]) -> str:
        marks = [self.origin, f"{self.dim}-d", "imported" if self.imported else ""]
        marks += [f"{name} {value}" for name, value in settings.items()]
        return f"{self.id} ({', '.join(filter(None, marks))})"

    def __str__(self) -> str:
        return self.described(
            {name: self.settings[name] for name in (*MAIN_SETTINGS, "precision") if name in self.settings}
        )


def read_run_record(folder: Path) -> dict[str, Any]:
    """A run's record as it was stored, with its features as specs. Both stages need those."""
    if not os.path.isfile(file := folder / RUN_RECORD):
        raise ReelError(f"{folder} is not a run: it has no {RUN_RECORD}. `reelqa train` prints its run's folder.")
    record = read_json(file)
    check_format(record.get("format"), FORMAT, file)
    return record | {"features": [FeatureSpec.from_stored(spec) for spec in record["features"]]}
