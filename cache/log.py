"""What a manifest has learned of each video, from one reading of its folder to the next."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reelqa.common.records import SPAN_MARK, Seen

Origins = dict[str, str | None]  # a video's id now -> its id at some earlier time; None for a place that was left since


@dataclass
class Log:
    """The `videos` parts, merged in order."""

    videos: dict[str, Seen] = field(default_factory=dict)  # by id
    splits: dict[str, str] = field(default_factory=dict)  # by id
    successors: dict[str, str] = field(default_factory=dict)  # by an id that a video had, the one that it has now
    checked: dict[str, int] = field(default_factory=dict)  # by key, the latest decoder that gives what the first gave
    kept: set[str] = field(default_factory=set)  # keys of boxes and spans that have since been changed or taken away
    # By id, what the video was before it was replaced and the split that it then had, the oldest first:
    replaced: dict[str, list[tuple[Seen, str | None]]] = field(default_factory=dict)
    stored: dict[str, set[str]] = field(default_factory=dict)  # by feature set, the ids known to have had rows in it
    without_receipts: set[str] = field(default_factory=set)  # ids last recorded in format 1
    skipped: dict[Path, Exception] = field(default_factory=dict)  # parts that could not be read
    _origins: dict[str | None, Origins] = field(default_factory=lambda: {None: {}})  # by import; None for the start

    def add(self, part: Mapping[str, Any]) -> None:
        changed = set()
        for video, seen in part.get("videos", {}).items():
            before = self.videos.get(video)
            if before and before.key != seen.key:
                self.replaced.setdefault(video, []).append((before, self.splits.get(video)))
                changed.add(video)
            self.videos[video] = seen
        for clips in self.stored.values() if changed else ():
            clips -= changed | {clip for clip in clips if clip.rpartition(SPAN_MARK)[0] in changed}
        if part.get("format") == 1:
            self.without_receipts.update(part["videos"])
        else:
            self.without_receipts.difference_update(part.get("videos", ()))
        for feature_set in part.get("dropped", ()):
            self.stored.pop(feature_set, None)
        for feature_set, videos in part.get("stored", {}).items():
            self.stored.setdefault(feature_set, set()).update(videos)
        self.splits |= part.get("splits", {})
        self.checked |= part.get("checked", {})
        self.kept.update(part.get("kept", ()))
        self._add_moves(part.get("moved", {}))
        for feature_set in part.get("imported", ()):
            self._origins[feature_set] = {}

    def _add_moves(self, moved: Mapping[str, str]) -> None:
        moves = {old: new for new, old in moved.items() if self.successors.get(old) != new}  # ranks each log them
        if not moves:
            return
        followed = {old: moves.get(new, new) for old, new in self.successors.items()} | moves
        self.successors = {old: new for old, new in followed.items() if old != new}
        for origins in self._origins.values():
            arrived = {new: origins.get(old, old) for old, new in moves.items()}
            origins.update(dict.fromkeys(moves) | arrived)

    def id_at_import(self, video: str, feature_set: str) -> str | None:
        """What a video was called when a feature set was imported. None where its id was then another video's."""
        return self._origins.get(feature_set, self._origins[None]).get(video, video)
