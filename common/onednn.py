"""Matrix products on x86 CPUs with fixed weights, which oneDNN lays out once and not at every call.

These are the operators that PyTorch's own compiler calls. Going to them directly needs no C++ compiler, and no wait.
"""

import torch
from torch import Tensor

ACTIVATIONS = {None: ("none", ""), "silu": ("swish", ""), "gelu": ("gelu", "none")}  # as oneDNN calls them
USUAL_ROWS = 1024  # a hint for the layout; any number can be multiplied


def has_onednn(device: torch.device) -> bool:
    is_x86 = device.type == "cpu" and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return is_x86 and torch.backends.mkldnn.is_available()


def can_pack(device: torch.device, dtype: torch.dtype) -> bool:
    if not has_onednn(device):
        return False
    if dtype == torch.float32:  # with only AVX2, PyTorch's usual product is a seventh faster
        return torch.backends.cpu.get_cpu_capability() == "AVX512"
    return dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()


class PackedMatrix:
    """A matrix [out, in], for inputs and biases of `dtype`. It has no gradient."""

    def __init__(self, weight: Tensor, dtype: torch.dtype) -> None:
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach().to(dtype).contiguous(), USUAL_ROWS)

    def __call__(self, x: Tensor, bias: Tensor | None, activation: str | None = None) -> Tensor:
        name, variant = ACTIVATIONS[activation]
        return torch.ops.mkldnn._linear_pointwise(x, self._weight, bias, name, [], variant)
