"""The answer vocabulary, from the training answers alone."""

from collections import Counter
from collections.abc import Iterable

from ..common.records import Question, normalise_answer


def count_answers(questions: Iterable[Question], limit: int | None = None) -> dict[str, int]:
    """The commonest answers with their counts. Ties go by spelling, so the order of the questions has no say."""
    counts = Counter(normalise_answer(question.answer) for question in questions if question.answer is not None)
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0]))[:limit])
