"""Faster stand-ins for three of PyTorch's CPU operators. They serve any head, and any of transformers' models.

PyTorch's dropout draws its numbers one at a time, its attention with dropout leaves half precision, and its matrix
products lay the weights out anew at every call.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from reelqa.common.onednn import PackedMatrix, can_pack

LEVELS = 2**16  # of dropout's random numbers
SMALL = 2**14  # elements, below which PyTorch's own way is as fast
SHORT = 32  # keys, up to which PyTorch's fused attention in bf16 is slower than two products
FEWEST_ROWS = 256  # that repay packing a matrix
PACKED_BYTES = 2 * 2**30
BITS = {torch.float32: torch.int32, torch.bfloat16: torch.int16}


def dropout(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    dropped = round(p * LEVELS)
    is_learning = training and torch.is_grad_enabled()  # a checkpoint may run without gradients, and again with them
    if not (is_learning and 0 < dropped < LEVELS and x.numel() >= SMALL and x.dtype in BITS) or inplace:
        return F.dropout(x, p, training, inplace)
    source = np.random.SFC64(int(torch.randint(2**62, ())))  # so that PyTorch's seed decides
    is_kept = source.random_raw(x.numel() // 4 + 1).view(np.uint16)[: x.numel()] >= dropped
    # NumPy has no bf16, so it multiplies by the factor's bits.
    factor = torch.tensor(LEVELS / (LEVELS - dropped), dtype=x.dtype).view(BITS[x.dtype]).numpy()
    return x * torch.from_numpy(is_kept * factor).view(x.dtype).view(x.shape)


def attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0, **options: Any
) -> Tensor:
    is_short = key.shape[-2] <= SHORT and query.dtype == key.dtype == torch.bfloat16 and query.numel() >= SMALL
    is_suited = torch.is_grad_enabled() if dropout_p else is_short
    if not is_suited or options.get("is_causal") or options.get("enable_gqa"):
        return F.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, **options)
    scores = (query * (options.get("scale") or query.shape[-1] ** -0.5)) @ key.mT
    if attn_mask is not None:
        bias = torch.where(attn_mask, 0.0, -torch.inf) if attn_mask.dtype == torch.bool else attn_mask
        if bias.isneginf().all(-1).any():  # PyTorch gives zeros for a query that sees nothing, and softmax NaN
            return F.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, **options)
        scores += bias.clamp(min=torch.finfo(scores.dtype).min / 2).to(scores.dtype)
    return dropout(scores.softmax(-1), dropout_p) @ value


def _is_checkpointed() -> bool:
    """The backward pass will then repeat this step with PyTorch's own operators, and must find the same."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


class CpuKernels(TorchFunctionMode):
    """Without gradients, it keeps the packed matrices until it ends."""

    def __init__(self) -> None:
        super().__init__()
        self._packed: dict[tuple[Tensor, int, torch.dtype, bool], PackedMatrix] = {}
        self._bytes = 0

    def __torch_function__(self, function: Callable, types: Any, arguments: Any = (), named: Any = None) -> Any:
        if function is F.dropout and arguments[0].is_cpu and not _is_checkpointed():
            function = dropout
        elif function is F.scaled_dot_product_attention and 3 <= len(arguments) <= 5:
            function = attention if arguments[0].is_cpu and not _is_checkpointed() else function
        elif function is F.linear and not named and (product := self._product(*arguments)) is not None:
            return product
        elif function is torch.addmm and not named and arguments[0].ndim == 1:  # GPT-2's layers
            bias, x, weight = arguments
            if (product := self._product(x, weight, bias, is_transposed=True)) is not None:
                return product
        return function(*arguments, **named or {})

    def _product(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, is_transposed: bool = False
    ) -> Tensor | None:
        if torch.is_grad_enabled() or not _is_large_fixed_matrix(weight):
            return None
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else weight.dtype
        outputs = weight.shape[1 if is_transposed else 0]
        if not can_pack(x.device, dtype) or x.ndim < 2 or not x.numel():
            return None
        if bias is not None and bias.shape != (outputs,):
            return None
        key = weight, weight._version, dtype, is_transposed
        if key not in self._packed:
            size = weight.numel() * dtype.itemsize
            if x.numel() < FEWEST_ROWS * x.shape[-1] or self._bytes + size > PACKED_BYTES:
                return None
            self._packed[key] = PackedMatrix(weight.T if is_transposed else weight, dtype)
            self._bytes += size
        return self._packed[key](x.to(dtype), None if bias is None else bias.to(dtype).contiguous())


def _is_large_fixed_matrix(weight: Tensor) -> bool:
    """One that was made in inference mode does not tell when it changes."""
    is_matrix = isinstance(weight, nn.Parameter) and weight.ndim == 2
    return is_matrix and weight.numel() >= SMALL and not weight.is_inference()


_is_active: ContextVar[bool] = ContextVar("cpu_kernels", default=False)


@contextmanager
def cpu_kernels() -> Iterator[None]:
    """Within another, it shares that one's packed matrices."""
    if _is_active.get():
        yield
        return
    with _is_active.set(True), CpuKernels():
        yield
