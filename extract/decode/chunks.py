"""Gathering one video's cropped frames into chunks, which reach the backbone while the rest is still being decoded."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from reelqa.common.records import Box, Person

from .picture import Picture

CHUNK_IMAGES = 48  # a long video reaches its backbone in pieces of about this size


class Selection(NamedTuple):
    """The frames behind each row of features."""

    frames: np.ndarray  # [rows] indices, or [rows, window]
    sources: np.ndarray  # [rows] ascending: the one frame that stands for each row
    times: np.ndarray  # [rows] seconds


class Chunk(NamedTuple):
    """Some of one video's rows of one kind, still as pixels. Rows with equal pixels share an item."""

    kind: str
    pixels: np.ndarray  # [images, size, size, 3] uint8
    items: np.ndarray  # what the backbone encodes, as indices into `pixels`: [items] or [items, window]
    item_of_row: np.ndarray  # [rows]
    sources: np.ndarray  # [rows]
    times: np.ndarray  # [rows]
    clip: int = 0  # its number among those of one video


class Collector(Protocol):
    frames: set[int]  # that it needs

    def add(self, index: int, picture: Picture) -> Chunk | None:
        """Take the next of `frames`. Returns a chunk when one is full, and after the last frame."""


class FrameCollector:
    def __init__(self, kind: str, selection: Selection, crop: Callable[[Picture], np.ndarray]) -> None:
        self._kind, self._selection, self._crop = kind, selection, crop
        self.frames = set(np.unique(selection.frames).tolist())
        by_row = selection.frames.reshape(len(selection.frames), -1)
        self._complete_at = np.maximum.accumulate(by_row.max(1))  # the frame with which each row can be sent
        self._needed_from = np.minimum.accumulate(by_row.min(1)[::-1])[::-1]  # the first that it or a later one reads
        self._sent = 0  # rows
        self._images: list[np.ndarray] = []
        self._image_of: dict[int, int] = {}  # by frame index

    def add(self, index: int, picture: Picture) -> Chunk | None:
        self._hold(index, self._crop(picture))
        is_last = index == self._complete_at[-1]
        if len(self._image_of) < CHUNK_IMAGES and not is_last:
            return None
        complete = int(np.searchsorted(self._complete_at, index, "right"))
        if complete == self._sent:  # a window is longer than a chunk
            return None
        chunk = self._chunk(slice(self._sent, complete))
        self._sent = complete
        if not is_last:
            self._forget_before(self._needed_from[complete])
        return chunk

    def _hold(self, index: int, image: np.ndarray) -> None:
        if not (self._images and _same(image, self._images[-1])):
            self._images.append(image)
        self._image_of[index] = len(self._images) - 1

    def _chunk(self, rows: slice) -> Chunk:
        frames, sources, times = (values[rows] for values in self._selection)
        images_by_row = np.vectorize(self._image_of.__getitem__)(frames)
        items, item_of_row = np.unique(images_by_row, axis=0, return_inverse=True)
        return Chunk(self._kind, np.stack(self._images), items, item_of_row, sources, times)

    def _forget_before(self, first_needed: int) -> None:
        """Windows overlap, so the next chunk starts with the frames that its first rows share with the last one."""
        kept = {frame: image for frame, image in self._image_of.items() if frame >= first_needed}
        dropped = min(kept.values(), default=len(self._images))
        self._images = self._images[dropped:]
        self._image_of = {frame: image - dropped for frame, image in kept.items()}


class BoxCollector:
    def __init__(
        self,
        kind: str,
        people: Sequence[Person],
        frame_of_person: Sequence[int],
        cut: Callable[[Picture, Box], np.ndarray | None],
    ) -> None:
        self._kind, self._people, self._cut = kind, people, cut
        self._boxes_in: dict[int, dict[int, Box]] = {}  # by frame, then by the person's number
        for number, (person, frame) in enumerate(zip(people, frame_of_person, strict=True)):
            if person.box:
                self._boxes_in.setdefault(frame, {})[number] = person.box
        self.frames = set(self._boxes_in)
        self._crops: dict[int, np.ndarray] = {}

    def add(self, index: int, picture: Picture) -> Chunk | None:
        for number, box in self._boxes_in.pop(index).items():
            if (crop := self._cut(picture, box)) is not None:
                self._crops[number] = crop
        is_due = len(self._crops) >= CHUNK_IMAGES or not self._boxes_in
        if not (self._crops and is_due):
            return None
        crops, self._crops = self._crops, {}
        each = np.arange(len(crops))
        times = np.array([self._people[number].time for number in crops])
        return Chunk(self._kind, np.stack(list(crops.values())), each, each, np.array(list(crops)), times)


def _same(a: np.ndarray, b: np.ndarray) -> bool:
    middle = len(a) // 2  # one row tells nearly all frames apart, at a hundredth of the cost
    return np.array_equal(a[middle], b[middle]) and np.array_equal(a, b)
