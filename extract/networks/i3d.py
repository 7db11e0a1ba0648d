"""Inception I3D (Carreira and Zisserman, 2017): uint8 [windows, 16, 224, 224, 3] -> [windows, 1024]."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from .fused_layers import Conv, fold_batch_norm, max_pool

BN_EPS = 1e-3
# Channels of the input and of b0, b1a, b1b, b2a, b2b and b3b.
BLOCKS = {
    "3b": (192, 64, 96, 128, 16, 32, 32),
    "3c": (256, 128, 128, 192, 32, 96, 64),
    "4b": (480, 192, 96, 208, 16, 48, 64),
    "4c": (512, 160, 112, 224, 24, 64, 64),
    "4d": (512, 128, 128, 256, 24, 64, 64),
    "4e": (512, 112, 144, 288, 32, 64, 64),
    "4f": (528, 256, 160, 320, 32, 128, 128),
    "5b": (832, 256, 160, 320, 32, 128, 128),
    "5c": (832, 384, 192, 384, 48, 128, 128),
}
POOL_BEFORE = {"3b": ((1, 3), (1, 2)), "4b": ((3, 3), (2, 2)), "5b": ((2, 2), (2, 2))}  # kernel, stride


def units() -> Iterator[tuple[str, int, int, int]]:
    """Name, output channels, input channels and kernel size of each convolution in `rgb_imagenet.pt`."""
    yield from (("Conv3d_1a_7x7", 64, 3, 7), ("Conv3d_2b_1x1", 64, 64, 1), ("Conv3d_2c_3x3", 192, 64, 3))
    for name, (x, b0, b1a, b1b, b2a, b2b, b3b) in BLOCKS.items():
        shapes = (b0, x, 1), (b1a, x, 1), (b1b, b1a, 3), (b2a, x, 1), (b2b, b2a, 3), (b3b, x, 1)
        for branch, shape in zip(("b0", "b1a", "b1b", "b2a", "b2b", "b3b"), shapes, strict=True):
            yield (f"Mixed_{name}.{branch}", *shape)


class Inception:
    def __init__(self, folded: Mapping[str, tuple[Tensor, Tensor]], name: str, dtype: torch.dtype) -> None:
        branches = ("b0", "b1a", "b1b", "b2a", "b2b", "b3b")
        self.b0, self.b1a, self.b1b, self.b2a, self.b2b, self.b3b = (
            Conv(*folded[f"Mixed_{name}.{branch}"], dtype) for branch in branches
        )

    def __call__(self, x: Tensor) -> Tensor:
        pooled = max_pool(x, (3, 3), (1, 1))
        return torch.cat([self.b0(x), self.b1b(self.b1a(x)), self.b2b(self.b2a(x)), self.b3b(pooled)], 1)


class I3D:
    def __init__(self, weights: Mapping[str, Tensor], dtype: torch.dtype) -> None:
        folded = {}
        for name, outputs, inputs, size in units():
            folded[name] = fold_batch_norm(weights, f"{name}.conv3d", f"{name}.bn", BN_EPS)
            if folded[name][0].shape != (outputs, inputs, size, size, size):
                raise ValueError(f"{name} has shape {tuple(folded[name][0].shape)}")
        # Three channels starve the tensor cores. On 2x2x2 cells of pixels the stem is a 4x4x4 kernel over 24.
        stem, bias = folded["Conv3d_1a_7x7"]
        stem = _to_cells(F.pad(stem / 127.5, (0, 1) * 3).movedim(1, -1)).flatten(4).movedim(-1, 1)
        self.dtype = dtype
        self.layers: list[Callable[[Tensor], Tensor]] = [
            Conv(stem, bias, dtype, padding=0),
            partial(max_pool, kernel=(1, 3), stride=(1, 2)),
            Conv(*folded["Conv3d_2b_1x1"], dtype),
            Conv(*folded["Conv3d_2c_3x3"], dtype),
        ]
        for name in BLOCKS:
            if name in POOL_BEFORE:
                self.layers.append(partial(max_pool, kernel=POOL_BEFORE[name][0], stride=POOL_BEFORE[name][1]))
            self.layers.append(Inception(folded, name, dtype))

    def feature_map(self, pixels: Tensor) -> Tensor:
        """Levels 0 to 255 [B, T, H, W, 3] -> [B, 1024, T / 8, H / 32, W / 32]."""
        cells = _to_cells(pixels)
        # SAME padding is one cell before and two after, of the grey that the range [-1, 1] calls zero.
        x = cells.new_zeros((len(cells), *(side + 3 for side in cells.shape[1:4]), 2, 2, 2, 3), dtype=self.dtype)
        torch.sub(cells, 127.5, out=x[:, 1:-2, 1:-2, 1:-2])
        x = x.flatten(4).movedim(-1, 1)
        for layer in self.layers:
            x = layer(x)
        return x

    def __call__(self, pixels: Tensor) -> Tensor:
        return self.feature_map(pixels).mean((2, 3, 4), dtype=torch.float32)


def _to_cells(x: Tensor) -> Tensor:
    """[B, T, H, W, C] -> a view [B, T / 2, H / 2, W / 2, 2, 2, 2, C]."""
    batch, frames, height, width, channels = x.shape
    return x.reshape(batch, frames // 2, 2, height // 2, 2, width // 2, 2, channels).permute(0, 1, 3, 5, 2, 4, 6, 7)
