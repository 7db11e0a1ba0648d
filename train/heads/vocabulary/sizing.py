"""The diffusion head's settings that follow from the training data, unless the user gave them."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from reelqa.common.errors import ReelError
from reelqa.common.progress import note
from reelqa.common.records import Question
from reelqa.train.data.videos import Videos
from reelqa.train.heads.diffusion.clip_text import has_text_tower
from reelqa.train.heads.diffusion.denoiser import FRAMES, MAX_ROWS, DiffusionConfig
from reelqa.train.heads.diffusion.grounded import GroundedConfig

SMALLEST_BATCH = 4


def with_enough_steps(config: DiffusionConfig, questions: int, given: Collection[str]) -> DiffusionConfig:
    """A small set gets smaller batches."""
    if not config.min_steps or ("batch_size" in given and "min_steps" not in given):
        return replace(config, min_steps=0)
    largest = max(questions // config.min_steps, SMALLEST_BATCH)
    config = config.capped("batch_size", largest, f"min_steps={config.min_steps} allows", given)
    steps = math.ceil(questions / config.batch_size)
    if "batch_size" not in given and "min_steps" in given and steps < config.min_steps:
        raise ReelError(
            f"min_steps={config.min_steps} is more than {questions:,} questions give in batches of "
            f"{config.batch_size}: give --set min_steps={steps} or less"
        )
    return config


def with_every_row(
    config: DiffusionConfig, questions: Sequence[Question], videos: Videos, given: Collection[str]
) -> DiffusionConfig:
    """Read as many rows of each kind as the longest training video has."""
    for kind in ("clip", "i3d"):
        if kind not in videos.specs and f"{kind}_rows" in given and config.rows(kind) != FRAMES:
            raise ReelError(f"{kind}_rows would have no effect without {kind} in --features: leave it out")
    clips = {clip for question in questions for clip in question.clip_ids}
    for kind, spec in videos.specs.items():
        setting = f"{kind}_rows"
        if config.blind or setting in given:
            continue
        longest = max(videos.count(kind, [clip]) for clip in clips)
        if longest > MAX_ROWS:
            excess = f"{spec} has up to {longest:,} rows a video, and this head reads at most {MAX_ROWS}"
            if spec.imported:
                raise ReelError(f"{excess}. To spread that many over each video, add --set {setting}={MAX_ROWS}")
            note(f"{excess}, which are spread evenly over longer videos.")
        config = config.updated({setting: min(max(longest, FRAMES), MAX_ROWS)})
    return config


def with_known_clip(config: DiffusionConfig, videos: Videos, given: Collection[str]) -> DiffusionConfig:
    """Without CLIP's text tower, the terms that need it are off."""
    if not isinstance(config, GroundedConfig) or has_text_tower(videos.specs.get("clip")):
        return config
    for name in ("tied_answers", "similarity"):
        if name in given and getattr(config, name):
            raise ReelError(
                f"{name}=true needs CLIP features whose model is known (--clip-model of `reelqa cache import`). "
                "For these features, leave it out."
            )
    return replace(config, tied_answers=False, similarity=False)
