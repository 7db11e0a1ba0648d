"""`train --seed A,B --sweep KEY=A,B`: a grid of runs, which resumes, and whose best setting is chosen on val."""

import itertools
import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from reelqa.cache import FeatureCache
from reelqa.common.errors import ReelError
from reelqa.common.files import json_digest
from reelqa.common.progress import note
from reelqa.common.ranks import current_rank
from reelqa.common.table import as_markdown, table

from .engine.loop import Diverged, best_epoch
from .heads import HEADS
from .heads.config import LoopConfig
from .heads.reuse import reusing_frozen_outputs
from .parallel import joined, on_first
from .planning import Plan, Request, make_request, plan_run
from .runs.labels import cell
from .runs.plugin_head import source_digest
from .runs.record import Run
from .runs.sweep_folder import announce, claim, folder_name, withdraw_unused
from .training import train

MAX_RUNS = 1000


@dataclass(frozen=True, kw_only=True)
class Setting:
    """What is kept of one point's plan, which itself holds the whole data set."""

    values: dict[str, Any]  # as parsed, so that 1e-4 and 0.0001 find the same runs
    request: Request
    label: str
    record: dict[str, Any]
    val_digest: str
    measure: object  # of an answer on val; None where all heads' agree


@dataclass(frozen=True)
class Trial:
    """One point of the grid."""

    settings: dict[str, Any]  # those that are swept
    runs: list[Run]  # one for each seed that finished
    diverged: list[Path]  # the folders of the others

    @property
    def scores(self) -> list[float]:
        """Each seed's on val, at the epoch that it kept."""
        return [best_epoch(run.history or [])["val"] for run in self.runs]

    @property
    def val(self) -> float:
        """The mean. A setting that diverged with any seed is never chosen."""
        return -math.inf if self.diverged else fmean(self.scores)


@dataclass(frozen=True)
class Sweep:
    """Printed, it is a table of the scores on val."""

    folder: Path
    trials: list[Trial]

    @property
    def chosen(self) -> Trial:
        """The best on val, and of equals the first."""
        return max(self.trials, key=lambda trial: trial.val)

    @property
    def runs(self) -> list[Run]:
        return [run for trial in self.trials for run in trial.runs]

    def __str__(self) -> str:
        has_seeds = len(self.chosen.runs) > 1
        rows = [
            [as_markdown(cell(value)) for value in trial.settings.values()]
            + ["diverged" if trial.diverged else f"{trial.val:.2f}"]
            + [f"{stdev(trial.scores):.2f}" if len(trial.runs) > 1 else ""] * has_seeds
            + ["chosen" * (trial is self.chosen)]
            for trial in self.trials
        ]
        place = "folds" if self.runs[0].folds else "val"
        header = [*self.chosen.settings, f"score on {place}", *["SD over seeds"] * has_seeds, ""]
        caveat = "\nThe folds both chose the setting and score it, so its score is optimistic." * (place == "folds")
        return table(header, rows) + caveat


def sweep(
    head: str | None = None,
    dataset: str | Sequence[str] | None = None,
    out: Path | str | None = None,
    *,
    grid: Mapping[str, Sequence[Any]] | None = None,
    seeds: Sequence[int | str] = (),
    cache: FeatureCache | Path | str | None = None,
    device: str = "auto",
    tensorboard: bool = False,
    **options: Any,
) -> Sweep:
    """Train each combination of the grid's values with each seed. The other arguments are those of `train`.

    The grid's keys are settings, `features`, `head` or `recipe`. Finished runs are kept, so calling it again resumes.
    """
    values, store = dict(grid or {}), FeatureCache(cache)
    if seeds and "seed" in values:
        raise ReelError("the seeds are given twice: leave seed out of --sweep")
    base = make_request(store, head=head, dataset=dataset, **options)
    numbers = _seeds(values.pop("seed", seeds) or [base.given.get("seed", 0)])
    points = _points(values, len(numbers))
    with joined(device), reusing_frozen_outputs(), ExitStack() as stack:
        settings = [_planned(point, _at(point, base), store) for point in points]  # before any is trained in vain
        _require_comparable(settings)
        records = {folder_name(setting.values): setting.record for setting in settings}
        folder = on_first(lambda: claim(Path(out) if out else None, settings[0].label, records))
        if current_rank().number == 0:
            stack.callback(withdraw_unused, folder, records)

        trials = [Trial(setting.values, [], []) for setting in settings]
        jobs = itertools.product(numbers, zip(trials, settings, strict=True))
        for number, (seed, (trial, setting)) in enumerate(jobs, 1):
            on_first(partial(note, f"Run {number} of {len(numbers) * len(trials)}"))
            request, place = setting.request, folder / folder_name(setting.values) / f"seed-{seed}"
            arguments: dict[str, Any] = options | {"recipe": request.recipe, "features": request.features}
            arguments |= {"settings": {**request.given, "seed": seed}, "device": device, "tensorboard": tensorboard}
            renew_claim = partial(announce, place.parent, setting.record)  # a job that failed may have withdrawn it
            on_first(renew_claim)
            try:
                trial.runs.append(train(request.head, dataset, place, cache=store, resume=True, **arguments))
            except Diverged:
                on_first(partial(note, f"The loss of {place} is not finite. The other runs go on."))
                trial.diverged.append(place)
            on_first(renew_claim)
    if all(trial.diverged for trial in trials):
        raise Diverged(f"every setting in {folder} diverged with some seed. Try a lower learning_rate.")
    return Sweep(folder, trials)


