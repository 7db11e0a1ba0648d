"""Sending the shares of an extraction to a Dask cluster, through joblib. Its workers must see the same paths."""

import pickle
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any

import joblib

from reelqa.cache import FeatureCache
from reelqa.common.errors import ReelError
from reelqa.common.plugins import pickled_with_plugins
from reelqa.common.progress import progress
from reelqa.common.ranks import Rank
from reelqa.common.records import Dataset

from .fill_cache import Advance, Request, extract_share
from .ranks import Machine
from .summary import Summary

WAIT_SECONDS = 600  # for a first worker, which may be in a batch system's queue


def extract_on_cluster(request: Request, dataset: Dataset, address: str) -> Summary:
    try:
        from distributed import Client
    except ImportError as error:
        raise ReelError('--scheduler needs Dask: pip install "dask[distributed]"') from error
    try:
        client = Client(address)
    except (OSError, ValueError) as error:
        raise ReelError(f"cannot reach a Dask scheduler at {address}: {error}") from error
    dataset = replace(dataset, root=dataset.root.resolve())
    topic = f"reelqa-{uuid.uuid4().hex}"
    videos = set(islice(dataset.clips, request.limit))
    total = sum(clip.video in videos for clip in dataset.asked_clips())
    with client, joblib.parallel_config("dask"), progress("Extracting", total, "videos") as advance:
        try:
            client.wait_for_workers(1, WAIT_SECONDS)
        except TimeoutError as error:
            raise ReelError(f"the Dask scheduler at {address} has no workers") from error
        client.subscribe_topic(topic, lambda event: advance(event[1]))
        world = len(client.nthreads())
        # Pickled once here: Dask would otherwise walk through every question of every share.
        job = pickled_with_plugins((replace(request, cache=FeatureCache(request.cache.path)), dataset))
        if world == 1:  # given a single slot, joblib would run the share here
            return client.submit(_on_worker, job, Rank(), topic).result()
        shares = (joblib.delayed(_on_worker)(job, Rank(number, world), topic) for number in range(world))
        return sum(joblib.Parallel(n_jobs=world, batch_size=1)(shares), Summary())


def _on_worker(job: bytes, rank: Rank, topic: str) -> Summary:
    from distributed import get_worker

    request, dataset = pickle.loads(job)
    if not dataset.root.is_dir():
        raise ReelError(f"a Dask worker cannot see {dataset.root}: videos and cache must be on a shared file system")
    worker: Any = get_worker()
    task = worker.state.tasks[worker.get_current_task()]

    def advance(count: int) -> None:
        if task.state == "cancelled":  # Dask cannot stop a running task; it must notice for itself
            raise KeyboardInterrupt
        if count:
            worker.log_event(topic, int(count))

    @contextmanager
    def report(*_: object) -> Iterator[Advance]:
        yield advance

    try:
        return extract_share(request, dataset, rank, Machine(worker.state.nthreads), report)
    except KeyboardInterrupt:
        return Summary()
