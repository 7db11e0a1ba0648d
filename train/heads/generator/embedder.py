"""Words and feature rows as one sequence of vectors. B is the batch, L the positions, D the width."""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reelqa.train.heads.base import Batch, features_of
from reelqa.train.heads.layers import Standardise

ROW_SIZE, SEGMENT_SIZE = 0.1, 0.02  # the deviations that they start at, beside words of GPT-2's size
GPT2_WORD_SIZE = 0.14


class InputEmbedder(nn.Module):
    """Section 3.2: a word or a projected row, plus its segment. The language model adds the position."""

    def __init__(self, width: int, dims: Mapping[str, int], segments: int) -> None:
        super().__init__()
        # A table of their own: as rows of the word table, segments could be generated.
        self.segments = nn.Embedding(segments, width)
        nn.init.normal_(self.segments.weight, std=SEGMENT_SIZE)
        self.standardise = nn.ModuleDict({kind: Standardise(dim) for kind, dim in dims.items()})
        self.project = nn.ModuleDict({kind: nn.Linear(dim, width) for kind, dim in dims.items()})
        for kind, dim in dims.items():
            nn.init.normal_(self.project[kind].get_parameter("weight"), std=ROW_SIZE / dim**0.5)

    @torch.no_grad()
    def match(self, words: Tensor) -> None:
        """Start at a size that suits these word vectors, to the nearest power of two: families differ a hundredfold."""
        factor = 2.0 ** round(math.log2(float(words.std()) / GPT2_WORD_SIZE))
        for weight in self.parameters():
            weight.mul_(factor)

    def forward(self, words: Tensor, batch: Batch, dropout: float) -> Tensor:
        """words: [B, L, D], whatever stands at the places of feature rows."""
        flat = F.pad(words.flatten(0, 1), (0, 0, 0, 1))  # the extra place takes the padding rows
        for kind, rows in features_of(batch).items():
            projected = self.project[kind](F.dropout(self.standardise[kind](rows), dropout, self.training))
            flat = flat.index_put((batch[f"places/{kind}"],), projected.to(flat.dtype))
        return flat[:-1].view_as(words) + self.segments(batch["segments"])
