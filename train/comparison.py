"""`compare`: runs side by side, with intervals, paired differences and the spread over seeds."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from reelqa.cache import FeatureCache
from reelqa.cache.advice import command, flags
from reelqa.common.errors import ReelError
from reelqa.common.files import write_bytes
from reelqa.common.progress import note

from .answer_files import writer_for
from .answers import run_corpus
from .evaluation import current_scores
from .heads.reuse import reusing_frozen_outputs
from .listing import folders_below
from .other_systems import require_current
from .runs.folder import is_run
from .runs.labels import Label, labels_of
from .runs.record import Run
from .runs.seeds import seed_groups
from .scoring.comparison_table import Comparison, require_two
from .scoring.cross_validation import OutdatedFolds
from .scoring.figures import measure_of, remarks
from .scoring.report import FrameLoader
from .scoring.scores import UNKNOWN_OVERLAP
from .scoring.side_by_side import Result, side_by_side
from .scoring.task import (
    FOLDS,
    GREEDY,
    Asked,
    EvalTask,
    folder_name,
    read_metrics,
    read_results,
    read_system_metrics,
    usual_splits,
)


@dataclass(frozen=True)
class Stored:
    """Scores as they lie in a folder."""

    metrics: dict[str, Any]
    lines: dict[Asked, dict[str, Any]]

    @property
    def asked(self) -> list[Asked]:
        return list(self.lines)


@reusing_frozen_outputs()
def compare(
    runs: Sequence[Run | Path | str] | Path | str,
    split: str | None = None,
    *,
    cache: FeatureCache | Path | str | None = None,
    dataset: str | None = None,
    device: str = "auto",
    decoding: str | None = None,
    skip_missing: bool = False,
    frames: FrameLoader | None = None,
    diff: Path | str | None = None,
) -> Comparison:
    """Each model's score, and its difference from the first. A model is the mean of its seeds.

    `runs` may also be folders that `score` wrote, or that hold runs. Predictions that are missing or out of date are
    made, as by `evaluate`. `decoding` is for the runs that have such. `diff` is a file for `disagreements()`.
    """
    folders = _folders([runs] if isinstance(runs, str | Path) else runs)
    if diff:
        require_two(len(folders))
        write_diff = writer_for(Path(diff), None)
    systems = {f: Stored(metrics, read_results(f)) for f in folders if (metrics := read_system_metrics(f))}
    for folder, system in systems.items():
        require_current(folder, system.metrics)
    opened = [Run.open(folder) for folder in folders if folder not in systems]
    if decoding and not any(run.head_class.decodings for run in opened):
        raise ReelError("--decoding is for runs that write their answers, and none of these does")
    split = _split_of(systems, split, dataset)
    shared = SharedQuestions(opened, systems, split, FeatureCache(cache), dataset, decoding, skip_missing)
    if split is None and any(map(shared.is_cross_validated, opened)):  # the others then answer every question too
        shared = replace(shared, split=FOLDS)
    sources = {run.folder: shared.task_or_stored(run) for run in opened} | systems  # a run's names come first
    shared.require_same_questions(sources)

    stored, unchecked = dict(systems), []
    for run in opened:
        if isinstance(source := sources[run.folder], EvalTask):
            options: dict[str, Any] = {"device": device, "skip_missing": skip_missing, "frames": frames}
            stored[run.folder] = _read(run, current_scores(source, model_metrics=False, **options))
        else:
            stored[run.folder] = source
            unchecked.append(run.folder)
    comparison = _comparison({folder: stored[folder] for folder in folders}, opened, decoding, unchecked)
    if diff:
        write_bytes(Path(diff), write_diff(parted := comparison.disagreements()))
        note(f"Wrote {len(parted):,} questions to {diff}, where 1 is {folders[0]} and 2 is {folders[1]}.")
    return comparison


def _folders(given: Sequence[Run | Path | str]) -> list[Path]:
    """Of runs and other systems. One that is given twice, by any paths, counts once."""
    by_place: dict[Path, Path] = {}
    for top in map(Path, given):
        below = [] if is_run(top) else folders_below(top)
        for folder in list(filter(_is_finished, below)) or [top]:  # opening `top` will say what it lacks
            place = folder.resolve()
            by_place[place] = min(folder, by_place.get(place, folder))
    if not by_place:
        raise ReelError("there are no runs to compare")
    return list(by_place.values())


def _is_finished(folder: Path) -> bool:
    if is_run(folder) and Run.open(folder, finished=False).history is None:
        note(f"Passing over {folder}, which has not finished training.")
        return False
    return True


def _split_of(systems: dict[Path, Stored], split: str | None, dataset: str | None) -> str | None:
    """Another system's scores cannot be made anew, so by default theirs is the split."""
    for folder, system in systems.items():
        metrics = system.metrics
        is_of_set = not dataset or dataset.partition("@")[0] == metrics["dataset"]
        if split not in (None, metrics["split"]) or not is_of_set:
            raise ReelError(f"{folder} has scores only for {metrics['split']} of {metrics['dataset']}")
        split = metrics["split"]
    return split


