"""Language models and their tokenizers, from the hub, a folder or a run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoTokenizer
from transformers.initialization import no_init_weights

from ..common.errors import ReelError
from ..common.hub import model_file, unavailable

FOLDER = "tokenizer"  # in a run; it also holds the language model's architecture

transformers.logging.set_verbosity_error()  # else each load lists the pretraining layers that no head here uses
transformers.logging.disable_progress_bar()


def load_pretrained(name: str, family: str, **changes: Any) -> tuple[Any, Any]:
    """A model with its weights, and its tokenizer."""
    model_file(name, ["config.json"])  # fails fast, with the remedy, where there is no such model or no network
    try:
        config = AutoConfig.from_pretrained(name, **changes)
        if family not in config.model_type:
            raise ReelError(f"{name} is a {config.model_type} model, and this head needs a {family} model")
        return AutoModel.from_pretrained(name, config=config, dtype=torch.float32), AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise unavailable(name, error) from error


def save_architecture(model: Any, tokenizer: Any, run: Path) -> None:
    model.config.save_pretrained(run / FOLDER)
    tokenizer.save_pretrained(run / FOLDER)


def load_architecture(run: Path) -> tuple[Any, Any]:
    """A run's model, its weights not yet set, and its tokenizer."""
    with no_init_weights():
        model = AutoModel.from_config(AutoConfig.from_pretrained(run / FOLDER))
    return model, AutoTokenizer.from_pretrained(run / FOLDER)


def tokenize(tokenizer: Any, texts: Sequence[str]) -> list[list[int]]:
    """Plain text to ids, with no special tokens: a user's "<mask>" or "<|endoftext|>" stays text."""
    backend = tokenizer.backend_tokenizer  # called directly, it is several times faster than through its wrapper
    backend.no_padding()
    backend.no_truncation()
    backend.encode_special_tokens = True
    texts = [text.encode(errors="replace").decode() for text in texts]  # it refuses bytes that were not valid text
    return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]
