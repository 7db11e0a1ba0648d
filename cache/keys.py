"""Keys: a video is known by its content, wherever it lies and whatever it is called."""

import os
import stat
from collections.abc import Sequence

from ..common.files import file_digest, json_digest
from ..common.records import Person
from .spec import FeatureSpec


def _files(folder: str) -> list[os.DirEntry[str]]:
    found = (entry for entry in os.scandir(folder) if entry.is_file() and not entry.name.startswith("."))
    return sorted(found, key=lambda entry: entry.name)


def stamp(path: str) -> tuple[int, int]:
    """Size and modification time of a video file or frame folder: cheap evidence that it has not changed."""
    status = os.stat(path)
    if not stat.S_ISDIR(status.st_mode):
        return status.st_size, status.st_mtime_ns
    frames = [entry.stat() for entry in _files(path)]
    return sum(frame.st_size for frame in frames), status.st_mtime_ns + sum(frame.st_mtime_ns for frame in frames)


def content_key(path: str) -> str:
    """Hash of a file's whole content, or of a folder's frames and the names that order them."""
    if os.path.isdir(path):
        return json_digest([(entry.name, file_digest(entry.path)) for entry in _files(path)])
    return file_digest(path)


def feature_key(spec: FeatureSpec, content: str, people: Sequence[Person] = ()) -> str:
    """The key of a video's rows in one feature set. A box key also covers the boxes."""
    if spec.kind != "boxes":
        return content
    return json_digest([content, [(float(p.time), p.box and [float(x) for x in p.box]) for p in people]])


def imported_key(video_id: str) -> str:
    """Imported features come without their videos, so within their own set the id stands for the content."""
    return json_digest(["imported", video_id])
