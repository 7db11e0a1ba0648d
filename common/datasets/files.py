"""Listing a data set's folder, and turning its files into text."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..errors import ReelError
from ..limits import MAX_TEXT_FILE_BYTES

# Unicode, and what Windows and Excel write for Western languages. Given every code page to choose from, the detector
# reads one accent in a short English file as Central European or Arabic.
ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]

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
    from charset_normalizer import from_bytes

    with reading(path):
        # threshold: rows of ids and numbers look like noise to the detector, which must not refuse them for that.
        matches = from_bytes(path.read_bytes(), cp_isolation=ENCODINGS, threshold=100, preemptive_behaviour=False)
    if not matches:
        raise ReelError(f"{path}: this is not text in a known encoding; save it as UTF-8")
    # Not `best()`, which ranks by how much like prose the result is and so turns a UTF-8 "3×4" into "3Ã—4".
    match = min(matches, key=lambda match: match.encoding == "cp1252")
    return str(match).replace("\r\n", "\n").replace("\r", "\n")


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise ReelError(f"{path}, line {line}: not valid JSON at column {error.colno}: {error.msg}") from None
    except (RecursionError, ValueError) as error:
        raise ReelError(f"{path}: not readable as JSON: {error}") from None


def read_json(path: Path) -> Any:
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


def list_folder(root: Path) -> Listing:
    """Every file below `root`, through links, without hidden files and the litter of macOS and Office."""
    listing: Listing = {}
    pending: list[tuple[str, frozenset[str]]] = [("", frozenset())]
    while pending:
        folder, parents = pending.pop()
        real = os.path.realpath(os.path.join(root, folder))
        if real in parents:  # a link that leads back up
            continue
        names = listing[folder] = []
        try:
            with os.scandir(real) as entries:
                for entry in entries:
                    if entry.name.startswith((".", "~$", "__MACOSX", "lost+found")):
                        continue
                    if entry.is_dir():
                        pending.append((f"{folder}{entry.name}/", parents | {real}))
                    else:
                        names.append(entry.name)
        except OSError as error:
            raise ReelError(f"{root / folder}: {error.strerror}") from None
        names.sort()
    return dict(sorted(listing.items()))


def files_ending(listing: Listing, suffixes: tuple[str, ...]) -> list[str]:
    """Paths of the files with one of these lower-case endings, in any case."""
    return [folder + name for folder, names in listing.items() for name in names if name.lower().endswith(suffixes)]


def some(names: list[str], shown: int = 3) -> str:
    """The first few names, for a message."""
    return ", ".join(names[:shown]) + (f" and {len(names) - shown:,} more" if len(names) > shown else "")
