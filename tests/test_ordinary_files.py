"""Files as spreadsheets, subtitle tools and other locales write them, and columns that are not read."""

import datetime
import os
import time
import tracemalloc
import unicodedata

import openpyxl
import pysubs2
import pytest
from test_datasets import SCENE, drama_files, write
from test_question_files import HEAD, HEADER, SAID, SRT, read, read_questions, workbook

from reelqa.common.datasets import check_dataset, clip_beside, read_dataset, read_people, read_subtitles
from reelqa.common.datasets.questions import read_to_answer
from reelqa.common.errors import ReelError
from reelqa.common.records import Box, Subtitle, is_correct

TEXTS = {
    "cp1251": "Какого цвета машина у дома?",
    "koi8-r": "Какого цвета машина у дома?",
    "gbk": "这个男人在厨房里做什么?",
    "big5": "這個男人在廚房裡做什麼?",
    "cp949": "남자가 부엌에서 무엇을 하고 있나요?",
    "cp932": "男の人は台所で何をしていますか?",
    "cp1250": "Co dělá muž v kuchyni před večeří?",
    "cp1253": "Τι κάνει ο άνδρας στην κουζίνα",
    "cp1254": "Köpeğin ağzında taşıdığı şey nedir?",
    "cp1256": "ماذا يفعل الرجل في المطبخ",
}


@pytest.mark.parametrize("encoding", TEXTS)
def test_code_pages_in_tables_and_subtitles(tmp_path, encoding):
    text = TEXTS[encoding]
    assert read(tmp_path / "q.csv", f"{HEAD}b,{text},x\n".encode(encoding)) == [("b", text, "x")]
    (tmp_path / "b.srt").write_bytes(f"1\n00:00:01,000 --> 00:00:02,000\n{text}\n".encode(encoding))
    assert read_subtitles(tmp_path / "b.srt") == (Subtitle(1, 2, "", text),)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_one_accent_or_sign_in_english(tmp_path, encoding):
    for word in ("café", "£5", "5€", "30°", "½", "3×4", "it’s", "piñata", "müller", "søren", "são paulo", "“big”"):
        content = f"{HEAD}b,what is on the table?,{word}\n".encode(encoding)
        assert read(tmp_path / "q.csv", content)[0][2] == word


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
def test_an_accent_late_in_a_large_file(tmp_path, encoding):
    content = HEAD + f"b,{'what is the man doing in the kitchen ' * 20},cooking\n" * 2000 + "b,where is he?,café"
    assert read(tmp_path / "q.csv", content.encode(encoding))[-1][2] == "café"


def test_both_spellings_of_an_accent_are_one(tmp_path):
    row = "a,Où est le café?,Café,Lieu-é\n"
    write(tmp_path, {"q.csv": "video,question,answer,type\n" + row + unicodedata.normalize("NFD", row)})
    assert {question[3:6] for question in read_questions(tmp_path / "q.csv", {})} == {
        ("Où est le café?", "café", "lieu-é")
    }
    assert is_correct("cafe\u0301", "Caf\u00e9.")


def sheet_with(path, header, row, formats):
    book = openpyxl.Workbook()
    book.active.append(header)
    book.active.append(row)
    for cell, code in formats.items():
        book.active[cell].number_format = code
    book.save(path)
    return path


@pytest.mark.parametrize(
    ("value", "code", "shown"),
    [
        (0.5, "0%", "50%"),
        (0.0725, "0.0%", "7.3%"),
        (5, '"$"#,##0', "$5"),
        (1234.5, '"$"#,##0.00_);[Red]("$"#,##0.00)', "$1,234.50"),
        (5, '#,##0\\ "€"', "5 €"),
        (7, "000", "007"),
        (2.5, "0", "3"),
        (-1.5, "0.00", "-1.50"),
        (0.1 + 0.2, "General", "0.3"),
        (True, "General", "true"),
        ("1/2", "d-mmm", "1/2"),
    ],
)
def test_a_cell_is_what_it_shows(tmp_path, value, code, shown):
    path = sheet_with(tmp_path / "q.xlsx", HEADER, [7000, "q", value], {"A2": "#,##0", "C2": code})
    assert [(q.video, q.answer) for q in read_questions(path, {})] == [("7000", shown)]


