"""Trying a model before it is trusted, and stepping into its forward pass without knowing its family."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from reelqa.common.errors import ReelError, first_line

TOLERANCE = 2e-4  # of the largest value: ten times what another order of sums does to a real model in fp32


def random_words(tokenizer: Any, *shape: int) -> Tensor:
    """Ids of ordinary tokens. They are always the same, and cost a run none of its random numbers."""
    words = torch.tensor(sorted(set(range(min(len(tokenizer), 2000))) - set(tokenizer.all_special_ids)))
    return words[torch.randint(len(words), shape, generator=torch.Generator().manual_seed(0))]


def agree(ours: Tensor, theirs: Tensor) -> bool:
    return ours.shape == theirs.shape and bool((ours - theirs).abs().max() <= TOLERANCE * theirs.abs().max())


def require_exact(name: str, model: nn.Module, probe: Callable[[], bool], fault: str) -> None:
    """Refuse a model for which `probe` fails, or is false. `fault` says what that shows."""
    refusal = f"{name} cannot be computed exactly by this head"
    try:
        with in_fp32(model):
            is_exact = probe()
    except torch.OutOfMemoryError as error:
        raise ReelError(f"{name} does not fit in the GPU's memory") from error
    except Exception as error:  # each family has its own for inputs that it does not take
        raise ReelError(f"{refusal}: {fault} ({type(error).__name__}: {first_line(error)})") from error
    if not is_exact:
        raise ReelError(f"{refusal}: {fault}")


@contextmanager
def in_fp32(model: nn.Module) -> Iterator[None]:
    """Without dropout, gradients or autocast. The model stays in eval mode."""
    model.eval()
    with torch.no_grad(), torch.autocast(next(model.parameters()).device.type, enabled=False):
        yield


@contextmanager
def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """The module keeps its place and its weights, so the model's own code runs around it as it is."""
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]


def weights_behind(result: Tensor) -> set[Tensor]:
    """The trainable weights that a result was computed from."""
    visited, waiting = set[Any](), [result.grad_fn]
    while waiting:
        if (step := waiting.pop()) is not None and step not in visited:
            visited.add(step)
            waiting += [earlier for earlier, _ in step.next_functions]
    return {step.variable for step in visited if hasattr(step, "variable")}
