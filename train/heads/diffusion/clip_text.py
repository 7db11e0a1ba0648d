"""The text tower of the CLIP model that made a feature set: frozen, and run once per distinct text."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from reelqa.cache import FeatureSpec
from reelqa.common.progress import progress
from reelqa.train.data.batching import cut
from reelqa.train.heads.cpu_kernels import cpu_kernels
from reelqa.train.heads.reuse import reused

BATCH_TOKENS = 4096


def has_text_tower(spec: FeatureSpec | None) -> bool:
    """Imported features may not say which model made them."""
    return spec is not None and "weights" in spec.settings


class ClipText:
    def __init__(self, spec: FeatureSpec) -> None:
        self.spec = spec
        self._known: dict[str, Tensor] = {}

    @cached_property
    def _encoder(self) -> Any:
        from .text_encoder import TextEncoder  # open_clip takes seconds to import, and most answers do not need it

        return TextEncoder(self.spec)

    def __call__(self, texts: Sequence[str], device: torch.device) -> Tensor:
        """[texts, dim] on the CPU, of unit length. They are fp32's wherever they are asked for."""
        if new := tuple(text for text in dict.fromkeys(texts) if text not in self._known):
            vectors = reused((self.spec.id, device, new), lambda: self._encode(new, device))
            self._known.update(zip(new, vectors, strict=True))
        return torch.stack([self._known[text] for text in texts])

    @torch.no_grad()
    def _encode(self, texts: Sequence[str], device: torch.device) -> list[Tensor]:
        model = self._encoder.model.to(device)
        tokens = self._encoder.tokenizer(list(texts))
        lengths, encoded = self._encoder.lengths(tokens), dict[int, Tensor]()
        with (
            torch.autocast(device.type, enabled=False),
            cpu_kernels(),
            progress("CLIP text", len(texts), "texts") as advance,
        ):
            for items in cut(range(len(texts)), lengths, lambda count, longest: count * longest <= BATCH_TOKENS):
                vectors = model.encode_text(tokens[items, : lengths[items[-1]]].to(device), normalize=True).cpu()
                encoded.update(zip(items, vectors, strict=True))
                advance(len(items))
        return [encoded[item] for item in range(len(texts))]
