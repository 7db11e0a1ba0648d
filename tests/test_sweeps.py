"""Grids of runs, their list, and their table in each format."""

import csv
import io
import json
import os
import shutil
import statistics
import subprocess
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from browsing import HOSTILE
from click.testing import CliRunner
from conftest import forget_plugins
from markdown_it import MarkdownIt
from test_evaluation import cells
from test_training import assert_same
from text_videos import reelqa
from toy import FAST, SPEC, make_toy, store, write_questions
from videos import write_clips

from reelqa.cli import main
from reelqa.common.errors import ReelError
from reelqa.common.plugins import load_plugin
from reelqa.common.table import as_markdown
from reelqa.extract import extract
from reelqa.train import Run, compare, evaluate, list_runs, sweep, sweeping, train
from reelqa.train.engine.step import Stepper
from reelqa.train.heads.diffusion.clip_text import ClipText
from reelqa.train.heads.language.masked import MaskedLanguageModel
from reelqa.train.runs.labels import labels_of

SHARP, BLURRED = (replace(SPEC, origin=name, settings={name: 1}) for name in ("lab/sharp_1", "blurred"))
ODD = r"[1] <b> 50%_$x^2$ & #{~} \input{x} `a--b` |é| *" + '"'


@pytest.fixture(scope="module")
def small(roberta):
    return FAST | {"language_model": roberta, "width": 16, "epochs": 3, "min_steps": 0}


@pytest.fixture(scope="module")
def swept(tmp_path_factory, small):
    """Two backbones by three seeds, by the first of the manual's commands."""
    folder = tmp_path_factory.mktemp("swept")
    features = make_toy(folder / "data", folder / "cache", spec=SHARP, sizes=(36, 12, 12))
    store(folder / "data", folder / "cache", "toy", BLURRED, {video: 0 * rows for video, rows in features.items()})
    words = ["train", "--seed", "0,1,2", "--sweep", "features=blurred,lab/sharp_1"]
    words += [f"--set={name}={value}" for name, value in small.items()]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("REELQA_CACHE", str(folder / "cache"))
        return folder, words, reelqa(*words)


@pytest.fixture
def grid(swept, tmp_path, monkeypatch):
    """In the working folder: a copy of those runs."""
    shutil.copytree(swept[0] / "runs", tmp_path / "runs")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("REELQA_CACHE", str(swept[0] / "cache"))
    return Path("runs/toy-diffusion-sweep-1")


def typeset(table):
    """The text on the page. It must compile, and fit."""
    if not (shutil.which("pdflatex") and shutil.which("pdftotext")):
        pytest.skip("needs pdflatex and pdftotext")
    Path("table.tex").write_text(table)
    Path("paper.tex").write_text(r"\documentclass{article}\begin{document}\input{table}\end{document}")
    log = subprocess.run(["pdflatex", "-halt-on-error", "-no-shell-escape", "paper"], capture_output=True, input=b"")
    assert log.returncode == 0, log.stdout.decode(errors="replace")
    text = subprocess.run(["pdftotext", "-layout", "paper.pdf", "-"], capture_output=True, text=True).stdout
    return text.replace("−", "-"), b"Overfull" not in log.stdout


def test_it_chooses_on_val_and_scores_only_that_setting_on_test(swept, grid):
    _, _, printed = swept
    runs = [Run.open(path) for path in sorted(grid.glob("features=lab--sharp_1/seed-*"))]
    val = statistics.fmean(max(entry["val"] for entry in run.history) for run in runs)
    chosen = cells(printed.partition("The chosen")[0])["lab/sharp_1"]
    assert (chosen["score on val"], chosen[""]) == (f"{val:.2f}", "chosen")
    assert sorted(path.parent for path in grid.glob("*/*/test")) == [run.folder for run in runs]
    assert printed.strip().endswith(f"reelqa compare {grid}")


def test_two_backbones_by_three_seeds_become_a_latex_table(grid):
    table = reelqa("compare", grid, "--format", "latex")
    blurred, sharp = compare(grid).rows
    assert [row.settings for row in (blurred, sharp)] == [{"features": "blurred"}, {"features": "lab/sharp_1"}]
    text, fits = typeset(table)
    [line] = [line.split() for line in text.splitlines() if "lab/sharp" in line]
    assert " ".join(line).endswith(f"3 {sharp.score.text()} {sharp.deviation:.1f} {sharp.difference.text('+')}")
    assert fits and "runs/" not in text


