"""The columns of a question file that are known by their company: options, further answers, and a span's times.

All headings here are in lower case, without spaces and punctuation.
"""

import re
from collections.abc import Sequence
from itertools import takewhile
from string import ascii_lowercase

from .columns import Refused

# The names that a row gets. Those that end in a space go on with a heading's number or letter.
OPTION, OPTIONS = "option ", "options"
FURTHER_ANSWER, FURTHER_LIST = "further answer ", "further list "
# `answer1` and so on, and `answers`: options where the set has a column that marks the right one, else right answers.
OFFER, OFFERS = "offer ", "offers"
ANSWER_NAMES = ("answer", FURTHER_ANSWER, FURTHER_LIST)

OPTION_WORD = "(?:answer|mc|multiple)?(?:option|opt|choice|candidate|alternative)"
ONE_OPTION = re.compile(rf"(?:{OPTION_WORD}|a)(\d\d?)|(?:{OPTION_WORD}|answer|ans)(?!s)([a-z])")
ALL_OPTIONS = re.compile(rf"{OPTION_WORD}s|(?:multiple)?choice|option")
ONE_ANSWER = re.compile(r"(?:answer|ans|correctanswer|groundtruth|gt)(\d\d?)")
MORE_ANSWERS = re.compile(
    r"(?:other|alt|alternative|alternate|second|extra|additional|accepted|acceptable)answers?\d?|(?:all|correct)?answers"
)
WRONG_OPTION = re.compile(r"(?:distractor|wronganswer|incorrectanswer)(?:\d\d?|[a-h]|s)?")
RIGHT_OPTION = re.compile(
    r"(?:correct|right|answer|correctanswer)(?:option|choice|idx|index|letter|number|key)"
    r"|(?:correct|right|true)ans|(?:right|true|gold)answer"
)
# These mark the right option only where nothing else does: `correct` may also say whether some model was right.
PERHAPS_RIGHT_OPTION = re.compile(r"correct|right|solution|gold|(?:correct|answer)id")
LIKE_RIGHT_OPTION = re.compile(r"(?:correct|right|gt|true|accept).*|answerid|gold|key")
TIME = re.compile(
    r"(?:clip|segment|video|span|moment|time|timestamp|ts|t)?(?:(start|begin)|end|stop)"
    r"(?:timestamp|time|seconds?|secs?|in|at|(?:hh?)?mm?ss|s|t)*"
    r"|(?:(from|onset)|to|offset)(?:time|seconds?|secs?|s)|time(?:(from)|to)"
)
OTHER_TIME = re.compile(
    r"(?:clip|segment|video|span|moment|time|timestamp|frame|ts|t)?(?:start|begin|end|stop)"
    r"(?:timestamp|time|second|sec|frame|offset|idx|index|in|at|hh|mm|milli|ms|msec|minute|min|m|s|t)*"
    r"|(?:from|to|onset|offset)(?:frame|ms|min|minute)s?|time(?:range|stamps)|(?:time)?spans?"
)
TIME_PAIRS = (("from", "to"), ("in", "out"), ("t0", "t1"), ("onset", "offset"))  # which mean nothing alone

ONLY_WRONG = Refused(
    "the columns {columns} hold only wrong options. List all options, the right one too, as option 1, option 2, ..."
)
EITHER = Refused(
    "the columns {columns} could be options or further right answers. "
    "Name options as option 1, option 2, ... or options, and right answers as answer2, answer3, ... or other answers"
)
TWO_SETS = Refused("the columns {columns} are not one row of options: name them option 1, option 2, ..., with no gap")
NO_PAIR = Refused(
    "the columns {columns} are not read as a span, which takes one column named start and one named end, in seconds "
    "or as m:ss. To ask about the whole videos, delete them"
)

Meanings = dict[str, str | Refused]


