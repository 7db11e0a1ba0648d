"""Writing answers to a file: JSON Lines, CSV, a workbook, or DramaQA's form. Users' text stays text in each."""

import csv
import io
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from reelqa.common.datasets.workbooks import EXCEL_DIGITS, Cell
from reelqa.common.errors import ReelError

Rows = Sequence[dict[str, Any]]

PLAIN_NUMBER = re.compile(r"[+-]\d+(?:[.,]\d+)?")
LATER_FORMULA = re.compile(r"[;\t] *(?=[=@]|[+-][^\d\s])")
NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
CELL_CHARS, SHEET_ROWS = 32_767, 2**20  # Excel's limits


def json_lines(rows: Rows) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def option_indices(rows: Rows) -> bytes:
    """One object from each question's id to its option, counted from 0."""
    return json.dumps({str(row["id"]): row["option_index"] for row in rows}, indent=1).encode() + b"\n"


def _grid(rows: Rows) -> list[list[Any]]:
    """The header and the rows, which need not all have every column."""
    header = list(dict.fromkeys(name for row in rows for name in row))
    cells = ([row.get(name) for name in header] for row in rows)
    return [header, *([_in_one_cell(value) for value in row] for row in cells)]


def _in_one_cell(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value


def _is_like_a_formula(value: Any) -> bool:
    if not isinstance(value, str) or PLAIN_NUMBER.fullmatch(value):
        return False
    return value.lstrip().startswith(("=", "+", "-", "@"))


def _inert(value: Any) -> Any:
    """After an apostrophe, text stays text. Where the separator is a semicolon, a cell also begins after each."""
    if not isinstance(value, str):
        return value
    return "'" * _is_like_a_formula(value) + LATER_FORMULA.sub(r"\g<0>'", value)


def csv_text(rows: Rows) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(_inert, row) for row in _grid(rows))
    return text.getvalue()


def _csv(rows: Rows) -> bytes:
    return csv_text(rows).encode("utf-8-sig", "replace")  # without the mark, Excel takes UTF-8 for its own code page


def _workbook(rows: Rows) -> bytes:
    from openpyxl import Workbook
    from openpyxl.cell.cell import WriteOnlyCell

    grid = _grid(rows)
    if len(grid) > SHEET_ROWS:
        raise ReelError(f"a sheet holds {SHEET_ROWS - 1:,} answers, and there are {len(rows):,}: write them to .csv")
    too_long = (value for row in grid for value in row if isinstance(value, str) and len(value) > CELL_CHARS)
    if text := next(too_long, None):
        raise ReelError(f"{text[:40]!r}... has more characters than a cell holds, {CELL_CHARS:,}: write to .csv")
    book = Workbook(write_only=True)
    sheet = book.create_sheet("answers")
    sheet.freeze_panes = "A2"

    def cell(value: Any) -> Any:
        made = WriteOnlyCell(sheet)
        if isinstance(value, Cell) and not isinstance(value.value, str):  # a number or time, as its workbook had it
            made.value, made.number_format = value.value, value.number_format
        elif isinstance(value, str) or (isinstance(value, int) and abs(value) >= 10**EXCEL_DIGITS):
            made.value = NOT_IN_XML.sub("\ufffd", str(value))
            made.data_type, made.quotePrefix = "s", _is_like_a_formula(value)  # openpyxl takes "=..." for a formula
        else:
            made.value = value
        return made

    for row in grid:
        sheet.append([None if value in ("", None) else cell(value) for value in row])
    book.save(file := io.BytesIO())
    return file.getvalue()


Writer = Callable[[Rows], bytes]
SHEETS: dict[str, Writer] = {".csv": _csv, ".xlsx": _workbook}
FORMATS: dict[str, Writer] = {"dramaqa": option_indices}


def writer_for(out: Path | None, format: str | None) -> Writer:
    """Refuses, before any work, what could not be written."""
    if format and format not in FORMATS:
        raise ReelError(f"unknown format {format!r}: there is {', '.join(FORMATS)}. Others go by the name of --out.")
    by_suffix = {".json": FORMATS[format]} if format else {".jsonl": json_lines, **SHEETS}
    if out is None:
        return next(iter(by_suffix.values()))
    if out.suffix.lower() not in by_suffix:
        *others, last = by_suffix
        raise ReelError(f"{out}: the output's name must end in {' or '.join(filter(None, [', '.join(others), last]))}")
    if out.exists():
        raise ReelError(f"{out} exists and is not overwritten: remove it, or choose another name")
    return by_suffix[out.suffix.lower()]
