"""The default recipe's network: answers grounded in CLIP's text space, and frames read in order.

B is the batch, F the video's rows, D the width, A the answers, E the width of CLIP's space.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reelqa.cache import FeatureSpec
from reelqa.common.errors import ReelError
from reelqa.common.records import Question, answer_key
from reelqa.common.settings import fraction, positive
from reelqa.train.data.videos import Videos
from reelqa.train.data.vocabulary import mentions
from reelqa.train.heads.base import Batch, features_of
from reelqa.train.heads.layers import Memory, Standardise, dot, masked_mean, silent_linear

from .clip_text import ClipText, has_text_tower
from .condition import ConditionNetwork, Sample
from .config import DiffusionConfig
from .denoiser import Condition, Denoiser, DenoisingTransformer

PROMPT = "a photo of {}"


@dataclass(frozen=True, kw_only=True)
class GroundedConfig(DiffusionConfig):
    epochs: int = positive(6)
    learning_rate: float = positive(6e-4)
    backbone_rate: float = positive(0.03)
    weight_decay: float = 0.05
    warmup_epochs: float = 0.5
    decay: bool = True
    average_epochs: float = 2.0
    output_dropout: float = fraction(0.4)
    heads: int = positive(8)
    blocks: int = positive(1)
    intensity_scale: float = positive(1.0)
    sampling_steps: int = 5
    width: int = positive(512)
    question_dropout: float = fraction(0.2)
    video_dropout: float = fraction(0.5)
    tied_answers: bool = True  # score and encode answers through their CLIP text embeddings
    similarity: bool = True  # add the frames' CLIP similarity to each answer, weighted by the question
    mentions: bool = True  # weigh answers that stand in the question itself
    frame_attention: bool = False  # weigh frames by their content
    frame_order: bool = True  # weigh frames by their position, and see how they change

    def network(self, words: int, specs: Mapping[str, FeatureSpec], answers: int) -> ConditionNetwork:
        return Grounded(self, words, specs, answers)

    @property
    def reads_order(self) -> bool:
        return self.frame_order

    def continued(self, recipe: Self) -> Self:
        """At the full rate, a small set overwrites what the run knew."""
        return replace(super().continued(recipe), learning_rate=recipe.learning_rate / 4)

    def sized(self, questions: Sequence[Question], videos: Videos, given: Collection[str]) -> Self:
        """Without CLIP's text tower, the terms that need it are off."""
        config = super().sized(questions, videos, given)
        if has_text_tower(videos.specs.get("clip")):
            return config
        for name in ("tied_answers", "similarity"):
            if name in given and getattr(config, name):
                raise ReelError(
                    f"{name}=true needs CLIP features whose model is known (--clip-model of `reelqa cache import`). "
                    "For these features, leave it out."
                )
        return replace(config, tied_answers=False, similarity=False)

    def unused(self) -> dict[str, str]:
        return super().unused() | ({} if self.denoiser else dict.fromkeys(("heads", "dropout"), "without a denoiser"))


class Reading(NamedTuple):
    token: Tensor  # [B, D]
    pooled: Tensor  # [B, dim]
    attention: Tensor  # [B, F]


class Seen(NamedTuple):
    """What answers are scored against."""

    state: Tensor  # [B, D]: question and video together
    frames: Tensor | None  # [B, F, E]: CLIP's rows, if it reads those
    reading: Reading | None  # of those rows


class FrameReader(nn.Module):
    """One kind of feature to one token, as the question needs it."""

    ramp: Tensor

    def __init__(self, dim: int, rows: int, config: GroundedConfig) -> None:
        super().__init__()
        self.register_buffer("ramp", torch.linspace(-1, 1, rows), persistent=False)
        self.standardise, self.dropout = Standardise(dim), nn.Dropout(config.video_dropout)
        self.project = nn.Linear(dim, config.width)
        self.query = silent_linear(config.width, dim) if config.frame_attention else None
        self.position = silent_linear(config.width, 2) if config.frame_order else None
        if config.frame_order:
            self.standardise_trend = Standardise(dim)  # apart, because change is small beside content
            self.trend, self.trend_gate = silent_linear(dim, config.width), nn.Linear(config.width, config.width)

    def fit(self, rows: Tensor) -> None:
        self.standardise.fit(rows)
        if self.position:
            self.standardise_trend.fit(self.ramp @ self.standardise(rows))

    def forward(self, rows: Tensor, question: Tensor) -> Reading:
        frames = self.standardise(rows)  # [B, F, dim]
        scores = frames.new_zeros(frames.shape[:2])
        if self.query:
            scores = scores + (frames * self.query(question)[:, None]).sum(-1) / math.sqrt(frames.shape[-1])
        if self.position:
            slope, bend = self.position(question).split(1, -1)  # enough to favour the start, middle or end
            scores = scores + slope * self.ramp + bend * (2 * self.ramp.square() - 1)
        attention = scores.softmax(-1)
        pooled = (attention[..., None] * frames).sum(1)
        token = self.project(self.dropout(pooled))
        if self.position:
            trend = self.standardise_trend((self.ramp[:, None] * frames).sum(1))
            token = token + 0.3 * self.trend(self.dropout(trend)) * self.trend_gate(question).sigmoid()
        return Reading(token, pooled, attention)


