"""Scoring answers through RoBERTa's own word vectors. B is the batch, A the answers, D the width, W RoBERTa's."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from reelqa.train.heads.base import Batch
from reelqa.train.heads.language.masked import MaskedLanguageModel
from reelqa.train.heads.language.roberta import word_predictor
from reelqa.train.heads.layers import Standardise, silent_linear

if TYPE_CHECKING:
    from .grounded_config import GroundedConfig

# Adam moves all weights about alike, so these set how fast the two learned terms grow.
WORD_PACE, GATE_PACE = 0.5, 0.06


class WordTerms(nn.Module):
    """A batch with `of_answers` in it is scored against those, and any other against the vocabulary."""

    vectors: Tensor  # [A, W]
    is_one_token: Tensor  # [A]: only such an answer can fill the blank
    usual_prediction: Tensor  # [W]

    def __init__(self, config: GroundedConfig, words: int, answers: int) -> None:
        super().__init__()
        self.register_buffer("vectors", torch.zeros(answers, words))
        self.register_buffer("is_one_token", torch.zeros(answers))
        self.register_buffer("usual_prediction", torch.zeros(words))
        self.predictor = word_predictor(words).requires_grad_(False)
        self.standardise = Standardise(words)
        self.to_word, self.gate = silent_linear(config.width, words), silent_linear(config.width, 1)
        self.gate_start = config.language_prior

    @staticmethod
    def of_answers(answers: Sequence[str], language: MaskedLanguageModel) -> Batch:
        vectors, is_one_token = language.word_vectors(answers)
        return {"answers/vectors": vectors, "answers/is_one_token": is_one_token}

    def fit(self, blanks: Tensor, answers: Sequence[str], language: MaskedLanguageModel) -> None:
        """blanks: [n, W]. With a run's language model, the predictor comes from that run afterwards."""
        self.vectors[:], self.is_one_token[:] = language.word_vectors(answers)
        self.standardise.fit(self.vectors)
        if weights := language.predictor_weights:
            self.predictor.load_state_dict(weights)
            self.usual_prediction.copy_(self.predictor(blanks.float()).mean(0))

    def learned(self, state: Tensor, batch: Batch) -> Tensor:
        """[B, D] to [B, A]: answers with like vectors share what is learned."""
        vectors = self.standardise(batch.get("answers/vectors", self.vectors))
        return WORD_PACE / math.sqrt(vectors.shape[-1]) * self.to_word(state) @ vectors.T

    def predicted(self, state: Tensor, blank: Tensor, batch: Batch) -> Tensor:
        """[B, A]: how much likelier RoBERTa finds each answer in this blank [B, W] than in the training questions'."""
        vectors = batch.get("answers/vectors", self.vectors)
        logits = (self.predictor(blank) - self.usual_prediction) @ vectors.T
        weight = self.gate_start + GATE_PACE * self.gate(state)
        return weight * logits * batch.get("answers/is_one_token", self.is_one_token)
