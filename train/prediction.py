"""A run's answers for videos in the cache, and `predict`, which writes them for a file of questions."""

import csv
import io
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from reelqa.cache import FeatureCache
from reelqa.cache.advice import extract_command, plugin_reminder
from reelqa.common.datasets import read_questions
from reelqa.common.errors import ReelError
from reelqa.common.files import write_bytes
from reelqa.common.progress import note
from reelqa.common.records import Question, answer_key

from .data.asked_videos import AskedVideos
from .data.corpus import Corpus
from .data.videos import Videos
from .heads.base import Head, Prediction
from .parallel import shared_map
from .runs.record import Run
from .scoring.calibration import Calibration


def run_corpus(run: Run, cache: FeatureCache, dataset: str | None = None) -> Corpus:
    """The run's features for `dataset`; by default for its own, which another cache may hold under the same name."""
    name = run.dataset.partition("@")[0]
    own = any(manifest.ref == run.dataset for manifest in cache.manifests())
    manifest = cache.manifest(dataset or (run.dataset if own else name))
    data = manifest.dataset()
    for spec in run.features:
        if not cache.fitting(manifest, spec.id, data.clips):
            remedy = f"Run `{extract_command(cache.path, manifest.name, manifest.root, like=run.folder)}`."
            remedy += plugin_reminder(run.features)
            if spec.imported:
                remedy = f"They were imported for {spec.settings['imported']['dataset']}, and serve no other set."
            raise ReelError(f"{run.folder} needs {spec}, and {cache.path} has none for {manifest.name}. {remedy}")
    corpus = Corpus(cache, manifest, data, [spec.id for spec in run.features])
    if not (dataset or own or corpus.questions_digest() == run.questions_digest):
        raise ReelError(
            f"the {name} in this cache ({manifest.root}) has other training questions than {run.folder} had. "
            f"To use it all the same, give --dataset {manifest.ref}."
        )
    return corpus


def without_answers(questions: Sequence[Question]) -> list[Question]:
    """So that no head can look."""
    return [question._replace(answer=None, other_answers=()) for question in questions]


def calibrated(
    run: Run,
    head: Head,
    questions: Sequence[Question],
    videos: Videos,
    decoding: str | None = None,
    candidates: Sequence[str] = (),
) -> list[Prediction]:
    """Predictions with calibrated confidence. Among given candidates, probabilities are relative to each other."""
    visible = head.config.visible(videos)
    predictions = head.predict(without_answers(questions), visible, run.decoding(decoding), candidates)
    if candidates:
        allowed = set(map(answer_key, candidates))
        if any(answer_key(prediction.answer) not in allowed for prediction in predictions):
            raise ReelError(f"the {run.head} head of {run.folder} does not choose among given candidates")
        return predictions
    calibration = Calibration(*run.calibration or ())
    return [replace(prediction, candidates=calibration.apply(prediction.candidates)) for prediction in predictions]


def answer_all(
    run: Run, head: Head, corpus: Corpus, questions: Sequence[Question], decoding: str | None
) -> list[Prediction | None]:
    """None where a question's video has no features. Under torchrun, each question is answered by one rank."""
    usable = list(filter(corpus.has_features, questions))
    if not usable:
        raise ReelError(f"none of the {len(questions):,} questions has features. {corpus.how_to_extract()}")
    made = iter(shared_map(lambda share: calibrated(run, head, share, corpus.videos, decoding), usable))
    return [next(made) if corpus.has_features(question) else None for question in questions]


def lacking_inputs(head: Head, videos: Videos, questions: Sequence[Question]) -> list[str]:
    """The side inputs that the head was trained with, and that none of these questions' videos has."""
    held = videos.side_inputs(clip for question in questions for clip in question.clip_ids)
    return [name for name in head.side_inputs if name not in held]


def row(question: Question, prediction: Prediction | None) -> dict[str, Any]:
    return {
        "id": question.id,
        "video": question.video,
        "question": question.text,
        "prediction": prediction and prediction.answer,
        "confidence": prediction and round(prediction.candidates[0].probability, 4),
    }


def json_lines(rows: Sequence[dict[str, Any]]) -> str:
    return "".join(json.dumps(entry) + "\n" for entry in rows)


def _csv(rows: Sequence[dict[str, Any]]) -> str:
    def inert(cell: Any) -> Any:
        """A spreadsheet would run such a cell as a formula. After an apostrophe it stays text."""
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    text = io.StringIO()
    csv.writer(text).writerows([list(rows[0]), *(map(inert, entry.values()) for entry in rows)])
    return "\ufeff" + text.getvalue()  # without the mark, Excel takes UTF-8 for its own code page


def predict(
    run: Run | Path | str,
    questions: Path | str,
    out: Path | str | None = None,
    *,
    cache: FeatureCache | Path | str | None = None,
    dataset: str | None = None,
    device: str = "auto",
    decoding: str | None = None,
    skip_missing: bool = False,
) -> list[dict[str, Any]]:
    """Answer a file of questions about cached videos. `out` is a new file that ends in .jsonl or .csv."""
    write = None
    if out is not None:
        if not (write := {".jsonl": json_lines, ".csv": _csv}.get(Path(out).suffix.lower())):
            raise ReelError(f"{out}: the output's name must end in .jsonl or .csv")
        if Path(out).exists():
            raise ReelError(f"{out} exists and is not overwritten: remove it, or choose another --out")
    run = Run.open(run)
    corpus = run_corpus(run, FeatureCache(cache), dataset)
    options = [word for flag, value in (("--out", out), ("--decoding", decoding)) if value for word in (flag, value)]
    videos = AskedVideos(corpus, Path(questions), run.folder, options)
    asked = [corpus.with_shots(question) for question in read_questions(Path(questions), videos.find)]
    if not skip_missing:
        new = any(clip not in corpus.dataset.clips for question in asked for clip in question.clip_ids)
        corpus.require_features(asked, f"For new videos: {videos.how_to_answer()}" if new else "")
    head = run.load(device)
    if lacking := lacking_inputs(head, corpus.videos, asked):
        note(f"{run.folder} was trained with {' and '.join(lacking)}, which these videos lack.")
    rows = list(map(row, asked, answer_all(run, head, corpus, asked, decoding)))
    if out and write:
        write_bytes(Path(out), write(rows).encode(errors="replace"))
    return rows
