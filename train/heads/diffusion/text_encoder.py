"""Loading the text tower and the tokenizer of any open_clip model. None of a model's own code is ever run."""

from typing import Any

import open_clip
from open_clip.hf_configs import arch_dict
from open_clip.tokenizer import DEFAULT_CONTEXT_LENGTH, HFTokenizer
from open_clip.transformer import TextTransformer
from torch import Tensor

from reelqa.cache import FeatureSpec
from reelqa.common.clip_files import ClipFiles, find_clip
from reelqa.common.clip_towers import open_clip_name, text_key, text_model
from reelqa.common.errors import ReelError
from reelqa.common.files import read_json
from reelqa.common.hub import (
    TOKENIZER_SETTINGS,
    VOCABULARIES,
    model_file,
    tokenizer_folder,
    whole_file,
)
from reelqa.train.heads.language.loading import reading


class TextEncoder:
    def __init__(self, spec: FeatureSpec) -> None:
        files = _find(spec)
        # The same weights from another place may come with another configuration than the one that made the features.
        recorded = spec.settings["config"]
        architecture = files.architecture if files.config == recorded else recorded["model_cfg"]
        with reading(files.origin, "text tower"):
            architecture = _with_local_paths(architecture, files)
            self.tokenizer = _tokenizer(architecture, files)
            self.model = text_model(architecture, files.weights)

    def lengths(self, tokens: Tensor) -> list[int]:
        """How many of each row's tokens decide its embedding."""
        tower: Any = getattr(self.model, "text", None)
        causal = isinstance(tower, TextTransformer) and tower.attn_mask is not None and tower.cls_emb is None
        if causal and tower.pool_type == "argmax":  # it never sees the padding, which is most of its 77 positions
            return (tokens.argmax(1) + 1).tolist()
        return [tokens.shape[1]] * len(tokens)


def _find(spec: FeatureSpec) -> ClipFiles:
    try:
        files = find_clip(spec.origin)
        if files.sha256 != spec.settings["weights"]:
            raise ReelError(f"{files.weights} is not the CLIP model that made these features: its SHA-256 differs")
        return files
    except ReelError as error:
        raise ReelError(
            f"{error}\nThe text tower of the model that made {spec.id} is needed. If the model has moved, "
            "give its new place as --clip-model: to `reelqa extract` before training, or to `reelqa ask`."
        ) from error


def _with_local_paths(architecture: dict[str, Any], files: ClipFiles) -> dict[str, Any]:
    """With paths on this disk for what open_clip would otherwise ask the hub about."""
    text = dict(architecture[text_key(architecture)])
    if name := text.get("hf_model_name"):
        config = model_file(name, ["config.json"])
        if (model_type := read_json(config).get("model_type")) not in arch_dict:
            raise ReelError(f"the text tower of {files.origin} is a {model_type} model, which open_clip cannot run")
        text["hf_model_name"] = str(config.parent)
    for key in ("tiktoken_bpe_path", "tiktoken_config_path"):
        if text.get(key):
            text[key] = str(model_file(files.source, [text[key]]))
    return architecture | {text_key(architecture): text}


def _tokenizer(architecture: dict[str, Any], files: ClipFiles) -> Any:
    text = architecture[text_key(architecture)]
    if not (named := text.get("hf_tokenizer_name")):
        with open_clip_name(architecture) as name:
            return open_clip.get_tokenizer(name)
    folder = files.weights.parent
    if not (whole_file(folder, VOCABULARIES) and whole_file(folder, TOKENIZER_SETTINGS)):
        folder = tokenizer_folder(named)
    # `get_tokenizer` drops trust_remote_code, and transformers then offers to run a tokenizer's own code.
    return HFTokenizer(
        str(folder),
        context_length=text.get("context_length", DEFAULT_CONTEXT_LENGTH),
        tokenizer_mode=text.get("tokenizer_mode"),
        **(text.get("tokenizer_kwargs") or {}) | {"trust_remote_code": False},
    )
