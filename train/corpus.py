"""A data set's questions joined with its cached features."""

from collections.abc import Sequence
from functools import cached_property

from ..cache import FeatureCache, Features, Manifest
from ..cache.keys import imported_key
from ..common.datasets.files import some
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

    @cached_property
    def _usable(self) -> set[str]:
        return {clip for clip in self.dataset.clips if all(clip in found for found in self.features)}

    def has_features(self, question: Question) -> bool:
        return self._usable.issuperset(question.clip_ids)

    def labelled(self, split: str) -> list[Question]:
        return [question for question in self.dataset.split(split) if question.answer is not None]

    def usable(self, split: str) -> list[Question]:
        return list(filter(self.has_features, self.labelled(split)))

    @cached_property
    def _scenes(self) -> dict[str, tuple[str, ...]]:
        shots: dict[str, set[str]] = {}
        for question in self.dataset.questions:
            shots.setdefault(question.video, set()).update(question.shots)
        return {scene: tuple(sorted(found)) for scene, found in shots.items() if found}

    def with_shots(self, question: Question) -> Question:
        """A new question that names a scene is about the shots that the set's own questions name."""
        return question._replace(shots=question.shots or self._scenes.get(question.video, ()))

    def require_features(self, questions: Sequence[Question], remedy: str = "") -> None:
        lacking = [question for question in questions if not self.has_features(question)]
        if videos := sorted({question.video for question in lacking}):
            name = self.dataset.name
            remedy = remedy or f"Run `reelqa extract --dataset {name} --data {self.dataset.root}`."
            raise ReelError(
                f"features are missing for {len(videos):,} videos of {name} ({some(videos, 3)}), which have "
                f"{len(lacking):,} of the {len(questions):,} questions. {remedy} "
                "Or go on with --skip-missing: in a score, questions without features count as wrong."
            )

    def fingerprints(self, question: Question) -> set[str]:
        """What recognises a question's videos in any data set: their content or, where that is unknown, their ids."""
        seen = self.manifest.videos
        return {seen[clip].key if clip in seen else imported_key(clip) for clip in question.clip_ids}

    def questions_digest(self) -> str:
        """Recognises the training questions in another cache."""
        return json_digest([(q.video, q.text, q.answer) for q in self.labelled("train")])

    def digest(self) -> str:
        """Covers everything that training reads."""
        questions = self.usable("train") + self.usable("val")
        ids = sorted({clip for question in questions for clip in question.clip_ids} & self.dataset.clips.keys())
        clips = [(self.dataset.clips[clip], [found.stored[clip] for found in self.features]) for clip in ids]
        return json_digest([questions, clips])
