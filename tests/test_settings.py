"""A setting that the user gives is used or refused."""

import shlex
import time

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file
from tiny_language import make_gpt2
from toy import make_toy

from reelqa import cli
from reelqa.common.errors import ReelError
from reelqa.common.records import Dataset
from reelqa.common.settings import read_settings
from reelqa.train import Run, ablations, train
from reelqa.train.engine.loop import learning_rate
from reelqa.train.engine.step import Stepper
from reelqa.train.heads.diffusion.head import DiffusionHead


@pytest.fixture
def go(toy, roberta, gpt2, tmp_path):
    def go(head="diffusion", settings=(), out="run", **options):
        small = {"language_model": gpt2, "answer_tokens": 2} if head == "gpt2" else {"language_model": roberta}
        small |= {"epochs": 1, "precision": "fp32"} | dict(settings)
        return train(head, out=tmp_path / out, cache=toy.cache, settings=small, device="cpu", **options)

    return go


@pytest.fixture
def steps(monkeypatch):
    """The rows of each pass of each step."""
    seen, step = [], Stepper.__call__

    def watched(stepper, passes, *rest):
        seen.append([len(batch["ids"]) for batch in passes])
        step(stepper, passes, *rest)

    monkeypatch.setattr(Stepper, "__call__", watched)
    return seen


@pytest.mark.parametrize(
    "head, changes, options, message",
    [
        ("diffusion", {"epoch": 3}, {}, "unknown setting 'epoch'"),
        ("diffusion", {"epochs": 0}, {}, "above 0"),
        ("diffusion", {"epochs": "2.5"}, {}, "whole number"),
        ("diffusion", {"learning_rate": "nan"}, {}, "above 0"),
        ("diffusion", {"weight_decay": "inf"}, {}, "at least 0"),
        ("diffusion", {"dropout": 1}, {}, "below 1"),
        ("diffusion", {"sampler": "euler"}, {}, "one of ddim, ddpm"),
        ("diffusion", {"blind": "maybe"}, {}, "true or false"),
        ("diffusion", {"seed": 2**64}, {}, "and below"),
        ("diffusion", {"language_model": ["a"]}, {}, "not a list or table"),
        ("diffusion", {"blocks": 0}, {}, "above 0"),
        ("diffusion", {"width": 33, "heads": 1}, {}, "must be even"),
        ("diffusion", {"batch_size": 32, "min_steps": 10}, {}, "--set batch_size=9 or less"),
        ("diffusion", {"min_steps": 50}, {}, "--set min_steps=24 or less"),
        ("diffusion", {"frozen_layers": 3}, {}, "--set frozen_layers=2 or less"),
        ("diffusion", {"max_tokens": 65}, {}, "--set max_tokens=64 or less"),
        ("diffusion", {"sampling_steps": 51}, {}, "--set sampling_steps=50 or less"),
        ("diffusion", {"tied_answers": True}, {}, "whose model is known"),
        ("diffusion", {"similarity": True}, {}, "whose model is known"),
        ("diffusion", {"backbone_rate": 0.5, "frozen_layers": 2}, {}, "no effect with every layer frozen"),
        ("diffusion", {"intensity": False, "intensity_scale": 2}, {}, "no effect with intensity=false"),
        ("diffusion", {"rows": "clip:32"}, {}, "follows from the questions and features, and is clip:16"),
        ("diffusion", {"frames": 17}, {}, "more than the 16 rows"),
        ("diffusion", {"frames": 4, "blind": True}, {}, "no effect with --blind"),
        ("gpt2", {"frames": 4, "blind": True}, {}, "no effect without features"),
        ("diffusion", {"question_encoder": False, "encoder_heads": 2}, {"recipe": "paper"}, "no effect"),
        ("diffusion", {}, {"features": ["clipp"]}, "(?s)no clipp features.*It has:.*clip-"),
        ("classifier", {"sampler": "ddpm"}, {}, "no effect without a denoiser"),
        ("gpt2", {}, {"features": ["i3dd"]}, "no i3dd features"),
        ("gpt2", {"inputs": "C"}, {"features": ["clip", "i3d"]}, "--inputs C reads no i3d"),
        ("gpt2", {"blind": True}, {"features": ["clip"]}, "--blind reads no clip"),
        ("gpt2", {"blind": True, "inputs": "C"}, {}, "give one of the two"),
        ("gpt2", {"blind": True, "feature_dropout": 0.5}, {}, "no effect without features"),
        ("gpt2", {"top_p": 1.5}, {}, "at most 1"),
        ("gpt2", {"max_positions": 2048}, {}, "--set max_positions=1024 or less"),
        ("gpt2", {"answer_tokens": 1024}, {}, "leaves none of the 1024"),
        ("gpt2", {"batch_size": 2, "questions_per_row": 3}, {}, "--set questions_per_row=2 or less"),
    ],
)
def test_what_cannot_be_done_is_refused_and_leaves_no_folder(go, tmp_path, head, changes, options, message):
    with pytest.raises(ReelError, match=message):
        go(head, changes, **options)
    assert not (tmp_path / "run").exists()


