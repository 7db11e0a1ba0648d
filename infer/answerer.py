"""Answering questions about any video with a trained run."""

import os
import threading
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from reelqa.cache import FeatureCache, Rows
from reelqa.common.content import stamp
from reelqa.common.datasets import clip_beside, read_people, read_subtitles
from reelqa.common.datasets.files import tidy
from reelqa.common.datasets.times import make_span
from reelqa.common.errors import ReelError
from reelqa.common.limits import check_question
from reelqa.common.progress import note
from reelqa.common.records import Clip, Person, Question, Span
from reelqa.common.spacing import uniform_indices
from reelqa.extract import Extractor
from reelqa.extract.decode.frames import Frames, chosen_frames
from reelqa.train import Run
from reelqa.train.answers import calibrated, lacking_inputs, run_corpus
from reelqa.train.data.corpus import Corpus
from reelqa.train.data.videos import SIDE_INPUTS, Videos
from reelqa.train.heads.answering import as_shown
from reelqa.train.heads.base import Trace
from reelqa.train.heads.evidence import MOST_FRAMES, frame_evidence, shown_rows
from reelqa.train.scoring.calibration import Calibration

from .explanation import Answer, Explanation, as_confidences

REMEMBERED_VIDEOS = 16
OPTIONS = {"subtitles": "--subtitles", "people": "--metadata"}  # that fill each of a clip's fields

Location = Path | str
Time = float | str | None  # seconds, or m:ss


class Subject(NamedTuple):
    """What is being asked about."""

    videos: Videos
    blank: Question  # names the clips; it has no text
    path: Path | None  # of the one video or frame folder, where it is at hand


