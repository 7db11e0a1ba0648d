"""Data set readers: from a folder as people download or make it to a `Dataset`."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from reelqa.common.content import Contents
from reelqa.common.errors import ReelError, first_few
from reelqa.common.plugins import Registry
from reelqa.common.records import Clip, Dataset

from .activitynet import ActivityNet
from .check import check_dataset
from .dramaqa import DramaQa, DramaQaChoice
from .finder import VideoFinder
from .history import History
from .msrvtt import Msrvtt
from .msvd import Msvd
from .nextqa import NextQa, NextQaChoice
from .own import OwnSet
from .people import read_people
from .reader import EmptyFolder, Reader
from .side_files import clip_beside
from .subtitles import read_subtitles
from .tgif import Tgif, TgifAction, TgifCount, TgifTransition
from .videos import FRAME_SUFFIXES, VIDEO_SUFFIXES

__all__ = [
    "FRAME_SUFFIXES",
    "EmptyFolder",
    "History",
    "READERS",
    "Reader",
    "VIDEO_SUFFIXES",
    "check_dataset",
    "clip_beside",
    "default_features",
    "layout",
    "read_dataset",
    "read_people",
    "read_subtitles",
    "reader_of",
    "relatives",
    "usual_folder",
    "video_names",
]

READERS: Registry[Reader] = Registry(
    "reader",
    "reelqa.readers",
    Reader,
    {
        "tgif": Tgif,
        "tgif-action": TgifAction,
        "tgif-transition": TgifTransition,
        "tgif-count": TgifCount,
        "msvd": Msvd,
        "msrvtt": Msrvtt,
        "dramaqa": DramaQa,
        "dramaqa-mc": DramaQaChoice,
        "activitynet": ActivityNet,
        "nextqa": NextQa,
        "nextqa-mc": NextQaChoice,
    },
)


def reader_of(name: str) -> type[Reader]:
    return READERS.get(name, OwnSet)


def usual_folder(name: str) -> Path:
    """`data/NAME` or, where there is none, the folder of the set's parent."""
    own, parent = Path("data", name), reader_of(name).parent
    return Path("data", parent) if parent and not own.is_dir() else own


def relatives(name: str) -> list[str]:
    """The other sets that may share its folder."""
    head = reader_of(name).parent or name
    published = filter(READERS.is_built_in, READERS) if name in READERS else ()
    return [other for other in published if other != name and head in (other, READERS[other].parent)]


def read_dataset(
    name: str, root: Path, known: Mapping[str, Clip] | None = None, history: History | None = None
) -> Dataset:
    """Read the set in `root`, with its final splits. A name that is not in READERS is the user's own set.

    `known` are clips from an earlier reading; they stand in for videos that have since been moved away.
    `FeatureCache.read_dataset` gives both them and the `history`, by which videos keep their splits.
    """
    if not root.is_dir():
        beside = sorted(path.name for path in root.parent.glob("[!.]*/"))
        hint = f" (in {root.parent} there is {first_few(beside, 8)})" if beside else ""
        problem = "this is a file; give the folder that holds it" if root.exists() else f"no such folder{hint}"
        published = "" if name in READERS else f"\nThe published sets are named {', '.join(READERS)}."
        raise ReelError(f"{root}: {problem}. {layout(name)}{published}")
    dataset = reader_of(name)(name, root, known or {}, history or History()).read()
    return replace(dataset, reader=name if name in READERS else "")


def video_names(dataset: Dataset, successors: Mapping[str, str] | None = None) -> VideoFinder:
    """Finds a data set's videos by any name that its own question files could use, or could before a move."""
    spellings = partial(reader_of(dataset.name).spellings, aliases=dataset.aliases)
    return VideoFinder(dataset.clips, {}, History(successors=successors or {}), Contents(dataset.root, {}), spellings)


def layout(name: str) -> str:
    """What the set's folder should hold."""
    return reader_of(name).describe(name)


def default_features(name: str) -> tuple[str, ...]:
    return reader_of(name).features
