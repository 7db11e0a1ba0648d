"""Knowing a video by its content, wherever it lies and whatever it is called."""

import os
import stat
from collections import Counter
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from .files import file_digest, json_digest
from .progress import progress
from .records import Clip, Seen

HASH_THREADS = 8

Stamp = tuple[int, int]


def _files(folder: str) -> list[os.DirEntry[str]]:
    found = (entry for entry in os.scandir(folder) if entry.is_file() and not entry.name.startswith("."))
    return sorted(found, key=lambda entry: entry.name)


def stamp(path: str) -> Stamp:
    """Size and modification time of a video file or frame folder: cheap evidence that it has not changed."""
    status = os.stat(path)
    if not stat.S_ISDIR(status.st_mode):
        return status.st_size, status.st_mtime_ns
    frames = [entry.stat() for entry in _files(path)]
    return sum(frame.st_size for frame in frames), status.st_mtime_ns + sum(frame.st_mtime_ns for frame in frames)


def content_key(path: str) -> str:
    """Hash of a file's whole content, or of a folder's frames and the names that order them."""
    if os.path.isdir(path):
        return json_digest([(entry.name, file_digest(entry.path)) for entry in _files(path)])
    return file_digest(path)


class Contents:
    """The content of the videos below a folder. It hashes a video only where its record no longer holds."""

    def __init__(self, root: Path, recorded: Mapping[str, Seen], replaced: Iterable[Seen] = ()) -> None:
        self._root = str(root)
        self.seen = dict(recorded)  # by video id
        self._recorded_sizes = {seen.size for seen in (*recorded.values(), *replaced)}

    def path(self, clip: Clip) -> str:
        return os.path.join(self._root, clip.path)

    def _stamp(self, clip: Clip) -> Stamp | None:
        """None where the video is not at hand: gone, or in a folder that this user may not read."""
        try:
            return stamp(self.path(clip))
        except OSError:
            return None

    def _record(self, clip: Clip, now: Stamp | None) -> Seen | None:
        seen = self.seen.get(clip.id)
        if seen and seen.path == clip.path and now in (None, (seen.size, seen.mtime)):
            return seen
        return None

    def remembered(self, clip: Clip) -> Seen | None:
        """The record of a video that is unchanged since it was hashed, or is not at hand."""
        return self._record(clip, self._stamp(clip))

    def hash(self, clip: Clip) -> Seen:
        """Safe in threads. Raises OSError where the video cannot be read."""
        path = self.path(clip)
        before = stamp(path)
        self.seen[clip.id] = seen = Seen(content_key(path), clip.path, *before)
        return seen

    def recognise(self, clips: Iterable[Clip], among_themselves: bool = False) -> dict[str, Seen]:
        """The content of each clip that may equal a recorded video or, with `among_themselves`, another clip.

        A video whose size is its own equals none, so it is left out and never read.
        """
        recognised: dict[str, Seen] = {}
        unknown: list[tuple[Clip, int]] = []
        for clip in clips:
            now = self._stamp(clip)
            if seen := self._record(clip, now):
                recognised[clip.id] = seen
            elif now and now[0]:
                unknown.append((clip, now[0]))
        sizes = Counter(size for _, size in unknown) if among_themselves else Counter()
        alike = [clip for clip, size in unknown if size in self._recorded_sizes or sizes[size] > 1]
        return recognised | self._hash_all(alike)

    def _hash_all(self, clips: list[Clip]) -> dict[str, Seen]:
        hashed: dict[str, Seen] = {}
        if not clips:
            return hashed
        pool = ThreadPoolExecutor(HASH_THREADS)
        try:
            with progress("Comparing", len(clips), "videos") as advance:
                for clip, result in [(clip, pool.submit(self.hash, clip)) for clip in clips]:
                    with suppress(OSError):  # `extract` names a video that cannot be read
                        hashed[clip.id] = result.result()
                    advance(1)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return hashed
