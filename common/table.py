"""Tables for the terminal that are also valid Markdown, and text that stays text there."""

import re
from collections.abc import Sequence

MARKUP = re.compile(r"[\\<*`$~&]|\](?=[(\[])|(?<![^\W_])_|_(?![^\W_])")  # an underscore inside a word is none


def table(header: Sequence[object], rows: Sequence[Sequence[object]]) -> str:
    cells = [[str(cell).replace("|", "\\|") for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths, strict=True)) + " |" for row in cells)


def as_markdown(text: str) -> str:
    return MARKUP.sub(r"\\\g<0>", one_line(text))


def one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)
