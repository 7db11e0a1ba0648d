"""What makes a trained run a finished one: its calibration, its frozen weights and its record."""

import shutil
from pathlib import Path
from typing import Any

from reelqa.common.files import TEMPORARY
from reelqa.common.progress import note

from .engine.loop import best_epoch
from .engine.weights import CHECKPOINT, frozen_weights
from .heads import HEADS, Head
from .runs.frozen import store_frozen
from .runs.plugin_head import repeatable_witness
from .runs.record import Run
from .scoring.cross_validation import FINISHED_FOLDS, CrossValidation
from .scoring.validation import Validation

Validator = Validation | CrossValidation


def finish(run: Run, head: Head, history: list[dict[str, Any]], validator: Validator, cache: Path) -> Run:
    """The validator must have the best epoch's guesses."""
    best = best_epoch(history)["epoch"]
    if best == 0:
        note(f"No epoch did clearly better on val than the weights that {run.folder} began with, so it keeps those.")
    calibrations = {form: list(calibration) for form, calibration in validator.calibrations(best).items()}
    if run.folds and isinstance(validator, CrossValidation):
        validator.save()
    unchanged = frozen_weights(head)
    finished = run.save(
        history=history,
        calibration=calibrations.pop("open", None),
        other_calibrations=calibrations,
        frozen=store_frozen(unchanged, run.folder, cache) if unchanged else None,
    )
    shutil.rmtree(run.folder / FINISHED_FOLDS, ignore_errors=True)
    for leftover in (run.folder / CHECKPOINT, *run.folder.glob(f".*{TEMPORARY}*")):
        leftover.unlink(missing_ok=True)
    if HEADS.is_built_in(run.head):
        return finished
    # Only now, so that a fault in a plug-in's `restore` costs no training.
    return finished.save(witness=repeatable_witness(finished.load("cpu"), run.features))
