"""The features of one video at a time, with a run's own settings, for answering questions."""

import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from reelqa.cache import FeatureSpec, Rows
from reelqa.common.errors import ReelError
from reelqa.common.ranks import Rank
from reelqa.common.records import Clip, Person, Span
from reelqa.extract.kinds import Kind, kind_of, kinds_for_new_videos

from .decoder_pool import TIME_LIMIT, DecoderPool, Job, Order
from .ranks import this_machine

MAX_THREADS = 8


def as_runnable(kind: Kind, device: str) -> Kind:
    """For answering, standard features stand in for fp8 or int8 ones that the device cannot make."""
    if kind.settings["precision"] == "standard":
        return kind
    from .model_runner import can_run, pick_devices

    if can_run(kind.settings["precision"], pick_devices(device)[0]):
        return kind
    return kind_of(replace(kind.spec, settings=kind.settings | {"precision": "standard"}))


class Extractor:
    """Loads its models on first use and keeps them, and its decoder process, until `close`. Safe in threads."""

    def __init__(
        self,
        specs: Sequence[FeatureSpec],
        device: str = "auto",
        time_limit: float = TIME_LIMIT,
        imported_rows: Mapping[str, int] | None = None,
    ) -> None:
        """`imported_rows` says, by kind, how many rows stand in for imported ones. By default there are 16."""
        self._kinds = kinds_for_new_videos(specs, imported_rows or {})
        self._device, self._time_limit = device, time_limit
        self._runners: dict[str, Any] = {}
        self._decoders: DecoderPool | None = None
        self._lock = threading.Lock()

    def rows(self, path: Path | str, people: Sequence[Person] = (), span: Span | None = None) -> dict[str, Rows]:
        """The rows of each kind for a video file or frame folder, as the cache would hold them.

        With a span, the people's times count from its start.
        """
        from .batcher import encode

        job = Job(str(Path(path).absolute()), [Order(Clip("", "", tuple(people), span=span), self._kinds)])
        with self._lock:
            if self._decoders is None:
                self._decoders = DecoderPool(1, self._time_limit, min(this_machine(Rank()).cores, MAX_THREADS))
                weakref.finalize(self, self._decoders.close)
            try:
                self._decoders.start(iter([job]))
                self._runners = self._runners or {kind.spec.kind: self._load(kind) for kind in self._kinds}
                [(_, [outcome])] = filter(None, encode(self._decoders.messages(), self._runners))
            except BaseException:
                self.close()
                raise
        if isinstance(outcome, str):
            raise ReelError(f"{path}: {outcome}")
        return outcome

    def _load(self, kind: Kind) -> Any:
        from .model_runner import load_runners, pick_devices

        return load_runners(as_runnable(kind, self._device), pick_devices(self._device)[:1])

    def close(self) -> None:
        """End the decoder process. A later call of `rows` starts another."""
        decoders, self._decoders = self._decoders, None
        if decoders:
            decoders.close()
