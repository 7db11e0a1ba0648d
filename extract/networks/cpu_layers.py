"""What stands in for `Linear` on an x86 CPU: the same in oneDNN's layout, or in 8-bit integers."""

from functools import cache
from typing import Literal

import torch
from torch import Tensor

from reelqa.common.onednn import ACTIVATIONS, PackedMatrix

LARGEST = 127
SIGN = 128  # oneDNN's fast kernels take unsigned inputs
ROUNDING = 1  # steps that are left free, since a scale is rounded to bf16
LOWEST_ACTIVATION, STEPS_BELOW_ZERO = -0.28, 16
NORMAL_RANGE = 4.5  # standard deviations of a normalised row; the rare values beyond are clipped
WIDEST_MIX = 64  # channels


class PackedLinear:
    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.dtype, self._matrix = dtype, PackedMatrix(weight, dtype)
        self._bias = None if bias is None else bias.to(dtype)

    def __call__(self, x: Tensor) -> Tensor:
        return self._matrix(x, self._bias)

    def activated(self, x: Tensor, silu: bool, dtype: torch.dtype) -> Tensor:
        return self._matrix(x, self._bias, "silu" if silu else "gelu")

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        residual.add_(self(x))


class Int8Linear:
    """Each output channel has a scale. Its inputs are overwritten, and they and its results have `dtype`."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, largest: int = 0) -> None:
        self.dtype, self._bias = dtype, bias
        self._scales = _largest_in_rows(weight)[:, 0] / (largest or _largest_weight())
        self._zeros = torch.zeros(len(weight), dtype=torch.long)
        steps = (weight / self._scales[:, None]).round_().to(torch.int8).contiguous()
        self._weight = torch.ops.onednn.qlinear_prepack(steps, None)

    def __call__(self, x: Tensor) -> Tensor:
        """Of normalised rows whose channels are mixed, so that one scale suits them all."""
        return self._of_normal(x, None)

    def activated(self, x: Tensor, silu: bool, dtype: torch.dtype) -> Tensor:
        return self._of_normal(x, "silu" if silu else "gelu")

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        """Of any rows: each gets a scale of its own."""
        steps_per_unit = (LARGEST - ROUNDING) / _largest_in_rows(x)
        residual.addcdiv_(self._product(x.mul_(steps_per_unit).round_(), 1.0), steps_per_unit)

    def _of_normal(self, x: Tensor, activation: str | None) -> Tensor:
        step = NORMAL_RANGE / LARGEST
        return self._product(x.mul_(1 / step).round_().clamp_(-LARGEST, LARGEST), step, activation)

    def _product(self, steps: Tensor, step: float, activation: str | None = None, zero: int = 0) -> Tensor:
        """`steps` are whole numbers from -128 to 127, among which `zero` stands for 0."""
        unsigned = steps.to(torch.int8).view(torch.uint8).bitwise_xor_(SIGN)  # adds it, faster than a conversion
        name, variant = ACTIVATIONS[activation]
        return torch.ops.onednn.qlinear_pointwise(
            qx=unsigned,
            x_scale=step,
            x_zero_point=zero + SIGN,
            qw=self._weight,
            w_scale=self._scales,
            w_zero_point=self._zeros,
            bias=self._bias,
            output_scale=1.0,
            output_zero_point=0,
            output_dtype=self.dtype,
            post_op_name=name,
            post_op_args=[],
            post_op_algorithm=variant,
        )


class Int8AfterActivation(Int8Linear):
    """For inputs from SiLU or GELU, which reach only a little below zero, so that nearly all steps can lie above it."""

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        zero = STEPS_BELOW_ZERO - SIGN
        most = (STEPS_BELOW_ZERO - ROUNDING) / -LOWEST_ACTIVATION
        steps_per_unit = ((LARGEST - zero - 2 * ROUNDING) / x.amax(1, keepdim=True).clamp_(min=1e-20)).clamp_(max=most)
        steps = x.mul_(steps_per_unit).round_().add_(zero)
        residual.addcdiv_(self._product(steps, 1.0, zero=zero), steps_per_unit)


def _largest_in_rows(x: Tensor) -> Tensor:
    return torch.maximum(x.amax(1, keepdim=True), -x.amin(1, keepdim=True)).clamp_(min=1e-20)


@cache
def _largest_weight() -> int:
    """Without VNNI instructions, pairs of products are summed in 16 bits, which only 7-bit weights never overflow."""
    ones, total = torch.ones(64, 64), torch.zeros(64, 64)
    Int8Linear(ones, None, torch.float32, LARGEST).add_to(total, ones.clone())
    return LARGEST if torch.allclose(total, 64 * ones) else LARGEST // 2


def mixed(x: Tensor, axis: Literal[0, -1] = -1) -> Tensor:
    """Turned so that a few large channels are spread over many. Done twice, it changes nothing.

    It keeps the channels' mean and length, so LayerNorm gives the same before or after it.
    The idea is QuaRot's (arXiv:2404.00456).
    """
    hadamard = _hadamard(x.shape[axis])
    blocks = x.unflatten(axis, (-1, len(hadamard)))
    return (hadamard @ blocks if axis == 0 else blocks @ hadamard).view(x.shape)


@cache
def _hadamard(channels: int) -> Tensor:
    """The largest that divides them. It is symmetric and orthogonal, and each row sums to 1."""
    four, matrix = 0.5 - torch.eye(4), torch.ones(1, 1)
    while len(matrix) < WIDEST_MIX and channels % (4 * len(matrix)) == 0:
        matrix = torch.kron(matrix, four)
    return matrix
