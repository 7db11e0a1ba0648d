"""What a data set is made of, whatever files it came from."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

SPLITS = ("train", "val", "test")
FOLDER_FPS = 3  # a folder of frames is a video at this rate, as DramaQA's are


class Box(NamedTuple):
    """Corners in pixels of the frame as a player shows it. They may lie outside the frame."""

    left: float
    top: float
    right: float
    bottom: float


class Person(NamedTuple):
    """One person in one frame. Unknown labels are empty."""

    time: float  # seconds from the clip's first frame
    name: str = ""
    behavior: str = ""
    emotion: str = ""
    box: Box | None = None


class Subtitle(NamedTuple):
    start: float
    end: float
    speaker: str
    text: str


class Clip(NamedTuple):
    """A video file or a folder of frames, with people and subtitles in time order."""

    id: str
    path: str  # below the data set's folder, with forward slashes
    people: tuple[Person, ...] = ()
    subtitles: tuple[Subtitle, ...] = ()


class Seen(NamedTuple):
    """A video file or frame folder as it was when it was hashed."""

    key: str
    path: str
    size: int
    mtime: int


class Question(NamedTuple):
    id: str  # unique within its split
    split: str
    video: str  # a clip's id, a scene's id, or the name of a video that was not found
    text: str
    answer: str | None = None
    type: str = ""
    other_answers: tuple[str, ...] = ()  # further references, for WUPS
    levels: tuple[str, ...] = ()  # further groups to score by, such as "memory 2" and "logic 3"
    shots: tuple[str, ...] = ()  # a scene's clips, in order

    @property
    def clip_ids(self) -> tuple[str, ...]:
        return self.shots or (self.video,)


@dataclass(frozen=True, kw_only=True)
class Dataset:
    name: str
    root: Path
    clips: dict[str, Clip]  # those that the questions name, or every video where there are no questions
    questions: list[Question]
    sources: list[str]  # every question, mapping, subtitle and metadata file read, below `root`
    notes: list[str] = field(default_factory=list)  # what the user should know, a sentence each
    aliases: dict[str, str] = field(default_factory=dict)  # the set's own other names for its videos -> their ids
    faults: dict[str, str] = field(default_factory=dict)  # why some clip lacks its "subtitles" or its "people"
    reader: str = field(default="", compare=False)  # its name in READERS, if it has one
    metrics: tuple[str, ...] = field(default=(), compare=False)  # that its reader asks for beside accuracy
    # What the reading found out about the folder, for the cache to remember:
    contents: dict[str, Seen] = field(default_factory=dict, compare=False)  # of the clips that may have a copy
    moved: dict[str, str] = field(default_factory=dict, compare=False)  # a video's id -> the id that it had before
    unnamed: list[str] = field(default_factory=list, compare=False)  # the paths of the videos that no question names

    def split(self, name: str) -> list[Question]:
        return [question for question in self.questions if question.split == name]

    def missing_videos(self) -> list[str]:
        """Videos that questions name and the folder lacks."""
        return sorted({q.video for q in self.questions if not all(clip in self.clips for clip in q.clip_ids)})


def normalise_answer(answer: str) -> str:
    """The spelling in which answers are stored: lower case, single spaces, and one encoding of each accent."""
    return normalize("NFC", " ".join(answer.lower().split()))


def answer_key(answer: str) -> str:
    """The one rule for answers: two are the same if their keys are. A final full stop makes no difference either."""
    return normalise_answer(answer).rstrip(" .")


def is_correct(prediction: str | None, answer: str | None) -> bool:
    return prediction is not None and answer is not None and answer_key(prediction) == answer_key(answer)
