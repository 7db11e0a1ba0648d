"""Text files as videos: all of `extract` runs but decoder and model, and features tell whose they are."""

import hashlib
import re
import shlex
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from click.testing import CliRunner
from toy import write_questions

from reelqa.cache import FeatureCache, Rows
from reelqa.cli import main
from reelqa.extract.kinds import KINDS, Model, make_spec


def features_of(content, span=None):
    content += repr(span).encode() if span else b""
    seed = int.from_bytes(hashlib.sha256(content).digest()[:4])
    return np.random.default_rng(seed).normal(size=(16, 32)).astype("f2")


def use_text_videos(monkeypatch):
    """`--clip-model` may then be any word."""

    def without_weights(*arguments):
        """So that training looks for no text tower."""
        spec = make_spec(*arguments)
        return replace(spec, settings={"model": spec.settings.pop("weights"), **spec.settings})

    def decoders(*arguments, **options):
        pool = SimpleNamespace(close=lambda: None)
        pool.start = lambda jobs: setattr(pool, "messages", lambda: jobs)
        return pool

    def encode(jobs, backbones):
        for job in jobs:
            content, steps = Path(job.path).read_bytes(), np.arange(16)
            rows = [
                {kind.spec.kind: Rows(features_of(content, clip.span), steps, steps / 3) for kind in kinds}
                for clip, kinds in job.orders
            ]
            yield job, ["not a video"] * len(rows) if content.startswith(b"broken") else rows

    for kind in KINDS["clip"], KINDS["boxes"]:
        monkeypatch.setattr(kind, "find_model", staticmethod(lambda name: Model(name, Path(name))))
        monkeypatch.setattr(kind, "describe", staticmethod(lambda model: {"dim": 32}))
        monkeypatch.setattr(kind, "sampler", lambda self: None)
        monkeypatch.setattr(kind, "weights", lambda self: None)
    monkeypatch.setattr("reelqa.extract.kinds.weights_hash", str)
    monkeypatch.setattr("reelqa.extract.choosing.make_spec", without_weights)
    monkeypatch.setattr("reelqa.extract.pipeline.fill_cache.DecoderPool", decoders)
    monkeypatch.setattr("reelqa.extract.pipeline.model_runner.ModelRunner", lambda *arguments: None)
    monkeypatch.setattr("reelqa.extract.pipeline.batcher.encode", encode)


def write_videos(root, names, version=""):
    """Each has other content, and all have one size, so that the size tells nothing."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{name} {version}".ljust(40))


def ask_about(path, names):
    write_questions(path, [(name, "what is it", f"thing {number % 3}") for number, name in enumerate(names)])


def make_set(root, count=20, file="questions.csv"):
    names = [f"v{number}.mp4" for number in range(count)]
    write_videos(root, names)
    ask_about(root / file, names)
    return names


def splits(name="pets"):
    return {question.video: question.split for question in FeatureCache().manifest(name).dataset().questions}


def reelqa(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def follow_advice(message):
    """Run the commands in a message as a shell would split them. Returns the last one's output."""
    commands = re.findall(r"`reelqa ([^`]*)`", message)
    assert commands, message
    return [reelqa(*shlex.split(command)) for command in commands][-1]
