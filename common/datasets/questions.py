"""From a table's rows to questions."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
from unicodedata import normalize

from reelqa.common.errors import ReelError
from reelqa.common.limits import check_question
from reelqa.common.progress import note
from reelqa.common.records import Question, answer_key, normalise_answer

from .check import forms_read
from .columns import Columns, Unsupported, unread_notes
from .files import tidy
from .headings import ANSWER_NAMES, EITHER, FURTHER_ANSWER, FURTHER_LIST, OFFER, OFFERS, OPTIONS, Meanings, meanings
from .lists import items_of
from .options import AnswerKey, Mark, Options, offers_as_options, read_options
from .splits import split_named
from .tables import Row, read_rows
from .times import SIDES, read_spans
from .videos import plain_number

HEADINGS = {
    "video": "gifname video videopath videofile videofilename filename videoname videoid clip clippath clipfile "
    "clipname clipid file filepath path gif vid videos",
    "question": "question questiontext que q query prompt questions",
    "answer": "answer answertext correctanswer ans a label groundtruth gt target response answers",
    "id": "questionid qid vidid id",  # TGIF-QA's vid_id numbers its questions
    "type": "questiontype qtype type answertype category",
    "split": "split subset",
}
EMPTY_CELLS = ("NA", "nan", "NaN")  # as R and pandas write them. As a first answer, they are text.
NO_OPTIONS = Options((), ())
WORD = re.compile(r"\w+")


def _meanings(words: Sequence[str]) -> Meanings:
    """A table that has a start and an end is none of our concern unless it holds questions."""
    found = Columns(HEADINGS, ()).find(words)
    if not {"video", "question"} <= found.keys():
        return {}
    return meanings(words, words[found["answer"]] if "answer" in found else None)


ASKED = Columns(
    HEADINGS,
    ("video", "question"),
    ids=("video", "id"),
    stand_ins={"answer": (*ANSWER_NAMES, OFFER, OFFERS)},
    times=SIDES,
    lists=(*ANSWER_NAMES, OFFERS, OPTIONS),
    meanings=_meanings,
)
ANSWERED = ASKED._replace(required=("video", "question", "answer"))


def make_questions(
    rows: Iterable[Row],
    split: str | None,
    find_video: Callable[[str, str], str],
    types: Mapping[str, str] | None = None,
    key: AnswerKey | None = None,
) -> list[Question]:
    """Questions of one file, with their answers as they are written. Without `split`, each row's own is used, or train.

    `find_video(name, where)` gives a video's id. `types` names the values of the type column; without it they are
    taken as written. A question that has no type gets its first word.
    """
    rows, key = list(rows), key or AnswerKey()
    names = set().union(*(row for _, row in rows))
    if _has_offers(names):
        rows = _with_offers_settled(rows, key)
    spans = read_spans(rows) if names & {*SIDES} else [None] * len(rows)
    is_plain = names <= {*HEADINGS, *SIDES, "sheet", "cells"}  # as most files are, whose rows then take half the time
    questions: list[Question] = []
    unsettled: dict[int, list[str]] = {}  # by place: the answers of those that have options, or several
    marks, videos = [], dict[str, str]()
    for place, ((where, row), span) in enumerate(zip(rows, spans, strict=True)):
        name, text = row["video"], tidy(row["question"])
        if not name:
            raise ReelError(f"{where}: the video is empty")
        check_question(text, where)
        if name not in videos:
            videos[name] = find_video(name, where)
        part = split or _own_split(row, where)
        options = NO_OPTIONS if is_plain else read_options(row, where)
        answers = items_of(row.get("answer"), where) if is_plain else written_answers(row, where)
        if not any(answers) and part != "test":
            raise ReelError(f"{where}: the answer is empty; only test questions may lack one")
        if options.texts:
            marks += [Mark(where, answer, options) for answer in answers]
        if len(answers) > 1 or (answers and options.texts):
            unsettled[place] = answers
        id = (row.get("id") or str(place + 1)).removesuffix(".0")
        first, kind = answers[0] if answers else None, _type_of(row, text, types)
        questions.append(Question(id, part, videos[name], text, first or None, kind, (), (), (), options.texts, span))
    chosen = iter(key.texts(marks))
    for place, answers in unsettled.items():
        question = questions[place]
        questions[place] = _with_answers(question, [next(chosen) for _ in answers] if question.options else answers)
    return _with_unique_ids(questions)


def _has_offers(names: Iterable[str]) -> bool:
    return any(name.startswith((OFFER, OFFERS)) for name in names)


def _with_offers_settled(rows: list[Row], key: AnswerKey) -> list[Row]:
    """Where some row has a column that marks one as right, they are options in all rows, and in later files."""
    offering = [(where, row) for where, row in rows if _has_offers(row)]
    if any("answer" in row for _, row in offering):
        key.offers_are_options = True
    if key.offers_are_options:
        return [(where, offers_as_options(row)) for where, row in rows]
    for where, row in offering:
        if key.offers_are_options is None or f"{OFFER}0" in row:  # options often count from 0
            raise Unsupported(f"{where}: {EITHER.reason.format(columns='named like answer1 or answers')}")
    return rows


def written_answers(row: Mapping[str, Any], where: str) -> list[str]:
    answers = items_of(row.get("answer"), where)
    for name in row:
        if name.startswith((FURTHER_ANSWER, FURTHER_LIST, OFFER, OFFERS)):
            answers += items_of(row[name], where, separated=name.startswith((FURTHER_LIST, OFFERS)))
    first, *others = [answer for answer in answers if answer] or [""]
    return [first, *(answer for answer in others if answer not in EMPTY_CELLS)] if first else []


def _with_answers(question: Question, answers: Sequence[str]) -> Question:
    """Each counts once, in its first spelling."""
    distinct: dict[str, str] = {}
    for answer in filter(None, answers):
        distinct.setdefault(answer_key(answer), answer)
    first, *others = distinct.values() or [None]
    return question._replace(answer=first, other_answers=tuple(map(str, others)))


def in_lower_case(questions: list[Question]) -> tuple[list[Question], dict[str, str]]:
    """With their answers as they are stored, and the usual spelling of each answer that has another."""
    written = Counter(answer for question in questions if not question.options for answer in question.answers)
    stored = {answer: normalise_answer(answer) for answer in written}
    usual = {stored[answer]: answer for answer, _ in reversed(written.most_common())}

    def lowered(question: Question) -> Question:
        if question.options or question.answer is None:
            return question
        first, *others = map(stored.__getitem__, question.answers)
        return question._replace(answer=first, other_answers=tuple(others))

    is_lower = all(answer == lower for answer, lower in stored.items())
    spellings = {lower: answer for lower, answer in usual.items() if lower != answer}
    return questions if is_lower else list(map(lowered, questions)), spellings


def _type_of(row: Mapping[str, Any], text: str, types: Mapping[str, str] | None) -> str:
    kind = normalize("NFC", row.get("type", ""))
    if types is not None:
        kind = types.get(kind) or types.get(plain_number(kind), "")
    if not kind and (word := WORD.search(text)):
        kind = word[0]
    return kind.lower()


def _own_split(row: Mapping[str, Any], where: str) -> str:
    if "split" not in row:
        return split_named(row.get("sheet", "")) or "train"
    if split := split_named(row["split"]):
        return split
    raise ReelError(f"{where}: the split is {row['split']!r}; it must be train, val or test")


def _with_unique_ids(questions: list[Question]) -> list[Question]:
    if len({q.id for q in questions}) == len(questions):
        return questions
    ids = [f"{q.video}_{q.id}" for q in questions]  # many files number the questions of each video afresh
    if len(set(ids)) < len(ids):
        ids = [str(number) for number in range(1, len(ids) + 1)]
    return [question._replace(id=id) for question, id in zip(questions, ids, strict=True)]


def read_to_answer(
    path: Path, find: Callable[[str, str], str | None], forms: Collection[str]
) -> tuple[list[Question], list[dict[str, Any]]]:
    """One file of questions, as the test split and blind to any answers, and its rows with all of their "cells".

    `forms` are those of the questions that the run has learned, which tell what a column such as answer1 holds.
    """
    expects_options = None if "options" in forms and len(forms) > 1 else "options" in forms
    unread: list[str] = []
    rows = list(read_rows(path, ASKED.without("split")._replace(keeps_cells=True), unread))
    settled = _with_offers_settled(rows, AnswerKey(offers_are_options=expects_options))
    hidden = (*ANSWER_NAMES, OFFER, OFFERS)
    blind = ((where, {name: row[name] for name in row if not name.startswith(hidden)}) for where, row in settled)
    questions = as_test(path, blind, find)
    for text in *unread_notes(path, unread), *forms_read(questions):
        note(text)
    return questions, [row for _, row in rows]


def as_test(path: Path, rows: Iterable[Row], find: Callable[[str, str], str | None]) -> list[Question]:
    """A video that is not found keeps its name."""
    if questions := make_questions(rows, "test", lambda name, where: find(name, where) or name):
        return questions
    raise ReelError(f"{path}: the file holds no questions")
