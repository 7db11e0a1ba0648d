"""Language models and their tokenizers, from the hub, a folder or a run. None of a model's own code is ever run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoTokenizer
from transformers.initialization import no_init_weights

from reelqa.common.errors import ReelError, first_line
from reelqa.common.hub import model_file, tokenizer_folder

FOLDER = "tokenizer"  # in a run; it also holds the language model's architecture
WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
SPECIAL_TOKENS = {"roberta": ("cls", "sep", "mask", "pad"), "gpt2": ("eos",)}  # that each family's head uses
# The variants of RoBERTa that normalise before each layer need one more norm after the last.
FINAL_NORMS = {"roberta-prelayernorm": "LayerNorm", "xlm-roberta-xl": "encoder.LayerNorm"}

transformers.logging.set_verbosity_error()  # else each load lists the pretraining layers that no head here uses
transformers.logging.disable_progress_bar()


def load_model(name: str, auto_class: Any = AutoModel, **changes: Any) -> tuple[Any, Any]:
    """A model of any family with all its weights, in fp32, and its tokenizer. `changes` go to its configuration."""
    config = _load_config(name, **changes)
    tokenizer = _load_tokenizer(name, config)
    model, _ = _load_weights(name, auto_class, config)
    return model, tokenizer


def load_pretrained(name: str, family: str) -> tuple[Any, Any]:
    """A model for the head that is built on `family`, and its tokenizer."""
    config = _load_config(name)
    if family not in config.model_type:
        raise ReelError(f"{name} is a {config.model_type} model, and this head needs a {family} model")
    if family == "gpt2":
        if not config.tie_word_embeddings:
            raise ReelError(f"{name} has an output layer of its own, and this head needs one tied to the word table")
        if config.activation_function == "gelu_new":
            config.activation_function = "gelu_pytorch_tanh"  # the same function, in one kernel
    tokenizer = _load_tokenizer(name, config)
    _check_special_tokens(name, family, tokenizer, config)
    model, unused = _load_weights(name, AutoModel, config)
    parts = tuple(f"{part}." for part, _ in model.named_children())
    for key in unused:
        if key.endswith(".weight") and key.removeprefix(f"{model.base_model_prefix}.").startswith(parts):
            raise ReelError(f"{name} has weights for {key}, which its config.json has no place for")
    return model, tokenizer


@contextmanager
def reading(name: str | Path, part: str) -> Iterator[None]:
    """Turn whatever a library raises about one `part` of a model into a message."""
    try:
        yield
    except ReelError:
        raise
    except Exception as error:  # transformers, tokenizers, safetensors and pickle each have errors of their own
        raise ReelError(f"cannot read the {part} of {name}: {first_line(error)}") from error


def _load_config(name: str, **changes: Any) -> Any:
    folder = model_file(name, ["config.json"]).parent
    with reading(name, "config.json"):
        return AutoConfig.from_pretrained(folder, trust_remote_code=False, **changes)


def _load_tokenizer(name: str, config: Any) -> Any:
    with reading(name, "tokenizer"):
        tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder(name), trust_remote_code=False)
    words = set(tokenizer.get_vocab().values()) - set(tokenizer.all_special_ids)
    if not words:
        raise ReelError(f"the tokenizer of {name} has no words: its files are not those of its class")
    if max(words) >= config.vocab_size:
        raise _misfit(name, f"it has {len(tokenizer):,} tokens, and the model {config.vocab_size:,}")
    return tokenizer


def _check_special_tokens(name: str, family: str, tokenizer: Any, config: Any) -> None:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ReelError(f"{name} has a {type(tokenizer).__name__}, and the heads need one of the tokenizers library")
    for role in SPECIAL_TOKENS[family]:
        if getattr(tokenizer, f"{role}_token_id") not in range(config.vocab_size):
            raise _misfit(name, f"it has no {role} token that the model knows")
    if family == "roberta" and config.pad_token_id not in tokenizer.all_special_ids:
        raise _misfit(name, f"the model pads with token {config.pad_token_id}, which is not a special token")


def _misfit(name: str, cause: str) -> ReelError:
    return ReelError(f"the tokenizer of {name} does not fit the model: {cause}")


def _load_weights(name: str, auto_class: Any, config: Any) -> tuple[Any, list[str]]:
    """The model, and the names of the weights that it did not take."""
    folder = model_file(name, WEIGHTS).parent
    config.output_attentions = False
    with reading(name, "weights"):
        model, report = auto_class.from_pretrained(
            folder,
            config=config,
            dtype=torch.float32,
            attn_implementation=None,  # the library's choice: a config.json may name a slow one, or code on the hub
            trust_remote_code=False,
            weights_only=True,
            ignore_mismatched_sizes=True,  # to name them below
            output_loading_info=True,
        )
    # transformers fills with random numbers what a checkpoint lacks. Nothing here reads a bare model's pooler.
    if lacking := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
        raise ReelError(f"{name} has no weights for {lacking[0]}")
    if report["mismatched_keys"]:
        key, found, wanted = min(report["mismatched_keys"])
        raise ReelError(f"{name} has {key} of shape {list(found)}, where its config.json needs {list(wanted)}")
    return model, sorted(report["unexpected_keys"])


def _require_same_network(config: Any, run: Path) -> None:
    """A run that format 1 began on a variant of its family trained a simplified network, which a new one is not."""
    stored = _load_config(str((run / FOLDER).absolute()))
    if hasattr(stored, "layers_only"):
        return
    if config.model_type == "gpt2":
        is_same = stored.activation_function == config.activation_function
    else:
        is_same = not (getattr(config, "is_decoder", False) or config.model_type in FINAL_NORMS)
    if not is_same:
        raise ReelError(f"{run} began with this language model computed in another way: train a new run")


def save_architecture(model: Any, tokenizer: Any, run: Path) -> None:
    if (run / FOLDER / "config.json").exists() and (run / "run.json").exists():
        _require_same_network(model.config, run)
    model.config.layers_only = getattr(model.config, "layers_only", False)
    try:
        model.config.save_pretrained(run / FOLDER)
        tokenizer.save_pretrained(run / FOLDER)
    except Exception as error:  # the tokenizers library reports a full disk as a bare Exception
        raise ReelError(f"cannot write {run / FOLDER}: {first_line(error)}") from error


def load_architecture(run: Path) -> tuple[Any, Any]:
    """A run's model, its weights not yet set, and its tokenizer."""
    folder = str((run / FOLDER).absolute())
    config = _load_config(folder)
    config.layers_only = getattr(config, "layers_only", True)  # see `Roberta`; a run of format 1 does not say
    with reading(folder, "config.json"), no_init_weights():
        model = AutoModel.from_config(config, trust_remote_code=False)
    with reading(folder, "tokenizer"):
        return model, AutoTokenizer.from_pretrained(tokenizer_folder(folder), trust_remote_code=False)


def tokenize(tokenizer: Any, texts: Sequence[str]) -> list[list[int]]:
    """Plain text to ids, with no special tokens: a user's "<mask>" or "<|endoftext|>" stays text."""
    backend = tokenizer.backend_tokenizer  # called directly, it is several times faster than through its wrapper
    backend.no_padding()
    backend.no_truncation()
    backend.encode_special_tokens = True
    texts = [text.encode(errors="replace").decode() for text in texts]  # it refuses bytes that were not valid text
    return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]
