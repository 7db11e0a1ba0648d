"""Stage one: from videos to cached features. Importing it loads neither torch nor a model."""

from reelqa.common.settings import positive

from .api import extract
from .decode.chunks import Selection
from .decode.frames import sample_frames
from .decode.samplers import Boxes, Crop, FrameSampler, UniformFrames, Windows
from .kinds import KINDS, Kind, KindOptions, Model
from .pipeline.one_video import Extractor
from .pipeline.summary import Summary

__all__ = [
    "KINDS",
    "Boxes",
    "Crop",
    "Extractor",
    "FrameSampler",
    "Kind",
    "KindOptions",
    "Model",
    "Selection",
    "Summary",
    "UniformFrames",
    "Windows",
    "extract",
    "positive",
    "sample_frames",
]
