"""`verify`: finding what is damaged or missing."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from reelqa.common.errors import first_few
from reelqa.common.grouping import grouped

from .advice import how_to_get
from .feature_set import SET_ASIDE, FeatureSet, is_damaged_set, open_feature_sets
from .manifest import Manifest
from .parts import mend_part
from .store import FeatureCache


@dataclass
class Verdict:
    intact: int = 0
    problems: list[str] = field(default_factory=list)
    untested: list[str] = field(default_factory=list)  # what this user or this version cannot read

    def __str__(self) -> str:
        lines = [*self.problems, *(f"Not tested: {cause}" for cause in self.untested)]
        return "\n".join([*lines, f"{self.intact:,} entries intact, {len(self.problems)} problems."])


def verify(cache: FeatureCache) -> Verdict:
    """Test every checksum, and that each video still has the features that it had.

    A manifest's damaged file is restored from its copy. A shard that cannot be opened is renamed.
    """
    verdict = Verdict()
    manifests, closed_manifests = cache.open_manifests()
    sets, closed_sets = open_feature_sets(cache.path)
    verdict.untested += closed_manifests.values()
    for manifest in manifests:
        _verify_manifest(manifest, verdict)
    for folder, cause in closed_sets.items():
        if is_damaged_set(folder):
            verdict.problems.append(f"{cause}. Its shards are kept: the command that made them mends it, if run again.")
        else:
            verdict.untested.append(cause)
    sound = [manifest for manifest in manifests if not manifest.fault]
    for found in sets:
        verdict.intact += sum(key in found for key in found.index)
        verdict.untested += [f"cannot read {path}: {cause}" for path, cause in found.unreadable.items()]
        verdict.problems += _lost_without_trace(found, sound)
        verdict.problems += _lost_rows(found, sound)
    if not closed_sets and not any(found.unreadable for found in sets):
        for manifest in sound:
            verdict.problems += _lost_from_format_1(manifest, sets)
    return verdict


def _verify_manifest(manifest: Manifest, verdict: Verdict) -> None:
    for part in manifest.parts():
        try:
            verdict.problems += [f"{file}: damaged or missing. Its copy takes its place." for file in mend_part(part)]
        except OSError as error:
            verdict.untested.append(f"cannot read {part}: {error.strerror}")
    if manifest.hidden_parts():
        return
    if manifest.fault:
        verdict.problems.append(manifest.fault)
    elif unknown := manifest.forgotten_videos():
        verdict.problems.append(
            f"{next(iter(manifest.log.skipped), manifest.folder)}: damaged or missing, and with it the record of "
            f"{len(unknown):,} videos ({first_few(unknown)}). Their features are kept. {manifest.remedy(manifest.root)}"
        )


def _lost_rows(found: FeatureSet, manifests: list[Manifest]) -> Iterator[str]:
    """A line for each shard that is damaged or gone, where a data set needs what it held."""
    written = {shard.path: shard.keys for shard in found.shards}
    for path, keys in found.receipts().items():
        written[path] = list(dict.fromkeys([*written.get(path, ()), *keys]))
    lost = {path: lacking for path, keys in written.items() if (lacking := [key for key in keys if key not in found])}
    users = [(manifest, _videos_by_key(manifest, found)) for manifest in manifests] if lost else []
    for path in sorted(lost.keys() | found.damaged.keys()):
        effects = []
        for manifest, videos in users:
            if names := [name for key in lost.get(path, ()) for name in videos.get(key, ())]:
                effects.append(_effect(manifest, found, names))
        if path in found.damaged:
            yield f"{path}: cut short or damaged ({found.damaged[path]}).{''.join(effects)}"
            with suppress(OSError):  # in a read-only cache it stays, and is reported again
                path.rename(f"{path}{SET_ASIDE}")
        elif effects:
            yield f"{path}: {'some rows are damaged' if path.exists() else 'missing'}.{''.join(effects)}"


def _known_keys(found: FeatureSet) -> set[str]:
    """Those that a shard or a receipt names."""
    return {*found.index, *(key for keys in found.receipts().values() for key in keys)}


def _lost_without_trace(found: FeatureSet, manifests: list[Manifest]) -> Iterator[str]:
    """The videos that had rows here, and of which no file knows: as after a copy of the cache that was cut short."""
    known = _known_keys(found)
    for manifest in manifests if not (found.unreadable or found.damaged) else ():
        stored = manifest.log.stored.get(found.spec.id, set()) & manifest.all_clips.keys()
        keys = manifest.keys(found.spec, {video: manifest.all_clips[video] for video in stored}, manifest.videos)
        if names := sorted(video for video, key in keys.items() if key not in known):
            yield f"{found.folder}: shards are missing.{_effect(manifest, found, names)}"


def _effect(manifest: Manifest, found: FeatureSet, names: list[str]) -> str:
    remedy = how_to_get(manifest.cache, manifest.name, manifest.root, [found.spec])
    return f" {len(names):,} videos of {manifest.name} lack their rows ({first_few(names)}). {remedy}"


def _videos_by_key(manifest: Manifest, found: FeatureSet) -> dict[str, list[str]]:
    keys = manifest.keys(found.spec, manifest.all_clips, manifest.videos)
    return grouped((key, video) for video, key in keys.items())


def _lost_from_format_1(manifest: Manifest, sets: list[FeatureSet]) -> Iterator[str]:
    """Format 1 does not say what was stored. But it hashed a video only in order to extract it."""
    unconfirmed = manifest.log.without_receipts.difference(*manifest.log.stored.values())
    clips = {video: manifest.clips[video] for video in unconfirmed & manifest.clips.keys()}
    lacking = set(clips)
    for found in sets if clips else ():
        known = _known_keys(found)
        keys = manifest.keys(found.spec, clips, manifest.videos)
        lacking -= {video for video, key in keys.items() if key in known}
    if lacking:
        yield (
            f"{manifest.ref}: {len(lacking):,} videos have no features ({first_few(sorted(lacking))}): "
            f"a shard is missing, or their extraction failed or was stopped. {manifest.remedy(manifest.root)}"
        )
