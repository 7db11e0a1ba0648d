"""A decoded frame, and the ways in which backbones cut and scale it."""

from dataclasses import dataclass

import numpy as np

from reelqa.common.errors import ReelError
from reelqa.common.limits import MAX_FRAME_PIXELS
from reelqa.common.records import Box


def check_frame_size(width: int, height: int) -> None:
    if width * height > MAX_FRAME_PIXELS:
        raise ReelError(f"its frames need {width:,}x{height:,} pixels; the limit is {MAX_FRAME_PIXELS:,} in all")


def on_white(pixels: np.ndarray) -> np.ndarray:
    """RGB or RGBA -> RGB, with transparent parts white, as a web page shows them."""
    if pixels.shape[2] == 3:
        return pixels
    darkness = (255 - pixels[..., :3]).astype(np.uint16) * pixels[..., 3:]
    return 255 - ((darkness + 127) // 255).astype(np.uint8)


def resize(pixels: np.ndarray, width: int, height: int, mode: str) -> np.ndarray:
    """uint8 [h, w, 3] -> [height, width, 3]. Within 2 of 255 of PIL's result, and several times faster."""
    import torch

    if pixels.shape[:2] == (height, width):
        return pixels
    check_frame_size(width, height)
    image = torch.from_numpy(np.require(pixels, requirements=["C", "W"]))[None].permute(0, 3, 1, 2)
    resized = torch.nn.functional.interpolate(image, (height, width), mode=mode, antialias=True)
    return resized[0].permute(1, 2, 0).numpy()


@dataclass(frozen=True)
class Picture:
    """Upright RGB pixels [h, w, 3] and the size at which a player shows them.

    The two sizes differ where pixels are not square. Every method scales once, straight from the stored pixels.
    """

    pixels: np.ndarray
    width: int
    height: int

    def scaled(self, width: int, height: int, mode: str = "bicubic") -> np.ndarray:
        return resize(self.pixels, width, height, mode)

    def centre(self, short_side: int, size: int, mode: str) -> np.ndarray:
        """torchvision's Resize(short_side) and CenterCrop(size): [size, size, 3]."""
        shortest = min(self.width, self.height)
        width, height = short_side * self.width // shortest, short_side * self.height // shortest
        left, top = round((width - size) / 2), round((height - size) / 2)
        return self.scaled(width, height, mode)[top : top + size, left : left + size]

    def padded(self, size: int, mode: str, fill: int) -> np.ndarray:
        """The whole picture in the middle of a square of the grey level `fill`: [size, size, 3]."""
        longest = max(self.width, self.height)
        width, height = (max(round(side * size / longest), 1) for side in (self.width, self.height))
        left, top = (size - width) // 2, (size - height) // 2
        square = np.full((size, size, 3), fill, np.uint8)
        square[top : top + height, left : left + width] = self.scaled(width, height, mode)
        return square

    def cut(self, box: Box, size: int, mode: str) -> np.ndarray | None:
        """The part of `box` inside the frame, stretched to [size, size, 3]. None where it has no area."""
        rows, columns, _ = self.pixels.shape
        shown = np.clip(box, 0, (self.width, self.height) * 2)
        if not (shown[2] > shown[0] and shown[3] > shown[1]):
            return None
        stored = shown * ((columns, rows) * 2) / ((self.width, self.height) * 2)
        (left, top), (right, bottom) = np.floor(stored[:2]).astype(int), np.ceil(stored[2:]).astype(int)
        return resize(self.pixels[top:bottom, left:right], size, size, mode)
