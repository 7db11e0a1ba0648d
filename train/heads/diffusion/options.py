"""Multiple choice: a distribution over a question's own options, and its denoiser. Both recipes use these.

The language model reads the question once with each option. Nothing here depends on where an option stands.
B is the batch, K the options, L the tokens, F the rows, D the width.
"""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reelqa.train.heads.base import Batch, features_of
from reelqa.train.heads.layers import Memory, Standardise, dot, masked_mean, silent_linear

from .config import DiffusionConfig
from .denoiser import Condition, Denoiser, DenoisingTransformer


class Summaries(NamedTuple):
    """What the network reads, before any of its own layers."""

    pooled: Tensor  # [B, K, 2 * words]: the option's words, and all words
    word_trend: Tensor  # [B, K, words]: the option's later words less its earlier ones
    frame_trends: dict[str, Tensor]  # by kind, [B, dim]: likewise of the video's rows


def trend(x: Tensor, mask: Tensor) -> Tensor:
    """[B, L, D] to [B, D]: the slope over the stretch that `mask` [B, L] marks, at the size of one item."""
    places = mask.cumsum(1)
    ramp = (places - (places[:, -1:] + 1) / 2) * mask
    return (F.normalize(ramp, dim=1)[..., None] * x.float()).sum(1)


def summarise(words: Tensor, batch: Batch) -> Summaries:
    """words: [B * K, L, words]."""
    own, questions = batch["options/own"], len(batch["ids"])
    pooled = torch.cat([masked_mean(words, own), masked_mean(words, batch["options/mask"])], -1)
    frames = {kind: trend(rows, rows.new_ones(rows.shape[:2]).bool()) for kind, rows in features_of(batch).items()}
    return Summaries(pooled.unflatten(0, (questions, -1)), trend(words, own).unflatten(0, (questions, -1)), frames)


def with_vocabulary_logits(condition: Condition, numbers: Tensor) -> Condition:
    """numbers: [B, K], each option's in the vocabulary, or -1.

    Only where all are there. In training the right one always is, so that being there would give it away.
    """
    known = condition.logits.gather(1, numbers.clamp(min=0))
    others = torch.zeros_like(known) if condition.option_logits is None else condition.option_logits
    return condition._replace(option_logits=torch.where((numbers >= 0).all(1, keepdim=True), known, others))


class OptionNetwork(nn.Module):
    def __init__(self, config: DiffusionConfig, words: int, width: int, dims: Mapping[str, int]) -> None:
        """`words` is the language model's width, and `dims` has that of each kind of feature."""
        super().__init__()
        self.dropout = nn.Dropout(config.output_dropout)
        self.standardise, self.option = Standardise(2 * words), nn.Linear(2 * words, width)
        self.context = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width))
        self.mix = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), self.dropout)
        self.score, self.match = silent_linear(width, 1), silent_linear(width, width)
        self.order = EventOrder(words, width, dims, config.output_dropout) if config.reads_order else None

    def fit(self, sample: Iterable[Summaries]) -> None:
        sample = list(sample)
        self.standardise.fit(torch.cat([part.pooled.flatten(0, 1) for part in sample]))
        if self.order:
            self.order.fit(sample)

    def forward(self, summaries: Summaries, condition: Condition) -> Condition:
        """The question's condition, with its options as the answers."""
        tokens, mask = condition.tokens, condition.mask
        context = self.context(tokens.mean(1) if mask is None else masked_mean(tokens, mask))  # [B, D]
        options = self.option(self.dropout(self.standardise(summaries.pooled)))  # [B, K, D]
        embedded = F.layer_norm(options, options.shape[-1:]) / math.sqrt(options.shape[-1])
        logits = self.score(self.mix(options + context[:, None]))[..., 0] + dot(self.match(context), embedded)
        if self.order:
            logits = logits + self.order(summaries, options)
        if condition.option_logits is not None:
            logits = logits + condition.option_logits
        return condition._replace(logits=logits, answers=embedded)


class EventOrder(nn.Module):
    """How well the change from an option's first words to its last matches that from the first frames to the last."""

    def __init__(self, words: int, width: int, dims: Mapping[str, int], dropout: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.standardise_words, self.words = Standardise(words), nn.Linear(words, width)
        self.standardise = nn.ModuleDict({kind: Standardise(dim) for kind, dim in dims.items()})
        self.frames = nn.ModuleDict({kind: silent_linear(dim, width) for kind, dim in dims.items()})
        self.direction = silent_linear(width, 1)  # "A after B" tells the events backwards

    def fit(self, sample: list[Summaries]) -> None:
        trends = torch.cat([part.word_trend.flatten(0, 1) for part in sample])
        self.standardise_words.fit(trends[trends.any(1)])  # an option of one token has none
        for kind, standardise in self.standardise.items():
            standardise.fit(torch.cat([part.frame_trends[kind] for part in sample]))  # type: ignore[operator]

    def forward(self, summaries: Summaries, options: Tensor) -> Tensor:
        """[B, K]."""
        told = self.words(self.dropout(summaries.word_trend / self.standardise_words.deviation))  # [B, K, D]
        trends = summaries.frame_trends
        shown = sum(self.frames[kind](self.dropout(self.standardise[kind](trends[kind]))) for kind in trends)  # [B, D]
        return dot(shown, told) / math.sqrt(told.shape[-1]) * (1 + self.direction(options)[..., 0])  # type: ignore[arg-type]


class OptionDenoiser(Denoiser):
    """Options enter and leave through their embeddings, and its output corrects their logits."""

    def __init__(self, config: DiffusionConfig, width: int) -> None:
        super().__init__(config)
        self.answer_encoder = nn.Linear(width, width)
        self.transformer = DenoisingTransformer(width, config)
        self.answer_decoder = silent_linear(width, width)

    def forward(self, x: Tensor, t: Tensor | int, condition: Condition, memories: list[Memory]) -> Tensor:
        assert condition.answers is not None
        mixture = ((x - x.mean(-1, keepdim=True))[..., None] * condition.answers).sum(1)  # [B, D]
        state = self.transformer(self.answer_encoder(mixture), t, memories, condition.mask)
        return condition.logits + 0.5 * dot(self.answer_decoder(state), condition.answers)
