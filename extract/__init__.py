"""Stage one: from videos to cached features. Importing it loads neither torch nor a model."""

from .api import extract
from .decoders import TIME_LIMIT
from .extractor import Extractor
from .frames import sample_frames
from .specs import PRECISIONS
from .summary import Summary

__all__ = ["PRECISIONS", "TIME_LIMIT", "Extractor", "Summary", "extract", "sample_frames"]
