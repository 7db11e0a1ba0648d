"""Making sure that a file of questions means the cached videos that its names lead to, and not others beside it."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from ..cache.advice import command, extract_command
from ..cache.manifest import folder_id
from ..common.content import content_key
from ..common.datasets import READERS
from ..common.datasets.folders import list_folder
from ..common.datasets.videos import VideoNames, list_clips
from ..common.errors import ReelError
from .corpus import Corpus

DEPTH = 3  # of the folders below a file of questions that are searched; it may lie in a home folder


def cached_video_finder(corpus: Corpus, questions: Path, run: Path) -> Callable[[str, str], str | None]:
    """`find(name, where)` gives the cached video's id, and refuses a name that means another file."""
    folder = questions.parent
    listing = list_folder(folder, DEPTH)
    # The set's own question files may name their videos by the paths of another machine.
    is_own_file = any(questions.resolve() == (corpus.dataset.root / name).resolve() for name in corpus.dataset.sources)
    beside = VideoNames(list_clips(listing))

    def find(name: str, where: str) -> str | None:
        video = corpus.names.find(name, where) or corpus.names.find(listing.direct_path(name), where)
        # A path may count from the file's folder or from the current one.
        written = [path for path in (folder / name, Path(name)) if os.path.isfile(path)]
        files = written[:1] or [folder / clip.path for clip in beside.candidates(name)]
        if video and not (files or is_own_file):
            return corpus.find_video(listing.direct_path(name), where)
        if video is None or not files or any(_is_cached_video(corpus, video, file) for file in files):
            return video
        cached = corpus.dataset.root / corpus.dataset.clips[video].path
        raise ReelError(
            f"{where}: {name!r} could be {files[0]} or {cached}, which {corpus.dataset.name} has and which is another "
            f"video. For the first: {how_to_answer(corpus, questions, run)} For the second, write its whole path."
        )

    return find


def _is_cached_video(corpus: Corpus, video: str, file: Path) -> bool:
    clip = corpus.dataset.clips[video]
    if os.path.realpath(file) == os.path.realpath(corpus.dataset.root / clip.path):
        return True
    seen = corpus.manifest.contents.remembered(clip)
    return seen is not None and content_key(str(file)) == seen.key


def how_to_answer(corpus: Corpus, questions: Path, run: Path) -> str:
    """The commands that answer a file of questions about the new videos in its folder."""
    specs, cache = [found.spec for found in corpus.features], corpus.manifest.cache
    if any(spec.imported for spec in specs):
        return "the run's features were imported, so give each new video's path to `reelqa ask`."
    name = _name_for(questions.parent, corpus)
    extract = extract_command(cache, name, questions.parent, specs)
    return f"run `{extract}`, then `{command(cache, 'predict', run, questions, '--dataset', name)}`."


def _name_for(folder: Path, corpus: Corpus) -> str:
    """The folder's own name, unless that stands for a published set or another folder."""
    name, own = re.sub(r"[^\w-]+", "-", folder.resolve().name).strip("-") or "new", folder_id(folder)
    taken = {*READERS, *(manifest.name for manifest in corpus.cache.manifests() if manifest.folder.name != own)}
    return f"{name}-{own}" if name in taken else name
