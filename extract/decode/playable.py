"""A copy of any video that a browser can play: the frames as the models get them, at their own times, without sound."""

import math
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path

import av
from av.video.reformatter import ColorRange, Colorspace

from .frames import VideoSource, read_video
from .video import DecodeOptions

LONGEST_SIDE = 640
MOST_FRAMES = 10_000  # a longer video is thinned evenly
BT709, SRGB = 1, 13  # their numbers in H.273
TICK = Fraction(1, 10_000)  # MP4 counts a frame's length in 31 bits


def write_playable(source: Path, target: Path, tick: Callable[[], None]) -> None:
    """H.264 in MP4. `tick` is called at every sign of progress, and may raise to stop the work."""

    def write(video: VideoSource) -> None:
        wanted = range(0, len(video.times), math.ceil(len(video.times) / MOST_FRAMES))
        stamps = [round(time / TICK) for time in (*video.times[wanted], video.duration)]
        lengths = {stamp: later - stamp for stamp, later in zip(stamps, stamps[1:], strict=False)}
        with open(target, "wb") as file, av.open(file, "w", "mp4") as container:
            stream = container.add_stream("libx264", options={"preset": "ultrafast", "crf": "24"}, time_base=TICK)
            encoder = stream.codec_context
            encoder.colorspace, encoder.color_range = Colorspace.ITU709, ColorRange.MPEG
            encoder.color_primaries, encoder.color_trc = BT709, SRGB  # without these, browsers guess the matrix too

            def add(frame: av.VideoFrame | None) -> None:
                for packet in stream.encode(frame):
                    packet.duration = lengths[packet.pts or 0]  # or the last frame would last no time
                    container.mux(packet)

            for stamp, (index, picture) in zip(stamps, video.pictures(wanted), strict=False):
                if index == 0:
                    encoder.width, encoder.height = _even_size(picture.width, picture.height)
                frame = av.VideoFrame.from_ndarray(picture.scaled(encoder.width, encoder.height).copy(), "rgb24")
                frame = frame.reformat(format="yuv420p", dst_colorspace=Colorspace.ITU709)
                frame.pts, frame.time_base = stamp, TICK
                add(frame)
            add(None)

    read_video(source, write, DecodeOptions(tick))


def _even_size(width: int, height: int) -> tuple[int, int]:
    scale = min(LONGEST_SIDE / max(width, height), 1)
    return max(2 * round(width * scale / 2), 2), max(2 * round(height * scale / 2), 2)