def test_every_format_has_the_figures_of_the_runs_own_metrics(grid):
    printed = {name: reelqa("compare", grid, "--format", name) for name in ("markdown", "csv", "json")}
    scores = [json.loads(path.read_text())["accuracy"] for path in sorted(grid.glob("*sharp*/*/test/metrics.json"))]
    first, in_json = json.loads(printed["json"])["rows"]
    assert list(in_json["by_seed"].values()) == pytest.approx(scores)
    expected = statistics.fmean(scores), statistics.stdev(scores), statistics.fmean(scores) - first["accuracy"]
    for row in in_json, list(csv.DictReader(io.StringIO(printed["csv"])))[1], compare([grid]).records()[1]:
        assert [float(row[name]) for name in ("accuracy", "sd_over_seeds", "difference")] == pytest.approx(expected)
    assert cells(printed["markdown"])[in_json["run"]]["accuracy"].startswith(f"{expected[0]:.1f} [")


def test_odd_names_stay_text(grid):
    names = [ODD, "=1+1"]
    for name, seed in zip(names, sorted(grid.glob("*/seed-0")), strict=True):
        record = json.loads((seed / "run.json").read_text())
        record["features"][0]["origin"] = name
        (shutil.copytree(seed, name) / Path("run.json")).write_text(json.dumps(record))
    comparison = compare(names)
    assert [row["run"] for row in csv.DictReader(io.StringIO(comparison.text("csv")))] == [ODD, "'=1+1"]
    assert [row["run"] for row in json.loads(comparison.text("json"))["rows"]] == names
    markdown = MarkdownIt().enable(["table", "strikethrough"])
    parts = [token.children for token in markdown.parse(str(comparison)) if token.type == "inline"]
    assert {part.type for own in parts for part in own} == {"text"} and ODD in [own[0].content for own in parts if own]
    assert [part.content for part in markdown.parseInline(as_markdown(HOSTILE))[0].children] == [HOSTILE]
    text, _ = typeset(comparison.text("latex"))
    assert all(piece in text for piece in ("[1] <b> 50%", "& #{", r"\input{x}", "a--b", "=1+1"))


def test_a_sweep_resumes_and_ends_with_the_weights_of_single_runs(grid, swept, small, monkeypatch):
    steps, step = [], Stepper.__call__

    def counted(*arguments):
        steps.append(1)
        if len(steps) == stop_at:
            raise KeyboardInterrupt
        return step(*arguments)

    monkeypatch.setattr(Stepper, "__call__", counted)
    stop_at = None
    assert cells(reelqa(*swept[1]).partition("The chosen")[2]) == cells(swept[2].partition("The chosen")[2])
    assert not steps
    options = {"grid": {"features": ["lab/sharp_1"]}, "seeds": [2, 3], "settings": small}
    stop_at = 8
    with pytest.raises(KeyboardInterrupt):
        sweep(**options)
    assert [run["finished"] for run in list_runs()] == [True] * 6 + [False]
    assert len(compare(grid).rows[1].runs) == 3
    done = sweep(**options)
    assert done.folder == grid and done.runs[1].folder == grid / "features=lab--sharp_1/seed-3"
    assert_same(done.runs[1], train(out="alone", features=["lab/sharp_1"], settings=small | {"seed": 3}))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_what_is_frozen_is_computed_once_and_changes_no_weight(small, clip_model, tmp_path, monkeypatch, precision):
    monkeypatch.chdir(tmp_path)
    write_clips(tmp_path / "data/own", 6)
    write_questions("data/own/questions.csv", [(n, "what is it " * (n + 1), f"kind {n % 2}") for n in range(6)])
    extract("own", clip_model=clip_model)
    settings, calls = small | {"precision": precision}, Counter()

    def counted(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: calls.update([name]) or method(*arguments))

    counted(ClipText, "_encode")
    counted(MaskedLanguageModel, "lower")
    alone = train(out="alone", settings=settings | {"seed": 1, "alpha": 0.5})
    once = calls.copy()
    calls.clear()
    done = sweep(grid={"alpha": [1, 0.5]}, seeds=[0, 1], settings=settings)
    assert calls == once + Counter(lower=3)  # each further run probes its model
    assert_same(done.runs[-1], alone)
    calls.clear()
    evaluate(alone)
    once = calls.copy()
    compare(done.runs)
    assert calls == once + once and once["lower"]
    assert len({(run.folder / "test/predictions.jsonl").read_text() for run in (alone, done.runs[-1])}) == 1
    deeper = sweep(grid={"frozen_layers": [2, 1]}, seeds=[1], settings=settings | {"alpha": 0.5, "blank_only": True})
    assert_same(deeper.runs[-1], alone)


