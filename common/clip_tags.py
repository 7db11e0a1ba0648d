"""What open_clip means by `ARCHITECTURE/TAG`."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import open_clip
from open_clip.transform import PreprocessCfg, merge_preprocess_dict

from .errors import ReelError

PREPROCESSING = ("mean", "std", "interpolation", "resize_mode")
NO_EFFECT_ON_FEATURES = {"timm_model_pretrained", "timm_drop", "timm_drop_path", "patch_dropout", "output_tokens"}


@dataclass(frozen=True)
class Tag:
    repository: str
    weight_names: tuple[str, ...]  # where they are not open_clip's usual ones
    config: dict[str, Any]  # "model_cfg" and "preprocess_cfg"

    def config_to_record(self, published: dict[str, Any] | None) -> dict[str, Any]:
        """The repository's own wording where it makes the same features, so that both names share a feature set.

        It does not always: tags of two image sizes can share one repository.
        """
        return published if published and _image_side(published) == _image_side(self.config) else self.config


def find_tag(name: str, other_names: Iterable[str]) -> Tag | None:
    """None for what can only be a repository. `other_names` are offered where the architecture is unknown."""
    architecture, _, tag = name.partition("/")
    if tag and architecture not in open_clip.list_models():
        return None
    tags = open_clip.list_pretrained_tags_by_model(architecture)
    pretrained = open_clip.get_pretrained_cfg(architecture, tag or "openai")
    if not pretrained.get("hf_hub"):
        choices = ", ".join([f"{architecture}/{tag}" for tag in tags] or other_names)
        raise ReelError(
            f"unknown CLIP model {name!r}, and there is no folder of that name. Give one of {choices}; any "
            "ARCHITECTURE/TAG of open_clip; a hub repository; or a folder with open_clip_config.json and the weights."
        )
    model = open_clip.get_model_config(architecture)
    if pretrained.get("quick_gelu"):  # open_clip only warns where the weights need it and the architecture lacks it
        model["quick_gelu"] = True
    repository, _, file = pretrained["hf_hub"].rpartition("/")
    return Tag(repository, (file,) if file else (), {"model_cfg": model, "preprocess_cfg": _preprocessing(pretrained)})


def _preprocessing(settings: dict[str, Any]) -> dict[str, Any]:
    """With the defaults filled in, as JSON values."""
    merged = merge_preprocess_dict(PreprocessCfg(), settings)
    return {key: list(merged[key]) if key in ("mean", "std") else merged[key] for key in PREPROCESSING}


def _image_side(config: dict[str, Any]) -> dict[str, Any]:
    """All of `config` that decides an image's embedding, with the defaults filled in."""
    model = config.get("model_cfg", {})
    tower = asdict(open_clip.CLIPVisionCfg()) | model.get("vision_cfg", {})
    if isinstance(size := tower["image_size"], int):
        tower["image_size"] = [size, size]
    own_vit = not tower["timm_model_name"] and isinstance(tower["layers"], int)
    return {
        "width": model.get("embed_dim"),
        "quick_gelu": own_vit and model.get("quick_gelu", False),
        "tower": {key: value for key, value in tower.items() if key not in NO_EFFECT_ON_FEATURES},
        "preprocessing": _preprocessing(config.get("preprocess_cfg", {})),
    }
