"""Another system's predictions, tied to a data set's questions by their ids."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from reelqa.common.errors import ReelError, first_few
from reelqa.common.grouping import grouped
from reelqa.common.progress import note
from reelqa.common.records import SPLITS, Dataset, Question, answer_key, nearest_count

from . import reader_of
from .columns import Columns, NoSuchColumns
from .files import read_users_json, tidy
from .options import LETTER, SLIPS, TEXT, Mark, Options
from .splits import split_named
from .tables import Row, read_rows, record_rows
from .videos import plain_number, stem

COLUMNS = Columns(
    {
        "id": "questionid qid vidid id",
        "prediction": "prediction predictedanswer predicted pred predanswer modelanswer",  # "answer" may be the truth
        "confidence": "confidence",
        "question": "question questiontext",
        "video": "video videoid videoname gifname",
        "split": "split",
    },
    ("id", "prediction"),
    numbers=("confidence",),
    ids=("id", "video"),
    has_prose=True,
)
OPENING = re.compile(
    r"(?:the )?(?:(?:correct|best|final) )?(?:answer|option)(?: is:?|:)\s*", re.I
)  # as chat models have
NEARLY_ALL = 0.8
LETTER_AND_REASON = re.compile(r"(\(?[A-Z]\)?)[.,:;] .*")
COUNT_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")


class Said(NamedTuple):
    answer: str
    confidence: float  # NaN where the file gives none
    is_understood: bool  # false where it should name an option or a count, and does not


def read_predictions(path: Path, dataset: Dataset, split: str, is_split_given: bool) -> dict[str, Said]:
    """By the id of each question of the split that has one."""
    questions = {question.id: question for question in dataset.split(split)}
    rows = _by_id([row for row in _rows(path) if _may_be_of(row, split)], dataset)
    if not is_split_given:
        _require_no_better_split(path, set(rows), dataset, split)
    _require_known(path, set(rows), dataset, split)
    answered = {id: row for id, row in rows.items() if id in questions and row[1]["prediction"]}
    if not any(questions[id].answer is not None for id in answered):
        raise ReelError(f"{path} has no prediction for any {split} question of {dataset.name}. Is --split right?")
    videos_named = _video_finder(dataset)
    for id, (where, row) in answered.items():
        _require_same_question(where, row.get("question", ""), questions[id])
        if (meant := videos_named(row.get("video", ""))) and questions[id].video not in meant:
            raise _mismatch(where, row["video"], questions[id], questions[id].video)
    answers = _as_answers(list(answered.values()), [questions[id] for id in answered])
    confidences = _confidences(list(answered.values()))
    return {
        id: Said(answer or tidy(row["prediction"]), confidence, is_understood=answer is not None)
        for (id, (_, row)), answer, confidence in zip(answered.items(), answers, confidences, strict=True)
    }


def _rows(path: Path) -> list[Row]:
    """Of a table, or of one JSON object by id, as the challenges of DramaQA and NExT-QA take them."""
    try:
        return list(read_rows(path, COLUMNS))
    except NoSuchColumns:
        if path.suffix.lower() != ".json" or not isinstance(document := _json_or_none(path), dict):
            raise
    rows = []
    for key, value in document.items():
        if not isinstance(value, dict):
            rows.append({"id": key, "prediction": value})
        elif COLUMNS.fit(["id", *value]):
            rows.append({"id": key} | value)
        else:
            rows += [{"video": key, "id": id, "prediction": prediction} for id, prediction in value.items()]
    return list(record_rows([(f"{path}, id {row['id']}", "", row) for row in rows], COLUMNS, []))


def _json_or_none(path: Path) -> object:
    with suppress(ReelError):  # it has a record a line
        return read_users_json(path)
    return None


def _may_be_of(row: Row, split: str) -> bool:
    return split_named(row[1].get("split", "")) in (None, split)


def _by_id(rows: Sequence[Row], dataset: Dataset) -> dict[str, Row]:
    """Where a set numbers each video's questions afresh, an id is VIDEO_NUMBER, which a file may give in two parts."""
    known = {question.id for question in dataset.questions}
    by_id: dict[str, Row] = {}
    for where, row in rows:
        if not (id := row["id"].removesuffix(".0")):
            raise ReelError(f"{where}: the id is empty")
        if id not in known and (joined := f"{plain_number(stem(row.get('video', '')))}_{id}") in known:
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
        theirs = _ids(dataset, other)
        if ids and ids <= theirs and NEARLY_ALL * len(theirs) <= len(ids) and len(theirs) < len(_ids(dataset, split)):
            raise ReelError(f"{path} has the ids of {dataset.name}'s {other}: give --split {other} or {split}")


