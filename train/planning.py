"""Settling a new run's settings and data, and refusing what cannot work, before any model is loaded."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from reelqa.cache import FeatureCache, Manifest
from reelqa.cache.naming import sets_named
from reelqa.cache.spec import KIND_NAME
from reelqa.common.errors import ReelError

from .data.corpus import Corpus
from .heads import HEADS


def plan_run(
    head: str,
    recipe: str,
    given: Mapping[str, Any],
    cache: FeatureCache,
    dataset_name: str | None,
    features: Sequence[str],
    skip_missing: bool,
) -> tuple[Any, Corpus]:
    head_class = HEADS.find(head)
    if recipe not in head_class.recipes:
        raise ReelError(f"the head {head} has no recipe {recipe!r}: it has {', '.join(head_class.recipes)}")
    usual = head_class.recipes[recipe]
    usual.updated(asdict(usual))  # a plug-in's setting that could not be read back would lose the run
    config = usual.updated(given)

    manifest = cache.manifest(dataset_name)
    dataset = manifest.dataset()
    named = names_by_kind(features, cache, manifest)
    cached = [found.spec for found in cache.fitting(manifest, None, dataset.clips)]
    config, kinds = head_class.choose_inputs(config.for_dataset(dataset, given), dataset, cached, list(named), given)
    refuse_unused(config.unused(), config, usual, given)

    corpus = Corpus(cache, manifest, dataset, [named.get(kind, kind) for kind in kinds])
    require_questions(corpus, skip_missing)
    _require_frames(config.frames, corpus)
    videos = config.visible(corpus.videos)
    config = head_class.sized(config, corpus.usable("train"), videos, given)
    for name in config.derived:  # it may be repeated, as by one who trains again with a run's settings
        if name in given and given[name] not in (getattr(usual, name), getattr(config, name)):
            raise ReelError(
                f"{name} follows from the features, and is {getattr(config, name)} here: leave it out. "
                "For fewer rows, give --set frames=N."
            )
    return config, corpus


def names_by_kind(features: Sequence[str], cache: FeatureCache, manifest: Manifest) -> dict[str, str]:
    """Each of `features` is a kind, or a feature set's id or model."""
    named = {_kind_of(name, cache, manifest): name for name in features}
    if len(named) < len(features):
        raise ReelError(f"--features {','.join(features)} names two feature sets of one kind")
    return named


def _kind_of(name: str, cache: FeatureCache, manifest: Manifest) -> str:
    kinds = {found.spec.kind for found in sets_named(cache.feature_sets(), name)}
    if len(kinds) == 1:
        return kinds.pop()
    if not kinds and re.fullmatch(KIND_NAME, name):
        return name  # which is not extracted yet; the head may have more to say about it
    return cache.select(manifest, name).spec.kind


def refuse_unused(reasons: Mapping[str, str], config: Any, usual: Any, given: Mapping[str, Any]) -> None:
    """Repeating the recipe's own value asks for nothing, and neither does switching off a part that is not there."""
    for name in given:
        value = getattr(config, name)
        is_off = value is False or (name.endswith("dropout") and value == 0)
        if name in reasons and value != getattr(usual, name) and not is_off:
            raise ReelError(f"{name}={value} would have no effect {reasons[name]}: leave it out")


def require_questions(corpus: Corpus, skip_missing: bool) -> None:
    dataset = corpus.dataset
    if not skip_missing:
        corpus.require_features(dataset.questions)
    for split in ("train", "val"):
        if not corpus.usable(split):
            lack = "with features" if corpus.labelled(split) else f"with answers in {dataset.root}"
            raise ReelError(f"{dataset.name} has no {split} questions {lack}. See `reelqa data check`.")


def _require_frames(frames: int, corpus: Corpus) -> None:
    """A run that claimed more frames than it saw would be a wrong row in an ablation."""
    videos = corpus.videos
    if not frames:
        return
    if not videos.frame_kinds:
        raise ReelError(f"frames={frames} would have no effect without features of whole frames: leave it out")
    held = {kind: max(videos.lengths(kind, corpus.usable("train"))) for kind in videos.frame_kinds}
    longest = max(held, key=held.__getitem__)
    if frames > held[longest]:
        spec = videos.specs[longest]
        more = f", or first extract with --frames {frames}" if "frames" in spec.settings else ""
        raise ReelError(
            f"frames={frames} is more than the {held[longest]} rows a video of {spec}: "
            f"give --set frames={held[longest]} or less{more}"
        )
