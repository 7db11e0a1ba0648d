"""The key of a video's rows in a feature set."""

from collections.abc import Sequence

from reelqa.common.files import json_digest
from reelqa.common.records import Clip, Person, Span

from .spec import FeatureSpec


def feature_key(spec: FeatureSpec, content: str, clip: Clip) -> str:
    """The hash of the video's content. It also covers any span and, where the rows are of people, their boxes."""
    shown = span_key(content, clip.span)
    return box_key(shown, clip.people) if spec.per_person else shown


def span_key(content: str, span: Span | None) -> str:
    return json_digest([span.clip_id(content)]) if span else content


def box_key(content: str, people: Sequence[Person]) -> str:
    return json_digest([content, [(float(p.time), p.box and [float(x) for x in p.box]) for p in people]])


def imported_key(video_id: str) -> str:
    """Imported features come without their videos, so within their own set the id stands for the content."""
    return json_digest(["imported", video_id])
