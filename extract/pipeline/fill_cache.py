"""Filling the cache with one rank's share of a data set. Every way of running `extract` ends up here."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple

from reelqa.cache import FeatureCache, ManifestWriter, Rows, ShardWriter, feature_key
from reelqa.cache.spec import DECODING
from reelqa.common.content import HASH_THREADS, stamp
from reelqa.common.errors import ReelError
from reelqa.common.files import is_readable
from reelqa.common.progress import progress
from reelqa.common.ranks import Rank
from reelqa.common.records import Clip, Dataset
from reelqa.extract.decode.integrity import check_file
from reelqa.extract.decode.revisions import decodes_differently
from reelqa.extract.kinds import Kind

from .decoder_pool import DecoderPool, Job, Order, has_nvdec
from .ranks import Machine
from .summary import Summary

HASH_AHEAD = 64  # videos: few enough that the decoder still finds them in the page cache
NVDEC_VIDEOS = 500  # fewer are done before it has started

Advance = Callable[[int], None]
Report = Callable[[str, int, str], AbstractContextManager[Advance]]  # as `progress`


@dataclass(frozen=True, kw_only=True)
class Request:
    """What to extract and how. It is the same for every rank."""

    cache: FeatureCache
    kinds: Sequence[Kind]
    device: str
    time_limit: float
    precision: str = "auto"
    workers: int | None = None
    limit: int | None = None
    read_only: FeatureCache | None = None  # another cache, whose rows need not be made again


@dataclass(eq=False, kw_only=True)
class CacheJob(Job):
    keys: Sequence[dict[str, str]]  # for each order, by kind
    stamp: tuple[int, int]

    def has_changed(self) -> bool:
        try:
            return stamp(self.path) != self.stamp
        except OSError:
            return True


class Video(NamedTuple):
    whole: Clip
    clips: list[Clip]  # those that are wanted: the whole, spans, or both


def extract_share(
    request: Request, dataset: Dataset, rank: Rank, machine: Machine, report: Report = progress
) -> Summary:
    with request.cache.recording(dataset) as manifest:
        return fill_share(request, dataset, manifest, rank, machine, report)


def fill_share(
    request: Request,
    dataset: Dataset,
    manifest: ManifestWriter,
    rank: Rank,
    machine: Machine,
    report: Report = progress,
) -> Summary:
    """Split by id first and subtract the cache second, so that ranks agree however far each has come."""
    filler = CacheFiller(request, manifest)
    filler.summary.share = str(rank) if rank.world > 1 else ""
    filler.summary.missing += filter(rank.owns, dataset.missing_videos())
    own = set(filter(rank.owns, islice(dataset.clips, request.limit)))
    clips = [clip for clip in dataset.asked_clips() if clip.video in own]
    videos = {id: Video(whole, []) for id, whole in dataset.clips.items() if id in own}
    for clip in clips:
        videos[clip.video].clips.append(clip)
    waiting = [video for video in map(filler.without_cached, videos.values()) if video.clips]
    if count := sum(len(video.clips) for video in waiting):
        with report("Extracting", count, "clips" if any(clip.span for clip in clips) else "videos") as advance:
            filler.fill(waiting, machine, advance)
    filler.summary.cached += len(clips) - count
    unfinished = {*filler.summary.failed, *filler.summary.missing}
    for kind in request.kinds:
        manifest.note_stored(kind.spec, (clip for clip in clips if unfinished.isdisjoint((clip.id, clip.video))))
    return filler.summary


class CacheFiller:
    def __init__(self, request: Request, manifest: ManifestWriter) -> None:
        self.summary = Summary()
        self._request, self._manifest = request, manifest
        self._sets = {kind.spec.kind: request.cache.feature_set(kind.spec) for kind in request.kinds}
        other = request.read_only
        self._elsewhere = {kind: other.feature_set(own.spec) for kind, own in self._sets.items()} if other else {}
        for features in self._sets.values():
            manifest.note_if_dropped(features)
            features.mend()
        self._has_old_rows = any(shard.decoding < DECODING for found in self._sets.values() for shard in found.shards)
        self._misread: set[str] = set()  # the content of the videos that an earlier decoder got wrong
        # Copies of one video are decoded once, for the first clip that needs their key.
        self._taken: dict[str, dict[str, str]] = {kind: {} for kind in self._sets}
        self._takers: dict[str, tuple[str, ...]] = {}  # for each clip, those decoded for the keys that it lacks

    def _keys(self, clip: Clip, content: str) -> dict[str, str]:
        return {kind: feature_key(features.spec, content, clip) for kind, features in self._sets.items()}

    def _lacking(self, clip: Clip, content: str) -> dict[str, str]:
        oldest = DECODING if content in self._misread else 1
        keys = {k: key for k, key in self._keys(clip, content).items() if key not in self._elsewhere.get(k, ())}
        return {kind: key for kind, key in keys.items() if self._sets[kind].decoding_of(key) < oldest}

    def _needs_check(self, clip: Clip, content: str) -> bool:
        """Whether its rows come from an earlier decoder, and nobody has looked whether that one got it right."""
        if not self._has_old_rows or self._manifest.is_checked(content):
            return False
        decodings = (self._sets[kind].decoding_of(key) for kind, key in self._keys(clip, content).items())
        return any(0 < decoding < DECODING for decoding in decodings)

    def without_cached(self, video: Video) -> Video:
        if (content := self._manifest.remembered(video.whole)) is None:
            return video
        if self._needs_check(video.whole, content) and is_readable(self._manifest.path(video.whole)):
            return video
        return Video(video.whole, [clip for clip in video.clips if self._lacking(clip, content)])

    def _identify(self, clip: Clip) -> tuple[tuple[int, int], str]:
        path = self._manifest.path(clip)
        check_file(path)
        before, content = stamp(path), self._manifest.identify(clip)
        if self._needs_check(clip, content):
            if decodes_differently(path):
                self._misread.add(content)
            else:
                self._manifest.note_checked(content)
        return before, content

    def _identified(self, videos: list[Video], pool: ThreadPoolExecutor) -> Iterator[tuple[Video, Future]]:
        ahead: deque[tuple[Video, Future]] = deque()
        for video in videos:
            ahead.append((video, pool.submit(self._identify, video.whole)))
            if len(ahead) > HASH_AHEAD:
                yield ahead.popleft()
        yield from ahead

    def _jobs(self, videos: list[Video], pool: ThreadPoolExecutor, advance: Advance) -> Iterator[Job]:
        """The videos that need decoding, hashed just ahead of it. The others are settled on the way."""
        for (whole, clips), identity in self._identified(videos, pool):
            keys = {}
            try:
                before, content = identity.result()
                keys = {clip: taken for clip in clips if (taken := self._take_keys(clip, content))}
            except FileNotFoundError:
                self.summary.missing.append(whole.id)
            except (OSError, ReelError) as error:
                self.summary.failed[whole.id] = getattr(error, "strerror", None) or str(error)
            if len(clips) > len(keys):
                advance(len(clips) - len(keys))
            if keys:
                orders = [Order(clip, [k for k in self._request.kinds if k.spec.kind in keys[clip]]) for clip in keys]
                yield CacheJob(self._manifest.path(whole), orders, keys=list(keys.values()), stamp=before)

    def _take_keys(self, clip: Clip, content: str) -> dict[str, str]:
        """By kind, the keys that the cache lacks and that no earlier clip will give."""
        lacking = self._lacking(clip, content)
        takers = {kind: self._taken[kind].setdefault(key, clip.id) for kind, key in lacking.items()}
        self._takers[clip.id] = tuple(takers.values())
        return {kind: key for kind, key in lacking.items() if takers[kind] == clip.id}

    def fill(self, videos: list[Video], machine: Machine, advance: Advance) -> None:
        pool = ThreadPoolExecutor(HASH_THREADS)
        try:
            jobs = self._jobs(videos, pool, advance)
            if first := next(jobs, None):  # a folder that was only moved or copied needs no model
                self._run(chain([first], jobs), len(videos), machine, advance)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        self._settle()

    def _settle(self) -> None:
        """Count each clip that has not failed itself. A copy shares the fate of the clips decoded in its place."""
        failed = self.summary.failed
        for clip, takers in self._takers.items():
            if causes := [failed[taker] for taker in takers if taker in failed]:
                failed.setdefault(clip, causes[0])
            elif clip in takers:
                self.summary.done += 1
            else:
                self.summary.cached += 1

    def _run(self, jobs: Iterator[Job], count: int, machine: Machine, advance: Advance) -> None:
        request = self._request
        self._check_writable()
        workers = min(request.workers or machine.cores, count)
        with ExitStack() as stack:
            writers = {kind: stack.enter_context(s.writer(self._manifest.flush)) for kind, s in self._sets.items()}
            decoders = DecoderPool(workers, request.time_limit, threads=max(machine.cores // workers, 1))
            stack.enter_context(closing(decoders)).start(jobs)
            # Imported only now, so that the decoders start up meanwhile.
            from .batcher import encode
            from .model_runner import load_runners, nvdec_decoders, pick_devices

            devices = pick_devices(request.device, machine.local_rank, machine.local_ranks)
            runners = {kind.spec.kind: load_runners(kind, devices, request.precision) for kind in request.kinds}
            for device in devices:
                if count >= NVDEC_VIDEOS and has_nvdec():
                    decoders.add_nvdec(device.index, nvdec_decoders(device))
            for finished in encode(decoders.messages(), runners):
                if finished:
                    job, outcomes = finished
                    assert isinstance(job, CacheJob)
                    self._store(job, outcomes, writers)
                advance(len(finished[1]) if finished else 0)
                for writer in writers.values():
                    writer.publish_if_due()

    def _store(self, job: CacheJob, outcomes: list[dict[str, Rows] | str], writers: dict[str, ShardWriter]) -> None:
        has_changed = job.has_changed()
        for (clip, _), keys, outcome in zip(job.orders, job.keys, outcomes, strict=True):
            if isinstance(outcome, str):
                self.summary.failed[clip.id] = outcome
            elif has_changed:
                self.summary.failed[clip.id] = "it changed while being read"
            else:
                for kind, rows in outcome.items():
                    writers[kind].add(keys[kind], rows)

    def _check_writable(self) -> None:
        for features in self._sets.values():
            folder = next(folder for folder in (features.folder, *features.folder.parents) if folder.exists())
            if not os.access(folder, os.W_OK):
                raise ReelError(f"cannot write to {folder}: it is read-only. Give another cache with --cache.")
