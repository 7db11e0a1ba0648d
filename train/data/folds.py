"""Dealing a set's videos into folds."""

from collections import Counter
from collections.abc import Set

from reelqa.common.datasets.splits import USUAL_FOLDS, are_enough
from reelqa.common.errors import ReelError
from reelqa.common.files import json_digest

from .training_data import Part, TrainingData

FEW_QUESTIONS = 1000  # up to which folds are worth their time unasked


def in_folds(data: TrainingData, count: int) -> list[list[int]]:
    """For each set, the fold of each of its training questions.

    Copies of a video, its spans, and scenes that share a shot stay together. No seed has a say, so runs can be paired.
    """
    groups = _video_groups(data)
    sizes = Counter(group for part in groups for group in part)
    if len(sizes) < count:
        raise ReelError(f"--folds {count} needs as many different videos with answers, and there are {len(sizes)}")
    filled, fold_of = [0] * count, {}
    for group in sorted(sizes, key=lambda group: (-sizes[group], json_digest(group))):
        fold_of[group] = emptiest = filled.index(min(filled))
        filled[emptiest] += sizes[group]
    return [[fold_of[group] for group in part] for part in groups]


def folds_in_place_of_val(data: TrainingData, seen: Set[str]) -> int:
    """How many folds of train and val would say more than a small val does, at little cost. 0 for none.

    `seen` are the fingerprints of the videos that the model was trained on before, which say nothing.
    """
    pooled = data.with_val_in_train()
    is_small = sum(len(part.train) for part in pooled.parts) <= FEW_QUESTIONS
    if not is_small or are_enough([question for questions in data.val for question in questions]):
        return 0
    groups = {group for part in _video_groups(pooled) for group in part}
    has_new_videos = any(seen.isdisjoint(corpus.fingerprints(q)) for corpus, train, _ in data.parts for q in train)
    return min(len(groups), USUAL_FOLDS) if len(groups) > 2 and has_new_videos else 0


def without_fold(data: TrainingData, folds: list[list[int]], held_out: int) -> TrainingData:
    """With that fold as val."""
    parts = []
    for (corpus, questions, _), own in zip(data.parts, folds, strict=True):
        pairs = list(zip(questions, own, strict=True))
        train = [question for question, fold in pairs if fold != held_out]
        parts.append(Part(corpus, train, [question for question, fold in pairs if fold == held_out]))
    return TrainingData(parts)


def _video_groups(data: TrainingData) -> list[list[str]]:
    """For each set, what each of its training questions must stay with."""
    marks = [[sorted(corpus.fingerprints(question)) for question in train] for corpus, train, _ in data.parts]
    group_of = _groups([own for part in marks for own in part])
    return [[group_of[own[0]] for own in part] for part in marks]


def _groups(linked: list[list[str]]) -> dict[str, str]:
    """For each mark, the least of those that it is linked with, through any number of others."""
    leader = {mark: mark for marks in linked for mark in marks}

    def find(mark: str) -> str:
        while leader[mark] != mark:
            leader[mark] = leader[leader[mark]]  # which halves the way for the next time
            mark = leader[mark]
        return mark

    for marks in linked:
        least, *others = sorted(set(map(find, marks)))
        leader.update(dict.fromkeys(others, least))
    return {mark: find(mark) for mark in leader}
