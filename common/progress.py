"""Notes and progress, on stderr. Results go to stdout."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

LOG_INTERVAL = 30.0  # seconds between progress lines where stderr is a file


def note(text: str) -> None:
    with suppress(OSError):  # a terminal that was closed must not keep finished work from being saved
        print(text, file=sys.stderr, flush=True)


@contextmanager
def progress(label: str, total: int, unit: str) -> Iterator[Callable[[int], None]]:
    """Yield `advance(count)`, which shows rate and time left: as a bar on a terminal, as plain lines in a log."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TextColumn("{task.fields[state]}")
    bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    task = bar.add_task(label, total=total, state="")
    terminal = sys.stderr.isatty()
    start = logged = time.monotonic()
    done = 0

    def advance(count: int) -> None:
        nonlocal done, logged
        done += count
        now = time.monotonic()
        rate = max(done, 1) / max(now - start, 1e-6)
        left = timedelta(seconds=round(max(total - done, 0) / rate))
        state = f"{done:,}/{total:,} {unit}, {rate:,.1f}/s, {left} left"
        if terminal:
            bar.update(task, completed=done, state=state)
        elif now - logged >= LOG_INTERVAL:
            logged = now
            note(f"{label}: {state}")

    if terminal:
        bar.start()
    try:
        yield advance
    finally:
        if terminal:
            with suppress(OSError):
                bar.stop()
