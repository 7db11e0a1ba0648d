"""The kinds of feature, a file each, and making a spec or a kind from the other."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from reelqa.cache import FeatureSpec
from reelqa.cache.spec import KIND_NAME, LOW_PRECISIONS
from reelqa.common.errors import ReelError
from reelqa.common.hub import weights_hash
from reelqa.common.plugins import Registry
from reelqa.extract.decode.samplers import Boxes

from .base import Kind, KindOptions, Model
from .boxes import BoxFeatures
from .clip import ClipFeatures
from .i3d import I3dFeatures

__all__ = ["KINDS", "Kind", "KindOptions", "Model", "kind_of", "kinds_for_new_videos", "make_spec", "parsed_options"]

OWN_SETTINGS = {"weights", "revision", "precision", "backend", "imported"}  # of every kind's specs
KINDS: Registry[Kind] = Registry(
    "kind of feature",
    "reelqa.kinds",
    Kind,
    {"clip": ClipFeatures, "i3d": I3dFeatures, "boxes": BoxFeatures},
    names=KIND_NAME,
)


def parsed_options(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """All of a kind's options, with these values or texts in place of the defaults."""
    try:
        return asdict(KINDS[name].defaults.updated(options))
    except ReelError as error:
        raise ReelError(f"for {name} features, {error}") from error


def make_spec(
    name: str, options: Mapping[str, Any] | None = None, precision: str = "auto", backend: str = "auto"
) -> FeatureSpec:
    """The spec of the features that a kind makes with these options."""
    kind, chosen = KINDS.find(name), parsed_options(name, options or {})
    model = kind.find_model(chosen.pop("model"))
    described = kind.describe(model)
    if taken := chosen.keys() & {"dim", *described} | OWN_SETTINGS & {*chosen, *described}:
        raise ReelError(f"{kind.__name__} has a setting named {min(taken)}, and that name is taken: choose another")
    settings = described | chosen | {"weights": weights_hash(model.weights), "revision": kind.revision}
    # fp32, fp16 and bf16 agree closely enough to share a set, so that a CPU can extend a GPU's cache.
    settings["precision"] = precision if precision in LOW_PRECISIONS and kind.has_low_precisions else "standard"
    if backend == "reference":  # a set of its own, or whoever doubts a cached one would be told that all is cached
        settings["backend"] = backend
    try:
        settings = json.loads(json.dumps(settings))  # as they will be read back
        dim = settings.pop("dim")
    except (KeyError, TypeError) as error:
        raise ReelError(f'{kind.__name__}.describe must give JSON values, among them "dim" ({error})') from error
    return FeatureSpec(kind=name, dim=dim, settings=settings, origin=model.origin, per_person=kind.per_person)


def kind_of(spec: FeatureSpec) -> Kind:
    """What makes more features of an extracted set."""
    kind = KINDS.find(spec.kind, needed_by=spec)(spec)
    if isinstance(kind.sampler(), Boxes) and not spec.per_person:  # changed boxes would keep their old rows
        raise ReelError(f"{type(kind).__name__} samples people's boxes, so it must say per_person = True")
    return kind


def kinds_for_new_videos(specs: Sequence[FeatureSpec], imported_rows: Mapping[str, int]) -> list[Kind]:
    """`imported_rows` says, by kind, how many rows stand in for imported ones. By default there are 16."""
    return [
        _like_imported(spec, imported_rows.get(spec.kind, 16)) if spec.imported else kind_of(spec) for spec in specs
    ]


def _like_imported(spec: FeatureSpec, rows: int) -> Kind:
    """What makes `rows` rows for a new video, like those that were imported."""
    kind = KINDS.get(spec.kind)
    if not (kind and (settings := kind.describe_imported(spec, rows))):
        raise ReelError(
            f"{spec} was imported, so reelqa cannot compute such features for a new video. "
            "Ask about a cached video by its id, or import CLIP features with --clip-model and train again."
        )
    return kind(replace(spec, settings=settings | {"revision": kind.revision, "precision": "standard"}))
