"""The settings of a head that chooses from a vocabulary, and those of them that follow from the training data."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

from reelqa.common.errors import ReelError
from reelqa.common.limits import MAX_FRAMES
from reelqa.common.progress import note
from reelqa.common.records import Question
from reelqa.common.settings import fraction, positive
from reelqa.train.data.videos import Videos
from reelqa.train.heads.config import LoopConfig
from reelqa.train.heads.language.masked import MaskedLanguageModel

BY_THE_RECIPE = -1
SMALLEST_BATCH = 4
USUAL_ROWS = 16  # the paper's, and the fewest that are read of a kind whose length varies
LONG_ROWS = 256  # the most that are read, unasked, of an extracted kind whose length varies


@dataclass(frozen=True, kw_only=True)
class VocabularyConfig(LoopConfig):
    adaptive: ClassVar[tuple[str, ...]] = ("batch_size", "min_steps", "max_tokens", "frozen_layers")
    not_inherited: ClassVar[tuple[str, ...]] = ("min_steps",)

    language_model: str = "FacebookAI/roberta-base"
    frozen_layers: int = field(default=BY_THE_RECIPE, metadata={"at least": -1})  # from the bottom
    max_tokens: int = positive(8192)  # the longest question, at a token a byte
    cloze: bool = True  # put a blank for the answer after the question, as in the language model's pretraining
    min_steps: int = 75  # an epoch's fewest steps: a small set gets smaller batches
    max_answers: int = positive(4000)
    label_smoothing: float = fraction(0.0)

    def __post_init__(self) -> None:
        if self.max_tokens < (least := 5 + len(self.after_blank)):
            raise ReelError(
                f"max_tokens={self.max_tokens} leaves no room for the question; it must be at least {least}"
            )

    @property
    def mixes_lengths(self) -> bool:
        """In a batch. Else batch norm would take away what questions of one length have in common."""
        return False

    @property
    def after_blank(self) -> str:
        """The character that ends a cloze, if any."""
        return ""

    @property
    def advances_only_blanks(self) -> bool:
        """Whether the other tokens of a question stop at the last frozen layer."""
        return False

    def tuned_layers(self, questions: int) -> int:
        """From the top, where `frozen_layers` leaves that to the recipe."""
        return 1

    def for_language(self, language: MaskedLanguageModel, questions: int, given: Collection[str]) -> Self:
        """Settle what depends on the language model. Settings that have been through this stay as they are."""
        config, name, depth = self, self.language_model, len(language.layers)
        if self.frozen_layers == BY_THE_RECIPE:
            config = replace(self, frozen_layers=max(depth - self.tuned_layers(questions), 0))
        config = config.capped("frozen_layers", depth, f"the layers of {name}", given)
        return config.capped("max_tokens", language.positions, f"the positions of {name}", given)

    def is_automatic(self, name: str) -> bool:
        return name == "frozen_layers" and self.frozen_layers == BY_THE_RECIPE

    def sized(self, questions: Sequence[Question], videos: Videos, given: Collection[str]) -> Self:
        rows = {kind: self._rows_to_read(kind, questions, videos) for kind in videos.specs}
        return self._with_enough_steps(len(questions), given).with_rows(rows)

    def _with_enough_steps(self, questions: int, given: Collection[str]) -> Self:
        if not self.min_steps or ("batch_size" in given and "min_steps" not in given):
            return replace(self, min_steps=0)
        largest = max(questions // self.min_steps, SMALLEST_BATCH)
        config = self.capped("batch_size", largest, f"min_steps={self.min_steps} allows", given)
        steps = math.ceil(questions / config.batch_size)
        if "batch_size" not in given and "min_steps" in given and steps < self.min_steps:
            raise ReelError(
                f"min_steps={self.min_steps} is more than {questions:,} questions give in batches of "
                f"{config.batch_size}: give --set min_steps={steps} or less"
            )
        return config

    def _rows_to_read(self, kind: str, questions: Sequence[Question], videos: Videos) -> int:
        """As many as the longest training video has."""
        spec, lengths = videos.specs[kind], videos.lengths(kind, questions)
        longest = max(lengths)
        if self.frames:
            return longest
        excess = f"{spec} has up to {longest:,} rows a video"
        is_as_chosen = spec.imported or "frames" in spec.settings  # and not by the videos' length
        if is_as_chosen and longest > MAX_FRAMES:
            raise ReelError(
                f"{excess}, and this head reads at most {MAX_FRAMES:,}. "
                f"To spread that many over each video, add --set frames={MAX_FRAMES}"
            )
        if not is_as_chosen and longest > LONG_ROWS:
            note(f"{excess}: {LONG_ROWS} are spread evenly over longer videos. For another number, --set frames=N.")
            return LONG_ROWS
        return longest if len(lengths) == 1 and is_as_chosen else max(longest, USUAL_ROWS)
