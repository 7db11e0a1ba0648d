"""What a run learns from: the questions of one data set or of several, as a head gets them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple, Self

from reelqa.cache import Rows
from reelqa.common.errors import ReelError
from reelqa.common.files import json_digest
from reelqa.common.progress import note
from reelqa.common.records import Question, in_fixed_order

from .corpus import Corpus
from .videos import Videos


class Part(NamedTuple):
    """One data set's share."""

    corpus: Corpus
    train: list[Question]
    val: list[Question]


@dataclass(frozen=True)
class TrainingData:
    parts: Sequence[Part]

    @classmethod
    def by_splits(cls, corpora: Sequence[Corpus]) -> Self:
        """A video that one set holds out is not trained on through another."""
        parts = []
        for corpus in corpora:
            train = usable = corpus.usable("train")
            if held_out := set().union(*(_held_out(other) for other in corpora if other is not corpus)):
                train = [question for question in usable if held_out.isdisjoint(corpus.fingerprints(question))]
            if usable and not train:
                raise ReelError(f"all training videos of {corpus.dataset.name} are val or test videos of another set")
            if left_out := len(usable) - len(train):
                note(f"Left out: {left_out:,} questions of {corpus.dataset.name} on another set's val or test videos.")
            parts.append(Part(corpus, train, corpus.usable("val")))
        return cls(parts)

    @classmethod
    def whole(cls, corpora: Sequence[Corpus]) -> Self:
        """Every question that has an answer is trained on."""
        return cls([Part(corpus, corpus.usable(), []) for corpus in corpora])

    def with_val_in_train(self) -> TrainingData:
        return TrainingData([Part(corpus, train + val, []) for corpus, train, val in self.parts])

    @property
    def first(self) -> Corpus:
        return self.parts[0].corpus

    @cached_property
    def train(self) -> list[Question]:
        """A question with several answers is an example for each."""
        named = (self._named(part, question) for part in self.parts for question in part.train)
        return [example for question in named for example in _with_each_answer(question)]

    @cached_property
    def val(self) -> list[list[Question]]:
        """Of each set."""
        return [[self._named(part, question) for question in part.val] for part in self.parts]

    @cached_property
    def videos(self) -> Videos:
        if len(self.parts) == 1:
            return self.first.videos
        owners = {_id(part, id): (part.corpus.videos, id) for part in self.parts for id in part.corpus.videos.clips}
        clips = {name: videos.clips[id]._replace(id=name) for name, (videos, id) in owners.items()}

        def rows(kind: str, name: str) -> Rows:
            videos, id = owners[name]
            return videos.rows[kind](id)

        specs = self.first.videos.specs
        return Videos(clips, specs, {kind: partial(rows, kind) for kind in specs})

    def _named(self, part: Part, question: Question) -> Question:
        """Two sets may each have a video of one name."""
        if len(self.parts) == 1:
            return question
        return question._replace(video=_id(part, question.video), shots=tuple(_id(part, id) for id in question.shots))

    def digest(self) -> str:
        return self._joined(Corpus.digest)

    def content_digest(self) -> str:
        return self._joined(Corpus.content_digest)

    def _joined(self, digest: Callable[[Corpus, Sequence[Question]], str]) -> str:
        digests = [digest(corpus, train + val) for corpus, train, val in self.parts]
        return digests[0] if len(digests) == 1 else json_digest(digests)


def _id(part: Part, clip: str) -> str:
    return f"{part.corpus.manifest.ref}:{clip}"


def _held_out(corpus: Corpus) -> set[str]:
    return {mark for q in corpus.dataset.questions if q.split != "train" for mark in corpus.fingerprints(q)}


def _with_each_answer(question: Question) -> list[Question]:
    """Where an option is the answer, the other right ones are no rivals to it."""
    if not (question.other_answers or question.options):
        return [question]
    wrong = [option for option in question.options if not question.accepts(option)]
    return [
        question._replace(
            answer=answer, other_answers=(), options=question.options and in_fixed_order([answer, *wrong])
        )
        for answer in question.answers
    ]
