"""Opening a video file safely, and choosing its stream."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import av
from av.container import InputContainer
from av.stream import Disposition

from reelqa.common.errors import ReelError
from reelqa.common.limits import MAX_FRAME_PIXELS

from .integrity import is_cut_short

# Playlists and scripts (HLS, DASH, concat) are left out and no protocol is allowed, so content opens nothing else.
DEMUXERS = (
    "apng,asf,avi,dv,flv,gif,h264,hevc,ivf,jpeg_pipe,m4v,matroska,mjpeg,mov,mpeg,mpegts,mpegvideo,mxf,nut,obu,ogg,"
    "png_pipe,rm,webp_pipe,wtv,yuv4mpegpipe"
)
DECODER_OPTIONS = {"max_pixels": str(MAX_FRAME_PIXELS)}
OPEN_OPTIONS = {"format_whitelist": DEMUXERS, "protocol_whitelist": "none"} | DECODER_OPTIONS
MOVING_FRAMES = 5  # a stream with fewer is a cover or a few thumbnails
PROBED_PACKETS = 2000  # read at most, to tell such a stream from one that moves
ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}


@contextmanager
def open_container(path: Path) -> Iterator[InputContainer]:
    # Opened by descriptor, so that FFmpeg sees no name: content alone decides the format.
    with open(os.open(path, os.O_RDONLY), "rb") as file:
        try:
            container = av.open(file, "r", options=OPEN_OPTIONS)
        except av.FFmpegError as error:
            raise ReelError(f"not a video in a supported format, or cut short ({error.strerror})") from error
        with container:
            if is_cut_short(file, container.format.name):
                raise ReelError("the file is cut short, like an unfinished download")
            yield container


def video_streams(container: InputContainer) -> list[av.VideoStream]:
    """All but cover art, with those marked as the default first."""
    streams = [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]
    if not streams:
        raise ReelError("the file holds no video")
    return sorted(streams, key=lambda stream: not stream.disposition & Disposition.default)


def choose_stream(container: InputContainer, path: Path) -> av.VideoStream:
    """The first of `video_streams` that moves, or else the one with the most frames."""
    streams = video_streams(container)
    if len(streams) == 1:
        return streams[0]
    frames: Counter[int] = Counter()
    with open_container(path) as probe:  # `container` must stay at its first packet, and not every format can seek
        for packet in islice(probe.demux([stream.index for stream in streams]), PROBED_PACKETS):
            frames[packet.stream_index] += bool(packet.size)
            if frames[streams[0].index] == MOVING_FRAMES:
                break
    return max(streams, key=lambda stream: min(frames[stream.index], MOVING_FRAMES))


def alpha_decoder(stream: av.VideoStream) -> str | None:
    """WebM keeps transparency in a second bitstream beside each packet, which FFmpeg's own decoders pass over."""
    tags = {name.lower(): value for name, value in stream.metadata.items()}
    return ALPHA_DECODERS.get(stream.codec_context.name) if tags.get("alpha_mode") == "1" else None
