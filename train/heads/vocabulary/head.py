"""A head that scores every answer of a vocabulary, from a masked language model's words and the video's rows.

A subclass adds its layers and `logits`. B is the batch, L the tokens, F the rows, D the width, A the answers.
"""

from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from reelqa.cache import FeatureSpec
from reelqa.common.errors import ReelError, first_few
from reelqa.common.files import read_json, write_json
from reelqa.common.progress import progress
from reelqa.common.records import Question, answer_key, normalise_answer
from reelqa.train.data.videos import Videos
from reelqa.train.data.vocabulary import AnswerIndex, count_answers, extended
from reelqa.train.heads.base import Batch, Candidate, Examples, Head, Prediction, TrainingStart, how_many_fit
from reelqa.train.heads.language.loading import tokenize
from reelqa.train.heads.language.masked import MaskedLanguageModel
from reelqa.train.heads.noise import question_seeds

from .batches import QuestionBatches
from .config import USUAL_ROWS
from .inheriting import inherit

ANSWERS = "answers.json"
TOP = 5
CPU_BATCH, GPU_BATCH = 128, 4096  # questions answered at once; fewer where memory is short
QUESTION_BYTES = 2**23  # what answering takes, for the usual number of rows

Estimates = tuple[Tensor, dict[str, Tensor]]


class Choices(NamedTuple):
    """The answers to choose from."""

    names: Sequence[str]
    scored: Sequence[str]  # those that the network scores
    columns: list[int] | slice  # where `names` stand among `scored`
    extra: Batch  # what the network needs to score answers outside its vocabulary


