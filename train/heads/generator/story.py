"""The generator's context: a video's rows, metadata and subtitles as one sequence, cut to fit."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from enum import IntEnum
from itertools import chain, groupby, repeat
from typing import NamedTuple

import numpy as np

from reelqa.common.records import Clip, Subtitle
from reelqa.train.data.videos import Videos, spread


class Segment(IntEnum):
    """The paper's eight (Table 1), one for CLIP frames, and the answer."""

    V = 0
    BBF = 1
    PER = 2
    BEH = 3
    EMO = 4
    SPK = 5
    SCR = 6
    QUE = 7
    CLIP = 8
    ANS = 9


FEATURE_INPUTS = {"V": "i3d", "B": "boxes", "C": "clip"}
SIDE_INPUTS = {"subtitles": "S", "people": "MB"}  # the inputs that read each of a clip's side files
FEATURE_SEGMENTS = {"i3d": Segment.V, "boxes": Segment.BBF, "clip": Segment.CLIP}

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


def side_inputs(clips: Collection[Clip]) -> dict[str, bool]:
    """Whether any of the clips has subtitles (S), visual metadata (M) and boxes (B)."""
    people = [person for clip in clips for person in clip.people]
    return {
        "S": any(clip.subtitles for clip in clips),
        "M": any(person.name or person.behavior or person.emotion for person in people),
        "B": any(person.box for person in people),
    }


def story_texts(videos: Videos, clip_ids: Iterable[str], inputs: str) -> list[str]:
    """Every text that these clips' contexts will need encoded."""
    texts: set[str] = set()
    for clip in map(videos.clips.__getitem__, clip_ids):
        if "S" in inputs:
            texts.update(text for line in clip.subtitles for text in (line.speaker, line.text))
        if "M" in inputs:
            texts.update(text for person in clip.people for text in (person.name, person.behavior, person.emotion))
    return list(texts)


def build_context(
    videos: Videos, clip_ids: Sequence[str], inputs: str, room: int, encode: Callable[[str], list[int]]
) -> Context:
    """At most `room` positions: repeated metadata is merged, then frames are thinned evenly, then subtitles trimmed."""

    def words(segment: Segment, text: str) -> list[Item]:
        return list(zip(repeat(int(segment)), encode(text))) if text else []

    events = sorted(_events(videos, clip_ids, inputs, words), key=lambda event: event[:2])
    frames = [list(frame) for _, frame in groupby(events, lambda event: event.moment)]
    spoken = _subtitles(videos, clip_ids) if "S" in inputs else []
    script = [item for line in spoken for item in words(Segment.SPK, line.speaker) + words(Segment.SCR, line.text)]
    seen = [item for event in events for item in event.row + event.labels]
    shortened = len(seen) + len(script) > room
    if shortened:
        # However much is said, the frames keep up to a quarter of the room, or they would not be an input at all.
        seen = _thin(frames, max(room - len(script), room // 4))
        script = script[: room - len(seen)]
    return Context(np.fromiter(chain.from_iterable(seen + script), np.int32).reshape(-1, 2), shortened)


def _events(
    videos: Videos, clip_ids: Sequence[str], inputs: str, words: Callable[[Segment, str], list[Item]]
) -> Iterator[Event]:
    kinds = [kind for letter, kind in FEATURE_INPUTS.items() if letter in inputs]
    before = dict.fromkeys(kinds, 0)  # rows in the earlier shots
    for shot, clip in enumerate(clip_ids):
        boxes: dict[int, list[Item]] = {}
        for kind in kinds:
            rows = videos.rows[kind](clip)
            items = [[(int(FEATURE_SEGMENTS[kind]), before[kind] + row)] for row in range(len(rows.times))]
            before[kind] += len(items)
            if kind == "boxes":
                boxes = dict(zip(rows.sources.tolist(), items, strict=True))
            else:
                for time, item in zip(rows.times.tolist(), items, strict=True):
                    yield Event((shot, round(time * 1000)), 0, item, [])
        for number, person in enumerate(videos.clips[clip].people if {"M", "B"} & set(inputs) else ()):
            texts = (Segment.PER, person.name), (Segment.BEH, person.behavior), (Segment.EMO, person.emotion)
            labels = [item for text in texts for item in words(*text)] if "M" in inputs else []
            if labels or number in boxes:
                yield Event((shot, round(person.time * 1000)), 1, boxes.get(number, []), labels, person.name)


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
