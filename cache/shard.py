"""A shard: one immutable HDF5 file with the rows of some videos."""

import io
import mmap
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
import xxhash

from ..common.errors import ReelError
from ..common.files import check_format, write_bytes
from .spec import FORMAT

OPEN_SHARDS = 128  # each mapping holds a file descriptor, and some systems allow a process only 256


class Rows(NamedTuple):
    """One video's features of one kind. No rows is a valid result."""

    values: np.ndarray  # [rows, dim], fp16 in the cache
    sources: np.ndarray  # [rows] int32: the frame's index, or for boxes the person's index in `Clip.people`
    times: np.ndarray  # [rows] float32: seconds from the first frame


class DamagedShard(Exception):
    """The file is cut short, or its index cannot be read."""


def _checksum(key: str, rows: Rows) -> int:
    checksum = xxhash.xxh3_64(key.encode())
    for array in rows:
        checksum.update(array.data)
    return checksum.intdigest()


def write_shard(path: Path, videos: Mapping[str, Rows]) -> None:
    """Store contiguous rows that already have the dtypes of `Rows`."""
    buffer = io.BytesIO()  # built in memory, so that a full disk fails in plain file writing and not inside HDF5
    # The v110 layout has checksums on HDF5's own metadata. The alignment lets `values` be mapped as an array.
    with h5py.File(buffer, "w", libver=("v110", "v110"), alignment_threshold=1, alignment_interval=64) as file:
        file.attrs["format"] = FORMAT
        file["keys"] = np.frombuffer(bytes.fromhex("".join(videos)), np.uint8).reshape(-1, 16)
        file["offsets"] = np.cumsum([0, *(len(rows.values) for rows in videos.values())], dtype=np.int64)
        file["checksums"] = np.array([_checksum(key, rows) for key, rows in videos.items()], np.uint64)
        for name, arrays in zip(Rows._fields, zip(*videos.values(), strict=True), strict=True):
            file[name] = np.concatenate(arrays)
    write_bytes(path, buffer.getbuffer())


class Shard:
    """A shard's index. The rows stay on disk, mapped when they are read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with open(path, "rb") as raw, h5py.File(raw, "r") as file:  # given a file object, HDF5 takes no locks
                check_format(file.attrs["format"], FORMAT, path)
                keys = file["keys"][()].tobytes().hex()
                self.keys = [keys[start : start + 32] for start in range(0, len(keys), 32)]
                self._offsets: list[int] = file["offsets"][()].tolist()
                self._checksums: list[int] = file["checksums"][()].tolist()
                arrays = [file[name] for name in Rows._fields]
                self._layout = [(array.shape, array.dtype, array.id.get_offset() or 0) for array in arrays]
        except FileNotFoundError:
            raise
        except (OSError, KeyError, RuntimeError, ValueError) as error:
            if getattr(error, "errno", None):  # the system's trouble, such as permissions, and not the file's
                raise ReelError(f"cannot read {path}: {error}") from error
            raise DamagedShard(str(error)) from error

    def _span(self, number: int) -> slice:
        return slice(self._offsets[number], self._offsets[number + 1])

    def values(self, number: int) -> np.ndarray:
        return _mapped(self).values[self._span(number)]

    def rows(self, number: int) -> Rows:
        span, (values, sources, times) = self._span(number), _mapped(self)
        return Rows(values[span], sources[span], times[span])

    def intact(self, number: int) -> bool:
        try:
            return _checksum(self.keys[number], self.rows(number)) == self._checksums[number]
        except (FileNotFoundError, ValueError, TypeError):  # removed or cut short since its index was read
            return False


@lru_cache(OPEN_SHARDS)
def _mapped(shard: Shard) -> Rows:
    """Kept outside the shard, so that pickling one for a worker process copies no rows."""
    with open(shard.path, "rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return Rows(*(np.ndarray(shape, dtype, memory, offset) for shape, dtype, offset in shard._layout))
