"""`evaluate`: score a run on one split, and write its metrics, predictions and report."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from reelqa.cache import FeatureCache

from .answers import answer_all, lacking_inputs, run_corpus
from .data.training_set import TrainingSet
from .heads import Head, Prediction
from .parallel import joined, on_first
from .runs.folder import short_name
from .runs.record import Run
from .scoring.baselines import baseline_source
from .scoring.report import FrameLoader, Pictures, render_report
from .scoring.rows import scored_row
from .scoring.scores import overlap
from .scoring.task import EvalTask
from .scoring.writing import protocol_scores, write_scores


def evaluate(
    run: Run | Path | str,
    split: str | None = None,
    *,
    cache: FeatureCache | Path | str | None = None,
    dataset: str | None = None,
    device: str = "auto",
    decoding: str | None = None,
    skip_missing: bool = False,
    model_metrics: bool = True,
    frames: FrameLoader | None = None,
    hurried: bool = False,
) -> dict[str, Any]:
    """Return the metrics, and write metrics.json, predictions.jsonl and report.html to the folder that they name.

    The default split is test, or val where test has no answers; for a cross-validated run, "folds". The default
    data set is the first of `Run.datasets`. `model_metrics=False` leaves out BERTScore and BLEURT.
    With `frames=reelqa.extract.sample_frames`, the report shows frames of the videos that are at hand; if `hurried`,
    of as many as can be read in a few seconds.
    """
    run = Run.open(run)
    corpus = run_corpus(run, FeatureCache(cache), dataset)
    task = EvalTask.of(run, corpus, split, decoding)
    pictures = Pictures(frames, hurried)
    return score_task(task, device=device, skip_missing=skip_missing, model_metrics=model_metrics, pictures=pictures)


def current_scores(
    task: EvalTask, *, device: str, skip_missing: bool, model_metrics: bool, frames: FrameLoader | None = None
) -> dict[str, Any]:
    """The stored metrics where they are those of this model on this data, else new ones."""
    stored = on_first(task.stored_metrics) or {}  # or one rank might find what another has just written
    if task.is_answered_by(stored):
        tried = "bertscore" in stored or "bertscore" in stored.get("unavailable", {})
        if tried or not (model_metrics and "bleu1" in stored):
            return stored
    return score_task(
        task,
        device=device,
        skip_missing=skip_missing or bool(stored.get("missing_features")),
        model_metrics=model_metrics or "bertscore" in stored or "bleurt" in stored,  # no figure is lost
        pictures=Pictures(frames, is_hurried=True),
    )


def score_task(
    task: EvalTask, *, device: str, skip_missing: bool, model_metrics: bool, pictures: Pictures
) -> dict[str, Any]:
    run, corpus, questions = task.run, task.corpus, task.questions
    if not (skip_missing or run.skip_missing):
        corpus.require_features(questions)
    corpus.require_any_features(questions)
    with joined(device) as where:
        head = run.load(str(where))
        predictions = task.held_out or answer_all(
            run, head, questions, corpus.videos, corpus.has_features, task.decoding
        )

        def write() -> dict[str, Any]:
            rows = list(map(scored_row, questions, predictions, strict=True))
            metrics = _metrics(task, head, predictions, model_metrics, str(where))
            folder = task.claim_folder()
            metrics |= task.labels() | {"folder": folder.name}
            report = render_report(short_name(run.folder), metrics, rows, questions, pictures, corpus.file_of, run)
            write_scores(folder, metrics, rows, report)
            return metrics

        return on_first(write)


def _metrics(
    task: EvalTask, head: Head, predictions: Sequence[Prediction | None], model_metrics: bool, device: str
) -> dict[str, Any]:
    corpus, questions = task.corpus, task.questions
    training = TrainingSet.load(task.run.folder)
    metrics = protocol_scores(
        corpus.dataset,
        questions,
        predictions,
        baseline=baseline_source(task, training),
        vocabulary=None if task.held_out else head.vocabulary,  # each fold had its own, and kept only one answer
        is_generated=head.vocabulary is None,
        model_metrics=model_metrics,
        device=device,
    )
    if training and task.held_out:
        training = replace(training, train_videos=[])
    correct = [question.accepts(p.answer if p else None) for question, p in zip(questions, predictions, strict=True)]
    metrics |= overlap(questions, correct, corpus, training)
    if lacking := lacking_inputs(head, corpus.videos, questions):
        metrics["lacking_inputs"] = lacking
    if task.decoding:
        metrics["decoding"] = task.decoding
    if task.held_out:
        metrics["folds"] = task.run.folds
    return metrics
