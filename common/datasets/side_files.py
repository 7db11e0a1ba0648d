"""Subtitles and people, from the files that stand beside a video."""

import html
import math
import os
import re
from collections.abc import Iterable
from pathlib import Path
from unicodedata import normalize

from ..errors import ReelError
from ..records import Box, Clip, Person, Subtitle
from .files import files_ending, list_folder, read_text
from .tables import TABLE_SUFFIXES, Columns, read_rows
from .videos import list_clips, without_extension

SIDE_SUFFIXES = (".srt", ".vtt", *(f".people{suffix}" for suffix in TABLE_SUFFIXES))
PEOPLE = Columns(
    {
        "time": "time seconds times timestamp t",
        "name": "name person personid character",
        "behavior": "behavior behaviour action",
        "emotion": "emotion",
        "left": "left x1 xmin minx",
        "top": "top y1 ymin miny",
        "right": "right x2 xmax maxx",
        "bottom": "bottom y2 ymax maxy",
    },
    ("time",),
)
# A WebVTT voice tag, or up to three capitalised words and a colon at the start of a line.
SPEAKER = re.compile(r"<v(?:\.[^\s>]*)?\s([^<>]*)>|^[- ]*((?:[^\W\d_a-z][\w.'-]*)(?: [^\W_a-z][\w.'-]*){0,2}):\s", re.M)


def read_subtitles(path: Path) -> tuple[Subtitle, ...]:
    """An SRT or WebVTT file, in time order. A cue in which two people speak becomes two subtitles."""
    import pysubs2

    text = read_text(path)
    is_vtt = text.lstrip().startswith("WEBVTT")
    cues = pysubs2.SSAFile.from_string(text, "vtt" if is_vtt else "srt", keep_html_tags=True)
    if len(cues) != text.count("-->") or (not cues and not is_vtt and text.strip()):
        raise ReelError(f"{path}: not SRT or WebVTT subtitles, or a cue's times are not like 00:01:02,500 --> ...")
    subtitles = []
    for cue in cues:
        # After a blank line come the next cue's name or a comment, which pysubs2 leaves in.
        body = re.sub(r"<(?!v[\s.])[/\w][^<>]*>", "", cue.plaintext.partition("\n\n")[0])
        parts = ["", "", *SPEAKER.split(body)]
        for voice, name, words in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
            if words := " ".join(html.unescape(words).split()):
                subtitles.append(Subtitle(cue.start / 1000, cue.end / 1000, (voice or name or "").strip(), words))
    return tuple(sorted(subtitles, key=lambda subtitle: subtitle.start))


def read_people(path: Path) -> tuple[Person, ...]:
    """A table with a row for each person at each time, in time order. See docs/your-data.md."""
    people = []
    for where, row in read_rows(path, PEOPLE):
        box = None
        if row.keys() <= {"time", "sheet"}:
            raise ReelError(f"{where}: besides time, give name, behavior, emotion, or left, top, right and bottom")
        if any(row.get(side) for side in Box._fields):
            box = Box(*(_number(row, side, where) for side in Box._fields))
            if box.right < box.left or box.bottom < box.top:
                raise ReelError(f"{where}: the box ends before it starts; give its corners, not its width and height")
        if (time := _number(row, "time", where)) < 0:
            raise ReelError(f"{where}: the time is negative")
        labels = row.get("name", ""), row.get("behavior", "").lower(), row.get("emotion", "").lower()
        people.append(Person(time, *labels, box_or_none(box)))
    return tuple(sorted(people, key=lambda person: person.time))


def box_or_none(box: Box | None) -> Box | None:
    return box if box and box.right > box.left and box.bottom > box.top else None


def _number(row: dict[str, str], column: str, where: str) -> float:
    text = row.get(column, "")
    # A comma is a decimal comma, except where it may as well be a thousand pixels.
    ambiguous = column != "time" and re.fullmatch(r"-?[1-9],\d{3}", text)
    try:
        if not ambiguous and math.isfinite(value := float(text.replace(",", "."))):
            return value
    except ValueError:
        pass
    unit = "seconds" if column == "time" else "pixels"
    raise ReelError(f"{where}: {column} must be a number of {unit} such as 1250 or 12.5, not {text!r}")


class SideFiles:
    """The subtitle and people files among `paths`, which lie below `root`."""

    def __init__(self, root: Path, paths: Iterable[str]) -> None:
        self.root = root
        self.read: list[str] = []
        self._paths: dict[tuple[str, str], str] = {}
        for path in sorted(paths, key=len):  # a.srt before a.en.srt
            name = normalize("NFC", path)
            if match := re.fullmatch(r"(.*?)(?:\.eng?(?:-\w+)?)?\.(?:srt|vtt)", name, re.I | re.S):
                self._paths.setdefault((match[1], "subtitles"), path)
            else:
                self._paths.setdefault((name.rsplit(".", 2)[0], "people"), path)

    def add_to(self, clip: Clip) -> Clip:
        if not self._paths:
            return clip
        name = normalize("NFC", clip.path)
        if path := self._beside(name, "subtitles"):
            clip = clip._replace(subtitles=read_subtitles(path))
        if path := self._beside(name, "people"):
            clip = clip._replace(people=read_people(path))
        return clip

    def _beside(self, name: str, kind: str) -> Path | None:
        if path := self._paths.get((name, kind)) or self._paths.get((without_extension(name), kind)):
            self.read.append(path)
            return self.root / path
        return None


def find_clips(root: Path) -> dict[str, Clip]:
    """Every video and frame folder below `root`, with its subtitles and people."""
    listing = list_folder(root)
    side_files = SideFiles(root, files_ending(listing, SIDE_SUFFIXES))
    return {id: side_files.add_to(clip) for id, clip in list_clips(listing).items()}


def clip_beside(path: Path) -> Clip:
    """One video or frame folder, with its subtitles and people. The clip's path is below `path.parent`."""
    try:
        path.stat()
        names = sorted(os.listdir(path.parent))
    except OSError as error:
        raise ReelError(f"{path}: {error.strerror}") from None
    clip = Clip(normalize("NFC", without_extension(path.name)), path.name)
    return SideFiles(path.parent, files_ending({"": names}, SIDE_SUFFIXES)).add_to(clip)
