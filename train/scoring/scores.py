"""From predictions to the figures in metrics.json. Scores are in percent."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from reelqa.common.errors import ReelError
from reelqa.common.grouping import grouped
from reelqa.common.records import Question, answer_key, is_correct, word_f1
from reelqa.train.data.corpus import Corpus
from reelqa.train.data.training_set import TrainingSet
from reelqa.train.heads.base import Prediction

from .bootstrap import interval, paired_interval
from .calibration import calibration_error

UNKNOWN_OVERLAP: dict[str, Any] = dict.fromkeys(
    ["seen_videos", "replaced_videos", "accuracy_unseen", "selection_videos"]
)
FORMS = {"open": "open-ended", "options": "with options", "count": "counting"}

GroupScorer = Callable[[Sequence[int]], dict[str, float]]  # further scores of the questions at some indices


def _percent(values: Sequence[float] | np.ndarray) -> float:
    return 100 * float(np.mean(values))


def group_names(questions: Sequence[Question]) -> dict[str, list[tuple[str, ...]]]:
    """For each of the two tables, the rows in which each question counts."""
    is_mixed = len({question.form for question in questions}) > 1
    return {
        "by_type": [(question.type or "all",) for question in questions],
        "by_level": [(*q.levels, FORMS[q.form]) if is_mixed else q.levels for q in questions],
    }


def score(
    questions: Sequence[Question],
    predictions: Sequence[Prediction | None],
    guesses: Mapping[str, Sequence[str]],
    vocabulary: Sequence[str] | None,
    further: Sequence[GroupScorer] = (),
) -> dict[str, Any]:
    """A question without a prediction, or with an answer outside the vocabulary, counts as wrong.

    `guesses` are each baseline's answers.
    """

    def hits(answers: Iterable[str | None]) -> np.ndarray:
        return np.array([q.accepts(said) for said, q in zip(answers, questions, strict=True)], float)

    def summary(indices: Sequence[int]) -> dict[str, Any]:
        extra = {name: value for more in further for name, value in more(indices).items()}
        own = correct[list(indices)]
        bounds = interval(own, [videos[index] for index in indices])[1:]
        return {"accuracy": _percent(own), "interval": bounds, "questions": len(indices), **extra}

    def by_group(names: Sequence[Sequence[str]]) -> dict[str, Any]:
        groups = grouped((name, index) for index, own in enumerate(names) for name in own)
        return {name: summary(groups[name]) for name in sorted(groups, key=lambda name: (-len(groups[name]), name))}

    videos = [question.video for question in questions]
    correct = hits(p.answer if p else None for p in predictions)
    names = group_names(questions)
    answered = [index for index, prediction in enumerate(predictions) if prediction]
    made = [prediction for prediction in predictions if prediction]
    metrics = summary(range(len(questions))) | {
        "videos": len(set(videos)),
        "missing_features": len(questions) - len(made),
        "shortened": sum(prediction.shortened for prediction in made),
        "calibration_error": calibration_error([p.candidates[0].probability for p in made], correct[answered].tolist()),
        "baselines": _baselines(questions, {name: hits(said) for name, said in guesses.items()}),
        "by_type": by_group(names["by_type"]),
        "by_level": dict(sorted(by_group(names["by_level"]).items())),
    }
    if vocabulary is not None:
        known = set(map(answer_key, vocabulary))
        metrics["coverage"] = _percent([not known.isdisjoint(map(answer_key, q.answers)) for q in questions])
        listed = (
            any(questions[i].accepts(c.answer) for c in p.candidates) for i, p in zip(answered, made, strict=True)
        )
        metrics["top5"] = 100 * sum(listed) / len(questions)
    if all(prediction.variants for prediction in made):
        others = {name: hits(p.variants[name] if p else None for p in predictions) for name in made[0].variants}
        metrics["estimates"] = {name: _percent(hit) for name, hit in (others | {"all_steps": correct}).items()}
        if "classifier" in others:
            metrics["gain_over_classifier"] = paired_interval(correct, others["classifier"], videos)
    return metrics


def _baselines(questions: Sequence[Question], hits: Mapping[str, np.ndarray]) -> dict[str, float]:
    """Where a question has options, every baseline takes one by chance."""
    has_options = np.array([bool(question.options) for question in questions])
    chance = np.array([np.mean(list(map(q.accepts, q.options))) if q.options else 0 for q in questions])
    baselines = {name: _percent(np.where(has_options, chance, own)) for name, own in hits.items()}
    if has_options.any():
        name = "chance" if has_options.all() else "chance, on the questions with options"
        baselines[name] = _percent(chance[has_options])
    return baselines


def overlap(
    questions: Sequence[Question], correct: Sequence[bool], corpus: Corpus, training: TrainingSet | None
) -> dict[str, Any]:
    """How many of the videos the run has met before, and its accuracy without them. None where it does not know."""
    if training is None:
        return UNKNOWN_OVERLAP

    def among(known: set[str]) -> set[str]:
        return {question.video for question in questions if not known.isdisjoint(corpus.fingerprints(question))}

    trained = {*training.train_videos, *(training.earlier_train_videos or ())}
    seen = among(trained)
    if training.earlier_train_videos is None and not seen:
        return UNKNOWN_OVERLAP
    replaced = {q.video for q in questions if not trained.isdisjoint(corpus.earlier_contents(q))} - seen
    unseen = [hit for question, hit in zip(questions, correct, strict=True) if question.video not in seen]
    return {
        "seen_videos": len(seen),
        "replaced_videos": len(replaced),
        "accuracy_unseen": _percent(unseen) if unseen else None,
        "selection_videos": len(among({*training.val_videos, *training.earlier_val_videos})),
    }


def text_summaries(
    questions: Sequence[Question], said: Sequence[str], *, generated: bool, wups: bool, models: bool, device: str
) -> tuple[list[GroupScorer], dict[str, Any]]:
    """The metrics for phrases and sentences, and what metrics.json says about them."""
    if not (generated or wups):
        return [], {}
    from . import text_metrics

    summaries: list[GroupScorer] = []
    variants: dict[str, str] = {}
    unavailable: dict[str, str] = {}
    if generated:
        nearest = list(map(_nearest_answer, said, questions, strict=True))
        scores = text_metrics.text_scores(said, nearest, device=device, models=models)
        summaries, variants, unavailable = [scores.summary], scores.variants, scores.unavailable
    if wups:
        references = [list(question.answers) for question in questions]
        try:
            values = {
                name: np.array(text_metrics.wups(said, references, [q.type for q in questions], threshold))
                for name, threshold in (("wups0", 0.0), ("wups9", 0.9))
            }
            summaries.append(lambda indices: {name: _percent(v[list(indices)]) for name, v in values.items()})
        except ReelError as error:
            unavailable["wups0"] = unavailable["wups9"] = str(error)
    return summaries, {"variants": variants, "unavailable": unavailable}


def _nearest_answer(prediction: str, question: Question) -> str:
    """Of several, the one that has most of its words in common with the prediction."""
    return max(question.answers, key=lambda answer: (is_correct(prediction, answer), word_f1(prediction, answer)))
