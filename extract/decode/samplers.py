"""Which frames each kind of feature needs, and the pixels that its backbone gets from them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from reelqa.common.errors import ReelError
from reelqa.common.records import Person

from .picture import Picture

CHUNK_IMAGES = 48  # a long video reaches its backbone in pieces of about this size
MAX_SECONDS = 48 * 3600  # for I3D, whose rows follow the timestamps: one wrong stamp could ask for billions
# A pause costs no decoding, but its rows fill memory like any others, and running out of that would end the whole run.
PAUSE_SECONDS, MAX_PAUSED_SECONDS = 60, 6 * 3600
TIME_SLACK = 1e-3  # containers round timestamps to milliseconds


class Chunk(NamedTuple):
    """Some of one video's rows of one kind, still as pixels. Rows with equal pixels share an item."""

    kind: str
    pixels: np.ndarray  # [images, size, size, 3] uint8
    items: np.ndarray  # what the backbone encodes, as ascending indices into `pixels`: [items] or [items, window]
    item_of_row: np.ndarray  # [rows]
    sources: np.ndarray  # [rows]
    times: np.ndarray  # [rows]


class Timeline(Protocol):
    times: np.ndarray
    duration: float


def uniform_indices(frames: int, count: int) -> np.ndarray:
    """`count` indices from the first frame to the last; with too few frames, all and then the last repeated."""
    if frames < count:
        return np.minimum(np.arange(count), frames - 1)
    return np.round(np.linspace(0, frames - 1, count)).astype(int)


def shown_at(times: np.ndarray, moments: np.ndarray | Sequence[float]) -> np.ndarray:
    """The index of the frame on screen at each moment."""
    return np.maximum(np.searchsorted(times, np.add(moments, TIME_SLACK), "right") - 1, 0)


def _same(a: np.ndarray, b: np.ndarray) -> bool:
    middle = len(a) // 2  # one row tells nearly all frames apart, at a hundredth of the cost
    return np.array_equal(a[middle], b[middle]) and np.array_equal(a, b)


class Sampler(ABC):
    """Turns one video's frames into chunks. `rows[r]` holds the frame index, or the window of them, of row r."""

    kind: str
    rows: np.ndarray
    sources: np.ndarray
    times: np.ndarray

    def __init__(self, settings: Mapping[str, Any], video: Timeline, people: Sequence[Person]) -> None:
        self.settings = settings
        self.choose(video)
        self.frames = set(np.unique(self.rows).tolist())
        self._images: list[np.ndarray] = []
        self._image_of: dict[int, int] = {}  # by frame index
        self._sent = 0  # rows

    @abstractmethod
    def choose(self, video: Timeline) -> None:
        """Set `rows`, `sources` and `times`."""

    @abstractmethod
    def crop(self, picture: Picture) -> np.ndarray: ...

    def add(self, index: int, picture: Picture) -> Chunk | None:
        """Take the next of `frames`. Returns a chunk when one is full, and after the last frame."""
        image = self.crop(picture)
        if not (self._images and _same(image, self._images[-1])):
            self._images.append(image)
        self._image_of[index] = len(self._images) - 1
        last_frames = self.rows.reshape(len(self.rows), -1)[:, -1]
        if len(self._image_of) < CHUNK_IMAGES and index < last_frames[-1]:
            return None
        ready = slice(self._sent, int(np.searchsorted(last_frames, index, "right")))
        wanted = np.vectorize(self._image_of.__getitem__)(self.rows[ready])
        items, item_of_row = np.unique(wanted, axis=0, return_inverse=True)
        chunk = Chunk(self.kind, np.stack(self._images), items, item_of_row, self.sources[ready], self.times[ready])
        self._sent = ready.stop
        # Windows overlap, so the next chunk starts with the frames that its first rows share with this one.
        keep_from = self.rows[self._sent].min() if self._sent < len(self.rows) else index + 1
        kept = {frame: image for frame, image in self._image_of.items() if frame >= keep_from}
        dropped = min(kept.values(), default=len(self._images))
        self._images, self._image_of = self._images[dropped:], {frame: i - dropped for frame, i in kept.items()}
        return chunk


class UniformFrames(Sampler):
    kind = "clip"

    def choose(self, video: Timeline) -> None:
        self.rows = self.sources = uniform_indices(len(video.times), self.settings["frames"])
        self.times = video.times[self.rows]

    def crop(self, picture: Picture) -> np.ndarray:
        size, mode, fit = self.settings["size"], self.settings["interpolation"], self.settings["fit"]
        if fit == "squash":
            return picture.scaled(size, size, mode)
        if fit == "longest":
            return picture.padded(size, mode, self.settings["config"]["preprocess_cfg"].get("fill_color", 0))
        return picture.centre(size, size, mode)


class Windows(Sampler):
    """A row for each frame at a fixed rate, from the window centred on it, with the video's edges repeated."""

    kind = "i3d"

    def choose(self, video: Timeline) -> None:
        rate, window, stride = self.settings["rate"], self.settings["window"], self.settings["stride"]
        self._check_length(video)
        moments = np.arange(max(np.ceil((video.duration - TIME_SLACK) * rate), 1)) / rate
        frames = shown_at(video.times, moments)
        centres = np.arange(0, len(frames), stride)
        self.rows = frames[np.clip(centres[:, None] + np.arange(window) - window // 2, 0, len(frames) - 1)]
        self.sources, self.times = frames[centres], moments[centres]

    @staticmethod
    def _check_length(video: Timeline) -> None:
        if video.duration > MAX_SECONDS:
            raise ReelError(f"it lasts {video.duration / 3600:,.0f} hours; the limit for i3d is {MAX_SECONDS // 3600}")
        on_screen = np.diff(video.times, append=video.duration)
        paused = np.maximum(on_screen - PAUSE_SECONDS, 0).sum()
        if paused > MAX_PAUSED_SECONDS:
            raise ReelError(
                f"its timestamps leave {paused / 3600:.1f} hours without a new frame; "
                f"the limit for i3d is {MAX_PAUSED_SECONDS // 3600}"
            )

    def crop(self, picture: Picture) -> np.ndarray:
        return picture.centre(self.settings["short_side"], self.settings["size"], self.settings["interpolation"])


class Boxes:
    """A row for each person whose box has some area inside the frame."""

    kind = "boxes"

    def __init__(self, settings: Mapping[str, Any], video: Timeline, people: Sequence[Person]) -> None:
        self._size, self._mode, self._people = settings["size"], settings["interpolation"], people
        self._in_frame: dict[int, list[int]] = {}
        for number, frame in enumerate(shown_at(video.times, [person.time for person in people]).tolist()):
            if people[number].box:
                self._in_frame.setdefault(frame, []).append(number)
        self.frames = set(self._in_frame)
        self._crops: dict[int, np.ndarray] = {}

    def add(self, index: int, picture: Picture) -> Chunk | None:
        for number in self._in_frame.pop(index):
            box = self._people[number].box
            if box and (crop := picture.cut(box, self._size, self._mode)) is not None:
                self._crops[number] = crop
        if not self._crops or (len(self._crops) < CHUNK_IMAGES and self._in_frame):
            return None
        crops, self._crops = self._crops, {}
        each, times = np.arange(len(crops)), np.array([self._people[number].time for number in crops])
        return Chunk(self.kind, np.stack(list(crops.values())), each, each, np.array(list(crops)), times)


SAMPLERS: dict[str, Callable[..., Sampler | Boxes]] = {"clip": UniformFrames, "i3d": Windows, "boxes": Boxes}
