"""The head that writes its answer: GPT-2 on video, boxes, visual metadata and subtitles."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache

from reelqa.cache import FeatureSpec
from reelqa.common.errors import ReelError
from reelqa.common.progress import note, progress
from reelqa.common.records import Dataset, Question, normalise_answer
from reelqa.train.data.batching import cut
from reelqa.train.data.videos import Videos
from reelqa.train.heads.base import Batch, Candidate, Head, Prediction, how_many_fit
from reelqa.train.heads.config import LoopConfig, fraction, positive
from reelqa.train.heads.language.loading import load_architecture, load_pretrained, save_architecture, tokenize
from reelqa.train.heads.noise import question_seeds
from reelqa.train.parallel import gather

from .batches import IGNORED, Prompt, StoryBatches, row_length
from .decoding import DECODINGS, search
from .embedder import InputEmbedder, log_probabilities, run_gpt2, visibility
from .story import FEATURE_INPUTS, SIDE_INPUTS, Context, Segment, build_context, side_inputs, story_texts

INPUTS = {"S": "subtitles", "M": "visual metadata", "V": "I3D features", "B": "box features", "C": "CLIP features"}
QUESTION_STEP = 32  # a question's room is a multiple of this, so that most questions get the very same context
POSITION_BYTES = 2**21  # of a GPU's memory, for a position in training: half for it, and half to spare
GPU_POSITIONS = 20_000  # in one pass
CPU_POSITIONS = 2048  # each takes up to three megabytes


@dataclass(frozen=True, kw_only=True)
class GeneratorConfig(LoopConfig):
    adaptive: ClassVar = ("inputs", "max_positions", "questions_per_row", "batch_tokens", "accumulate")

    epochs: int = positive(5)
    batch_size: int = positive(32)
    weight_decay: float = 1e-5
    language_model: str = "openai-community/gpt2"
    inputs: str = "auto"  # any of S, M, V, B and C, with commas
    max_positions: int = positive(1024)
    answer_tokens: int = positive(32)  # the answer's allowance, its end token included
    questions_per_row: int = positive(4)  # that share one pass over their video's context in training
    batch_tokens: int = 0  # the most positions in a pass; 0 takes what suits the device
    accumulate: bool = False  # a step with more positions takes several passes, and not fewer questions
    feature_dropout: float = fraction(0.0)
    beams: int = positive(5)
    top_p: float = positive(0.9, at_most=1)

    def __post_init__(self) -> None:
        if self.inputs != "auto":
            letters = {letter.strip() for letter in self.inputs.upper().split(",")} - {""}
            if unknown := letters - INPUTS.keys():
                choices = ", ".join(f"{letter} ({name})" for letter, name in INPUTS.items())
                raise ReelError(f"unknown inputs {', '.join(sorted(unknown))}: give any of {choices}, with commas")
            object.__setattr__(self, "inputs", ",".join(letter for letter in INPUTS if letter in letters))

    def unused(self) -> dict[str, str]:
        has_rows = self.inputs == "auto" or any(letter in self.inputs for letter in FEATURE_INPUTS)
        return {} if has_rows else {"feature_dropout": "without features among the inputs"}

    def is_automatic(self, name: str) -> bool:
        return (name, getattr(self, name)) in {("inputs", "auto"), ("batch_tokens", 0)}


class GeneratorHead(Head):
    recipes: ClassVar[Mapping[str, GeneratorConfig]] = {
        "default": GeneratorConfig(warmup_epochs=0.05, average_epochs=0.2, max_gradient_norm=1.0, feature_dropout=0.2),
        "paper": GeneratorConfig(),
    }
    config: GeneratorConfig
    backbone: Any

    def __init__(self, config: GeneratorConfig, language: tuple[Any, Any], specs: Mapping[str, FeatureSpec]) -> None:
        super().__init__()
        self.config = config
        self.backbone, self.tokenizer = language
        self.embedder = InputEmbedder(self.backbone.config.n_embd, {kind: spec.dim for kind, spec in specs.items()})

    @classmethod
    def plan(
        cls, config: Any, dataset: Dataset, cached: Sequence[str], asked: Sequence[str], given: Collection[str] = ()
    ) -> tuple[Any, list[str]]:
        if config.blind and config.inputs not in ("auto", ""):
            raise ReelError(
                f"--blind reads only the question, and so not --inputs {config.inputs}: give one of the two"
            )
        held = side_inputs(dataset.clips.values())
        held |= {letter: kind in (asked or cached) for letter, kind in FEATURE_INPUTS.items()}
        letters = [
            letter for letter in INPUTS if (held[letter] if config.inputs == "auto" else letter in config.inputs)
        ]
        for field, readers in SIDE_INPUTS.items():
            is_wanted = config.inputs == "auto" or set(readers) & set(config.inputs)
            if field in dataset.faults and is_wanted and not config.blind:
                remedy = f"Mend or remove that file, or give --inputs without {' and '.join(readers)}."
                raise ReelError(f"{dataset.faults[field]}. {remedy}")
        if config.blind:
            letters = []
        elif not letters:
            raise ReelError(
                f"{dataset.name} has no input for the generator: run `reelqa extract`, or train with --blind"
            )
        for letter in letters:
            if letter not in FEATURE_INPUTS and not held[letter]:
                raise ReelError(f"--inputs {letter} needs {INPUTS[letter]}, and {dataset.name} has none")
        kinds = [kind for letter, kind in FEATURE_INPUTS.items() if letter in letters]
        config = replace(config, inputs=",".join(letters))
        if unread := [kind for kind in asked if kind not in kinds]:
            choice = "--blind" if config.blind else f"--inputs {config.inputs}"
            raise ReelError(f"{choice} reads no {unread[0]} features: leave them out of --features")
        if "batch_size" in given and "accumulate" not in given:
            config = replace(config, accumulate=True)
        return config.capped("questions_per_row", config.batch_size, f"batch_size={config.batch_size}", given), kinds

    @classmethod
    def create(
        cls,
        config: Any,
        questions: Sequence[Question],
        videos: Videos,
        device: torch.device,
        given: Collection[str] = (),
    ) -> Self:
        language = load_pretrained(config.language_model, "gpt2")
        positions = language[0].config.n_positions
        config = config.capped("max_positions", positions, f"the positions of {config.language_model}", given)
        if config.answer_tokens >= config.max_positions:
            raise ReelError(
                f"answer_tokens={config.answer_tokens} leaves none of the {config.max_positions} positions for the "
                f"question: give --set answer_tokens={max(config.max_positions // 4, 1)}"
            )
        # Ranks must plan the same steps, however much memory each has free.
        config = replace(config, batch_tokens=config.batch_tokens or min(gather(_training_positions(device))))
        head = cls(config, language, videos.specs)
        for kind, standardise in head.embedder.standardise.items():
            standardise.fit(videos.sample(kind, questions))  # type: ignore[operator]
        return head.to(device)

    @classmethod
    def restore(cls, config: Any, folder: Path, specs: Mapping[str, FeatureSpec]) -> Self:
        return cls(config, load_architecture(folder), specs)

    def save(self, folder: Path) -> None:
        save_architecture(self.backbone, self.tokenizer, folder)

    @staticmethod
    def merit(prediction: str, answer: str) -> float:
        """F1 of the words: exact match for one-word answers, and still informative for sentences."""
        said, wanted = (Counter(normalise_answer(text).rstrip(" .").split()) for text in (prediction, answer))
        return 2 * (said & wanted).total() / max(said.total() + wanted.total(), 1)

    def _prompts(self, questions: Sequence[Question], videos: Videos) -> list[Prompt]:
        """The context depends on the video and the question's length, never on the answer."""
        config = self.config

        texts = story_texts(videos, {clip for question in questions for clip in question.clip_ids}, config.inputs)
        encode = dict(zip(texts, tokenize(self.tokenizer, [f" {text}" for text in texts]), strict=True)).__getitem__

        @cache
        def context(clip_ids: tuple[str, ...], room: int) -> Context:
            return build_context(videos, clip_ids, config.inputs, room, encode)

        prompts = []
        for question, ids in zip(questions, tokenize(self.tokenizer, [f" {q.text}" for q in questions]), strict=True):
            room = config.max_positions - config.answer_tokens
            if len(ids) > room:
                raise ReelError(f"the question {question.text[:40]!r}... has {len(ids)} tokens; the limit is {room}")
            room = max(room - math.ceil(len(ids) / QUESTION_STEP) * QUESTION_STEP, 0)
            prompts.append(Prompt(question.clip_ids, context(question.clip_ids, room), ids))
        return prompts

    def _targets(self, answers: Sequence[str]) -> list[list[int]]:
        encoded = tokenize(self.tokenizer, [f" {answer}" for answer in answers])
        return [[*ids, self.tokenizer.eos_token_id][: self.config.answer_tokens] for ids in encoded]

    def _batches(self, prompts: Sequence[Prompt], videos: Videos) -> StoryBatches:
        return StoryBatches(
            prompts=prompts,
            videos=videos,
            start=self.tokenizer.eos_token_id,
            batch_size=self.config.batch_size,
            batch_tokens=self.config.batch_tokens,
            accumulate=self.config.accumulate,
            per_row=self.config.questions_per_row,
            few_shapes=self.device.type == "cuda",
        )

    def examples(self, questions: Sequence[Question], videos: Videos) -> StoryBatches:
        targets = self._targets([question.answer or "" for question in questions])
        prompts = [p._replace(target=t) for p, t in zip(self._prompts(questions, videos), targets, strict=True)]
        if shortened := sum(prompt.context.shortened for prompt in prompts):
            note(
                f"{shortened:,} of {len(prompts):,} inputs were shortened to fit {self.config.max_positions} positions."
            )
        return self._batches(prompts, videos)

    def _read(self, batch: Batch, cache: DynamicCache | None = None) -> Tensor:
        """[N, vocabulary]: log-probabilities at the batch's places."""
        embedded = self.embedder(self.backbone.wte(batch["ids"]), batch, self.config.feature_dropout)
        hidden = run_gpt2(self.backbone, embedded, batch["positions"], visibility(batch["owners"]), cache)
        return log_probabilities(self.backbone, hidden.flatten(0, 1).index_select(0, batch["places"]))

    def forward(self, batch: Batch) -> Tensor:
        return F.nll_loss(self._read(batch), batch["targets"], ignore_index=IGNORED, reduction="sum")

    def _generate(self, batch: Batch, decoding: str) -> list[list[Candidate]]:
        cache = DynamicCache()
        answer = self.embedder.segments.weight[Segment.ANS]

        def advance(tokens: Tensor, positions: Tensor, visible: Tensor) -> Tensor:
            hidden = run_gpt2(self.backbone, self.backbone.wte(tokens) + answer, positions, visible, cache)
            return log_probabilities(self.backbone, hidden)

        found = search(
            self._read(batch, cache)[: len(batch["ids"])],
            batch["owners"] >= 0,
            advance,
            cache,
            end=self.tokenizer.eos_token_id,
            steps=self.config.answer_tokens,
            beams=self.config.beams if decoding == "beam" else 1,
            top_p=self.config.top_p if decoding == "nucleus" else None,
            seeds=batch["seeds"],
        )
        return [[Candidate(self.tokenizer.decode(ids).strip(), math.exp(score)) for ids, score in row] for row in found]

    def _rank(self, prompt: Prompt, videos: Videos, candidates: Sequence[str]) -> list[Candidate]:
        """Given answers, by their likelihood relative to each other."""
        batches, targets, losses = self._batches([], videos), self._targets(candidates), []
        for start in range(0, len(targets), 16):
            some = targets[start : start + 16]
            batch = self.upload(batches.batch([[prompt._replace(target=target) for target in some]]))
            each = F.nll_loss(self._read(batch), batch["targets"], reduction="none")[: sum(map(len, some))]
            losses += [part.sum() for part in each.split([len(target) for target in some])]
        ranked = map(Candidate, candidates, (-torch.stack(losses)).softmax(0).tolist())
        return sorted(ranked, key=lambda candidate: -candidate.probability)

    def predict(
        self, questions: Sequence[Question], videos: Videos, decoding: str | None = None, candidates: Sequence[str] = ()
    ) -> list[Prediction]:
        if decoding not in (None, *DECODINGS):
            raise ReelError(f"unknown decoding {decoding!r}: use {', '.join(DECODINGS)}")
        prompts = self._prompts(questions, videos)
        batches, seeds = self._batches(prompts, videos), question_seeds([q.text for q in questions], self.config.seed)
        lengths = [max(row_length([prompt]), 64) for prompt in prompts]  # a short prompt still needs room for logits
        tokens = _answering_positions(self.device, len(lengths) * max(lengths, default=0))
        found: dict[int, list[Candidate]] = {}
        with self.answering(), progress("answering", len(prompts), "questions") as advance:
            order = sorted(range(len(prompts)), key=lambda item: row_length([prompts[item]]))
            for items in cut(order, lengths, lambda count, longest: count * longest <= tokens):
                if candidates:
                    found |= {item: self._rank(prompts[item], videos, candidates) for item in items}
                else:
                    batch = self.upload(batches.batch([[prompts[item]] for item in items]) | {"seeds": seeds[items]})
                    found |= zip(items, self._generate(batch, decoding or "greedy"), strict=True)
                advance(len(items))
        return [Prediction(found[item], shortened=prompt.context.shortened) for item, prompt in enumerate(prompts)]


def _training_positions(device: torch.device) -> int:
    if device.type != "cuda":
        return CPU_POSITIONS
    # In whole thousands, so that a little more or less free memory gives the same run.
    return 1000 * how_many_fit(device, 1000 * POSITION_BYTES, GPU_POSITIONS // 1000)


def _answering_positions(device: torch.device, needed: int) -> int:
    """Four times as many as in training: no activations are kept for a backward pass."""
    if device.type != "cuda":
        return 4 * CPU_POSITIONS
    return how_many_fit(device, POSITION_BYTES // 4, min(needed, 4 * GPU_POSITIONS))
