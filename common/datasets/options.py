"""A question's options, and which of them an answer means: by its text, its letter or its number."""

import math
import re
from collections.abc import Mapping, Sequence
from string import ascii_lowercase
from typing import Any, NamedTuple

from reelqa.common.errors import ReelError, first_few
from reelqa.common.grouping import grouped
from reelqa.common.limits import MAX_OPTIONS, MAX_QUESTION_CHARS
from reelqa.common.records import answer_key

from .files import tidy
from .headings import OFFER, OFFERS, OPTION, OPTIONS, label_series
from .lists import labelled_items

LABELLED = re.compile(r"\(?([a-z]|\d\d?)[).:]\s+(.+)", re.I)  # B. the dog
LABEL = re.compile(r"\(?(?:(option|choice|answer|a(?=\d))[ _]?)?(?:([a-z])|(-?\d{1,3})(?:[.,]0+)?)[).:]?", re.I)
TEXT, LETTER, FROM_0, FROM_1 = "the option's own text", "a letter", "a number from 0", "a number from 1"
SLIPS = 0.05  # the share of answers that may be mistyped
NO_CHANCE = 1e-4


class Options(NamedTuple):
    texts: tuple[str, ...]
    labels: tuple[str, ...]  # the letters or numbers that the file gives them, if any


def offers_as_options(row: Mapping[str, Any]) -> dict[str, Any]:
    return {OPTIONS if name == OFFERS else name.replace(OFFER, OPTION): cell for name, cell in row.items()}


def read_options(row: Mapping[str, Any], where: str) -> Options:
    """None at all make an open-ended question. Empty ones at the end are left out."""
    if OPTIONS in row:
        labels, texts = labelled_items(row[OPTIONS], where)
    else:
        labels = [name.removeprefix(OPTION) for name in row if name.startswith(OPTION)]
        texts = [tidy(row[OPTION + label]) for label in labels]
    while texts and not texts[-1]:
        texts.pop()
    if texts:
        _check(texts, where)
        prefixed = [match for text in texts if (match := LABELLED.fullmatch(text))]
        own_labels = [match[1].lower() for match in prefixed]
        if len(prefixed) == len(texts) and own_labels in label_series(len(texts)):
            labels, texts = own_labels, [match[2] for match in prefixed]
    return Options(tuple(texts), tuple(labels))


def _check(texts: list[str], where: str) -> None:
    if len(texts) == 1:
        raise ReelError(f"{where}: {texts[0][:80]!r} is the only option; give several, in one cell with | between them")
    if len(texts) > MAX_OPTIONS:
        raise ReelError(f"{where}: there are {len(texts):,} options; the limit is {MAX_OPTIONS}")
    if "" in texts:
        raise ReelError(
            f"{where}: of {len(texts)} options, number {texts.index('') + 1} is empty; only the last may be"
        )
    if (longest := max(map(len, texts))) > MAX_QUESTION_CHARS:
        raise ReelError(f"{where}: an option has {longest:,} characters; the limit is {MAX_QUESTION_CHARS:,}")


class Mark(NamedTuple):
    """An answer as it is written."""

    where: str
    text: str
    options: Options

    def readings(self) -> dict[str, int | None]:
        """The ways in which it might name an option, each with that option's place."""
        texts, labels = self.options
        by_text = place_among(self.text, texts)
        if not (label := LABEL.fullmatch(self.text)):
            return {TEXT: self._by_label_and_text() if by_text is None else by_text}
        heading, letter, number = label.groups()
        if letter:
            places = {LETTER: ascii_lowercase.find(letter.lower())}
        elif heading and number in labels:  # "option 2" is a column's name
            places = dict.fromkeys((FROM_0, FROM_1), labels.index(number))
        else:
            places = {FROM_0: int(number), FROM_1: -1 if "0" in labels else int(number) - 1}
        return {way: place if 0 <= place < len(texts) else None for way, place in places.items()} | {TEXT: by_text}

    def _by_label_and_text(self) -> int | None:
        if not (labelled := LABELLED.fullmatch(self.text)):
            return None
        label, text = labelled.groups()
        places = self._replace(text=label).readings().values()
        texts = self.options.texts
        named = [place for place in places if place is not None and answer_key(texts[place]) == answer_key(text)]
        if not named and place_among(text, texts) is not None:
            raise ReelError(f"{self.where}: in the answer {self.text[:80]!r}, label and text mean different options")
        return next(iter(named), None)

    def misfit(self, way: str) -> ReelError:
        texts = self.options.texts
        how = "" if way == TEXT else f", read as {way} like the other answers,"
        listed = first_few([repr(text[:40]) for text in texts], 5)
        return ReelError(
            f"{self.where}: the answer {self.text[:80]!r}{how} is none of its {len(texts)} options ({listed}). "
            "Leave an unknown test answer empty, and give further right ones as answer2, answer3, ..."
        )


