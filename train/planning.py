"""Settling a new run's settings and data, and refusing what cannot work, before any model is loaded."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from reelqa.cache import FeatureCache, FeatureSpec, Manifest
from reelqa.cache.naming import sets_named
from reelqa.cache.spec import KIND_NAME
from reelqa.common.errors import ReelError
from reelqa.common.records import Dataset

from .data.corpus import Corpus
from .data.folds import in_folds
from .data.training_data import TrainingData
from .heads import HEADS
from .runs.continuing import inherited_config, inherited_features
from .runs.record import Run


@dataclass(frozen=True, kw_only=True)
class Request:
    """What the user has asked for."""

    head: str | None
    recipe: str | None
    given: Mapping[str, Any]  # settings
    datasets: Sequence[str]  # none for the only one
    features: Sequence[str]
    skip_missing: bool
    folds: int
    origin: Run | None  # whose weights to begin with


class Plan(NamedTuple):
    head: str
    recipe: str
    config: Any
    data: TrainingData

    @property
    def label(self) -> str:
        """For a new folder's name."""
        sets = "+".join(part.corpus.manifest.folder.parent.name for part in self.data.parts)
        return f"{sets}-{self.head}"


def make_request(
    cache: FeatureCache,
    *,
    head: str | None,
    dataset: str | Sequence[str] | None,
    features: Sequence[str] = (),
    recipe: str | None = None,
    settings: Mapping[str, Any] | None = None,
    skip_missing: bool = False,
    from_run: Run | Path | str | None = None,
    folds: int | None = None,
) -> Request:
    """From the arguments of `train`."""
    if folds is not None and folds < 2:
        raise ReelError(f"--folds must be at least 2, not {folds}")
    return Request(
        head=head,
        recipe=recipe,
        given=dict(settings or {}),
        datasets=dataset_names(dataset, cache),
        features=features,
        skip_missing=skip_missing,
        folds=folds or 0,
        origin=Run.open(from_run) if from_run else None,
    )


def dataset_names(dataset: str | Sequence[str] | None, cache: FeatureCache) -> list[str]:
    """From a list, or from names with commas. One set may have a comma in its own name."""
    if not isinstance(dataset, str):
        return list(dataset or ())
    if "," not in dataset or any(dataset in (manifest.name, manifest.ref) for manifest in cache.manifests()):
        return [dataset]
    return [name.strip() for name in dataset.split(",") if name.strip()]


def plan_run(request: Request, cache: FeatureCache) -> Plan:
    given, origin = request.given, request.origin
    head, recipe = (
        (origin.head, origin.recipe) if origin else (request.head or "diffusion", request.recipe or "default")
    )
    head_class = HEADS.find(head)
    if recipe not in head_class.recipes:
        raise ReelError(f"the head {head} has no recipe {recipe!r}: it has {', '.join(head_class.recipes)}")
    usual = inherited_config(origin, request.head, request.recipe, given) if origin else head_class.recipes[recipe]
    usual.updated(asdict(usual))  # a plug-in's setting that could not be read back would lose the run
    asked = usual.updated(given)
    config = replace(asked, **{name: getattr(usual, name) for name in usual.derived})

    manifests = [cache.manifest(name) for name in request.datasets] or [cache.manifest()]
    if len({manifest.ref for manifest in manifests}) < len(manifests):
        raise ReelError(f"--dataset {','.join(request.datasets)} names a set twice")
    datasets = [manifest.dataset() for manifest in manifests]
    named = names_by_kind(request.features, cache, manifests[0])
    if origin:
        named = inherited_features(origin, named, cache, manifests[0], datasets[0])
    else:
        config = config.for_dataset(datasets[0], given)
    cached = _held_for_all(cache, manifests, datasets)
    config, kinds = head_class.choose_inputs(config, _together(datasets), cached, list(named), given)
    refuse_unused(config.unused(), config, usual, given)

    names = [named.get(kind) or _only_id(kind, cached) or kind for kind in kinds]
    first = Corpus(cache, manifests[0], datasets[0], names)
    others = [_like(first, manifest, dataset) for manifest, dataset in zip(manifests[1:], datasets[1:], strict=True)]
    data = training_data([first, *others], request.folds, request.skip_missing)
    if not head_class.learns_options and any(question.options for question in data.train):
        raise ReelError(f"the head {head} does not train on questions with options; --head diffusion and gpt2 do")
    _require_frames(config.frames, data)
    config = head_class.sized(config, data.train, config.visible(data.videos), given)
    if origin:
        config = replace(config, rows=usual.rows)  # those that its weights are for
    for name in config.derived:  # it may be repeated, as by one who trains again with a run's settings
        if getattr(asked, name) not in (getattr(usual, name), getattr(config, name)):
            raise ReelError(
                f"{name} follows from the questions and features, and is {getattr(config, name)} here: leave it out."
                + " For fewer rows, give --set frames=N." * (name == "rows")
            )
    return Plan(head, recipe, config, data)


