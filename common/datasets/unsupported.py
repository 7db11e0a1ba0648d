"""Columns of a question file that ask for another task: read without them, its questions would get wrong answers."""

import re
from collections.abc import Sequence

MULTIPLE_CHOICE = (
    "this is a multiple-choice file (columns {columns}), and only open-ended questions are read. "
    "Write the right option's text in a column named answer, and delete the option columns"
)
SPANS = (
    "time spans (columns {columns}) are not supported: a question is about its whole video. "
    "Cut each span into a video of its own, or delete these columns to ask about the whole videos"
)
SEVERAL_ANSWERS = (
    "several answers to a question (columns {columns}) are not supported. "
    "Keep the best one in a column named answer, and delete the others"
)

# All of these are headings in lower case, without spaces and punctuation.
OPTION = re.compile(
    r"a\d\d?|(?:answer|ans)[a-h]"
    r"|(?:answer|mc|multiple)?(?:option|opt|choice|candidate|distractor|alternative|wronganswer)(?:\d\d?|[a-h]|s)"
    r"|(?:multiple)?choice|option|distractor"
)
SPAN = re.compile(
    r"(?:clip|segment|video|span|moment|time|timestamp|frame|ts|t)?(?:start|begin|end|stop)"
    r"(?:timestamp|time|second|sec|frame|offset|idx|index|in|at|hh|mm|ms|s|t)*"
    r"|(?:from|to)(?:time|sec|frame)|time(?:from|to|range|stamps)|(?:time)?spans?"
)
FURTHER_ANSWER = re.compile(
    r"(?:answer|ans|correctanswer|groundtruth|gt)\d\d?"
    r"|(?:other|alt|alternative|alternate|second|extra|additional|accepted|acceptable|all)answers?\d?"
)
# Headings too short or common to mean anything alone.
SERIES = (
    (MULTIPLE_CHOICE, ("a", "b"), "a b c d e f g h"),
    (MULTIPLE_CHOICE, ("b", "c"), "b c d e f g h"),
    (MULTIPLE_CHOICE, ("1", "2"), "0 1 2 3 4 5 6 7 8"),
    (SPANS, ("from", "to"), "from to"),
    (SPANS, ("in", "out"), "in out"),
    (SPANS, ("t0", "t1"), "t0 t1"),
    (SEVERAL_ANSWERS, ("answer", "answers"), "answers"),
)


def unsupported_columns(words: Sequence[str]) -> dict[str, str]:
    """The reason for each heading that is refused."""
    reasons: dict[str, str] = {}
    for reason, pattern in ((MULTIPLE_CHOICE, OPTION), (SPANS, SPAN), (SEVERAL_ANSWERS, FURTHER_ANSWER)):
        reasons |= dict.fromkeys(filter(pattern.fullmatch, words), reason)
    for reason, signs, members in SERIES:
        if all(sign in words for sign in signs):
            reasons |= dict.fromkeys(members.split(), reason)
    return reasons
