"""A run's folder, held by one job at a time."""

import fcntl
import itertools
import os
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from reelqa.cache.spec import RUN_RECORD
from reelqa.common.errors import ReelError
from reelqa.common.files import TEMPORARY
from reelqa.train.engine.weights import CHECKPOINT, WEIGHTS

LOCK = ".training"  # the system releases it when its job ends, however that happens


def is_run(folder: Path) -> bool:
    return os.path.isfile(folder / RUN_RECORD)


def is_vacant(folder: Path) -> bool:
    """Whether a run can begin here: the folder is empty, or holds only the traces of one that failed to begin."""
    if not folder.is_dir():
        return not folder.exists()
    names = {name for name in os.listdir(folder) if not name.endswith(TEMPORARY)}
    return not names or (LOCK in names and names.isdisjoint({RUN_RECORD, CHECKPOINT, WEIGHTS}))


def short_name(folder: Path | str) -> str:
    """Enough of a run's path to know it by. A sweep's runs are SWEEP/KEY=VALUE/seed-N."""
    place = Path(folder).resolve()
    depth = 1 if not re.fullmatch(r"seed-\d+", place.name) else 3 if "=" in place.parent.name else 2
    return "/".join(place.parts[1:][-depth:]).encode(errors="replace").decode()


def taken(folder: Path) -> ReelError:
    return ReelError(f"another job is training {folder}: wait for it to end, or choose another --out")


@contextmanager
def claimed(out: Path | None, label: str) -> Iterator[Path]:
    """Make and hold `out`, or the next free number under runs/."""
    is_new = out is None or not out.exists()
    try:
        folder = out or next_free(label)
        folder.mkdir(parents=True, exist_ok=True)
        lock, is_first = _open_lock(folder / LOCK)
    except OSError as error:
        raise ReelError(f"cannot write the run's folder {out or 'under runs/'}: {error.strerror}") from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise taken(folder) from None
        except OSError as error:  # some cluster file systems have no locks, and there the file itself must do
            if not is_first:
                remove = shlex.join(["rm", str(folder / LOCK)])
                raise ReelError(f"{taken(folder)}. If that job was killed, run `{remove}` first.") from error
        if not os.fstat(lock.fileno()).st_nlink:  # its last holder removed it after this job had opened it
            raise taken(folder)
        try:
            yield folder
        finally:
            with suppress(OSError):
                _release(folder, is_new)


def _open_lock(path: Path) -> tuple[IO[str], bool]:
    """The file, and whether this job made it."""
    try:
        return path.open("x"), True
    except FileExistsError:
        return path.open("a"), False


def next_free(label: str, may_share: Callable[[Path], bool] = lambda folder: False) -> Path:
    """Make the next numbered folder under runs/, unless an earlier one may be shared."""
    for number in itertools.count(1):
        folder = Path("runs", f"{label}-{number}")
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
        if may_share(folder):
            break
    return folder


def _release(folder: Path, is_new: bool) -> None:
    """The lock's file stays only beside the traces of a failed beginning, which it marks as such."""
    is_empty = os.listdir(folder) == [LOCK]
    if is_empty or (folder / RUN_RECORD).exists():
        (folder / LOCK).unlink()
    if is_empty and is_new:
        folder.rmdir()
