"""Questions and their videos as tensors, for the heads that choose from a vocabulary."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from reelqa.common.records import Question
from reelqa.train.data.batching import POOL, bucketed, cut
from reelqa.train.data.videos import Videos
from reelqa.train.heads.base import FEATURES, Batch, Examples
from reelqa.train.heads.language.masked import MaskedLanguageModel

from .config import VocabularyConfig

SHORT = 48  # tokens; longer questions are answered fewer at a time


@dataclass(frozen=True, kw_only=True)
class QuestionBatches(Examples):
    config: VocabularyConfig
    questions: Sequence[Question]
    tokens: Sequence[tuple[int, ...]]
    cut_short: Sequence[bool]  # whether each question lost tokens
    columns: Mapping[str, Tensor]  # anything else that has a row per question
    videos: Videos
    language: MaskedLanguageModel
    is_stored: bool  # whether it holds its frozen layers' output for these questions
    gpu: bool

    @property
    def pool(self) -> int:
        return 1 if self.config.mixes_lengths else POOL

    def steps(self, random: np.random.Generator) -> list[list[int]]:
        return bucketed([len(ids) for ids in self.tokens], self.config.batch_size, random, pool=self.pool)

    def in_order(self, size: int) -> list[list[int]]:
        """All questions, the shortest first."""
        lengths = [len(ids) for ids in self.tokens]
        return cut(range(len(lengths)), lengths, lambda count, longest: count * max(longest, SHORT) <= size * SHORT)

    def shortened(self) -> list[bool]:
        """Whether each question lost tokens, or its video rows."""
        read = {} if self.config.blind else self.config.rows_by_kind  # a scene's blank rows are no loss
        thinned = {
            clip_ids
            for clip_ids in {question.clip_ids for question in self.questions}
            if any(self.videos.count(kind, clip_ids) > rows for kind, rows in read.items())
        }
        return [lost or q.clip_ids in thinned for q, lost in zip(self.questions, self.cut_short, strict=True)]

    def batch(self, items: Sequence[int]) -> Batch:
        """The ids and mask [B, L], each kind's rows [B, F, dim] in fp16, and the columns."""
        batch = self.text_batch([self.tokens[item] for item in items], self.is_stored)
        for kind, count in self.config.rows_by_kind.items():
            batch[FEATURES + kind] = self._rows(kind, count, items)
        index = torch.tensor(items)
        return batch | {name: column[index] for name, column in self.columns.items()}

    def text_batch(self, tokens: Sequence[tuple[int, ...]], is_stored: bool) -> Batch:
        longest = max(map(len, tokens))
        ids, mask = self.language.padded(tokens, longest + longest % 2 if self.gpu else 0)  # half as many graphs
        return {"ids": ids, "mask": mask} | ({"lower": self.language.stored(tokens)} if is_stored else {})

    def _rows(self, kind: str, count: int, items: Sequence[int]) -> Tensor:
        """They are read from the mapped shards for each batch, so the cache may be larger than memory."""
        values = torch.empty(len(items), count, self.videos.specs[kind].dim, dtype=torch.float16, pin_memory=self.gpu)
        for rows, item in zip(values.numpy(), items, strict=True):
            rows[:] = self.videos.fixed(kind, self.questions[item].clip_ids, count)
        return values
