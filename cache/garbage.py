"""`gc`: features are garbage only where the user has dropped their data set, or replaced their video."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from reelqa.common.errors import first_few
from reelqa.common.files import TEMPORARY
from reelqa.common.records import Clip

from .advice import command
from .feature_set import RECEIPT, SET_ASIDE, FeatureSet
from .keys import feature_key
from .lease import is_fresh, writer_running
from .manifest import Manifest
from .parts import copies_of
from .spec import LOOSE
from .store import FeatureCache

Garbage = tuple[Path, str]  # a file, and why nothing needs it


def _needed_keys(manifest: Manifest, found: FeatureSet) -> set[str]:
    """Each video that the data set ever had keeps its latest rows, even if no question names it at present."""
    if found.spec.imported:
        return set(found.index) if found.spec.settings["imported"]["dataset"] == manifest.ref else set()
    needed = set(manifest.log.kept)
    clips = {video: Clip(video, "") for video in manifest.videos} | manifest.known_clips | manifest.all_clips
    for clip in (clip for clip in clips.values() if clip.video in manifest.videos):
        earlier = [seen for seen, _ in reversed(manifest.log.replaced.get(clip.video, ()))]
        for seen in (manifest.videos[clip.video], *earlier):
            needed.add(key := feature_key(found.spec, seen.key, clip))
            if key in found:
                break
    return needed


def _spare_shards(found: FeatureSet, manifests: list[Manifest]) -> Iterator[Garbage]:
    keys = set().union(*(_needed_keys(manifest, found) for manifest in manifests))
    needed = set()
    lacking = set()
    for key in keys:
        if intact := found.locate(key):
            needed.add(intact[0].path)
        else:
            lacking.add(key)
            needed.update(shard.path for shard, _ in found.index.get(key, ()))
    receipts = found.receipts()
    needed.update(path for path, held in receipts.items() if lacking.intersection(held))  # `verify` tells from them
    present = [shard.path for shard in found.shards]
    yield from ((path, "no data set needs its rows") for path in present if path not in needed)
    for path in sorted(receipts.keys() - {*present, *needed}):
        yield path.with_suffix(RECEIPT), "the record of a lost shard, whose rows nothing lacks"


def _is_doubtful(manifest: Manifest) -> bool:
    """Whether it may need features that it cannot name."""
    if manifest.fault or manifest.hidden_parts():
        return True
    if manifest.description.format == 1:  # without copies of its parts, it can lose the last one without a trace
        return bool(manifest.unrecorded_videos())
    return bool(manifest.forgotten_videos())


def _spare_parts(manifest: Manifest) -> Iterator[Garbage]:
    if manifest.splits.keys() <= manifest.log.splits.keys():  # else the older questions are the only record of some
        yield from ((part, "replaced by newer questions") for part in manifest.parts("questions")[:-1])


def survey(cache: FeatureCache) -> tuple[list[Garbage], list[str]]:
    """What nothing needs, and the data sets that cannot say what they need. With any such, all features are kept."""
    sets = cache.feature_sets()
    for found in sets:
        _ = found.shards  # listed before the manifests are read, which are written first
    manifests, closed = cache.open_manifests()
    doubtful = [m.folder for m in manifests if _is_doubtful(m)]
    doubts = [str(folder) for folder in (*closed, *doubtful)]
    spare: list[Garbage] = []
    if not doubts:
        spare += (item for found in sets for item in _spare_shards(found, manifests))
    spare += (item for manifest in manifests if manifest.folder not in doubtful for item in _spare_parts(manifest))
    spare += ((path, "set aside as damaged") for path in cache.path.glob(f"features/*/*{SET_ASIDE}"))
    spare += ((path, "made by `predict --videos`") for path in cache.path.glob(f"{LOOSE}/features/*/*.h5"))
    unfinished = (f"{folder}/.*{TEMPORARY}" for folder in ("features/*", f"{LOOSE}/features/*", "datasets/*/*"))
    for pattern in *unfinished, "writers/*":
        spare += ((path, "left by a killed writer") for path in cache.path.glob(pattern) if not is_fresh(path))
    return spare, doubts


def collect(cache: FeatureCache, delete: bool = False) -> str:
    """List the garbage and, with `delete`, remove it. While a writer runs, nothing counts as garbage."""
    parts_before = set(cache.path.glob("datasets/*/*/*.json"))
    spare, doubts = survey(cache)
    was_overtaken = parts_before != set(cache.path.glob("datasets/*/*/*.json"))  # by a whole, short extraction
    lines, size = [], 0
    for path, reason in spare:
        if was_overtaken or writer_running(cache.path):
            lines.append("An extraction is running, or was killed in the last ten minutes: the rest is left alone.")
            break
        try:
            size += _remove(path, delete)
            lines.append(f"{path}: {reason}")
        except OSError as error:
            lines.append(f"{path}: cannot be removed ({error.strerror})")
    if doubts:
        lines.append(
            f"All features are kept, since {first_few(doubts)} may need any of them: its record lacks some videos, or "
            f"cannot be read. See `{command(cache.path, 'cache', 'verify')}`, or extract that set again."
        )
    total = f"Removed {size / 1e6:,.1f} MB." if delete else f"--delete would remove {size / 1e6:,.1f} MB."
    return "\n".join([*lines, total])


def _remove(path: Path, delete: bool) -> int:
    """The size of a file with its receipt or copy. Those go first, or they would tell of a loss."""
    companion = path.with_suffix(RECEIPT) if path.suffix == ".h5" else copies_of(path)[1]
    size = 0
    for file in (companion, path):
        with suppress(FileNotFoundError):
            size += file.stat().st_size
            if delete:
                file.unlink()
    return size
