"""What `compare` returns, and its table in Markdown, CSV, JSON and LaTeX."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from reelqa.common.errors import ReelError
from reelqa.common.records import answer_key
from reelqa.common.table import as_markdown, table
from reelqa.train.answer_files import csv_text
from reelqa.train.runs.labels import cell

from .figures import EACH_ROW, MSE, SEEN_COLUMNS, further_scores, seen_cells
from .latex import latex_table
from .side_by_side import ModelScores, Result

DIFFERENCE = "paired difference from the first"
DEVIATION, EACH_SEED, ERROR = "SD over seeds", "each seed", "its SE over seeds"
IN_LATEX = {  # a page is narrow. A column without a heading is left out.
    MSE: "MSE",
    DIFFERENCE: "difference",
    DEVIATION: "SD",
    EACH_SEED: "",
    ERROR: "",
    **dict.fromkeys(SEEN_COLUMNS, ""),  # the caption tells of them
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
                **row.text_scores,
                "unanswered": row.unanswered,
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
            if row.is_as_first:  # its interval would be the cautious one, and the widest in the table
                cells[DIFFERENCE] = "none on any question"
        if has_seeds and has_models:
            cells[ERROR] = (number(row.difference_error) or "unknown: one seed") if row.difference else ""
        cells |= further_scores(row.text_scores)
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
    figures = [{IN_LATEX.get(name, name): text for name, text in own.items()} for own in _figures(comparison)]
    meanings = {"SD": "SD is over the seeds.", "difference": "Differences are from the first row, and paired."}
    sentences = [f"{_caption(comparison)}.", *(text for name, text in meanings.items() if name in figures[0])]
    caption = " ".join([*sentences, *comparison.notes])
    shown = [{name: text for name, text in own.items() if name} for own in figures]
    return latex_table(caption[0].upper() + caption[1:], _labels_for_a_paper(comparison), shown)


def _labels_for_a_paper(comparison: Comparison) -> list[dict[str, str]]:
    """Folders are named only where the settings do not tell every row, and data sets without their ids."""
    rows, labels = comparison.rows, _labels(comparison)
    told_by_settings = len({tuple(row.settings.values()) for row in rows}) == len(rows) and rows[0].settings
    are_named_in_notes = not all(note.startswith(EACH_ROW) for note in comparison.notes)
    left_out = {"run"} if told_by_settings and all(map(_seeds, rows)) and not are_named_in_notes else set()
    if len({row.dataset.partition("@")[0] for row in rows}) == 1:
        left_out.add("scored on")
    for label in labels:
        if label.get("seed") == "":  # the mean over one model's seeds
            label["seed"] = label["run"]
    return [{name: text for name, text in label.items() if name not in left_out} for label in labels]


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
