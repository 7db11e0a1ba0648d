"""Options, several answers and spans in question files, as people and spreadsheets save them."""

import datetime
import json
import tempfile
from collections import Counter
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from test_datasets import SCENE, drama_files, write
from test_question_files import read_questions, seeded, table, workbook

from reelqa.common.datasets import check_dataset, read_dataset
from reelqa.common.errors import ReelError
from reelqa.common.records import Span

OPTIONS = [["He sits, then eats", "It's gone", "None"], ["2", "Café", 'a "big" one'], ["x", "y", "z"]]
RIGHT = [0, 1, 2]


def saved(folder, form, header, rows):
    header, rows = ["video", "question", *header], [["a", "why", *row] for row in rows]
    path = folder / f"mine.{form}"
    if form == "jsonl":
        path.write_text("\n".join(json.dumps(dict(zip(header, row, strict=True))) for row in rows))
        return path
    rows = [[str(cell) if isinstance(cell, list) else cell for cell in row] for row in rows]  # as pandas writes a list
    separator = {"csv": ",", "txt": ";"}.get(form)
    content = table([header, *rows], delimiter=separator).encode() if separator else workbook(Q=[header, *rows])
    path.write_bytes(content)
    return path


def read(folder, form, header, rows):
    return read_questions(saved(folder, form, header, rows), {})


HEADINGS = [
    "a0 a1 a2",
    "a1 a2 a3",
    "A B C",
    "option_1 option_2 option_3",
    "OptionA OptionB OptionC",
    "choice0 choice1 choice2",
]
ANSWERS = {
    "text": lambda options, right: options[right].upper() + ".",
    "letter": lambda options, right: "ABC"[right],
    "bracketed": lambda options, right: f"({'abc'[right]})",
    "both": lambda options, right: f"{'ABC'[right]}. {options[right]}",
    "from 0": lambda options, right: right,
    "as pandas' floats": lambda options, right: f"{right}.0",
}


@pytest.mark.parametrize("form", ["csv", "txt", "jsonl", "xlsx"])
def test_options_and_answers_in_every_spelling_are_the_same_questions(tmp_path, form):
    layouts = [(headings.split(), lambda options: options) for headings in HEADINGS]
    layouts += [(["options"], lambda options: [options]), (["Choices"], lambda options: [" | ".join(options)])]
    layouts += [(["options"], lambda options: [[f"{a}. {b}" for a, b in zip("ABC", options, strict=True)]])]
    layouts += [(["C", "A", "B"], lambda options: [options[2], *options[:2]])]
    for headings, cells in layouts:
        ways = ANSWERS if headings[0][-1] == "0" else ANSWERS | {"from 1": lambda options, right: right + 1}
        for way, written in ways.items():
            rows = [[*cells(options), written(options, right)] for options, right in zip(OPTIONS, RIGHT, strict=True)]
            found = [(list(q.options), q.answer) for q in read(tmp_path, form, [*headings, "answer"], rows)]
            assert found == [(options, options[right]) for options, right in zip(OPTIONS, RIGHT, strict=True)], way


@pytest.mark.parametrize(
    "header, row",
    [
        ("answer1 answer2 answer3 correct", ["x", "y", "z", "B"]),
        ("a0 a1 a2 label correct", ["x", "y", "z", 1, 0]),
        ("A B C ans solution", ["x", "y", "z", "B", "since it is"]),
        ("answers correct_idx", [["x", "y", "z"], "y"]),
        ("options label", ["['x' 'y' 'z']", "b"]),
        ("options answer", [json.dumps({"B": "y", "A": "x", "C": "z"}), "B"]),
        ("a1 a2 a3 a4 answer", ["x", "y", "z", "", "a2"]),
        ("a0 a1 a2 answer", ["x", "y", "z", 1]),
        ("ans0 ans1 ans2 correct_ans", ["x", "y", "z", 1]),
        ("A B C correct_option response", ["x", "y", "z", "B", "C"]),
        ("options answer", [json.dumps({"option1": "x", "option2": "y", "option3": "z", "option4": None}), "y"]),
    ],
)
def test_other_layouts_of_one_question(tmp_path, header, row):
    [question] = read(tmp_path, "csv", header.split(), [row])
    assert (question.options, question.answers) == (("x", "y", "z"), ("y",))


