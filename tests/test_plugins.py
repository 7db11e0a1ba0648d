"""Heads, kinds and readers from outside the package, the two examples above all."""

import importlib
import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from browsing import post
from conftest import forget_plugins
from text_videos import follow_advice, reelqa
from tiny_backbones import make_videomae
from toy import FAST, write_questions
from transformers import VideoMAEForVideoClassification, VideoMAEImageProcessor
from videos import decode_all, write_video

from reelqa.cache import FeatureCache
from reelqa.common.errors import ReelError
from reelqa.common.plugins import load_plugin
from reelqa.extract import KINDS, extract
from reelqa.extract.kinds import make_spec
from reelqa.infer import Answerer
from reelqa.infer.page import serve
from reelqa.train import Run, compare, evaluate, train
from reelqa.train.engine.step import Stepper

EXAMPLES = Path(__file__).parents[1] / "examples"
HEAD, BACKBONE = EXAMPLES / "gated_head.py", EXAMPLES / "videomae.py"
COLOURS = {"red": (200, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 200)}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def videomae(tmp_path_factory):
    return make_videomae(tmp_path_factory.mktemp("videomae"))


def write_clip(path, colour, seed):
    """Of 1.2 to 2.8 seconds, so that the number of rows varies."""
    random = np.random.default_rng(seed)
    noise = random.integers(-30, 30, (30 + 20 * (seed % 3), 6, 8, 3)).repeat(8, 1).repeat(8, 2)
    return write_video(path, (COLOURS[colour] + noise).astype(np.uint8))


