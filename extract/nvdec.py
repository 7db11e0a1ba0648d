"""Decoding H.264 on a GPU's video engines, through NVIDIA's PyNvVideoCodec.

H.264 decoding is exact, so the frames are the CPU's. But NVDEC silently deinterlaces and rescales, so it is given only
streams with one parameter set and closed groups, and each video's first frame is compared with the CPU's.
"""

import ctypes
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import av
import numpy as np
from av.bitstream import BitStreamFilterContext

MAX_IDLE = 48  # sessions kept for reuse: starting one takes as long as decoding a short video
MAX_PIXELS = 1920 * 1088  # the GPU's memory is the model's first
MIN_SIDE = 64
MAX_FAILURES = 20  # in a row, after which this GPU is taken to have no working NVDEC
BLOCKING_SYNC = 4  # CU_CTX_SCHED_BLOCKING_SYNC: a spinning wait would cost a core for each session
PARAMETER_SET = re.compile(rb"\x00\x00\x01[\x27\x47\x67](.*?)\x00+\x00\x01", re.S)
SLICE = re.compile(rb"\x00\x00\x01([\x01\x21\x41\x61\x25\x45\x65])")
UNREFERENCED, REFRESH = b"\x01", b"\x25\x45\x65"


class Unsuitable(Exception):
    """This video is for the CPU."""


class Nvdec:
    """One GPU's sessions, shared by the threads of a process."""

    def __init__(self, gpu: int) -> None:
        self._gpu = gpu
        self._idle: list[tuple[bytes, Any]] = []
        self._lock = threading.Lock()
        self._failures = 0
        self._library: Any = None
        self.decoded = 0  # videos

    def frames(
        self,
        stream: av.VideoStream,
        packets: Mapping[int, av.Packet],
        wanted: Sequence[int],
        first: av.VideoFrame,
    ) -> Iterator[av.VideoFrame]:
        """Decode `packets`, keyed by display position from 1, and yield the frames at the ascending places `wanted`.

        `first` is the CPU's frame from the first of the packets.
        """
        if (
            self._failures >= MAX_FAILURES
            or first.format.name not in ("yuv420p", "yuvj420p")
            or first.interlaced_frame
            or first.width * first.height > MAX_PIXELS
            or min(first.width, first.height) < MIN_SIDE
        ):
            raise Unsuitable
        start = next(iter(packets))
        places = sorted({start, *wanted})
        parameters, units = _bitstream(stream, packets, set(places))
        try:
            session = self._session(parameters)
            for place, planes in self._decode(session, units, places):
                frame = _like(first, planes)
                if place == start and not np.array_equal(_rgb(frame), _rgb(first)):
                    raise Unsuitable
                if place != start or start in wanted:
                    yield frame
        except Exception as error:  # the library raises several kinds of its own
            self._failures += 1
            raise Unsuitable from error
        with self._lock:
            self._failures, self.decoded = 0, self.decoded + 1
            self._idle = [(parameters, session), *self._idle[: MAX_IDLE - 1]]

    def _session(self, parameters: bytes) -> Any:
        """A session is sized by its first stream and is not safely resized, so it serves only streams like that."""
        with self._lock:
            for number, (known, _) in enumerate(self._idle):
                if known == parameters:
                    return self._idle.pop(number)[1]
            if self._library is None:
                import PyNvVideoCodec

                driver = ctypes.CDLL("libcuda.so.1")
                driver.cuInit(0)
                driver.cuDevicePrimaryCtxSetFlags_v2(self._gpu, BLOCKING_SYNC)
                self._library = PyNvVideoCodec
        codec = self._library.cudaVideoCodec.H264
        return self._library.CreateDecoder(gpuid=self._gpu, codec=codec, usedevicememory=False)

    def _decode(self, session: Any, units: list[tuple[int, bytes]], places: list[int]) -> Iterator[tuple[int, Any]]:
        found = 0
        for place, data in [*units, (0, b"")]:  # an empty packet drains the session
            packet, buffer = self._library.PacketData(), np.frombuffer(data, np.uint8)
            if data:
                packet.bsl_data, packet.bsl, packet.pts = buffer.ctypes.data, len(data), place
            # Earlier frames are then never copied out. Each copy must wait for its turn between the model's kernels.
            session.SetSeekPTS(places[min(found, len(places) - 1)])
            for frame in session.Decode(packet):
                if found < len(places) and frame.getPTS() == places[found]:
                    yield places[found], np.from_dlpack(frame)
                    found += 1
        if found < len(places):
            raise Unsuitable


def _bitstream(
    stream: av.VideoStream, packets: Mapping[int, av.Packet], wanted: set[int]
) -> tuple[bytes, list[tuple[int, bytes]]]:
    """The stream's one parameter set, and in Annex B form the packets that the wanted frames can depend on."""
    to_annex_b = BitStreamFilterContext("h264_mp4toannexb", stream)
    parameters, units = set(), []
    for place, packet in packets.items():
        copy = av.Packet(bytes(packet))  # the filter consumes its input
        data = b"".join(map(bytes, to_annex_b.filter(copy)))
        first_slice = SLICE.search(data)
        if not first_slice or packet.is_keyframe != (first_slice[1] in REFRESH):
            raise Unsuitable
        parameters.update(PARAMETER_SET.findall(data, 0, first_slice.end()))
        if place in wanted or first_slice[1] != UNREFERENCED:
            units.append((place, data))
    if len(parameters) != 1:
        raise Unsuitable
    return parameters.pop(), units


def _like(model: av.VideoFrame, nv12: np.ndarray) -> av.VideoFrame:
    """A frame with the format and colour tags of `model`."""
    luma, chroma = np.split(nv12.ravel(), [model.width * model.height])
    planar = np.concatenate([luma, chroma[::2], chroma[1::2]]).reshape(model.height * 3 // 2, model.width)
    frame = av.VideoFrame.from_ndarray(planar, model.format.name)
    for tag in ("colorspace", "color_range", "color_trc", "color_primaries"):
        setattr(frame, tag, getattr(model, tag))
    return frame


def _rgb(frame: av.VideoFrame) -> np.ndarray:
    return frame.to_ndarray(format="rgb24", threads=1)
