"""The head that writes its answer: a causal language model on video, boxes, visual metadata and subtitles."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from reelqa.cache import FeatureSpec
from reelqa.common.errors import ReelError
from reelqa.common.progress import note, progress
from reelqa.common.records import Dataset, Question, normalise_answer, word_f1
from reelqa.train.data.batching import cut
from reelqa.train.data.videos import Videos
from reelqa.train.heads.base import Batch, Candidate, Head, Prediction, TrainingStart, how_many_fit
from reelqa.train.heads.language.causal import CausalLanguageModel, visibility
from reelqa.train.heads.language.loading import library, tokenize
from reelqa.train.heads.language.probing import random_words
from reelqa.train.heads.noise import question_seeds
from reelqa.train.parallel import gather

from .batches import IGNORED, Prompt, StoryBatches, row_length
from .config import GeneratorConfig
from .decoding import DECODINGS, search
from .embedder import InputEmbedder
from .story import Context, build_context, story_texts

QUESTION_STEP = 32  # a question's room is a multiple of this, so that most questions get the very same context
POSITION_BYTES = 2**21  # of a GPU's memory, for one of GPT-2's positions in training: half for it, and half to spare
WEIGHT_BYTES = 18  # that training adds to each: its gradient, two moments, its average and a half-precision copy
GPU_POSITIONS = 20_000  # in one pass
CPU_POSITIONS = 2048  # each takes up to three megabytes
RANKED_AT_ONCE = 16  # of one question's options, in one row


class GeneratorHead(Head):
    recipes: ClassVar[Mapping[str, GeneratorConfig]] = {
        "default": GeneratorConfig(warmup_epochs=0.05, average_epochs=0.2, max_gradient_norm=1.0, feature_dropout=0.2),
        "paper": GeneratorConfig(),
    }
    decodings = DECODINGS
    learns_options = reads_options = True
    config: GeneratorConfig
    backbone: CausalLanguageModel

    def __init__(
        self, config: GeneratorConfig, backbone: CausalLanguageModel, specs: Mapping[str, FeatureSpec]
    ) -> None:
        super().__init__()
        self.config, self.backbone, self.tokenizer = config, backbone, backbone.tokenizer
        self.story, self.side_inputs, self.can_capture = config.story, config.side_inputs, backbone.is_gpt2
        dims = {kind: spec.dim for kind, spec in specs.items()}
        self.embedder = InputEmbedder(backbone.width, dims, len(self.story.segments))

    @classmethod
    def choose_inputs(
        cls, config: Any, dataset: Dataset, cached: Sequence[FeatureSpec], asked: Sequence[str], given: Collection[str]
    ) -> tuple[Any, list[str]]:
        config = config.with_inputs(dataset, asked or [spec.kind for spec in cached])
        if unread := [kind for kind in asked if kind not in config.kinds]:
            choice = "--blind" if config.blind else f"--inputs {config.inputs}"
            raise ReelError(f"{choice} reads no {unread[0]} features: leave them out of --features")
        if "batch_size" in given and "accumulate" not in given:
            config = replace(config, accumulate=True)
        config = config.capped("questions_per_row", config.batch_size, f"batch_size={config.batch_size}", given)
        return config, config.kinds

    @classmethod
    def sized(cls, config: Any, questions: Sequence[Question], videos: Videos, given: Collection[str] = ()) -> Any:
        is_lower = all(question.answer == normalise_answer(question.answer or "") for question in questions)
        return replace(super().sized(config, questions, videos, given), lower_case=is_lower)

    @classmethod
    def create(cls, config: Any, start: TrainingStart) -> Self:
        backbone = CausalLanguageModel.from_pretrained(config.language_model).to(start.device)
        head = cls(cls._fitted(config, backbone, start), backbone, start.videos.specs)
        with torch.no_grad():
            head.embedder.match(backbone.embed(random_words(head.tokenizer, 1000).to(start.device)))
        for kind, standardise in head.embedder.standardise.items():
            standardise.fit(start.videos.sample(kind, start.questions))  # type: ignore[operator]
        return head.to(start.device)

    @classmethod
    def continued(cls, config: Any, start: TrainingStart, earlier: Self) -> Self:
        if config.inputs != earlier.config.inputs:
            raise ReelError(f"the run in --from reads --inputs {earlier.config.inputs}, and goes on only with the same")
        config = replace(config, lower_case=earlier.config.lower_case)
        earlier.backbone.freeze_all_but_text()
        return super().continued(cls._fitted(config, earlier.backbone.to(start.device), start), start, earlier)

    @staticmethod
    def _fitted(config: GeneratorConfig, backbone: CausalLanguageModel, start: TrainingStart) -> GeneratorConfig:
        """With the settings that follow from the language model and the device."""
        name = config.language_model
        config = config.capped("max_positions", backbone.positions, f"the positions of {name}", start.given)
        if config.answer_tokens + len(backbone.opening) >= config.max_positions:
            raise ReelError(
                f"answer_tokens={config.answer_tokens} leaves none of the {config.max_positions} positions for the "
                f"question: give --set answer_tokens={max(config.max_positions // 4, 1)}"
            )
        backbone.require_exact(name, config.max_positions)
        if not config.batch_tokens:  # ranks must make the same steps, however much memory each has free
            weights = sum(weight.numel() for weight in backbone.parameters() if weight.requires_grad)
            positions = _training_positions(start.device, backbone.relative_size, weights)
            config = replace(config, batch_tokens=min(gather(positions)))
        return config

    @classmethod
    def restore(cls, config: Any, folder: Path, specs: Mapping[str, FeatureSpec]) -> Self:
        return cls(config, CausalLanguageModel.from_run(folder), specs)

    def save(self, folder: Path) -> None:
        self.backbone.save(folder)

    @staticmethod
    def answer_score(prediction: str, answer: str) -> float:
        return word_f1(prediction, answer)

    def _prompts(self, questions: Sequence[Question], videos: Videos) -> list[Prompt]:
        """With all options as rivals, until one is the target. The context never depends on the answer."""
        config, opening = self.config, self.backbone.opening
        texts = story_texts(videos, {clip for question in questions for clip in question.clip_ids}, self.story)
        encode = dict(zip(texts, tokenize(self.tokenizer, [f" {text}" for text in texts]), strict=True)).__getitem__

        @cache
        def context(clip_ids: tuple[str, ...], room: int) -> Context:
            return build_context(videos, clip_ids, self.story, room, encode, opening)

        offered = list({option for question in questions for option in question.options})
        whole = dict(zip(offered, self._targets(offered), strict=True))  # cut short, two options might be the same
        prompts = []
        for question, ids in zip(questions, tokenize(self.tokenizer, [f" {q.text}" for q in questions]), strict=True):
            options = [whole[option] for option in question.options]
            room = config.max_positions - max([config.answer_tokens, *map(len, options)]) - len(opening)
            if len(ids) > room:
                limit = f"the limit is {max(room, 0)}" + ", beside its longest option" * bool(options)
                raise ReelError(f"the question {question.text[:40]!r}... has {len(ids)} tokens; {limit}")
            room = max(room - math.ceil(len(ids) / QUESTION_STEP) * QUESTION_STEP, 0)
            prompts.append(Prompt(question.clip_ids, context(question.clip_ids, room), ids, rivals=options))
        return prompts

    def _targets(self, answers: Sequence[str]) -> list[list[int]]:
        spelled = map(normalise_answer, answers) if self.config.lower_case else answers
        encoded = tokenize(self.tokenizer, [f" {answer}" for answer in spelled])
        return [[*ids, self.tokenizer.eos_token_id] for ids in encoded]

    def _batches(self, prompts: Sequence[Prompt], videos: Videos) -> StoryBatches:
        return StoryBatches(
            prompts=prompts,
            videos=videos,
            story=self.story,
            start=self.backbone.answer_start,
            batch_size=self.config.batch_size,
            batch_tokens=self.config.batch_tokens,
            accumulate=self.config.accumulate,
            per_row=self.config.questions_per_row,
            few_shapes=self.device.type == "cuda",
        )

    def examples(self, questions: Sequence[Question], videos: Videos) -> StoryBatches:
        targets = self._targets([question.answer or "" for question in questions])
        prompts = []
        for question, prompt, target in zip(questions, self._prompts(questions, videos), targets, strict=True):
            if question.options:
                wrong = [
                    ids
                    for option, ids in zip(question.options, prompt.rivals, strict=True)
                    if not question.accepts(option)
                ]
                prompts.append(prompt._replace(target=target, rivals=wrong))
            else:
                prompts.append(prompt._replace(target=target[: self.config.answer_tokens]))
        if shortened := sum(prompt.context.shortened for prompt in prompts):
            note(
                f"{shortened:,} of {len(prompts):,} inputs were shortened to fit {self.config.max_positions} positions."
            )
        return self._batches(prompts, videos)

    def _read(self, batch: Batch, cache: Any = None) -> Tensor:
        """[N, vocabulary]: log-probabilities at the batch's places."""
        embedded = self.embedder(self.backbone.embed(batch["ids"]), batch, self.config.feature_dropout)
        return self.backbone(embedded, batch["positions"], visibility(batch["owners"]), batch["places"], cache)

    def forward(self, batch: Batch) -> Tensor:
        """Where there are options, the right one must also be likelier than its rivals."""
        if "slots" not in batch:
            return F.nll_loss(self._read(batch), batch["targets"], ignore_index=IGNORED, reduction="sum")
        likelihoods, lengths = self._likelihoods(batch), batch["lengths"]
        chosen = likelihoods.where(lengths > 0, torch.finfo(likelihoods.dtype).min).log_softmax(-1)[:, 0]
        return -(likelihoods[:, 0] + lengths[:, 0] * chosen).sum()  # each counts as much as the answer has tokens

    def _likelihoods(self, batch: Batch) -> Tensor:
        """[Q, K]: the log-probability of each of each question's answers."""
        losses = F.nll_loss(self._read(batch), batch["targets"], ignore_index=IGNORED, reduction="none")
        return (
            -losses.new_zeros(batch["lengths"].numel()).index_add(0, batch["slots"], losses).view_as(batch["lengths"])
        )

    def _generate(self, batch: Batch, decoding: str) -> list[list[Candidate]]:
        cache = library().DynamicCache()
        answer = self.embedder.segments.weight[self.story.segments["ANS"]]

        def decode_step(tokens: Tensor, positions: Tensor, visible: Tensor) -> Tensor:
            embedded = self.backbone.embed(tokens) + answer
            return self.backbone(embedded, positions, visible, cache=cache).unflatten(0, tokens.shape)

        found = search(
            self._read(batch, cache)[: len(batch["ids"])],
            batch["owners"] >= 0,
            decode_step,
            cache,
            end=self.tokenizer.eos_token_id,
            steps=self.config.answer_tokens,
            beams=self.config.beams if decoding == "beam" else 1,
            top_p=self.config.top_p if decoding == "nucleus" else None,
            seeds=batch["seeds"],
        )
        return [[Candidate(self.tokenizer.decode(ids).strip(), math.exp(score)) for ids, score in row] for row in found]

    def _rank(self, prompts: Sequence[Prompt], videos: Videos) -> list[Tensor]:
        """The log-probabilities of each prompt's rivals."""
        rows, owners = [], []
        for number, prompt in enumerate(prompts):
            for part in np.array_split(range(len(prompt.rivals)), math.ceil(len(prompt.rivals) / RANKED_AT_ONCE)):
                first, *others = (prompt.rivals[index] for index in part)
                rows.append([prompt._replace(target=first, rivals=others or [first])])  # one alone has no slots
                owners.append((number, part.tolist()))
        likelihoods = [torch.empty(len(prompt.rivals)) for prompt in prompts]
        batches, lengths = self._batches([], videos), list(map(row_length, rows))
        tokens = self._positions_at_once(lengths) // 4  # every token of an option needs its logits
        with progress("ranking", len(rows), "questions") as advance:
            for items in cut(range(len(rows)), lengths, lambda count, longest: count * longest <= tokens):
                found = self._likelihoods(self.upload(batches.batch([rows[item] for item in items]))).cpu()
                for item, values in zip(items, found, strict=False):
                    number, places = owners[item]
                    likelihoods[number][places] = values[: len(places)]
                advance(len(items))
        return likelihoods

    def _write(self, prompts: Sequence[Prompt], seeds: Tensor, videos: Videos, decoding: str) -> list[list[Candidate]]:
        batches = self._batches(prompts, videos)
        lengths = [max(row_length([prompt]), 64) for prompt in prompts]  # a short prompt still needs room for logits
        tokens, found = self._positions_at_once(lengths), dict[int, list[Candidate]]()
        with progress("answering", len(prompts), "questions") as advance:
            order = sorted(range(len(prompts)), key=lambda item: row_length([prompts[item]]))
            for items in cut(order, lengths, lambda count, longest: count * longest <= tokens):
                batch = self.upload(batches.batch([[prompts[item]] for item in items]) | {"seeds": seeds[items]})
                found |= zip(items, self._generate(batch, decoding), strict=True)
                advance(len(items))
        return [found[item] for item in range(len(prompts))]

    def _positions_at_once(self, lengths: Sequence[int]) -> int:
        needed = len(lengths) * max(lengths, default=1)
        return _answering_positions(self.device, needed, self.backbone.relative_size)

    def predict(
        self, questions: Sequence[Question], videos: Videos, decoding: str | None = None, candidates: Sequence[str] = ()
    ) -> list[Prediction]:
        questions = [question._replace(options=tuple(candidates) or question.options) for question in questions]
        prompts = self._prompts(questions, videos)
        to_write = [prompt for prompt in prompts if not prompt.rivals]
        seeds = question_seeds([question.text for question in questions if not question.options], self.config.seed)
        with self.answering():
            written = iter(self._write(to_write, seeds, videos, decoding or "greedy"))
            ranked = iter(self._rank([prompt for prompt in prompts if prompt.rivals], videos))
        predictions = []
        for question, prompt in zip(questions, prompts, strict=True):
            if question.options:
                relative = next(ranked).softmax(0).tolist()
                found = sorted(
                    map(Candidate, question.options, relative, strict=True), key=lambda option: -option.probability
                )
            else:
                found = next(written)
            predictions.append(Prediction(found, shortened=prompt.context.shortened))
        return predictions

    def log_odds(
        self, questions: Sequence[Question], videos: Videos, answer: str, candidates: Sequence[str] = ()
    ) -> list[float]:
        """Without options, it is the odds of writing that answer, which need not be the likeliest."""
        if candidates or any(question.options for question in questions):
            return super().log_odds(questions, videos, answer, candidates)
        target = self._targets([answer])[0][: self.config.answer_tokens]
        prompts = [prompt._replace(rivals=[target]) for prompt in self._prompts(questions, videos)]
        with self.answering():
            likelihoods = torch.cat(self._rank(prompts, videos)).clamp(max=-1e-7)
        return (likelihoods - (-likelihoods.expm1()).log()).tolist()


def _training_positions(device: torch.device, relative_size: float = 1, weights: int = 0) -> int:
    if device.type != "cuda":
        return CPU_POSITIONS
    # In whole thousands, so that a little more or less free memory gives the same run.
    return 1000 * how_many_fit(
        device, int(1000 * POSITION_BYTES * relative_size), GPU_POSITIONS // 1000, WEIGHT_BYTES * weights
    )


def _answering_positions(device: torch.device, needed: int, relative_size: float = 1) -> int:
    """Four times as many as in training: no activations are kept for a backward pass."""
    if device.type != "cuda":
        return 4 * CPU_POSITIONS
    return how_many_fit(device, int(POSITION_BYTES * relative_size) // 4, min(needed, 4 * GPU_POSITIONS))
