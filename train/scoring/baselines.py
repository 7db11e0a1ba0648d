"""What one would answer with neither video nor model, going by the training answers alone."""

from collections.abc import Sequence

from reelqa.common.records import Question
from reelqa.train.data.folds import in_folds, most_folds, without_fold
from reelqa.train.data.training_data import TrainingData
from reelqa.train.data.training_set import TrainingSet

from .task import EvalTask


def baseline_sources(task: EvalTask, training: TrainingSet | None) -> list[TrainingSet]:
    """For each question, the training answers to guess from: the run's own. Empty where those are not known.

    A run that has no record of them, or was trained on other sets too, may find them in the data set.
    """
    if task.held_out:
        return _of_the_other_folds(task)
    run = task.run
    if (training is None or run.further_datasets) and task.corpus.questions_digest() in run.datasets.values():
        training = TrainingSet.of(TrainingData.by_splits([task.corpus]))
    return [training] * len(task.questions) if training else []


def _of_the_other_folds(task: EvalTask) -> list[TrainingSet]:
    data = TrainingData.whole([task.corpus])
    folds = in_folds(data, count := min(task.run.folds, most_folds(data)))
    by_fold = [TrainingSet.of(without_fold(data, folds, fold)) for fold in range(count)]
    usable = iter(folds[0])
    return [by_fold[next(usable) if task.corpus.has_features(question) else 0] for question in task.questions]


def guesses(sources: Sequence[TrainingSet], questions: Sequence[Question]) -> dict[str, list[str]]:
    """Each baseline's answers."""
    if not any(source.commonest_answer for source in sources) or all(question.options for question in questions):
        return {}
    pairs = zip(sources, questions, strict=True)
    return {
        "commonest answer": [source.commonest_answer for source in sources],
        "commonest answer of the type": [own.commonest_by_type.get(q.type, own.commonest_answer) for own, q in pairs],
    }
