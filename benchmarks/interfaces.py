"""What a user waits for: the command line, reading the cache, and asking."""

import itertools
import statistics
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import h5py
import numpy as np
from harness import CLI, Row, Setup, run_command, seconds
from made_up import make_cache, roberta_base
from pages import in_the_page

from reelqa.cache import FeatureCache, feature_set

MANY = 40_000


def big_cache(setup: Setup):
    return make_cache(setup.work / "big", setup.count or MANY, {"train": 53_000})


def commands(setup: Setup):
    cache = big_cache(setup)
    for name, arguments, target in ("--help", [], "0.3 s"), ("cache ls", ["--cache", cache.path], "1 s"):
        runs = sorted(run_command([*CLI, *name.split(), *arguments]) for _ in range(5))
        note = f"{setup.count or MANY:,} videos, 53,000 questions" if arguments else ""
        yield Row(name=name, unit="s", ours=runs[2][0], target=target, note=note)


def reading(setup: Setup):
    """Both files are in the page cache, and both sides stack batches of 128."""
    features = big_cache(setup).features()
    with h5py.File(path := setup.work / "per-video.h5", "w") as file:
        file.update(features)  # also the first read, which tests the checksums
    batches = np.random.default_rng(0).choice(list(features), (200, 128)).tolist()

    def rate(read) -> float:
        def work() -> None:
            for batch in batches:
                np.stack([read(video) for video in batch])

        return 128 * len(batches) / seconds(work)

    with h5py.File(path, "r") as file:
        baseline = rate(lambda video: file[video][()])
    yield Row(
        name="reading random batches",
        unit="videos/s",
        ours=rate(features.__getitem__),
        baselines={"an HDF5 data set per video": baseline},
        target="10x",
        note=f"{len(features):,} videos",
    )


def shards(setup: Setup):
    """The same videos in 2,000 shards, with 20 shards as the baseline."""
    videos = setup.count or MANY

    def measure(count: int) -> dict[tuple[str, str], float]:
        with tempfile.TemporaryDirectory(dir=setup.work) as scratch:
            with patch.object(feature_set, "SHARD_BYTES", videos // count * 16 * 768 * 2):
                writing = seconds(lambda: make_cache(Path(scratch), videos, {"train": 1}), repeats=1, warm_up=0)
            cache = FeatureCache(scratch)
            opening = seconds(lambda: dict(cache.features()))
            features = cache.features()
            order = np.random.default_rng(0).permutation(list(features)).tolist()
            reading = seconds(lambda: [features[video] for video in order])
        return {
            ("writing", "s"): writing,
            ("opening and testing every checksum", "s"): opening,
            ("reading a video", "us"): 1e6 * reading / videos,
        }

    few, many = measure(20), measure(2000)
    for (name, unit), value in many.items():
        yield Row(name=f"{name}, 2,000 shards", unit=unit, ours=value, baselines={"20 shards": few[name, unit]})


def asking(setup: Setup):
    from materials import VIT_B_32, random_clip

    from reelqa.extract import extract
    from reelqa.infer import Answerer
    from reelqa.infer.drawing import draw_set
    from reelqa.train import train

    data, cache = setup.work / "shapes", setup.work / "shapes-cache"
    draw_set(data)
    clip_model = random_clip(setup.work / "vit-b-32", VIT_B_32) if setup.random_weights else "ViT-B-32"
    extract("shapes", data, cache=cache, clip_model=clip_model, device=setup.device)
    video, questions = next(data.rglob("*.gif")), (f"what is shown at the end {n}" for n in itertools.count())
    note = "random weights, full-size RoBERTa"
    for recipe in "paper", "default":
        settings = {"language_model": roberta_base(setup.work), "epochs": 1, "min_steps": 0}
        run = train(
            out=tempfile.mkdtemp(dir=setup.work), cache=cache, recipe=recipe, settings=settings, device=setup.device
        )
        answerer = Answerer.load(run, setup.device)
        took = seconds(lambda answerer=answerer: answerer.ask(video, next(questions)), repeats=9)
        yield Row(name=f"a further question, {recipe} recipe", unit="s", ours=took, target="0.2 s", note=note)
    ask = [*CLI, "ask", run.folder, video, next(questions), "--device", setup.device]
    turns = [(run_command(ask)[0], run_command([sys.executable, "-c", "import torch"])[0]) for _ in range(5)]
    took, bare = map(statistics.median, zip(*turns, strict=True))
    name = "`ask`, from start to exit, ViT-B/32"
    yield Row(name=name, unit="s", ours=took, baselines={"import torch": bare}, target="0.33x", note=note)
    if find_spec("playwright"):
        yield from in_the_page(answerer, video, questions, note)


BENCHMARKS = {"commands": commands, "reading": reading, "shards": shards, "asking": asking}
