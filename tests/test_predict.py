"""`predict` on a folder of new videos, and the files that it writes."""

import csv
import datetime
import json
from pathlib import Path

import openpyxl
import pytest
from test_question_files import table
from text_videos import follow_advice, make_set, reelqa, write_videos
from toy import FAST, write_questions

from reelqa.cache import FeatureCache
from reelqa.common.errors import ReelError
from reelqa.infer import predict
from reelqa.train import train

HEADER = ["Clip Name", "Note", "Question ", "Start", "End", "prediction"]
ROWS = [
    ["V1.MP4", "=1+1", "What  is it?", "", "", "old"],
    ["new", "007", "what is it", "0:05", "1:30", ""],
    ["deep/new.mp4", "-5", "@what is it", "5", "90", ""],
]


@pytest.fixture
def run(pets, roberta):
    names = make_set(pets, 9)
    write_questions(
        pets / "questions.csv", [(name, "what is it", f"NYC Thing {n % 3}") for n, name in enumerate(names)]
    )
    reelqa("extract", "--dataset", "pets")
    write_videos(Path("incoming"), ["deep/new.mp4", "v1.mp4", "unasked.mp4"])
    Path("asked.csv").write_text(table([HEADER, *ROWS]))
    return train(settings=FAST | {"language_model": roberta, "epochs": 1, "width": 32}).folder


def test_new_videos_are_extracted_once_and_add_no_data_set(run):
    printed = reelqa("predict", run, "asked.csv", "--videos", "incoming", "--out", "answers.csv")
    assert "1 done, 1 cached" in printed  # one is a training video's copy, and two questions share a span
    header, *rows = csv.reader(Path("answers.csv").read_text("utf-8-sig").splitlines())
    assert header == [
        "Clip Name",
        "Note",
        "Question",
        "Start",
        "End",
        "prediction (earlier)",
        "id",
        "prediction",
        "confidence",
    ]
    assert [row[:6] for row in rows] == [
        ["V1.MP4", "'=1+1", *ROWS[0][2:]],
        ROWS[1],
        [*ROWS[2][:2], "'@what is it", *ROWS[2][3:]],
    ]
    assert all(row[7].startswith("NYC Thing") for row in rows)
    assert "0 done, 2 cached" in reelqa("predict", run, "asked.csv", "--videos", "incoming")
    assert [manifest.name for manifest in FeatureCache().manifests()] == ["pets"]
    write_questions("cached.csv", [("v1", "What is it?", "")])
    [cached], [loose, *_] = predict(run, "cached.csv"), predict(run, "asked.csv", videos="incoming")
    assert (loose["video"], loose["prediction"]) == ("v1", cached["prediction"])
    assert loose["confidence"] == pytest.approx(cached["confidence"], abs=1e-3)


def test_in_a_workbook_text_stays_text_and_numbers_stay_numbers(run):
    book = openpyxl.Workbook()
    book.active.append(["video", "question", "start", "end", "shot on", "share", "formula", "code"])
    book.active.append(
        ["new", "what is it", 5, datetime.time(1, 30), datetime.datetime(2026, 5, 1), 0.5, "=cmd", "007"]
    )
    book.active["G2"].data_type, book.active["D2"].number_format, book.active["F2"].number_format = "s", "h:mm", "0%"
    book.save("asked.xlsx")
    for out in "answers.xlsx", "answers.csv":
        predict(run, "asked.xlsx", out, videos="incoming")
    cells = openpyxl.load_workbook("answers.xlsx").active[2]
    assert [(c.value, c.number_format, c.data_type) for c in cells[:8]] == [
        (c.value, c.number_format, c.data_type) for c in openpyxl.load_workbook("asked.xlsx").active[2]
    ]
    assert isinstance(cells[-1].value, float)
    assert "new,what is it,5,1:30,2026-05-01,50%,'=cmd,007," in Path("answers.csv").read_text()
    Path("odd.jsonl").write_text(json.dumps({"video": "new", "question": "=what\x07", "tags": ["é"], "=x": "#N/A"}))
    predict(run, "odd.jsonl", "odd.xlsx", videos="incoming")
    header, row = openpyxl.load_workbook("odd.xlsx").active.iter_rows(max_col=4)
    assert [c.value for c in row] == ["new", "=what\ufffd", '["é"]', "#N/A"] and {
        c.data_type for c in header + row
    } == {"s"}


def test_missing_and_broken_videos_stop_it_or_go_unanswered(run):
    Path("incoming/bad.mp4").write_text("broken")
    for name, message in ("nowhere", "line 3: incoming has no video 'nowhere'"), ("bad", "failed: bad: not a video"):
        write_questions("asked.csv", [("new", "what is it", ""), (name, "what is it", "")])
        with pytest.raises(ReelError, match=message):
            predict(run, "asked.csv", "answers.xlsx", videos="incoming")
        rows = predict(run, "asked.csv", videos="incoming", skip_missing=True)
        assert [bool(row["prediction"]) for row in rows] == [True, False] and not Path("answers.xlsx").exists()


def test_a_new_span_of_a_cached_video_is_never_answered_from_the_whole(run):
    Path("asked.csv").write_text("video,question,start,end\nv2,what is it,1,2")
    printed = follow_advice(reelqa("predict", run, "asked.csv", status=1))
    assert "1 done" in printed and '"start": "1"' in printed and "v2, 1 s to 2 s" in printed


def test_a_sets_own_videos_under_another_model_leave_its_features_unambiguous(run, pets):
    other = FeatureCache(pets.parent / "other")
    reelqa("extract", "--dataset", "pets", "--clip-model", "another", "--cache", other.path)
    Path("asked.csv").write_text("video,question\nv2,what is it,\n")
    predict(run, "asked.csv", videos=pets, cache=other)
    assert len(other.features("pets")) == 9
    assert "made by `predict --videos`" in reelqa("cache", "gc", "--delete", "--cache", other.path)
    assert not list(other.path.glob("loose/**/*.h5")) and len(other.features("pets")) == 9


def test_a_semicolon_starts_no_formula_and_a_long_id_keeps_its_digits(run):
    Path("asked.jsonl").write_text(json.dumps({"video": "v2", "question": "x;=1+1; -5", "tweet": 1234567890123456789}))
    predict(run, "asked.jsonl", "answers.csv"), predict(run, "asked.jsonl", "answers.xlsx")
    assert "x;'=1+1; -5" in Path("answers.csv").read_text()
    assert openpyxl.load_workbook("answers.xlsx").active["C2"].value == "1234567890123456789"
