"""The settings that every head shares, and reading settings from text."""

import math
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal, Self, get_args

from ..common.errors import ReelError


def positive(default: float) -> Any:
    return field(default=default, metadata={"above": 0})


def fraction(default: float) -> Any:
    return field(default=default, metadata={"below": 1})


@dataclass(frozen=True, kw_only=True)
class LoopConfig:
    """Each head's configuration extends this, so that all of a run's settings are one flat list."""

    epochs: int = positive(10)
    seed: int = 0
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
            try:
                parsed[name] = _parse(str(value), known[name].type, known[name].metadata)
            except ValueError as error:
                raise ReelError(f"setting {name}={value}: {error}") from error
        return replace(self, **parsed)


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
        if not limits.get("above", -math.inf) < number < limits.get("below", math.inf) or number < 0:
            bounds = {"at least": 0, **limits} if "above" not in limits else limits
            raise ValueError("it must be " + " and ".join(f"{side} {bound}" for side, bound in bounds.items()))
        return number
    if get_args(kind) and text not in get_args(kind):
        raise ValueError(f"it must be one of {', '.join(get_args(kind))}")
    return text


def read_settings(path: Path | str) -> dict[str, Any]:
    """Settings from a TOML file of `name = value` lines."""
    try:
        return tomllib.loads(Path(path).read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ReelError(f"cannot read the settings in {path} as TOML: {error}") from error
