"""Training from another run, on several sets, and in folds."""

import itertools
import json
import shutil
import signal
from pathlib import Path

import pytest
import torch
from test_training import assert_same, weights
from text_videos import make_set, reelqa
from toy import COLOURS, FAST, make_toy, write_questions

from reelqa.cache import FeatureCache, FeatureSpec
from reelqa.common.errors import ReelError
from reelqa.common.plugins import load_plugin
from reelqa.train import Run, compare, evaluate, train
from reelqa.train.answers import run_corpus
from reelqa.train.data.folds import in_folds
from reelqa.train.data.training_data import TrainingData
from reelqa.train.engine.step import Stepper

pytestmark = pytest.mark.usefixtures("usual_handlers")
HEADS = {"diffusion": ("diffusion", "default"), "paper": ("diffusion", "paper"), "gpt2": ("gpt2", "default")}
HEADS["gated"] = "gated", "default"
RENAMED = {"circle": "happy", "square": "sad", "triangle": "calm"}


@pytest.fixture
def here(tmp_path, monkeypatch):
    """`toy`, and `moods`: other videos, whose shapes have other names."""
    monkeypatch.chdir(tmp_path)
    make_toy(Path("toy"), None)
    make_toy(Path("moods"), None, "moods", sizes=(24, 12, 12), seed=1)
    for file in Path("moods").glob("*.csv"):
        text = file.read_text().replace("which shape is shown at the start", "how does it feel")
        for shape, mood in RENAMED.items():
            text = text.replace(shape, mood)
        file.write_text(text)


@pytest.fixture
def settings(roberta):
    return FAST | {"language_model": roberta, "width": 32, "epochs": 3}


@pytest.fixture(autouse=True)
def val_is_enough(monkeypatch):
    """Else every run from another would first be trained in five folds."""
    monkeypatch.setattr("reelqa.train.data.folds.FEW_QUESTIONS", 0)


def said(run, folder="test"):
    return [json.loads(line) for line in (run.folder / folder / "predictions.jsonl").read_text().splitlines()]


def interrupt_at(monkeypatch, *steps):
    step, calls = Stepper.__call__, itertools.count()

    def interrupted(*arguments):
        step(*arguments)
        if next(calls) in steps:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Stepper, "__call__", interrupted)


@pytest.mark.parametrize("name", HEADS)
def test_a_run_learns_new_answers_and_keeps_the_old_ones_without_its_language_model(here, roberta, gpt2, name):
    load_plugin(Path(__file__).parents[1] / "examples/gated_head.py")
    head, recipe = HEADS[name]
    language = shutil.copytree(gpt2 if head == "gpt2" else roberta, "language")
    own = {"gpt2": {"answer_tokens": 3}, "paper": {"steps": 5}}.get(name, {"width": 32})
    rate = {"gpt2": 0.005, "gated": 0.01}.get(name)
    longer = FAST | {"epochs": 25} | ({"learning_rate": rate, "backbone_rate": 1} if rate else {})
    first = train(head, "toy", recipe=recipe, settings=longer | own | {"language_model": language})
    shutil.rmtree(language)
    second = train(dataset="moods", from_run=first, settings=longer | {"epochs": 50})
    assert (second.head, second.recipe, second.history[0]["epoch"]) == (head, recipe, 0)
    assert evaluate(second, model_metrics=False)["accuracy"] >= 90
    if vocabulary := second.load().vocabulary:
        assert vocabulary[:7] == first.load().vocabulary and set(vocabulary[7:]) == set(RENAMED.values())
    assert evaluate(second, "train", dataset="toy", model_metrics=False)["seen_videos"] == 48


