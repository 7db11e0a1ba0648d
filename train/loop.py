"""The one training loop. Every step's batch and random numbers follow from the seed, so a run resumes exactly."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..common.errors import ReelError
from ..common.progress import note, progress
from .config import LoopConfig
from .head import Examples, Head
from .parallel import gather, on_first, place
from .step import Stepper
from .weights import load_tensors, save_tensors

CHECKPOINT = "checkpoint.safetensors"
WEIGHTS = "model.safetensors"
CHECKPOINT_SECONDS = 600  # within a long epoch
CHECKPOINT_SHARE = 0.05  # after a short epoch, none is written if they would take more of the time than this
CHECK_STEPS = 25  # between looks at the loss and the clock


@dataclass
class Position:
    """How far training has come."""

    history: list[dict[str, Any]] = field(default_factory=list)  # an entry per finished epoch
    step: int = 0  # within the epoch
    total_steps: int = 0
    seconds: float = 0.0  # spent on the epoch so far


def learning_rate(config: LoopConfig, epochs_before: float, epochs_after: float) -> float:
    """For the step that takes training from one point to the other."""
    warm = min(epochs_after / config.warmup_epochs, 1) if config.warmup_epochs else 1
    left = 1 - epochs_before / config.epochs if config.decay else 1
    halvings = epochs_before // config.halving_epochs if config.halving_epochs else 0
    return config.learning_rate * warm * left / 2**halvings


def best_epoch(history: list[dict[str, Any]]) -> dict[str, Any]:
    return max(reversed(history), key=lambda entry: entry["val"])


def run_epoch(stepper: Stepper, examples: Examples, at: Position, pause: Callable[[], None] = lambda: None) -> float:
    """Finish the epoch that `at` is in, calling `pause` now and then. Returns the mean loss."""
    head, epoch, rank = stepper.head, len(at.history), place()
    plan = examples.plan(np.random.default_rng([head.config.seed, epoch]))
    seeds = np.random.default_rng([head.config.seed, epoch, rank.number + 1]).integers(2**62, size=len(plan)).tolist()
    gpu = head.device.type == "cuda"
    generator = torch.cuda.default_generators[head.device.index] if gpu else torch.default_generator
    head.train()
    with progress(f"epoch {epoch + 1}/{head.config.epochs}", len(plan) - at.step, "steps") as advance:
        for step in range(at.step, len(plan)):
            generator.manual_seed(seeds[step])
            share = plan[step][rank.number :: rank.world]
            # Ranks' gradients are averaged. One that is left without items joins in with a weight of nothing.
            scale = rank.world / examples.weight(plan[step]) if share else 0.0
            rate = learning_rate(head.config, epoch + step / len(plan), epoch + (step + 1) / len(plan))
            stepper(examples.batch(share or plan[step][:1]), scale, rate)
            at.step, at.total_steps = step + 1, at.total_steps + 1
            advance(1)
            if at.step % CHECK_STEPS == 0:
                pause()
    return float(np.mean(gather(stepper.loss.item()))) / len(plan)


def fit(
    head: Head,
    examples: Examples,
    validate: Callable[[], float],
    folder: Path,
    log: Callable[[dict[str, Any]], None] = lambda entry: None,
) -> list[dict[str, Any]]:
    """Train from the folder's checkpoint, if any. The weights of the epoch that is best on val end up in WEIGHTS."""
    stepper = Stepper(head, len(examples.plan(np.random.default_rng(0))))
    at = Position()
    if (folder / CHECKPOINT).exists():
        state, position = load_tensors(folder / CHECKPOINT)
        stepper.load(state)
        at = Position(**position)
        del state
    saved = clock = time.monotonic()
    cost = 0.0  # of the last checkpoint, in seconds
    best: dict[str, torch.Tensor] = {}  # weights that are not on disk yet

    def check() -> None:
        nonlocal clock
        if not all(gather(stepper.is_finite())):
            raise ReelError(
                f"the loss or weights stopped being finite in epoch {len(at.history) + 1}, and were not stored. "
                "Train anew with a lower --set learning_rate, or --set precision=fp32."
            )
        at.seconds, clock = at.seconds + time.monotonic() - clock, time.monotonic()

    def save_best() -> None:
        if best:
            on_first(lambda: save_tensors(folder / WEIGHTS, head.state_dict() | best))
            best.clear()

    def checkpoint() -> None:
        nonlocal saved, cost
        start = time.monotonic()
        save_best()  # first, so that no checkpoint names a best epoch whose weights are lost
        on_first(lambda: save_tensors(folder / CHECKPOINT, stepper.state(), asdict(at)))
        saved = time.monotonic()
        cost = saved - start

    def worthwhile() -> bool:
        return cost <= CHECKPOINT_SHARE * (time.monotonic() - saved)

    def pause() -> None:
        if on_first(lambda: time.monotonic() - saved > CHECKPOINT_SECONDS):
            check()
            checkpoint()

    while len(at.history) < head.config.epochs:
        clock = time.monotonic()
        loss = run_epoch(stepper, examples, at, pause)
        check()
        with stepper.averaged(at.total_steps):
            entry = {"epoch": len(at.history) + 1, "loss": loss, "val": validate(), "seconds": at.seconds}
            at = Position([*at.history, entry], total_steps=at.total_steps)
            if best_epoch(at.history) is entry:
                best.update({name: weight.detach().clone() for name, weight in stepper.learned.items()})
        stepper.loss.zero_()
        if len(at.history) < head.config.epochs and on_first(worthwhile):
            checkpoint()
        if place().number == 0:
            note("epoch {epoch}: loss {loss:.3f}, val {val:.1f}, {seconds:.0f} s".format(**entry))
            log(entry)
    save_best()
    return at.history
