"""Files of arrays by name: .npz, HDF5, a dict of tensors in a .pth, or a folder of .npy."""

import io
import math
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import h5py
import numpy as np

from reelqa.common.errors import ReelError, first_line
from reelqa.common.files import replacing

HDF5, TORCH = (".h5", ".hdf5"), (".pth", ".pt")
SUFFIXES = (".npz", *HDF5, *TORCH)


class StoredArray(NamedTuple):
    """What a header says of an array, and the means to read it."""

    shape: tuple[int, ...]
    numeric: bool
    read: Callable[[], Any]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@contextmanager
def open_arrays(source: Path) -> Iterator[dict[str, StoredArray]]:
    suffix = source.suffix.lower()
    try:
        if source.is_dir():
            files = {path.relative_to(source).as_posix()[:-4]: path for path in source.rglob("[!.]*.npy")}
            yield {name: _npy(partial(io.FileIO, path)) for name, path in files.items()}
        elif suffix == ".npz":
            with zipfile.ZipFile(source) as archive:
                members = (name for name in archive.namelist() if name.endswith(".npy"))
                yield {name[:-4]: _npy(partial(archive.open, name)) for name in members}
        elif suffix in HDF5:
            with h5py.File(source, "r", locking=False) as file:
                yield _hdf5_arrays(file)
        elif suffix in TORCH:
            yield _tensors(source)
        else:
            raise ReelError(f"{source}: give a .npz, .h5 or .pth file, or a folder of .npy files")
    except ReelError:
        raise
    except Exception as error:  # each format's library has errors of its own for a damaged or unsafe file
        raise ReelError(f"cannot read {source} as arrays by video id: {first_line(error)}") from error


def _npy(open_file: Callable[[], IO[bytes]]) -> StoredArray:
    def read() -> np.ndarray:
        with open_file() as file:
            return np.lib.format.read_array(file)

    with open_file() as file:
        is_first_version = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        shape, _, dtype = read_header(file)
    return StoredArray(shape, dtype.kind in "biuf", read)


def _hdf5_arrays(file: h5py.File) -> dict[str, StoredArray]:
    arrays = {}

    def add(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset):
            arrays[name] = StoredArray(item.shape or (), item.dtype.kind in "biuf", lambda: file[name][()])

    file.visititems(add)
    return arrays


def _tensors(source: Path) -> dict[str, StoredArray]:
    import torch

    def read(tensor: torch.Tensor) -> np.ndarray:
        return tensor.detach().float().numpy()

    # Mapped, the file may be larger than memory. Files from before torch 1.6 are no archives, and cannot be.
    tensors = torch.load(source, "cpu", weights_only=True, mmap=_is_plain_archive(source))
    return {str(name): StoredArray(tuple(t.shape), not t.is_complex(), partial(read, t)) for name, t in tensors.items()}


def _is_plain_archive(source: Path) -> bool:
    if not zipfile.is_zipfile(source):
        return False
    with zipfile.ZipFile(source) as archive:
        if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
            raise ReelError(f"{source} is a compressed archive, which torch.save does not write: unpack it first")
    return True


class _Output(io.FileIO):
    """A file that keeps a failure to itself until `check`. When a write fails, HDF5 crashes and torch hides why."""

    _failure: OSError | None = None

    def write(self, data: Any) -> int:
        left = memoryview(data).cast("B")
        size = len(left)
        try:
            while left and not self._failure:
                left = left[super().write(left) :]
        except OSError as error:
            self._failure = error
        self.seek(len(left), io.SEEK_CUR)
        return size

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self._failure = error
            return size or 0

    def check(self) -> None:
        if self._failure:
            raise self._failure


def write_arrays(path: Path, arrays: Iterable[tuple[str | int, np.ndarray]]) -> None:
    """All or nothing. Only a .pth file has names that are numbers."""
    suffix = path.suffix.lower()
    with replacing(path) as temporary, _Output(temporary, "w+") as output:
        if suffix in HDF5:
            with h5py.File(output, "w") as file:
                for name, values in arrays:
                    file[name] = values
                    output.check()
        elif suffix in TORCH:
            import torch

            torch.save({name: torch.tensor(values) for name, values in arrays}, output)
        else:
            with zipfile.ZipFile(output, "w") as archive:  # np.savez would reserve the ids "file" and "allow_pickle"
                for name, values in arrays:
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, values)
                    output.check()
        output.check()
