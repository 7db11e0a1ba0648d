"""A pool of decoder processes, in which a hang or a crash costs one video.

They are plain subprocesses: unlike multiprocessing's, they import no `__main__`, start inside a Dask worker, and
can be killed one at a time.
"""

import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any

from ..cache import FeatureSpec
from ..common.errors import ReelError
from ..common.records import Person
from .sampling import Chunk

TIME_LIMIT = 60.0  # seconds that a decoder may go without progress
START_SECONDS = 600.0  # a cold network file system can be slow to import torch
QUEUED_PER_WORKER = 48  # messages; a short video is three, and about 2.4 MB
QUIET_SECONDS = 0.2
# Loads this very copy of the package, whether it is installed or a checkout under any name.
LAUNCH = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("{package}", sys.argv[1])
sys.modules["{package}"] = importlib.util.module_from_spec(spec)
from {package}.extract.worker import main
main(int(sys.argv[2]))
""".format(package=__name__.partition(".")[0])


class Signal(Enum):
    ALIVE = auto()
    START = auto()  # of a pass over the video: chunks from an earlier pass are void
    END = auto()


Message = Chunk | Signal | str  # a string is the cause of a failure, and ends its job


@dataclass(eq=False)
class Job:
    path: str
    specs: Sequence[FeatureSpec]
    people: Sequence[Person] = ()


class Decoder:
    """One process, started when first needed and again after it is lost."""

    def __init__(self, time_limit: float, threads: int) -> None:
        self._time_limit, self._threads = time_limit, threads
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._closed = False

    def launch(self) -> None:
        with self._lock:
            if self._process or self._closed:
                return
            self._socket, theirs = socket.socketpair()
            with theirs:
                theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**22)
                package = Path(__file__).resolve().parents[1] / "__init__.py"
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-c", LAUNCH, str(package), str(theirs.fileno())],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    process_group=0,  # Ctrl-C reaches only the parent, which ends things in order
                    env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"},
                )
            self._channel = self._socket.makefile("rwb")
            self._ready = False

    def messages(self, job: Job) -> Iterator[Message]:
        if self._process and self._process.poll() is not None:
            self._discard()  # it died while idle, which is no fault of this video
        self.launch()
        try:
            if not self._ready:
                self._receive(START_SECONDS)
                self._ready = True
            settings = {spec.kind: spec.settings for spec in job.specs}
            pickle.dump((job.path, settings, job.people, self._threads), self._channel)
            self._channel.flush()
            while (message := self._receive(self._time_limit)) is not Signal.END and not isinstance(message, str):
                if message is not Signal.ALIVE:
                    yield message
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            hung = isinstance(error, TimeoutError)
            status = self._discard(wait=0 if hung else 1)
            ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            if not self._ready:
                raise ReelError(f"a decoder process did not start ({ending})") from error
            stalled = f"the decoder made no progress for {self._time_limit:g} seconds"
            message = stalled if hung else f"the decoder crashed ({ending})"
        yield message

    def _receive(self, seconds: float) -> Any:
        self._socket.settimeout(seconds)
        return pickle.load(self._channel)

    def _discard(self, wait: float = 0) -> int:
        """End the process, after `wait` seconds in which it may end by itself. Returns its exit status."""
        with self._lock:
            process, self._process = self._process, None
        if process is None:
            return 0
        with suppress(subprocess.TimeoutExpired):
            process.wait(wait)
        process.kill()
        with suppress(subprocess.TimeoutExpired):  # one stuck on a dead mount cannot be killed
            process.wait(5)
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # wakes the thread that is reading
        for resource in (process.stdin, self._socket, self._channel):
            with suppress(OSError):
                resource.close()  # type: ignore[union-attr]
        return process.returncode or 0

    def kill(self) -> None:
        with self._lock:
            self._closed = True
            if self._process:
                self._process.kill()

    def close(self) -> None:
        self.kill()
        self._discard()


class Decoders:
    def __init__(self, count: int, time_limit: float, threads: int = 1) -> None:
        self._decoders = [Decoder(time_limit, threads) for _ in range(count)]
        self.closed = False

    def start(self, jobs: Iterator[Job]) -> Iterator[tuple[Job, Message] | None]:
        """Begin decoding at once, in the background. The result yields the messages, and None when all is quiet."""
        messages: queue.Queue[tuple[Job, Message] | BaseException | None]
        messages = queue.Queue(QUEUED_PER_WORKER * len(self._decoders))
        taking = threading.Lock()

        def put(item: tuple[Job, Message] | BaseException | None) -> None:
            while not self.closed:
                with suppress(queue.Full):
                    return messages.put(item, timeout=QUIET_SECONDS)

        def take() -> Job | None:
            with taking:
                return None if self.closed else next(jobs, None)

        def feed(decoder: Decoder) -> None:
            try:
                while job := take():
                    for message in decoder.messages(job):
                        put((job, message))
                put(None)
            except BaseException as error:
                put(error)

        def drain(feeding: int) -> Iterator[tuple[Job, Message] | None]:
            while feeding:
                try:
                    item = messages.get(timeout=QUIET_SECONDS)
                except queue.Empty:
                    yield None
                    continue
                if isinstance(item, BaseException):
                    raise item
                feeding -= item is None
                yield item

        for decoder in self._decoders:
            threading.Thread(target=feed, args=(decoder,), daemon=True).start()
        return drain(len(self._decoders))

    def close(self) -> None:
        self.closed = True
        for decoder in self._decoders:
            decoder.kill()  # all at once: each takes a while to release its memory
        for decoder in self._decoders:
            decoder.close()
