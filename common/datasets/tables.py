"""Rows of text from CSV, TSV, JSON, JSON Lines and Excel files, whatever their columns are called."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from reelqa.common.errors import ReelError

from .columns import Columns, Header, NoSuchColumns, Unsupported
from .files import parse_json, read_text
from .workbooks import Sheet, kept_cell, read_sheets, shown_text, stored_text, time_text

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *JSON_SUFFIXES, *WORKBOOK_SUFFIXES, ".xls", ".ods")
SEPARATORS = ",\t;|"
HEADER_ROWS = 30  # a header may stand this far down, under a title

# Where it stands, for messages, and the text of each column that the file has. A row of a workbook, or of a JSON
# object of lists, also has "sheet".
Row = tuple[str, dict[str, Any]]
Record = tuple[str, str, Any]  # where it stands in a JSON file, the key of its list, and itself


def read_rows(path: Path, columns: Columns, unread: list[str] | None = None) -> Iterator[Row]:
    """Every row that is not blank. All values are text, so 007, NA and None stay what they are.

    The call itself fails unless the file is a table with these columns; a faulty row fails when it is reached. After
    the last row, `unread` holds the names of the columns and sheets that were passed over.
    """
    unread = [] if unread is None else unread
    suffix = path.suffix.lower()
    if suffix in (".xls", ".ods"):
        raise NoSuchColumns(f"{path}: {suffix} workbooks are not read; save it as .xlsx or CSV")
    if suffix in WORKBOOK_SUFFIXES:
        return _workbook_rows(path, columns, unread)
    text = read_text(path)
    if not text.strip():
        raise NoSuchColumns(f"{path}: the file is empty")
    if suffix in JSON_SUFFIXES:
        return _json_rows(text, path, columns, unread)
    return _separated_rows(text, path, columns, unread)


def _under_header(
    lines: Iterator[tuple[int, list[str]]], place: str, columns: Columns, unread: list[str]
) -> Iterator[Row]:
    start, headings = next((line for line in lines if columns.fit(line[1])), (0, []))
    if not headings:
        raise ReelError(f"{place} 1: the header is hidden in a quotation that starts above it")
    header = columns.header(headings)
    positions = header.read.items()
    for _, position in positions:
        if [cell.lower() for cell in headings].count(headings[position].lower()) > 1:
            raise ReelError(f"{place} {start}: two columns are named {headings[position]!r}; keep one")
    unread += filter(None, (header.headings[position] for position in header.unread))
    unheaded = [position for position in header.unread if not header.headings[position]]
    width, own_names = len(headings), _distinct(header.headings)
    for number, cells in lines:
        if len(cells) != width:
            if "".join(cells[width:]).strip():
                raise ReelError(
                    f"{place} {number}: {len(cells)} values under {width} headings; quote text that holds the separator"
                )
            cells = (cells + [""] * width)[:width]
        if cells == headings or not "".join(cells).strip():  # files joined end to end repeat their header
            continue
        where = f"{place} {number}"
        if header.refused:
            header.check(cells, where)
        if unheaded and any(cells[position].strip() for position in unheaded):
            unread.append("one without a heading")
            unheaded = []
        row: dict[str, Any] = {name: cells[position].strip() for name, position in positions}
        if columns.keeps_cells:
            row["cells"] = dict(zip(own_names, cells, strict=True))
        yield where, row


def _distinct(headings: list[str]) -> list[str]:
    """A name for each column. One whose heading is empty or taken gets its number after that."""
    return [
        heading if heading and heading not in headings[:position] else f"{heading} ({position + 1})".strip()
        for position, heading in enumerate(headings)
    ]


def _separated_rows(text: str, path: Path, columns: Columns, unread: list[str]) -> Iterator[Row]:
    # The separator is the one that splits a line into the columns wanted: a title or commas in questions mislead
    # csv.Sniffer.
    top = [line[:10_000] for line in text[:100_000].splitlines()[:HEADER_ROWS]]
    headers = [
        (sep, next(csv.reader([line], delimiter=sep, skipinitialspace=True))) for line in top for sep in SEPARATORS
    ]
    separator = next((sep for sep, cells in headers if columns.fit(cells)), None)
    if separator is None:
        raise columns.lacking(path, (cells for _, cells in headers))

    def lines() -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=True)
        number = 1
        try:
            for cells in reader:
                if reader.line_num > number and not columns.has_prose and _holds_whole_rows(cells, separator):
                    raise csv.Error(f"a quotation takes in the rows up to line {reader.line_num}")
                yield number, cells
                number = reader.line_num + 1
        except csv.Error as error:
            raise ReelError(f"{path}, line {number}: {error}; check the quotation marks from here on") from None

    return _under_header(lines(), f"{path}, line", columns, unread)


def _holds_whole_rows(cells: list[str], separator: str) -> bool:
    """Whether a row of several lines is several rows, between two quotation marks that were meant as text."""
    lines = separator.join(cells).split("\n")
    return len(cells) > 1 and all(line.count(separator) >= len(cells) - 1 for line in lines)


def _pass_over(part: str, headers: list[list[str]], path: Path, columns: Columns, unread: list[str]) -> None:
    """Leave out a sheet or a JSON list that lacks the columns, unless it holds what is refused."""
    if isinstance(error := columns.lacking(f"{path}, {part}", headers), Unsupported):
        raise error
    if any(headers):
        unread.append(f"all of {part}")


def _workbook_rows(path: Path, columns: Columns, unread: list[str]) -> Iterator[Row]:
    sheets = read_sheets(path, columns, HEADER_ROWS)
    if not any(sheet.rows for sheet in sheets):
        raise columns.lacking(path, (texts for sheet in sheets for texts in sheet.top))
    for sheet in sheets:
        if not sheet.rows:
            _pass_over(f"sheet {sheet.title}", sheet.top, path, columns, unread)
    return chain.from_iterable(_sheet_rows(sheet, path, columns, unread) for sheet in sheets if sheet.rows)


def _sheet_rows(sheet: Sheet, path: Path, columns: Columns, unread: list[str]) -> Iterator[Row]:
    place = f"{path}, sheet {sheet.title}"
    read = columns.header(map(stored_text, sheet.rows[0][1])).read
    as_shown = {name: position for name, position in read.items() if name not in columns.numbers}

    def texts(cells: list[Any]) -> list[str]:
        row = list(map(stored_text, cells))
        for name, position in as_shown.items():
            if name in columns.times:
                row[position] = time_text(cells[position], f"{place}, cell")
            else:
                row[position] = shown_text(cells[position], f"{place}, cell", grouped=name not in columns.ids)
        return row

    lines = ((number, texts(cells)) for number, cells in sheet.rows)
    cells_at = {f"{place}, row {number}": cells for number, cells in sheet.rows} if columns.keeps_cells else {}
    for where, row in _under_header(lines, f"{place}, row", columns, unread):
        if columns.keeps_cells:
            row["cells"] = dict(zip(row["cells"], map(kept_cell, cells_at[where]), strict=True))
        yield where, {**row, "sheet": sheet.title}


def _json_rows(text: str, path: Path, columns: Columns, unread: list[str]) -> Iterator[Row]:
    records: list[Record]
    if re.match(r"\s*\{[^\n]*\}\s*\n\s*\{", text) or (path.suffix.lower() != ".json" and text.lstrip()[0] != "["):
        lines = ((n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip())
        records = [(f"{path}, line {n}", "", parse_json(line, path, n)) for n, line in lines]
    else:
        records = _document_records(parse_json(text, path), path, columns, unread)
    headers = _keys(record for _, _, record in records[:HEADER_ROWS])
    if not any(map(columns.fit, headers)):
        raise columns.lacking(path, headers)
    return record_rows(records, columns, unread)


def _keys(records: Iterable[Any]) -> list[list[str]]:
    return [list(record) for record in records if isinstance(record, dict)]


def _document_records(document: Any, path: Path, columns: Columns, unread: list[str]) -> list[Record]:
    """The records of a list, those of an object's lists that have the columns, or the object itself."""
    if isinstance(document, list):
        return [(f"{path}, record {n}", "", record) for n, record in enumerate(document, 1)]
    records: list[Record] = []
    for key, value in document.items() if isinstance(document, dict) else ():
        if not isinstance(value, list):
            continue
        if any(isinstance(record, dict) and columns.fit(record) for record in value):
            records += [(f"{path}, {key} record {n}", key, record) for n, record in enumerate(value, 1)]
        else:
            _pass_over(f"the list {key}", _keys(value[:HEADER_ROWS]), path, columns, unread)
    return records or [(str(path), "", document)]


