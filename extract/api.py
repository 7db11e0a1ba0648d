"""`extract`: fill the cache with what a data set lacks."""

import os
from collections.abc import Sequence
from pathlib import Path

from reelqa.cache import KINDS, FeatureCache
from reelqa.common.datasets import default_features, layout
from reelqa.common.errors import ReelError
from reelqa.common.progress import note
from reelqa.common.ranks import current_rank
from reelqa.common.signals import stopping_like_ctrl_c

from .pipeline.decoder_pool import TIME_LIMIT
from .pipeline.fill_cache import Request, extract_share
from .pipeline.ranks import this_machine, wait_for_other_ranks
from .pipeline.summary import Summary
from .specs import PRECISIONS, boxes_spec, clip_spec, i3d_spec

CLIP_MODEL = "ViT-L-14"
BOX_MODEL = "resnet152.tv_in1k"


@stopping_like_ctrl_c()
def extract(
    dataset: str,
    data: Path | str | None = None,
    *,
    cache: Path | str | FeatureCache | None = None,
    features: Sequence[str] | None = None,
    clip_model: Path | str | None = None,
    i3d_weights: Path | str | None = None,
    i3d_stride: int | None = None,
    box_model: Path | str | None = None,
    precision: str = "auto",
    device: str = "auto",
    workers: int | None = None,
    limit: int | None = None,
    scheduler: str | None = None,
    time_limit: float = TIME_LIMIT,
) -> Summary:
    """Extract the features of the data set in the folder `data` (default `data/DATASET`) that are not yet cached.

    `limit` takes only the set's first videos. `time_limit` is the seconds that a decoder may go without progress.
    Under torchrun or Slurm this does, and reports, the share of this rank; with `scheduler`, a Dask cluster does all.
    """
    named = features.split(",") if isinstance(features, str) else features or default_features(dataset)
    kinds = list(dict.fromkeys(kind.strip() for kind in named))
    for kind in kinds:
        if kind not in KINDS:
            raise ReelError(f"unknown kind of feature {kind!r}: the kinds are {', '.join(KINDS)}")
    if precision not in PRECISIONS:
        raise ReelError(f"unknown precision {precision!r}: use one of {', '.join(PRECISIONS)}")
    if precision == "fp8" and "clip" not in kinds:
        raise ReelError("--precision fp8 applies only to clip features")
    for name, value in {"--workers": workers, "--limit": limit, "--time-limit": time_limit}.items():
        if value is not None and not value > 0:
            raise ReelError(f"{name} must be above 0, not {value}")

    options = {
        "--clip-model": ("clip", clip_model),
        "--i3d-weights": ("i3d", i3d_weights),
        "--i3d-stride": ("i3d", i3d_stride),
        "--box-model": ("boxes", box_model),
    }
    for name, (kind, given) in options.items():
        if given is not None and kind not in kinds:
            raise ReelError(
                f"{name} is for {kind} features: add --features {','.join([*kinds, kind])}, or leave it out"
            )

    store, rank = FeatureCache(cache), current_rank()
    found = store.read_dataset(dataset, data)
    root = found.root
    no_videos = ReelError(f"{root}: none of the data set's videos are here. {layout(dataset)}")
    if not found.clips:
        raise no_videos
    if "boxes" in kinds and not any(person.box for clip in found.clips.values() for person in clip.people):
        raise ReelError(
            f"{root}: the data set has no boxes, so it can have no box features. Leave boxes out of --features, "
            "or put VIDEO.people.csv beside each video, with the columns time, left, top, right and bottom."
        )
    if rank.number == 0:
        for text in found.notes:
            note(text)

    specs = {
        "clip": lambda: clip_spec(str(clip_model or CLIP_MODEL), precision),
        "i3d": lambda: i3d_spec(i3d_weights, 1 if i3d_stride is None else i3d_stride),
        "boxes": lambda: boxes_spec(str(box_model or BOX_MODEL)),
    }
    request = Request(
        cache=store,
        specs=[specs[kind]() for kind in kinds],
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
    if did_nothing and not any(os.path.exists(root / clip.path) for clip in found.clips.values()) and summary.missing:
        raise no_videos
    return summary
