"""A manifest: what the cache knows of one data set folder, merged from immutable parts."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from reelqa.common.content import Contents
from reelqa.common.datasets import READERS, EmptyFolder, History, read_dataset, reader_of, relatives, usual_folder
from reelqa.common.datasets.splits import splits_by_video
from reelqa.common.errors import ReelError, first_few
from reelqa.common.files import NewerFormat, is_readable
from reelqa.common.progress import note
from reelqa.common.records import Clip, Dataset, Seen, with_spans

from .advice import extract_command
from .data_folder import DataFolder
from .description import Description
from .feature_set import FeatureSet, open_feature_sets
from .keys import feature_key, imported_key
from .log import Log
from .parts import LostPart, PartWriter, copies_of, is_hidden, list_parts, number_of, read_part
from .spec import FeatureSpec


class Manifest:
    """The last `questions` part describes the set. The `videos` parts log what became known of each video."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.cache = folder.parents[2]
        self.name = unquote(folder.parent.name)
        self.ref = f"{self.name}@{folder.name}"

    def parts(self, kind: str | None = None) -> list[Path]:
        try:
            return list_parts(self.folder, kind)
        except OSError as error:
            raise ReelError(f"cannot read {self.folder}: {error.strerror}") from error

    @cached_property
    def description(self) -> Description:
        """Raises ReelError where it is damaged, or none of it may be read."""
        parts = self.parts("questions")
        for part in reversed(parts):
            try:
                return Description(**read_part(part))
            except LostPart as error:
                raise ReelError(f"{error}. {self.remedy()}") from error
            except OSError as error:  # another user's, with a strict umask
                if part == parts[0]:
                    raise ReelError(f"cannot read {part}: {error.strerror}") from error
                note(f"Cannot read {part} ({error.strerror}): using the questions recorded before it.")
        if self.parts("videos"):
            raise ReelError(f"the questions in {self.folder} are missing. {self.remedy()}")
        return Description()

    def remedy(self, root: Path | None = None) -> str:
        """How to record the folder anew, with the model that made this set's features: another would redo them all."""
        likeliest = self._likeliest_features()
        if likeliest and likeliest.imported:
            return f"Run `cache import` again, as it was run for {self.name}."
        run = extract_command(self.cache, self.name, root, [likeliest.id] if likeliest else [])
        elsewhere = f" If its folder is elsewhere, add --data; if it has moved, then remove {self.folder}."
        return f"Run `{run}`; cached videos are not redone.{'' if root else elsewhere}"

    def _likeliest_features(self) -> FeatureSpec | None:
        """The set that holds most of these videos. Where none holds any, a set with no hashed videos was imported."""
        keys = {seen.key for seen in self.videos.values()}
        sets = [found for found in open_feature_sets(self.cache)[0] if not found.spec.per_person]

        def likelihood(found: FeatureSet) -> tuple[int, bool]:
            return len(keys & found.index.keys()), found.spec.imported == (not keys)

        return max(sets, key=likelihood).spec if sets else None

    def hidden_parts(self) -> list[Path]:
        """Those that this user or this version cannot read, and that may be sound."""
        closed = list(filter(is_hidden, self.parts()))
        return closed + [part for part, error in self.log.skipped.items() if not isinstance(error, LostPart)]

    def forgotten_videos(self) -> list[str]:
        """The videos whose content may have stood only in a part that is damaged or gone."""
        numbers = {number_of(part) for part in self.parts("videos")}
        if numbers and numbers == set(range(len(numbers))) and not self.log.skipped:
            return []
        return self.unrecorded_videos()

    def unrecorded_videos(self) -> list[str]:
        """The videos whose content, as it is now, the log does not have, and that have no imported features."""
        unknown = {video: clip for video, clip in self.known_clips.items() if not self.contents.remembered(clip)}
        imported = set()
        clips = with_spans(unknown, () if self.fault else self.description.questions)
        for found in open_feature_sets(self.cache)[0] if unknown else ():
            imported |= {clips[id].video for id, key in self.keys(found.spec, clips, {}).items() if key in found.index}
        return sorted(unknown.keys() - imported)

    @cached_property
    def fault(self) -> str | None:
        """Why the description cannot be read."""
        try:
            _ = self.description
        except ReelError as error:
            return str(error)
        return None

    @cached_property
    def log(self) -> Log:
        log = Log()
        for part in self.parts("videos"):
            try:
                log.add(read_part(part))
            except (LostPart, NewerFormat, OSError) as error:
                log.skipped[part] = error
        return log

    @property
    def videos(self) -> dict[str, Seen]:
        return self.log.videos

    @cached_property
    def data_folder(self) -> DataFolder:
        return DataFolder(self.folder.name, self.description)

    def has_moved_to(self, root: Path) -> bool:
        """A moved folder keeps its inode."""
        if self.fault or not self.data_folder.is_at(root):
            return False
        return self.data_folder.agrees_with(root, self.videos.values())

    @cached_property
    def root(self) -> Path:
        """Where the folder was recorded, unless it has since become `data/NAME` of the current one."""
        recorded, usual = self.data_folder.recorded_root, usual_folder(self.name)
        return usual.resolve() if not self.data_folder.is_at(recorded) and self.has_moved_to(usual) else recorded

    @property
    def is_here(self) -> bool:
        """Whether the very folder that was extracted is on this machine."""
        return self.data_folder.is_at(self.root)

    @cached_property
    def clips(self) -> dict[str, Clip]:
        return {clip.id: clip for clip in self.description.clips}

    @cached_property
    def all_clips(self) -> dict[str, Clip]:
        """With the spans."""
        return with_spans(self.clips, self.description.questions)

    @cached_property
    def known_clips(self) -> dict[str, Clip]:
        """Every video that the set has had, but for those that have moved."""
        if not self.fault:
            return {clip.id: clip for clip in self.description.former} | self.clips
        return {
            video: Clip(video, seen.path) for video, seen in self.videos.items() if video not in self.log.successors
        }

    @cached_property
    def splits(self) -> dict[str, str]:
        """Each video's split, when a question last named it. Format 1 has them in its questions alone."""
        if self.log.splits and not self.log.skipped:
            return dict(self.log.splits)
        splits: dict[str, str] = {}
        for part in self.parts("questions"):
            with suppress(ReelError, OSError):
                splits |= splits_by_video(read_part(part)["questions"])
        return splits | self.log.splits

    def read_folder(self, root: Path, stand_ins: Mapping[str, Clip] | None = None) -> Dataset:
        """Read the data set's folder as it is now, in the light of what it held before."""
        before = Description() if self.fault else self.description
        if before.reader:  # without its plug-in, the folder would be read as a user's own set
            READERS.find(before.reader, needed_by=root)
        known, history = dict(stand_ins or {}), self._history(before)
        for relative in self._relatives(root):  # what one has hashed is not hashed again, and may have been deleted
            known |= {id: clip for id, clip in relative.known_clips.items() if id in relative.videos}
            newer = {
                video: relative.videos[video]
                for video, versions in relative.log.replaced.items()
                if video in history.videos and history.videos[video].key in (seen.key for seen, _ in versions)
            }
            history = replace(history, videos={**relative.videos, **history.videos, **newer})
        dataset = read_dataset(self.name, root, known | self.known_clips, history)
        if gone := [name for name in before.sources if not os.path.lexists(root / name)]:
            dataset.notes.append(f"Read before, and now gone: {first_few(gone)}. The videos' features are kept.")
        return dataset

    def _relatives(self, root: Path) -> list[Manifest]:
        """Those of the other tasks of a published set, in the same folder."""
        found = []
        for name in relatives(self.name):
            for other in map(Manifest, sorted((self.cache / "datasets" / name).glob("*/"))):
                with suppress(ReelError):
                    found += [other] if other.has_moved_to(root) else []
        return found

    def _history(self, before: Description) -> History:
        replaced = [
            (seen, split_then or self.splits[video])
            for video, versions in self.log.replaced.items()
            for seen, split_then in versions
            if video in self.splits
        ]
        had_only_videos = before.clips and not before.questions
        return History(
            videos=self.videos,
            splits=self.splits,
            replaced=replaced,
            successors=self.log.successors,
            had_questions=not had_only_videos,
            unnamed=before.unnamed,
            unnamed_before=self._recorded_at() if before.format == 1 else 0,
            elsewhere={} if self.splits else self._splits_elsewhere(),
        )

    def _splits_elsewhere(self) -> dict[str, tuple[Seen | None, str]]:
        found: dict[str, tuple[Seen | None, str]] = {}
        for other in map(Manifest, sorted(self.folder.parent.glob("*/"), key=os.path.getmtime)):
            with suppress(ReelError):
                found |= {video: (other.videos.get(video), split) for video, split in other.splits.items()}
        return found

    def recorded_dataset(self) -> Dataset:
        return Dataset(
            name=self.name,
            root=self.root,
            clips=self.clips,
            questions=list(self.description.questions),
            sources=list(self.description.sources),
            aliases=self.description.aliases,
            faults=self.description.faults,
            spellings=self.description.spellings,
            metrics=tuple(self.description.metrics or reader_of(self.name).metrics),  # formats 1 and 2 do not say
        )

    def dataset(self) -> Dataset:
        """The data set as extracted, or read afresh where its folder is at hand and has changed."""
        recorded = self.recorded_dataset()
        if not self._folder_has_changed():
            return recorded
        away = self.data_folder.question_files_away(self.root)
        try:
            fresh = self.read_folder(self.root)
        except EmptyFolder:
            return recorded
        if away and not self.data_folder.has_new_questions(self.root, fresh.sources):
            note(f"Using the recorded questions of {self.name}, since {self.root} no longer has {first_few(away)}.")
            return recorded
        if fresh.questions != recorded.questions:
            note("\n".join([f"The questions or videos in {self.root} have changed: using the new ones.", *fresh.notes]))
        self._log_reading(fresh)
        left = set(fresh.moved.values())
        return replace(fresh, clips={id: clip for id, clip in self.clips.items() if id not in left} | fresh.clips)

    def _log_reading(self, dataset: Dataset) -> None:
        """A model may be trained on these splits before any `extract` records them.

        Moves count from the last `questions` part, so they are stored only along with the next one.
        """
        self._log_if_writable(self.news_in(dataset))
        self.log.add({"moved": dataset.moved})
        self.contents.seen |= dataset.contents

    def _log_if_writable(self, news: dict[str, dict[str, Any]]) -> None:
        if news:
            self.log.add(news)
            with suppress(ReelError):  # a cache that is only read serves all the same
                PartWriter(self.folder, "videos").write(news)

    def recognise(self, clips: Mapping[str, Clip]) -> dict[str, Seen]:
        """What each clip is now, as far as that is a recorded video. One that was only touched is hashed just once."""
        now = self.contents.recognise(clip for clip in clips.values() if not clip.span)
        rehashed = (video for video, seen in now.items() if seen != self.videos.get(video, seen))
        if touched := {video: now[video] for video in rehashed if now[video].key == self.videos[video].key}:
            self._log_if_writable({"videos": touched})
        return now

    def news_in(self, dataset: Dataset) -> dict[str, dict[str, Any]]:
        """What a reading adds to the log, as a part. It includes the splits that stand only in `questions` parts."""
        found: dict[str, Mapping[str, Any]] = {
            "videos": dataset.contents,
            "splits": self.splits | splits_by_video(dataset.questions),
        }
        news = {}
        for name, values in found.items():
            logged = getattr(self.log, name)
            if changes := {video: value for video, value in values.items() if logged.get(video) != value}:
                news[name] = changes
        return news

    def _recorded_at(self) -> int:
        part = self.parts("questions")[-1]
        return min((file.stat().st_mtime_ns for file in copies_of(part) if file.exists()), default=0)

    def _folder_has_changed(self) -> bool:
        try:
            changed = self.data_folder.changed_sources(self.root)
            recorded_at = self._recorded_at()
        except OSError:  # another user's files; the cache alone is enough
            return False
        if self.is_here:
            videos = (clip.path for clip in self.clips.values())
            has_changed = changed or self.data_folder.has_new_entries(self.root, videos, recorded_at)
            return bool(has_changed) and is_readable(self.root)
        if changed:
            raise ReelError(
                f"{self.root} is not the folder that {self.ref} was extracted from, and its {changed[0]} differs. "
                + self.remedy(self.root)
            )
        if not os.path.isdir(self.root) and os.path.isdir(usual := usual_folder(self.name)):
            note(
                f"Using {self.ref} as it was recorded from {self.root}, which is not here, and not {usual}. "
                f"For that folder: {self.remedy(usual)} Then give --dataset {self.name}."
            )
        return False

    @cached_property
    def contents(self) -> Contents:
        return Contents(self.root, self.videos)

    def keys(self, spec: FeatureSpec, clips: Mapping[str, Clip], seen: Mapping[str, Seen]) -> dict[str, str]:
        """The key that each clip's rows have in a feature set, if it holds them."""
        if not spec.imported:
            known = {id: clip for id, clip in clips.items() if clip.video in seen}
            return {id: feature_key(spec, seen[clip.video].key, clip) for id, clip in known.items()}
        if spec.settings["imported"]["dataset"] != self.ref:
            return {}
        then = ((clip, self.log.id_at_import(clip.video, spec.id)) for clip in clips.values())
        return {clip.id: imported_key(clip.span.clip_id(id) if clip.span else id) for clip, id in then if id}
