"""The user's own set: videos at any depth, and question files by split, in one piece, or not at all."""

import re
from functools import cached_property

from ..errors import ReelError
from ..records import SPLITS, Clip, Question
from .files import files_ending, some
from .questions import ANSWERED, ASKED
from .reader import Reader
from .side_files import SIDE_SUFFIXES, SideFiles
from .splits import SPLIT_WORDS, split_named
from .tables import NoSuchColumns, read_rows
from .videos import VideoNames, list_clips, without_extension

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

    @cached_property
    def names(self) -> tuple[VideoNames, VideoNames]:
        return VideoNames(self.found), VideoNames(self.known)

    def find_video(self, name: str, where: str) -> str:
        # An exact id comes first: a.mp4 that was moved away is not the other/a.mp4 that stayed.
        if (id := without_extension(name)) in self.known and id not in self.found and name not in self.found:
            return id
        return self.names[0].find(name, where) or self.names[1].find(name, where) or name

    def held_out(self, given: set[str]) -> tuple[str, ...]:
        return ("val",) if "test" in given else ("val", "test")

    def annotate(self, clips: dict[str, Clip]) -> dict[str, Clip]:
        side_files = SideFiles(self.root, files_ending(self.listing, SIDE_SUFFIXES))
        clips = {id: side_files.add_to(clip) for id, clip in clips.items()}
        self.sources += side_files.read
        return clips

    def questions(self) -> list[Question]:
        files = self.question_tables()
        questions = []
        for split in SPLITS:
            if split in files:
                questions += self.read_file(self.choose(files[split], f"{split} questions"), split)
        if None in files and "train" in files:
            self.notes.append(f"Not read, since the name gives no split: {some(files[None])}.")
        elif None in files:
            whole = self.read_file(self.choose(files[None], "questions"), None)
            if twice := {question.split for question in whole} & files.keys():
                raise self.misshapen(f"{files[None][0]} and {files[min(twice)][0]} both hold {min(twice)} questions")
            questions = whole + questions
        if not (questions or self.found or self.known):
            raise self.misshapen("no videos or question files were found")
        return questions

    def question_tables(self) -> dict[str | None, list[str]]:
        """The files that hold questions, by the split that their name or folder gives."""
        videos = {without_extension(clip.path) for clip in (*self.found.values(), *self.known.values())}
        files: dict[str | None, list[str]] = {}
        refusals: list[tuple[bool, ReelError]] = []  # whether the name promises questions, and the cause
        for path in self.tables:
            base = path.rpartition(".")[0]
            folder, _, name = base.rpartition("/")
            meant = bool(QUESTION_FILE.fullmatch(name)) and not path.lower().endswith(".txt")
            beside_video = videos & {base, base.rpartition(".")[0], folder}  # tools leave a.json or a.info.json there
            if path.lower().endswith(SIDE_SUFFIXES) or (beside_video and not meant):
                continue
            split = split_named(name) or SPLIT_WORDS.get(folder.rpartition("/")[2].lower())
            try:
                next(read_rows(self.root / path, ASKED if split == "test" else ANSWERED), None)
                files.setdefault(split, []).append(path)
            except ReelError as error:
                if split and (meant or not isinstance(error, NoSuchColumns)):
                    raise
                if split_named(name):
                    self.notes.append(f"Not read: {error}.")
                else:
                    refusals.append((meant, error))
        if refusals and "train" not in files and None not in files:
            meant, cause = max(refusals, key=lambda refusal: refusal[0])
            if meant:
                raise cause
            self.notes.append(f"Not read: {cause}.")
        return files
