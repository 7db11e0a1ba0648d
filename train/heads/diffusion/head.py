"""The heads that choose from a vocabulary: RoBERTa, a recipe's network and the noise process, put together."""

from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from reelqa.cache import FeatureSpec
from reelqa.common.errors import ReelError
from reelqa.common.files import read_json, write_json
from reelqa.common.progress import progress
from reelqa.common.records import Dataset, Question, normalise_answer
from reelqa.train.data.videos import Videos, spread
from reelqa.train.data.vocabulary import count_answers, mentions
from reelqa.train.heads.base import Batch, Candidate, Head, Prediction, how_many_fit
from reelqa.train.heads.language.loading import load_architecture, load_pretrained, save_architecture, tokenize
from reelqa.train.heads.language.masked import Roberta
from reelqa.train.heads.noise import normal, question_seeds
from reelqa.train.heads.vocabulary.batches import QuestionBatches
from reelqa.train.heads.vocabulary.sizing import with_enough_steps, with_every_row, with_known_clip

from .clip_text import ClipText, has_text_tower
from .denoiser import FRAMES, Condition, DiffusionConfig
from .diffans import BLOCKS, HALVING_EPOCHS, DiffAns, PaperConfig
from .grounded import Grounded, GroundedConfig
from .process import Diffusion

TOP = 5
TRACED = 8
GPU_BATCH = 4096  # questions answered at once; fewer where memory is short
QUESTION_BYTES = 2**23  # what answering takes, for 16 rows a video
SAMPLE = 2000  # training questions that the default recipe's statistics come from
SAMPLE_ROWS = 128_000  # fewer questions, where their videos have more rows than this together
PROMPT = "a photo of {}"


class Trace(NamedTuple):
    """How one answer came about (the paper's Figure 6)."""

    answers: list[str]  # the likeliest at the end
    probabilities: list[list[float]]  # [step][answer]; step 0 is the random start
    attention: list[float] | None  # on each sixteenth of the video: by CLIP's rows, or else by I3D's


class Choices(NamedTuple):
    """The answers to choose from."""

    names: Sequence[str]
    scored: Sequence[str]  # those that the network scores
    columns: list[int] | slice  # where `names` stand among `scored`
    extra: Batch  # what the network needs to score answers outside its vocabulary


