"""Settings as frozen dataclasses, and reading their values from text."""

import math
import operator
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal, Self, get_args, get_origin, get_type_hints

from .errors import ReelError

MAX_FILE_BYTES = 16 * 2**10
MAX_LINE_BYTES = 1000  # the time and memory to parse a key grow with the square of its length
COMPARISONS = {"above": operator.gt, "at least": operator.ge, "below": operator.lt, "at most": operator.le}


def positive(default: float, at_most: float | None = None) -> Any:
    return field(default=default, metadata={"above": 0} | ({"at most": at_most} if at_most else {}))


def fraction(default: float) -> Any:
    return field(default=default, metadata={"at least": 0, "below": 1})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each field is a bool, int, float, str or Literal of words. A number is at least 0, unless its metadata says."""

    def updated(self, changes: Mapping[str, Any]) -> Self:
        """A copy with settings given as values or as text. Unknown names and impossible values are refused."""
        limits = {setting.name: setting.metadata for setting in fields(self)}
        types = get_type_hints(type(self))
        parsed = {}
        for name, value in changes.items():
            if name not in limits:
                raise ReelError(f"unknown setting {name!r}. There are: {', '.join(limits)}")
            if isinstance(value, Collection) and not isinstance(value, str):
                raise ReelError(f"setting {name}: it must be one number, word or text, not a list or table")
            try:
                parsed[name] = _parse(str(value), types[name], limits[name])
            except ValueError as error:
                raise ReelError(f"setting {name}={value}: {error}") from error
        return replace(self, **parsed)


def _parse(text: str, kind: Any, limits: Mapping[str, float]) -> Any:
    if kind is str:
        return text
    if kind is bool:
        if text.lower() not in ("true", "false"):
            raise ValueError("it must be true or false")
        return text.lower() == "true"
    if kind in (int, float):
        return _parse_number(text, kind, limits or {"at least": 0})
    if get_origin(kind) is not Literal:
        raise ValueError("its type must be bool, int, float, str or a Literal of words")
    if text not in get_args(kind):
        raise ValueError(f"it must be one of {', '.join(map(str, get_args(kind)))}")
    return text


def _parse_number(text: str, kind: type[int] | type[float], limits: Mapping[str, float]) -> float:
    try:
        number = kind(text)
    except ValueError:
        raise ValueError("it must be a whole number" if kind is int else "it must be a number") from None
    if not (number < math.inf and all(COMPARISONS[side](number, limit) for side, limit in limits.items())):
        raise ValueError("it must be " + " and ".join(f"{side} {limit}" for side, limit in limits.items()))
    return number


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
