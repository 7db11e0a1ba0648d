"""Scoring a head on val after each epoch: what the best epoch is chosen by, and what calibrates it."""

from collections.abc import Sequence
from contextlib import suppress
from statistics import fmean, pvariance
from typing import Any, NamedTuple

from reelqa.common.grouping import grouped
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
        return val_score(self._scores(guesses))

    def margin(self) -> float:
        return standard_error(self._scores(self.guesses[0]))

    def calibrations(self, epoch: int) -> dict[str, Calibration]:
        return fit_calibrations(self.questions, self.guesses[epoch])

    def _scores(self, guesses: Sequence[Guess]) -> list[list[float]]:
        remaining = iter(guesses)
        return [[question_score(type(self._head), q, next(remaining)) for q in questions] for questions in self._sets]

    def _answer(self, share: Sequence[Question]) -> list[Any]:
        with suppress(Stopped), self._request.at_once():
            made = answer(self._head, share, self._videos, next(iter(self._head.decodings), None))
            return [Guess(p.answer, p.candidates[0].probability, p.shortened) for p in made]
        return [None] * len(share)  # the other ranks are waiting for something


def question_score(head: type[Head], question: Question, guess: Guess) -> float:
    """From 0 to 1. For a count, what makes the score minus the mean squared error."""
    if question.form == "count":
        return -squared_error(guess.answer, question.answer) / 100
    if question.options:
        return float(question.accepts(guess.answer))
    return max(head.answer_score(guess.answer, answer) for answer in question.answers)


def val_score(sets: Sequence[Sequence[float]]) -> float:
    """In percent, from the questions' scores. Each data set counts alike."""
    return fmean(100 * sum(scores) / len(scores) for scores in sets if scores)


def standard_error(sets: Sequence[Sequence[float]]) -> float:
    """Of `val_score`. A lead of less may well be luck, which on a small val would often replace a better model.

    It is never 0, so that a tie keeps the model that there was.
    """
    variances = [pvariance(scores) / len(scores) for scores in sets if scores]
    return max(100 * sum(variances) ** 0.5 / len(variances), 1e-6)


def fit_calibrations(questions: Sequence[Question], guesses: Sequence[Guess]) -> dict[str, Calibration]:
    """One for each form of question."""
    answered = zip(questions, guesses, strict=True)
    by_form = grouped((q.form, (guess.probability, q.accepts(guess.answer))) for q, guess in answered)
    return {form: Calibration.fit(*zip(*pairs, strict=True)) for form, pairs in by_form.items()}
