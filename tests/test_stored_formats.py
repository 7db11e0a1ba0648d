"""A cache and runs of each format version, made from generated data and tiny random models. They must always open."""

import json
import shutil
from pathlib import Path

import pytest

from reelqa.cache import FeatureCache, parts, upkeep
from reelqa.cache.migration import upgraded_part
from reelqa.common.errors import ReelError
from reelqa.common.records import Box, Clip, Person, Question, Subtitle
from reelqa.train import Run, evaluate


@pytest.fixture(params=["format-1", "format-2", "format-3"])
def stored(request, tmp_path):
    return shutil.copytree(Path(__file__).with_name(request.param), tmp_path / "stored")


def predictions(run, split="test"):
    return [json.loads(line) for line in (run / split / "predictions.jsonl").read_text().splitlines()]


def test_the_cache_opens_whole(stored):
    cache = FeatureCache(stored / "cache")
    verdict = upkeep.verify(cache)
    assert (verdict.intact, verdict.problems) == (20, [])
    assert {values.shape for values in cache.features("toy").values()} == {(16, 8)}
    assert len(cache.manifest().dataset().questions) == 40


@pytest.mark.parametrize("name", ["default", "paper", "gpt2"])
def test_a_run_gives_the_answers_that_it_gave(stored, tmp_path, name):
    run = shutil.copytree(stored / name, tmp_path / name)
    evaluate(run, cache=stored / "cache", device="cpu", model_metrics=False)
    for now, then in zip(predictions(run), predictions(stored / name), strict=True):
        assert now == then | {"confidence": pytest.approx(then["confidence"], abs=2e-3)}


def test_a_run_with_the_blanks_path_and_robertas_prior_gives_the_answers_that_it_gave(tmp_path):
    kept = Path(__file__).with_name("format-3")
    stored = shutil.copytree(kept, tmp_path / "stored")
    evaluate(stored / "blank", cache=stored / "cache", device="cpu")
    for now, then in zip(predictions(stored / "blank"), predictions(kept / "blank"), strict=True):
        assert now == then | {"confidence": pytest.approx(then["confidence"], abs=2e-3)}


@pytest.mark.parametrize("name, split", [("default", "folds"), ("default", "test"), ("gpt2", "test")])
def test_options_spans_and_folds_open_too(tmp_path, name, split):
    kept = Path(__file__).with_name("format-3") / "forms"
    stored = shutil.copytree(kept, tmp_path / "stored")
    verdict = upkeep.verify(FeatureCache(stored / "cache"))
    assert (verdict.intact, verdict.problems) == (20, [])
    evaluate(stored / name, split, cache=stored / "cache", device="cpu", model_metrics=False)
    for now, then in zip(predictions(stored / name, split), predictions(kept / name, split), strict=True):
        assert now == then | {"confidence": pytest.approx(then["confidence"], abs=2e-3)}


def test_a_run_of_an_unknown_version_is_refused(tmp_path):
    (tmp_path / "run.json").write_text('{"format": 99}')
    with pytest.raises(ReelError, match="format version 99"):
        Run.open(tmp_path)


def test_a_manifest_of_format_1_keeps_its_people_subtitles_and_scenes():
    person, line = [0.5, "Anna", "", "sad", [1, 2, 3, 4]], [0, 1, "Hun", "hello"]
    question = ["7", "val", "scene", "who?", "anna", "who", ["she"], ["logic 1"], ["a"]]
    clips = [["a", "a.mp4", [person, [1, "Hun", "", "", None]], [line]], ["b", "b", [], []]]
    stored = {"format": 1, "root": "/data", "sources": {}, "clips": clips, "questions": [question]}
    old = parts._with_records(upgraded_part(stored))
    people = Person(0.5, "Anna", emotion="sad", box=Box(1, 2, 3, 4)), Person(1, "Hun")
    assert old["clips"] == [Clip("a", "a.mp4", people, (Subtitle(*line),)), Clip("b", "b")]
    assert old["questions"] == [Question(*question[:6], ("she",), ("logic 1",), ("a",))]
    del old["format"]
    new = json.loads(parts.encode_part(old))
    assert new["questions"]["answer"] == ["anna"] and parts._with_records(new) == old | {"format": 3}
    del new["questions"]["levels"]  # as a field that a later release adds
    assert parts._with_records(new)["questions"][0].levels == ()
