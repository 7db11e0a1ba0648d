"""`evaluate`: score a run on one split, and write its metrics, predictions and report."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from reelqa.cache import FeatureCache
from reelqa.common.device import pick_device
from reelqa.common.files import write_bytes, write_json
from reelqa.common.ranks import current_rank
from reelqa.common.records import Question

from .answer_files import json_lines
from .answers import answer_all, lacking_inputs, run_corpus
from .data.training_set import TrainingSet
from .heads import Head, Prediction
from .parallel import joined, on_first
from .runs.record import Run
from .scoring.baselines import baseline_source, guesses
from .scoring.counts import count_summaries
from .scoring.report import FrameLoader, render_report
from .scoring.rows import answer_row, prediction_row, question_row
from .scoring.scores import overlap, score, text_summaries
from .scoring.task import METRICS, PREDICTIONS, EvalTask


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
) -> dict[str, Any]:
    """Return the metrics, and write metrics.json, predictions.jsonl and report.html to the folder that they name.

    The default split is test, or val where test has no answers; for a cross-validated run, "folds". The default
    data set is the first of `Run.datasets`. `model_metrics=False` leaves out BERTScore and BLEURT.
    With `frames=reelqa.extract.sample_frames`, the report's examples show frames of the videos that are at hand.
    """
    run = Run.open(run)
    corpus = run_corpus(run, FeatureCache(cache), dataset)
    task = EvalTask.of(run, corpus, split, decoding)
    return score_task(task, device=device, skip_missing=skip_missing, model_metrics=model_metrics, frames=frames)


def current_scores(
    task: EvalTask, *, device: str, skip_missing: bool, model_metrics: bool, frames: FrameLoader | None = None
) -> dict[str, Any]:
    """The stored metrics where they are those of this model on this data, else new ones."""
    stored = task.stored_metrics() or {}
    if task.is_answered_by(stored):
        tried = "bertscore" in stored or "bertscore" in stored.get("unavailable", {})
        if tried or not (model_metrics and "bleu1" in stored):
            return stored
    return score_task(
        task,
        device=device,
        skip_missing=skip_missing or bool(stored.get("missing_features")),
        model_metrics=model_metrics or "bertscore" in stored or "bleurt" in stored,  # no figure is lost
        frames=frames,
    )


def score_task(
    task: EvalTask, *, device: str, skip_missing: bool, model_metrics: bool, frames: FrameLoader | None = None
) -> dict[str, Any]:
    run, corpus, questions = task.run, task.corpus, task.questions
    if not (skip_missing or run.skip_missing):
        corpus.require_features(questions)
    corpus.require_any_features(questions)
    where = pick_device(device, current_rank().local)
    with joined(where):
        head = run.load(str(where))
        predictions = task.held_out or answer_all(
            run, head, questions, corpus.videos, corpus.has_features, task.decoding
        )

        def write() -> dict[str, Any]:
            rows = list(map(_row, questions, predictions))
            metrics = _metrics(task, head, predictions, model_metrics, str(where))
            folder = task.claim_folder()
            metrics |= task.labels() | {"folder": folder.name}
            write_bytes(folder / PREDICTIONS, json_lines(rows))
            write_json(folder / METRICS, metrics)
            report = render_report(run, metrics, rows, questions, corpus, frames)
            write_bytes(folder / "report.html", report.encode(errors="replace"))
            return metrics

        return on_first(write)


def _row(question: Question, prediction: Prediction | None) -> dict[str, Any]:
    verdict = {"correct": question.accepts(prediction.answer if prediction else None), "type": question.type}
    return question_row(question) | prediction_row(question, prediction) | answer_row(question) | verdict


def _metrics(
    task: EvalTask, head: Head, predictions: Sequence[Prediction | None], model_metrics: bool, device: str
) -> dict[str, Any]:
    corpus, questions = task.corpus, task.questions
    said = [prediction.answer if prediction else "" for prediction in predictions]
    are_open = all(question.form == "open" for question in questions)
    summaries, about = text_summaries(
        questions,
        said,
        generated=are_open and head.vocabulary is None,
        wups=are_open and "wups" in corpus.dataset.metrics,
        models=model_metrics,
        device=device,
    )
    training = TrainingSet.load(task.run.folder)
    baseline = baseline_source(task, training)
    if all(question.form == "count" for question in questions):
        summaries, about = count_summaries(questions, said, baseline.mean_count if baseline else None)
    # Each fold had a vocabulary of its own, and kept only its likeliest answer.
    vocabulary = head.vocabulary if are_open and not task.held_out else None
    metrics = score(questions, predictions, guesses(baseline, questions), vocabulary, summaries)
    if training and task.held_out:
        training = replace(training, train_videos=[])
    correct = [question.accepts(p.answer if p else None) for question, p in zip(questions, predictions, strict=True)]
    metrics |= about | overlap(questions, correct, corpus, training)
    if lacking := lacking_inputs(head, corpus.videos, questions):
        metrics["lacking_inputs"] = lacking
    if task.decoding:
        metrics["decoding"] = task.decoding
    if task.held_out:
        metrics["folds"] = task.run.folds
    return metrics
