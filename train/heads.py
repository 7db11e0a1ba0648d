"""The heads, by name."""

from .diffusion.head import ClassifierHead, DiffusionHead
from .generator.head import GeneratorHead
from .head import Head

HEADS: dict[str, type[Head]] = {"diffusion": DiffusionHead, "classifier": ClassifierHead, "gpt2": GeneratorHead}
