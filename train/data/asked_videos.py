"""Making sure that a file of questions means the cached videos that its names lead to, and not others beside it."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from reelqa.cache.advice import command
from reelqa.common.content import content_key
from reelqa.common.datasets.folders import list_folder
from reelqa.common.datasets.questions import ASKED
from reelqa.common.datasets.tables import read_rows
from reelqa.common.datasets.videos import VideoNames, list_clips
from reelqa.common.errors import ReelError
from reelqa.common.files import is_readable

from .corpus import Corpus

DEPTH = 3  # of the folders below a file of questions that are searched; it may lie in a home folder
VIDEO_FOLDER = re.compile(r"videos?|clips?|gifs?|frames", re.I)  # searched too, where they stand beside its folder


class AskedVideos:
    """The videos that one file of questions names."""

    def __init__(self, corpus: Corpus, questions: Path, run: Path, options: Sequence[object] = ()) -> None:
        """`options` are the other words of the `predict` command, for advice."""
        self._options = options
        self._corpus, self._questions, self._run = corpus, questions, run
        self._folder = questions.parent
        self._listing = list_folder(self._folder, DEPTH)
        self._nearby = {self._folder: VideoNames(list_clips(self._listing))}
        above = self._folder.resolve().parent
        for name in filter(VIDEO_FOLDER.fullmatch, os.listdir(above) if is_readable(above) else ()):
            if os.path.isdir(above / name) and is_readable(above / name):
                self._nearby[above / name] = VideoNames(list_clips(list_folder(above / name, DEPTH)))
        # The set's own question files may name their videos by the paths of another machine.
        own_files = (corpus.dataset.root / name for name in corpus.dataset.sources)
        self._is_own_file = os.path.realpath(questions) in map(os.path.realpath, own_files)

    def _files(self, name: str) -> list[Path]:
        """What a name may mean outside the cache. A path counts from the file's folder or from the current one."""
        for path in self._folder / name, Path(name):
            if os.path.isfile(path):
                return [path]
        for folder, names in self._nearby.items():
            if clips := names.candidates(name):
                return [folder / clip.path for clip in clips]
        return []

    def find(self, name: str, where: str) -> str | None:
        """The cached video's id. A name that means another file is refused."""
        corpus, direct = self._corpus, self._listing.direct_path(name)
        if not (video := corpus.names.find(name, where) or corpus.names.find(direct, where)):
            return None
        cached = corpus.dataset.root / corpus.dataset.clips[video].path
        if Path(name) == cached:
            return video
        if not (files := self._files(name)):
            return video if self._is_own_file else corpus.find_video(direct, where)
        if any(self._is_cached_video(video, file) for file in files):
            return video
        raise ReelError(
            f"{where}: {name!r} could be {files[0]} or {cached}, which {corpus.dataset.name} has and which is another "
            f"video. For the first: {self.how_to_answer()} For the second, write its whole path."
        )

    def _is_cached_video(self, video: str, file: Path) -> bool:
        dataset = self._corpus.dataset
        clip = dataset.clips[video]
        if os.path.realpath(file) == os.path.realpath(dataset.root / clip.path):
            return True
        seen = self._corpus.manifest.contents.remembered(clip)
        return seen is not None and content_key(str(file)) == seen.key

    def how_to_answer(self) -> str:
        """A sentence with the command that answers the questions about new videos."""
        corpus = self._corpus
        if any(found.spec.imported and "weights" not in found.spec.settings for found in corpus.features):
            return "the run's features were imported, and no model is known that makes such."
        meant = [self._meant(name, where) for name, where in self._names().items()]
        folder: object = "FOLDER"
        if all(meant):
            files = [candidates[0].resolve() for candidates in meant]
            places = (place for place in (corpus.dataset.root, self._folder) if _hold(place, files))
            folder = next(places, os.path.commonpath([file.parent for file in files]))
        words = "predict", self._run, self._questions, "--videos", folder, *self._options
        return f"run `{command(corpus.cache.path, *words)}`."

    def _names(self) -> dict[str, str]:
        return {row["video"]: where for where, row in read_rows(self._questions, ASKED)}

    def _meant(self, name: str, where: str) -> list[Path]:
        """The files that a name may mean: outside the cache, or else the set's own."""
        if files := self._files(name):
            return files
        video = self._corpus.names.find(name, where)
        return [file] if video and (file := self._corpus.file_of(video)) else []


def _hold(folder: Path, files: Sequence[Path]) -> bool:
    return all(file.is_relative_to(folder.resolve()) for file in files)
