"""report.html, opened from disk in a real browser."""

import csv
import json
import os
import random
import re
from pathlib import Path

import numpy as np
import pytest
from browsing import HOSTILE, check_layout, chromium, report_column, report_text, visiting
from playwright.sync_api import expect
from toy import FAST, write_questions
from videos import draw, write_clips

from reelqa.common.records import Question
from reelqa.extract import extract, sample_frames
from reelqa.train import Run, evaluate, score, train
from reelqa.train.scoring.figures import TEXT_METRICS
from reelqa.train.scoring.report import Pictures, render_report, strips

WORDS = ["man", "woman", "many", "dog", "狗在跑", "café", "jumping", "c++"]
TYPES = [f"kind {number}" for number in range(14)] + [HOSTILE.lower()]
PRINTED = 718  # pixels across an A4 page, within its margins


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def system(tmp_path_factory):
    """Another system's scores, with awkward text everywhere. The last two videos are not there."""
    folder, chance = tmp_path_factory.mktemp("system"), random.Random(0)
    write_clips(folder / "data", 10)
    answers = ["dog", "cat", HOSTILE.lower(), "a" * 80]
    asked = [
        (
            f"q{n}",
            n % 12,
            f"what {' '.join(chance.sample(WORDS, 2))} {HOSTILE * (n == 1)}",
            chance.choice(answers),
            kind,
        )
        for n, kind in enumerate(chance.choices(TYPES, k=300))
    ]
    for split in "train", "test":
        with open(folder / f"data/{split}.csv", "w") as file:
            csv.writer(file).writerows([("id", "video", "question", "answer", "type"), *asked])
    said = [{"id": row[0], "prediction": chance.choice(answers), "confidence": chance.random()} for row in asked[:-7]]
    (file := folder / "<b id=mine>.json").write_text(json.dumps(said))
    score(file, "mine", folder / "<i id=mine>", data=folder / "data", cache=folder / "cache", frames=sample_frames)
    return folder / "<i id=mine>"


def lines_of(folder):
    return [json.loads(line) for line in (folder / "predictions.jsonl").read_text().splitlines()]


def check_everywhere(page, name):
    check_layout(page, name, [1280, 900, 360])
    page.emulate_media(media="print")
    check_layout(page, f"{name}-print", [PRINTED])
    if folder := os.environ.get("REELQA_TEST_SCREENSHOTS"):
        page.pdf(path=Path(folder, f"{name}.pdf"), format="A4")
    assert page.locator(".bar span").first.evaluate(
        "bar => bar.offsetHeight > 4 && bar.offsetHeight - bar.clientHeight"
    )


def test_every_prediction_can_be_found(browser, system):
    lines = lines_of(system)

    def shows(is_wanted):
        wanted = [line for line in lines if is_wanted(line)]
        assert 0 < len(wanted) < 300
        right = sum(line["correct"] for line in wanted)
        expect(page.locator("#found")).to_contain_text(re.compile(rf"^{len(wanted)} of 300 questions.* {right} right"))
        shown = [re.search(r"id (\w+)", text)[1] for text in page.locator("#list .about").all_inner_texts()]
        assert shown == [line["id"] for line in wanted[:50]]

    def has(line, word):
        return word in line["question"].split()

    with visiting(browser, (system / "report.html").as_uri()) as page:
        expect(page.locator("#found")).to_contain_text("All 300 questions")
        expect(page.locator("#list .question").nth(1)).to_contain_text(HOSTILE)
        words = page.get_by_label("Words")
        for typed, is_wanted in {
            "MAN": lambda line: has(line, "man"),
            "man*": lambda line: has(line, "man") or has(line, "many"),
            "man jumping": lambda line: has(line, "man") and has(line, "jumping"),
            '"what woman"': lambda line: line["question"].startswith("what woman"),
            "在": lambda line: has(line, "狗在跑"),
            "cafe\u0301": lambda line: has(line, "café"),
            "c++": lambda line: has(line, "c++"),
            "cat": lambda line: "cat" in (line["answer"], line["prediction"]),
        }.items():
            words.fill(typed)
            shows(is_wanted)
        page.get_by_role("combobox", name="In", exact=True).select_option("the prediction")
        page.get_by_label("Result").select_option("wrong")
        page.get_by_label("Confidence from").fill("30")
        page.get_by_label("Confidence to").fill("80")
        shows(lambda line: line["prediction"] == "cat" and not line["correct"] and 0.3 <= line["confidence"] <= 0.8)

        expect(page.locator("tr[data-type]")).to_have_count(15)
        page.locator("tr[data-type]").get_by_role("button", name="script").press("Enter")
        shows(lambda line: line["type"] == HOSTILE.lower())
        confusion = page.locator("#confusions tbody tr").first
        answer, prediction, times = confusion.locator("th, td").all_inner_texts()
        confusion.click()
        shows(lambda line: (line["answer"], line["prediction"]) == (answer, prediction))
        expect(page.locator("#found")).to_contain_text(f"{times} of 300")

        page.get_by_role("button", name="Clear").click()
        page.get_by_label("Result").select_option("no prediction")
        shows(lambda line: line["prediction"] is None)
        page.get_by_role("button", name="Clear").click()
        page.get_by_label("Order").select_option("surest first")
        surest = max(lines, key=lambda line: line["confidence"] or 0)
        expect(page.locator("#list .about").first).to_contain_text(f"id {surest['id']} ")
        for _ in range(5):
            page.get_by_role("button", name="Show more").click()
        expect(page.locator("#list > li")).to_have_count(300)
        expect(page.get_by_role("button", name="Show more")).to_be_hidden()


