"""Choosing a device and the precision that is fast on it."""

import torch

from .errors import ReelError
from .onednn import can_pack

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def pick_device(name: str = "auto", local_rank: int = 0) -> torch.device:
    """`auto` is a GPU where there is one. Without an index, each local rank gets its own."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise ReelError(f"unknown device {name!r}: use auto, cpu, cuda or cuda:N")
    if device.type == "cuda":
        count = torch.cuda.device_count()
        if (device.index or 0) >= count:
            raise ReelError(f"device {name} is not available: PyTorch sees {count} GPUs here")
        device = torch.device("cuda", local_rank % count if device.index is None else device.index)
        torch.cuda.set_device(device)
    return device


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware computes in bf16. Emulated, it is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    has_instructions = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return has_instructions and can_pack(device, torch.bfloat16)  # ONEDNN_MAX_CPU_ISA may forbid them
