"""The generator's settings, and choosing its inputs."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from reelqa.cache.spec import KIND_NAME
from reelqa.common.errors import ReelError
from reelqa.common.records import Dataset
from reelqa.common.settings import fraction, positive
from reelqa.train.data.videos import BOXES, METADATA, SIDE_INPUTS, SUBTITLES, side_inputs_of
from reelqa.train.heads.config import LoopConfig

from .story import KIND_SEGMENTS, SEGMENTS, StoryFormat

LETTERS = {"S": "subtitles", "M": "visual metadata", "V": "I3D features", "B": "box features", "C": "CLIP features"}
LETTER_OF_KIND = {"i3d": "V", "boxes": "B", "clip": "C"}
KIND_OF_LETTER = {letter: kind for kind, letter in LETTER_OF_KIND.items()}
SIDE_INPUT_OF_LETTER = {"S": SUBTITLES, "M": METADATA, "B": BOXES}
AUTO = "auto"


@dataclass(frozen=True, kw_only=True)
class GeneratorConfig(LoopConfig):
    adaptive: ClassVar = ("inputs", "max_positions", "questions_per_row", "batch_tokens", "accumulate")
    derived: ClassVar = (*LoopConfig.derived, "segments", "lower_case")
    incidental: ClassVar = (*LoopConfig.incidental, "batch_tokens", "beams", "top_p", "rows")
    decoding_settings: ClassVar = {"beam": "beams", "nucleus": "top_p"}
    not_inherited: ClassVar = ("questions_per_row", "batch_tokens", "accumulate")

    epochs: int = positive(5)
    batch_size: int = positive(32)
    weight_decay: float = 1e-5
    language_model: str = "openai-community/gpt2"
    inputs: str = "auto"  # any of S, M, V, B and C, and of other kinds of feature, with commas
    max_positions: int = positive(1024)
    answer_tokens: int = positive(32)  # the answer's allowance, its end token included
    questions_per_row: int = positive(4)  # that share one pass over their video's context in training
    batch_tokens: int = 0  # the most positions in a pass; 0 takes what suits the device
    accumulate: bool = False  # a step with more positions takes several passes, and not fewer questions
    feature_dropout: float = fraction(0.0)
    beams: int = positive(5)
    top_p: float = positive(0.9, at_most=1)
    segments: str = ",".join(SEGMENTS)  # the rows of their table, so that a later release can add to them
    lower_case: bool = False  # whether it learned only such answers, and so reads options in lower case

    def __post_init__(self) -> None:
        if self.inputs != AUTO:
            object.__setattr__(self, "inputs", _in_order(self.inputs.split(",")))

    @property
    def chosen(self) -> list[str]:
        return [] if self.inputs in (AUTO, "") else self.inputs.split(",")

    @property
    def kinds(self) -> list[str]:
        return [KIND_OF_LETTER.get(name, name) for name in self.chosen if name not in ("S", "M")]

    @property
    def side_inputs(self) -> list[str]:
        return [side for letter, side in SIDE_INPUT_OF_LETTER.items() if letter in self.chosen]

    @property
    def story(self) -> StoryFormat:
        segments = {name: number for number, name in enumerate(self.segments.split(","))}
        return StoryFormat(self.kinds, "S" in self.chosen, "M" in self.chosen, segments)

    def may_read(self, kind: str) -> bool:
        return self.inputs == AUTO or kind in self.kinds

    def unused(self) -> dict[str, str]:
        has_rows = self.inputs == AUTO or self.kinds
        of_rows = dict.fromkeys(("feature_dropout", "frames"), "without features among the inputs")
        return super().unused() | ({} if has_rows else of_rows)

    def is_automatic(self, name: str) -> bool:
        return (name, getattr(self, name)) in {("inputs", AUTO), ("batch_tokens", 0)}

    def with_inputs(self, dataset: Dataset, kinds: Sequence[str]) -> Self:
        """Settle `auto` as all that the set has, with these kinds of feature. Inputs that it lacks are refused."""
        if self.blind:
            if self.chosen:
                raise ReelError(
                    f"--blind reads only the question, and so not --inputs {self.inputs}: give one of the two"
                )
            return replace(self, inputs="")
        self._require_sound_side_files(dataset)
        held = side_inputs_of(dataset.clips.values())
        texts = [letter for letter in "SM" if SIDE_INPUT_OF_LETTER[letter] in held]
        config = replace(self, inputs=",".join([*texts, *kinds])) if self.inputs == AUTO else self
        if not config.chosen:
            raise ReelError(
                f"{dataset.name} has no input for the generator: run `reelqa extract`, or train with --blind"
            )
        if lacking := [letter for letter in "SM" if letter in config.chosen and letter not in texts]:
            raise ReelError(f"--inputs {lacking[0]} needs {LETTERS[lacking[0]]}, and {dataset.name} has none")
        new_segments = [kind for kind in config.kinds if kind not in KIND_SEGMENTS]
        return replace(config, segments=",".join([*SEGMENTS, *new_segments]))

    def _require_sound_side_files(self, dataset: Dataset) -> None:
        for field, fault in dataset.faults.items():
            letters = [letter for letter, side in SIDE_INPUT_OF_LETTER.items() if SIDE_INPUTS[side] == field]
            if self.inputs == AUTO or set(letters) & set(self.chosen):
                raise ReelError(f"{fault}. Mend or remove that file, or give --inputs without {' and '.join(letters)}.")


def _in_order(names: Collection[str]) -> str:
    """The letters in their usual order, and then other kinds of feature."""
    stripped = {name.strip() for name in names} - {""}
    inputs = {name.upper() if len(name) == 1 else LETTER_OF_KIND.get(name, name) for name in stripped}
    others = sorted(inputs - LETTERS.keys())
    if unknown := [name for name in others if not re.fullmatch(KIND_NAME, name)]:
        choices = ", ".join(f"{letter} ({name})" for letter, name in LETTERS.items())
        raise ReelError(f"unknown inputs {', '.join(unknown)}: give any of {choices} or another kind, with commas")
    return ",".join([*(letter for letter in LETTERS if letter in inputs), *others])
