"""Open-ended NExT-QA."""

from collections.abc import Iterable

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
    metrics = ("wups",)

    def rows(self, path: str, split: str | None) -> Iterable[Row]:
        rows = list(super().rows(path, split))
        if len(rows) > 20 and {row.get("answer") for _, row in rows} <= set("01234"):
            raise ReelError(f"{self.root / path}: this is multiple-choice NExT-QA; use the files of doc-doc/NExT-OE")
        for number, (_, row) in enumerate(rows, 1):  # qid starts again for each video
            row["id"] = f"{plain_number(row['video'])}_{plain_number(row.get('id', str(number)))}"
        return rows

    def read_file(self, path: str, split: str | None) -> list[Question]:
        others: dict[str, tuple[str, ...]] = {}
        if paths := self.files_named(f"add_reference_answer_{split}"):
            file = self.root / self.choose(paths, "second references")
            with expecting("{video: {qid: answer}}", file):
                for video, answers in read_users_json(file).items():
                    others |= {f"{video}_{qid}": (normalise_answer(str(text)),) for qid, text in answers.items()}
        levels = {name: (GROUPS[code[0]],) for code, name in TYPES.items()}
        return [
            question._replace(other_answers=others.get(question.id, ()), levels=levels.get(question.type, ()))
            for question in super().read_file(path, split)
        ]
