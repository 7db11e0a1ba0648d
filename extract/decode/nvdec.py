"""Decoding H.264 on a GPU's video engines, through NVIDIA's PyNvVideoCodec.

H.264 decoding is exact, so the frames are the CPU's. But NVDEC silently deinterlaces and rescales, so it is given only
streams with one parameter set and closed groups, and each video's first frame is compared with the CPU's.
"""

import ctypes
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import av
import numpy as np
from av.bitstream import BitStreamFilterContext

from reelqa.common.progress import note

from .colour import COLOUR_TAGS

MAX_SESSIONS = 8  # kept for reuse: starting one takes longer than decoding a short video
MAX_PIXELS = 1920 * 1088  # the GPU's memory is the model's first
MIN_SIDE = 64
MAX_FAILURES = 20  # in a row, after which this GPU is taken to have no working NVDEC
BLOCKING_SYNC, NON_BLOCKING = 4, 1  # CU_CTX_SCHED_BLOCKING_SYNC, CU_STREAM_NON_BLOCKING
PARAMETER_SET = re.compile(rb"\x00\x00\x01[\x27\x47\x67](.*?)\x00+\x00\x01", re.S)
SLICE = re.compile(rb"\x00\x00\x01([\x01\x21\x41\x61\x25\x45\x65])")
UNREFERENCED, REFRESH = b"\x01", b"\x25\x45\x65"


class Unsuitable(Exception):
    """This video is for the CPU."""


class Nvdec:
    """One process's decoding sessions on one GPU. Threads would gain nothing: they would queue for the GIL."""

    def __init__(self, gpu: int) -> None:
        self._gpu = gpu
        # A session is sized by its first stream and is not safely resized, so it serves only that parameter set.
        self._sessions: dict[bytes, Any] = {}
        self._failures = 0
        self.decoded = 0  # videos

    @cached_property
    def _library(self) -> Any:
        import PyNvVideoCodec

        return PyNvVideoCodec

    @cached_property
    def _context(self) -> dict[str, int | None]:
        """Made here, since the library's own context would spin on a core while it waits."""
        device, context, stream = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_void_p()
        try:
            _call_driver("cuInit", 0)
            _call_driver("cuDeviceGet", ctypes.byref(device), self._gpu)
            _call_driver("cuDevicePrimaryCtxSetFlags_v2", device, BLOCKING_SYNC)
            _call_driver("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
            _call_driver("cuCtxSetCurrent", context)
            _call_driver("cuStreamCreate", ctypes.byref(stream), NON_BLOCKING)
        except OSError as error:
            self._failures = MAX_FAILURES
            note(f"NVDEC cannot start on GPU {self._gpu} ({error}); decoding on the CPU.")
            raise
        return {"cudacontext": context.value, "cudastream": stream.value}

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
            session = self._sessions.pop(parameters, None) or self._library.CreateDecoder(
                gpuid=self._gpu, codec=self._library.cudaVideoCodec.H264, usedevicememory=False, **self._context
            )
            for place, planes in self._decode(session, units, places):
                frame = _like(first, planes)
                if place == start and not np.array_equal(_rgb(frame), _rgb(first)):
                    raise Unsuitable
                if place != start or start in wanted:
                    yield frame
        except Exception as error:  # the library raises several kinds of its own
            self._failures += 1
            raise Unsuitable from error
        self._failures, self.decoded = 0, self.decoded + 1
        self._sessions = dict([*self._sessions.items(), (parameters, session)][-MAX_SESSIONS:])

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


def _call_driver(function: str, *arguments: object) -> None:
    if code := getattr(ctypes.CDLL("libcuda.so.1"), function)(*arguments):
        raise OSError(f"{function} gave CUDA error {code}")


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
    for tag in COLOUR_TAGS:
        setattr(frame, tag, getattr(model, tag))
    return frame


def _rgb(frame: av.VideoFrame) -> np.ndarray:
    return frame.to_ndarray(format="rgb24", threads=1)
