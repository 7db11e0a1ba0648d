"""Stage one: from videos to cached features. Importing it loads neither torch nor a model."""

from .api import extract
from .decode.frames import sample_frames
from .pipeline.decoder_pool import TIME_LIMIT
from .pipeline.one_video import Extractor
from .pipeline.summary import Summary
from .specs import PRECISIONS

__all__ = ["PRECISIONS", "TIME_LIMIT", "Extractor", "Summary", "extract", "sample_frames"]
