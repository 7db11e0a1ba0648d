"""A question, its answers and its prediction, as they stand in a file of predictions."""

from typing import Any

from reelqa.common.records import Question, answer_key
from reelqa.train.heads.base import Prediction


def question_row(question: Question) -> dict[str, Any]:
    row: dict[str, Any] = {"id": question.id, "video": question.video, "question": question.text}
    if question.span:
        row |= question.span._asdict()
    return row | ({"options": list(question.options)} if question.options else {})


def answer_row(question: Question) -> dict[str, Any]:
    others = {"other_answers": list(question.other_answers)} if question.other_answers else {}
    return {"answer": question.answer, **others}


def prediction_row(question: Question, prediction: Prediction | None) -> dict[str, Any]:
    """An option's index counts from 0. Of two equal options, it is the first's."""
    row: dict[str, Any] = {
        "prediction": prediction and prediction.answer,
        "confidence": prediction and round(prediction.candidates[0].probability, 4),
    }
    if question.options:
        keys = list(map(answer_key, question.options))
        row["option_index"] = prediction and keys.index(answer_key(prediction.answer))
    return row
