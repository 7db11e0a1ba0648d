"""The diffusion head: a language model, a recipe's condition network and, unless it is left out, a denoiser."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from reelqa.cache import FeatureSpec
from reelqa.common.records import Question
from reelqa.common.spacing import spread
from reelqa.train.data.videos import Videos
from reelqa.train.data.vocabulary import AnswerIndex
from reelqa.train.heads.base import Batch, Examples, Prediction, Trace, TrainingStart
from reelqa.train.heads.language.masked import MaskedLanguageModel
from reelqa.train.heads.noise import normal, question_seeds
from reelqa.train.heads.vocabulary.head import Choices, Estimates, VocabularyHead

from .condition import ConditionNetwork
from .config import DiffusionConfig
from .denoiser import NO_LABEL, Condition, Denoiser
from .diffans import PaperConfig
from .grounded_config import GroundedConfig
from .option_batches import Mixed, OptionBatches, by_number_of_options, with_each_option
from .options import OptionDenoiser, OptionNetwork, Summaries, summarise, with_vocabulary_logits

RECIPES = {"default": GroundedConfig(), "paper": PaperConfig()}
TRACED = 8  # answers
SAMPLE, OPTIONS_SAMPLE = 2000, 500  # training questions that statistics come from
SAMPLE_ROWS = 128_000  # fewer questions, where their videos have more rows than this together
OPEN_SHARE = 0.5  # the weight of the loss over the vocabulary, beside that over a question's options


class ConditionedHead(VocabularyHead):
    learns_options = True
    later_parts = ("option_network", "option_denoiser")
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
        self.can_capture, self.explains = backbone.is_roberta, config.denoiser
        self.reads_options = self.has_idle_weights = config.multiple_choice
        if config.multiple_choice:
            dims = {kind: spec.dim for kind, spec in specs.items()}
            self.option_network = OptionNetwork(config, backbone.width, self.network.width, dims)
            self.option_denoiser = OptionDenoiser(config, self.network.width) if config.denoiser else None

    @classmethod
    def continued(cls, config: Any, start: TrainingStart, earlier: Self) -> Self:
        """A head that keeps looking at the frames of other answers never sees, and so never learns, the new ones."""
        head, known = super().continued(config, start, earlier), AnswerIndex(earlier.vocabulary)
        is_new = [known.find(question.answer or "") is None for question in start.questions if not question.options]
        if sum(is_new) > len(is_new) / 2:
            head.network.reset_attention()
        return head

    def prepare(self, questions: Sequence[Question], videos: Videos) -> None:
        def sample() -> Iterator[tuple[Tensor, Batch]]:
            examples = self.labelled(self._some(questions, SAMPLE), videos)
            for items in examples.in_order(128):
                batch = self.upload(examples.batch(items))
                yield self.words(batch), batch

        with self.answering():
            counts = dict(zip(self.vocabulary, self.counts.values(), strict=True))
            self.network.fit(sample, questions, counts, self.backbone)
            if asked := self._some([question for question in questions if question.options], OPTIONS_SAMPLE):
                self.option_network.fit(self._option_summaries(asked, videos))

    def _some(self, questions: Sequence[Question], most: int) -> list[Question]:
        count = min(len(questions), most, SAMPLE_ROWS // sum(self.config.rows_by_kind.values()))
        return [questions[index] for index in spread(len(questions), count)]

    def _option_summaries(self, questions: Sequence[Question], videos: Videos) -> Iterator[Summaries]:
        for places in by_number_of_options(questions).values():
            batches = self._with_options([questions[place] for place in places], videos)
            for items in batches.in_order(128):
                yield self._summaries(self.upload(batches.batch(items)))

    def question_columns(self, questions: Sequence[Question], answers: Sequence[str]) -> dict[str, Tensor]:
        return self.network.question_columns(questions, answers)

    def new_answers(self, answers: Sequence[str]) -> Batch | None:
        return self.network.new_answers(answers, self.backbone)

    def examples(self, questions: Sequence[Question], videos: Videos) -> Examples:
        if not any(question.options for question in questions):
            return self._open_ended(questions, videos)
        index, parts = AnswerIndex(self.vocabulary), list[Examples]()
        for count, places in by_number_of_options(questions).items():
            group = [questions[place] for place in places]
            if count:
                labels = (index.find(question.answer or "") for question in group)
                known = torch.tensor([NO_LABEL if label is None else label for label in labels])
                right = torch.tensor([list(map(q.accepts, q.options)).index(True) for q in group])
                parts.append(self._with_options(group, videos, labels=known, right=right))
            else:
                parts.append(self._open_ended(group, videos))
        return Mixed(parts)

    def _open_ended(self, questions: Sequence[Question], videos: Videos) -> Examples:
        batches = self.labelled(questions, videos)
        further = self.network.training_columns(batches.questions, self.vocabulary)
        return replace(batches, columns={**batches.columns, **further})

    def _with_options(self, questions: Sequence[Question], videos: Videos, **columns: Tensor) -> OptionBatches:
        """Of questions that have equally many."""
        pairs = with_each_option(questions, self.backbone, self.config.max_tokens)
        is_stored = self._store([tokens for own in pairs for tokens in own.tokens])
        columns |= self.network.option_columns(questions)
        if self.config.options_by_vocabulary:
            index = AnswerIndex(self.vocabulary)
            numbers = [[-1 if (n := index.find(option)) is None else n for option in q.options] for q in questions]
            columns["options/numbers"] = torch.tensor(numbers)
        columns["seeds"] = question_seeds([question.text for question in questions], self.config.seed)
        return OptionBatches(self._batches(questions, videos, self.vocabulary, **columns), pairs, is_stored)

    def condition(self, batch: Batch) -> Condition:
        return self.network(self.words(batch), batch)

    def _summaries(self, batch: Batch) -> Summaries:
        return summarise(self.backbone(batch["options/ids"], batch["options/mask"], batch.get("options/lower")), batch)

    def _over_options(self, batch: Batch, condition: Condition) -> Condition:
        if self.config.options_by_vocabulary:
            condition = with_vocabulary_logits(condition, batch["options/numbers"])
        return self.option_network(self._summaries(batch), condition)

    def _question_asked(self, batch: Batch) -> tuple[Condition, Denoiser | None]:
        """The condition over a batch's options or else the vocabulary, and the denoiser that goes with it."""
        condition = self.condition(batch)
        if "options/ids" in batch:
            return self._over_options(batch, condition), self.option_denoiser
        return condition, self.denoiser

    def logits(self, batch: Batch) -> Tensor:
        return self.condition(batch).logits

    def forward(self, batch: Batch) -> Tensor:
        """A question with options is also asked without them, which sets its answer against the whole vocabulary."""
        condition = self.condition(batch)
        loss = self._loss(condition, self.denoiser, batch["labels"])
        if "right" not in batch:
            return loss + self.network.side_loss(batch)
        options = self._over_options(batch, condition)
        return self._loss(options, self.option_denoiser, batch["right"]) + OPEN_SHARE * loss

    def _loss(self, condition: Condition, denoiser: Denoiser | None, labels: Tensor) -> Tensor:
        if not denoiser:
            return self.cross_entropy(condition.logits, labels)
        denoising = denoiser.loss(condition, labels, self.cross_entropy)
        return denoising + self.config.alpha * self.cross_entropy(condition.logits, labels)  # Eq. 14 and 22

    def estimates(self, batch: Batch) -> Estimates:
        condition, denoiser = self._question_asked(batch)
        if not denoiser:
            return condition.logits.float(), {}
        steps = denoiser.sample(condition, batch["seeds"])
        first = next(steps)
        [last] = deque(steps, maxlen=1) or [first]
        return last, {"classifier": condition.logits, "one_step": first}

    def predict(
        self, questions: Sequence[Question], videos: Videos, decoding: str | None = None, candidates: Sequence[str] = ()
    ) -> list[Prediction]:
        made: dict[int, Prediction] = {}
        for count, places in by_number_of_options(questions).items():
            group = [questions[place] for place in places]
            if count:
                found = self.ranked(
                    self._with_options(group, videos), self.estimates, [q.options for q in group], count
                )
            else:
                found = super().predict(group, videos, decoding, candidates)
            made |= zip(places, found, strict=True)
        return [made[place] for place in range(len(questions))]

    def explain(self, question: Question, videos: Videos, candidates: Sequence[str] = ()) -> Trace:
        if question.options:
            choices = Choices(question.options, question.options, slice(None), {})
            batch = self.upload(self._with_options([question], videos).batch([0]))
        else:
            choices = self.choices(candidates)
            batch = self.upload(self.asked([question], videos, choices).batch([0])) | choices.extra
        with self.answering():
            condition, denoiser = self._question_asked(batch)
            assert denoiser
            start = normal(batch["seeds"], 0, condition.logits.shape[1])
            later = denoiser.sample(condition, batch["seeds"])
            steps = torch.cat([start, *later])[:, choices.columns].softmax(-1)  # [steps + 1, answers]
        best = steps[-1].topk(min(TRACED, steps.shape[1])).indices
        return Trace([choices.names[index] for index in best.tolist()], steps[:, best].tolist())


class DiffusionHead(ConditionedHead):
    recipes: ClassVar = RECIPES


class ClassifierHead(ConditionedHead):
    recipes: ClassVar = {name: replace(config, denoiser=False) for name, config in RECIPES.items()}
