"""What the training loop, evaluation and `ask` need from a head."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from reelqa.cache import FeatureSpec
from reelqa.common.device import DTYPES, has_bf16
from reelqa.common.errors import ReelError
from reelqa.common.records import Dataset, Question, is_correct
from reelqa.train.data.videos import Videos

from .config import LoopConfig
from .cpu_kernels import cpu_kernels

Batch = dict[str, Tensor]
FEATURES = "features/"  # in a batch, before a kind's name
LEAST_PROBABILITY, ROUNDING = 1e-30, 1e-5


def features_of(batch: Batch) -> dict[str, Tensor]:
    """A batch's rows, by kind."""
    return {name.removeprefix(FEATURES): rows for name, rows in batch.items() if name.startswith(FEATURES)}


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


class Trace(NamedTuple):
    """How one answer came about (the DiffAns paper's Figure 6)."""

    answers: list[str]  # the likeliest at the end
    probabilities: list[list[float]]  # [step][answer]; step 0 is the random start


@dataclass(frozen=True)
class TrainingStart:
    """What a new head is made for."""

    questions: Sequence[Question]
    videos: Videos
    device: torch.device
    given: Collection[str] = ()  # the names of the user's own settings, which are kept or refused
    resumed: Path | None = None  # the folder that `save` wrote to, if the run has begun before


class Examples(ABC):
    """Training questions, encoded once."""

    @abstractmethod
    def steps(self, random: np.random.Generator) -> Sequence[Sequence[Any]]:
        """One epoch: a list of steps, each a list of items."""

    @abstractmethod
    def batch(self, items: Sequence[Any]) -> Batch:
        """Some of a step's items, as CPU tensors."""

    def passes(self, items: Sequence[Any]) -> Sequence[Sequence[Any]]:
        """A step's items in parts that fit in memory, one after another."""
        return [items]

    def weight(self, items: Sequence[Any]) -> int:
        """How many terms the items add to the summed loss."""
        return len(items)


