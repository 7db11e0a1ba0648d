"""A manifest's `questions` part: a data set as one reading of its folder found it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from reelqa.common.records import Clip, Question

from .spec import FORMAT


@dataclass(frozen=True, kw_only=True)
class Description:
    format: int = FORMAT
    root: str = ""
    first_root: str = ""  # where the folder stood when it got its id
    reader: str = ""  # its name in READERS; empty for the user's own set, and before format 3
    metrics: Sequence[str] = ()  # that it asks for, which scoring must know without a plug-in's code
    sources: dict[str, str] = field(default_factory=dict)  # the hash of each file that was read
    clips: list[Clip] = field(default_factory=list)
    former: list[Clip] = field(default_factory=list)  # those that no question names any more, as they last were
    unnamed: list[str] = field(default_factory=list)  # this and the next three are as in `Dataset`
    aliases: dict[str, str] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)
    spellings: dict[str, str] = field(default_factory=dict)
    questions: list[Question] = field(default_factory=list)
