"""Looking after the cache: `ls`, `verify` and `gc`."""

from typing import Any

from reelqa.common.table import table

from .feature_set import open_feature_sets
from .garbage import collect
from .naming import distinguishing
from .store import FeatureCache, Features
from .verification import verify

__all__ = ["collect", "contents", "describe", "verify"]


def contents(cache: FeatureCache) -> dict[str, Any]:
    """The data sets and feature sets in a cache, and what cannot be read. It reads only the shards' indexes."""
    sets, closed_sets = open_feature_sets(cache.path)
    manifests, closed_manifests = cache.open_manifests()
    datasets = [
        {
            "name": manifest.name,
            "id": manifest.ref,
            "folder": str(manifest.root),
            "videos": len(manifest.clips),
            "questions": len(manifest.description.questions),
            "features": {
                found.spec.id: count
                for found in sets
                if (count := len(Features(found, manifest.keys(found.spec, manifest.all_clips, manifest.videos))))
            },
        }
        for manifest in manifests
        if not manifest.fault
    ]
    features = [
        {
            "id": found.spec.id,
            "kind": found.spec.kind,
            "model": found.spec.origin + " (imported)" * found.spec.imported,
            "dim": found.spec.dim,
            "videos": len(found.index),
            "bytes": sum(shard.size for shard in found.shards),
            "settings": found.spec.settings,
            "distinguishing": distinguishing(found.spec, (other.spec for other in sets)),
        }
        for found in sets
    ]
    unreadable = [*closed_sets.values(), *closed_manifests.values(), *(m.fault for m in manifests if m.fault)]
    for found in sets:
        unreadable += [f"cannot read {path}: {cause}" for path, cause in (found.unreadable | found.damaged).items()]
    return {"path": str(cache.path), "datasets": datasets, "features": features, "unreadable": unreadable}


def describe(held: dict[str, Any]) -> str:
    if not (held["datasets"] or held["features"] or held["unreadable"]):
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
        [
            entry["id"],
            entry["model"],
            ", ".join(f"{name} {value}" for name, value in entry["distinguishing"].items()),
            entry["dim"],
            f"{entry['videos']:,}",
            f"{entry['bytes'] / 1e6:,.1f}",
        ]
        for entry in held["features"]
    ]
    sections = [
        f"Cache {held['path']}",
        table(["data set", "questions", "videos", "cached", "folder"], datasets),
        table(["feature set", "model", "settings", "dim", "videos", "MB"], features),
        "\n".join(f"Left out: {cause}" for cause in held["unreadable"]),
    ]
    return "\n\n".join(filter(None, sections))
