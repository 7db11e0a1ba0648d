"""Chosen frames of a video file, bit-identical to a full decode but with as little decoding as can be trusted.

Headers lie, so the packets are counted first. Then only the stretches from a keyframe to a wanted frame are decoded.
Where that does not give exactly the frames expected, the video is decoded in order.
"""

from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import cast

import av
import numpy as np
from av.stream import Discard

from reelqa.common.errors import ReelError
from reelqa.common.limits import MAX_FRAME_PIXELS

from .clock import NO_TIME, PacketTable, can_jump, frame_period, steady_stamps
from .colour import COLOUR_TAGS, Converter
from .container import DECODER_OPTIONS, alpha_decoder, choose_stream, open_container
from .nvdec import Nvdec, Unsuitable
from .picture import Picture, check_frame_size

# One frame a packet, and nothing carried over a keyframe. A GIF's frames build on each other; VP8 hides packets.
SKIPPABLE_CODECS = frozenset({"av1", "h264", "hevc", "mjpeg", "mpeg2video", "mpeg4", "prores", "vp9"})
HELD_BYTES = 32 * 2**20  # a smaller file keeps its packets; a larger one is demuxed a second time
DAMAGED_SHARE = 0.02  # of packets that may fail to decode, as players pass over them


class Recounted(Exception):
    """The frames given so far may be wrong. The video's `times` are now mended: choose and read again."""


@dataclass(frozen=True)
class DecodeOptions:
    """The threads and hardware that a decoder may use, and whom it tells of its progress."""

    tick: Callable[[], None] = lambda: None  # called at every sign of progress
    threads: int = 1
    nvdec: Nvdec | None = None


