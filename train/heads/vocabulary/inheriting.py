"""Giving a trained head's weights to one whose vocabulary has grown."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from reelqa.common.errors import ReelError


@torch.no_grad()
def inherit(head: nn.Module, earlier: nn.Module, answers: tuple[int, int], new_parts: Collection[str]) -> None:
    """`answers` are their numbers before and now. Only the parts named in `new_parts` may have no earlier weights."""
    old, new = earlier.state_dict(), head.state_dict(keep_vars=True)
    for name in sorted(old.keys() | new.keys()):
        if name in old and name in new and _copy(old[name], new[name], answers):
            continue
        if name in old or name.partition(".")[0] not in new_parts:
            raise ReelError(
                f"with these settings, the weights of the run in --from do not fit ({name}): leave them out"
            )


def _copy(old: Tensor, new: Tensor, answers: tuple[int, int]) -> bool:
    """Whether it fits. A new answer's output starts at the old ones' mean, and as an input it starts silent."""
    if old.ndim != new.ndim:
        return False
    grown = [axis for axis in range(old.ndim) if old.shape[axis] != new.shape[axis]]
    if any((old.shape[axis], new.shape[axis]) != answers for axis in grown):
        return False
    if grown and isinstance(new, nn.Parameter):
        new.copy_(old.mean(0, keepdim=True) if grown == [0] else torch.zeros(()))
    new[tuple(map(slice, old.shape))] = old.to(new.device)
    return True
