"""`compare`: runs side by side, with intervals and paired differences."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..cache import FeatureCache
from ..common.errors import ReelError
from ..common.table import table
from .evaluation import evaluate
from .run import Run
from .scoring.bootstrap import interval


def evaluated(run: Run, split: str | None, **options: Any) -> Path:
    """The folder with a run's predictions on a split. They are made only if they are not there."""
    stored = run.folder / (split or "test")
    if (stored / "metrics.json").exists():
        return stored
    return run.folder / evaluate(run, split, **options)["folder"]


def compare(
    runs: Sequence[Run | Path | str],
    split: str | None = None,
    *,
    cache: FeatureCache | Path | str | None = None,
    device: str = "auto",
) -> str:
    """A table of accuracies and of differences from the first run. Runs that differ only in seed also get a mean."""
    opened = [Run.open(run) for run in runs]
    asked: list[tuple[str, str, str, str]] = []
    scores: dict[str, np.ndarray] = {}
    seeds: dict[str, list[str]] = {}
    for run in opened:
        folder = evaluated(run, split, cache=cache, device=device, model_metrics=False)
        split = folder.name
        rows = [json.loads(line) for line in (folder / "predictions.jsonl").read_bytes().splitlines()]
        by_question = {(row["video"], row["id"], row["question"], row["answer"]): row["correct"] for row in rows}
        asked = asked or sorted(by_question)
        if sorted(by_question) != asked:
            raise ReelError(
                f"{run.folder} and {opened[0].folder} were scored on different {split} questions. "
                "If the questions have changed, run `reelqa evaluate` on both again."
            )
        scores[str(run.folder)] = np.array([by_question[question] for question in asked], float)
        alike = repr((run.head, run.settings | {"seed": 0}, run.features, run.data_digest))
        seeds.setdefault(alike, []).append(str(run.folder))
    for names in seeds.values():
        if len(set(names)) > 1:
            scores[f"mean of {len(names)} seeds, as {names[0]}"] = np.mean([scores[name] for name in names], 0)
    videos, first = [question[0] for question in asked], next(iter(scores.values()))
    lines = [
        [name, interval(score, videos).text(), "" if score is first else interval(score - first, videos).text("+")]
        for name, score in scores.items()
    ]
    caption = f"{split}: {len(asked):,} questions; 95% intervals from resampling the {len(set(videos)):,} videos"
    return f"{caption}\n\n{table(['run', 'accuracy', 'paired difference from the first'], lines)}"
