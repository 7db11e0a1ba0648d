"""Building blocks that several networks share. B is the batch, L and M are lengths, D is the width."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reelqa.train.parallel import SumOverRanks, process_rank

Memory = tuple[Tensor, Tensor]  # keys and values, each [B, heads, M, D / heads]


class Attention(nn.Module):
    """Eq. 6 and 7, without the residual. Keys and values are made apart, so that every step can reuse them."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width)
        self.out = nn.Linear(width, width)
        self.dropout = nn.Dropout(dropout)

    def _split(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)

    def memory(self, source: Tensor) -> Memory:
        keys, values = self.key_value(source).chunk(2, -1)
        return self._split(keys), self._split(values)

    def forward(self, x: Tensor, memory: Memory, mask: Tensor | None = None) -> Tensor:
        """x: [B, L, D]; mask: [B, M], true where the memory is no padding."""
        query, (keys, values) = self._split(self.query(x)), memory
        if x.shape[1] == 1:  # the denoiser's case; fused kernels would pad the one query to a tile of 64
            scores = (query * keys).sum(-1, dtype=keys.dtype) / math.sqrt(keys.shape[-1])  # [B, heads, M]
            scores = scores if mask is None else scores.where(mask[:, None], -torch.inf)
            mixed = (scores.softmax(-1, keys.dtype)[..., None] * values).sum(2, keepdim=True, dtype=keys.dtype)
        else:
            mixed = F.scaled_dot_product_attention(query, keys, values, None if mask is None else mask[:, None, None])
        return self.dropout(self.out(mixed.transpose(1, 2).flatten(2)))


def feed_forward(width: int, dropout: float) -> nn.Module:
    """Eq. 8, without the residual."""
    return nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.Dropout(dropout))


class BatchNorm(nn.BatchNorm1d):
    """Its statistics are those of the whole step, however many ranks share it. PyTorch's SyncBatchNorm needs GPUs."""

    step_items = 0  # over all ranks; set before each step

    def forward(self, x: Tensor) -> Tensor:
        rank = process_rank()
        if not self.training or rank.world == 1:
            return self._normalise(x)
        idle = rank.number >= self.step_items  # such a rank runs the step's first item, which must not count twice
        own = slice(1) if idle else slice(rank.number, None, rank.world)
        whole = x.new_zeros(self.step_items, x.shape[1])
        whole[own] = x * (not idle)
        return self._normalise(SumOverRanks.apply(whole))[own]

    def _normalise(self, x: Tensor) -> Tensor:
        """A batch of one has no statistics of its own, so it uses the running ones."""
        if len(x) == 1:
            return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
        return super().forward(x)


def output_mlp(width: int, outputs: int, dropout: float, batch_norm: bool) -> nn.Sequential:
    """Eq. 13 and 20."""
    norm = [BatchNorm(width)] if batch_norm else []
    return nn.Sequential(nn.Linear(width, width), nn.ELU(), *norm, nn.Dropout(dropout), nn.Linear(width, outputs))


def silent_linear(inputs: int, outputs: int) -> nn.Linear:
    """A layer that starts at zero, so that its term grows only as far as it helps."""
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def dot(x: Tensor, answers: Tensor) -> Tensor:
    """[B, D] with [A, D], or with each question's own [B, A, D], to [B, A]."""
    return x @ answers.T if answers.ndim == 2 else (answers * x[:, None]).sum(-1)


def masked_mean(x: Tensor, mask: Tensor) -> Tensor:
    """[B, L, D] and [B, L] to [B, D]."""
    return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def sinusoids(count: int, width: int) -> Tensor:
    """[count, width]: the Transformer's encoding of 0 to count - 1."""
    angles = torch.arange(count)[:, None] * 10000 ** -torch.linspace(0, 1, width // 2)
    return torch.cat([angles.sin(), angles.cos()], -1)


class Standardise(nn.Module):
    """Zero mean and about unit variance in each dimension, by the training set's statistics."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(dim))
        self.register_buffer("deviation", torch.ones(dim))

    def fit(self, rows: np.ndarray | Tensor) -> None:
        rows = torch.as_tensor(rows).float().flatten(0, -2)
        if len(rows) > 1 and (deviation := rows.std(0)).any():
            self.mean.copy_(rows.mean(0))
            self.deviation.copy_(deviation.clamp(min=deviation.mean() / 2))  # nearly dead units must not blow up

    def forward(self, x: Tensor) -> Tensor:
        return (x.float() - self.mean) / self.deviation
