"""What made a set of features."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from reelqa.common.files import json_digest

FORMAT = 2  # of specs, shards and manifests
DECODING = 2  # rises with a change to decoding that concerns only some videos; extract/revisions.py says which
KINDS = ("clip", "i3d", "boxes")


@dataclass(frozen=True, kw_only=True)
class FeatureSpec:
    """`settings` holds, as JSON values, all that decides the features: backbone, weights' hash, sampling,
    preprocessing, precision class and the code's revision. Different settings never share a folder.
    """

    kind: str
    dim: int
    settings: dict[str, Any]
    origin: str = ""  # the name or path that finds the weights; the same weights from elsewhere are the same set

    @cached_property
    def id(self) -> str:
        return f"{self.kind}-{json_digest([self.kind, self.dim, self.settings])[:12]}"

    @property
    def imported(self) -> bool:
        return bool(self.settings.get("imported"))

    def __str__(self) -> str:
        marks = [self.origin, f"{self.dim}-d", "imported" if self.imported else ""]
        marks += [f"{name} {self.settings[name]}" for name in ("precision", "stride") if name in self.settings]
        return f"{self.id} ({', '.join(filter(None, marks))})"
