"""What the diffusion head needs of a recipe's network. B is the batch, L the tokens, D the width."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence

from torch import Tensor, nn

from reelqa.common.records import Question
from reelqa.train.heads.base import Batch
from reelqa.train.heads.language.masked import MaskedLanguageModel

from .denoiser import Condition, Denoiser

Sample = Callable[[], Iterable[tuple[Tensor, Batch]]]  # batches of training questions, each after its words


class ConditionNetwork(nn.Module, ABC):
    width: int  # of its condition's tokens

    @abstractmethod
    def forward(self, words: Tensor, batch: Batch) -> Condition:
        """words: [B, L, D]."""

    @abstractmethod
    def make_denoiser(self) -> Denoiser: ...

    def fit(
        self, sample: Sample, questions: Sequence[Question], counts: Mapping[str, int], language: MaskedLanguageModel
    ) -> None:
        """Set any statistics. `questions` are all of training's, and `counts` is the vocabulary."""

    def reset_attention(self) -> None:
        """Forget which frames questions have chosen, by content or by position."""

    def question_columns(self, questions: Sequence[Question], answers: Sequence[str]) -> dict[str, Tensor]:
        """As a `VocabularyHead`'s."""
        return {}

    def training_columns(self, questions: Sequence[Question], answers: Sequence[str]) -> dict[str, Tensor]:
        """Entries for `side_loss`, from all the open-ended training questions."""
        return {}

    def side_loss(self, batch: Batch) -> Tensor | float:
        """Of any task that it learns beside answering, summed over the batch."""
        return 0.0

    def option_columns(self, questions: Sequence[Question]) -> dict[str, Tensor]:
        """Further entries of a batch of questions that have equally many options, with a row for each question."""
        return {}

    def new_answers(self, answers: Sequence[str], language: MaskedLanguageModel) -> Batch | None:
        """As a `VocabularyHead`'s."""
        return None
