"""report.html: one file, with the scores and every prediction."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any

from reelqa.common.records import Question
from reelqa.common.web import render_page
from reelqa.train.engine.loop import best_epoch
from reelqa.train.runs.folder import short_name
from reelqa.train.runs.record import Run
from reelqa.train.scoring import figures
from reelqa.train.scoring.scores import group_names

from .strips import FRAMES, FrameLoader, Pictures, Shot, Strip

__all__ = ["FrameLoader", "Pictures", "render_report"]

Rows = Sequence[dict[str, Any]]

CONFUSIONS = 30


def render_report(
    name: str,
    metrics: dict[str, Any],
    rows: Rows,
    questions: Sequence[Question],
    pictures: Pictures,
    file_of: Callable[[str], Path | None],
    run: Run | None = None,
) -> str:
    """`rows` are those of predictions.jsonl. Another system's predictions have no run."""
    strips = pictures.strips(_worst_first(questions, rows), file_of)
    history = run.history or [] if run else []
    kept = best_epoch(history)["epoch"] if history else None
    return render_page(
        Path(__file__).with_name("report.html"),
        name=name,
        run=run,
        origin=short_name(run.began_from["folder"]) if run and run.began_from else None,
        kept=kept,
        metrics=metrics,
        figures=figures,
        confusions=figures.confusions(rows, CONFUSIONS),
        has_confidence=any(row["confidence"] is not None for row in rows),
        data={"history": history, "kept": kept, "frames": FRAMES, **_predictions(rows, questions, strips)},
    )


def _worst_first(questions: Sequence[Question], rows: Rows) -> list[Shot]:
    """By their most confident wrong answer."""
    harm = [-1 if row["correct"] else row["confidence"] or 0 for row in rows]
    order = sorted(range(len(rows)), key=lambda place: -harm[place])
    return list(dict.fromkeys(Shot.of(questions[place]) for place in order))


def _predictions(rows: Rows, questions: Sequence[Question], strips: dict[Shot, Strip]) -> dict[str, Any]:
    """A list for each column. Where values repeat, it holds their places in a list of the distinct ones."""
    groups = group_names(questions)
    repeating: dict[str, list[Any]] = {
        "video": [row["video"] for row in rows],
        "span": [question.span for question in questions],
        "options": [question.options for question in questions],
        "answers": [question.answers for question in questions],
        "prediction": [row["prediction"] for row in rows],
        "type": groups["by_type"],
        "level": groups["by_level"],
        "strip": [strips[Shot.of(question)] for question in questions],
    }
    return {
        "plain": {name: [row[name] for row in rows] for name in ("id", "question", "confidence", "correct")},
        "repeating": {name: _numbered(values) for name, values in repeating.items()},
    }


def _numbered[T: Hashable](values: Iterable[T]) -> dict[str, list[Any]]:
    numbers: dict[T, int] = {}
    places = [numbers.setdefault(value, len(numbers)) for value in values]
    return {"distinct": list(numbers), "places": places}