def test_numbers_that_are_the_options_own_text_are_not_taken_for_indices(tmp_path):
    rows = [[1, 2, 3, 2], [2, 4, 6, 6], [3, 1, 0, 0]]
    assert [q.answer for q in read(tmp_path, "xlsx", ["A", "B", "C", "answer"], rows)] == ["2", "6", "0"]
    rows = [[2, 3, 4, 5, 2 + number % 3] for number in range(60)]  # as indices from 1, some would be 1
    assert [q.answer for q in read(tmp_path, "csv", [*"ABCD", "answer"], rows)] == ["2", "3", "4"] * 20


@pytest.mark.parametrize("offers, cells", [("answer1,answer2", "x,y"), ("answers", "x|y")])
def test_columns_that_are_options_in_train_are_options_in_a_test_file_without_answers(tmp_path, offers, cells):
    files = {
        "train.csv": f"video,question,{offers},correct\na,q,{cells},B",
        "test.csv": f"video,question,{offers}\nb,q,{cells}",
    }
    found = [(q.options, q.answers) for q in read_dataset("mine", write(tmp_path, files)).questions]
    assert found == [(("x", "y"), ("y",)), (("x", "y"), ())]


@pytest.mark.parametrize("header", ["answers notes", "answer answer_x"])
def test_columns_that_only_look_like_options(tmp_path, header):
    assert [(q.form, q.answer) for q in read(tmp_path, "csv", header.split(), [["[laughs]", 17]])] == [
        ("open", "[laughs]")
    ]


def test_a_later_file_counts_as_an_earlier_one_does(tmp_path):
    head = "video,question,option 1,option 2,option 3,answer\n"
    files = {"train.csv": head + "a,q,x,y,z,3\nb,q,x,y,z,1", "val.csv": head + "c,q,x,y,z,2\nd,open,,,,2"}
    dataset = read_dataset("mine", write(tmp_path, files))
    assert [(q.answer, q.form) for q in dataset.split("val")] == [("y", "options"), ("2", "open")]
    assert "The first has 'x', 'y', 'z'; right is 'z'." in check_dataset(dataset)


@pytest.mark.parametrize("form", ["csv", "jsonl", "xlsx"])
@pytest.mark.parametrize(
    "header, row",
    [
        ("answer answer2 answer3 answer4", ["Cat", "NA", "kitten", "cat."]),
        ("answer_2 answer_1", ["kitten", "cat"]),
        ("answer", [["cat", "kitten"]]),
        ("answers", ["cat; Kitten"]),
        ("other_answers answer", [["kitten"], "cat"]),
    ],
)
def test_several_answers(tmp_path, form, header, row):
    [question] = read(tmp_path, form, header.split(), [row])
    assert question.answers == ("cat", "kitten") and question.accepts("Kitten.") and not question.accepts("dog")


def test_one_answer_keeps_its_brackets_and_semicolons(tmp_path):
    answers = ["[laughs]", "one; two", "a|b", "[10-20]", "[1,000]"]
    assert [q.answer for q in read(tmp_path, "csv", ["answer"], [[answer] for answer in answers])] == answers


SPANS = [Span(5, 90), Span(90.5, 1530), None, Span(0, 12), Span(75)]
TIMES = {
    "seconds": [[5, 90], [90.5, 1530], ["", ""], ["", 12], [75, ""]],
    "decimal commas": [["5,0", "90 s"], ["90,500", "1530"], [0, ""], ["0", "12"], ["75", ""]],
    "m:ss": [["0:05", "1:30"], ["1:30.5", "25:30"], ["", ""], ["00:00", "00:12"], ["1:15", ""]],
    "h:mm:ss": [
        ["0:00:05", "00:01:30"],
        ["00:01:30,500", "0:25:30"],
        ["", ""],
        ["0:00:00", "0:00:12"],
        ["0:01:15", ""],
    ],
    "Excel's CSV": [["0:05", "1:30"], ["01:30.5", "25:30:00"], ["", ""], ["0:00", "0:12"], ["1:15", ""]],
    "a 12-hour clock": [
        ["12:05 AM", "1:30 AM"],
        ["1:30.5", "25:30"],
        ["", ""],
        ["12:00 AM", "12:12 AM"],
        ["1:15 AM", ""],
    ],
}


@pytest.mark.parametrize("form", ["csv", "txt", "jsonl", "xlsx"])
@pytest.mark.parametrize("times", TIMES)
def test_spans_in_every_spelling(tmp_path, form, times):
    assert [q.span for q in read(tmp_path, form, ["Start (s)", "end_time"], TIMES[times])] == SPANS


def typed(folder, rows):
    """Each cell is a value and a format, as Excel holds what was typed."""
    book = openpyxl.Workbook()
    book.active.append(["video", "question", "start", "end"])
    for number, cells in enumerate(rows, 2):
        book.active.append(["a", "why", *(value for value, _ in cells)])
        for column, (_, code) in enumerate(cells, 3):
            book.active.cell(number, column).number_format = code
    book.save(folder / "mine.xlsx")
    return [question.span for question in read_questions(folder / "mine.xlsx", {})]