class DiffusionHead(Head):
    recipes: ClassVar[Mapping[str, DiffusionConfig]] = {"default": GroundedConfig(), "paper": PaperConfig()}
    config: DiffusionConfig
    backbone: Roberta

    def __init__(
        self, config: Any, language: tuple[Any, Any], specs: Mapping[str, FeatureSpec], counts: dict[str, int]
    ) -> None:
        super().__init__()
        self.config, self.counts = config, counts
        self.answers = list(map(normalise_answer, counts))  # a stored run may have accents apart from their letters
        model, self.tokenizer = language
        self.backbone = Roberta(model, config.frozen_layers)
        self.diffusion = Diffusion(config.steps, config.schedule, config.scale)
        self.rows = {kind: config.rows(kind) for kind in specs}
        dims = {kind: spec.dim for kind, spec in specs.items()}
        self.clip_text = ClipText(specs["clip"]) if has_text_tower(specs.get("clip")) else None
        self.network: Grounded | DiffAns = (
            Grounded(config, self.backbone.width, dims, len(counts), self.clip_text is not None)
            if isinstance(config, GroundedConfig)
            else DiffAns(config, self.backbone.width, dims, len(counts))
        )

    @classmethod
    def plan(
        cls, config: Any, dataset: Dataset, cached: Sequence[str], asked: Sequence[str], given: Collection[str] = ()
    ) -> tuple[Any, list[str]]:
        if "boxes" in asked:
            raise ReelError("this head reads clip and i3d features; boxes are for --head gpt2")
        kinds = sorted(asked) or ["i3d" if "i3d" in cached and "clip" not in cached else "clip"]
        if isinstance(config, PaperConfig):
            if dataset.name in BLOCKS and config.denoiser and "blocks" not in given:
                config = replace(config, blocks=BLOCKS[dataset.name])
            if dataset.name in HALVING_EPOCHS and "halving_epochs" not in given:
                config = replace(config, halving_epochs=HALVING_EPOCHS[dataset.name])
        return config.capped("sampling_steps", config.steps, f"steps={config.steps}", given), kinds

    @classmethod
    def sized(cls, config: Any, questions: Sequence[Question], videos: Videos, given: Collection[str] = ()) -> Any:
        config = with_enough_steps(config, len(questions), given)
        config = with_every_row(config, questions, videos, given)
        return with_known_clip(config, videos, given)

    @classmethod
    def create(
        cls,
        config: Any,
        questions: Sequence[Question],
        videos: Videos,
        device: torch.device,
        given: Collection[str] = (),
    ) -> Self:
        counts = count_answers(questions, config.max_answers)
        language = load_pretrained(config.language_model, "roberta")
        name, sizes = config.language_model, language[0].config
        positions = sizes.max_position_embeddings - sizes.pad_token_id - 1  # RoBERTa counts on from its padding's id
        config = config.capped("max_tokens", positions, f"the positions of {name}", given)
        config = config.capped("frozen_layers", sizes.num_hidden_layers, f"the layers of {name}", given)
        head = cls(config, language, videos.specs, counts).to(device)
        if isinstance(head.network, Grounded):
            head.fit_statistics(head.network, questions, videos)
        return head

    def fit_statistics(self, network: Grounded, questions: Sequence[Question], videos: Videos) -> None:
        count = min(len(questions), SAMPLE, SAMPLE_ROWS // sum(self.rows.values()))
        sample = self.examples([questions[i] for i in spread(len(questions), count)], videos)
        with self.answering():
            batches = [self.upload(sample.batch(items)) for items in sample.in_order(128)]
            pooled = torch.cat([self.pooled(batch) for batch in batches])
            text = self._embed(self.answers) if self.clip_text else None
        joined = {name: torch.cat([batch[name] for batch in batches]) for name in ("labels", "mentions", *videos.specs)}
        network.fit(pooled, joined, torch.tensor(list(self.counts.values()), device=self.device).float(), text)

    def _embed(self, answers: Sequence[str]) -> Tensor:
        assert self.clip_text
        return self.clip_text([PROMPT.format(answer) for answer in answers], self.device).to(self.device)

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
        tokenizer, texts = self.tokenizer, [question.text for question in questions]
        ending = [tokenizer.sep_token_id]
        if self.config.cloze:  # also evens out case and final punctuation, in which data sets and users differ
            texts = [text.lower().rstrip(" .?") for text in texts]
            ending = [*tokenize(tokenizer, ["?"])[0], tokenizer.mask_token_id, *ending]
        start, room, words = (
            tokenizer.cls_token_id,
            self.config.max_tokens - 1 - len(ending),
            tokenize(tokenizer, texts),
        )
        return [(start, *ids[:room], *ending) for ids in words], [len(ids) > room for ids in words]

    def _batches(
        self, questions: Sequence[Question], videos: Videos, answers: Sequence[str], **columns: Tensor
    ) -> QuestionBatches:
        tokens, cut_short = self._tokens(questions)
        if isinstance(self.network, Grounded):
            index = {answer: number for number, answer in enumerate(answers)}
            columns["mentions"] = torch.tensor([mentions(question.text, index) for question in questions])
        with self.answering(), progress("RoBERTa's frozen layers", len(set(tokens)), "questions") as advance:
            stored = self.backbone.store(tokens, advance)
        return QuestionBatches(
            questions=questions,
            tokens=tokens,
            cut_short=cut_short,
            columns=columns,
            videos=videos,
            rows=self.rows,
            blind=self.config.blind,
            batch_size=self.config.batch_size,
            mixed=isinstance(self.config, PaperConfig) and self.config.batch_norm,
            pad=self.tokenizer.pad_token_id,
            gpu=self.device.type == "cuda",
            stored=self.backbone if stored else None,
        )

    def examples(self, questions: Sequence[Question], videos: Videos) -> QuestionBatches:
        """Questions whose answer is outside the vocabulary are left out, from training only."""
        index = {answer: number for number, answer in enumerate(self.answers)}
        labels = [index.get(normalise_answer(question.answer or "")) for question in questions]
        kept = [question for question, label in zip(questions, labels, strict=True) if label is not None]
        known = torch.tensor([label for label in labels if label is not None])
        return self._batches(kept, videos, self.answers, labels=known)

    def _words(self, batch: Batch) -> Tensor:
        lower = batch["lower"] if "lower" in batch else self.backbone.lower(batch["ids"], batch["mask"])
        return self.backbone.upper(lower, batch["mask"])

    def pooled(self, batch: Batch) -> Tensor:
        return Grounded.pool(self._words(batch), batch["mask"])

    def _condition(self, batch: Batch, explain: bool = False) -> Condition:
        if isinstance(self.network, Grounded):
            return self.network.condition(self.pooled(batch), batch)
        return self.network.condition(self._words(batch), batch, explain)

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
        config = self.config
        if not config.denoiser:
            return iter([condition.logits.float()])
        memories = self.network.denoiser.memories(condition)
        return self.diffusion.sample(
            lambda x, t: self.network.denoise(x, t, condition, memories),
            lambda draw: normal(seeds, draw, condition.logits.shape[1]),
            min(config.sampling_steps or config.steps, config.steps),
            config.sampler,
        )

    def _choices(self, candidates: Sequence[str]) -> Choices:
        given = {normalise_answer(text): text for text in candidates}
        if not given:
            return Choices(self.answers, self.answers, slice(None), {})
        if not (unseen := [text for answer, text in given.items() if answer not in self.answers]):
            return Choices(list(given.values()), self.answers, [self.answers.index(answer) for answer in given], {})
        if not (isinstance(self.network, Grounded) and self.network.tied):
            raise ReelError(
                f"{', '.join(unseen)}: not among this run's training answers. "
                "New answers need the default recipe, on CLIP features whose model is known."
            )
        return Choices(list(given.values()), list(given), slice(None), {"answers": self._embed(list(given))})

    def _prepare(self, questions: Sequence[Question], videos: Videos, choices: Choices) -> QuestionBatches:
        seeds = question_seeds([question.text for question in questions], self.config.seed)
        return self._batches(questions, videos, choices.scored, seeds=seeds)

    def _answering_batch(self, questions: int) -> int:
        if self.device.type != "cuda":
            return 128
        size = QUESTION_BYTES * max(FRAMES, *self.rows.values()) // FRAMES
        return how_many_fit(self.device, size, min(questions, GPU_BATCH))

    def predict(
        self, questions: Sequence[Question], videos: Videos, decoding: str | None = None, candidates: Sequence[str] = ()
    ) -> list[Prediction]:
        names, _, columns, extra = choices = self._choices(candidates)
        batches = self._prepare(questions, videos, choices)
        steps = batches.in_order(self._answering_batch(len(questions)))
        results = []
        with self.answering(), progress("answering", len(questions), "questions") as advance:
            for items in steps:
                batch = self.upload(batches.batch(items)) | extra
                condition = self._condition(batch)
                estimates = self._estimates(condition, batch["seeds"])
                first = next(estimates)
                [last] = deque(estimates, 1) or [first]
                top = last[:, columns].softmax(-1).topk(len(names) if candidates else min(TOP, len(names)))
                results.append((*top, condition.logits[:, columns].argmax(-1), first[:, columns].argmax(-1)))
                advance(len(items))
        # Only now wait for the GPU, and put the questions back in their order.
        places = torch.tensor([item for items in steps for item in items]).argsort()
        probabilities, *numbers = (torch.cat(parts).cpu()[places].numpy() for parts in zip(*results, strict=True))
        best, classifier, one_step = (np.array(names, object)[indices] for indices in numbers)
        ranked = list(map(Candidate._make, zip(best.flat, probabilities.ravel().tolist(), strict=True)))
        return [
            Prediction(
                ranked[item * best.shape[1] : (item + 1) * best.shape[1]],
                {"classifier": classifier[item], "one_step": one_step[item]} if self.config.denoiser else {},
                shortened,
            )
            for item, shortened in enumerate(batches.shortened())
        ]

    def explain(self, question: Question, videos: Videos, candidates: Sequence[str] = ()) -> Trace:
        choices = self._choices(candidates)
        batch = self.upload(self._prepare([question], videos, choices).batch([0])) | choices.extra
        with self.answering():
            condition = self._condition(batch, explain=True)
            start = normal(batch["seeds"], 0, condition.logits.shape[1])
            steps = torch.cat([start, *self._estimates(condition, batch["seeds"])])[:, choices.columns].softmax(-1)
        best = steps[-1].topk(min(TRACED, steps.shape[1])).indices
        rows = next(iter(self.rows.values()))
        attention = None if condition.attention is None else _per_frame(condition.attention[0, :rows])
        return Trace([choices.names[index] for index in best.tolist()], steps[:, best].tolist(), attention)


def _per_frame(attention: Tensor) -> list[float]:
    """Weights on a video's rows, as shares of its FRAMES equal parts."""
    slices = attention.float().repeat_interleave(FRAMES)  # each row in FRAMES slices, so that the parts are whole
    return F.normalize(slices.view(FRAMES, -1).sum(1), 1, 0).tolist()


class ClassifierHead(DiffusionHead):
    """The same model without the denoiser."""

    recipes: ClassVar[Mapping[str, DiffusionConfig]] = {
        name: replace(config, denoiser=False) for name, config in DiffusionHead.recipes.items()
    }
