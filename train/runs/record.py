"""A run: the folder with a model's settings, vocabulary, tokenizer, feature specs, weights and scores."""

import shlex
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from reelqa.cache import FeatureSpec
from reelqa.cache.spec import FORMAT, RUN_RECORD, read_run_record
from reelqa.common.device import pick_device
from reelqa.common.errors import ReelError
from reelqa.common.files import json_digest, write_json
from reelqa.common.plugins import plugin_options
from reelqa.common.records import Question
from reelqa.train.engine.weights import WEIGHTS, load_tensors, set_weights
from reelqa.train.heads import HEADS, Head
from reelqa.train.migration import upgraded_record

from .frozen import load_frozen
from .plugin_head import agrees, witness


@dataclass(frozen=True, kw_only=True)
class Run:
    folder: Path
    head: str  # its name in HEADS
    recipe: str
    settings: dict[str, Any]
    features: list[FeatureSpec]
    dataset: str  # NAME@FOLDER_ID
    questions_digest: str
    data_digest: str
    skip_missing: bool
    head_source: str | None = None  # for a plug-in, the hash of its code
    further_datasets: dict[str, str] = field(default_factory=dict)  # each with its `questions_digest`
    forms: list[str] = field(default_factory=lambda: ["open"])  # of its training questions
    folds: int = 0
    began_from: dict[str, str] | None = None  # the "folder" and "model_digest" of the run whose weights it took
    # These are set when training has finished:
    history: list[dict[str, Any]] | None = None
    calibration: list[float] | None = None  # for open-ended questions
    other_calibrations: dict[str, list[float]] = field(default_factory=dict)  # by form
    frozen: str | None = None  # the hash of its file of frozen weights, if it has one
    witness: list[float] | None = None  # for a plug-in, what it answered about a made-up video
    scored_digest: str | None = field(default=None, compare=False)  # its `model_digest` in an earlier format

    @classmethod
    def open(cls, folder: Path | str | Run, finished: bool = True) -> Run:
        if isinstance(folder, Run):
            return folder
        run = cls(folder=Path(folder), **upgraded_record(read_run_record(Path(folder))))
        if finished and run.history is None:
            command = shlex.join(["reelqa", "train", "--resume", "--out", str(folder), *plugin_options()])
            raise ReelError(f"{folder} has not finished training. Continue with `{command}`.")
        return run

    def __fspath__(self) -> str:
        return str(self.folder)

    def save(self, **changes: Any) -> Run:
        run = replace(self, **changes, scored_digest=None)
        record = {name: value for name, value in asdict(run).items() if name not in ("folder", "scored_digest")}
        write_json(run.folder / RUN_RECORD, {"format": FORMAT, **record})
        return run

    @property
    def model_digest(self) -> str:
        """Changes when the run trains further."""
        return self.scored_digest or json_digest([self.settings, self.history, self.calibration])

    @property
    def datasets(self) -> dict[str, str]:
        """All that it was trained on, each with the digest of its training questions."""
        return {self.dataset: self.questions_digest} | self.further_datasets

    def calibration_of(self, form: str) -> list[float] | None:
        return self.calibration if form == "open" else self.other_calibrations.get(form)

    def as_asked(self, question: Question) -> Question:
        """A new question to a run that has learned only to count asks for a count."""
        return question._replace(is_count=True) if self.forms == ["count"] else question

    @property
    def specs(self) -> dict[str, FeatureSpec]:
        return {spec.kind: spec for spec in self.features}

    @property
    def head_class(self) -> type[Head]:
        return HEADS.find(self.head, needed_by=self.folder)

    @property
    def config(self) -> Any:
        recipes = self.head_class.recipes
        if self.recipe not in recipes:
            raise ReelError(f"{self.folder} has the recipe {self.recipe!r}, which the head {self.head} no longer has")
        try:
            return recipes[self.recipe].updated({**recipes[self.recipe].earlier_values, **self.settings})
        except ReelError as error:
            raise ReelError(f"{self.folder} does not fit the head {self.head} as it is now: {error}") from error

    def decoding(self, asked: str | None) -> str | None:
        """The one that was asked for, or the head's default. None for a head that has no choice."""
        decodings = self.head_class.decodings
        if asked and not decodings:
            raise ReelError(
                f"--decoding is for runs that write their answers, and {self.folder} has a {self.head} head"
            )
        if asked and asked not in decodings:
            raise ReelError(f"unknown decoding {asked!r}: use {', '.join(decodings)}")
        return asked or next(iter(decodings), None)

    def with_weights(self, weights: Mapping[str, str]) -> Run:
        """The same run, looking for some kinds' backbones under other names or paths."""
        if unused := sorted(weights.keys() - self.specs.keys()):
            raise ReelError(f"weights were given for {', '.join(unused)} features, which {self.folder} does not use")
        features = [replace(spec, origin=str(weights.get(spec.kind, spec.origin))) for spec in self.features]
        return replace(self, features=features)

    def load(self, device: str = "auto", **changes: Any) -> Head:
        """The trained head, with any settings changed. It needs no download of its language model."""
        config = self.config.updated(changes)
        frozen = load_frozen(self.folder, self.frozen) if self.frozen else {}
        weights = frozen | load_tensors(self.folder / WEIGHTS)
        head = self.head_class.restore(config, self.folder, self.specs)
        misfit = f"{self.folder} does not fit the head {self.head} as it is now"
        set_weights(head, weights, misfit)
        if self.frozen:
            head.note_frozen(self.frozen)
        if self.witness and not changes and not agrees(witness(head.eval(), self.features), self.witness):
            raise ReelError(
                f"{misfit}: with the same weights, it answers otherwise than when it was trained. "
                "Give the plug-in as it was then, or train a new run."
            )
        return head.to(pick_device(device)).eval()
