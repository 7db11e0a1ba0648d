"""A run's RoBERTa and its tokenizer, read without transformers."""

from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tokenizers import Tokenizer

from reelqa.common.files import read_json, write_bytes

from .loading import FOLDER, reading, stored_tokenizer
from .roberta import Roberta, is_plain_roberta

ROLES = ("cls", "sep", "mask", "pad")


class StoredTokenizer:
    """It has what the heads need of transformers' tokenizer, by the same names. For more, it loads that one."""

    def __init__(self, folder: Path, special: list[str]) -> None:
        self.folder = folder
        self.backend_tokenizer = backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.cls_token_id, self.sep_token_id, self.mask_token_id, self.pad_token_id = map(backend.token_to_id, special)
        self.all_special_ids = [id for id, token in backend.get_added_tokens_decoder().items() if token.special]

    def __len__(self) -> int:
        return self.backend_tokenizer.get_vocab_size()

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self._whole(*arguments, **named)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._whole, name)

    @cached_property
    def _whole(self) -> Any:
        return stored_tokenizer(self.folder.parent)

    def copy_to(self, run: Path) -> None:
        """With the model's configuration."""
        for file in self.folder.iterdir():
            if file.is_file():
                write_bytes(run / FOLDER / file.name, file.read_bytes())


def stored_roberta(run: Path) -> tuple[Roberta, StoredTokenizer] | None:
    """Its weights are not yet set. None for any other language model."""
    folder = (run / FOLDER).absolute()
    with reading(folder, "config.json"):
        config = SimpleNamespace(**read_json(folder / "config.json"))
        if not is_plain_roberta(config):
            return None
        model = Roberta(config)
    with reading(folder, "tokenizer"):
        settings = read_json(folder / "tokenizer_config.json")
        special = [settings.get(f"{role}_token") for role in ROLES]
        is_spelled_out = all(isinstance(token, str) for token in special)
        return (model, StoredTokenizer(folder, special)) if is_spelled_out else None
