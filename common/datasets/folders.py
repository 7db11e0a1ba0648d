"""Listing a data set's folder, whose links may give one subfolder many names."""

import heapq
import math
import os
from functools import cached_property
from pathlib import Path
from unicodedata import normalize

from reelqa.common.errors import ReelError
from reelqa.common.grouping import grouped

LITTER = (".", "~$", "__MACOSX", "lost+found")


class FolderListing(dict[str, list[str]]):
    """A `Listing` that holds each real folder once, and knows the other names that links give it."""

    def __init__(self, files: dict[str, list[str]], links: dict[str, str], notes: list[str]) -> None:
        super().__init__(sorted(files.items()))
        self.links = links  # a second name of a folder -> the name that it is listed under
        self.notes = notes  # what could not be listed

    @cached_property
    def _links_to(self) -> dict[str, list[str]]:
        return grouped((folder, link) for link, folder in self.links.items())

    def names_of(self, folder: str) -> list[str]:
        """A listed folder's own name, then those that it has through one link."""
        ends = [position + 1 for position, letter in enumerate(folder) if letter == "/"]
        return [folder, *(link + folder[end:] for end in ends for link in self._links_to.get(folder[:end], ()))]

    @cached_property
    def _by_last_part(self) -> dict[str, list[tuple[list[str], str]]]:
        names = ((_parts(name), name) for name in (*self, *self.links) if name)
        return grouped((parts[-1], (parts, name)) for parts, name in names)

    def direct_path(self, path: str) -> str:
        """A video's path as it is listed, where `path` reaches it through a link. Any other path stays as it is.

        As in a question, the path may have any case, backslashes, and more or fewer folders at its start.
        """
        if not self.links:
            return path
        *steps, name = path.replace("\\", "/").removeprefix("./").rstrip("/").split("/")
        folder, followed = "", False
        for step in steps:
            folder += f"{step}/"
            if (link := self._named(folder)) in self.links:
                folder, followed = self.links[link], True
        if f"{folder}{name}/" in self.links:  # a folder of frames
            return self.links[f"{folder}{name}/"][:-1] or path
        return folder + name if followed else path

    def _named(self, folder: str) -> str:
        """The one folder or link whose path ends in `folder`, or in which `folder` ends. Empty if there is none."""
        if folder in self or folder in self.links:
            return folder
        wanted = _parts(folder)
        fitting = [
            name
            for parts, name in self._by_last_part.get(wanted[-1], ())
            if parts[-len(wanted) :] == wanted[-len(parts) :]
        ]
        return fitting[0] if len(fitting) == 1 else ""


def _parts(folder: str) -> list[str]:
    return normalize("NFC", folder).casefold().split("/")[:-1]


def list_folder(root: Path, max_depth: float = math.inf) -> FolderListing:
    """Every file below `root`, through links, without hidden files and the litter of macOS and Office."""
    files: dict[str, list[str]] = {}
    links: dict[str, str] = {}
    notes: list[str] = []
    listed_as: dict[str, str] = {}
    # Links crossed, depth, name, real path. The heap gives a folder's most direct name first.
    pending = [(0, 0, "", os.path.realpath(root))]
    while pending:
        crossed, depth, folder, real = heapq.heappop(pending)
        if depth > max_depth:
            continue
        if real in listed_as:
            links[folder] = listed_as[real]
            continue
        listed_as[real] = folder
        names = files[folder] = []
        try:
            entries = [entry for entry in os.scandir(real) if not entry.name.startswith(LITTER)]
        except OSError as error:
            if not folder:
                raise ReelError(f"{root}: {error.strerror}") from None
            notes.append(f"Not read: {root / folder}: {error.strerror}.")
            continue
        for entry in entries:
            try:
                if not entry.is_dir():
                    names.append(entry.name)
                elif entry.is_symlink():
                    heapq.heappush(pending, (crossed + 1, depth + 1, f"{folder}{entry.name}/", os.path.realpath(entry)))
                else:
                    heapq.heappush(pending, (crossed, depth + 1, f"{folder}{entry.name}/", entry.path))
            except OSError as error:  # a link to itself, or into a closed folder
                notes.append(f"Not read: {root / folder / entry.name}: {error.strerror}.")
        names.sort()
    return FolderListing(files, links, sorted(notes))
