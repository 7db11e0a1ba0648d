"""The user's own set: videos at any depth, and question files by split, in one piece, or not at all."""

import re
from collections.abc import Iterator, Mapping
from functools import cached_property

from reelqa.common.errors import ReelError, first_few
from reelqa.common.records import SPLITS, Clip, Question

from .columns import NoSuchColumns, Unsupported, unread_notes
from .questions import ANSWERED, ASKED, written_answers
from .reader import EmptyFolder, Reader
from .side_files import SIDE_SUFFIXES, SideFiles
from .splits import SPLIT_WORDS, split_named
from .tables import Row, read_rows
from .videos import list_clips, without_extension

# A file with such a name is meant to hold questions, so it is an error if it cannot be read as that.
QUESTION_FILE = re.compile(rf"(?:[\W_]|{'|'.join(SPLIT_WORDS)}|questions?|answers|qa|set)+", re.I)


class OwnSet(Reader):
    layout = (
        "videos/first.mp4, videos/second.gif ...  (any video files, or folders of frames)\n"
        "train.csv, val.csv, test.csv  (or one file, such as questions.xlsx; columns video, question, answer)"
    )
    types = None

    @cached_property
    def found(self) -> dict[str, Clip]:
        return list_clips(self.listing)

    @classmethod
    def spellings(cls, name: str, aliases: Mapping[str, str]) -> tuple[str, ...]:
        return ()

    def held_out(self, given: set[str]) -> tuple[str, ...]:
        return ("val",) if "test" in given else ("val", "test")

    def annotate(self, clips: dict[str, Clip]) -> dict[str, Clip]:
        side_files = SideFiles(self.root, self.listing)
        clips = {id: side_files.add_to(clip) for id, clip in clips.items()}
        self.sources += side_files.sources()
        self.faults = side_files.faults()
        self.notes += side_files.notes() + side_files.stray_notes()
        return clips

    def questions(self) -> list[Question]:
        files = self.question_tables()
        questions = []
        for split in SPLITS:
            if split in files:
                questions += self.read_file(self.choose(files[split], f"{split} questions"), split)
        if None in files and "train" in files:
            self.notes.append(f"Not read, since the name gives no split: {first_few(files[None])}.")
        elif None in files:
            whole = self.read_file(self.choose(files[None], "questions"), None)
            if twice := {question.split for question in whole} & files.keys():
                raise self.misshapen(f"{files[None][0]} and {files[min(twice)][0]} both hold {min(twice)} questions")
            questions = whole + questions
        if not (questions or self.found):
            raise EmptyFolder(self.misshapen("no videos or question files were found"))
        return questions

    def rows(self, path: str, split: str | None) -> Iterator[Row]:
        """Where a file's name gives its split, a column must not give another."""
        holds_something_else = False
        for where, row in self.table(path, ASKED if split == "test" else ANSWERED):
            written = row.get("split", "") if split else ""
            named = split_named(written) if written else None
            holds_something_else |= bool(written and not named)
            if named not in (None, split):
                raise ReelError(
                    f"{where}: the split is {row['split']!r}, but the file's name or folder says {split}. "
                    "Rename the file, as to questions.csv, or delete the column"
                )
            yield where, row
        self.notes += unread_notes(path, ["split"] * holds_something_else)

    def question_tables(self) -> dict[str | None, list[str]]:
        """The files that hold questions, by the split that their name or folder gives."""
        videos = {without_extension(clip.path) for clip in (*self.found.values(), *self.known.values())}
        files: dict[str | None, list[str]] = {}
        unsupported: dict[str | None, list[str]] = {}
        refusals: list[tuple[bool, ReelError]] = []  # whether the name promises questions, and the cause
        for path in self.tables:
            base = path.rpartition(".")[0]
            folder, _, name = base.rpartition("/")
            meant = bool(QUESTION_FILE.fullmatch(name)) and not path.lower().endswith(".txt")
            beside_video = videos & {base, base.rpartition(".")[0], folder}  # tools leave a.json or a.info.json there
            if path.lower().endswith(SIDE_SUFFIXES) or (beside_video and not meant):
                continue
            folders = self.listing.names_of(path[: path.rfind("/") + 1])
            by_folder = (SPLIT_WORDS.get(folder[:-1].rpartition("/")[2].lower()) for folder in folders)
            split = split_named(name) or next(filter(None, by_folder), None)
            try:
                rows = read_rows(self.root / path, ASKED if split == "test" else ANSWERED)
                if not split and _has_no_answers(rows):
                    raise NoSuchColumns(f"{self.root / path}: its column of answers is empty")
                files.setdefault(split, []).append(path)
            except Unsupported:
                unsupported.setdefault(split, []).append(path)
            except ReelError as error:
                if split and (meant or not isinstance(error, NoSuchColumns)):
                    raise
                if split_named(name):
                    self.notes.append(f"Not read: {error}.")
                elif self.is_unanswered(path):
                    self.notes.append(f"Not read, since it has no answers: {path}. `predict` can answer it.")
                else:
                    refusals.append((meant, error))
        for split, paths in unsupported.items():  # they hold questions, and are refused where they are the only ones
            if files.setdefault(split, paths) is not paths:
                self.notes.append(f"Not read, since some of its columns are not understood: {first_few(paths)}.")
        if refusals and "train" not in files and None not in files:
            meant, cause = max(refusals, key=lambda refusal: refusal[0])
            if meant:
                raise cause
            self.notes.append(f"Not read: {cause}.")
        return files

    def is_unanswered(self, path: str) -> bool:
        try:
            read_rows(self.root / path, ASKED)
        except ReelError:
            return False
        return True


def _has_no_answers(rows: Iterator[Row]) -> bool:
    """Whether every row's answer is empty, and none says that it is for test. A faulty row is reported later."""
    try:
        is_blank = (not written_answers(row, where) and "split" not in row for where, row in rows)
        return next(is_blank, False) and all(is_blank)
    except ReelError:
        return False
