"""What a head may know of the videos: their cached rows, people and subtitles."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from reelqa.cache import Features, FeatureSpec, Rows
from reelqa.common.records import Clip, Question


@dataclass(frozen=True)
class Videos:
    clips: Mapping[str, Clip]
    specs: Mapping[str, FeatureSpec]  # by kind
    rows: Mapping[str, Callable[[str], Rows]]  # by kind, then by clip id

    @classmethod
    def cached(cls, clips: Mapping[str, Clip], features: Sequence[Features]) -> "Videos":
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


@cache
def spread(total: int, count: int) -> np.ndarray:
    """`count` indices evenly spaced over `total` items, the first and last included."""
    return np.linspace(0, total - 1, count).round().astype(int)
