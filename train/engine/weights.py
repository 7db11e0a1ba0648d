"""A head's tensors, and their files."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from reelqa.cache.spec import FORMAT
from reelqa.common.errors import ReelError
from reelqa.common.files import replacing
from reelqa.train.migration import upgraded_name

WEIGHTS = "model.safetensors"
CHECKPOINT = "checkpoint.safetensors"


def stored_buffers(module: nn.Module) -> dict[str, Tensor]:
    persistent = module.state_dict().keys()
    return {name: buffer for name, buffer in module.named_buffers() if name in persistent}


def frozen_weights(module: nn.Module) -> dict[str, Tensor]:
    return {name: weight.detach() for name, weight in module.named_parameters() if not weight.requires_grad}


def set_weights(module: nn.Module, tensors: Mapping[str, Tensor], problem: str) -> None:
    """All of them, where a weight that is shared has only its first name. `problem` opens any message."""
    own = dict(module.named_parameters()) | stored_buffers(module)
    if lacking := own.keys() - tensors.keys():
        raise ReelError(f"{problem}: it has no weights for {min(lacking)}")
    if surplus := tensors.keys() - module.state_dict().keys():
        raise ReelError(f"{problem}: there is no place for its {min(surplus)}")
    for name, tensor in own.items():
        if tensor.shape != tensors[name].shape:
            raise ReelError(f"{problem}: its {name} has shape {list(tensors[name].shape)}, not {list(tensor.shape)}")
    module.load_state_dict(tensors, strict=False)


def save_tensors(path: Path, tensors: Mapping[str, Tensor], notes: Any = None) -> None:
    """Write tensors, and any JSON value beside them, all or nothing."""
    with replacing(path) as temporary:
        temporary.touch()
        mode = temporary.stat().st_mode  # safetensors ignores the umask, which would lock colleagues out
        try:
            metadata = {"format": str(FORMAT)}
            if notes is not None:  # two keys are written in any order, so that equal weights would be unequal files
                metadata["notes"] = json.dumps(notes)
            save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, temporary, metadata)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        temporary.chmod(mode)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise ReelError(f"cannot read {path}: {error}") from error


def load_tensors(path: Path) -> dict[str, Tensor]:
    with _opened(path) as file:
        is_current = "format" in (file.metadata() or {})
        return {name if is_current else upgraded_name(name): file.get_tensor(name) for name in list(file.keys())}


def load_notes(path: Path) -> Any:
    with _opened(path) as file:
        return json.loads(file.metadata().get("notes", "null"))