class Similarity(nn.Module):
    """What CLIP itself sees of each answer in each frame, centred and scaled to unit variance."""

    frame_mean: Tensor
    scale: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.register_buffer("frame_mean", torch.zeros(dim))
        self.register_buffer("scale", torch.ones(()))

    def fit(self, rows: Tensor, answers: Tensor) -> None:
        self.frame_mean.copy_(F.normalize(rows.float(), dim=-1).mean((0, 1)))
        if (deviation := (self._centred(rows[:: len(rows) // 256 + 1]) @ answers.T).std()) > 1e-6:
            self.scale /= deviation

    def _centred(self, rows: Tensor) -> Tensor:
        return (F.normalize(rows.float(), dim=-1) - self.frame_mean) * self.scale

    def forward(self, rows: Tensor, attention: Tensor, answers: Tensor) -> tuple[Tensor, Tensor]:
        """[B, A] each: its mean under the attention [B, F], and by how much its peak tops its plain mean.

        rows: [B, F, E]; answers: centred [A, E] or [B, A, E]. Means are taken first, so [B, F, A] needs no gradient.
        """
        frames = self._centred(rows)
        mean = dot((attention[..., None] * frames).sum(1), answers)
        return mean, ((frames - frames.mean(1, keepdim=True)) @ answers.mT).amax(1)


class Grounded(ConditionNetwork):
    text: Tensor  # [A, E]: the answers' CLIP embeddings
    log_prior: Tensor  # [A]
    gate_start: Tensor

    def __init__(self, config: GroundedConfig, words: int, specs: Mapping[str, FeatureSpec], answers: int) -> None:
        super().__init__()
        self.clip_text = ClipText(specs["clip"]) if has_text_tower(specs.get("clip")) else None
        width, clip = config.width, specs["clip"].dim if self.clip_text else 0
        self.config, self.width = config, width
        self.register_buffer("text", torch.zeros(answers, clip))
        self.register_buffer("log_prior", torch.zeros(answers))
        self.standardise_text, self.standardise_question = Standardise(clip), Standardise(2 * words)
        self.question = nn.Sequential(nn.Dropout(config.question_dropout), nn.Linear(2 * words, width))
        self.readers = nn.ModuleDict(
            {kind: FrameReader(specs[kind].dim, rows, config) for kind, rows in config.rows_by_kind.items()}
        )
        self.mix = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 2 * width),
            nn.GELU(),
            nn.Dropout(config.output_dropout),
            nn.Linear(2 * width, width),
        )
        self.norm = nn.Sequential(nn.LayerNorm(width), nn.Dropout(config.output_dropout))
        self.classifier = silent_linear(width, answers)
        self.gates = silent_linear(width, 3)  # of the mean similarity, the peak similarity and the mentions
        self.register_buffer("gate_start", torch.tensor([0.5, 0.0, 0.0]))
        self.similarity = Similarity(clip) if self.clip_text and config.similarity else None
        self.tied = bool(self.clip_text) and config.tied_answers
        if self.tied:
            self.to_text, self.video_to_text = silent_linear(width, clip), silent_linear(width, clip)

    def make_denoiser(self) -> Denoiser:
        answers, embedding = self.text.shape
        return CorrectingDenoiser(self.config, embedding if self.tied else answers)

    def question_columns(self, questions: Sequence[Question], answers: Sequence[str]) -> dict[str, Tensor]:
        index = {answer: number for number, answer in enumerate(answers)}
        return {"mentions": torch.tensor([mentions(question.text, index) for question in questions])}

    def option_columns(self, questions: Sequence[Question]) -> dict[str, Tensor]:
        options = [list(map(answer_key, question.options)) for question in questions]
        places = ({option: number for number, option in enumerate(own)} for own in options)
        named = [mentions(question.text, index) for question, index in zip(questions, places, strict=True)]
        text = torch.zeros(len(options), len(options[0]), 0)
        if self.clip_text and (self.tied or self.similarity):
            prompts = [PROMPT.format(option) for own in options for option in own]
            text = self.clip_text(prompts, self.text.device).half().unflatten(0, text.shape[:2])
        return {"options/mentions": torch.tensor(named), "options/text": text}

    def new_answers(self, answers: Sequence[str]) -> Batch | None:
        return {"answers": self._embed(answers)} if self.tied else None

    def _embed(self, answers: Sequence[str]) -> Tensor:
        assert self.clip_text
        device = self.text.device
        return self.clip_text([PROMPT.format(answer) for answer in answers], device).to(device)

    @staticmethod
    def pool(words: Tensor, mask: Tensor) -> Tensor:
        """[B, 2 * words]: the last token before the end, which in a cloze is the blank, and the mean."""
        last = torch.arange(mask.shape[1], device=mask.device) == mask.sum(1, keepdim=True) - 2
        return torch.cat([masked_mean(words, last), masked_mean(words, mask)], -1)

    def fit(self, sample: Sample, counts: Mapping[str, int]) -> None:
        pooled, batches = zip(*((self.pool(words, batch["mask"]), batch) for words, batch in sample()), strict=True)
        text = self._embed(list(counts)) if self.clip_text else None
        by_token = ("ids", "mask", "lower")  # of another length in each batch
        names = batches[0].keys() - by_token
        with torch.autocast(self.text.device.type, enabled=False):
            joined = {name: torch.cat([batch[name] for batch in batches]) for name in names}
            self._fit(torch.cat(pooled), joined, self.log_prior.new_tensor(list(counts.values())), text)

    def _fit(self, questions: Tensor, sample: Batch, counts: Tensor, text: Tensor | None) -> None:
        features = features_of(sample)
        self.standardise_question.fit(questions)
        self.log_prior.copy_((counts + 0.5).log())
        for kind, reader in self.readers.items():
            reader.fit(features[kind])  # type: ignore[operator]
        if text is not None:
            self.text.copy_(text)
            self.standardise_text.fit(text)
        if self.similarity:
            self.similarity.fit(features["clip"], self.text - self.standardise_text.mean)
        # How much more, or less, often a mentioned answer is right than its frequency alone would make it.
        mentioned = self._mentioned(sample["mentions"], len(counts))
        right = mentioned.gather(1, sample["labels"][:, None]).sum()
        self.gate_start[2] = ((right + 1) / ((mentioned @ counts).sum() / counts.sum() + 1)).log()

    @staticmethod
    def _mentioned(mentions: Tensor, answers: int) -> Tensor:
        """Answers' numbers [B, n], filled up with -1, to [B, A]."""
        return torch.zeros(len(mentions), answers + 1, device=mentions.device).scatter_(1, mentions + 1, 1.0)[:, 1:]

    def forward(self, words: Tensor, batch: Batch) -> Condition:
        """With batch["answers"], the embeddings of other answers than the vocabulary's, those are scored instead."""
        features = features_of(batch)
        question = self.question(self.standardise_question(self.pool(words, batch["mask"])))  # [B, D]
        readings: dict[str, Reading] = {kind: reader(features[kind], question) for kind, reader in self.readers.items()}
        x = question + sum(reading.token for reading in readings.values())
        x = x + self.mix(x)
        state = self.norm(x)  # [B, D]

        text = batch.get("answers", self.text)
        # Other answers have no learned terms of their own, so none of them gets any: all are judged by meaning alone.
        own = state.new_zeros(len(state), len(text)) if "answers" in batch else self.log_prior + self.classifier(state)
        seen = Seen(state, features.get("clip"), readings.get("clip"))
        logits, embedded = self._with_meaning(own, seen, text, batch["mentions"])
        option_logits = None
        if "options/text" in batch:
            options = batch["options/text"].float()
            no_terms = state.new_zeros(options.shape[:2])
            option_logits, _ = self._with_meaning(no_terms, seen, options, batch["options/mentions"])

        tokens = torch.stack([x, question, *(reading.token for reading in readings.values())], 1)
        return Condition(tokens, None, logits, embedded, option_logits)

    def _with_meaning(self, logits: Tensor, seen: Seen, text: Tensor, mentions: Tensor) -> tuple[Tensor, Tensor | None]:
        """With the terms that any answer has, and the answers' tied embeddings. text: [A, E] or [B, A, E]."""
        state, frames, reading = seen
        gates = (self.gate_start + 0.2 * self.gates(state))[..., None]  # [B, 3, 1]
        embedded = None
        if self.tied and reading:
            embedded = self.standardise_text(text) / math.sqrt(text.shape[-1])
            meaning = 0.5 * self.to_text(state) + 0.3 * self.video_to_text(state) * reading.pooled
            logits = logits + dot(meaning, embedded)
        if self.similarity and reading:
            mean, peak = self.similarity(frames, reading.attention, text - self.standardise_text.mean)
            logits = logits + gates[:, 0] * mean + gates[:, 1] * peak
        if self.config.mentions:
            logits = logits + gates[:, 2] * self._mentioned(mentions, text.shape[-2])
        return logits, embedded


class CorrectingDenoiser(Denoiser):
    """Its output corrects the classifier's logits. Tied answers enter and leave through their embeddings."""

    def __init__(self, config: GroundedConfig, answer_width: int) -> None:
        super().__init__(config)
        self.answer_encoder = nn.Linear(answer_width, config.width)
        self.transformer = DenoisingTransformer(config.width, config)
        self.answer_decoder = silent_linear(config.width, answer_width)

    def forward(self, x: Tensor, t: Tensor | int, condition: Condition, memories: list[Memory]) -> Tensor:
        x = x - x.mean(-1, keepdim=True)
        if condition.answers is None:
            return condition.logits + self.answer_decoder(self.transformer(self.answer_encoder(x), t, memories, None))
        state = self.transformer(self.answer_encoder(x @ condition.answers), t, memories, None)
        return condition.logits + 0.5 * self.answer_decoder(state) @ condition.answers.T
