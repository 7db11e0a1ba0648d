"""What every reader does: find the question files, tie their rows to videos, and complete the splits."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from reelqa.common.content import Contents, stamp
from reelqa.common.errors import ReelError, first_few
from reelqa.common.grouping import grouped
from reelqa.common.records import SPLITS, Clip, Dataset, Question

from .columns import Columns, unread_notes
from .files import files_ending
from .finder import VideoFinder
from .folders import list_folder
from .history import History
from .options import AnswerKey, read_options
from .questions import ANSWERED, ASKED, in_lower_case, make_questions
from .splits import SPLIT_WORDS, hold_out, overlaps
from .tables import TABLE_SUFFIXES, Row, read_rows
from .videos import VIDEO_SUFFIXES, plain_number, stem, without_extension


class EmptyFolder(ReelError):
    """There is nothing to read."""


class Reader:
    """One reading of one folder. As it stands it reads a published set whose videos are known by their file's stem."""

    layout: ClassVar[str] = "train.csv, val.csv, test.csv\nvideos/first.mp4 ..."  # the folder, as shown in messages
    features: ClassVar[tuple[str, ...]] = ("clip",)  # the kinds that `extract` makes by default
    metrics: ClassVar[tuple[str, ...]] = ()  # beside accuracy: "wups"
    paper_settings: ClassVar[Mapping[str, int]] = {}  # where the DiffAns paper has values of its own for this set
    # Patterns for a question file's lower-case path without the extension, the official one first. All splits come
    # from one pattern: a repackaging's val may be part of the official train.
    question_files: ClassVar[tuple[str, ...]] = ("{split}",)
    video_suffix: ClassVar[str] = ".mp4"  # preferred where a video is there twice
    types: ClassVar[Mapping[str, str] | None] = {}
    number_prefix: ClassVar[str | None] = None  # where the set numbers its videos: what an id has before the number
    parent: ClassVar[str | None] = None  # the set whose folder and videos it shares
    options_count_from_0: ClassVar[bool] = False  # where the set is known to number its answers so

    def __init__(self, name: str, root: Path, known: Mapping[str, Clip], history: History) -> None:
        self.name, self.root, self.known, self.history = name, root, known, history
        self.listing = list_folder(root)
        self.contents = Contents(root, history.videos, [seen for seen, _ in history.replaced])
        self.sources: list[str] = []
        self.faults: dict[str, str] = {}
        self.answer_spellings: dict[str, str] = {}
        self.answer_key = AnswerKey(self.options_count_from_0)
        self.notes = list(self.listing.notes)

    def read(self) -> Dataset:
        questions = self.questions()
        if newcomers := self.finder.newcomers():
            history = replace(self.history, unnamed=[*self.history.unnamed, *newcomers])
            return type(self)(self.name, self.root, self.known, history).read()
        if self.finder.doubts:
            raise next(iter(self.finder.doubts.values()))
        clips = {**self.known, **self.found}
        named = [id for question in questions for id in question.video_ids] or self.finder.every_video()
        clips = self.annotate({id: clips[id] for id in named if id in clips})
        contents = self.contents.recognise(clips.values(), among_themselves=bool(questions))
        keys = {video: seen.key for video, seen in contents.items()}
        given = {question.split for question in questions}
        if "train" in given and "val" not in given:
            questions, note = hold_out(questions, self.held_out(given), self.recorded_splits(questions, keys), keys)
            self.notes.append(note)
        elif questions and "train" not in given:
            self.notes.append("No train questions were found.")
        tests = [question.answer for question in questions if question.split == "test"]
        if 0 < tests.count(None) < len(tests):
            self.notes.append(f"Test questions without an answer: {tests.count(None):,} of {len(tests):,}.")
        moved = {new: old for new, old in self.finder.moved.items() if new in clips}
        if moves := [f"{old} is {new}" for new, old in sorted(moved.items())]:
            self.notes.append(f"Videos found in other places than before: {len(moves):,} ({first_few(moves)}).")
        return Dataset(
            name=self.name,
            root=self.root,
            clips=clips,
            questions=questions,
            sources=sorted(set(self.sources)),
            notes=self.notes + overlaps(questions, keys),
            aliases={alias: id for alias, id in self.aliases.items() if id in clips},
            faults=self.faults,
            spellings=self.answer_spellings,
            metrics=self.metrics,
            contents=contents,
            moved=moved,
            unnamed=sorted(clip.path for id, clip in self.found.items() if id not in clips),
        )

    def recorded_splits(self, questions: list[Question], keys: Mapping[str, str]) -> dict[str, str]:
        """The split that each video had at an earlier reading. Its content counts for more than its name."""
        history = self.history
        current = [(seen, history.splits[video]) for video, seen in history.videos.items() if video in history.splits]
        by_content = grouped((seen.key, split) for seen, split in (*current, *history.replaced))
        recorded, videos = {}, {question.video for question in questions}
        for video in videos:
            by_name = history.splits.get(video) or history.splits.get(self.finder.moved.get(video, ""))
            of_copies = by_content.get(keys.get(video, ""))
            if of_copies and by_name not in of_copies:
                recorded[video] = min(of_copies, key=SPLITS.index)
            elif by_name:
                recorded[video] = by_name
        return recorded | self.splits_elsewhere(videos - recorded.keys())

    def splits_elsewhere(self, videos: set[str]) -> dict[str, str]:
        """Their splits in the folder that this one may be a copy of. Name and size tell enough, and save hashing."""
        elsewhere, splits = self.history.elsewhere, {}
        for video in videos & elsewhere.keys():
            seen, split = elsewhere[video]
            with suppress(OSError):
                if not (seen and video in self.found) or stamp(self.contents.path(self.found[video]))[0] == seen.size:
                    splits[video] = split
        theirs = [(seen, split) for seen, split in elsewhere.values() if seen]
        by_content = {seen.key: split for seen, split in sorted(theirs, key=lambda pair: -SPLITS.index(pair[1]))}
        renamed = [self.found[video] for video in (videos - splits.keys()) & self.found.keys()] if theirs else []
        now = Contents(self.root, self.contents.seen, (seen for seen, _ in theirs)).recognise(renamed)
        return splits | {video: by_content[seen.key] for video, seen in now.items() if seen.key in by_content}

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
            self.notes.append(f"Not used, since another video has the same name: {first_few(spare)}.")
        return clips

    @cached_property
    def aliases(self) -> dict[str, str]:
        """The set's own other names for its videos, and the ids that they stand for."""
        return {}

    @classmethod
    def spellings(cls, name: str, aliases: Mapping[str, str]) -> tuple[str, ...]:
        """What the video that a question file calls `name` may be called on disk, the usual name first."""
        plain = plain_number(stem(name))
        numbered = f"{cls.number_prefix}{plain}" if cls.number_prefix and plain.isdigit() else plain
        return aliases.get(numbered, numbered), numbered

    @cached_property
    def finder(self) -> VideoFinder:
        return VideoFinder(
            self.found, self.known, self.history, self.contents, lambda name: self.spellings(name, self.aliases)
        )

    def find_video(self, name: str, where: str) -> str:
        """A video that is nowhere gets the name that it should have."""
        return self.finder.find(name, where) or (*self.spellings(name, self.aliases), name)[0]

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
            raise ReelError(f"{self.root}: {first_few(top)} could each be the {what}; keep one in this folder")
        if len(paths) > 1:
            self.notes.append(f"Read {top[0]} as the {what}, and not {first_few([p for p in paths if p != top[0]])}.")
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
        raise EmptyFolder(self.misshapen("no question files were found"))

    def questions(self) -> list[Question]:
        questions = []
        for split, paths in self.split_files().items():
            if paths:
                questions += self.read_file(self.choose(paths, f"{split} questions"), split)
        return questions

    def read_file(self, path: str, split: str | None) -> list[Question]:
        def find_video(name: str, where: str) -> str:
            # A video that was extracted under a link's name keeps it, and with it its features and its split.
            is_known = name in self.known or without_extension(name) in self.known
            return self.find_video(name if is_known else self.listing.direct_path(name), where)

        written = make_questions(self.rows(path, split), split, find_video, self.types, self.answer_key)
        if not written:
            raise ReelError(f"{self.root / path}: the file holds no questions")
        questions, spellings = in_lower_case(written)
        if split in (None, "train"):
            self.answer_spellings |= spellings
        return questions

    def has_options(self, path: str) -> bool:
        """By its first row. A faulty file is reported when it is read."""
        with suppress(ReelError):
            for where, row in read_rows(self.root / path, ASKED):
                return bool(read_options(row, where).texts)
        return False

    def rows(self, path: str, split: str | None) -> Iterable[Row]:
        columns = ASKED if split == "test" else ANSWERED
        if split:
            columns = columns.without("split")
        if self.types == {}:
            columns = columns.without("type")
        return self.table(path, columns)

    def table(self, path: str, columns: Columns) -> Iterator[Row]:
        """A file's rows. Its other columns are named in the notes."""
        unread: list[str] = []
        yield from read_rows(self.root / path, columns, unread)
        self.notes += unread_notes(path, unread)

    def misshapen(self, problem: str) -> ReelError:
        return ReelError(f"{self.root}: {problem}. {self.describe(self.name)}")

    @classmethod
    def describe(cls, name: str) -> str:
        lines = "".join(f"\n    {line}" for line in cls.layout.splitlines())
        return f"The folder of {name} (data/{cls.parent or name}, or --data DIR) should hold, at any depth:{lines}"
