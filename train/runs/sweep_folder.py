"""A sweep's folder: FOLDER/KEY=VALUE/seed-N. Beside each value's runs stands the record of what they were to be."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from reelqa.common.errors import ReelError, first_few
from reelqa.common.files import json_digest, read_json

from .folder import is_run, next_free
from .labels import cell

PLAN = "plan.json"
LONGEST_NAME = 120


def folder_name(point: Mapping[str, Any]) -> str:
    """Empty where only the seed varies. It does not depend on the order of the keys."""
    pairs = sorted((name, cell(value)) for name, value in point.items())
    name = ",".join(f"{key}={quote(value.replace('/', '--'), safe=',+')}" for key, value in pairs)
    return name if len(name) <= LONGEST_NAME else f"{name[:LONGEST_NAME]}-{json_digest(pairs)[:8]}"


def claim(out: Path | None, label: str, records: Mapping[str, dict[str, Any]]) -> Path:
    """`out`, or the first folder under runs/ that is new or holds a part of this sweep."""

    def holds_a_part(folder: Path) -> bool:
        return any((folder / name / PLAN).exists() for name in records) and not _obstacle(folder, records)

    folder = out or next_free(f"{label}-sweep", may_share=holds_a_part)
    _require_no_obstacle(folder, records)
    for name, record in records.items():
        announce(folder / name, record)
    return folder


def _require_no_obstacle(folder: Path, records: Mapping[str, dict[str, Any]]) -> None:
    if obstacle := _obstacle(folder, records):
        raise ReelError(f"{obstacle}: choose another --out")


def _obstacle(folder: Path, records: Mapping[str, dict[str, Any]]) -> str | None:
    """What another command has trained here, or is about to, must be what this one asks for."""
    if is_run(folder) or folder.is_file():
        return f"{folder} is in use, and a sweep needs a folder for several runs"
    for name, record in records.items():
        place = folder / name
        if not (place / PLAN).exists() and any(map(is_run, place.glob("seed-*"))):
            return f"{place} has runs that no sweep made"
        earlier = read_json(place / PLAN) if (place / PLAN).exists() else record
        if differing := [key for key in record if earlier.get(key) != record[key]]:
            return f"the runs in {place} differ from this command's in {first_few(differing)}"
    return None


def announce(place: Path, record: dict[str, Any]) -> None:
    """Of two jobs that come at once, only one writes its plan."""
    place.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError), open(place / PLAN, "x") as file:
        file.write(json.dumps(record, indent=1))
    _require_no_obstacle(place, {"": record})


def withdraw_unused(folder: Path, names: Iterable[str]) -> None:
    """A sweep that failed to begin leaves its folder free for the mended command."""
    for place in (folder / name for name in names):
        with suppress(OSError):
            if not any(place.glob("seed-*")):  # not even one that another job has only just begun
                (place / PLAN).unlink()
                place.rmdir()
    with suppress(OSError):
        folder.rmdir()
