"""Following a name to its video in a folder whose videos may have been moved or deleted since it was last read."""

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from posixpath import basename, dirname, join

from reelqa.common.content import Contents
from reelqa.common.errors import ReelError
from reelqa.common.records import Clip

from .history import History
from .videos import Spellings, VideoNames, loose_stem, written_folder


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
        self._found, self._known, self._history = found, known, history
        self._contents, self._spellings = contents, spellings
        self._present = VideoNames(found, spellings)
        self.moved = self._unchanged_moves()  # new id -> old id
        self.doubts: dict[str, ReelError] = {}  # new files that may be a video that is gone, or another one
        left = set(self.moved.values())
        self._gone = {id: clip for id, clip in known.items() if id not in found and id not in left}
        self._folder_moves: dict[str, set[str]] = {}  # where each folder's videos have gone
        for new, old in self.moved.items():
            self._folder_moves.setdefault(dirname(old), set()).add(dirname(new))
        self._were_there = {*known, *self.moved, *self._bystanders()}
        self._routes: dict[str, set[str]] = {}  # for a new file, the folders in the names that led to it

    def _unchanged_moves(self) -> dict[str, str]:
        """A video that is gone has moved if a file of its name elsewhere has its content."""
        recorded = self._contents.seen
        gone = {id: recorded[id].key for id in self._known if id not in self._found and id in recorded}
        stems = set(map(loose_stem, gone))
        namesakes = [clip for clip in self._found.values() if loose_stem(clip.id) in stems] if gone else []
        places = {(loose_stem(id), seen.key): id for id, seen in self._contents.recognise(namesakes).items()}
        return {new: old for old, key in gone.items() if (new := places.get((loose_stem(old), key)))}

    def _bystanders(self) -> list[str]:
        """The videos that were in the folder at the last reading, though no question named them."""
        paths, since = set(self._history.unnamed), self._history.unnamed_before
        destinations = set().union(*self._folder_moves.values())

        def is_older(clip: Clip) -> bool:
            with suppress(OSError):
                return dirname(clip.id) not in destinations and os.stat(self._contents.path(clip)).st_ctime_ns < since
            return False

        unknown = [clip for clip in self._found.values() if clip.id not in self._known] if self._gone else []
        return [clip.id for clip in unknown if clip.path in paths or (since and is_older(clip))]

    @cached_property
    def _before(self) -> VideoNames:
        """The videos that a name could mean at the last reading."""
        stayed = {id: clip for id, clip in self._found.items() if id in self._were_there}
        return VideoNames(self._gone | stayed, self._spellings)

    @cached_property
    def _arrivals(self) -> VideoNames:
        return VideoNames({id: clip for id, clip in self._found.items() if id not in self._were_there}, self._spellings)

    @cached_property
    def _successors(self) -> dict[str, str]:
        just_moved = {old: new for new, old in self.moved.items()}
        earlier = {old: just_moved.get(new, new) for old, new in self._history.successors.items()}
        return {old: new for old, new in (earlier | just_moved).items() if new in self._found or new in self._known}

    @cached_property
    def _old_places(self) -> VideoNames:
        return VideoNames({old: Clip(old, old) for old in self._successors}, self._spellings)

    def find(self, name: str, where: str) -> str | None:
        meant = self._before.find(name, where) if self._gone else None
        if meant is not None and meant in self._gone:
            return self._gone_or_arrived(self._gone[meant], name, where)
        if present := self._present.find(name, where):
            if self._gone and present not in self._were_there:
                self._routes.setdefault(present, set()).add(written_folder(name))
            return present
        old = self._old_places.find(name, where)
        return self._successors[old] if old else None

    def _gone_or_arrived(self, gone: Clip, name: str, where: str) -> str:
        """For a name that meant a video which is gone, and may fit a new file too."""
        if not (arrival := self._arrival_for(gone, name, where)):
            # With no questions to tell by, the last reading took a moved and changed video for a second one.
            is_settled = self._history.had_questions or _spells_out(name, gone.id)
            if not is_settled and (namesakes := self._present.candidates(name)):
                raise _ambiguous(name, where, gone, namesakes[0])
            return gone.id
        self._routes.setdefault(arrival, set()).add(written_folder(name))
        old_folder, new_folder = dirname(gone.id), dirname(arrival)
        is_content_unknown = gone.id not in self._contents.seen  # its features were imported
        if is_content_unknown or new_folder in (old_folder, *self._folder_moves.get(old_folder, ())):
            self.moved[arrival] = gone.id
        elif not _spells_out(name, arrival):
            self.doubts[arrival] = _ambiguous(name, where, gone, self._found[arrival])
        return arrival

    def _arrival_for(self, gone: Clip, name: str, where: str) -> str | None:
        """The new file that a name may mean in place of the video that is gone."""
        for folder in sorted(self._folder_moves.get(dirname(gone.id), ())):
            if (beside_the_others := join(folder, basename(gone.id))) in self._arrivals.clips:
                return beside_the_others
        if not _spells_out(name, gone.id):
            return self._arrivals.find(name, where)
        # week2/videos/a.mp4 spells out the folder of videos/a.mp4 too, but means the file that has all of it.
        deeper = (clip.id for clip in self._arrivals.candidates(name) if len(dirname(clip.id)) > len(dirname(gone.id)))
        return next((video for video in deeper if _spells_out(name, video)), None)

    def newcomers(self) -> list[str]:
        """The paths of new files that were taken for a video that is gone, though the questions tell them apart."""
        disputed = (video for video in (*self.moved, *self.doubts) if len(self._routes.get(video, ())) > 1)
        return [self._found[video].path for video in disputed]

    def every_video(self) -> list[str]:
        """The videos of a set without questions: those found, and those gone that have not turned up elsewhere."""
        for clip in self._gone.values():
            with suppress(ReelError):  # without a question, nothing says which of its namesakes it is
                self._gone_or_arrived(clip, clip.path.rpartition("/")[2], "")
        left = set(self.moved.values())
        return [*(id for id in self._gone if id not in left), *self._found]


def _ambiguous(name: str, where: str, gone: Clip, present: Clip) -> ReelError:
    old, new = gone.path, present.path
    return ReelError(
        f"{where}: {name!r} could be {old}, which was extracted and is gone, or {new}, with other content. "
        f"Write ./{new} for that file, or ./{old} to go on with the features of the old one."
    )


def _spells_out(name: str, video: str) -> bool:
    """Whether a name gives a video's whole folder. For the top one, that takes ./ in front."""
    folder, written = dirname(video), written_folder(name)
    return f"/{written}".endswith(f"/{folder}") if folder else name.startswith("./") and not written
