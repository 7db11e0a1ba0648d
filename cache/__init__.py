"""The feature cache that every experiment shares. It needs numpy and h5py, not torch."""

from .feature_set import FeatureSet, ShardWriter
from .keys import feature_key
from .manifest import Manifest
from .recording import ManifestWriter
from .shard import Rows
from .spec import FeatureSpec
from .store import FeatureCache, Features

__all__ = [
    "FeatureCache",
    "FeatureSet",
    "FeatureSpec",
    "Features",
    "Manifest",
    "ManifestWriter",
    "Rows",
    "ShardWriter",
    "feature_key",
]
