"""What earlier formats of the cache stored, in today's form. The files themselves are never rewritten."""

from collections.abc import Sequence
from typing import Any

# Formats 1 and 2 stored each record as a list of these fields.
QUESTION = ("id", "split", "video", "text", "answer", "type", "other_answers", "levels", "shots")
CLIP = ("id", "path", "people", "subtitles")
PERSON = ("time", "name", "behavior", "emotion", "box")
SUBTITLE = ("start", "end", "speaker", "text")
SEEN = ("key", "path", "size", "mtime")


def upgraded_spec(spec: dict[str, Any]) -> dict[str, Any]:
    """Before format 3, only boxes had a row for each person, and no spec said so."""
    return {"per_person": spec["kind"] == "boxes"} | spec


def upgraded_part(part: dict[str, Any]) -> dict[str, Any]:
    """A manifest's part. Its "format" stays, since it tells what the writer knew."""
    if part["format"] >= 3:
        return part
    if "questions" not in part:
        videos = part.get("videos", {})
        return part | {"videos": _columns([(video, *seen) for video, seen in videos.items()], ("id", *SEEN))}
    return part | {
        "first_root": part.get("first_root", part["root"]),
        "questions": _columns(part["questions"], QUESTION),
        "clips": _clip_columns(part["clips"]),
        "former": _clip_columns(part.get("former", [])),
    }


def _columns(rows: Sequence[Sequence[Any]], names: Sequence[str]) -> dict[str, Any]:
    return dict(zip(names, zip(*rows, strict=True), strict=True)) if rows else {}


def _clip_columns(rows: Sequence[Sequence[Any]]) -> dict[str, Any]:
    columns = _columns(rows, CLIP)
    if columns:
        columns["people"] = [_columns(people, PERSON) for people in columns["people"]]
        columns["subtitles"] = [_columns(lines, SUBTITLE) for lines in columns["subtitles"]]
    return columns
