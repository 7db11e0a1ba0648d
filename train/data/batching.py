"""Batches of similar length, in random order."""

from collections.abc import Callable, Sequence

import numpy as np

POOL = 16  # batches sorted together: enough to remove most padding, few enough to keep the batches mixed
UNLIMITED = 2**62


def cut(order: Sequence[int], lengths: Sequence[int], fits: Callable[[int, int], bool]) -> list[list[int]]:
    """Sort items by length and cut them into batches for which `fits(items, longest)` holds, or of one item."""
    batches: list[list[int]] = []
    for item in sorted(order, key=lengths.__getitem__):
        if batches and fits(len(batches[-1]) + 1, lengths[item]):
            batches[-1].append(item)
        else:
            batches.append([item])
    return batches


def bucketed(
    lengths: Sequence[int], size: int, random: np.random.Generator, tokens: int = UNLIMITED, pool: int = POOL
) -> list[list[int]]:
    """One epoch over all items: batches of at most `size` items and, with padding, `tokens` positions."""
    order = random.permutation(len(lengths)).tolist()
    pools = (order[start : start + pool * size] for start in range(0, len(order), pool * size))
    batches = [b for items in pools for b in cut(items, lengths, lambda n, long: n <= size and n * long <= tokens)]
    return [batches[index] for index in random.permutation(len(batches))]


def padded(rows: Sequence[Sequence[int]], fill: int, length: int = 0) -> np.ndarray:
    """[rows, longest or `length`] int64."""
    array = np.full((len(rows), max(length, *map(len, rows))), fill, np.int64)
    for target, row in zip(array, rows, strict=True):
        target[: len(row)] = row
    return array
