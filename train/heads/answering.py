"""Any head's answers to questions of any form: open-ended, with options, or asking for a count."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from reelqa.common.errors import ReelError
from reelqa.common.grouping import grouped
from reelqa.common.records import COUNTS, Question, answer_key, in_fixed_order
from reelqa.train.data.videos import Videos

from .base import Candidate, Head, Prediction


def answer(head: Head, questions: Sequence[Question], videos: Videos, decoding: str | None) -> list[Prediction]:
    """The probabilities are the head's own, before calibration."""
    shown = [as_shown(head, question) for question in questions]
    by_candidates = grouped((candidates, place) for place, (_, candidates) in enumerate(shown))
    made: dict[int, Prediction] = {}
    with ExitStack() as stack:
        if len(by_candidates) > 1:
            announce(head, questions)
            stack.enter_context(head.answering())  # which keeps the weights' half-precision copies between calls
        for candidates, places in by_candidates.items():
            found = _chosen(head, [shown[place][0] for place in places], videos, decoding, candidates)
            made |= zip(places, found, strict=True)
    return [_as_count(made[place]) if q.form == "count" else made[place] for place, q in enumerate(questions)]


def announce(head: Head, questions: Sequence[Question]) -> None:
    """Tell the head of the questions that it will get with candidates."""
    shown = [(question, candidates) for question, candidates in map(partial(as_shown, head), questions) if candidates]
    if shown:
        head.expect([question for question, _ in shown], {text for _, candidates in shown for text in candidates})


def _chosen(
    head: Head, questions: Sequence[Question], videos: Videos, decoding: str | None, candidates: Sequence[str]
) -> list[Prediction]:
    predictions, allowed = head.predict(questions, videos, decoding, candidates), set(map(answer_key, candidates))
    if allowed and any(answer_key(prediction.answer) not in allowed for prediction in predictions):
        raise ReelError(f"{type(head).__name__} does not choose among given candidates or options")
    return predictions


def as_shown(head: Head, question: Question) -> tuple[Question, tuple[str, ...]]:
    """The question without its answers, so that no head can look, and any candidates that go with it."""
    blank = question._replace(answer=None, other_answers=(), options=())
    if question.form == "count":
        return blank, _counts_known_to(head)
    options = in_fixed_order(question.options)
    return (blank._replace(options=options), ()) if head.reads_options else (blank, options)


def _counts_known_to(head: Head) -> tuple[str, ...]:
    counts = tuple(map(str, COUNTS))
    return tuple(count for count in counts if count in (head.vocabulary or ())) or counts


def _as_count(prediction: Prediction) -> Prediction:
    """The count nearest to the mean comes first, since it has the least squared error."""
    probabilities = {int(count): probability for count, probability in prediction.candidates}
    mean = sum(count * probability for count, probability in probabilities.items()) / sum(probabilities.values())
    nearest = min(COUNTS, key=lambda count: abs(count - mean))
    others = [candidate for candidate in prediction.candidates if int(candidate.answer) != nearest]
    return replace(
        prediction, candidates=[Candidate(str(nearest), probabilities.get(nearest, 0.0)), *others], variants={}
    )
