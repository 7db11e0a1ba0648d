"""Choosing some of a video's frames or rows, evenly."""

from functools import lru_cache

import numpy as np


@lru_cache(4096)
def spread(total: int, count: int) -> np.ndarray:
    """`count` indices evenly spaced over `total` items, the first and last included."""
    return np.linspace(0, total - 1, count).round().astype(int)


def uniform_indices(frames: int, count: int) -> np.ndarray:
    """`count` frames from the first to the last; with too few, all and the last repeated. One alone is the middle."""
    if count == 1:
        return np.array([frames // 2])
    if frames < count:
        return np.minimum(np.arange(count), frames - 1)
    return spread(frames, count)
