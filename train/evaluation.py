"""`evaluate`: score a run on one split, and write its metrics, predictions and report."""

from pathlib import Path
from typing import Any

from ..cache import FeatureCache
from ..common.device import pick_device
from ..common.errors import ReelError
from ..common.files import write_bytes, write_json
from ..common.ranks import current_rank
from ..common.records import is_correct
from .parallel import joined, on_first
from .prediction import answer_all, json_lines, row, run_corpus
from .run import Run
from .scoring.report import FrameSampler, render_report
from .scoring.scores import score, text_summaries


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
    frames: FrameSampler | None = None,
) -> dict[str, Any]:
    """Return the metrics, and write metrics.json, predictions.jsonl and report.html to the folder that they name.

    The default split is test, or val where test has no answers. `model_metrics=False` leaves out BERTScore and BLEURT.
    With `frames=reelqa.extract.sample_frames`, the report's examples show frames of the videos that are at hand.
    """
    run = Run.open(run)
    corpus = run_corpus(run, FeatureCache(cache), dataset)
    split = split or ("test" if corpus.labelled("test") else "val")
    if not (questions := corpus.labelled(split)):
        raise ReelError(f"{corpus.dataset.name} has no {split} questions with answers. `reelqa predict` needs none.")
    if not (skip_missing or run.skip_missing):
        corpus.require_features(questions)
    own = corpus.manifest.ref == run.dataset or corpus.questions_digest() == run.questions_digest
    folder = run.folder / (split if own else f"{split}-{corpus.manifest.folder.parent.name}")
    where = pick_device(device, current_rank().local)
    with joined(where):
        head = run.load(str(where))
        predictions = answer_all(run, head, corpus, questions, decoding)

        def write() -> dict[str, Any]:
            vocabulary = getattr(head, "answers", None)
            summaries, about = text_summaries(
                questions,
                [prediction.answer if prediction else "" for prediction in predictions],
                generated=vocabulary is None,
                wups=corpus.dataset.name == "nextqa",
                models=model_metrics,
                device=str(where),
            )
            metrics = score(questions, predictions, corpus.labelled("train"), vocabulary, summaries) | about
            metrics |= {"dataset": corpus.dataset.name, "split": split, "folder": folder.name}
            if vocabulary is None:
                metrics["decoding"] = decoding or "greedy"
            rows = [
                row(q, p)
                | {"answer": q.answer, "correct": is_correct(p.answer if p else None, q.answer), "type": q.type}
                for q, p in zip(questions, predictions, strict=True)
            ]
            write_bytes(folder / "predictions.jsonl", json_lines(rows).encode())
            write_json(folder / "metrics.json", metrics)
            report = render_report(run, metrics, rows, questions, corpus.dataset, frames)
            write_bytes(folder / "report.html", report.encode(errors="replace"))
            return metrics

        return on_first(write)