@pytest.mark.parametrize(
    ("value", "code"),
    [
        (datetime.datetime(2026, 1, 2), "d-mmm"),
        (datetime.time(10, 30), "h:mm"),
        (0.5, "# ?/?"),
        (-5, "0;(0)"),
        ("#N/A", "General"),
    ],
)
def test_a_cell_that_is_not_as_typed_is_named_if_its_column_is_read(tmp_path, value, code):
    sheet_with(tmp_path / "typed.xlsx", HEADER, ["a", "q", value], {"C2": code})
    with pytest.raises(ReelError, match="typed.xlsx, sheet Sheet, cell C2: "):
        read_dataset("mine", tmp_path)
    sheet_with(tmp_path / "typed.xlsx", [*HEADER, "checked"], ["a", "q", "x", value], {"D2": code})
    assert read_dataset("mine", tmp_path).questions[0].answer == "x"


def test_a_workbooks_measurements_keep_their_value(tmp_path):
    header = ["time", "left", "top", "right", "bottom"]
    path = sheet_with(tmp_path / "a.xlsx", header, [2, 1.125, 2, 1330, 40], {"B2": "0", "D2": "#,##0"})
    assert read_people(path)[0].box == Box(1.125, 2, 1330, 40)


def test_a_format_in_the_far_corner_costs_nothing(tmp_path):
    path = sheet_with(tmp_path / "q.xlsx", HEADER, ["a", "q", "x"], {"XFD1048576": "0"})
    start = time.process_time()
    assert len(read_questions(path, {})) == 1
    assert time.process_time() - start < 3


def test_an_empty_cell_in_the_last_column_of_every_row_takes_no_memory(tmp_path):
    book = openpyxl.Workbook()
    for number, row in enumerate([HEADER, *[["a", "q", "x"]] * 500], 1):
        book.active.append(row)
        book.active.cell(number, 16384).number_format = "0"
    book.save(tmp_path / "q.xlsx")
    tracemalloc.start()
    try:
        assert len(read_questions(tmp_path / "q.xlsx", {})) == 500
        assert tracemalloc.get_traced_memory()[1] < 16 * 2**20  # the cells in between would take 64 MiB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ("0,5;1.040;12;1.330;350", (0.5, 1040, 1330)),
        ("0.5;1,040;12;1,330;350", (0.5, 1040, 1330)),
        ("0;1.040,5;12;1.330;350", (0, 1040.5, 1330)),
        ("0.5;1.040;12;1.330;350", (0.5, 1.04, 1.33)),
        ("1,500;10;12;20;350", (1.5, 10, 20)),
        ("0;1.040;12;1.330;350", "left is 1.040"),
        ("0;1,040;12;1,330;350", "left is 1,040"),
        ("1.330;10,5;12;20;350", "time is 1.330"),
    ],
)
def test_thousands_in_a_people_file(tmp_path, row, expected):
    path = write(tmp_path, {"a.people.csv": f"time;left;top;right;bottom\n{row}"}) / "a.people.csv"
    if isinstance(expected, str):
        with pytest.raises(ReelError, match=f"line 2: {expected}, which could be"):
            read_people(path)
    else:
        (person,) = read_people(path)
        assert (person.time, person.box.left, person.box.right) == expected


def said(tmp_path, text):
    return [subtitle.text for subtitle in read_subtitles(write(tmp_path, {"a.srt": text}) / "a.srt")]


def test_automatic_captions_give_each_word_once(tmp_path):
    cues = [
        "00:00:00.160 --> 00:00:02.000 align:start\n \ngood<00:00:00.560><c> morning</c><00:00:01.000><c> all</c>",
        "00:00:02.000 --> 00:00:02.010\ngood morning all\n ",
        "00:00:02.010 --> 00:00:04.000\ngood morning all\nsit<00:00:02.500><c> down</c>",
        "00:00:04.000 --> 00:00:04.010\nsit down\n ",
        "00:00:04.010 --> 00:00:06.000\nsit down\nsit<00:00:05.000><c> down</c>",
    ]
    assert said(tmp_path, "\n\n".join(["WEBVTT\nKind: captions", *cues])) == ["good morning all", *["sit down"] * 2]


