"""Runs that are stopped and resumed, alone or as ranks, and jobs that want one folder."""

import errno
import json
import multiprocessing
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file, save_model
from test_plugins import stop_after
from tiny_language import make_gpt2
from torch import distributed
from toy import FAST, make_toy

from reelqa.common.errors import ReelError
from reelqa.train import Run, train
from reelqa.train.data.training_set import TrainingSet
from reelqa.train.engine import loop
from reelqa.train.engine.step import Stepper
from reelqa.train.engine.weights import CHECKPOINT, load_notes
from reelqa.train.heads.diffusion.head import DiffusionHead
from reelqa.train.heads.language.causal import CausalLanguageModel

pytestmark = pytest.mark.usefixtures("usual_handlers")
STORED = Path(__file__).with_name("format-1")
FORWARD, PREDICT = DiffusionHead.forward, DiffusionHead.predict
forking = pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="forks with torch loaded")


@pytest.fixture(scope="module")
def paper(tmp_path_factory, roberta):
    """With batch norm and averaged weights. An epoch has four steps, one of them of a single question."""
    folder = tmp_path_factory.mktemp("stopping")
    make_toy(folder / "data", folder / "cache", sizes=(8, 4, 2))
    settings = FAST | {"language_model": roberta, "epochs": 3, "batch_size": 5, "average_epochs": 1}
    return {"cache": folder / "cache", "recipe": "paper", "settings": settings, "device": "cpu"}


@pytest.fixture(scope="module")
def unbroken(paper, tmp_path_factory):
    return train(out=tmp_path_factory.mktemp("unbroken"), **paper)


def weights(folder):
    return load_file(folder / "model.safetensors")


def on_call(patch, method, call, action):
    """Do something inside the head's nth call of a method."""
    calls = []

    def acting(*arguments):
        calls.append(1)
        if len(calls) == call:
            action()
        return method(*arguments)

    patch.setattr(DiffusionHead, method.__name__, acting)
    return calls


def send(*numbers):
    for number in numbers:
        assert signal.getsignal(number) != signal.SIG_DFL, "it would end the process"
        signal.raise_signal(number)


@pytest.mark.parametrize(
    "numbers, method, call, steps_left",
    [
        ([signal.SIGINT], FORWARD, 2, 10),
        ([signal.SIGTERM], FORWARD, 6, 6),
        ([signal.SIGHUP, signal.SIGHUP], FORWARD, 12, 0),
        ([signal.SIGTERM], PREDICT, 2, 4),
        ([signal.SIGINT], PREDICT, 3, 0),
    ],
)
def test_a_signal_keeps_every_step_and_resuming_gives_the_unbroken_run(
    paper, unbroken, tmp_path, monkeypatch, numbers, method, call, steps_left
):
    on_call(monkeypatch, method, call, lambda: send(*numbers))
    with pytest.raises(KeyboardInterrupt, match=numbers[0].name):
        train(out=tmp_path / "run", **paper)
    steps = on_call(monkeypatch, FORWARD, 0, None)
    resumed = train(out=tmp_path / "run", resume=True, **paper)
    assert len(steps) == steps_left
    torch.testing.assert_close(weights(resumed.folder), weights(unbroken.folder), atol=0, rtol=0)
    assert [(e["loss"], e["val"]) for e in resumed.history] == [(e["loss"], e["val"]) for e in unbroken.history]
    assert resumed.calibration == unbroken.calibration


