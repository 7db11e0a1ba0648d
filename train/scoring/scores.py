"""From predictions to the figures in metrics.json, and those as text. Scores are in percent."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from reelqa.common.errors import ReelError
from reelqa.common.records import COUNTS, Question, answer_key, is_correct, word_f1
from reelqa.common.table import table
from reelqa.train.data.corpus import Corpus
from reelqa.train.data.training_set import TrainingSet
from reelqa.train.heads.base import Prediction

from .bootstrap import Interval, interval, paired_interval
from .calibration import calibration_error
from .counts import squared_error

TEXT_METRICS = {
    "bleu1": "BLEU-1",
    "bleu4": "BLEU-4",
    "meteor": "METEOR",
    "bertscore": "BERTScore",
    "bleurt": "BLEURT",
    "wups0": "WUPS at 0",
    "wups9": "WUPS at 0.9",
}
UNKNOWN_OVERLAP: dict[str, Any] = dict.fromkeys(
    ["seen_videos", "replaced_videos", "accuracy_unseen", "selection_videos"]
)
SEEN_COLUMNS = ("videos seen in training", "accuracy on unseen videos")
FORMS = {"open": "open-ended", "options": "with options", "count": "counting"}
MSE = "mean squared error"
MAX_GROUPS = 12  # shown; metrics.json has them all

GroupScorer = Callable[[Sequence[int]], dict[str, float]]  # further scores of the questions at some indices


def _percent(values: Sequence[float] | np.ndarray) -> float:
    return 100 * float(np.mean(values))


def score(
    questions: Sequence[Question],
    predictions: Sequence[Prediction | None],
    guesses: Mapping[str, Sequence[str]],
    vocabulary: Sequence[str] | None,
    further: Sequence[GroupScorer] = (),
) -> dict[str, Any]:
    """A question without a prediction, or with an answer outside the vocabulary, counts as wrong.

    `guesses` are each baseline's answers. Where a question has options, a baseline takes one by chance.
    """

    def hits(answers: Iterable[str | None]) -> np.ndarray:
        return np.array([q.accepts(said) for said, q in zip(answers, questions, strict=True)], float)

    def summary(indices: Sequence[int]) -> dict[str, Any]:
        extra = {name: value for more in further for name, value in more(indices).items()}
        if errors:
            extra["mse"] = float(np.mean([errors[index] for index in indices]))
        return {"accuracy": _percent(correct[list(indices)]), "questions": len(indices), **extra}

    def grouped(names: Callable[[Question], Sequence[str]]) -> dict[str, Any]:
        groups = defaultdict(list)
        for index, question in enumerate(questions):
            for name in names(question):
                groups[name].append(index)
        return {name: summary(groups[name]) for name in sorted(groups, key=lambda name: (-len(groups[name]), name))}

    videos = [question.video for question in questions]
    correct = hits(p.answer if p else None for p in predictions)
    pairs = zip(predictions, questions, strict=True)
    errors = (
        [squared_error(p.answer if p else None, q.answer) for p, q in pairs]
        if all(q.form == "count" for q in questions)
        else []
    )
    has_options = np.array([bool(question.options) for question in questions])
    chance = np.array([np.mean(list(map(q.accepts, q.options))) if q.options else 0 for q in questions])
    baselines = {name: _percent(np.where(has_options, chance, hits(said))) for name, said in guesses.items()}
    if has_options.any():
        baselines["chance" if has_options.all() else "chance, on the questions with options"] = _percent(
            chance[has_options]
        )
    is_mixed = len({question.form for question in questions}) > 1
    answered = [index for index, prediction in enumerate(predictions) if prediction]
    made = [prediction for prediction in predictions if prediction]
    metrics = summary(range(len(questions))) | {
        "interval": interval(correct, videos)[1:],
        "videos": len(set(videos)),
        "missing_features": len(questions) - len(made),
        "shortened": sum(prediction.shortened for prediction in made),
        "calibration_error": calibration_error([p.candidates[0].probability for p in made], correct[answered].tolist()),
        "baselines": baselines,
        "by_type": grouped(lambda question: [question.type or "all"]),
        "by_level": dict(sorted(grouped(lambda q: (*q.levels, *[FORMS[q.form]] * is_mixed)).items())),
    }
    if errors:
        largest = (COUNTS[-1] - COUNTS[0]) ** 2
        metrics["mse_interval"] = [bound * largest / 100 for bound in interval(np.divide(errors, largest), videos)[1:]]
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
        nearest = list(map(_nearest_answer, said, questions))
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


def confusions(rows: Sequence[dict[str, Any]], count: int) -> list[tuple[tuple[str, str], int]]:
    wrong = (row for row in rows if row["prediction"] is not None and not row["correct"])
    return Counter((row["answer"], row["prediction"]) for row in wrong).most_common(count)


def seen_cells(metrics: dict[str, Any]) -> list[str]:
    """The values under SEEN_COLUMNS."""
    if metrics["seen_videos"] is None:
        return ["unknown", "unknown"]
    unseen = metrics["accuracy_unseen"]
    return [
        f"{metrics['seen_videos']:,} of {metrics['videos']:,}",
        "none is unseen" if unseen is None else f"{unseen:.1f}",
    ]


def caveats(metrics: dict[str, Any]) -> list[str]:
    """Why the scores may not be those of the run on new videos, a sentence each."""
    said, videos = [], metrics["videos"]
    if metrics["seen_videos"] is None:
        said.append("The run has no record of its training videos, so it may have seen these.")
        if metrics["split"] == "val":
            said.append("Its own val split chose the epoch and fitted the calibration, so scores there are optimistic.")
    if seen := metrics["seen_videos"]:
        said.append(f"The run was trained on {seen:,} of these {videos:,} videos, so the scores are optimistic.")
    if replaced := metrics.get("replaced_videos"):
        said.append(f"The run was trained on {replaced:,} of these videos before their files changed.")
    if lacking := metrics.get("lacking_inputs"):
        said.append(f"The run was trained with {' and '.join(lacking)}, which these videos lack.")
    if chose := metrics["selection_videos"]:
        said.append(
            f"{chose:,} of these {videos:,} videos chose the epoch and fitted the calibration, "
            "so the scores are optimistic."
        )
    return said


def remarks(runs: Mapping[str, dict[str, Any]]) -> list[str]:
    """The caveats under a table of several runs' metrics: each once, after the names of the rows concerned."""
    concerned = defaultdict(list)
    for name, metrics in runs.items():
        for sentence in caveats(metrics):
            concerned[sentence].append(name)
        if missing := metrics["missing_features"]:
            concerned[f"{missing:,} questions without features count as wrong."].append(name)
    return [
        f"{'Each row' if len(names) == len(runs) > 1 else '; '.join(sorted(names))}: {sentence}"
        for sentence, names in sorted(concerned.items())
    ]


