"""A shard: one immutable HDF5 file with the rows of some videos."""

import io
import json
import mmap
import os
import weakref
from collections import deque
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
import xxhash

from reelqa.common.files import check_format, digest, write_bytes

from .spec import DECODING, FORMAT

# HDF5's user block. It says where the arrays lie, which HDF5 itself takes twenty times as long to tell.
HEADER_BYTES = 512
HASH_CHARS = 32
INDEX = ("keys", "offsets", "checksums")
MAX_MAPPED = 30_000  # shards at a time; Linux allows a process 65,530 mappings
MAPPED = ("_memory", "_rows")  # the attributes that hold one

_mapped: deque[weakref.ref[Shard]] = deque()

Layout = dict[str, Any]  # "format", "decoding", "size" of the file, and "arrays": name -> shape, dtype and offset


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


def split_keys(packed: bytes) -> list[str]:
    """Keys of 16 bytes each, in hex."""
    return packed.hex(" ", -16).split()


def write_shard(path: Path, videos: Mapping[str, Rows]) -> None:
    """Store contiguous rows that already have the dtypes of `Rows`."""
    buffer = io.BytesIO()  # built in memory, so that a full disk fails in plain file writing and not inside HDF5
    # The v110 layout has checksums on HDF5's own metadata. The alignment lets `values` be mapped as an array.
    options = {"libver": ("v110", "v110"), "alignment_threshold": 1, "alignment_interval": 64}
    with h5py.File(buffer, "w", userblock_size=HEADER_BYTES, **options) as file:
        file.attrs.update(format=FORMAT, decoding=DECODING)
        file["keys"] = np.frombuffer(bytes.fromhex("".join(videos)), np.uint8).reshape(-1, 16)
        file["offsets"] = np.cumsum([0, *(len(rows.values) for rows in videos.values())], dtype=np.int64)
        file["checksums"] = np.array([_checksum(key, rows) for key, rows in videos.items()], np.uint64)
        for name, arrays in zip(Rows._fields, zip(*videos.values(), strict=True), strict=True):
            file[name] = np.concatenate(arrays)
        layout = _layout_of(file)
    with buffer.getbuffer() as data:
        text = json.dumps(layout | {"size": len(data)}).encode().ljust(HEADER_BYTES - HASH_CHARS)
        data[:HEADER_BYTES] = digest(text).encode() + text
        write_bytes(path, data)


def _layout_of(file: h5py.File) -> Layout:
    arrays = {name: file[name] for name in (*INDEX, *Rows._fields)}
    return {
        "format": int(file.attrs["format"]),
        "decoding": int(file.attrs.get("decoding", 1)),
        "arrays": {name: (array.shape, array.dtype.str, array.id.get_offset() or 0) for name, array in arrays.items()},
    }


def _map_file(path: Path) -> np.ndarray:
    """Its bytes, read-only. No descriptor is kept, since some systems allow a process only 256."""
    with open(path, "rb", buffering=0) as file:
        if not os.fstat(file.fileno()).st_size:
            return np.empty(0, np.uint8)
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False), np.uint8)


class Shard:
    """A shard's index. The rows stay on disk, mapped. Raises OSError where the system will not give the file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._layout = self._layout_in_header() or self._layout_by_hdf5()
        check_format(self._layout["format"], FORMAT, path)
        self.decoding: int = self._layout["decoding"]
        self.size = len(self._memory)
        keys, offsets, checksums = map(self._array, INDEX)
        self.keys = split_keys(keys.tobytes())
        self._offsets: list[int] = offsets.tolist()
        self._checksums: list[int] = checksums.tolist()

    def _layout_in_header(self) -> Layout | None:
        """None for a shard of format 1, and for one whose header or size is wrong."""
        header = self._memory[:HEADER_BYTES].tobytes()
        text = header[HASH_CHARS:]
        if header[:HASH_CHARS] != digest(text).encode():
            return None
        layout = json.loads(text)
        return layout if layout["size"] == len(self._memory) else None

    def _layout_by_hdf5(self) -> Layout:
        try:
            with open(self.path, "rb") as raw, h5py.File(raw, "r") as file:  # given a file object, HDF5 takes no locks
                check_format(file.attrs["format"], FORMAT, self.path)
                return _layout_of(file)
        except (OSError, KeyError, RuntimeError, ValueError) as error:
            if getattr(error, "errno", None):  # the system's trouble, and not the file's
                raise
            raise DamagedShard(str(error)) from error

    @cached_property
    def _memory(self) -> np.ndarray:
        _mapped.append(weakref.ref(self))
        if len(_mapped) > MAX_MAPPED and (oldest := _mapped.popleft()()):
            for name in MAPPED:
                vars(oldest).pop(name, None)  # it is mapped again when it is next read
        return _map_file(self.path)

    def _array(self, name: str) -> np.ndarray:
        shape, dtype, offset = self._layout["arrays"][name]
        try:
            return np.ndarray(shape, dtype, self._memory, offset)
        except (TypeError, ValueError) as error:
            raise DamagedShard(f"its {name} lie past its end") from error

    @cached_property
    def _rows(self) -> Rows:
        return Rows(*map(self._array, Rows._fields))

    def __getstate__(self) -> dict[str, Any]:
        """A worker process maps the file for itself, so pickling copies no rows."""
        return {name: value for name, value in vars(self).items() if name not in MAPPED}

    def _span(self, number: int) -> slice:
        return slice(self._offsets[number], self._offsets[number + 1])

    def values(self, number: int) -> np.ndarray:
        return self._rows.values[self._span(number)]

    def rows(self, number: int) -> Rows:
        span, (values, sources, times) = self._span(number), self._rows
        return Rows(values[span], sources[span], times[span])

    def intact(self, number: int) -> bool:
        try:
            return _checksum(self.keys[number], self.rows(number)) == self._checksums[number]
        except FileNotFoundError, DamagedShard:  # removed or cut short since its index was read
            return False
