"""The default recipe's settings, and how they follow the training set and the language model."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from reelqa.cache import FeatureSpec
from reelqa.common.errors import ReelError
from reelqa.common.records import Dataset, Question
from reelqa.common.settings import fraction, positive
from reelqa.train.data.videos import Videos
from reelqa.train.data.vocabulary import share_of_lone_answers
from reelqa.train.heads.language.masked import MaskedLanguageModel
from reelqa.train.migration import EARLIER_DEFAULT_RECIPE

from .clip_text import has_text_tower
from .config import DiffusionConfig
from .grounded import Grounded

LARGE = 20_000  # training questions
FULL_BATCH = 128
# The more answers belong to one video alone, the sooner the head learns its videos by heart.
EPOCHS_ABOVE_SHARE = {1 / 3: 2, 1 / 6: 3, 1 / 30: 4}


@dataclass(frozen=True, kw_only=True)
class GroundedConfig(DiffusionConfig):
    adaptive: ClassVar = (
        *DiffusionConfig.adaptive,
        *("epochs", "full_stop", "blank_only", "blank_rate", "language_prior", "video_words"),
    )
    not_inherited: ClassVar = (*DiffusionConfig.not_inherited, "blank_rate")
    earlier_values: ClassVar = EARLIER_DEFAULT_RECIPE

    epochs: int = positive(6)
    learning_rate: float = positive(6e-4)
    backbone_rate: float = positive(0.03)
    weight_decay: float = 0.05
    warmup_epochs: float = 0.5
    decay: bool = True
    average_epochs: float = 2.0
    output_dropout: float = fraction(0.4)
    heads: int = positive(8)
    blocks: int = positive(1)
    intensity_scale: float = positive(1.0)
    sampling_steps: int = 5
    width: int = positive(512)
    question_dropout: float = fraction(0.2)
    video_dropout: float = fraction(0.5)
    tied_answers: bool = True  # score and encode answers through their CLIP text embeddings
    similarity: bool = True  # add the frames' CLIP similarity to each answer, weighted by the question
    mentions: bool = True  # weigh answers that stand in the question itself
    frame_attention: bool = True  # weigh frames by their content
    frame_order: bool = True  # weigh frames by their position, and see how they change
    similarity_start: float = 0.8  # the similarity's weight before training
    full_stop: bool = True  # after the blank, so that the language model expects a word there and not punctuation
    blank_only: bool = True  # the top layers compute the blank alone, and only their attention is tuned
    blank_rate: float = positive(0.2)  # their share of the learning rate, in place of `backbone_rate`
    language_prior: float = 0.4  # the weight, before training, of the language model's own prediction for the blank
    video_words: float = 1.0  # the weight of the loss on all the words asked and answered about a video

    def network(self, words: int, specs: Mapping[str, FeatureSpec], answers: int) -> Grounded:
        return Grounded(self, words, specs, answers)

    @property
    def after_blank(self) -> str:
        return "." if self.full_stop else ""

    @property
    def advances_only_blanks(self) -> bool:
        return self.blank_only

    @property
    def reads_order(self) -> bool:
        return self.frame_order

    @property
    def language_rate(self) -> float:
        return self.blank_rate if self.blank_only else self.backbone_rate

    def fixed_by_weights(self) -> tuple[str, ...]:
        """With `blank_only`, `frozen_layers` also says where the other words stop."""
        return (*super().fixed_by_weights(), "similarity_start", *["frozen_layers"] * self.blank_only)

    def for_dataset(self, dataset: Dataset, given: Collection[str]) -> Self:
        """Whoever chooses the layers to tune, or their rate, means all of each. And an option has no blank."""
        chose_layers = "frozen_layers" in given and not self.is_automatic("frozen_layers")
        needs_whole = chose_layers or "backbone_rate" in given or any(q.options for q in dataset.questions)
        return replace(self, blank_only=False) if needs_whole and "blank_only" not in given else self

    def continued(self, recipe: Self) -> Self:
        """At the full rate, a small set overwrites what the run knew."""
        return replace(super().continued(recipe), learning_rate=recipe.learning_rate / 4)

    def sized(self, questions: Sequence[Question], videos: Videos, given: Collection[str]) -> Self:
        config = super().sized(questions, videos, given)
        if config.blank_only and "blank_rate" not in given and config.batch_size < FULL_BATCH:
            # Few questions tend to be alike. Standardising them magnifies RoBERTa's drift, which upsets the head.
            config = replace(config, blank_rate=self.blank_rate * config.batch_size / FULL_BATCH)
        if all(question.options for question in questions):
            config = config._without(("video_words",), "questions without options", given)
        if "epochs" not in given and not config.multiple_choice:
            share = share_of_lone_answers(questions)
            fewer = [epochs for least, epochs in EPOCHS_ABOVE_SHARE.items() if share > least]
            config = replace(config, epochs=min([self.epochs, *fewer]))
        if not has_text_tower(videos.specs.get("clip")):
            need = "CLIP features whose model is known (--clip-model of `reelqa cache import`)"
            config = config._without(("tied_answers", "similarity"), need, given)
        return config

    def tuned_layers(self, questions: int) -> int:
        return 3 if self.blank_only and questions >= LARGE else 1

    def for_language(self, language: MaskedLanguageModel, questions: int, given: Collection[str]) -> Self:
        config = self
        if not self.cloze:
            config = config._without(("full_stop", "blank_only", "language_prior"), "cloze=true", given)
        if not language.is_roberta:
            config = config._without(("blank_only", "language_prior"), "a RoBERTa as language_model", given)
        if config.language_prior and language.is_pretrained and not language.predictor_weights:
            need = "a language model that was saved with an lm_head, tied to its word vectors"
            config = config._without(("language_prior",), need, given)
        return super(GroundedConfig, config).for_language(language, questions, given)

    def _without(self, names: Sequence[str], need: str, given: Collection[str]) -> Self:
        """Turn off the parts that lack what they need, but refuse one that the user asked for."""
        for name in names:
            if name in given and (value := getattr(self, name)):
                raise ReelError(f"{name}={str(value).lower()} needs {need}: leave it out")
        return self.updated({name: type(getattr(self, name))() for name in names})

    def unused(self) -> dict[str, str]:
        unused = super().unused()
        if not self.denoiser:
            unused |= dict.fromkeys(("heads", "dropout"), "without a denoiser")
        if not self.similarity:
            unused["similarity_start"] = "with similarity=false"
        if self.blank_only:
            unused["backbone_rate"] = "with blank_only=true, which has blank_rate"
        else:
            unused["blank_rate"] = "where whole layers are tuned (--set blank_only=true tunes the blank's path)"
        if self.blind and self.video_words:
            unused["video_words"] = "with --blind"
        return unused
