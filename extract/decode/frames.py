"""Reading chosen frames from a video file or a folder of frames."""

import os
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

from reelqa.common.errors import ReelError
from reelqa.common.records import Span
from reelqa.common.spacing import uniform_indices

from .frame_folder import FrameFolder
from .integrity import check_file
from .spans import Excerpt
from .video import DecodeOptions, Recounted, VideoFile

VideoSource = VideoFile | FrameFolder


class Frames(NamedTuple):
    pixels: np.ndarray  # uint8 [count, H, W, 3]
    times: list[float]  # in seconds from the whole video's first frame


def read_video[T](path: Path, use: Callable[[VideoSource], T], options: DecodeOptions) -> T:
    """Return `use(video)`, starting it again if the video proves to have other frames than its packets promised.

    A ReelError gives the cause, and leaves naming the video to the caller.
    """
    try:
        check_file(path)
        with closing(FrameFolder(path, options.tick) if os.path.isdir(path) else VideoFile(path, options)) as video:
            while True:
                try:
                    return use(video)
                except Recounted:
                    continue
    except av.FFmpegError as error:
        raise ReelError(f"the video is damaged ({error.strerror})") from error
    except OSError as error:
        raise ReelError(error.strerror or str(error)) from error


def sample_frames(path: Path | str, count: int = 16, span: Span | None = None) -> np.ndarray:
    """`count` evenly spaced frames of a video file or frame folder, as a player shows them: uint8 [count, H, W, 3].

    Where the frame size changes on the way, all frames are scaled to the size of the first.
    """
    if count < 1:
        raise ReelError(f"the number of frames must be at least 1, not {count}")
    return chosen_frames(path, lambda total: uniform_indices(total, count), span).pixels


def chosen_frames(path: Path | str, choose: Callable[[int], np.ndarray], span: Span | None = None) -> Frames:
    """As `sample_frames`, for the indices that `choose` gives from the number of frames."""

    def sample(video: VideoSource) -> Frames:
        excerpt = Excerpt(video, span)
        chosen = choose(len(excerpt.times))
        indices = excerpt.first + chosen
        frames: np.ndarray = np.empty(0, np.uint8)
        for index, picture in video.pictures(np.unique(indices).tolist()):
            if not frames.size:
                frames = np.empty((len(indices), picture.height, picture.width, 3), np.uint8)
            frames[indices == index] = picture.scaled(frames.shape[2], frames.shape[1])
        return Frames(frames, (excerpt.times[chosen] + (span.start if span else 0)).tolist())

    return _read_named(path, sample)


def video_extent(path: Path | str) -> tuple[float, float]:
    """In seconds: the file's own timestamp for the first frame, from which all our times count, and the duration."""
    return _read_named(path, lambda video: (video.origin, video.duration))


def _read_named[T](path: Path | str, use: Callable[[VideoSource], T]) -> T:
    try:
        return read_video(Path(path), use, DecodeOptions())
    except ReelError as error:
        raise ReelError(f"{path}: {error}") from error
