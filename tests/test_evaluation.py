"""What `evaluate`, `compare` and `tables` say about the data behind a score, and where they keep it."""

import itertools
import json
import os
import re
import shlex
import shutil
import statistics
from pathlib import Path

import numpy as np
import pytest
from browsing import report_text
from click.testing import CliRunner
from toy import FAST, SPEC, make_toy, store, write_questions

from reelqa.cache import FeatureCache
from reelqa.cli import main
from reelqa.common.errors import ReelError
from reelqa.common.records import Question
from reelqa.train import Run, compare, evaluate, tables, train
from reelqa.train.answers import run_corpus
from reelqa.train.data.training_set import TrainingSet
from reelqa.train.scoring.figures import describe
from reelqa.train.scoring.scores import overlap

FORMAT_1 = Path(__file__).with_name("format-1")
SIZES = (12, 4, 8)
COLOUR = "what colour is it"


@pytest.fixture(scope="module")
def trained(tmp_path_factory, roberta):
    folder = tmp_path_factory.mktemp("trained")
    make_toy(folder / "data", folder / "cache", sizes=SIZES)
    settings = FAST | {"language_model": roberta, "width": 32, "epochs": 3, "min_steps": 0}
    return train(out=folder / "run", cache=folder / "cache", settings=settings, device="cpu").folder


@pytest.fixture
def features(trained, tmp_path, monkeypatch):
    """In the working folder: `run`, and its set in `data`, which is in the default cache."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(trained, "run")
    features = make_toy(tmp_path / "data", None, sizes=SIZES)
    edit("run/run.json", dataset=FeatureCache().manifest().ref)
    return features


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """In the working folder: the runs of format 1. Their cache is the default."""
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "stored"))
    monkeypatch.setenv("REELQA_CACHE", str(Path("cache").resolve()))


def read(path):
    return json.loads(Path(path).read_text())


def edit(path, drop=(), **changes):
    Path(path).write_text(json.dumps({key: value for key, value in (read(path) | changes).items() if key not in drop}))


def rows(folder):
    return [json.loads(line) for line in Path(folder, "predictions.jsonl").read_text().splitlines()]


def as_format_1(folder):
    added = ["dataset_ref", "data_digest", "model_digest", "seen_videos", "accuracy_unseen", "selection_videos"]
    edit(f"{folder}/metrics.json", drop=added)


def copies(folder, features, videos, name="other", spec=SPEC):
    """A set with only a test split, of the run's videos under new names. Returns its ref."""
    Path(folder).mkdir()
    for video in videos:
        shutil.copy(f"data/{video}.mp4", f"{folder}/copy of {video}.mp4")
    write_questions(f"{folder}/test.csv", [(f"copy of {video}", COLOUR, "circle") for video in videos])
    store(Path(folder).resolve(), None, name, spec, {f"copy of {video}": features[video] for video in videos})
    return FeatureCache().manifest_of(name, Path(folder)).ref


def cells(text):
    header, _, *lines = (
        [cell.strip() for cell in line.split("|")[1:-1]] for line in re.findall(r"^\|.*", str(text), re.M)
    )
    return {line[0]: dict(zip(header, line, strict=True)) for line in lines}


