"""DiffAns as its paper has it. B is the batch, L the words, F the video's rows, D the width, A the answers."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reelqa.cache import FeatureSpec
from reelqa.common.datasets import reader_of
from reelqa.common.errors import ReelError
from reelqa.common.records import Dataset
from reelqa.common.settings import positive
from reelqa.train.heads.base import Batch, features_of
from reelqa.train.heads.layers import Attention, Memory, feed_forward, masked_mean, output_mlp

from .condition import ConditionNetwork
from .config import DiffusionConfig
from .denoiser import Condition, Denoiser, DenoisingTransformer


@dataclass(frozen=True, kw_only=True)
class PaperConfig(DiffusionConfig):
    frozen_layers: int = field(default=0, metadata={"at least": -1})
    max_tokens: int = positive(20)
    cloze: bool = False
    min_steps: int = 0
    encoder_heads: int = positive(8)  # of the question encoder's attention
    batch_norm: bool = True  # in the output MLPs
    # The rows of Table 3:
    condition_generator: bool = True
    projector: bool = True
    question_encoder: bool = True

    def network(self, words: int, specs: Mapping[str, FeatureSpec], answers: int) -> ConditionNetwork:
        return DiffAns(self, words, {kind: spec.dim for kind, spec in specs.items()}, answers)

    @property
    def mixes_lengths(self) -> bool:
        return self.batch_norm

    def for_dataset(self, dataset: Dataset, given: Collection[str]) -> Self:
        published, settled = reader_of(dataset.name).paper_settings, {*given, *self.unused()}
        return self.updated({name: value for name, value in published.items() if name not in settled})

    def unused(self) -> dict[str, str]:
        unused = super().unused()
        if not self.question_encoder:
            unused["encoder_heads"] = "without a question encoder"
        if not (self.denoiser or self.condition_generator):
            names = ["heads", "batch_norm", "output_dropout"] + ([] if self.question_encoder else ["dropout"])
            unused |= dict.fromkeys(names, "without a denoiser and a condition generator")
        return unused


class QuestionEncoder(nn.Module):
    def __init__(self, width: int, config: PaperConfig) -> None:
        super().__init__()
        self.attention = Attention(width, config.encoder_heads, config.dropout)
        self.feed_forward = feed_forward(width, config.dropout)
        self.norm = nn.LayerNorm(width)

    def forward(self, words: Tensor, mask: Tensor) -> Tensor:
        x = words + self.attention(words, self.attention.memory(words), mask)
        return self.norm(x + self.feed_forward(x))  # Eq. 5: [B, L, D]


class ConditionGenerator(nn.Module):
    def __init__(self, width: int, config: PaperConfig) -> None:
        super().__init__()
        self.self_attention = Attention(width, config.heads, config.dropout)
        self.cross_attention = Attention(width, config.heads, config.dropout)
        self.feed_forward = feed_forward(width, config.dropout)
        self.norm = nn.LayerNorm(width)

    def forward(self, words: Tensor, mask: Tensor, frames: Tensor) -> Tensor:
        query = words + self.self_attention(words, self.self_attention.memory(words), mask)  # Eq. 10
        fused = query + self.cross_attention(query, self.cross_attention.memory(frames))  # Eq. 11
        return self.norm(fused + self.feed_forward(fused))  # Eq. 12: [B, L, D]


class DiffAns(ConditionNetwork):
    def __init__(self, config: PaperConfig, width: int, dims: Mapping[str, int], answers: int) -> None:
        """`dims` gives the width of each kind of feature."""
        super().__init__()
        for name, heads in {"heads": config.heads, "encoder_heads": config.encoder_heads}.items():
            if width % heads:
                raise ReelError(f"{name}={heads} does not divide the width, {width}")
        if not config.projector and max(dims.values()) > width:
            raise ReelError(f"projector=false needs features no wider than the language model's {width}")
        self.config, self.width, self.answers = config, width, answers
        projectors = {kind: nn.Sequential(nn.Linear(dim, width), nn.LayerNorm(width)) for kind, dim in dims.items()}
        self.projectors = nn.ModuleDict(projectors) if config.projector else None
        self.question_encoder = QuestionEncoder(width, config) if config.question_encoder else None
        self.generator = ConditionGenerator(width, config) if config.condition_generator else None
        if self.generator:
            self.classifier: nn.Module = output_mlp(width, answers, config.output_dropout, config.batch_norm)
        else:
            self.classifier = nn.Linear(2 * width, answers)

    def make_denoiser(self) -> Denoiser:
        return AnswerDenoiser(self.config, self.width, self.answers)

    def _project(self, kind: str, rows: Tensor) -> Tensor:
        """Eq. 9. Without a projector, narrower features are filled up with zeros."""
        return self.projectors[kind](rows) if self.projectors else F.pad(rows, (0, self.width - rows.shape[-1]))

    def forward(self, words: Tensor, batch: Batch) -> Condition:
        mask = batch["mask"]  # [B, L]
        frames = torch.cat(
            [self._project(kind, rows.float()) for kind, rows in features_of(batch).items()], 1
        )  # [B, F, D]
        if self.question_encoder:
            words = self.question_encoder(words, mask)
        if self.generator:
            tokens = self.generator(words, mask, frames)
            return Condition(tokens, mask, self.classifier(masked_mean(tokens, mask)))  # Eq. 13
        logits = self.classifier(torch.cat([frames.mean(1), masked_mean(words, mask)], -1))
        return Condition(torch.cat([frames, words], 1), F.pad(mask, (frames.shape[1], 0), value=True), logits)


class AnswerDenoiser(Denoiser):
    def __init__(self, config: PaperConfig, width: int, answers: int) -> None:
        super().__init__(config)
        self.answer_encoder = nn.Linear(answers, width)
        self.transformer = DenoisingTransformer(width, config)
        self.answer_decoder = output_mlp(width, answers, config.output_dropout, config.batch_norm)

    def forward(self, x: Tensor, t: Tensor | int, condition: Condition, memories: list[Memory]) -> Tensor:
        encoded = self.answer_encoder(x)  # Eq. 17
        return self.answer_decoder(self.transformer(encoded, t, memories, condition.mask))  # Eq. 18 to 20
