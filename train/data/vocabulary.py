"""The answer vocabulary, from the training answers alone."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping

from reelqa.common.records import Question, normalise_answer


def count_answers(questions: Iterable[Question], limit: int | None = None) -> dict[str, int]:
    """The commonest answers with their counts. Ties go by spelling, so the order of the questions has no say."""
    counts = Counter(normalise_answer(question.answer) for question in questions if question.answer is not None)
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0]))[:limit])


def mentions(question: str, index: Mapping[str, int], count: int = 16) -> list[int]:
    """The numbers of the answers, of up to three words, that stand in a question; filled up to `count` with -1."""
    words = re.findall(r"[\w'-]+", question.lower())
    phrases = (" ".join(words[start : start + size]) for size in (1, 2, 3) for start in range(len(words) - size + 1))
    return ([index[phrase] for phrase in dict.fromkeys(phrases) if phrase in index] + [-1] * count)[:count]
