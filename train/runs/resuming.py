"""Which run `--resume` goes on with, and what the command may change in it."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from reelqa.cache import FeatureCache
from reelqa.cache.advice import command, flags
from reelqa.cache.naming import sets_named
from reelqa.cache.spec import RUN_RECORD
from reelqa.common.errors import ReelError
from reelqa.train.engine.checkpoints import finished_epochs
from reelqa.train.planning import Request

from .record import Run

FREE = ("epochs", "cuda_graphs", "precision")  # until the run has finished


def latest_unfinished(head: str | None) -> Path:
    records = sorted(Path("runs").glob(f"*/{RUN_RECORD}"), key=lambda path: path.parent.stat().st_mtime, reverse=True)
    for record in records:
        run = Run.open(record.parent, finished=False)
        if run.history is None and head in (None, run.head):
            return run.folder
    raise ReelError("there is no unfinished run under runs/ to resume. Name its folder with --out.")


def require_same_task(run: Run, request: Request, cache: FeatureCache) -> None:
    datasets, origin = request.datasets, request.origin
    pairs = (run.head, request.head), (run.recipe, request.recipe)
    clashes = [own for own, asked in pairs if asked not in (None, own)]
    if datasets and [name.partition("@")[0] for name in datasets] != [ref.partition("@")[0] for ref in run.datasets]:
        clashes.append(",".join(run.datasets))
    if request.folds and request.folds != run.folds:
        clashes.append(f"--folds {run.folds}" if run.folds else "no --folds")
    if origin and origin.model_digest != (run.began_from or {}).get("model_digest"):
        clashes.append(f"--from {run.began_from['folder']}" if run.began_from else "no --from")
    own_ids, sets = {spec.id for spec in run.features}, cache.feature_sets()
    meant = ({found.spec.id for found in sets_named(sets, name)} for name in request.features if name not in run.specs)
    if any(map(own_ids.isdisjoint, meant)):
        clashes.append(",".join(spec.id for spec in run.features) or "no features")
    if clashes:
        raise ReelError(f"{run.folder} began with {', '.join(clashes)}, and resumes only with the same")


def resumed_config(run: Run, given: Mapping[str, Any], cache: FeatureCache) -> Any:
    """The run's own settings. What the command repeats must agree with them, unless it is free to change."""
    stored = run.config
    asked = stored.updated(given)
    config = stored.updated({name: value for name, value in given.items() if not asked.is_automatic(name)})
    changed = [name for name in given if getattr(config, name) != getattr(stored, name)]
    if clashes := [f"{name}={getattr(stored, name)}" for name in changed if name not in FREE]:
        raise ReelError(f"{run.folder} began with {', '.join(clashes)}, and resumes only with the same")
    if changed and run.history is not None:
        raise ReelError(
            f"{run.folder} has finished and keeps no checkpoint, so its {' and '.join(changed)} cannot change. "
            f"Train a new run with `{_command(run, config, cache)}`"
        )
    if config.epochs < (done := finished_epochs(run.folder)):
        raise ReelError(f"{run.folder} has done {done} epochs already: give --epochs {done} or more")
    return config


def _command(run: Run, config: Any, cache: FeatureCache) -> str:
    """What trains a new run like this one, with these settings."""
    origin, features = run.began_from and run.began_from["folder"], ",".join(spec.id for spec in run.features)
    words = flags({"--head": run.head, "--recipe": run.recipe, "--dataset": ",".join(run.datasets)})
    words += flags({"--from": origin, "--folds": run.folds, "--features": features})
    usual = run.head_class.recipes[run.recipe]
    for name, value in asdict(config).items():
        is_needed = value != getattr(usual, name) or name in config.adaptive
        if is_needed and name not in (*config.unused(), *config.derived):
            words += ["--set", f"{name}={value}"]
    return command(cache.path, "train", *words, *flags({"--skip-missing": run.skip_missing}))
