"""Intervals that resample videos, not questions: the questions about one video rise and fall together."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

RESAMPLES = 2000


class Interval(NamedTuple):
    """In percent."""

    mean: float
    low: float
    high: float

    def text(self, sign: str = "") -> str:
        return f"{self.mean:{sign}.1f} [{self.low:{sign}.1f}, {self.high:{sign}.1f}]"


def interval(scores: Sequence[float] | np.ndarray, videos: Sequence[str]) -> Interval:
    """The mean of per-question scores, with its 95% percentile interval. Give differences for a paired one."""
    _, video = np.unique(videos, return_inverse=True)
    sums, counts = np.bincount(video, np.asarray(scores, float)), np.bincount(video)
    random = np.random.default_rng(0)
    draws = (random.integers(len(sums), size=len(sums)) for _ in range(RESAMPLES))
    low, high = np.percentile([sums[draw].sum() / counts[draw].sum() for draw in draws], [2.5, 97.5])
    return Interval(100 * float(sums.sum() / counts.sum()), 100 * float(low), 100 * float(high))