def test_times_that_excel_has_typed_are_what_was_typed(tmp_path):
    time, length = datetime.time, datetime.timedelta
    rows = [
        [(time(0, 5), "h:mm"), (time(1, 30), "h:mm")],  # 0:05 and 1:30
        [(time(0, 1, 30, 500_000), "mm:ss.0"), (length(hours=25, minutes=30), "[h]:mm:ss")],  # 1:30.5 and 25:30
        [(time(0, 59, 58), "h:mm:ss"), (time(1, 2), "h:mm:ss")],  # 0:59:58 and 1:02:00
        [(1234.5, "#,##0"), (length(minutes=75), "[mm]:ss")],
    ]
    assert typed(tmp_path, rows) == [Span(5, 90), Span(90.5, 1530), Span(3598, 3720), Span(1234.5, 4500)]


@pytest.mark.parametrize(
    "cell, message",
    [
        ((datetime.time(1, 30), "hh:mm:ss AM/PM"), "row 2: the time 1:30:00 could be 5400 seconds, or 90"),
        ((datetime.time(1, 30), "mm:ss"), "cell D2: it holds 1 hours"),
        ((datetime.datetime(2026, 5, 1), "d-mmm"), "cell D2: Excel holds this as a date"),
    ],
)
def test_times_that_a_spreadsheet_has_made_ambiguous_are_named(tmp_path, cell, message):
    with pytest.raises(ReelError, match=f"mine.xlsx.*{message}"):
        typed(tmp_path, [[(0, "General"), cell]])


@pytest.mark.parametrize("form, place", [("csv", "line 3"), ("jsonl", "line 2"), ("xlsx", "row 3")])
@pytest.mark.parametrize(
    "header, good, bad, message",
    [
        ("A B C answer", "x y z A", "x y z w", "'w', read as a letter .* is none of its 3 options"),
        ("A B C answer", "x y z x", "x y z dog", "'dog' is none of its 3 options"),
        ("A B C answer", "x y z 0", "x y z 3", "'3', read as a number from 0 .* none"),
        ("a0 a1 a2 answer", "x y z 1", "x y z 3", "'3', read as a number from 0 .* none"),
        ("A B C answer", "x y z A", "x y z 2", "could be a number from 0, for 'z', or a number from 1, for 'y'"),
        ("A B C answer", "1 2 3 3", "3 1 2 2", "could be a number from 1, for '1', or the option's own text"),
        ("A B C answer", "x y z A", "x y z B.~z", "label and text mean different options"),
        ("A B C answer", "2 3 4 3", "2 3 4 1", "'1' is none of its 3 options"),
        ("A B C answer", "x y z A", "x _ z A", "number 2 is empty"),
        ("options answer", "x|y x", "x,y x", "'x,y' is the only option"),
        ("options answer", "x|y x", "['x','y x", "not a whole list"),
        ("answer answer2", "x y", "_ _", "the answer is empty"),
        ("answer start end", "x 1 2", "x 2 2", "must end after it starts"),
        ("answer start end", "x 1 2", "x -1 2", "start must be seconds"),
        ("answer start end", "x 1 2", "x 1 1:75", "end must be seconds"),
        ("answer start end", "x 1 2", "x 1 nan", "end must be seconds"),
        ("answer start end", "x 1 2", "x 1,020 1,050", "could be 1020 or a fraction"),
        ("answer start end", "x 1 2", "x 00:05:00 01:30:00", "could be 300 seconds, or 5"),
        ("answer start end", "x 00:00:20.50 _", "x 00:00:00 00:10:00", "could be 600 seconds, or 10"),
        ("answer start(milliseconds) end_msec", "x _ _", "x 3 90", "not read as a span"),
        ("answer start end", "x 0 0.5", "x 0.003472 0.0625", "fraction of a day"),
        ("answer start", "x _", "x 3", "start are not read as a span"),
        ("answer start_frame end_frame", "x _ _", "x 3 90", "start_frame, end_frame are not read as a span"),
        ("answer start_ms end_ms", "x _ _", "x 3 90", "not read as a span"),
        ("answer distractor1", "x _", "x y", "only wrong options"),
        ("answer answers", "x _", "x y|z", "could be options or further right answers"),
        ("answer1 answer2 correct", "x y A", "x y _", "the answer is empty"),
        ("answer option1 option3", "x _ _", "x x y", "not one row of options"),
    ],
)
def test_a_malformed_row_is_named(tmp_path, form, place, header, good, bad, message):
    saved(
        tmp_path,
        form,
        header.split(),
        [[cell.strip("_").replace("~", " ") for cell in row.split()] for row in (good, bad)],
    )
    with pytest.raises(ReelError, match=f"mine.{form}.*{place}: .*{message}"):
        read_dataset("mine", tmp_path)