def _require_known(path: Path, ids: set[str], dataset: Dataset, split: str) -> None:
    """An unknown id may mean that all are counted otherwise, as from 0 and not from 1."""
    own, of_others = _ids(dataset, split), set[str]()
    if len({question.id for question in dataset.questions}) == len(dataset.questions):  # so an id tells its split
        splits = (_ids(dataset, other) for other in SPLITS)
        of_others.update(*(theirs for theirs in splits if 2 * len(ids & theirs) > len(theirs)))  # a few are strays
    if unknown := sorted(ids - own - of_others):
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
        raise _mismatch(where, text, question, question.text)


def _mismatch(where: str, given: str, question: Question, own: str) -> ReelError:
    return ReelError(
        f"{where}: this is about {given[:80]!r}, but the id {question.id} of {question.split} is about {own[:80]!r}. "
        "Mend the ids, or --split."
    )


def _video_finder(dataset: Dataset) -> Callable[[str], set[str]]:
    """From a name to the set's videos that it may mean, whether or not their files are there."""
    videos, reader = {question.video for question in dataset.questions}, reader_of(dataset.name)
    by_stem = grouped((stem(video).casefold(), video) for video in videos)

    @cache
    def find(name: str) -> set[str]:
        spellings = (name, *reader.spellings(name, dataset.aliases)) if name else ()
        return {video for spelling in spellings for video in by_stem.get(stem(spelling).casefold(), ())}

    return find


def _as_answers(rows: Sequence[Row], questions: Sequence[Question]) -> list[str | None]:
    """None for one that names none of its question's options, or no count."""
    answers: list[str | None] = [tidy(row["prediction"]) for _, row in rows]
    marks = {}
    for place, ((where, row), question) in enumerate(zip(rows, questions, strict=True)):
        if question.form == "count":
            answers[place] = _as_count(_gist(row["prediction"]))
        elif question.options:
            whole = Mark(where, tidy(row["prediction"]), Options(question.options, ()))
            gist = whole._replace(text=_gist(row["prediction"]))
            explained = OPENING.match(whole.text) and LETTER_AND_REASON.fullmatch(gist.text)
            letter = whole._replace(text=explained[1]) if explained else gist
            marks[place] = next(filter(_readings, [whole, gist]), letter)
    for (place, mark), option in zip(marks.items(), _options_meant(list(marks.values())), strict=True):
        answers[place] = None if option is None else mark.options.texts[option]
    return answers


def _gist(text: str) -> str:
    """Its first line after any "The answer is", without bold marks and a full stop."""
    plain = text.replace("*", "").strip()
    opening = OPENING.match(plain)
    return tidy(plain[opening.end() if opening else 0 :].partition("\n")[0]).rstrip(".")


def _options_meant(marks: Sequence[Mark]) -> list[int | None]:
    """By the way of naming them that fits most rows. Texts and letters are understood in any file."""
    readings = list(map(_readings, marks))
    fits = Counter(way for own in readings for way in own)

    def read_as(way: str) -> list[int | None]:
        return [next((own[usable] for usable in (way, TEXT, LETTER) if usable in own), None) for own in readings]

    best, *others = [way for way, _ in fits.most_common()] or [TEXT]
    options = read_as(best)
    slips = max(SLIPS * len(marks), 1)  # or one stray row could change the meaning of all
    for other in (way for way in others if fits[best] - fits[way] <= slips):
        for mark, one, another in zip(marks, options, read_as(other), strict=True):
            if one != another:
                raise ReelError(
                    f"{mark.where}: the prediction {mark.text} could be {best} or {other}, and too few rows tell. "
                    "Write the predictions as letters (A for the first option)"
                )
    return options


def _readings(mark: Mark) -> Mapping[str, int]:
    with suppress(ReelError):  # its letter and its text disagree
        return {way: option for way, option in mark.readings().items() if option is not None}
    return {}


def _number(text: str) -> float:
    with suppress(ValueError):
        return float(text.replace(",", "."))
    return math.nan


def _as_count(text: str) -> str | None:
    word = {"once": "1", "twice": "2"}.get(text.lower()) or re.sub(r" times?$", "", text.lower())
    number = COUNT_WORDS.index(word) if word in COUNT_WORDS else _number(word)
    return None if math.isnan(number) else str(nearest_count(number))


def _confidences(rows: Sequence[Row]) -> list[float]:
    texts = [row.get("confidence", "") for _, row in rows]
    numbers = [_number(text[:-1]) / 100 if text.endswith("%") else _number(text) for text in texts]
    for (where, _), text, number in zip(rows, texts, numbers, strict=True):
        if text and not 0 <= number <= 1:
            note(f"{where}: the confidence {text} is not from 0 to 1, so that column is not read.")
            return [math.nan] * len(rows)
    return numbers
