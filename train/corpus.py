"""A data set's questions joined with its cached features."""

from collections.abc import Sequence
from functools import cached_property

from ..cache import FeatureCache, Features, Manifest
from ..common.errors import ReelError
from ..common.files import json_digest
from ..common.records import Dataset, Question
from .videos import Videos


class Corpus:
    def __init__(self, cache: FeatureCache, manifest: Manifest, dataset: Dataset, features: Sequence[str]) -> None:
        """`features` are kinds or feature set ids."""
        self.manifest = manifest
        self.dataset = dataset
        self.features: list[Features] = [cache.select(manifest, name, dataset.clips) for name in features]
        self.videos = Videos.cached(dataset.clips, self.features)
        if len(self.videos.specs) < len(features):
            raise ReelError(f"--features {','.join(features)} names two feature sets of one kind")

    @cached_property
    def _usable(self) -> set[str]:
        return {clip for clip in self.dataset.clips if all(clip in found for found in self.features)}

    def has_features(self, question: Question) -> bool:
        return not self.features or self._usable.issuperset(question.clip_ids)

    def labelled(self, split: str) -> list[Question]:
        return [question for question in self.dataset.split(split) if question.answer is not None]

    def usable(self, split: str) -> list[Question]:
        return list(filter(self.has_features, self.labelled(split)))

    def require_features(self, questions: Sequence[Question]) -> None:
        lacking = [question for question in questions if not self.has_features(question)]
        if videos := sorted({question.video for question in lacking}):
            raise ReelError(
                f"features are missing for {len(videos):,} videos of {self.dataset.name} "
                f"({', '.join(videos[:3])}{', ...' * (len(videos) > 3)}), with {len(lacking):,} of its "
                f"{len(questions):,} questions. Run `reelqa extract --dataset {self.dataset.name} --data "
                f"{self.dataset.root}`, or go on with --skip-missing: test questions without features count as wrong."
            )

    def questions_digest(self) -> str:
        """Recognises the training questions in another cache."""
        return json_digest([(q.video, q.text, q.answer) for q in self.labelled("train")])

    def digest(self) -> str:
        """Covers everything that training reads."""
        questions = self.usable("train") + self.usable("val")
        ids = sorted({clip for question in questions for clip in question.clip_ids} & self.dataset.clips.keys())
        clips = [(self.dataset.clips[clip], [found.stored[clip] for found in self.features]) for clip in ids]
        return json_digest([questions, clips])
