"""Commands to put in messages, complete and quoted so that they work when pasted."""

import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

import platformdirs

from reelqa.common.plugins import plugin_options

from .spec import BUILT_IN_KINDS, FeatureSpec


def default_cache() -> Path:
    return Path(os.environ.get("REELQA_CACHE") or platformdirs.user_cache_dir("reelqa")).expanduser().absolute()


def command(cache: Path, *words: object) -> str:
    elsewhere = [] if cache == default_cache() else ["--cache", cache]
    return shlex.join(map(str, ["reelqa", *words, *elsewhere, *plugin_options()]))


def flags(options: Mapping[str, object]) -> list[object]:
    """A command's words for those options that have a value. True is a flag that stands alone."""
    return [word for flag, value in options.items() if value for word in (flag, value) if word is not True]


def extract_command(
    cache: Path, dataset: str, root: Path | None = None, features: Sequence[str] = (), like: Path | None = None
) -> str:
    """`features` are kinds, or the ids of sets in this cache. `like` is a run."""
    options = {"--dataset": dataset, "--data": root, "--features": ",".join(features), "--like": like}
    return command(cache, "extract", *flags(options))


def plugin_reminder(specs: Sequence[FeatureSpec]) -> str:
    """For after a command that extracts these features. Nothing stored says where a plug-in's file is."""
    kinds = [spec.kind for spec in specs if spec.kind not in BUILT_IN_KINDS and not spec.imported]
    return f" That needs the plug-in for {' and '.join(kinds)}: installed, or as --plugin FILE.py." if kinds else ""


def how_to_get(cache: Path, dataset: str, root: Path, specs: Sequence[FeatureSpec]) -> str:
    """A sentence on filling these feature sets, which the cache has, for a data set."""
    if imported := next((spec for spec in specs if spec.imported), None):
        return (
            f"{imported} was imported, so `extract` cannot add to it: import one file that has all of the set's videos."
        )
    return f"Run `{extract_command(cache, dataset, root, [spec.id for spec in specs])}`.{plugin_reminder(specs)}"
