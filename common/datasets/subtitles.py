"""Subtitles from SRT, WebVTT and SubStation Alpha files."""

import html
import re
import warnings
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from reelqa.common.errors import ReelError
from reelqa.common.records import Subtitle

from .files import read_text, tidy

TIME = r"(?:\d+:)?\d{1,2}:\d{1,2}(?:[.,]\d{1,3})?"
CUE_TIMES = re.compile(rf"^[ \t]*({TIME})[ \t]*-+>[ \t]*({TIME})(?![\d:]).*", re.M)
LIKE_CUE_TIMES = re.compile(r"\d[ \t]*-->|-->[ \t]*\d")
# After a blank line, or right above the next times. Any other number is something that was said.
NEXT_CUE_NUMBER = re.compile(r"\n[ \t]*\n[ \t\ufeff]*\d+\s*\Z|\n[ \t]*\d+[ \t]*\n\Z")
WORD_TIME = re.compile(rf"<{TIME}>")
TAG = re.compile(r"<(?!v[\s.])[/\w][^<>]*>")  # any but a voice tag
# A WebVTT voice tag, or up to three capitalised words and a colon at the start of a line.
SPEAKER = re.compile(r"<v(?:\.[^\s>]*)?\s([^<>]*)>|^[- ]*((?:[^\W\d_a-z][\w.'-]*)(?: [^\W_a-z][\w.'-]*){0,2}):\s", re.M)
SUBSTATION_FIELDS = 10
MOMENT_MS = 50  # too short to read a cue in, or to see a gap between two


class Cue(NamedTuple):
    start: int  # milliseconds
    end: int
    markup: str
    speaker: str = ""


def read_subtitles(path: Path) -> tuple[Subtitle, ...]:
    """An SRT, WebVTT, ASS or SSA file, in time order. A cue in which two people speak becomes two subtitles."""
    text = read_text(path)
    is_substation = re.search(r"^\[(?:Script Info|Events)\]", text, re.M | re.I)
    cues = _substation_cues(text, path) if is_substation else _arrow_cues(text, path)
    subtitles = []
    for cue, lines in _spoken_lines(cues):
        parts = [cue.speaker, "", *SPEAKER.split("\n".join(lines))]
        for voice, name, words in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
            if words := tidy(html.unescape(words)):
                subtitles.append(Subtitle(cue.start / 1000, cue.end / 1000, tidy(voice or name or ""), words))
    return tuple(sorted(subtitles, key=lambda subtitle: subtitle.start))


def _substation_cues(text: str, path: Path) -> list[Cue]:
    import pysubs2

    fields = re.search(r"^\[Events\]\s*Format:(.*)", text, re.M | re.I)
    if fields and fields[1].count(",") + 1 != SUBSTATION_FIELDS:  # pysubs2 takes the standard ones for granted
        raise ReelError(f"{path}: its events lack the ten standard fields of ASS and SSA; save it as SRT")
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles
            events = pysubs2.SSAFile.from_string(text, "ssa" if "[v4 styles]" in text.lower() else "ass")
    except (IndexError, ValueError) as error:
        raise ReelError(f"{path}: not readable as ASS or SSA subtitles ({error})") from None
    cues = (Cue(event.start, event.end, event.plaintext, event.name) for event in events if event.is_text)
    return list(dict.fromkeys(cues))  # an outline or a shadow is the same line on another layer


def _arrow_cues(text: str, path: Path) -> list[Cue]:
    """SRT and WebVTT. pysubs2 drops a last line that is a number, and takes a line with two word times for a cue."""
    for number, line in enumerate(text.split("\n"), 1):
        if "-->" in line and LIKE_CUE_TIMES.search(line) and not CUE_TIMES.match(line):
            raise ReelError(f"{path}, line {number}: a cue's times must be like 00:01:02,500 --> 00:01:04,000")
    is_vtt = text.lstrip().startswith("WEBVTT")
    times = list(CUE_TIMES.finditer(text))
    if not times and not is_vtt and text.strip():
        raise ReelError(f"{path}: not SRT or WebVTT subtitles, nor ASS or SSA")
    bodies = [NEXT_CUE_NUMBER.sub("", text[this.end() : following.start()]) for this, following in pairwise(times)]
    bodies += [text[last.end() :] for last in times[-1:]]
    if is_vtt:  # after a blank line come the next cue's name or a comment
        bodies = [body.partition("\n\n")[0] for body in bodies]
    return [
        Cue(_milliseconds(at[1]), _milliseconds(at[2]), body.strip()) for at, body in zip(times, bodies, strict=True)
    ]


def _milliseconds(time: str) -> int:
    parts = reversed(time.replace(",", ".").split(":"))
    return round(1000 * sum(float(part) * 60**place for place, part in enumerate(parts)))


def _spoken_lines(cues: list[Cue]) -> list[tuple[Cue, list[str]]]:
    """Each cue with its plain lines. In automatic captions, less those that roll over from the cue before."""
    from pysubs2 import SSAEvent

    plain = (TAG.sub("", SSAEvent(text=cue.markup).plaintext) for cue in cues)
    shown = [(cue, list(filter(None, map(tidy, text.split("\n"))))) for cue, text in zip(cues, plain, strict=True)]
    repeats = [0, *(_rolled_over(*before, *now) for before, now in pairwise(shown))]
    repeating = sum(map(bool, repeats))
    has_word_times = any(WORD_TIME.search(cue.markup) for cue in cues)
    if not (has_word_times or repeating >= max(len(cues) / 2, 2)):  # in dialogue, a line is now and then said again
        return shown
    return [(cue, lines[repeated:]) for (cue, lines), repeated in zip(shown, repeats, strict=False)]


def _rolled_over(previous: Cue, previous_lines: list[str], cue: Cue, lines: list[str]) -> int:
    """How many of a cue's first lines were the last of the cue right before it."""
    if abs(cue.start - previous.end) > MOMENT_MS or cue.speaker != previous.speaker:
        return 0
    if cue.markup == previous.markup and cue.end - cue.start > MOMENT_MS:  # long enough to read, so said twice
        return 0
    counts = range(min(len(lines), len(previous_lines)), 0, -1)
    return next((count for count in counts if lines[:count] == previous_lines[-count:]), 0)
