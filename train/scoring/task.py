"""A task: one run, split, data set and decoding. Each has a folder in the run, and never takes another's."""

import itertools
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from reelqa.common.errors import ReelError
from reelqa.common.files import json_digest, read_json, write_json
from reelqa.common.records import Question
from reelqa.train.data.corpus import Corpus
from reelqa.train.heads.base import Prediction
from reelqa.train.runs.record import Run

from .cross_validation import held_out_predictions
from .rows import answer_row, question_row

METRICS = "metrics.json"
PREDICTIONS = "predictions.jsonl"
GREEDY = "greedy"
FOLDS = "folds"  # in place of a split: all questions, each answered in cross-validation if the run has folds

Asked = tuple[str, ...]  # a question's video, id, text and answer, and then any span, options and other answers


@dataclass(frozen=True)
class EvalTask:
    run: Run
    corpus: Corpus
    split: str
    decoding: str | None

    @classmethod
    def of(cls, run: Run, corpus: Corpus, split: str | None, decoding: str | None) -> Self:
        """By default the folds, where the run was cross-validated on these questions; else test; else val."""
        task = cls(run, corpus, split or FOLDS, run.decoding(decoding))
        if task.held_out and task.decoding != run.decoding(None):
            raise ReelError(f"the folds of {run.folder} were scored with {run.decoding(None)} decoding, and no other")
        if not (split or task.held_out):
            task = replace(task, split="test" if corpus.labelled("test") else "val")
        if not task.questions:
            name = corpus.dataset.name
            raise ReelError(f"{name} has no {task.split} questions with answers. `reelqa predict` needs none.")
        return task

    @cached_property
    def questions(self) -> list[Question]:
        if self.split != FOLDS:
            return self.corpus.labelled(self.split)
        questions = self.corpus.labelled()
        if len({question.id for question in questions}) == len(questions):
            return questions
        return [question._replace(id=f"{question.split}-{question.id}") for question in questions]

    @cached_property
    def held_out(self) -> Sequence[Prediction | None] | None:
        """The folds' answers, if this task is scored by such. One is None where its video has no features."""
        if self.split != FOLDS or (stored := held_out_predictions(self.run, self.corpus)) is None:
            return None
        made = iter(stored)
        return [next(made) if self.corpus.has_features(question) else None for question in self.questions]

    @cached_property
    def asked(self) -> list[Asked]:
        return sorted(_asked(question_row(question) | answer_row(question)) for question in self.questions)

    @cached_property
    def data_digest(self) -> str:
        """Covers the questions and all that the run reads of their videos."""
        usable = filter(self.corpus.has_features, self.questions)
        clips = [self.corpus.videos.clips[clip] for clip in sorted({clip for q in usable for clip in q.clip_ids})]
        inputs = [(c.id, c.people, c.subtitles, [found.stored[c.id] for found in self.corpus.features]) for c in clips]
        contents = [sorted(self.corpus.fingerprints(question)) for question in self.questions]
        return json_digest([[question.as_hashed() for question in self.questions], contents, inputs])

    def labels(self) -> dict[str, str]:
        """What metrics.json says about what was scored."""
        return {
            "dataset": self.corpus.dataset.name,
            "dataset_ref": self.corpus.manifest.ref,
            "split": self.split,
            "data_digest": self.data_digest,
            "model_digest": self.run.model_digest,
        }

    def is_answered_by(self, metrics: dict[str, Any]) -> bool:
        """Whether scoring again would give the metrics in this task's folder."""
        return (metrics.get("data_digest"), metrics.get("model_digest")) == (self.data_digest, self.run.model_digest)

    def stored_metrics(self) -> dict[str, Any] | None:
        """Those that scoring would replace. They may be out of date."""
        if stored := read_metrics(self._folder()):
            return stored
        shared = self.run.folder / self.split  # see `_name_by_decoding`
        return read_metrics(shared) if self._is_own_set and self.decoding and self._may_replace(shared) else None

    def claim_folder(self) -> Path:
        _name_by_decoding(self.run.folder / self.split)
        return self._folder()

    def _folder(self) -> Path:
        """The first name that holds this task's earlier scores, or no scores."""
        return next(folder for folder in self._names() if self._may_replace(folder))

    def _names(self) -> Iterator[Path]:
        manifest = self.corpus.manifest
        name = manifest.folder.parent.name  # the data set's, made safe for a path
        plain = [f"{self.split}-{name}", f"{self.split}-{name}@{manifest.folder.name}"]
        for stem in itertools.chain([self.split] if self._is_own_set else [], plain[:1], _numbered(plain[1])):
            yield self.run.folder / folder_name(stem, self.decoding)

    @cached_property
    def _is_own_set(self) -> bool:
        """Another cache, or a folder that has moved, holds it under the same name and another id."""
        same_name = self.corpus.manifest.name == self.run.dataset.partition("@")[0]
        is_same = self.corpus.manifest.ref == self.run.dataset
        return is_same or (same_name and self.corpus.questions_digest() == self.run.questions_digest)

    def _may_replace(self, folder: Path) -> bool:
        if (stored := read_metrics(folder)) is None:
            return True
        if (stored["dataset"], stored.get("decoding", GREEDY)) != (self.corpus.dataset.name, self.decoding or GREEDY):
            return False
        if "dataset_ref" in stored:
            return stored["dataset_ref"] == self.corpus.manifest.ref or stored["data_digest"] == self.data_digest
        # Format 1 names the data set, but not which folder of that name.
        own_folder = folder.name in (self.split, folder_name(self.split, self.decoding))
        return (own_folder and self._is_own_set) or sorted(read_results(folder)) == self.asked


