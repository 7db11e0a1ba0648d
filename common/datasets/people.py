"""People and their boxes, from a table."""

import math
from pathlib import Path

from reelqa.common.errors import ReelError
from reelqa.common.records import Box, Person

from .columns import Columns
from .files import tidy
from .numbers import THOUSAND_AND_FRACTION, THOUSAND_OR_FRACTION, decimal_mark
from .tables import JSON_SUFFIXES, WORKBOOK_SUFFIXES, read_rows

NUMBERS = ("time", *Box._fields)
PEOPLE = Columns(
    {
        "time": "time seconds times timestamp t",
        "name": "name person personid character",
        "behavior": "behavior behaviour action",
        "emotion": "emotion",
        "left": "left x1 xmin minx",
        "top": "top y1 ymin miny",
        "right": "right x2 xmax maxx",
        "bottom": "bottom y2 ymax maxy",
    },
    ("time",),
    NUMBERS,
)


def read_people(path: Path, unread: list[str] | None = None) -> tuple[Person, ...]:
    """A table with a row for each person at each time, in time order. See docs/your-data.md.

    The headings of its other columns are added to `unread`.
    """
    rows = list(read_rows(path, PEOPLE, unread))
    mark = decimal_mark(row.get(column, "") for _, row in rows for column in NUMBERS)
    if path.suffix.lower() in (*JSON_SUFFIXES, *WORKBOOK_SUFFIXES):  # their numbers reach us with a point
        mark = mark or "."
    people = []
    for where, row in rows:
        box = None
        if row.keys() <= {"time", "sheet"}:
            raise ReelError(f"{where}: besides time, give name, behavior, emotion, or left, top, right and bottom")
        if any(row.get(side) for side in Box._fields):
            box = Box(*(_number(row, side, mark, where) for side in Box._fields))
            if box.right < box.left or box.bottom < box.top:
                raise ReelError(f"{where}: the box ends before it starts; give its corners, not its width and height")
        if (time := _number(row, "time", mark, where)) < 0:
            raise ReelError(f"{where}: the time is negative")
        name, behavior, emotion = (tidy(row.get(label, "")) for label in ("name", "behavior", "emotion"))
        people.append(Person(time, name, behavior.lower(), emotion.lower(), box_or_none(box)))
    return tuple(sorted(people, key=lambda person: person.time))


def box_or_none(box: Box | None) -> Box | None:
    return box if box and box.right > box.left and box.bottom > box.top else None


def _number(row: dict[str, str], column: str, mark: str | None, where: str) -> float:
    text = digits = row.get(column, "")
    if both := THOUSAND_AND_FRACTION.fullmatch(text):
        digits = text.replace(both[1], "")
    elif (either := THOUSAND_OR_FRACTION.fullmatch(text)) and either[1] != mark:
        # Times often have three decimals, and corners often pass a thousand. Only that usual reading is taken.
        if column != "time" and mark:
            digits = text.replace(either[1], "")
        elif column != "time" or mark:
            whole = text.replace(either[1], "")
            raise ReelError(
                f"{where}: {column} is {text}, which could be {whole} or a fraction; write {whole} or {text}0"
            )
    try:
        if math.isfinite(value := float(digits.replace(",", "."))):
            return value
    except ValueError:
        pass
    unit = "seconds" if column == "time" else "pixels"
    raise ReelError(f"{where}: {column} must be a number of {unit} such as 1250 or 12.5, not {text!r}")