def test_a_given_batch_size_is_used_and_the_recipes_own_shrinks(go, steps):
    run = go(settings={"batch_size": 32, "width": 16})
    assert steps == [[32]] * 3
    assert go(settings={"batch_size": 32, "width": 16}, resume=True) == run
    own = go(settings={"width": 16}, out="own").settings
    assert (own["batch_size"], own["frozen_layers"], own["tied_answers"]) == (4, 1, False)
    assert go(settings=own, out="again").settings == own


def test_a_given_batch_size_that_memory_cannot_hold_takes_several_passes(go, steps, tmp_path):
    exact = make_gpt2(tmp_path / "gpt2", resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    options = {"language_model": exact, "batch_size": 48, "feature_dropout": 0}
    parts = go("gpt2", options | {"batch_tokens": 300}, "parts")
    assert [sum(step) for step in steps] == [24, 24] and min(map(len, steps)) > 1  # two questions a row
    whole = go("gpt2", options, "whole")
    assert steps[2:] == [[24], [24]]
    torch.testing.assert_close(*(load_file(r.folder / "model.safetensors") for r in (parts, whole)), atol=2e-5, rtol=0)
    assert parts.history[0]["loss"] == pytest.approx(whole.history[0]["loss"], rel=1e-5)


def test_the_same_command_resumes_where_it_left_a_choice_to_the_head(go):
    options = {"inputs": "auto", "batch_tokens": 0}
    assert go("gpt2", options) == go("gpt2", options, resume=True)


@pytest.mark.parametrize("given, blocks, rate", [({}, 4, 0.5e-4), ({"halving_epochs": 0, "blocks": 3}, 3, 1e-4)])
def test_the_papers_values_for_a_data_set_yield_to_the_users(tmp_path, given, blocks, rate):
    msvd = Dataset(name="msvd", root=tmp_path, clips={}, questions=[], sources=[])
    config = DiffusionHead.recipes["paper"].updated(given).for_dataset(msvd, given)
    assert (config.blocks, learning_rate(config, 4.9, 5), learning_rate(config, 5, 5.1)) == (blocks, 1e-4, rate)


def test_more_epochs_for_a_finished_run_are_refused_with_a_command_that_works(go, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = {"batch_size": 48, "width": 16}
    options["frames"] = 4
    run = go("classifier", options)
    with pytest.raises(ReelError, match="has finished") as refusal:
        go("classifier", options | {"epochs": 2}, resume=True)
    command = shlex.split(str(refusal.value).split("`")[1])
    assert CliRunner().invoke(cli.main, command[1:], catch_exceptions=False).exit_code == 0
    assert Run.open("runs/toy-classifier-1").settings == run.settings | {"epochs": 2}


def test_skip_missing_counts_on_resume(roberta, tmp_path):
    make_toy(tmp_path / "data", None, sizes=(4, 2, 2))
    train(out=tmp_path / "run", settings={"language_model": roberta, "epochs": 1, "width": 16})
    train(out=tmp_path / "run", resume=True, skip_missing=True)
    assert Run.open(tmp_path / "run").skip_missing


def test_a_tables_row_gets_only_the_settings_and_features_that_it_uses():
    paper = DiffusionHead.recipes["paper"]
    row = ablations._for_row(paper, {"denoiser": False}, {"steps": 5, "epochs": 1}, {})
    assert row["settings"] == {"epochs": 1, "denoiser": False}
    writer = ablations.HEADS["gpt2"].recipes["paper"]
    assert ablations._for_row(writer, {"inputs": "S,V"}, {}, {"i3d": "i3d-1", "boxes": "boxes"})["features"] == [
        "i3d-1"
    ]


@pytest.mark.parametrize(
    "text",
    [
        "a = " + "[" * 900,
        "a = " + "[\n" * 5000,
        "a" + ".a" * 100_000 + " = 1",
        "a = " + "{b = " * 5000,
        "[train]\nepochs = 1",
        "inputs = ['S', 'V']",
    ],
    ids=range(6),
)
def test_toml_that_is_more_than_names_and_values_gets_a_quick_message(tmp_path, text):
    (tmp_path / "settings.toml").write_text(text)
    start = time.process_time()
    with pytest.raises(ReelError, match="settings.toml"):
        read_settings(tmp_path / "settings.toml")
    assert time.process_time() - start < 2
