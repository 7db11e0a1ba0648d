"""What each idea in the default recipe adds, on val. Test is never read.

    python benchmarks/ideas.py --dataset msrvtt --videos 400 language_prior=0 tied_answers=false,similarity=false

Each argument is one change to the recipe. Every model is scored after its last epoch.
"""

import random

import click
import numpy as np
import torch

from reelqa.cache import FeatureCache
from reelqa.common.device import pick_device
from reelqa.common.progress import note
from reelqa.common.table import table
from reelqa.train.data.corpus import Corpus
from reelqa.train.engine.checkpoints import Position
from reelqa.train.engine.loop import run_epoch
from reelqa.train.engine.step import Stepper
from reelqa.train.heads import TrainingStart
from reelqa.train.heads.diffusion.head import DiffusionHead
from reelqa.train.heads.reuse import reusing_frozen_outputs
from reelqa.train.scoring.bootstrap import paired_interval


def right_answers(changes, train, val, videos, device) -> np.ndarray:
    """For each val question, whether a head with these settings gets it right."""
    config = DiffusionHead.recipes["default"].updated(changes)
    videos = config.visible(videos)
    torch.manual_seed(config.seed)
    start = TrainingStart(train, videos, pick_device(device), changes)
    head = DiffusionHead.create(DiffusionHead.sized(config, train, videos, changes), start)
    examples, at = head.examples(train, videos), Position()
    stepper = Stepper(head, len(examples.steps(np.random.default_rng(0))))
    for _ in range(head.config.epochs):
        run_epoch(stepper, examples, at)
        at = Position([*at.history, {}], total_steps=at.total_steps)
    with stepper.averaged(at.total_steps):
        predictions = head.predict(val, videos)
    return np.array([question.accepts(made.answer) for question, made in zip(val, predictions, strict=True)], float)


@click.command(help=__doc__)
@click.argument("changes", nargs=-1)
@click.option("--dataset")
@click.option("--cache")
@click.option("--videos", type=int, help="Train on a random choice of so many.")
@click.option("--device", default="auto")
def main(changes, dataset, cache, videos, device):
    cache = FeatureCache(cache)
    manifest = cache.manifest(dataset)
    corpus = Corpus(cache, manifest, manifest.dataset(), ["clip"])
    train, val = corpus.usable("train"), corpus.usable("val")
    if videos:
        chosen = set(random.Random(0).sample(sorted({question.video for question in train}), videos))
        train = [question for question in train if question.video in chosen]
    rows, asked_videos = [], [question.video for question in val]
    with reusing_frozen_outputs():
        default = right_answers({}, train, val, corpus.videos, device)
        rows.append(["none", f"{100 * default.mean():.1f}", ""])
        for change in changes:
            settings = dict(setting.split("=") for setting in change.split(","))
            right = right_answers(settings, train, val, corpus.videos, device)
            rows.append([change, f"{100 * right.mean():.1f}", paired_interval(right, default, asked_videos).text("+")])
            note(" ".join(rows[-1]))
    print(table(["change", "accuracy", "paired difference"], rows))


if __name__ == "__main__":
    main()
