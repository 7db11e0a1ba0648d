"""Features to and from other people's code: which arrays belong to which videos."""

import re
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import xxhash

from reelqa.common.clip_files import find_clip
from reelqa.common.datasets import reader_of, usual_folder, video_names
from reelqa.common.datasets.videos import VideoNames, stem, without_extension
from reelqa.common.errors import ReelError, first_few
from reelqa.common.grouping import grouped
from reelqa.common.limits import MAX_IMPORTED_VALUES
from reelqa.common.records import SPAN_MARK, Clip, Dataset

from .advice import how_to_get
from .array_files import SUFFIXES, TORCH, StoredArray, open_arrays, write_arrays
from .keys import imported_key
from .manifest import Manifest
from .shard import Rows
from .spec import KIND_NAME, FeatureSpec
from .store import FeatureCache


def export_features(cache: FeatureCache, dataset: str | None, kind: str, out: Path, skip_missing: bool = False) -> int:
    """Write a new file with an fp16 array [rows, dim] for each video id. Returns the number of videos."""
    if out.suffix.lower() not in SUFFIXES:
        raise ReelError(f"{out}: the name must end in .npz, .h5 or .pth")
    if out.exists():
        raise ReelError(f"{out} exists and is not overwritten: remove it, or choose another --out")
    manifest = cache.manifest(dataset)
    found = manifest.dataset()
    features = cache.select(manifest, kind, found.all_clips)
    asked = [clip.id for clip in found.asked_clips()]
    videos = [video for video in asked if video in features]
    if (lacking := sorted(set(asked) - set(videos))) and not skip_missing:
        raise ReelError(
            f"features are missing for {len(lacking):,} of the {len(asked):,} videos of {found.name} "
            f"({first_few(lacking)}). {how_to_get(cache.path, found.name, found.root, [features.spec])} "
            "Or export the others with --skip-missing."
        )
    numbered = out.suffix.lower() in TORCH and reader_of(found.name).number_prefix  # as FrozenBiLM looks them up
    names: Mapping[str, str | int] = _numbers(manifest, found, videos) if numbered else {v: v for v in videos}
    write_arrays(out, ((names[video], features[video]) for video in videos))
    return len(videos)


def _numbers(manifest: Manifest, dataset: Dataset, videos: list[str]) -> dict[str, int]:
    """The numbers by which a published set's question files call its videos."""
    prefix = reader_of(dataset.name).number_prefix or ""
    aliases = dataset.aliases
    if not aliases and manifest.is_here and manifest.description.format == 1:  # which did not record them
        aliases = manifest.read_folder(manifest.root).aliases
    alias_of = {video: alias for alias, video in aliases.items()}
    numbers = {video: alias_of.get(video, video).removeprefix(prefix) for video in videos}
    if unknown := [video for video, number in numbers.items() if not number.isdecimal()]:
        raise ReelError(
            f"the cache does not know the numbers of {first_few(unknown)}, and {dataset.root} does not give them. "
            "Export to .npz or .h5, which go by name."
        )
    return {video: int(number) for video, number in numbers.items()}


def import_features(
    cache: FeatureCache,
    source: Path,
    dataset: str,
    data: Path | None = None,
    kind: str = "clip",
    clip_model: str | None = None,
) -> str:
    """Store an array [rows, dim] per video as a feature set of its own. `data` holds the questions; no videos needed.

    `clip_model` says which CLIP made the features: then its text tower can be used, and `ask` takes new videos.
    """
    if kind == "boxes":
        raise ReelError("boxes features cannot be imported: their rows would not say whose they are")
    if not re.fullmatch(KIND_NAME, kind):
        raise ReelError(f"{kind!r} cannot name a kind of feature: give clip, i3d or another lower-case word")
    if not source.exists():
        raise ReelError(f"{source}: no such file or folder")
    root = data or usual_folder(dataset)
    if data is None and not root.is_dir() and any(m.name == dataset for m in cache.manifests()):
        root = cache.manifest(dataset).root
    manifest = cache.manifest_of(dataset, root)
    with open_arrays(source) as stored:
        found, names = _match_clips(manifest, root, stored, source)
        arrays = {video: stored[name] for video, name in sorted(names.items())}
        _check_sizes(source, arrays, cache.path)
        content, dim = _survey(source, arrays)
        settings = {"imported": {"dataset": manifest.ref, "content": content}}
        spec = FeatureSpec(kind=kind, dim=dim, settings=settings, origin=source.name)
        if clip_model:
            spec = _made_by(spec, clip_model, source)
        features = cache.feature_set(spec)
        with cache.recording(found) as recorded, features.writer() as writer:
            recorded.note_import(spec.id)
            features.mend()
            for video, array in arrays.items():
                if imported_key(video) not in features:
                    values = _as_rows(array)
                    writer.add(imported_key(video), Rows(values, np.arange(len(values)), np.arange(len(values))))
            writer.publish()
            recorded.note_stored(spec, (found.all_clips[clip] for clip in arrays))
    lines = [f"Imported {len(names):,} videos as {spec}."]
    if unused := len(stored) - len(names):
        lines.append(f"{unused:,} more are not in {dataset}.")
    if lacking := sorted({*found.missing_videos(), *(clip.id for clip in found.asked_clips())} - names.keys()):
        lines.append(f"It lacks {len(lacking):,} videos of {dataset} ({first_few(lacking)}).")
    return " ".join(lines)


