"""Making the splits that a data set lacks, and finding videos that splits share."""

import hashlib
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import combinations

from reelqa.common.errors import first_few
from reelqa.common.grouping import grouped
from reelqa.common.records import SPLITS, Question

from .videos import stem

HELD_OUT = 0.1  # the share of videos in each split that we make
ENOUGH_QUESTIONS, ENOUGH_VIDEOS = 100, 20  # in a split, for a score to go by
USUAL_FOLDS = 5
SPLIT_WORDS = {"train": "train", "training": "train", "test": "test", "testing": "test"} | dict.fromkeys(
    ("val", "valid", "validation", "dev"), "val"
)


def split_named(name: str) -> str | None:
    """The one split that a name such as Train_questions or qaVal mentions."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    named = {SPLIT_WORDS[word] for word in map(str.lower, words) if word in SPLIT_WORDS}
    return named.pop() if len(named) == 1 else None


def hold_out(
    questions: list[Question],
    wanted: tuple[str, ...],
    recorded: Mapping[str, str] | None = None,
    contents: Mapping[str, str] | None = None,
) -> tuple[list[Question], str]:
    """Move train videos into the `wanted` splits, and say what was done.

    A video keeps its `recorded` split, and a new one joins any with the same content key. For the rest the split
    follows from the hash of the name. So a video that a model has seen never turns into a test video.
    """
    videos = {question.video for question in questions if question.split == "train"}
    groups = _copies_together(videos, contents or {})
    splits = _kept_splits(groups, recorded or {}, wanted)
    wanted = wanted if splits else wanted[: len(groups) - 1]
    empty = {"train", *wanted} - set(splits.values())
    ranked = _ranked(groups) if empty or len(splits) < len(videos) else []
    splits |= _deal([(fraction, group) for fraction, group in ranked if group[0] not in splits], wanted, empty)
    if "val" not in splits.values():  # training needs it, and no test score depends on where it comes from
        trained = [(fraction, group) for fraction, group in ranked if splits[group[0]] == "train"]
        splits |= _deal(trained, ("val",), {"train", "val"})
    counts = Counter(splits.values())
    if counts.keys() == {"train"}:
        return questions, "The training questions are all about one video, so none could be held out."
    sizes = " and ".join(f"{counts[split]:,} for {split}" for split in wanted)
    note = f"No {' or '.join(wanted)} questions were given, so of {len(videos):,} videos we hold out {sizes}."
    if "test" in wanted and not counts["test"]:
        note += " A video that was for training or val never becomes a test video: add new ones, or a test file."
    held = {video: split for video, split in splits.items() if split != "train"}
    return [q._replace(split=held[q.video]) if q.video in held and q.split == "train" else q for q in questions], note


def _copies_together(videos: set[str], contents: Mapping[str, str]) -> list[list[str]]:
    """Groups of videos with equal content. The shortest name, which is likely the original's, comes first."""
    in_order = sorted(videos, key=lambda video: (len(video), video))
    return list(grouped((contents.get(video, video), video) for video in in_order).values())


def _kept_splits(groups: list[list[str]], recorded: Mapping[str, str], wanted: tuple[str, ...]) -> dict[str, str]:
    """The splits of the videos that have one already, and of their copies."""
    splits: dict[str, str] = {}
    for group in groups:
        own = {video: recorded[video] if recorded[video] in wanted else "train" for video in group if video in recorded}
        if own:
            splits |= dict.fromkeys(group, min(own.values(), key=SPLITS.index)) | own
    return splits


def _ranked(groups: list[list[str]]) -> list[tuple[float, list[str]]]:
    """Each group with a number from 0 to 1, in that order. Where the stem tells it apart, its folder has no say."""
    uses = Counter(stem(group[0]) for group in groups)
    names = [stem(group[0]) if uses[stem(group[0])] == 1 else group[0] for group in groups]
    return sorted(zip(map(_fraction, names), groups, strict=True))


def _fraction(name: str) -> float:
    return int.from_bytes(hashlib.sha256(name.encode(errors="replace")).digest()[:6]) / 2**48


def _deal(ranked: list[tuple[float, list[str]]], wanted: tuple[str, ...], empty: set[str]) -> dict[str, str]:
    """Give each wanted split its share of the range, and train the rest. An `empty` split takes a neighbour's group."""
    splits = {video: "train" for _, group in ranked for video in group}
    available = max(len(ranked) - ("train" in empty), 0)
    start = 0
    for number, split in enumerate(wanted, 1):
        by_hash = sum(fraction < number * HELD_OUT for fraction, _ in ranked)
        needed_later = len(empty.intersection(wanted[number:]))
        needed_here = int(split in empty)
        end = min(by_hash, available - needed_later)
        end = min(max(end, start + needed_here), available)
        splits |= {video: split for _, group in ranked[start:end] for video in group}
        start = end
    return splits


def are_enough(questions: Sequence[Question]) -> bool:
    return len(questions) >= ENOUGH_QUESTIONS and len({question.video for question in questions}) >= ENOUGH_VIDEOS


def too_small_to_score(questions: Sequence[Question]) -> str | None:
    """A sentence that suggests cross-validation, where the split that is scored would say little."""
    labelled = [question for question in questions if question.answer is not None]
    split = "test" if any(question.split == "test" for question in labelled) else "val"
    scored = [question for question in labelled if question.split == split]
    folds = min(len({question.video for question in labelled}), USUAL_FOLDS)
    if are_enough(scored) or folds < 2 or len(scored) == len(labelled):
        return None
    videos = len({question.video for question in scored})
    return (
        f"With {len(scored):,} questions about {videos:,} videos, a score on {split} says little. "
        f"`train --folds {folds}` scores all {len(labelled):,} questions, and keeps a model that is trained on all."
    )


def splits_by_video(questions: list[Question]) -> dict[str, str]:
    """A video that is in several splits counts for the one that a model sees first."""
    return {question.video: split for split in reversed(SPLITS) for question in questions if question.split == split}


def overlaps(questions: list[Question], contents: Mapping[str, str]) -> list[str]:
    """A sentence for each pair of splits that share videos, and one for each that holds copies of one video."""
    videos: dict[str, set[str]] = {split: set() for split in SPLITS}
    for question in questions:
        videos[question.split].update(question.video_ids)
    sentences = []
    for a, b in combinations(SPLITS, 2):
        originals = {contents[video]: video for video in sorted(videos[a], reverse=True) if video in contents}
        others = sorted((videos[b] - videos[a]) & contents.keys())
        copies = [f"{originals[contents[video]]} = {video}" for video in others if contents[video] in originals]
        for what, names in ("Videos", sorted(videos[a] & videos[b])), ("Copies of one video", copies):
            if names:
                listed = f"{len(names):,} ({first_few(names)})"
                sentences.append(f"{what} in both {a} and {b}, which makes {b} scores too high: {listed}.")
    return sentences
