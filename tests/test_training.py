"""The loop: resuming, parallelism, graphs, and what it refuses."""

import json
import random
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from toy import FAST, make_toy, write_questions

from reelqa.cache import FeatureCache
from reelqa.common.errors import ReelError
from reelqa.train import Run, evaluate, train
from reelqa.train.data.batching import bucketed
from reelqa.train.engine import checkpoints, loop
from reelqa.train.engine.step import Stepper
from reelqa.train.heads import HEADS

SMALL = FAST | {"width": 32, "epochs": 3, "min_steps": 0}
QUESTIONS = ["what colour is it", "which shape is shown at the start"]


def weights(run):
    return load_file(Run.open(run).folder / "model.safetensors")


def assert_same(first, second, **tolerance):
    torch.testing.assert_close(weights(first), weights(second), **tolerance or {"atol": 0, "rtol": 0})


@pytest.fixture
def small(toy, roberta):
    return {"cache": toy.cache, "settings": SMALL | {"language_model": roberta}, "device": "cpu"}


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 50), max_size=300), st.integers(1, 20), st.integers(1, 400))
def test_buckets_hold_every_item_once_within_their_limits(lengths, size, tokens):
    batches = bucketed(lengths, size, np.random.default_rng(0), tokens)
    assert sorted(item for batch in batches for item in batch) == list(range(len(lengths)))
    for batch in batches:
        assert len(batch) <= size and (len(batch) == 1 or len(batch) * max(lengths[i] for i in batch) <= tokens)


@pytest.mark.parametrize("head", ["diffusion", "gpt2"])
def test_interrupted_again_and_again_it_gives_an_unbroken_runs_weights(small, gpt2, tmp_path, monkeypatch, head):
    if head == "gpt2":
        small["settings"] = FAST | {"language_model": gpt2, "epochs": 3, "answer_tokens": 3}
    unbroken = train(head, out=tmp_path / "unbroken", **small)
    monkeypatch.setattr(loop, "CHECK_STEPS", 2)
    monkeypatch.setattr(checkpoints, "CHECKPOINT_SECONDS", 0)
    step, left, interruptions = Stepper.__call__, [0], 0

    def failing(*arguments):
        left[0] -= 1
        if left[0] < 0:
            raise KeyboardInterrupt
        step(*arguments)

    monkeypatch.setattr(Stepper, "__call__", failing)
    for left[0] in (0, 3, 5, 1, 7, 99):
        try:
            resumed = train(head, out=tmp_path / "broken", resume=True, **small)
        except KeyboardInterrupt:
            interruptions += 1
    assert interruptions == 5
    assert_same(unbroken, resumed)
    assert resumed.calibration == unbroken.calibration
    assert [entry["loss"] for entry in resumed.history] == [entry["loss"] for entry in unbroken.history]


def command(small, out, *launcher):
    options = [f"--set={name}={value}" for name, value in small["settings"].items()]
    where = [f"--cache={small['cache']}", f"--out={out}", "--device=cpu"]
    return [sys.executable, *launcher, "-m", "reelqa.cli", "train", "--resume", *where, *options]


def test_killed_it_resumes_to_the_same_weights(small, tmp_path):
    small["settings"]["epochs"] = 12
    with subprocess.Popen(command(small, tmp_path / "killed"), stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("epoch 2:"))
        time.sleep(random.Random(0).random() / 10)
        process.kill()
    with pytest.raises(ReelError, match="has not finished"):
        Run.open(tmp_path / "killed")
    resumed = train(out=tmp_path / "killed", cache=small["cache"], device="cpu", resume=True)
    assert_same(resumed, unbroken := train(out=tmp_path / "unbroken", **small))
    assert len({(run.folder / "model.safetensors").read_bytes() for run in (resumed, unbroken)}) == 1
    assert sorted(path.name for path in resumed.folder.iterdir()) == [
        "answers.json",
        "frozen.safetensors",
        "model.safetensors",
        "run.json",
        "tokenizer",
        "training_set.json",
    ]


