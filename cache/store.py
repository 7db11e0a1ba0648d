"""The cache folder: finding a data set and its features in it."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import numpy as np

from reelqa.common.datasets import usual_folder
from reelqa.common.errors import ReelError
from reelqa.common.files import NewerFormat
from reelqa.common.progress import note
from reelqa.common.records import Clip, Dataset, Seen

from .advice import command, default_cache, extract_command, how_to_get
from .data_folder import folder_id
from .feature_set import FeatureSet, open_feature_sets, read_spec
from .folders import list_names
from .lease import lease
from .manifest import Manifest
from .naming import sets_named, told_apart
from .parts import is_hidden
from .recording import ManifestWriter
from .shard import Rows, Shard
from .spec import BUILT_IN_KINDS, FeatureSpec


class Features(Mapping[str, np.ndarray]):
    """One data set's features of one kind: video id to a read-only fp16 array [rows, dim]."""

    def __init__(self, features: FeatureSet, keys: Mapping[str, str], remedy: str = "") -> None:
        """`keys` are those of `Manifest.keys`, and `remedy` says how to make damaged rows anew."""
        self.spec = features.spec
        self._set, self._remedy = features, remedy
        self.stored = {video: key for video, key in keys.items() if key in features.index}  # checksums untested

    def _locate(self, video: str) -> tuple[Shard, int]:
        if place := self._set.locate(self.stored[video]):
            return place
        raise ReelError(f"the features of {video} in {self._set.folder} are damaged. {self._remedy}")

    def __getitem__(self, video: str) -> np.ndarray:
        shard, number = self._locate(video)
        return shard.values(number)

    def rows(self, video: str) -> Rows:
        """The values with each row's source and time."""
        shard, number = self._locate(video)
        return shard.rows(number)

    def __contains__(self, video: object) -> bool:
        return isinstance(video, str) and video in self.stored and self.stored[video] in self._set

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)


