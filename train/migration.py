"""What runs of earlier formats stored, in today's form: settings, names of weights, and language models."""

import re
from typing import Any

from reelqa.common.errors import ReelError
from reelqa.common.files import json_digest

# The variants of RoBERTa that normalise before each layer have one more norm after the last.
FINAL_NORMS = {"roberta-prelayernorm": "LayerNorm", "xlm-roberta-xl": "encoder.LayerNorm"}
RENAMED_IN_FORMAT_3 = {
    r"network\.denoiser\.": "denoiser.transformer.",
    r"network\.answer_": "denoiser.answer_",
    r"backbone\.(?!model\.)": "backbone.model.transformer.",
}

# Format 3 gained these settings on the way. A run of the default recipe that lacks them was trained with these values.
EARLIER_DEFAULT_RECIPE = {
    "similarity_start": 0.5,
    "full_stop": False,
    "blank_only": False,
    "language_prior": 0.0,
    "video_words": 0.0,
}


def upgraded_record(record: dict[str, Any]) -> dict[str, Any]:
    """A run's record, with the settings added since at the values that give the model that it was."""
    record = dict(record)
    version = record.pop("format")
    if version < 2:
        record["settings"] = _settings_in_format_2(record)
    if version < 3:
        record["scored_digest"] = json_digest([record["settings"], record["history"], record["calibration"]])
        record["settings"] = _settings_in_format_3(record)
    return record


def _settings_in_format_2(record: dict[str, Any]) -> dict[str, Any]:
    settings = record["settings"] | {"halving_epochs": 0}
    if record["head"] == "gpt2":
        return settings | {"accumulate": False, "top_p": min(settings["top_p"], 1.0)}
    settings |= {"intensity_scale": 1.0, "clip_rows": 16, "i3d_rows": 16}
    if record["recipe"] == "paper":
        settings |= {"encoder_heads": settings["heads"], "batch_norm": False}
    return settings


def _settings_in_format_3(record: dict[str, Any]) -> dict[str, Any]:
    settings = record["settings"] | {"frames": 0}
    if record["head"] == "gpt2":
        return settings | {"rows": "", "segments": "V,BBF,PER,BEH,EMO,SPK,SCR,QUE,CLIP,ANS"}
    rows = {"clip": settings.pop("clip_rows"), "i3d": settings.pop("i3d_rows")}
    return settings | {"rows": ",".join(f"{spec.kind}:{rows[spec.kind]}" for spec in record["features"])}


def upgraded_name(name: str) -> str:
    """Of a tensor in a file from before format 3. In a checkpoint, its role and a slash come first."""
    for old, new in RENAMED_IN_FORMAT_3.items():
        name = re.sub(f"(^|/){old}", rf"\g<1>{new}", name)
    return name


def is_from_format_1(config: Any) -> bool:
    """Of a run's language model. Later formats say that they computed all of it, and not its layers only."""
    return getattr(config, "layers_only", True)


def mark_as_whole(config: Any) -> None:
    config.layers_only = False


def simplify_as_in_format_1(model: Any) -> None:
    """Format 1 ran a variant of RoBERTa without its final norm. (It also had no causal mask: see `is_decoder`.)"""
    if name := FINAL_NORMS.get(model.config.model_type):
        model.get_submodule(name).forward = lambda hidden: hidden


def require_same_network(stored: Any, config: Any, run: object) -> None:
    """A run that format 1 began on a variant of its family trained a simplified network, which a new one is not."""
    if not is_from_format_1(stored):
        return
    if config.model_type == "gpt2":
        is_same = stored.activation_function == config.activation_function
    else:
        is_same = not (getattr(config, "is_decoder", False) or config.model_type in FINAL_NORMS)
    if not is_same:
        raise ReelError(f"{run} began with this language model computed in another way: train a new run")
