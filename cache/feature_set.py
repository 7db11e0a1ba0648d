"""A feature set: the folder of shards that one spec made. The shards are its only index."""

import os
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from reelqa.common.errors import ReelError
from reelqa.common.files import NewerFormat, check_format, is_readable, read_json, write_bytes, write_json

from .folders import list_names, make_folder
from .shard import DamagedShard, Rows, Shard, split_keys, write_shard
from .spec import FORMAT, FeatureSpec

SHARD_BYTES = 32 * 2**20
PUBLISH_SECONDS = 30.0
SPEC = "spec.json"
SET_ASIDE = ".damaged"  # after the name of a shard that cannot be opened
RECEIPT = ".keys"  # beside each shard: what it held, should it go missing


def read_spec(folder: Path) -> tuple[FeatureSpec, list[str]]:
    """A set's spec, and the other names and paths by which its weights were given before, the latest first."""
    path = folder / SPEC
    stored = read_json(path)
    try:
        check_format(int(stored.pop("format")), FORMAT, path)
        earlier = list(stored.pop("earlier_origins", []))
        spec = FeatureSpec.from_stored(stored)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ReelError(f"{path} is damaged ({error})") from error
    if spec.id != folder.name:
        raise ReelError(f"{path} is damaged or was changed: it no longer matches the name of its folder")
    return spec, earlier


class FeatureSet:
    """Rows by key, as the folder stood when first read. A video's checksum is tested before its first use."""

    def __init__(self, folder: Path, spec: FeatureSpec, origins: Sequence[str] = ()) -> None:
        self.folder = folder
        self.spec = spec
        self.origins = origins  # every name and path that its folder records for its weights
        # Filled along with `shards`, each with the cause:
        self.damaged: dict[Path, str] = {}
        self.unreadable: dict[Path, str] = {}  # for this user or this version, and not through the file's fault
        self._intact: dict[str, tuple[Shard, int] | None] = {}

    @classmethod
    def open(cls, folder: Path) -> Self:
        """The spec's origin is the latest one that is of use here: a name, or a path that this user can read."""
        spec, earlier = read_spec(folder)
        origins = [spec.origin, *earlier]
        usable = (origin for origin in origins if not os.path.isabs(origin) or is_readable(origin))
        return cls(folder, replace(spec, origin=next(usable, spec.origin)), origins)

    def _files(self, suffix: str) -> list[Path]:
        try:
            names = list_names(self.folder)
        except OSError as error:
            self.unreadable[self.folder] = error.strerror or str(error)
            return []
        return [self.folder / name for name in names if name.endswith(suffix) and not name.startswith(".")]

    @cached_property
    def shards(self) -> list[Shard]:
        shards = []
        for path in self._files(".h5"):
            try:
                shards.append(Shard(path))
            except DamagedShard as error:
                self.damaged[path] = str(error)
            except FileNotFoundError:
                continue  # collected as garbage since the listing
            except OSError as error:
                self.unreadable[path] = error.strerror or str(error)
            except NewerFormat as error:
                self.unreadable[path] = str(error).removeprefix(f"{path} ")
        return shards

    @cached_property
    def index(self) -> dict[str, list[tuple[Shard, int]]]:
        """Every copy of every key, checksums untested. Those of the latest decoder come first."""
        index: dict[str, list[tuple[Shard, int]]] = {}
        for shard in sorted(self.shards, key=lambda shard: -shard.decoding):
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

    def decoding_of(self, key: str) -> int:
        """The revision of the decoder behind a key's rows, or 0 where it has none that are intact."""
        place = self.locate(key)
        return place[0].decoding if place else 0

    def receipts(self) -> dict[Path, list[str]]:
        """The keys that each shard was written with, whatever has become of it. Not of those that may not be read."""
        known = {*(shard.path for shard in self.shards), *self.damaged}
        receipts = {}
        for receipt in self._files(RECEIPT):
            shard = receipt.with_suffix(".h5")
            if shard in known or not os.path.exists(shard):
                with suppress(OSError):
                    receipts[shard] = split_keys(receipt.read_bytes())
        return receipts

    def write_spec(self) -> None:
        """Write spec.json where it is missing or damaged, or the weights were given by another name or path."""
        origins = [self.spec.origin]
        with suppress(ReelError):
            stored, earlier = read_spec(self.folder)
            if stored.origin == self.spec.origin:
                return
            origins += [stored.origin, *earlier]
        make_folder(self.folder.parents[1], self.folder)
        record = {"format": FORMAT, **asdict(self.spec), "earlier_origins": list(dict.fromkeys(origins))[1:]}
        write_json(self.folder / SPEC, record)

    def mend(self) -> None:
        """Restore what follows from the spec and the shards, as far as this user may write."""
        if not os.path.isdir(self.folder):
            return
        receipts = set(self._files(RECEIPT))
        with suppress(ReelError):
            self.write_spec()
            for shard in self.shards:
                if shard.path.with_suffix(RECEIPT) not in receipts:
                    _write_receipt(shard.path, shard.keys)

    def writer(self, before_publish: Callable[[], None] = lambda: None) -> ShardWriter:
        return ShardWriter(self, before_publish)


def open_feature_sets(cache: Path) -> tuple[list[FeatureSet], dict[Path, str]]:
    """A cache's sets that can be opened, and the folders of the others with the cause."""
    sets, faults = [], {}
    for name in list_names(cache / "features"):
        folder = cache / "features" / name
        try:
            if (folder / SPEC).exists() or any(file.endswith(".h5") for file in list_names(folder)):
                sets.append(FeatureSet.open(folder))
        except OSError as error:
            faults[folder] = f"cannot read {folder}: {error.strerror}"
        except ReelError as error:
            faults[folder] = str(error)
    return sets, faults


def is_damaged_set(folder: Path) -> bool:
    """Whether the fault lies in spec.json, and not in this user's rights or this version's age."""
    try:
        read_spec(folder)
    except NewerFormat:
        return False
    except ReelError as error:
        return not isinstance(error.__cause__, PermissionError)
    return False


def _write_receipt(shard: Path, keys: list[str]) -> None:
    write_bytes(shard.with_suffix(RECEIPT), bytes.fromhex("".join(keys)))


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
        if not (folder / SPEC).exists():
            self._features.write_spec()
        path = folder / f"{time.time_ns():x}-{uuid.uuid4().hex[:12]}.h5"
        write_shard(path, self._pending)
        keys = list(self._pending)
        self._pending, self._bytes, self._published = {}, 0, time.monotonic()
        _write_receipt(path, keys)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.publish()
