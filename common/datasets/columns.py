"""Which of a table's columns are read, which are refused, and which are passed over."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from reelqa.common.errors import ReelError


class NoSuchColumns(ReelError):
    """The file is some other table, or no table."""


class Unsupported(ReelError):
    """The file is the table wanted, with a column that would be wrong to pass over."""


class Refused(NamedTuple):
    reason: str  # with a place for {columns}


class Header(NamedTuple):
    """What becomes of each column of one table, by position."""

    headings: list[str]
    read: dict[str, int]
    refused: dict[int, str]  # why a value here stops the reading
    unread: list[int]

    def check(self, cells: Sequence[Any], where: str) -> None:
        for position in self.refused:
            if str(cells[position]).strip() and cells[position] not in (None, [], {}):
                raise self.refusal(position, where)

    def refusal(self, position: int, where: object) -> Unsupported:
        reason = self.refused[position]
        named = ", ".join(self.headings[other] for other, cause in self.refused.items() if cause == reason)
        return Unsupported(f"{where}: {reason.format(columns=named)}")


class Columns(NamedTuple):
    names: Mapping[str, str]  # our name -> its headings, best first: a word of lower-case letters and digits each
    required: tuple[str, ...]
    numbers: tuple[str, ...] = ()  # measurements, for which a workbook's value counts and not how it is shown
    ids: tuple[str, ...] = ()  # names, which a workbook's thousands separators are no part of
    stand_ins: Mapping[str, tuple[str, ...]] = {}  # for a required name, the beginnings of those that will do too
    times: tuple[str, ...] = ()  # which a workbook may hold as times of day
    lists: tuple[str, ...] = ()  # the beginnings of the names that may hold a JSON list
    # From a header's plain words to our name, or a refusal, for each word whose meaning depends on the others.
    meanings: Callable[[Sequence[str]], Mapping[str, str | Refused]] = lambda words: {}
    has_prose: bool = False  # whether a cell of several lines, each with separators, is to be expected
    keeps_cells: bool = False  # whether a row also has "cells": all of its values, by their own headings

    def without(self, *names: str) -> Self:
        return self._replace(names={name: known for name, known in self.names.items() if name not in names})

    def find(self, header: Iterable[Any]) -> dict[str, int]:
        """The position of each of our columns that this header has."""
        words = _words(header)
        best = {
            name: next((word for word in known.split() if word in words), None) for name, known in self.names.items()
        }
        return {name: words.index(word) for name, word in best.items() if word}

    def fit(self, header: Iterable[Any]) -> bool:
        return not self.absent_from(self.header(header))

    def absent_from(self, header: Header) -> list[str]:
        def is_there(name: str) -> bool:
            return name in header.read or any(own.startswith(self.stand_ins.get(name, ())) for own in header.read)

        return [name for name in self.required if not is_there(name)]

    def header(self, cells: Iterable[Any]) -> Header:
        headings = [str(cell).strip() for cell in cells]
        words = _words(headings)
        meanings = self.meanings(words)
        read = self.find("" if word in meanings else word for word in words)
        read |= {name: words.index(word) for word, name in meanings.items() if isinstance(name, str)}
        refused = {
            position: meaning.reason
            for position, meaning in enumerate(map(meanings.get, words))
            if isinstance(meaning, Refused)
        }
        unread = sorted(set(range(len(words))) - {*read.values(), *refused})
        return Header(headings, read, refused, unread)

    def lacking(self, where: object, headers: Iterable[Sequence[Any]]) -> ReelError:
        """The error that shows the nearest thing to a header among these."""
        tried = [self.header(cells) for cells in headers]
        for header in tried:
            if header.refused:  # they may stand where the answer should
                return header.refusal(min(header.refused), where)
        header = max(tried, key=lambda header: len(header.headings) if header.read else 0, default=self.header([]))
        lacks = " or ".join(self.absent_from(header))
        found = ", ".join(filter(None, header.headings))[:200]
        return NoSuchColumns(
            f"{where}: no column is named {lacks}. It needs {', '.join(self.required)}; found {found!r}"
        )


def _words(header: Iterable[Any]) -> list[str]:
    return [re.sub(r"[\W_]", "", str(cell).lower()) for cell in header]


def unread_notes(where: object, unread: Iterable[str]) -> list[str]:
    """The sentence, if one is needed, on what `read_rows` passed over."""
    names = ", ".join(dict.fromkeys(unread))
    return [f"Columns not read in {where}: {names}."] if names else []
