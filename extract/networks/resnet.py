"""ResNet-50, -101 and -152: normalised pixels [crops, 3, size, size] -> pooled features [crops, 2048]."""

from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from .fused_layers import Conv, fold_batch_norm

BN_EPS = 1e-5
STAGES = {"resnet50": (3, 4, 6, 3), "resnet101": (3, 4, 23, 3), "resnet152": (3, 8, 36, 3)}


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
