"""The user's own set: question files, video names and side files as people save them."""

import csv
import io
import json
import tempfile
import unicodedata
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from test_datasets import write

from reelqa.common.datasets import clip_beside, read_dataset, read_people, read_subtitles
from reelqa.common.datasets.questions import ASKED, as_test, in_lower_case
from reelqa.common.datasets.splits import hold_out
from reelqa.common.datasets.tables import read_rows
from reelqa.common.datasets.videos import VideoNames
from reelqa.common.errors import ReelError
from reelqa.common.records import SPLITS, Box, Clip, Person, Question, Subtitle

HEADER = ["video", "question", "answer"]
HEAD = "video,question,answer\n"
ROWS = [["007", "Who’s in the café, then?", "None"], ["7020", 'Is it "big"; or not?', "NA"], ["b", "How many?", "2"]]
CLIPS = {id: Clip(id, f"{id}.mp4") for id in ("007", "7020", "b")}
CLEAN = [(video, text, answer.lower()) for video, text, answer in ROWS]
seeded = settings(max_examples=60, derandomize=True, deadline=None)


def table(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


def read_questions(path, clips):
    """One file alone, with its answers."""
    rows = read_rows(path, ASKED.without("split"), [])
    return in_lower_case(as_test(path, rows, VideoNames(clips).find))[0]


def read(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return [(q.video, q.text, q.answer) for q in read_questions(path, CLIPS)]


RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
TYPED = [[7, *ROWS[0][1:]], [7020.0, *ROWS[1][1:]], [*ROWS[2][:2], 2.0]]
VARIANTS = {
    **{f"{name}.csv": table([HEADER, *ROWS]).encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "cp1252")},
    "semicolons.CSV": "sep=;\n" + table([HEADER, *ROWS], delimiter=";"),
    "tabs.txt": table([HEADER, *ROWS], delimiter="\t", lineterminator="\r"),
    "headings.csv": table([[" Video ID", "Question_Text", "LABEL"], *ROWS], quoting=csv.QUOTE_ALL),
    "titled.csv": table([["Our video questions, 2nd try"], [], HEADER, ROWS[0], ["", "", ""], HEADER, *ROWS[1:], []]),
    "pandas.csv": table([["", *HEADER], *([n, *row] for n, row in enumerate(TYPED[:2] + ROWS[2:]))]),
    "spaces.csv": table([HEADER, *([f"{v}.MP4 ", q.replace(" ", "  "), f" {a.upper()} "] for v, q, a in ROWS)]),
    "list.json": json.dumps([dict(zip(HEADER, row, strict=True)) for row in TYPED], indent=1).encode("utf-8-sig"),
    "wrapped.json": json.dumps({"tags": ["x"], "data": RECORDS}),
    "lines.jsonl": "\r\n\r\n".join(map(json.dumps, RECORDS)),
    "lines.json": "\r".join(map(json.dumps, RECORDS)),
    "book.xlsx": workbook(Questions=[["Title"], [], [None, *HEADER], *([None, *row] for row in TYPED)]),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_every_variant_gives_the_clean_questions(tmp_path, name):
    assert read(tmp_path / name, VARIANTS[name]) == CLEAN


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("train.csv", HEAD + 'a,"two\nlines",x\na,this, or that,x', "line 4: 4 values under 3 headings"),
        ("train.csv", HEAD + 'a,q,x\na,"open,x\na,q,x', "line 3: .*quotation marks"),
        ("train.csv", HEAD + "\na,q", "line 3: the answer is empty"),
        ("train.csv", HEAD + ",q,x", "line 2: the video is empty"),
        ("train.csv", HEAD + "a,,x", "line 2: the question is empty"),
        ("train.csv", HEAD + f"a,{'q' * 2001},x", "line 2: .*limit is 2,000"),
        ("train.csv", "video,question,outcome\na,q,x", "no column is named answer.*outcome"),
        ("train.csv", "video,question,answer,Answer\na,q,x,y", "two columns"),
        ("train.csv", HEAD, "no questions"),
        ("train.csv", "", "empty"),
        ("questions.csv", "video,question,answer,split\na,q,x,extra", "line 2: the split is 'extra'"),
        ("train.jsonl", json.dumps(RECORDS[0]) + "\n{oops", "line 2: not valid JSON"),
        ("train.json", [RECORDS[0], {"video": "a", "answer": "x"}], "record 2: the question is empty"),
        ("train.json", [RECORDS[0] | {"question": ["x"]}], "record 1: question must be one text"),
        ("train.xlsx", "not a workbook", "not a readable Excel workbook"),
        ("train.xls", "", "save it as .xlsx"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_malformed_files_are_named_with_the_place(tmp_path, name, content, message):
    with pytest.raises(ReelError, match=f"{name}.*{message}"):
        read_dataset("mine", write(tmp_path, {name: content, "a.mp4": ""}))


@pytest.mark.parametrize("text", ["what is×x", "what is→ it", "what isи語П"])
def test_utf8_is_not_taken_for_a_code_page(tmp_path, text):
    assert read(tmp_path / "q.csv", f"{HEAD}b,{text},yes\n") == [("b", text, "yes")]


def test_a_file_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("reelqa.common.datasets.files.MAX_TEXT_FILE_BYTES", 10)
    with pytest.raises(ReelError, match="the limit is 10"):
        read(tmp_path / "q.csv", HEAD)


words = st.text("abAB0 ,;|\t\n\"'=éü’問🙂", min_size=1, max_size=12).filter(str.strip)


@seeded
@given(
    st.lists(st.tuples(words, words), min_size=1, max_size=5),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_what_the_csv_module_writes_is_read_back(rows, separator, encoding):
    with tempfile.TemporaryDirectory() as folder:
        content = table([HEADER, *(["b", *row] for row in rows)], delimiter=separator).encode(encoding)
        expected = [("b", " ".join(text.split()), " ".join(answer.lower().split())) for text, answer in rows]
        assert read(Path(folder, "q.csv"), content) == expected


@seeded
@given(st.sampled_from(sorted(VARIANTS)), st.integers(0, 200), st.integers(0, 5), st.binary(max_size=3))
def test_a_damaged_file_is_read_or_refused_by_name(name, at, cut, junk):
    content = VARIANTS[name] if isinstance(VARIANTS[name], bytes) else VARIANTS[name].encode()
    with tempfile.TemporaryDirectory() as folder:
        try:
            assert read(Path(folder, name), content[:at] + junk + content[at + cut :])
        except ReelError as error:
            assert name in str(error)


def about(videos):
    return [Question(f"{video}{n}", "train", video, "q", "a") for video in videos for n in range(2)]


@seeded
@given(st.sets(st.text("abc/", min_size=1, max_size=5), min_size=3, max_size=40))
def test_made_splits_are_by_video_never_empty_and_blind_to_order(videos):
    questions, _ = hold_out(about(sorted(videos)), ("val", "test"))
    assert {q.split for q in questions} == set(SPLITS)
    assert len({(q.video, q.split) for q in questions}) == len(videos)
    assert set(hold_out(about(sorted(videos, reverse=True)), ("val", "test"))[0]) == set(questions)


def test_a_video_keeps_its_split_when_the_set_grows_or_moves():
    before = [q.split for q in hold_out(about(f"v{n}" for n in range(100)), ("val", "test"))[0]]
    after = [q.split for q in hold_out(about(f"moved/v{n}" for n in range(1000)), ("val", "test"))[0]]
    assert before == after[:200]
    assert [after.count(split) for split in SPLITS] == pytest.approx([1600, 200, 200], abs=50)


def splits_of(root):
    return {q.video: q.split for q in read_dataset("mine", root).questions}


def test_splits_come_from_file_names_folders_a_column_or_sheets(tmp_path):
    expected = {"a": "train", "b": "val", "c": "test"}
    a, b, c = (f"{HEAD}{video},q,x" for video in "abc")
    named = {"qa/My_Train.csv": a, "qa/validation.tsv": b, "qaTest.csv": "video,question\nc,q", "train_vocab.json": {}}
    assert splits_of(write(tmp_path / "1", named)) == expected
    assert splits_of(write(tmp_path / "2", {"train/qa.csv": a, "dev/qa.csv": b, "test/qa.csv": c})) == expected
    column = "video,question,answer,Split\na,q,x,Train\nb,q,x,dev\nc,q,x,test"
    assert splits_of(write(tmp_path / "3", {"all.csv": column})) == expected
    (tmp_path / "3/all.csv").unlink()
    (tmp_path / "3/all.xlsx").write_bytes(workbook(**{s: [HEADER, [v, "q", "x"]] for v, s in expected.items()}))
    assert splits_of(tmp_path / "3") == expected


@pytest.mark.parametrize("name", ["train.csv", "Latest labels.csv"])
def test_a_single_file_is_split_three_ways(tmp_path, name):
    assert sorted(splits_of(write(tmp_path, {name: HEAD + "a,q,x\nb,q,x\nc,q,x"})).values()) == sorted(SPLITS)


def test_two_files_for_one_split_are_not_guessed_between(tmp_path):
    with pytest.raises(ReelError, match="train.csv, train.json could each be"):
        read_dataset("mine", write(tmp_path, {"train.csv": HEAD + "a,q,x", "train.json": RECORDS}))


def test_other_files_do_not_stop_the_reading_and_a_likely_split_is_named(tmp_path):
    others = {"settings.json": "{oops", "questions.csv": "video,question\na,q", "my_val.csv": "video,text\na,q"}
    dataset = read_dataset("mine", write(tmp_path, others | {"train.csv": HEAD + "a,q,x"}))
    assert dataset.sources == ["train.csv"]
    assert "my_val.csv: no column is named question" in dataset.notes[0]


def test_a_table_for_another_task_does_not_stop_the_questions_beside_it(tmp_path):
    files = {"questions.csv": HEAD + "a,q,x", "survey.csv": "video,question,distractor1,distractor2\na,q,x,y"}
    dataset = read_dataset("mine", write(tmp_path, files))
    assert dataset.sources == ["questions.csv"] and "survey.csv" in dataset.notes[0]


@pytest.mark.parametrize(
    "name, rows, cause",
    [
        ("training_data.csv", "video,question,answer,split\na,q,x,train\nb,q,x,test", "line 3: the split is 'test'"),
        ("questions.csv", HEAD + 'a,"what is it,x\nb,how long,y\nc,is it 5",z', "line 2: a quotation takes in"),
    ],
)
def test_rows_are_neither_moved_to_another_split_nor_swallowed(tmp_path, name, rows, cause):
    with pytest.raises(ReelError, match=cause):
        read_dataset("mine", write(tmp_path, {name: rows}))


def test_ids_are_made_unique(tmp_path):
    write(tmp_path, {"q.csv": "video,question,qid\na,q,0\nb,q,0"})
    assert [q.id for q in read_questions(tmp_path / "q.csv", {})] == ["a_0", "b_0"]


CAFE = unicodedata.normalize("NFD", "café 1")
VIDEOS = ["A.MP4", f"x/{CAFE}.mov", "x/-a:b.gif", "x/1.mp4", "y/1.mp4", "two.mp4", "two.gif", "v1.2.webm", "f/0.JPG"]
LITTER = ["._A.MP4", "__MACOSX/x/z.mp4", "cover.jpg", "x/thumb.png", "A/0.jpg", "A.info.json", "notes.txt"]


@pytest.fixture
def videos(tmp_path):
    return write(tmp_path, dict.fromkeys(VIDEOS + LITTER, ""))


def test_without_questions_every_video_is_a_clip(videos):
    (videos / "x/loop").symlink_to(videos)
    dataset = read_dataset("mine", videos)
    assert set(dataset.clips) == {"A", "x/café 1", "x/-a:b", "x/1", "y/1", "two.mp4", "two.gif", "v1.2", "f"}
    assert all((videos / clip.path).exists() for clip in dataset.clips.values())


def test_how_a_question_may_name_a_video(videos):
    names = {
        **dict.fromkeys(["A", "a.mp4", "./A.MP4", "C:\\clips\\A.MP4"], "A"),
        **dict.fromkeys(["café 1", f"{CAFE}.mov"], "x/café 1"),
        **{"-a:b": "x/-a:b", "y\\1.mp4": "y/1", "two.gif": "two.gif", "v1.2": "v1.2", "f/": "f"},
        **{"z/1.mp4": "z/1.mp4", "nowhere": "nowhere"},
    }
    write(videos, {"test.csv": table([HEADER[:2], *([name, "q"] for name in names)])})
    dataset = read_dataset("mine", videos)
    assert [q.video for q in dataset.questions] == list(names.values())
    assert dataset.missing_videos() == ["nowhere", "z/1.mp4"]
    for name in VIDEOS:
        (videos / name).unlink()
    (videos / "A/0.jpg").unlink()
    assert read_dataset("mine", videos, dataset.clips) == dataset


@pytest.mark.parametrize("name", ["1", "1.mp4", "two"])
def test_an_ambiguous_name_is_refused(videos, name):
    with pytest.raises(ReelError, match="line 2: .* could be .*whole path"):
        read_dataset("mine", write(videos, {"test.csv": f"{HEAD}{name},q,x"}))


def test_a_video_moved_away_is_not_taken_for_its_namesake(tmp_path):
    write(tmp_path, {"a.mp4": "", "x/a.mp4": "", "test.csv": HEAD + "a.mp4,q,x\nx/a,q,x"})
    first = read_dataset("mine", tmp_path)
    (tmp_path / "a.mp4").unlink()
    assert read_dataset("mine", tmp_path, first.clips) == first


SRT = "1\n00:00:03,000 --> 00:00:04,000\nMeet at 10:30,\nplease.\n\n2\n00:00:01,000 --> 00:00:02,500\n"
SRT += "- ANNA: <i>Tea & cake?</i>\n- Hun: Yes.\n"
VTT = "WEBVTT\n\nfirst\n00:01.000 --> 00:02.500 line:0\n<v.loud ANNA>Tea &amp; cake?</v> <v Hun>Yes.\n\nNOTE unsaid\n\n"
VTT += "second\n00:03.000 --> 00:04.000\nMeet at <00:03.500><c>10:30,</c> please.\n"
SAID = (
    Subtitle(1, 2.5, "ANNA", "Tea & cake?"),
    Subtitle(1, 2.5, "Hun", "Yes."),
    Subtitle(3, 4, "", "Meet at 10:30, please."),
)
PEOPLE = "Time;name;behaviour;emotion;x1;y1;x2;y2\n1,5;Hun;;;;;;\n0;Anna;Walk;Fear;-1;2;30,5;40\n"
SEEN = (Person(0, "Anna", "walk", "fear", Box(-1, 2, 30.5, 40)), Person(1.5, "Hun"))


@pytest.mark.parametrize(
    ("name", "text"), [("a.SRT", SRT), ("a.en.vtt", VTT), ("a.mp4.srt", SRT.replace("\n", "\r\n"))]
)
def test_side_files_are_found_beside_the_video(tmp_path, name, text):
    write(tmp_path, {"a.mp4": "", "ab.mp4": "", name: text, "a.people.csv": PEOPLE})
    dataset = read_dataset("mine", tmp_path)
    assert dataset.clips == {"a": Clip("a", "a.mp4", SEEN, SAID), "ab": Clip("ab", "ab.mp4")}
    assert set(dataset.sources) == {name, "a.people.csv"}
    assert clip_beside(tmp_path / "a.mp4") == dataset.clips["a"]


@pytest.mark.parametrize(
    ("reader", "text", "message"),
    [
        (read_subtitles, "just words", "not SRT or WebVTT"),
        (read_subtitles, SRT.replace("00:00:01,000", "1"), "times"),
        (read_people, "time,name\nsoon,Anna", "line 2: time must be a number"),
        (read_people, "time,x,y,w,h\n0,1,1,5,5", "left, top, right and bottom"),
        (read_people, "time,left,top,right,bottom\n0,1,1,nan,", "line 2: right must be a number"),
        (read_people, "time,left,top,right,bottom\n0,50,50,10,10", "not its width and height"),
    ],
)
def test_bad_side_files_are_refused(tmp_path, reader, text, message):
    with pytest.raises(ReelError, match=message):
        reader(write(tmp_path, {"side": text}) / "side")
