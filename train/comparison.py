"""`compare`: runs side by side, with intervals, paired differences and the spread over seeds."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from reelqa.cache import FeatureCache
from reelqa.cache.advice import command
from reelqa.common.errors import ReelError

from .answers import run_corpus
from .evaluation import current_scores
from .runs.record import Run
from .runs.seeds import seed_groups
from .scoring.counts import LARGEST_ERROR, squared_error
from .scoring.cross_validation import OutdatedFolds
from .scoring.figures import remarks
from .scoring.report import FrameLoader
from .scoring.scores import UNKNOWN_OVERLAP
from .scoring.side_by_side import Result, side_by_side
from .scoring.task import FOLDS, GREEDY, EvalTask, folder_name, read_metrics, read_results


def compare(
    runs: Sequence[Run | Path | str],
    split: str | None = None,
    *,
    cache: FeatureCache | Path | str | None = None,
    dataset: str | None = None,
    device: str = "auto",
    decoding: str | None = None,
    skip_missing: bool = False,
    frames: FrameLoader | None = None,
) -> str:
    """A table of accuracies, and of each model's difference from the first. A model is the mean of its seeds.

    Predictions that are missing or out of date are made, as by `evaluate`. `decoding` is for the runs that have such.
    """
    opened = _distinct([Run.open(run) for run in runs])
    if decoding and not any(run.head_class.decodings for run in opened):
        raise ReelError("--decoding is for runs that write their answers, and none of these does")
    request = Request(opened, split, FeatureCache(cache), dataset, decoding, skip_missing)
    if split is None and any(map(request.is_cross_validated, opened)):  # the others then answer every question too
        request = replace(request, split=FOLDS)
    sources = {run.folder: request.task_or_stored(run) for run in opened}
    request.require_same_questions(sources)
    results, unchecked = {}, []
    for run in opened:
        source = sources[run.folder]
        if isinstance(source, EvalTask):
            metrics = current_scores(
                source, device=device, skip_missing=skip_missing, model_metrics=False, frames=frames
            )
            source = _result(run, metrics)
        else:
            unchecked.append(f"{source.name}: These are its stored scores, which cannot be made anew here.")
        results[run.folder] = source
    groups = [[results[run.folder] for run in group] for group in seed_groups(opened, decoding)]
    notes = remarks({result.name: result.metrics for result in results.values()}) + sorted(unchecked)
    return "\n\n".join(filter(None, [side_by_side(groups), "\n".join(notes)]))


def _distinct(runs: Sequence[Run]) -> list[Run]:
    """A run that is given twice, by any paths, counts once."""
    by_place: dict[Path, Run] = {}
    for run in runs:
        place = run.folder.resolve()
        by_place[place] = min(run, by_place.get(place, run), key=lambda run: run.folder)
    return list(by_place.values())


def _result(run: Run, metrics: dict[str, Any]) -> Result:
    results = read_results(run.folder / metrics["folder"])
    asked = sorted(results)
    rows = [results[question] for question in asked]
    errors = [squared_error(row["prediction"], row["answer"]) / LARGEST_ERROR for row in rows if "mse" in metrics]
    return Result(
        name=f"{run.folder} ({metrics['decoding']})" if "bleu1" in metrics else str(run.folder),
        seed=run.settings["seed"],
        metrics=metrics,
        asked=asked,
        scores=np.array(errors or [row["correct"] for row in rows], float),
    )


@dataclass(frozen=True)
class Request:
    """Finds the questions that the runs are to be compared on."""

    runs: list[Run]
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

    def task_or_stored(self, run: Run) -> EvalTask | Result:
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

    def _stored(self, run: Run) -> Result | None:
        decoding, model = self._decoding(run), run.model_digest
        lacking_in_format_1 = UNKNOWN_OVERLAP | {"dataset_ref": run.dataset, "model_digest": model}
        splits = [self.split] if self.split else [FOLDS] if run.folds else ["test", "val"]
        for name in (name for split in splits for name in (folder_name(split, decoding), split)):
            if stored := read_metrics(run.folder / name):
                metrics = lacking_in_format_1 | stored
                if metrics["model_digest"] == model and metrics.get("decoding", GREEDY) == (decoding or GREEDY):
                    return _result(run, metrics)
        return None

    def require_same_questions(self, sources: dict[Path, EvalTask | Result]) -> None:
        first, *others = sources.values()
        if all(other.asked == first.asked for other in others):
            return
        about = {
            folder: source.labels() if isinstance(source, EvalTask) else source.metrics
            for folder, source in sources.items()
        }
        sets = "".join(f"\n  {folder}: {found['split']} of {found['dataset_ref']}" for folder, found in about.items())
        shared = [ref for ref in dict.fromkeys(found["dataset_ref"] for found in about.values()) if self._serves(ref)]
        advice = "\n  ".join(["To score them all on one set:", *map(self._command, shared)])
        obstacle = f"No set of theirs in {self.cache.path} has the features that all of them read."
        raise ReelError(f"these runs are scored on different questions:{sets}\n{advice if shared else obstacle}")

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
        words = ["compare", *(str(run.folder) for run in self.runs)]
        words += [str(word) for option, value in options.items() if value for word in (option, value)]
        if self.skip_missing:
            words.append("--skip-missing")
        return command(self.cache.path, *words)
