"""Language models and their tokenizers, from the hub, a folder or a run. None of a model's own code is ever run."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch

from reelqa.cache.spec import RUN_RECORD
from reelqa.common.errors import ReelError, first_line
from reelqa.common.hub import WEIGHTS, model_file, tokenizer_folder
from reelqa.train import migration

FOLDER = "tokenizer"  # in a run; it also holds the language model's architecture
UNLIMITED_POSITIONS = 2**20  # for a model that states no limit


@cache
def library() -> Any:
    """transformers, which takes seconds to import. A stored RoBERTa answers without it."""
    import transformers

    transformers.logging.set_verbosity_error()  # else each load lists the pretraining layers that no head here uses
    transformers.logging.disable_progress_bar()
    return transformers


@contextmanager
def reading(name: str | Path, part: str) -> Iterator[None]:
    """Turn whatever a library raises about one `part` of a model into a message."""
    try:
        yield
    except ReelError:
        raise
    except Exception as error:  # transformers, tokenizers, safetensors and pickle each have errors of their own
        raise ReelError(f"cannot read the {part} of {name}: {first_line(error)}") from error


def load_model(name: str, auto_class: Any = None, **changes: Any) -> tuple[Any, Any]:
    """A model of any family with all its weights, in fp32, and its tokenizer. `changes` go to its configuration."""
    config = load_config(name, **changes)
    tokenizer = load_tokenizer(name, config)
    return load_weights(name, auto_class or library().AutoModel, config, all_layers=False), tokenizer


def load_config(name: str, **changes: Any) -> Any:
    folder = model_file(name, ["config.json"]).parent
    with reading(name, "config.json"):
        return library().AutoConfig.from_pretrained(folder, trust_remote_code=False, **changes)


def load_tokenizer(name: str, config: Any) -> Any:
    with reading(name, "tokenizer"):
        tokenizer = library().AutoTokenizer.from_pretrained(tokenizer_folder(name), trust_remote_code=False)
    words = set(tokenizer.get_vocab().values()) - set(tokenizer.all_special_ids)
    if not words:
        raise ReelError(f"the tokenizer of {name} has no words: its files are not those of its class")
    if max(words) >= (known := config.get_text_config().vocab_size):
        raise misfit(name, f"it has {len(tokenizer):,} tokens, and the model {known:,}")
    return tokenizer


def require_special_tokens(name: str, tokenizer: Any, config: Any, roles: Sequence[str]) -> None:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ReelError(f"{name} has a {type(tokenizer).__name__}, and the heads need one of the tokenizers library")
    for role in roles:
        if getattr(tokenizer, f"{role}_token_id") not in range(config.get_text_config().vocab_size):
            raise misfit(name, f"it has no {role} token that the model knows")


def misfit(name: str, cause: str) -> ReelError:
    return ReelError(f"the tokenizer of {name} does not fit the model: {cause}")


def load_weights(name: str, auto_class: Any, config: Any, all_layers: bool = True) -> Any:
    """With `all_layers`, a checkpoint that is deeper than its configuration is refused."""
    folder = model_file(name, WEIGHTS).parent
    config.output_attentions = config.output_hidden_states = False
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
    if lacking := sorted(key for key in report["missing_keys"] if not key.startswith("pooler")):
        raise ReelError(f"{name} has no weights for {lacking[0]}")
    if report["mismatched_keys"]:
        key, found, wanted = min(report["mismatched_keys"])
        raise ReelError(f"{name} has {key} of shape {list(found)}, where its config.json needs {list(wanted)}")
    if all_layers and (surplus := _surplus_layers(model, report["unexpected_keys"])):
        raise ReelError(f"{name} has weights for {min(surplus)}, which its config.json has no place for")
    return model


def _surplus_layers(model: Any, unused: Sequence[str]) -> list[str]:
    """Those that the first layer has too. Others are harmless, such as the positions that DeBERTa's files carry."""
    own = model.base_model.state_dict()

    def in_first_layer(key: str) -> str:
        return re.sub(r"\.\d+\.", ".0.", key.removeprefix(f"{model.base_model_prefix}."), count=1)

    return [key for key in unused if in_first_layer(key) in own]


def save_architecture(model: Any, tokenizer: Any, run: Path) -> None:
    if (run / FOLDER / "config.json").exists() and (run / RUN_RECORD).exists():
        migration.require_same_network(stored_config(run), model.config, run)
    migration.mark_as_whole(model.config)
    try:
        model.config.save_pretrained(run / FOLDER)
        tokenizer.save_pretrained(run / FOLDER)
    except Exception as error:  # the tokenizers library reports a full disk as a bare Exception
        raise ReelError(f"cannot write {run / FOLDER}: {first_line(error)}") from error


def stored_config(run: Path) -> Any:
    return load_config(str((run / FOLDER).absolute()))


def load_architecture(run: Path, auto_class: Any, config: Any) -> tuple[Any, Any]:
    """A run's model, its weights not yet set, and its tokenizer."""
    from transformers.initialization import no_init_weights

    folder = str((run / FOLDER).absolute())
    with reading(folder, "config.json"), no_init_weights():
        model = auto_class.from_config(config, trust_remote_code=False)
    model.tie_weights()  # which is left out along with the initialisation
    return model, stored_tokenizer(run)


def stored_tokenizer(run: Path) -> Any:
    folder = str((run / FOLDER).absolute())
    with reading(folder, "tokenizer"):
        return library().AutoTokenizer.from_pretrained(tokenizer_folder(folder), trust_remote_code=False)


def tokenize(tokenizer: Any, texts: Sequence[str]) -> list[list[int]]:
    """Plain text to ids, with no special tokens: a user's "<mask>" or "<|endoftext|>" stays text."""
    backend = tokenizer.backend_tokenizer  # called directly, it is several times faster than through its wrapper
    backend.no_padding()
    backend.no_truncation()
    backend.encode_special_tokens = True
    texts = [text.encode(errors="replace").decode() for text in texts]  # it refuses bytes that were not valid text
    return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]
