"""The default recipe's network: answers grounded in CLIP's text space, and frames read in order.

B is the batch, F the video's rows, D the width, A the answers, E the width of CLIP's space.
"""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from reelqa.cache import FeatureSpec
from reelqa.common.records import Question, answer_key
from reelqa.train.data.batching import padded
from reelqa.train.data.vocabulary import mentions, words_by_video
from reelqa.train.heads.base import Batch, features_of
from reelqa.train.heads.language.masked import MaskedLanguageModel
from reelqa.train.heads.layers import Memory, Standardise, dot, masked_mean, silent_linear

from .clip_text import ClipText, has_text_tower
from .condition import ConditionNetwork, Sample
from .denoiser import Condition, Denoiser, DenoisingTransformer
from .frames import FrameReader, Reading, Similarity
from .word_terms import WordTerms

if TYPE_CHECKING:
    from .grounded_config import GroundedConfig

PROMPT = "a photo of {}"
VIDEO_WORDS = 64  # the most that are kept of a video
UNASKED_SIMILARITY = 0.5  # its weight where no question sets one


class Seen(NamedTuple):
    """What answers are scored against."""

    state: Tensor  # [B, D]: question and video together
    frames: Tensor | None  # [B, F, E]: CLIP's rows, if it reads those
    reading: Reading | None  # of those rows


