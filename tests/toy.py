"""A small data set with made-up features, put into a cache without any decoding."""

import csv

import numpy as np

from reelqa.cache import FeatureCache, FeatureSpec, Rows
from reelqa.common.datasets import read_dataset

COLOURS, SHAPES = ["red", "green", "blue", "yellow"], ["circle", "square", "triangle"]
SPEC = FeatureSpec(kind="clip", dim=32, settings={"toy": 1})
FAST = {"batch_size": 16, "learning_rate": 0.003, "precision": "fp32"}


def write_questions(path, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("video", "question", "answer"), *rows])


def make_toy(root, cache, name="toy", spec=SPEC, sizes=(48, 12, 12), seed=0, without=()):
    """Each video's features are the sum of its colour's and its shape's vectors, plus noise."""
    vectors = dict(zip(COLOURS + SHAPES, np.random.default_rng(0).normal(size=(7, spec.dim)), strict=True))
    random, features = np.random.default_rng(seed), {}
    root.mkdir(parents=True, exist_ok=True)
    for split, size in zip(("train", "val", "test"), sizes, strict=True):
        rows = []
        for number in range(size):
            video, colour, shape = f"{split}{number}", COLOURS[number % 4], SHAPES[number % 3]
            (root / f"{video}.mp4").write_text(f"{video} {seed}")
            features[video] = vectors[colour] + vectors[shape] + 0.3 * random.normal(size=(16, spec.dim))
            rows += [(video, "what colour is it", colour), (video, "which shape is shown at the start", shape)]
        write_questions(root / f"{split}.csv", rows)
    store(root, cache, name, spec, {video: values for video, values in features.items() if video not in without})
    return features


def store(root, cache, name, spec, features):
    cache, dataset = FeatureCache(cache), read_dataset(name, root)
    with cache.recording(dataset) as manifest, cache.feature_set(spec).writer(manifest.flush) as writer:
        for video, values in features.items():
            steps = np.arange(len(values))
            writer.add(manifest.identify(dataset.clips[video]), Rows(values, steps, steps / 3))
