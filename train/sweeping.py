"""`train --seed A,B --sweep KEY=A,B`: a grid of runs, which resumes, and whose best setting is chosen on val."""

import itertools
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from typing import Any
from urllib.parse import quote

from reelqa.cache import FeatureCache
from reelqa.common.errors import ReelError, first_few
from reelqa.common.files import json_digest, read_json
from reelqa.common.progress import note
from reelqa.common.ranks import current_rank
from reelqa.common.table import as_markdown, table

from .engine.loop import Diverged, best_epoch
from .heads import HEADS
from .heads.reuse import reusing_frozen_outputs
from .listing import is_run
from .parallel import joined, on_first
from .planning import Plan, Request, make_request, plan_run
from .runs.labels import cell
from .runs.plugin_head import source_digest
from .runs.record import Run
from .training import train

PLAN = "plan.json"  # beside a setting's runs: what they were asked to be
MAX_RUNS = 1000
LONGEST_NAME = 120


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
    seeds = values.pop("seed", seeds) or [base.given.get("seed", 0)]
    points = _points(values, len(seeds))
    requests = [_at(point, base) for point in points]
    with joined(device), reusing_frozen_outputs(), ExitStack() as stack:
        plans = [plan_run(request, store) for request in requests]  # before any is trained in vain
        seeds = [plans[0].config.updated({"seed": seed}).seed for seed in seeds]
        if len(set(seeds)) < len(seeds):
            raise ReelError(f"a seed is given twice in {', '.join(map(str, seeds))}")
        points = [_as_parsed(point, plan) for point, plan in zip(points, plans, strict=True)]
        records = {_folder_name(point): _record(plan, base) for point, plan in zip(points, plans, strict=True)}
        _require_comparable(points, plans, records)
        label = plans[0].label
        del plans  # each holds the data set
        folder = on_first(lambda: _claim(Path(out) if out else None, label, records))
        if current_rank().number == 0:
            stack.callback(_withdraw_unused, folder, records)

        trials = [Trial(point, [], []) for point in points]
        jobs = itertools.product(seeds, zip(trials, requests, records, strict=True))
        for number, (seed, (trial, request, name)) in enumerate(jobs, 1):
            on_first(partial(note, f"Run {number} of {len(seeds) * len(trials)}"))
            announce = partial(_announce, folder / name, records[name])  # a job that failed may have withdrawn it
            on_first(announce)
            arguments = options | {"recipe": request.recipe, "features": request.features}
            arguments |= {"settings": {**request.given, "seed": seed}, "device": device, "tensorboard": tensorboard}
            place = folder / name / f"seed-{seed}"
            try:
                trial.runs.append(train(request.head, dataset, place, cache=store, resume=True, **arguments))
            except Diverged:
                on_first(partial(note, f"The loss of {place} is not finite. The other runs go on."))
                trial.diverged.append(place)
            on_first(announce)
    if all(trial.diverged for trial in trials):
        raise Diverged(f"every setting in {folder} diverged with some seed. Try a lower learning_rate.")
    return Sweep(folder, trials)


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


def _as_parsed(point: Mapping[str, Any], plan: Plan) -> dict[str, Any]:
    """So that 1e-4 and 0.0001 find the same runs."""
    return {name: getattr(plan.config, name, value) for name, value in point.items()}


def _folder_name(point: Mapping[str, Any]) -> str:
    """Empty where only the seed varies. It does not depend on the order of the keys."""
    pairs = sorted((name, cell(value)) for name, value in point.items())
    name = ",".join(f"{key}={quote(value.replace('/', '--'), safe=',+')}" for key, value in pairs)
    return name if len(name) <= LONGEST_NAME else f"{name[:LONGEST_NAME]}-{json_digest(pairs)[:8]}"


def _record(plan: Plan, request: Request) -> dict[str, Any]:
    """All that makes a run what it is, but for its seed and what suits it to a machine."""
    settings = asdict(plan.config)
    return {name: value for name, value in settings.items() if name not in ("seed", "cuda_graphs")} | {
        "--head": plan.head,
        "the head's code": None if HEADS.is_built_in(plan.head) else source_digest(HEADS[plan.head]),
        "--recipe": plan.recipe,
        "--features": sorted(spec.id for spec in plan.data.videos.specs.values()),
        "--folds": request.folds,
        "--from": request.origin and request.origin.model_digest,
        "questions or videos": plan.data.content_digest(),
    }


def _require_comparable(points: Sequence[Mapping[str, Any]], plans: Sequence[Plan], records: Mapping[str, Any]) -> None:
    if len(set(map(json_digest, records.values()))) < len(points):
        raise ReelError(f"two of the values in --sweep {', '.join(points[0])} give the same run: leave one out")
    val = [[q for part in plan.data.parts for q in part.val or part.train] for plan in plans]  # folds have no val
    if any(questions != val[0] for questions in val):
        raise ReelError("these features cover different val videos, so their scores cannot choose: extract the rest")
    has_phrases = any(" " in answer for question in val[0] if question.form == "open" for answer in question.answers)
    if has_phrases and len({HEADS[plan.head].answer_score for plan in plans}) > 1:
        raise ReelError("these heads score val by different measures: sweep each, and use `reelqa compare --split val`")


def _claim(out: Path | None, label: str, records: Mapping[str, dict[str, Any]]) -> Path:
    """`out`, or the first folder under runs/ that is new or holds a part of this sweep."""
    folder = out or _usual_folder(label, records)
    if obstacle := _obstacle(folder, records):
        raise ReelError(f"{obstacle}: choose another --out")
    for name, record in records.items():
        _announce(folder / name, record)
    return folder


def _usual_folder(label: str, records: Mapping[str, dict[str, Any]]) -> Path:
    for number in itertools.count(1):
        folder = Path("runs", f"{label}-sweep-{number}")
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
        if any((folder / name / PLAN).exists() for name in records) and not _obstacle(folder, records):
            break
    return folder


def _obstacle(folder: Path, records: Mapping[str, dict[str, Any]]) -> str | None:
    """What another command has trained here, or is about to, must be what this one asks for."""
    if is_run(folder) or folder.is_file():
        return f"{folder} is in use, and a sweep needs a folder for several runs"
    for name, record in records.items():
        place = folder / name
        if not (place / PLAN).exists() and any(map(is_run, place.glob("seed-*"))):
            return f"{place} has runs that no sweep made"
        earlier = read_json(place / PLAN) if (place / PLAN).exists() else record
        if differing := [key for key in record if earlier.get(key, record[key]) != record[key]]:
            return f"the runs in {place} differ from this command's in {first_few(differing)}"
    return None


def _announce(place: Path, record: dict[str, Any]) -> None:
    """Of two jobs that come at once, only one writes its plan."""
    place.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError), open(place / PLAN, "x") as file:
        file.write(json.dumps(record, indent=1))
    if obstacle := _obstacle(place, {"": record}):
        raise ReelError(f"{obstacle}: choose another --out")


def _withdraw_unused(folder: Path, names: Iterable[str]) -> None:
    """A sweep that failed to begin leaves its folder free for the mended command."""
    for place in (folder / name for name in names):
        with suppress(OSError):
            if not any(place.glob("seed-*")):  # not even one that another job has only just begun
                (place / PLAN).unlink()
                place.rmdir()
    with suppress(OSError):
        folder.rmdir()
