"""Telling a decimal mark from a thousands separator."""

import re
from collections.abc import Iterable

THOUSAND_OR_FRACTION = re.compile(r"-?[1-9]([.,])\d{3}")
THOUSAND_AND_FRACTION = re.compile(r"-?[1-9]([.,])\d{3}(?!\1)[.,]\d+")


def decimal_mark(numbers: Iterable[str]) -> str | None:
    """The point or the comma, if the numbers that can be read in only one way agree on it."""
    fractions = (re.search(r"([.,])\d+$", text) for text in numbers if not THOUSAND_OR_FRACTION.fullmatch(text))
    marks = {fraction[1] for fraction in fractions if fraction}
    return marks.pop() if len(marks) == 1 else None
