"""A run's training state on disk, and the weights of its best epoch."""

import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from reelqa.train.parallel import gather, on_first

from .step import Stepper
from .weights import CHECKPOINT, WEIGHTS, load_notes, load_tensors, save_tensors

CHECKPOINT_SECONDS = 600  # within a long epoch
CHECKPOINT_SHARE = 0.05  # after a short epoch, none is written if they would take more of the time than this


@dataclass
class Position:
    """How far training has come."""

    history: list[dict[str, Any]] = field(default_factory=list)  # an entry per finished epoch
    step: int = 0  # within the epoch
    total_steps: int = 0
    seconds: float = 0.0  # spent on the epoch so far
    before: dict[str, Any] | None = None  # the entry for epoch 0, in a run that begins from another

    @property
    def entries(self) -> list[dict[str, Any]]:
        return [self.before, *self.history] if self.before else self.history


def finished_epochs(folder: Path) -> int:
    """By the folder's checkpoint."""
    return len(load_notes(folder / CHECKPOINT)["history"]) if (folder / CHECKPOINT).exists() else 0


class Checkpoints:
    def __init__(self, stepper: Stepper, folder: Path | None) -> None:
        """Without a folder, nothing is kept."""
        self._stepper, self._folder = stepper, folder
        self._best: dict[str, Tensor] = {}  # weights that are not on disk yet
        self._saved = time.monotonic()
        self._cost = 0.0  # of the last checkpoint, in seconds

    def restore(self) -> Position:
        if not (self._folder and (path := self._folder / CHECKPOINT).exists()):
            return Position()
        self._stepper.load(load_tensors(path))
        return Position(**load_notes(path))

    def keep_as_best(self) -> None:
        if self._folder:
            self._best = {name: value.detach().to("cpu", copy=True) for name, value in self._stepper.learned.items()}

    def save_best(self) -> None:
        if self._best and (folder := self._folder):
            on_first(lambda: save_tensors(folder / WEIGHTS, self._best))
            self._best = {}

    def save(self, at: Position) -> None:
        if not (folder := self._folder):
            return
        start = time.monotonic()
        self.save_best()  # first, so that no checkpoint names a best epoch whose weights are lost
        loss = self._stepper.loss
        loss.fill_(float(np.mean(gather(loss.item()))))  # every rank resumes from the first one's state
        on_first(lambda: save_tensors(folder / CHECKPOINT, self._stepper.state(), asdict(at)))
        self._saved = time.monotonic()
        self._cost = self._saved - start

    def is_due(self) -> bool:
        return on_first(lambda: time.monotonic() - self._saved > CHECKPOINT_SECONDS)

    def is_cheap(self) -> bool:
        return on_first(lambda: self._cost <= CHECKPOINT_SHARE * (time.monotonic() - self._saved))
