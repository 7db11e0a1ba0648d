"""Which feature sets a user means by a kind, an id or a model's name, and what tells them apart."""

import os
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from reelqa.common.clip_files import openai_repository
from reelqa.common.hub import weights_hash

from .feature_set import FeatureSet
from .spec import BUILT_IN_KINDS, LOW_PRECISIONS, MAIN_SETTINGS, FeatureSpec

OPENAI_ARCHITECTURE = re.compile(r"RN\d+(x\d+)?|.*-quickgelu")  # beside those that have a repository of their own
WEIGHT_FILES = (".safetensors", ".bin", ".index.json")


def sets_named(sets: Sequence[FeatureSet], name: str) -> list[FeatureSet]:
    """A kind or id comes first, then a model's whole name or folder, and then one part of its name."""
    by_kind = [found for found in sets if name in (found.spec.kind, found.spec.id)]
    if by_kind or name in BUILT_IN_KINDS:
        return by_kind
    origins = [(found, origin) for found in sets for origin in found.origins]
    named = [(found, origin) for found, origin in origins if _whole_name(origin) == _whole_name(name)]
    is_openais = openai_repository(name) or OPENAI_ARCHITECTURE.fullmatch(name)  # and never ViT-B-32/laion400m_e32
    if not (named or is_openais):
        named = [(found, origin) for found, origin in origins if name in _parts(origin)]
    models = {_model_of(found.spec) for found, origin in named if not _has_other_weights(origin, found.spec)}
    return [found for found in sets if _model_of(found.spec) in models]


def _model_of(spec: FeatureSpec) -> str:
    """The same for sets that were given the same weights by different names."""
    return spec.settings.get("weights", spec.id)


def _whole_name(model: str) -> str:
    if repository := openai_repository(model := model.removesuffix("/openai")):
        return repository
    path = os.path.expanduser(model)
    return os.path.realpath(path) if os.path.exists(path) else model.removeprefix("hf-hub:")


def _parts(origin: str) -> list[str]:
    parts = origin.removeprefix("hf-hub:").split("/")
    return parts[-1:] if os.path.isabs(origin) else parts


def _has_other_weights(origin: str, spec: FeatureSpec) -> bool:
    """Whether another model has since been saved where this set's was, so that the path now means that one."""
    if not (os.path.isabs(origin) and "weights" in spec.settings):
        return False
    try:
        place = Path(origin)
        files = [place] if place.is_file() else [file for file in place.iterdir() if file.name.endswith(WEIGHT_FILES)]
        return bool(files) and spec.settings["weights"] not in (_hash(f, f.stat().st_ctime_ns) for f in files)
    except OSError:
        return False


@lru_cache
def _hash(file: Path, version: int) -> str:
    return weights_hash(file)


def distinguishing(spec: FeatureSpec, among: Iterable[FeatureSpec]) -> dict[str, str]:
    """A set's sampling, and each setting in which it differs from another set of the same kind and model."""
    own = _flattened(spec.settings)
    namesakes = [
        _flattened(other.settings) for other in among if (other.kind, other.origin) == (spec.kind, spec.origin)
    ]
    return {
        name: re.sub(r"\b([0-9a-f]{8})[0-9a-f]{24,}", r"\1", str(value))  # the start of a hash tells enough
        for name, value in own.items()
        if name in MAIN_SETTINGS or value in LOW_PRECISIONS or any(other.get(name) != value for other in namesakes)
    }


def told_apart(specs: Sequence[FeatureSpec]) -> list[str]:
    """A line for each, to choose from."""
    return [spec.described(distinguishing(spec, specs)) for spec in specs]


def _flattened(settings: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            flat |= {f"{name}.{key}": item for key, item in _flattened(value).items()}
        else:
            flat[name] = value
    return flat
