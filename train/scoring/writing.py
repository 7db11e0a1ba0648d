"""From answers to a folder of scores, by one protocol for our runs and for other systems."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from reelqa.common.files import write_bytes, write_json
from reelqa.common.records import Dataset, Question
from reelqa.train.answer_files import json_lines
from reelqa.train.data.training_set import TrainingSet
from reelqa.train.heads.base import Prediction

from .baselines import guesses
from .counts import count_summaries
from .scores import score, text_summaries
from .task import METRICS, PREDICTIONS

REPORT = "report.html"


def protocol_scores(
    dataset: Dataset,
    questions: Sequence[Question],
    predictions: Sequence[Prediction | None],
    *,
    baseline: TrainingSet | None,
    vocabulary: Sequence[str] | None,
    is_generated: bool,
    model_metrics: bool,
    device: str,
) -> dict[str, Any]:
    """Those that suit the questions' form. `is_generated` adds the metrics for sentences."""
    said = [prediction.answer if prediction else "" for prediction in predictions]
    forms = {question.form for question in questions}
    if forms == {"count"}:
        summaries, about = count_summaries(questions, said, baseline.mean_count if baseline else None)
    else:
        is_open = forms == {"open"}
        summaries, about = text_summaries(
            questions,
            said,
            generated=is_open and is_generated,
            wups=is_open and "wups" in dataset.metrics,
            models=model_metrics,
            device=device,
        )
    known = vocabulary if forms == {"open"} else None
    return score(questions, predictions, guesses(baseline, questions), known, summaries) | about


def write_scores(folder: Path, metrics: dict[str, Any], rows: Sequence[dict[str, Any]], report: str) -> None:
    write_bytes(folder / PREDICTIONS, json_lines(rows))
    write_json(folder / METRICS, metrics)
    write_bytes(folder / REPORT, report.encode(errors="replace"))
