"""A run: the folder with a model's settings, vocabulary, tokenizer, feature specs, weights and scores."""

import shlex
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from reelqa.cache import FeatureSpec
from reelqa.common.device import pick_device
from reelqa.common.errors import ReelError
from reelqa.common.files import check_format, read_json, write_json
from reelqa.train.engine.loop import WEIGHTS
from reelqa.train.engine.weights import load_tensors
from reelqa.train.heads import HEADS
from reelqa.train.heads.base import Head

from .migration import settings_of_format_1

FORMAT = 2
RECORD = "run.json"


@dataclass(frozen=True, kw_only=True)
class Run:
    folder: Path
    head: str
    recipe: str
    settings: dict[str, Any]
    features: list[FeatureSpec]
    dataset: str  # NAME@FOLDER_ID
    questions_digest: str
    data_digest: str
    skip_missing: bool
    history: list[dict[str, Any]] | None = None  # this and the calibration are set when training has finished
    calibration: list[float] | None = None

    @classmethod
    def open(cls, folder: "Path | str | Run", finished: bool = True) -> "Run":
        if isinstance(folder, Run):
            return folder
        folder = Path(folder)
        if not (folder / RECORD).is_file():
            raise ReelError(f"{folder} is not a run: it has no {RECORD}. `reelqa train` prints its run's folder.")
        record = read_json(folder / RECORD)
        check_format(version := record.pop("format", None), FORMAT, folder / RECORD)
        if version == 1:
            record["settings"] = settings_of_format_1(record)
        run = cls(folder=folder, **record | {"features": [FeatureSpec(**spec) for spec in record["features"]]})
        if finished and run.history is None:
            command = f"reelqa train --resume --out {shlex.quote(str(folder))}"
            raise ReelError(f"{folder} has not finished training. Continue with `{command}`.")
        return run

    def save(self, **changes: Any) -> "Run":
        run = replace(self, **changes)
        record = asdict(run)
        write_json(record.pop("folder") / RECORD, {"format": FORMAT, **record})
        return run

    @property
    def specs(self) -> dict[str, FeatureSpec]:
        return {spec.kind: spec for spec in self.features}

    def with_weights(self, weights: Mapping[str, str]) -> "Run":
        """The same run, looking for some kinds' backbones under other names or paths."""
        if unused := sorted(weights.keys() - self.specs.keys()):
            raise ReelError(f"weights were given for {', '.join(unused)} features, which {self.folder} does not use")
        features = [replace(spec, origin=str(weights.get(spec.kind, spec.origin))) for spec in self.features]
        return replace(self, features=features)

    def load(self, device: str = "auto", **changes: Any) -> Head:
        """The trained head, with any settings changed. It needs no download of its language model."""
        kind = HEADS[self.head]
        weights = load_tensors(self.folder / WEIGHTS)
        head = kind.restore(kind.recipes[self.recipe].updated(self.settings | changes), self.folder, self.specs)
        head.load_state_dict(weights)
        return head.to(pick_device(device)).eval()
