"""What a run remembers of the data that it learned from, so that a score can say how much of it is not new."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from reelqa.common.files import read_json, write_json
from reelqa.common.records import Question

from .corpus import Corpus
from .vocabulary import count_answers

FILE = "training_set.json"


@dataclass(frozen=True, kw_only=True)
class TrainingSet:
    train_videos: list[str]  # see `Corpus.fingerprints`
    val_videos: list[str]  # they chose the epoch and fitted the calibration
    content_digest: str  # see `Corpus.content_digest`
    commonest_answer: str
    commonest_by_type: dict[str, str]

    @classmethod
    def of(cls, corpus: Corpus) -> Self:
        def videos(split: str) -> list[str]:
            return sorted({video for question in corpus.usable(split) for video in corpus.fingerprints(question)})

        questions = corpus.usable("train")
        by_type = defaultdict(list)
        for question in questions:
            by_type[question.type].append(question)
        return cls(
            train_videos=videos("train"),
            val_videos=videos("val"),
            content_digest=corpus.content_digest(),
            commonest_answer=_commonest(questions),
            commonest_by_type={kind: _commonest(group) for kind, group in by_type.items()},
        )

    def guesses(self, questions: Sequence[Question]) -> dict[str, list[str]]:
        """Each baseline's answers: what one says with neither video nor model."""
        if not self.commonest_answer:
            return {}
        by_type = [self.commonest_by_type.get(question.type, self.commonest_answer) for question in questions]
        return {"commonest answer": [self.commonest_answer] * len(questions), "commonest answer of the type": by_type}

    def save(self, run: Path) -> None:
        write_json(run / FILE, asdict(self))

    @classmethod
    def load(cls, run: Path) -> Self | None:
        """None for a run of format 1, which does not know."""
        return cls(**read_json(run / FILE)) if (run / FILE).exists() else None


def _commonest(questions: Sequence[Question]) -> str:
    return next(iter(count_answers(questions, 1)), "")
