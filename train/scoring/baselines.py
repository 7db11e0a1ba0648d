"""What one would answer with neither video nor model, going by the training answers alone."""

from collections import defaultdict
from collections.abc import Sequence

from reelqa.common.records import Question, answer_key
from reelqa.train.data.training_data import TrainingData
from reelqa.train.data.training_set import TrainingSet

from .task import EvalTask


def baseline_source(task: EvalTask, training: TrainingSet | None) -> TrainingSet | None:
    """The training answers to guess from: the run's own.

    A run that has no record of them, or was trained on other sets too, may find them in the data set.
    """
    run, corpus = task.run, task.corpus
    if task.held_out:
        return TrainingSet.of_answers(_guessable(corpus.usable()))
    if (training is None or run.further_datasets) and corpus.questions_digest() in run.datasets.values():
        return TrainingSet.of(TrainingData.by_splits([corpus]))
    return training


def _guessable(questions: Sequence[Question]) -> list[Question]:
    """For cross-validation, those whose answer another video has too, to a question of the type.

    The other folds alone would be a poor guide: in a balanced set, their commonest answer is this fold's rarest.
    """
    videos = defaultdict(set)
    for question in questions:
        videos[question.type, answer_key(question.answer or "")].add(question.video)
    return [q for q in questions if q.is_count or len(videos[q.type, answer_key(q.answer or "")]) > 1]


def guesses(training: TrainingSet | None, questions: Sequence[Question]) -> dict[str, list[str]]:
    """Each baseline's answers."""
    if not (training and training.commonest_answer) or all(question.options for question in questions):
        return {}
    commonest = training.commonest_answer
    return {
        "commonest answer": [commonest] * len(questions),
        "commonest answer of the type": [training.commonest_by_type.get(q.type, commonest) for q in questions],
    }
