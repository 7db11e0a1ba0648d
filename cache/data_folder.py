"""The folder that a manifest describes: where it is now, and whether it has changed since."""

import os
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path

from reelqa.common.content import stamp
from reelqa.common.datasets.side_files import SIDE_SUFFIXES
from reelqa.common.files import file_digest, json_digest
from reelqa.common.records import Seen

from .description import Description

WITNESSES = 50  # videos looked at to tell a moved folder from a new one


def folder_id(root: Path, first_root: str | None = None) -> str | None:
    """Tells folders apart, even two at one path in different containers. None where the folder is not here.

    With `first_root`, the id that the folder had when it stood there.
    """
    if not os.path.isdir(root):
        return None
    return json_digest([first_root or str(root.resolve()), root.stat().st_ino])[:8]


class DataFolder:
    def __init__(self, id: str, described: Description) -> None:
        self.id, self.recorded_root = id, Path(described.root)
        self.first_root, self.sources = described.first_root, described.sources

    def is_at(self, root: Path) -> bool:
        return folder_id(root, self.first_root) == self.id

    def agrees_with(self, root: Path, videos: Iterable[Seen]) -> bool:
        """For a root that it `is_at`. A new folder may get a deleted one's inode, so some file must agree too."""
        if root.resolve() == self.recorded_root:
            return True
        for seen in islice(videos, WITNESSES):
            with suppress(OSError):
                if stamp(str(root / seen.path)) == (seen.size, seen.mtime):
                    return True
        with suppress(OSError):
            present = self._present(root)
            return len(self.changed_sources(root)) < len(present)
        return False

    def _present(self, root: Path) -> list[str]:
        return [name for name in self.sources if os.path.isfile(root / name)]

    def changed_sources(self, root: Path) -> list[str]:
        """Raises OSError where one may not be read."""
        return [name for name in self._present(root) if file_digest(root / name) != self.sources[name]]

    def question_files_away(self, root: Path) -> list[str]:
        return [name for name in question_files(self.sources) if not os.path.isfile(root / name)]

    def has_new_questions(self, root: Path, sources: Iterable[str]) -> bool:
        """Whether a reading of these files found other questions, and not only fewer."""
        return any(name not in self.sources for name in question_files(sources)) or bool(self.changed_sources(root))

    def has_new_entries(self, root: Path, videos: Iterable[str], since: int) -> bool:
        """Whether files came or went beside the question files or the videos at these paths."""
        folders = {"", *(path.rpartition("/")[0] for path in (*self.sources, *videos))}
        try:
            return any((root / folder).stat().st_mtime_ns >= since for folder in folders)
        except FileNotFoundError:
            return True
        except OSError:
            return False


def question_files(sources: Iterable[str]) -> list[str]:
    return [name for name in sources if not name.lower().endswith(SIDE_SUFFIXES)]
