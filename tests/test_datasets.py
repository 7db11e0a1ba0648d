"""The published sets, as they are downloaded and as others repackage them."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from PIL import Image
from story import ANSWERS, COLORS, DRINKS, EMOTIONS, KINDS, make_story

from reelqa.common.datasets import READERS, check_dataset, default_features, layout, read_dataset
from reelqa.common.errors import ReelError
from reelqa.common.records import SPLITS, Box, Person, Question, Subtitle


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return root


def tgif_file(numbers):
    rows = [f'g{n}\twhat says "hi" ?\tTwo\t{n % 4}\tFRAMEQA{n}\t{n + 500}\tgiveaway caption' for n in numbers]
    return "\r\n".join(["gif_name\tquestion\tanswer\ttype\tvid_id\tkey\tdescription", *rows, ""])


def test_tgif_holds_out_val_and_reads_only_frameqa(tmp_path):
    files = {
        "dataset/Train_frameqa_question.csv": tgif_file(range(200)),
        "dataset/Test_frameqa_question.csv": tgif_file(range(200, 204)),
        "dataset/Total_frameqa_question.csv": tgif_file(range(204)),
        "dataset/Train_count_question.csv": tgif_file([999]),
    }
    dataset = read_dataset("tgif", write(tmp_path, files | {"x/gifs/g200.GIF": "", "x/gifs/other.gif": ""}))
    assert dataset.split("test")[0] == Question("FRAMEQA200", "test", "g200", 'what says "hi" ?', "two", "object")
    assert [q.type for q in dataset.split("test")] == ["object", "number", "color", "location"]
    assert 10 <= len(dataset.split("val")) == 200 - len(dataset.split("train")) <= 30
    assert {id: clip.path for id, clip in dataset.clips.items()} == {"g200": "x/gifs/g200.GIF"}
    assert len(dataset.missing_videos()) == 203
    assert len(dataset.sources) == 2
    assert "hold out" in dataset.notes[-1]
    assert "giveaway" not in repr(dataset)


@pytest.mark.parametrize(
    ("name", "files", "video", "kind"),
    [
        ("tgif", {"test_frameqa.csv": "gif_name,question,answer,type,video_id\ng,Who is it,cat,2,g"}, "g", "color"),
        (
            "tgif",
            {"frameqa_test.jsonl": {"gif_name": "g", "question": "Who is it", "answer": "cat", "answer_type": "color"}},
            "g",
            "color",
        ),
        (
            "tgif",
            {"frameqa/test.csv": "video,question,answer,qid\n7,Who is it,cat,F1", "action/test.csv": ""},
            "7",
            "who",
        ),
        ("msrvtt", {"test.csv": "video,question,answer,qid,type\n7020.0,Who is it,cat,1,14"}, "video7020", "who"),
        ("msrvtt", {"test.jsonl": {"video_id": "video7", "question": "Who is it", "answer": "cat"}}, "video7", "who"),
        (
            "msvd",
            {"test.csv": "question,answer,video_id,id,type\nWho is it,cat,3,1,4", "vocab.json": {}},
            "vid3",
            "who",
        ),
        ("activitynet", {"test.csv": "question,answer,video_id,type\nWho is it,cat,-abc,3"}, "v_-abc", "yes/no"),
    ],
)
def test_repackagings(tmp_path, name, files, video, kind):
    (question,) = read_dataset(name, write(tmp_path, files)).questions
    assert question[1:6] == ("test", video, "Who is it", "cat", kind)


@pytest.mark.parametrize("video", ["YouTubeClips/-a_b_5_15.avi", "video/vid1.avi"])
def test_msvd_layouts_and_videos_moved_away(tmp_path, video):
    record = {"answer": "nut", "id": 0, "question": "what is it?", "video_id": 1}
    write(tmp_path, {"test_qa.json": [record], "youtube_mapping.txt": "-a_b_5_15 vid1\r\nc_0_1 vid2", video: ""})
    first = read_dataset("msvd", tmp_path)
    assert list(first.clips) == [first.questions[0].video] == [Path(video).stem]
    assert first.sources == ["test_qa.json", "youtube_mapping.txt"]
    (tmp_path / video).unlink()
    assert read_dataset("msvd", tmp_path, first.clips) == first
    assert read_dataset("msvd", tmp_path).missing_videos() == ["-a_b_5_15"]


def test_activitynet_joins_on_the_question_id(tmp_path):
    questions = [{"video_name": "v_345678901", "question": f"q{n}", "question_id": f"id{n}"} for n in (1, 2)]
    answers = [{"answer": "2", "type": 7, "question_id": "id2"}, {"answer": "Red Hat", "type": 5, "question_id": "id1"}]
    write(tmp_path, {"val_q.json": questions, "val_a.json": answers, "v/v_v_345678901.mkv": ""})
    dataset = read_dataset("activitynet", tmp_path)
    assert [(q.text, q.answer, q.type) for q in dataset.questions] == [
        ("q1", "red hat", "object"),
        ("q2", "2", "number"),
    ]
    assert not dataset.missing_videos()
    with pytest.raises(ReelError, match="record 1: val_a.json has no answer to question id1"):
        read_dataset("activitynet", write(tmp_path, {"val_a.json": answers[:1]}))


def test_nextqa_has_second_references_and_refuses_multiple_choice(tmp_path):
    header = "video,frame_count,question,answer,qid,type\n"
    files = {"test.csv": header + "11,9,why,to eat,0,CW\n12,9,how many,two,0,DC", "0101/11.mp4": ""}
    dataset = read_dataset(
        "nextqa", write(tmp_path, files | {"add_reference_answer_test.json": {"12": {"0": "Three"}}})
    )
    assert dataset.questions == [
        Question("11_0", "test", "11", "why", "to eat", "why", (), ("causal",)),
        Question("12_0", "test", "12", "how many", "two", "count", ("three",), ("descriptive",)),
    ]
    with pytest.raises(ReelError, match="multiple-choice"):
        read_dataset("nextqa", write(tmp_path, {"test.csv": header + "11,9,why,3,0,CW\n" * 30}))


@pytest.mark.parametrize("name", [*READERS, "mine"])
def test_a_missing_or_wrong_folder_shows_the_layout(tmp_path, name):
    (tmp_path / "Misnamed").mkdir()
    for root in (tmp_path / name, tmp_path / "Misnamed"):
        with pytest.raises(ReelError, match="Misnamed") as error:
            read_dataset(name, root)
        assert layout(name) in str(error.value)
    assert default_features(name) == (("i3d", "boxes") if name.startswith("dramaqa") else ("clip",))


def test_readers_import_nothing_heavy():
    code = (
        "import sys, reelqa.common.datasets; print({'torch', 'av', 'openpyxl', 'pandas', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


SCENE = "AnotherMissOh01_001"


def drama_files(per_episode):
    def question(qid, shot, span):
        asked = {"qid": qid, "que": "Who  left ?", "answers": ["No.", "Anna  left."], "correct_idx": 1}
        return asked | {"vid": f"{SCENE}_{shot}", "shot_contained": span, "q_level_mem": 2, "q_level_logic": 3}

    def person(name, corners):
        rect = dict(zip(("min_x", "min_y", "max_x", "max_y"), corners, strict=True))
        return {"person_id": name, "person_info": {"behavior": "none", "emotion": "Fear", "full_rect": rect}}

    late = {"st": "100.5", "et": "101", "speaker": "None", "utter": "Go\naway."}
    early = {"st": "99", "et": "100", "speaker": "Haeyoung1", "utter": "I(Haeyoung1) left."}
    frames = [
        {"frame_id": f"{SCENE}_0078_IMAGE_0000000019", "persons": [person("none", [""] * 4)]},
        {"frame_id": f"{SCENE}_0078_IMAGE_0000000003", "persons": [person("anna", [-2, 0, "30", 40])]},
        {"frame_id": f"{SCENE}_0078_IMAGE_0000000004", "persons": [person("Hun", [0, 0, 9, 9])]},  # not on disk
    ]
    visual = {"AnotherMissOh_visual.json": {f"{SCENE}_0078": frames}}
    if per_episode:
        results = {"visual_results": [{"vid": f"{SCENE}_0078", "image_info": frames}]}
        visual = {"AnotherMissOh_Visual/AnotherMissOh01_ver3.2.json": results}
    pictures = [(78, 3), (78, 11), (78, 19), (80, 30), (81, 40)]
    return visual | {
        "qa/AnotherMissOhQA_val_set.json": [question(1, "0078", [78]), question(2, "0000", [78, 80])],
        "qa/AnotherMissOhQA_test_set.json": [question(3, "0000", [90, 95])],
        "AnotherMissOh_script.json": {f"{SCENE}_0078": {"contained_subs": [late, early, late]}},
        **{f"images/AnotherMissOh01/001/{shot:04}/IMAGE_{frame:010}.jpg": "" for shot, frame in pictures},
    }


@pytest.mark.parametrize("per_episode", [False, True])
def test_dramaqa(tmp_path, per_episode):
    dataset = read_dataset("dramaqa", write(tmp_path, drama_files(per_episode)))
    shot, scene, test = dataset.questions
    assert shot == Question(
        "1", "val", f"{SCENE}_0078", "Who left ?", "Anna left.", "shot", (), ("memory 2", "logic 3")
    )
    assert (scene.type, scene.shots) == ("scene", (f"{SCENE}_0078", f"{SCENE}_0080"))
    assert tuple(dataset.clips) == scene.shots
    assert test.answer is None
    assert dataset.missing_videos() == [f"{SCENE}_0000"]
    clip = dataset.clips[shot.video]
    assert clip.path == "images/AnotherMissOh01/001/0078"
    assert clip.subtitles == (
        Subtitle(99, 100, "Haeyoung1", "I(Haeyoung1) left."),
        Subtitle(100.5, 101, "", "Go away."),
    )
    assert clip.people == (Person(0, "Anna", "", "fear", Box(-2, 0, 30, 40)), Person(2 / 3, "", "", "fear", None))
    assert len(dataset.sources) == 4
    shutil.rmtree(tmp_path / "images")
    assert read_dataset("dramaqa", tmp_path, dataset.clips) == dataset


@pytest.mark.parametrize(("change", "cause"), [({"correct_idx": -1}, "correct_idx is -1"), ({"que": ""}, "empty")])
def test_dramaqa_names_a_bad_record(tmp_path, change, cause):
    files = drama_files(False)
    files["qa/AnotherMissOhQA_val_set.json"][1] |= change
    with pytest.raises(ReelError, match=f"val_set.json, record 2: .*{cause}"):
        read_dataset("dramaqa", write(tmp_path, files))


def test_the_story_puts_each_answer_in_its_own_input(tmp_path):
    make_story(tmp_path, 33)
    dataset = read_dataset("dramaqa", tmp_path)
    assert [len(dataset.split(split)) for split in SPLITS] == [96, 32, 4]
    assert set(Counter(q.answer for q in dataset.split("train")).values()) == {6}
    assert not dataset.notes
    films = {}
    for question in dataset.split("train") + dataset.split("val"):
        clip, kind = dataset.clips[question.video], KINDS[question.text]
        pick, frames = ANSWERS[kind].index(question.answer), sorted((tmp_path / clip.path).iterdir())
        (person,) = clip.people
        if kind == "S":
            assert DRINKS[pick] in clip.subtitles[0].text
        elif kind == "M":
            assert person.emotion == list(EMOTIONS)[pick].lower()
        elif kind == "B":
            color = Image.open(frames[1]).crop(person.box).resize((1, 1)).getpixel((0, 0))
            assert color == pytest.approx(list(COLORS.values())[pick], abs=20)
        else:
            film = b"".join(frame.read_bytes() for frame in frames)
            assert films.setdefault(film, (question.split, pick)) == (question.split, pick)
    assert len(films) <= 20


def test_check_counts_what_a_long_job_would_meet(tmp_path):
    header = "video,question,answer\n"
    files = {
        "train.csv": header + "a,q,dog\nb,q,cat",
        "val.csv": header + "c,q,Dog",
        "test.csv": header + "a,q,dog\nd,q,cow\nd,q,hen\nd,q,cow",
    }
    text = check_dataset(read_dataset("mine", write(tmp_path, files | {"a.mp4": "", "b.mp4": "", "c.mp4": ""})))
    assert "Videos missing: 1 (d)" in text
    assert ["test", "4", "2", "1", "3", "3", "25.00%"] in [line.replace("|", "").split() for line in text.splitlines()]
    assert "both train and test" in text


def real(name, folder):
    if not (data := os.environ.get("REELQA_TEST_DATA")):
        pytest.skip("set REELQA_TEST_DATA to a folder of real data sets")
    return read_dataset(name, Path(data, folder))


@pytest.mark.parametrize(
    ("name", "folder", "counts", "types"),
    [
        ("msvd", "msvd", [(30933, 1161), (6415, 245), (13157, 504)], {"what": 8149, "who": 4552, "where": 28}),
        ("msrvtt", "msrvtt-560", [(9785, 400), (1003, 40), (2949, 120)], {}),
        ("tgif", "tgif", [(0, 0), (0, 0), (13691, 7132)], {"object": 5586, "number": 3148, "color": 3904}),
        ("nextqa", "annotations/nextqa", [(0, 0), (5343, 570), (9178, 1000)], {}),
        ("activitynet", "annotations/activitynet", [(0, 0), (0, 0), (8000, 800)], {}),
        ("msvd", "annotations/hqga-msvd", [(0, 0), (6415, 245), (0, 0)], {}),
        ("msrvtt", "annotations/clipbert-msrvtt", [(0, 0), (12278, 497), (0, 0)], {}),
    ],
)
def test_real_files_give_the_published_counts(name, folder, counts, types):
    dataset = real(name, folder)
    assert [(len({q.id for q in qs}), len({q.video for q in qs})) for qs in map(dataset.split, SPLITS)] == counts
    assert Counter(q.type for q in dataset.split("test")).items() >= types.items()
    assert len(dataset.clips) == {"msvd": 12, "msrvtt-560": 560}.get(folder, 0)
    if folder == "msvd":
        assert "94.08%" in check_dataset(dataset)
