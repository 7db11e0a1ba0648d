"""The order of a folder's frames, from the numbers in their names."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from fractions import Fraction
from itertools import pairwise
from pathlib import Path

from natsort import natsorted, ns

from reelqa.common.datasets import FRAME_SUFFIXES

# A number with at most one point. The parts of a date or a time, as in 12.00.01, do not match.
NUMBER = re.compile(r"(?<!\d)(?<!\d[.,])(?P<whole>\d+)(?:[.,](?P<fraction>\d+))?(?![.,]?\d)")


def frame_names(folder: Path) -> list[str]:
    """The names of the folder's frames, in order."""
    names = (name for name in os.listdir(folder) if name.lower().endswith(FRAME_SUFFIXES) and name[0] != ".")
    return in_number_order(name for name in names if (folder / name).is_file())


def in_number_order(names: Iterable[str]) -> list[str]:
    """2.jpg before 10.jpg, and 0.25.jpg before 0.5.jpg, but 1.9.jpg before 1.10.jpg. A hyphen is never a minus."""
    # The 4 of clip.mp4.0.25 is no part of the number.
    stems = {name: name.rpartition(".")[0].replace(".mp4.", ".mp4_") for name in sorted(names)}
    fractions = _fractions(stems.values())
    if fractions and not _are_counters(fractions):
        # natsort's own decimals would also take the dots of frame.10 and 12.00.01 for points.
        digits = max(len(fraction) for group in fractions.values() for fraction in group)

        def padded(number: re.Match[str]) -> str:
            return f"{number['whole']}.{(number['fraction'] or '').ljust(digits, '0')}"

        stems = {name: NUMBER.sub(padded, stem) for name, stem in stems.items()}
    return natsorted(stems, key=stems.__getitem__, alg=ns.IGNORECASE)


def _fractions(stems: Iterable[str]) -> dict[tuple[str, int], set[str]]:
    """The digits that follow a point, grouped by the text before their number and by its whole part."""
    groups = defaultdict(set)
    for stem in stems:
        for number in NUMBER.finditer(stem):
            if number["fraction"]:
                groups[stem[: number.start()], int(number["whole"])].add(number["fraction"])
    return groups


def _are_counters(fractions: dict[tuple[str, int], set[str]]) -> bool:
    """Whether the digits after the points count frames, as in shot.9 and shot.10, and are no decimals."""
    # Digits of one length have the same order either way.
    telling = [group for group in fractions.values() if len(set(map(len, group))) > 1]
    if not telling or all(len(group) > 2 and _evenly_spaced(_as_decimals(group)) for group in telling):
        return False
    # Decimals that vary in length have dropped their trailing zeros.
    if any(len(digits) > 1 and digits[-1] == "0" for group in telling for digits in group):
        return True
    if any(len(digits) > 1 and digits[0] == "0" for group in telling for digits in group):
        return False
    if all(len(group) > 2 and _evenly_spaced(list(map(int, group))) for group in telling):
        return True
    # A number that stays the same before every point belongs to the video's name, unless it is a clock's 0.
    (name, whole), *others = fractions
    return bool(name) and not others and whole != 0 and len(telling[0]) > 2


def _as_decimals(group: set[str]) -> list[Fraction]:
    return [Fraction(int(digits), 10 ** len(digits)) for digits in group]


def _evenly_spaced(numbers: Sequence[int | Fraction]) -> bool:
    steps = {after - before for before, after in pairwise(sorted(numbers))}
    return len(steps) == 1 and 0 not in steps