def test_two_ranks_train_what_one_process_does_and_count_each_question_once(small, tmp_path):
    # Without dropout and noise, nothing depends on a rank's random numbers. 96 questions leave a last batch of one.
    quiet = {"output_dropout": 0, "question_dropout": 0, "video_dropout": 0, "frozen_layers": 2, "denoiser": False}
    small["settings"] |= quiet | {"batch_size": 19}
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    done = subprocess.run(command(small, tmp_path / "two", *launcher), capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("test: 24 questions") == 1
    one = train(out=tmp_path / "one", **small)
    assert_same(one, tmp_path / "two", atol=2e-3, rtol=0)
    evaluate(one, cache=small["cache"], device="cpu")
    rows = [[json.loads(line) for line in (tmp_path / run / "test/predictions.jsonl").open()] for run in ("one", "two")]
    assert [(row["id"], row["prediction"]) for row in rows[0]] == [(row["id"], row["prediction"]) for row in rows[1]]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("head, recipe", [("diffusion", "default"), ("diffusion", "paper"), ("gpt2", "default")])
@pytest.mark.parametrize("precision, tolerance", [("fp32", 1e-4), ("bf16", 1e-2)])
def test_cuda_graphs_train_what_plain_steps_do(toy, roberta, gpt2, tmp_path, head, recipe, precision, tolerance):
    options = FAST | {"language_model": gpt2 if head == "gpt2" else roberta, "epochs": 3, "learning_rate": 1e-3}
    options["precision"] = precision
    plain, graphed = (
        train(head, None, tmp_path / str(on), cache=toy.cache, recipe=recipe, settings=options | {"cuda_graphs": on})
        for on in (False, True)
    )
    assert [e["loss"] for e in graphed.history] == pytest.approx([e["loss"] for e in plain.history], rel=tolerance)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_learns_on_a_gpu(small, tmp_path, precision):
    small["settings"] |= {"precision": precision, "epochs": 20}
    assert evaluate(train(out=tmp_path / "run", **small | {"device": "cuda"}), cache=small["cache"])["accuracy"] >= 90


def test_the_best_epoch_on_val_is_kept(small, tmp_path, monkeypatch):
    small["settings"]["decay"] = False  # else the rate would depend on the number of epochs
    two = train(out=tmp_path / "two", **small | {"settings": small["settings"] | {"epochs": 2}})
    assert two.history[1]["val"] >= two.history[0]["val"]
    marks = iter([10, 30, 20])
    monkeypatch.setattr(
        "reelqa.train.training.TrainingLoop",
        lambda h, e, _, *rest: loop.TrainingLoop(h, e, lambda _: next(marks), *rest),
    )
    assert_same(train(out=tmp_path / "three", **small), two)


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_the_test_answers_do_not_touch_the_weights(roberta, gpt2, tmp_path, head, recipe):
    make_toy(tmp_path / "data", None, sizes=(8, 2, 2))
    options = FAST | {"language_model": gpt2 if head == "gpt2" else roberta, "epochs": 2}
    options |= {"answer_tokens": 2} if head == "gpt2" else {"steps": 5} if head == "diffusion" else {}
    first = train(head, out=tmp_path / "first", recipe=recipe, settings=options)
    rows = [(f"test{n}", text, "mauve") for n in (0, 1) for text in QUESTIONS]
    write_questions(tmp_path / "data/test.csv", rows)
    assert {question.answer for question in FeatureCache().manifest().dataset().split("test")} == {"mauve"}
    second = train(head, out=tmp_path / "second", recipe=recipe, settings=options)
    assert_same(first, second)
    assert first.calibration == second.calibration


def test_a_diverged_run_stores_no_weights(small, tmp_path):
    small["settings"]["learning_rate"] = 1e30
    with pytest.raises(ReelError, match="stopped being finite"):
        train(out=tmp_path / "run", **small)
    assert not list((tmp_path / "run").glob("*.safetensors"))


def test_no_run_is_overwritten(small, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small["settings"]["epochs"] = 1
    assert [train(**small).folder.as_posix() for _ in "12"] == ["runs/toy-diffusion-1", "runs/toy-diffusion-2"]
    with pytest.raises(ReelError, match="never overwritten"):
        train(out="runs/toy-diffusion-1", **small)
    with pytest.raises(ReelError, match="began with seed=0"):
        train(out="runs/toy-diffusion-1", cache=small["cache"], settings={"seed": 1}, resume=True)


def test_missing_features_stop_training_or_count_as_wrong(small, tmp_path):
    make_toy(tmp_path / "data", tmp_path / "cache", without=["train0", "test0", "test1", "test2"])
    small["cache"] = tmp_path / "cache"
    with pytest.raises(ReelError, match="missing for 4 videos.*8 of the 144 questions"):
        train(out=tmp_path / "run", **small)
    assert not (tmp_path / "run").exists()
    small["settings"]["epochs"] = 15
    metrics = evaluate(train(out=tmp_path / "run", skip_missing=True, **small), cache=small["cache"])
    assert (metrics["questions"], metrics["missing_features"], metrics["accuracy"]) == (24, 6, 75)


def test_changed_questions_are_used_and_a_copied_run_needs_no_data_folder(small, tmp_path):
    make_toy(tmp_path / "data", tmp_path / "cache")
    small["cache"] = tmp_path / "cache"
    for video in (tmp_path / "data").glob("*.mp4"):
        video.unlink()
    write_questions(tmp_path / "data/test.csv", [("test0.mp4", "what colour is it", "mauve")])
    metrics = evaluate(train(out=tmp_path / "run", **small), cache=small["cache"])
    assert (metrics["questions"], metrics["coverage"], metrics["accuracy"]) == (1, 0, 0)
    shutil.rmtree(tmp_path / "data")
    shutil.move(tmp_path / "run", tmp_path / "copy")
    assert evaluate(tmp_path / "copy", "val", cache=small["cache"])["questions"] == 24
