"""Confidence that means what it says: of the answers given at 70%, about 70% are right."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from reelqa.train.heads.base import Candidate

BINS = 10
EPSILON = 1e-6


class Calibration(NamedTuple):
    """Platt scaling of the top answer's probability. It also learns how often no answer in reach is right."""

    slope: float = 1.0
    shift: float = 0.0

    @classmethod
    def fit(cls, probabilities: Sequence[float], correct: Sequence[bool]) -> Calibration:
        x = torch.tensor(probabilities, dtype=torch.float64).logit(EPSILON)
        right = sum(correct)
        # Platt's softened targets keep a small or flawless val split from giving certainty.
        targets = [(right + 1) / (right + 2) if hit else 1 / (len(correct) - right + 2) for hit in correct]
        y = torch.tensor(targets, dtype=torch.float64)
        fitted = torch.zeros(2, dtype=torch.float64, requires_grad=True)  # log slope, and shift
        optimizer = torch.optim.LBFGS([fitted], max_iter=100, line_search_fn="strong_wolfe")

        def loss() -> torch.Tensor:
            optimizer.zero_grad()
            value = torch.nn.functional.binary_cross_entropy_with_logits(fitted[0].exp() * x + fitted[1], y)
            value = value + fitted.square().sum() / (2 * len(x))  # with little evidence, change little
            value.backward()
            return value

        optimizer.step(loss)
        return cls(fitted[0].exp().item(), fitted[1].item())

    def apply(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """The others are scaled along, so that the order stays and the sum is at most 1."""
        raw = min(max(candidates[0].probability, EPSILON), 1 - EPSILON)
        top = float(1 / (1 + np.exp(-self.slope * np.log(raw / (1 - raw)) - self.shift)))
        factor = min(top / raw, (1 - top) / (1 - raw))
        return [Candidate(candidates[0].answer, top), *(Candidate(text, p * factor) for text, p in candidates[1:])]


def calibration_error(confidences: Sequence[float], correct: Sequence[bool]) -> float | None:
    """Expected calibration error: the mean gap between confidence and accuracy, over ten equal-width bins.

    None where a confidence is not known.
    """
    confidence = np.array(confidences)
    if np.isnan(confidence).any():
        return None
    bins = np.minimum((confidence * BINS).astype(int), BINS - 1)
    return float(np.abs(np.bincount(bins, confidence - np.array(correct))).sum() / len(confidence))
