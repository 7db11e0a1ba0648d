"""The diffusion head: a language model, a recipe's condition network and, unless it is left out, a denoiser."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from reelqa.cache import FeatureSpec
from reelqa.common.records import Question
from reelqa.common.spacing import spread
from reelqa.train.data.videos import Videos
from reelqa.train.heads.base import Batch, Trace
from reelqa.train.heads.language.masked import MaskedLanguageModel
from reelqa.train.heads.noise import normal
from reelqa.train.heads.vocabulary.head import VocabularyHead

from .condition import ConditionNetwork
from .config import DiffusionConfig
from .denoiser import Condition
from .diffans import PaperConfig
from .grounded import GroundedConfig

RECIPES = {"default": GroundedConfig(), "paper": PaperConfig()}
TRACED = 8  # answers
SAMPLE = 2000  # training questions that statistics come from
SAMPLE_ROWS = 128_000  # fewer questions, where their videos have more rows than this together


class ConditionedHead(VocabularyHead):
    explains = True
    config: DiffusionConfig

    def __init__(
        self,
        config: DiffusionConfig,
        backbone: MaskedLanguageModel,
        specs: Mapping[str, FeatureSpec],
        counts: dict[str, int],
    ) -> None:
        super().__init__(config, backbone, specs, counts)
        self.network: ConditionNetwork = config.network(backbone.width, specs, len(counts))
        self.denoiser = self.network.make_denoiser() if config.denoiser else None
        self.can_capture = backbone.is_roberta

    def prepare(self, questions: Sequence[Question], videos: Videos) -> None:
        def sample() -> Iterator[tuple[Tensor, Batch]]:
            count = min(len(questions), SAMPLE, SAMPLE_ROWS // sum(self.config.rows_by_kind.values()))
            examples = self.examples([questions[index] for index in spread(len(questions), count)], videos)
            for items in examples.in_order(128):
                batch = self.upload(examples.batch(items))
                yield self.words(batch), batch

        with self.answering():
            self.network.fit(sample, dict(zip(self.vocabulary, self.counts.values(), strict=True)))

    def question_columns(self, questions: Sequence[Question], answers: Sequence[str]) -> dict[str, Tensor]:
        return self.network.question_columns(questions, answers)

    def new_answers(self, answers: Sequence[str]) -> Batch | None:
        return self.network.new_answers(answers)

    def condition(self, batch: Batch, explain: bool = False) -> Condition:
        return self.network(self.words(batch), batch, explain)

    def logits(self, batch: Batch) -> Tensor:
        return self.condition(batch).logits

    def forward(self, batch: Batch) -> Tensor:
        condition, labels = self.condition(batch), batch["labels"]
        if not self.denoiser:
            return self.cross_entropy(condition.logits, labels)
        denoising = self.denoiser.loss(condition, labels, self.cross_entropy)
        return denoising + self.config.alpha * self.cross_entropy(condition.logits, labels)  # Eq. 14 and 22

    def estimates(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        if not self.denoiser:
            return super().estimates(batch)
        condition = self.condition(batch)
        steps = self.denoiser.sample(condition, batch["seeds"])
        first = next(steps)
        [last] = deque(steps, maxlen=1) or [first]
        return last, {"classifier": condition.logits, "one_step": first}

    def explain(self, question: Question, videos: Videos, candidates: Sequence[str] = ()) -> Trace:
        choices = self.choices(candidates)
        batch = self.upload(self.asked([question], videos, choices).batch([0])) | choices.extra
        with self.answering():
            condition = self.condition(batch, explain=True)
            start = normal(batch["seeds"], 0, condition.logits.shape[1])
            later = self.denoiser.sample(condition, batch["seeds"]) if self.denoiser else [condition.logits.float()]
            steps = torch.cat([start, *later])[:, choices.columns].softmax(-1)  # [steps + 1, answers]
        best = steps[-1].topk(min(TRACED, steps.shape[1])).indices
        attention = None
        if condition.attention is not None:
            rows_of_first_kind = next(iter(self.config.rows_by_kind.values()))
            attention = _in_parts(condition.attention[0, :rows_of_first_kind], videos.frames_shown(question.clip_ids))
        return Trace([choices.names[index] for index in best.tolist()], steps[:, best].tolist(), attention)


class DiffusionHead(ConditionedHead):
    recipes: ClassVar = RECIPES


class ClassifierHead(ConditionedHead):
    recipes: ClassVar = {name: replace(config, denoiser=False) for name, config in RECIPES.items()}


def _in_parts(attention: Tensor, parts: int) -> list[float]:
    """Weights on a video's rows, as shares of its equal parts."""
    slices = attention.float().repeat_interleave(parts)  # each row in that many slices, so that the parts are whole
    return F.normalize(slices.view(parts, -1).sum(1), 1, 0).tolist()
