"""`predict`: a run's answers to a file of questions, or to one of a data set's splits."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reelqa.cache import FeatureCache
from reelqa.cache.advice import flags
from reelqa.common.datasets.questions import read_to_answer
from reelqa.common.errors import ReelError
from reelqa.common.files import write_bytes
from reelqa.common.progress import note
from reelqa.common.records import Question

from .answer_files import SHEETS, writer_for
from .answers import answer_all, lacking_inputs, run_corpus
from .data.asked_videos import AskedVideos
from .data.training_set import TrainingSet
from .data.videos import Videos
from .heads import Head
from .runs.record import Run
from .scoring.rows import prediction_row, question_row

IDENTIFYING = {"id", "video", "question"}
UNNAMED = re.compile(r"\(\d+\)")  # a column without a heading goes by its number


@dataclass(frozen=True, kw_only=True)
class Asked:
    """Questions to answer, with their videos' features."""

    questions: Sequence[Question]
    videos: Videos
    has_features: Callable[[Question], bool]
    rows: Sequence[Mapping[str, Any]] | None = None  # of the user's own file, as `read_to_answer` gives them


def predict(
    run: Run | Path | str,
    questions: Path | str | None = None,
    out: Path | str | None = None,
    *,
    cache: FeatureCache | Path | str | None = None,
    dataset: str | None = None,
    split: str | None = None,
    format: str | None = None,
    device: str = "auto",
    decoding: str | None = None,
    skip_missing: bool = False,
) -> list[dict[str, Any]]:
    """Answer a file of questions about cached videos, or else a `split`. `reelqa.infer.predict` takes new videos too.

    `out` is a new file that ends in .jsonl, .csv or .xlsx, or with `format="dramaqa"` in .json.
    """
    if (questions is None) == (split is None):
        raise ReelError("give either a file of questions, or a data set's --split")
    writer_for(Path(out) if out else None, format)
    run = Run.open(run)
    corpus, rows, remedy = run_corpus(run, FeatureCache(cache), dataset), None, ""
    if questions is None:
        if not (asked := corpus.dataset.split(split or "")):
            raise ReelError(f"{corpus.dataset.name} has no {split} questions")
    else:
        videos = AskedVideos(corpus, Path(questions), run.folder, flags({"--out": out, "--decoding": decoding}))
        written, rows = read_to_answer(Path(questions), videos.find, run.forms)
        is_count = any(question.is_count for question in corpus.dataset.questions)
        asked = [run.as_asked(corpus.with_shots(question)._replace(is_count=is_count)) for question in written]
        if any(clip not in corpus.dataset.all_clips for question in asked for clip in question.clip_ids):
            corpus, remedy = corpus.with_questions(asked), f"For new videos and spans: {videos.how_to_answer()}"
    if not skip_missing:
        corpus.require_features(asked, remedy)
    corpus.require_any_features(asked)
    task = Asked(questions=asked, videos=corpus.videos, has_features=corpus.has_features, rows=rows)
    return answer_and_write(run, run.load(device), task, Path(out) if out else None, format, decoding)


def answer_and_write(
    run: Run, head: Head, asked: Asked, out: Path | None, format: str | None, decoding: str | None
) -> list[dict[str, Any]]:
    if format:
        _require_submittable(asked, format)
    if lacking := lacking_inputs(head, asked.videos, asked.questions):
        note(f"{run.folder} was trained with {' and '.join(lacking)}, which these videos lack.")
    training = TrainingSet.load(run.folder)
    spellings = training.spellings if training else {}
    predictions = answer_all(run, head, asked.questions, asked.videos, asked.has_features, decoding)
    answers = list(map(prediction_row, asked.questions, predictions, strict=True))
    for question, answer in zip(asked.questions, answers, strict=True):
        if not question.options:
            answer["prediction"] = spellings.get(answer["prediction"], answer["prediction"])
    if asked.rows is None or format:
        rows = sheet = [question_row(q) | answer for q, answer in zip(asked.questions, answers, strict=True)]
    else:
        rows, sheet = _with_own_columns(asked.questions, asked.rows, answers)
    if out:
        write_bytes(out, writer_for(out, format)(sheet if out.suffix.lower() in SHEETS else rows))
    return rows


def _require_submittable(asked: Asked, format: str) -> None:
    for question in asked.questions:
        if not question.options:
            raise ReelError(f"--format {format} is for multiple choice, and question {question.id} has no options")
        if not asked.has_features(question):
            raise ReelError(
                f"--format {format} needs an answer to every question, and {question.video} has no features"
            )


def _with_own_columns(
    questions: Sequence[Question], written: Sequence[Mapping[str, Any]], answers: Sequence[dict[str, Any]]
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The user's own columns as they were written, and then ours: rows for a program, and rows for a sheet.

    A program finds a question under the names in IDENTIFYING. A sheet has no need of a second column for the same.
    """
    names = _kept_headings(written, taken={name for answer in answers for name in answer})
    has_sheets = "sheet" not in names and len({row.get("sheet") for row in written}) > 1
    for_a_program, for_a_sheet = [], []
    for question, row, answer in zip(questions, written, answers, strict=True):
        cells = {names[heading]: cell for heading, cell in row["cells"].items() if heading in names}
        if has_sheets:
            cells["sheet"] = row.get("sheet")
        known = {name: value for name, value in question_row(question).items() if name in IDENTIFYING - cells.keys()}
        for_a_program.append(cells | known | answer)
        for_a_sheet.append(cells | {name: value for name, value in known.items() if name not in row} | answer)
    return for_a_program, for_a_sheet


def _kept_headings(written: Sequence[Mapping[str, Any]], taken: set[str]) -> dict[str, str]:
    """Each column's name in the output. An earlier prediction is kept beside the new one."""
    own, names = dict.fromkeys(heading for row in written for heading in row["cells"]), {}
    for heading in own:
        if UNNAMED.fullmatch(heading) and all(row["cells"].get(heading) in (None, "") for row in written):
            continue
        name = heading
        while name in taken or (name != heading and name in own):
            name += " (earlier)"
        names[heading] = name
    return names