FIRST, SECOND = "00:00:01,000 --> 00:00:02,000\n", "00:00:02,000 --> 00:00:03,000\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"1\n{FIRST}It was\n1984\n\n2\n{SECOND}and then\n1985\n", ["It was 1984", "and then 1985"]),
        (f"{FIRST}It was\n1984\n\n{SECOND}7\n", ["It was 1984", "7"]),
        (f"WEBVTT\n\n{FIRST}It was\n1984\n\n{SECOND}so\n".replace(",", "."), ["It was 1984", "so"]),
        (f"1\n{FIRST}one\n2\n{SECOND}two", ["one", "two"]),
        (f"1\n{FIRST}Who?\nTom.\n\n2\n{SECOND}Tom.\nSure?", ["Who? Tom.", "Tom. Sure?"]),
        (f"1\n{FIRST}\n2\n{SECOND}two\n\nparts", ["two parts"]),
        (f"1\n{FIRST}one\nmore\n\n2\n{SECOND}two\n".replace("\n", "\r\r\n"), ["one more", "two"]),
        (f"1\n{FIRST}No!\n\n2\n{SECOND}No!\n", ["No!", "No!"]),
        (f"1\n{FIRST}{{\\an8}}Exit --> left\n", ["Exit --> left"]),
    ],
)
def test_every_line_that_is_said_is_read(tmp_path, text, expected):
    assert said(tmp_path, text) == expected


@pytest.mark.parametrize("suffix", ["ass", "ssa", "srt", "vtt"])
def test_what_pysubs2_writes_is_read_back(tmp_path, suffix):
    file = pysubs2.SSAFile()
    file.append(pysubs2.SSAEvent(3_723_040, 3_724_500, r"{\i1}Tea,{\i0}\Nplease", name="Anna"))
    file.append(pysubs2.SSAEvent(0, 10, "unsaid", type="Comment"))
    file.append(pysubs2.SSAEvent(0, 10, r"{\p1}m 0 0 l 9 9"))
    file.save(str(write(tmp_path, {"a.mp4": ""}) / f"a.{suffix}"))
    speaker = "Anna" if suffix in ("ass", "ssa") else ""
    assert read_dataset("mine", tmp_path).clips["a"].subtitles == (Subtitle(3723.04, 3724.5, speaker, "Tea, please"),)


def test_subtitles_in_any_language_are_read_and_the_unused_are_named(tmp_path):
    other = f"1\n{FIRST}other"
    files = dict.fromkeys(["a.de.srt", "b.en.vtt", "c.srt", "d.pt-BR.srt", "e.old.srt"], SRT)
    files |= dict.fromkeys(["b.de.srt", "c.en.srt", "lost.srt", "a.sbv"], other)
    dataset = read_dataset("mine", write(tmp_path, files | {f"{name}.mp4": "" for name in [*"abcde", "e.old"]}))
    assert {id for id, clip in dataset.clips.items() if clip.subtitles == SAID} == {*"abcd", "e.old"}
    assert dataset.clips["e"].subtitles == ()
    assert [note.rpartition(": ")[2] for note in dataset.notes] == ["b.de.srt, c.en.srt.", "lost.srt.", "a.sbv."]
    assert clip_beside(tmp_path / "a.mp4").subtitles == SAID


def test_a_bad_side_file_affects_only_itself(tmp_path):
    files = {"a.srt": "words", "a.people.csv": "time,name,score\n1,Anna,9", "b.srt": SRT, "b.people.csv": "time\nx"}
    dataset = read_dataset("mine", write(tmp_path, files | {"a.mp4": "", "b.mp4": ""}))
    assert [(len(clip.subtitles), len(clip.people)) for clip in dataset.clips.values()] == [(0, 1), (3, 0)]
    for told in ("a.srt: not SRT", "b.people.csv, line 2", "Columns not read in a.people.csv: score."):
        assert told in check_dataset(dataset)
    assert set(dataset.sources) == set(files)
    with pytest.raises(ReelError, match="a.srt: not SRT"):
        clip_beside(tmp_path / "a.mp4")


