"""The answer vocabulary, from the training answers alone."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence

from reelqa.common.grouping import grouped
from reelqa.common.records import Question, answer_key, normalise_answer


def count_answers(questions: Iterable[Question], limit: int | None = None) -> dict[str, int]:
    """The commonest answers with their counts, each in its commonest spelling.

    Ties go by spelling, so the order of the questions has no say.
    """
    spellings = Counter(normalise_answer(question.answer) for question in questions if question.answer is not None)
    usual: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for spelling, count in _commonest_first(spellings):
        counts[usual.setdefault(answer_key(spelling), spelling)] += count
    return dict(_commonest_first(counts)[:limit])


def extended(counts: Mapping[str, int], more: Mapping[str, int]) -> dict[str, int]:
    """A vocabulary with further answers after its own, which keep their places."""
    index = AnswerIndex(list(map(normalise_answer, counts)))
    return {**counts, **{answer: count for answer, count in more.items() if index.find(answer) is None}}


def share_of_lone_answers(questions: Sequence[Question]) -> float:
    """Of the questions, those whose answer no other video has. About as many of a new video's answers will be new."""
    by_answer = grouped((answer_key(question.answer or ""), question.clip_ids) for question in questions)
    return sum(len(videos) for videos in by_answer.values() if len(set(videos)) == 1) / max(len(questions), 1)


def _commonest_first(counts: Mapping[str, int]) -> list[tuple[str, int]]:
    return sorted(counts.items(), key=lambda item: (-item[1], item[0]))


class AnswerIndex:
    """The number of each answer in a vocabulary, however it is spelled."""

    def __init__(self, answers: Sequence[str]) -> None:
        # An answer's own spelling comes first, since a run from before format 3 may have both "dog" and "dog.".
        numbers = {answer: number for number, answer in enumerate(answers)}
        self.numbers = {answer_key(answer): number for answer, number in reversed(numbers.items())} | numbers

    def find(self, answer: str) -> int | None:
        return self.numbers.get(normalise_answer(answer), self.numbers.get(answer_key(answer)))


def mentions(question: str, index: Mapping[str, int], count: int = 16) -> list[int]:
    """The numbers of the answers, of up to three words, that stand in a question; filled up to `count` with -1."""
    words = re.findall(r"[\w'-]+", question.lower())
    phrases = (" ".join(words[start : start + size]) for size in (1, 2, 3) for start in range(len(words) - size + 1))
    return ([index[phrase] for phrase in dict.fromkeys(phrases) if phrase in index] + [-1] * count)[:count]


def words_by_video(questions: Sequence[Question], answers: Sequence[str], most: int) -> dict[Hashable, list[int]]:
    """By `clip_ids`, the numbers of the answers that are given to a video's questions, or stand in them.

    A video keeps the `most` that come up oftenest.
    """
    index, counts = AnswerIndex(answers), defaultdict[Hashable, Counter[int]](Counter)
    for question in questions:
        numbers = [*map(index.find, question.answers), *mentions(question.text, index.numbers)]
        counts[question.clip_ids].update(number for number in numbers if number not in (None, -1))
    return {video: sorted(own, key=lambda number: (-own[number], number))[:most] for video, own in counts.items()}
