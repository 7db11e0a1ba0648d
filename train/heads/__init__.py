"""The heads, by name."""

from .base import Head
from .diffusion.head import ClassifierHead, DiffusionHead
from .generator.head import GeneratorHead

HEADS: dict[str, type[Head]] = {"diffusion": DiffusionHead, "classifier": ClassifierHead, "gpt2": GeneratorHead}
