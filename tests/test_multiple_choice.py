"""Questions with options, several answers or a count, through both heads."""

import itertools
import json
import random
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from test_question_files import table
from test_training import assert_same, command
from text_videos import reelqa, write_videos
from toy import COLOURS, FAST, SPEC, store

from reelqa.cache import FeatureCache
from reelqa.common import content
from reelqa.common.errors import ReelError
from reelqa.common.plugins import load_plugin
from reelqa.common.records import Question
from reelqa.infer import Answerer
from reelqa.train import compare, evaluate, predict, train
from reelqa.train.answers import run_corpus
from reelqa.train.data.training_data import TrainingData
from reelqa.train.engine.step import Stepper
from reelqa.train.heads.answering import answer
from reelqa.train.scoring.counts import squared_error

SIZES = {"train": 72, "val": 12, "test": 24}
HEADS = {"diffusion": ("diffusion", "default"), "paper": ("diffusion", "paper"), "gpt2": ("gpt2", "default")}


def make_set(folder, header, rows_about, name="mine"):
    """Each video shows one colour and then another. `rows_about(first, last, chance)` are its questions."""
    chance, noise, features = random.Random(0), np.random.default_rng(0), {}
    vectors = dict(zip(COLOURS, noise.normal(size=(4, SPEC.dim)), strict=True))
    (root := folder / name).mkdir()
    for split, size in SIZES.items():
        rows = [("video", "question", *header)]
        for number, (first, last) in zip(range(size), itertools.cycle(itertools.permutations(COLOURS, 2))):
            (root / f"{split}{number}.mp4").write_text(f"{name} {split}{number}")
            shown = np.repeat([vectors[first], vectors[last]], 8, axis=0)
            features[f"{split}{number}"] = shown + 0.3 * noise.normal(size=shown.shape)
            rows += [(f"{split}{number}", *row) for row in rows_about(first, last, chance)]
        (root / f"{split}.csv").write_text(table(rows))
    store(root, folder / "cache", name, SPEC, features)
    return folder / "cache"


def events(first, last, chance):
    """Two options that differ only in order, a question with four, and an open-ended one."""
    right, wrong = f"It is {first} and {last}", f"It is {last} and {first}"
    yield "what is shown", right, *chance.sample([right, wrong], 2), "", ""
    yield "what colour is it at the end", last, *chance.sample(COLOURS, 4)
    yield "which colour is first", first, "", "", "", ""


@pytest.fixture(scope="module")
def choices(tmp_path_factory):
    return make_set(tmp_path_factory.mktemp("choices"), ["answer", *"ABCD"], events)


@pytest.fixture(scope="module")
def trained(choices, roberta, gpt2, tmp_path_factory):
    runs = {}

    def run(name):
        if name not in runs:
            head, recipe = HEADS[name]
            own = (
                {"language_model": gpt2, "answer_tokens": 3, "epochs": 25}
                if head == "gpt2"
                else {"language_model": roberta}
            )
            settings = FAST | {"epochs": 8} | own | {"paper": {"steps": 5}, "diffusion": {"width": 64}}.get(name, {})
            out = tmp_path_factory.mktemp(name) / "run"
            runs[name] = train(head, out=out, cache=choices, recipe=recipe, settings=settings, device="cpu")
        return runs[name]

    return run


def by_question(run, cache):
    evaluate(run, cache=cache, device="cpu", model_metrics=False)
    rows = list(map(json.loads, (run.folder / "test/predictions.jsonl").read_text().splitlines()))
    texts = {row["question"] for row in rows}
    return {text: np.mean([row["correct"] for row in rows if row["question"] == text]) for text in texts}


@pytest.mark.parametrize("name", HEADS)
def test_each_head_learns_the_order_of_two_events_among_other_forms(trained, choices, name):
    right = by_question(trained(name), choices)
    assert right["what is shown"] >= 0.9
    assert name == "paper" or min(right.values()) >= 0.9  # the paper's network is blind to order


def test_scores_show_chance_and_each_form(trained, choices):
    metrics = evaluate(trained("diffusion"), cache=choices)
    assert metrics["baselines"]["chance, on the questions with options"] == pytest.approx((50 + 25) / 2)
    assert {name: group["questions"] for name, group in metrics["by_level"].items()} == {
        "open-ended": 24,
        "with options": 48,
    }
    assert set(trained("diffusion").other_calibrations) == {"options"}


def test_without_the_video_it_is_chance(choices, roberta, tmp_path):
    settings = FAST | {"language_model": roberta, "epochs": 2, "blind": True, "width": 32}
    assert by_question(train(out=tmp_path / "run", cache=choices, settings=settings), choices)["what is shown"] == 0.5


