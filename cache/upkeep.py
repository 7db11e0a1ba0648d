"""Looking after the cache: `ls`, `verify` and `gc`."""

import re
from typing import Any

from reelqa.common.table import table

from .feature_set import open_feature_sets
from .garbage import collect
from .store import FeatureCache, Features
from .verification import verify

__all__ = ["collect", "contents", "describe", "verify"]

MAIN_SETTINGS = ("frames", "stride", "backend")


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
                if (count := len(Features(found, manifest.keys(found.spec, manifest.clips, manifest.videos))))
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
            _distinguishing(entry, held["features"]),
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


def _distinguishing(entry: dict[str, Any], everything: list[dict[str, Any]]) -> str:
    """A feature set's sampling, and each setting in which it differs from another set of the same kind and model."""
    own = _flattened(entry["settings"])
    namesakes = (other for other in everything if (other["kind"], other["model"]) == (entry["kind"], entry["model"]))
    others = [_flattened(other["settings"]) for other in namesakes]
    shown = [name for name in own if name in MAIN_SETTINGS or any(other.get(name) != own[name] for other in others)]
    if own.get("precision") == "fp8" and "precision" not in shown:
        shown.append("precision")
    return ", ".join(f"{name} {_abbreviated(own[name])}" for name in shown)


def _flattened(settings: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            flat |= {f"{name}.{key}": item for key, item in _flattened(value).items()}
        else:
            flat[name] = value
    return flat


def _abbreviated(value: Any) -> str:
    return re.sub(r"\b([0-9a-f]{8})[0-9a-f]{24,}", r"\1", str(value))  # the start of a hash tells enough
