"""The diffusion head as it is shipped, beside the same networks in plain_diffans.py. Weights are random."""

import copy
import time
from functools import partial

import numpy as np
import torch
from harness import Row, Setup, reserved_mb, seconds, start_memory_count
from made_up import corpus_of, make_cache, roberta_base
from materials import TINY_VIT, random_clip
from plain_diffans import PlainDiffAns

from reelqa.common.device import pick_device
from reelqa.extract.kinds import make_spec
from reelqa.train.engine.checkpoints import Position
from reelqa.train.engine.loop import run_epoch
from reelqa.train.engine.step import Stepper
from reelqa.train.heads import TrainingStart
from reelqa.train.heads.diffusion.head import DiffusionHead

TARGETS = {
    ("cpu", "paper", "training"): "1.5x",
    ("cuda", "paper", "training"): "3x",
    ("cuda", "default", "training"): "3x",
    ("cuda", "paper", "evaluation"): "5x",
}


def epochs_rate(head, questions, videos, epochs: int) -> float:
    """Questions a second in the product's loop, with tokenising, frozen layers and graph capture counted in."""
    start = time.perf_counter()
    examples = head.examples(questions, videos)
    stepper = Stepper(head, len(questions) // head.config.batch_size)
    for epoch in range(epochs):
        run_epoch(stepper, examples, Position([{}] * epoch))  # ends by reading the loss, which waits for the GPU
    return epochs * len(questions) / (time.perf_counter() - start)


def plain_rates(setup: Setup, head: DiffusionHead, questions, test, videos) -> tuple[dict, dict]:
    """Of training and of answering. It is timed warm, and on our own batches, which wait on the device."""
    config, networks = head.config, copy.deepcopy((head.network, head.denoiser))
    plain = PlainDiffAns(config.language_model, *networks, head.device, config.frozen_layers)
    examples = head.examples(questions, videos)
    steps = examples.steps(np.random.default_rng(0))[: 50 if setup.on_gpu else 6]
    batches = [head.upload(examples.batch(items)) for items in steps]
    plain.learn(batches[:2])
    taken = seconds(partial(plain.learn, batches[2:]), setup.device, repeats=1, warm_up=setup.on_gpu)
    name = f"transformers, {str(head.compute_dtype).removeprefix('torch.')}, batch"
    training = {f"{name} {config.batch_size}": sum(map(len, steps[2:])) / taken}

    frames = torch.tensor(np.stack([videos.values("clip", q.clip_ids) for q in test]), device=head.device)
    answering, ending = {}, "?<mask>." if config.cloze else ""
    for size in (2048, 128) if setup.on_gpu else (128,):
        texts = [question.text + ending for question in test[: 8 * size]]
        work = partial(plain.answer, texts, frames, size)
        answering[f"{name} {size}"] = len(texts) / seconds(work, setup.device, repeats=1)
    return training, answering


def make_head(setup: Setup, recipe: str, questions, videos) -> DiffusionHead:
    config = DiffusionHead.recipes[recipe].updated({"language_model": roberta_base(setup.work), "min_steps": 0})
    config = DiffusionHead.sized(config, questions, videos)
    return DiffusionHead.create(config, TrainingStart(questions, videos, pick_device(setup.device)))


def made_up_questions(setup: Setup):
    """On a GPU, as many as TGIF-FrameQA has. The features name a CLIP model, so that no term of a recipe is off."""
    count = setup.count or (39_392 if setup.on_gpu else 1664)
    spec = make_spec("clip", {"model": random_clip(setup.work / "tiny-vit-768", TINY_VIT | {"embed_dim": 768})})
    sizes = {"train": count, "test": count // 3}
    corpus = corpus_of(make_cache(setup.work / f"questions-{count}", min(count, 8000), sizes, spec=spec))
    return corpus.usable("train"), corpus.usable("test"), corpus.videos


def diffusion(setup: Setup):
    questions, test, videos = made_up_questions(setup)
    for recipe, epochs in ("default", 2 if setup.on_gpu else 6), ("paper", 2 if setup.on_gpu else 1):
        training, answering = plain_rates(setup, make_head(setup, recipe, questions, videos), questions, test, videos)
        head = make_head(setup, recipe, questions, videos)
        steps = head.config.sampling_steps or head.config.steps
        start_memory_count(setup)
        head.predict(questions[: len(test)], videos)  # warms up on other questions, since frozen outputs are kept
        taken = seconds(partial(head.predict, test, videos), setup.device, repeats=1, warm_up=0)
        yield Row(
            name=f"diffusion evaluation, {recipe} recipe, {steps} steps",
            unit="questions/s",
            ours=len(test) / taken,
            baselines=answering,
            target=TARGETS.get((setup.device, recipe, "evaluation"), ""),
            peak_mb=reserved_mb(setup),
            note=f"random weights; {len(test):,} questions",
        )
        head = make_head(setup, recipe, questions, videos)
        head.backbone._stored.clear()  # its statistics came from the frozen layers, whose time must count too
        start_memory_count(setup)
        yield Row(
            name=f"diffusion training, {recipe} recipe",
            unit="questions/s",
            ours=epochs_rate(head, questions, videos, epochs),
            baselines=training,
            target=TARGETS.get((setup.device, recipe, "training"), ""),
            peak_mb=reserved_mb(setup),
            note=f"random weights; {len(questions):,} questions, mean over {epochs} epochs from the start",
        )


BENCHMARKS = {"diffusion": diffusion}
