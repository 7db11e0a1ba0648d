"""ActivityNet-QA, which keeps questions and answers in separate files."""

from collections.abc import Iterable, Mapping

from reelqa.common.errors import ReelError

from .columns import Columns
from .questions import ASKED, HEADINGS
from .reader import Reader
from .tables import Row
from .videos import stem

TYPES = ("motion", "spatial", "temporal", "yes/no", "color", "object", "location", "number", "other")


class ActivityNet(Reader):
    layout = (
        "train_q.json, train_a.json\nval_q.json, val_a.json\ntest_q.json, test_a.json\nvideos/v_1QIUV7WYKXg.mp4 ..."
    )
    question_files = ("{split}_q", "{split}")
    types = {str(number): name for number, name in enumerate(TYPES)}

    @classmethod
    def spellings(cls, name: str, aliases: Mapping[str, str]) -> tuple[str, ...]:
        name = stem(name)
        bare = name.removeprefix("v_") if len(name) != 11 else name  # a YouTube id has 11 characters, and may start v_
        return f"v_{bare}", bare

    def rows(self, path: str, split: str | None) -> Iterable[Row]:
        if not path.lower().endswith("_q.json"):
            yield from super().rows(path, split)
            return
        answer_files = self.files_named(f"{split}_a")
        if not answer_files and split != "test":
            raise self.misshapen(f"{path} has no {split}_a.json")
        answers = {}
        if answer_files:
            answer_path = self.choose(answer_files, f"{split} answers")
            answers = {row["id"]: row for _, row in self.table(answer_path, Columns(HEADINGS, ("id", "answer")))}
        for where, row in self.table(path, ASKED):
            if answer_files and row.get("id") not in answers:
                raise ReelError(f"{where}: {answer_path} has no answer to question {row.get('id')}")
            yield where, row | answers.get(row.get("id", ""), {})
