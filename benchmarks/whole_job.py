"""From a folder of videos and questions to a scored model, beside plain_diffans.py, a script of the paper's way."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from harness import CLI, Row, Setup, run_command
from made_up import roberta_base, words
from materials import VIT_B_32, copies, notes, random_clip, samples, vit_l_14

from reelqa.extract.pipeline.model_runner import pick_dtype

PER_VIDEO = 8  # questions
SHARES = {"train": (0, 0.7), "val": (0.7, 0.8), "test": (0.8, 1)}


def write_questions(folder: Path, videos: int) -> None:
    random = np.random.default_rng(0)
    for split, (start, end) in SHARES.items():
        numbers = list(range(round(start * videos), round(end * videos))) * PER_VIDEO
        rows = [f"{n:05},{words(random, 4 + random.poisson(5.8))},a{random.integers(videos)}" for n in numbers]
        (folder / f"{split}.csv").write_text("\n".join(["video,question,answer", *rows]))


def clip_model(setup: Setup) -> tuple[str, str, str]:
    """Its title, its name for reelqa, and its name for open_clip."""
    if setup.on_gpu:
        return "ViT-L/14", *vit_l_14(setup)
    if setup.random_weights:
        folder = random_clip(setup.work / "vit-b-32", VIT_B_32)
        return "ViT-B/32", folder, f"local-dir:{folder}"
    return "ViT-B/32", "ViT-B-32", "hf-hub:timm/vit_base_patch32_clip_224.openai"


def whole_job(setup: Setup):
    count, (sources, origin) = setup.count or (1500 if setup.on_gpu else 160), samples(setup, "GIF")
    (title, name, open_clip_name), language_model = clip_model(setup), roberta_base(setup.work)
    way = str(pick_dtype("auto", torch.device(setup.device))).removeprefix("torch.")
    with tempfile.TemporaryDirectory(dir=setup.work) as scratch:
        folder = copies(sources, count, Path(scratch, "videos"))
        write_questions(folder, count)
        script = [sys.executable, Path(__file__).with_name("plain_diffans.py")]
        theirs, _ = run_command([*script, folder, open_clip_name, language_model, setup.device, way])
        shared = ["--dataset", "own", "--cache", Path(scratch, "cache"), "--device", setup.device]
        extracting, _ = run_command([*CLI, "extract", "--data", folder, "--clip-model", name, *shared])
        settings = ["--out", Path(scratch, "run"), "--set", f"language_model={language_model}"]
        training, _ = run_command([*CLI, "train", *settings, *shared])
    yield Row(
        name=f"extract and train with the defaults, {title}",
        unit="s",
        ours=extracting + training,
        baselines={f"a script of the paper's pipeline, {way}": theirs},
        target="2x",
        note=notes(
            setup,
            f"{count:,} copies of {origin}, {PER_VIDEO} made-up questions each; extract took {extracting:.0f} s",
            "the script tunes every layer for 10 epochs, which is a larger job than the default recipe",
        ),
    )


BENCHMARKS = {"whole-job": whole_job}
