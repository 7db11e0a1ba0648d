"""What a data set is made of, whatever files it came from."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Literal, NamedTuple
from unicodedata import normalize

from .errors import ReelError

SPLITS = ("train", "val", "test")
FOLDER_FPS = 3  # a folder of frames is a video at this rate, as DramaQA's are
TIME_SLACK = 1e-3  # containers round timestamps to milliseconds
SPAN_MARK = "#t="  # between a video's id and a span's times, as in a web address
COUNTS = range(1, 11)  # the answers to a question of the form "count"

Form = Literal["open", "options", "count"]  # of a question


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


class Span(NamedTuple):
    """Seconds from a video's first frame."""

    start: float
    end: float | None = None  # None is the video's end

    def clip_id(self, video: str) -> str:
        times = (f"{time:.3f}".rstrip("0").rstrip(".") for time in self if time is not None)
        return f"{video}{SPAN_MARK}{','.join(times)}"


class Clip(NamedTuple):
    """A video file, a folder of frames or a span of either, with people and subtitles in time order."""

    id: str
    path: str  # below the data set's folder, with forward slashes
    people: tuple[Person, ...] = ()
    subtitles: tuple[Subtitle, ...] = ()
    span: Span | None = None

    @property
    def video(self) -> str:
        """The id of the whole video."""
        return self.id.rpartition(SPAN_MARK)[0] if self.span else self.id

    def during(self, span: Span) -> Clip:
        """A span as a clip of its own, whose times count from its start."""
        start, end = span.start, float("inf") if span.end is None else span.end
        first, last = (bisect_left(self.people, time - TIME_SLACK, key=attrgetter("time")) for time in (start, end))
        people = tuple(person._replace(time=max(person.time - start, 0.0)) for person in self.people[first:last])
        subtitles = tuple(
            line._replace(start=max(line.start - start, 0.0), end=min(line.end, end) - start)
            for line in self.subtitles
            if line.start < end and (line.end > start or line.start >= start)
        )
        return Clip(span.clip_id(self.id), self.path, people, subtitles, span)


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
    other_answers: tuple[str, ...] = ()  # that are right too
    levels: tuple[str, ...] = ()  # further groups to score by, such as "memory 2" and "logic 3"
    shots: tuple[str, ...] = ()  # a scene's clips, in order
    options: tuple[str, ...] = ()  # to choose from, in the file's order; the answers are among them
    span: Span | None = None  # the part of the video that it is about
    is_count: bool = False  # its answer is one of COUNTS, and a near miss is better than a far one

    @property
    def form(self) -> Form:
        return "options" if self.options else "count" if self.is_count else "open"

    @property
    def answers(self) -> tuple[str, ...]:
        return () if self.answer is None else (self.answer, *self.other_answers)

    @property
    def video_ids(self) -> tuple[str, ...]:
        """The whole videos behind it."""
        return self.shots or (self.video,)

    @property
    def clip_ids(self) -> tuple[str, ...]:
        """What a head reads for it: the span, the scene's shots or the video."""
        return (self.span.clip_id(self.video),) if self.span else self.video_ids

    def accepts(self, prediction: str | None) -> bool:
        return any(is_correct(prediction, answer) for answer in self.answers)

    @property
    def particulars(self) -> tuple[object, ...]:
        """What it has beyond a video, a text and one answer. Most have nothing."""
        fields = self.other_answers, self.options, self.span, self.is_count
        return fields if any(fields) else ()

    def as_hashed(self) -> tuple[object, ...]:
        """A plain one goes without the last three fields, so that the digests in earlier runs still hold."""
        return self if self.particulars else self[:-3]


@dataclass(frozen=True, kw_only=True)
class Dataset:
    name: str
    root: Path
    clips: dict[str, Clip]  # whole videos: those that the questions name, or all where there are no questions
    questions: list[Question]
    sources: list[str]  # every question, mapping, subtitle and metadata file read, below `root`
    notes: list[str] = field(default_factory=list)  # what the user should know, a sentence each
    aliases: dict[str, str] = field(default_factory=dict)  # the set's own other names for its videos -> their ids
    faults: dict[str, str] = field(default_factory=dict)  # why some clip lacks its "subtitles" or its "people"
    spellings: dict[str, str] = field(default_factory=dict)  # of the answers that its files do not write in lower case
    reader: str = field(default="", compare=False)  # its name in READERS, if it has one
    metrics: tuple[str, ...] = field(default=(), compare=False)  # that its reader asks for beside accuracy
    # What the reading found out about the folder, for the cache to remember:
    contents: dict[str, Seen] = field(default_factory=dict, compare=False)  # of the clips that may have a copy
    moved: dict[str, str] = field(default_factory=dict, compare=False)  # a video's id -> the id that it had before
    unnamed: list[str] = field(default_factory=list, compare=False)  # the paths of the videos that no question names

    @cached_property
    def all_clips(self) -> dict[str, Clip]:
        return with_spans(self.clips, self.questions)

    def split(self, name: str) -> list[Question]:
        return [question for question in self.questions if question.split == name]

    def labelled(self, split: str | None = None) -> list[Question]:
        """Those with an answer, of one split or of all."""
        return [q for q in self.questions if q.answer is not None and split in (None, q.split)]

    def missing_videos(self) -> list[str]:
        """Videos that questions name and the folder lacks."""
        return sorted({q.video for q in self.questions if not all(clip in self.clips for clip in q.video_ids)})

    def asked_clips(self) -> list[Clip]:
        """Those that need features. A video whose questions are all about spans needs none as a whole."""
        cut = {question.video for question in self.questions if question.span}
        whole = {id for question in self.questions if not question.span for id in question.video_ids} if cut else ()
        return [clip for id, clip in self.all_clips.items() if id not in cut or id in whole]


def with_spans(videos: Mapping[str, Clip], questions: Iterable[Question]) -> dict[str, Clip]:
    """The videos, and each distinct span of them that a question is about."""
    asked = dict.fromkeys((q.video, q.span) for q in questions if q.span and q.video in videos)
    spans = {span.clip_id(video): videos[video].during(span) for video, span in asked}
    if id := min(spans.keys() & videos.keys(), default=None):
        raise ReelError(f"{videos[id].path} is named like a span of {spans[id].path}: rename it")
    return {**videos, **spans}


def nearest_count(number: float) -> int:
    return round(min(max(number, COUNTS[0]), COUNTS[-1]))


def normalise_answer(answer: str) -> str:
    """The spelling in which answers are stored: lower case, single spaces, and one encoding of each accent."""
    return normalize("NFC", " ".join(answer.lower().split()))


def answer_key(answer: str) -> str:
    """The one rule for answers: two are the same if their keys are. A final full stop makes no difference either."""
    return normalise_answer(answer).rstrip(" .")


def in_fixed_order(options: Iterable[str]) -> tuple[str, ...]:
    """Each once, and sorted: no head learns where an option stood, so that can have no say in its choice."""
    distinct = {answer_key(option): option for option in sorted(options, reverse=True)}
    return tuple(distinct[key] for key in sorted(distinct))


def word_f1(prediction: str, answer: str) -> float:
    """Exact match for one-word answers, and still informative for sentences."""
    said, wanted = (Counter(answer_key(text).split()) for text in (prediction, answer))
    return 2 * (said & wanted).total() / max(said.total() + wanted.total(), 1)


def is_correct(prediction: str | None, answer: str | None) -> bool:
    return prediction is not None and answer is not None and answer_key(prediction) == answer_key(answer)
