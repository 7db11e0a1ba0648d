"""Following a name to its video in a folder whose videos may have been moved or deleted since it was last read."""

import posixpath
from collections.abc import Mapping

from ..content import Contents
from ..errors import ReelError
from ..records import Clip
from .history import History, earlier_ids
from .videos import Spellings, VideoNames


class VideoFinder:
    """`found` are the videos in the folder, and `known` those that the data set has had.

    A known video that is gone still counts, since training needs only its features. It gives way to the file that it
    has become, but never to a namesake that was there all along.
    """

    def __init__(
        self,
        found: Mapping[str, Clip],
        known: Mapping[str, Clip],
        history: History,
        contents: Contents,
        spellings: Spellings,
    ) -> None:
        self._found = found
        self.moved: dict[str, str] = {}  # new id -> old id
        self._routes: dict[str, set[str]] = {}  # for a new file, the folders in the names that led to it
        self._gone = {id: clip for id, clip in known.items() if id not in found}
        self._present = VideoNames(found, spellings)
        self._follow_unchanged_videos(contents)

        were_there = {*known, *history.unnamed, *self.moved}
        self._arrivals = VideoNames({id: clip for id, clip in found.items() if id not in were_there}, spellings)
        self._before = VideoNames(self._gone | {id: found[id] for id in were_there if id in found}, spellings)
        moves = {**history.moved, **self.moved}
        self._successors = {old: id for id in moves if id in found or id in known for old in earlier_ids(id, moves)[1:]}
        self._old_places = VideoNames({old: Clip(old, old) for old in self._successors}, spellings)

    def _follow_unchanged_videos(self, contents: Contents) -> None:
        """A video that is gone has moved if a file of its name elsewhere has its content."""
        recorded = {id: contents.seen[id].key for id in self._gone if id in contents.seen}
        namesakes = {id: self._present.namesakes(id) for id in recorded}
        now = contents.recognise({clip.id: clip for clips in namesakes.values() for clip in clips}.values())
        for old, key in recorded.items():
            if new := next((clip.id for clip in namesakes[old] if clip.id in now and now[clip.id].key == key), None):
                self.moved[new] = old
                del self._gone[old]

    def find(self, name: str, where: str) -> str | None:
        meant = self._before.find(name, where) if self._gone else None
        if meant in self._gone:
            if arrival := self._arrivals.find(name, where):
                self.moved[arrival] = meant
            return self._reached(arrival, name) if arrival else meant
        if present := self._present.find(name, where):
            return self._reached(present, name)
        old = self._old_places.find(name, where)
        return self._successors[old] if old else None

    def _reached(self, video: str, name: str) -> str:
        if self._gone and video in self._arrivals.clips:
            self._routes.setdefault(video, set()).add(posixpath.dirname(posixpath.normpath(name.replace("\\", "/"))))
        return video

    def newcomers(self) -> list[str]:
        """New files that were taken for a moved video, though other questions tell the two apart by their folders."""
        return [video for video in self.moved if len(self._routes.get(video, ())) > 1]

    def every_video(self) -> list[str]:
        """The videos of a set without questions: those found, and those gone that have not turned up elsewhere."""
        for clip in self._gone.values():
            try:
                self.find(clip.path, "")
            except ReelError:
                continue  # several new files have its name, so it is none of them
        left = set(self.moved.values())
        return [*(id for id in self._gone if id not in left), *self._found]