def test_runs_of_other_settings_or_data_are_never_taken_for_this_sweeps(grid, small, tmp_path):
    options = {"grid": {"features": ["blurred"]}, "seeds": [0]}
    fewer = {name: value for name, value in small.items() if name != "epochs"}
    with pytest.raises(ReelError, match="differ from this command's in epochs"):
        sweep(out=grid, settings=fewer, **options)
    assert sweep(settings=small | {"epochs": 1}, **options).folder == Path("runs/toy-diffusion-sweep-2")
    make_toy(tmp_path / "data", "other", spec=BLURRED, sizes=(36, 12, 12), seed=1)
    with pytest.raises(ReelError, match="in questions or videos"):
        sweep(out=grid, settings=small, cache="other", **options)
    with pytest.raises(ReelError, match="needs a folder for several runs"):
        sweep(out=grid / "features=blurred/seed-0", settings=small, **options)


def test_a_sweep_that_has_not_begun_holds_its_folder_and_one_that_fails_frees_it(grid, small, monkeypatch):
    options, others = {"features": ["blurred"], "seeds": [0, 1]}, []

    def rival_comes(*arguments, **named):
        monkeypatch.setattr(sweeping, "train", train)
        with pytest.raises(ReelError, match="differ from this command's in blind"):
            sweep(out="runs/toy-diffusion-sweep-2", settings=small, **options)
        others.append(sweep(settings=small, **options).folder.name)
        raise ReelError("the language model cannot be found")

    monkeypatch.setattr(sweeping, "train", rival_comes)
    with pytest.raises(ReelError, match="cannot be found"):
        sweep(settings=small | {"blind": True}, **options)
    assert sorted(os.listdir("runs")) == [grid.name, *others] and others == ["toy-diffusion-sweep-3"]


def test_a_plugins_new_code_takes_a_new_sweep_and_gets_a_column(grid, roberta):
    source = (Path(__file__).parents[1] / "examples/gated_head.py").read_text()
    for number in 1, 2:
        forget_plugins()
        Path("head.py").write_text(f"{source}\nVERSION = {number}\n")
        load_plugin("head.py")
        done = sweep("gated", features=["blurred"], seeds=[0], settings={"language_model": roberta, "epochs": 1})
        assert done.folder.name == f"toy-gated-sweep-{number}"
    assert list(compare(sorted(Path("runs").glob("*gated*"))).rows[0].settings) == ["head's code"]


def test_a_value_that_diverges_is_passed_by_and_a_value_is_known_in_any_spelling(grid, small):
    options = {"features": ["lab/sharp_1"], "settings": small}
    done = sweep(grid={"learning_rate": ["1e30", "3e-3"]}, **options)
    assert done.chosen.settings == {"learning_rate": 0.003} and cells(done)["1e+30"]["score on val"] == "diverged"
    assert sweep(grid={"learning_rate": ["0.003"]}, **options).runs == done.runs


def test_many_labels_wrap_so_that_the_table_fits(grid):
    comparison = compare(grid)
    many = {"language_model": "distilbert/distilbert-base-uncased", "head": "diffusion", "frozen_layers": 5}
    rows = [replace(row, settings=row.settings | many) for row in comparison.rows]
    text, fits = typeset(replace(comparison, rows=rows).text("latex"))
    assert fits and text.count("distilbert/") == 1 and "features=lab/sharp" in text


def test_labels_hide_no_difference(grid):
    run = Run.open(grid / "features=blurred/seed-0")

    def columns(**changes):
        return labels_of([run, replace(run, **changes)])[1]

    other_head = {
        "head": "classifier",
        "settings": run.settings | {"denoiser": False, "batch_size": 2, "max_tokens": 6},
    }
    assert columns(**other_head).items() >= {"head": "classifier", "batch_size": 2, "max_tokens": 6}.items()
    assert list(columns(questions_digest="other", data_digest="other")) == ["train questions"]
    assert list(columns(data_digest="other")) == ["val or videos"]
    assert labels_of([run, replace(run, folds=2)]) == [{"folds": 0}, {"folds": 2}]
    places = ["/x/sweep/width=8/seed-0", "/x/sweep/width=16/seed-0", "/x/base", "/y/base"]
    continued = [replace(run, began_from={"folder": place, "model_digest": place}) for place in places]
    assert [label["from"] for label in labels_of(continued)] == [
        "sweep/width=8/seed-0",
        "sweep/width=16/seed-0",
        "base (/x/bas)",
        "base (/y/bas)",
    ]