@pytest.mark.parametrize("name", HEADS)
def test_neither_the_options_order_nor_the_batch_has_a_say(trained, choices, name):
    head, corpus = trained(name).load("cpu"), run_corpus(trained(name), FeatureCache(choices))
    options = ["It is red and blue", "green", "GREEN.", "who says hello", "<mask>"]
    asked = [Question("", "", "test3", "what is shown", options=order) for order in itertools.permutations(options)]
    [alone] = answer(head, asked[:1], corpus.videos, None)
    assert len(alone.candidates) == 4 and sum(p for _, p in alone.candidates) == pytest.approx(1, abs=1e-4)
    assert all(answer(head, [question], corpus.videos, None) == [alone] for question in asked[7::23])
    for among_others in answer(head, [*corpus.labelled("test"), *asked[::30]], corpus.videos, None)[-4:]:
        assert dict(among_others.candidates) == pytest.approx(dict(alone.candidates), abs=1e-4)


def test_the_generator_ranks_by_the_likelihood_of_each_option_alone(trained, choices):
    head, corpus = trained("gpt2").load("cpu"), run_corpus(trained("gpt2"), FeatureCache(choices))
    options = [f"It is {first} and {last}" for first in COLOURS for last in (*COLOURS, "who")]  # more than a row takes
    question, losses = Question("", "", "test3", "what is shown"), []
    for option in options:
        [prompt] = head._prompts([question], corpus.videos)
        batch = head._batches([], corpus.videos).batch([[prompt._replace(target=head._targets([option])[0])]])
        with head.answering():
            losses.append(head(batch))
    [ranked] = answer(head, [question._replace(options=tuple(options))], corpus.videos, None)
    expected = dict(zip(options, (-torch.stack(losses)).softmax(0).tolist(), strict=True))
    assert dict(ranked.candidates) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", ["diffusion", "gpt2"])
def test_ask_takes_sentences_as_options(trained, choices, name):
    words = "test0", "what is shown", "--option", "It is green and red", "--option", "It is red and green", "--json"
    [said] = json.loads(reelqa("ask", trained(name).folder, *words, "--cache", choices))
    assert said["answer"] == "It is red and green"
    if name == "diffusion":
        trace = Answerer.load(trained(name), "cpu", choices).explain("test0", "what is shown", words[3:6:2])
        assert trace.answers[0] == said["answer"] and len(trace.probabilities) == 6
        assert trace.probabilities[-1][0] == said["confidence"]


def test_a_split_is_written_in_dramaqas_form(trained, choices, tmp_path):
    run = trained("diffusion")
    with pytest.raises(ReelError, match="question 3 has no options"):
        predict(run, split="test", format="dramaqa", cache=choices)
    cache = make_set(tmp_path, ["answer", *"ABCD"], lambda *video: list(events(*video))[:2], "only")
    said = reelqa(
        "predict", run.folder, "--split", "test", "--format", "dramaqa", "--dataset", "only", "--cache", cache
    )
    questions = FeatureCache(cache).manifest().dataset().split("test")
    right = {question.id: question.options.index(question.answer) for question in questions}
    assert json.loads(said).keys() == right.keys() and len(json.loads(said).items() & right.items()) >= 0.9 * len(right)
    assert "chance is 37.5" in str(compare([run], cache=cache, dataset="only"))


def test_a_run_that_never_saw_options_ranks_them_as_candidates(tmp_path, roberta):
    cache = make_set(tmp_path, ["answer"], lambda *video: [list(events(*video))[2][:2]], "open")
    run = train(out=tmp_path / "run", cache=cache, settings=FAST | {"language_model": roberta, "width": 32})
    make_set(tmp_path, ["answer", "A", "B"], lambda first, last, _: [("which colour is first", "B", last, first)])
    assert evaluate(run, cache=cache, dataset="mine")["accuracy"] >= 90


def test_what_cannot_answer_options_is_refused_before_training(tmp_path, roberta):
    cache = make_set(tmp_path, ["answer", "A", "B"], lambda first, *_: [("which colour is first", first, "", "")])
    options = {"out": tmp_path / "run", "cache": cache, "settings": FAST | {"language_model": roberta}}
    with pytest.raises(ReelError, match="multiple_choice follows from the questions"):
        train(**options | {"settings": {"multiple_choice": "true"}})
    (tmp_path / "mine/val.csv").write_text("video,question,answer,A,B\nval0,which colour is first,red,red,pink")
    with pytest.raises(ReelError, match="pink: not among this run's training answers"):
        train(**options)
    assert not (tmp_path / "run/run.json").exists()


def test_a_head_that_cannot_learn_options_says_so(choices, tmp_path):
    load_plugin(Path(__file__).parents[1] / "examples/gated_head.py")
    with pytest.raises(ReelError, match="gated does not train on questions with options"):
        train("gated", out=tmp_path / "run", cache=choices)


