"""Visitors' files, each in a private folder of its own, so that nothing lies beside a video."""

import re
import secrets
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from werkzeug.datastructures import FileStorage
from werkzeug.exceptions import BadRequest, NotFound

from reelqa.common.datasets import FRAME_SUFFIXES
from reelqa.common.errors import ReelError
from reelqa.extract.decode.playable import write_playable

KEPT_SECONDS = 24 * 3600  # since its last use
LONGEST_NAME = 255  # bytes


@dataclass(kw_only=True)
class Upload:
    id: str
    name: str  # as the visitor knows it
    folder: Path
    path: Path  # a file, or a folder of frames
    used: float = field(default_factory=time.monotonic)
    is_removed: bool = False
    converting: threading.Lock = field(default_factory=threading.Lock)

    def playable(self) -> Path:
        """A copy for browsers, made once. Removing the upload stops the work."""
        whole, unfinished = self.folder / "playable.mp4", self.folder / "unfinished.mp4"
        with self.converting:
            if not whole.exists():
                write_playable(self.path, unfinished, self._require_present)
                unfinished.rename(whole)
        return whole

    def _require_present(self) -> None:
        if self.is_removed:
            raise NotFound("this video has been deleted")


class Uploads:
    def __init__(self) -> None:
        self._root = Path(tempfile.mkdtemp(prefix="reelqa-uploads-"))
        self._held: dict[str, Upload] = {}

    def add(self, files: Sequence[FileStorage]) -> Upload:
        """One file, or the pictures of a folder of frames."""
        names = [_own_name(file) for file in files]
        if len(files) > 1 and not all(name.lower().endswith(FRAME_SUFFIXES) for name in names):
            raise BadRequest(f"these are {len(files):,} files: give one video, or only the frames of one as pictures")
        if len(set(names)) < len(names):
            raise BadRequest("two of these frames have the same name")
        id = secrets.token_urlsafe(16)
        given = self._root / id / "given"
        name, path = (names[0], given / names[0]) if len(files) == 1 else (f"{len(files):,} frames", given)
        self._held[id] = upload = Upload(id=id, name=name, folder=given.parent, path=path)
        try:
            given.parent.mkdir()
            given.mkdir()
            for file, own_name in zip(files, names, strict=True):
                file.save(given / own_name)
        except OSError:
            self.remove(upload)
            raise
        return upload

    def find(self, id: str) -> Upload:
        if not (upload := self._held.get(id)):
            raise NotFound("no video has this id, or it has been deleted: upload it again")
        upload.used = time.monotonic()
        return upload

    def remove(self, upload: Upload) -> None:
        self._held.pop(upload.id, None)
        upload.is_removed = True
        with upload.converting:
            shutil.rmtree(upload.folder, ignore_errors=True)

    def remove_old(self) -> None:
        for upload in list(self._held.values()):
            if time.monotonic() - upload.used > KEPT_SECONDS:
                self.remove(upload)

    def close(self) -> None:
        for upload in list(self._held.values()):
            self.remove(upload)
        shutil.rmtree(self._root, ignore_errors=True)


@contextmanager
def by_own_name(upload: Upload) -> Iterator[None]:
    """In a message, the server's folders would mean nothing to the visitor."""
    try:
        yield
    except ReelError as error:
        raise ReelError(str(error).replace(str(upload.path), upload.name)) from error


def _own_name(file: FileStorage) -> str:
    """Without any folder. Its ending tells a table's format, and its numbers a frame's place."""
    name = re.split(r"[/\\]", file.filename or "")[-1].replace("\0", "")
    name = name.encode(errors="replace")[-LONGEST_NAME:].decode(errors="ignore")
    return name if name.strip(".") else "upload"
