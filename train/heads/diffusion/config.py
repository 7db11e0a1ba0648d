"""The settings that both recipes of the diffusion head share. Each recipe's own also say what it is built from."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

from reelqa.cache import FeatureSpec
from reelqa.common.records import Question
from reelqa.common.settings import fraction, positive
from reelqa.train.data.videos import Videos
from reelqa.train.heads.vocabulary.config import VocabularyConfig

DENOISER_SETTINGS = (
    *("blocks", "intensity", "intensity_scale", "alpha", "loss"),
    *("schedule", "sampler", "scale", "steps", "sampling_steps"),
)


@dataclass(frozen=True, kw_only=True)
class DiffusionConfig(VocabularyConfig):
    """The defaults are the paper's and, where it is silent, those of its authors' code."""

    adaptive: ClassVar = (
        *VocabularyConfig.adaptive,
        *("blocks", "halving_epochs", "sampling_steps", "tied_answers", "similarity"),
    )
    derived: ClassVar = (*VocabularyConfig.derived, "multiple_choice")

    multiple_choice: bool = False  # whether it has the layers that score a question's own options
    options_by_vocabulary: bool = False  # where it has all of a question's options, start from their logits there
    heads: int = positive(1)  # of the attention in the condition generator and the denoiser
    dropout: float = fraction(0.1)
    output_dropout: float = fraction(0.3)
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

    def network(self, words: int, specs: Mapping[str, FeatureSpec], answers: int) -> Any:
        """The recipe's `ConditionNetwork`. `words` is the language model's width."""
        raise NotImplementedError

    @property
    def reads_order(self) -> bool:
        """Whether options are matched with the order of the frames."""
        return True

    def continued(self, recipe: Self) -> Self:
        """A run without options ranked them by its vocabulary, and the new one starts from that ranking."""
        by_vocabulary = self.options_by_vocabulary or not self.multiple_choice
        return replace(super().continued(recipe), options_by_vocabulary=by_vocabulary)

    def sized(self, questions: Sequence[Question], videos: Videos, given: Collection[str]) -> Self:
        config = super().sized(questions, videos, given)
        config = replace(config, multiple_choice=self.multiple_choice or any(q.options for q in questions))
        return config.capped("sampling_steps", self.steps, f"steps={self.steps}", given)

    def unused(self) -> dict[str, str]:
        if not self.denoiser:
            return super().unused() | dict.fromkeys(DENOISER_SETTINGS, "without a denoiser")
        return super().unused() | ({} if self.intensity else {"intensity_scale": "with intensity=false"})