def meanings(words: Sequence[str], answer: str | None) -> Meanings:
    """The name, or the reason for refusal, of each such heading. `answer` is the best heading for the answer."""
    options, offers = _options(words), _offers(words)
    if answer in options or answer in offers:  # as `a` beside `b`
        answer = None
    found = options | _times(words) | dict.fromkeys(filter(WRONG_OPTION.fullmatch, words), ONLY_WRONG)
    if options:
        return found | _right_option(words, answer) | _further_answers(words)
    if not offers:
        return found | _further_answers(words)
    others = [word for word in words if word not in offers]
    marks = _right_option([word for word in others if word not in ("answerid", "gold")], answer)
    is_marked = bool(marks) or answer == "correctanswer"
    if not is_marked and (answer or any(map(LIKE_RIGHT_OPTION.fullmatch, others))):
        return found | dict.fromkeys(offers, EITHER)
    return found | offers | marks | _further_answers(others)


def _offers(words: Sequence[str]) -> Meanings:
    numbers = {word: match[1] for word in words if (match := ONE_ANSWER.fullmatch(word))}
    if any(int(number) < 2 for number in numbers.values()):  # else they follow a column named answer
        return _in_a_row(numbers, OFFER)
    return {"answers": OFFERS} if "answers" in words else {}


def _right_option(words: Sequence[str], answer: str | None) -> Meanings:
    """A heading that can only mark the right option counts for more than one like `label` or `response`."""
    marking = next(filter(RIGHT_OPTION.fullmatch, words), None)
    if not (marking or answer):
        marking = next(filter(PERHAPS_RIGHT_OPTION.fullmatch, words), None)
    return {marking: "answer"} if marking and answer not in ("answer", "correctanswer") else {}


def _further_answers(words: Sequence[str]) -> Meanings:
    numbers = {word: int(match[1]) for word in words if (match := ONE_ANSWER.fullmatch(word))}
    headings = [*sorted(numbers, key=numbers.__getitem__), *filter(MORE_ANSWERS.fullmatch, words)]
    return {word: (FURTHER_LIST if word.endswith("s") else FURTHER_ANSWER) + word for word in headings}


def _options(words: Sequence[str]) -> Meanings:
    labels = {word: match[1] or match[2] for word in words if (match := ONE_OPTION.fullmatch(word))}
    for series in ascii_lowercase[:16], "0123456789", "123456789":  # q is the question
        if len(bare := list(takewhile(words.__contains__, series))) > 1:
            labels |= {word: word for word in bare}
    if len(labels) == 1 and next(iter(labels)).startswith("ans"):  # such as the answer_x of a merge in pandas
        labels = {}
    if {"b", "c"} <= set(words) and "a" not in words:
        return dict.fromkeys("bcdefgh", TWO_SETS)
    listed = list(filter(ALL_OPTIONS.fullmatch, words))
    if len(listed) + bool(labels) > 1:
        return dict.fromkeys([*labels, *listed], TWO_SETS)
    return _in_a_row(labels, OPTION) | dict.fromkeys(listed, OPTIONS)


def label_series(count: int) -> tuple[list[str], list[str], list[str]]:
    """The ways to label so many things: from 0, from 1, and from a."""
    numbers = list(map(str, range(count + 1)))
    return numbers[:-1], numbers[1:], list(ascii_lowercase[:count])


def _in_a_row(labels: dict[str, str], name: str) -> Meanings:
    """The columns' names in their order, if their labels count up from 0, 1 or a."""
    plain = {word: str(int(label)) if label.isdecimal() else label for word, label in labels.items()}
    for series in label_series(len(plain)):
        if set(series) == set(plain.values()):
            return {word: name + plain[word] for word in sorted(plain, key=lambda word: series.index(plain[word]))}
    return dict.fromkeys(labels, TWO_SETS)


def _times(words: Sequence[str]) -> Meanings:
    found = {word: "start" if any(match.groups()) else "end" for word in words if (match := TIME.fullmatch(word))}
    for start, end in TIME_PAIRS:
        if start in words and end in words and not found:
            found = {start: "start", end: "end"}
    if sorted(found.values()) == ["end", "start"]:  # any frame numbers beside them say the same
        return {**found}
    return dict.fromkeys([*found, *filter(OTHER_TIME.fullmatch, words)], NO_PAIR)