@pytest.mark.parametrize("name", ["diffusion", "paper", "gpt2"])
def test_where_training_does_harm_the_first_weights_are_kept(here, roberta, gpt2, name, capsys):
    head, recipe = HEADS[name]
    own = {"language_model": gpt2, "answer_tokens": 3} if head == "gpt2" else {"language_model": roberta, "steps": 5}
    first = train(head, "toy", recipe=recipe, settings=FAST | own | {"epochs": 8})
    make_toy(Path("wrong"), None, "wrong", sizes=(12, 12, 12), seed=2)
    write_questions("wrong/train.csv", [(f"train{n}", "what colour is it", "red") for n in range(12)] * 8)
    second = train(dataset="wrong", from_run=first, settings=FAST | {"epochs": 2, "learning_rate": 0.05})
    evaluate(second, model_metrics=False)
    assert "keeps those" in (second.folder / "test/report.html").read_text()
    assert "so it keeps those" in capsys.readouterr().err
    torch.testing.assert_close(weights(second), weights(first), atol=0, rtol=0)
    evaluate(first, dataset="wrong", model_metrics=False), evaluate(second, model_metrics=False)
    assert [row["prediction"] for row in said(second)] == [row["prediction"] for row in said(first, "test-wrong")]


@pytest.mark.parametrize("version", ["format-1", "format-2"])
@pytest.mark.parametrize("name", ["default", "paper", "gpt2"])
def test_a_run_of_an_earlier_format_is_a_start_too(tmp_path, version, name):
    stored = shutil.copytree(Path(__file__).with_name(version), tmp_path / "stored")
    run = train(
        out=tmp_path / "run",
        cache=stored / "cache",
        from_run=stored / name,
        settings={"epochs": 1, "precision": "fp32"},
    )
    assert run.history[0]["val"] == pytest.approx(max(entry["val"] for entry in Run.open(stored / name).history))
    seen = evaluate(run, cache=stored / "cache", model_metrics=False)["seen_videos"]
    assert seen == (None if version == "format-1" else 0)


def test_what_cannot_go_on_from_a_run_is_refused(here, settings):
    first = train(dataset="toy", out="first", settings=settings | {"epochs": 1})
    make_toy(Path("other"), None, "other", FeatureSpec(kind="clip", dim=32, settings={"toy": 2}), seed=3)
    for options, message in [
        ({"head": "gpt2"}, "has --head diffusion"),
        ({"settings": {"language_model": "another"}}, "has language_model"),
        ({"settings": {"width": 64}}, "do not fit"),
        ({"settings": {"blocks": 2}}, "do not fit"),
        ({"dataset": "other"}, "no features of that model.*--like first"),
    ]:
        with pytest.raises(ReelError, match=message):
            train(**{"dataset": "moods", "out": "second", "from_run": first} | options)
    assert not Path("second").exists()


def test_options_are_learned_on_top_of_an_open_ended_run(here, settings):
    first = train(dataset="toy", settings=settings)
    for file in Path("moods").glob("*.csv"):
        head, *rows = file.read_text().splitlines()
        file.write_text("\n".join([f"{head},options", *(f"{row},happy|sad|calm" for row in rows if "feel" in row)]))
    second = train(dataset="moods", from_run=first, settings=FAST | {"epochs": 30})
    assert second.settings["multiple_choice"] and evaluate(second)["accuracy"] >= 90


@pytest.mark.parametrize("name", ["diffusion", "paper", "gpt2"])
def test_before_training_it_is_as_good_as_its_origin_with_options_or_many_new_answers(here, roberta, gpt2, name):
    head, recipe = HEADS[name]
    own = (
        {"language_model": gpt2, "answer_tokens": 3, "learning_rate": 0.01}
        if head == "gpt2"
        else {"language_model": roberta, "steps": 5}
    )
    first = train(head, "toy", recipe=recipe, settings=FAST | own | {"epochs": 20})
    make_toy(Path("more"), None, "more", sizes=(12, 12, 12), seed=2)
    write_questions("more/train.csv", [("train0", "who is it", f"thing {number}") for number in range(300)])
    make_toy(Path("chosen"), None, "chosen", sizes=(4, 12, 12), seed=3)
    for file in Path("chosen").glob("*.csv"):
        top, *rows = file.read_text().splitlines()
        file.write_text(
            "\n".join([f"{top},options", *(f"{row},Red|Green|Blue|Yellow" for row in rows if "colour" in row)])
        )
    for dataset in "more", "chosen":
        origin = evaluate(first, "val", dataset=dataset, model_metrics=False)["accuracy"]
        start = train(dataset=dataset, from_run=first, settings=FAST | {"epochs": 1}).history[0]["val"]
        assert start == pytest.approx(origin) and origin > 60


