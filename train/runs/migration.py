"""Reading runs of earlier formats."""

from typing import Any


def settings_of_format_1(record: dict[str, Any]) -> dict[str, Any]:
    """A run's settings, with those added since at the values that give the model that it was."""
    settings = record["settings"] | {"halving_epochs": 0}
    if record["head"] == "gpt2":
        settings |= {"accumulate": False, "top_p": min(settings["top_p"], 1.0)}
    else:
        settings |= {"intensity_scale": 1.0, "clip_rows": 16, "i3d_rows": 16}
        if record["recipe"] == "paper":
            settings |= {"encoder_heads": settings["heads"], "batch_norm": False}
    return settings
