"""RoBERTa and its variants, with all or only its top layers fine-tuned."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from reelqa.train.data.batching import cut

from .loading import FINAL_NORMS

STORE_BYTES = 4 * 2**30
DENSE = 0.8  # the share of words among a batch's positions above which it runs whole
GROUP = 32  # questions, which come sorted by length


class Roberta(nn.Module):
    def __init__(self, model: Any, frozen_layers: int) -> None:
        """With `frozen_layers` above 0, the embeddings are frozen as well.

        A run whose configuration says `layers_only` was trained without a variant's causal mask or final norm.
        """
        super().__init__()
        model.pooler = None
        self.model = model
        self.width: int = model.config.hidden_size
        self.frozen = min(frozen_layers, len(model.encoder.layer))
        whole = not getattr(model.config, "layers_only", False)
        self._causal = whole and model.config.is_decoder
        self._final_norm = FINAL_NORMS.get(model.config.model_type) if whole else None
        self._stored: dict[tuple[int, ...], Tensor] = {}
        self._positions = 0
        for module in self._frozen_modules():
            module.requires_grad_(False)

    def _frozen_modules(self) -> list[nn.Module]:
        return [self.model.embeddings, *self.model.encoder.layer[: self.frozen]] if self.frozen else []

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self._frozen_modules():
            module.eval()  # without dropout, their output depends on the text alone and can be stored
        return self

    def _through(self, layers: Sequence[nn.Module], hidden: Tensor, mask: Tensor) -> Tensor:
        visible = mask[:, None, None]  # [B, 1, 1, L]
        if self._causal:
            visible = visible.expand(-1, -1, mask.shape[1], -1).tril()
        for layer in layers:
            hidden = layer(hidden, visible)
        return hidden

    def _run(self, layers: Sequence[nn.Module], hidden: Tensor, mask: Tensor) -> Tensor:
        """On a CPU, where padding costs as much as words do, a batch of mixed lengths runs in groups without it."""
        if hidden.is_cuda or not layers or mask.float().mean() > DENSE:
            return self._through(layers, hidden, mask)
        groups = []
        for rows, words in zip(hidden.split(GROUP), mask.split(GROUP), strict=True):
            length = int(words.sum(1).max())
            output = self._through(layers, rows[:, :length], words[:, :length])
            groups.append(F.pad(output, (0, 0, 0, hidden.shape[1] - length)))
        return torch.cat(groups)

    def lower(self, ids: Tensor, mask: Tensor) -> Tensor:
        """[B, L] to [B, L, D]: the embeddings and the frozen layers."""
        return self._run(self.model.encoder.layer[: self.frozen], self.model.embeddings(input_ids=ids), mask)

    def upper(self, hidden: Tensor, mask: Tensor) -> Tensor:
        hidden = self._run(self.model.encoder.layer[self.frozen :], hidden, mask)
        return self.model.get_submodule(self._final_norm)(hidden) if self._final_norm else hidden

    def store(self, questions: Sequence[tuple[int, ...]], advance: Callable[[int], None]) -> bool:
        """On a CPU, run the frozen layers once per distinct question, if the outputs fit. A GPU just runs them."""
        new = [ids for ids in dict.fromkeys(questions) if ids not in self._stored]
        advance(len(set(questions)) - len(new))
        size = (self._positions + sum(map(len, new))) * self.width * 4
        if not self.frozen or next(self.parameters()).is_cuda or size > STORE_BYTES:
            return False
        lengths = [len(ids) for ids in new]
        self._positions += sum(lengths)
        for items in cut(range(len(new)), lengths, lambda count, _: count <= 128):
            ids = pad_sequence([torch.tensor(new[item]) for item in items], True, self.model.config.pad_token_id)
            mask = torch.arange(ids.shape[1]) < torch.tensor([lengths[item] for item in items])[:, None]
            for item, hidden in zip(items, self.lower(ids, mask), strict=True):
                self._stored[new[item]] = hidden[: lengths[item]]
            advance(len(items))
        return True

    def stored(self, questions: Sequence[tuple[int, ...]]) -> Tensor:
        return pad_sequence([self._stored[ids] for ids in questions], True)
