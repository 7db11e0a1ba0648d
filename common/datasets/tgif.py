"""TGIF-QA's four tasks, which share one folder of GIFs."""

import re
from collections.abc import Iterator
from typing import ClassVar

from reelqa.common.errors import ReelError
from reelqa.common.records import COUNTS, Question

from .reader import Reader
from .tables import Row
from .videos import plain_number

TYPES = ("object", "number", "color", "location")
TASKS = ("frameqa", "action", "transition", "count")
GIFS = "gifs/tumblr_no73q2fm0I1uuf348o1_250.gif ..."


def _layout(task: str) -> str:
    return f"Train_{task}_question.csv\nTest_{task}_question.csv\n{GIFS}"


def _question_files(task: str) -> tuple[str, ...]:
    return f"{{split}}_{task}_question", f"{{split}}_{task}", f"{task}_{{split}}", f"{task}/{{split}}"


class Tgif(Reader):
    """FrameQA, the open-ended task."""

    task: ClassVar[str] = "frameqa"
    layout = _layout(task)
    question_files = (*_question_files(task)[:-1], "{split}")
    video_suffix = ".gif"
    types = {key: name for number, name in enumerate(TYPES) for key in (str(number), name)}

    def files_named(self, pattern: str) -> list[str]:
        # HQGA keeps each task's train.csv in a folder of that task's name.
        others = "|".join(task for task in TASKS if task != self.task)
        return [path for path in super().files_named(pattern) if not re.search(rf"\b({others})/", path)]


class TgifAction(Tgif):
    task = "action"
    layout, question_files = _layout(task), _question_files(task)
    parent, types, options_count_from_0 = "tgif", {}, True


class TgifTransition(TgifAction):
    task = "transition"
    layout, question_files = _layout(task), _question_files(task)


class TgifCount(Tgif):
    task = "count"
    layout, question_files = _layout(task), _question_files(task)
    parent, types = "tgif", {}

    def rows(self, path: str, split: str | None) -> Iterator[Row]:
        """As in its authors' code, a label of 0 counts as 1."""
        for where, row in super().rows(path, split):
            if label := plain_number(str(row.get("answer", ""))):
                if label not in map(str, (0, *COUNTS)):
                    raise ReelError(f"{where}: the answer must be a count from 0 to {COUNTS[-1]}, not {label!r}")
                row["answer"] = str(max(int(label), COUNTS[0]))
            yield where, row

    def read_file(self, path: str, split: str | None) -> list[Question]:
        return [question._replace(is_count=True) for question in super().read_file(path, split)]
