"""Refusing files before decoding: what is no file, what is too large, and cut-off downloads.

Demuxers stop quietly where the bytes end, and declared durations are too loose to show it. Declared sizes are exact.
"""

import os
import stat
import struct
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from reelqa.common.errors import ReelError
from reelqa.common.limits import MAX_VIDEO_BYTES

HEAD_BYTES = 4096
ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
MATROSKA_SEGMENT = bytes.fromhex("18538067")
FLV_FILE_SIZE = b"\x00\x08filesize\x00"


def check_file(path: Path | str) -> None:
    status = os.stat(path)
    if stat.S_ISDIR(status.st_mode):
        return
    if not stat.S_ISREG(status.st_mode):
        raise ReelError("it is neither a file nor a folder")
    if not status.st_size:
        raise ReelError("the file is empty")
    if status.st_size > MAX_VIDEO_BYTES:
        raise ReelError(f"it has {status.st_size:,} bytes; the limit is {MAX_VIDEO_BYTES:,}")


def is_cut_short(file: BinaryIO, demuxer: str) -> bool:
    """Whether the file ends before its container says it does. `demuxer` is FFmpeg's name for the format."""
    declared_size = DECLARED_SIZES.get(demuxer.split(",")[0])
    size = os.fstat(file.fileno()).st_size
    position = file.tell()
    try:
        return declared_size is not None and declared_size(file, size) > size
    finally:
        file.seek(position)


def _read(file: BinaryIO, start: int, count: int) -> bytes:
    file.seek(start)
    return file.read(count).ljust(count, b"\0")


def _gif(file: BinaryIO, size: int) -> int:
    """A GIF declares no size but ends in a trailer, which other bytes may follow."""
    if _read(file, size - 2, 2) == b"\0;":
        return size

    def palette_bytes(flags_at: int) -> int:
        flags = _read(file, flags_at, 1)[0]
        return 6 << (flags & 7) if flags & 128 else 0

    at = 13 + palette_bytes(10)
    while (block := _read(file, at, 1)) in (b"!", b","):
        at += 2 if block == b"!" else 11 + palette_bytes(at + 9)
        while length := _read(file, at, 1)[0]:
            at += length + 1
        at += 1
    return at + 1 if block == b";" else size + 1


def _mov(file: BinaryIO, size: int) -> int:
    at = end = 0
    while at < size:
        length, kind, long_length = struct.unpack(">I4sQ", _read(file, at, 16))
        length = long_length if length == 1 else length
        if length < 8:
            break
        at += length
        if kind in (b"mdat", b"moov", b"moof"):  # phones append data that is no box
            end = at
    return end


def _avi(file: BinaryIO, size: int) -> int:
    at = 0
    while at < size:
        kind, length = struct.unpack("<4sI", _read(file, at, 8))
        if kind != b"RIFF" or length == 0xFFFFFFFF:  # written to a pipe
            break
        at += at % 2 + 8 + length
    return at


def _matroska(file: BinaryIO, size: int) -> int:
    at = _read(file, 0, HEAD_BYTES).find(MATROSKA_SEGMENT) + len(MATROSKA_SEGMENT)
    width = 9 - _read(file, at, 1)[0].bit_length()
    unknown = (1 << 7 * width) - 1
    length = int.from_bytes(_read(file, at, width)) & unknown
    return 0 if length == unknown else at + width + length


def _asf(file: BinaryIO, size: int) -> int:
    at = _read(file, 0, HEAD_BYTES).find(ASF_FILE_PROPERTIES)
    if at < 0:
        return 0
    length, flags = struct.unpack("<40xQ40xI", _read(file, at, 92))
    return 0 if flags & 1 else length  # a broadcast's size means nothing


def _flv(file: BinaryIO, size: int) -> int:
    at = _read(file, 0, HEAD_BYTES).find(FLV_FILE_SIZE)
    length = 0.0 if at < 0 else struct.unpack(">d", _read(file, at + len(FLV_FILE_SIZE), 8))[0]
    return int(length * 0.99) if 0 < length < 2**63 else 0  # tools that add metadata leave the size a little off


DECLARED_SIZES: dict[str, Callable[[BinaryIO, int], int]] = {
    "gif": _gif,
    "mov": _mov,
    "avi": _avi,
    "matroska": _matroska,
    "asf": _asf,
    "flv": _flv,
}
