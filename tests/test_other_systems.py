"""`score`: another system's predictions, by the protocol of `evaluate`."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from openpyxl import Workbook
from text_videos import reelqa
from toy import FAST, make_toy

from reelqa.common.errors import ReelError
from reelqa.train import compare, evaluate, predict, score, train


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, *rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def lines(folder):
    return [json.loads(line) for line in Path(folder, "predictions.jsonl").read_text().splitlines()]


@pytest.fixture
def pets():
    """No videos, no cache, and no ids: each file's rows are numbered from 1."""
    header, animals = ("video", "question", "answer"), ["dog", "dog", "cat", "007"]
    write("data/pets/train.csv", header, *((f"a{n}.mp4", "what is it", "dog") for n in range(6)))
    write("data/pets/val.csv", header, *((f"b{n}.mp4", f"who is {n}", "cat") for n in range(3)))
    write("data/pets/test.csv", header, *((f"c{n}.mp4", f"what is {n}", kind) for n, kind in enumerate(animals)))


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "xlsx"])
def test_a_runs_own_predictions_score_as_the_run_does_without_cache_or_videos(roberta, suffix):
    make_toy(Path("data/toy").resolve(), None, sizes=(12, 4, 12))
    run = train(out="run", settings=FAST | {"language_model": roberta, "width": 8, "epochs": 1, "min_steps": 0})
    own = evaluate(run)
    predict(run, out=f"said.{suffix}", split="test")
    shutil.copytree("data/toy", "bare", ignore=shutil.ignore_patterns("*.mp4"))
    for split in "train", "val", "test":  # the names that this copy knows its videos by are not their ids
        Path(f"bare/{split}.csv").write_text(Path(f"bare/{split}.csv").read_text().replace(",wh", ".mp4,wh"))
    theirs = score(f"said.{suffix}", "toy", "theirs", data="bare", cache="none")
    assert 0 < own["accuracy"] < 100 and not Path("none").exists()
    for name in "accuracy", "interval", "by_type", "baselines":
        assert theirs[name] == own[name]
    assert theirs["calibration_error"] == pytest.approx(own["calibration_error"], abs=1e-4)
    for order in ["run", "theirs"], ["theirs", "run"]:
        comparison = compare(order)
        assert [row.name for row in comparison.rows] == order and comparison.rows[1].difference.mean == 0
        assert "none on any question" in str(comparison)
        assert comparison.disagreements() == [] and "another system's" in str(comparison)
    with pytest.raises(ReelError, match="theirs has scores only for test"):
        compare(["run", "theirs"], "val")


def test_missing_and_empty_predictions_count_as_wrong_and_are_counted(pets):
    write("said.csv", ("ID", "Prediction"), (4, "007"), (1, " DOG. "), (3, ""), (1, "dog"))
    printed = reelqa("score", "said.csv", "--dataset", "pets", "--out", "out")
    metrics = json.loads(Path("out/metrics.json").read_text())
    assert (metrics["accuracy"], metrics["missing_predictions"], metrics["calibration_error"]) == (50, 2, None)
    assert metrics["baselines"]["commonest answer"] == 50
    for text in printed, reelqa("compare", "out"), Path("out/report.html").read_text():
        assert "2 of the 4 questions have no prediction" in text
    assert [(line["prediction"], line["confidence"]) for line in lines("out")[:2]] == [("DOG.", None), (None, None)]


@pytest.mark.parametrize(
    "rows, message",
    [
        ([("id", "answer"), (1, "dog")], "no column is named prediction"),
        ([("id", "prediction"), *((n, "dog") for n in range(4))], r"1 of its 4 ids \(0\) are not among"),
        ([("id", "prediction"), *((n, "dog") for n in range(1, 6))], r"1 of its 5 ids \(5\)"),
        ([("id", "prediction"), *((n, "cat") for n in range(1, 4))], "has the ids of pets's val"),
        ([("id", "prediction", "question"), (1, "cat", "Who is 0?")], "line 2: this is about 'Who is 0"),
        ([("id", "prediction", "video"), (1, "cat", "clips/B0")], "line 2: this is about 'clips/B0'.*c0.mp4"),
        ([("id", "prediction", "split"), (1, "cat", "val")], "no prediction for any test question"),
        ([("id", "prediction"), (1, "dog"), (1, "cat")], "line 3: the id 1 has another prediction in .*line 2"),
        ([("id", "prediction"), ("", "dog")], "line 2: the id is empty"),
        ([("id", "prediction")], "no prediction for any test question"),
    ],
)
def test_what_would_be_scored_against_the_wrong_questions_is_refused(pets, rows, message):
    with pytest.raises(ReelError, match=message):
        score(write("said.csv", *rows), "pets", "out")
    assert not Path("out").exists()


def test_scores_from_before_an_answer_was_mended_are_not_compared(pets):
    score(write("said.csv", ("id", "prediction"), (1, "dog")), "pets", "out")
    Path("data/pets/test.csv").write_text(Path("data/pets/test.csv").read_text().replace("dog", "wolf"))
    with pytest.raises(ReelError, match="out was scored before .*test.csv changed"):
        compare("out")
    score("said.csv", "pets", "out")
    assert compare("out").records()[0].items() >= {"accuracy": 0, "unanswered": 3}.items()


