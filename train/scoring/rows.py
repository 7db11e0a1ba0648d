"""A question, its answers and its prediction, as they stand in a file of predictions."""

import math
from typing import Any

from reelqa.common.datasets.options import place_among
from reelqa.common.records import Question
from reelqa.train.heads.base import Prediction


def question_row(question: Question) -> dict[str, Any]:
    row: dict[str, Any] = {"id": question.id, "video": question.video, "question": question.text}
    if question.span:
        row |= question.span._asdict()
    return row | ({"options": list(question.options)} if question.options else {})


def answer_row(question: Question) -> dict[str, Any]:
    others = {"other_answers": list(question.other_answers)} if question.other_answers else {}
    return {"answer": question.answer, **others}


def scored_row(question: Question, prediction: Prediction | None) -> dict[str, Any]:
    verdict = {"correct": question.accepts(prediction.answer if prediction else None), "type": question.type}
    return question_row(question) | prediction_row(question, prediction) | answer_row(question) | verdict


def prediction_row(question: Question, prediction: Prediction | None) -> dict[str, Any]:
    """An option's index counts from 0. Of two equal options, it is the first's.

    Another system may give no confidence, which is then NaN, and an answer that is none of the options.
    """
    confidence = prediction.candidates[0].probability if prediction else math.nan
    row: dict[str, Any] = {
        "prediction": prediction and prediction.answer,
        "confidence": None if math.isnan(confidence) else round(confidence, 4),
    }
    if question.options:
        row["option_index"] = prediction and place_among(prediction.answer, question.options)
    return row
