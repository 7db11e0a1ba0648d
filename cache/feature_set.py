"""A feature set: the folder of shards that one spec made. The shards are its only index."""

import time
import uuid
from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from ..common.errors import ReelError
from ..common.files import check_format, read_json, write_json
from .shard import DamagedShard, Rows, Shard, write_shard
from .spec import FORMAT, FeatureSpec

SHARD_BYTES = 32 * 2**20
PUBLISH_SECONDS = 30.0


class FeatureSet:
    """Rows by key, as the folder stood when first read. A video's checksum is tested before its first use."""

    def __init__(self, folder: Path, spec: FeatureSpec) -> None:
        self.folder = folder
        self.spec = spec
        self.unreadable: dict[Path, str] = {}  # filled along with `shards`
        self._intact: dict[str, tuple[Shard, int] | None] = {}

    @classmethod
    def open(cls, folder: Path) -> Self:
        stored = read_json(folder / "spec.json")
        check_format(stored.pop("format", None), FORMAT, folder / "spec.json")
        spec = FeatureSpec(**stored)
        if spec.id != folder.name:
            raise ReelError(f"{folder / 'spec.json'} was changed: it no longer matches the name of its folder")
        return cls(folder, spec)

    @cached_property
    def shards(self) -> list[Shard]:
        shards = []
        for path in sorted(self.folder.glob("[!.]*.h5")):
            try:
                shards.append(Shard(path))
            except DamagedShard as error:
                self.unreadable[path] = str(error)
            except FileNotFoundError:
                continue  # collected as garbage since the listing
        return shards

    @cached_property
    def index(self) -> dict[str, list[tuple[Shard, int]]]:
        """Every copy of every key, checksums untested. Concurrent writers and repairs can leave several."""
        index: dict[str, list[tuple[Shard, int]]] = {}
        for shard in self.shards:
            for number, key in enumerate(shard.keys):
                index.setdefault(key, []).append((shard, number))
        return index

    def locate(self, key: str) -> tuple[Shard, int] | None:
        """The first intact copy of a key."""
        if key not in self._intact:
            if key not in self.index:
                return None
            self._intact[key] = next((copy for copy in self.index[key] if copy[0].intact(copy[1])), None)
        return self._intact[key]

    def __contains__(self, key: str) -> bool:
        return self.locate(key) is not None

    def writer(self, before_publish: Callable[[], None] = lambda: None) -> "ShardWriter":
        return ShardWriter(self, before_publish)


class ShardWriter:
    """Gathers videos and publishes them as shards: at a size limit, every half minute, and on leaving `with`."""

    def __init__(self, features: FeatureSet, before_publish: Callable[[], None]) -> None:
        self._features = features
        self._before_publish = before_publish
        self._pending: dict[str, Rows] = {}
        self._bytes = 0
        self._published = time.monotonic()

    def add(self, key: str, rows: Rows) -> None:
        """Raises ValueError, and stores nothing, if the rows are not finite in fp16."""
        with np.errstate(over="ignore"):
            values = np.array(rows.values, np.float16, order="C")
        if values.shape != (len(rows.sources), self._features.spec.dim) or len(rows.times) != len(values):
            raise ValueError(f"its features have shape {values.shape}, where rows of {self._features.spec.dim} belong")
        if not np.isfinite(values).all():
            raise ValueError("its features are not finite in fp16")
        self._pending[key] = Rows(values, np.array(rows.sources, np.int32), np.array(rows.times, np.float32))
        self._bytes += values.nbytes
        self.publish_if_due()

    def publish_if_due(self) -> None:
        if self._bytes >= SHARD_BYTES or time.monotonic() - self._published >= PUBLISH_SECONDS:
            self.publish()

    def publish(self) -> None:
        if not self._pending:
            return
        folder = self._features.folder
        self._before_publish()
        if not (folder / "spec.json").exists():
            write_json(folder / "spec.json", {"format": FORMAT, **asdict(self._features.spec)})
        write_shard(folder / f"{time.time_ns():x}-{uuid.uuid4().hex[:12]}.h5", self._pending)
        self._pending, self._bytes, self._published = {}, 0, time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.publish()