def seeded(name, right=None, **changes):
    """A copy of the run with other settings, whose stored predictions are right for the first `right` questions."""
    shutil.copytree("run", name)
    edit(f"{name}/run.json", settings=read("run/run.json")["settings"] | changes)
    evaluate(name)
    if right is not None:
        marked = [row | {"correct": number < right} for number, row in enumerate(rows(f"{name}/test"))]
        Path(name, "test/predictions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in marked))
    return name


def test_a_clean_test_split_has_no_seen_videos_and_no_caveat(features):
    metrics = evaluate("run")
    assert (metrics["seen_videos"], metrics["selection_videos"]) == (0, 0)
    assert metrics["accuracy_unseen"] == metrics["accuracy"]
    for text in describe(metrics), report_text("run/test"), str(compare(["run"])):
        assert "seen" not in text and "optimistic" not in text


def test_training_videos_that_a_new_split_puts_in_test_are_counted_everywhere(features):
    write_questions("data/train.csv", [("test7", COLOUR, "yellow")])
    write_questions("data/test.csv", [(video, COLOUR, "red") for video in ("train0", "train4", "test0", "test1")])
    metrics = evaluate("run")
    unseen = [row["correct"] for row in rows("run/test") if row["video"].startswith("test")]
    assert (metrics["questions"], metrics["seen_videos"], metrics["accuracy_unseen"]) == (4, 2, 50 * sum(unseen))
    assert read("run/test/metrics.json")["seen_videos"] == 2
    for text in describe(metrics), report_text("run/test"), str(compare(["run"])):
        assert "2 of 4" in text and "accuracy on unseen videos" in text


def test_renamed_training_videos_are_seen_and_the_baselines_are_the_runs_own(features):
    copies("other", features, ["train0", "train1", "train2"])
    metrics = evaluate("run", dataset="other")
    assert (metrics["seen_videos"], metrics["accuracy_unseen"]) == (3, None)
    assert metrics["baselines"]["commonest answer"] == 100  # shapes are the commonest, and circle is the first
    assert "none is unseen" in describe(metrics)


def test_a_scene_is_seen_if_any_of_its_shots_is(features):
    shots = [("a", ("test0", "train0")), ("a", ("test0",)), ("b", ("test1", "test2"))]
    questions = [Question("", "test", scene, "?", "x", shots=clips) for scene, clips in shots]
    corpus = run_corpus(Run.open("run"), FeatureCache())
    found = overlap(questions, [True, True, False], corpus, TrainingSet.load(Path("run")))
    assert (found["seen_videos"], found["accuracy_unseen"]) == (1, 0)


def test_scores_on_the_videos_that_chose_the_epoch_say_so_under_any_name(features):
    metrics = evaluate("run", "val")
    for text in describe(metrics), report_text("run/val"), str(compare(["run"], "val")):
        assert "4 of these 4 videos chose the epoch and fitted the calibration" in text
    copies("other", features, ["val0", "test0"])
    assert "1 of these 2 videos chose the epoch" in describe(evaluate("run", dataset="other"))


def test_tables_say_what_the_runs_have_met_and_refuse_unlike_rows(features, roberta, monkeypatch):
    groups = {"one": {"plain": {}}, "two": {"plain": {}, "halved": {"alpha": 0.5}}}
    monkeypatch.setattr("reelqa.train.ablations.PAPERS", {"diffans": ("diffusion", groups)})
    settings = {"language_model": roberta, "blocks": 1, "steps": 2}
    assert "optimistic" not in tables("diffans", out="out", only=["one"], settings=settings | {"epochs": 1})
    with pytest.raises(ReelError, match="trained with epochs=1"):
        tables("diffans", out="out", only=["two"], settings=settings)
    write_questions("data/test.csv", [(video, COLOUR, "red") for video in ("train0", "val0", "test0")])
    text = tables("diffans", out="out", only=["one"], settings=settings | {"epochs": 1})
    assert cells(text)["plain"]["videos seen in training"] == "1 of 3" and "1 of these 3 videos chose the epoch" in text


def test_a_run_of_format_1_does_not_claim_to_know_its_videos(stored):
    metrics = evaluate("default", "val")
    assert metrics["seen_videos"] is metrics["accuracy_unseen"] is None
    assert "no record" in describe(metrics) and "chose the epoch" in describe(metrics)
    assert metrics["baselines"]["commonest answer"] > 0
    make_toy(Path("new").resolve(), None, "new", Run.open("default").features[0], sizes=(1, 1, 2))
    assert evaluate("default", dataset="new")["baselines"] == {}
    assert "baseline" not in report_text("default/test-new")


def test_tables_refuse_a_row_with_an_earlier_architecture(stored):
    shutil.copytree("paper", "out/paper")
    with pytest.raises(ReelError, match="intensity_scale=1.0.*batch_norm=False"):
        tables("diffans", out="out", only=["design"])


def test_runs_that_may_only_be_read_are_compared_by_their_stored_scores(stored, monkeypatch):
    for run in "default", "paper":
        evaluate(run)
        Path(run, "test/report.html").unlink()
        metrics = read(Path(run, "test/metrics.json"))
        Path(run, "test/metrics.json").write_text(json.dumps(metrics | {"data_digest": None}))
    monkeypatch.setattr("os.access", lambda path, mode: False)
    assert "stored scores" in str(compare(["default", "paper"]))
    assert not Path("default/test/report.html").exists()


def test_each_decoding_is_kept_and_named(stored):
    for decoding in "nucleus", None, "beam":
        evaluate("gpt2", decoding=decoding, model_metrics=False)
    kept = {path.parent.name: read(path)["decoding"] for path in Path("gpt2").glob("*/metrics.json")}
    assert kept == {"test": "greedy", "test-beam": "beam", "test-nucleus": "nucleus"}
    assert list(cells(compare(["gpt2", "default"]))) == ["gpt2 (greedy)", "default"]
    assert list(cells(compare(["gpt2", "default"], decoding="beam"))) == ["gpt2 (beam)", "default"]
    with pytest.raises(ReelError, match="for runs that write their answers"):
        compare(["default"], decoding="beam")


def test_beam_scores_that_format_1_left_in_greedys_folder_are_moved_to_their_own(stored):
    folder = evaluate("gpt2", decoding="beam", model_metrics=False)["folder"]
    shutil.copytree(f"gpt2/{folder}", "beam")
    shutil.rmtree("gpt2/test")
    shutil.rmtree("gpt2/test-beam", ignore_errors=True)
    as_format_1(shutil.copytree("beam", "gpt2/test"))
    with pytest.raises(ReelError, match="no data set"):
        compare(["gpt2"], cache="empty")
    assert list(cells(compare(["gpt2"], cache="empty", decoding="beam"))) == ["gpt2 (beam)"]
    assert list(cells(compare(["gpt2"]))) == ["gpt2 (greedy)"]
    assert rows("gpt2/test-beam") == rows("beam") and read("gpt2/test-beam/metrics.json")["folder"] == "test-beam"


@pytest.mark.parametrize("name", ["other", "toy"])
def test_sets_of_one_name_keep_their_own_scores(features, name):
    refs = [FeatureCache().manifest().ref, copies("a", features, ["test0"], name)]
    refs.append(copies("b", features, ["test1", "test2"], name))
    folders = [evaluate("run", dataset=ref)["folder"] for ref in refs]
    assert folders[:2] == ["test", f"test-{name}"] and [len(rows(f"run/{f}")) for f in folders] == [16, 1, 2]
    assert [evaluate("run", dataset=ref)["folder"] for ref in refs[::-1]] == folders[::-1]


def test_a_set_with_the_same_training_questions_does_not_take_the_runs_own_folder(features):
    evaluate("run")
    make_toy(Path("longer").resolve(), None, "longer", sizes=(12, 4, 9))
    assert evaluate("run", dataset="longer")["folder"] == "test-longer" and len(rows("run/test")) == 16


def test_compare_sets_mean_against_mean_in_any_order(features):
    right = {"a": [6, 8, 10], "b": [5, 13]}
    a = [seeded(f"a{seed}", count, seed=seed, cuda_graphs=bool(seed)) for seed, count in enumerate(right["a"])]
    b = [seeded(f"b{seed}", count, seed=seed, alpha=0.5) for seed, count in enumerate(right["b"])]
    shutil.copytree("b1", "b1-copy")
    orders = [[*a, *b, "b1-copy"], [a[2], "b1-copy", b[1], a[0], b[0], a[1], a[2], f"run/../{a[1]}"]]
    text, again = (str(compare(order)) for order in orders)
    assert text == again
    spread = {name: statistics.stdev(100 * count / 16 for count in counts) for name, counts in right.items()}
    error = f"{np.sqrt(spread['a'] ** 2 / 3 + spread['b'] ** 2 / 2):.1f}"
    first, second = cells(text)["a0, a1, a2"], cells(text)["b0, b1, b1-copy"]
    assert [(row["alpha"], row["seeds"]) for row in (first, second)] == [("1.0", "3"), ("0.5", "2")]
    assert second["each seed"] == "31.2, 81.2" and "cuda_graphs" not in first
    assert [first["SD over seeds"], second["SD over seeds"]] == [f"{value:.1f}" for value in spread.values()]
    swapped = cells(compare(orders[0][::-1]))[first["run"]]
    one, other = (re.findall(r"[-+][\d.]+", row["paired difference from the first"]) for row in (second, swapped))
    assert float(one[0]) == pytest.approx(100 * (9 - 8) / 16, abs=0.06)
    assert list(map(float, one)) == [-float(other[index]) for index in (0, 2, 1)]
    assert second["its SE over seeds"] == swapped["its SE over seeds"] == error
    assert cells(compare([*a, b[0]]))["b0"]["its SE over seeds"] == "unknown: one seed"
    assert len({str(compare(order)) for order in itertools.permutations(a)}) == 1


def test_an_incidental_setting_parts_runs_that_share_a_seed(features):
    runs = [seeded(f"{kind}-{seed}", seed=seed, precision=kind) for kind in ("fp32", "auto") for seed in (0, 1)]
    assert [(row.name, row.settings) for row in compare(runs).rows] == [
        ("fp32-0, fp32-1", {"precision": "fp32"}),
        ("auto-0, auto-1", {"precision": "auto"}),
    ]


def test_compare_makes_predictions_again_only_where_they_are_out_of_date(features):
    def accuracy():
        return float(cells(compare(["a"]))["a"]["accuracy"].split()[0])

    true = round(evaluate("run")["accuracy"], 1)
    seeded("a", right=1)
    shutil.copytree("a/test", "doctored")
    assert accuracy() == 6.2 != true

    edit("a/run.json", history=read("a/run.json")["history"] * 2)
    assert accuracy() == true
    shutil.copy("doctored/predictions.jsonl", "a/test")
    as_format_1("a/test")
    assert accuracy() == true
    shutil.copy("doctored/predictions.jsonl", "a/test")
    Path("data/test0.mp4").write_text("another video")
    store(Path("data").resolve(), None, "toy", SPEC, {"test0": features["test0"]})
    assert accuracy() == true
    write_questions("data/test.csv", [("test0", COLOUR, "mauve")])
    assert accuracy() == 0


def test_compare_without_the_cache_marks_stored_scores(features):
    as_format_1(f"{seeded('a', right=4)}/test")
    text = str(compare(["a", seeded("b", right=8, alpha=0.5)], cache="empty"))
    assert cells(text)["b"]["paired difference from the first"].startswith("+25.0")
    assert text.count("stored scores") == 2 and "a: The run has no record" in text


def test_compare_of_runs_from_two_sets_names_them_and_advises_what_works(features, monkeypatch):
    make_toy(Path("more").resolve(), None, "it's more", sizes=(12, 4, 9), without=["test8"])
    refs = [FeatureCache().manifest(name).ref for name in ("toy", "it's more")]
    edit(f"{shutil.copytree('run', 'other run')}/run.json", dataset=refs[1])
    cache = FeatureCache().path
    monkeypatch.setenv("REELQA_CACHE", "empty")
    refusal = CliRunner().invoke(main, ["compare", "run", "other run", "--cache", str(cache)])
    assert refusal.exit_code == 1 and all(ref in refusal.stderr for ref in refs)
    [command] = re.findall(r"reelqa (.*)", refusal.stderr)  # the second set lacks a video's features
    assert list(cells(CliRunner().invoke(main, shlex.split(command)).stdout))[:2] == ["other run", "run"]


def test_a_data_folder_that_may_not_be_read_does_not_stop_scoring(features, monkeypatch):
    folder = str(Path("data").resolve()) + os.sep

    def refusing(call):
        def checked(path, *arguments, **options):
            if str(path).startswith(folder):
                raise PermissionError(13, "Permission denied", str(path))
            return call(path, *arguments, **options)

        return checked

    for name in "stat", "open":  # permissions themselves would not hold for root
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))
    assert evaluate("run", frames=lambda path, count: np.zeros((count, 8, 8, 3), np.uint8))["questions"] == 16
    assert "data:image/webp" not in Path("run/test/report.html").read_text()


def test_the_report_shows_the_video_that_was_scored_or_nothing(features):
    shown = []

    def frames(path, count):
        shown.append(path.stem)
        if path.stem == "test1":
            raise PermissionError(13, "Permission denied")
        return np.zeros((count, 8, 8, 3), np.uint8)

    write_questions("data/test.csv", [(f"test{number}", COLOUR, "red") for number in range(4)])
    Path("data/test2.mp4").write_text("another video")
    Path("data/test3.mp4").unlink()
    evaluate("run", frames=frames, skip_missing=True)
    page = Path("run/test/report.html").read_text()
    assert sorted(shown) == ["test0", "test1"] and page.count("data:image/webp") == 1
