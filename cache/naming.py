"""Which feature sets a user means by a kind, an id or a model's name."""

import os
from collections.abc import Sequence

from reelqa.common.clip_files import openai_repository

from .feature_set import FeatureSet


def sets_named(sets: Sequence[FeatureSet], name: str) -> list[FeatureSet]:
    """A kind or id comes first, then a model's whole name or folder, and then one part of its name."""
    by_kind = [found for found in sets if name in (found.spec.kind, found.spec.id)]
    by_model = [found for found in sets if _whole_name(name) in map(_whole_name, found.origins)]
    if by_kind or by_model or openai_repository(name):  # ViT-B-32 is OpenAI's, and never ViT-B-32/laion400m_e32
        return by_kind or by_model
    return [found for found in sets if any(name in _parts(origin) for origin in found.origins)]


def _whole_name(model: str) -> str:
    if repository := openai_repository(model.removesuffix("/openai")):
        return repository
    path = os.path.expanduser(model)
    return os.path.realpath(path) if os.path.exists(path) else model.removeprefix("hf-hub:")


def _parts(origin: str) -> list[str]:
    parts = origin.removeprefix("hf-hub:").split("/")
    return parts[-1:] if os.path.isabs(origin) else parts