def test_a_val_of_one_video_does_not_decide_to_spoil_a_trained_model(here, settings, monkeypatch, capsys):
    """One training video is labelled wrongly, and val's happens to have the same mistake."""
    first = train(dataset="toy", settings=settings | {"epochs": 25, "learning_rate": 0.01})
    make_toy(Path("few"), None, "few", sizes=(8, 1, 12), seed=2)
    rows = [(f"train{n}", "what colour is it", COLOURS[n % 4]) for n in range(1, 8)]
    write_questions("few/train.csv", [*rows, ("train0", "what colour is it", "blue")] * 6)
    write_questions("few/val.csv", [("val0", "what colour is it", "blue")])
    later = {"dataset": "few", "from_run": first, "settings": FAST | {"epochs": 4, "learning_rate": 0.02}}
    by_val = evaluate(train(**later))["accuracy"]
    monkeypatch.setattr("reelqa.train.data.folds.FEW_QUESTIONS", 1000)
    run = train(**later)
    assert "5 folds of train and val" in capsys.readouterr().err
    assert by_val < evaluate(run)["accuracy"] and evaluate(run)["split"] == "test"


def test_videos_that_the_origin_remembers_choose_nothing(pets, settings, monkeypatch):
    """Each video's answer is its own, so only a remembered one can be right."""
    monkeypatch.setattr("reelqa.train.data.folds.FEW_QUESTIONS", 1000)
    names = make_set(pets, 16)
    (pets / "questions.csv").unlink()
    write_questions(pets / "val.csv", [(names[0], "what is it", names[0])])
    write_questions(pets / "train.csv", [(name, "what is it", name) for name in names[1:9]] * 4)
    reelqa("extract", "--dataset", "pets")
    first = train(settings=settings | {"epochs": 15, "learning_rate": 0.01})
    assert evaluate(first, "train")["accuracy"] == 100
    write_questions(pets / "train.csv", [(name, "what is it", name) for name in names[1:]])
    reelqa("extract", "--dataset", "pets")
    assert train(from_run=first, settings=FAST | {"epochs": 1}).history[0]["val"] == 0


def test_a_run_from_another_resumes_exactly(here, settings, monkeypatch):
    first, later = train(dataset="toy", out="first", settings=settings), FAST | {"epochs": 3}
    unbroken = train(dataset="moods", from_run=first, settings=later)
    interrupt_at(monkeypatch, 1, 4)
    with pytest.raises(KeyboardInterrupt):
        train(dataset="moods", out="broken", from_run=first, settings=later)
    with pytest.raises(KeyboardInterrupt):
        train(out="broken", resume=True)
    Path("first").rename("moved")
    with pytest.raises(ReelError, match="give its place as --from"):
        train(out="broken", resume=True)
    resumed = train(out="broken", resume=True, from_run="moved")
    assert_same(unbroken, resumed)
    assert [entry["val"] for entry in resumed.history] == [entry["val"] for entry in unbroken.history]


def test_two_sets_with_the_same_names_are_both_learned_and_each_is_scored(here, roberta):
    flags = [f"--set={name}={value}" for name, value in (FAST | {"language_model": roberta, "width": 32}).items()]
    printed = reelqa("train", "--dataset", "toy,moods", "--epochs", 12, *flags)
    assert "toy, test: 24 questions" in printed and "moods, test: 24 questions" in printed
    for folder in "test", "test-moods":
        metrics = json.loads(Path("runs/toy+moods-diffusion-1", folder, "metrics.json").read_text())
        assert metrics["accuracy"] >= 90 and metrics["seen_videos"] == 0
        assert metrics["baselines"]["commonest answer of the type"] == pytest.approx(100 * 7 / 24)