def headlines(metrics: dict[str, Any]) -> list[tuple[str, str]]:
    """The overall figures, each with its name."""
    accuracy = Interval(metrics["accuracy"], *metrics["interval"]).text()
    lines = [("exact match" if "bleu1" in metrics else "accuracy", f"{accuracy} (95% interval over videos)")]
    if "mse" in metrics:
        lines.insert(0, (MSE, "{:.2f} [{:.2f}, {:.2f}]".format(metrics["mse"], *metrics["mse_interval"])))
    if "mse_of_mean_count" in metrics:
        lines.insert(1, (f"{MSE} of the mean count", f"{metrics['mse_of_mean_count']:.2f}"))
    if metrics["seen_videos"]:
        lines += zip(SEEN_COLUMNS, seen_cells(metrics), strict=True)
    if "top5" in metrics:
        lines += [("top 5", f"{metrics['top5']:.1f}"), ("answers in the vocabulary", f"{metrics['coverage']:.1f}")]
    if "estimates" in metrics:
        estimates = metrics["estimates"]
        lines.append((" / ".join(estimates).replace("_", " "), " / ".join(f"{v:.1f}" for v in estimates.values())))
    if "gain_over_classifier" in metrics:
        lines.append(("all steps minus classifier", Interval(*metrics["gain_over_classifier"]).text("+")))
    for key, name in TEXT_METRICS.items():
        if key in metrics:
            variant = metrics["variants"].get(key)
            lines.append((name, f"{metrics[key]:.1f}" + (f" ({variant})" if variant else "")))
        elif key in metrics.get("unavailable", {}):
            lines.append((name, f"unavailable: {metrics['unavailable'][key]}"))
    lines.append(("calibration error", f"{metrics['calibration_error']:.3f}"))
    lines += [(f"baseline: {name}", f"{value:.1f}") for name, value in metrics["baselines"].items()]
    counts = {
        "missing_features": "questions without features, counted as wrong",
        "shortened": "inputs shortened to fit",
    }
    return lines + [(name, f"{metrics[key]:,}") for key, name in counts.items() if metrics[key]]


def group_table(metrics: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    """Header and rows: the commonest question types, then the difficulty levels."""
    columns = {"accuracy": "accuracy"} | {
        key: name for key, name in {"mse": MSE, **TEXT_METRICS}.items() if key in metrics
    }
    groups = [*list(metrics["by_type"].items())[:MAX_GROUPS], *metrics["by_level"].items()]
    rows = [[name, f"{group['questions']:,}", *(f"{group[key]:.1f}" for key in columns)] for name, group in groups]
    return ["type", "questions", *columns.values()], rows


def describe(metrics: dict[str, Any]) -> str:
    lines = headlines(metrics)
    width = max(len(name) for name, _ in lines)
    decoding = f", {metrics['decoding']} decoding" if "bleu1" in metrics else ""
    split = f"cross-validation in {metrics['folds']} folds" if "folds" in metrics else metrics["split"]
    title = f"{split}: {metrics['questions']:,} questions about {metrics['videos']:,} videos{decoding}"
    figures = [f"  {name:{width}}  {value}" for name, value in lines]
    return "\n".join([title, *figures, *caveats(metrics), "", table(*group_table(metrics))])
