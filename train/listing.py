"""`runs`: the runs below a folder, with their dates, scores and the settings that differ."""

import os
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from natsort import natsorted

from reelqa.common.errors import ReelError
from reelqa.common.progress import note
from reelqa.common.table import as_markdown, table

from .engine.loop import best_epoch
from .engine.weights import WEIGHTS
from .runs.folder import is_run
from .runs.labels import cell, labels_of
from .runs.record import Run
from .scoring.figures import measure_of
from .scoring.task import read_metrics, read_system_metrics, usual_splits


def folders_below(top: Path) -> list[Path]:
    """Those of runs and of `score`, at any depth and `top` itself included, the oldest first."""
    found, visited = [], set()
    for place, inside, _ in os.walk(top, followlinks=True):
        folder, real = Path(place), os.path.realpath(place)
        if real in visited:
            inside.clear()
        elif is_run(folder) or read_system_metrics(folder):
            found.append(folder)
            inside.clear()
        inside[:] = sorted(name for name in inside if not name.startswith("."))
        visited.add(real)
    return sorted(natsorted(found), key=_time_of)


def _time_of(folder: Path) -> float:
    """When its weights were written, or else when it last changed."""
    return os.path.getmtime(folder / WEIGHTS if os.path.exists(folder / WEIGHTS) else folder)


def list_runs(folder: Path | str = "runs") -> list[dict[str, Any]]:
    """A dict for each. The scores are the stored ones; `settings` has those in which the runs differ."""
    runs = []
    for place in filter(is_run, folders_below(Path(folder))):
        try:
            runs.append(Run.open(place, finished=False))
        except ReelError as error:
            note(f"Passing over {place}: {error}")
    if not runs:
        raise ReelError(f"there is no run in {folder}. Give the folder that holds them.")
    return [
        {
            "run": str(run.folder),
            "date": datetime.fromtimestamp(_time_of(run.folder)).isoformat(" ", "minutes"),
            "finished": run.history is not None,
            "val": best_epoch(run.history)["val"] if run.history else None,
            **_stored_score(run),
            "settings": label,
        }
        for run, label in zip(runs, labels_of(runs), strict=True)
    ]


def _stored_score(run: Run) -> dict[str, Any]:
    for split in usual_splits(run):
        stored = read_metrics(run.folder / split)
        if run.history and stored and stored.get("model_digest", run.model_digest) == run.model_digest:
            measure = measure_of(stored)
            return {"split": split, "measure": measure, "score": stored[measure]}
    return dict.fromkeys(("split", "measure", "score"))


def describe_runs(runs: Sequence[dict[str, Any]]) -> str:
    def score(run: dict[str, Any]) -> str:
        if run["score"] is None:
            return "not scored" if run["finished"] else "unfinished"
        figure = f"{run['score']:.2f} MSE" if run["measure"] == "mse" else f"{run['score']:.1f}"
        return f"{figure} on {run['split']}"

    rows = [
        [run["run"], run["date"], "" if run["val"] is None else f"{run['val']:.1f}", score(run)]
        + list(map(cell, run["settings"].values()))
        for run in runs
    ]
    header = ["run", "date", "val", "score", *runs[0]["settings"]]
    return table(header, [list(map(as_markdown, row)) for row in rows])
