"""The settings that every head shares, and reading settings from text."""

import math
import operator
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, get_args

from reelqa.common.errors import ReelError

MAX_FILE_BYTES = 16 * 2**10
MAX_LINE_BYTES = 1000  # the time and memory to parse a key grow with the square of its length
COMPARISONS = {"above": operator.gt, "at least": operator.ge, "below": operator.lt, "at most": operator.le}


def positive(default: float, at_most: float | None = None) -> Any:
    return field(default=default, metadata={"above": 0} | ({"at most": at_most} if at_most else {}))


def fraction(default: float) -> Any:
    return field(default=default, metadata={"at least": 0, "below": 1})


@dataclass(frozen=True, kw_only=True)
class LoopConfig:
    """Each head's configuration extends this, so that all of a run's settings are one flat list."""

    adaptive: ClassVar[tuple[str, ...]] = ()  # the settings that follow the data or the model, unless they are given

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

    def updated(self, changes: Mapping[str, Any]) -> Self:
        """A copy with settings given as values or as text. Unknown names and impossible values are refused."""
        known = {setting.name: setting for setting in fields(self)}
        parsed = {}
        for name, value in changes.items():
            if name not in known:
                raise ReelError(f"unknown setting {name!r}. This head and recipe have: {', '.join(known)}")
            if isinstance(value, Collection) and not isinstance(value, str):
                raise ReelError(f"setting {name}: it must be one number, word or text, not a list or table")
            try:
                parsed[name] = _parse(str(value), known[name].type, known[name].metadata)
            except ValueError as error:
                raise ReelError(f"setting {name}={value}: {error}") from error
        return replace(self, **parsed)

    def capped(self, name: str, most: int, reason: str, given: Collection[str]) -> Self:
        """Lower a recipe's value to `most`, but refuse a user's. `reason` follows "more than"."""
        value = getattr(self, name)
        if value > most and name in given:
            raise ReelError(f"{name}={value} is more than {reason}: give --set {name}={most} or less")
        return self.updated({name: min(value, most)})

    def unused(self) -> dict[str, str]:
        """The settings that the others leave without effect, each with the reason."""
        return {}

    def is_automatic(self, name: str) -> bool:
        """Whether a setting's value leaves the choice to the head, which makes it when a run begins."""
        return False


def _parse(text: str, kind: Any, limits: Mapping[str, float]) -> Any:
    if kind is bool:
        if text.lower() not in ("true", "false"):
            raise ValueError("it must be true or false")
        return text.lower() == "true"
    if kind in (int, float):
        try:
            number = kind(text)
        except ValueError:
            raise ValueError(f"it must be a {'whole ' * (kind is int)}number") from None
        bounds = limits or {"at least": 0}
        if not (number < math.inf and all(COMPARISONS[side](number, bound) for side, bound in bounds.items())):
            raise ValueError("it must be " + " and ".join(f"{side} {bound}" for side, bound in bounds.items()))
        return number
    if get_args(kind) and text not in get_args(kind):
        raise ValueError(f"it must be one of {', '.join(get_args(kind))}")
    return text


def read_settings(path: Path | str) -> dict[str, Any]:
    """Settings from a TOML file of `name = value` lines."""
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES or any(len(line) > MAX_LINE_BYTES for line in content.split(b"\n")):
            raise ValueError(f"the limits are {MAX_FILE_BYTES:,} bytes, and {MAX_LINE_BYTES:,} in a line")
        settings = tomllib.loads(content.decode("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ReelError(f"cannot read the settings in {path} as TOML: {error}") from error
    except RecursionError:
        raise ReelError(f"{path} nests lists or tables: write each setting as `name = value`") from None
    for name, value in settings.items():
        if isinstance(value, dict | list):
            raise ReelError(f"{path}: {name} is a list or table: write each setting as `name = value`")
    return settings