def test_a_video_that_one_set_holds_out_is_not_trained_on_through_another(here, settings, capsys):
    shutil.copytree("toy", "leaky")
    write_questions("leaky/train.csv", [(video, "what is it", "red") for video in ("test0", "val0", "train0")])
    write_questions("leaky/val.csv", [("val1", "what is it", "red")])
    Path("leaky/test.csv").unlink()
    with FeatureCache().recording(dataset := FeatureCache().read_dataset("leaky", "leaky")) as manifest:
        for clip in dataset.clips.values():
            manifest.identify(clip)
    run = train(dataset=["toy", "leaky"], settings=settings | {"epochs": 1})
    assert "Left out: 2 questions of leaky" in capsys.readouterr().err and evaluate(run)["seen_videos"] == 0


def test_folds_score_each_question_by_a_model_that_never_saw_its_video(pets, settings):
    """Each video's answer is its own, and can only be remembered."""
    names = make_set(pets, 15)
    shutil.copy(pets / names[0], pets / "copy.mp4")
    write_questions(
        pets / "questions.csv", [(name, "what is it", name) for name in names] * 4 + [("copy", "what is it", names[0])]
    )
    reelqa("extract", "--dataset", "pets")
    run = train(folds=5, settings=settings | {"epochs": 12, "learning_rate": 0.01})
    metrics = evaluate(run)
    assert [metrics[key] for key in ("split", "questions", "accuracy", "seen_videos")] == ["folds", 61, 0, 0]
    assert metrics["baselines"]["commonest answer"] == pytest.approx(100 * 5 / 61)  # of the video and its copy
    on_train = evaluate(run, "train")
    assert on_train["accuracy"] == 100 and on_train["seen_videos"] == on_train["videos"]
    assert len(run.load().vocabulary) == 15
    data = TrainingData.whole([run_corpus(run, FeatureCache())])
    fold_of = {(question.video, fold) for question, fold in zip(data.parts[0].train, in_folds(data, 5)[0], strict=True)}
    assert len(fold_of) == 16 and dict(fold_of)["copy"] == dict(fold_of)["v0"]
    with pytest.raises(ReelError, match="--folds 16 needs as many different videos with answers, and there are 15"):
        train(folds=16, settings=settings)


def test_folds_resume_compare_and_go_out_of_date(here, settings, monkeypatch):
    settings["learning_rate"] = 0.03
    unbroken = train(dataset="moods", out="unbroken", folds=3, settings=settings)
    blind = train(dataset="moods", out="blind", folds=3, settings=settings | {"blind": True})
    interrupt_at(monkeypatch, 14, 42)  # in the second fold, and in the last training
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            train(dataset="moods", out="broken", folds=3, settings=settings, resume=True)
    resumed = train(out="broken", resume=True)
    assert_same(unbroken, resumed)
    assert evaluate(unbroken)["accuracy"] > evaluate(blind)["accuracy"] + 20
    assert "folds: 96 questions" in str(compare([blind, unbroken, resumed])) and said(unbroken, "folds") == said(
        resumed, "folds"
    )
    plain = train(dataset="toy", out="plain", settings=settings)
    assert "folds: 96 questions" in str(compare([plain, unbroken], dataset="moods"))
    before, test = evaluate(unbroken)["accuracy"], Path("moods/test.csv")
    test.write_text(test.read_text().replace("red", "pink").replace("green", "pink"))
    assert evaluate(unbroken)["split"] == "folds" and evaluate(unbroken)["accuracy"] < before
    write_questions(test, [("test0", "what colour was it", "red")])
    with pytest.raises(ReelError, match="1 questions of moods or their videos have changed since the folds"):
        evaluate(unbroken)
    with pytest.raises(ReelError, match="Train again with --folds"):
        compare([blind, unbroken])
    assert evaluate(unbroken, "test")["seen_videos"] == 1


def test_a_small_test_split_suggests_folds(pets, settings, capsys):
    make_set(pets, 12)
    reelqa("extract", "--dataset", "pets")
    suggestion = "`train --folds 5` scores all 12 questions"
    assert suggestion in reelqa("data", "check", "--dataset", "pets")
    train(settings=settings | {"epochs": 1})
    assert suggestion in capsys.readouterr().err
