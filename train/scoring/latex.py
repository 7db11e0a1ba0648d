"""A LaTeX table that needs no package, fits the page, and keeps its text as text."""

import re
from collections.abc import Mapping, Sequence

from reelqa.common.table import one_line

Cells = Mapping[str, str]  # one row's, by heading

ESCAPES = str.maketrans(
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
# In em. The line is that of the article class, which is the narrowest of the usual ones across a page.
LINE, LETTER, CAPITAL, PADDING, NARROWEST = 37, 0.5, 0.75, 0.9, 8


def latex_table(caption: str, labels: Sequence[Cells], figures: Sequence[Cells]) -> str:
    """Where a column for each label would be too wide, they share one that wraps."""
    room = LINE - _width(figures)
    if _width(labels) <= max(room, NARROWEST):
        columns, texts = "l" * len(labels[0]), [list(map(_escaped, label.values())) for label in labels]
        headings = list(labels[0])
    else:
        columns = f"p{{{max(room - PADDING, NARROWEST):.0f}em}}"
        headings = list(labels[0]) if len(labels[0]) == 1 else ["model"]
        texts = [[_in_words(label, labels[0] if number else {})] for number, label in enumerate(labels)]
        caption += " Each row names only what differs from the first." * (len(labels) > 1 and len(labels[0]) > 1)
    header = [_escaped(name) for name in (*headings, *figures[0])]
    rows = [[*own, *map(_signed, cells.values())] for own, cells in zip(texts, figures, strict=True)]
    lines = [
        r"\begin{table}",
        r"  \centering\small\setlength{\tabcolsep}{4pt}",
        f"  \\caption{{{_escaped(caption)}}}\\smallskip",
        f"  \\begin{{tabular}}{{{columns}{'r' * len(figures[0])}}}",
        r"    \hline",
        _line(header),
        r"    \hline",
        *map(_line, rows),
        r"    \hline",
        r"  \end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines)


def _width(rows: Sequence[Cells]) -> float:
    def of(text: str) -> float:
        return sum(CAPITAL if character.isupper() else LETTER for character in text)

    return sum(max(map(of, [name, *(row[name] for row in rows)])) + PADDING for name in rows[0])


def _in_words(label: Cells, first: Cells) -> str:
    """What is not the first row's. A row without settings, such as another system's, has only its name."""
    differing = {name: text for name, text in label.items() if text != first.get(name, "")}
    has_settings = len(label) > 1 and any(text for name, text in label.items() if name != "run")
    told = [text if name == "run" else f"{name}={text or 'n/a'}" for name, text in differing.items()]
    told = told if has_settings else list(filter(None, label.values()))
    breakable = re.sub(r"/|\\_", r"\g<0>\\allowbreak{}", _escaped(", ".join(told)))
    return rf"\raggedright\hangindent=1em {{}}{breakable}"


def _line(cells: Sequence[str]) -> str:
    return f"    {' & '.join(cells)} \\\\"


def _signed(figure: str) -> str:
    return re.sub("[-+]", r"$\g<0>$", figure)


def _escaped(text: str) -> str:
    return re.sub("-(?=-)", "-{}", one_line(text).translate(ESCAPES))
