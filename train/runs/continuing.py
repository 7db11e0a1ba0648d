"""`--from`: which run's weights a new one begins with, and what it must have in common with that one."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from reelqa.cache import FeatureCache, FeatureSpec, Manifest
from reelqa.cache.advice import command, extract_command
from reelqa.cache.naming import told_apart
from reelqa.common.errors import ReelError
from reelqa.common.records import Dataset

from .record import Run


def as_origin(run: Run) -> dict[str, str]:
    return {"folder": str(run.folder.absolute()), "model_digest": run.model_digest}


def origin_of(run: Run, given: Run | None) -> Run | None:
    """The one that an unfinished run began from. It may be `given` in a new place."""
    if not run.began_from:
        return None
    folder = given.folder if given else Path(run.began_from["folder"])
    try:
        origin = given or Run.open(folder)
    except ReelError as error:
        raise ReelError(
            f"{run.folder} began from {folder}, and needs it to resume: give its place as --from"
        ) from error
    if origin.model_digest != run.began_from["model_digest"]:
        raise ReelError(f"{run.folder} began from another run than {folder} is now: give that one's place as --from")
    return origin


def inherited_config(origin: Run, head: str | None, recipe: str | None, given: Mapping[str, Any]) -> Any:
    """The settings before the user's own."""
    config = origin.config
    fixed = [("--head", origin.head, head), ("--recipe", origin.recipe, recipe)]
    asked = config.updated(given)
    fixed += [(name, getattr(config, name), getattr(asked, name)) for name in asked.fixed_by_weights()]
    for name, own, value in fixed:
        if value not in (None, own):
            raise ReelError(f"{origin.folder} has {name} {own}, and --from goes on with the same: leave it out")
    return config.continued(origin.head_class.recipes[origin.recipe])


def inherited_features(
    origin: Run, named: Mapping[str, str], cache: FeatureCache, manifest: Manifest, dataset: Dataset
) -> dict[str, str]:
    """By kind, the id of the set that stands for each of the run's: the same, or one that the same model made."""
    if unread := sorted(named.keys() - origin.specs.keys()):
        raise ReelError(f"{origin.folder} reads no {unread[0]} features: leave them out of --features")
    chosen = {}
    for kind, spec in origin.specs.items():
        held = [found.spec for found in cache.fitting(manifest, named.get(kind, kind), dataset.all_clips)]
        alike = [other for other in held if other.id == spec.id]
        alike = alike or [other for other in held if _can_stand_for(other, spec, is_named=kind in named)]
        if len(alike) > 1:
            choices = "".join(f"\n  {line}" for line in told_apart(alike))
            raise ReelError(
                f"several feature sets of {manifest.name} suit {origin.folder}. Choose with --features ID:{choices}"
            )
        if not alike:
            lack = f"{origin.folder} reads {spec}, and {manifest.name} has no features of that model"
            raise ReelError(f"{lack}{' in --features' * (kind in named)}. {_how_to_get(origin, spec, manifest)}")
        chosen[kind] = alike[0].id
    return chosen


def _can_stand_for(other: FeatureSpec, spec: FeatureSpec, is_named: bool) -> bool:
    """Where neither says what made it, as imported features may not, the user's word counts."""
    if other.dim != spec.dim:
        return False
    if "weights" in other.settings and "weights" in spec.settings:
        return all(other.settings.get(name) == spec.settings.get(name) for name in ("weights", "config"))
    return is_named and "weights" not in other.settings | spec.settings


def _how_to_get(origin: Run, spec: FeatureSpec, manifest: Manifest) -> str:
    if not spec.imported:
        return f"Run `{extract_command(manifest.cache, manifest.name, manifest.root, like=origin.folder)}`."
    if "weights" in spec.settings:
        words = "extract", "--dataset", manifest.name, "--data", manifest.root, "--clip-model", spec.origin
        return f"Run `{command(manifest.cache, *words)}`."
    return "Import features that were made in the same way, and name them with --features ID."
