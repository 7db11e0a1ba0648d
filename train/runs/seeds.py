"""Which runs are seeds of one model."""

import os
from collections.abc import Collection, Sequence
from dataclasses import asdict
from typing import Any

from reelqa.common.files import json_digest
from reelqa.common.grouping import grouped

from .record import Run


def settings_without(run: Run, ignored: Collection[str]) -> dict[str, Any]:
    """A run's settings, those that it was stored without included."""
    return {name: value for name, value in asdict(run.config).items() if name not in ignored}


def _identity(run: Run, ignored: Collection[str]) -> str:
    """Equal for two runs that differ at most in the ignored settings."""
    settings = settings_without(run, ignored)
    if os.path.isdir(folder := os.path.expanduser(settings.get("language_model", ""))):
        settings["language_model"] = os.path.realpath(folder)
    start = run.began_from and run.began_from["model_digest"]
    features = sorted(spec.id for spec in run.features)
    return json_digest([run.head, run.head_source, settings, features, run.data_digest, run.folds, start])


def _family(run: Run, decoding: str | None) -> str:
    """Equal for runs that differ only in seed, and in settings that suit a machine or steer another decoding."""
    return _identity(run, {"seed", *run.config.incidental_for(decoding)})


def seed_groups(runs: Sequence[Run], decoding: str | None) -> list[list[Run]]:
    """The groups in the order of their first runs, each in the order of its seeds."""

    families = grouped((_family(run, decoding), run) for run in runs)
    divided = {family for family, members in families.items() if _varies_within_a_seed(members)}
    groups: dict[str, list[Run]] = {}
    for run in runs:
        family = _family(run, decoding)
        model = _identity(run, {"seed"}) if family in divided else family
        groups.setdefault(model, []).append(run)
    return [sorted(group, key=lambda run: (run.settings["seed"], run.folder)) for group in groups.values()]


def _varies_within_a_seed(family: Sequence[Run]) -> bool:
    """Where two runs of one seed differ only in an incidental setting, that setting is what is being compared."""
    return len({_identity(run, ()) for run in family}) > len({run.settings["seed"] for run in family})
