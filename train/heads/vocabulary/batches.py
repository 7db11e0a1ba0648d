"""Questions and their videos as tensors, for the heads that choose from a vocabulary."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from reelqa.common.records import Question
from reelqa.train.data.batching import POOL, bucketed, cut, padded
from reelqa.train.data.videos import Videos
from reelqa.train.heads.base import Batch
from reelqa.train.heads.language.masked import Roberta

SHORT = 48  # tokens; longer questions are answered fewer at a time


@dataclass(frozen=True, kw_only=True)
class QuestionBatches:
    questions: Sequence[Question]
    tokens: Sequence[tuple[int, ...]]
    cut_short: Sequence[bool]  # whether each question lost tokens
    columns: Mapping[str, Tensor]  # anything else that has a row per question
    videos: Videos
    rows: Mapping[str, int]  # read of each kind of feature
    blind: bool
    batch_size: int
    mixed: bool  # in length; else batch norm would take away what questions of one length have in common
    pad: int
    gpu: bool
    stored: Roberta | None  # where it holds its frozen layers' output for these questions

    def plan(self, random: np.random.Generator) -> list[list[int]]:
        return bucketed([len(ids) for ids in self.tokens], self.batch_size, random, pool=1 if self.mixed else POOL)

    def in_order(self, size: int) -> list[list[int]]:
        """All questions, the shortest first."""
        lengths = [len(ids) for ids in self.tokens]
        return cut(range(len(lengths)), lengths, lambda count, longest: count * max(longest, SHORT) <= size * SHORT)

    def shortened(self) -> list[bool]:
        """Whether each question lost tokens, or its video rows."""
        thinned = {
            clip_ids
            for clip_ids in {question.clip_ids for question in self.questions}
            for kind, rows in self.rows.items()
            if not self.blind and self.videos.count(kind, clip_ids) > rows
        }
        return [lost or q.clip_ids in thinned for q, lost in zip(self.questions, self.cut_short, strict=True)]

    def passes(self, items: Sequence[int]) -> list[Sequence[int]]:
        return [items]

    def weight(self, items: Sequence[int]) -> int:
        return len(items)

    def batch(self, items: Sequence[int]) -> Batch:
        """Features are read from the mapped shards for each batch, so the cache may be larger than memory."""
        tokens = [self.tokens[item] for item in items]
        longest = max(map(len, tokens))
        ids = torch.from_numpy(padded(tokens, self.pad, longest + longest % 2 * self.gpu))  # half as many graphs
        batch = {"ids": ids, "mask": ids != self.pad}
        if self.stored:
            batch["lower"] = self.stored.stored(tokens)
        for kind, spec in self.videos.specs.items():
            count = self.rows[kind]
            batch[kind] = torch.empty(len(items), count, spec.dim, dtype=torch.float16, pin_memory=self.gpu)
            for rows, item in zip(batch[kind].numpy(), items, strict=True):
                rows[:] = 0 if self.blind else self.videos.fixed(kind, self.questions[item].clip_ids, count)
        index = torch.tensor(items)
        return batch | {name: column[index] for name, column in self.columns.items()}
