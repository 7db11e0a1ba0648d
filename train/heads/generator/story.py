"""The generator's context: a video's rows, metadata and subtitles as one sequence, cut to fit."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, groupby, repeat
from typing import NamedTuple

import numpy as np

from reelqa.common.records import Subtitle
from reelqa.common.spacing import spread
from reelqa.train.data.videos import Videos

# The paper's eight (Table 1), one for CLIP frames, and the answer. Any other kind of feature has one of its own name.
SEGMENTS = ("V", "BBF", "PER", "BEH", "EMO", "SPK", "SCR", "QUE", "CLIP", "ANS")
KIND_SEGMENTS = {"i3d": "V", "boxes": "BBF", "clip": "CLIP"}

Item = tuple[int, int]  # one position: its segment, and a token id or the number of a row among the scene's rows


class Event(NamedTuple):
    """Something seen in one frame."""

    moment: tuple[int, int]  # the shot's number, and milliseconds into it
    order: int  # within the frame: its own rows come first, then the people
    row: list[Item]
    labels: list[Item]
    name: str = ""


class Context(NamedTuple):
    items: np.ndarray  # [L, 2]
    shortened: bool


class StoryFormat(NamedTuple):
    """What a run's contexts are made of."""

    kinds: Sequence[str]
    has_subtitles: bool
    has_labels: bool  # of people
    segments: Mapping[str, int]  # each name's row in the table of segments

    def segment_of(self, kind: str) -> int:
        return self.segments[KIND_SEGMENTS.get(kind, kind)]


def story_texts(videos: Videos, clip_ids: Iterable[str], story: StoryFormat) -> list[str]:
    """Every text that these clips' contexts will need encoded."""
    texts: set[str] = set()
    for clip in map(videos.clips.__getitem__, clip_ids):
        if story.has_subtitles:
            texts.update(text for line in clip.subtitles for text in (line.speaker, line.text))
        if story.has_labels:
            texts.update(text for person in clip.people for text in (person.name, person.behavior, person.emotion))
    return list(texts)


def build_context(
    videos: Videos,
    clip_ids: Sequence[str],
    story: StoryFormat,
    room: int,
    encode: Callable[[str], list[int]],
    opening: Sequence[int] = (),
) -> Context:
    """The `opening` tokens, and at most `room` positions.

    To fit, repeated metadata is merged, then frames are thinned evenly, then subtitles trimmed.
    """

    def words(segment: str, text: str) -> list[Item]:
        return list(zip(repeat(story.segments[segment]), encode(text))) if text else []

    events = sorted(_events(videos, clip_ids, story, words), key=lambda event: event[:2])
    frames = [list(frame) for _, frame in groupby(events, lambda event: event.moment)]
    spoken = _subtitles(videos, clip_ids) if story.has_subtitles else []
    script = [item for line in spoken for item in words("SPK", line.speaker) + words("SCR", line.text)]
    seen = [item for event in events for item in event.row + event.labels]
    shortened = len(seen) + len(script) > room
    if shortened:
        # However much is said, the frames keep up to a quarter of the room, or they would not be an input at all.
        seen = _thin(frames, max(room - len(script), room // 4))
        script = script[: room - len(seen)]
    items = [(story.segments["QUE"], token) for token in opening] + seen + script
    return Context(np.fromiter(chain.from_iterable(items), np.int32).reshape(-1, 2), shortened)


def _events(
    videos: Videos, clip_ids: Sequence[str], story: StoryFormat, words: Callable[[str, str], list[Item]]
) -> Iterator[Event]:
    before = dict.fromkeys(story.kinds, 0)  # rows in the earlier shots
    for shot, clip in enumerate(clip_ids):
        rows_of_person: dict[int, list[Item]] = {}
        for kind in story.kinds:
            rows = videos.rows[kind](clip)
            items = [(story.segment_of(kind), before[kind] + row) for row in range(len(rows.times))]
            before[kind] += len(items)
            if videos.specs[kind].per_person:
                for number, item in zip(rows.sources.tolist(), items, strict=True):
                    rows_of_person.setdefault(number, []).append(item)
            else:
                for time, item in zip(rows.times.tolist(), items, strict=True):
                    yield Event((shot, round(time * 1000)), 0, [item], [])
        for number, person in enumerate(videos.clips[clip].people if story.has_labels or rows_of_person else ()):
            texts = ("PER", person.name), ("BEH", person.behavior), ("EMO", person.emotion)
            labels = [item for text in texts for item in words(*text)] if story.has_labels else []
            if labels or number in rows_of_person:
                yield Event((shot, round(person.time * 1000)), 1, rows_of_person.get(number, []), labels, person.name)


def _subtitles(videos: Videos, clip_ids: Sequence[str]) -> list[Subtitle]:
    """In time order. A line that runs over several shots counts once."""
    return sorted({line for clip in clip_ids for line in videos.clips[clip].subtitles})


def _merged(frames: Sequence[Sequence[Event]]) -> list[list[Item]]:
    """Each frame's items, without labels that only repeat what was last said of that person."""
    last: dict[str, list[Item]] = {}
    merged = []
    for frame in frames:
        items = []
        for event in frame:
            items += event.row
            if event.labels and last.get(event.name) != event.labels:
                items += event.labels
                last[event.name] = event.labels
        merged.append(items)
    return merged


def _thin(frames: list[list[Event]], room: int) -> list[Item]:
    """The most frames, evenly spaced, that fit."""
    frames = [frame for frame, items in zip(frames, _merged(frames), strict=True) if items]

    def kept(count: int) -> list[Item]:
        return [item for items in _merged([frames[i] for i in spread(len(frames), count)]) for item in items]

    low, high = min(len(frames), 1), min(len(frames), room)
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if len(kept(middle)) <= room else (low, middle - 1)
    return kept(low)[:room]
