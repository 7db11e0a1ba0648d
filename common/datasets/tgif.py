"""TGIF-QA's open-ended task, FrameQA."""

import re

from .reader import Reader

TYPES = ("object", "number", "color", "location")


class Tgif(Reader):
    layout = "Train_frameqa_question.csv\nTest_frameqa_question.csv\ngifs/tumblr_no73q2fm0I1uuf348o1_250.gif ..."
    question_files = ("{split}_frameqa_question", "{split}_frameqa", "frameqa_{split}", "{split}")
    video_suffix = ".gif"
    types = {key: name for number, name in enumerate(TYPES) for key in (str(number), name)}

    def files_named(self, pattern: str) -> list[str]:
        # HQGA keeps the other tasks' train.csv in folders beside FrameQA's.
        return [path for path in super().files_named(pattern) if not re.search(r"\b(action|transition|count)/", path)]
