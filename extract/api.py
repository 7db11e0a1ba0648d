"""`extract`: fill the cache with what a data set lacks."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from reelqa.cache import FeatureCache
from reelqa.cache.spec import read_run_record
from reelqa.common.datasets import default_features, layout
from reelqa.common.errors import ReelError
from reelqa.common.progress import note
from reelqa.common.ranks import current_rank
from reelqa.common.records import Dataset
from reelqa.common.signals import stopping_like_ctrl_c

from .choosing import Choice, Option, frames_options, options_from, wanted_by_names, wanted_by_run
from .kinds import KINDS
from .pipeline.decoder_pool import TIME_LIMIT
from .pipeline.fill_cache import Request, extract_share
from .pipeline.ranks import this_machine, wait_for_other_ranks
from .pipeline.summary import Summary


@stopping_like_ctrl_c()
def extract(
    dataset: str | None = None,
    data: Path | str | None = None,
    *,
    cache: Path | str | FeatureCache | None = None,
    features: Sequence[str] | None = None,
    like: os.PathLike[str] | str | None = None,
    frames: int | None = None,
    clip_model: Path | str | None = None,
    i3d_weights: Path | str | None = None,
    i3d_stride: int | None = None,
    box_model: Path | str | None = None,
    settings: Mapping[str, Any] | None = None,
    precision: str = "auto",
    backend: str = "auto",
    device: str = "auto",
    workers: int | None = None,
    limit: int | None = None,
    scheduler: str | None = None,
    time_limit: float = TIME_LIMIT,
) -> Summary:
    """Extract the features of the data set in the folder `data` (default `data/DATASET`) that are not yet cached.

    `features` are kinds, or ids or models of sets in the cache. With `like`, they are those that this run reads, and
    the data set is by default the run's. `settings` has any kind's options, named KIND.OPTION.
    `limit` takes only the set's first videos. `time_limit` is the seconds that a decoder may go without progress.
    Under torchrun or Slurm this does, and reports, the share of this rank; with `scheduler`, a Dask cluster does all.
    """
    for name, value in {"--workers": workers, "--limit": limit, "--time-limit": time_limit}.items():
        if value is not None and not value > 0:
            raise ReelError(f"{name} must be above 0, not {value}")
    if like and features:
        raise ReelError("--like and --features both say what to extract: give one")
    store, rank = FeatureCache(cache), current_rank()
    if not dataset:
        if not like:
            raise ReelError("give the data set's name with --dataset")
        dataset, data = _data_of_run(Path(like), data, store)

    names = features.split(",") if isinstance(features, str) else features or default_features(dataset)
    wanted = wanted_by_run(Path(like), store) if like else wanted_by_names([name.strip() for name in names], store)
    shorthands = [
        Option("--clip-model", "clip", "model", clip_model),
        Option("--i3d-weights", "i3d", "model", i3d_weights),
        Option("--i3d-stride", "i3d", "stride", i3d_stride),
        Option("--box-model", "boxes", "model", box_model),
    ]
    options = [option for option in shorthands if option.value is not None]
    options += [*frames_options(frames, wanted), *options_from(settings or {})]
    choice = Choice(wanted=wanted, options=options, precision=precision, backend=backend)

    found = store.read_dataset(dataset, data)
    _require_inputs(found, wanted)
    if rank.number == 0:
        for text in found.notes:
            note(text)
    request = Request(
        cache=store,
        kinds=choice.kinds(),
        precision=precision,
        device=device,
        workers=workers,
        limit=limit,
        time_limit=time_limit,
    )
    if scheduler and rank.world > 1:
        raise ReelError("--scheduler divides the work itself: run it once, not under torchrun or srun")
    if scheduler:
        from .pipeline.dask_cluster import extract_on_cluster

        summary = extract_on_cluster(request, found, scheduler)
    else:
        summary = extract_share(request, found, rank, this_machine(rank))
        wait_for_other_ranks(rank)
    did_nothing = not (summary.done or summary.cached or summary.failed)
    has_videos = any(os.path.exists(found.root / clip.path) for clip in found.clips.values())
    if did_nothing and summary.missing and not has_videos:
        raise _no_videos(found)
    return summary


def _data_of_run(run: Path, data: Path | str | None, cache: FeatureCache) -> tuple[str, Path | str | None]:
    """The name of the run's own set, and its folder where the cache knows that."""
    ref = read_run_record(run)["dataset"]
    known = (m.root for m in cache.manifests() if m.ref == ref and not m.fault and m.is_here)
    return ref.partition("@")[0], data or next(known, None)


def _no_videos(dataset: Dataset) -> ReelError:
    return ReelError(f"{dataset.root}: none of the data set's videos are here. {layout(dataset.name)}")


def _require_inputs(dataset: Dataset, kinds: Iterable[str]) -> None:
    if not dataset.clips:
        raise _no_videos(dataset)
    for kind in kinds:
        if KINDS[kind].per_person and not any(person.box for clip in dataset.asked_clips() for person in clip.people):
            raise ReelError(
                f"{dataset.root}: the data set has no boxes, so it can have no {kind} features. Leave {kind} out of "
                "--features, or put VIDEO.people.csv beside each video, with the columns time, left, top, right and "
                "bottom."
            )