@pytest.mark.parametrize("mark", ["Key", "answer_id", "correct_answers", "gt_idx", "answer0"])
def test_numbered_answers_are_not_all_taken_as_right_beside_what_may_mark_one(tmp_path, mark):
    saved(tmp_path, "csv", ["answer1", "answer2", mark], [["x", "y", 2]])
    with pytest.raises(ReelError, match="mine.csv.*could be options or further right answers"):
        read_dataset("mine", tmp_path)


texts = st.text("abXY ,;|'\"[]\\é", min_size=2, max_size=8).map(lambda text: " ".join(f"so {text}".split()))


@seeded
@given(st.lists(texts, min_size=2, max_size=6), st.sampled_from([repr, json.dumps]), st.randoms())
def test_any_written_list_is_read_back(options, writer, chance):
    right = chance.randrange(len(options))
    with tempfile.TemporaryDirectory() as folder:
        [question] = read(Path(folder), "csv", ["options", "answer"], [[writer(options), "ABCDEF"[right]]])
    assert (list(question.options), question.answer) == (options, options[right])


def test_tgifs_tasks_share_a_folder(tmp_path):
    options = "gif_name\tquestion\ta1\ta2\ta3\ta4\ta5\tanswer\tvid_id\tkey\r\ng\tWhat ?\tv\tw\tx\ty\tz\t{}\tQ1\t7\r\n"
    counts = "gif_name\tquestion\tanswer\tvid_id\tkey\ng\tHow often ?\t0\tC1\t7\ng\tHow often ?\t{}\tC2\t7"
    files = {"Test_action_question.csv": options.format(1), "Test_transition_question.csv": options.format(4)}
    write(tmp_path, files | {"Test_count_question.csv": counts.format(10), "gifs/g.gif": ""})
    tasks = [read_dataset(f"tgif-{task}", tmp_path).questions for task in ("action", "transition", "count")]
    assert [[(q.answer, q.form) for q in questions] for questions in tasks] == [
        [("w", "options")],
        [("z", "options")],
        [("1", "count"), ("10", "count")],
    ]
    with pytest.raises(ReelError, match="line 3: the answer must be a count"):
        read_dataset("tgif-count", write(tmp_path, {"Test_count_question.csv": counts.format(11)}))


def test_nextqas_two_forms_share_a_folder_and_their_files_names(tmp_path):
    choices = "video,question,answer,qid,type,a0,a1,a2,a3,a4\n1,how many,2,0,DC,3,2,1,5,4"
    write(tmp_path, {"val.csv": "video,question,answer,qid,type\n1,why,for fun,0,CW", "mc/val.csv": choices})
    [[open_ended], [choice]] = (read_dataset(name, tmp_path).questions for name in ("nextqa", "nextqa-mc"))
    assert (open_ended.answer, choice.answer, choice.levels) == ("for fun", "1", ("descriptive",))
    with pytest.raises(ReelError, match="val.csv: this is multiple-choice NExT-QA, nextqa-mc"):
        read_dataset("nextqa", tmp_path / "mc")


def test_dramaqa_with_its_options(tmp_path):
    shot, scene, test = read_dataset("dramaqa-mc", write(tmp_path, drama_files(False))).questions
    assert (shot.options, shot.answer, test.answer) == (("No.", "Anna left."), "Anna left.", None)
    assert scene.shots == (f"{SCENE}_0078", f"{SCENE}_0080") and test.options


@pytest.mark.parametrize(
    "name, folder, count",
    [
        ("tgif-action", "tgif-other", 2274),
        ("tgif-transition", "tgif-other", 6232),
        ("tgif-count", "tgif-other", 3554),
        ("nextqa-mc", "nextqa-mc", 4996),
    ],
)
def test_real_files_give_the_published_counts(real_data, name, folder, count):
    questions = read_dataset(name, real_data / "annotations" / folder).questions
    assert len({question.id for question in questions}) == count
    assert all(len(q.options) == 5 and q.answer in q.options for q in questions) or name == "tgif-count"
    if name == "nextqa-mc":
        assert Counter(q.levels[0] for q in questions) == {"causal": 2607, "temporal": 1612, "descriptive": 777}
