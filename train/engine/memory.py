"""Keeping a step's memory for the next one. Asking the system for it anew takes up to a third of a step on a CPU."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# glibc's options for `mallopt`: the free bytes that it keeps, and from what size and how often it maps a block apart.
KEPT_BYTES, MAPPED_FROM, MAPPED_BLOCKS = -1, -3, -4
KEEPING = {KEPT_BYTES: 2**31 - 1, MAPPED_BLOCKS: 0}
USUAL = {KEPT_BYTES: 2**26, MAPPED_FROM: 2**25, MAPPED_BLOCKS: 2**16}  # where glibc ends up once it has seen tensors


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    _set_options(KEEPING)
    try:
        yield
    finally:
        _set_options(USUAL)


def _set_options(options: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)
