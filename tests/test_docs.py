"""The manual's commands and Python examples, run as written. Folders named like the hub's models stand in for them."""

import ast
import random
import re
import shlex
from dataclasses import fields
from pathlib import Path

import click
import pytest
from click.testing import CliRunner
from story import make_story
from tiny_backbones import make_i3d, make_timm, make_videomae
from toy import write_questions

from reelqa import cli
from reelqa.common.datasets import READERS
from reelqa.infer.drawing import draw_clip
from reelqa.train.heads import HEADS

ROOT = Path(cli.__file__).parent
FIRST = [ROOT / "README.md", ROOT / "docs/commands.md"]  # they make the runs that the other pages use
PAGES = FIRST + sorted(set(ROOT.glob("docs/*.md")) - set(FIRST))
COMMAND = rf"(?:reelqa|cli\.py) ((?:{'|'.join(cli.main.commands)})\b[^`#>\n]*)"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


@pytest.fixture
def newcomer(tmp_path, monkeypatch, roberta, gpt2, clip_model):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "user-cache" / name)
    models = {
        "FacebookAI/roberta-base": roberta,
        "openai-community/gpt2": gpt2,
        "timm/vit_large_patch14_clip_224.openai": clip_model,
        "MCG-NJU/videomae-base-finetuned-kinetics": make_videomae(tmp_path / "videomae"),
        "timm/resnet152.tv_in1k": make_timm(tmp_path / "resnet"),
        "FacebookAI/roberta-large": tmp_path,  # no model is there, so these two metrics are reported as unavailable
        "Elron/bleurt-base-512": tmp_path,
    }
    for name, folder in models.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).symlink_to(folder)
    make_i3d(tmp_path / "user-cache/reelqa-weights/rgb_imagenet.pt")
    Path("examples").symlink_to(ROOT / "examples")
    make_story(Path("data/dramaqa"), 3, pool=(4, 4))

    chance, names = random.Random(0), ["rex.mp4", "tom.gif", "a.gif", "b.gif", "c.gif"]
    for name in names:
        draw_clip(Path("new.gif"), "circle", "red", "blue", chance)
        Path("data/pets/clips").mkdir(parents=True, exist_ok=True)
        Path("new.gif").rename(f"data/pets/clips/{name}")
    write_questions("data/pets/questions.csv", [(name, "What is it?", name[0]) for name in names])
    for split in "Train", "Test":
        rows = ["gif_name\tquestion\tanswer\ttype\tvid_id\tkey\tdescription"]
        for number in range(4):
            draw_clip(Path(f"data/tgif/gifs/{split}{number}.gif"), "square", "red", "blue", chance)
            rows.append(f"{split}{number}\twhat is it ?\tsquare\t0\t{split}{number}\t{number}\ta square")
        Path(f"data/tgif/{split}_frameqa_question.csv").write_text("\n".join(rows))
    draw_clip(Path("new.gif"), "square", "red", "blue", chance)


def test_the_examples_run(newcomer):
    commands = [found for page in PAGES for block in blocks(page, "sh") for found in re.findall(COMMAND, block)]
    assert commands[:2] == ["extract --dataset tgif", "train --head diffusion"] and len(commands) > 20
    for command in commands:
        result = CliRunner().invoke(cli.main, shlex.split(command), catch_exceptions=False)
        assert result.exit_code == 0, f"{command}\n{result.output}"
    for block in (block for page in PAGES for block in blocks(page, "python")):
        exec(block, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_that_need_a_cluster_or_real_data_have_real_options_and_links_lead_somewhere(page):
    text = page.read_text()
    for words in map(str.split, re.findall(COMMAND, text)):
        command = cli.main.commands[words[0]]
        command = command.commands[words[1]] if isinstance(command, click.Group) else command
        assert {word for word in words if word.startswith("--")} <= {name for p in command.params for name in p.opts}
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_setting_is_documented():
    names = {field.name for head in HEADS.values() for config in head.recipes.values() for field in fields(config)}
    assert names <= set(re.findall(r"`(\w+)`", (ROOT / "docs/models.md").read_text()))


@pytest.mark.parametrize(
    "package, layers",
    [
        ("", ["common", "cache", "extract train", "infer"]),
        ("extract", ["decode networks", "kinds", "pipeline"]),
        ("train", ["data", "heads", "engine", "runs", "scoring"]),
    ],
)
def test_imports_run_one_way(package, layers):
    height = {folder: number for number, layer in enumerate(layers) for folder in layer.split()}
    prefix = ".".join(filter(None, ["reelqa", package]))
    for folder in height:
        for file in (ROOT / package / folder).rglob("*.py"):
            imported = set(re.findall(rf"from {prefix}\.(\w+)", file.read_text())) & height.keys() - {folder}
            assert all(height[other] < height[folder] for other in imported), file


def test_only_a_head_knows_which_head_it_is_and_only_a_reader_which_data_set():
    owners = {"train/heads": set(HEADS), "common/datasets": set(READERS)}
    sources = [
        ROOT / "cli.py",
        *(f for top in ("common", "cache", "extract", "train", "infer") for f in (ROOT / top).rglob("*.py")),
    ]
    for file in sources:
        comparisons = [node for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.Compare)]
        equalities = [node for node in comparisons if isinstance(node.ops[0], ast.Eq | ast.NotEq)]
        compared = {part.value for node in equalities for part in ast.walk(node) if isinstance(part, ast.Constant)}
        for owner, names in owners.items():
            if not file.is_relative_to(ROOT / owner) and file.name != "migration.py":
                assert not compared & names, file
