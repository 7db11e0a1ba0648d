"""Signs of life from running writers, so that garbage collection leaves their work alone. Nothing waits on them."""

import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .folders import make_folder

RENEW_SECONDS = 30
EXPIRY_SECONDS = 600


@contextmanager
def lease(cache: Path) -> Iterator[None]:
    path = cache / "writers" / uuid.uuid4().hex
    done = threading.Event()

    def touch() -> None:
        with suppress(OSError):  # in a read-only cache there is nothing to guard, and a real write will say so
            make_folder(cache, path.parent)
            path.touch()

    def renew() -> None:
        while not done.wait(RENEW_SECONDS):
            touch()

    touch()
    thread = threading.Thread(target=renew, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        with suppress(OSError):
            path.unlink()


def is_fresh(path: Path) -> bool:
    try:
        return time.time() - path.stat().st_mtime < EXPIRY_SECONDS
    except FileNotFoundError:
        return False


def writer_running(cache: Path) -> bool:
    return any(map(is_fresh, cache.glob("writers/*")))
