"""What a run remembers of the data that it learned from, so that a score can say how much of it is not new."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from ..common.files import read_json, write_json
from .corpus import Corpus

FILE = "training_set.json"


@dataclass(frozen=True, kw_only=True)
class TrainingSet:
    train_videos: list[str]  # see `Corpus.fingerprints`
    val_videos: list[str]  # they chose the epoch and fitted the calibration

    @classmethod
    def of(cls, corpus: Corpus) -> Self:
        def videos(split: str) -> list[str]:
            return sorted({video for question in corpus.usable(split) for video in corpus.fingerprints(question)})

        return cls(train_videos=videos("train"), val_videos=videos("val"))

    def save(self, run: Path) -> None:
        write_json(run / FILE, asdict(self))

    @classmethod
    def load(cls, run: Path) -> Self | None:
        """None for a run of format 1, which does not know."""
        return cls(**read_json(run / FILE)) if (run / FILE).exists() else None
