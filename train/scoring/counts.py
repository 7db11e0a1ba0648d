"""The error of a predicted count, as TGIF-QA's authors have it."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from reelqa.common.records import COUNTS, Question, nearest_count

from .bootstrap import interval
from .scores import GroupScorer

LARGEST_ERROR = (COUNTS[-1] - COUNTS[0]) ** 2


def squared_error(prediction: str | float | None, answer: str | None) -> int:
    """The prediction is rounded and clipped. One that is missing, or no number, is as far off as it could be."""
    low, high, label = COUNTS[0], COUNTS[-1], int(answer or 0)
    with suppress(TypeError, ValueError):
        if not math.isnan(number := float(prediction)):  # type: ignore[arg-type]
            return (nearest_count(number) - label) ** 2
    return max(label - low, high - label) ** 2


def count_summaries(
    questions: Sequence[Question], said: Sequence[str], mean_count: float | None
) -> tuple[list[GroupScorer], dict[str, Any]]:
    """The mean squared error, and what else metrics.json says of it. `mean_count` is the baseline's answer."""
    errors = np.array([squared_error(text, question.answer) for text, question in zip(said, questions, strict=True)])
    _, *bounds = interval(errors / LARGEST_ERROR, [question.video for question in questions])
    about: dict[str, Any] = {"mse_interval": [percent / 100 * LARGEST_ERROR for percent in bounds]}
    if mean_count is not None:
        about["mse_of_mean_count"] = float(np.mean([squared_error(mean_count, q.answer) for q in questions]))
    return [lambda indices: {"mse": float(errors[list(indices)].mean())}], about
