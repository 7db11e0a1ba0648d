"""What every reader does: find the question files, tie their rows to videos, and complete the splits."""

import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from ..errors import ReelError
from ..records import SPLITS, Clip, Dataset, Question
from .files import files_ending, list_folder, some
from .questions import ANSWERED, ASKED, make_questions
from .splits import SPLIT_WORDS, hold_out, overlaps
from .tables import TABLE_SUFFIXES, Row, read_rows
from .videos import VIDEO_SUFFIXES, plain_number, stem


class Reader:
    """One reading of one folder. As it stands it reads a published set whose videos are known by their file's stem."""

    layout: ClassVar[str]  # the folder's contents, as shown in messages
    features: ClassVar[tuple[str, ...]] = ("clip",)
    # Patterns for a question file's lower-case path without the extension, the official one first. All splits come
    # from one pattern: a repackaging's val may be part of the official train.
    question_files: ClassVar[tuple[str, ...]] = ("{split}",)
    video_suffix: ClassVar[str] = ".mp4"  # preferred where a video is there twice
    types: ClassVar[Mapping[str, str] | None] = {}

    def __init__(self, name: str, root: Path, known: Mapping[str, Clip]) -> None:
        self.name, self.root, self.known = name, root, known
        self.listing = list_folder(root)
        self.sources: list[str] = []
        self.notes: list[str] = []

    def read(self) -> Dataset:
        questions = self.questions()
        given = {question.split for question in questions}
        if "train" in given and "val" not in given:
            questions, note = hold_out(questions, self.held_out(given))
            self.notes.append(note)
        elif questions and "train" not in given:
            self.notes.append("No train questions were found.")
        tests = [question.answer for question in questions if question.split == "test"]
        if 0 < tests.count(None) < len(tests):
            self.notes.append(f"Test questions without an answer: {tests.count(None):,} of {len(tests):,}.")
        clips = {**self.known, **self.found}
        named = dict.fromkeys(id for question in questions for id in question.clip_ids) or clips
        clips = self.annotate({id: clips[id] for id in named if id in clips})
        return Dataset(
            name=self.name,
            root=self.root,
            clips=clips,
            questions=questions,
            sources=sorted(set(self.sources)),
            notes=self.notes + overlaps(questions),
        )

    def held_out(self, given: set[str]) -> tuple[str, ...]:
        return ("val",)

    def annotate(self, clips: dict[str, Clip]) -> dict[str, Clip]:
        """Add people and subtitles."""
        return clips

    @cached_property
    def found(self) -> dict[str, Clip]:
        """The videos in the folder."""
        paths = files_ending(self.listing, VIDEO_SUFFIXES)
        clips: dict[str, Clip] = {}
        for path in sorted(paths, key=lambda path: not path.lower().endswith(self.video_suffix)):
            if (id := path[path.rfind("/") + 1 : path.rfind(".")]) not in clips:
                clips[id] = Clip(id, path)
        if len(clips) < len(paths):
            spare = sorted(set(paths) - {clip.path for clip in clips.values()})
            self.notes.append(f"Not used, since another video has the same name: {some(spare)}.")
        return clips

    def stems(self, name: str) -> tuple[str, ...]:
        """What the video that a question file calls `name` may be called on disk, the usual name first."""
        return (name,)

    def find_video(self, name: str, where: str) -> str:
        if name in self.found:
            return name
        stems = self.stems(plain_number(stem(name)))
        return next((id for clips in (self.found, self.known) for id in (*stems, name) if id in clips), stems[0])

    @cached_property
    def tables(self) -> list[str]:
        return files_ending(self.listing, TABLE_SUFFIXES)

    def files_named(self, pattern: str) -> list[str]:
        """The tables whose lower-case path, without its extension, ends in this pattern."""
        ending = re.compile(f"(?:^|/)(?:{pattern})\\.\\w+$", re.I)
        return [path for path in self.tables if ending.search(path)]

    def choose(self, paths: list[str], what: str) -> str:
        """The one of these files that lies nearest the top."""
        depth = min(path.count("/") for path in paths)
        top = [path for path in paths if path.count("/") == depth]
        if len(top) > 1:
            raise ReelError(f"{self.root}: {some(top)} could each be the {what}; keep one in this folder")
        if len(paths) > 1:
            self.notes.append(f"Read {top[0]} as the {what}, and not {some([p for p in paths if p != top[0]])}.")
        self.sources.append(top[0])
        return top[0]

    def split_files(self) -> dict[str, list[str]]:
        spellings = {split: "|".join(word for word in SPLIT_WORDS if SPLIT_WORDS[word] == split) for split in SPLITS}
        for pattern in self.question_files:
            files = {
                split: self.files_named(pattern.format(split=f"(?:{words})")) for split, words in spellings.items()
            }
            if any(files.values()):
                return files
        raise self.misshapen("no question files were found")

    def questions(self) -> list[Question]:
        questions = []
        for split, paths in self.split_files().items():
            if paths:
                questions += self.read_file(self.choose(paths, f"{split} questions"), split)
        return questions

    def read_file(self, path: str, split: str | None) -> list[Question]:
        if questions := make_questions(self.rows(path, split), split, self.find_video, self.types):
            return questions
        raise ReelError(f"{self.root / path}: the file holds no questions")

    def rows(self, path: str, split: str | None) -> Iterable[Row]:
        return read_rows(self.root / path, ASKED if split == "test" else ANSWERED)

    def misshapen(self, problem: str) -> ReelError:
        return ReelError(f"{self.root}: {problem}. {self.describe(self.name)}")

    @classmethod
    def describe(cls, name: str) -> str:
        lines = "".join(f"\n    {line}" for line in cls.layout.splitlines())
        return f"The folder of {name} (data/{name}, or --data DIR) should hold, at any depth:{lines}"
