"""What the training loop, evaluation and `ask` need from a head."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from reelqa.cache import FeatureSpec
from reelqa.common.device import DTYPES, has_bf16
from reelqa.common.records import Dataset, Question
from reelqa.train.data.videos import Videos

from .config import LoopConfig

Batch = dict[str, Tensor]


class Candidate(NamedTuple):
    answer: str
    probability: float


@dataclass(frozen=True)
class Prediction:
    candidates: list[Candidate]  # the likeliest first
    variants: dict[str, str] = field(default_factory=dict)  # the answers of the head's other estimates
    shortened: bool = False  # whether the input was cut to fit

    @property
    def answer(self) -> str:
        return self.candidates[0].answer


class Examples(Protocol):
    """Training questions, encoded once."""

    def plan(self, random: np.random.Generator) -> Sequence[Sequence[Any]]:
        """One epoch: a list of steps, each a list of items of similar length."""

    def batch(self, items: Sequence[Any]) -> Batch:
        """Some of a step's items, as CPU tensors."""

    def passes(self, items: Sequence[Any]) -> Sequence[Sequence[Any]]:
        """A step's items in parts that fit in memory, one after another."""

    def weight(self, items: Sequence[Any]) -> int:
        """How many terms the items add to the summed loss."""


class Head(nn.Module, ABC):
    recipes: ClassVar[Mapping[str, LoopConfig]]
    config: Any
    backbone: nn.Module  # the pretrained language model

    @classmethod
    @abstractmethod
    def plan(
        cls, config: Any, dataset: Dataset, cached: Sequence[str], asked: Sequence[str], given: Collection[str] = ()
    ) -> tuple[Any, list[str]]:
        """Settle what depends on the data set. Returns the settings, and the kinds of feature to read.

        `given` names the user's own settings. Here, in `sized` and in `create`, those are kept or refused.
        """

    @classmethod
    def sized(cls, config: Any, questions: Sequence[Question], videos: Videos, given: Collection[str] = ()) -> Any:
        """Settle what depends on the training questions and their features. A resumed run skips this and `plan`."""
        return config

    @classmethod
    @abstractmethod
    def create(
        cls,
        config: Any,
        questions: Sequence[Question],
        videos: Videos,
        device: torch.device,
        given: Collection[str] = (),
    ) -> Self:
        """A new head on its pretrained backbone, sized for the training questions."""

    @classmethod
    @abstractmethod
    def restore(cls, config: Any, folder: Path, specs: Mapping[str, FeatureSpec]) -> Self:
        """The architecture that `save` described, ready for its weights."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write all but the weights: tokenizer, architecture, vocabulary."""

    @abstractmethod
    def examples(self, questions: Sequence[Question], videos: Videos) -> Examples: ...

    @abstractmethod
    def forward(self, batch: Batch) -> Tensor:
        """The loss, summed over the batch. It never waits for the GPU, so that it can be captured in a graph."""

    @abstractmethod
    def predict(
        self, questions: Sequence[Question], videos: Videos, decoding: str | None = None, candidates: Sequence[str] = ()
    ) -> list[Prediction]:
        """Answer without looking at `Question.answer`. An answer does not depend on the other questions."""

    @staticmethod
    @abstractmethod
    def merit(prediction: str, answer: str) -> float:
        """From 0 to 1: what the best epoch is chosen by."""

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def compute_dtype(self) -> torch.dtype:
        if self.config.precision != "auto":
            return DTYPES[self.config.precision]
        if has_bf16(self.device):
            return torch.bfloat16
        tensor_cores = self.device.type == "cuda" and torch.cuda.get_device_capability(self.device) >= (7, 0)
        return torch.float16 if tensor_cores else torch.float32

    @contextmanager
    def mixed_precision(self, keep_casts: bool = False) -> Iterator[None]:
        dtype = self.compute_dtype
        # cuDNN's attention is left out: it plans anew for every shape, and is slow at a question's length.
        kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
        with torch.autocast(self.device.type, dtype, dtype != torch.float32, keep_casts), sdpa_kernel(kernels):
            yield

    @contextmanager
    def answering(self) -> Iterator[None]:
        self.eval()
        with torch.no_grad(), self.mixed_precision(keep_casts=True):
            yield

    def upload(self, batch: Batch) -> Batch:
        if self.device.type == "cpu":
            return batch
        return {name: tensor.pin_memory().to(self.device, non_blocking=True) for name, tensor in batch.items()}


def how_many_fit(gpu: torch.device, size: int, wanted: int) -> int:
    """How many things of `size` bytes the GPU's free memory takes: from 1 to `wanted`."""
    if torch.cuda.mem_get_info(gpu)[0] < size * wanted:
        torch.cuda.empty_cache()  # what PyTorch keeps for reuse does not count as free
    return max(min(torch.cuda.mem_get_info(gpu)[0] // size, wanted), 1)
