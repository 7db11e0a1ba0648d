"""`clip`: the projected, unnormalised embeddings of evenly spaced frames, from any open_clip model."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reelqa.cache import FeatureSpec
from reelqa.common.clip_files import find_clip
from reelqa.common.limits import MAX_FRAMES
from reelqa.common.settings import positive
from reelqa.extract.decode.samplers import Crop, Sampler, UniformFrames

from .base import Kind, KindOptions, Model, Network, square_side

if TYPE_CHECKING:
    import torch

OPENAI_MEAN = (0.48145466, 0.4578275, 0.40821073)
OPENAI_STD = (0.26862954, 0.26130258, 0.27577711)


@dataclass(frozen=True, kw_only=True)
class ClipOptions(KindOptions):
    model: str = "ViT-L-14"
    frames: int = positive(16, at_most=MAX_FRAMES)


class ClipFeatures(Kind):
    defaults = ClipOptions()
    revision = 1
    has_low_precisions = True
    gpu_batch, cpu_batch = 256, 16

    @classmethod
    def find_model(cls, name: str) -> Model:
        files = find_clip(name)
        return Model(files.origin, files.weights)

    @classmethod
    def describe(cls, model: Model) -> dict[str, Any]:
        config = find_clip(model.origin).config
        return {"dim": config["model_cfg"]["embed_dim"], **_settings_of(config, model.origin)}

    @classmethod
    def describe_imported(cls, spec: FeatureSpec, rows: int) -> dict[str, Any] | None:
        if "weights" not in spec.settings:
            return None
        made_by = _settings_of(spec.settings["config"], spec.origin) | {"weights": spec.settings["weights"]}
        return made_by | {"frames": rows}

    @property
    def _architecture(self) -> dict[str, Any]:
        return self.settings["config"]["model_cfg"]

    @property
    def _preprocessing(self) -> dict[str, Any]:
        return {"mean": OPENAI_MEAN, "std": OPENAI_STD} | self.settings["config"].get("preprocess_cfg", {})

    def sampler(self) -> Sampler:
        crop = Crop(
            size=self.settings["size"],
            interpolation=self.settings["interpolation"],
            fit=self.settings["fit"],
            fill=self._preprocessing.get("fill_color", 0),
        )
        return UniformFrames(count=self.settings["frames"], crop=crop)

    def load(self, weights: Path, device: torch.device) -> Network:
        from reelqa.common.clip_towers import image_model  # open_clip takes seconds to import
        from reelqa.extract.networks.fused_layers import Normalise

        normalise = Normalise(self._preprocessing["mean"], self._preprocessing["std"], device)
        model = image_model(self._architecture, weights).to(device)
        return lambda pixels: model.encode_image(normalise(pixels).permute(0, 3, 1, 2), normalize=False)

    def load_fused(self, weights: Path, device: torch.device, dtype: torch.dtype) -> Network | None:
        from reelqa.extract.networks.fused_layers import Normalise, read_weights
        from reelqa.extract.networks.vit import VisionTransformer, is_plain_vit

        if not is_plain_vit(self._architecture):
            return None
        found = read_weights(weights, device, "visual.")
        tower = VisionTransformer(found, self._architecture, dtype, self.settings["precision"])
        if len(tower.positions) != (self.settings["size"] // tower.patch) ** 2 + 1:
            return None  # for another image size than that of the weights, open_clip resamples the positions
        normalise = Normalise(self._preprocessing["mean"], self._preprocessing["std"], device, dtype)
        return lambda pixels: tower(normalise(pixels))


def _settings_of(config: dict[str, Any], origin: str) -> dict[str, Any]:
    preprocessing = config.get("preprocess_cfg", {})
    return {
        "config": config,
        "size": square_side(config["model_cfg"]["vision_cfg"].get("image_size", 224), origin),
        "fit": preprocessing.get("resize_mode", "shortest"),
        "interpolation": "bilinear" if preprocessing.get("interpolation") == "bilinear" else "bicubic",
    }
