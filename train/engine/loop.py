"""The one training loop. Every step's batch and random numbers follow from the seed, so a run resumes exactly."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from reelqa.common.errors import ReelError
from reelqa.common.progress import note, progress
from reelqa.common.signals import Stopped, StopRequest
from reelqa.train.engine.weights import load_notes, load_tensors, save_tensors
from reelqa.train.heads.base import Examples, Head
from reelqa.train.heads.config import LoopConfig
from reelqa.train.parallel import gather, on_first, process_rank, stop_if_asked

from .step import Stepper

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


def finished_epochs(folder: Path) -> int:
    """By the folder's checkpoint."""
    return len(load_notes(folder / CHECKPOINT)["history"]) if (folder / CHECKPOINT).exists() else 0


def run_epoch(stepper: Stepper, examples: Examples, at: Position, pause: Callable[[], None] = lambda: None) -> float:
    """Finish the epoch that `at` is in, calling `pause` after each step. Returns the mean loss."""
    head, epoch, rank = stepper.head, len(at.history), process_rank()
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
            passes = [examples.batch(items) for items in examples.passes(share or plan[step][:1])]
            stepper(passes, scale, rate, len(plan[step]))
            at.step, at.total_steps = step + 1, at.total_steps + 1
            advance(1)
            pause()
    return float(np.mean(gather(stepper.loss.item()))) / len(plan)


class Checkpoints:
    """A run's training state on disk, and the weights of its best epoch."""

    def __init__(self, stepper: Stepper, folder: Path) -> None:
        self._stepper, self._folder = stepper, folder
        self._best: dict[str, torch.Tensor] = {}  # weights that are not on disk yet
        self._saved = time.monotonic()
        self._cost = 0.0  # of the last checkpoint, in seconds

    def restore(self) -> Position:
        if not (path := self._folder / CHECKPOINT).exists():
            return Position()
        self._stepper.load(load_tensors(path))
        return Position(**load_notes(path))

    def keep_as_best(self) -> None:
        self._best = {name: value.detach().clone() for name, value in self._stepper.learned.items()}

    def save_best(self) -> None:
        if self._best:
            on_first(lambda: save_tensors(self._folder / WEIGHTS, self._stepper.head.state_dict() | self._best))
            self._best = {}

    def save(self, at: Position) -> None:
        start = time.monotonic()
        self.save_best()  # first, so that no checkpoint names a best epoch whose weights are lost
        loss = self._stepper.loss
        loss.fill_(float(np.mean(gather(loss.item()))))  # every rank resumes from the first one's state
        on_first(lambda: save_tensors(self._folder / CHECKPOINT, self._stepper.state(), asdict(at)))
        self._saved = time.monotonic()
        self._cost = self._saved - start

    def is_due(self) -> bool:
        return on_first(lambda: time.monotonic() - self._saved > CHECKPOINT_SECONDS)

    def is_cheap(self) -> bool:
        return on_first(lambda: self._cost <= CHECKPOINT_SHARE * (time.monotonic() - self._saved))


def fit(
    head: Head,
    examples: Examples,
    validate: Callable[[], float],
    folder: Path,
    log: Callable[[dict[str, Any]], None],
    request: StopRequest,
) -> list[dict[str, Any]]:
    """Train from the folder's checkpoint, if any. The weights of the epoch that is best on val end up in WEIGHTS.

    A request to stop is met between two steps, or where `validate` raises `Stopped`, and leaves a checkpoint.
    """
    stepper = Stepper(head, len(examples.plan(np.random.default_rng(0))))
    checkpoints = Checkpoints(stepper, folder)
    at = checkpoints.restore()
    resumed_epochs = len(at.history)
    clock = time.monotonic()
    # Between GPUs, each agreement would make the host wait for the device.
    agreeing_steps = CHECK_STEPS if head.device.type == "cuda" and process_rank().world > 1 else 1

    def check() -> None:
        nonlocal clock
        if not all(gather(stepper.is_finite())):
            raise ReelError(
                f"the loss or weights stopped being finite in epoch {len(at.history) + 1}, and were not stored. "
                "Train into another --out with a lower --set learning_rate, or --set precision=fp32."
            )
        at.seconds, clock = at.seconds + time.monotonic() - clock, time.monotonic()

    def pause() -> None:
        if at.step % agreeing_steps == 0:
            stop_if_asked(request)
        if at.step % CHECK_STEPS == 0 and checkpoints.is_due():
            check()
            checkpoints.save(at)

    try:
        while len(at.history) < head.config.epochs:
            clock = time.monotonic()
            stop_if_asked(request)
            loss = run_epoch(stepper, examples, at, pause)
            check()
            with stepper.averaged(at.total_steps):
                entry = {"epoch": len(at.history) + 1, "loss": loss, "val": validate(), "seconds": at.seconds}
                at = Position([*at.history, entry], total_steps=at.total_steps)
                if best_epoch(at.history) is entry:
                    checkpoints.keep_as_best()
            stepper.loss.zero_()
            if len(at.history) < head.config.epochs and checkpoints.is_cheap():
                checkpoints.save(at)
            if process_rank().number == 0:
                note("epoch {epoch}: loss {loss:.3f}, val {val:.1f}, {seconds:.0f} s".format(**entry))
                log(entry)
    except Stopped:
        check()
        checkpoints.save(at)
        raise
    if best_epoch(at.history)["epoch"] <= resumed_epochs:
        checkpoints.save(at)  # that epoch must answer val once more, and may be stopped while it does
    checkpoints.save_best()
    return at.history
