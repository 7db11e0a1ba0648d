"""The commands as users run them: real files and decoding, tiny models."""

import csv
import json
import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from browsing import report_column
from click.testing import CliRunner
from story import make_story
from tiny_backbones import make_i3d, make_timm
from toy import FAST

from reelqa.cli import main
from reelqa.common.errors import ReelError
from reelqa.infer import Answerer
from reelqa.infer.drawing import COLOURS, draw_clip

HTML = "<img src=x onerror=alert(1)> what colour is it ?"


def reelqa(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def sets(**settings):
    return [f"--set={name}={value}" for name, value in settings.items()]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, clip_model, roberta):
    """A made-up set in TGIF's layout in data/tgif, after the two commands."""
    folder, chance = tmp_path_factory.mktemp("tgif"), random.Random(0)
    (folder / "data/tgif/dataset").mkdir(parents=True)
    for split, count in ("Train", 40), ("Test", 4):
        rows = ["gif_name\tquestion\tanswer\ttype\tvid_id\tkey\tdescription"]
        for number in range(count):
            colour, name = list(COLOURS)[number % 4], f"tumblr_{split}{number}"
            draw_clip(folder / f"data/tgif/gifs/{name}.gif", "circle", colour, colour, chance)
            rows.append(f"{name}\t{HTML}\t{colour}\t2\tFRAMEQA{split}{number}\t{number}\tit is {colour}")
        (folder / f"data/tgif/dataset/{split}_frameqa_question.csv").write_text("\r\n".join(rows))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("REELQA_CACHE", str(folder / "cache"))
        assert "44 done" in reelqa("extract", "--dataset", "tgif", "--clip-model", clip_model).stdout
        (folder / "small.toml").write_text(
            f"language_model = '{roberta}'\nwidth = 32\nepochs = 1\nlearning_rate = 0.003"
        )
        printed = reelqa("train", "--head", "diffusion", "--config", "small.toml", "--epochs", 20, "--tensorboard")
    assert "accuracy" in printed.stdout and "Next: reelqa ask runs/tgif-diffusion-1 " in printed.stdout
    return folder


@pytest.fixture
def run(trained, monkeypatch):
    monkeypatch.chdir(trained)
    monkeypatch.setenv("REELQA_CACHE", str(trained / "cache"))
    return Path("runs/tgif-diffusion-1")


def test_training_leaves_scores_a_report_and_logs(run):
    assert json.loads((run / "test/metrics.json").read_text())["accuracy"] == 100
    assert len(json.loads((run / "run.json").read_text())["history"]) == 20
    report = (run / "test/report.html").read_text()
    assert HTML in report_column(run / "test", "question") and "<img src=x" not in report
    assert report.count("data:image/webp") == 4 and re.findall(r"https?:[^\"]*", report) == [
        "http://www.w3.org/2000/svg"
    ]
    assert list((run / "tensorboard").iterdir())


def test_a_file_a_cached_id_and_evaluate_give_one_answer(run, tmp_path):
    row = json.loads((run / "test/predictions.jsonl").read_text().splitlines()[1])
    for video in row["video"], f"data/tgif/gifs/{row['video']}.gif":
        [answer] = json.loads(reelqa("ask", run, video, HTML, "--json", "--plot", tmp_path / "plot.png").stdout)
        assert answer["answer"] == answer["candidates"][0]["answer"] == row["prediction"] == "green"
        assert answer["confidence"] == pytest.approx(row["confidence"], abs=0.01)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_video_is_extracted_once_until_it_changes(run, tmp_path):
    answerer, video = Answerer.load(run), tmp_path / "new.gif"
    draw_clip(video, "circle", "red", "red", random.Random(5))
    assert [answerer.ask(video, text).answer for text in (HTML, HTML.upper())] == ["red", "red"]
    assert answerer._rows.cache_info().misses == 1
    draw_clip(video, "circle", "blue", "blue", random.Random(5))
    assert answerer.ask(video, HTML).answer == "blue"
    assert answerer.explain(video, "$x^$ \\frac").answers


def test_predict_keeps_formulas_as_text(run, tmp_path):
    (asked := tmp_path / "asked.csv").write_text("Video;Question\ntumblr_Test0.gif;=1+1\n")
    reelqa("predict", run, asked, "--out", tmp_path / "out.csv")
    [row] = csv.DictReader((tmp_path / "out.csv").open(encoding="utf-8-sig"))
    assert row["Question"] == "'=1+1" and row["prediction"] in COLOURS
    assert json.loads(reelqa("predict", run, asked).stdout)["question"] == "=1+1"
    assert "not overwritten" in reelqa("predict", run, asked, "--out", asked, status=1).stderr


def test_compare_pairs_runs_and_averages_seeds(run, tmp_path):
    for seed in 1, 2:
        reelqa("train", "--blind", "--config", "small.toml", "--seed", seed, "--out", tmp_path / str(seed))
    lines = reelqa("compare", tmp_path / "1", tmp_path / "2", run).stdout.splitlines()
    assert "| true  | 2 " in lines[-2] and "25.0 [" in lines[-2]
    assert "100.0 [" in lines[-1] and "[100.0," not in lines[-1] and "+75.0 [" in lines[-1]


