"""Commands to put in messages, complete and quoted so that they work when pasted."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

import platformdirs

from .spec import FeatureSpec


def default_cache() -> Path:
    return Path(os.environ.get("REELQA_CACHE") or platformdirs.user_cache_dir("reelqa")).expanduser().absolute()


def command(cache: Path, *words: object) -> str:
    elsewhere = [] if cache == default_cache() else ["--cache", cache]
    return shlex.join(map(str, ["reelqa", *words, *elsewhere]))


def extract_command(
    cache: Path, dataset: str, root: Path | None = None, features: Sequence[FeatureSpec | str] = ()
) -> str:
    """`features` are kinds, or the specs of the very sets to fill."""
    words: list[object] = ["extract", "--dataset", dataset]
    if root:
        words += ["--data", root]
    if features:
        words += ["--features", ",".join(wanted if isinstance(wanted, str) else wanted.kind for wanted in features)]
    for spec in features:
        if isinstance(spec, FeatureSpec):
            words += _options(spec)
    return command(cache, *words)


def _options(spec: FeatureSpec) -> list[object]:
    if spec.kind == "boxes":
        return ["--box-model", spec.origin]
    if spec.kind == "i3d":
        own_file = ["--i3d-weights", spec.origin] if os.path.isabs(spec.origin) else []
        return [*own_file, "--i3d-stride", spec.settings.get("stride", 1)]
    return ["--clip-model", spec.origin, *(["--precision", "fp8"] if spec.settings.get("precision") == "fp8" else [])]


def how_to_get(cache: Path, dataset: str, root: Path, specs: Sequence[FeatureSpec]) -> str:
    """A sentence on filling these feature sets for a data set."""
    if imported := next((spec for spec in specs if spec.imported), None):
        return (
            f"{imported} was imported, so `extract` cannot add to it: import one file that has all of the set's videos."
        )
    return f"Run `{extract_command(cache, dataset, root, specs)}`."