def _seeds(given: Sequence[Any]) -> list[int]:
    seeds = [LoopConfig().updated({"seed": seed}).seed for seed in given]
    if len(set(seeds)) < len(seeds):
        raise ReelError(f"a seed is given twice in {', '.join(map(str, seeds))}")
    return seeds


def _points(grid: Mapping[str, Sequence[Any]], seeds: int) -> list[dict[str, Any]]:
    for name, values in grid.items():
        if isinstance(values, str) or not values:
            raise ReelError(f"--sweep {name} needs a list of values")
    combinations = list(itertools.islice(itertools.product(*grid.values()), MAX_RUNS + 1))
    if len(combinations) * seeds > MAX_RUNS:
        raise ReelError(f"this grid has more than {MAX_RUNS:,} runs, which is the limit")
    return [dict(zip(grid, combination, strict=True)) for combination in combinations]


def _at(point: Mapping[str, Any], base: Request) -> Request:
    settings = dict(point)
    choices = {name: settings.pop(name) for name in ("head", "recipe", "features") if name in settings}
    if twice := [name for name in choices if getattr(base, name)]:
        raise ReelError(f"--{twice[0]} and --sweep {twice[0]} are both given: leave one out")
    if isinstance(features := choices.get("features"), str):
        choices["features"] = [name.strip() for name in features.split(",")]
    return replace(base, **choices, given={**base.given, **settings})


def _planned(point: Mapping[str, Any], request: Request, cache: FeatureCache) -> Setting:
    plan = plan_run(request, cache)
    val = [question for part in plan.data.parts for question in part.val or part.train]  # folds have no val
    has_phrases = any(" " in answer for question in val if question.form == "open" for answer in question.answers)
    return Setting(
        values={name: getattr(plan.config, name, value) for name, value in point.items()},
        request=request,
        label=plan.label,
        record=_record(plan, request),
        val_digest=json_digest(val),
        measure=HEADS[plan.head].answer_score if has_phrases else None,
    )


def _record(plan: Plan, request: Request) -> dict[str, Any]:
    """All that makes a run what it is, but for its seed and what suits it to a machine."""
    settings = asdict(plan.config)
    return {name: value for name, value in settings.items() if name not in ("seed", "cuda_graphs")} | {
        "--head": plan.head,
        "the head's code": source_digest(plan.head),
        "--recipe": plan.recipe,
        "--features": sorted(spec.id for spec in plan.data.videos.specs.values()),
        "--folds": request.folds,
        "--from": request.origin and request.origin.model_digest,
        "questions or videos": plan.data.content_digest(),
    }


def _require_comparable(settings: Sequence[Setting]) -> None:
    if len({json_digest(setting.record) for setting in settings}) < len(settings):
        keys = ", ".join(settings[0].values)
        raise ReelError(f"two of the values in --sweep {keys} give the same run: leave one out")
    if len({setting.val_digest for setting in settings}) > 1:
        raise ReelError("these features cover different val videos, so their scores cannot choose: extract the rest")
    if len({setting.measure for setting in settings}) > 1:
        raise ReelError("these heads score val by different measures: sweep each, and use `reelqa compare --split val`")
