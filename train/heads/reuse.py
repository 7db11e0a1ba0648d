"""What frozen networks give, kept from one run of a sweep or a comparison to the next.

A key holds a whole call's texts. Another batch would round otherwise, and a run must not depend on those before it.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from torch import Tensor

MOST_BYTES = 4 * 2**30


@dataclass
class Kept:
    outputs: dict[Hashable, list[Tensor]] = field(default_factory=dict)
    size: int = 0


_kept: ContextVar[Kept | None] = ContextVar("kept", default=None)


@contextmanager
def reusing_frozen_outputs() -> Iterator[None]:
    with _kept.set(Kept()):
        yield


def reused(key: Hashable | None, compute: Callable[[], list[Tensor]]) -> list[Tensor]:
    """`key` must hold all that decides the result. Without one, nothing is kept."""
    if (kept := _kept.get()) is None or key is None:
        return compute()
    if key in kept.outputs:
        return kept.outputs[key]
    outputs = compute()
    if (size := kept.size + sum(output.nbytes for output in outputs)) <= MOST_BYTES:
        kept.outputs[key], kept.size = outputs, size
    return outputs
