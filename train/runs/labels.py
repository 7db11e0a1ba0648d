"""What tells some runs apart: the labels of their rows in a table."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from reelqa.cache import FeatureSpec
from reelqa.cache.naming import distinguishing
from reelqa.common.errors import ReelError
from reelqa.common.files import json_digest
from reelqa.train.heads.config import LoopConfig

from .record import Run

Label = dict[str, Any]  # by column; None where a run has no such setting


@dataclass(frozen=True, kw_only=True)
class Facts:
    """Of one run."""

    choices: dict[str, Any]  # what `train` takes beside the settings
    settings: dict[str, Any]  # those that have an effect, and do not follow from the others
    usual: dict[str, Any]  # its recipe's
    config: Any

    @classmethod
    def of(cls, run: Run, features: Mapping[str, str], refs: set[str]) -> Self:
        """`features` names each of all the runs' feature sets, and `refs` are their data sets."""
        try:
            config = run.config
            settings, usual = asdict(config), asdict(run.head_class.recipes[run.recipe])
        except ReelError:  # as without its plug-in
            config, settings, usual = LoopConfig(), run.settings, run.settings
        choices = {
            "head": run.head,
            "recipe": run.recipe,
            "trained on": ", ".join(_short_ref(ref, refs) for ref in run.datasets),
            "features": " + ".join(features[spec.id] for spec in run.features) or "none",
            "from": Path(run.began_from["folder"]).name if run.began_from else None,
            "folds": run.folds or None,
        }
        left_out = {*config.unused(), *config.derived}
        own = {name: value for name, value in settings.items() if name not in left_out}
        return cls(choices=choices, settings=own, usual=usual, config=config)

    @property
    def family(self) -> Hashable:
        return self.choices["head"], self.choices["recipe"]

    def peers(self, name: str) -> Hashable:
        """Equal for the runs between which a difference in this setting is worth showing."""
        if name in self.config.incidental:
            others = {key: value for key, value in self.settings.items() if key not in self.config.incidental}
            return json_digest([self.choices, others])
        if name in self.config.adaptive:  # another language model or data set would explain it
            return self.family, self.choices["trained on"], self.settings.get("language_model")
        return self.family

    def departs_in(self, name: str) -> bool:
        """Whether the user has changed the recipe's value."""
        may_follow = name in (*self.config.adaptive, *self.config.incidental)
        return name in self.settings and not may_follow and self.settings[name] != self.usual.get(name)


def labels_of(runs: Sequence[Run]) -> list[Label]:
    """The choices and settings in which the runs differ. The settings that a recipe brings are told by its name."""
    specs = {spec.id: spec for run in runs for spec in run.features}
    features = {id: _features_name(spec, list(specs.values())) for id, spec in specs.items()}
    refs = {ref for run in runs for ref in run.datasets}
    facts = [Facts.of(run, features, refs) for run in runs]
    choices = dict.fromkeys(name for own in facts for name in own.choices)
    settings = dict.fromkeys(name for own in facts for name in own.settings)
    columns = [name for name in choices if _differs(facts, lambda own, name=name: own.choices[name])]
    shown = [name for name in settings if _tells(name, facts)]
    return [
        {name: own.choices[name] for name in columns} | {name: own.settings.get(name) for name in shown}
        for own in facts
    ]


def _differs(facts: Sequence[Facts], value: Callable[..., Any]) -> bool:
    return len(set(map(value, facts))) > 1


def _tells(name: str, facts: Sequence[Facts]) -> bool:
    having = [own for own in facts if name in own.settings]
    values = {(own.peers(name), own.settings[name]) for own in having}
    if len(values) > len({peers for peers, _ in values}):
        return True
    in_other_families = _differs(facts, lambda own: own.family) and _differs(facts, lambda own: own.settings.get(name))
    return in_other_families and any(own.departs_in(name) for own in facts)


def _short_ref(ref: str, refs: set[str]) -> str:
    name = ref.partition("@")[0]
    return ref if any(other != ref and other.partition("@")[0] == name for other in refs) else name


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
