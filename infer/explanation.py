"""An answer, and what shows how it came about."""

from dataclasses import dataclass
from typing import Any

from reelqa.train.heads.base import Candidate, Trace
from reelqa.train.scoring.calibration import Calibration

SHORTEST_SCALE = 0.5  # log-odds to a whole bar, so that frames which hardly matter look so

EMPTY = "(empty)"  # the answer of a generator that has had too few steps


@dataclass(frozen=True)
class Answer:
    question: str
    answer: str
    confidence: float
    candidates: list[Candidate]  # the likeliest first, each with its confidence
    lacking: list[str]  # inputs that the run was trained on, and this video does not have
    shortened: bool = False  # whether the question, or what the model read of the video, was cut to fit

    def __str__(self) -> str:
        others = ", ".join(f"{text or EMPTY} {confidence:.0%}" for text, confidence in self.candidates[1:])
        runners_up = f"   next: {others}" if others else ""
        return f"{self.question}\n  {self.answer or EMPTY}  ({self.confidence:.0%}){runners_up}"

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {"candidates": [{"answer": text, "confidence": p} for text, p in self.candidates]}


@dataclass(frozen=True, kw_only=True)
class Explanation:
    answer: Answer
    answers: list[str]  # the answer and its nearest rivals; none where the head has no steps
    probabilities: list[list[float]]  # [step][answer], calibrated; step 0 is the random start
    evidence: list[float] | None  # what each of `Answerer.frames` adds to the answer's log-odds
    times: list[float] | None  # of those frames, in seconds, unless the features were imported

    @property
    def bars(self) -> list[float]:
        """The evidence from -1 to 1, for drawing."""
        evidence = self.evidence or []
        return [value / max(SHORTEST_SCALE, *map(abs, evidence)) for value in evidence]


def as_confidences(trace: Trace, answer: Answer, calibration: Calibration) -> Trace:
    """With the answer first, and each step calibrated, so that the last has the answer's own figures."""
    order = sorted(range(len(trace.answers)), key=lambda place: trace.answers[place] != answer.answer)
    steps = [
        calibration.apply([Candidate(trace.answers[place], step[place]) for place in order])
        for step in trace.probabilities
    ]
    given = dict(answer.candidates)  # it may come from another batch, which half precision rounds otherwise
    steps[-1] = [Candidate(text, given.get(text, probability)) for text, probability in steps[-1]]
    return Trace([text for text, _ in steps[-1]], [[probability for _, probability in step] for step in steps])
