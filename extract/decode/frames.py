"""Reading chosen frames from a video file or a folder of frames."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import TypeVar

import av
import numpy as np
from PIL import Image, ImageOps

from reelqa.common.datasets import FRAME_SUFFIXES
from reelqa.common.errors import ReelError
from reelqa.common.records import FOLDER_FPS

from .frame_names import frame_names
from .integrity import check_file
from .picture import Picture, check_frame_size, on_white
from .samplers import uniform_indices
from .video import DecodeOptions, Recounted, VideoFile

T = TypeVar("T")
FRAME_FORMATS = ("JPEG", "PNG", "BMP", "WEBP")


class FrameFolder:
    """A folder's pictures, in the order of the numbers in their names, as a video of three frames a second."""

    def __init__(self, path: Path, tick: Callable[[], None]) -> None:
        self._files = [path / name for name in frame_names(path)]
        if not self._files:
            raise ReelError(f"the folder holds no frames ({', '.join(FRAME_SUFFIXES)})")
        self._tick = tick
        self.times = np.arange(len(self._files)) / FOLDER_FPS
        self.duration = len(self._files) / FOLDER_FPS

    def pictures(self, wanted: Sequence[int]) -> Iterator[tuple[int, Picture]]:
        for index in wanted:
            self._tick()
            try:
                with Image.open(self._files[index], formats=FRAME_FORMATS) as image:
                    check_frame_size(*image.size)
                    ImageOps.exif_transpose(image, in_place=True)
                    # PIL would clip 16-bit grey to white.
                    shallow = Image.fromarray((np.asarray(image) >> 8).astype("u1")) if image.mode == "I;16" else image
                    pixels = on_white(np.array(shallow.convert("RGBA" if image.has_transparency_data else "RGB")))
            except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
                raise ReelError(f"its frame {self._files[index].name} cannot be read ({error})") from error
            yield index, Picture(pixels, pixels.shape[1], pixels.shape[0])

    def close(self) -> None:
        pass


VideoSource = VideoFile | FrameFolder


def read_video(path: Path, use: Callable[[VideoSource], T], options: DecodeOptions) -> T:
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


def sample_frames(path: Path | str, count: int = 16) -> np.ndarray:
    """`count` evenly spaced frames of a video file or frame folder, as a player shows them: uint8 [count, H, W, 3].

    Where the frame size changes on the way, all frames are scaled to the size of the first.
    """

    def sample(video: VideoSource) -> np.ndarray:
        indices = uniform_indices(len(video.times), count)
        frames: np.ndarray = np.empty(0, np.uint8)
        for index, picture in video.pictures(np.unique(indices).tolist()):
            if not frames.size:
                frames = np.empty((count, picture.height, picture.width, 3), np.uint8)
            frames[indices == index] = picture.scaled(frames.shape[2], frames.shape[1])
        return frames

    if count < 1:
        raise ReelError(f"the number of frames must be at least 1, not {count}")
    try:
        return read_video(Path(path), sample, DecodeOptions())
    except ReelError as error:
        raise ReelError(f"{path}: {error}") from error