class FeatureCache:
    """The cache at `path`, else at $REELQA_CACHE, else in the user's cache folder."""

    def __init__(self, path: Path | str | FeatureCache | None = None) -> None:
        if isinstance(path, FeatureCache):
            path = path.path
        self.path: Path = Path(path).expanduser().absolute() if path else default_cache()
        self._noted: set[str] = set()
        self._last_read: Manifest | None = None  # kept for `recording`, which would otherwise parse it all again

    def features(self, dataset: str | None = None, kind: str = "clip") -> Features:
        """`kind` may also be a feature set's id or its model's name. A video whose file has changed is left out."""
        return self.select(self.manifest(dataset), kind)

    def feature_sets(self) -> list[FeatureSet]:
        return open_feature_sets(self.path)[0]

    def feature_set(self, spec: FeatureSpec) -> FeatureSet:
        """The set that `spec` makes, which may be empty so far."""
        folder = self.path / "features" / spec.id
        try:
            read_spec(folder)
        except NewerFormat:
            raise
        except ReelError:
            pass  # there is none yet, or `FeatureSet.mend` will write it anew
        return FeatureSet(folder, spec)

    def fitting(self, manifest: Manifest, name: str | None, clips: Mapping[str, Clip] | None = None) -> list[Features]:
        """The sets that hold any of a data set's videos as they are now: all, or those of a kind, id or model."""
        sets, faults = open_feature_sets(self.path)
        named = sets if name is None else sets_named(sets, name)
        clips = manifest.all_clips if clips is None else clips
        seen = manifest.recognise(clips) if named else {}
        fitting = []
        for found in named:
            remedy = how_to_get(self.path, manifest.name, manifest.root, [found.spec])
            fitting.append(Features(found, manifest.keys(found.spec, clips, seen), remedy))
            if found.unreadable:
                path, cause = next(iter(found.unreadable.items()))
                self._note_once(f"Passing over {len(found.unreadable):,} files that cannot be read ({path}: {cause}).")
        for folder, cause in faults.items():
            if name in (None, folder.name, folder.name.partition("-")[0]):
                self._note_once(f"Passing over the feature set {folder.name}: {cause}")
        return list(filter(None, fitting))

    def _note_once(self, text: str) -> None:
        if text not in self._noted:
            self._noted.add(text)
            note(text)

    def select(self, manifest: Manifest, name: str, clips: Mapping[str, Clip] | None = None) -> Features:
        """The one set that a kind, id or model's name means for a data set."""
        fitting = self.fitting(manifest, name, clips)
        if len(fitting) > 1:
            by_model = ", or by the model's name" if len({found.spec.origin for found in fitting}) > 1 else ""
            raise ReelError(
                f"several {name} feature sets fit {manifest.name}. "
                f"Choose with --features ID{by_model}:{_listed(fitting)}"
            )
        if not fitting:
            lack = f"the cache {self.path} has no {name} features for {manifest.name}"
            others = self.fitting(manifest, None, clips)
            held = f" It has:{_listed(others)}" if others else ""
            raise ReelError(f"{lack}. {self._how_to_get(manifest, name)}{held}")
        return fitting[0]

    def _how_to_get(self, manifest: Manifest, name: str) -> str:
        specs = [found.spec for found in sets_named(self.feature_sets(), name)]
        if len(specs) == 1 and (name == specs[0].id or not specs[0].imported):
            return how_to_get(self.path, manifest.name, manifest.root, specs)
        if name in BUILT_IN_KINDS:
            return f"Run `{extract_command(self.path, manifest.name, manifest.root, [name])}`."
        return f"Extract them first, or give a kind, id or model that `{command(self.path, 'cache', 'ls')}` shows."

    def open_manifests(self) -> tuple[list[Manifest], dict[Path, str]]:
        """The manifests, damaged ones included, and the folders that this user may not read with the cause."""
        manifests, faults = [], {}
        for name in list_names(self.path / "datasets"):
            folder = self.path / "datasets" / name
            try:
                inside = [Manifest(folder / entry) for entry in list_names(folder)]
            except OSError as error:
                faults[folder] = f"cannot read {folder}: {error.strerror}"
                continue
            for manifest in inside:
                try:
                    parts = manifest.parts()
                except ReelError as error:
                    faults[manifest.folder] = str(error)
                    continue
                if parts and all(is_hidden(part) for part in parts):
                    faults[manifest.folder] = f"cannot read {parts[0]}: Permission denied"
                elif parts:
                    manifests.append(manifest)
        return manifests, faults

    def manifests(self) -> list[Manifest]:
        return self.open_manifests()[0]

    def manifest(self, dataset: str | None = None) -> Manifest:
        """The data set called NAME or NAME@FOLDER_ID, or the only one. It never guesses between two folders."""
        everything, faults = self.open_manifests()
        named = [manifest for manifest in everything if dataset in (None, manifest.name, manifest.ref)]
        if not named:
            held = f"It holds {', '.join(sorted({m.name for m in everything}))}. " if everything else ""
            hidden = "".join(f"It may be one that is another user's ({cause}). " for cause in list(faults.values())[:1])
            first = extract_command(self.path, (dataset or "NAME").partition("@")[0])
            raise ReelError(
                f"the cache {self.path} has no data set{f' {dataset!r}' if dataset else ''}. "
                f"{held}{hidden}Run `{first}` first, or give another --cache."
            )
        if len(named) > 1 and len({manifest.name for manifest in named}) == 1:
            named = _likely_meant(named, self.manifest_of(named[0].name, usual_folder(named[0].name)))
        if len(named) > 1:
            names = [manifest.name for manifest in named]
            choices = "".join(
                f"\n  {m.ref if names.count(m.name) > 1 else m.name}  ({'damaged' if m.fault else m.root})"
                for m in named
            )
            raise ReelError(f"the cache holds several data sets. Choose one with --dataset:{choices}")
        return named[0]

    def manifest_of(self, name: str, root: Path) -> Manifest:
        """The manifest of one folder, which may be empty so far. A folder that was moved keeps the one that it had."""
        if not name.strip(".") or "@" in name:
            raise ReelError(f"{name!r} cannot name a data set: use letters, digits, - and _")
        own = Manifest(self.path / "datasets" / quote(name, safe="") / (folder_id(root) or "absent"))
        namesakes = () if os.path.isdir(own.folder) else map(Manifest, sorted(own.folder.parent.glob("*/")))
        return next((manifest for manifest in namesakes if manifest.has_moved_to(root)), own)

    def read_dataset(self, name: str, root: Path | str | None = None) -> Dataset:
        """Read the folder `root` (default `data/NAME`) as `extract` does: its videos keep their recorded splits."""
        root = usual_folder(name) if root is None else Path(root).expanduser()
        self._last_read = self.manifest_of(name, root)
        return self._last_read.read_folder(root)

    @contextmanager
    def recording(self, dataset: Dataset) -> Iterator[ManifestWriter]:
        """Record a data set's questions now, and its videos' keys as they are found. Write shards inside this."""
        manifest = self.manifest_of(dataset.name, dataset.root)
        if self._last_read and self._last_read.folder == manifest.folder:
            manifest, self._last_read = self._last_read, None
        with lease(self.path):
            writer = ManifestWriter(manifest, dataset)
            try:
                yield writer
            finally:
                writer.flush()


def _listed(sets: list[Features]) -> str:
    lines = told_apart([features.spec for features in sets])
    return "".join(f"\n  {line}: {len(features):,} videos" for line, features in zip(lines, sets, strict=True))


def _likely_meant(manifests: list[Manifest], usual: Manifest) -> list[Manifest]:
    """Among folders that share a name, set aside those that are certainly not meant or make no difference."""
    if meant := [manifest for manifest in manifests if manifest.ref == usual.ref]:
        return meant
    if any(manifest.fault for manifest in manifests):
        return manifests
    here = [manifest for manifest in manifests if manifest.is_here]
    taken_places = {manifest.root for manifest in here}
    elsewhere = [manifest for manifest in manifests if manifest.root not in taken_places]
    candidates = here + elsewhere
    if (videos := _videos_of_copies(candidates)) is None:
        return candidates
    candidates[0].log.videos = videos
    return candidates[:1]


def _videos_of_copies(manifests: list[Manifest]) -> dict[str, Seen] | None:
    """All that they know of their videos, if they are copies of one folder: moved, or on each machine's own disk."""
    first, videos = manifests[0].description, dict[str, Seen]()
    for manifest in manifests:
        if (manifest.description.clips, manifest.description.questions) != (first.clips, first.questions):
            return None
        for video, seen in manifest.videos.items():
            if videos.setdefault(video, seen).key != seen.key:
                return None
    return videos
