"""Finding an open_clip model by any of its names. OpenAI's, and folders, need no torch here."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from .errors import ReelError
from .files import read_json
from .hub import local_folder, model_file, optional_file, weights_hash

# These repositories' configurations ask for QuickGELU, which OpenAI's weights need and open_clip's bare names lack.
OPENAI_CLIP = {
    "ViT-L-14": "timm/vit_large_patch14_clip_224.openai",
    "ViT-L-14-336": "timm/vit_large_patch14_clip_336.openai",
    "ViT-B-16": "timm/vit_base_patch16_clip_224.openai",
    "ViT-B-32": "timm/vit_base_patch32_clip_224.openai",
}
CLIP_CONFIG = "open_clip_config.json"
CLIP_WEIGHTS = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")


@dataclass(frozen=True)
class ClipFiles:
    """Architecture, preprocessing and weights of one open_clip model."""

    origin: str  # the name or absolute folder that finds it again
    source: str  # its folder or repository
    config: dict[str, Any]  # "model_cfg" and "preprocess_cfg", as a spec records them
    architecture: dict[str, Any]  # the "model_cfg" that open_clip builds; a tag's may have another text tower
    weights: Path

    @cached_property
    def sha256(self) -> str:
        return weights_hash(self.weights)


def openai_repository(name: str) -> str | None:
    """For ViT-B-32, or ViT-B/32 as OpenAI writes it, and their like."""
    return OPENAI_CLIP.get(re.sub(r"^(ViT-\w)/", r"\1-", name))


def find_clip(name: str) -> ClipFiles:
    """One of OpenAI's models, a folder, open_clip's `ARCHITECTURE/TAG`, or a repository with or without `hf-hub:`."""
    if name.startswith("hf-hub:"):
        return _files_in(name.removeprefix("hf-hub:"), name)
    if repository := openai_repository(name):
        return _files_in(repository, name)
    if folder := local_folder(name):
        return _files_in(str(folder), str(folder))
    from .clip_tags import find_tag  # imports torch

    if not (tag := find_tag(name, OPENAI_CLIP)):
        return _files_in(name, f"hf-hub:{name}")
    architecture = _image_text_architecture(tag.config, name)
    published = optional_file(tag.repository, [CLIP_CONFIG])
    config = tag.config_to_record(read_json(published) if published else None)
    weights = model_file(tag.repository, (*CLIP_WEIGHTS, *tag.weight_names))
    return ClipFiles(name, tag.repository, config, architecture, weights)


def _files_in(source: str, origin: str) -> ClipFiles:
    config = read_json(model_file(source, [CLIP_CONFIG]))
    architecture = _image_text_architecture(config, origin)
    return ClipFiles(origin, source, config, architecture, model_file(source, CLIP_WEIGHTS))


def _image_text_architecture(config: Any, name: str) -> dict[str, Any]:
    match config:
        case {"model_cfg": {"embed_dim": int(), "vision_cfg": dict()} as architecture}:
            if "genlip_cfg" not in architecture:  # which only writes captions
                return architecture
    raise ReelError(f"the configuration of {name} does not describe an open_clip model that embeds images and text")
