"""Making the splits that a data set lacks, and finding videos that splits share."""

import hashlib
import re
from collections import Counter
from itertools import combinations

from ..records import SPLITS, Question
from .files import some
from .videos import stem

HELD_OUT = 0.1  # the share of videos in each split that we make
SPLIT_WORDS = {"train": "train", "training": "train", "test": "test", "testing": "test"} | dict.fromkeys(
    ("val", "valid", "validation", "dev"), "val"
)


def split_named(name: str) -> str | None:
    """The one split that a name such as Train_questions or qaVal mentions."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    named = {SPLIT_WORDS[word] for word in map(str.lower, words) if word in SPLIT_WORDS}
    return named.pop() if len(named) == 1 else None


def hold_out(questions: list[Question], wanted: tuple[str, ...]) -> tuple[list[Question], str]:
    """Move train videos into the `wanted` splits, and say what was done.

    A video's split follows from the hash of its name, so adding questions or moving files does not turn a video that
    a model has seen into a test video. Only where that would leave a split empty does a neighbour fill it.
    """
    videos = {question.video for question in questions if question.split == "train"}
    stems = {video: stem(video) for video in videos}
    uses = Counter(stems.values())
    ranked = sorted((_fraction(name if uses[name] == 1 else video), video) for video, name in stems.items())
    wanted = wanted[: len(ranked) - 1]
    if not wanted:
        return questions, "The training questions are all about one video, so none could be held out."
    moved: dict[str, str] = {}
    for number, split in enumerate(wanted, 1):
        end = sum(fraction < number * HELD_OUT for fraction, _ in ranked)
        end = min(max(end, len(moved) + 1), len(ranked) - 1 - (len(wanted) - number))
        moved |= {video: split for _, video in ranked[len(moved) : end]}
    sizes = " and ".join(f"{count:,} for {split}" for split, count in Counter(moved.values()).items())
    return (
        [q._replace(split=moved[q.video]) if q.video in moved and q.split == "train" else q for q in questions],
        f"No {' or '.join(wanted)} questions were given, so of {len(ranked):,} videos we hold out {sizes}.",
    )


def _fraction(name: str) -> float:
    return int.from_bytes(hashlib.sha256(name.encode(errors="replace")).digest()[:6]) / 2**48


def overlaps(questions: list[Question]) -> list[str]:
    """A sentence for each pair of splits that share videos."""
    videos: dict[str, set[str]] = {split: set() for split in SPLITS}
    for question in questions:
        videos[question.split].update(question.clip_ids)
    return [
        f"Videos in both {a} and {b}, which makes {b} scores too high: {len(shared):,} ({some(sorted(shared))})."
        for a, b in combinations(SPLITS, 2)
        if (shared := videos[a] & videos[b])
    ]