def _read(run: Run, metrics: dict[str, Any]) -> Stored:
    return Stored(metrics, read_results(run.folder / metrics["folder"]))


def _comparison(stored: dict[Path, Stored], runs: list[Run], decoding: str | None, unchecked: list[Path]) -> Comparison:
    labels = dict(zip((run.folder for run in runs), labels_of(runs, decoding), strict=True))
    blank: Label = dict.fromkeys(next(iter(labels.values()), {}))
    seeds = {run.folder: run.settings["seed"] for run in runs}
    order = [asked[1:] for asked in next(iter(stored.values())).asked]

    def result(folder: Path) -> Result:
        lines = {asked[1:]: line for asked, line in stored[folder].lines.items()}
        return Result(
            folder=str(folder),
            seed=seeds.get(folder),
            label={name: value for name, value in labels.get(folder, blank).items() if name != "seed"},
            metrics=stored[folder].metrics,
            predictions=[lines[question] for question in order],
        )

    results = {folder: result(folder) for folder in stored}
    groups = [[run.folder for run in group] for group in seed_groups(runs, decoding)]
    groups += [[folder] for folder in stored if folder not in seeds]
    groups.sort(key=lambda group: min(map(list(stored).index, group)))
    names = [_name(group, list(stored)) + results[group[0]].remark for group in groups]
    notes = remarks({result.name: result.metrics for result in results.values()})
    notes += sorted(
        f"{results[f].name}: These are its stored scores, which cannot be made anew here." for f in unchecked
    )
    metrics = results[groups[0][0]].metrics
    return Comparison(
        split=" and ".join(sorted({result.metrics["split"] for result in results.values()})),
        measure=measure_of(metrics),
        questions=metrics["questions"],
        videos=metrics["videos"],
        chance=metrics["baselines"].get("chance"),
        rows=side_by_side([[results[folder] for folder in group] for group in groups], names),
        notes=notes,
        results=list(results.values()),
    )


def _name(group: Sequence[Path], everything: Sequence[Path]) -> str:
    """The folder that holds a model's seeds and none of the others, as in a sweep, or else all of their names."""
    parent = group[0].parent
    if len(group) > 1 and parent.name and {f for f in everything if f.is_relative_to(parent)} == set(group):
        return str(parent)
    return ", ".join(map(str, group))


def _are_alike(one: EvalTask | Stored, other: EvalTask | Stored, by_names: bool) -> bool:
    """A set that was read without its videos may call them otherwise. Then each name must stand for one other."""
    if by_names:
        return sorted(one.asked) == sorted(other.asked)
    own, theirs = ({asked[1:]: asked[0] for asked in source.asked} for source in (one, other))
    if own.keys() != theirs.keys():
        return False
    pairs = {(video, theirs[question]) for question, video in own.items()}
    return len(pairs) == len(set(own.values())) == len(set(theirs.values()))