class Grounded(ConditionNetwork):
    text: Tensor  # [A, E]: the answers' CLIP embeddings
    log_prior: Tensor  # [A]
    video_word_prior: Tensor  # [A]: the log of how many videos have each word
    gate_start: Tensor

    def __init__(self, config: GroundedConfig, words: int, specs: Mapping[str, FeatureSpec], answers: int) -> None:
        super().__init__()
        self.clip_text = ClipText(specs["clip"]) if has_text_tower(specs.get("clip")) else None
        width, clip = config.width, specs["clip"].dim if self.clip_text else 0
        self.config, self.width = config, width
        self.register_buffer("text", torch.zeros(answers, clip))
        self.register_buffer("log_prior", torch.zeros(answers))
        self.register_buffer("video_word_prior", torch.zeros(answers), persistent=False)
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
        self.register_buffer("gate_start", torch.tensor([config.similarity_start, 0.0, 0.0]))
        self.similarity = Similarity(clip) if self.clip_text and config.similarity else None
        self.tied = bool(self.clip_text) and config.tied_answers
        if self.tied:
            self.to_text, self.video_to_text = silent_linear(width, clip), silent_linear(width, clip)
        self.word_terms = WordTerms(config, words, answers) if config.language_prior else None

    def make_denoiser(self) -> Denoiser:
        answers, embedding = self.text.shape
        return CorrectingDenoiser(self.config, embedding if self.tied else answers)

    def reset_attention(self) -> None:
        for name, weight in self.readers.named_parameters():
            if ".query." in name or ".position." in name:
                nn.init.zeros_(weight)

    def question_columns(self, questions: Sequence[Question], answers: Sequence[str]) -> dict[str, Tensor]:
        index = {answer: number for number, answer in enumerate(answers)}
        return {"mentions": torch.tensor([mentions(question.text, index) for question in questions])}

    def training_columns(self, questions: Sequence[Question], answers: Sequence[str]) -> dict[str, Tensor]:
        """The words of each question's video, filled up with -1."""
        if not (self.config.video_words and questions) or self.config.blind:
            return {}
        by_video = words_by_video(questions, answers, VIDEO_WORDS)
        return {"video_words": torch.from_numpy(padded([by_video[question.clip_ids] for question in questions], -1))}

    def option_columns(self, questions: Sequence[Question]) -> dict[str, Tensor]:
        options = [list(map(answer_key, question.options)) for question in questions]
        places = ({option: number for number, option in enumerate(own)} for own in options)
        named = [mentions(question.text, index) for question, index in zip(questions, places, strict=True)]
        text = torch.zeros(len(options), len(options[0]), 0)
        if self.clip_text and (self.tied or self.similarity):
            prompts = [PROMPT.format(option) for own in options for option in own]
            text = self.clip_text(prompts, self.text.device).half().unflatten(0, text.shape[:2])
        return {"options/mentions": torch.tensor(named), "options/text": text}

    def new_answers(self, answers: Sequence[str], language: MaskedLanguageModel) -> Batch | None:
        if not self.tied:
            return None
        return {"answers": self._embed(answers)} | (WordTerms.of_answers(answers, language) if self.word_terms else {})

    def _embed(self, answers: Sequence[str]) -> Tensor:
        assert self.clip_text
        device = self.text.device
        return self.clip_text([PROMPT.format(answer) for answer in answers], device).to(device)

    @staticmethod
    def pool(words: Tensor, batch: Batch) -> Tensor:
        """[B, 2 * words]: the blank, or else the last token before the end, and the mean."""
        is_blank = torch.arange(words.shape[1], device=words.device) == batch["blanks"][:, None]
        return torch.cat([masked_mean(words, is_blank), masked_mean(words, batch["mask"])], -1)

    def fit(
        self, sample: Sample, questions: Sequence[Question], counts: Mapping[str, int], language: MaskedLanguageModel
    ) -> None:
        if self.config.video_words:
            by_video = words_by_video(questions, list(counts), VIDEO_WORDS)
            numbers = torch.tensor([number for own in by_video.values() for number in own], dtype=torch.long)
            self.video_word_prior.copy_((numbers.bincount(minlength=len(counts)) + 0.5).log())
        pooled, batches = zip(*((self.pool(words, batch), batch) for words, batch in sample()), strict=True)
        text = self._embed(list(counts)) if self.clip_text else None
        by_token = ("ids", "mask", "lower")  # of another length in each batch
        names = batches[0].keys() - by_token
        with torch.autocast(self.text.device.type, enabled=False):
            joined = {name: torch.cat([batch[name] for batch in batches]) for name in names}
            self._fit(torch.cat(pooled), joined, self.log_prior.new_tensor(list(counts.values())), text)
            if self.word_terms:
                self.word_terms.fit(torch.cat(pooled).chunk(2, -1)[0], list(counts), language)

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
        pooled = self.pool(words, batch)
        question = self.question(self.standardise_question(pooled))  # [B, D]
        readings: dict[str, Reading] = {kind: reader(features[kind], question) for kind, reader in self.readers.items()}
        x = question + sum(reading.token for reading in readings.values())
        x = x + self.mix(x)
        state = self.norm(x)  # [B, D]

        text = batch.get("answers", self.text)
        # Other answers have no learned terms of their own, so none of them gets any: all are judged by meaning alone.
        own = state.new_zeros(len(state), len(text)) if "answers" in batch else self.log_prior + self.classifier(state)
        seen = Seen(state, features.get("clip"), readings.get("clip"))
        logits, embedded = self._with_meaning(own, seen, text, batch["mentions"])
        if self.word_terms:
            blank = pooled.chunk(2, -1)[0]
            logits = logits + self.word_terms.learned(state, batch) + self.word_terms.predicted(state, blank, batch)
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
            embedded = self._embedded(text)
            logits = logits + dot(self._meaning(state, reading), embedded)
        if self.similarity and frames is not None and reading:
            centred = text - self.standardise_text.mean
            logits = logits + gates[:, 0] * self.similarity.mean(frames, reading.attention, centred)
            logits = logits + gates[:, 1] * self.similarity.peak(frames, centred)
        if self.config.mentions:
            logits = logits + gates[:, 2] * self._mentioned(mentions, text.shape[-2])
        return logits, embedded

    def _embedded(self, text: Tensor) -> Tensor:
        return self.standardise_text(text) / math.sqrt(text.shape[-1])

    def _meaning(self, state: Tensor, reading: Reading) -> Tensor:
        """[B, E]: what the answer should mean."""
        return 0.5 * self.to_text(state) + 0.3 * self.video_to_text(state) * reading.pooled

    def side_loss(self, batch: Batch) -> Tensor | float:
        """Without the question, the same layers must find all the words that are asked and answered about the video."""
        if "video_words" not in batch:
            return 0.0
        features = features_of(batch)
        readings = {kind: reader.glance(features[kind]) for kind, reader in self.readers.items()}  # type: ignore[operator]
        x = sum(reading.token for reading in readings.values())
        state = self.norm(x + self.mix(x))
        logits = self.video_word_prior + self.classifier(state)
        if self.tied:
            logits = logits + dot(self._meaning(state, readings["clip"]), self._embedded(self.text))
        if self.similarity:
            centred = self.text - self.standardise_text.mean
            logits = logits + UNASKED_SIMILARITY * self.similarity.mean(
                features["clip"], readings["clip"].attention, centred
            )
        if self.word_terms:
            logits = logits + self.word_terms.learned(state, batch)
        numbers = batch["video_words"]  # [B, n]
        losses = -logits.float().log_softmax(-1).gather(1, numbers.clamp(min=0))
        return self.config.video_words * masked_mean(losses[..., None], numbers >= 0).sum()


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
