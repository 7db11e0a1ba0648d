"""What earlier readings of a data set's folder found."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from ..records import Seen


@dataclass(frozen=True, kw_only=True)
class History:
    """Everything is by video id."""

    videos: Mapping[str, Seen] = field(default_factory=dict)
    splits: Mapping[str, str] = field(default_factory=dict)
    moved: Mapping[str, str] = field(default_factory=dict)  # to the id that the video had before
    unnamed: Collection[str] = ()  # videos that were in the folder, and that no question named
    # The size, if known, and the split of the videos in other folders of the same name: the set may have been copied.
    elsewhere: Mapping[str, tuple[int | None, str]] = field(default_factory=dict)


def earlier_ids(video: str, moved: Mapping[str, str]) -> list[str]:
    """A video's id, then those that it had before, the latest first."""
    ids = [video]
    while ids[-1] in moved and moved[ids[-1]] not in ids:
        ids.append(moved[ids[-1]])
    return ids
