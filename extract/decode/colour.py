"""From a decoder's frame to what a player shows: colour, HDR, transparency, rotation, mirroring and pixel aspect."""

import threading

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter

from .picture import Picture, check_frame_size, on_white

HDR = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
COLOUR_TAGS = ("colorspace", "color_range", "color_trc", "color_primaries")
# Colour matrices by their numbers in H.273.
SWSCALE_MATRICES = frozenset({0, 1, 2, 4, 5, 6, 7, 9})
BT601, BT2020, BT2020_CONSTANT_LUMINANCE = 5, 9, 10


class _ToneMappers(threading.local):
    """FFmpeg takes seconds to build a tone map, so each is kept from one video to the next."""

    def __init__(self) -> None:
        self.by_transfer = {transfer.value: VideoReformatter() for transfer in HDR}


_tone_mappers = _ToneMappers()


def has_alpha(pixel_format: av.VideoFormat) -> bool:
    return pixel_format.has_palette or any(part.is_alpha for part in pixel_format.components)


class Converter:
    """Converts the frames of one video."""

    def __init__(self, codec: str) -> None:
        self._blend = codec != "gif"  # whose decoder has already made transparent pixels white
        self._reformatter = VideoReformatter()
        self._matrix: np.ndarray | None = None

    def __call__(self, frame: av.VideoFrame, pixel_aspect: av.AVRational) -> Picture:
        pixels = self._rgb(frame)
        width, height = max(round(frame.width * (pixel_aspect or 1)), 1), frame.height
        check_frame_size(width, height)
        (a, b), (c, d) = self.orient_like(frame)[:2, :2].tolist()  # (x, y) is shown at (ax + cy, bx + dy)
        if abs(b) > abs(a):
            pixels, width, height, a, d = pixels.transpose(1, 0, 2), height, width, c, b
        return Picture(pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1], width, height)

    def orient_like(self, frame: av.VideoFrame) -> np.ndarray:
        """The video's display matrix, which the first frame given decides."""
        if self._matrix is None:
            stored = frame.side_data.get("DISPLAYMATRIX")
            self._matrix = np.eye(3) if stored is None else np.frombuffer(bytes(stored), np.int32).reshape(3, 3)
        return self._matrix

    def _rgb(self, frame: av.VideoFrame) -> np.ndarray:
        if frame.colorspace not in SWSCALE_MATRICES:  # it refuses the others; these are the ffmpeg program's stand-ins
            frame.colorspace = BT2020 if frame.colorspace == BT2020_CONSTANT_LUMINANCE else BT601
        if not (self._blend and has_alpha(frame.format)):
            return _tone_mapped(frame) if frame.color_trc in HDR else self._as_stored(frame, "rgb24")
        pixels = self._as_stored(frame, "rgba")
        if frame.color_trc in HDR:
            pixels = np.dstack([_tone_mapped(frame), pixels[..., 3]])
        return on_white(pixels)

    def _as_stored(self, frame: av.VideoFrame, pixel_format: str) -> np.ndarray:
        return self._reformatter.reformat(frame, format=pixel_format, threads=1).to_ndarray()


def _tone_mapped(frame: av.VideoFrame) -> np.ndarray:
    mapped = _tone_mappers.by_transfer[frame.color_trc].reformat(
        frame, format="rgb24", dst_color_trc=ColorTrc.BT709, dst_color_primaries=ColorPrimaries.BT709, threads=1
    )
    return mapped.to_ndarray()
