"""Which files are videos, and which of them a question means."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from unicodedata import normalize

from reelqa.common.errors import ReelError, first_few
from reelqa.common.grouping import grouped
from reelqa.common.records import Clip

from .files import Listing, files_ending

VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".gif", ".apng", ".avi", ".divx", ".webm", ".mkv", ".ogv"),
    *(".flv", ".f4v", ".wmv", ".asf", ".mpg", ".mpeg", ".m2v", ".vob", ".ts", ".mts", ".m2ts", ".mxf", ".dv", ".y4m"),
)
FRAME_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp")

Spellings = Callable[[str], Sequence[str]]  # a name in a question file -> the ids that a published set may mean by it


def without_extension(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(VIDEO_SUFFIXES) else name


def stem(name: str) -> str:
    return without_extension(name.rpartition("/")[2])


def plain_number(name: str) -> str:
    """7020.0 and 07020 as 7020: what a spreadsheet makes of an id. Other names stay as they are."""
    match = re.fullmatch(r"0*([0-9]+)(?:[.,]0+)?", name) if name[:1].isdigit() else None
    return match[1] if match else name


def list_clips(listing: Listing) -> dict[str, Clip]:
    """Videos and frame folders by their path without the extension, which only a.mp4 beside a.gif keeps."""
    paths = files_ending(listing, VIDEO_SUFFIXES)
    ids = [normalize("NFC", path.rpartition(".")[0]) for path in paths]  # macOS writes accents apart from letters
    uses = Counter(ids)
    ids = [id if uses[id] == 1 else normalize("NFC", path) for id, path in zip(ids, paths, strict=True)]
    clips = {id: Clip(id, path) for id, path in zip(ids, paths, strict=True)}
    # Pictures beside videos or subfolders are thumbnails; a folder named like a video holds that video's own frames.
    others = {path[: path.rfind("/") + 1] for path in [*paths, *(folder[:-1] for folder in listing)]}
    for folder, names in listing.items():
        id = normalize("NFC", folder[:-1])
        if folder not in others and id not in uses and any(name.lower().endswith(FRAME_SUFFIXES) for name in names):
            clips[id] = Clip(id, folder[:-1])
    return clips


class VideoNames:
    """Decides which of some clips a name means, for every command: by id, path, file name or stem."""

    def __init__(self, clips: Mapping[str, Clip], spellings: Spellings = lambda name: ()) -> None:
        self.clips = clips
        self._spellings = spellings

    @cached_property
    def _by_stem(self) -> dict[str, list[Clip]]:
        return grouped((loose_stem(clip.id), clip) for clip in self.clips.values())

    def candidates(self, name: str) -> list[Clip]:
        """The clips that fit a name best. Several mean that it is ambiguous."""
        name = normalize("NFC", name)
        if name in self.clips:
            return [self.clips[name]]
        name = name.replace("\\", "/").removeprefix("./").rstrip("/")
        if spelled := [self.clips[id] for id in self._spellings(name) if id in self.clips]:
            return spelled[:1]
        if (clip := self.clips.get(without_extension(name))) and clip.path == name:
            return [clip]
        folders = name.casefold().split("/")[:-1]

        def path(clip: Clip) -> str:
            return normalize("NFC", clip.path)

        def in_place(clip: Clip) -> bool:  # one path must end in the other: train/1.mp4 is never test/1.mp4
            theirs = path(clip).casefold().split("/")[:-1]
            return all(a == b for a, b in zip(reversed(folders), reversed(theirs), strict=False))

        found = list(filter(in_place, self._by_stem.get(loose_stem(name), [])))
        for closer in (
            lambda clip: path(clip) == name,
            lambda clip: f"/{path(clip)}".endswith(f"/{name}"),
            lambda clip: stem(clip.id) == stem(name),
        ):
            if len(found) > 1:
                found = list(filter(closer, found)) or found
        return found

    def find(self, name: str, where: str) -> str | None:
        found = self.candidates(name)
        if len(found) > 1:
            raise ReelError(
                f"{where}: {name!r} could be {first_few([clip.path for clip in found])}; write its whole path"
            )
        return found[0].id if found else None


def loose_stem(name: str) -> str:
    return plain_number(stem(name)).casefold()


def written_folder(name: str) -> str:
    """The folders in a video's name, as in an id."""
    return normalize("NFC", name).replace("\\", "/").removeprefix("./").rstrip("/").rpartition("/")[0]
