"""A pool of decoder processes, in which a hang or a crash costs one video.

One plain subprocess imports the libraries and forks the decoders. Unlike multiprocessing's, they import no `__main__`,
start inside a Dask worker, and can be killed one at a time.
"""

import importlib.util
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from reelqa.common.errors import ReelError
from reelqa.common.plugins import pickled_with_plugins
from reelqa.common.records import Clip
from reelqa.extract.decode.chunks import Chunk
from reelqa.extract.kinds import Kind

TIME_LIMIT = 60.0  # seconds that a decoder may go without progress
START_SECONDS = 600.0  # a cold network file system can be slow to import torch
QUEUED_PER_WORKER = 48  # messages; a short video is three, and about 2.4 MB
QUIET_SECONDS = 0.2
NO_GPU = 255
# Loads this very copy of the package, whether it is installed or a checkout under any name.
# Slurm signals every process of a job, and it is for the parent to end them in order.
LAUNCH = """
import importlib.util, signal, sys
signal.signal(signal.SIGTERM, signal.SIG_IGN)
signal.signal(signal.SIGHUP, signal.SIG_IGN)
spec = importlib.util.spec_from_file_location("{package}", sys.argv[1])
sys.modules["{package}"] = importlib.util.module_from_spec(spec)
from {package}.extract.pipeline.decoder_worker import main
main()
""".format(package=__name__.partition(".")[0])


class Signal(Enum):
    ALIVE = auto()
    START = auto()  # of a pass over the video: chunks from an earlier pass are void
    END = auto()


class BadSpan(NamedTuple):
    """One of a job's clips has failed, and the others go on."""

    clip: int
    cause: str


Message = Chunk | Signal | BadSpan | str  # a string is the cause of a failure, and ends its job


class Order(NamedTuple):
    clip: Clip
    kinds: Sequence[Kind]


@dataclass(eq=False)
class Job:
    """What is wanted of one video: the whole, or any number of spans."""

    path: str
    orders: Sequence[Order]

    def request(self, threads: int) -> bytes:
        """What a decoder is told. It never loads a kind, whose libraries may take seconds to import."""
        orders = [(clip, {kind.spec.kind: kind.sampler() for kind in kinds}) for clip, kinds in self.orders]
        return pickle.dumps((self.path, pickled_with_plugins(orders), threads, sys.path))


class Lost(Exception):
    """A decoder hung or crashed, and is gone."""


def has_nvdec() -> bool:
    return os.environ.get("REELQA_NVDEC") != "0" and importlib.util.find_spec("PyNvVideoCodec") is not None


class Forker:
    """The process that forks decoders. When its socket closes, however the parent ended, it kills them and exits."""

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(START_SECONDS)
        self._forking = threading.Lock()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", LAUNCH, str(Path(__file__).resolve().parents[2] / "__init__.py")],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                process_group=0,  # Ctrl-C reaches only the parent, which ends things in order
                env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"},
            )

    def fork(self, gpu: int) -> socket.socket:
        """The socket to a new decoder."""
        ours, theirs = socket.socketpair()
        with theirs, self._forking:
            try:
                socket.send_fds(self._socket, [bytes([gpu])], [theirs.fileno()])
                self._socket.recv(1)  # the receipt: macOS may lose a descriptor that is closed in transit (bpo-14669)
            except OSError:
                ours.shutdown(socket.SHUT_RD)  # reading from it will show the failure
        return ours

    def kill(self, pid: int) -> None:
        if self._process.poll() is None:  # it reaps no child until it ends, so the number is still that child's
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def close(self) -> None:
        with self._socket, suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        try:
            self._process.wait(2)
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


