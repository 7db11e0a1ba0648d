"""Stopping in order when asked to: by Ctrl-C, by a batch system's SIGTERM, or by a closed terminal's SIGHUP."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self


class Stopped(KeyboardInterrupt):
    """A signal asked to stop. Whatever keeps finished work after Ctrl-C does so after this."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number


class _StopOnce:
    def __init__(self) -> None:
        self.stopping = False

    def __call__(self, number: int, frame: object) -> None:
        if not self.stopping:  # a terminal and its shell each send one, and the second must not cut the saving short
            self.stopping = True
            raise Stopped(number)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def stopping_like_ctrl_c() -> Iterator[None]:
    """Raise `Stopped` at the first SIGTERM or SIGHUP. A program's own handlers, and nohup's, are left alone."""
    taken = [n for n in (signal.SIGTERM, signal.SIGHUP) if _in_main_thread() and signal.getsignal(n) == signal.SIG_DFL]
    stop = _StopOnce()
    for number in taken:
        signal.signal(number, stop)
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)


class StopRequest:
    """For work that can stop only at certain points.

    Inside `with`, Ctrl-C and the signals of `stopping_like_ctrl_c` only set `number`, and leaving the block raises
    `Stopped` for a request that was not met. A second Ctrl-C stops at once.
    """

    def __init__(self) -> None:
        self.number = 0  # of the first signal
        self._had_ctrl_c = False
        self._at_once = False
        self._replaced: dict[int, Any] = {}

    def __enter__(self) -> Self:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            handler = signal.getsignal(number)
            if _in_main_thread() and (handler is signal.default_int_handler or isinstance(handler, _StopOnce)):
                self._replaced[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, error: type[BaseException] | None, *details: object) -> None:
        for number, handler in self._replaced.items():
            signal.signal(number, handler)
        if self.number and error is None:
            raise Stopped(self.number)

    @contextmanager
    def at_once(self) -> Iterator[None]:
        """For work that can be dropped at any point: a request raises `Stopped` there and then."""
        try:
            self._at_once = True
            if self.number:
                raise Stopped(self.number)
            yield
        finally:
            self._at_once = False

    def _receive(self, number: int, frame: object) -> None:
        if number == signal.SIGINT:
            if self._had_ctrl_c:
                raise KeyboardInterrupt
            self._had_ctrl_c = True
        if not self.number:
            self.number = number
            if self._at_once:
                raise Stopped(number)
