"""What `compare` returns, and its table in Markdown, CSV, JSON and LaTeX."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from reelqa.common.errors import ReelError
from reelqa.common.records import answer_key
from reelqa.common.table import as_latex, as_markdown, table
from reelqa.train.answer_files import csv_text
from reelqa.train.runs.labels import cell

from .figures import MSE, SEEN_COLUMNS, seen_cells
from .side_by_side import ModelScores, Result

DIFFERENCE = "paired difference from the first"
DEVIATION, EACH_SEED, ERROR = "SD over seeds", "each seed", "its SE over seeds"
IN_LATEX = {  # a page is narrow. A column without a heading is left out.
    MSE: "MSE",
    DIFFERENCE: "difference",
    DEVIATION: "SD",
    EACH_SEED: "",
    ERROR: "",
    **dict(zip(SEEN_COLUMNS, ("seen videos", "on unseen"), strict=True)),
}
WHO_IS_RIGHT = {(True, True): "both", (True, False): "1", (False, True): "2", (False, False): "neither"}


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """Printed, it is its table in Markdown."""

    split: str
    measure: str  # "accuracy" or, for counts, "mse"
    questions: int
    videos: int
    chance: float | None  # where the questions have options
    rows: list[ModelScores]
    notes: list[str]  # why some scores may mislead
    results: list[Result] = field(repr=False, compare=False)  # each run's, in the order given

    def __str__(self) -> str:
        return self.text()

    def text(self, format: str = "markdown") -> str:
        if format not in FORMATS:
            raise ReelError(f"unknown format {format!r}: there are {', '.join(FORMATS)}")
        return FORMATS[format](self)

    def records(self) -> list[dict[str, Any]]:
        """The rows with one plain value a column, as for `pandas.DataFrame`."""

        def bounded(name: str, values: Sequence[Any] | None) -> dict[str, Any]:
            return dict(zip((name, f"{name}_low", f"{name}_high"), values or [None] * 3, strict=True))

        return [
            {
                "run": row.name,
                **row.settings,
                "seeds": _seeds(row),
                **bounded(self.measure, row.score),
                "sd_over_seeds": row.deviation,
                **bounded("difference", row.difference),
                "difference_se_over_seeds": row.difference_error,
                "seen_videos": row.seen_videos,
                "accuracy_unseen": row.accuracy_unseen,
                "dataset": row.dataset,
                "split": self.split,
            }
            for row in self.rows
        ]

    def disagreements(self) -> list[dict[str, Any]]:
        """The questions to which two runs give different answers. In the columns' names, 1 is the run given first."""
        require_two(len(self.results))
        parted = []
        for one, other in zip(*(result.predictions for result in self.results), strict=True):
            if len({row["prediction"] and answer_key(row["prediction"]) for row in (one, other)}) > 1:
                own = ("prediction", "confidence")
                line = {name: one[name] for name in one if name not in (*own, "correct", "option_index")}
                line |= {f"{name}_{number}": row[name] for number, row in ((1, one), (2, other)) for name in own}
                parted.append(line | {"right": WHO_IS_RIGHT[one["correct"], other["correct"]]})
        return parted


def require_two(runs: int) -> None:
    if runs != 2:
        raise ReelError(f"--diff lists where two runs part, and these are {runs}: give two")


def _seeds(row: ModelScores) -> int | None:
    return None if None in row.by_seed else len(row.by_seed)


def _caption(comparison: Comparison) -> str:
    caption = f"{comparison.split}: {comparison.questions:,} questions"
    caption += f"; 95% intervals over the {comparison.videos:,} videos"
    caption += ", for these seeds" * any(row.deviation is not None for row in comparison.rows)
    return caption + (f"; chance is {comparison.chance:.1f}" if comparison.chance else "")


