"""The columns of a question file that are known by their company: options, further answers, and a span's times.

All headings here are in lower case, without spaces and punctuation.
"""

import re
from collections.abc import Sequence
from itertools import takewhile
from string import ascii_lowercase

from .columns import Refused

# The names that a row gets. An option's name ends in its heading's number or letter.
OPTION, OPTIONS, ANSWERS = "option ", "options", "answers "

OPTION_WORD = "(?:answer|mc|multiple)?(?:option|opt|choice|candidate|alternative)"
ONE_OPTION = re.compile(rf"(?:{OPTION_WORD}|a)(\d\d?)|(?:{OPTION_WORD}|answer|ans)(?!s)([a-z])")
ALL_OPTIONS = re.compile(rf"{OPTION_WORD}s|(?:multiple)?choice|option")
ONE_ANSWER = re.compile(r"(?:answer|ans|correctanswer|groundtruth|gt)(\d\d?)")
FURTHER_ANSWERS = re.compile(r"(?:other|alt|alternative|alternate|second|extra|additional)answers?\d?")
ALL_ANSWERS = re.compile(r"(?:accepted|acceptable|all|correct)answers|(?:accepted|acceptable)answer")
WRONG_OPTION = re.compile(r"(?:distractor|wronganswer|incorrectanswer)(?:\d\d?|[a-h]|s)?")
RIGHT_OPTION = re.compile(
    r"(?:correct|right|answer|correctanswer)(?:option|choice|idx|index|id|letter|number|key)|correct|solution"
)
TIME = re.compile(
    r"(?:clip|segment|video|span|moment|time|timestamp|ts|t)?(?:(start|begin)|end|stop)"
    r"(?:timestamp|time|seconds?|secs?|in|at|(?:hh?)?mm?ss|s|t)*"
    r"|(?:(from)|to)(?:time|sec)|time(?:(from)|to)"
)
OTHER_TIME = re.compile(
    r"(?:clip|segment|video|span|moment|time|timestamp|frame|ts|t)?(?:start|begin|end|stop)"
    r"(?:timestamp|time|second|sec|frame|offset|idx|index|in|at|hh|mm|ms|min|s|t)*"
    r"|(?:from|to)frame|time(?:range|stamps)|(?:time)?spans?"
)
TIME_PAIRS = (("from", "to"), ("in", "out"), ("t0", "t1"))  # too short or common to mean anything alone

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
    found = _options(words) | _times(words) | dict.fromkeys(filter(WRONG_OPTION.fullmatch, words), ONLY_WRONG)
    has_options = any(str(name).startswith("option") for name in found.values())
    pointer = next(filter(RIGHT_OPTION.fullmatch, words), None)
    numbered = {word: match[1] for word in words if (match := ONE_ANSWER.fullmatch(word))}
    listed = [word for word in words if word == "answers"]
    if answer in (*found, *listed):
        answer = None

    rivals_the_answer = listed or {"0", "1"} & set(numbered.values())
    if rivals_the_answer and not has_options and (pointer or answer):
        if not (pointer or answer == "correctanswer"):
            return found | dict.fromkeys([*numbered, *listed], EITHER)
        found |= _in_a_row(numbered) if numbered else {"answers": OPTIONS}
        has_options, numbered, listed = True, {}, []
    if has_options and pointer and not answer:
        found[answer := pointer] = "answer"

    several = [*sorted(numbered, key=lambda word: int(numbered[word])), *listed, *filter(ALL_ANSWERS.fullmatch, words)]
    several += filter(FURTHER_ANSWERS.fullmatch, words)
    return found | {word: f"{ANSWERS}{number} {word}" for number, word in enumerate(several, 1)}


def _options(words: Sequence[str]) -> Meanings:
    labels = {word: match[1] or match[2] for word in words if (match := ONE_OPTION.fullmatch(word))}
    for series in ascii_lowercase[:16], "0123456789", "123456789":  # q is the question
        if len(bare := list(takewhile(words.__contains__, series))) > 1:
            labels |= {word: word for word in bare}
    if {"b", "c"} <= set(words) and "a" not in words:
        return dict.fromkeys("bcdefgh", TWO_SETS)
    listed = list(filter(ALL_OPTIONS.fullmatch, words))
    if len(listed) + bool(labels) > 1:
        return dict.fromkeys([*labels, *listed], TWO_SETS)
    return _in_a_row(labels) | dict.fromkeys(listed, OPTIONS)


def _in_a_row(labels: dict[str, str]) -> Meanings:
    """Options' names in their order, if their labels count up from 0, 1 or a."""
    plain = {word: str(int(label)) if label.isdecimal() else label for word, label in labels.items()}
    count = len(plain)
    for series in list(map(str, range(count))), list(map(str, range(1, count + 1))), list(ascii_lowercase[:count]):
        if set(series) == set(plain.values()):
            return {word: OPTION + plain[word] for word in sorted(plain, key=lambda word: series.index(plain[word]))}
    return dict.fromkeys(labels, TWO_SETS)


def _times(words: Sequence[str]) -> Meanings:
    found = {word: "start" if any(match.groups()) else "end" for word in words if (match := TIME.fullmatch(word))}
    for start, end in TIME_PAIRS:
        if start in words and end in words and not found:
            found = {start: "start", end: "end"}
    if sorted(found.values()) == ["end", "start"]:  # any frame numbers beside them say the same
        return {**found}
    return dict.fromkeys([*found, *filter(OTHER_TIME.fullmatch, words)], NO_PAIR)
