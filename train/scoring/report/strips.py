"""A few frames of each video for the report, within its budget of size."""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from reelqa.common.errors import ReelError
from reelqa.common.progress import progress
from reelqa.common.records import Question, Span
from reelqa.common.web import picture_url

FrameLoader = Callable[..., np.ndarray]  # a video, a count and any span, to uint8 [count, H, W, 3]

FRAMES = 4
BUDGET = 12 * 10**6  # bytes of the report, for all strips together
SMALLEST, LARGEST = 4_000, 48_000  # a strip's share of them
PIXELS_A_BYTE = 8  # a first guess
QUALITY = 60
LONGEST_SIDE = 480
MOST_THREADS = 8
HURRIED_SECONDS = 15  # for a command whose job is not the report

NOT_ASKED_FOR = "`evaluate` was called from Python without `frames`"
NOT_AT_HAND = "the video's file is not at hand, or has changed since it was scored"
UNREADABLE = "the video's file cannot be read"
NO_ROOM = f"the report's {BUDGET // 10**6} MB for frames are used up"
NO_TIME = f"reading frames stopped after {HURRIED_SECONDS} seconds; `reelqa evaluate` reads them all"


class Shot(NamedTuple):
    video: str
    span: Span | None

    @classmethod
    def of(cls, question: Question) -> Shot:
        """Of a scene, its middle one."""
        return cls(question.video_ids[len(question.video_ids) // 2], question.span)


class Strip(NamedTuple):
    picture: str = ""  # the frames side by side, as an address that holds them
    absence: str = ""  # or why there is none


@dataclass(frozen=True)
class Pictures:
    """Where a report's frames come from."""

    load: FrameLoader | None = None
    is_hurried: bool = False

    def strips(self, shots: Sequence[Shot], file_of: Callable[[str], Path | None]) -> dict[Shot, Strip]:
        """Where room or time runs out, the first shots have theirs."""
        if self.load is None:
            return dict.fromkeys(shots, Strip(absence=NOT_ASKED_FOR))
        load, files = self.load, {video: file_of(video) for video in {shot.video for shot in shots}}
        strips = {shot: Strip(absence=NO_ROOM if files[shot.video] else NOT_AT_HAND) for shot in shots}
        wanted = [shot for shot in shots if files[shot.video]][: BUDGET // SMALLEST]
        room = min(BUDGET // max(len(wanted), 1), LARGEST)
        deadline = time.monotonic() + (HURRIED_SECONDS if self.is_hurried else math.inf)

        def read(shot: Shot) -> Strip:
            if time.monotonic() > deadline:
                return Strip(absence=NO_TIME)
            try:
                return Strip(_fitted(load(files[shot.video], FRAMES, *filter(None, [shot.span])), room))
            except ReelError, OSError:  # the scores come from the cache, whatever has become of the file
                return Strip(absence=UNREADABLE)

        threads = ThreadPoolExecutor(min(torch.get_num_threads(), MOST_THREADS))
        try:
            with progress("frames for the report", len(wanted), "videos") as advance:
                for shot, strip in zip(wanted, threads.map(read, wanted), strict=True):
                    strips[shot] = strip
                    advance(1)
        finally:
            threads.shutdown(cancel_futures=True)
        return strips


def _fitted(frames: np.ndarray, room: int) -> str:
    """As large as `room` bytes allow."""
    count, height, width, _ = frames.shape
    scale = min(1, LONGEST_SIDE / max(height, width), math.sqrt(room * PIXELS_A_BYTE / (count * height * width)))
    while True:
        size = max(round(width * scale), 1), max(round(height * scale), 1)
        small = [np.asarray(Image.fromarray(frame).resize(size, reducing_gap=2)) for frame in frames]
        if len(url := picture_url(Image.fromarray(np.hstack(small)), QUALITY)) <= room:
            return url
        scale *= 0.95 * math.sqrt(room / len(url))
