"""Several texts in one cell."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from reelqa.common.errors import ReelError

from .files import tidy

# As pandas writes a list, or a NumPy array, which has no commas.
ITEM = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?(?:0|[1-9]\d*+)(?:\.\d*+)?""", re.S)
WRITTEN_LIST = re.compile(rf"\[\s*+(?:(?:{ITEM.pattern})(?:[\s,]++|(?=\])))*+\]", re.S)
SEPARATORS = "\n|;"  # commas stand in too many answers


def items_of(cell: Any, where: str, separated: bool = False) -> list[str]:
    """A list's texts, or else the one text. With `separated`, plain text is a list too where it has a separator."""
    if isinstance(cell, str) and not (separated or "[" in cell):
        return [tidy(cell)]
    if isinstance(cell, str):
        cell = _parsed(cell.strip(), where, separated)
    return [_plain(item, where) for item in (cell if isinstance(cell, list | tuple) else [cell])]


def labelled_items(cell: Any, where: str) -> tuple[list[str], list[str]]:
    """As `items_of`, after the keys where the cell is a JSON object."""
    with suppress(ValueError, RecursionError):
        cell = json.loads(cell) if isinstance(cell, str) and cell.startswith("{") else cell
    if not isinstance(cell, dict):
        return [], items_of(cell, where, separated=True)
    keys = sorted(cell, key=lambda key: (len(key), key))
    return keys, [_plain(cell[key], where) for key in keys]


def _parsed(text: str, where: str, separated: bool) -> Any:
    if text.startswith("["):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
        with suppress(SyntaxError, ValueError):
            if WRITTEN_LIST.fullmatch(text):
                return [ast.literal_eval(item) for item in ITEM.findall(text)]
        if text[1:2] in ("'", '"'):
            raise ReelError(f"""{where}: {text[:80]} is not a whole list; write it as ["one", "two"]""")
    separator = next((mark for mark in SEPARATORS if mark in text), None) if separated else None
    return text.split(separator) if separator else text


def _plain(item: Any, where: str) -> str:
    if isinstance(item, list | dict):
        raise ReelError(f"{where}: an option or answer must be one text or number, not a list or an object")
    if isinstance(item, float):
        return "" if item != item else str(item).removesuffix(".0")
    return "" if item is None else tidy(str(item))
