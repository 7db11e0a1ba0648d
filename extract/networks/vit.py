"""CLIP's image tower: normalised pixels [images, size, size, 3] -> the projected embeddings [images, dim]."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from reelqa.common.onednn import can_pack

from .cpu_layers import Int8AfterActivation, Int8Linear, PackedLinear, mixed
from .fused_layers import NORM_EPS, Linear, attention, norm

PLAIN_VIT = {"image_size", "layers", "width", "head_width", "mlp_ratio", "patch_size"}
QUICK_GELU = 1.702  # x * sigmoid(1.702 x) = silu(1.702 x) / 1.702
CPU_TOKENS = 550  # for each thread at a time, so that a layer's results stay in the processor's cache

Matrix = Linear | PackedLinear | Int8Linear


def is_plain_vit(architecture: Mapping[str, Any]) -> bool:
    tower = architecture["vision_cfg"]
    return tower.keys() <= PLAIN_VIT and isinstance(tower.get("layers", 12), int)  # a ResNet has a list of them


class Block(NamedTuple):
    """The residual stream is kept without its biases; an offset is the sum of those that belong in it by then."""

    attention_offset: Tensor
    qkv: Matrix
    out: Matrix
    mlp_offset: Tensor
    up: Matrix
    down: Matrix


class VisionTransformer:
    """open_clip's plain ViT, rearranged so that a block is four matrix products, attention and two bare norms.

    Each norm's gain and bias go into the next matrix, QuickGELU's constant into the two around it, and the
    residual is added inside the product. In int8, the residual stream's channels are `mixed`.
    """

    def __init__(self, w: Mapping[str, Tensor], config: Mapping[str, Any], dtype: torch.dtype, precision: str) -> None:
        """`precision` is that of the large matrices: fp8, int8, or standard for `dtype`."""
        width, _, self.patch, _ = w["conv1.weight"].shape
        self.heads = width // config["vision_cfg"].get("head_width", 64)
        self.silu = config.get("quick_gelu", False)
        self.is_mixed = precision == "int8"
        # bf16 has too few digits to sum 48 updates in.
        self.stream = torch.float32 if dtype == torch.bfloat16 else dtype
        self.embed = _matrix(w["conv1.weight"].permute(0, 2, 3, 1).flatten(1), None, dtype)
        self.positions = w["positional_embedding"].to(self.stream, copy=True)
        self.positions[0] = w["positional_embedding"][0] + w["class_embedding"]
        self.first_norm = w["ln_pre.weight"].to(self.stream), w["ln_pre.bias"].to(self.stream)

        def after_norm(norm: str, weight: Tensor, bias: Tensor | float, gain: float = 1) -> tuple[Tensor, Tensor]:
            return self.mix(weight * (gain * w[f"{norm}.weight"])), gain * (bias + weight @ w[f"{norm}.bias"])

        gain = QUICK_GELU if self.silu else 1
        offset = torch.zeros_like(w["class_embedding"])
        layers = config["vision_cfg"].get("layers", 12)
        self.blocks = []
        for layer in range(layers):
            at = f"transformer.resblocks.{layer}"
            qkv = after_norm(f"{at}.ln_1", w[f"{at}.attn.in_proj_weight"], w[f"{at}.attn.in_proj_bias"])
            up = after_norm(f"{at}.ln_2", w[f"{at}.mlp.c_fc.weight"], w[f"{at}.mlp.c_fc.bias"], gain)
            out = self.mix(w[f"{at}.attn.out_proj.weight"], 0)
            down = self.mix(w[f"{at}.mlp.c_proj.weight"] / gain, 0)
            mlp_offset = offset + self.mix(w[f"{at}.attn.out_proj.bias"])
            # After the last attention only the class token is left, which costs nothing.
            later = precision if layer < layers - 1 else "standard"
            out_precision = "standard" if precision == "fp8" else later
            self.blocks.append(
                Block(
                    offset,
                    _matrix(*qkv, dtype, precision),
                    _matrix(out, None, dtype, out_precision),
                    mlp_offset,
                    _matrix(*up, dtype, later),
                    _matrix(down, None, dtype, later, after_activation=True),
                )
            )
            offset = mlp_offset + self.mix(w[f"{at}.mlp.c_proj.bias"])
        self.last_offset = offset
        self.project = Linear(*after_norm("ln_post", w["proj"].T, 0), torch.float32)

    def mix(self, x: Tensor, axis: Literal[0, -1] = -1) -> Tensor:
        return mixed(x, axis) if self.is_mixed else x

    def __call__(self, images: Tensor) -> Tensor:
        if images.is_cuda:
            return self._encode(images)
        at_once = max(CPU_TOKENS * torch.get_num_threads() // len(self.positions), 1)
        return torch.cat([self._encode(part) for part in images.chunk(-(-len(images) // at_once))])

    def _encode(self, images: Tensor) -> Tensor:
        count, grid, patch = len(images), images.shape[1] // self.patch, self.patch
        patches = images[:, : grid * patch, : grid * patch].reshape(count, grid, patch, grid, patch * 3)
        x = self.embed(patches.transpose(2, 3).reshape(count, grid * grid, -1))  # [images, patches, width]
        x = F.pad(x, (0, 0, 1, 0)) + self.positions
        _, tokens, width = x.shape
        x = self.mix(F.layer_norm(x, (width,), *self.first_norm, NORM_EPS)).view(-1, width)
        for block in self.blocks:
            last = block is self.blocks[-1]
            qkv = block.qkv(norm(x, block.attention_offset, block.qkv.dtype))
            attended = attention(qkv.view(count, tokens, 3, self.heads, -1), first_only=last)
            if last:  # only the class token is read from here on
                x = x[::tokens].contiguous()
            block.out.add_to(x, attended)
            hidden = block.up.activated(norm(x, block.mlp_offset, block.up.dtype), self.silu, block.down.dtype)
            block.down.add_to(x, hidden)
        return self.project(norm(x.float(), self.last_offset, torch.float32))


def _matrix(
    weight: Tensor, bias: Tensor | None, dtype: torch.dtype, precision: str = "standard", after_activation: bool = False
) -> Matrix:
    if precision == "int8":
        return Int8AfterActivation(weight, bias, dtype) if after_activation else Int8Linear(weight, bias, dtype)
    if can_pack(weight.device, dtype):
        return PackedLinear(weight, bias, dtype)
    return Linear(weight, bias, dtype, precision == "fp8")
