"""Turning a data set's files into text, and picking files from a listing."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unicodedata import normalize

from reelqa.common.errors import ReelError
from reelqa.common.limits import MAX_TEXT_FILE_BYTES

# File names by folder. A folder is written "" or "a/b/", so that folder + name is a path below the root.
Listing = dict[str, list[str]]


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Refuse a file past the size limit, and turn the system's errors into messages."""
    try:
        if (size := path.stat().st_size) > MAX_TEXT_FILE_BYTES:
            raise ReelError(f"{path}: the file has {size:,} bytes; the limit is {MAX_TEXT_FILE_BYTES:,}")
        yield
    except OSError as error:
        raise ReelError(f"{path}: {error.strerror or error}") from None


def read_text(path: Path) -> str:
    import chardet

    with reading(path):
        data = path.read_bytes()
    # Among the DOS, Mac and ISO code pages too, one accent or pound sign in a short English file is often misread.
    era = chardet.EncodingEra.MODERN_WEB
    found = chardet.detect(data, max_bytes=MAX_TEXT_FILE_BYTES, encoding_era=era, prefer_superset=True)
    try:
        return data.decode(found["encoding"] or "utf-8").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeError:
        raise ReelError(f"{path}: this is not text in a known encoding; save it as UTF-8") from None


def tidy(text: str) -> str:
    """With single spaces, and one spelling of each accent: macOS writes accents apart from their letters."""
    return normalize("NFC", " ".join(text.split()))


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise ReelError(f"{path}, line {line}: not valid JSON at column {error.colno}: {error.msg}") from None
    except (RecursionError, ValueError) as error:
        raise ReelError(f"{path}: not readable as JSON: {error}") from None


def read_users_json(path: Path) -> Any:
    return parse_json(read_text(path), path)


@contextmanager
def expecting(form: str, where: object) -> Iterator[None]:
    """Turn the errors of walking through JSON of another shape into a message."""
    try:
        yield
    except KeyError as error:
        raise ReelError(f"{where}: expected {form}, but {error} is missing") from None
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise ReelError(f"{where}: expected {form} ({error})") from None


def files_ending(listing: Listing, suffixes: tuple[str, ...]) -> list[str]:
    """Paths of the files with one of these lower-case endings, in any case."""
    return [folder + name for folder, names in listing.items() for name in names if name.lower().endswith(suffixes)]
