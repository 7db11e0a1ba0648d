"""The key of a video's rows in a feature set."""

from collections.abc import Sequence

from reelqa.common.files import json_digest
from reelqa.common.records import Person

from .spec import FeatureSpec


def feature_key(spec: FeatureSpec, content: str, people: Sequence[Person] = ()) -> str:
    """The hash of the video's content. Where the rows are of people, it also covers their boxes."""
    return box_key(content, people) if spec.per_person else content


def box_key(content: str, people: Sequence[Person]) -> str:
    return json_digest([content, [(float(p.time), p.box and [float(x) for x in p.box]) for p in people]])


def imported_key(video_id: str) -> str:
    """Imported features come without their videos, so within their own set the id stands for the content."""
    return json_digest(["imported", video_id])
