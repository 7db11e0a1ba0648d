"""Writing a manifest."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from reelqa.common.content import Contents
from reelqa.common.files import digest, file_digest
from reelqa.common.records import Clip, Dataset, Seen

from .description import Description
from .feature_set import FeatureSet
from .keys import box_key, span_key
from .manifest import Manifest
from .parts import PartWriter, encode_part, mend_part
from .spec import DECODING, FeatureSpec


class ManifestWriter:
    """Records one data set folder. It writes nothing while nothing has changed."""

    def __init__(self, manifest: Manifest, dataset: Dataset) -> None:
        self.manifest = manifest
        self._contents = Contents(dataset.root.resolve(), manifest.videos | dataset.contents)
        self._just_read = dataset.contents
        self._log = PartWriter(manifest.folder, "videos")
        self._pending: dict[str, dict[str, Any]] = defaultdict(dict, manifest.news_in(dataset))
        self._rehashed = set(self._pending["videos"])
        # A cache that may only be read can still tell that all is cached.
        self._only_reading = not os.access(manifest.folder, os.W_OK) and self._is_recorded(dataset)
        if not self._only_reading:
            self._describe(dataset)

    def _is_recorded(self, dataset: Dataset) -> bool:
        manifest = self.manifest
        if manifest.fault or self._pending["videos"]:
            return False
        return manifest.clips == dataset.clips and manifest.recorded_dataset().questions == dataset.questions

    def _describe(self, dataset: Dataset) -> None:
        manifest = self.manifest
        # A file that named them may only have been moved away for a while.
        former = manifest.known_clips.keys() - dataset.clips.keys() - set(dataset.moved.values())
        description = Description(
            root=str(dataset.root.resolve()),
            first_root=self._first_root(dataset),
            reader=dataset.reader,
            metrics=dataset.metrics,
            sources={name: file_digest(dataset.root / name) for name in sorted(dataset.sources)},
            clips=sorted(dataset.clips.values(), key=lambda clip: clip.id),
            former=[manifest.known_clips[id] for id in sorted(former)],
            unnamed=dataset.unnamed,
            aliases=dataset.aliases,
            faults=dataset.faults,
            spellings=dataset.spellings,
            questions=dataset.questions,
        )
        for part in manifest.parts():
            with suppress(OSError):
                mend_part(part)
        parts = manifest.parts("questions")
        if manifest.fault or not parts or digest(encode_part(vars(description))) not in parts[-1].name:
            self._pending["moved"] |= dataset.moved
            self._pending["kept"] |= dict.fromkeys(self._outdated_keys(dataset), True)
            self.flush()  # first, since they cannot be told from the new description
            PartWriter(manifest.folder, "questions").write(vars(description))
        if not manifest.parts("videos"):  # even with nothing to say, so that a manifest without one has lost it
            self._log.write({})
        self.flush()

    def _first_root(self, dataset: Dataset) -> str:
        manifest = self.manifest
        is_recorded = not manifest.fault and manifest.description.root
        return manifest.data_folder.first_root if is_recorded else str(dataset.root.resolve())

    def _outdated_keys(self, dataset: Dataset) -> Iterator[str]:
        """The keys of the spans and boxes that the new description no longer has."""
        manifest, log = self.manifest, self.manifest.log
        for id, clip in (manifest.known_clips | ({} if manifest.fault else manifest.all_clips)).items():
            is_unchanged = id in dataset.all_clips and dataset.all_clips[id].people == clip.people
            if is_unchanged or clip.video not in log.videos:
                continue
            for seen in log.videos[clip.video], *(seen for seen, _ in log.replaced.get(clip.video, ())):
                if clip.span and id not in dataset.all_clips:
                    yield span_key(seen.key, clip.span)
                if any(person.box for person in clip.people):
                    yield box_key(span_key(seen.key, clip.span), clip.people)

    def path(self, clip: Clip) -> str:
        return self._contents.path(clip)

    def remembered(self, clip: Clip) -> str | None:
        """The content key of a video that is unchanged since it was hashed, or is no longer on disk."""
        seen = self._just_read.get(clip.id) or self._contents.remembered(clip)
        return seen.key if seen else None

    def identify(self, clip: Clip) -> str:
        """A video's content key, hashed if need be. Safe in threads; raises OSError where the video cannot be read."""
        return self.note(clip, self._contents.remembered(clip) or self._contents.hash(clip))

    def note(self, clip: Clip, seen: Seen) -> str:
        log = self.manifest.log
        if log.videos.get(clip.id) != seen or clip.id in log.without_receipts:
            self._pending["videos"][clip.id] = seen
            self._rehashed.add(clip.id)
        return seen.key

    def is_checked(self, content: str) -> bool:
        """Whether today's decoder is known to give this video the frames that the first one gave."""
        return self.manifest.log.checked.get(content) == DECODING

    def note_checked(self, content: str) -> None:
        self._pending["checked"][content] = DECODING

    def note_stored(self, spec: FeatureSpec, clips: Iterable[Clip]) -> None:
        """These clips have rows in a feature set, so that `verify` can miss them."""
        noted = self.manifest.log.stored.get(spec.id, set())
        new = sorted(clip.id for clip in clips if clip.id not in noted or clip.video in self._rehashed)
        if new and not spec.per_person:  # a box key changes with its boxes too
            self._pending["stored"][spec.id] = new

    def note_if_dropped(self, features: FeatureSet) -> None:
        """The user has removed a feature set's folder, so the rows that it had are not missed."""
        if features.spec.id in self.manifest.log.stored and not os.path.isdir(features.folder):
            del self.manifest.log.stored[features.spec.id]
            self._pending["dropped"][features.spec.id] = True

    def note_import(self, feature_set: str) -> None:
        """Its keys are the ids that the videos have now."""
        self._pending["imported"][feature_set] = True
        self.flush()

    def flush(self) -> None:
        # Copied first, since threads go on adding. Entries stay pending until they are on disk.
        news = {name: dict(entries) for name, entries in list(self._pending.items()) if entries}
        recorded = self.manifest.videos
        has_new_videos = any(recorded.get(video) != seen for video, seen in news.get("videos", {}).items())
        if news and (has_new_videos or not self._only_reading):
            self._log.write(news)
        for name, entries in news.items():
            for key in entries:
                del self._pending[name][key]
