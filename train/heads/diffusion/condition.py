"""What a recipe's network gives the diffusion head. B is the batch, L and M are lengths, D the width, A the answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor, nn

from reelqa.common.records import Question
from reelqa.train.heads.base import Batch

if TYPE_CHECKING:
    from .denoiser import Denoiser


class Condition(NamedTuple):
    """What a network draws from video and question, once per question."""

    tokens: Tensor  # [B, M, D]
    mask: Tensor | None  # [B, M]
    logits: Tensor  # [B, A]: the auxiliary classifier, Eq. 13
    attention: Tensor | None = None  # [B, rows]: how much each row of the video was used
    answers: Tensor | None = None  # [A, D]: the answers' embeddings, where they are tied


Sample = Callable[[], Iterable[tuple[Tensor, Batch]]]  # batches of training questions, each after its words


class ConditionNetwork(nn.Module, ABC):
    @abstractmethod
    def forward(self, words: Tensor, batch: Batch, explain: bool = False) -> Condition:
        """words: [B, L, D]. Without `explain`, the attention may be left out."""

    @abstractmethod
    def make_denoiser(self) -> "Denoiser": ...

    def fit(self, sample: Sample, counts: Mapping[str, int]) -> None:
        """Set any statistics. `counts` is the vocabulary."""

    def question_columns(self, questions: Sequence[Question], answers: Sequence[str]) -> dict[str, Tensor]:
        """As a `VocabularyHead`'s."""
        return {}

    def new_answers(self, answers: Sequence[str]) -> Batch | None:
        """As a `VocabularyHead`'s."""
        return None