@pytest.mark.parametrize(
    "said",
    [
        {"7_0": "he jumps up", "7_1": "a ball"},
        {"7": {"0": "he jumps up", "1": "a ball"}},
        {"7_0": {"pred": "he jumps up", "answer": "x"}, "7_1": {"prediction": "a ball", "question": "What?"}},
        [{"video": "a/7.mp4", "qid": 0, "pred": "he jumps up"}, {"video": "7.mp4", "qid": 1, "pred": "a ball"}],
    ],
)
def test_one_json_object_by_id_and_a_sets_own_metrics_in_compare(said):
    asked = (7, 0, "CW", "why", "he jumps up"), (7, 1, "DO", "what", "the ball")
    write("data/nextqa/test.csv", ("video", "qid", "type", "question", "answer"), *asked)
    Path("said.json").write_text(json.dumps(said))
    metrics = score("said.json", "nextqa", "out")
    [record] = compare("out").records()
    assert (record["accuracy"], record["bleu1"]) == (50, pytest.approx(80)) and "BLEU-1" in str(compare("out"))
    assert record.get("wups0") == metrics.get("wups0")


def test_rows_of_another_split_are_passed_over_but_not_strays():
    splits = ["train"] * 4 + ["val"] * 4 + ["test"] * 4
    write(
        "data/one/questions.csv",
        ("video", "question", "answer", "split"),
        *((n, "what", n, s) for n, s in enumerate(splits)),
    )
    assert score(write("all.csv", ("id", "prediction"), *enumerate(range(12), 1)), "one", "out")["accuracy"] == 100
    with pytest.raises(ReelError, match=r"ids \(8\) are not among"):
        score(write("from 0.csv", ("id", "prediction"), *((n, n) for n in range(8, 12))), "one", "other")


def test_one_stray_row_does_not_turn_texts_into_positions_and_val_less_a_row_is_not_test():
    header = ("video", "question", "options", "answer")
    write("data/mc/test.csv", header, *((n, "how many", "2|3|4|5", "ABC"[n % 3]) for n in range(40)))
    write("data/mc/val.csv", header, *((n + 40, "how many", "2|3|4|5", "A") for n in range(20)))
    with pytest.raises(ReelError, match="too few rows tell"):
        score(write("a.csv", ("id", "prediction"), (1, 1), *((n + 1, 2 + n % 3) for n in range(1, 40))), "mc", "out")
    with pytest.raises(ReelError, match="has the ids of mc's val"):
        score(write("b.csv", ("id", "prediction"), *((n, "A") for n in range(1, 20))), "mc", "out")


def test_numbers_that_could_count_from_0_or_1_are_refused():
    write("data/mc/test.csv", ("video", "question", "options", "answer"), ("v", "which", "red|green|blue", "red"))
    with pytest.raises(ReelError, match="line 2: the prediction 1 could be a number from 0 or a number from 1"):
        score(write("said.csv", ("id", "prediction"), (1, 1)), "mc", "out")


def test_only_scores_of_the_same_file_are_replaced(pets):
    for answer, accuracy in ("dog", 0), ("cat", 100):
        write("said.csv", ("id", "prediction"), *((n, answer) for n in range(1, 4)))
        assert score("said.csv", "pets", "out", split="val")["accuracy"] == accuracy
    for file, out, split in (shutil.copy("said.csv", "data"), "out", "val"), ("said.csv", "out", "test"):
        with pytest.raises(ReelError, match="not overwritten"):
            score(file, "pets", out, split=split)
    with pytest.raises(ReelError, match="not overwritten"):
        score("said.csv", "pets", "data", split="val")


@pytest.mark.parametrize(
    "said",
    [
        ["Red", "blue", "green", "mauve"],
        ["A", "(c)", "B.", "Z"],
        [0, 2, 1, "no idea"],
        [1, 3, 2, 9],
        ["red", "C. blue", "green", 0],
        ["red", "c", "b", "B. red"],
        ["Answer: A", "The answer is (C).", "**B**\n\nAs the frames show.", "A or B"],
        ["Answer:\nA", "The answer is C, because it is.", "B\nAs, in fact, shown", "The answer is A or B."],
    ],
    ids=str,
)
def test_an_option_is_named_by_its_text_letter_or_number(said):
    asked = [(f"v{n}", "which", "red|green|blue", answer) for n, answer in enumerate(["red", "blue", "red", "red"])]
    write("data/mc/test.csv", ("video", "question", "options", "answer"), *asked * 3)
    metrics = score(write("said.csv", ("id", "prediction"), *enumerate(said * 3, 1)), "mc", "out")
    assert metrics["accuracy"] == 50 and [line["option_index"] for line in lines("out")] == [0, 2, 1, None] * 3
    assert "3 predictions name no option" in str(compare("out"))


def test_counts_are_rounded_and_clipped_and_a_workbooks_cells_are_read():
    rows = "".join(f"g{n}\thow many times\t{answer}\tC{n}\n" for n, answer in enumerate([3, 10, 2, 4]))
    Path("data/tgif").mkdir(parents=True)
    Path("data/tgif/Test_count_question.csv").write_text(f"gif_name\tquestion\tanswer\tvid_id\n{rows}")
    book = Workbook()
    for row in (
        ("id", "prediction", "confidence"),
        ("C0", 3.2, 0.5),
        ("C1", 14, 1),
        ("C3", "Four times.", 1),
        ("C2", "often", 0.25),
    ):
        book.active.append(row)
    book.save("said.xlsx")
    metrics = score("said.xlsx", "tgif-count", "out")
    assert (metrics["accuracy"], metrics["mse"]) == pytest.approx((75, 16))
    assert compare(["out"]).rows[0].score.mean == pytest.approx(16)


def test_hgas_published_predictions_get_its_published_wups(real_data):
    folder = real_data / "annotations/nextqa"
    metrics = score(folder / "hga-val-predictions.json", "nextqa", "out", data=folder, split="val")
    assert metrics["wups0"] == pytest.approx(21.48, abs=0.25)
    assert (metrics["questions"], metrics["missing_predictions"]) == (5343, 92)  # its empty ones
