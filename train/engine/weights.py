"""Tensors on disk, as safetensors."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from reelqa.common.errors import ReelError
from reelqa.common.files import replacing


def save_tensors(path: Path, tensors: Mapping[str, Tensor], notes: Any = None) -> None:
    """Write tensors, and any JSON value beside them, all or nothing."""
    with replacing(path) as temporary:
        temporary.touch()
        mode = temporary.stat().st_mode  # safetensors ignores the umask, which would lock colleagues out
        try:
            save_file({name: t.contiguous() for name, t in tensors.items()}, temporary, {"notes": json.dumps(notes)})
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
        return {name: file.get_tensor(name) for name in list(file.keys())}


def load_notes(path: Path) -> Any:
    with _opened(path) as file:
        return json.loads(file.metadata()["notes"])
