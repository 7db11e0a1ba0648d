"""The one training loop. Every step's batch and random numbers follow from the seed, so a run resumes exactly."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch

from reelqa.common.errors import ReelError
from reelqa.common.progress import note, progress
from reelqa.common.signals import Stopped, StopRequest
from reelqa.train.heads.base import Examples, Head
from reelqa.train.heads.config import LoopConfig
from reelqa.train.parallel import gather, process_rank, stop_if_asked

from .checkpoints import Checkpoints, Position
from .memory import keeping_freed_memory
from .step import Stepper

CHECK_STEPS = 25  # between looks at the loss and the clock


class Diverged(ReelError):
    """These settings cannot be trained. Others may."""


def learning_rate(config: LoopConfig, epochs_before: float, epochs_after: float) -> float:
    """For the step that takes training from one point to the other."""
    warm = min(epochs_after / config.warmup_epochs, 1) if config.warmup_epochs else 1
    left = 1 - epochs_before / config.epochs if config.decay else 1
    halvings = epochs_before // config.halving_epochs if config.halving_epochs else 0
    return config.learning_rate * warm * left / 2**halvings


def best_epoch(history: list[dict[str, Any]]) -> dict[str, Any]:
    """Epoch 0 has a margin that a later one must lead it by."""
    return max(reversed(history), key=lambda entry: entry["val"] + entry.get("margin", 0))


def run_epoch(stepper: Stepper, examples: Examples, at: Position, pause: Callable[[], None] = lambda: None) -> float:
    """Finish the epoch that `at` is in, calling `pause` after each step. Returns the mean loss."""
    head, epoch, rank = stepper.head, len(at.history), process_rank()
    steps = examples.steps(np.random.default_rng([head.config.seed, epoch]))
    seeds = np.random.default_rng([head.config.seed, epoch, rank.number + 1]).integers(2**62, size=len(steps)).tolist()
    gpu = head.device.type == "cuda"
    generator = torch.cuda.default_generators[head.device.index] if gpu else torch.default_generator
    head.train()
    memory = nullcontext() if gpu else keeping_freed_memory()
    with memory, progress(f"epoch {epoch + 1}/{head.config.epochs}", len(steps) - at.step, "steps") as advance:
        for step in range(at.step, len(steps)):
            generator.manual_seed(seeds[step])
            share = steps[step][rank.number :: rank.world]
            # Ranks' gradients are averaged. One that is left without items joins in with a weight of nothing.
            scale = rank.world / examples.weight(steps[step]) if share else 0.0
            rate = learning_rate(head.config, epoch + step / len(steps), epoch + (step + 1) / len(steps))
            passes = [examples.batch(items) for items in examples.passes(share or steps[step][:1])]
            stepper(passes, scale, rate, len(steps[step]))
            at.step, at.total_steps = step + 1, at.total_steps + 1
            advance(1)
            pause()
    return float(np.mean(gather(stepper.loss.item()))) / len(steps)


class TrainingLoop:
    """Trains from the folder's checkpoint, if any, and stores the weights of the epoch that is best on val.

    A request to stop is met between two steps, or where `validate` raises `Stopped`, and leaves a checkpoint.
    `validate` is told the epoch, and scores the head as it stands.
    """

    def __init__(
        self,
        head: Head,
        examples: Examples,
        validate: Callable[[int], float],
        folder: Path | None,
        log: Callable[[dict[str, Any]], None],
        request: StopRequest,
    ) -> None:
        self._examples, self._validate, self._log, self._request = examples, validate, log, request
        self._epochs = head.config.epochs
        self._stepper = Stepper(head, steps_per_epoch=len(examples.steps(np.random.default_rng(0))))
        self._checkpoints = Checkpoints(self._stepper, folder)
        self._at = self._checkpoints.restore()
        self._clock = time.monotonic()
        # Between GPUs, each agreement on stopping would make the host wait for the device.
        is_on_several_gpus = head.device.type == "cuda" and process_rank().world > 1
        self._steps_between_stops = CHECK_STEPS if is_on_several_gpus else 1

    def run(self, margin: Callable[[], float] | None = None) -> list[dict[str, Any]]:
        """Returns an entry for each epoch.

        With `margin`, the head is a candidate as it comes, as epoch 0. It gives that epoch's margin, once it is scored.
        """
        resumed_epochs = [entry["epoch"] for entry in self._at.entries]
        try:
            if margin and not self._at.before:
                self._score_start(margin)
            while len(self._at.history) < self._epochs:
                self._train_epoch()
        except Stopped:
            self._save_checkpoint()
            raise
        if best_epoch(self._at.entries)["epoch"] in resumed_epochs:
            self._checkpoints.save(self._at)  # that epoch must answer val once more, and may be stopped while it does
        self._checkpoints.save_best()
        return self._at.entries

    def _score_start(self, margin: Callable[[], float]) -> None:
        self._at.before = {"epoch": 0, "loss": None, "val": self._validate(0), "seconds": 0.0, "margin": margin()}
        self._checkpoints.keep_as_best()
        if process_rank().number == 0:
            note("before training: val {val:.1f}".format(**self._at.before))
            self._log(self._at.before)

    def _train_epoch(self) -> None:
        self._clock = time.monotonic()
        stop_if_asked(self._request)
        loss = run_epoch(self._stepper, self._examples, self._at, self._after_step)
        self._require_finite()
        self._count_time()
        entry = self._score_epoch(loss)
        self._stepper.loss.zero_()
        if len(self._at.history) < self._epochs and self._checkpoints.is_cheap():
            self._checkpoints.save(self._at)
        if process_rank().number == 0:
            note("epoch {epoch}: loss {loss:.3f}, val {val:.1f}, {seconds:.0f} s".format(**entry))
            self._log(entry)

    def _score_epoch(self, loss: float) -> dict[str, Any]:
        """Score the averaged weights on val, keep them if they are the best so far, and go on to the next epoch."""
        at = self._at
        with self._stepper.averaged(at.total_steps):
            epoch = len(at.history) + 1
            entry = {"epoch": epoch, "loss": loss, "val": self._validate(epoch), "seconds": at.seconds}
            self._at = Position([*at.history, entry], total_steps=at.total_steps, before=at.before)
            if best_epoch(self._at.entries) is entry:
                self._checkpoints.keep_as_best()
        return entry

    def _after_step(self) -> None:
        if self._at.step % self._steps_between_stops == 0:
            stop_if_asked(self._request)
        if self._at.step % CHECK_STEPS == 0 and self._checkpoints.is_due():
            self._save_checkpoint()

    def _save_checkpoint(self) -> None:
        self._require_finite()
        self._count_time()
        self._checkpoints.save(self._at)

    def _require_finite(self) -> None:
        if not all(gather(self._stepper.is_finite())):
            raise Diverged(
                f"the loss or weights stopped being finite in epoch {len(self._at.history) + 1}, and were not stored. "
                "Train into another --out with a lower --set learning_rate, or --set precision=fp32."
            )

    def _count_time(self) -> None:
        now = time.monotonic()
        self._at.seconds += now - self._clock
        self._clock = now
