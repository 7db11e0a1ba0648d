"""Inception I3D written the usual way, as modules with pytorch-i3d's names: the reference for i3d.py."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .i3d import BLOCKS, units


def pad_same(x: Tensor, kernel: tuple[int, ...], stride: tuple[int, ...]) -> Tensor:
    totals = [max(k - (n % s or s), 0) for n, k, s in zip(x.shape[2:], kernel, stride, strict=True)]
    return F.pad(x, [side for total in reversed(totals) for side in (total // 2, total - total // 2)])


def pool(x: Tensor, kernel: tuple[int, ...], stride: tuple[int, ...]) -> Tensor:
    return F.max_pool3d(pad_same(x, kernel, stride), kernel, stride)


class Unit(nn.Module):
    def __init__(self, outputs: int, inputs: int, size: int) -> None:
        super().__init__()
        self.strided = size == 7
        self.conv3d = nn.Conv3d(inputs, outputs, size, *((2, 0) if self.strided else (1, size // 2)), bias=False)
        self.bn = nn.BatchNorm3d(outputs, eps=1e-3)

    def forward(self, x: Tensor) -> Tensor:
        return self.bn(self.conv3d(pad_same(x, (7, 7, 7), (2, 2, 2)) if self.strided else x)).relu_()


class PlainI3D(nn.ModuleDict):
    def __init__(self) -> None:
        super().__init__({f"Mixed_{name}": nn.ModuleDict() for name in BLOCKS})
        for name, *shape in units():
            block, _, own_name = name.rpartition(".")
            self.get_submodule(block).add_module(own_name, Unit(*shape))

    def forward(self, x: Tensor) -> Tensor:
        """[-1, 1] as [B, 3, T, H, W] -> [B, 1024]."""
        x = pool(self["Conv3d_1a_7x7"](x), (1, 3, 3), (1, 2, 2))
        x = pool(self["Conv3d_2c_3x3"](self["Conv3d_2b_1x1"](x)), (1, 3, 3), (1, 2, 2))
        for name in BLOCKS:
            b: Any = self[f"Mixed_{name}"]
            x = torch.cat([b.b0(x), b.b1b(b.b1a(x)), b.b2b(b.b2a(x)), b.b3b(pool(x, (3, 3, 3), (1, 1, 1)))], 1)
            if name in ("3c", "4f"):
                x = pool(x, (3, 3, 3) if name == "3c" else (2, 2, 2), (2, 2, 2))
        return x.mean((2, 3, 4))