def make_colours(root, sizes=(12, 3, 3)):
    root.mkdir(parents=True)
    for first, split, size in zip((0, 100, 200), ("train", "val", "test"), sizes, strict=True):
        rows = [(f"{split}{n}.mp4", "what colour is it", list(COLOURS)[n % 3]) for n in range(size)]
        for number, (video, _, colour) in enumerate(rows):
            write_clip(root / video, colour, first + number // 2)
        write_questions(root / f"{split}.csv", rows)


def stop_after(monkeypatch, steps):
    step, count = Stepper.__call__, iter(range(1, 10**6))

    def stepping(*arguments):
        step(*arguments)
        if next(count) == steps:
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(Stepper, "__call__", stepping)


def test_the_examples_are_short():
    assert len(HEAD.read_text().splitlines()) < 80 and len(BACKBONE.read_text().splitlines()) < 60


def test_the_examples_do_the_whole_job(videomae, roberta, gpt2, monkeypatch):
    def command(*words, status=0):
        forget_plugins()
        return reelqa(*words, "--plugin", HEAD, "--plugin", BACKBONE, status=status)

    make_colours(Path("data/colours"))
    options = ["--features", "videomae", "--set", f"videomae.model={videomae}", "--set", "videomae.stride=4"]
    assert "18 done" in command("extract", "--dataset", "colours", *options)
    assert "stride 4" in command("cache", "ls")
    training = ["train", "--head", "gated", "--set", f"language_model={roberta}", "--set", "learning_rate=0.01"]
    command(*training, "--out", "whole")
    assert json.loads(Path("whole/test/metrics.json").read_text())["accuracy"] == 100

    with monkeypatch.context() as patch:
        stop_after(patch, 7)
        command(*training, "--out", "broken", status=143)
    follow_advice(command("evaluate", "broken", status=1))
    assert weights_of("broken") == weights_of("whole")

    command("train", "--out", "diffusion", "--set", f"language_model={roberta}", "--set", "width=16")
    command("train", "--out", "writer", "--head", "gpt2", "--epochs", 1, "--set", f"language_model={gpt2}")
    assert Run.open("writer").settings["segments"].endswith("ANS,videomae")
    assert "100.0" in command("evaluate", "whole", "--split", "val")
    table = command("compare", "whole", "broken", "diffusion", "writer")
    assert "broken, whole" in table and "writer (greedy)" in table

    new = write_clip(Path("new.mp4"), "blue", 999)
    assert json.loads(command("ask", "whole", new, "what colour is it", "--json"))[0]["answer"] == "blue"
    for run in "whole", "diffusion", "writer":
        with closing(serve(Answerer.load(run))) as server:
            found = post(server, "explain", {"video": new}, question="what colour is it").json()
        assert len(found["evidence"]) == len(found["frames"]) > 0
        assert found["answer"]["answer"] == "blue" or run == "writer"

    forget_plugins()
    assert "whole needs the head 'gated'" in reelqa("evaluate", "whole", status=1)
    assert "100.0" in reelqa("evaluate", "whole", "--plugin", HEAD)  # the cache alone serves for its features
    assert "needs the kind of feature 'videomae'" in reelqa("ask", "whole", new, "what", status=1)
    assert "needs the kind of feature 'videomae'" in reelqa("serve", "whole", status=1)
    assert str(EXAMPLES) not in Path("whole/run.json").read_text()


def weights_of(run):
    return {name: tensor.tolist() for name, tensor in Run.open(run).load("cpu").state_dict().items()}


def test_the_example_backbone_gives_transformers_own_features(videomae):
    Path("data/one").mkdir(parents=True)
    frames = decode_all(write_clip(Path("data/one/a.mp4"), "red", 1))
    load_plugin(BACKBONE)
    settings = {"videomae.model": videomae, "videomae.rate": 25, "videomae.stride": 20}
    extract("one", features=["videomae"], settings=settings, precision="fp32")
    rows = FeatureCache().features("one", "videomae").rows("a")
    assert rows.sources.tolist() == [0, 20, 40]
    inputs = VideoMAEImageProcessor.from_pretrained(videomae)(list(frames[18:22]), return_tensors="pt")
    with torch.no_grad():
        expected = VideoMAEForVideoClassification.from_pretrained(videomae).videomae(**inputs).last_hidden_state.mean(1)
    np.testing.assert_allclose(rows.values[1], expected[0], atol=0.01)
    assert not np.allclose(rows.values[0], expected[0], atol=0.01)


OWN_SAMPLER = """
from __future__ import annotations
from dataclasses import dataclass
import numpy as np
from reelqa.extract import KINDS, Crop, FrameSampler, Kind, KindOptions, Model, Selection

@dataclass(frozen=True, kw_only=True)
class Ends(FrameSampler):
    def select(self, video):
        frames = np.array([0, len(video.times) - 1])
        return Selection(frames, frames, video.times[frames])

@dataclass(frozen=True, kw_only=True)
class Options(KindOptions):
    gain: float = 1.0

@KINDS.register("mask")
class MeanColour(Kind):
    defaults = Options(model="MODEL")
    describe = classmethod(lambda cls, model: {"dim": 3})
    sampler = lambda self: Ends(crop=Crop(size=8))
    load = lambda self, weights, device: lambda pixels: self.settings["gain"] * pixels.float().mean((1, 2))
"""


def test_a_files_own_sampler_reaches_the_decoders_and_its_options_part_the_sets(videomae, roberta):
    make_colours(Path("data/colours"))
    Path("random.py").write_text(OWN_SAMPLER.replace("MODEL", str(videomae)))
    load_plugin("random.py")
    assert extract("colours", features=["mask"]).done == 18
    np.testing.assert_allclose(FeatureCache().features(kind="mask")["train0"], [COLOURS["red"]] * 2, atol=12)
    run = train(settings=FAST | {"language_model": roberta, "width": 16, "epochs": 20})  # a name that batches have too
    assert evaluate(run)["accuracy"] == 100
    assert extract("colours", features=["mask"], settings={"mask.gain": 2}, limit=1).done == 1
    assert "gain 2.0" in reelqa("cache", "ls") and "gain 2.0" in reelqa("train", status=1)


def test_a_plugin_from_a_file_runs_on_dask_workers_that_lack_the_file(videomae):
    from distributed import LocalCluster

    make_colours(Path("data/colours"), (2, 1, 1))
    reader = (
        "from reelqa.common.datasets import READERS, Reader\nREADERS.register('colours')(type('Own', (Reader,), {}))"
    )
    Path("own.py").write_text(OWN_SAMPLER.replace("MODEL", str(videomae)) + reader)
    load_plugin("own.py")
    os.remove("own.py")
    with LocalCluster(n_workers=1, threads_per_worker=1, dashboard_address=None, host="127.0.0.1") as cluster:
        assert extract("colours", features=["mask"], scheduler=cluster.scheduler_address).done == 4
    assert FeatureCache().manifest().description.reader == "colours"


READER = """
from reelqa.common.datasets import READERS, Reader

@READERS.register("lines")
class Lines(Reader):
    layout = "train.txt, val.txt, test.txt: ANSWER|VIDEO|QUESTION"

    def rows(self, path, split):
        for number, line in enumerate((self.root / path).read_text().splitlines(), 1):
            answer, video, question = line.split("|")
            yield f"{path}, line {number}", {"video": video, "question": question, "answer": answer}
"""


def test_a_set_is_read_by_its_own_reader_or_not_at_all(pets):
    root = pets.with_name("lines")
    root.mkdir()
    for split in "train", "val":
        (root / f"{split}0.mp4").write_text(split)
        (root / f"{split}.txt").write_text(f"red|{split}0|what colour is it\n")
    Path("reader.py").write_text(READER)
    assert "2 done" in reelqa("extract", "--dataset", "lines", "--plugin", "reader.py")
    forget_plugins()
    assert [question.answer for question in FeatureCache().manifest().dataset().questions] == ["red", "red"]
    (root / "val.txt").write_text("blue|val0|what colour is it\n")
    for attempt in FeatureCache().manifest().dataset, lambda: extract("lines"):
        with pytest.raises(ReelError, match="needs the reader 'lines'"):
            attempt()


def install(site, name, entry_points):
    (site / f"{name}-1.dist-info").mkdir(parents=True)
    (site / f"{name}-1.dist-info/METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
    (site / f"{name}-1.dist-info/entry_points.txt").write_text(entry_points)


def test_an_installed_packages_entry_points_are_found_and_loaded_only_when_named(toy, roberta, tmp_path):
    site = tmp_path / "site"
    heads = "[reelqa.heads]\ngated = lab_head:GatedHead\nbroken = absent:Head\n"
    install(site, "lab", f"{heads}[reelqa.readers]\nlines = lab_reader:Lines\n")
    shutil.copy(HEAD, site / "lab_head.py")
    (site / "lab_reader.py").write_text(READER.replace('@READERS.register("lines")', ""))
    script = f"""
from reelqa.common.datasets import reader_of
from reelqa.train import evaluate, train
print(reader_of("lines").__name__)
print(evaluate(train("gated", settings={{"language_model": {roberta!r}}}))["accuracy"])
train("broken")
"""
    path = os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": path, "REELQA_CACHE": str(toy.cache)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["Lines", "100.0"], done.stderr
    assert "cannot load the head 'broken' from absent:Head: ModuleNotFoundError" in done.stderr


def test_a_file_that_a_plugin_leaves_open_is_written_at_exit(tmp_path):
    Path("logging_head.py").write_text(HEAD.read_text() + '\nlog = open("log.txt", "w")\nlog.write("kept")\n')
    command = [sys.executable, HEAD.parents[1] / "cli.py", "cache", "ls", "--plugin", "logging_head.py"]
    subprocess.run(command, capture_output=True)
    assert Path("log.txt").read_text() == "kept"


def test_two_packages_may_not_share_a_name(tmp_path, monkeypatch):
    for name in "one", "two":
        install(tmp_path / "site", name, f"[reelqa.kinds]\nflow = {name}:Flow\n")
    monkeypatch.syspath_prepend(tmp_path / "site")
    forget_plugins()
    with pytest.raises(ReelError, match="several packages"):
        KINDS.find("flow")


def test_a_run_cannot_make_a_file_be_loaded(tmp_path):
    shutil.copytree(Path(__file__).with_name("format-2") / "default", "run")
    Path("run/own.py").write_text("open('ran', 'w').close()")
    record = json.loads(Path("run/run.json").read_text())
    for name in "run/own.py", "run.own", "run.own:Head":
        Path("run/run.json").write_text(json.dumps(record | {"head": name}))
        assert "needs the head" in reelqa("ask", "run", "video", "what", status=1)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "old, new, message",
    [
        ('register("gated")', 'register("diffusion")', "is a built-in head"),
        ('@HEADS.register("gated")', "", "registers nothing"),
        ("def logits", "def scores", "must define logits"),
        ("width: int = positive(256)", "width: int = positive(widht)", r"own.py, line \d+: NameError"),
        ("import dataclass", "import dataclass dataclass", r"own.py: SyntaxError.*line \d+"),
        ("dropout: float", "sizes: tuple = (1, 2)\n    dropout: float", "setting sizes"),
        ("dropout: float", "limit: int | None = None\n    dropout: float", "its type must be"),
    ],
)
def test_a_mistake_in_a_plugin_is_named_before_any_training(toy, old, new, message):
    assert old in HEAD.read_text()
    Path("own.py").write_text(HEAD.read_text().replace(old, new))
    with pytest.raises(ReelError, match=message):
        load_plugin("own.py")
        train("gated", cache=toy.cache)


def test_a_plugins_own_buffers_resume_and_an_edited_head_is_noticed(toy, roberta, monkeypatch):
    with_norm = HEAD.read_text().replace("nn.GELU(),", "nn.BatchNorm1d(config.width),")
    Path("own.py").write_text(with_norm)
    load_plugin("own.py")
    options = {"cache": toy.cache, "settings": FAST | {"language_model": roberta, "epochs": 2, "average_epochs": 1}}
    train("gated", out="whole", **options)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop_after(patch, 8)
        train("gated", out="broken", **options)
    train(out="broken", resume=True, **options)
    assert weights_of("broken") == weights_of("whole")
    forget_plugins()
    load_plugin(HEAD)
    with pytest.raises(ReelError, match="does not fit the head gated as it is now.*classifier.0"):
        Run.open("whole").load()


def test_a_kind_in_a_module_beside_the_script_reaches_the_decoders(videomae, monkeypatch):
    make_colours(Path("data/colours"), (2, 1, 1))
    Path("lab").mkdir()
    Path("lab/own_kinds.py").write_text(OWN_SAMPLER.replace("MODEL", str(videomae)))
    monkeypatch.syspath_prepend(Path("lab").absolute())
    importlib.import_module("own_kinds")
    assert extract("colours", features=["mask"], settings={"mask.gain": "2"}).done == 4
    again = FeatureCache().features(kind="mask").spec.id
    assert extract("colours", features=[again], settings={"mask.gain": "2"}).cached == 4


@pytest.mark.parametrize("name", ["weights", "precision", "dim"])
def test_an_option_that_a_specs_own_setting_would_hide_is_refused(videomae, name):
    Path("own.py").write_text(OWN_SAMPLER.replace("MODEL", str(videomae)).replace("gain: float", f"{name}: float"))
    load_plugin("own.py")
    with pytest.raises(ReelError, match=f"setting named {name}"):
        make_spec("mask")


def test_a_head_that_computes_otherwise_is_refused_and_a_harmless_edit_is_not(toy, roberta):
    def use(old, new):
        assert old in HEAD.read_text()
        forget_plugins()
        Path("own.py").write_text(HEAD.read_text().replace(old, new))
        load_plugin("own.py")

    def go(seed):
        return train(
            "gated", out=f"run{seed}", cache=toy.cache, settings=FAST | {"language_model": roberta, "seed": seed}
        )

    use("", "")
    accuracy = evaluate(go(0), cache=toy.cache)["accuracy"]
    use("# [B, A]", "# the logits")
    assert list(compare(["run0", go(1)], cache=toy.cache).rows[-1].by_seed) == [0, 1]
    use("state = question\n", "state = 0 + question\n")
    assert evaluate("run0", cache=toy.cache)["accuracy"] == accuracy
    use("state + self.gate", "state - self.gate")
    with pytest.raises(ReelError, match="answers otherwise"):
        evaluate("run0", cache=toy.cache)
    assert [list(row.by_seed) for row in compare(["run0", go(2)], cache=toy.cache).rows] == [[0], [2]]


BARE_HEAD = """
import torch
from reelqa.train.heads import HEADS, Candidate, Examples, Head, LoopConfig, Prediction

COLOURS = ["red", "green", "blue", "yellow"]

def means(questions, videos):
    return torch.stack([torch.tensor(videos.values("clip", q.clip_ids)).float().mean(0) for q in questions])

class Colours(Examples):
    def __init__(self, questions, videos):
        questions = [q for q in questions if q.answer in COLOURS]
        self.rows, self.labels = means(questions, videos), torch.tensor([COLOURS.index(q.answer) for q in questions])
    steps = lambda self, random: [list(range(len(self.rows)))] * 5
    batch = lambda self, items: {"rows": self.rows[items], "labels": self.labels[items]}

@HEADS.register("bare")
class Bare(Head):
    recipes = {"default": LoopConfig(learning_rate=0.1, epochs=2)}
    vocabulary = COLOURS
    def __init__(self, config):
        super().__init__()
        self.config, self.backbone, self.linear = config, torch.nn.Identity(), torch.nn.Linear(32, 4)
    create = classmethod(lambda cls, config, start: cls(config).to(start.device))
    restore = classmethod(lambda cls, config, folder, specs: cls(config))
    save = lambda self, folder: None
    examples = lambda self, questions, videos: Colours(questions, videos)
    def forward(self, batch):
        return torch.nn.functional.cross_entropy(self.linear(batch["rows"]), batch["labels"], reduction="sum")
    def predict(self, questions, videos, decoding=None, candidates=()):
        best = self.linear(means(questions, videos).to(self.device)).softmax(-1).max(-1)
        return [Prediction([Candidate(COLOURS[n], p)]) for p, n in zip(best.values.tolist(), best.indices.tolist())]
"""


def test_a_bare_head_is_blind_when_it_is_told_to_be_and_cannot_pass_over_candidates(toy):
    Path("bare.py").write_text(BARE_HEAD)
    load_plugin("bare.py")
    seeing, blind = (train("bare", cache=toy.cache, settings={"blind": blind}) for blind in (False, True))
    assert [evaluate(run, cache=toy.cache)["accuracy"] for run in (seeing, blind)] == [50, 12.5]
    answerer = Answerer.load(blind, cache=toy.cache)
    assert len({answerer.ask(f"test{number}", "what").confidence for number in range(4)}) == 1
    with pytest.raises(ReelError, match="does not choose among given candidates"):
        answerer.ask("test0", "what", candidates=["cat", "dog"])


def test_a_head_that_answers_at_random_or_cannot_be_restored_loses_no_run(toy):
    noisy = BARE_HEAD.replace("COLOURS[n], p)", "COLOURS[n], p * random.uniform(0.1, 1))")
    Path("noisy.py").write_text(f"import random{noisy}")
    load_plugin("noisy.py")
    assert evaluate(train("bare", cache=toy.cache), cache=toy.cache)["accuracy"] == 50
    forget_plugins()
    Path("faulty.py").write_text(BARE_HEAD.replace("specs: cls(config)", "specs: 1 / 0"))
    load_plugin("faulty.py")
    with pytest.raises(ZeroDivisionError):
        train("bare", out="kept", cache=toy.cache)
    assert Run.open("kept").history
