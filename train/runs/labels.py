"""What tells some runs apart: the labels of their rows in a table."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from reelqa.cache import FeatureSpec
from reelqa.cache.naming import distinguishing
from reelqa.common.errors import ReelError
from reelqa.common.files import json_digest
from reelqa.train.heads.config import LoopConfig

from .folder import short_name
from .record import Run

Label = dict[str, Any]  # by column; None where a run has no such setting


class Fact(NamedTuple):
    """One run's entry in a column."""

    value: Any
    peers: Hashable = None  # the column is shown if two runs with equal peers differ in it
    is_unusual: bool = False  # it is also shown if any runs differ, and one's value is not its recipe's


def labels_of(runs: Sequence[Run], decoding: str | None = None) -> list[Label]:
    """The choices and settings in which the runs differ. The settings that a recipe brings are told by its name."""
    specs = {spec.id: spec for run in runs for spec in run.features}
    features = {id: _features_name(spec, list(specs.values())) for id, spec in specs.items()}
    origins = _origin_names(runs)

    def facts(run: Run) -> dict[str, Fact]:
        choices: Label = {
            "head": run.head,
            "recipe": run.recipe,
            "trained on": ", ".join(ref.partition("@")[0] for ref in run.datasets),
            "features": " + ".join(features[spec.id] for spec in run.features) or "none",
            "from": origins[run.began_from["model_digest"]] if run.began_from else "none",
            "folds": run.folds,
        }
        return (
            {name: Fact(value) for name, value in choices.items()}
            | _settings(run, choices, decoding)
            | _versions(run, choices["trained on"])
        )

    table = list(map(facts, runs))
    columns = [name for name in dict.fromkeys(name for own in table for name in own) if _tells(name, table)]
    return [{name: own[name].value if name in own else None for name in columns} for own in table]


def _tells(name: str, table: Sequence[dict[str, Fact]]) -> bool:
    facts = [own[name] for own in table if name in own]
    if len({(fact.peers, fact.value) for fact in facts}) > len({fact.peers for fact in facts}):
        return True
    any_differ = len(facts) < len(table) or len({fact.value for fact in facts}) > 1
    return any_differ and any(fact.is_unusual for fact in facts)


def _settings(run: Run, choices: Label, decoding: str | None) -> dict[str, Fact]:
    """Those that have an effect, and do not follow from the others."""
    try:
        config = run.config
        settings, usual = asdict(config), asdict(run.head_class.recipes[run.recipe])
    except ReelError:  # as without its plug-in
        config, settings, usual = LoopConfig(), run.settings, run.settings
    left_out = {*config.unused(), *config.derived}
    incidental = config.incidental_for(decoding)
    essential = {name: value for name, value in settings.items() if name not in incidental}
    return {
        name: Fact(value, (run.head, run.recipe), is_unusual=value != usual[name])
        if name in essential
        else Fact(value, json_digest([choices, essential]))
        for name, value in settings.items()
        if name not in left_out
    }


def _versions(run: Run, sets: Hashable) -> dict[str, Fact]:
    """The start of a hash, for what can change under one name."""
    questions = json_digest(list(run.datasets.values()))
    inputs = sets, questions, run.folds, tuple(sorted(spec.id for spec in run.features))
    return {
        "train questions": Fact(questions[:6], sets),
        "val or videos": Fact(run.data_digest[:6], inputs),
        "head's code": Fact(run.head_source and run.head_source[:6], run.head),
    }


def _origin_names(runs: Sequence[Run]) -> dict[str, str]:
    """Of the runs that these began from, by their digests."""
    names = {run.began_from["model_digest"]: short_name(run.began_from["folder"]) for run in runs if run.began_from}
    uses = Counter(names.values())
    return {digest: f"{name} ({digest[:6]})" if uses[name] > 1 else name for digest, name in names.items()}


def _features_name(spec: FeatureSpec, among: Sequence[FeatureSpec]) -> str:
    """Its model, with whatever else sets it apart from others of its kind."""
    rivals = [other for other in among if other.kind == spec.kind]
    own = distinguishing(spec, rivals)
    theirs = [distinguishing(other, rivals) for other in rivals]
    marks = [f"{name} {value}" for name, value in own.items() if any(other.get(name) != value for other in theirs)]
    model = spec.origin.removeprefix("hf-hub:") or spec.kind
    return f"{model} ({', '.join(marks)})" if marks else model


def cell(value: Any) -> str:
    """As one would write it after `--set KEY=`."""
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
