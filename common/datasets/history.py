"""What earlier readings of a data set's folder found."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from ..records import Seen


@dataclass(frozen=True, kw_only=True)
class History:
    """The mappings are by video id."""

    videos: Mapping[str, Seen] = field(default_factory=dict)
    splits: Mapping[str, str] = field(default_factory=dict)
    replaced: Sequence[tuple[Seen, str]] = ()  # what videos were before they were replaced, with the split they had
    successors: Mapping[str, str] = field(default_factory=dict)  # the id that a video has since it moved
    unnamed: Collection[str] = ()  # videos that were in the folder, and that no question named
    # The size, if known, and the split of the videos in other folders of the same name: the set may have been copied.
    elsewhere: Mapping[str, tuple[int | None, str]] = field(default_factory=dict)
