"""Intervals that resample videos, not questions: the questions about one video rise and fall together."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

RESAMPLES = 2000
DRAWS_AT_ONCE = 2**20
NORMAL_BOUND = 1.96
# Resampling shows only the spread that the videos happen to have. Below either of these, that is too little to go by.
ENOUGH_EFFECTIVE = 10  # Kish's effective number: a video with most of the questions leaves the others little say
ENOUGH_VARIED = 10  # videos whose score is not the commonest one
# Below either of these, that spread is itself uncertain.
MANY_VIDEOS = 100
MANY_EFFECTIVE = 50

Scores = Sequence[float] | np.ndarray  # one a question, from 0 to 1


class Interval(NamedTuple):
    """In percent."""

    mean: float
    low: float
    high: float

    def text(self, sign: str = "", places: int = 1) -> str:
        return "{} [{}, {}]".format(*(f"{value:{sign}z.{places}f}" for value in self))


def interval(scores: Scores, videos: Sequence[str]) -> Interval:
    """The mean score, with its 95% interval."""
    return _interval(np.asarray(scores, float), videos, lowest=0.0)


def paired_interval(scores: Scores, others: Scores, videos: Sequence[str]) -> Interval:
    """The mean lead of `scores` over `others` on the same questions, with its 95% interval."""
    return _interval(np.subtract(scores, others, dtype=float), videos, lowest=-1.0)


def _interval(values: np.ndarray, videos: Sequence[str], lowest: float) -> Interval:
    _, video = np.unique(videos, return_inverse=True)
    sums, counts = np.bincount(video, values), np.bincount(video)
    effective = counts.sum() ** 2 / np.square(counts).sum()
    _, alike = np.unique((sums / counts).round(9), return_counts=True)
    varied = len(counts) - alike.max()
    mean = sums.sum() / counts.sum()
    if effective < ENOUGH_EFFECTIVE or varied < ENOUGH_VARIED:
        low, high = _cautious_bounds(sums, counts, lowest)
    else:
        low, high = _percentile_bounds(sums, counts)
        if len(counts) < MANY_VIDEOS or effective < MANY_EFFECTIVE:
            low, high = np.clip(mean + _widening(effective) * (np.array([low, high]) - mean), lowest, 1)
    return Interval(100 * float(mean), 100 * float(low), 100 * float(high))


def _widening(videos: float) -> float:
    """Student's t over the normal bound, by the first term of its series, and the jackknife's correction for bias."""
    return (1 + (NORMAL_BOUND**2 + 1) / (4 * (videos - 1))) * videos / (videos - 1)


def _in_parts(videos: int) -> list[tuple[int, int]]:
    """The shape [RESAMPLES, videos], cut so that memory stays small."""
    most = max(DRAWS_AT_ONCE // videos, 1)
    return [(min(most, RESAMPLES - done), videos) for done in range(0, RESAMPLES, most)]


def _percentile_bounds(sums: np.ndarray, counts: np.ndarray) -> tuple[float, float]:
    random = np.random.default_rng(0)
    draws = (random.integers(len(sums), size=shape) for shape in _in_parts(len(sums)))
    means = np.concatenate([sums[draw].sum(1) / counts[draw].sum(1) for draw in draws])
    low, high = np.percentile(means, [2.5, 97.5])
    return low, high


def _cautious_bounds(sums: np.ndarray, counts: np.ndarray, lowest: float) -> tuple[float, float]:
    """Weigh the videos at random, with one more as large as any: the worst possible, then the best.

    With one question a video, these are Clopper and Pearson's exact bounds.
    """
    random = np.random.default_rng(0)
    draws = (random.exponential(size=shape) for shape in _in_parts(len(sums)))
    totals, questions = np.hstack([(weights @ sums, weights @ counts) for weights in draws])
    further = random.exponential(size=RESAMPLES) * counts.max()
    low = np.percentile((totals + lowest * further) / (questions + further), 2.5)
    high = np.percentile((totals + further) / (questions + further), 97.5)
    return low, high
