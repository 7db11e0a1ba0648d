"""Data parallelism under torchrun. With one process, each function here does the plain thing."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from reelqa.common.device import pick_device
from reelqa.common.errors import ReelError
from reelqa.common.ranks import Rank, current_rank
from reelqa.common.signals import Stopped, StopRequest


@contextmanager
def joined(asked: str) -> Iterator[torch.device]:
    """Yields this rank's device."""
    rank = current_rank()
    device = pick_device(asked, rank.local)
    if rank.world == 1 or distributed.is_initialized():
        yield device
        return
    if "MASTER_ADDR" not in os.environ:
        raise ReelError(f"this is one of {rank.world} tasks, but MASTER_ADDR is not set: start training with torchrun")
    backend = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, rank=rank.number, world_size=rank.world, timeout=timedelta(hours=1))
    try:
        yield device
    finally:
        distributed.destroy_process_group()


def process_rank() -> Rank:
    return Rank(distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else Rank()


def gather[T](value: T) -> list[T]:
    """Every rank's value, on every rank."""
    values: list[Any] = [value] * process_rank().world
    if len(values) > 1:
        distributed.all_gather_object(values, value)
    return values


def on_first[T](work: Callable[[], T]) -> T:
    """Do something on the first rank only. Every rank gets its result, or its error."""
    outcome: Any = None
    try:
        outcome = work() if process_rank().number == 0 else None
    except ReelError as error:
        outcome = error
    outcome = gather(outcome)[0]
    if isinstance(outcome, ReelError):
        raise outcome
    return outcome


def stop_if_asked(request: StopRequest) -> None:
    """Raise `Stopped` on every rank if a signal has reached any."""
    if number := max(gather(request.number)):
        raise Stopped(number)


class SumOverRanks(torch.autograd.Function):
    """Every rank's loss depends on the sum, so the gradients are summed too."""

    @staticmethod
    def forward(context: Any, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        return SumOverRanks.forward(context, gradients[0])


def shared_map[T, R](work: Callable[[Sequence[T]], list[R]], items: Sequence[T]) -> list[R]:
    """`work(items)`, with each item done by exactly one rank."""
    rank = process_rank()
    share = items[rank.number :: rank.world]
    parts = gather(work(share) if share else [])
    return [parts[index % rank.world][index // rank.world] for index in range(len(items))]