def test_a_grid_on_several_sets_scores_each(swept, small, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["one", "two"]):
        make_toy(tmp_path / name, None, name, sizes=(6, 3, 2 + seed), seed=seed)
    printed = reelqa("train", "--dataset", "one,two", "--seed", "0,1", *swept[1][5:])
    assert "one, test: 4 questions" in printed and "two, test: 6 questions" in printed


@pytest.mark.parametrize(
    "words, message",
    [
        ("--sweep alpha=0.5,much", "alpha=much"),
        ("--sweep alhpa=0.5,1", "unknown setting 'alhpa'"),
        ("--sweep alpha=0.5,.50", "give the same run"),
        ("--sweep alpha=", "needs a list"),
        ("--seed 1,01", "given twice"),
        ("--seed 1,x", "whole number"),
        ("--seed 0,1 --sweep seed=2,3", "given twice"),
        ("--sweep epochs=1,2 --epochs 3", "both as one value and as a list"),
        ("--sweep features=a,b", "both given"),
        ("--sweep head=diffusion,nosuch", "unknown head"),
    ],
)
def test_a_faulty_grid_is_refused_before_any_training(grid, words, message):
    result = CliRunner().invoke(main, ["train", "--features", "blurred", *words.split()], catch_exceptions=False)
    assert result.exit_code and message in result.stderr and os.listdir("runs") == [grid.name]


def test_runs_lists_dates_scores_and_only_the_settings_that_differ(grid, small, roberta, gpt2):
    sharp = {"features": ["lab/sharp_1"]}
    train(out="runs/paper", recipe="paper", settings={"language_model": roberta, "epochs": 1}, **sharp)
    Path("runs/damaged").mkdir()
    Path("runs/damaged/run.json").write_text("{")
    Path("runs/loop").symlink_to(Path("runs").resolve())
    os.utime(grid / "features=lab--sharp_1/seed-2/model.safetensors", (86400 * 365.5, 86400 * 365.5))
    rows = cells(reelqa("runs"))
    oldest, *_, newest = rows.values()
    stored = json.loads(Path(oldest["run"], "test/metrics.json").read_text())["accuracy"]
    assert len(rows) == 7 and oldest["date"].startswith("1971-01-0") and oldest["score"] == f"{stored:.1f} on test"
    assert (oldest["seed"], oldest["features"], newest["recipe"], newest["score"]) == (
        "2",
        "lab/sharp_1",
        "paper",
        "not scored",
    )
    assert {"epochs", "width"} <= oldest.keys() and oldest.keys().isdisjoint({"weight_decay", "head", "rows"})
    assert [run["settings"] for run in json.loads(reelqa("runs", grid / "features=blurred", "--json"))] == [
        {"seed": seed} for seed in range(3)
    ]


def test_diff_lists_the_questions_on_which_two_runs_part(grid):
    runs = sorted(grid.glob("*/seed-0"), reverse=True)
    reelqa("compare", *runs, "--diff", "parted.csv")
    one, other = ([json.loads(line) for line in (run / "test/predictions.jsonl").open()] for run in runs)
    expected = [(a["id"], a["prediction"], b["prediction"]) for a, b in zip(one, other, strict=True)]
    rows = list(csv.DictReader(Path("parted.csv").read_text("utf-8-sig").splitlines()))
    assert [(r["id"], r["prediction_1"], r["prediction_2"]) for r in rows] == [e for e in expected if e[1] != e[2]]
    lead = sum(row["right"] == "1" for row in rows) - sum(row["right"] == "2" for row in rows)
    assert lead == sum(a["correct"] - b["correct"] for a, b in zip(one, other, strict=True)) > 0
    assert "not overwritten" in reelqa("compare", *runs, "--diff", "parted.csv", status=1)
    assert "these are 6" in reelqa("compare", grid, "--diff", "new.csv", status=1)