@dataclass(frozen=True)
class SharedQuestions:
    """Finds the questions that the runs are to be compared on."""

    runs: list[Run]
    systems: dict[Path, Stored]
    split: str | None
    cache: FeatureCache
    dataset: str | None
    decoding: str | None
    skip_missing: bool

    def task(self, run: Run, dataset: str | None) -> EvalTask:
        return EvalTask.of(run, run_corpus(run, self.cache, dataset), self.split, self._decoding(run))

    def is_cross_validated(self, run: Run) -> bool:
        if not run.folds:
            return False
        source = self.task_or_stored(run)
        return (source.split if isinstance(source, EvalTask) else source.metrics["split"]) == FOLDS

    def task_or_stored(self, run: Run) -> EvalTask | Stored:
        """Runs that were copied from another machine can be compared without their cache, and a colleague's too."""
        try:
            task = self.task(run, self.dataset)
        except ReelError as error:
            if self.dataset or isinstance(error, OutdatedFolds) or not (stored := self._stored(run)):
                raise
            return stored
        if os.access(run.folder, os.W_OK) or self.dataset or task.is_answered_by(task.stored_metrics() or {}):
            return task
        return self._stored(run) or task

    def _decoding(self, run: Run) -> str | None:
        return run.decoding(self.decoding if run.head_class.decodings else None)

    def _stored(self, run: Run) -> Stored | None:
        decoding, model = self._decoding(run), run.model_digest
        lacking_in_format_1 = UNKNOWN_OVERLAP | {"dataset_ref": run.dataset, "model_digest": model}
        splits = [self.split] if self.split else usual_splits(run)
        for name in (name for split in splits for name in (folder_name(split, decoding), split)):
            if stored := read_metrics(run.folder / name):
                metrics = lacking_in_format_1 | stored
                if metrics["model_digest"] == model and metrics.get("decoding", GREEDY) == (decoding or GREEDY):
                    return _read(run, metrics)
        return None

    def require_same_questions(self, sources: Mapping[Path, EvalTask | Stored]) -> None:
        first = next(iter(sources.values()))
        if all(_are_alike(first, other, by_names=folder not in self.systems) for folder, other in sources.items()):
            return
        about = {
            folder: source.labels() if isinstance(source, EvalTask) else source.metrics
            for folder, source in sources.items()
        }
        sets = "".join(f"\n  {folder}: {found['split']} of {found['dataset_ref']}" for folder, found in about.items())
        if self.systems:
            remedy = "Give `reelqa score` the runs' own --data and --split, or the runs the other's --dataset."
            raise ReelError(f"these are scored on different questions or answers:{sets}\n{remedy}")
        serving = [ref for ref in dict.fromkeys(found["dataset_ref"] for found in about.values()) if self._serves(ref)]
        advice = "\n  ".join(["To score them all on one set:", *map(self._command, serving)])
        obstacle = f"No set of theirs in {self.cache.path} has the features that all of them read."
        raise ReelError(f"these runs are scored on different questions:{sets}\n{advice if serving else obstacle}")

    def _serves(self, dataset: str) -> bool:
        """Whether every run can be scored on a data set."""
        try:
            tasks = [self.task(run, dataset) for run in self.runs]
        except ReelError:
            return False
        for task in tasks:
            enough = any if self.skip_missing or task.run.skip_missing else all
            if not enough(map(task.corpus.has_features, task.questions)):
                return False
        return True

    def _command(self, dataset: str) -> str:
        options = {"--dataset": dataset, "--split": self.split, "--decoding": self.decoding}
        words = flags({**options, "--skip-missing": self.skip_missing})
        return command(self.cache.path, "compare", *(run.folder for run in self.runs), *words)
