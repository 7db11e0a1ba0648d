"""The backbone for people's boxes: uint8 [crops, size, size, 3] -> a timm model's pooled features [crops, dim]."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from reelqa.common.errors import ReelError

from .fused_layers import Conv, Normalise, fold_batch_norm, read_weights

BN_EPS = 1e-5
RESNET_STAGES = {"resnet50": (3, 4, 6, 3), "resnet101": (3, 4, 23, 3), "resnet152": (3, 8, 36, 3)}


def load_boxes(
    settings: Mapping[str, Any], path: Path, device: torch.device, dtype: torch.dtype
) -> Callable[[Tensor], Tensor]:
    normalise = Normalise(settings["mean"], settings["std"], device, dtype)
    weights = read_weights(path, device)
    if settings["architecture"] in RESNET_STAGES and not settings["arguments"]:
        resnet = ResNet(weights, RESNET_STAGES[settings["architecture"]], dtype)
        return lambda pixels: resnet(normalise(pixels).permute(0, 3, 1, 2))
    import timm

    model: Any = timm.create_model(
        settings["architecture"],
        pretrained_cfg_overlay={"input_size": (3, settings["size"], settings["size"])},  # some are built for one size
        **settings["arguments"] | {"num_classes": 0},
    )
    model.load_state_dict({name: weights[name] for name in model.state_dict()})
    model.to(device, memory_format=torch.channels_last).eval()

    def encode(pixels: Tensor) -> Tensor:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            features = model(normalise(pixels).permute(0, 3, 1, 2))
        if features.ndim != 2:
            raise ReelError(
                f"{settings['architecture']} does not pool an image into one vector: give another --box-model"
            )
        return features

    return encode


class Bottleneck:
    def __init__(self, weights: Mapping[str, Tensor], at: str, stride: int, dtype: torch.dtype) -> None:
        first, middle, (weight, bias) = (
            fold_batch_norm(weights, f"{at}.conv{n}", f"{at}.bn{n}", BN_EPS) for n in "123"
        )
        self.shortcut: Callable[[Tensor], Tensor] = lambda x: x
        if f"{at}.downsample.0.weight" in weights:
            shortcut, shortcut_bias = fold_batch_norm(weights, f"{at}.downsample.0", f"{at}.downsample.1", BN_EPS)
            self.shortcut, bias = Conv(shortcut, None, dtype, stride), bias + shortcut_bias
        self.first, self.middle, self.last = (
            Conv(*first, dtype),
            Conv(*middle, dtype, stride),
            Conv(weight, bias, dtype),
        )

    def __call__(self, x: Tensor) -> Tensor:
        return self.last(self.middle(self.first(x)), residual=self.shortcut(x))


class ResNet:
    """timm's bottleneck ResNet, with each convolution, batch norm, residual and ReLU as one step."""

    def __init__(self, weights: Mapping[str, Tensor], stages: tuple[int, ...], dtype: torch.dtype) -> None:
        self.stem = Conv(*fold_batch_norm(weights, "conv1", "bn1", BN_EPS), dtype, stride=2)
        self.blocks = [
            Bottleneck(weights, f"layer{stage + 1}.{block}", 2 if stage and not block else 1, dtype)
            for stage, blocks in enumerate(stages)
            for block in range(blocks)
        ]

    def __call__(self, images: Tensor) -> Tensor:
        x = F.max_pool2d(self.stem(images), 3, 2, 1)
        for block in self.blocks:
            x = block(x)
        return x.mean((2, 3), dtype=torch.float32)
