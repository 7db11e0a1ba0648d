"""The table that `compare` prints."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from reelqa.common.table import table

from .bootstrap import Interval, interval, paired_interval
from .counts import LARGEST_ERROR
from .figures import MSE, SEEN_COLUMNS, seen_cells


@dataclass(frozen=True, kw_only=True)
class Result:
    """One run's scores."""

    name: str
    seed: int
    metrics: dict[str, Any]
    asked: Sequence[tuple[str, ...]]  # each starts with its video
    scores: np.ndarray  # [questions] from 0 to 1: whether each is right or, for counts, its share of the largest error


@dataclass(frozen=True, eq=False)
class Line:
    """One run, or the mean over a model's seeds."""

    name: str
    results: Sequence[Result]
    by_seed: np.ndarray  # [seeds, questions]

    @classmethod
    def of(cls, results: Sequence[Result]) -> Self:
        """Runs of one seed, such as copies, count as one."""
        seeds = defaultdict(list)
        for result in results:
            seeds[result.seed].append(result.scores)
        name = results[0].name
        if len(results) > 1:
            name = f"mean of {len(seeds)} seed{'s' * (len(seeds) > 1)}, as {name}"
        return cls(name, results, np.array([np.mean(repeats, 0) for repeats in seeds.values()]))

    @property
    def scores(self) -> np.ndarray:
        return self.by_seed.mean(0)

    @property
    def deviation(self) -> float | None:
        """The standard deviation of the score over the seeds, in percent."""
        return 100 * float(self.by_seed.mean(1).std(ddof=1)) if len(self.by_seed) > 1 else None

    def seen(self) -> list[str]:
        """The values under SEEN_COLUMNS. Seeds share their training videos."""
        found = [result.metrics for result in self.results]
        if unknown := [metrics for metrics in found if metrics["seen_videos"] is None]:
            return seen_cells(unknown[0])
        unseen = [metrics["accuracy_unseen"] for metrics in found]
        return seen_cells(found[0] | {"accuracy_unseen": None if None in unseen else np.mean(unseen)})

    @property
    def datasets(self) -> str:
        return ", ".join(sorted({result.metrics["dataset_ref"] for result in self.results}))


def side_by_side(models: Sequence[Sequence[Result]]) -> str:
    """Each model is the results of its seeds. Single seeds are set against each other only where there is one model."""
    lines: list[Line] = []
    contenders: list[Line] = []
    for model in models:
        singles = [Line.of([result]) for result in model]
        lines += singles if len(model) == 1 else [*singles, Line.of(model)]
        contenders += singles if len(models) == 1 else lines[-1:]
    first, *others = contenders
    results = [result for model in models for result in model]
    videos = [video for video, *_ in results[0].asked]
    several_seeds = any(line.deviation is not None for line in lines)
    any_seen = any(result.metrics["seen_videos"] for result in results)
    several_sets = len({line.datasets for line in lines}) > 1
    difference = "paired difference from the first" + " mean" * (len(first.results) > 1)
    measure, unit, places = (MSE, LARGEST_ERROR / 100, 2) if "mse" in results[0].metrics else ("accuracy", 1, 1)

    def shown(percents: Interval, sign: str = "") -> str:
        return Interval(*(percent * unit for percent in percents)).text(sign, places)

    def cells(line: Line) -> dict[str, str]:
        row = {"run": line.name, measure: shown(interval(line.scores, videos))}
        if several_seeds:
            row["SD over seeds"] = "" if line.deviation is None else f"{line.deviation * unit:.{places}f}"
        row[difference] = shown(paired_interval(line.scores, first.scores, videos), "+") if line in others else ""
        if several_seeds and len(models) > 1:
            row["its SE over seeds"] = _error_over_seeds(line, first, unit, places) if line in others else ""
        if any_seen:
            row |= zip(SEEN_COLUMNS, line.seen(), strict=True)
        if several_sets:
            row["data set"] = line.datasets
        return row

    rows = [cells(line) for line in lines]
    splits = " and ".join(sorted({result.metrics["split"] for result in results}))
    caption = f"{splits}: {len(videos):,} questions; 95% intervals over the {len(set(videos)):,} videos"
    caption += ", for these seeds" * several_seeds
    if chance := results[0].metrics["baselines"].get("chance"):
        caption += f"; chance is {chance:.1f}"
    return f"{caption}\n\n{table(list(rows[0]), [list(row.values()) for row in rows])}"


def _error_over_seeds(one: Line, other: Line, unit: float, places: int) -> str:
    """How far other seeds would move the difference of two means: Welch's standard error."""
    if one.deviation is None or other.deviation is None:
        return "unknown: one seed"
    variance = one.deviation**2 / len(one.by_seed) + other.deviation**2 / len(other.by_seed)
    return f"{np.sqrt(variance) * unit:.{places}f}"
