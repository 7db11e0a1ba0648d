"""A manifest: one data set folder's questions and video keys, as immutable parts merged on reading."""

import json
import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from ..common.errors import ReelError
from ..common.files import check_format, digest, file_digest, json_digest, write_bytes
from ..common.progress import note
from ..common.records import Box, Clip, Dataset, Person, Question, Subtitle
from .keys import content_key, stamp
from .spec import FORMAT


class Seen(NamedTuple):
    """A video file as it was when it was hashed."""

    key: str
    path: str
    size: int
    mtime: int


def folder_id(root: Path) -> str | None:
    """Tells folders apart, even two at one path in different containers. None where the folder is not here."""
    return json_digest([str(root.resolve()), root.stat().st_ino])[:8] if os.path.isdir(root) else None


def part_is_intact(path: Path) -> bool:
    return file_digest(path) in path.name


class Manifest:
    """Parts are named NUMBER-HASH.KIND.json. The last `questions` part counts; `videos` parts merge in order."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.name = unquote(folder.parent.name)
        self.ref = f"{self.name}@{folder.name}"

    def parts(self, kind: str = "*") -> list[Path]:
        return sorted(self.folder.glob(f"[0-9]*.{kind}.json"))

    @staticmethod
    def _read(path: Path) -> dict[str, Any]:
        data = path.read_bytes()
        if digest(data) not in path.name:
            raise ReelError(f"{path} is damaged. Run `reelqa cache verify`, then `reelqa extract` again.")
        part = json.loads(data)
        check_format(part.get("format"), FORMAT, path)
        return part

    @cached_property
    def description(self) -> dict[str, Any]:
        parts = self.parts("questions")
        return self._read(parts[-1]) if parts else {"root": "", "sources": {}, "clips": [], "questions": []}

    @cached_property
    def videos(self) -> dict[str, Seen]:
        parts = [self._read(path)["videos"] for path in self.parts("videos")]
        return {video: Seen(*seen) for part in parts for video, seen in part.items()}

    @property
    def root(self) -> Path:
        return Path(self.description["root"])

    @property
    def is_here(self) -> bool:
        """Whether the very folder that was extracted is on this machine."""
        return folder_id(self.root) == self.folder.name

    @cached_property
    def clips(self) -> dict[str, Clip]:
        return {
            video: Clip(
                video,
                path,
                tuple(Person(*labels, box=box and Box(*box)) for *labels, box in people) if people else (),  # type: ignore[misc]
                tuple(Subtitle(*line) for line in subtitles) if subtitles else (),
            )
            for video, path, people, subtitles in self.description["clips"]
        }

    def dataset(self) -> Dataset:
        """The data set as extracted, or read afresh where its question files are still there and have changed."""
        sources: dict[str, str] = self.description["sources"]
        questions = [Question._make((*q[:6], *map(tuple, q[6:]))) for q in self.description["questions"]]
        present = [name for name in sources if os.path.isfile(self.root / name)]
        changed = next((name for name in present if file_digest(self.root / name) != sources[name]), None)
        if not (changed or (len(present) == len(sources) and self._may_have_new_files())):
            return Dataset(name=self.name, root=self.root, clips=self.clips, questions=questions, sources=list(sources))
        if not self.is_here:
            raise ReelError(
                f"{self.root} is not the folder that {self.ref} was extracted from, and its {changed} differs. "
                f"Run `reelqa extract --dataset {self.name} --data {self.root}`; videos seen before are not redone."
            )
        from ..common.datasets import read_dataset

        fresh = read_dataset(self.name, self.root, self.clips)
        if fresh.questions != questions:
            note("\n".join([f"The questions in {self.root} have changed: using the new ones.", *fresh.notes]))
        return replace(fresh, clips=self.clips | fresh.clips)

    def _may_have_new_files(self) -> bool:
        """Whether anything was added beside the question files since they were recorded, such as a test split."""
        if not self.is_here:
            return False
        folders = {self.root, *((self.root / name).parent for name in self.description["sources"])}
        return max(folder.stat().st_mtime_ns for folder in folders) > self.parts("questions")[-1].stat().st_mtime_ns


class ManifestWriter:
    """Records one data set folder. It writes nothing while nothing has changed."""

    def __init__(self, manifest: Manifest, dataset: Dataset) -> None:
        self.manifest = manifest
        self._root = str(dataset.root.resolve())
        self._seen = manifest.videos
        self._new: dict[str, Seen] = {}
        sources = {name: file_digest(dataset.root / name) for name in sorted(dataset.sources)}
        clips = sorted(dataset.clips.values(), key=lambda clip: clip.id)
        self._write("questions", root=self._root, sources=sources, clips=clips, questions=dataset.questions)

    def _write(self, kind: str, **content: Any) -> None:
        data = json.dumps({"format": FORMAT, **content}, separators=(",", ":")).encode()
        name = f"{digest(data)}.{kind}.json"
        parts = self.manifest.parts(kind)
        if not (parts and parts[-1].name.endswith(name)):
            number = int(parts[-1].name.partition("-")[0]) + 1 if parts else 0  # not a time: clocks disagree
            write_bytes(self.manifest.folder / f"{number:08}-{name}", data)

    def path(self, clip: Clip) -> str:
        return os.path.join(self._root, clip.path)

    def remembered(self, clip: Clip) -> str | None:
        """The content key of a video that is unchanged since it was hashed, or is no longer on disk."""
        seen = self._seen.get(clip.id)
        if seen is None or seen.path != clip.path:
            return None
        try:
            return seen.key if stamp(self.path(clip)) == seen[2:] else None
        except FileNotFoundError:
            return seen.key
        except OSError:
            return None

    def identify(self, clip: Clip) -> str:
        """Hash a video and note its key. Safe in threads; raises OSError where the video cannot be read."""
        path = self.path(clip)
        before = stamp(path)
        return self.note(clip, Seen(content_key(path), clip.path, *before))

    def note(self, clip: Clip, seen: Seen) -> str:
        self._seen[clip.id] = self._new[clip.id] = seen
        return seen.key

    def flush(self) -> None:
        if new := {video: self._new.pop(video) for video in list(self._new)}:
            self._write("videos", videos=new)
