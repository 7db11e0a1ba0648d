"""The weights that training leaves as they were. Runs share one file of them by hard links, so each run is whole."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from safetensors.torch import save
from torch import Tensor

from reelqa.cache.folders import make_folder
from reelqa.cache.spec import FORMAT, RUN_RECORD
from reelqa.common.errors import ReelError
from reelqa.common.files import digest, file_digest, replacing, write_bytes
from reelqa.train.engine.weights import load_tensors

FROZEN = "frozen.safetensors"


def store_frozen(tensors: Mapping[str, Tensor], run: Path, cache: Path) -> str:
    """Link to another run's file of the same content, or else write one. Returns its hash."""
    data = save({name: tensor.contiguous() for name, tensor in tensors.items()}, {"format": str(FORMAT)})
    content = digest(data)
    pointer = cache / "frozen" / content
    if not _link_to_equal(run, pointer, len(data)):
        write_bytes(run / FROZEN, data)
        _link_to_equal(run, pointer, len(data))  # the jobs of an array may all have written theirs meanwhile
    make_folder(cache, pointer.parent)
    with suppress(OSError):  # without it, only runs in one folder find each other
        pointer.unlink(missing_ok=True)
        pointer.symlink_to((run / FROZEN).absolute())
    return content


def load_frozen(run: Path, content: str) -> dict[str, Tensor]:
    tensors = load_tensors(run / FROZEN)
    if file_digest(run / FROZEN) != content:
        raise ReelError(f"{run / FROZEN} is damaged, or is another run's: restore it from a copy of this run")
    return tensors


def _link_to_equal(run: Path, pointer: Path, size: int) -> bool:
    for other in _files_like_a_new_one(run, pointer, size):
        with suppress(OSError, ReelError):  # not every file system has hard links
            if file_digest(other) == pointer.name:
                with replacing(run / FROZEN) as temporary:
                    os.link(other, temporary)
                return True
    return False


def _files_like_a_new_one(run: Path, pointer: Path, size: int) -> Iterator[Path]:
    """Those of the runs beside this one, and of the last that used this cache. A link takes on its file's access."""
    own = (run / RUN_RECORD).stat()
    tried = set()
    for file in (*sorted(run.absolute().parent.glob(f"*/{FROZEN}")), pointer):
        try:
            found = file.stat()
        except OSError:
            continue
        is_alike = all(getattr(found, key) == getattr(own, key) for key in ("st_dev", "st_uid", "st_gid", "st_mode"))
        if is_alike and found.st_size == size and found.st_ino not in tried and file != run.absolute() / FROZEN:
            tried.add(found.st_ino)
            yield file.resolve()
