"""Stopping in order when asked to: by Ctrl-C, by a batch system's SIGTERM, or by a closed terminal's SIGHUP."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Stopped(KeyboardInterrupt):
    """SIGTERM or SIGHUP. Whatever keeps finished work after Ctrl-C does so after these."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number


@contextmanager
def stopping_like_ctrl_c() -> Iterator[None]:
    """Raise `Stopped` at the first SIGTERM or SIGHUP. A program's own handlers, and nohup's, are left alone."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    taken = [n for n in (signal.SIGTERM, signal.SIGHUP) if in_main_thread and signal.getsignal(n) == signal.SIG_DFL]
    stopping = False

    def stop(number: int, frame: object) -> None:
        nonlocal stopping
        if not stopping:  # a terminal and its shell each send one, and the second must not cut the saving short
            stopping = True
            raise Stopped(number)

    for number in taken:
        signal.signal(number, stop)
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
