"""The text tower of the CLIP model that made a feature set: frozen, and run once per distinct text."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from ...cache import FeatureSpec
from ...common.hub import find_clip
from ...common.progress import progress
from ..batching import cut


def has_text_tower(spec: FeatureSpec | None) -> bool:
    """Imported features may not say which model made them."""
    return spec is not None and "weights" in spec.settings


class ClipText:
    def __init__(self, spec: FeatureSpec) -> None:
        self.spec = spec
        self._known: dict[str, Tensor] = {}

    @cached_property
    def _tower(self) -> tuple[Any, Any]:
        import open_clip
        from open_clip.model import _build_text_tower, convert_to_custom_text_state_dict

        files = find_clip(self.spec.origin, self.spec.settings["weights"])
        config = files.config["model_cfg"]
        with torch.random.fork_rng([]):  # loading must not shift a training run's random numbers
            tower = _build_text_tower(config["embed_dim"], config["text_cfg"], config.get("quick_gelu", False))
        if files.weights.suffix == ".safetensors":
            with safe_open(files.weights, "pt") as file:
                weights = {name: file.get_tensor(name) for name in list(file.keys()) if not name.startswith("visual.")}
        else:
            weights = torch.load(files.weights, "cpu", weights_only=True, mmap=True)
        weights = convert_to_custom_text_state_dict(weights)
        tower.load_state_dict({name: weights[f"text.{name}"] for name in tower.state_dict()})
        return tower.eval().requires_grad_(False), open_clip.get_tokenizer(f"local-dir:{files.weights.parent}")

    @torch.no_grad()
    def __call__(self, texts: Sequence[str], device: torch.device) -> Tensor:
        """[texts, dim] on the CPU, of unit length."""
        if new := [text for text in dict.fromkeys(texts) if text not in self._known]:
            tower, tokenizer = self._tower
            tower.to(device)
            tokens = tokenizer(new)
            # A causal tower that pools at the end token never sees the padding, which is most of its 77 positions.
            causal = getattr(tower, "attn_mask", None) is not None and tower.cls_emb is None
            ends = tokens.argmax(1) + 1 if causal and tower.pool_type == "argmax" else None
            lengths = [tokens.shape[1]] * len(new) if ends is None else ends.tolist()
            with progress("CLIP text", len(new), "texts") as advance:
                for items in cut(range(len(new)), lengths, lambda count, longest: count * longest <= 4096):
                    vectors = tower(tokens[items, : lengths[items[-1]]].to(device)).float()
                    vectors = torch.nn.functional.normalize(vectors).cpu()
                    self._known.update(zip((new[item] for item in items), vectors, strict=True))
                    advance(len(items))
        return torch.stack([self._known[text] for text in texts])
