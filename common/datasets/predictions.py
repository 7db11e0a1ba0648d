"""Another system's predictions, tied to a data set's questions by their ids."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from reelqa.common.errors import ReelError, first_few
from reelqa.common.progress import note
from reelqa.common.records import COUNTS, SPLITS, Dataset, Question, answer_key

from .columns import Columns
from .files import tidy
from .options import AnswerKey, Mark, Options
from .tables import Row, read_rows
from .videos import plain_number

COLUMNS = Columns(
    {
        "id": "questionid qid vidid id",
        "prediction": "prediction predictedanswer predicted pred predanswer modelanswer",  # "answer" may be the truth
        "confidence": "confidence",
        "question": "question questiontext",
        "video": "video videoid",
    },
    ("id", "prediction"),
    numbers=("confidence",),
    ids=("id", "video"),
)


class Said(NamedTuple):
    answer: str
    confidence: float  # NaN where the file gives none


def read_predictions(path: Path, dataset: Dataset, split: str, is_split_given: bool) -> dict[str, Said]:
    """By the id of each question of the split that has one."""
    questions = {question.id: question for question in dataset.split(split)}
    rows = _by_id(list(read_rows(path, COLUMNS)), dataset)
    if not is_split_given:
        _require_no_better_split(path, set(rows), dataset, split)
    _require_known(path, set(rows), dataset, split)
    answered = {id: row for id, row in rows.items() if id in questions and row[1]["prediction"]}
    if not any(questions[id].answer is not None for id in answered):
        raise ReelError(f"{path} has no prediction for any {split} question of {dataset.name}. Is --split right?")
    for id, (where, row) in answered.items():
        _require_same_question(where, row.get("question", ""), questions[id])
    answers = _as_answers(list(answered.values()), [questions[id] for id in answered])
    return dict(zip(answered, map(Said, answers, _confidences(list(answered.values()))), strict=True))


def _by_id(rows: Sequence[Row], dataset: Dataset) -> dict[str, Row]:
    """Where a set numbers each video's questions afresh, an id is VIDEO_NUMBER, which a file may give in two parts."""
    known = {question.id for question in dataset.questions}
    by_id: dict[str, Row] = {}
    for where, row in rows:
        if not (id := row["id"].removesuffix(".0")):
            raise ReelError(f"{where}: the id is empty")
        if id not in known and (joined := f"{plain_number(row.get('video', ''))}_{id}") in known:
            id = joined
        earlier_place, earlier = by_id.setdefault(id, (where, row))
        if answer_key(earlier["prediction"]) != answer_key(row["prediction"]):
            raise ReelError(f"{where}: the id {id} has another prediction in {earlier_place}; keep one")
    return by_id


def _ids(dataset: Dataset, split: str) -> set[str]:
    return {question.id for question in dataset.split(split)}


def _require_no_better_split(path: Path, ids: set[str], dataset: Dataset, split: str) -> None:
    """Many sets number each split's questions from the start, so val's ids would pass for some of test's."""
    for other in SPLITS:
        if ids == _ids(dataset, other) != _ids(dataset, split):
            raise ReelError(f"{path} has exactly the ids of {dataset.name}'s {other}: give --split {other} or {split}")


def _require_known(path: Path, ids: set[str], dataset: Dataset, split: str) -> None:
    """An unknown id may mean that all are counted otherwise, as from 0 and not from 1."""
    own, every = _ids(dataset, split), {question.id for question in dataset.questions}
    tell_their_split = len(every) == len(dataset.questions)
    if unknown := sorted(ids - (every if tell_their_split else own)):
        examples = first_few([question.id for question in dataset.split(split)])
        raise ReelError(
            f"{path}: {len(unknown):,} of its {len(ids):,} ids ({first_few(unknown)}) are not among those of "
            f"{dataset.name}'s {split} ({examples}). Mend the ids or --split, or leave those rows out."
        )
    if others := ids - own:
        note(f"{path}: {len(others):,} rows are about other splits than {split}, and are passed over.")


def _require_same_question(where: str, text: str, question: Question) -> None:
    def letters(text: str) -> str:
        return "".join(filter(str.isalnum, tidy(text).casefold()))

    if letters(text) and letters(question.text) not in letters(text):  # a prompt may add to it
        raise ReelError(
            f"{where}: this is about {text[:80]!r}, but the id {question.id} of {question.split} is "
            f"{question.text[:80]!r}. Mend the ids, or --split."
        )


def _as_answers(rows: Sequence[Row], questions: Sequence[Question]) -> list[str]:
    """An option may be named by its text, letter or number. What names none stays as it is, and is wrong."""
    answers = [tidy(row["prediction"]) for _, row in rows]
    marks = {}
    for place, ((where, _), question) in enumerate(zip(rows, questions, strict=True)):
        mark = Mark(where, answers[place], Options(question.options, ()))
        if question.form == "count":
            answers[place] = _as_count(answers[place])
        elif question.options and any(option is not None for option in mark.readings().values()):
            marks[place] = mark
    for place, option in zip(marks, AnswerKey().texts(list(marks.values())), strict=True):
        answers[place] = option
    return answers


def _number(text: str) -> float:
    with suppress(ValueError):
        return float(text.replace(",", "."))
    return math.nan


def _as_count(text: str) -> str:
    number = _number(text)
    return text if math.isnan(number) else str(round(min(max(number, COUNTS[0]), COUNTS[-1])))


def _confidences(rows: Sequence[Row]) -> list[float]:
    texts = [row.get("confidence", "") for _, row in rows]
    numbers = [_number(text[:-1]) / 100 if text.endswith("%") else _number(text) for text in texts]
    for (where, _), text, number in zip(rows, texts, numbers, strict=True):
        if text and not 0 <= number <= 1:
            note(f"{where}: the confidence {text} is not from 0 to 1, so that column is not read.")
            return [math.nan] * len(rows)
    return numbers
