"""Records as JSON, a list for each named field. A field that is absent has its default, so records can gain fields."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any

from reelqa.common.records import Box, Clip, Person, Question, Seen, Span, Subtitle

ByField = Mapping[str, Iterable[Any]]


def as_columns(records: Sequence[Any]) -> dict[str, Sequence[Any]]:
    """Of named tuples of one type."""
    return dict(zip(records[0]._fields, zip(*records, strict=True), strict=True)) if records else {}


def questions_as_columns(questions: Sequence[Question]) -> ByField:
    """Without the fields that no question uses."""
    columns = as_columns(questions)
    return {name: values for name, values in columns.items() if name not in Question._field_defaults or any(values)}


def clips_as_columns(clips: Sequence[Clip]) -> ByField:
    return {
        "id": [clip.id for clip in clips],
        "path": [clip.path for clip in clips],
        "people": [as_columns(clip.people) for clip in clips],
        "subtitles": [as_columns(clip.subtitles) for clip in clips],
    }


def clips_from(columns: ByField) -> list[Clip]:
    return _records(Clip, columns, people=_people, subtitles=_subtitles)


def questions_from(columns: ByField) -> list[Question]:
    tuples = dict.fromkeys(("other_answers", "levels", "shots", "options"), tuple)
    return _records(Question, columns, span=lambda times: times and Span(*times), **tuples)


def videos_from(columns: ByField) -> dict[str, Seen]:
    return dict(zip(columns.get("id", ()), _records(Seen, columns), strict=True))


def _people(columns: ByField) -> tuple[Person, ...]:
    return tuple(_records(Person, columns, box=lambda corners: corners and Box(*corners))) if columns else ()


def _subtitles(columns: ByField) -> tuple[Subtitle, ...]:
    return tuple(_records(Subtitle, columns)) if columns else ()


def _records(record: Any, columns: ByField, **converters: Any) -> list[Any]:
    """`converters` make a field's value from what JSON made of it."""

    def values(name: str) -> Iterable[Any]:
        if name not in columns:
            return repeat(record._field_defaults[name])
        return map(converters[name], columns[name]) if name in converters else columns[name]

    return list(map(record._make, zip(*map(values, record._fields), strict=False))) if columns else []
