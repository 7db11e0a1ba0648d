"""The cache folder: finding a data set and its features in it."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import numpy as np
import platformdirs

from ..common.errors import ReelError
from ..common.records import Clip, Dataset
from .feature_set import FeatureSet
from .keys import feature_key, imported_key
from .lease import lease
from .manifest import Manifest, ManifestWriter, Seen, folder_id
from .shard import Rows, Shard
from .spec import KINDS, FeatureSpec


class Features(Mapping[str, np.ndarray]):
    """One data set's features of one kind: video id to a read-only fp16 array [rows, dim]."""

    def __init__(self, features: FeatureSet, manifest: Manifest, clips: Mapping[str, Clip] | None = None) -> None:
        self.spec = spec = features.spec
        self._set = features
        clips = manifest.clips if clips is None else clips
        if spec.imported:
            videos = clips if spec.settings["imported"]["dataset"] == manifest.ref else {}
            keys = {video: imported_key(video) for video in videos}
        else:
            seen = manifest.videos
            keys = {v: feature_key(spec, seen[v].key, clip.people) for v, clip in clips.items() if v in seen}
        self.stored = {video: key for video, key in keys.items() if key in features.index}  # checksums untested

    def _locate(self, video: str) -> tuple[Shard, int]:
        if place := self._set.locate(self.stored[video]):
            return place
        raise ReelError(f"the features of {video} in {self._set.folder} are damaged. `reelqa extract` redoes them.")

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

    def __init__(self, path: "Path | str | FeatureCache | None" = None) -> None:
        if isinstance(path, FeatureCache):
            path = path.path
        chosen = path or os.environ.get("REELQA_CACHE") or platformdirs.user_cache_dir("reelqa")
        self.path: Path = Path(chosen).expanduser().absolute()

    def features(self, dataset: str | None = None, kind: str = "clip") -> Features:
        """`kind` is clip, i3d, boxes or a feature set's id."""
        return self.select(self.manifest(dataset), kind)

    def feature_sets(self) -> list[FeatureSet]:
        return [FeatureSet.open(spec.parent) for spec in sorted(self.path.glob("features/*/spec.json"))]

    def feature_set(self, spec: FeatureSpec) -> FeatureSet:
        """The set that `spec` makes, which may be empty so far."""
        folder = self.path / "features" / spec.id
        if (folder / "spec.json").exists():
            FeatureSet.open(folder)  # refuses an unknown format
        return FeatureSet(folder, spec)

    def fitting(self, manifest: Manifest, kind: str, clips: Mapping[str, Clip] | None = None) -> list[Features]:
        """The sets of a kind, or with an id, that hold any of a data set's videos."""
        named = (found for found in self.feature_sets() if kind in (found.spec.kind, found.spec.id))
        return [features for found in named if (features := Features(found, manifest, clips))]

    def select(self, manifest: Manifest, kind: str, clips: Mapping[str, Clip] | None = None) -> Features:
        fitting = self.fitting(manifest, kind, clips)
        if len(fitting) > 1:
            choices = "".join(f"\n  {features.spec}: {len(features):,} videos" for features in fitting)
            raise ReelError(f"several {kind} feature sets fit {manifest.name}. Choose with --features ID:{choices}")
        if not fitting:
            remedy = f"Run `reelqa extract --dataset {manifest.name} --data {manifest.root} --features {kind}`."
            remedy = remedy if kind in KINDS else f"The kinds are {', '.join(KINDS)}; `reelqa cache ls` shows the ids."
            raise ReelError(f"the cache {self.path} has no {kind} features for {manifest.name}. {remedy}")
        return fitting[0]

    def manifests(self) -> list[Manifest]:
        found = map(Manifest, sorted(self.path.glob("datasets/*/*/")))
        return [manifest for manifest in found if manifest.parts("questions")]

    def manifest(self, dataset: str | None = None) -> Manifest:
        """The data set called NAME or NAME@FOLDER_ID, or the only one. It never guesses between two folders."""
        everything = self.manifests()
        named = [manifest for manifest in everything if dataset in (None, manifest.name, manifest.ref)]
        if not named:
            held = f"It holds {', '.join(sorted({m.name for m in everything}))}. " if everything else ""
            raise ReelError(
                f"the cache {self.path} has no data set{f' {dataset!r}' if dataset else ''}. "
                f"{held}Run `reelqa extract --dataset {dataset or 'NAME'}` first, or give --cache."
            )
        if len(named) > 1 and len({manifest.name for manifest in named}) == 1:
            named = _narrow(named)
        if len(named) > 1:
            names = [manifest.name for manifest in named]
            choices = "".join(f"\n  {m.ref if names.count(m.name) > 1 else m.name}  ({m.root})" for m in named)
            raise ReelError(f"the cache holds several data sets. Choose one with --dataset:{choices}")
        return named[0]

    def manifest_of(self, name: str, root: Path) -> Manifest:
        """The manifest of one folder, which may be empty so far."""
        if not name.strip(".") or "@" in name:
            raise ReelError(f"{name!r} cannot name a data set: use letters, digits, - and _")
        return Manifest(self.path / "datasets" / quote(name, safe="") / (folder_id(root) or "absent"))

    @contextmanager
    def recording(self, dataset: Dataset) -> Iterator[ManifestWriter]:
        """Record a data set's questions now, and its videos' keys as they are found. Write shards inside this."""
        with lease(self.path):
            writer = ManifestWriter(self.manifest_of(dataset.name, dataset.root), dataset)
            try:
                yield writer
            finally:
                writer.flush()


def _narrow(manifests: list[Manifest]) -> list[Manifest]:
    """Among folders that share a name, set aside those that are certainly not meant or make no difference."""
    default = folder_id(Path("data", manifests[0].name))
    here = {manifest.root for manifest in manifests if manifest.is_here}
    left = [m for m in manifests if m.folder.name == default] or [
        m for m in manifests if m.is_here or m.root not in here
    ]
    first, *others = left = sorted(left, key=lambda manifest: not manifest.is_here)
    keys: dict[str, Seen] = dict(first.videos)
    for other in others:  # copies of one folder: moved, or on each machine's own disk
        if any(other.description[part] != first.description[part] for part in ("clips", "questions")):
            return left
        if any(keys.setdefault(video, seen).key != seen.key for video, seen in other.videos.items()):
            return left
    first.videos = keys
    return [first]
