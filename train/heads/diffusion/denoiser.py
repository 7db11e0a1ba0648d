"""What both recipes of the diffusion head share: their settings, the condition, and the denoising blocks."""

from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from torch import Tensor, nn

from reelqa.common.errors import ReelError
from reelqa.train.heads.config import LoopConfig, fraction, positive
from reelqa.train.heads.layers import Attention, Memory, feed_forward, sinusoids

FRAMES = 16  # the paper's rows a video, and the frames that an explanation shows
MAX_ROWS = 256
DENOISER_SETTINGS = (
    *("blocks", "intensity", "intensity_scale", "alpha", "loss"),
    *("schedule", "sampler", "scale", "steps", "sampling_steps"),
)


@dataclass(frozen=True, kw_only=True)
class DiffusionConfig(LoopConfig):
    """The defaults are the paper's and, where it is silent, those of its authors' code."""

    adaptive: ClassVar = (
        *("batch_size", "min_steps", "blocks", "halving_epochs", "sampling_steps", "max_tokens", "frozen_layers"),
        *("clip_rows", "i3d_rows", "tied_answers", "similarity"),
    )

    language_model: str = "FacebookAI/roberta-base"
    frozen_layers: int = 0  # of the language model, from the bottom
    max_tokens: int = positive(20)
    cloze: bool = False  # put a blank for the answer after the question, as in RoBERTa's pretraining
    min_steps: int = 0  # an epoch's fewest steps: a small set gets smaller batches
    max_answers: int = positive(4000)
    clip_rows: int = positive(FRAMES, at_most=MAX_ROWS)  # spread evenly over each video
    i3d_rows: int = positive(FRAMES, at_most=MAX_ROWS)
    heads: int = positive(1)  # of the attention in the condition generator and the denoiser
    dropout: float = fraction(0.1)
    output_dropout: float = fraction(0.3)
    label_smoothing: float = fraction(0.0)
    denoiser: bool = True
    blocks: int = positive(3)  # N
    intensity: bool = True  # tell the denoiser the step
    intensity_scale: float = positive(0.1)  # the size at which the step's embedding is added
    alpha: float = 1.0  # Eq. 22
    loss: Literal["kl", "mse"] = "kl"
    schedule: Literal["cosine", "linear"] = "cosine"
    sampler: Literal["ddim", "ddpm"] = "ddim"
    scale: float = positive(0.5)  # lambda
    steps: int = positive(50)  # T
    sampling_steps: int = 0  # at most T; 0 takes all

    def __post_init__(self) -> None:
        if self.max_tokens < 5:
            raise ReelError(f"max_tokens={self.max_tokens} leaves no room for the question; it must be at least 5")

    def rows(self, kind: str) -> int:
        return {"clip": self.clip_rows, "i3d": self.i3d_rows}[kind]

    def unused(self) -> dict[str, str]:
        if not self.denoiser:
            return dict.fromkeys(DENOISER_SETTINGS, "without a denoiser")
        return {} if self.intensity else {"intensity_scale": "with intensity=false"}


class Condition(NamedTuple):
    """What a network draws from video and question, once per question."""

    tokens: Tensor  # [B, M, D]
    mask: Tensor | None  # [B, M]
    logits: Tensor  # [B, A]: the auxiliary classifier, Eq. 13
    attention: Tensor | None = None  # [B, rows]: how much each row of the video was used
    answers: Tensor | None = None  # [A, D]: the answers' embeddings, where they are tied


class DenoisingBlock(nn.Module):
    """Eq. 18 and 19, with the norms first (Figure 4)."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.attention_norm, self.attention = nn.LayerNorm(width), Attention(width, heads, dropout)
        self.feed_forward = nn.Sequential(nn.LayerNorm(width), feed_forward(width, dropout))

    def forward(self, x: Tensor, memory: Memory, mask: Tensor | None) -> Tensor:
        x = x + self.attention(self.attention_norm(x), memory, mask)
        return x + self.feed_forward(x)


class Denoiser(nn.Module):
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
        return [block.get_submodule("attention").memory(condition.tokens) for block in self.blocks]  # type: ignore[operator]

    def forward(self, encoded: Tensor, t: Tensor | int, memories: list[Memory], mask: Tensor | None) -> Tensor:
        """[B, D] to [B, D]."""
        x = (encoded + self.intensities[t])[:, None]
        for block, memory in zip(self.blocks, memories, strict=True):
            x = block(x, memory, mask)
        return self.norm(x[:, 0])