def place_among(answer: str, options: Sequence[str]) -> int | None:
    keys = list(map(answer_key, options))
    return keys.index(answer_key(answer)) if answer_key(answer) in keys else None


class AnswerKey:
    """Tells how one data set's answers name their options. What one file shows holds for the later ones."""

    def __init__(self, counts_from_0: bool = False, offers_are_options: bool | None = False) -> None:
        self.offers_are_options = offers_are_options  # see `headings.OFFER`; None where they could be either
        self._counts_from_0 = counts_from_0  # as a published set is known to
        self._numbering: list[str] = [FROM_0] if counts_from_0 else [FROM_0, FROM_1]

    def texts(self, marks: Sequence[Mark]) -> list[str]:
        """The option that each of one file's answers means."""
        readings = [mark.readings() for mark in marks]
        has_words = any(len(ways) == 1 for ways in readings)
        # Words, letters and numbers are each read in one way.
        groups = grouped((tuple(ways), number) for number, ways in enumerate(readings))
        chosen = [""] * len(marks)
        for group in groups.values():
            way = self._way([marks[n] for n in group], [readings[n] for n in group], has_words)
            for number in group:
                chosen[number] = marks[number].options.texts[readings[number][way] or 0]
        return chosen

    def _way(self, marks: list[Mark], readings: list[dict[str, int | None]], has_words: bool) -> str:
        ways = [way for way in readings[0] if way in (TEXT, LETTER, *self._numbering)]
        misses = {way: [m for m, found in zip(marks, readings, strict=True) if found[way] is None] for way in ways}
        fitting = [way for way in ways if not misses[way]]
        if not fitting:
            nearest = min(ways, key=lambda way: len(misses[way]))
            raise misses[nearest][0].misfit(nearest)
        if TEXT in fitting and (has_words or _chance_of_all_texts(marks, fitting) < NO_CHANCE):
            return TEXT
        if not (self._counts_from_0 or TEXT in fitting) and _are_texts_but_for_slips(marks, misses[TEXT], has_words):
            raise misses[TEXT][0].misfit(TEXT)
        for mark, found in zip(marks, readings, strict=True):
            if len({found[way] for way in fitting}) > 1 and not self._counts_from_0:
                raise _ambiguous(mark, {way: mark.options.texts[found[way] or 0] for way in fitting})
        if numbering := [way for way in fitting if way in self._numbering]:
            self._numbering = numbering
        return fitting[0]


def _chance_of_all_texts(marks: list[Mark], ways: list[str]) -> float:
    """That answers which name their options in another of these ways would each happen to be an option's text."""

    def chance(way: str, texts: Sequence[str]) -> float:
        from_0, from_1, letters = label_series(len(texts))
        labels = {FROM_0: from_0, FROM_1: from_1, LETTER: letters}[way]
        return sum(place_among(label, texts) is not None for label in labels) / len(texts)

    return max((math.prod(chance(way, mark.options.texts) for mark in marks) for way in ways if way != TEXT), default=1)


def _are_texts_but_for_slips(marks: list[Mark], misses: list[Mark], has_words: bool) -> bool:
    """Or one mistyped count would turn all the other counts into options' numbers."""
    matches = len(marks) - len(misses)
    return matches > 0 and (has_words or len(misses) <= max(len(marks) * SLIPS, 1) <= matches)


def _ambiguous(mark: Mark, meant: Mapping[str, str]) -> ReelError:
    choices = ", or ".join(f"{way}, for {text[:40]!r}" for way, text in meant.items())
    remedy = "the right option's number" if LETTER in meant else "letters (A for the first option)"
    return ReelError(
        f"{mark.where}: the answer {mark.text} could be {choices}, and no other row tells. "
        f"Write the answers as {remedy}"
    )
