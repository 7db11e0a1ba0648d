"""Hashing files, and writing them so that a reader sees all or nothing."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash

from .errors import ReelError

TEMPORARY = ".tmp"


def digest(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def json_digest(value: Any) -> str:
    return digest(json.dumps(value, sort_keys=True).encode())


def file_digest(path: Path | str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]


def file_sha256(path: Path | str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_readable(path: Path | str) -> bool:
    """Whether a file or folder is there, and opens for this user."""
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path beside `path`. What is written there takes the name `path` only once it is whole."""
    temporary = path.with_name(f".{uuid.uuid4().hex}{TEMPORARY}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        with open(temporary, "rb+") as file:
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except OSError as error:
        raise ReelError(f"cannot write {path}: {error.strerror or error}. What was finished before is kept.") from error
    finally:
        with suppress(OSError):
            temporary.unlink()


def write_bytes(path: Path, data: bytes | memoryview) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(data)


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, json.dumps(value, indent=1).encode() + b"\n")


def read_json(path: Path) -> Any:
    """Read a JSON file that a program wrote."""
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise ReelError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise ReelError(f"{path} is not valid JSON: {error}") from error


class NewerFormat(ReelError):
    """The file may be sound, but this version cannot tell."""


def check_format(found: object, newest: int, path: Path) -> None:
    if found not in range(1, newest + 1):
        raise NewerFormat(f"{path} has format version {found}, and this reelqa reads up to {newest}. Upgrade reelqa.")
