"""Any of transformers' causal language models, given embeddings, positions and a mask of our own.

B is the batch, L the positions, D the width.
"""

from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reelqa.common.errors import ReelError

from . import loading
from .probing import agree, random_words, replaced_forward, require_exact, weights_behind

# Beyond any of these a model looks only so far back, or turns its positions otherwise, and our mask would not.
POSITION_LIMITS = ("max_position_embeddings", "sliding_window", "attention_chunk_size")
GPT2_SIZE = 12 * 768  # layers times width
OTHER_TEXT, OWN_TEXT = 64, 4  # tokens in the trial's row. The first sets the second well apart from its positions.


def visibility(owners: Tensor) -> Tensor:
    """[B, L] to [B, L, L]: a position sees what came before it in the context (owner 0) and in its own text."""
    keys = owners[:, None]
    return ((keys == 0) | (keys == owners[..., None])).tril()


class CausalLanguageModel(nn.Module):
    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__()
        self.model, self.tokenizer = model, tokenizer
        self.width: int = model.get_input_embeddings().weight.shape[1]
        self.is_gpt2 = model.config.model_type == "gpt2"

    @classmethod
    def from_pretrained(cls, name: str) -> Self:
        config, library = loading.load_config(name), loading.library()
        is_masked = type(config) in library.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
        if type(config) not in library.MODEL_FOR_CAUSAL_LM_MAPPING or is_masked or config.is_encoder_decoder:
            raise ReelError(
                f"{name} is a {config.model_type} model, and this head needs a causal language model, such as "
                "GPT-2, Llama or Qwen. A masked one is for --head diffusion."
            )
        if config.model_type == "gpt2" and config.activation_function == "gelu_new":
            config.activation_function = "gelu_pytorch_tanh"  # the same function, in one kernel
        tokenizer = loading.load_tokenizer(name, config)
        loading.require_special_tokens(name, tokenizer, config, ("eos",))
        language = cls(loading.load_weights(name, library.AutoModelForCausalLM, config), tokenizer)
        language.freeze_all_but_text()
        return language

    def freeze_all_but_text(self) -> None:
        """Such as Gemma 3's image tower, which would get no gradient: ranks would wait for one."""
        if self.model.config.get_text_config() is self.model.config:
            return
        with torch.enable_grad():
            used = weights_behind(self.model(input_ids=random_words(self.tokenizer, 1, 8), use_cache=False).logits)
        for weight in self.parameters():
            weight.requires_grad_(weight in used)

    @classmethod
    def from_run(cls, run: Path) -> Self:
        """Its weights are not yet set."""
        return cls(*loading.load_architecture(run, loading.library().AutoModelForCausalLM, loading.stored_config(run)))

    def save(self, run: Path) -> None:
        loading.save_architecture(self.model, self.tokenizer, run)

    @property
    def positions(self) -> int:
        """The longest text that is computed exactly."""
        config = self.model.config.get_text_config()
        limits = [getattr(config, name, None) for name in POSITION_LIMITS]
        limits.append((getattr(config, "rope_parameters", None) or {}).get("original_max_position_embeddings"))
        return min((limit for limit in limits if limit and limit > 0), default=loading.UNLIMITED_POSITIONS)

    @property
    def opening(self) -> list[int]:
        """The token that its tokenizer puts before every text, if any. Llama and Gemma read badly without it."""
        start = self.tokenizer.bos_token_id
        return [start] if self.tokenizer.encode("a")[:1] == [start] and not self.is_gpt2 else []

    @cached_property
    def answer_start(self) -> int:
        """GPT-2's is its end token. Later models learned to forget all before that token, so they get a colon."""
        return self.tokenizer.eos_token_id if self.is_gpt2 else loading.tokenize(self.tokenizer, [":"])[0][-1]

    @property
    def relative_size(self) -> float:
        """The memory for a position, in GPT-2's."""
        layers = getattr(self.model.config.get_text_config(), "num_hidden_layers", 12)
        return max(layers * self.width / GPT2_SIZE, 1)

    def embed(self, ids: Tensor) -> Tensor:
        return self.model.get_input_embeddings()(ids)

    def forward(
        self, embedded: Tensor, positions: Tensor, visible: Tensor, places: Tensor | None = None, cache: Any = None
    ) -> Tensor:
        """[N, vocabulary]: the next token's log-probabilities at N of the B * L places, by default all.

        embedded: [B, L, D]; positions: [B, L]; visible: [B, L, cached + L].
        """
        device = embedded.device.type
        # As a bias in the compute type, the mask suits every kind of attention, and is converted only once.
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else embedded.dtype
        bias = torch.where(visible, 0.0, -torch.inf).to(dtype)[:, None]
        inputs = {"inputs_embeds": embedded, "position_ids": positions, "attention_mask": bias, "cache": cache}
        return self._logits(places, **inputs, use_cache=cache is not None).float().log_softmax(-1)

    def _logits(self, places: Tensor | None, **inputs: Any) -> Tensor:
        """Only the wanted places reach the output layer: the logits are the model's largest tensor."""
        layer = self.model.get_output_embeddings()

        def project(hidden: Tensor) -> Tensor:
            flat = hidden.flatten(0, 1)
            return _aligned_output(layer, flat if places is None else flat.index_select(0, places))[None]

        with replaced_forward(layer, project):
            return self.model(**inputs, return_dict=True).logits[0]

    def require_exact(self, name: str, length: int) -> None:
        """Refuse a model that needs more than positions and a mask to place a token, in texts of up to `length`."""
        if not self.is_gpt2:
            fault = "it must place each token by position_ids and the attention mask alone, as Llama does"
            require_exact(name, self, lambda: self._shares_context_exactly(length), fault)

    def _shares_context_exactly(self, length: int) -> bool:
        """Whether a text's last two tokens get the same logits by our way as by the model's own."""
        device = next(self.parameters()).device
        text = random_words(self.tokenizer, 1, length).to(device)
        first = torch.zeros(1, 1, dtype=torch.long, device=device)
        self(self.embed(first) + 0.01, first, visibility(first))  # some take no vector that is not exactly a word's
        last_two = torch.tensor([length - 2, length - 1], device=device)
        theirs = self._logits(last_two, input_ids=text, use_cache=False)
        ours = self._in_row_and_beam(text)
        return agree(ours - ours.mean(-1, keepdim=True), theirs - theirs.mean(-1, keepdim=True))

    def _in_row_and_beam(self, text: Tensor) -> Tensor:
        """[1, L] to [2, vocabulary]. It shares a row with another text, as in training, and ends in a beam."""
        device, last = text.device, text.shape[1] - 1
        shared = max(last - OWN_TEXT, 1)
        other = random_words(self.tokenizer, 1, OTHER_TEXT).flip(1).to(device)

        row = torch.cat([text[:, :shared], other, text[:, shared:last]], 1)
        owners = torch.tensor([[0] * shared + [1] * OTHER_TEXT + [2] * (last - shared)], device=device)
        positions = torch.tensor([[*range(shared), *[shared] * OTHER_TEXT, *range(shared, last)]], device=device)
        end_of_row = torch.tensor([row.shape[1] - 1], device=device)
        cache = loading.library().DynamicCache()
        in_row = self(self.embed(row), positions, visibility(owners), end_of_row, cache)

        beams = torch.cat([other[:, :1], text[:, last:]], 1)
        in_cache = (owners != 1)[:, None].expand(-1, 2, -1)
        itself = torch.eye(2, dtype=torch.bool, device=device)[None]
        in_beams = self(self.embed(beams), torch.full_like(beams, last), torch.cat([in_cache, itself], -1), cache=cache)
        return torch.cat([in_row, in_beams[1:]])


def _aligned_output(layer: Any, hidden: Tensor) -> Tensor:
    """On a GPU, 50,257 columns would miss the tensor cores' alignment."""
    if hidden.is_cuda and type(layer) is nn.Linear and layer.bias is None and (extra := -layer.out_features % 64):
        return F.linear(hidden, F.pad(layer.weight, (0, 0, 0, extra)))[..., : layer.out_features]
    return type(layer).forward(layer, hidden)