def test_a_closed_folder_and_a_link_to_itself_affect_only_themselves(tmp_path, monkeypatch):
    def scandir(path, scandir=os.scandir):  # root may open any folder, whatever its mode
        if str(path).endswith("closed"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    write(tmp_path, {"a.mp4": "", "closed/b.mp4": ""})
    (tmp_path / "self").symlink_to("self")
    monkeypatch.setattr(os, "scandir", scandir)
    dataset = read_dataset("mine", tmp_path)
    assert list(dataset.clips) == ["a"]
    assert "closed: Permission denied" in dataset.notes[0]
    assert "self: Too many levels" in dataset.notes[1]


def test_folders_that_link_to_each_other_are_listed_once(tmp_path):
    write(tmp_path, {f"{name}/v.mp4": "" for name in "abcde"})
    for name in "abcde":
        for other in "abcde":
            (tmp_path / name / f"to_{other}").symlink_to(f"../{other}")
    assert list(read_dataset("mine", tmp_path).clips) == [f"{name}/v" for name in "abcde"]
    write(tmp_path, {"test.csv": HEAD + "a/to_c/to_e/v.mp4,q,x"})
    assert list(read_dataset("mine", tmp_path).clips) == ["e/v"]


def test_a_question_may_reach_its_video_through_a_link(tmp_path):
    names = ["media/clips/v.mp4", "clips/v", "D:\\Media\\Clips\\v.mp4", "raw/all/v.mp4", "media/clips/f", "media/g"]
    files = {"v.mp4": "", "raw/all/v.mp4": "", "raw/all/f/0.jpg": "", "media/x.txt": ""}
    write(tmp_path, files | {"held/qa.csv": HEAD + "".join(f"{name},q,x\n" for name in names)})
    (tmp_path / "media/clips").symlink_to("../raw/all")
    (tmp_path / "media/g").symlink_to("../raw/all/f")
    (tmp_path / "test").symlink_to("held")
    dataset = read_dataset("mine", tmp_path)
    assert [q.video for q in dataset.split("test")] == ["raw/all/v"] * 4 + ["raw/all/f"] * 2


def test_dramaqa_episodes_may_be_named_by_links(tmp_path):
    write(tmp_path, drama_files(False))
    (tmp_path / "images/AnotherMissOh01").rename(tmp_path / "first")
    (tmp_path / "images/AnotherMissOh01").symlink_to("../first")
    assert f"{SCENE}_0078" in read_dataset("dramaqa", tmp_path).clips


def test_columns_and_files_that_only_look_like_another_form_are_fine(tmp_path):
    files = {
        "train.csv": "video,q,a,start,answer2,Timestamp\na,why,x,,,noon",
        "old/train.csv": "video,question,answer,distractor\na,why,x,y",
        "scenes.csv": "video,start,end,label\na,1,2,x",
    }
    assert [q.answer for q in read_dataset("mine", write(tmp_path, files)).questions] == ["x"]


def test_every_column_that_is_not_read_is_named(tmp_path):
    records = [{"video": "b", "q": "why", "a": "x"}, {"video": "b", "q": "how", "a": "x", "source": "web"}]
    write(tmp_path, {"train.csv": "video,question,answer,label,split,,\na,q,x,y,easy,z,", "val.json": records})
    sheets = {"Asked": [[*HEADER, None, "Author"], ["c", "q", "x", "y", "me"]], "Notes": [["to do"]]}
    (tmp_path / "test.xlsx").write_bytes(workbook(**sheets))
    report = check_dataset(read_dataset("mine", tmp_path))
    assert "Columns not read in train.csv: label, one without a heading." in report
    assert "train.csv: split" in report
    assert "Columns not read in val.json: source." in report
    assert "Columns not read in test.xlsx: all of sheet Notes, Author, one without a heading." in report


def test_a_file_to_predict_has_its_unread_columns_named(tmp_path, capsys):
    write(tmp_path, {"q.csv": "video,question,hint\nb,why,look left"})
    read_to_answer(tmp_path / "q.csv", lambda name, where: name, ["open"])
    assert "q.csv: hint." in capsys.readouterr().err
