"""The spans that questions are about, from times as people and spreadsheets write them."""

import re
from collections.abc import Sequence

from reelqa.common.errors import ReelError
from reelqa.common.records import Span

from .numbers import THOUSAND_AND_FRACTION, THOUSAND_OR_FRACTION, decimal_mark
from .tables import Row

SECONDS = re.compile(r"(\d{1,9}(?:[.,]\d*)?|[.,]\d+) ?(?:s|secs?|seconds?)?", re.I)
CLOCK = re.compile(r"(?:(\d{1,4}):(?=[0-5]?\d:))?(\d{1,4}):([0-5]\d(?:[.,]\d+)?)(?:\s?([ap])m)?", re.I)
# What a spreadsheet makes of a typed m:ss, which it takes for hours and minutes.
WHOLE_MINUTES = re.compile(r"(\d{1,4}):([0-5]\d):00(?:\s?[ap]m)?", re.I)
FRACTION = re.compile(r"[.,]\d")
FRACTION_OF_A_DAY = re.compile(r"0[.,]\d{5,}")
SIDES = ("start", "end")


def seconds(text: str, where: str) -> float:
    """From seconds, m:ss or h:mm:ss. `where` names the place and the value's role."""
    if plain := SECONDS.fullmatch(text):
        return round(float(plain[1].replace(",", ".")), 3)
    if not (clock := CLOCK.fullmatch(text)):
        raise ReelError(f"{where} must be seconds such as 75.5, or m:ss such as 1:15, not {text!r}")
    parts = [float(part.replace(",", ".")) for part in clock.groups()[:3] if part]
    if half := clock[4]:  # a spreadsheet's 12:05 AM is 0:05
        parts[0] = parts[0] % 12 + 12 * (half.lower() == "p")
    return round(sum(part * 60**place for place, part in enumerate(reversed(parts))), 3)


def make_span(start: object, end: object, where: str) -> Span | None:
    """None for the whole video. Either time may be None or empty."""
    first, last = ("" if time is None else str(time).strip() for time in (start, end))
    span = Span(seconds(first, f"{where}: start") if first else 0.0, seconds(last, f"{where}: end") if last else None)
    if span.end is not None and span.end <= span.start:
        raise ReelError(f"{where}: the span must end after it starts, and is from {first or 0} to {last}")
    return None if span == Span(0.0) else span


def read_spans(rows: Sequence[Row]) -> list[Span | None]:
    """Of one file's rows, which together may tell how its times are meant."""
    cells = [(where, str(row[side])) for where, row in rows for side in SIDES if row.get(side)]
    if not cells:
        return [None] * len(rows)
    _refuse_if_retyped(cells)
    mark = decimal_mark(text for _, text in cells)

    def plain(cell: object, where: str) -> str:
        text = "" if cell is None else str(cell)
        if both := THOUSAND_AND_FRACTION.fullmatch(text):
            return text.replace(both[1], "")
        if (either := THOUSAND_OR_FRACTION.fullmatch(text)) and either[1] != (mark or "."):
            whole = text.replace(either[1], "")
            raise ReelError(f"{where}: the time {text} could be {whole} or a fraction; write {whole} or {text}0")
        return text[:-3] if _is_past_a_day(text) else text

    return [make_span(plain(row.get("start"), where), plain(row.get("end"), where), where) for where, row in rows]


def _is_past_a_day(text: str) -> bool:
    """Excel shows a typed 23:10 as it is, but 25:30 as 25:30:00."""
    found = WHOLE_MINUTES.fullmatch(text)
    return bool(found) and int(text.partition(":")[0]) >= 24


def _refuse_if_retyped(cells: list[tuple[str, str]]) -> None:
    """Where a spreadsheet may have changed the meaning of every time."""
    # A spreadsheet takes a time with a fraction as it is meant, so that one tells nothing of the others.
    clocks = [(where, text) for where, text in cells if ":" in text and not FRACTION.search(text)]
    clocks = [(where, text) for where, text in clocks if not _is_past_a_day(text)]
    if all(WHOLE_MINUTES.fullmatch(text) for _, text in clocks):
        for where, text in clocks:
            if as_hours := round(seconds(text, where)):
                raise ReelError(
                    f"{where}: the time {text} could be {as_hours} seconds, or {as_hours // 60} where a spreadsheet "
                    "has added :00 to m:ss, and no other row tells. Write the times in seconds, or as m:ss in a column "
                    "that is formatted as Text"
                )
    if all(re.fullmatch(r"0(?:[.,]\d*)?", text) for _, text in cells):
        for where, text in cells:
            if FRACTION_OF_A_DAY.fullmatch(text):
                raise ReelError(f"{where}: the time {text} looks like a spreadsheet's fraction of a day; write seconds")