class Head(nn.Module, ABC):
    """A head declares what it has. Nothing outside it asks which head it is."""

    recipes: ClassVar[Mapping[str, LoopConfig]]  # by name; "default" is one
    decodings: ClassVar[tuple[str, ...]] = ()  # the ways in which it can answer, the default first
    learns_options: ClassVar[bool] = False  # whether it can train on questions that have options
    config: Any
    backbone: nn.Module  # the pretrained language model, which trains at `backbone_rate`
    vocabulary: Sequence[str] | None = None  # the answers that it chooses from; None if it writes its own
    side_inputs: Sequence[str] = ()  # which of SIDE_INPUTS it reads
    explains = False  # whether it has steps for `explain`
    can_capture = False  # whether `forward` never waits for the GPU, so that it can be replayed as a CUDA graph
    reads_options = False  # whether `predict` heeds `Question.options`; if not, it gets them as `candidates`
    has_idle_weights = False  # whether a batch may leave some of its weights without a gradient

    @classmethod
    def choose_inputs(
        cls, config: Any, dataset: Dataset, cached: Sequence[FeatureSpec], asked: Sequence[str], given: Collection[str]
    ) -> tuple[Any, list[str]]:
        """The settings, and the kinds of feature to read. `asked` are the kinds that the user named.

        As it stands, it reads those, or else one kind that has a row for each frame or window.
        """
        if of_people := [spec.kind for spec in cached if spec.per_person and spec.kind in asked]:
            raise ReelError(f"this head reads features of whole frames; {of_people[0]} are for --head gpt2")
        if asked:
            return config, sorted(asked)
        held = sorted({spec.kind for spec in cached if not spec.per_person}) or ["clip"]
        for usual in ("clip", "i3d"):
            if usual in held:
                return config, [usual]
        if len(held) > 1:
            raise ReelError(f"{dataset.name} has {' and '.join(held)} features: choose with --features")
        return config, held

    @classmethod
    def sized(cls, config: Any, questions: Sequence[Question], videos: Videos, given: Collection[str] = ()) -> Any:
        """Settle what depends on the training questions and their features. A resumed run has done both of these."""
        return config.with_rows({kind: max(videos.lengths(kind, questions)) for kind in videos.frame_kinds})

    @classmethod
    @abstractmethod
    def create(cls, config: Any, start: TrainingStart) -> Self:
        """A new head on its pretrained backbone, on the device."""

    @classmethod
    @abstractmethod
    def restore(cls, config: Any, folder: Path, specs: Mapping[str, FeatureSpec]) -> Self:
        """The architecture that `save` described, ready for its weights."""

    @classmethod
    def continued(cls, config: Any, start: TrainingStart, earlier: Self) -> Self:
        """A head that begins where a trained one stands, on the device. As it stands, it is that one."""
        earlier.config = config
        return earlier.to(start.device)

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write all but the weights: tokenizer, architecture, vocabulary."""

    @abstractmethod
    def examples(self, questions: Sequence[Question], videos: Videos) -> Examples: ...

    @abstractmethod
    def forward(self, batch: Batch) -> Tensor:
        """The loss, summed over the batch."""

    @abstractmethod
    def predict(
        self, questions: Sequence[Question], videos: Videos, decoding: str | None = None, candidates: Sequence[str] = ()
    ) -> list[Prediction]:
        """Answer without looking at `Question.answer`. An answer does not depend on the other questions."""

    def note_frozen(self, digest: str) -> None:
        """The hash of a stored run's frozen weights. Runs that share it can share what those compute."""

    def expect(self, questions: Sequence[Question], candidates: Collection[str]) -> None:
        """These will come to `predict` a few at a time, so what is kept for each text can be made in batches now.

        It may refuse candidates that `predict` would.
        """

    def explain(self, question: Question, videos: Videos, candidates: Sequence[str] = ()) -> Trace:
        raise NotImplementedError

    def log_odds(
        self, questions: Sequence[Question], videos: Videos, answer: str, candidates: Sequence[str] = ()
    ) -> list[float]:
        """Of one answer to each question. As it stands, it goes by what `predict` lists, and is NaN for any other."""
        odds = []
        for prediction in self.predict(questions, videos, None, candidates or self.vocabulary or ()):
            if not any(is_correct(text, answer) for text, _ in prediction.candidates):
                odds.append(math.nan)
                continue
            own = sum(p for text, p in prediction.candidates if is_correct(text, answer))
            others = sum(p for text, p in prediction.candidates if not is_correct(text, answer))
            lists_all = own + others > 1 - ROUNDING  # near certainty, 1 - own would be mere rounding
            against = others if lists_all else 1 - own
            odds.append(math.log(max(own, LEAST_PROBABILITY) / max(against, LEAST_PROBABILITY)))
        return odds

    @staticmethod
    def answer_score(prediction: str, answer: str) -> float:
        """From 0 to 1: what the best epoch is chosen by."""
        return float(is_correct(prediction, answer))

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
        autocast = torch.autocast(self.device.type, dtype, dtype != torch.float32, keep_casts)
        with autocast, sdpa_kernel(kernels), cpu_kernels() if self.device.type == "cpu" else nullcontext():
            yield

    @contextmanager
    def answering(self) -> Iterator[None]:
        self.eval()
        with torch.no_grad(), self.mixed_precision(keep_casts=True):
            yield

    @contextmanager
    def in_fp32(self) -> Iterator[None]:
        usual = self.config
        self.config = replace(usual, precision="fp32")
        try:
            yield
        finally:
            self.config = usual

    def upload(self, batch: Batch) -> Batch:
        if self.device.type == "cpu":
            return batch
        return {name: tensor.pin_memory().to(self.device, non_blocking=True) for name, tensor in batch.items()}


def how_many_fit(gpu: torch.device, size: int, wanted: int, reserved: int = 0) -> int:
    """How many things of `size` bytes the GPU's free memory takes beside `reserved` bytes: from 1 to `wanted`."""
    if torch.cuda.mem_get_info(gpu)[0] - reserved < size * wanted:
        torch.cuda.empty_cache()  # what PyTorch keeps for reuse does not count as free
    return max(min((torch.cuda.mem_get_info(gpu)[0] - reserved) // size, wanted), 1)
