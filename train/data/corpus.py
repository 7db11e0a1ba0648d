"""A data set's questions joined with its cached features."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from reelqa.cache import FeatureCache, Features, Manifest
from reelqa.cache.advice import how_to_get
from reelqa.cache.keys import imported_key
from reelqa.common.datasets import video_names
from reelqa.common.datasets.finder import VideoFinder
from reelqa.common.datasets.videos import written_folder
from reelqa.common.errors import ReelError, first_few
from reelqa.common.files import is_readable, json_digest
from reelqa.common.grouping import grouped
from reelqa.common.records import Dataset, Question

from .videos import Videos


class Corpus:
    def __init__(self, cache: FeatureCache, manifest: Manifest, dataset: Dataset, features: Sequence[str]) -> None:
        """`features` are kinds, or feature sets' ids or models."""
        self.cache, self.manifest = cache, manifest
        self.dataset = dataset
        self.features: list[Features] = [cache.select(manifest, name, dataset.all_clips) for name in features]
        self.videos = Videos.cached(dataset.all_clips, self.features)

    def with_questions(self, questions: Sequence[Question]) -> Corpus:
        """One that also has the spans of these further questions, as far as the cache holds them."""
        if all(clip in self.videos.clips for question in questions if question.span for clip in question.clip_ids):
            return self
        dataset = replace(self.dataset, questions=[*self.dataset.questions, *questions])
        return Corpus(self.cache, self.manifest, dataset, [found.spec.id for found in self.features])

    @cached_property
    def _usable(self) -> set[str]:
        return {clip for clip in self.dataset.all_clips if all(clip in found for found in self.features)}

    def has_features(self, question: Question) -> bool:
        return self._usable.issuperset(question.clip_ids)

    def labelled(self, split: str | None = None) -> list[Question]:
        return self.dataset.labelled(split)

    def usable(self, split: str | None = None) -> list[Question]:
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

    @cached_property
    def names(self) -> VideoFinder:
        return video_names(self.dataset, self.manifest.log.successors)

    @cached_property
    def _old_places(self) -> dict[str, list[Path]]:
        return grouped((new, self.dataset.root / old) for old, new in self.manifest.log.successors.items())

    def find_video(self, name: str, where: str) -> str | None:
        """The id of the cached video that a name from outside the set means. A path must lead to the set's own file."""
        video = self.names.find(name, where)
        if video is None or not (folder := written_folder(name)):
            return video
        place = self.dataset.root / self.dataset.clips[video].path

        def leads_to(path: Path) -> bool:
            is_its_ending = f"/{written_folder(str(path))}".casefold().endswith(f"/{folder}".casefold())
            return is_its_ending or os.path.realpath(folder) == os.path.realpath(path.parent)

        if not any(map(leads_to, [place, *self._old_places.get(video, ())])):
            raise ReelError(f"{where}: {name}: no such file. If you mean the cached {place}, give its id, {video}.")
        return video

    def has_changed(self, video: str) -> bool:
        """Whether a video's file is at hand, and is no longer the one that was extracted."""
        if not (recorded := self.manifest.videos.get(video)):
            return False
        now = self.manifest.contents.recognise([self.dataset.clips[video]]).get(video)
        return now is None or now.key != recorded.key

    def file_of(self, video: str) -> Path | None:
        """A video's file or frame folder, if it is at hand, readable and unchanged."""
        path = self.dataset.root / self.dataset.clips[video].path
        return path if is_readable(path) and not self.has_changed(video) else None

    def how_to_extract(self) -> str:
        return how_to_get(self.cache.path, self.dataset.name, self.dataset.root, [f.spec for f in self.features])

    def require_any_features(self, questions: Sequence[Question]) -> None:
        if not any(map(self.has_features, questions)):
            raise ReelError(f"none of the {len(questions):,} questions has features. {self.how_to_extract()}")

    def require_features(self, questions: Sequence[Question], remedy: str = "") -> None:
        lacking = [question for question in questions if not self.has_features(question)]
        if not (videos := sorted({question.video for question in lacking})):
            return
        clips, root = self.dataset.clips, self.dataset.root
        whole = {clip for question in lacking if not question.span for clip in question.clip_ids} - self._usable
        needed = sorted(whole | {question.video for question in lacking if question.span})
        causes = []
        if changed := [clip for clip in needed if clip in clips and self.has_changed(clip)]:
            causes.append(f"Changed since they were extracted: {first_few(changed)}.")
        absent = [clip for clip in needed if clip not in clips or not os.path.exists(root / clips[clip].path)]
        if absent and not remedy:
            causes.append(f"Not in {root}, where they must be first: {first_few(absent)}.")
        advice = " ".join([*causes, remedy or self.how_to_extract()])
        raise ReelError(
            f"features are missing for {len(videos):,} videos of {self.dataset.name} ({first_few(videos)}), which have "
            f"{len(lacking):,} of the {len(questions):,} questions. {advice} "
            "Or go on with --skip-missing: in a score, questions without features count as wrong."
        )

    def fingerprints(self, question: Question) -> set[str]:
        """What recognises a question's videos in any data set: their content and, where imported, their ids."""
        seen, imported = self.manifest.contents.seen, [found for found in self.features if found.spec.imported]
        marks = set()
        for clip in question.video_ids:
            own = {found.stored[clip] for found in imported if clip in found.stored}
            if clip in seen:
                own.add(seen[clip].key)
            marks |= own or {imported_key(clip)}
        return marks

    def earlier_contents(self, question: Question) -> set[str]:
        """What a question's videos were before they were replaced, perhaps only by another encoding."""
        return {seen.key for clip in question.video_ids for seen, _ in self.manifest.log.replaced.get(clip, ())}

    def questions_digest(self) -> str:
        """Recognises the training questions in another cache."""
        return json_digest([(q.video, q.text, q.answer, *q.particulars) for q in self.labelled("train")])

    def digest(self, questions: Sequence[Question]) -> str:
        """Covers everything that training on these questions reads."""
        ids = sorted({clip for question in questions for clip in question.clip_ids})
        # A span's id tells it, and earlier runs' digests have no such field.
        clips = [(self.videos.clips[clip][:-1], [found.stored[clip] for found in self.features]) for clip in ids]
        return json_digest([[question.as_hashed() for question in questions], clips])

    def content_digest(self, questions: Sequence[Question]) -> str:
        """As `digest`, but blind to what the videos are called and where they lie."""

        def inputs(id: str) -> list[object]:
            clip = self.videos.clips[id]
            return [clip.people, clip.subtitles, [found.stored[id] for found in self.features]]

        digests = {clip: json_digest(inputs(clip)) for clip in {clip for q in questions for clip in q.clip_ids}}
        return json_digest(
            [(q.split, q.text, q.answer, [digests[clip] for clip in q.clip_ids], *q.particulars) for q in questions]
        )
