"""Random numbers that belong to a question: the same alone or in any batch, on any device."""

from collections.abc import Sequence

import torch
import xxhash
from torch import Tensor

LOW_BITS = 2**32 - 1


def question_seeds(texts: Sequence[str], seed: int) -> Tensor:
    return torch.tensor([xxhash.xxh32_intdigest(f"{seed} {text}".encode(errors="replace")) for text in texts])


def _mix(x: Tensor) -> Tensor:
    """A 32-bit integer hash. Its multiplier is small enough for the products to fit in int64."""
    for _ in range(2):
        x = (x ^ x >> 16) * 0x45D9F3B & LOW_BITS
    return x ^ x >> 16


def uniform(seeds: Tensor, draw: int, width: int) -> Tensor:
    """[questions, width] in (0, 1): a hash of the question's seed, the draw's number and the column."""
    rows = _mix(_mix(seeds) + draw & LOW_BITS)
    columns = _mix(torch.arange(width, device=seeds.device))
    return ((_mix(rows[:, None] ^ columns) >> 9) + 0.5) / 2**23


def normal(seeds: Tensor, draw: int, width: int) -> Tensor:
    return torch.erfinv(2 * uniform(seeds, draw, width) - 1) * 2**0.5
