"""How the default recipe reads a video's rows.

B is the batch, F the video's rows, D the width, A the answers, E the width of CLIP's space.
"""

import math
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reelqa.train.heads.layers import Standardise, dot, silent_linear

if TYPE_CHECKING:
    from .grounded_config import GroundedConfig


class Reading(NamedTuple):
    token: Tensor  # [B, D]
    pooled: Tensor  # [B, dim]
    attention: Tensor  # [B, F]


class FrameReader(nn.Module):
    """One kind of feature to one token, as the question needs it."""

    ramp: Tensor

    def __init__(self, dim: int, rows: int, config: GroundedConfig) -> None:
        super().__init__()
        self.register_buffer("ramp", torch.linspace(-1, 1, rows), persistent=False)
        self.standardise, self.dropout = Standardise(dim), nn.Dropout(config.video_dropout)
        self.project = nn.Linear(dim, config.width)
        self.query = silent_linear(config.width, dim) if config.frame_attention else None
        self.position = silent_linear(config.width, 2) if config.frame_order else None
        if config.frame_order:
            self.standardise_trend = Standardise(dim)  # apart, because change is small beside content
            self.trend, self.trend_gate = silent_linear(dim, config.width), nn.Linear(config.width, config.width)

    def fit(self, rows: Tensor) -> None:
        self.standardise.fit(rows)
        if self.position:
            self.standardise_trend.fit(self.ramp @ self.standardise(rows))

    def forward(self, rows: Tensor, question: Tensor) -> Reading:
        frames = self.standardise(rows)  # [B, F, dim]
        scores = frames.new_zeros(frames.shape[:2])
        if self.query:
            scores = scores + (frames * self.query(question)[:, None]).sum(-1) / math.sqrt(frames.shape[-1])
        if self.position:
            slope, bend = self.position(question).split(1, -1)  # enough to favour the start, middle or end
            scores = scores + slope * self.ramp + bend * (2 * self.ramp.square() - 1)
        attention = scores.softmax(-1)
        pooled = (attention[..., None] * frames).sum(1)
        token = self.project(self.dropout(pooled))
        if self.position:
            trend = self.standardise_trend((self.ramp[:, None] * frames).sum(1))
            token = token + 0.3 * self.trend(self.dropout(trend)) * self.trend_gate(question).sigmoid()
        return Reading(token, pooled, attention)

    def glance(self, rows: Tensor) -> Reading:
        """Without a question, all frames count alike."""
        pooled = self.standardise(rows.float().mean(1))
        attention = pooled.new_full(rows.shape[:2], 1 / rows.shape[1])
        return Reading(self.project(self.dropout(pooled)), pooled, attention)


class Similarity(nn.Module):
    """What CLIP itself sees of each answer in each frame, centred and scaled to unit variance."""

    frame_mean: Tensor
    scale: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.register_buffer("frame_mean", torch.zeros(dim))
        self.register_buffer("scale", torch.ones(()))

    def fit(self, rows: Tensor, answers: Tensor) -> None:
        self.frame_mean.copy_(F.normalize(rows.float(), dim=-1).mean((0, 1)))
        if (deviation := (self._centred(rows[:: len(rows) // 256 + 1]) @ answers.T).std()) > 1e-6:
            self.scale /= deviation

    def _centred(self, rows: Tensor) -> Tensor:
        return (F.normalize(rows.float(), dim=-1) - self.frame_mean) * self.scale

    def mean(self, rows: Tensor, attention: Tensor, answers: Tensor) -> Tensor:
        """[B, A], under the attention [B, F]. rows: [B, F, E]; answers: centred [A, E] or [B, A, E]."""
        return dot((attention[..., None] * self._centred(rows)).sum(1), answers)

    def peak(self, rows: Tensor, answers: Tensor) -> Tensor:
        """[B, A]: by how much the best frame tops the plain mean. Its [B, F, A] needs no gradient."""
        frames = self._centred(rows)
        return ((frames - frames.mean(1, keepdim=True)) @ answers.mT).amax(1)
