"""Features for videos that belong to no data set of the cache. They are kept apart, until `cache gc`."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from reelqa.cache import FeatureCache, Features, FeatureSpec, Manifest, ManifestWriter, Rows
from reelqa.cache.folders import make_folder
from reelqa.cache.lease import lease
from reelqa.cache.spec import LOOSE
from reelqa.common.ranks import Rank
from reelqa.common.records import Dataset
from reelqa.extract.kinds import kinds_for_new_videos

from .decoder_pool import TIME_LIMIT
from .fill_cache import Request, fill_share
from .one_video import as_runnable
from .ranks import this_machine
from .summary import Summary


class Extracted(NamedTuple):
    rows: Mapping[str, Callable[[str], Rows]]  # by kind, then by clip id
    clips: set[str]  # that have every kind
    summary: Summary


def extract_loose(
    dataset: Dataset, specs: Sequence[FeatureSpec], imported_rows: Mapping[str, int], cache: FeatureCache, device: str
) -> Extracted:
    """A further data set, or a second feature set for a set's video, would make commands ask which is meant."""
    here = {found.spec.id: found.spec for found in cache.feature_sets()}  # it knows where the weights are
    kinds = kinds_for_new_videos([here.get(spec.id, spec) for spec in specs], imported_rows)
    kinds = [as_runnable(kind, device) for kind in kinds]
    make_folder(cache.path, cache.path / LOOSE)
    apart = FeatureCache(cache.path / LOOSE)
    request = Request(cache=apart, read_only=cache, kinds=kinds, device=device, time_limit=TIME_LIMIT)
    with tempfile.TemporaryDirectory() as scratch, lease(cache.path):
        folder = Path(scratch, "datasets", "loose", "videos")
        writer = ManifestWriter(Manifest(folder), dataset)
        summary = fill_share(request, dataset, writer, Rank(), this_machine(Rank()))
        writer.flush()
        manifest, rows, clips = Manifest(folder), {}, set(dataset.all_clips)
        for kind in kinds:
            keys = manifest.keys(kind.spec, dataset.all_clips, manifest.videos)
            own, shared = (Features(store.feature_set(kind.spec), keys) for store in (apart, cache))
            rows[kind.spec.kind] = partial(_rows, own, shared)
            clips = {clip for clip in clips if clip in own or clip in shared}
    return Extracted(rows, clips, summary)


def _rows(own: Features, shared: Features, clip: str) -> Rows:
    return (own if clip in own else shared).rows(clip)
