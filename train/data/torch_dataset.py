"""The cache as a torch Dataset, for other people's training code."""

from pathlib import Path
from typing import Any

import torch

from reelqa.cache import FeatureCache
from reelqa.common.errors import ReelError

from .corpus import Corpus


class QuestionDataset(torch.utils.data.Dataset[dict[str, Any]]):
    """A split's questions: `id`, `video`, `question`, `answer` (empty if unknown) and fp32 `features` [rows, dim].

    `options` and `other_answers` are each one text with a line for each, so that any numbers of them can be batched.
    It holds no open file, so it works in spawned and forked workers. `rows` spreads that many rows over each video,
    which lets features of uneven length be stacked. `mask` [rows] is false for the zeros that a video without any,
    such as a clip with no boxes, then gets.
    """

    def __init__(
        self,
        dataset: str | None = None,
        split: str = "train",
        features: str = "clip",
        *,
        cache: FeatureCache | Path | str | None = None,
        rows: int | None = None,
        skip_missing: bool = False,
    ) -> None:
        if rows is not None and rows < 1:
            raise ReelError(f"rows={rows}: it must be at least 1")
        store = FeatureCache(cache)
        manifest = store.manifest(dataset)
        corpus = Corpus(store, manifest, manifest.dataset(), [features])
        if not skip_missing:
            corpus.require_features(corpus.dataset.split(split))
        self.questions = list(filter(corpus.has_features, corpus.dataset.split(split)))
        self._videos, self._kind, self._rows = corpus.videos, corpus.features[0].spec.kind, rows

    def __len__(self) -> int:
        return len(self.questions)

    def __getitem__(self, index: int) -> dict[str, Any]:
        question = self.questions[index]
        where = self._kind, question.clip_ids
        values = self._videos.fixed(*where, self._rows) if self._rows else self._videos.values(*where)
        return {
            "id": question.id,
            "video": question.video,
            "question": question.text,
            "answer": question.answer or "",
            "options": "\n".join(question.options),
            "other_answers": "\n".join(question.other_answers),
            "features": torch.tensor(values, dtype=torch.float32),
            "mask": torch.full((len(values),), self._videos.count(*where) > 0),
        }