def test_a_second_ctrl_c_stops_at_once(paper, tmp_path, monkeypatch):
    on_call(monkeypatch, FORWARD, 2, lambda: send(signal.SIGINT, signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train(out=tmp_path / "run", **paper)
    assert not list((tmp_path / "run").glob("*.safetensors"))


def test_epochs_may_change_on_resume_but_not_below_those_done(paper, tmp_path, monkeypatch):
    on_call(monkeypatch, FORWARD, 9, lambda: send(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train(out=tmp_path / "run", **paper)
    with pytest.raises(ReelError, match="give --epochs 2 or more"):
        train(out=tmp_path / "run", resume=True, **paper | {"settings": {"epochs": 1}})
    assert len(train(out=tmp_path / "run", resume=True, **paper | {"settings": {"epochs": 4}}).history) == 4


def test_the_best_epoch_keeps_its_own_statistics_averaged_like_its_weights(paper, tmp_path, monkeypatch):
    name, seen, step = "network.classifier.2.running_mean", [], Stepper.__call__

    def watched(stepper, *rest):
        step(stepper, *rest)
        seen.append(stepper.head.state_dict()[name].clone())

    monkeypatch.setattr(Stepper, "__call__", watched)
    marks = iter([10, 30, 20])
    monkeypatch.setattr(
        "reelqa.train.training.TrainingLoop",
        lambda h, e, _, *rest: loop.TrainingLoop(h, e, lambda _: next(marks), *rest),
    )
    shares = 0.75 ** torch.arange(7, -1, -1)  # two epochs of four steps, and a horizon of one epoch
    stored = weights(train(out=tmp_path / "run", **paper).folder)[name]
    torch.testing.assert_close(stored, shares @ torch.stack(seen[:8]) / shares.sum())


def as_rank(number, folder, options):
    """Only the second rank gets the signals: one in a step, and one in validation."""
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=number, world_size=2)
    for method, call, position in (FORWARD, 2, (0, 2)), (PREDICT, 2, (1, 4)):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt, match="SIGTERM"):
            on_call(patch, method, call * number, lambda: send(signal.SIGTERM))
            train(out=folder / "two", resume=True, **options)
        notes = load_notes(folder / "two" / CHECKPOINT)
        assert (len(notes["history"]), notes["step"]) == position
    train(out=folder / "two", resume=True, **options)


@forking
def test_ranks_stop_together_and_share_their_batch_statistics(paper, tmp_path):
    # Without dropout and noise, nothing depends on a rank's random numbers.
    quiet = {"dropout": 0, "output_dropout": 0, "frozen_layers": 2, "denoiser": False, "learning_rate": 1e-4}
    options = paper | {"settings": paper["settings"] | quiet}
    ranks = [multiprocessing.get_context("fork").Process(target=as_rank, args=(n, tmp_path, options)) for n in (0, 1)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(120)
        rank.kill()
    assert [rank.exitcode for rank in ranks] == [0, 0]
    one, two = train(out=tmp_path / "one", **options), Run.open(tmp_path / "two")
    assert [e["loss"] for e in two.history] == pytest.approx([e["loss"] for e in one.history], rel=1e-4)
    # A bias that the norm cancels has only rounding errors for a gradient, which Adam follows at the full rate.
    torch.testing.assert_close(weights(two.folder), weights(one.folder), atol=1e-3, rtol=0)


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("moment", ["prepare", "forward"])
def test_a_second_job_for_one_folder_is_refused(paper, tmp_path, monkeypatch, moment, resume):
    options = paper | {"recipe": "default", "settings": paper["settings"] | {"epochs": 1, "width": 16}}

    def second_job():
        with pytest.raises(ReelError, match="another job is training|is in use"):
            train(out=tmp_path / "run", resume=resume, **options)

    calls = on_call(monkeypatch, getattr(DiffusionHead, moment), 1, second_job)
    assert train(out=tmp_path / "run", **options).history and calls


def test_a_disk_without_locks_trains_and_still_refuses_a_second_job(paper, tmp_path, monkeypatch):
    def unsupported(*arguments):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    def second_job():
        with pytest.raises(ReelError, match="another job is training.*`rm "):
            train(out=tmp_path / "run", resume=True, **paper)

    monkeypatch.setattr("fcntl.flock", unsupported)
    calls = on_call(monkeypatch, FORWARD, 1, second_job)
    assert train(out=tmp_path / "run", **paper).history and calls


@pytest.mark.parametrize("owner, name", [(TrainingSet, "save"), (DiffusionHead, "examples")])
def test_a_failure_before_training_does_not_block_the_same_command(paper, tmp_path, monkeypatch, owner, name):
    def fail(*arguments):
        raise ReelError("the disk is full")

    with monkeypatch.context() as patch, pytest.raises(ReelError, match="full"):
        patch.setattr(owner, name, fail)
        train(out=tmp_path / "run", **paper)
    assert train(out=tmp_path / "run", **paper).history


@pytest.mark.parametrize("name", ["default", "paper", "gpt2"])
def test_an_unfinished_run_of_format_1_resumes_with_its_own_architecture(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    stored, folder = Run.open(STORED / name), Path("run")
    language_model = shutil.copytree(stored.folder / "tokenizer", Path(stored.settings["language_model"]))
    save_model(stored.load("cpu").backbone.model, language_model / "model.safetensors")
    shutil.copytree(stored.folder, folder, ignore=shutil.ignore_patterns("model.safetensors", "test"))
    record = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(record | {"history": None, "calibration": None}))
    cache = shutil.copytree(STORED / "cache", tmp_path / "cache")  # training writes to it
    resumed = train(out=folder, cache=cache, resume=True, settings={"epochs": 1}, device="cpu")
    assert resumed.config == stored.config.updated({"epochs": 1})
    shapes = [{key: value.shape for key, value in run.load("cpu").state_dict().items()} for run in (resumed, stored)]
    assert shapes[0] == shapes[1]


def test_an_unfinished_run_of_format_1_never_goes_on_with_another_network(tmp_path):
    shutil.copytree(STORED / "gpt2", tmp_path / "run")
    relu = CausalLanguageModel.from_pretrained(str(make_gpt2(tmp_path / "relu", activation_function="relu")))
    with pytest.raises(ReelError, match="train a new run"):
        relu.save(tmp_path / "run")


@pytest.mark.parametrize("head", ["diffusion", "gpt2"])
def test_a_checkpoint_with_the_names_of_format_2_resumes(toy, roberta, gpt2, tmp_path, monkeypatch, head):
    options = {
        "cache": toy.cache,
        "settings": FAST | {"language_model": gpt2 if head == "gpt2" else roberta, "epochs": 2},
    }
    whole = train(head, out=tmp_path / "whole", **options)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop_after(patch, 8)
        train(head, out=tmp_path / "old", **options)
    names = {
        "denoiser.transformer.": "network.denoiser.",
        "denoiser.answer_": "network.answer_",
        "model.transformer.": "",
    }
    file, renamed = tmp_path / "old" / CHECKPOINT, {}
    for name, tensor in load_file(file).items():
        for new, old in names.items():
            name = name.replace(new, old)
        renamed[name] = tensor.clone()
    assert renamed.keys() != load_file(file).keys()
    save_file(renamed, file, {"notes": json.dumps(load_notes(file))})
    resumed = train(out=tmp_path / "old", resume=True, **options)
    torch.testing.assert_close(weights(resumed.folder), weights(whole.folder), atol=0, rtol=0)
