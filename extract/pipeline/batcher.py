"""From the decoders' chunks to each video's rows: batches across videos, dealt in turn to the devices."""

import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle
from typing import NamedTuple

import numpy as np
import torch

from reelqa.cache import FeatureSpec, Rows
from reelqa.extract.decode.chunks import Chunk

from .decoder_pool import BadSpan, Job, Message, Signal
from .model_runner import ModelRunner

IN_FLIGHT = 2  # batches per GPU: one runs while the next is packed
WAIT_SECONDS = 5.0  # for a batch to fill, so that a slow decoder does not hold back finished work

Outcome = dict[str, Rows] | str  # of a clip: by kind, or the cause of failure


@dataclass(eq=False)
class PendingVideo:
    """One pass over a video. It is complete when the pass has ended and nothing is awaited."""

    job: Job
    # By clip and kind: chunks without pixels, and their features.
    parts: dict[tuple[int, str], list[tuple[Chunk, np.ndarray]]] = field(default_factory=dict)
    failed: dict[int, str] = field(default_factory=dict)  # by clip
    awaited: int = 0
    ended: bool = False

    def outcomes(self) -> list[Outcome]:
        return [self.failed.get(clip) or self._outcome(clip) for clip in range(len(self.job.orders))]

    def _outcome(self, clip: int) -> Outcome:
        rows = {kind.spec.kind: self._rows(clip, kind.spec) for kind in self.job.orders[clip].kinds}
        for kind in rows:
            if not np.isfinite(rows[kind].values).all():
                return f"its {kind} features are not finite in fp16"
        return rows

    def _rows(self, clip: int, spec: FeatureSpec) -> Rows:
        parts = [Rows(np.empty((0, spec.dim), np.float32), np.empty(0, np.int32), np.empty(0, np.float32))]
        for chunk, features in self.parts.get((clip, spec.kind), ()):
            parts.append(Rows(features[chunk.item_of_row], chunk.sources, chunk.times))
        values, sources, times = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(sources, kind="stable")
        with np.errstate(over="ignore"):
            return Rows(values[order].astype(np.float16), sources[order].astype(np.int32), times[order].astype("f4"))


class Piece(NamedTuple):
    """The part of a chunk that goes into one batch, and the place for its features."""

    video: PendingVideo
    pixels: np.ndarray
    items: np.ndarray
    features: np.ndarray


class Batcher:
    """The batches of one kind of feature."""

    def __init__(self, runners: Sequence[ModelRunner]) -> None:
        self._runners = cycle(runners)
        self._size, self._dim = runners[0].batch_size, runners[0].spec.dim
        self._depth = IN_FLIGHT * len(runners)
        self._pieces: list[Piece] = []
        self._count, self._since, self._pad = 0, 0.0, False
        self._running: deque[tuple[list[Piece], torch.Tensor, torch.cuda.Event | None]] = deque()

    def add(self, video: PendingVideo, chunk: Chunk) -> None:
        features = np.empty((len(chunk.items), self._dim), np.float32)
        video.parts.setdefault((chunk.clip, chunk.kind), []).append((chunk._replace(pixels=np.empty(0)), features))
        start = 0
        while start < len(features):
            items = chunk.items[start : start + self._size - self._count]
            first, stop = items.min(), start + len(items)
            if not self._pieces:
                self._since = time.monotonic()
            self._pieces.append(
                Piece(video, chunk.pixels[first : items.max() + 1], items - first, features[start:stop])
            )
            video.awaited += 1
            self._count, start = self._count + len(items), stop
            if self._count == self._size:
                self._launch()

    def _launch(self) -> None:
        runner, pieces = next(self._runners), self._pieces
        on_gpu = runner.device.type == "cuda"
        starts = np.cumsum([0, *(len(piece.pixels) for piece in pieces)])
        items = np.concatenate([piece.items + start for piece, start in zip(pieces, starts, strict=False)])
        # cuDNN plans anew for each shape, which takes longer than running a batch that is partly repeats.
        self._pad |= on_gpu and len(items) == self._size
        index = torch.from_numpy(np.resize(items, (self._size, *items.shape[1:])) if self._pad else items)
        with runner.on_device():
            pixels = torch.empty((starts[-1], *pieces[0].pixels.shape[1:]), dtype=torch.uint8, pin_memory=on_gpu)
            np.concatenate([piece.pixels for piece in pieces], out=pixels.numpy())
            index = (index.pin_memory() if on_gpu else index).to(runner.device, non_blocking=True)
            features = runner(pixels.to(runner.device, non_blocking=True)[index]).to("cpu", non_blocking=True)
            done = torch.cuda.Event(blocking=True) if on_gpu else None  # a spinning wait would cost a decoder's core
            if done:
                done.record()
        self._running.append((pieces, features, done))
        self._pieces, self._count = [], 0

    def collect(self, everything: bool = False) -> Iterator[PendingVideo]:
        """Yield the videos that finished batches complete. It waits only where too many batches are running."""
        if self._pieces and (everything or time.monotonic() - self._since > WAIT_SECONDS):
            self._launch()
        while self._running:
            pieces, features, done = self._running[0]
            if done and not (everything or len(self._running) > self._depth or done.query()):
                return
            if done:
                done.synchronize()
            self._running.popleft()
            values = features.numpy()
            for video, _, items, place in pieces:
                place[:], values = values[: len(items)], values[len(items) :]
                video.awaited -= 1
                if video.ended and not video.awaited:
                    yield video


def encode(
    messages: Iterator[tuple[Job, Message] | None], runners: Mapping[str, Sequence[ModelRunner]]
) -> Iterator[tuple[Job, list[Outcome]] | None]:
    """Yield each job's outcomes as they are known, and None in between, so that the caller can keep time."""
    batchers = {kind: Batcher(copies) for kind, copies in runners.items()}
    videos: dict[Job, PendingVideo] = {}

    def collect(everything: bool = False) -> Iterator[tuple[Job, list[Outcome]]]:
        for batcher in batchers.values():
            yield from ((video.job, video.outcomes()) for video in batcher.collect(everything))

    for item in messages:
        match item:
            case job, Signal.START:
                videos[job] = PendingVideo(job)
            case job, Chunk() as chunk:
                batchers[chunk.kind].add(videos[job], chunk)
            case job, BadSpan(clip, cause):
                videos[job].failed[clip] = cause
            case job, Signal.END:
                video = videos.pop(job)
                video.ended = True
                if not video.awaited:
                    yield job, video.outcomes()
            case job, str(cause):
                videos.pop(job, None)
                yield job, [cause] * len(job.orders)
        yield from collect()
        yield None
    yield from collect(everything=True)
