"""Which runs are seeds of one model."""

from collections.abc import Collection, Sequence
from dataclasses import asdict
from typing import Any

from ..common.files import json_digest
from .heads import HEADS
from .run import Run

# These suit a machine, or steer one decoding. The model that is trained stays the same.
INCIDENTAL = frozenset({"cuda_graphs", "precision", "batch_tokens", "beams", "top_p"})
DECODING_SETTINGS = {"beam": {"beams"}, "nucleus": {"top_p"}}


def settings_without(run: Run, ignored: Collection[str]) -> dict[str, Any]:
    """A run's settings, those that it was stored without included."""
    config = HEADS[run.head].recipes[run.recipe].updated(run.settings)
    return {name: value for name, value in asdict(config).items() if name not in ignored}


def seed_groups(runs: Sequence[Run], decoding: str | None) -> list[list[Run]]:
    """The groups in the order of their first runs, each in the order of its seeds."""
    incidental = INCIDENTAL - DECODING_SETTINGS.get(decoding or "", set())

    def model(run: Run, ignored: Collection[str]) -> str:
        features = sorted(spec.id for spec in run.features)
        return json_digest([run.head, settings_without(run, ignored), features, run.data_digest])

    # Where two runs of one seed differ only in an incidental setting, that setting is what is being compared.
    variants: dict[str, list[Run]] = {}
    for run in runs:
        variants.setdefault(model(run, incidental), []).append(run)
    contrasted = {
        model(alike[0], {"seed", *incidental})
        for alike in variants.values()
        if len({model(run, ()) for run in alike}) > 1
    }
    groups: dict[tuple[str, str], list[Run]] = {}
    for run in runs:
        family = model(run, {"seed", *incidental})
        variant = model(run, {"seed"}) if family in contrasted else ""
        groups.setdefault((family, variant), []).append(run)
    return [sorted(group, key=lambda run: (run.settings["seed"], run.folder)) for group in groups.values()]
