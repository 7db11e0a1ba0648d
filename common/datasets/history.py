"""What earlier readings of a data set's folder found."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from reelqa.common.records import Seen


@dataclass(frozen=True, kw_only=True)
class History:
    """The mappings are by video id."""

    videos: Mapping[str, Seen] = field(default_factory=dict)
    splits: Mapping[str, str] = field(default_factory=dict)
    replaced: Sequence[tuple[Seen, str]] = ()  # what videos were before they were replaced, with the split they had
    successors: Mapping[str, str] = field(default_factory=dict)  # the id that a video has since it moved
    had_questions: bool = True
    unnamed: Collection[str] = ()  # the paths of the videos that were in the folder, and that no question named
    unnamed_before: int = 0  # where they are not known: the time of that reading, in nanoseconds
    # The content, if known, and the split of the videos in other folders of this name: it may have been copied.
    elsewhere: Mapping[str, tuple[Seen | None, str]] = field(default_factory=dict)
