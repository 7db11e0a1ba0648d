"""A folder of pictures, read as a video."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from reelqa.common.datasets import FRAME_SUFFIXES
from reelqa.common.errors import ReelError
from reelqa.common.records import FOLDER_FPS

from .frame_names import frame_names
from .picture import Picture, check_frame_size, on_white

FRAME_FORMATS = ("JPEG", "PNG", "BMP", "WEBP")


class FrameFolder:
    """A folder's pictures, in the order of the numbers in their names, as a video of three frames a second."""

    origin = 0.0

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
