"""Packets' timestamps, and the jumps in them where recordings were joined or a clock was reset or wrapped.

As in the ffmpeg program, only formats whose clock may jump have jumps. In any other, a gap is a pause.
"""

from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.format import Flags

from .container import open_container

NO_TIME = -(2**63)  # FFmpeg's own value for a missing timestamp
DEFAULT_RATE = 25
JUMP_AHEAD_SECONDS, JUMP_BACK_SECONDS = 10, 0.1  # the ffmpeg program's thresholds
MAX_REORDERED_FRAMES = 16


@dataclass(frozen=True)
class PacketTable:
    """One stream's packets in the file's order, with times in the stream's time base."""

    stamps: np.ndarray  # when each is shown
    clock: np.ndarray  # when each is decoded
    durations: np.ndarray
    is_key: np.ndarray
    is_hidden: np.ndarray

    @classmethod
    def of(cls, packets: Iterable[av.Packet]) -> PacketTable:
        facts = array("q")
        for packet in packets:
            decoded = NO_TIME if packet.dts is None else packet.dts
            shown = decoded if packet.pts is None else packet.pts
            facts.extend((shown, decoded, packet.duration or 0, packet.is_keyframe, packet.is_discard))
        return cls(*np.array(facts).reshape(-1, 5).T)

    def usual_step(self) -> int:
        """The clock's median step from one packet to the next, or 0 where it takes none."""
        steps = np.diff(self.clock[self.clock != NO_TIME])
        return int(np.median(steps[steps > 0])) if (steps > 0).any() else 0


def frame_period(stream: av.VideoStream) -> float:
    return float(1 / (stream.guessed_rate or DEFAULT_RATE))


def can_jump(container: InputContainer) -> bool:
    return bool(container.format.flags & Flags.ts_discont.value)  # type: ignore[operator]  # the stub is wrong


def steady_stamps(
    packets: PacketTable, stream: av.VideoStream, path: Path, tick: Callable[[], None] = lambda: None
) -> np.ndarray:
    """The packets' `stamps` with the clock's jumps closed, and NO_TIME for any that is far from the clock."""
    timed = np.flatnonzero(packets.clock != NO_TIME)
    if not (len(timed) and stream.time_base):
        return packets.stamps
    second = float(1 / stream.time_base)
    stamps, clock = packets.stamps.copy(), packets.clock[timed]
    durations = np.where(packets.durations > 0, packets.durations, round(frame_period(stream) * second))[timed]
    ends = clock + durations
    signs_of_life = cache(lambda: _signs_of_life(path, stream.index, tick))  # a second pass, which few files need

    def is_void(start: int, end: int) -> bool:
        """Whether nothing was recorded in between. Where the sound goes on, the picture has only paused."""
        moments = signs_of_life()
        first, last = np.searchsorted(moments, [start / second, end / second])
        steps = np.diff(moments[first:last], prepend=start / second, append=end / second)
        return bool(np.abs(steps).max() > JUMP_AHEAD_SECONDS)

    # Where a stamp is missing, as in MPEG-PS, FFmpeg takes it from a later packet, even across a jump.
    delays = np.abs(stamps[timed] - clock) - MAX_REORDERED_FRAMES * durations
    for number in timed[delays > JUMP_AHEAD_SECONDS * second]:
        if is_void(packets.clock[number], stamps[number]):
            stamps[number] = NO_TIME

    # A jump is named by the last of the timed packets before it.
    back = np.flatnonzero(clock[:-1] - clock[1:] > JUMP_BACK_SECONDS * second)
    gaps = np.flatnonzero(clock[1:] - ends[:-1] > JUMP_AHEAD_SECONDS * second)
    jumps = sorted([*back, *(gap for gap in gaps if is_void(ends[gap], clock[gap + 1]))])

    first_recording, *later_recordings = np.split(stamps, [timed[jump + 1] for jump in jumps])  # views of `stamps`
    shift, latest = 0, first_recording.max()
    for jump, recording in zip(jumps, later_recordings, strict=True):
        known = recording != NO_TIME
        if packets.is_key[timed[jump + 1]] and known.any() and latest != NO_TIME:
            # By stamps, since recordings differ in how long a frame waits between being decoded and being shown.
            shift = latest + durations[jump] - recording[known].min()
        else:  # by the clock, which keeps the order of a group that the jump divides
            shift += ends[jump] - clock[jump + 1]
        recording[known] += shift
        latest = max(latest, recording.max())
    return stamps


def _signs_of_life(path: Path, video: int, tick: Callable[[], None]) -> np.ndarray:
    """The ascending seconds of all sound, and of the empty packets with which Ogg repeats a frame."""
    moments = array("d")
    with open_container(path) as container:
        for packet in container.demux([video, *(stream.index for stream in container.streams.audio)]):
            tick()
            if packet.dts is not None and (packet.stream_index != video or not packet.size):
                moments.append(packet.dts * float(packet.time_base))
    return np.sort(moments)
