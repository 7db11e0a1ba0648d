"""The heads by name, and what a new one is built from."""

from reelqa.common.plugins import Registry
from reelqa.common.settings import fraction, positive

from .base import Batch, Candidate, Examples, Head, Prediction, TrainingStart, features_of
from .config import LoopConfig
from .diffusion.head import ClassifierHead, DiffusionHead
from .generator.head import GeneratorHead
from .layers import Standardise, masked_mean
from .vocabulary.config import VocabularyConfig
from .vocabulary.head import VocabularyHead

__all__ = [
    "HEADS",
    "Batch",
    "Candidate",
    "Examples",
    "Head",
    "LoopConfig",
    "Prediction",
    "Standardise",
    "TrainingStart",
    "VocabularyConfig",
    "VocabularyHead",
    "features_of",
    "fraction",
    "masked_mean",
    "positive",
]

HEADS: Registry[Head] = Registry(
    "head", "reelqa.heads", Head, {"diffusion": DiffusionHead, "classifier": ClassifierHead, "gpt2": GeneratorHead}
)
