"""From a table's rows to questions."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from unicodedata import normalize

from reelqa.common.errors import ReelError
from reelqa.common.limits import check_question
from reelqa.common.progress import note
from reelqa.common.records import Clip, Question, normalise_answer

from .columns import Columns, unread_notes
from .files import tidy
from .splits import split_named
from .tables import Row, read_rows
from .unsupported import unsupported_columns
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
WRITTEN_LIST = re.compile(r"""\[(['"]).*['"]\]""")  # as pandas saves a list in a cell


def _refuse(words: Sequence[str]) -> dict[str, str]:
    """A table that has a start and an end is none of our concern unless it holds questions."""
    return unsupported_columns(words) if ASKED.fit(words) else {}


ASKED: Columns = Columns(HEADINGS, ("video", "question"), ids=("video", "id"), refuse=_refuse)
ANSWERED = ASKED._replace(required=("video", "question", "answer"))


def make_questions(
    rows: Iterable[Row],
    split: str | None,
    find_video: Callable[[str, str], str],
    types: Mapping[str, str] | None = None,
) -> list[Question]:
    """Questions of one file. Without `split`, each row's own is used, or train.

    `find_video(name, where)` gives a video's id. `types` names the values of the type column; without it they are
    taken as written. A question that has no type gets its first word.
    """
    questions = []
    videos: dict[str, str] = {}
    for number, (where, row) in enumerate(rows, 1):
        name, text = row["video"], tidy(row["question"])
        if not name:
            raise ReelError(f"{where}: the video is empty")
        check_question(text, where)
        if name not in videos:
            videos[name] = find_video(name, where)
        part = split or _own_split(row, where)
        answer = normalise_answer(row.get("answer", "")) or None
        if answer is None and part != "test":
            raise ReelError(f"{where}: the answer is empty; only test questions may lack one")
        if answer and answer[0] == "[" and WRITTEN_LIST.fullmatch(answer):
            raise ReelError(f"{where}: the answer is a list, {answer[:80]}; write one answer as plain text")
        kind = normalize("NFC", row.get("type", ""))
        if types is not None:
            kind = types.get(kind) or types.get(plain_number(kind), "")
        if not kind and (word := WORD.search(text)):
            kind = word[0]
        id = row.get("id") or str(number)
        questions.append(Question(id.removesuffix(".0"), part, videos[name], text, answer, kind.lower()))
    return _with_unique_ids(questions)


def _own_split(row: dict[str, str], where: str) -> str:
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
    """One file of questions to be answered, as the test split. A video that is not found keeps its name.

    `videos` are clips, or a function that finds one as `VideoNames.find` does.
    """
    find = videos if callable(videos) else VideoNames(videos).find
    unread: list[str] = []
    rows = read_rows(path, ASKED.without("split"), unread)
    questions = make_questions(rows, "test", lambda name, where: find(name, where) or name)
    for text in unread_notes(path, unread):
        note(text)
    if not questions:
        raise ReelError(f"{path}: the file holds no questions")
    return questions
