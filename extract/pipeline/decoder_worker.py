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
from reelqa.common.records import Clip
from reelqa.extract.decode.chunks import Collector
from reelqa.extract.decode.frames import VideoSource, read_video
from reelqa.extract.decode.nvdec import Nvdec
from reelqa.extract.decode.samplers import Sampler
from reelqa.extract.decode.spans import Excerpt, in_passes
from reelqa.extract.decode.video import DecodeOptions

from .decoder_pool import NO_GPU, BadSpan, Signal

BEAT_SECONDS = 0.2
RECEIPT = b"."  # for a descriptor, which the parent keeps open until then
NICENESS = 3  # whatever feeds the GPU must never wait for a core
OPEN_CLIPS = 32  # that gather pixels at one time; where more spans overlap, the video is read again


def decode(
    path: str,
    orders: Sequence[tuple[Clip, Mapping[str, Sampler]]],
    send: Callable[[object], None],
    options: DecodeOptions,
) -> None:
    """Send the chunks of each clip of one video, for every kind that it has a sampler of. The video is indexed once."""

    def sample(video: VideoSource) -> None:
        send(Signal.START)
        excerpts = {}
        for number, (clip, _) in enumerate(orders):
            try:
                excerpts[number] = Excerpt(video, clip.span)
            except ReelError as error:
                send(BadSpan(number, str(error)))
        for numbers in in_passes(excerpts, OPEN_CLIPS):
            readers: dict[int, list[tuple[int, Collector]]] = {}  # by the video's frame
            for number in numbers:
                (clip, samplers), excerpt = orders[number], excerpts[number]
                for kind, sampler in samplers.items():
                    collector = sampler.collector(kind, excerpt, clip.people)
                    for frame in collector.frames:
                        readers.setdefault(excerpt.first + frame, []).append((number, collector))
            for index, picture in video.pictures(sorted(readers)):
                for number, collector in readers.pop(index):  # so that a finished collector's pixels are let go
                    if chunk := collector.add(index - excerpts[number].first, picture):
                        send(chunk._replace(clip=number))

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
            path, orders, threads, import_path = pickle.load(channel)
            sys.path += [folder for folder in import_path if folder not in sys.path]  # for a sampler beside a script
            try:
                decode(path, pickle.loads(orders), send, DecodeOptions(tick, threads, nvdec))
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
