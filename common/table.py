"""Tables for the terminal that are also valid Markdown, and text that stays text in Markdown and LaTeX."""

import re
from collections.abc import Sequence

MARKUP = re.compile(r"[\\<*`$~&]|\](?=[(\[])|(?<![^\W_])_|_(?![^\W_])")  # an underscore inside a word is none
LATEX = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # a line's end would take them as its own
    | {
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        '"': r"\texttt{\char34}",
    }
)


def table(header: Sequence[object], rows: Sequence[Sequence[object]]) -> str:
    cells = [[str(cell).replace("|", "\\|") for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)


def as_markdown(text: str) -> str:
    return MARKUP.sub(r"\\\g<0>", _one_line(text))


def as_latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", _one_line(text).translate(LATEX))


def _one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)