def _match_clips(manifest: Manifest, root: Path, names: Iterable[str], source: Path) -> tuple[Dataset, dict[str, str]]:
    """As `_match`, where a name may also be a span's, as `export` writes it."""
    parted = (name.partition(SPAN_MARK) for name in names)
    endings = grouped((video, mark + times) for video, mark, times in parted)
    found, matched = _match(manifest, root, endings, source)
    named = {video + ending: name + ending for video, name in matched.items() for ending in endings[name]}
    known = {clip: name for clip, name in named.items() if clip in found.all_clips}
    if known.keys().isdisjoint(asked := [clip.id for clip in found.asked_clips()]):
        raise ReelError(
            f"{source} has no span of {found.name}: imported rows cannot be cut, so name them like {asked[0]}"
        )
    return found, known


def _match(manifest: Manifest, root: Path, names: Iterable[str], source: Path) -> tuple[Dataset, dict[str, str]]:
    """The data set with a clip for each imported video that it names, and those clips' names in the source."""
    found = manifest.read_folder(root)
    matched = _pair(found, names, source)
    reader, stand_ins = reader_of(found.name), {}
    for name in set(names) - set(matched.values()):
        spellings = reader.spellings(name, {}) or (without_extension(name),)
        stand_ins[stem(name) if stem(name) in spellings else spellings[0]] = name
    if stand_ins and (found.missing_videos() or not found.questions):
        found = manifest.read_folder(root, {id: Clip(id, f"{id}.mp4") for id in stand_ins})
        matched = {id: name for id, name in (stand_ins | matched).items() if id in found.clips}
    if not matched:
        examples = [next(iter(each), "nothing") for each in (names, found.clips or found.missing_videos())]
        raise ReelError(f"{source} has no video of {found.name}: it has names like {examples[0]}, not {examples[1]}")
    return found, matched


def _pair(dataset: Dataset, names: Iterable[str], source: Path) -> dict[str, str]:
    """Each clip that some name means, with that name. Of several, it takes the one that its own path means."""
    clips = video_names(dataset)
    meant = grouped((video, name) for name in names if (video := clips.find(name, str(source))))
    paired = {}
    for video, own in meant.items():
        closest = own[0] if len(own) == 1 else VideoNames({n: Clip(n, n) for n in own}).find(video, str(source))
        if closest is None:
            raise ReelError(f"{source}: {first_few(own)} all mean the video {video}; keep one")
        paired[video] = closest
    return paired


def _check_sizes(source: Path, arrays: Mapping[str, StoredArray], cache: Path) -> None:
    """From the headers alone: a small file can declare, or compress, more than any memory holds."""
    for video, array in arrays.items():
        if array.size > MAX_IMPORTED_VALUES:
            limit = f"the limit is {MAX_IMPORTED_VALUES:,} values a video"
            raise ReelError(f"{source}: {video} has shape {array.shape}; {limit}")
        if not array.numeric:
            raise ReelError(f"{source}: {video} does not hold real numbers")
    needed = sum(array.size for array in arrays.values()) * np.dtype(np.float16).itemsize
    free = shutil.disk_usage(next(folder for folder in (cache, *cache.parents) if folder.exists())).free
    if needed > free:
        raise ReelError(f"{source} holds {needed / 1e9:,.1f} GB in fp16, and {cache} has {free / 1e9:,.1f} GB free")


def _as_rows(array: StoredArray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.atleast_2d(np.ascontiguousarray(array.read(), np.float16))


def _survey(source: Path, arrays: Mapping[str, StoredArray]) -> tuple[str, int]:
    """Check every array before any is stored. Returns their hash and their width."""
    checksum, dim = xxhash.xxh3_128(), 0
    for video, array in arrays.items():
        values = _as_rows(array)
        dim = dim or values.shape[-1]
        if values.ndim != 2 or values.shape[1] != dim or not values.size:
            raise ReelError(f"{source}: {video} has shape {values.shape}, where [rows, {dim}] belongs")
        if not np.isfinite(values).all() or not values.any():
            raise ReelError(f"{source}: the features of {video} are all zero, or not finite in fp16")
        checksum.update(f"{video} {len(values)}".encode() + values.tobytes())
    return checksum.hexdigest(), dim


def _made_by(spec: FeatureSpec, clip_model: str, source: Path) -> FeatureSpec:
    files = find_clip(clip_model)
    if spec.kind != "clip" or (dim := files.config["model_cfg"]["embed_dim"]) != spec.dim:
        made = f"{dim}-d clip" if spec.kind == "clip" else "clip"
        raise ReelError(f"{clip_model} makes {made} features, and {source} has {spec.dim}-d {spec.kind} features")
    return replace(
        spec, origin=files.origin, settings=spec.settings | {"config": files.config, "weights": files.sha256}
    )