def test_frames_enlarge_and_their_absence_is_explained(browser, system):
    with visiting(browser, (system / "report.html").as_uri()) as page:
        expect(page.locator("#pictures")).to_contain_text("50 of the questions have no frames: the video's file is not")
        page.get_by_label("Type").select_option("kind 3")
        check_everywhere(page, "report-system")
        page.emulate_media(media="screen")
        small = page.locator(".strip img").first.bounding_box()
        page.locator(".strip").first.press("Enter")
        expect(page.locator("dialog img")).to_have_count(4)
        assert page.locator("dialog img").first.bounding_box()["height"] > 2 * small["height"]
        check_layout(page, "report-enlarged", [1280, 360])
        page.keyboard.press("Escape")
        expect(page.locator("dialog")).to_be_hidden()


@pytest.fixture(scope="module")
def runs(tmp_path_factory, roberta, gpt2, clip_model):
    folder = tmp_path_factory.mktemp("runs")
    write_clips(folder / "data", 12)
    asked = [(n, f"{word} is it", f"it is {n % 3} now") for n in range(12) for word in ("what", "who", "how")]
    write_questions(folder / "data/questions.csv", asked)
    extract("mine", folder / "data", cache=folder / "cache", clip_model=clip_model)
    small = FAST | {"language_model": roberta, "epochs": 3}
    kinds = {
        "default": {"settings": small | {"width": 16}},
        "blind": {"settings": small | {"width": 16, "blind": True}},
        "gpt2": {"settings": small | {"language_model": gpt2}, "head": "gpt2"},
    }
    for kind, options in kinds.items():
        run = train(out=folder / kind, cache=folder / "cache", **options)
        evaluate(run, cache=folder / "cache", model_metrics=False, frames=sample_frames if kind != "blind" else None)
    return folder


@pytest.mark.parametrize("kind", ["default", "blind"])
def test_a_runs_report_opens_with_its_headline_and_baselines(browser, runs, kind):
    metrics = json.loads((runs / kind / "test/metrics.json").read_text())
    with visiting(browser, (runs / kind / "test/report.html").as_uri()) as page:
        expect(page.locator("#headline b")).to_have_text(f"{metrics['accuracy']:.1f}")
        expect(page.get_by_text("commonest answer of the type")).to_be_in_viewport()
        expect(page.locator("header").get_by_text("never the video")).to_have_count(int(kind == "blind"))
        expect(page.get_by_role("img", name="by epoch")).to_have_count(2)
        expect(page.locator("#pictures")).to_have_text(re.compile("has no frames" if kind == "blind" else "^$"))
        check_everywhere(page, f"report-{kind}")


def test_all_of_the_generators_metrics_and_levels_fit(browser, runs, tmp_path):
    metrics, lines = json.loads((runs / "gpt2/test/metrics.json").read_text()), lines_of(runs / "gpt2/test")
    metrics["by_level"] = {"memory 2": dict(metrics["by_type"]["who"])}
    for group in metrics, *metrics["by_type"].values(), *metrics["by_level"].values():
        group |= dict.fromkeys(TEXT_METRICS, 33.33)
    metrics["variants"]["bertscore"] = "FacebookAI/roberta-large, layer 17, rescaled with its baseline"
    metrics["unavailable"]["bleurt"] = "cannot download Elron/bleurt-base-512 (403). " * 3
    questions = [
        Question(
            row["id"],
            "test",
            row["video"],
            "",
            row["answer"],
            row["type"],
            levels=("memory 2",) * (row["type"] == "who"),
        )
        for row in lines
    ]
    report = render_report("gpt2", metrics, lines, questions, Pictures(), None, Run.open(runs / "gpt2"))
    (tmp_path / "report.html").write_text(report)
    with visiting(browser, (tmp_path / "report.html").as_uri()) as page:
        page.locator("tr[data-level]").click()
        expect(page.locator("#found")).to_contain_text(f"{len(lines) // 3} of {len(lines)} questions: of the level")
        check_everywhere(page, "report-gpt2")


def test_frames_keep_to_the_budget_and_go_first_to_the_surest_mistakes(system, tmp_path, monkeypatch):
    noise = np.random.default_rng(0).integers(256, size=(4, 360, 640, 3), dtype=np.uint8)
    lines, data = lines_of(system), system.with_name("data")
    monkeypatch.setattr(strips, "BUDGET", 3 * strips.SMALLEST)
    score(system.with_name("<b id=mine>.json"), "mine", tmp_path, data=data, frames=lambda path, count: noise)
    pictures = dict(zip(report_column(tmp_path, "video"), report_column(tmp_path, "strip"), strict=True))
    mistakes = sorted((line for line in lines if not line["correct"]), key=lambda line: -(line["confidence"] or 0))
    worst = list(dict.fromkeys(line["video"] for line in mistakes if int(line["video"]) < 10))
    assert {video for video, (picture, _) in pictures.items() if picture} == set(worst[:3])
    assert strips.SMALLEST < sum(len(picture) for picture, _ in pictures.values()) <= strips.BUDGET
    assert "used up" in pictures[worst[3]][1] and "is not known" in report_text(tmp_path)


def test_a_hurried_report_says_what_reads_the_other_frames(runs, monkeypatch):
    monkeypatch.setattr(strips, "HURRIED_SECONDS", -1)
    options = {"cache": runs / "cache", "frames": lambda path, count: np.stack([draw(0)] * count)}
    for hurried in True, False:
        evaluate(runs / "default", "val", hurried=hurried, **options)
        assert {"reelqa evaluate" in absence for _, absence in report_column(runs / "default/val", "strip")} == {
            hurried
        }
