"""Runs share their frozen weights on the disk, and each is whole all the same."""

import os
import shutil

import pytest
from tiny_language import make_roberta
from toy import FAST

from reelqa.common.errors import ReelError
from reelqa.train import Run, evaluate, train

FROZEN = "frozen.safetensors"


@pytest.fixture
def go(toy, roberta, tmp_path):
    cache = shutil.copytree(toy.cache, tmp_path / "cache")

    def go(out, **changes):
        settings = FAST | {"language_model": roberta, "epochs": 1, "width": 16} | changes
        return train(out=tmp_path / out, cache=cache, settings=settings)

    go.cache = cache
    return go


def file_of(run):
    return (run.folder / FROZEN).stat().st_ino


def test_runs_share_one_file_wherever_they_are_and_a_copy_stands_alone(go, tmp_path, roberta):
    model = shutil.copytree(roberta, tmp_path / "model")
    runs = [go(out, seed=seed, language_model=model) for seed, out in enumerate(["runs/a", "runs/b", "far/off/c"])]
    assert len(set(map(file_of, runs))) == 1
    accuracy = evaluate(runs[1], cache=go.cache)["accuracy"]
    shutil.copytree(runs[1].folder, tmp_path / "copy", symlinks=True)
    for folder in "runs", "far", "model", "cache/frozen":
        shutil.rmtree(tmp_path / folder)
    assert evaluate(tmp_path / "copy", cache=go.cache)["accuracy"] == accuracy


def test_other_weights_of_the_same_size_and_damaged_ones_are_not_shared(go, tmp_path):
    first = go("a")
    other = go("b", language_model=make_roberta(tmp_path / "model", initializer_range=0.03))
    assert file_of(first) != file_of(other)
    with open(first.folder / FROZEN, "rb+") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"oops")
    with pytest.raises(ReelError, match="frozen.safetensors is damaged"):
        first.load()
    assert Run.open(go("c").folder).load() and file_of(Run.open(tmp_path / "c")) != file_of(first)


def test_without_hard_links_each_run_has_its_own_file(go, monkeypatch):
    def refuse(*arguments):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    runs = go("a"), go("b")
    assert file_of(runs[0]) != file_of(runs[1]) and runs[1].load()
    assert not list(runs[1].folder.glob(".*"))


def test_a_run_does_not_take_on_a_private_files_access(go):
    private = go("a")
    (private.folder / FROZEN).chmod(0o600)
    run = go("b")
    assert (run.folder / FROZEN).stat().st_mode == (run.folder / "run.json").stat().st_mode