class Decoder:
    """The parent's end of one decoder's socket."""

    def __init__(self, forker: Forker, time_limit: float, threads: int, gpu: int = NO_GPU) -> None:
        self._forker, self._time_limit, self._threads = forker, time_limit, threads
        self._socket = forker.fork(gpu)
        self._channel = self._socket.makefile("rwb")
        self._pid = 0

    def messages(self, job: Job) -> Iterator[Message]:
        try:
            self._pid = self._pid or self._receive(START_SECONDS)
            self._channel.write(job.request(self._threads))
            self._channel.flush()
            while (message := self._receive(self._time_limit)) is not Signal.END and not isinstance(message, str):
                if message is not Signal.ALIVE:
                    yield message
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            self.close()
            if not self._pid:
                raise ReelError("the decoder processes did not start, or were killed") from error
            self._forker.kill(self._pid)
            stalled = f"the decoder made no progress for {self._time_limit:g} seconds"
            raise Lost(stalled if isinstance(error, TimeoutError) else "the decoder crashed") from error
        yield message

    def _receive(self, seconds: float) -> Any:
        self._socket.settimeout(seconds)
        return pickle.load(self._channel)

    def close(self) -> None:
        with suppress(OSError):
            self._channel.close()
        self._socket.close()


class DecoderPool:
    """Decodes the jobs given to `start` in the background; `messages` yields the results."""

    def __init__(self, count: int, time_limit: float, threads: int = 1) -> None:
        self._count, self._time_limit, self._threads = count, time_limit, threads
        self._forker = Forker()
        self._queue: queue.Queue[tuple[Job, Message] | BaseException | None] = queue.Queue(QUEUED_PER_WORKER * count)
        self._jobs: Iterator[Job] = iter(())
        self._taking = threading.Lock()
        self._idle: list[Decoder] = []
        self._feeding = 0
        self._closed = self._exhausted = False

    def start(self, jobs: Iterator[Job]) -> None:
        self._jobs, self._exhausted = jobs, False
        for _ in range(self._count):
            self._in_background(self._feed)

    def add_nvdec(self, gpu: int, count: int) -> None:
        """Add `count` decoders that use a GPU's video engines."""
        for _ in range(count):
            self._in_background(partial(self._feed_nvdec, gpu))

    def messages(self) -> Iterator[tuple[Job, Message] | None]:
        """Each job's messages in order, mixed with those of other jobs, and None whenever all is quiet."""
        while self._feeding:
            try:
                item = self._queue.get(timeout=QUIET_SECONDS)
            except queue.Empty:
                yield None
                continue
            if isinstance(item, BaseException):
                raise item
            self._feeding -= item is None
            yield item

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._forker.close()
            for decoder in self._idle:
                decoder.close()

    def _in_background(self, feed: Callable[[], None]) -> None:
        def run() -> None:
            try:
                feed()
                self._put(None)
            except BaseException as error:
                self._put(error)

        self._feeding += 1
        threading.Thread(target=run, daemon=True).start()

    def _put(self, item: tuple[Job, Message] | BaseException | None) -> None:
        while not self._closed:
            with suppress(queue.Full):
                return self._queue.put(item, timeout=QUIET_SECONDS)

    def _take(self) -> Job | None:
        with self._taking:
            job = None if self._closed else next(self._jobs, None)
            self._exhausted = job is None
            return job

    def _decode(self, decoder: Decoder, job: Job) -> None:
        for message in decoder.messages(job):
            self._put((job, message))

    def _feed(self, job: Job | None = None) -> None:
        while job := job or self._take():
            try:
                decoder = self._idle.pop()
            except IndexError:
                decoder = Decoder(self._forker, self._time_limit, self._threads)
            try:
                self._decode(decoder, job)
                self._idle.append(decoder)
            except Lost as cause:
                self._put((job, str(cause)))
            job = None

    def _feed_nvdec(self, gpu: int) -> None:
        with closing(Decoder(self._forker, self._time_limit, 1, gpu)) as decoder:
            while not (self._closed or self._exhausted):
                if self._queue.qsize() > self._queue.maxsize // 4:
                    time.sleep(QUIET_SECONDS / 4)  # the model is the slower stage, and NVDEC would take time from it
                elif job := self._take():
                    try:
                        self._decode(decoder, job)
                    except Lost:  # the fault may be the driver's, so a CPU decoder judges the video and carries on
                        return self._feed(job)