class Answerer:
    """A run, kept loaded. It remembers its last videos' features, so a further question only runs the head."""

    def __init__(self, run: Run, device: str, cache: FeatureCache) -> None:
        self.run = run
        self.head = run.load(device)
        self._device, self._cache = device, cache
        self._rows = lru_cache(REMEMBERED_VIDEOS)(self._extract)
        self._frames = lru_cache(2)(_read_frames)
        self._corpus: Corpus | None = None
        self._lock = threading.Lock()

    @classmethod
    def load(
        cls,
        run: Run | Location,
        device: str = "auto",
        cache: FeatureCache | Location | None = None,
        weights: Mapping[str, str] | None = None,
    ) -> Answerer:
        """`weights` maps a kind of feature to its backbone's name or path, if it is no longer where the run had it."""
        return cls(Run.open(run).with_weights(weights or {}), device, FeatureCache(cache))

    def ask(self, video: Location, question: str, **options: Any) -> Answer:
        """`video` is a file, a folder of frames, or a cached video's id. The options are those of `ask_many`."""
        return self.ask_many(video, [question], **options)[0]

    def ask_many(
        self,
        video: Location,
        questions: Sequence[str],
        *,
        candidates: Sequence[str] = (),
        decoding: str | None = None,
        subtitles: Location | None = None,
        metadata: Location | None = None,
        start: Time = None,
        end: Time = None,
    ) -> list[Answer]:
        """With `candidates`, choose among those options. With `start` or `end`, the questions are about that span.

        `subtitles` and `metadata` replace the files beside the video.
        """
        for number, text in enumerate(questions, 1):
            check_question(text, f"question {number}")
        with self._lock:
            subject = self._subject(video, make_span(start, end, str(video)), subtitles, metadata)
            if lacking := self._lacking(subject):
                note(f"{self.run.folder} was trained with {' and '.join(lacking)}, which {video} lacks.")
            asked = [self._question(subject, text, candidates) for text in questions]
            predictions = calibrated(self.run, self.head, asked, subject.videos, decoding)
        for question, prediction in zip(asked, predictions, strict=True):
            if prediction.shortened:
                note(f"The input for {question.text[:40]!r} was shortened to fit the model.")
        return [
            Answer(text, made.answer, made.candidates[0].probability, made.candidates, lacking, made.shortened)
            for text, made in zip(questions, predictions, strict=True)
        ]

    def explain(
        self,
        video: Location,
        question: str | Answer,
        candidates: Sequence[str] = (),
        *,
        subtitles: Location | None = None,
        metadata: Location | None = None,
        start: Time = None,
        end: Time = None,
    ) -> Explanation:
        """Each frame's evidence for the answer, and any denoising steps.

        In place of the question, give an answer that `ask` has returned for the same arguments.
        """
        inputs: dict[str, Any] = {"subtitles": subtitles, "metadata": metadata, "start": start, "end": end}
        answer = self.ask(video, question, candidates=candidates, **inputs) if isinstance(question, str) else question
        with self._lock:
            subject = self._subject(video, make_span(start, end, str(video)), subtitles, metadata)
            asked = self._question(subject, answer.question, candidates)
            evidence = frame_evidence(self.head, asked, subject.videos, answer.answer)
            steps = self._steps(asked, subject.videos, answer)
        times = None
        if evidence and (rows := shown_rows(subject.videos, asked.clip_ids[0])) and _name_frames(subject.videos):
            times = (rows.times + (asked.span.start if asked.span else 0)).tolist()
        return Explanation(answer=answer, **steps._asdict(), evidence=evidence, times=times)

    def _steps(self, question: Question, videos: Videos, answer: Answer) -> Trace:
        if not self.head.explains:
            return Trace([], [])
        blank, candidates = as_shown(self.head, question)
        calibration = Calibration(*self.run.calibration_of(question.form) or ())
        return as_confidences(self.head.explain(blank, videos, candidates), answer, calibration)

    def _question(self, subject: Subject, text: str, options: Sequence[str]) -> Question:
        given = tuple(filter(None, map(tidy, options)))
        if len(given) == 1:
            raise ReelError(f"{given[0][:80]!r} is the only option, and would be chosen whatever the video shows")
        return self.run.as_asked(subject.blank._replace(text=tidy(text), options=given))

    def frames(self, video: Location, *, start: Time = None, end: Time = None) -> np.ndarray | None:
        """uint8 [up to 16, H, W, 3]: the frames that the head sees, or some of them.

        None for a cached video whose file is not at hand.
        """
        frames = self.timed_frames(video, start=start, end=end)
        return frames.pixels.copy() if frames else None

    def timed_frames(self, video: Location, *, start: Time = None, end: Time = None, **inputs: Any) -> Frames | None:
        """The same, with their times. `inputs` are any `subtitles` and `metadata`."""
        with self._lock:
            return self._shown(self._subject(video, make_span(start, end, str(video)), **inputs))

    def _shown(self, subject: Subject) -> Frames | None:
        videos, question, path = subject
        if not path:
            return None
        rows = None if self.head.config.blind else shown_rows(videos, question.clip_ids[0])
        indices = tuple(rows.sources.tolist()) if rows and _name_frames(videos) else None
        return self._frames(path, len(rows.times) if rows else MOST_FRAMES, indices, question.span, stamp(str(path)))

    @property
    def side_files(self) -> list[str]:
        """The fields of a clip that the head reads: "subtitles", "people", both or neither."""
        return list(dict.fromkeys(SIDE_INPUTS[name] for name in self.head.side_inputs))

    @cached_property
    def extractor(self) -> Extractor:
        """Raises ReelError where a new video's features cannot be made."""
        return Extractor(self.run.features, self._device, imported_rows=self.head.config.rows_by_kind)

    def _extract(
        self, path: Path, people: tuple[Person, ...], span: Span | None, version: tuple[int, int]
    ) -> dict[str, Rows]:
        """`version` only keeps a changed file from being taken for the one remembered."""
        return self.extractor.rows(path, people, span) if self.run.features else {}

    def _subject(
        self, video: Location, span: Span | None, subtitles: Location | None = None, metadata: Location | None = None
    ) -> Subject:
        given = {"subtitles": subtitles, "people": metadata}
        for field, file in given.items():
            if file and field not in self.side_files:
                read = " and ".join(self.head.side_inputs) or "no subtitles or metadata"
                raise ReelError(f"{self.run.folder} was trained with {read}, so it cannot use {file}")
        if not os.path.exists(video):
            if subtitles or metadata:
                raise ReelError(f"{video}: no such file. A cached video brings its own subtitles and metadata.")
            return self._cached(str(video), span)
        path = Path(video).absolute()
        beside = [field for field in self.side_files if not given[field]]
        clip = clip_beside(path, beside) if beside else Clip(path.name, path.name)
        if subtitles:
            clip = clip._replace(subtitles=read_subtitles(Path(subtitles)))
        if metadata:
            clip = clip._replace(people=read_people(Path(metadata)))
        return self._from_file(path, clip, span)

    def _from_file(self, path: Path, whole: Clip, span: Span | None) -> Subject:
        clip = whole.during(span) if span else whole
        rows = self._rows(path, clip.people, span, stamp(str(path)))
        videos = Videos(
            {clip.id: clip}, self.run.specs, {kind: {clip.id: found}.__getitem__ for kind, found in rows.items()}
        )
        return Subject(self.head.config.visible(videos), Question("", "", whole.id, "", span=span), path)

    def _cached(self, name: str, span: Span | None) -> Subject:
        unknown = f"{name}: no such file or folder, and no video of this name in {self.run.dataset}"
        try:
            corpus = self._current_corpus(name, span)
        except ReelError as error:
            raise ReelError(f"{name}: no such file or folder, and it cannot be read from the cache: {error}") from error
        clips = corpus.dataset.clips
        video = corpus.find_video(name, corpus.dataset.name) or name
        blank = corpus.with_shots(Question("", "", video, "", span=span))
        if not all(clip in clips for clip in blank.video_ids):
            raise ReelError(unknown)
        if span and blank.shots:
            raise ReelError(f"{video} is a scene of several shots: give --start and --end with one of those")
        if changed := [clip for clip in blank.video_ids if corpus.has_changed(clip)]:
            file = corpus.dataset.root / clips[changed[0]].path
            raise ReelError(f"{file} has changed since it was extracted. Give that path. Or: {corpus.how_to_extract()}")
        if not corpus.has_features(blank):
            is_cut = span or any(question.span for question in corpus.dataset.questions if question.video == video)
            if is_cut and (path := corpus.file_of(video)):  # `extract` makes only the spans that its questions name
                return self._from_file(path, clips[video], span)
            remedy = (
                f"Its file is needed: {corpus.dataset.root / clips[video].path}" if is_cut else corpus.how_to_extract()
            )
            raise ReelError(
                f"{blank.clip_ids[0] if span else video} of {corpus.dataset.name} is not extracted. {remedy}"
            )
        videos = self.head.config.visible(corpus.videos)
        return Subject(videos, blank, corpus.file_of(video) if video in clips else None)

    def _current_corpus(self, name: str, span: Span | None) -> Corpus:
        """The one kept from earlier questions, unless it lacks this video as it is now: `extract` may have run."""
        if corpus := self._corpus:
            video = corpus.names.find(name, corpus.dataset.name) or name
            blank = corpus.with_shots(Question("", "", video, "", span=span))
            if corpus.has_features(blank) and not any(map(corpus.has_changed, blank.video_ids)):
                return corpus
        self._corpus = run_corpus(self.run, self._cache)
        return self._corpus

    def _lacking(self, subject: Subject) -> list[str]:
        lacking = lacking_inputs(self.head, subject.videos, [subject.blank])
        return [f"{name} ({OPTIONS[SIDE_INPUTS[name]]})" for name in lacking]


def _name_frames(videos: Videos) -> bool:
    """Whether the shown rows say which frames they are of. Imported ones do not."""
    return not videos.specs[videos.frame_kinds[0]].imported


def _read_frames(
    path: Path, count: int, indices: tuple[int, ...] | None, span: Span | None, version: tuple[int, int]
) -> Frames:
    """Those at `indices`, or else `count` evenly spaced ones."""
    return chosen_frames(
        path, lambda total: uniform_indices(total, count) if indices is None else np.array(indices), span
    )
