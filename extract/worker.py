"""A decoder process. It answers each request on its socket with chunks of pixels, and ends when its parent does."""

import os
import pickle
import socket
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..common.errors import ReelError
from ..common.records import Person
from .decoders import Signal
from .frames import Video, read_video
from .sampling import SAMPLERS

BEAT_SECONDS = 0.2
NICENESS = 3  # the process that feeds the GPU must never wait for a core


def decode(
    path: str,
    settings: Mapping[str, Mapping[str, Any]],
    people: Sequence[Person],
    send: Callable[[object], None],
    tick: Callable[[], None] = lambda: None,
    threads: int = 1,
) -> None:
    """Send the chunks of every kind in `settings`, from one pass over the video."""

    def sample(video: Video) -> None:
        send(Signal.START)
        samplers = [SAMPLERS[kind](settings[kind], video, people) for kind in settings]
        for index, picture in video.pictures(sorted(set().union(*(sampler.frames for sampler in samplers)))):
            for sampler in samplers:
                if index in sampler.frames and (chunk := sampler.add(index, picture)):
                    send(chunk)

    read_video(Path(path), sample, tick, threads)


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # the parent holds the other end and never writes
    os._exit(0)


def main(descriptor: int) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.nice(NICENESS)
    import torch

    torch.set_num_threads(1)
    channel = socket.socket(fileno=descriptor).makefile("rwb")
    sent = 0.0

    def send(message: object) -> None:
        nonlocal sent
        try:
            pickle.dump(message, channel, protocol=5)
            channel.flush()
        except OSError:
            os._exit(0)
        sent = time.monotonic()

    def tick() -> None:
        if time.monotonic() - sent > BEAT_SECONDS:
            send(Signal.ALIVE)

    send(Signal.ALIVE)
    with suppress(EOFError, OSError):
        while True:
            path, settings, people, threads = pickle.load(channel)
            try:
                decode(path, settings, people, send, tick, threads)
                send(Signal.END)
            except ReelError as error:
                send(str(error))
            except Exception as error:  # whatever one file provokes costs only that file
                send(f"the decoder failed ({type(error).__name__}: {error})")
    os._exit(0)
