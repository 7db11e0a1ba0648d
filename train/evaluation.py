"""`evaluate`: score a run on one split, and write its metrics, predictions and report."""

from pathlib import Path
from typing import Any

from reelqa.cache import FeatureCache
from reelqa.common.device import pick_device
from reelqa.common.files import write_bytes, write_json
from reelqa.common.ranks import current_rank
from reelqa.common.records import is_correct

from .data.training_set import TrainingSet
from .parallel import joined, on_first
from .prediction import answer_all, json_lines, lacking_inputs, row, run_corpus
from .runs.record import Run
from .scoring.report import FrameLoader, render_report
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

    The default split is test, or val where test has no answers. `model_metrics=False` leaves out BERTScore and BLEURT.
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
    where = pick_device(device, current_rank().local)
    with joined(where):
        head = run.load(str(where))
        predictions = answer_all(run, head, corpus, questions, task.decoding)

        def write() -> dict[str, Any]:
            vocabulary = head.vocabulary
            summaries, about = text_summaries(
                questions,
                [prediction.answer if prediction else "" for prediction in predictions],
                generated=vocabulary is None,
                wups="wups" in corpus.dataset.metrics,
                models=model_metrics,
                device=str(where),
            )
            rows = [
                row(q, p)
                | {"answer": q.answer, "correct": is_correct(p.answer if p else None, q.answer), "type": q.type}
                for q, p in zip(questions, predictions, strict=True)
            ]
            training = TrainingSet.load(run.folder)
            metrics = score(questions, predictions, _guesses(task, training), vocabulary, summaries) | about
            metrics |= overlap(questions, [bool(entry["correct"]) for entry in rows], corpus, training)
            if lacking := lacking_inputs(head, corpus.videos, questions):
                metrics["lacking_inputs"] = lacking
            if task.decoding:
                metrics["decoding"] = task.decoding
            folder = task.claim_folder()
            metrics |= task.labels() | {"folder": folder.name}
            write_bytes(folder / PREDICTIONS, json_lines(rows).encode())
            write_json(folder / METRICS, metrics)
            report = render_report(run, metrics, rows, questions, corpus, frames)
            write_bytes(folder / "report.html", report.encode(errors="replace"))
            return metrics

        return on_first(write)


def _guesses(task: EvalTask, training: TrainingSet | None) -> dict[str, list[str]]:
    """From the run's own training answers. One that has no record of them may find them in the data set."""
    if training is None and task.has_training_questions:
        training = TrainingSet.of(task.corpus)
    return training.guesses(task.questions) if training else {}
