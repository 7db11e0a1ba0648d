"""The error of a predicted count, as TGIF-QA's authors have it."""

import math
from contextlib import suppress

from reelqa.common.records import COUNTS


def squared_error(prediction: str | float | None, answer: str | None) -> int:
    """The prediction is rounded and clipped. One that is missing, or no number, is as far off as it could be."""
    low, high, label = COUNTS[0], COUNTS[-1], int(answer or 0)
    with suppress(TypeError, ValueError):
        if not math.isnan(number := float(prediction)):  # type: ignore[arg-type]
            return (round(min(max(number, low), high)) - label) ** 2
    return max(label - low, high - label) ** 2
