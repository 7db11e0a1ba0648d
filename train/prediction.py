"""`predict`: a run's answers to a file of questions, or to one of a data set's splits."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reelqa.cache import FeatureCache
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

IDENTIFYING = ("id", "video", "question")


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
        options = [
            word for flag, value in (("--out", out), ("--decoding", decoding)) if value for word in (flag, value)
        ]
        videos = AskedVideos(corpus, Path(questions), run.folder, options)
        written, rows = read_to_answer(Path(questions), videos.find)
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
    answers = list(map(prediction_row, asked.questions, predictions))
    for question, answer in zip(asked.questions, answers, strict=True):
        if not question.options:
            answer["prediction"] = spellings.get(answer["prediction"], answer["prediction"])
    rows = _rows(asked, answers, for_a_sheet=False, for_a_format=bool(format))
    if out:
        is_sheet = out.suffix.lower() in SHEETS
        write_bytes(out, writer_for(out, format)(_rows(asked, answers, for_a_sheet=True) if is_sheet else rows))
    return rows


def _require_submittable(asked: Asked, format: str) -> None:
    for question in asked.questions:
        if not question.options:
            raise ReelError(f"--format {format} is for multiple choice, and question {question.id} has no options")
        if not asked.has_features(question):
            raise ReelError(
                f"--format {format} needs an answer to every question, and {question.video} has no features"
            )


def _rows(
    asked: Asked, answers: Sequence[dict[str, Any]], for_a_sheet: bool, for_a_format: bool = False
) -> list[dict[str, Any]]:
    """The user's own columns as they were written, and then ours.

    Programs find a question under the names in IDENTIFYING. A sheet has no need of a second column for the same.
    """
    if asked.rows is None or for_a_format:
        return [question_row(question) | answer for question, answer in zip(asked.questions, answers, strict=True)]
    own = dict.fromkeys(heading for row in asked.rows for heading in row["cells"])
    ours = {name for answer in answers for name in answer}
    names = {}
    for heading in own:  # an earlier prediction is kept beside the new one
        name = heading
        while name in ours or (name != heading and name in own):
            name += " (earlier)"
        if not heading.startswith("(") or any(row["cells"].get(heading) for row in asked.rows):
            names[heading] = name  # which leaves out empty columns that have no heading
        ours.add(name)
    has_sheets = "sheet" not in own and len({row.get("sheet") for row in asked.rows}) > 1
    rows = []
    for question, row, answer in zip(asked.questions, asked.rows, answers, strict=True):
        cells = {names[heading]: cell for heading, cell in row["cells"].items() if heading in names}
        known = question_row(question)
        added = {name: known[name] for name in IDENTIFYING if name not in cells and not (for_a_sheet and name in row)}
        rows.append(cells | ({"sheet": row.get("sheet")} if has_sheets else {}) | added | answer)
    return rows
