"""From a table's rows to questions."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
from unicodedata import normalize

from reelqa.common.errors import ReelError
from reelqa.common.limits import check_question
from reelqa.common.progress import note
from reelqa.common.records import Clip, Question, answer_key, normalise_answer

from .columns import Columns, unread_notes
from .files import tidy
from .headings import ANSWERS, OPTIONS, Meanings, meanings
from .lists import items_of
from .options import AnswerKey, Mark, read_options
from .splits import split_named
from .tables import Row, read_rows
from .times import SIDES, read_spans
from .videos import VideoNames, plain_number

HEADINGS = {
    "video": "gifname video videopath videofile videofilename filename videoname videoid clip clippath clipfile "
    "clipname clipid file filepath path gif vid videos",
    "question": "question questiontext que q query prompt questions",
    "answer": "answer answertext correctanswer ans a label groundtruth gt target response answers",
    "id": "questionid qid vidid id",  # TGIF-QA's vid_id numbers its questions
    "type": "questiontype qtype type answertype category",
    "split": "split subset",
}
WORD = re.compile(r"\w+")


def _meanings(words: Sequence[str]) -> Meanings:
    """A table that has a start and an end is none of our concern unless it holds questions."""
    found = Columns(HEADINGS, ()).find(words)
    if not {"video", "question"} <= found.keys():
        return {}
    return meanings(words, words[found["answer"]] if "answer" in found else None)


ASKED = Columns(
    HEADINGS, ("video", "question"), ids=("video", "id"), times=SIDES, lists=("answer", OPTIONS), meanings=_meanings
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
    rows = list(rows)
    questions, marks = [], []
    videos: dict[str, str] = {}
    for number, ((where, row), span) in enumerate(zip(rows, read_spans(rows), strict=True), 1):
        name, text = row["video"], tidy(row["question"])
        if not name:
            raise ReelError(f"{where}: the video is empty")
        check_question(text, where)
        if name not in videos:
            videos[name] = find_video(name, where)
        part = split or _own_split(row, where)
        options, answers = read_options(row, where), written_answers(row, where)
        if not answers and part != "test":
            raise ReelError(f"{where}: the answer is empty; only test questions may lack one")
        if options.texts:
            marks += [Mark(where, answer, options) for answer in answers]
        id = (row.get("id") or str(number)).removesuffix(".0")
        kind = _type_of(row, text, types)
        questions.append((Question(id, part, videos[name], text, type=kind, options=options.texts, span=span), answers))
    chosen = iter((key or AnswerKey()).texts(marks))
    return _with_unique_ids(
        [with_answers(q, [next(chosen) for _ in answers] if q.options else answers) for q, answers in questions]
    )


def written_answers(row: Mapping[str, Any], where: str) -> list[str]:
    answers = items_of(row.get("answer"), where, separated=False)
    for name in row:
        if name.startswith(ANSWERS):
            answers += items_of(row[name], where, separated=name.endswith("answers"))
    return [answer for answer in answers if answer]


def with_answers(question: Question, answers: Sequence[str]) -> Question:
    """Each counts once, in its first spelling."""
    if len(answers) < 2:
        return question._replace(answer=answers[0]) if answers else question
    distinct: dict[str, str] = {}
    for answer in answers:
        distinct.setdefault(answer_key(answer), answer)
    first, *others = distinct.values()
    return question._replace(answer=first, other_answers=tuple(others))


def in_lower_case(questions: Iterable[Question]) -> tuple[list[Question], dict[str, str]]:
    """With their answers as they are stored, and the usual spelling of each answer that has another."""
    lowered, written = [], Counter[str]()
    for question in questions:
        if question.answer is not None and not question.options:
            written.update(question.answers)
            answer, *others = map(normalise_answer, question.answers)
            question = question._replace(answer=answer, other_answers=tuple(others))
        lowered.append(question)
    usual = {normalise_answer(answer): answer for answer, _ in reversed(written.most_common())}
    return lowered, {stored: answer for stored, answer in usual.items() if stored != answer}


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


def read_questions(path: Path, videos: Mapping[str, Clip] | Callable[[str, str], str | None]) -> list[Question]:
    """One file of questions, as the test split. A video that is not found keeps its name.

    `videos` are clips, or a function that finds one as `VideoNames.find` does.
    """
    unread: list[str] = []
    questions = _as_test(path, read_rows(path, ASKED.without("split"), unread), videos)
    for text in unread_notes(path, unread):
        note(text)
    return in_lower_case(questions)[0]


def read_to_answer(path: Path, find: Callable[[str, str], str | None]) -> tuple[list[Question], list[dict[str, Any]]]:
    """As `read_questions`, but blind to any answers. It also gives the rows, each with all of its "cells"."""
    rows = list(read_rows(path, ASKED.without("split")._replace(keeps_cells=True)))
    blind = ((where, {name: row[name] for name in row if not name.startswith("answer")}) for where, row in rows)
    return _as_test(path, blind, find), [row for _, row in rows]


def _as_test(
    path: Path, rows: Iterable[Row], videos: Mapping[str, Clip] | Callable[[str, str], str | None]
) -> list[Question]:
    find = videos if callable(videos) else VideoNames(videos).find
    if questions := make_questions(rows, "test", lambda name, where: find(name, where) or name):
        return questions
    raise ReelError(f"{path}: the file holds no questions")
