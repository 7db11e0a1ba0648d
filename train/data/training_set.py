"""What a run remembers of the data that it learned from, so that a score can say how much of it is not new."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Self

from reelqa.common.files import read_json, write_json
from reelqa.common.grouping import grouped
from reelqa.common.records import Question

from .training_data import TrainingData
from .vocabulary import count_answers

FILE = "training_set.json"


@dataclass(frozen=True, kw_only=True)
class TrainingSet:
    train_videos: list[str]  # see `Corpus.fingerprints`
    val_videos: list[str]  # they chose the epoch and fitted the calibration
    content_digest: str  # see `Corpus.content_digest`
    commonest_answer: str
    commonest_by_type: dict[str, str]
    mean_count: float | None = None  # of the answers to questions of the form "count"
    spellings: dict[str, str] = field(default_factory=dict)  # as in `Dataset`
    # Those that the run had met before it began, if it began from another. None where that one has no record.
    earlier_train_videos: list[str] | None = field(default_factory=list)
    earlier_val_videos: list[str] = field(default_factory=list)

    @classmethod
    def of_answers(cls, questions: Sequence[Question]) -> Self:
        """Only what baselines go by."""
        questions = [question for question in questions if not question.options]
        by_type = grouped((question.type, question) for question in questions)
        counts = [int(question.answer or 0) for question in questions if question.is_count]
        return cls(
            train_videos=[],
            val_videos=[],
            content_digest="",
            commonest_answer=_commonest(questions),
            commonest_by_type={kind: _commonest(group) for kind, group in by_type.items()},
            mean_count=fmean(counts) if counts else None,
        )

    @classmethod
    def of(cls, data: TrainingData) -> Self:
        return replace(
            cls.of_answers([question for part in data.parts for question in part.train]),
            train_videos=sorted(
                {mark for corpus, train, _ in data.parts for q in train for mark in corpus.fingerprints(q)}
            ),
            val_videos=sorted({mark for corpus, _, val in data.parts for q in val for mark in corpus.fingerprints(q)}),
            content_digest=data.content_digest(),
            spellings={key: text for part in data.parts for key, text in part.corpus.dataset.spellings.items()},
        )

    def after(self, earlier: TrainingSet | None) -> Self:
        """For a run that begins from one that learned from `earlier`."""
        if earlier is None or earlier.earlier_train_videos is None:
            return replace(self, earlier_train_videos=None)
        return replace(
            self,
            earlier_train_videos=sorted({*earlier.train_videos, *earlier.earlier_train_videos}),
            earlier_val_videos=sorted({*earlier.val_videos, *earlier.earlier_val_videos}),
            spellings=earlier.spellings | self.spellings,
        )

    def save(self, run: Path) -> None:
        write_json(run / FILE, asdict(self))

    @classmethod
    def load(cls, run: Path) -> Self | None:
        """None for a run of format 1, which does not know."""
        return cls(**read_json(run / FILE)) if (run / FILE).exists() else None


def _commonest(questions: Sequence[Question]) -> str:
    return next(iter(count_answers(questions, 1)), "")