def test_it_resumes_exactly_and_trains_on_two_ranks(choices, roberta, tmp_path, monkeypatch, usual_handlers):
    small = {
        "cache": choices,
        "settings": FAST | {"language_model": roberta, "width": 32, "epochs": 2},
        "device": "cpu",
    }
    unbroken, step, calls = train(out=tmp_path / "unbroken", **small), Stepper.__call__, itertools.count()

    def interrupted(*arguments):
        step(*arguments)
        if next(calls) == 17:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Stepper, "__call__", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train(out=tmp_path / "broken", **small)
    assert_same(unbroken, train(out=tmp_path / "broken", resume=True, **small))
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"
    subprocess.run(command(small, tmp_path / "ranks", *launcher), check=True)
    assert json.loads((tmp_path / "ranks/test/metrics.json").read_text())["questions"] == 72


def test_every_answer_is_trained_on_and_any_is_right(tmp_path, roberta):
    def either(first, last, chance):
        yield "which colour is shown", first, last, "", "", ""
        yield "what is shown", "A", "C", first, "circle", last

    cache = make_set(tmp_path, ["answer", "answer2", *"ABC"], either)
    run = train(
        out=tmp_path / "run", cache=cache, settings=FAST | {"language_model": roberta, "width": 32, "epochs": 2}
    )
    examples = TrainingData.by_splits([run_corpus(run, FeatureCache(cache))]).train[:4]
    assert [(q.answer, q.options) for q in examples] == [
        ("red", ()),
        ("green", ()),
        ("red", ("circle", "red")),
        ("green", ("circle", "green")),
    ]
    (tmp_path / "asked.csv").write_text("video,question,answer1,answer2\ntest0,which colour is shown,red,green")
    with pytest.raises(ReelError, match="line 2: .*could be options or further right answers"):
        predict(run, tmp_path / "asked.csv", cache=cache)
    assert min(by_question(run, cache).values()) >= 0.9  # either colour is as likely, so one alone would give 50


@pytest.mark.parametrize(
    "prediction, label, error",
    [("3", "5", 4), (4.6, "5", 0), ("0", "2", 1), ("25", "9", 1), (None, "3", 49), ("x", "9", 64)],
)
def test_a_count_is_rounded_and_clipped(prediction, label, error):
    assert squared_error(prediction, label) == error


@pytest.mark.parametrize("head", ["diffusion", "gpt2"])
def test_counts_are_answered_by_their_mean_from_the_parents_folder_and_features(pets, roberta, gpt2, head, monkeypatch):
    root, names = pets.with_name("tgif"), [f"g{number}" for number in range(40)]
    write_videos(root / "gifs", [f"{name}.gif" for name in names])
    for split, own in ("Train", names[:32]), ("Test", names[32:]):
        for task, answers in ("frameqa", ["dog"]), ("count", [0, 0, 0, 9, 9]):
            rows = [(name, "how often", answer) for name in own for answer in answers]
            (root / f"{split}_{task}_question.csv").write_text(
                table([("gif_name", "question", "answer"), *rows], delimiter="\t")
            )
    reelqa("extract", "--dataset", "tgif")
    shutil.rmtree(root / "gifs")
    monkeypatch.setattr(content, "content_key", None)
    assert "0 done, 40 cached" in reelqa("extract", "--dataset", "tgif-count")
    settings = FAST | {"language_model": gpt2 if head == "gpt2" else roberta, "blind": True, "learning_rate": 0.01}
    run = train(head, "tgif-count", settings=settings | {"epochs": 12})
    metrics = evaluate(run, model_metrics=False)
    assert metrics["mse"] == metrics["mse_of_mean_count"] == pytest.approx(np.mean(np.square([3, 3, 3, 5, 5])))
    assert max(entry["val"] for entry in run.history) == pytest.approx(-metrics["mse"])
    assert Answerer.load(run).ask("g1", "how often").answer == "4"
    assert "mean squared error" in (text := str(compare([run]))) and "15.40 [" in text


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", HEADS)
def test_cuda_graphs_train_options_as_plain_steps_do(choices, roberta, gpt2, tmp_path, name):
    head, recipe = HEADS[name]
    settings = FAST | {"language_model": gpt2 if head == "gpt2" else roberta, "epochs": 3, "learning_rate": 1e-3}
    plain, graphed = (
        train(head, None, tmp_path / str(on), cache=choices, recipe=recipe, settings=settings | {"cuda_graphs": on})
        for on in (False, True)
    )
    assert [e["loss"] for e in graphed.history] == pytest.approx([e["loss"] for e in plain.history], rel=1e-4)


def test_a_task_follows_a_video_that_its_parent_saw_replaced(pets):
    root = pets.with_name("tgif")
    write_videos(root, ["g.gif"])
    for task in "frameqa", "count":
        (root / f"Test_{task}_question.csv").write_text("gif_name\tquestion\tanswer\ng\thow often\t2")
    reelqa("extract", "--dataset", "tgif"), reelqa("extract", "--dataset", "tgif-count")
    write_videos(root, ["g.gif"], "new")
    reelqa("extract", "--dataset", "tgif")
    (root / "g.gif").unlink()
    reelqa("extract", "--dataset", "tgif-count")
    np.testing.assert_array_equal(*(FeatureCache().features(name)["g"] for name in ("tgif", "tgif-count")))
