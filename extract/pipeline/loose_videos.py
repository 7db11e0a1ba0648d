"""Features for videos that belong to no data set of the cache. They are cached all the same, until `cache gc`."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from reelqa.cache import FeatureCache, Features, FeatureSpec, Manifest, ManifestWriter
from reelqa.cache.lease import lease
from reelqa.common.ranks import Rank
from reelqa.common.records import Dataset
from reelqa.extract.kinds import kinds_for_new_videos

from .decoder_pool import TIME_LIMIT
from .fill_cache import Request, fill_share
from .ranks import this_machine
from .summary import Summary


def extract_loose(
    dataset: Dataset, specs: Sequence[FeatureSpec], imported_rows: Mapping[str, int], cache: FeatureCache, device: str
) -> tuple[list[Features], Summary]:
    """No manifest is kept: a further data set would make every command ask which one is meant."""
    here = {found.spec.id: found.spec for found in cache.feature_sets()}  # it knows where the weights are
    kinds = kinds_for_new_videos([here.get(spec.id, spec) for spec in specs], imported_rows)
    request = Request(
        cache=cache, kinds=kinds, precision="auto", device=device, workers=None, limit=None, time_limit=TIME_LIMIT
    )
    with tempfile.TemporaryDirectory() as scratch, lease(cache.path):
        folder = Path(scratch, "datasets", "loose", "videos")
        writer = ManifestWriter(Manifest(folder), dataset)
        summary = fill_share(request, dataset, writer, Rank(), this_machine(Rank()))
        writer.flush()
        manifest = Manifest(folder)
        keys = [manifest.keys(kind.spec, dataset.all_clips, manifest.videos) for kind in kinds]
    return [Features(cache.feature_set(kind.spec), own) for kind, own in zip(kinds, keys, strict=True)], summary
