"""Keeping a step's memory for the next one. Asking the system for it anew takes up to a third of a step on a CPU."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# glibc's options for `mallopt`
M_TRIM_THRESHOLD = -1  # the free bytes that it keeps
M_MMAP_THRESHOLD = -3  # the size from which it maps a block apart
M_MMAP_MAX = -4  # the most such blocks
KEEPING = {M_TRIM_THRESHOLD: 2**31 - 1, M_MMAP_MAX: 0}
USUAL = {M_TRIM_THRESHOLD: 2**26, M_MMAP_THRESHOLD: 2**25, M_MMAP_MAX: 2**16}  # its own, once it has seen tensors
USERS_SETTINGS = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_MMAP_MAX_", "GLIBC_TUNABLES")


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    _set_options(KEEPING)
    try:
        yield
    finally:
        _set_options(USUAL)


def _set_options(options: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc" and not any(name in os.environ for name in USERS_SETTINGS):
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)
