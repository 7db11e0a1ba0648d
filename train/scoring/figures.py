"""The figures of metrics.json as text, for the terminal, the report and the tables."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from reelqa.common.table import table

from .bootstrap import Interval

TEXT_METRICS = {
    "bleu1": "BLEU-1",
    "bleu4": "BLEU-4",
    "meteor": "METEOR",
    "bertscore": "BERTScore",
    "bleurt": "BLEURT",
    "wups0": "WUPS at 0",
    "wups9": "WUPS at 0.9",
}
SEEN_COLUMNS = ("videos seen in training", "accuracy on unseen videos")
EACH_ROW = "Each row"
MSE = "mean squared error"
MAX_TYPES = 12  # in the terminal; the report and metrics.json have them all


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
    if missing := metrics.get("missing_predictions"):
        said.append(f"{missing:,} of the {metrics['questions']:,} questions have no prediction, and count as wrong.")
    if strange := metrics.get("not_understood"):
        example = repr(strange["example"])
        said.append(f"{strange['predictions']:,} predictions name no option or count, as {example}, and are wrong.")
    if "predictions_file" in metrics:
        said.append("These are another system's predictions, so what it was trained on is not known.")
    elif metrics["seen_videos"] is None:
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
        f"{EACH_ROW if len(names) == len(runs) > 1 else '; '.join(sorted(names))}: {sentence}"
        for sentence, names in sorted(concerned.items())
    ]


def measure_of(metrics: dict[str, Any]) -> str:
    """The figure that runs are ranked by."""
    return "mse" if "mse" in metrics else "accuracy"


def accuracy_name(metrics: dict[str, Any]) -> str:
    return "exact match" if "bleu1" in metrics else "accuracy"


def accuracy_of(group: dict[str, Any]) -> Interval:
    """Of all questions, or of a type or level."""
    return Interval(group["accuracy"], *group["interval"])


def further_scores(group: dict[str, Any]) -> dict[str, str]:
    """Beside accuracy, by name."""
    names = {"mse": MSE, **TEXT_METRICS}
    return {name: f"{group[key]:.{2 if key == 'mse' else 1}f}" for key, name in names.items() if key in group}


def scope(metrics: dict[str, Any]) -> str:
    """What was scored."""
    decoding = f", {metrics['decoding']} decoding" if "bleu1" in metrics and "decoding" in metrics else ""
    split = f"cross-validation in {metrics['folds']} folds" if "folds" in metrics else metrics["split"]
    split = "all splits" if split == "folds" else split
    questions, videos = (
        f"{metrics[key]:,} {key[: -1 if metrics[key] == 1 else None]}" for key in ("questions", "videos")
    )
    return f"{split}: {questions} about {videos}{decoding}"


def headlines(metrics: dict[str, Any]) -> list[tuple[str, str]]:
    """The overall figures, each with its name."""
    lines = [(accuracy_name(metrics), f"{accuracy_of(metrics).text()} (95% interval over videos)")]
    if "mse" in metrics:
        lines.insert(0, (MSE, Interval(metrics["mse"], *metrics["mse_interval"]).text(places=2)))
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
    if metrics["calibration_error"] is not None:
        lines.append(("calibration error, from 0 to 1", f"{metrics['calibration_error']:.3f}"))
    lines += [(f"baseline: {name}", f"{value:.1f}") for name, value in metrics["baselines"].items()]
    counts = {
        "missing_features": "questions without features, counted as wrong",
        "shortened": "inputs shortened to fit",
    }
    return lines + [(name, f"{metrics[key]:,}") for key, name in counts.items() if metrics[key]]


def _group_table(metrics: dict[str, Any]) -> str:
    """The commonest question types, then the difficulty levels."""
    groups = [*list(metrics["by_type"].items())[:MAX_TYPES], *metrics["by_level"].items()]
    rows = [
        [name, f"{group['questions']:,}", accuracy_of(group).text(), *further_scores(group).values()]
        for name, group in groups
    ]
    rarer = len(metrics["by_type"]) - MAX_TYPES
    remark = f"\nThe report has {rarer:,} rarer types too." if rarer > 0 else ""
    return table(["type", "questions", "accuracy", *further_scores(metrics)], rows) + remark


def describe(metrics: dict[str, Any]) -> str:
    lines = headlines(metrics)
    width = max(len(name) for name, _ in lines)
    figures = [f"  {name:{width}}  {value}" for name, value in lines]
    return "\n".join([scope(metrics), *figures, *caveats(metrics), "", _group_table(metrics)])
