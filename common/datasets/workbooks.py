"""The cells of an Excel workbook, and the text that they show."""

import datetime
import re
import warnings
from contextlib import suppress
from decimal import ROUND_HALF_UP, Context, Decimal
from pathlib import Path
from typing import Any, NamedTuple

from reelqa.common.errors import ReelError

from .columns import Columns
from .files import reading

# Digits with fixed text around them, such as 000, 0.00, 0% and "$"#,##0. What the rest show varies with the locale.
FIXED_TEXT = r'(?:"[^"]*"|\\.|[$€£¥ ])*'
NUMBER_FORMAT = re.compile(
    rf"(?P<before>{FIXED_TEXT})(?P<groups>#,##)?(?P<whole>0+)(?:\.(?P<decimals>0+))?(?P<percent>%?)(?P<after>{FIXED_TEXT})"
)
EXCEL_DIGITS = 15


class Sheet(NamedTuple):
    title: str
    top: list[list[str]]  # the first rows, among which the header is looked for
    rows: list[tuple[int, list[Any]]]  # the header and the rows below it, by number; empty if no header fits


class Cell(str):
    """The text that a cell shows, with what another workbook needs to hold the same."""

    value: Any
    number_format: str


def read_sheets(path: Path, columns: Columns, header_rows: int) -> list[Sheet]:
    """Every visible sheet."""
    import openpyxl

    with reading(path), path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
            return [_read_sheet(sheet, columns, header_rows) for sheet in sheets if sheet.sheet_state == "visible"]
        except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise
            raise ReelError(f"{path}: not a readable Excel workbook ({error})") from None


def _read_sheet(sheet: Any, columns: Columns, header_rows: int) -> Sheet:
    sheet.reset_dimensions()  # some programs record a wrong size, which would cut rows off
    top_cells = list(sheet.iter_rows(max_row=header_rows))
    top = [[stored_text(cell) for cell in cells if cell.value is not None] for cells in top_cells]
    start = next((number for number, texts in enumerate(top, 1) if columns.fit(texts)), None)
    if start is None:
        return Sheet(sheet.title, top, [])
    # A stray format can stretch a sheet to 16,384 columns and a million rows, so the header sets the width. The column
    # after a heading is kept too, for the note on values that have no heading.
    headed = [position for position, cell in enumerate(top_cells[start - 1]) if cell.value is not None]
    kept = sorted({*headed, *(position + 1 for position in headed)})
    rows, previous = [], None
    for number, cells in enumerate(sheet.iter_rows(min_row=start, max_col=kept[-1] + 1), start):
        if cells is not previous:  # openpyxl gives one and the same tuple for all rows that the file leaves out
            rows.append((number, [cells[position] for position in kept]))
        previous = cells
    return Sheet(sheet.title, top, rows)


def stored_text(cell: Any) -> str:
    """A cell's value, whatever its format."""
    if isinstance(cell.value, float):
        return str(int(cell.value)) if cell.value.is_integer() else f"{cell.value:.{EXCEL_DIGITS}g}"
    return "" if cell.value is None else str(cell.value).strip()


def shown_text(cell: Any, place: str, grouped: bool) -> str:
    """What a cell shows. Where that is an error or cannot be told, the message names the cell, after `place`.

    Unless `grouped`, a number has no thousands separators.
    """
    if cell.value is None:
        return ""
    if cell.data_type == "e":
        raise ReelError(f"{place} {cell.coordinate}: it shows the error {cell.value}; mend its formula or type a value")
    if cell.data_type not in ("n", "d"):
        return stored_text(cell)
    code = _format_of(cell)
    if cell.data_type == "n" and code.lower() in ("general", "@"):
        return stored_text(cell)
    if cell.data_type == "n" and (text := _formatted(cell.value, code, grouped)):
        return text
    kind = "a date or time" if cell.data_type == "d" else "a number"
    raise ReelError(
        f"{place} {cell.coordinate}: Excel holds this as {kind} ({cell.value}, in the format {code}), not as it was "
        "typed. Format the column as Text and type it again, or save the sheet as CSV UTF-8 to keep what the cells show"
    )


def _format_of(cell: Any) -> str:
    try:
        return cell.number_format or "General"
    except IndexError:  # a style that the workbook does not define
        return "General"


def time_text(cell: Any, place: str) -> str:
    """A time in a video, as its cell shows it. Excel holds a typed 1:30 as an hour and a half, and shows 1:30."""
    if cell.data_type == "n":
        return stored_text(cell)
    if (total := _seconds_in(cell.value)) is None:
        return shown_text(cell, place, grouped=False)
    code = re.sub(r'"[^"]*"|\[\$[^]]*\]', "", _format_of(cell).lower())  # without fixed text and the locale
    hours, minutes, seconds = int(total // 3600), int(total // 60 % 60), total % 60
    if "h" not in code:
        if hours and "[" not in code:
            raise ReelError(
                f"{place} {cell.coordinate}: it holds {hours} hours that its format, {code}, hides. Type seconds"
            )
        return f"{int(total // 60)}:{seconds:06.3f}"
    if seconds % 1 or "s.0" in code:
        return f"{hours}:{minutes:02}:{seconds:06.3f}"
    return f"{hours}:{minutes:02}:{seconds:02.0f}" if seconds or "s" in code else f"{hours}:{minutes:02}"


def _seconds_in(value: Any) -> float | None:
    """None for what is no time or duration."""
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date.min, value) - datetime.datetime.min
    return round(value.total_seconds(), 3) if isinstance(value, datetime.timedelta) else None


def kept_cell(cell: Any) -> Cell:
    """Whatever it holds, to be written out again."""
    text = stored_text(cell).removesuffix(" 00:00:00")
    with suppress(ReelError):
        text = time_text(cell, "").removesuffix(".000") if cell.data_type == "d" else shown_text(cell, "", grouped=True)
    kept = Cell(cell.value if isinstance(cell.value, str) else text)
    kept.value, kept.number_format = cell.value, _format_of(cell)
    return kept


def _formatted(value: float, code: str, grouped: bool) -> str | None:
    for_positive, *for_others = re.sub(r"[_*].", "", code).split(";")  # _) and "* " only add space
    form = NUMBER_FORMAT.fullmatch(for_positive)
    has_own_section = (value < 0 and len(for_others) > 0) or (value == 0 and len(for_others) > 1)
    if not form or has_own_section or not abs(value) < 10**EXCEL_DIGITS:
        return None
    number = Decimal(f"{abs(value):.{EXCEL_DIGITS}g}") * (100 if form["percent"] else 1)
    places = len(form["decimals"] or "")
    number = number.quantize(Decimal(10) ** -places, context=Context(2 * EXCEL_DIGITS + places, ROUND_HALF_UP))
    whole, point, decimals = format(number, ",f" if grouped and form["groups"] else "f").partition(".")
    before, after = (re.sub(r'["\\]', "", form[side]) for side in ("before", "after"))
    sign = "-" if value < 0 and number else ""
    return f"{sign}{before}{whole.zfill(len(form['whole']))}{point}{decimals}{form['percent']}{after}".strip()