def _figures(comparison: Comparison) -> list[dict[str, str]]:
    """Each row's, as text. Only the columns that say something are there."""
    rows = comparison.rows
    measure, places = (MSE, 2) if comparison.measure == "mse" else ("accuracy", 1)
    has_seeds = any(row.deviation is not None for row in rows)
    has_models = "seed" not in rows[0].settings

    def number(value: float | None) -> str:
        return "" if value is None else f"{value:.{places}f}"

    def figures(row: ModelScores) -> dict[str, str]:
        cells = {"seeds": cell(_seeds(row))} if has_seeds and has_models else {}
        cells[measure] = row.score.text("", places)
        if has_seeds:
            cells[DEVIATION] = number(row.deviation)
        if has_seeds and has_models:
            cells[EACH_SEED] = ", ".join(map(number, row.by_seed.values()))
        if len(rows) > 1:
            cells[DIFFERENCE] = row.difference.text("+", places) if row.difference else ""
        if has_seeds and has_models:
            cells[ERROR] = (number(row.difference_error) or "unknown: one seed") if row.difference else ""
        if any(other.seen_videos for other in rows):
            cells |= zip(SEEN_COLUMNS, seen_cells(vars(row) | {"videos": comparison.videos}), strict=True)
        return cells

    return list(map(figures, rows))


def _labels(comparison: Comparison) -> list[dict[str, str]]:
    has_sets = len({row.dataset for row in comparison.rows}) > 1
    return [
        {"run": row.name}
        | {name: cell(value) for name, value in row.settings.items()}
        | ({"scored on": row.dataset} if has_sets else {})
        for row in comparison.rows
    ]


def _markdown(comparison: Comparison) -> str:
    labels, figures = _labels(comparison), _figures(comparison)
    rows = [[*map(as_markdown, label.values()), *own.values()] for label, own in zip(labels, figures, strict=True)]
    notes = "\n".join(map(as_markdown, comparison.notes))
    return "\n\n".join(filter(None, [_caption(comparison), table([*labels[0], *figures[0]], rows), notes]))


def _latex(comparison: Comparison) -> str:
    """It needs no package. Folders are named only where the settings do not tell every row."""
    labels, figures = _labels(comparison), _figures(comparison)
    settings = {tuple(row.settings.values()) for row in comparison.rows}
    are_runs = all(map(_seeds, comparison.rows))
    needs_names = len(settings) < len(labels) or not are_runs or not comparison.rows[0].settings
    named = [name for name in labels[0] if name != "run" or needs_names]
    scored = [name for name in figures[0] if IN_LATEX.get(name, name)]

    def line(cells: Sequence[str]) -> str:
        return f"    {' & '.join(cells)} \\\\"

    def signed(figure: str) -> str:
        return re.sub("[-+]", r"$\g<0>$", figure)

    body = [
        line([*(as_latex(label[name] or _blank(label, name)) for name in named), *(signed(own[n]) for n in scored)])
        for label, own in zip(labels, figures, strict=True)
    ]
    meanings = {DEVIATION: "SD is over the seeds.", DIFFERENCE: "Differences are from the first row, and paired."}
    sentences = [f"{_caption(comparison)}.", *(text for name, text in meanings.items() if name in scored)]
    caption = " ".join([*sentences, *comparison.notes])
    lines = [
        r"\begin{table}",
        r"  \centering\small",
        f"  \\caption{{{as_latex(caption[0].upper() + caption[1:])}}}",
        f"  \\begin{{tabular}}{{{'l' * len(named)}{'r' * len(scored)}}}",
        r"    \hline",
        line([as_latex(IN_LATEX.get(name, name)) for name in (*named, *scored)]),
        r"    \hline",
        *body,
        r"    \hline",
        r"  \end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines)


def _blank(label: dict[str, str], name: str) -> str:
    """The mean over one model's seeds has no seed."""
    return label["run"] if name == "seed" else ""


def _json(comparison: Comparison) -> str:
    rows = [
        record | {"settings": row.settings, "runs": row.runs, "by_seed": row.by_seed if _seeds(row) else None}
        for record, row in zip(comparison.records(), comparison.rows, strict=True)
    ]
    about = {name: value for name, value in vars(comparison).items() if name != "results"}
    return json.dumps(about | {"rows": rows}, indent=1)


def _csv(comparison: Comparison) -> str:
    return csv_text(comparison.records()).replace("\r\n", "\n").removesuffix("\n")


FORMATS: dict[str, Callable[[Comparison], str]] = {"markdown": _markdown, "csv": _csv, "json": _json, "latex": _latex}