class VocabularyHead(Head):
    backbone: MaskedLanguageModel
    vocabulary: list[str]
    later_parts: ClassVar[tuple[str, ...]] = ()  # the modules that a run may lack and one that begins from it have

    def __init__(
        self, config: Any, backbone: MaskedLanguageModel, specs: Mapping[str, FeatureSpec], counts: dict[str, int]
    ) -> None:
        """`specs` are the features that it reads, by kind, and `counts` the answers with their frequencies."""
        super().__init__()
        self.config, self.backbone, self.counts = config, backbone, counts
        self.vocabulary = list(map(normalise_answer, counts))  # a stored run may have accents apart from their letters

    @abstractmethod
    def logits(self, batch: Batch) -> Tensor:
        """[B, A], from `self.words(batch)`, `batch["mask"]` and `features_of(batch)`."""

    def prepare(self, questions: Sequence[Question], videos: Videos) -> None:
        """Set any statistics from the training set, before the first step. Buffers are stored with the weights."""

    def words(self, batch: Batch) -> Tensor:
        """[B, L, D]: the language model's state for each token."""
        if self.config.advances_only_blanks:
            return self.backbone.advance_blanks(batch["ids"], batch["mask"], batch.get("lower"), batch["blanks"])
        return self.backbone(batch["ids"], batch["mask"], batch.get("lower"))

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits.float(), labels, reduction="sum", label_smoothing=self.config.label_smoothing)

    def forward(self, batch: Batch) -> Tensor:
        return self.cross_entropy(self.logits(batch), batch["labels"])

    def estimates(self, batch: Batch) -> Estimates:
        """The logits [B, A] to answer by, and any others that are worth scoring, by name."""
        return self.logits(batch).float(), {}

    def question_columns(self, questions: Sequence[Question], answers: Sequence[str]) -> dict[str, Tensor]:
        """Further entries of a batch, with a row for each question."""
        return {}

    def new_answers(self, answers: Sequence[str]) -> Batch | None:
        """The entries of a batch that make it score these answers in place of the vocabulary, if it can."""
        return None

    @classmethod
    def sized(cls, config: Any, questions: Sequence[Question], videos: Videos, given: Collection[str] = ()) -> Any:
        return config.sized(questions, videos, given)

    @classmethod
    def create(cls, config: Any, start: TrainingStart) -> Self:
        if start.resumed:
            counts = read_json(start.resumed / ANSWERS)
        else:
            counts = count_answers(start.questions, config.max_answers)
        return cls._prepared(config, start, MaskedLanguageModel.from_pretrained(config.language_model), counts)

    @classmethod
    def continued(cls, config: Any, start: TrainingStart, earlier: Self) -> Self:
        """Its statistics stay those that the weights were trained with."""
        counts = extended(earlier.counts, count_answers(start.questions, config.max_answers))
        head = cls._prepared(config, start, earlier.backbone, counts)
        inherit(head, earlier, (len(earlier.counts), len(counts)), cls.later_parts)
        return head

    @classmethod
    def _prepared(
        cls, config: Any, start: TrainingStart, backbone: MaskedLanguageModel, counts: dict[str, int]
    ) -> Self:
        config = config.for_language(backbone, len(start.questions), start.given)
        backbone.freeze(config.frozen_layers)
        if config.advances_only_blanks:
            backbone.model.freeze_all_but_attention()
        head = cls(config, backbone, start.videos.specs, counts).to(start.device)
        head.prepare(start.questions, start.videos)
        return head

    @classmethod
    def restore(cls, config: Any, folder: Path, specs: Mapping[str, FeatureSpec]) -> Self:
        backbone = MaskedLanguageModel.from_run(folder, config.frozen_layers)
        return cls(config, backbone, specs, read_json(folder / ANSWERS))

    def save(self, folder: Path) -> None:
        self.backbone.save(folder)
        write_json(folder / ANSWERS, self.counts)

    def note_frozen(self, digest: str) -> None:
        self.backbone.name = digest

    def _tokens(self, questions: Sequence[Question]) -> tuple[list[tuple[int, ...]], list[bool]]:
        """Each question's ids, and whether it was cut to fit."""
        tokenizer, texts = self.backbone.tokenizer, [question.text for question in questions]
        start, ending = tokenizer.cls_token_id, [tokenizer.sep_token_id]
        if self.config.cloze:  # also evens out case and final punctuation, in which data sets and users differ
            texts = [text.lower().rstrip(" .?") for text in texts]
            before, after = tokenize(tokenizer, ["?", self.config.after_blank])
            ending = [*before, tokenizer.mask_token_id, *after[-1:], *ending]  # SentencePiece opens with a space
        room = self.config.max_tokens - 1 - len(ending)
        words = tokenize(tokenizer, texts)
        return [(start, *ids[:room], *ending) for ids in words], [len(ids) > room for ids in words]

    def _store(self, texts: Sequence[tuple[int, ...]]) -> bool:
        """Whether the language model now holds its frozen layers' output for them."""
        with self.answering(), progress("frozen layers", len(set(texts)), "texts") as advance:
            return self.backbone.store(texts, advance)

    def _batches(
        self, questions: Sequence[Question], videos: Videos, answers: Sequence[str], **columns: Tensor
    ) -> QuestionBatches:
        tokens, cut_short = self._tokens(questions)
        blank = self.backbone.tokenizer.mask_token_id
        columns["blanks"] = torch.tensor([ids.index(blank) if self.config.cloze else len(ids) - 2 for ids in tokens])
        return QuestionBatches(
            config=self.config,
            questions=questions,
            tokens=tokens,
            cut_short=cut_short,
            columns=columns | self.question_columns(questions, answers),
            videos=videos,
            language=self.backbone,
            is_stored=self._store(tokens),
            gpu=self.device.type == "cuda",
        )

    def examples(self, questions: Sequence[Question], videos: Videos) -> Examples:
        return self.labelled(questions, videos)

    def labelled(self, questions: Sequence[Question], videos: Videos) -> QuestionBatches:
        """Questions whose answer is outside the vocabulary are left out, from training only."""
        index = AnswerIndex(self.vocabulary)
        labels = [index.find(question.answer or "") for question in questions]
        kept = [question for question, label in zip(questions, labels, strict=True) if label is not None]
        known = torch.tensor([label for label in labels if label is not None], dtype=torch.long)
        return self._batches(kept, videos, self.vocabulary, labels=known)

    def choices(self, candidates: Sequence[str]) -> Choices:
        if not candidates:
            return Choices(self.vocabulary, self.vocabulary, slice(None), {})
        distinct = {answer_key(text): text for text in candidates}
        names, index = list(distinct.values()), AnswerIndex(self.vocabulary)
        numbers = {name: number for name in names if (number := index.find(name)) is not None}
        if len(numbers) == len(names):
            return Choices(names, self.vocabulary, list(numbers.values()), {})
        if (extra := self.new_answers(list(distinct))) is None:
            unknown = [name for name in names if name not in numbers]
            raise ReelError(
                f"{first_few(unknown, 8)}: not among this run's training answers. "
                "New answers need the diffusion head's default recipe, on CLIP features whose model is known."
            )
        return Choices(names, list(distinct), slice(None), extra)

    def expect(self, questions: Sequence[Question], candidates: Collection[str]) -> None:
        self._store(self._tokens(questions)[0])
        self.choices(sorted(candidates))

    def asked(self, questions: Sequence[Question], videos: Videos, choices: Choices) -> QuestionBatches:
        """Each question has a seed of its own, for a head that draws random numbers."""
        seeds = question_seeds([question.text for question in questions], self.config.seed)
        return self._batches(questions, videos, choices.scored, seeds=seeds)

    def _answering_batch(self, questions: int) -> int:
        if self.device.type != "cuda":
            return CPU_BATCH
        size = QUESTION_BYTES * max([USUAL_ROWS, *self.config.rows_by_kind.values()]) // USUAL_ROWS
        return how_many_fit(self.device, size, min(questions, GPU_BATCH))

    def predict(
        self, questions: Sequence[Question], videos: Videos, decoding: str | None = None, candidates: Sequence[str] = ()
    ) -> list[Prediction]:
        choices = self.choices(candidates)
        listed = len(choices.names) if candidates else min(TOP, len(choices.names))

        def estimates(batch: Batch) -> Estimates:
            logits, others = self.estimates(batch | choices.extra)
            return logits[:, choices.columns], {name: other[:, choices.columns] for name, other in others.items()}

        return self.ranked(self.asked(questions, videos, choices), estimates, [choices.names] * len(questions), listed)

    def ranked(
        self, batches: Any, estimates: Callable[[Batch], Estimates], names: Sequence[Sequence[str]], listed: int
    ) -> list[Prediction]:
        """The `listed` likeliest answers. `batches` are like `QuestionBatches`; `names` has each question's answers."""
        steps = batches.in_order(self._answering_batch(len(names)))
        probabilities, likeliest, variants = [], [], dict[str, list[Tensor]]()
        with self.answering(), progress("answering", len(names), "questions") as advance:
            for items in steps:
                logits, others = estimates(self.upload(batches.batch(items)))
                top = logits.softmax(-1).topk(listed)
                probabilities.append(top.values)
                likeliest.append(top.indices)
                for name, other in others.items():
                    variants.setdefault(name, []).append(other.argmax(-1))
                advance(len(items))

        places = torch.tensor([item for items in steps for item in items]).argsort()

        def in_order(parts: list[Tensor]) -> list[Any]:
            """Only this waits for the GPU."""
            return torch.cat(parts).cpu()[places].tolist()

        answers, confidences = in_order(likeliest), in_order(probabilities)
        other_answers = {name: in_order(parts) for name, parts in variants.items()}
        return [
            Prediction(
                candidates=list(
                    map(Candidate, map(own.__getitem__, answers[number]), confidences[number], strict=True)
                ),
                variants={name: own[said[number]] for name, said in other_answers.items()},
                shortened=shortened,
            )
            for number, (own, shortened) in enumerate(zip(names, batches.shortened(), strict=True))
        ]