def _held_for_all(cache: FeatureCache, manifests: Sequence[Manifest], datasets: Sequence[Dataset]) -> list[FeatureSpec]:
    first, *others = (
        [found.spec for found in cache.fitting(manifest, None, dataset.all_clips)]
        for manifest, dataset in zip(manifests, datasets, strict=True)
    )
    return [spec for spec in first if all(spec.id in (own.id for own in other) for other in others)] or first


def _only_id(kind: str, specs: Sequence[FeatureSpec]) -> str | None:
    ids = [spec.id for spec in specs if spec.kind == kind]
    return ids[0] if len(ids) == 1 else None


def _together(datasets: Sequence[Dataset]) -> Dataset:
    """For a head to choose its inputs by."""
    if len(datasets) == 1:
        return datasets[0]
    return replace(
        datasets[0],
        name=",".join(dataset.name for dataset in datasets),
        clips={f"{number}/{id}": clip for number, own in enumerate(datasets) for id, clip in own.clips.items()},
        faults={field: fault for dataset in datasets for field, fault in dataset.faults.items()},
    )


def _like(first: Corpus, manifest: Manifest, dataset: Dataset) -> Corpus:
    """A further set, on the very features that the first one reads."""
    specs = [found.spec for found in first.features]
    if imported := next((spec for spec in specs if spec.imported), None):
        raise ReelError(f"{imported} serves only {first.dataset.name}: several sets need features that `extract` made")
    return Corpus(first.cache, manifest, dataset, [spec.id for spec in specs])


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


def training_data(corpora: Sequence[Corpus], folds: int, skip_missing: bool) -> TrainingData:
    for corpus in corpora:
        dataset = corpus.dataset
        if not skip_missing:
            corpus.require_features(dataset.questions)
        for split in [None] if folds else ["train", "val"]:
            if not corpus.usable(split):
                lack = "with features" if corpus.labelled(split) else f"with answers in {dataset.root}"
                what = f"{split} questions" if split else "questions"
                raise ReelError(f"{dataset.name} has no {what} {lack}. See `reelqa data check`.")
    if not folds:
        return TrainingData.by_splits(corpora)
    data = TrainingData.whole(corpora)
    in_folds(data, folds)  # or there are too few videos
    return data


def _require_frames(frames: int, data: TrainingData) -> None:
    """A run that claimed more frames than it saw would be a wrong row in an ablation."""
    videos = data.videos
    if not frames:
        return
    if not videos.frame_kinds:
        raise ReelError(f"frames={frames} would have no effect without features of whole frames: leave it out")
    held = {kind: max(videos.lengths(kind, data.train)) for kind in videos.frame_kinds}
    longest = max(held, key=held.__getitem__)
    if frames > held[longest]:
        spec = videos.specs[longest]
        more = f", or first extract with --frames {frames}" if "frames" in spec.settings else ""
        raise ReelError(
            f"frames={frames} is more than the {held[longest]} rows a video of {spec}: "
            f"give --set frames={held[longest]} or less{more}"
        )
