"""Scoring a head on val after each epoch: what the best epoch is chosen by, and what calibrates it."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from statistics import fmean
from typing import Any, NamedTuple

from reelqa.common.records import Question
from reelqa.common.signals import Stopped, StopRequest
from reelqa.train.data.training_data import TrainingData
from reelqa.train.heads.answering import answer
from reelqa.train.heads.base import Head
from reelqa.train.parallel import shared_map, stop_if_asked

from .calibration import Calibration
from .counts import squared_error


class Guess(NamedTuple):
    """What is kept of a prediction."""

    answer: str
    probability: float
    shortened: bool


class Validation:
    def __init__(self, head: Head, data: TrainingData, request: StopRequest) -> None:
        self._head, self._request, self._sets = head, request, data.val
        self._videos = head.config.visible(data.videos)
        self.questions = [question for questions in data.val for question in questions]
        self.guesses: dict[int, list[Guess]] = {}  # by epoch

    def __call__(self, epoch: int) -> float:
        self.guesses[epoch] = guesses = shared_map(self._answer, self.questions)
        stop_if_asked(self._request)
        remaining = iter(guesses)
        return val_score(type(self._head), [[(q, next(remaining)) for q in questions] for questions in self._sets])

    def _answer(self, share: Sequence[Question]) -> list[Any]:
        with suppress(Stopped), self._request.at_once():
            made = answer(self._head, share, self._videos, next(iter(self._head.decodings), None))
            return [Guess(p.answer, p.candidates[0].probability, p.shortened) for p in made]
        return [None] * len(share)  # the other ranks are waiting for something


def val_score(head: type[Head], sets: Sequence[Sequence[tuple[Question, Guess]]]) -> float:
    """In percent, or for counts minus the mean squared error. Each data set counts alike."""

    def score(question: Question, guess: Guess) -> float:
        if question.form == "count":
            return -squared_error(guess.answer, question.answer) / 100
        if question.options:
            return question.accepts(guess.answer)
        return max(head.answer_score(guess.answer, answer) for answer in question.answers)

    return fmean(100 * sum(score(*pair) for pair in pairs) / len(pairs) for pairs in sets if pairs)


def fit_calibrations(questions: Sequence[Question], guesses: Sequence[Guess]) -> dict[str, Calibration]:
    """One for each form of question."""
    by_form = defaultdict(list)
    for question, guess in zip(questions, guesses, strict=True):
        by_form[question.form].append((guess.probability, question.accepts(guess.answer)))
    return {form: Calibration.fit(*zip(*pairs, strict=True)) for form, pairs in by_form.items()}
