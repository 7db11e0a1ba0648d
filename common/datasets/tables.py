"""Rows of text from CSV, TSV, JSON, JSON Lines and Excel files, whatever their columns are called."""

import csv
import io
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import ReelError
from .files import parse_json, read_text, reading

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".xlsx", ".xlsm", ".xls", ".ods")
SEPARATORS = ",\t;|"
HEADER_ROWS = 30  # a header may stand this far down, under a title

# Where it stands, for messages, and the text of each column that the file has. A row of a workbook, or of a JSON
# object of lists, also has "sheet".
Row = tuple[str, dict[str, str]]


class NoSuchColumns(ReelError):
    """The file is some other table, or no table."""


class Columns(NamedTuple):
    names: Mapping[str, str]  # our name -> its headings, best first: a word of lower-case letters and digits each
    required: tuple[str, ...]

    def find(self, header: Iterable[Any]) -> dict[str, int]:
        """The position of each of our columns that this header has."""
        headings = [re.sub(r"[\W_]", "", str(cell).lower()) for cell in header]
        best = {name: next((h for h in known.split() if h in headings), None) for name, known in self.names.items()}
        return {name: headings.index(heading) for name, heading in best.items() if heading}

    def fit(self, header: Iterable[Any]) -> bool:
        return self.find(header).keys() >= set(self.required)

    def lacking(self, where: object, headers: Iterable[Sequence[Any]]) -> NoSuchColumns:
        """The error that shows the nearest thing to a header among these."""
        header = max(headers, key=lambda cells: len(cells) if self.find(cells) else 0, default=[])
        lacks = " or ".join(name for name in self.required if name not in self.find(header))
        found = ", ".join(str(cell) for cell in header)[:200]
        return NoSuchColumns(
            f"{where}: no column is named {lacks}. It needs {', '.join(self.required)}; found {found!r}"
        )


def read_rows(path: Path, columns: Columns) -> Iterator[Row]:
    """Every row that is not blank. All values are text, so 007, NA and None stay what they are."""
    suffix = path.suffix.lower()
    if suffix in (".xls", ".ods"):
        raise NoSuchColumns(f"{path}: {suffix} workbooks are not read; save it as .xlsx or CSV")
    if suffix in (".xlsx", ".xlsm"):
        return _workbook_rows(path, columns)
    text = read_text(path)
    if not text.strip():
        raise NoSuchColumns(f"{path}: the file is empty")
    if suffix in (".json", ".jsonl", ".ndjson"):
        return _json_rows(text, path, columns)
    return _separated_rows(text, path, columns)


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, float):
        return "" if value != value else str(int(value) if value.is_integer() else value)
    return "" if value is None else str(value)


def _under_header(lines: Iterator[tuple[int, list[str]]], place: str, columns: Columns) -> Iterator[Row]:
    start, header = next((line for line in lines if columns.fit(line[1])), (0, []))
    if not header:
        raise ReelError(f"{place} 1: the header is hidden in a quotation that starts above it")
    positions = columns.find(header).items()
    for _, position in positions:
        if [cell.lower() for cell in header].count(header[position].lower()) > 1:
            raise ReelError(f"{place} {start}: two columns are named {header[position]!r}; keep one")
    width = len(header)
    for number, cells in lines:
        if len(cells) != width:
            if "".join(cells[width:]).strip():
                raise ReelError(
                    f"{place} {number}: {len(cells)} values under {width} headings; quote text that holds the separator"
                )
            cells = cells + [""] * (width - len(cells))
        if cells != header and "".join(cells).strip():  # files joined end to end repeat their header
            yield f"{place} {number}", {name: cells[position].strip() for name, position in positions}


def _separated_rows(text: str, path: Path, columns: Columns) -> Iterator[Row]:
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
                yield number, cells
                number = reader.line_num + 1
        except csv.Error as error:
            raise ReelError(f"{path}, line {number}: {error}; check the quotation marks from here on") from None

    return _under_header(lines(), f"{path}, line", columns)


def _workbook_rows(path: Path, columns: Columns) -> Iterator[Row]:
    import openpyxl

    sheets = {}
    with reading(path), path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                if sheet.sheet_state == "visible":
                    sheet.reset_dimensions()  # some programs record a wrong size, which would cut rows off
                    sheets[sheet.title] = [[_text(cell) for cell in row] for row in sheet.values]
        except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise
            raise ReelError(f"{path}: not a readable Excel workbook ({error})") from None
    fitting = {title: rows for title, rows in sheets.items() if any(map(columns.fit, rows[:HEADER_ROWS]))}
    if not fitting:
        raise columns.lacking(path, (row for rows in sheets.values() for row in rows[:HEADER_ROWS]))
    for title, rows in fitting.items():
        width = max(map(len, rows))  # a remark typed beside the table is no stray separator
        padded = (row + [""] * (width - len(row)) for row in rows)
        for where, row in _under_header(enumerate(padded, 1), f"{path}, sheet {title}, row", columns):
            yield where, {**row, "sheet": title}


def _json_rows(text: str, path: Path, columns: Columns) -> Iterator[Row]:
    records: list[tuple[str, str, Any]]  # where, sheet, record
    if re.match(r"\s*\{[^\n]*\}\s*\n\s*\{", text) or (path.suffix.lower() != ".json" and text.lstrip()[0] != "["):
        lines = ((n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip())
        records = [(f"{path}, line {n}", "", parse_json(line, path, n)) for n, line in lines]
    else:
        document = parse_json(text, path)
        lists = document if isinstance(document, dict) else {"": document}
        records = [
            (f"{path}, {key + ' ' if key else ''}record {n}", key, record)
            for key, value in lists.items()
            if isinstance(value, list) and (not key or any(isinstance(r, dict) and columns.fit(r) for r in value))
            for n, record in enumerate(value, 1)
        ] or [(str(path), "", document)]
    headers = [list(record) for _, _, record in islice(records, HEADER_ROWS) if isinstance(record, dict)]
    if not any(map(columns.fit, headers)):
        raise columns.lacking(path, headers)
    keys_of: dict[tuple[str, ...], dict[str, str]] = {}
    for where, sheet, record in records:
        if not isinstance(record, dict):
            raise ReelError(f"{where}: expected an object with {', '.join(columns.required)}")
        if (header := tuple(record)) not in keys_of:
            keys_of[header] = {name: header[position] for name, position in columns.find(header).items()}
        row = dict.fromkeys(columns.required, "")
        for name, key in keys_of[header].items():
            if isinstance(record[key], (list, dict)):
                raise ReelError(f"{where}: {key} must be one text or number, not a list or an object")
            row[name] = _text(record[key])
        if any(map(_text, record.values())):
            yield where, {**row, "sheet": sheet} if sheet else row
