"""NExT-QA, open-ended and multiple-choice. Both have files of the same names, which their columns tell apart."""

from collections.abc import Iterable
from typing import ClassVar

from reelqa.common.errors import ReelError
from reelqa.common.records import Question, normalise_answer

from .files import expecting, read_users_json
from .reader import Reader
from .tables import Row
from .videos import plain_number

# The authors score TN and TP together, and each group by itself.
GROUPS = {"C": "causal", "T": "temporal", "D": "descriptive"}
TYPES = {
    "CW": "why",
    "CH": "how",
    "TN": "before/after",
    "TP": "before/after",
    "TC": "meanwhile",
    "DB": "yes/no",
    "DC": "count",
    "DL": "location",
    "DO": "other",
}


class NextQa(Reader):
    layout = (
        "train.csv, val.csv, test.csv  (the open-ended ones)\n"
        "add_reference_answer_test.json  (optional)\nvideos/0101/2909445186.mp4 ..."
    )
    types = TYPES
    metrics: ClassVar[tuple[str, ...]] = ("wups",)
    is_multiple_choice: ClassVar[bool] = False

    def split_files(self) -> dict[str, list[str]]:
        found = super().split_files()
        own = {
            split: [path for path in paths if self.has_options(path) == self.is_multiple_choice]
            for split, paths in found.items()
        }
        if not any(own.values()):
            path = next(path for paths in found.values() for path in paths)
            self.rows(path, "test")  # which names any other fault
            other = "open-ended NExT-QA, nextqa" if self.is_multiple_choice else "multiple-choice NExT-QA, nextqa-mc"
            raise ReelError(f"{self.root / path}: this is {other}. {self.describe(self.name)}")
        return own

    def rows(self, path: str, split: str | None) -> Iterable[Row]:
        rows = list(super().rows(path, split))
        is_numbered = len(rows) > 20 and {str(row.get("answer")) for _, row in rows} <= set("01234")
        if is_numbered and not self.has_options(path):
            raise ReelError(f"{self.root / path}: this is multiple-choice NExT-QA without its options")
        for number, (_, row) in enumerate(rows, 1):  # qid starts again for each video
            row["id"] = f"{plain_number(row['video'])}_{plain_number(row.get('id', str(number)))}"
        return rows

    def read_file(self, path: str, split: str | None) -> list[Question]:
        others: dict[str, tuple[str, ...]] = {}
        if not self.is_multiple_choice and (paths := self.files_named(f"add_reference_answer_{split}")):
            file = self.root / self.choose(paths, "second references")
            with expecting("{video: {qid: answer}}", file):
                for video, answers in read_users_json(file).items():
                    others |= {f"{video}_{qid}": (normalise_answer(str(text)),) for qid, text in answers.items()}
        levels = {name: (GROUPS[code[0]],) for code, name in TYPES.items()}
        return [
            question._replace(other_answers=others.get(question.id, ()), levels=levels.get(question.type, ()))
            for question in super().read_file(path, split)
        ]


class NextQaChoice(NextQa):
    layout = (
        "train.csv, val.csv, test.csv  (with the columns a0 to a4; in any subfolder)\nvideos/0101/2909445186.mp4 ..."
    )
    metrics = ()
    parent, is_multiple_choice, options_count_from_0 = "nextqa", True, True
