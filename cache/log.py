"""What a manifest has learned of each video, from one reading of its folder to the next."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..common.records import Seen


@dataclass
class Log:
    """The `videos` parts, merged in order."""

    videos: dict[str, Seen] = field(default_factory=dict)  # by id
    splits: dict[str, str] = field(default_factory=dict)  # by id
    moved: dict[str, str] = field(default_factory=dict)  # by id, the id before
    checked: dict[str, int] = field(default_factory=dict)  # by key, the latest decoder that gives what the first gave
    replaced: dict[str, list[str]] = field(default_factory=dict)  # by id, the keys before, the oldest first
    without_receipts: set[str] = field(default_factory=set)  # ids last recorded in format 1
    skipped: dict[Path, Exception] = field(default_factory=dict)  # parts that could not be read

    def add(self, part: Mapping[str, Any]) -> None:
        for video, fields in part.get("videos", {}).items():
            seen, before = Seen(*fields), self.videos.get(video)
            if before and before.key != seen.key:
                self.replaced.setdefault(video, []).append(before.key)
            self.videos[video] = seen
        if part.get("format") == 1:
            self.without_receipts.update(part["videos"])
        else:
            self.without_receipts.difference_update(part.get("videos", ()))
        self.splits |= part.get("splits", {})
        self.moved |= part.get("moved", {})
        self.checked |= part.get("checked", {})
