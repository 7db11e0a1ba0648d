"""The layers that the backbones are built from: fused kernels where the GPU has them, plain PyTorch elsewhere."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from types import ModuleType

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor

from reelqa.common.errors import first_line
from reelqa.common.progress import note

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
NORM_EPS = 1e-5
CPU_SCORES = 2**20  # of attention at a time, which stay in the processor's cache

_failed_kernels: set[tuple[str, torch.device]] = set()


def read_weights(path: Path, device: torch.device, prefix: str = "") -> dict[str, Tensor]:
    """The tensors whose names start with `prefix`, in fp32."""
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys() if name.startswith(prefix)}  # noqa: SIM118
    else:
        tensors = torch.load(path, map_location="cpu", weights_only=True)
    return {name.removeprefix(prefix): t.to(device).float() for name, t in tensors.items() if name.startswith(prefix)}


@cache
def _kernels(device: torch.device) -> ModuleType | None:
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return None
    try:
        from . import triton_kernels as kernels

        kernels.triton.runtime.driver.active.get_current_device()  # builds Triton's own C extension
    except Exception as error:  # Triton or the C compiler that it needs is missing, each with errors of its own
        note(f"Triton cannot run here ({first_line(error)}); using PyTorch's slower kernels.")
        return None
    return kernels


def _fused(name: str, x: Tensor, *arguments: object) -> Tensor | None:
    """The result of the kernel `name`, or None where it is PyTorch's turn."""
    kernels = None if x.dtype == torch.float32 else _kernels(x.device)
    if kernels is None or (name, x.device) in _failed_kernels:
        return None
    try:
        return getattr(kernels, name)(x, *arguments)
    except torch.OutOfMemoryError:
        raise  # a smaller batch will fit
    except Exception as error:  # Triton compiles at each new shape's first call, and has written nothing if that fails
        _failed_kernels.add((name, x.device))
        note(f"Triton's {name} kernel cannot run on {x.device} ({first_line(error)}); using PyTorch's slower one.")
        return None


def _is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return (x.clamp(-FP8_MAX, FP8_MAX) if dtype == FP8 else x).to(dtype)


class Normalise:
    """uint8 [..., 3] -> (x / 255 - mean) / std."""

    def __init__(
        self, mean: Sequence[float], std: Sequence[float], device: torch.device, dtype: torch.dtype = torch.float32
    ) -> None:
        self._scale = 1 / (255 * torch.tensor(std, device=device))
        self._shift = -255 * torch.tensor(mean, device=device) * self._scale
        self._dtype = dtype

    def __call__(self, pixels: Tensor) -> Tensor:
        return torch.addcmul(self._shift, pixels, self._scale, out=torch.empty_like(pixels, dtype=self._dtype))


def norm(x: Tensor, offset: Tensor, dtype: torch.dtype) -> Tensor:
    """LayerNorm without its affine part, of x [rows, width] + offset [width]."""
    if (out := _fused("norm", x, offset, dtype, NORM_EPS)) is not None:
        return out
    return _cast(F.layer_norm(x + offset.to(x.dtype), x.shape[-1:], eps=NORM_EPS), dtype)


def attention(qkv: Tensor, first_only: bool = False) -> Tensor:
    """[images, tokens, 3, heads, channels] -> [images * tokens, heads * channels], or only the first token's rows."""
    _, tokens, _, heads, channels = qkv.shape
    fits_kernel = not first_only and channels == 64 and tokens % 64 == 1
    if fits_kernel and (out := _fused("attention", qkv)) is not None:
        return out.flatten(0, 1)
    if not first_only and qkv.is_cpu and qkv.dtype == torch.bfloat16:
        return _attention_by_products(qkv)
    q, k, v = qkv.permute(2, 0, 3, 1, 4)
    if first_only:  # written out, since cuDNN would take longer to plan this than it takes to run a thousand times
        mixed = (q[:, :, :1] @ k.mT).mul(channels**-0.5).softmax(-1) @ v
    else:
        mixed = F.scaled_dot_product_attention(q, k, v)
    return mixed.transpose(1, 2).reshape(-1, heads * channels)


