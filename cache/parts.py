"""A manifest's files: immutable JSON parts, numbered in order and named by their own hash.

Each is stored twice, since one damaged byte would otherwise cut all its videos off from their features.
"""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from reelqa.common.errors import ReelError
from reelqa.common.files import check_format, digest, is_readable, write_bytes

from .columns import as_columns, clips_as_columns, clips_from, questions_as_columns, questions_from, videos_from
from .folders import list_names, make_folder
from .migration import upgraded_part
from .spec import FORMAT

COPY = ".copy"
PART = re.compile(r"\d+-[0-9a-f]+\.(questions|videos)\.json")


class LostPart(ReelError):
    """Neither copy is intact."""


def number_of(part: Path) -> int:
    return int(part.name.partition("-")[0])


def copies_of(part: Path) -> tuple[Path, Path]:
    return part, part.with_name(part.name + COPY)


def list_parts(folder: Path, kind: str | None = None) -> list[Path]:
    """Every part of which there is a trace, in order."""
    matches = (PART.match(name) for name in list_names(folder))
    return [folder / name for name in sorted({match[0] for match in matches if match and kind in (None, match[1])})]


def is_hidden(part: Path) -> bool:
    """Whether it is another user's, who keeps it to themselves."""
    return os.path.exists(part) and not is_readable(part)


def _intact_bytes(file: Path) -> bytes | None:
    with suppress(FileNotFoundError):
        if digest(data := file.read_bytes()) in file.name:
            return data
    return None


def read_part(part: Path) -> dict[str, Any]:
    """Raises OSError where the system will not give it."""
    for file in copies_of(part):
        if data := _intact_bytes(file):
            content = json.loads(data)
            check_format(content.get("format"), FORMAT, file)
            return _with_records(upgraded_part(content))
    raise LostPart(f"{part} is damaged")


def mend_part(part: Path) -> list[Path]:
    """Restore one copy from the other, as far as this user may write. Returns the file that was damaged or lost."""
    found = {file: _intact_bytes(file) for file in copies_of(part)}
    if all(found.values()) or not (data := next(filter(None, found.values()), None)):
        return []
    [faulty] = (file for file in found if not found[file])
    is_loss = faulty == part or faulty.exists()  # format 1 made no copy, and a killed writer may not have
    with suppress(ReelError):
        write_bytes(faulty, data)
    return [faulty] if is_loss else []


class PartWriter:
    """Adds parts of one kind to a manifest's folder, which it lists only once."""

    def __init__(self, folder: Path, kind: str) -> None:
        self._folder, self._kind = folder, kind
        parts = list_parts(folder, kind)
        self._number = number_of(parts[-1]) + 1 if parts else 0  # not a time: clocks disagree

    def write(self, content: dict[str, Any]) -> None:
        data = encode_part(content)
        make_folder(self._folder.parents[2], self._folder)
        for file in copies_of(self._folder / f"{self._number:08}-{digest(data)}.{self._kind}.json"):
            write_bytes(file, data)
        self._number += 1


def encode_part(content: dict[str, Any]) -> bytes:
    stored = {"format": FORMAT, **content}
    if "questions" in content:
        stored["questions"] = questions_as_columns(content["questions"])
        stored["clips"] = clips_as_columns(content["clips"])
        stored["former"] = clips_as_columns(content["former"])
    elif videos := content.get("videos"):
        stored["videos"] = {"id": list(videos), **as_columns(list(videos.values()))}
    return json.dumps(stored, separators=(",", ":")).encode()


def _with_records(stored: dict[str, Any]) -> dict[str, Any]:
    """The inverse of `encode_part`."""
    if "questions" in stored:
        return stored | {
            "questions": questions_from(stored["questions"]),
            "clips": clips_from(stored["clips"]),
            "former": clips_from(stored["former"]),
        }
    return stored | {"videos": videos_from(stored.get("videos", {}))}
