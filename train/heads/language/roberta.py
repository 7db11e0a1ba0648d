"""RoBERTa (Liu et al. 2019), with transformers' names for its weights. B is the batch, L the tokens, D the width.

Unlike the library's, it takes no seconds to import, never waits for the GPU, and on a CPU skips most padding.
"""

import math
from collections import OrderedDict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ROW_STEP = 64  # Sizes must repeat: with a new one at every step, a CPU's heap grows by gigabytes.


def is_plain_roberta(config: Any) -> bool:
    is_family = config.model_type in ("roberta", "xlm-roberta")
    return is_family and getattr(config, "hidden_act", None) == "gelu" and not getattr(config, "is_decoder", False)


class Linear(nn.Linear):
    def reset_parameters(self) -> None:
        """Its weights are always loaded."""


class Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        """Its weights are always loaded."""


def _places_to_keep(is_word: Tensor) -> Tensor | None:
    """The words, and enough padding to round their number up. None where that is every place."""
    count = math.ceil(int(is_word.sum()) / ROW_STEP) * ROW_STEP
    return (~is_word).argsort(stable=True)[:count] if count < len(is_word) else None


class Packing:
    """Between [B, L, D] and the rows [N, D] that the layers work on. A GPU keeps the padding, so that shapes repeat."""

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask
        self._places = None if mask.is_cuda else _places_to_keep(mask.flatten())

    def packed(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, 1)
        return rows if self._places is None else rows.index_select(0, self._places)

    def padded(self, rows: Tensor) -> Tensor:
        if self._places is not None:
            rows = rows.new_zeros(self.mask.numel(), rows.shape[1]).index_copy_(0, self._places, rows)
        return rows.unflatten(0, self.mask.shape)


class Embeddings(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width, self.padding = config.hidden_size, config.pad_token_id
        self.word_embeddings = Embedding(config.vocab_size, width, self.padding)
        self.position_embeddings = Embedding(config.max_position_embeddings, width, self.padding)
        self.token_type_embeddings = Embedding(config.type_vocab_size, width)
        self.LayerNorm = nn.LayerNorm(width, config.layer_norm_eps)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(self, ids: Tensor) -> Tensor:
        is_word = ids != self.padding
        positions = self.padding + is_word.cumsum(1) * is_word
        words = self.word_embeddings(ids) + self.token_type_embeddings.weight[0]
        return self.dropout(self.LayerNorm(words + self.position_embeddings(positions)))


class SelfAttention(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width = config.hidden_size
        self.heads, self.dropout = config.num_attention_heads, config.attention_probs_dropout_prob
        self.query, self.key, self.value = Linear(width, width), Linear(width, width), Linear(width, width)

    def forward(self, rows: Tensor, packing: Packing) -> Tensor:
        if torch.is_autocast_enabled(device := rows.device.type):
            rows = rows.to(torch.get_autocast_dtype(device))  # once for all three
        query, keys, values = (
            packing.padded(layer(rows)).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        dropout = self.dropout if self.training else 0.0
        mixed = F.scaled_dot_product_attention(query, keys, values, packing.mask[:, None, None], dropout)
        return packing.packed(mixed.transpose(1, 2).flatten(2))

    def of_one(self, token: Tensor, words: Tensor, mask: Tensor) -> Tensor:
        """What one token [B, D] draws from the words [B, L, D].

        The key and value matrices meet its query and its mixture, and never each word. The keys' bias would cancel.
        """
        to_key, to_value = (layer.weight.unflatten(0, (self.heads, -1)) for layer in (self.key, self.value))
        query = self.query(token).unflatten(-1, (self.heads, -1)).transpose(0, 1)  # [heads, B, D / heads]
        sought = (query @ to_key).transpose(0, 1)  # [B, heads, D]
        scores = sought @ words.mT / math.sqrt(query.shape[-1])  # [B, heads, L]
        attention = scores.where(mask[:, None], -torch.inf).softmax(-1)
        mixed = (attention @ words).transpose(0, 1)  # [heads, B, D]
        return (mixed @ to_value.mT).transpose(0, 1).flatten(1) + self.value.bias


class Output(nn.Module):
    def __init__(self, inputs: int, config: Any) -> None:
        super().__init__()
        self.dense = Linear(inputs, config.hidden_size)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)
        self.LayerNorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.LayerNorm(residual + self.dropout(self.dense(x)))


class Layer(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.attention = nn.ModuleDict({"self": SelfAttention(config), "output": Output(config.hidden_size, config)})
        self.intermediate = nn.ModuleDict({"dense": Linear(config.hidden_size, config.intermediate_size)})
        self.output = Output(config.intermediate_size, config)

    def forward(self, rows: Tensor, packing: Packing) -> Tensor:
        return self._after_attention(self.attention["self"](rows, packing), rows)

    def of_one(self, token: Tensor, words: Tensor, mask: Tensor) -> Tensor:
        return self._after_attention(self.attention["self"].of_one(token, words, mask), token)  # type: ignore[operator]

    def _after_attention(self, attended: Tensor, rows: Tensor) -> Tensor:
        rows = self.attention["output"](attended, rows)
        return self.output(F.gelu(self.intermediate["dense"](rows)), rows)


class Roberta(nn.Module):
    def __init__(self, config: Any) -> None:
        """Its weights are not yet set."""
        super().__init__()
        self.config = config
        self.embeddings = Embeddings(config)
        self.encoder = nn.Module()
        self.encoder.layer = layers = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))
        self._layers = tuple(layers)

    @classmethod
    def like(cls, library_model: Any) -> Roberta:
        """It takes over the weights of transformers' model."""
        model = cls(library_model.config)
        weights = library_model.state_dict()
        model.load_state_dict({name: weights[name] for name in model.state_dict()}, assign=True)
        return model.eval()

    def forward(self, x: Tensor, mask: Tensor, layers: slice = slice(None)) -> Tensor:
        """[B, L, D], from `embeddings` or a lower layer, through these layers."""
        packing = Packing(mask)
        rows = packing.packed(x)
        for layer in self._layers[layers]:
            rows = layer(rows, packing)
        return packing.padded(rows)

    def freeze_all_but_attention(self) -> None:
        """The keys' bias is frozen too, since `advance_one` gives it no gradient."""
        for name, weight in self.named_parameters():
            if ".attention." not in name or name.endswith("key.bias"):
                weight.requires_grad_(False)

    def advance_one(self, words: Tensor, mask: Tensor, places: Tensor, layers: slice) -> Tensor:
        """Only the token at each text's place [B] goes through these layers. It attends to the words as they came."""
        index = places[:, None, None].expand(-1, 1, words.shape[-1])
        token = words.gather(1, index)[:, 0]  # [B, D]
        for layer in self._layers[layers]:
            token = layer.of_one(token, words, mask)  # type: ignore[operator]
        return words.scatter(1, index, token[:, None].to(words.dtype))


def word_predictor(width: int) -> nn.Sequential:
    """The part of RoBERTa's pretraining head before the word vectors. Its weights are not yet set."""
    return nn.Sequential(OrderedDict(dense=Linear(width, width), gelu=nn.GELU(), layer_norm=nn.LayerNorm(width)))
