"""One tower of an open_clip model, built and loaded by open_clip. The other tower costs neither time nor memory."""

import logging
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import open_clip
import torch

from .clip_files import CLIP_CONFIG
from .files import write_json

# open_clip's public interface builds whole models, so the tower that is not wanted gets the smallest shape.
SMALLEST_IMAGE_TOWER = {"image_size": 1, "patch_size": 1, "width": 64, "layers": 1, "output_tokens": True}
SMALLEST_TEXT_TOWER = {"context_length": 1, "vocab_size": 1, "width": 8, "heads": 1, "layers": 1, "proj_type": "linear"}
IMAGE_PARTS = ("visual", "pool_norm", "attn_pool", "attn_pool_contrastive")
CAPTION_PARTS = ("text_decoder", "map_viz2txt_kv")  # CoCa's and MaMMUT's
PLAIN_TEXT = {"context_length", "vocab_size", "width", "heads", "layers", "mlp_ratio"}


@contextmanager
def open_clip_name(architecture: Mapping[str, Any]) -> Iterator[str]:
    """Yield a name by which open_clip finds `architecture`, without any weights."""
    logger = logging.getLogger("open_clip")
    level = logger.level
    logger.setLevel(logging.ERROR)  # it would warn that there are none
    try:
        with tempfile.TemporaryDirectory() as folder:
            write_json(Path(folder, CLIP_CONFIG), {"model_cfg": architecture})
            yield f"local-dir:{folder}"
    finally:
        logger.setLevel(level)


def text_key(architecture: Mapping[str, Any]) -> str:
    return "text_cfg" if "text_cfg" in architecture else "multimodal_cfg"  # MaMMUT's decoder is its text tower


def image_model(architecture: Mapping[str, Any], weights: Path) -> Any:
    """A model that can only `encode_image`."""
    text_towers = {key: SMALLEST_TEXT_TOWER for key in ("text_cfg", "multimodal_cfg") if key in architecture}
    model = _create({**architecture, **text_towers}, separate_text=True)
    return _load(model, weights, without=("text", *CAPTION_PARTS))


def text_model(architecture: Mapping[str, Any], weights: Path) -> Any:
    """A model that can only `encode_text`."""
    # A plain tower gives the same as a module of its own, and can then read less than its whole context.
    plain = architecture.get("text_cfg", {}).keys() <= PLAIN_TEXT
    model = _create({**architecture, "vision_cfg": SMALLEST_IMAGE_TOWER}, separate_text=plain)
    return _load(model, weights, without=(*IMAGE_PARTS, *CAPTION_PARTS))


def _create(architecture: Mapping[str, Any], separate_text: bool) -> Any:
    # Loading must not shift a training run's random numbers.
    with open_clip_name(architecture) as name, torch.random.fork_rng([]):
        return open_clip.create_model(name, pretrained_text=False, force_custom_text=separate_text)


def _load(model: Any, weights: Path, without: tuple[str, ...]) -> Any:
    for part in without:
        setattr(model, part, None)
    report = open_clip.load_checkpoint(model, str(weights), strict=False, weights_only=True)
    if report.missing_keys:
        raise ValueError(f"it lacks {report.missing_keys[0]}")
    parts = tuple(f"{part}." for part, _ in model.named_children())
    if extra := [key for key in report.unexpected_keys if key.startswith(parts)]:
        raise ValueError(f"the configuration has no place for {extra[0]}")
    return model.eval().requires_grad_(False)
