"""`boxes`: a timm model's pooled feature for each person's box."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from reelqa.common.errors import ReelError, first_line
from reelqa.common.files import read_json
from reelqa.common.hub import local_folder, model_file
from reelqa.extract.decode.samplers import Boxes, Sampler

from .base import Kind, KindOptions, Model, Network, absolute_if_local, square_side

if TYPE_CHECKING:
    import torch

TIMM_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


class BoxFeatures(Kind):
    defaults = KindOptions(model="resnet152.tv_in1k")
    revision = 1
    per_person = True
    gpu_batch, cpu_batch = 256, 8

    @classmethod
    def find_model(cls, name: str) -> Model:
        source = _folder_or_repository(name)
        model_file(source, ["config.json"])  # before the weights: a wrong name then costs no long download
        return Model(absolute_if_local(name), model_file(source, TIMM_WEIGHTS))

    @classmethod
    def describe(cls, model: Model) -> dict[str, Any]:
        config = read_json(model.weights.with_name("config.json"))
        try:
            preprocessing = config["pretrained_cfg"]
            return {
                "dim": _pooled_width(config, model.weights),
                "architecture": config["architecture"],
                "arguments": config.get("model_args", {}),
                "size": square_side(preprocessing["input_size"][1:], model.origin),
                "interpolation": "bilinear" if preprocessing["interpolation"] == "bilinear" else "bicubic",
                "mean": preprocessing["mean"],
                "std": preprocessing["std"],
            }
        except (KeyError, TypeError) as error:
            raise ReelError(f"the config.json of {model.origin} does not describe a timm model ({error})") from error

    def sampler(self) -> Sampler:
        return Boxes(size=self.settings["size"], interpolation=self.settings["interpolation"])

    def load(self, weights: Path, device: torch.device) -> Network:
        import timm
        import torch

        from reelqa.extract.networks.fused_layers import Normalise, read_weights

        size, found = self.settings["size"], read_weights(weights, device)
        model: Any = timm.create_model(
            self.settings["architecture"],
            pretrained_cfg_overlay={"input_size": (3, size, size)},  # some are built for one size
            **self.settings["arguments"] | {"num_classes": 0},
        )
        model.load_state_dict({name: found[name] for name in model.state_dict()})
        model.to(device, memory_format=torch.channels_last).eval()
        normalise = Normalise(self.settings["mean"], self.settings["std"], device)
        return lambda pixels: model(normalise(pixels).permute(0, 3, 1, 2))

    def load_fused(self, weights: Path, device: torch.device, dtype: torch.dtype) -> Network | None:
        from reelqa.extract.networks.fused_layers import Normalise, read_weights
        from reelqa.extract.networks.resnet import STAGES, ResNet

        if self.settings["architecture"] not in STAGES or self.settings["arguments"]:
            return None
        resnet = ResNet(read_weights(weights, device), STAGES[self.settings["architecture"]], dtype)
        normalise = Normalise(self.settings["mean"], self.settings["std"], device, dtype)
        return lambda pixels: resnet(normalise(pixels).permute(0, 3, 1, 2))


def _folder_or_repository(model: str) -> str:
    name = model.removeprefix("hf-hub:")
    if "/" in name or local_folder(name):
        return name
    if "." in name:
        return f"timm/{name}"
    import timm

    if not timm.is_model(name) or not (known := timm.get_pretrained_cfg(name)) or not known.tag:
        raise ReelError(f"unknown box model {name!r}: give a timm name such as resnet152.tv_in1k, or a folder")
    return f"timm/{name}.{known.tag}"


def _pooled_width(config: Mapping[str, Any], weights: Path) -> int:
    """The width of a timm model's output without its classifier.

    That is `num_features`, unless the head has a hidden layer, as MobileNetV3's does. Only where it may is timm asked,
    since importing it takes seconds.
    """
    architecture, width = config["architecture"], config["num_features"]
    classifier = config["pretrained_cfg"].get("classifier")
    if re.fullmatch(r"resnet\d+[a-z]?", architecture) or _input_width(weights, classifier) == width:
        return width
    import timm
    import torch

    try:
        with torch.device("meta"):
            model: Any = timm.create_model(architecture, **config.get("model_args", {}) | {"num_classes": 0})
    except RuntimeError as error:
        raise ReelError(f"timm cannot build the model in {weights.parent}: {first_line(error)}") from error
    return model.head_hidden_size


def _input_width(weights: Path, layer: str | None) -> int | None:
    """None where the file's header does not tell."""
    try:
        with safe_open(weights, "numpy") as file:
            return file.get_slice(f"{layer}.weight").get_shape()[1]
    except SafetensorError:
        return None
