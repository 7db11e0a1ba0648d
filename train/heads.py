"""The heads, by name."""

from .diffusion_head import ClassifierHead, DiffusionHead
from .generator_head import GeneratorHead
from .head import Head

HEADS: dict[str, type[Head]] = {"diffusion": DiffusionHead, "classifier": ClassifierHead, "gpt2": GeneratorHead}
