"""Loading a spec's backbone onto devices, at a precision and batch size that suit them."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reelqa.cache import FeatureSpec
from reelqa.common.device import DTYPES, has_bf16, pick_device
from reelqa.common.errors import ReelError, first_line
from reelqa.extract.networks.i3d import load_i3d
from reelqa.extract.networks.resnet import load_boxes
from reelqa.extract.networks.vit import load_clip


class Kind(NamedTuple):
    load: Callable[..., Callable[[Tensor], Tensor]]
    gpu_batch: int
    cpu_batch: int


BACKBONES = {"clip": Kind(load_clip, 256, 16), "i3d": Kind(load_i3d, 32, 1), "boxes": Kind(load_boxes, 256, 8)}


def pick_devices(name: str, local_rank: int = 0, local_ranks: int = 1) -> list[torch.device]:
    """The device named or, where no index is given, this rank's share of the machine's GPUs."""
    first = pick_device(name, local_rank)
    if first.type == "cpu" or ":" in name:
        return [first]
    return [torch.device("cuda", index) for index in range(first.index, torch.cuda.device_count(), local_ranks)]


def pick_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision in DTYPES:
        return DTYPES[precision]
    if device.type == "cuda":  # before Volta, fp16 is no faster and often far slower
        return torch.float16 if torch.cuda.get_device_capability(device) >= (7, 0) else torch.float32
    return torch.bfloat16 if has_bf16(device) else torch.float32


def has_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 9)


def nvdec_decoders(device: torch.device) -> int:
    """Each costs a CUDA context. Memory also tracks the number of video engines: seven on an H100, often one."""
    return min(torch.cuda.get_device_properties(device).total_memory // (12 * 2**30), 6) if device.type == "cuda" else 0


class ModelRunner:
    """One model on one device. It maps uint8 pixels on that device to fp32 features [items, dim]."""

    def __init__(self, spec: FeatureSpec, weights: Path, device: torch.device, precision: str = "auto") -> None:
        kind = BACKBONES[spec.kind]
        self.spec, self.device = spec, device
        self.batch_size = kind.gpu_batch if device.type == "cuda" else kind.cpu_batch
        options = {"fp8": True} if precision == "fp8" and spec.kind == "clip" else {}
        if options and not has_fp8(device):
            raise ReelError(f"--precision fp8 needs an Ada, Hopper or newer NVIDIA GPU, and {device} is none")
        try:
            with torch.inference_mode(), self.on_device():
                self._model = kind.load(spec.settings, weights, device, pick_dtype(precision, device), **options)
        except torch.OutOfMemoryError as error:
            raise self._too_large() from error
        except ReelError:
            raise
        except Exception as error:  # torch, safetensors and pickle each have their own errors for a wrong file
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise ReelError(f"{weights} does not hold the weights of the {spec.kind} backbone ({cause})") from error

    def on_device(self) -> Any:
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    def __call__(self, pixels: Tensor) -> Tensor:
        while True:
            try:
                # cuDNN would otherwise run fp32 convolutions with ten bits of precision.
                with torch.inference_mode(), self.on_device(), torch.backends.cudnn.flags(True, allow_tf32=False):
                    return torch.cat([self._model(part).float() for part in pixels.split(self.batch_size)])
            except torch.OutOfMemoryError:
                if self.batch_size == 1:
                    raise self._too_large() from None
                self.batch_size //= 2

    def _too_large(self) -> ReelError:
        return ReelError(f"{self.device} has too little free memory for {self.spec.origin}; try --device cpu")
