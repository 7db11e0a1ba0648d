"""Finding pretrained weights, in a folder or on the Hugging Face hub, without importing torch."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .errors import ReelError
from .files import file_sha256, read_json

# These repositories' configurations ask for QuickGELU, which OpenAI's weights need and open_clip's bare names lack.
OPENAI_CLIP = {
    "ViT-L-14": "timm/vit_large_patch14_clip_224.openai",
    "ViT-L-14-336": "timm/vit_large_patch14_clip_336.openai",
    "ViT-B-16": "timm/vit_base_patch16_clip_224.openai",
    "ViT-B-32": "timm/vit_base_patch32_clip_224.openai",
}
CLIP_WEIGHTS = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")


def model_file(source: str, names: Sequence[str]) -> Path:
    """The first of `names` in the folder or hub repository `source`. A copy already downloaded needs no network."""
    if os.path.isdir(source):
        for name in names:
            if Path(source, name).is_file():
                return Path(source, name).absolute()
        raise ReelError(f"the model folder {source} has no {' or '.join(names)}")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import RemoteEntryNotFoundError

    try:
        for name in names:
            if isinstance(found := try_to_load_from_cache(source, name), str):
                return Path(found)
        for name in names:
            try:
                return Path(hf_hub_download(source, name))
            except RemoteEntryNotFoundError:
                continue
    except Exception as error:  # the hub's client raises its own errors, its HTTP library's and the system's
        raise unavailable(source, error) from error
    raise ReelError(f"the model {source} has no {' or '.join(names)}")


def unavailable(source: str, error: Exception) -> ReelError:
    cause = next(iter(str(error).splitlines()), type(error).__name__)
    return ReelError(
        f"cannot load the model {source}: {cause}\n"
        "Check the name and the network, or download it on another machine and give its folder in place of the name."
    )


def weights_hash(path: Path) -> str:
    """SHA-256 of a weights file. The hub's cache names its files by it, which saves reading them."""
    stored = path.resolve()
    if stored.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", stored.name):
        return stored.name
    return file_sha256(path)


@dataclass(frozen=True)
class ClipFiles:
    """Architecture, preprocessing and weights of one open_clip model."""

    origin: str  # the name or absolute folder that finds it again
    config: dict[str, Any]  # "model_cfg" and "preprocess_cfg"
    weights: Path
    sha256: str


def find_clip(name: str, expected_sha256: str | None = None) -> ClipFiles:
    """Resolve one of OpenAI's models by name, open_clip's `ARCHITECTURE/TAG`, `hf-hub:REPOSITORY` or a folder."""
    if os.path.isdir(name) and name not in OPENAI_CLIP:
        name = source = os.path.abspath(name)
    elif name.startswith("hf-hub:"):
        source = name.removeprefix("hf-hub:")
    else:
        source = OPENAI_CLIP.get(re.sub(r"^(ViT-\w)/", r"\1-", name)) or _open_clip_repository(name)
    config = read_json(model_file(source, ["open_clip_config.json"]))
    weights = model_file(source, CLIP_WEIGHTS)
    files = ClipFiles(name, config, weights, weights_hash(weights))
    if expected_sha256 not in (None, files.sha256):
        raise ReelError(f"{weights} is not the CLIP model that made these features: its SHA-256 differs")
    return files


def _open_clip_repository(name: str) -> str:
    import open_clip

    architecture, _, tag = name.partition("/")
    tags = open_clip.list_pretrained_tags_by_model(architecture)
    tag = tag or ("openai" if "openai" in tags else "")
    if repository := open_clip.get_pretrained_cfg(architecture, tag).get("hf_hub"):
        return "/".join(repository.split("/")[:2])
    choices = ", ".join(f"{architecture}/{tag}" for tag in tags) or ", ".join(OPENAI_CLIP)
    raise ReelError(
        f"unknown CLIP model {name!r}. Give one of {choices}; any ARCHITECTURE/TAG of open_clip; "
        "hf-hub:REPOSITORY; or a folder with open_clip_config.json and the weights."
    )
