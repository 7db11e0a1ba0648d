"""Features to and from other people's code: .npz, HDF5, FrozenBiLM's .pth, or a folder of .npy."""

import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import xxhash

from ..common.errors import ReelError
from ..common.files import replacing
from ..common.hub import find_clip
from ..common.records import Clip, Dataset
from .keys import imported_key
from .shard import Rows
from .spec import FeatureSpec
from .store import FeatureCache

HDF5, TORCH = (".h5", ".hdf5"), (".pth", ".pt")

Loaders = Mapping[str, Callable[[], Any]]  # a video's name, and what reads its array


def export_features(cache: FeatureCache, dataset: str | None, kind: str, out: Path) -> int:
    """Write a new file with an fp16 array [rows, dim] for each video id. Returns the number of videos."""
    suffix = out.suffix.lower()
    if suffix not in (".npz", *HDF5, *TORCH):
        raise ReelError(f"{out}: the name must end in .npz, .h5 or .pth")
    if out.exists():
        raise ReelError(f"{out} exists and is not overwritten: remove it, or choose another --out")
    features = cache.features(dataset, kind)
    with replacing(out) as temporary:
        if suffix in HDF5:
            with h5py.File(temporary, "w", locking=False) as file:
                file.update(features)
        elif suffix in TORCH:
            import torch

            numbered = cache.manifest(dataset).name in ("msvd", "msrvtt")  # FrozenBiLM looks these up by number
            ids = {video: int(re.sub(r"\D", "", video)) if numbered else video for video in features}
            torch.save({ids[video]: torch.tensor(values) for video, values in features.items()}, temporary)
        else:
            with zipfile.ZipFile(temporary, "w") as archive:  # np.savez would reserve the ids "file" and "allow_pickle"
                for video, values in features.items():
                    with archive.open(f"{video}.npy", "w", force_zip64=True) as member:
                        np.save(member, values)
    return len(features)


@contextmanager
def _opened(source: Path) -> Iterator[Loaders]:
    suffix = source.suffix.lower()
    if source.is_dir():
        files = {path.relative_to(source).as_posix()[:-4]: path for path in source.rglob("[!.]*.npy")}
        yield {name: lambda path=path: np.load(path) for name, path in files.items()}  # type: ignore[misc]
    elif suffix == ".npz":
        with np.load(source) as archive:
            yield {name: lambda name=name: archive[name] for name in archive}  # type: ignore[misc]
    elif suffix in HDF5:
        with h5py.File(source, "r", locking=False) as file:
            names: list[str] = []
            file.visititems(lambda name, item: names.append(name) if isinstance(item, h5py.Dataset) else None)
            yield {name: lambda name=name: file[name][()] for name in names}  # type: ignore[misc]
    elif suffix in TORCH:
        import torch

        tensors = torch.load(source, "cpu", weights_only=True)
        yield {str(name): lambda t=t: t.detach().float().numpy() for name, t in tensors.items()}  # type: ignore[misc]
    else:
        raise ReelError(f"{source}: give a .npz, .h5 or .pth file, or a folder of .npy files")


def _matched(
    loaders: Loaders, name: str, root: Path | None, known: Mapping[str, Clip]
) -> tuple[Dataset, dict[str, str]]:
    """The data set with a clip for each imported video that it names, and those clips' names in the source."""
    from ..common.datasets import READERS, read_dataset

    prefix = {"msvd": "vid", "msrvtt": "video"}.get(name, "")
    names = {prefix + video if video.isdigit() else video: video for video in loaders}
    if name in READERS:
        names = {video.rpartition("/")[2]: source for video, source in names.items()}
    stand_ins = {video: Clip(video, f"{video}.mp4") for video in names}
    dataset = read_dataset(name, root or Path("data", name), stand_ins | dict(known))
    return dataset, {video: names[video] for video in dataset.clips if video in names}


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
    if kind not in ("clip", "i3d"):
        raise ReelError(f"only clip and i3d features can be imported: rows of {kind} would not say whose they are")
    if not source.exists():
        raise ReelError(f"{source}: no such file or folder")
    root = data or Path("data", dataset)
    if data is None and not root.is_dir() and any(m.name == dataset for m in cache.manifests()):
        root = cache.manifest(dataset).root
    manifest = cache.manifest_of(dataset, root)
    try:
        with _opened(source) as loaders:
            found, names = _matched(loaders, dataset, root, manifest.clips)
            if not names:
                examples = [next(iter(some), "nothing") for some in (loaders, found.clips or found.missing_videos())]
                raise ReelError(
                    f"{source} has no video of {dataset}: it has names like {examples[0]}, not {examples[1]}"
                )
            content, dim = _survey(source, {video: loaders[name] for video, name in sorted(names.items())})
            settings = {"imported": {"dataset": manifest.ref, "content": content}}
            spec = FeatureSpec(kind=kind, dim=dim, settings=settings, origin=source.name)
            if clip_model:
                spec = _made_by(spec, clip_model, source)
            features = cache.feature_set(spec)
            with cache.recording(found), features.writer() as writer:
                for video, name in names.items():
                    if imported_key(video) not in features:
                        values = _as_rows(loaders[name]())
                        writer.add(imported_key(video), Rows(values, np.arange(len(values)), np.arange(len(values))))
    except ReelError:
        raise
    except Exception as error:  # each format's library has errors of its own for a damaged or unsafe file
        raise ReelError(f"cannot read {source} as arrays by video id: {str(error).splitlines()[0]}") from error
    unused = len(loaders) - len(names)
    return f"Imported {len(names):,} videos as {spec}." + f" {unused:,} more are not in {dataset}." * bool(unused)


def _as_rows(array: Any) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.atleast_2d(np.ascontiguousarray(array, np.float16))


def _survey(source: Path, loaders: Loaders) -> tuple[str, int]:
    """Check every array before any is stored. Returns their hash and their width."""
    checksum, dim = xxhash.xxh3_128(), 0
    for video, load in loaders.items():
        values = _as_rows(load())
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
