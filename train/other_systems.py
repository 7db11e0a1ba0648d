"""`score`: another system's predictions by our protocol, in a folder that `compare` takes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from reelqa.cache import FeatureCache
from reelqa.cache.data_folder import question_files
from reelqa.common.datasets import usual_folder
from reelqa.common.datasets.predictions import read_predictions
from reelqa.common.errors import ReelError
from reelqa.common.files import file_digest, is_readable
from reelqa.common.records import Dataset, Question

from .data.training_set import TrainingSet
from .heads.base import Candidate, Prediction
from .runs.folder import is_vacant
from .scoring.report import FrameLoader, Pictures, render_report
from .scoring.rows import scored_row
from .scoring.scores import UNKNOWN_OVERLAP
from .scoring.task import read_system_metrics
from .scoring.writing import protocol_scores, write_scores


def score(
    predictions: Path | str,
    dataset: str,
    out: Path | str,
    *,
    data: Path | str | None = None,
    split: str | None = None,
    cache: FeatureCache | Path | str | None = None,
    model_metrics: bool = False,
    device: str = "auto",
    frames: FrameLoader | None = None,
) -> dict[str, Any]:
    """Score a table with the columns id and prediction. Returns the metrics, and writes to `out` as `evaluate` does.

    The default split is test, or val where test has no answers. A question without a prediction counts as wrong.
    """
    path, folder = Path(predictions), Path(out)
    found, ref = _read_dataset(dataset, data, FeatureCache(cache))
    chosen = split or ("test" if found.labelled("test") else "val")
    if not (questions := found.labelled(chosen)):
        raise ReelError(f"{found.name} has no {chosen} questions with answers in {found.root}")
    labels = {"dataset": found.name, "split": chosen, "predictions_file": path.name}
    labels["predictions_path"] = str(path.resolve())
    _require_free(folder, labels)

    said = read_predictions(path, found, chosen, is_split_given=split is not None)
    made = [Prediction([Candidate(*said[q.id][:2])]) if q.id in said else None for q in questions]
    metrics = protocol_scores(
        found,
        questions,
        made,
        baseline=TrainingSet.of_answers(training) if (training := found.labelled("train")) else None,
        vocabulary=None,
        is_generated=_are_sentences(questions),
        model_metrics=model_metrics,
        device=device,
    )
    metrics |= {"missing_predictions": made.count(None), "missing_features": 0}
    if strange := [own.answer for own in said.values() if not own.is_understood]:
        metrics["not_understood"] = {"predictions": len(strange), "example": strange[0][:60]}
    metrics |= UNKNOWN_OVERLAP | labels | {"dataset_ref": ref, "question_files": _question_digests(found)}

    def file_of(video: str) -> Path | None:
        file = found.root / found.clips[video].path if video in found.clips else None
        return file if file and is_readable(file) else None

    rows, name = list(map(scored_row, questions, made, strict=True)), folder.resolve().name
    write_scores(folder, metrics, rows, render_report(name, metrics, rows, questions, Pictures(frames), file_of))
    return metrics


def _read_dataset(name: str, data: Path | str | None, cache: FeatureCache) -> tuple[Dataset, str]:
    """With its ref. A set that the cache knows keeps its recorded splits, and then needs no folder."""
    lacks_folder = data is None and not usual_folder(name).is_dir()
    if lacks_folder and any(name in (manifest.name, manifest.ref) for manifest in cache.manifests()):
        manifest = cache.manifest(name)
        return manifest.dataset(), manifest.ref
    dataset = cache.read_dataset(name, data)
    return dataset, cache.manifest_of(name, dataset.root).ref


def _question_digests(dataset: Dataset) -> dict[str, str]:
    """Of each question file that is at hand."""
    paths = (dataset.root.absolute() / name for name in question_files(dataset.sources))
    return {str(path): file_digest(path) for path in paths if is_readable(path)}


def require_current(folder: Path, metrics: dict[str, Any]) -> None:
    """Scores from another machine, whose files are not here, are taken as they are."""
    for path, digest in metrics["question_files"].items():
        if is_readable(path) and file_digest(path) != digest:
            raise ReelError(f"{folder} was scored before {path} changed: run its `reelqa score` again")


def _are_sentences(questions: Sequence[Question]) -> bool:
    return 2 * sum(" " in (question.answer or "") for question in questions) > len(questions)


def _require_free(folder: Path, labels: dict[str, str]) -> None:
    """Only earlier scores of the same file and split are replaced."""
    earlier = read_system_metrics(folder)
    if not (is_vacant(folder) or (earlier and all(earlier.get(name) == value for name, value in labels.items()))):
        raise ReelError(f"{folder} is in use and is not overwritten: remove it, or choose another --out")
