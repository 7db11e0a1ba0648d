"""The answer denoiser, with its loss and sampling. B is the batch, M a length, D the width, A the answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reelqa.common.errors import ReelError
from reelqa.train.heads.layers import Attention, Memory, feed_forward, sinusoids
from reelqa.train.heads.noise import normal

from .config import DiffusionConfig
from .process import Diffusion

NO_LABEL = -100  # which cross-entropy passes over


class Condition(NamedTuple):
    """What a network draws from video and question, once per question."""

    tokens: Tensor  # [B, M, D]
    mask: Tensor | None  # [B, M]
    logits: Tensor  # [B, A]: the auxiliary classifier, Eq. 13
    answers: Tensor | None = None  # [A, D]: the answers' embeddings, where they are tied; [B, A, D] for options
    option_logits: Tensor | None = None  # [B, options]: what the network itself makes of them, if anything


class DenoisingBlock(nn.Module):
    """Eq. 18 and 19, with the norms first (Figure 4)."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.attention_norm, self.attention = nn.LayerNorm(width), Attention(width, heads, dropout)
        self.feed_forward = nn.Sequential(nn.LayerNorm(width), feed_forward(width, dropout))

    def forward(self, x: Tensor, memory: Memory, mask: Tensor | None) -> Tensor:
        x = x + self.attention(self.attention_norm(x), memory, mask)
        return x + self.feed_forward(x)


class DenoisingTransformer(nn.Module):
    """The blocks between the answer encoder and decoder. One query token attends to the unpooled condition."""

    intensities: Tensor

    def __init__(self, width: int, config: DiffusionConfig) -> None:
        super().__init__()
        if width % config.heads:
            raise ReelError(f"heads={config.heads} does not divide the width, {width}")
        if width % 2:
            raise ReelError(f"width={width} must be even")
        scale = config.intensity_scale if config.intensity else 0.0
        self.register_buffer("intensities", scale * sinusoids(config.steps, width), persistent=False)
        self.blocks = nn.ModuleList(DenoisingBlock(width, config.heads, config.dropout) for _ in range(config.blocks))
        self.norm = nn.LayerNorm(width)

    def memories(self, condition: Condition) -> list[Memory]:
        """Each block's keys and values, which every step reuses."""
        return [block.get_submodule("attention").memory(condition.tokens) for block in self.blocks]  # type: ignore[operator]

    def forward(self, encoded: Tensor, t: Tensor | int, memories: list[Memory], mask: Tensor | None) -> Tensor:
        """[B, D] to [B, D]."""
        x = (encoded + self.intensities[t])[:, None]
        for block, memory in zip(self.blocks, memories, strict=True):
            x = block(x, memory, mask)
        return self.norm(x[:, 0])


class Denoiser(nn.Module, ABC):
    """A recipe's subclass says how answers enter and leave the transformer."""

    transformer: DenoisingTransformer

    def __init__(self, config: DiffusionConfig) -> None:
        super().__init__()
        self.config = config
        self.process = Diffusion(config.steps, config.schedule, config.scale)

    @abstractmethod
    def forward(self, x: Tensor, t: Tensor | int, condition: Condition, memories: list[Memory]) -> Tensor:
        """A noisy distribution [B, A] to the logits of the clean one."""

    def loss(self, condition: Condition, labels: Tensor, cross_entropy: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Summed over the batch, each question at a step of its own. One whose label is NO_LABEL adds nothing."""
        one_hot = torch.zeros_like(condition.logits, dtype=torch.float32).scatter_(1, labels.clamp(min=0)[:, None], 1.0)
        t = torch.randint_like(labels, self.config.steps)
        noisy = self.process.add_noise(self.process.to_signal(one_hot), t, torch.randn_like(one_hot))
        logits = self(self.process.to_unit(noisy), t, condition, self.transformer.memories(condition))
        if self.config.loss == "kl":  # Eq. 21: from a one-hot, the divergence is the cross-entropy
            return cross_entropy(logits, labels)
        errors = F.mse_loss(logits.float().softmax(-1), one_hot, reduction="none")
        return (errors * (labels != NO_LABEL)[:, None]).sum()

    def sample(self, condition: Condition, seeds: Tensor) -> Iterator[Tensor]:
        """The logits [B, A] after each denoising step."""
        memories, answers = self.transformer.memories(condition), condition.logits.shape[1]
        return self.process.sample(
            denoise=lambda x, t: self(x, t, condition, memories),
            noise=lambda draw: normal(seeds, draw, answers),
            count=min(self.config.sampling_steps or self.config.steps, self.config.steps),
            sampler=self.config.sampler,
        )
