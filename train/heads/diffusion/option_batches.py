"""Questions with their options as tensors. A batch holds questions with equally many, so none needs padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from reelqa.common.grouping import grouped
from reelqa.common.records import Question, answer_key
from reelqa.train.data.batching import bucketed, cut
from reelqa.train.heads.base import Batch, Examples
from reelqa.train.heads.language.loading import tokenize
from reelqa.train.heads.language.masked import MaskedLanguageModel
from reelqa.train.heads.vocabulary.batches import SHORT, QuestionBatches


class Pairs(NamedTuple):
    """A question's tokens, once with each option after them."""

    tokens: list[tuple[int, ...]]
    start: int  # of the option in each
    cut_short: bool


def by_number_of_options(questions: Sequence[Question]) -> dict[int, list[int]]:
    """The questions' places."""
    groups = grouped((len(question.options), place) for place, question in enumerate(questions))
    return dict(sorted(groups.items()))


def with_each_option(questions: Sequence[Question], language: MaskedLanguageModel, most: int) -> list[Pairs]:
    """Question and option may each have `most` tokens, as far as the model has positions."""
    tokenizer, room = language.tokenizer, min(2 * most, language.positions - 2)
    texts = list({answer_key(option) for question in questions for option in question.options})
    encoded = dict(zip(texts, tokenize(tokenizer, [f" {text}" for text in texts]), strict=True))
    pairs = []
    for question, asked in zip(
        questions, tokenize(tokenizer, [f"{q.text.lower().rstrip(' .?')}?" for q in questions]), strict=True
    ):
        options = [encoded[answer_key(option)] or [tokenizer.mask_token_id] for option in question.options]
        longest = max(map(len, options))
        kept = asked[: max(room - longest, room // 2)]
        opening = (tokenizer.cls_token_id, *kept)
        tokens = [(*opening, *option[: room - len(kept)], tokenizer.sep_token_id) for option in options]
        pairs.append(Pairs(tokens, len(opening), len(asked) + longest > room))
    return pairs


@dataclass(frozen=True)
class OptionBatches(Examples):
    questions: QuestionBatches  # the same questions without their options
    pairs: Sequence[Pairs]
    is_stored: bool  # whether the language model holds its frozen layers' output for the pairs

    @property
    def _lengths(self) -> list[int]:
        return [max(map(len, pairs.tokens)) for pairs in self.pairs]

    def steps(self, random: np.random.Generator) -> list[list[int]]:
        return bucketed(self._lengths, self.questions.config.batch_size, random, pool=self.questions.pool)

    def in_order(self, size: int) -> list[list[int]]:
        texts = len(self.pairs[0].tokens) + 1
        return cut(range(len(self.pairs)), self._lengths, lambda n, long: n * texts * max(long, SHORT) <= size * SHORT)

    def shortened(self) -> list[bool]:
        return [lost or pairs.cut_short for lost, pairs in zip(self.questions.shortened(), self.pairs, strict=True)]

    def batch(self, items: Sequence[int]) -> Batch:
        """The questions' batch and, under "options/", the ids, mask and the option's own places [B * K, L]."""
        chosen = [self.pairs[item] for item in items]
        texts = self.questions.text_batch([tokens for pairs in chosen for tokens in pairs.tokens], self.is_stored)
        starts = torch.tensor([pairs.start for pairs in chosen for _ in pairs.tokens])
        places = torch.arange(texts["mask"].shape[1])
        texts["own"] = (places >= starts[:, None]) & (places < texts["mask"].sum(1, keepdim=True) - 1)
        return self.questions.batch(items) | {f"options/{name}": tensor for name, tensor in texts.items()}


@dataclass(frozen=True)
class Mixed(Examples):
    """Each step is one of some part's. An item is the part's number, and its own."""

    parts: Sequence[Examples]

    def steps(self, random: np.random.Generator) -> list[list[tuple[int, int]]]:
        steps = [[(n, item) for item in step] for n, part in enumerate(self.parts) for step in part.steps(random)]
        return [steps[index] for index in random.permutation(len(steps))]

    def batch(self, items: Sequence[tuple[int, int]]) -> Batch:
        return self.parts[items[0][0]].batch([item for _, item in items])