def usual_splits(run: Run) -> list[str]:
    """Where to look for the scores that `evaluate` gives by default."""
    return [FOLDS] if run.folds else ["test", "val"]


def folder_name(stem: str, decoding: str | None) -> str:
    return stem if decoding in (None, GREEDY) else f"{stem}-{decoding}"


def read_metrics(folder: Path) -> dict[str, Any] | None:
    """None where the folder holds no whole scores."""
    try:
        metrics = read_json(folder / METRICS) if os.path.isfile(folder / PREDICTIONS) else None
    except ReelError:
        return None
    return metrics | {"folder": folder.name} if isinstance(metrics, dict) else None


def read_system_metrics(folder: Path) -> dict[str, Any] | None:
    """None unless `score` wrote this folder."""
    metrics = read_metrics(folder)
    return metrics if metrics and "predictions_file" in metrics else None


def read_results(folder: Path) -> dict[Asked, dict[str, Any]]:
    """Each question's row of the predictions."""
    try:
        rows = [json.loads(line) for line in (folder / PREDICTIONS).read_bytes().splitlines()]
    except ValueError as error:
        raise ReelError(f"{folder / PREDICTIONS} is damaged: remove it, and it is made again") from error
    return {_asked(row): row for row in rows}


def _asked(row: dict[str, Any]) -> Asked:
    particulars = (str(row[name]) for name in ("start", "end", "options", "other_answers") if name in row)
    return row["video"], row["id"], row["question"], row["answer"], *particulars


def _numbered(name: str) -> Iterator[str]:
    return itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))


def _name_by_decoding(folder: Path) -> None:
    """Format 1 wrote every decoding's scores to the folder that is greedy's. Move another's to its own."""
    stored = read_metrics(folder)
    if stored is None or (name := folder_name(folder.name, stored.get("decoding"))) == folder.name:
        return
    vacant = next(path for path in map(folder.with_name, _numbered(name)) if not path.exists())
    try:
        folder.rename(vacant)
    except OSError as error:
        raise ReelError(f"cannot move {folder} to {vacant}: {error.strerror}") from error
    write_json(vacant / METRICS, stored | {"folder": vacant.name})