def _attention_by_products(qkv: Tensor) -> Tensor:
    """On a CPU in bf16, PyTorch's fused attention takes twice as long."""
    images, tokens, _, heads, channels = qkv.shape
    out = qkv.new_empty(images, tokens, heads, channels)
    at_once = max(CPU_SCORES // (heads * tokens**2), 1)
    for part, place in zip(qkv.split(at_once), out.split(at_once), strict=True):
        q, k, v = part.permute(2, 0, 3, 1, 4).contiguous()
        place.copy_(((q.mul_(channels**-0.5) @ k.mT).softmax(-1) @ v).transpose(1, 2))
    return out.view(-1, heads * channels)


class Linear:
    """A matrix [out, in] whose inputs have `self.dtype`. In fp8 it has one scale, and its results have `dtype`."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, fp8: bool = False) -> None:
        self.dtype, self._result = FP8 if fp8 else dtype, dtype
        self._scale = float(weight.abs().max()) / FP8_MAX if fp8 else 1.0
        self._scales = torch.tensor([1.0], device=weight.device), torch.tensor([self._scale], device=weight.device)
        self._weight = _cast(weight / self._scale if fp8 else weight, self.dtype).contiguous()
        self._bias = None if bias is None else bias.to(dtype)
        self._fits_kernel = _is_hopper(weight.device) and not any(side % 256 for side in weight.shape)

    def __call__(self, x: Tensor) -> Tensor:
        if self.dtype != FP8:
            return F.linear(x, self._weight, self._bias)
        return torch._scaled_mm(x, self._weight.T, *self._scales, self._bias, None, self._result, True)

    def activated(self, x: Tensor, silu: bool, dtype: torch.dtype) -> Tensor:
        """SiLU or GELU of the result, in `dtype`."""
        if silu and self._fits_kernel:
            out = x.new_empty((len(x), len(self._weight)), dtype=dtype)
            if _fused("linear", x, self._weight, self._scale, out, self._bias) is not None:
                return out
        return _cast(F.silu(self(x), inplace=True) if silu else F.gelu(self(x)), dtype)

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        """Add the result to `residual` in place. For a layer without a bias."""
        if residual.dtype == self.dtype:
            residual.addmm_(x, self._weight.T)
        elif not self._fits_kernel or _fused("linear", x, self._weight, self._scale, residual) is None:
            residual.add_(self(x))


def fold_batch_norm(weights: Mapping[str, Tensor], conv: str, bn: str, eps: float) -> tuple[Tensor, Tensor]:
    """The weight and bias of one convolution that does the work of `conv` and then `bn`."""
    weight = weights[f"{conv}.weight"]
    gain = weights[f"{bn}.weight"] * (weights[f"{bn}.running_var"] + eps).rsqrt()
    bias = weights[f"{bn}.bias"] - weights[f"{bn}.running_mean"] * gain
    return weight * gain.view(-1, *[1] * (weight.ndim - 1)), bias


class Conv:
    """A channels-last convolution in two or three dimensions. One with a bias is followed by ReLU."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, stride: int = 1, padding: int | None = None
    ) -> None:
        self._weight = weight.movedim(1, -1).to(dtype).contiguous().movedim(-1, 1)
        self._bias = None if bias is None else bias.to(dtype)
        padding = weight.shape[-1] // 2 if padding is None else padding
        axes = weight.ndim - 2
        self._geometry = [stride] * axes, [padding] * axes, [1] * axes, 1
        self._cudnn = weight.is_cuda and bias is not None and dtype == torch.float16 and not torch.version.hip

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self._cudnn:
            if residual is None:
                return torch.cudnn_convolution_relu(x, self._weight, self._bias, *self._geometry)
            return torch.cudnn_convolution_add_relu(x, self._weight, residual, 1, self._bias, *self._geometry)
        y = (F.conv2d if x.ndim == 4 else F.conv3d)(x, self._weight, self._bias, *self._geometry)
        if residual is not None:
            y += residual
        return y if self._bias is None else y.relu_()


def max_pool(x: Tensor, kernel: tuple[int, int], stride: tuple[int, int]) -> Tensor:
    """TensorFlow's SAME max-pool, by (time, space), of a non-negative [B, C, T, H, W] that the strides divide."""
    if (out := _fused("max_pool", x, kernel, stride)) is not None:
        return out
    sizes, steps = (*kernel, kernel[1]), (*stride, stride[1])
    return F.max_pool3d(x, sizes, steps, [(k - s) // 2 for k, s in zip(sizes, steps, strict=True)], ceil_mode=True)
