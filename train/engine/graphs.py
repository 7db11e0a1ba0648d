"""Training steps replayed as CUDA graphs: one graph for each of the commonest shapes of batch."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import torch

from reelqa.common.progress import note
from reelqa.train.heads.base import Batch

MAX_GRAPHS = 64


def shape_of(batch: Batch) -> Hashable:
    return tuple(tensor.shape for tensor in batch.values())


def _is_shortage(error: RuntimeError) -> bool:
    return "out of memory" in str(error)  # CUDA's own, as when it builds a graph, is no OutOfMemoryError


class Graphs:
    """Where memory runs short, the graphs are given up and steps run as usual."""

    def __init__(self, step: Callable[[Batch], None], abandon: Callable[[], None]) -> None:
        """`abandon` clears what a step that failed half way has left."""
        self._step, self._abandon = step, abandon
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        self._seen: Counter[Hashable] = Counter()
        self._captured: dict[Hashable, tuple[torch.cuda.CUDAGraph, Batch]] = {}  # each with the inputs that it reads
        self._given_up = False

    def __call__(self, batch: Batch) -> None:
        if not self._given_up:
            if self._attempt(batch):
                return
            self._give_up()
        self._step(batch)

    def run_plainly(self, step: Callable[[], None]) -> None:
        """For a step that no graph can make. It may need the memory that the graphs hold."""
        try:
            return step()
        except RuntimeError as error:
            if not (_is_shortage(error) and self._captured):
                raise
        self._give_up()
        step()

    def _attempt(self, batch: Batch) -> bool:
        """Whether the step was made. A shape's first batch runs as usual, which warms it up."""
        shape = shape_of(batch)
        self._seen[shape] += 1
        capturing = self._deserves_graph(shape)
        try:
            if capturing:
                self._capture(shape, batch)
            if shape in self._captured:
                self._replay(shape, batch)
            else:
                with self._side_stream():
                    self._step(batch)
        except RuntimeError as error:
            # With no graph to give up, a second try has no more memory, and may meet an optimiser that is half set up.
            if not (_is_shortage(error) and (capturing or self._captured)):
                raise
            return False
        return True

    def _deserves_graph(self, shape: Hashable) -> bool:
        if shape in self._captured or self._seen[shape] < 2:
            return False
        if len(self._captured) < MAX_GRAPHS:
            return True
        # A capture costs about a step, so shapes that are about as common must not keep displacing each other.
        return self._seen[shape] > 2 * self._seen[self._rarest()]

    def _rarest(self) -> Hashable:
        return min(self._captured, key=self._seen.__getitem__)

    def _capture(self, shape: Hashable, batch: Batch) -> None:
        """This only records the step. Graphs share their memory, since a step leaves nothing of its own behind."""
        if not self._captured:  # the pool cannot use the blocks that plain steps have left
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        graph = torch.cuda.CUDAGraph()
        with self._side_stream():
            graph.capture_begin(self._pool)
            try:
                self._step(batch)
            finally:
                graph.capture_end()
        if len(self._captured) == MAX_GRAPHS:
            torch.cuda.synchronize()  # it may still be running
            del self._captured[self._rarest()]
        self._captured[shape] = graph, batch

    def _replay(self, shape: Hashable, batch: Batch) -> None:
        graph, inputs = self._captured[shape]
        for name, tensor in batch.items():
            inputs[name].copy_(tensor)
        graph.replay()

    def _give_up(self) -> None:
        note("The GPU's memory is short, so training goes on without CUDA graphs.")
        self._given_up = True
        torch.cuda.synchronize()
        self._abandon()
        self._captured.clear()
        torch.cuda.empty_cache()

    @contextmanager
    def _side_stream(self) -> Iterator[None]:
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)
