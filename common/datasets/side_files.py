"""Which subtitle and people files stand beside a video."""

import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

from reelqa.common.errors import ReelError, first_few
from reelqa.common.files import is_readable
from reelqa.common.progress import note
from reelqa.common.records import Clip

from .columns import unread_notes
from .files import Listing, files_ending
from .people import read_people
from .subtitles import read_subtitles
from .tables import TABLE_SUFFIXES
from .videos import VIDEO_SUFFIXES, without_extension

SUBTITLE_SUFFIXES = (".srt", ".vtt", ".ass", ".ssa")  # the preferred one first
UNREAD_SUBTITLE_SUFFIXES = (".sub", ".sbv", ".smi", ".ttml", ".dfxp")
PEOPLE_SUFFIXES = tuple(f".people{suffix}" for suffix in TABLE_SUFFIXES)
SIDE_SUFFIXES = (*SUBTITLE_SUFFIXES, *PEOPLE_SUFFIXES)
LANGUAGE = re.compile(r"(.*)\.([a-z]{2,3})(?:[-_][\w-]+)?", re.I | re.S)  # a.de, a.eng, a.pt-BR
FIELDS = ("subtitles", "people")  # of a clip
FAILURES_SHOWN = 10


class Choice(NamedTuple):
    """One of a video's files of one kind. The least is read."""

    language: int  # 0 for none, 1 for English, 2 for another
    format: int
    path: str


class SideFiles:
    """The subtitle and people files in a listing of `root`. A faulty one is left out, and named in `notes`."""

    def __init__(self, root: Path, listing: Listing) -> None:
        self.root = root
        self.failures: dict[str, ReelError] = {}
        self._chosen: set[str] = set()
        self._passed_over: set[str] = set()
        self._unread_columns: dict[str, list[str]] = {}
        self._unread_formats = files_ending(listing, UNREAD_SUBTITLE_SUFFIXES)
        self._choices: dict[tuple[str, str], list[Choice]] = {}  # by the video's name and the field of its clip
        self._videos: set[str] = set()
        if paths := files_ending(listing, SIDE_SUFFIXES):
            videos = [*files_ending(listing, VIDEO_SUFFIXES), *(folder[:-1] for folder in listing)]
            self._videos = {normalize("NFC", name) for path in videos for name in (path, without_extension(path))}
        for path in paths:
            self._file_under_video(path)

    def _file_under_video(self, path: str) -> None:
        name, suffix = os.path.splitext(normalize("NFC", path))
        if suffix.lower() not in SUBTITLE_SUFFIXES:
            self._choices.setdefault((name.rpartition(".")[0], "people"), []).append(Choice(0, len(suffix), path))
            return
        language = 0
        tagged = LANGUAGE.fullmatch(name)
        if tagged and name not in self._videos and name == without_extension(name):  # a.avi.srt names no language
            name, language = tagged[1], 1 if tagged[2].lower() in ("en", "eng") else 2
        choice = Choice(language, SUBTITLE_SUFFIXES.index(suffix.lower()), path)
        self._choices.setdefault((name, "subtitles"), []).append(choice)

    def add_to(self, clip: Clip, fields: Collection[str] = FIELDS) -> Clip:
        if not self._choices:
            return clip
        for field in fields:
            if path := self._choose(normalize("NFC", clip.path), field):
                try:
                    clip = self._with_file(clip, field, path)
                except ReelError as error:
                    self.failures[path] = error
        return clip

    def _with_file(self, clip: Clip, field: str, path: str) -> Clip:
        if field == "subtitles":
            return clip._replace(subtitles=read_subtitles(self.root / path))
        return clip._replace(people=read_people(self.root / path, self._unread_columns.setdefault(path, [])))

    def _choose(self, video: str, field: str) -> str | None:
        names = dict.fromkeys((video, without_extension(video)))  # a.mp4.srt before a.srt
        choices = [choice for name in names for choice in sorted(self._choices.get((name, field), ()))]
        if not choices:
            return None
        best = min(choices, key=lambda choice: choice.language)
        self._chosen.add(best.path)
        self._passed_over.update(choice.path for choice in choices)
        return best.path

    def sources(self) -> list[str]:
        """The files to watch for changes. A faulty one is among them, so that mending it is noticed."""
        return [path for path in self._chosen if path not in self.failures or is_readable(self.root / path)]

    def faults(self) -> dict[str, str]:
        """For each field of the clips that a faulty file left empty, the first such fault."""
        return {
            "subtitles" if path.lower().endswith(SUBTITLE_SUFFIXES) else "people": str(self.failures[path])
            for path in sorted(self.failures, reverse=True)
        }

    def notes(self) -> list[str]:
        """What was not read for the clips so far."""
        failed = sorted(self.failures)
        notes = [f"Not read, so its video goes without: {self.failures[path]}." for path in failed[:FAILURES_SHOWN]]
        if more := failed[FAILURES_SHOWN:]:
            notes.append(f"Nor could these be read: {first_few(more)}.")
        if spare := sorted(self._passed_over - self._chosen):
            notes.append(f"Not used, since the video has another such file: {first_few(spare)}.")
        if wider := sorted(path for path, unread in self._unread_columns.items() if unread):
            notes += unread_notes(first_few(wider), (name for path in wider for name in self._unread_columns[path]))
        return notes

    def stray_notes(self) -> list[str]:
        """The files in the listing that no video can use."""
        named = (choices for (video, _), choices in self._choices.items() if video not in self._videos)
        strays = {choice.path for choices in named for choice in choices} - self._passed_over
        notes = []
        if strays:
            notes.append(f"Not used, since no video beside it has its name: {first_few(sorted(strays))}.")
        if self._unread_formats:
            notes.append(
                f"Not used, since subtitles must be SRT, WebVTT, ASS or SSA: {first_few(self._unread_formats)}."
            )
        return notes


def clip_beside(path: Path, fields: Collection[str] = FIELDS) -> Clip:
    """One video or frame folder, with its subtitles and people. The clip's path is below `path.parent`."""
    try:
        path.stat()
        names = sorted(os.listdir(path.parent))
    except OSError as error:
        raise ReelError(f"{path}: {error.strerror}") from None
    listing = {"": names, f"{path.name}/": []}  # a video, whatever its name ends in
    clip = Clip(normalize("NFC", without_extension(path.name)), path.name)
    return with_side_files([clip], path.parent, listing, fields)[clip.id]


def with_side_files(clips: Iterable[Clip], root: Path, listing: Listing, fields: Collection[str]) -> dict[str, Clip]:
    """By id. These are about to be asked about, so a faulty file is refused, and not left out."""
    side_files = SideFiles(root, listing)
    by_id = {clip.id: side_files.add_to(clip, fields) for clip in clips}
    if side_files.failures:
        raise next(iter(side_files.failures.values()))
    for text in side_files.notes():
        note(text)
    return by_id
