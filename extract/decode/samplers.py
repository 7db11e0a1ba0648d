"""Which frames a kind of feature reads, and how they are cut to size. A sampler is sent to the decoder processes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

from reelqa.common.errors import ReelError
from reelqa.common.records import TIME_SLACK, Box, Person
from reelqa.common.spacing import uniform_indices

from .chunks import BoxCollector, Collector, FrameCollector, Selection
from .picture import Picture

MAX_SECONDS = 48 * 3600  # for windows, whose rows follow the timestamps: one wrong stamp could ask for billions
# A pause costs no decoding, but its rows fill memory like any others, and running out of that would end the whole run.
PAUSE_SECONDS, MAX_PAUSED_SECONDS = 60, 6 * 3600


class Timeline(Protocol):
    times: np.ndarray  # each frame's start, in seconds
    duration: float


def shown_at(times: np.ndarray, moments: np.ndarray | Sequence[float]) -> np.ndarray:
    """The index of the frame on screen at each moment."""
    return np.maximum(np.searchsorted(times, np.add(moments, TIME_SLACK), "right") - 1, 0)


@dataclass(frozen=True, kw_only=True)
class Crop:
    """A frame as uint8 [size, size, 3]: its centre, all of it squashed, or all of it between bars of grey `fill`."""

    size: int
    interpolation: Literal["bicubic", "bilinear"] = "bicubic"
    fit: Literal["shortest", "squash", "longest"] = "shortest"
    short_side: int = 0  # to which the frame is scaled before its centre is cut out; by default `size`
    fill: int = 0

    def __post_init__(self) -> None:
        if self.fit not in ("shortest", "squash", "longest") or 0 < self.short_side < self.size:
            raise ReelError(f"{self}: fit must be shortest, squash or longest, and short_side at least size")

    def __call__(self, picture: Picture) -> np.ndarray:
        if self.fit == "squash":
            return picture.scaled(self.size, self.size, self.interpolation)
        if self.fit == "longest":
            return picture.padded(self.size, self.interpolation, self.fill)
        return picture.centre(self.short_side or self.size, self.size, self.interpolation)


class Sampler(ABC):
    @abstractmethod
    def collector(self, kind: str, video: Timeline, people: Sequence[Person]) -> Collector:
        """What turns this video's frames into chunks."""


@dataclass(frozen=True, kw_only=True)
class FrameSampler(Sampler):
    """Each row is one whole frame, or a window of them."""

    crop: Crop

    @abstractmethod
    def select(self, video: Timeline) -> Selection: ...

    def collector(self, kind: str, video: Timeline, people: Sequence[Person]) -> Collector:
        return FrameCollector(kind, self.select(video), self.crop)


@dataclass(frozen=True, kw_only=True)
class UniformFrames(FrameSampler):
    """`count` rows, from the first frame to the last."""

    count: int

    def select(self, video: Timeline) -> Selection:
        frames = uniform_indices(len(video.times), self.count)
        return Selection(frames, frames, video.times[frames])


@dataclass(frozen=True, kw_only=True)
class Windows(FrameSampler):
    """Of `rate` frames a second, every `stride`th has a row: the `window` centred on it, with the edges repeated."""

    rate: float
    window: int
    stride: int

    def select(self, video: Timeline) -> Selection:
        _check_length(video)
        moments = np.arange(max(np.ceil((video.duration - TIME_SLACK) * self.rate), 1)) / self.rate
        frames = shown_at(video.times, moments)
        centres = np.arange(0, len(frames), self.stride)
        around = np.arange(self.window) - self.window // 2
        windows = np.clip(centres[:, None] + around, 0, len(frames) - 1)
        return Selection(frames[windows], frames[centres], moments[centres])


@dataclass(frozen=True, kw_only=True)
class Boxes(Sampler):
    """A row for each person whose box has some area inside the frame."""

    size: int
    interpolation: Literal["bicubic", "bilinear"] = "bicubic"

    def collector(self, kind: str, video: Timeline, people: Sequence[Person]) -> Collector:
        frames = shown_at(video.times, [person.time for person in people])
        return BoxCollector(kind, people, frames.tolist(), self._cut)

    def _cut(self, picture: Picture, box: Box) -> np.ndarray | None:
        return picture.cut(box, self.size, self.interpolation)


def _check_length(video: Timeline) -> None:
    limit = "the limit for i3d and other windows is"
    if video.duration > MAX_SECONDS:
        raise ReelError(f"it lasts {video.duration / 3600:,.0f} hours; {limit} {MAX_SECONDS // 3600}")
    on_screen = np.diff(video.times, append=video.duration)
    paused = np.maximum(on_screen - PAUSE_SECONDS, 0).sum()
    if paused > MAX_PAUSED_SECONDS:
        raise ReelError(
            f"its timestamps leave {paused / 3600:.1f} hours without a new frame; {limit} {MAX_PAUSED_SECONDS // 3600}"
        )