def test_tables_train_a_shared_row_once_and_resume(toy, roberta, tmp_path):
    command = ["tables", "diffans", "--only", "design,scale", "--cache", toy.cache, "--out", tmp_path, "--epochs", 1]
    first = reelqa(*command, *sets(language_model=roberta))
    assert first.stderr.count("Training ") == 7 and "+ answer denoiser" in first.stdout
    again = reelqa(*command, *sets(language_model=roberta))
    assert "Training " not in again.stderr and again.stdout == first.stdout == (tmp_path / "tables.md").read_text()


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["extract", "--dataset", "msvd"], "train_qa.json"),
        (["train", "--dataset", "msvd"], "It holds tgif"),
        (["train", "--features", "i3d"], "has no i3d features"),
        (["train", "--inputs", "S"], "unknown setting 'inputs'"),
        (["train", "--device", "cuda:99"], "not available"),
        (["train", "--resume"], "no unfinished run"),
        (["train", "--resume", "--out", "mistyped"], "mistyped holds no run to resume"),
        (["train", "--config", "absent.toml"], "absent.toml"),
        (["evaluate", "data"], "is not a run"),
        (["evaluate", "RUN", "--decoding", "beam"], "for runs that write their answers"),
        (["ask", "RUN", "absent.mp4", "what?"], "absent.mp4: no such file"),
        (["ask", "RUN", "small.toml", "what?"], "small.toml: "),
        (["ask", "RUN", "tumblr_Test0", " "], "the question is empty"),
        (["ask", "RUN", "tumblr_Test0", "a" * 2001], "the limit is 2,000"),
        (["cache", "export", "--out", "features.txt"], "must end in"),
        (["demo", "--out", "data"], "holds other files"),
    ],
)
def test_a_mistake_is_one_message(run, arguments, message):
    assert message in reelqa(*(run if part == "RUN" else part for part in arguments), status=1).stderr


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("train --dataset a --dataset b", "--dataset is given more than once"),
        ("extract --dataset a --features clip --features i3d", "list its values with commas"),
        ("cache export --out a.npz --out b.npz", "--out is given more than once"),
        ("train --set seed=1 --set seed=2", "seed is given twice"),
        ("train --epochs 3 --set epochs=4", "disagree"),
    ],
)
def test_two_values_for_one_option_are_refused(arguments, message):
    assert message in reelqa(*arguments.split(), status=2).stderr


def test_a_damaged_video_is_all_that_the_next_extract_redoes(run, clip_model, tmp_path):
    cache = shutil.copytree("cache", tmp_path / "cache")
    shard = max(cache.glob("features/*/*.h5"), key=os.path.getsize)
    data = bytearray(shard.read_bytes())
    data[len(data) // 2] ^= 1
    shard.write_bytes(data)
    assert "1 problems" in reelqa("cache", "verify", "--cache", cache, status=1).stdout
    assert (
        "1 done, 43 cached"
        in reelqa("extract", "--dataset", "tgif", "--clip-model", clip_model, "--cache", cache).stdout
    )
    assert "44 entries intact, 0 problems" in reelqa("cache", "verify", "--cache", cache).stdout
    assert json.loads(reelqa("cache", "ls", "--json", "--cache", cache).stdout)["features"][0]["videos"] == 44


def test_dramaqa_from_frames_to_sentences(gpt2, roberta, clip_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("reelqa.train.scoring.model_metrics.bertscore", _refused)
    monkeypatch.setattr("reelqa.train.scoring.model_metrics.bleurt", _refused)
    make_story(Path("data/dramaqa"), 6, pool=(4, 4))
    backbones = ["--i3d-weights", make_i3d(tmp_path / "i3d.pt"), "--box-model", make_timm(tmp_path / "resnet")]
    reelqa("extract", "--dataset", "dramaqa", "--i3d-stride", 4, *backbones)
    small = sets(**FAST, language_model=gpt2, answer_tokens=4, epochs=1)
    reelqa("train", "--head", "gpt2", "--out", "run", *small)
    assert json.loads(Path("run/run.json").read_text())["settings"]["inputs"] == "S,M,V,B"
    printed = reelqa("evaluate", "run", "--decoding", "nucleus").stdout
    assert (
        printed.startswith("val:") and "BLEU-4" in printed and "unavailable: no model" in printed and "logic" in printed
    )

    shot = next(Path("data").rglob("*.jpg")).parent
    assert "trained with subtitles (--subtitles) and visual" in reelqa("ask", "run", shot, "Who?").stderr
    Path("a.srt").write_text("1\n00:00:00,000 --> 00:00:01,000\nAnna: hello\n")
    Path("a.csv").write_text("time,name,emotion,left,top,right,bottom\n0,Anna,sad,0,0,50,50\n")
    given = reelqa(
        "ask", "run", shot, "Who?", "--subtitles=a.srt", "--metadata=a.csv", "--candidates=Anna,Hun", "--json"
    )
    assert "lacks" not in given.stderr and json.loads(given.stdout)[0]["answer"] in ("Anna", "Hun")

    assert reelqa("tables", "generator", *small).stdout.count("| inputs S") == 7
    reelqa("extract", "--dataset", "dramaqa", "--features", "clip", "--clip-model", clip_model)
    reelqa("train", "--features", "clip,i3d", "--out", "both", *sets(language_model=roberta, width=32, epochs=1))
    assert list(Answerer.load("both").head.network.readers) == ["clip", "i3d"]


def _refused(*arguments):
    raise ReelError("no model")


def test_a_command_that_loaded_triton_exits_quietly():
    pytest.importorskip("triton")
    script = "import triton; from reelqa.cli import main; main(['cache', '--help'])"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
