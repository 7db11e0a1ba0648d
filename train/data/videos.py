"""What a head may know of the videos: their cached rows, people and subtitles."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from reelqa.cache import Features, FeatureSpec, Rows
from reelqa.common.records import Clip, Question
from reelqa.common.spacing import spread, uniform_indices

SUBTITLES, METADATA, BOXES = "subtitles", "visual metadata", "boxes"
SIDE_INPUTS = {SUBTITLES: "subtitles", METADATA: "people", BOXES: "people"}  # each with the clip's field that holds it
BLANK_ROWS = 16


@dataclass(frozen=True)
class Videos:
    clips: Mapping[str, Clip]
    specs: Mapping[str, FeatureSpec]  # by kind
    rows: Mapping[str, Callable[[str], Rows]]  # by kind, then by clip id

    @classmethod
    def cached(cls, clips: Mapping[str, Clip], features: Sequence[Features]) -> Videos:
        by_kind = {found.spec.kind: found for found in features}
        return cls(clips, {kind: f.spec for kind, f in by_kind.items()}, {kind: f.rows for kind, f in by_kind.items()})

    def values(self, kind: str, clip_ids: Sequence[str]) -> np.ndarray:
        """[rows, dim]: a clip's rows, or those of a scene's shots in order."""
        parts = [self.rows[kind](clip).values for clip in clip_ids]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def count(self, kind: str, clip_ids: Sequence[str]) -> int:
        return sum(len(self.rows[kind](clip).values) for clip in clip_ids)

    def fixed(self, kind: str, clip_ids: Sequence[str], count: int) -> np.ndarray:
        """[count, dim]: rows spread evenly over a video of any length, or zeros where it has none."""
        values = self.values(kind, clip_ids)
        if not len(values):
            return np.zeros((count, values.shape[1]), values.dtype)
        return values if len(values) == count else values[spread(len(values), count)]

    def sample(self, kind: str, questions: Sequence[Question], videos: int = 2000, rows: int = 16) -> np.ndarray:
        """[n, dim] fp32: a bounded, even sample of the rows behind some questions, for statistics."""
        clips = sorted({clip for question in questions for clip in question.clip_ids})
        parts = (self.values(kind, [clips[index]]) for index in spread(len(clips), min(len(clips), videos)))
        return np.concatenate([part[spread(len(part), min(len(part), rows))] for part in parts], dtype=np.float32)

    def lengths(self, kind: str, questions: Sequence[Question]) -> set[int]:
        """The numbers of rows that the clips behind some questions have."""
        return {self.count(kind, [clip]) for clip in {clip for question in questions for clip in question.clip_ids}}

    @property
    def frame_kinds(self) -> list[str]:
        """Those whose rows follow the video's frames, and not its people."""
        return [kind for kind, spec in self.specs.items() if not spec.per_person]

    def with_frames(self, count: int) -> Videos:
        """With at most `count` rows of each such kind a clip, spaced as `extract --frames` would. 0 leaves all."""
        thinned = {kind: partial(_thinned, self.rows[kind], count) for kind in self.frame_kinds if count}
        return replace(self, rows={**self.rows, **thinned})

    def blinded(self) -> Videos:
        """All alike: the same rows of zeros, and no people or subtitles."""
        clips = {id: Clip(id, clip.path) for id, clip in self.clips.items()}
        return Videos(clips, self.specs, {kind: partial(_blank, spec) for kind, spec in self.specs.items()})

    def side_inputs(self, clip_ids: Iterable[str]) -> set[str]:
        """Those of SIDE_INPUTS that any of the clips has."""
        return side_inputs_of([self.clips[clip] for clip in set(clip_ids) & self.clips.keys()])


def side_inputs_of(clips: Collection[Clip]) -> set[str]:
    people = [person for clip in clips for person in clip.people]
    held = {
        SUBTITLES: any(clip.subtitles for clip in clips),
        METADATA: any(person.name or person.behavior or person.emotion for person in people),
        BOXES: any(person.box for person in people),
    }
    return {name for name in held if held[name]}


def _blank(spec: FeatureSpec, clip: str) -> Rows:
    steps = np.arange(0 if spec.per_person else BLANK_ROWS, dtype=np.int32)
    return Rows(np.zeros((len(steps), spec.dim), np.float16), steps, steps.astype(np.float32))


def _thinned(rows_of: Callable[[str], Rows], count: int, clip: str) -> Rows:
    rows = rows_of(clip)
    if len(rows.values) <= count:
        return rows
    is_repeat = (rows.sources == rows.sources[-1]) & (rows.times == rows.times[-1])  # as fill up a short video's rows
    kept = uniform_indices(len(rows.values) - int(is_repeat.sum()) + 1, count)
    return Rows(rows.values[kept], rows.sources[kept], rows.times[kept])
