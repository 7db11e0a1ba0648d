"""GPT-2 over words and feature rows. B is the batch, L the positions, D the width."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reelqa.train.heads.base import Batch
from reelqa.train.heads.layers import Standardise

from .story import Segment

EMBEDDING_SCALE = 0.1  # about that of GPT-2's words


class InputEmbedder(nn.Module):
    """Section 3.2: a word or a projected row, plus its segment. GPT-2 adds the position."""

    def __init__(self, width: int, dims: Mapping[str, int]) -> None:
        super().__init__()
        # A table of their own: as rows of the word table, segments could be generated.
        self.segments = nn.Embedding(len(Segment), width)
        nn.init.normal_(self.segments.weight, std=0.02)
        self.standardise = nn.ModuleDict({kind: Standardise(dim) for kind, dim in dims.items()})
        self.project = nn.ModuleDict({kind: nn.Linear(dim, width) for kind, dim in dims.items()})
        for kind, dim in dims.items():
            nn.init.normal_(self.project[kind].get_parameter("weight"), std=EMBEDDING_SCALE / dim**0.5)

    def forward(self, words: Tensor, batch: Batch, dropout: float) -> Tensor:
        """words: [B, L, D], whatever stands at the places of feature rows."""
        flat = F.pad(words.flatten(0, 1), (0, 0, 0, 1))  # the extra place takes the padding rows
        for kind, project in self.project.items():
            rows = project(F.dropout(self.standardise[kind](batch[kind]), dropout, self.training))
            flat = flat.index_put((batch[f"{kind}_places"],), rows.to(flat.dtype))
        return flat[:-1].view_as(words) + self.segments(batch["segments"])


def visibility(owners: Tensor) -> Tensor:
    """[B, L] to [B, L, L]: a position sees what came before it in the context and in its own question."""
    keys = owners[:, None]
    return ((keys == 0) | (keys == owners[..., None])).tril()


def run_gpt2(model: Any, embedded: Tensor, positions: Tensor, visible: Tensor, cache: Any = None) -> Tensor:
    """[B, L, D] to [B, L, D]."""
    if embedded.is_cuda and torch.is_autocast_enabled("cuda"):
        # As a bias in the compute type, the mask is converted once and not in every layer.
        visible = torch.where(visible, 0.0, -torch.inf).to(torch.get_autocast_dtype("cuda"))
    hidden = model.drop(embedded + model.wpe(positions))
    for block in model.h:
        hidden = block(hidden, cache, attention_mask=visible[:, None])
    return model.ln_f(hidden)


def log_probabilities(model: Any, hidden: Tensor) -> Tensor:
    """[..., D] to [..., vocabulary]. Only the answer's positions come here: the logits are GPT-2's largest tensor."""
    table = model.wte.weight
    if hidden.is_cuda:  # 50,257 columns would miss the tensor cores' alignment
        return F.linear(hidden, F.pad(table, (0, 0, 0, -len(table) % 64)))[..., : len(table)].float().log_softmax(-1)
    return F.linear(hidden, table).float().log_softmax(-1)