def record_rows(records: list[Record], columns: Columns, unread: list[str]) -> Iterator[Row]:
    headers: dict[tuple[str, ...], Header] = {}
    for where, sheet, record in records:
        if not isinstance(record, dict):
            raise ReelError(f"{where}: expected an object with {', '.join(columns.required)}")
        if not (header := headers.get(keys := tuple(record))):
            header = headers[keys] = columns.header(keys)
            unread += (keys[position] for position in header.unread)
        values = list(record.values())
        if header.refused:
            header.check(values, where)
        row: dict[str, Any] = {name: "" for name in columns.required if name not in columns.stand_ins}
        for name, position in header.read.items():
            if isinstance(value := values[position], str):
                row[name] = value.strip()
            elif isinstance(value, (list, dict)) and name.startswith(columns.lists):
                row[name] = value
            elif isinstance(value, (list, dict)):
                raise ReelError(f"{where}: {keys[position]} must be one text or number; lists and objects are not read")
            else:
                row[name] = _text(value)
        if any(row.values()) or any(map(_text, values)):
            if columns.keeps_cells:
                row["cells"] = record
            yield where, {**row, "sheet": sheet} if sheet else row


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, float):
        return "" if value != value else str(int(value) if value.is_integer() else value)
    return "" if value is None else str(value)
