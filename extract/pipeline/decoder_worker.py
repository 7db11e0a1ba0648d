"""The decoder processes: each answers the requests on its socket with chunks of pixels."""

import os
import pickle
import signal
import socket
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from reelqa.common.errors import ReelError
from reelqa.common.records import Person
from reelqa.extract.decode.frames import VideoSource, read_video
from reelqa.extract.decode.nvdec import Nvdec
from reelqa.extract.decode.samplers import Sampler
from reelqa.extract.decode.video import DecodeOptions

from .decoder_pool import NO_GPU, Signal

BEAT_SECONDS = 0.2
RECEIPT = b"."  # for a descriptor, which the parent keeps open until then
NICENESS = 3  # whatever feeds the GPU must never wait for a core


def decode(
    path: str,
    samplers: Mapping[str, Sampler],
    people: Sequence[Person],
    send: Callable[[object], None],
    options: DecodeOptions,
) -> None:
    """Send the chunks of every kind in `samplers`, from one pass over the video."""

    def sample(video: VideoSource) -> None:
        send(Signal.START)
        collectors = [sampler.collector(kind, video, people) for kind, sampler in samplers.items()]
        wanted = sorted(set().union(*(collector.frames for collector in collectors)))
        for index, picture in video.pictures(wanted):
            for collector in collectors:
                if index in collector.frames and (chunk := collector.add(index, picture)):
                    send(chunk)

    read_video(Path(path), sample, options)


def serve(descriptor: int, nvdec: Nvdec | None) -> None:
    connection = socket.socket(fileno=descriptor)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**22)
    channel = connection.makefile("rwb")
    sent = 0.0

    def send(message: object) -> None:
        nonlocal sent
        pickle.dump(message, channel, protocol=5)
        channel.flush()
        sent = time.monotonic()

    def tick() -> None:
        if time.monotonic() - sent > BEAT_SECONDS:
            send(Signal.ALIVE)

    with suppress(EOFError, OSError), connection, channel:  # the parent has no more to ask, or is gone
        send(os.getpid())
        while True:
            path, samplers, people, threads, import_path = pickle.load(channel)
            sys.path += [folder for folder in import_path if folder not in sys.path]  # for a sampler beside a script
            try:
                decode(path, pickle.loads(samplers), people, send, DecodeOptions(tick, threads, nvdec))
                send(Signal.END)
            except ReelError as error:
                send(str(error))
            except Exception as error:  # whatever one file provokes costs only that file
                send(f"the decoder failed ({type(error).__name__}: {error})")


def main() -> None:
    """Fork a decoder for each socket that arrives on standard input, with a byte that names its GPU, if any."""
    import torch

    torch.set_num_threads(1)
    control = socket.socket(fileno=0)
    children = []
    with suppress(OSError):
        while (request := socket.recv_fds(control, 1, 1))[0]:
            (gpu,), (descriptor,), *_ = request
            control.send(RECEIPT)
            children.append(os.fork())
            if not children[-1]:
                try:
                    control.close()
                    os.nice(NICENESS if gpu == NO_GPU else 0)
                    serve(descriptor, None if gpu == NO_GPU else Nvdec(gpu))
                finally:
                    os._exit(0)
            os.close(descriptor)
    for child in children:
        os.kill(child, signal.SIGKILL)
    for child in children:
        os.waitpid(child, 0)
    os._exit(0)
