"""From each run's results to the rows of a comparison: one for each model, which is the mean of its seeds."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from reelqa.common.grouping import grouped
from reelqa.train.runs.labels import Label

from .bootstrap import Interval, interval, paired_interval
from .counts import LARGEST_ERROR, squared_error
from .figures import TEXT_METRICS


@dataclass(frozen=True, kw_only=True, eq=False)
class Result:
    """One run's predictions, or another system's."""

    folder: str
    seed: int | None
    label: Label
    metrics: dict[str, Any]
    predictions: Sequence[dict[str, Any]]  # the lines of predictions.jsonl, in one order for all that are compared

    @property
    def name(self) -> str:
        return self.folder + self.remark

    @property
    def remark(self) -> str:
        return f" ({self.metrics['decoding']})" if {"bleu1", "decoding"} <= self.metrics.keys() else ""

    @cached_property
    def scores(self) -> np.ndarray:
        """[questions] from 0 to 1: whether each is right or, for counts, its share of the largest error."""
        if "mse" in self.metrics:
            errors = [squared_error(row["prediction"], row["answer"]) for row in self.predictions]
            return np.array(errors) / LARGEST_ERROR
        return np.array([row["correct"] for row in self.predictions], float)


@dataclass(frozen=True, kw_only=True)
class ModelScores:
    """Scores are in percent, or in squared counts. Their intervals hold the seeds fixed."""

    name: str
    runs: list[str]  # their folders
    settings: Label  # those in which the rows differ
    by_seed: dict[int | None, float]  # another system has no seed
    score: Interval
    deviation: float | None  # the standard deviation over the seeds
    difference: Interval | None  # from the first row, paired
    difference_error: float | None  # how far other seeds would move it: Welch's standard error
    is_as_first: bool  # right and wrong on the very same questions
    text_scores: dict[str, float]  # those of TEXT_METRICS that all rows have, as means over the seeds
    unanswered: int  # questions without features or without a prediction, which count as wrong
    seen_videos: int | None
    accuracy_unseen: float | None
    dataset: str


@dataclass(frozen=True, eq=False)
class Model:
    results: Sequence[Result]

    @cached_property
    def by_seed(self) -> dict[int | None, np.ndarray]:
        """Runs of one seed, such as copies, count as one."""
        repeats = grouped((result.seed, result.scores) for result in self.results)
        return {seed: np.mean(scores, 0) for seed, scores in repeats.items()}

    @cached_property
    def scores(self) -> np.ndarray:
        return np.mean(list(self.by_seed.values()), 0)

    @property
    def deviation(self) -> float | None:
        means = [scores.mean() for scores in self.by_seed.values()]
        return float(np.std(means, ddof=1)) if len(means) > 1 else None

    def error_of_difference(self, other: Model) -> float | None:
        if self.deviation is None or other.deviation is None:
            return None
        return float(np.sqrt(self.deviation**2 / len(self.by_seed) + other.deviation**2 / len(other.by_seed)))

    def mean_of(self, metric: str) -> Any:
        values = list({result.seed: result.metrics[metric] for result in self.results}.values())
        return None if None in values else float(np.mean(values))


def side_by_side(groups: Sequence[Sequence[Result]], names: Sequence[str]) -> list[ModelScores]:
    """Each group is a model's seeds. Where there is only one, its seeds are set against each other, above its mean."""
    models = contenders = [Model(group) for group in groups]
    if is_one_model := len(groups) == 1 and len(groups[0]) > 1:
        contenders = [Model([result]) for result in groups[0]]
        models, names = [*contenders, *models], [*(result.name for result in groups[0]), "mean"]
    first, *others = contenders
    videos = [row["video"] for row in groups[0][0].predictions]
    unit = LARGEST_ERROR if "mse" in groups[0][0].metrics else 100
    text_metrics = [name for name in TEXT_METRICS if all(name in own.metrics for group in groups for own in group)]

    def scaled(percents: Interval) -> Interval:
        return Interval(*(percent * unit / 100 for percent in percents))

    def row(model: Model, name: str) -> ModelScores:
        error = model.error_of_difference(first) if model in others else None
        seen, label = model.mean_of("seen_videos"), model.results[0].label
        seed = {"seed": model.results[0].seed if model in contenders else None} if is_one_model else {}
        return ModelScores(
            name=name,
            runs=[result.folder for result in model.results],
            settings=label | seed,
            by_seed={seed: unit * float(scores.mean()) for seed, scores in model.by_seed.items()},
            score=scaled(interval(model.scores, videos)),
            deviation=None if model.deviation is None else unit * model.deviation,
            difference=scaled(paired_interval(model.scores, first.scores, videos)) if model in others else None,
            difference_error=None if error is None else unit * error,
            is_as_first=model in others and np.array_equal(model.scores, first.scores),
            text_scores={name: model.mean_of(name) for name in text_metrics},
            unanswered=max(sum(row["prediction"] is None for row in own.predictions) for own in model.results),
            seen_videos=None if seen is None else round(seen),
            accuracy_unseen=model.mean_of("accuracy_unseen"),
            dataset=", ".join(sorted({result.metrics["dataset_ref"] for result in model.results})),
        )

    return list(map(row, models, names, strict=True))
