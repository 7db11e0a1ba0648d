"""The heads that choose from a vocabulary: RoBERTa, a recipe's network and the noise process, put together."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ..cache import FeatureSpec
from ..common.errors import ReelError
from ..common.files import read_json, write_json
from ..common.progress import progress
from ..common.records import Dataset, Question, normalise_answer
from .batching import cut
from .denoiser import Condition, DiffusionConfig
from .diffans import BLOCKS, DiffAns, PaperConfig
from .diffusion import Diffusion
from .head import Batch, Candidate, Head, Prediction
from .noise import normal, question_seeds
from .pretrained import load_architecture, load_pretrained, save_architecture, tokenize
from .question_batches import QuestionBatches
from .roberta import Roberta
from .videos import Videos
from .vocabulary import count_answers

TOP = 5


class Trace(NamedTuple):
    """How one answer came about (the paper's Figure 6)."""

    answers: list[str]  # the likeliest at the end
    probabilities: list[list[float]]  # [step][answer]
    attention: list[float] | None  # of each row of the video, FRAMES for each kind of feature


class DiffusionHead(Head):
    recipes: ClassVar[Mapping[str, DiffusionConfig]] = {"default": PaperConfig(), "paper": PaperConfig()}
    config: DiffusionConfig
    backbone: Roberta

    def __init__(
        self, config: Any, language: tuple[Any, Any], specs: Mapping[str, FeatureSpec], counts: dict[str, int]
    ) -> None:
        super().__init__()
        self.config, self.counts, self.answers = config, counts, list(counts)
        model, self.tokenizer = language
        self.backbone = Roberta(model, config.frozen_layers)
        self.diffusion = Diffusion(config.steps, config.schedule, config.scale)
        dims = {kind: spec.dim for kind, spec in specs.items()}
        self.network = DiffAns(config, self.backbone.width, dims, len(counts))

    @classmethod
    def plan(cls, config: Any, dataset: Dataset, cached: Sequence[str], asked: Sequence[str]) -> tuple[Any, list[str]]:
        if "boxes" in asked:
            raise ReelError("this head reads clip and i3d features; boxes are for --head gpt2")
        kinds = list(asked) or ["i3d" if "i3d" in cached and "clip" not in cached else "clip"]
        return replace(config, blocks=config.blocks or BLOCKS.get(dataset.name, 3)), kinds

    @classmethod
    def create(cls, config: Any, questions: Sequence[Question], videos: Videos, device: torch.device) -> Self:
        counts = count_answers(questions, config.max_answers)
        return cls(config, load_pretrained(config.language_model, "roberta"), videos.specs, counts).to(device)

    @classmethod
    def restore(cls, config: Any, folder: Path, specs: Mapping[str, FeatureSpec]) -> Self:
        return cls(config, load_architecture(folder), specs, read_json(folder / "answers.json"))

    def save(self, folder: Path) -> None:
        save_architecture(self.backbone.model, self.tokenizer, folder)
        write_json(folder / "answers.json", self.counts)

    @staticmethod
    def merit(prediction: str, answer: str) -> float:
        return float(prediction == normalise_answer(answer))

    def _tokens(self, questions: Sequence[Question]) -> tuple[list[tuple[int, ...]], list[bool]]:
        """Each question's ids, and whether it was cut to fit."""
        tokenizer, room = self.tokenizer, self.config.max_tokens - 2
        words = tokenize(tokenizer, [question.text for question in questions])
        start, end = tokenizer.cls_token_id, tokenizer.sep_token_id
        return [(start, *ids[:room], end) for ids in words], [len(ids) > room for ids in words]

    def _batches(
        self, questions: Sequence[Question], tokens: list[tuple[int, ...]], videos: Videos, **columns: Tensor
    ) -> QuestionBatches:
        with self.answering(), progress("RoBERTa's frozen layers", len(set(tokens)), "questions") as advance:
            stored = self.backbone.store(tokens, advance)
        return QuestionBatches(
            questions=questions,
            tokens=tokens,
            columns=columns,
            videos=videos,
            blind=self.config.blind,
            batch_size=self.config.batch_size,
            pad=self.tokenizer.pad_token_id,
            stored=self.backbone if stored else None,
        )

    def examples(self, questions: Sequence[Question], videos: Videos) -> QuestionBatches:
        """Questions whose answer is outside the vocabulary are left out, from training only."""
        index = {answer: number for number, answer in enumerate(self.answers)}
        labels = [index.get(normalise_answer(question.answer or "")) for question in questions]
        kept = [question for question, label in zip(questions, labels, strict=True) if label is not None]
        known = torch.tensor([label for label in labels if label is not None])
        return self._batches(kept, self._tokens(kept)[0], videos, labels=known)

    def _condition(self, batch: Batch, explain: bool = False) -> Condition:
        lower = batch["lower"] if "lower" in batch else self.backbone.lower(batch["ids"], batch["mask"])
        return self.network.condition(self.backbone.upper(lower, batch["mask"]), batch, explain)

    def forward(self, batch: Batch) -> Tensor:
        config, labels, condition = self.config, batch["labels"], self._condition(batch)

        def cross_entropy(logits: Tensor) -> Tensor:
            return F.cross_entropy(logits.float(), labels, reduction="sum", label_smoothing=config.label_smoothing)

        if not config.denoiser:
            return cross_entropy(condition.logits)
        one_hot = torch.zeros_like(condition.logits, dtype=torch.float32).scatter_(1, labels[:, None], 1.0)
        t = torch.randint_like(labels, config.steps)
        noisy = self.diffusion.add_noise(self.diffusion.to_signal(one_hot), t, torch.randn_like(one_hot))
        memories = self.network.denoiser.memories(condition)
        logits = self.network.denoise(self.diffusion.to_unit(noisy), t, condition, memories)
        if config.loss == "kl":  # Eq. 21: from a one-hot, the divergence is the cross-entropy
            denoising = cross_entropy(logits)
        else:
            denoising = F.mse_loss(logits.float().softmax(-1), one_hot, reduction="sum")
        return denoising + config.alpha * cross_entropy(condition.logits)  # Eq. 14 and 22

    def _estimates(self, condition: Condition, seeds: Tensor) -> Iterator[Tensor]:
        """The logits [B, A] after each denoising step; without a denoiser, the classifier's."""
        config, classifier = self.config, condition.logits.float()
        if not config.denoiser:
            yield classifier
            return
        memories = self.network.denoiser.memories(condition)
        for logits in self.diffusion.sample(
            lambda x, t: self.network.denoise(x, t, condition, memories),
            lambda draw: normal(seeds, draw, classifier.shape[1]),
            config.sampling_steps or config.steps,
            config.sampler,
        ):
            yield logits.lerp(classifier, config.classifier_share) if config.classifier_share else logits

    def predict(
        self, questions: Sequence[Question], videos: Videos, decoding: str | None = None, candidates: Sequence[str] = ()
    ) -> list[Prediction]:
        tokens, shortened = self._tokens(questions)
        seeds = question_seeds([question.text for question in questions], self.config.seed)
        batches = self._batches(questions, tokens, videos, seeds=seeds)
        names = self.answers
        gpu = self.device.type == "cuda"
        size = min(2048, torch.cuda.mem_get_info(self.device)[1] // 2**23) if gpu else 128
        steps = cut(range(len(questions)), [len(ids) for ids in tokens], lambda count, _: count <= size)
        results = []
        with self.answering(), progress("answering", len(questions), "questions") as advance:
            for items in steps:
                batch = self.upload(batches.batch(items))
                condition = self._condition(batch)
                estimates = self._estimates(condition, batch["seeds"])
                first = last = next(estimates)
                for last in estimates:  # noqa: B007
                    pass
                top = last.softmax(-1).topk(min(TOP, len(names)))
                results.append((*top, condition.logits.argmax(-1), first.argmax(-1)))
                advance(len(items))
        predictions = {}
        for items, result in zip(steps, results, strict=True):  # only now wait for the GPU
            for item, probabilities, best, classifier, one_step in zip(
                items, *(x.tolist() for x in result), strict=True
            ):
                ranked = [Candidate(names[answer], p) for answer, p in zip(best, probabilities, strict=True)]
                variants = (
                    {"classifier": names[classifier], "one_step": names[one_step]} if self.config.denoiser else {}
                )
                predictions[item] = Prediction(ranked, variants, shortened[item])
        return [predictions[item] for item in range(len(questions))]


class ClassifierHead(DiffusionHead):
    """The same model without the denoiser."""

    recipes: ClassVar[Mapping[str, DiffusionConfig]] = {
        name: replace(config, denoiser=False) for name, config in DiffusionHead.recipes.items()
    }
