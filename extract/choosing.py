"""From `extract`'s options to the feature sets that it fills: new ones, or those of the cache or of a run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from reelqa.cache import FeatureCache, FeatureSpec
from reelqa.cache.naming import sets_named, told_apart
from reelqa.cache.spec import LOW_PRECISIONS, read_run_record
from reelqa.common.errors import ReelError

from .kinds import KINDS, Kind, kind_of, make_spec, parsed_options

PRECISIONS = ("auto", "fp32", "fp16", "bf16", *LOW_PRECISIONS)
BACKENDS = ("auto", "reference")


class Option(NamedTuple):
    flag: str  # as the user wrote it
    kind: str
    name: str
    value: Any


def options_from(settings: Mapping[str, Any]) -> list[Option]:
    """Of settings that are named KIND.OPTION."""
    options = []
    for key, value in settings.items():
        kind, _, name = key.partition(".")
        if not name:
            raise ReelError(f"--set {key}: name the kind too, as in --set clip.frames=8")
        options.append(Option(f"--set {key}", kind, name, value))
    return options


@dataclass(frozen=True, kw_only=True)
class Choice:
    """Checked as far as it can be without finding any model."""

    wanted: Mapping[str, FeatureSpec | None]  # by kind; None where the options describe the set
    options: Sequence[Option]
    precision: str
    backend: str

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise ReelError(f"unknown precision {self.precision!r}: use one of {', '.join(PRECISIONS)}")
        if self.backend not in BACKENDS:
            raise ReelError(f"unknown backend {self.backend!r}: use {' or '.join(BACKENDS)}")
        if self.precision in LOW_PRECISIONS and not any(KINDS[kind].has_low_precisions for kind in self.wanted):
            raise ReelError(f"--precision {self.precision} applies only to clip features")
        if self.precision in LOW_PRECISIONS and self.backend == "reference":
            raise ReelError(f"--backend reference has no {self.precision}: leave out one of the two")
        first: dict[tuple[str, str], Option] = {}
        for option in self.options:
            if option.kind not in self.wanted:
                both = ",".join([*self.wanted, option.kind])
                raise ReelError(f"{option.flag} is for {option.kind} features: add --features {both}, or leave it out")
            if str((earlier := first.setdefault((option.kind, option.name), option)).value) != str(option.value):
                raise ReelError(f"{earlier.flag} and {option.flag} disagree: give one")

    def kinds(self) -> list[Kind]:
        return [self._existing(spec) if spec else self._new(kind) for kind, spec in self.wanted.items()]

    def _values(self, kind: str) -> dict[str, Any]:
        return {option.name: option.value for option in self.options if option.kind == kind}

    def _new(self, kind: str) -> Kind:
        return kind_of(make_spec(kind, self._values(kind), self.precision, self.backend))

    def _existing(self, spec: FeatureSpec) -> Kind:
        """Its options may be repeated, and its model may have moved. Nothing else may differ."""
        given = self._values(spec.kind)
        values = {name: value for name, value in parsed_options(spec.kind, given).items() if name in given}
        model = values.pop("model", None)
        if self.backend == "reference":
            values["backend"] = self.backend
        if self.precision != "auto" and KINDS[spec.kind].has_low_precisions:
            values["precision"] = self.precision if self.precision in LOW_PRECISIONS else "standard"
        if clashes := [name for name, value in values.items() if spec.settings.get(name) != value]:
            raise ReelError(
                f"{spec} has another {clashes[0]} setting than this command: leave that out, "
                f"or give --features {spec.kind} with the model for a new feature set"
            )
        if model is None:
            return kind_of(spec)
        kind = kind_of(replace(spec, origin=KINDS[spec.kind].find_model(model).origin))
        kind.weights()  # or the cache would remember another model's place
        return kind


def frames_options(frames: int | None, wanted: Mapping[str, object]) -> list[Option]:
    """`--frames` is for every kind that has such an option."""
    if frames is None:
        return []
    takers = [kind for kind in wanted if "frames" in (option.name for option in fields(KINDS[kind].defaults))]
    if not takers:
        raise ReelError(f"--frames has no effect on {' or '.join(wanted) or 'no'} features: leave it out")
    return [Option("--frames", kind, "frames", frames) for kind in takers]


def wanted_by_names(names: Sequence[str], cache: FeatureCache) -> dict[str, FeatureSpec | None]:
    """Each name is a kind, or the id or model of a set in the cache."""
    wanted: dict[str, FeatureSpec | None] = {}
    for name in dict.fromkeys(names):
        spec = None if name in KINDS else _cached_spec(name, cache)
        kind = spec.kind if spec else name
        if wanted.setdefault(kind, spec) is not spec:
            raise ReelError(f"--features {','.join(names)} names two feature sets of one kind: extract one at a time")
    return wanted


def wanted_by_run(run: Path, cache: FeatureCache) -> dict[str, FeatureSpec | None]:
    """Where the cache has a set too, it knows better where the weights are on this machine."""
    here = {found.spec.id: found.spec for found in cache.feature_sets()}
    specs = [here.get(spec.id, spec) for spec in read_run_record(run)["features"]]
    return {spec.kind: _extractable(spec, run) for spec in specs}


def _cached_spec(name: str, cache: FeatureCache) -> FeatureSpec:
    specs = [found.spec for found in sets_named(cache.feature_sets(), name)]
    if not specs or specs[0].kind == name:
        raise ReelError(
            f"unknown kind of feature {name!r}, and no id or model in {cache.path}: the kinds are {', '.join(KINDS)}. "
            "Give a new CLIP model as --clip-model. For a plug-in, install its package or give --plugin FILE.py."
        )
    specs = [spec for spec in specs if not spec.imported] or specs[:1]
    if len(specs) > 1:
        choices = "".join(f"\n  {line}" for line in told_apart(specs))
        raise ReelError(f"several feature sets were made by {name}. Choose with --features ID:{choices}")
    return _extractable(specs[0], specs[0])


def _extractable(spec: FeatureSpec, needed_by: object) -> FeatureSpec:
    if spec.imported:
        raise ReelError(f"{spec} was imported, so `extract` cannot add to it. Extract a new set, and train on that.")
    KINDS.find(spec.kind, needed_by)
    return spec
