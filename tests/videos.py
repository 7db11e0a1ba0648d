"""Generated videos whose frames show their own number, and the reading of it."""

from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image

BITS = 10
PATCHES = np.array([(200, 40, 40), (40, 200, 40), (40, 40, 200), (32, 32, 32), (224, 224, 224)])
H264 = {"preset": "veryfast", "crf": "18", "g": "12", "bf": "3", "sc_threshold": "0", "b_strategy": "0"}


def draw(number: int, width: int = 160, height: int = 96) -> np.ndarray:
    """Four bands: the number in binary from the left, its complement, five known colours, and a moving ramp."""
    bits = (number >> np.arange(BITS)) & 1
    grid = np.zeros((4, BITS, 3), np.uint8)
    grid[0], grid[1], grid[2] = 255 * bits[:, None], 255 * (1 - bits[:, None]), PATCHES.repeat(2, 0)
    frame = grid[np.arange(height) * 4 // height][:, np.arange(width) * BITS // width]
    frame[-(height // 4) :] = ((np.arange(width) * 3 + number * 5) % 128 * 2)[:, None]
    return frame


def cells(frame: np.ndarray, band: int, count: int) -> np.ndarray:
    """The median colour in the middle of each of a band's `count` cells."""
    height, width, _ = frame.shape
    rows = frame[(4 * band + 1) * height // 16 : (4 * band + 3) * height // 16]
    spans = [((4 * cell + 1) * width // (4 * count), (4 * cell + 3) * width // (4 * count)) for cell in range(count)]
    return np.array([np.median(rows[:, left:right], (0, 1)) for left, right in spans])


def number_on(frame: np.ndarray) -> int | None:
    """None where the two bands disagree, as in a blended, turned or garbled frame."""
    bits, complement = (cells(frame, band, BITS).mean(1) > 128 for band in (0, 1))
    return int(bits @ 2 ** np.arange(BITS)) if (bits != complement).all() else None


def numbered(count: int, first: int = 0, **size: int) -> list[np.ndarray]:
    return [draw(first + number, **size) for number in range(count)]


def write_video(
    path: Path,
    frames: Iterable[np.ndarray],
    codec: str = "libx264",
    *,
    rate: int | Fraction = 25,
    stamps: Iterable[int] | None = None,
    pixel_format: str = "yuv420p",
    options: dict[str, str] | None = None,
    muxer: str | None = None,
    muxer_options: dict[str, str] | None = None,
    matrix: tuple[int, int, int, int] | None = None,
    **codec_fields: object,
) -> Path:
    """Encode RGB(A) frames. `stamps` count in 1 / `rate` seconds; `matrix` is (a, b, c, d) of the display matrix."""
    frames = list(frames)
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file, av.open(file, "w", muxer, options=muxer_options) as container:
        stream = container.add_stream(codec, rate, options=(H264 if codec == "libx264" else {}) | (options or {}))
        encoder = stream.codec_context
        (encoder.height, encoder.width, _), encoder.pix_fmt, encoder.thread_count = frames[0].shape, pixel_format, 1
        for name, value in codec_fields.items():
            setattr(encoder, name, value)
        if matrix:
            a, b, c, d = (value << 16 for value in matrix)
            stream.set_display_matrix([a, b, 0, c, d, 0, 0, 0, 1 << 30])
        for stamp, pixels in zip(range(len(frames)) if stamps is None else stamps, frames, strict=True):
            frame = av.VideoFrame.from_ndarray(
                np.ascontiguousarray(pixels), "rgba" if pixels.shape[2] == 4 else "rgb24"
            )
            space = {1: "itu709", 9: "bt2020"}.get(codec_fields.get("colorspace"))
            frame = frame.reformat(
                format=pixel_format, dst_colorspace=space, dst_color_range=codec_fields.get("color_range")
            )
            frame.pts, frame.time_base = stamp, Fraction(1, rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_gif(path: Path, frames: Iterable[np.ndarray], duration: int | list[int] = 100, **options: object) -> Path:
    first, *rest = map(Image.fromarray, frames)
    path.parent.mkdir(parents=True, exist_ok=True)
    first.save(path, "GIF", save_all=True, append_images=rest, duration=duration, **options)
    return path


def write_folder(path: Path, frames: Iterable[np.ndarray], name: str = "{}.png") -> Path:
    path.mkdir(parents=True, exist_ok=True)
    for number, frame in enumerate(frames):
        Image.fromarray(frame).save(path / name.format(number))
    return path


def write_clips(folder: Path, count: int, frames: int = 20) -> Path:
    """`count` small MP4s that all differ, named 0.mp4, 1.mp4 and so on."""
    for number in range(count):
        write_video(folder / f"{number}.mp4", numbered(frames, first=3 * number, width=80, height=48))
    return folder


def decode_all(path: Path) -> list[np.ndarray]:
    """The plain way: every frame, in order."""
    with open(path, "rb") as file, av.open(file) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
