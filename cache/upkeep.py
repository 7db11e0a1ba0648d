"""Looking after the cache: `ls`, `verify` and `gc`."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..common.errors import ReelError
from ..common.files import TEMPORARY
from ..common.table import table
from .lease import is_fresh, writer_running
from .manifest import part_is_intact
from .store import FeatureCache, Features

SET_ASIDE = ".damaged"


def contents(cache: FeatureCache) -> dict[str, Any]:
    """The data sets and feature sets in a cache. It reads only the shards' indexes."""
    sets = cache.feature_sets()
    datasets = [
        {
            "name": manifest.name,
            "id": manifest.ref,
            "folder": str(manifest.root),
            "videos": len(manifest.clips),
            "questions": len(manifest.description["questions"]),
            "features": {found.spec.id: count for found in sets if (count := len(Features(found, manifest)))},
        }
        for manifest in cache.manifests()
    ]
    features = [
        {
            "id": found.spec.id,
            "kind": found.spec.kind,
            "model": found.spec.origin + " (imported)" * found.spec.imported,
            "dim": found.spec.dim,
            "videos": len(found.index),
            "bytes": sum(shard.path.stat().st_size for shard in found.shards),
            "settings": found.spec.settings,
        }
        for found in sets
    ]
    return {"path": str(cache.path), "datasets": datasets, "features": features}


def describe(held: dict[str, Any]) -> str:
    if not held["datasets"] and not held["features"]:
        return f"The cache {held['path']} is empty."
    datasets = [
        [
            d["id"],
            f"{d['questions']:,}",
            f"{d['videos']:,}",
            ", ".join(f"{n:,} in {i}" for i, n in d["features"].items()),
            d["folder"],
        ]
        for d in held["datasets"]
    ]
    features = [
        [f["id"], f["model"], f["dim"], f"{f['videos']:,}", f"{f['bytes'] / 1e6:,.1f}"] for f in held["features"]
    ]
    return "\n\n".join(
        [
            f"Cache {held['path']}",
            table(["data set", "questions", "videos", "cached", "folder"], datasets),
            table(["feature set", "model", "dim", "videos", "MB"], features),
        ]
    )


@dataclass
class Verdict:
    intact: int = 0
    problems: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        remedy = " `reelqa extract` redoes what was lost." if self.problems else ""
        return "\n".join([*self.problems, f"{self.intact:,} entries intact, {len(self.problems)} problems.{remedy}"])


def verify(cache: FeatureCache) -> Verdict:
    """Test every checksum. A file that cannot be read at all is renamed, so that it is reported once."""
    verdict = Verdict()

    def set_aside(path: Path, cause: str) -> None:
        verdict.problems.append(f"{path}: {cause}")
        with suppress(OSError):  # in a read-only cache it stays, and is reported again
            path.rename(f"{path}{SET_ASIDE}")

    for manifest in cache.manifests():
        for part in manifest.parts():
            if not part_is_intact(part):
                set_aside(part, "this part of a manifest is damaged")
    manifests = cache.manifests()
    for found in cache.feature_sets():
        damaged = [key for key in found.index if key not in found]
        verdict.intact += len(found.index) - len(damaged)
        names = {key: video for m in manifests if damaged for video, key in Features(found, m).stored.items()}
        for key in damaged:
            if key in names:  # else nothing reads it, and `gc` will take it
                verdict.problems.append(f"{found.index[key][0][0].path}: the rows of {names[key]} are damaged")
        for path, cause in found.unreadable.items():
            set_aside(path, f"cut short or damaged ({cause})")
    return verdict


def garbage(cache: FeatureCache) -> Iterator[tuple[Path, str]]:
    """What nothing needs, with the reason."""
    sets = cache.feature_sets()
    shards = [found.shards for found in sets]  # listed before the manifests are read, which are written first
    manifests = cache.manifests()
    for found, listed in zip(sets, shards, strict=True):
        keys = {key for manifest in manifests for key in Features(found, manifest).stored.values()}
        needed = {place[0] for key in keys if (place := found.locate(key))}
        yield from ((shard.path, "no data set needs its rows") for shard in listed if shard not in needed)
    for manifest in manifests:
        yield from ((part, "replaced by newer questions") for part in manifest.parts("questions")[:-1])
    for folder in "features/*", "datasets/*/*":
        yield from ((path, "set aside as damaged") for path in cache.path.glob(f"{folder}/*{SET_ASIDE}"))
    for pattern in f"features/*/.*{TEMPORARY}", f"datasets/*/*/.*{TEMPORARY}", "writers/*":
        yield from ((path, "left by a killed writer") for path in cache.path.glob(pattern) if not is_fresh(path))


def collect(cache: FeatureCache, delete: bool = False) -> str:
    """List the garbage and, with `delete`, remove it. While a writer runs, nothing counts as garbage."""
    lines, size = [], 0
    for path, reason in list(garbage(cache)):
        if writer_running(cache.path):
            lines.append("An extraction is running, or was killed in the last ten minutes: the rest is left alone.")
            break
        try:
            size += path.stat().st_size
            if delete:
                path.unlink()
        except OSError as error:
            raise ReelError(f"cannot remove {path}: {error.strerror}") from error
        lines.append(f"{path}: {reason}")
    total = f"Removed {size / 1e6:,.1f} MB." if delete else f"--delete would remove {size / 1e6:,.1f} MB."
    return "\n".join([*lines, total])