class VideoFile:
    """`times` holds each displayed frame's start in seconds, from 0; `duration` is where the last one ends.

    `origin` is the file's own timestamp for time 0.
    """

    def __init__(self, path: Path, options: DecodeOptions) -> None:
        self._path, self._tick, self._threads, self._nvdec = path, options.tick, options.threads, options.nvdec
        self._opened = ExitStack()
        self._held: list[av.Packet] | None = None
        self._can_skip = False
        self._counted = self._has_decoded = False
        try:
            self._scan()
            if self._alpha_decoder:
                self._orient_by_own_decoder()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._opened.close()

    def pictures(self, wanted: Sequence[int]) -> Iterator[tuple[int, Picture]]:
        """Yield the frames with the ascending indices `wanted`. May raise `Recounted`, a few times at most."""
        if self._has_decoded and not self._can_skip:
            self._held = None  # so that it is opened anew: flushing leaves an APNG's last frame on the canvas
        self._has_decoded = True
        self._rewind()
        codec = self._decoder()
        codec.flush_buffers()
        for index, frame in self._skipping(codec, wanted) if self._can_skip else self._in_order(codec, wanted):
            # The container's aspect outranks the codec's, but it describes only the first frame size.
            resized = (frame.width, frame.height) != self._size
            yield index, self._convert(frame, codec.sample_aspect_ratio if resized else self._pixel_aspect)

    def _open(self) -> None:
        self.close()
        self._container = self._opened.enter_context(open_container(self._path))
        self._stream = choose_stream(self._container, self._path)
        for stream in self._container.streams:
            stream.discard = Discard.default if stream is self._stream else Discard.all
        codec = self._stream.codec_context
        if codec is None:
            raise ReelError("FFmpeg has no decoder for its codec")
        check_frame_size(codec.width, codec.height)
        self._configure(codec)

    def _configure(self, codec: av.VideoCodecContext) -> None:
        codec.options = dict(DECODER_OPTIONS)
        codec.thread_count, codec.thread_type = self._threads, av.codec.context.ThreadType.AUTO

    def _decoder(self) -> av.VideoCodecContext:
        own = self._stream.codec_context
        if not self._alpha_decoder:
            return own
        codec = cast(av.VideoCodecContext, av.CodecContext.create(self._alpha_decoder, "r"))
        self._configure(codec)
        for tag in COLOUR_TAGS:
            setattr(codec, tag, getattr(own, tag))
        return codec

    def _orient_by_own_decoder(self) -> None:
        """The container's display matrix reaches only the frames of the stream's own decoder."""
        self._rewind()
        codec, first = self._stream.codec_context, next(islice(self._packets(), self._first, None))
        for frame in codec.decode(first) + codec.decode(None):
            self._convert.orient_like(frame)

    def _rewind(self) -> None:
        if self._held is None:
            self._open()

    def _demux(self) -> Iterator[av.Packet]:
        for packet in self._container.demux(self._stream):
            self._tick()
            if packet.size:
                yield packet

    def _packets(self) -> Iterator[av.Packet]:
        return self._demux() if self._held is None else iter(self._held)

    def _scan(self) -> None:
        """Read every packet's time and flags, and from them which packet gives which displayed frame."""
        self._open()
        stream, codec = self._stream, self._stream.codec_context
        self._size, self._pixel_aspect = (codec.width, codec.height), stream.sample_aspect_ratio
        self._convert = Converter(codec.name)
        self._time_base = float(stream.time_base or 0)
        self._period = frame_period(stream)
        self._alpha_decoder = alpha_decoder(stream)
        self._held = list(self._demux()) if self._path.stat().st_size <= HELD_BYTES else None
        packets = PacketTable.of(self._packets())
        if not len(packets.stamps):
            raise ReelError("the video has no frames")
        stamps = steady_stamps(packets, stream, self._path, self._tick) if can_jump(self._container) else packets.stamps
        if not np.array_equal(stamps, packets.stamps):  # a jump misleads FFmpeg's guess of the rate
            self._period = packets.usual_step() * self._time_base or self._period
        self._stamps, self._keys = stamps, np.flatnonzero(packets.is_key)
        self._first = int(self._keys[0]) if len(self._keys) else 0
        shown = self._first + np.flatnonzero(packets.is_hidden[self._first :] == 0)
        self._packet_of = shown[np.argsort(stamps[shown], kind="stable")]
        self._last_period = int(packets.durations[-1]) * self._time_base
        timed = self._set_times(stamps[self._packet_of])
        self._can_skip = bool(
            timed
            and codec.codec.canonical_name in SKIPPABLE_CODECS
            and not self._alpha_decoder  # the transparency has keyframes of its own
            and len(self._keys)
            and stamps[self._packet_of[0]] >= stamps[self._first]
            and (np.diff(stamps[self._keys]) > 0).all()
            and not (codec.has_b_frames and self._container.format.name in ("avi", "asf"))  # no display times
        )

    def _set_times(self, stamps: np.ndarray) -> bool:
        """Take the frames' times from ascending `stamps`, or from the frame rate where any is missing or repeated."""
        if not len(stamps):
            raise ReelError("the video has no frame that can be decoded")
        timed = bool(self._time_base and stamps[0] != NO_TIME and (np.diff(stamps) > 0).all())
        self.times = (stamps - stamps[0]) * self._time_base if timed else np.arange(len(stamps)) * self._period
        self.origin = float(stamps[0] * self._time_base) if timed else 0.0
        self.duration = float(self.times[-1]) + ((timed and self._last_period) or self._period)
        return timed

    def _skipping(self, codec: av.VideoCodecContext, wanted: Sequence[int]) -> Iterator[tuple[int, av.VideoFrame]]:
        targets = self._packet_of[list(wanted)]
        groups = np.searchsorted(self._keys, targets, "right") - 1
        groups -= self._stamps[targets] < self._stamps[self._keys[groups]]  # an open group's leading frames
        needed = np.zeros(len(self._stamps) + 1, bool)
        for start, target in dict(sorted(zip(self._keys[groups].tolist(), targets.tolist(), strict=True))).items():
            needed[start : target + 1] = True
        if self._nvdec and self._held and codec.name == "h264" and len(targets):
            yield from zip(wanted, self._by_nvdec(self._nvdec, self._held, needed, targets), strict=True)
            return
        expected = zip(wanted, self._stamps[targets].tolist(), strict=True)
        index, stamp = next(expected, (None, None))
        try:
            for frame in self._decode_stretches(codec, needed.tolist(), set(targets.tolist())):
                if index is not None and frame.pts == stamp:
                    yield index, frame
                    index, stamp = next(expected, (None, None))
            if index is None:
                return
        except av.FFmpegError, Recounted:
            pass
        self._can_skip, codec.skip_frame = False, "DEFAULT"
        raise Recounted

    def _by_nvdec(
        self, nvdec: Nvdec, packets: list[av.Packet], needed: np.ndarray, targets: np.ndarray
    ) -> Iterator[av.VideoFrame]:
        codec, numbers = self._stream.codec_context, np.flatnonzero(needed).tolist()
        places = (np.argsort(np.argsort(self._stamps)) + 1).tolist()
        try:
            first = codec.decode(packets[numbers[0]]) + codec.decode(None)
            # Where frames are reordered but their times are not, only FFmpeg's output shows it.
            if len(first) != 1 or (codec.has_b_frames and places == sorted(places)):
                raise Unsuitable
            self._convert.orient_like(first[0])
            chosen = {places[number]: packets[number] for number in numbers}
            yield from nvdec.frames(self._stream, chosen, [places[number] for number in targets], first[0])
        except Unsuitable, av.FFmpegError:
            self._nvdec = None
            raise Recounted from None

    def _decode_stretches(
        self, codec: av.VideoCodecContext, needed: list[bool], targets: set[int]
    ) -> Iterator[av.VideoFrame]:
        """Decode each run of `needed` packets. Raise `Recounted` where the packets' times or flags prove wrong."""
        droppable = codec.name == "h264"  # HEVC's "unreferenced" frames may serve higher temporal layers
        stamps = self._stamps.tolist()
        start, latest = None, NO_TIME
        for number, packet in zip(range(max(targets, default=-1) + 1), self._packets(), strict=False):
            if not needed[number]:
                continue
            self._tick()
            packet.pts = stamps[number]
            start = packet.pts if start is None else start
            codec.skip_frame = "NONREF" if droppable and number not in targets else "DEFAULT"
            frames = codec.decode(packet)
            if not needed[number + 1]:
                frames += codec.decode(None)
            for frame in frames:
                if frame.pts is None or frame.pts <= latest or (frame.pts == start and not frame.key_frame):
                    raise Recounted
                latest = frame.pts
                yield frame
            if not needed[number + 1]:
                codec.flush_buffers()
                start = None

    def _in_order(self, codec: av.VideoCodecContext, wanted: Sequence[int]) -> Iterator[tuple[int, av.VideoFrame]]:
        chosen, stamps, damaged = set(wanted), array("q"), 0
        for number, packet in enumerate(chain(self._packets(), [None])):
            if number < self._first:
                continue
            self._tick()
            if packet is not None and packet.pts is not None:
                packet.pts = int(self._stamps[number])  # with the clock's jumps closed
            try:
                frames = codec.decode(packet)
            except av.FFmpegError as error:
                damaged += 1
                if damaged > DAMAGED_SHARE * len(self._stamps):
                    # FFmpeg gives no size for frames past the limit, since it refuses to allocate them.
                    too_large = "" if self._size[0] else f", or its frames exceed {MAX_FRAME_PIXELS:,} pixels"
                    raise ReelError(f"the video is damaged ({error.strerror}){too_large}") from error
                continue
            for frame in frames:
                if len(stamps) in chosen:
                    yield len(stamps), frame
                stamps.append(NO_TIME if frame.pts is None else frame.pts)
        if len(stamps) != len(self.times):
            if self._counted:
                raise ReelError("the video gives a different number of frames each time it is decoded")
            self._counted = True
            self._set_times(np.sort(stamps))
            raise Recounted
