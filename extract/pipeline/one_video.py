"""The features of one video at a time, with a run's own settings, for answering questions."""

import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from reelqa.cache import FeatureSpec, Rows
from reelqa.common.errors import ReelError
from reelqa.common.hub import find_clip
from reelqa.common.ranks import Rank
from reelqa.common.records import Person
from reelqa.extract.specs import REVISION, clip_spec_of, find_weights

from .decoder_pool import TIME_LIMIT, DecoderPool, Job
from .ranks import this_machine

MAX_THREADS = 8


class Extractor:
    """Loads its models on first use and keeps them, and its decoder process, until `close`. Safe in threads.

    `weights` maps a kind to the name or path of its weights, for when they are no longer where the spec found them.
    """

    def __init__(
        self,
        specs: Sequence[FeatureSpec],
        device: str = "auto",
        weights: Mapping[str, str] | None = None,
        time_limit: float = TIME_LIMIT,
    ) -> None:
        self._weights = dict(weights or {})
        if unused := sorted(self._weights.keys() - {spec.kind for spec in specs}):
            raise ReelError(f"weights were given for {', '.join(unused)} features, and none are to be extracted")
        self._specs = [self._reproducible(spec) for spec in specs]
        self._device, self._time_limit = device, time_limit
        self._backbones: dict[str, Any] = {}
        self._decoders: DecoderPool | None = None
        self._lock = threading.Lock()

    def _reproducible(self, spec: FeatureSpec) -> FeatureSpec:
        if not spec.imported:
            if spec.settings.get("revision") != REVISION:
                raise ReelError(f"{spec} was made by another version of reelqa, whose features differ from this one's")
            return spec
        if spec.kind != "clip" or "weights" not in spec.settings:
            raise ReelError(
                f"{spec} was imported, so reelqa cannot compute such features for a new video. "
                "Ask about a cached video by its id, or import CLIP features with --clip-model and train again."
            )
        files = find_clip(str(self._weights.get("clip") or spec.origin), spec.settings["weights"])
        return clip_spec_of(replace(files, config=spec.settings.get("config", files.config)))

    def rows(self, path: Path | str, people: Sequence[Person] = ()) -> dict[str, Rows]:
        """The rows of each kind for a video file or frame folder, as the cache would hold them."""
        from .batcher import encode
        from .model_runner import ModelRunner, has_fp8, pick_devices

        with self._lock:
            if self._decoders is None:
                self._decoders = DecoderPool(1, self._time_limit, min(this_machine(Rank()).cores, MAX_THREADS))
                weakref.finalize(self, self._decoders.close)
            try:
                self._decoders.start(iter([Job(str(Path(path).absolute()), self._specs, people)]))
                for spec in self._specs:
                    if spec.kind not in self._backbones:
                        device = pick_devices(self._device)[0]
                        precision = "fp8" if spec.settings["precision"] == "fp8" and has_fp8(device) else "auto"
                        weights = find_weights(spec, self._weights.get(spec.kind))
                        self._backbones[spec.kind] = [ModelRunner(spec, weights, device, precision)]
                [(_, outcome)] = filter(None, encode(self._decoders.messages(), self._backbones))
            except BaseException:
                self.close()
                raise
        if isinstance(outcome, str):
            raise ReelError(f"{path}: {outcome}")
        return outcome

    def close(self) -> None:
        """End the decoder process. A later call of `rows` starts another."""
        decoders, self._decoders = self._decoders, None
        if decoders:
            decoders.close()
