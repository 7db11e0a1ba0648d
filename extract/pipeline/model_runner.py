"""Loading a spec's backbone onto devices, at a precision and batch size that suit them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from reelqa.common.device import DTYPES, has_bf16, pick_device
from reelqa.common.errors import ReelError, first_line
from reelqa.common.onednn import has_onednn
from reelqa.common.progress import note
from reelqa.extract.kinds import Kind
from reelqa.extract.kinds.base import Network

HARDWARE = {"fp8": "an Ada, Hopper or newer NVIDIA GPU", "int8": "an x86 CPU with AVX2 (--device cpu)"}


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


def can_run(precision: str, device: torch.device) -> bool:
    """Whether the device can make a feature set of this precision."""
    if precision == "fp8":
        return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 9)
    return precision != "int8" or has_onednn(device)


def nvdec_decoders(device: torch.device) -> int:
    """Each costs a CUDA context. Memory also tracks the number of video engines: seven on an H100, often one."""
    return min(torch.cuda.get_device_properties(device).total_memory // (12 * 2**30), 6) if device.type == "cuda" else 0


def load_runners(kind: Kind, devices: Sequence[torch.device], precision: str = "auto") -> list[ModelRunner]:
    weights = kind.weights()
    return [ModelRunner(kind, weights, device, precision) for device in devices]


class ModelRunner:
    """One kind's network on one device. It maps uint8 pixels on that device to fp32 features [items, dim].

    It runs the fused network where there is one. If that fails, at any time, the reference takes over.
    """

    def __init__(self, kind: Kind, weights: Path, device: torch.device, precision: str = "auto") -> None:
        self.spec, self.device = kind.spec, device
        self.batch_size = kind.gpu_batch if device.type == "cuda" else kind.cpu_batch
        self._kind, self._weights, self._dtype = kind, weights, pick_dtype(precision, device)
        self._precision = kind.settings["precision"]
        if not can_run(self._precision, device):
            raise ReelError(f"--precision {self._precision} needs {HARDWARE[self._precision]}, and {device} is none")
        self._fused: Network | None = None
        self._reference: Network | None = None
        self._failure = ""  # of the fused network. Only the text is kept: the error would hold on to its memory.
        if kind.settings.get("backend") != "reference":
            try:
                with self._loading():
                    self._fused = kind.load_fused(weights, device, self._dtype)
            except ReelError as error:
                self._give_up_fused(error.__cause__ or error)
        if self._fused is None:
            self._reference = self._load_reference()

    def on_device(self) -> Any:
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    @contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            with torch.inference_mode(), self.on_device():
                yield
        except torch.OutOfMemoryError as error:
            raise self._too_large() from error
        except ReelError:
            raise
        except Exception as error:  # torch, safetensors and pickle each have their own errors for a wrong file
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise ReelError(f"cannot load the {self.spec.kind} backbone from {self._weights} ({cause})") from error

    def _give_up_fused(self, error: BaseException) -> None:
        self._fused = None
        self._failure = f"the fused {self.spec.kind} network failed on {self.device} ({first_line(error)})"

    def _load_reference(self) -> Network:
        if self._precision != "standard":
            cause = self._failure or "the image tower is no plain ViT, as OpenAI's are"
            raise ReelError(f"--precision {self._precision} needs the fused network, and {cause}: leave it out")
        try:
            with self._loading():
                network = self._kind.load(self._weights, self.device)
        except ReelError as error:
            raise ReelError(f"{error}. Before that, {self._failure}." if self._failure else str(error)) from error
        if self._failure:
            note(f"Using the slower reference network, since {self._failure}.")
        return network

    def __call__(self, pixels: Tensor) -> Tensor:
        while True:
            try:
                # cuDNN would otherwise run fp32 convolutions with ten bits of precision.
                with torch.inference_mode(), self.on_device(), torch.backends.cudnn.flags(True, allow_tf32=False):
                    return torch.cat([self._encode(part).float() for part in pixels.split(self.batch_size)])
            except torch.OutOfMemoryError:
                if self.batch_size == 1:
                    raise self._too_large() from None
                self.batch_size //= 2

    def _encode(self, pixels: Tensor) -> Tensor:
        if self._fused is not None:
            try:
                return self._fused(pixels)
            except torch.OutOfMemoryError:
                raise  # a smaller batch will fit
            except Exception as error:  # cuDNN, cuBLAS and the compilers each have their own
                self._give_up_fused(error)
        if self._reference is None:
            self._reference = self._load_reference()
        with torch.autocast(self.device.type, self._dtype, enabled=self._dtype != torch.float32):
            features = self._reference(pixels)
        if not isinstance(features, Tensor) or features.shape != (len(pixels), self.spec.dim):
            found = list(features.shape) if isinstance(features, Tensor) else f"a {type(features).__name__}"
            raise ReelError(
                f"{self.spec.origin} does not pool each item into one vector of {self.spec.dim}: "
                f"for {len(pixels)} items it gives {found}"
            )
        return features

    def _too_large(self) -> ReelError:
        return ReelError(f"{self.device} has too little free memory for {self.spec.origin}; try --device cpu")
