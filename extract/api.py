"""`extract`: fill the cache with what a data set lacks."""

from collections.abc import Sequence
from pathlib import Path

from ..cache import KINDS, FeatureCache
from ..common.datasets import default_features, layout, read_dataset
from ..common.errors import ReelError
from ..common.progress import note
from ..common.ranks import current_rank
from .decoders import TIME_LIMIT
from .machine import this_machine, wait_for_other_ranks
from .share import Request, extract_share
from .specs import PRECISIONS, boxes_spec, clip_spec, i3d_spec
from .summary import Summary


def extract(
    dataset: str,
    data: Path | str | None = None,
    *,
    cache: Path | str | FeatureCache | None = None,
    features: Sequence[str] | None = None,
    clip_model: Path | str = "ViT-L-14",
    i3d_weights: Path | str | None = None,
    i3d_stride: int = 1,
    box_model: Path | str = "resnet152.tv_in1k",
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

    root = Path("data", dataset) if data is None else Path(data).expanduser()
    store, rank = FeatureCache(cache), current_rank()
    found = read_dataset(dataset, root, store.manifest_of(dataset, root).clips)
    if not found.clips:
        raise ReelError(f"{root}: none of the data set's videos are here. {layout(dataset)}")
    if "boxes" in kinds and not any(person.box for clip in found.clips.values() for person in clip.people):
        raise ReelError(
            f"{root}: the data set has no boxes, so it can have no box features. Leave boxes out of --features, "
            "or put VIDEO.people.csv beside each video, with the columns time, left, top, right and bottom."
        )
    if rank.number == 0:
        for text in found.notes:
            note(text)

    specs = {
        "clip": lambda: clip_spec(str(clip_model), precision),
        "i3d": lambda: i3d_spec(i3d_weights, i3d_stride),
        "boxes": lambda: boxes_spec(str(box_model)),
    }
    request = Request(
        cache=store.path,
        specs=[specs[kind]() for kind in kinds],
        precision=precision,
        device=device,
        workers=workers,
        limit=limit,
        time_limit=time_limit,
    )
    if not scheduler:
        summary = extract_share(request, found, rank, this_machine(rank))
        wait_for_other_ranks(rank)
        return summary
    if rank.world > 1:
        raise ReelError("--scheduler divides the work itself: run it once, not under torchrun or srun")
    from .cluster import extract_on_cluster

    return extract_on_cluster(request, found, scheduler)
