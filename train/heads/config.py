"""The settings that every head shares."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Literal, Self

from reelqa.common.errors import ReelError
from reelqa.common.limits import MAX_FRAMES
from reelqa.common.records import Dataset
from reelqa.common.settings import Settings, positive
from reelqa.train.data.videos import Videos


@dataclass(frozen=True, kw_only=True)
class LoopConfig(Settings):
    """Each head's configuration extends this, so that all of a run's settings are one flat list."""

    adaptive: ClassVar[tuple[str, ...]] = ()  # the settings that follow the data or the model, unless they are given
    derived: ClassVar[tuple[str, ...]] = ("rows",)  # those that always do
    incidental: ClassVar[tuple[str, ...]] = ("cuda_graphs", "precision")  # the model that is trained stays the same
    decoding_settings: ClassVar[Mapping[str, str]] = {}  # the incidental setting that steers each decoding

    # Beside the loop's own, the settings that a run does not take over from the one that it begins from.
    not_inherited: ClassVar[tuple[str, ...]] = ()
    earlier_values: ClassVar[Mapping[str, Any]] = {}  # of settings, for runs that were stored before they existed

    epochs: int = positive(10)
    seed: int = field(default=0, metadata={"at least": 0, "below": 2**63})
    batch_size: int = positive(128)  # questions a step, over all ranks
    learning_rate: float = positive(1e-4)
    backbone_rate: float = positive(1.0)  # the language model's share of the learning rate
    weight_decay: float = 5e-6
    warmup_epochs: float = 0.0
    decay: bool = False  # let the rate fall linearly to zero
    halving_epochs: int = 0  # halve the rate after every so many epochs; 0 never does
    average_epochs: float = 0.0  # horizon of the moving average of the weights; 0 keeps the last weights
    max_gradient_norm: float = 0.0  # 0 leaves gradients unclipped
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    cuda_graphs: bool = True
    blind: bool = False  # the question-only baseline
    frames: int = field(default=0, metadata={"at least": 0, "at most": MAX_FRAMES})  # read of each video; 0 is all
    rows: str = ""  # how many of each kind the head was built for, as in "clip:16,i3d:40"

    @property
    def rows_by_kind(self) -> dict[str, int]:
        pairs = (pair.split(":") for pair in self.rows.split(",") if pair)
        return {kind: int(count) for kind, count in pairs}

    @property
    def language_rate(self) -> float:
        """The share of the learning rate at which the language model trains."""
        return self.backbone_rate

    def with_rows(self, rows: Mapping[str, int]) -> Self:
        return replace(self, rows=",".join(f"{kind}:{count}" for kind, count in rows.items()))

    def visible(self, videos: Videos) -> Videos:
        """What the head gets of the videos. It is applied outside the head, so that it holds for every one."""
        return videos.blinded() if self.blind else videos.with_frames(self.frames)

    def capped(self, name: str, most: int, reason: str, given: Collection[str]) -> Self:
        """Lower a recipe's value to `most`, but refuse a user's. `reason` follows "more than"."""
        value = getattr(self, name)
        if value > most and name in given:
            raise ReelError(f"{name}={value} is more than {reason}: give --set {name}={most} or less")
        return self.updated({name: min(value, most)})

    def for_dataset(self, dataset: Dataset, given: Collection[str]) -> Self:
        """With the values that the recipe has for a published set, where the user gave none."""
        return self

    def continued(self, recipe: Self) -> Self:
        """For a run that begins from one with these settings: the same model, trained as the recipe says."""
        of_training = {setting.name for setting in fields(LoopConfig)} - {"blind", "frames", "rows"}
        return replace(self, **{name: getattr(recipe, name) for name in (*of_training, *self.not_inherited)})

    def fixed_by_weights(self) -> tuple[str, ...]:
        """The settings in which a run cannot differ from the one that it begins from, though the weights would fit."""
        return tuple(name for name in ("language_model", "blind") if hasattr(self, name))

    def incidental_for(self, decoding: str | None) -> set[str]:
        """The settings that make no other model where runs are scored with this decoding."""
        return set(self.incidental) - {self.decoding_settings.get(decoding or "")}

    def may_read(self, kind: str) -> bool:
        """Whether these settings leave room for a kind of feature."""
        return True

    def unused(self) -> dict[str, str]:
        """The settings that the others leave without effect, each with the reason."""
        return {"frames": "with --blind"} if self.blind else {}

    def is_automatic(self, name: str) -> bool:
        """Whether a setting's value leaves the choice to the head, which makes it when a run begins."""
        return False
