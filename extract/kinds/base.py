"""What a kind of feature must say: its options, its weights, which pixels it reads, and the network that encodes them.

Nothing here or in a built-in kind imports torch until a network is loaded, so a cached set is checked in an instant.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from reelqa.cache import FeatureSpec
from reelqa.common.errors import ReelError
from reelqa.common.hub import WEIGHTS, model_file, weights_hash
from reelqa.common.settings import Settings
from reelqa.extract.decode.samplers import Sampler

if TYPE_CHECKING:
    import torch

# uint8 [items, size, size, 3], or [items, window, size, size, 3], to [items, dim]
Network = Callable[["torch.Tensor"], "torch.Tensor"]


@dataclass(frozen=True, kw_only=True)
class KindOptions(Settings):
    """What a user may choose. Every option but `model` goes into the spec's settings, under its own name."""

    model: str


class Model(NamedTuple):
    origin: str  # the name or absolute path that finds it again
    weights: Path


class Kind(ABC):
    """An instance makes the features of one spec."""

    defaults: ClassVar[KindOptions]
    revision: ClassVar[int] = 1  # rises with any change that alters the values, so that old and new never mix
    per_person: ClassVar[bool] = False  # its sampler reads the clip's people, which are then part of each key
    has_low_precisions: ClassVar[bool] = False  # whether its fused network runs in fp8 and int8
    gpu_batch: ClassVar[int] = 32  # items; halved where memory is short
    cpu_batch: ClassVar[int] = 1

    def __init__(self, spec: FeatureSpec) -> None:
        if spec.settings.get("revision") != self.revision:
            raise ReelError(
                f"{spec} was made by revision {spec.settings.get('revision')} of the kind {spec.kind}, "
                f"and the features of this one, {self.revision}, differ. Extract them anew, and train again."
            )
        if added := [option.name for option in fields(self.defaults) if option.name not in (*spec.settings, "model")]:
            raise ReelError(
                f"{spec} was made before the kind {spec.kind} had the option {added[0]}. "
                "Give the plug-in as it was then, or extract anew and train again."
            )
        self.spec, self.settings = spec, spec.settings

    @classmethod
    def find_model(cls, name: str) -> Model:
        """As it stands, it finds a transformers model in a folder or on the hub."""
        weights = model_file(name, WEIGHTS, extras=("config.json", "preprocessor_config.json"))
        return Model(absolute_if_local(name), weights)

    @classmethod
    @abstractmethod
    def describe(cls, model: Model) -> dict[str, Any]:
        """JSON values: "dim", the width of a row, and all beside the weights and options that decides the features."""

    @classmethod
    def describe_imported(cls, spec: FeatureSpec, rows: int) -> dict[str, Any] | None:
        """The settings that give a new video features like an imported set's, if those are known."""
        return None

    @abstractmethod
    def sampler(self) -> Sampler:
        """Which frames to read, and how to cut them to size."""

    @abstractmethod
    def load(self, weights: Path, device: torch.device) -> Network:
        """The network as its library has it, in fp32 and in eval mode. It is run under autocast, without gradients."""

    def load_fused(self, weights: Path, device: torch.device, dtype: torch.dtype) -> Network | None:
        """A faster network with the same results, if there is one for this model."""
        return None

    def weights(self) -> Path:
        """The file that made this spec's features."""
        kind, origin = self.spec.kind, self.spec.origin
        if os.path.isabs(origin) and not os.path.exists(origin):
            raise ReelError(
                f"the {kind} model {origin} does not exist. If it has moved, give its new place: "
                f"to `extract` as --set {kind}.model=PLACE, or to `ask` and `serve` as --weights {kind}=PLACE."
            )
        file = self.find_model(origin).weights
        if weights_hash(file) != self.settings["weights"]:
            raise ReelError(f"{file} is not the model that made the {kind} features: its SHA-256 differs")
        return file


def absolute_if_local(name: str) -> str:
    path = os.path.expanduser(name)
    return os.path.abspath(path) if os.path.exists(path) else name


def square_side(size: int | list[int], model: str) -> int:
    if isinstance(size, int):
        return size
    height, width = size
    if height != width:
        raise ReelError(f"{model} takes {width}x{height} images, and only square ones are supported")
    return height
