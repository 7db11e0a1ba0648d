"""The fastest ways that libraries offer to run an image model. Each takes normalised fp32 or half-precision images."""

import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import torch


def has_openvino() -> bool:
    return find_spec("openvino") is not None


def by_openvino(load: Callable[[], torch.nn.Module], kept: Path, size: int = 224) -> Callable:
    """In the best precision that the CPU has. The converted and the compiled model are kept, as a user would."""
    sys.modules["openvino_telemetry"] = None  # else importing it reports to its makers
    import openvino

    if not (kept / "model.xml").exists():
        example = torch.zeros(2, 3, size, size)
        converted = openvino.convert_model(load(), example_input=example, input=[-1, *example.shape[1:]])
        openvino.save_model(converted, kept / "model.xml")
    compiled = openvino.compile_model(kept / "model.xml", "CPU", {"CACHE_DIR": str(kept)})
    return lambda images: torch.from_numpy(compiled(images.contiguous().numpy())[0])


def channels_last(model: torch.nn.Module, images: torch.Tensor, dtype: torch.dtype) -> tuple[Callable, torch.Tensor]:
    layout = torch.channels_last if images.ndim == 4 else torch.channels_last_3d
    return model.to(dtype, memory_format=layout), images.to(dtype, memory_format=layout)
