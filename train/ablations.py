"""`tables`: each paper's ablations in one command. Finished rows are kept, so running it again resumes."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from reelqa.cache import FeatureCache
from reelqa.cache.spec import RUN_RECORD
from reelqa.common.errors import ReelError
from reelqa.common.files import write_bytes
from reelqa.common.table import table

from .answers import run_corpus
from .evaluation import current_scores
from .heads import HEADS
from .planning import names_by_kind
from .runs.record import Run
from .runs.resuming import FREE
from .runs.seeds import settings_without
from .scoring.figures import SEEN_COLUMNS, accuracy_of, further_scores, remarks, seen_cells
from .scoring.task import EvalTask
from .training import train

Variants = dict[str, dict[str, Any]]  # a row's name, and how its settings differ from the paper's recipe

_BARE = {"projector": False, "question_encoder": False}


def _sweep(setting: str, *values: Any) -> Variants:
    return {f"{setting} {value}": {setting: value} for value in values}


PAPERS: dict[str, tuple[str, dict[str, Variants]]] = {
    "diffans": (
        "diffusion",
        {
            "design": {  # Table 3
                "backbones and a linear layer": {**_BARE, "condition_generator": False, "denoiser": False},
                "+ answer denoiser": {**_BARE, "condition_generator": False},
                "+ condition generator": _BARE,
                "+ projector and question encoder": {},
            },
            "diffusion": {  # Table 4a
                "DiffAns": {},
                "no intensity": {"intensity": False},
                "MSE loss": {"loss": "mse"},
                "DDPM": {"sampler": "ddpm"},
                "linear schedule": {"schedule": "linear"},
            },
            "scale": _sweep("scale", 0.1, 0.5, 1.0, 2.0),  # Table 4b
            "steps": _sweep("steps", 10, 50, 100, 200),  # Table 4c
            "alpha": _sweep("alpha", 0.0, 0.1, 0.5, 1.0, 2.0),  # Figure 5a
            "blocks": _sweep("blocks", 1, 2, 3, 4, 5),  # Figure 5b
        },
    ),
    "generator": ("gpt2", {"inputs": _sweep("inputs", "S", "S,V", "S,B", "S,M", "S,M,V", "S,M,B", "S,M,V,B")}),
}


def _for_row(
    base: Any, changes: dict[str, Any], settings: Mapping[str, Any], features: Mapping[str, str]
) -> dict[str, Any]:
    """The options for one row, without the settings and features, by kind, of the parts that the row leaves out."""
    left_out = base.updated(changes).unused().keys() - base.unused().keys()
    kept = {name: value for name, value in settings.items() if name not in left_out}
    if "steps" in changes and "sampling_steps" in kept:
        kept["sampling_steps"] = min(base.sampling_steps, changes["steps"])
    read = [name for kind, name in features.items() if base.updated(changes).may_read(kind)]
    return {"settings": kept | changes, "features": read}


def tables(
    paper: str,
    dataset: str | None = None,
    out: Path | str | None = None,
    *,
    only: Sequence[str] = (),
    settings: Mapping[str, Any] | None = None,
    features: Sequence[str] = (),
    cache: FeatureCache | Path | str | None = None,
    device: str = "auto",
    **training: Any,
) -> str:
    """Train and score each row with the paper's recipe. Returns the tables, and writes them to OUT/tables.md."""
    head, groups = PAPERS[paper]
    if unknown := set(only) - groups.keys():
        raise ReelError(f"{paper} has no table {', '.join(sorted(unknown))}: its tables are {', '.join(groups)}")
    store = FeatureCache(cache)
    manifest = store.manifest(dataset)
    folder = Path(out or Path("runs", f"{manifest.folder.parent.name}-{paper}-tables"))
    given = settings or {}
    base = HEADS[head].recipes["paper"].updated(given)
    usual = base.for_dataset(manifest.dataset(), given)
    named = names_by_kind(features, store, manifest)
    titles = only or list(groups)
    for title in titles:  # before any row is trained in vain
        for changes in groups[title].values():
            _require_as_asked(_row_folder(folder, usual, changes), usual.updated(changes))
    sections = []
    for title in titles:
        runs, results = [], {}
        for name, changes in groups[title].items():
            options = {"recipe": "paper", "resume": True, **_for_row(base, changes, given, named), **training}
            run = train(head, manifest.ref, _row_folder(folder, usual, changes), cache=cache, device=device, **options)
            runs.append(run)
            _require_same_questions(runs[0], run)
            task = EvalTask.of(run, run_corpus(run, store), split=None, decoding=None)
            results[name] = current_scores(task, device=device, skip_missing=False, model_metrics=True)
        sections.append(_section(title, results))
    text = "\n\n".join(sections)
    write_bytes(folder / "tables.md", f"{text}\n".encode())
    return text


def _row_folder(folder: Path, usual: Any, changes: dict[str, Any]) -> Path:
    """Named by what differs, so that a row which several tables share is trained once."""
    differing = "-".join(f"{key}-{value}" for key, value in changes.items() if value != getattr(usual, key))
    return folder / re.sub(r"[^\w.-]", "", differing or "paper")


def _require_as_asked(place: Path, config: Any) -> None:
    """A row that an earlier command or version left may have had other settings."""
    if not (place / RUN_RECORD).exists():
        return
    run = Run.open(place, finished=False)
    free = {*config.incidental, *config.derived, *config.unused(), *(FREE if run.history is None else ())}
    free |= set(config.adaptive) - {"halving_epochs"}  # which the data set's name alone decides
    stored = settings_without(run, free)
    if differing := [f"{name}={value}" for name, value in stored.items() if value != getattr(config, name)]:
        raise ReelError(
            f"{place} was trained with {', '.join(differing)}, unlike this command's rows. Choose a new --out."
        )


def _require_same_questions(first: Run, other: Run) -> None:
    if first.questions_digest != other.questions_digest:
        raise ReelError(
            f"{first.folder} and {other.folder} had other training questions. Choose a new folder with --out."
        )


def _section(title: str, results: dict[str, dict[str, Any]]) -> str:
    first, *others = map(further_scores, results.values())
    further = [name for name in first if all(name in other for other in others)]
    any_seen = any(metrics["seen_videos"] for metrics in results.values())
    rows = [
        [
            name,
            accuracy_of(metrics).text(),
            *(seen_cells(metrics) if any_seen else ()),
            *map(further_scores(metrics).get, further),
        ]
        for name, metrics in results.items()
    ]
    split = next(iter(results.values()))["split"]
    header = [title, f"accuracy on {split}", *(SEEN_COLUMNS if any_seen else ()), *further]
    return "\n\n".join([table(header, rows), *remarks(results)])
