"""A name means the file that the user means, as it is now, and a video keeps its split."""

import json
import shutil
import time
import zipfile
from collections import Counter
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from text_videos import ask_about, features_of, follow_advice, make_set, reelqa, splits, write_videos
from toy import FAST

from reelqa.cache import FeatureCache
from reelqa.cache.exchange import export_features, import_features
from reelqa.common.content import content_key
from reelqa.common.errors import ReelError
from reelqa.extract import Summary, extract
from reelqa.infer import Answerer
from reelqa.train import Run, evaluate, predict, train


def move(names, source, target):
    target.mkdir(parents=True, exist_ok=True)
    for name in names:
        (source / name).rename(target / name)


def one_of_each(splits):
    return list({split: video for video, split in splits.items()}.values())


def assert_own_features(root, count):
    cache = FeatureCache()
    dataset = (manifest := cache.manifest()).dataset()
    features = cache.select(manifest, "clip", dataset.clips)
    assert len(features) == count
    for video, values in features.items():
        np.testing.assert_array_equal(values, features_of((root / dataset.clips[video].path).read_bytes()))


def test_copies_share_a_split_and_those_that_the_user_parted_are_reported(pets):
    names = make_set(pets, 60)
    copies = [shutil.copy(pets / name, pets / name.replace(".", " copy.")).name for name in names]
    ask_about(pets / "questions.csv", names + copies)
    assert "no copy of one" in reelqa("data", "check", "--dataset", "pets")
    assert extract("pets") == Summary(done=60, cached=60)
    made = splits()
    assert all(made[f"v{n}"] == made[f"v{n} copy"] for n in range(60)) and len(set(made.values())) == 3
    (pets / "questions.csv").unlink()
    ask_about(pets / "train.csv", names)
    ask_about(pets / "test.csv", copies[:2])
    checked = reelqa("data", "check", "--dataset", "pets")
    assert "Copies of one video in both" in checked and "v0 = v0 copy" in checked and "No video is in" not in checked


@pytest.mark.parametrize("first_by", ["extract", "train"])
def test_a_video_keeps_its_split_when_namesakes_arrive_and_a_new_copy_joins_it(pets, first_by):
    day1, day2 = ([f"day{day}/{number:03}.mp4" for number in range(200)] for day in (1, 2))
    write_videos(pets, day1)
    if first_by == "train":  # which reads questions that were added after extraction
        extract("pets")
    ask_about(pets / "questions.csv", day1)
    if first_by == "extract":
        extract("pets")
    before = splits()
    write_videos(pets, day2)
    again = [shutil.copy(pets / name, pets / f"again{number}.mp4").name for number, name in enumerate(day1)]
    ask_about(pets / "questions.csv", day1 + day2 + again)
    extract("pets")
    after = splits()
    assert before.items() <= after.items()
    assert [after[name[:-4]] for name in again] == list(before.values())
    assert 10 < Counter(after[name[:-4]] for name in day2)["test"] < 35


def test_splits_survive_renaming_a_copied_folder_and_a_while_without_questions(pets):
    names = [f"{folder}/{number}.mp4" for folder in "ab" for number in range(30)]
    write_videos(pets, names)
    ask_about(pets / "questions.csv", names[:30])
    extract("pets")
    ask_about(pets / "questions.csv", names)
    extract("pets")
    before = splits()
    ask_about(pets / "questions.csv", one_of_each(before))
    extract("pets")
    reelqa("cache", "gc", "--delete")
    ask_about(pets / "questions.csv", names)
    shutil.copytree(pets.rename("elsewhere"), pets)
    extract("pets")
    assert splits() == before
    renamed = [(pets / name).rename(pets / f"new{number}.mp4").name for number, name in enumerate(names)]
    ask_about(pets / "questions.csv", renamed)
    assert extract("pets") == Summary(cached=60)
    assert list(splits().values()) == list(before.values())


def test_a_split_that_format_1_recorded_is_kept(pets):
    [stored] = Path(__file__).with_name("format-1").glob("cache/datasets/toy/*")
    shutil.copytree(stored, FeatureCache().manifest_of("pets", pets).folder)
    recorded = {q.video: q.split for q in FeatureCache().manifest().dataset().questions}
    write_videos(pets, names := [f"{video}.mp4" for video in recorded])
    ask_about(pets / "questions.csv", one_of_each(recorded))
    extract("pets")
    reelqa("cache", "gc", "--delete")
    ask_about(pets / "questions.csv", names)
    extract("pets")
    assert splits() == recorded


def test_videos_are_found_where_they_are_now(pets):
    names = make_set(pets)
    extract("pets")
    before = splits()
    move(names, pets, pets / "clips")
    write_videos(pets / "clips", ["v3.mp4"], "second take")
    assert_own_features(pets, 19)
    assert extract("pets") == Summary(done=1, cached=19)
    assert_own_features(pets, 20)
    assert splits() == {f"clips/{video}": split for video, split in before.items()}
    assert extract("pets", clip_model="another") == Summary(done=20)


def test_a_folder_that_was_moved_is_the_same_set_and_a_copy_is_pointed_out(pets, monkeypatch, capsys):
    names = make_set(pets, 8)
    extract("pets")
    ref = FeatureCache().manifest().ref
    (pets / "v0.mp4").unlink()
    monkeypatch.chdir(Path.cwd().rename(Path.cwd().with_name("renamed")))
    ask_about(Path("data/pets/questions.csv"), names * 2)
    assert len(FeatureCache().manifest(ref).dataset().questions) == 16
    assert extract("pets") == Summary(cached=8) and FeatureCache().manifest().ref == ref
    shutil.copytree(Path.cwd(), copy := Path.cwd().with_name("copy"))
    shutil.rmtree(Path.cwd())
    monkeypatch.chdir(copy)
    FeatureCache().manifest(ref).dataset()
    assert "0 done, 7 cached" in follow_advice(capsys.readouterr().err)


def test_a_longer_path_is_another_video(pets):
    write_videos(pets, names := [f"videos/v{number}.mp4" for number in range(5)])
    ask_about(pets / "questions.csv", names)
    extract("pets")
    shutil.rmtree(pets / "videos")
    write_videos(pets, names := [f"week2/{name}" for name in names])
    ask_about(pets / "questions.csv", names)
    assert extract("pets") == Summary(done=5)
    assert_own_features(pets, 5)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("preview", ["v0.gif", "previews/v0.gif"])
def test_a_preview_never_stands_in_for_its_deleted_video(pets, monkeypatch, version, preview):
    make_set(pets, 5)
    write_videos(pets, [preview])
    own = features_of((pets / "v0.mp4").read_bytes())
    time.sleep(0.02)  # for the file system's clock
    with monkeypatch.context() as earlier:
        if version == 1:
            earlier.setattr("reelqa.cache.parts.encode_part", as_format_1)
        extract("pets")
    (pets / "v0.mp4").unlink()
    assert extract("pets") == Summary(cached=5)
    np.testing.assert_array_equal(FeatureCache().features()[next(iter(splits()))], own)


def as_format_1(part):
    known = {name: part[name] for name in ("root", "sources", "clips", "questions") if name in part}
    if known:
        known |= {"clips": [clip[:4] for clip in part["clips"]], "questions": [row[:9] for row in part["questions"]]}
    return json.dumps({"format": 1} | (known or {"videos": part.get("videos", {})})).encode()


def test_splits_survive_a_copy_of_the_folder_that_is_then_rearranged(pets):
    write_videos(pets, names := [f"day{day}/{number}.mp4" for day in (1, 2) for number in range(30)])
    ask_about(pets / "questions.csv", names)
    extract("pets")
    before = list(splits().values())
    shutil.copytree(pets.rename("elsewhere"), pets / "clips", ignore=shutil.ignore_patterns("*.csv"))
    ask_about(pets / "questions.csv", names)
    extract("pets")
    assert list(splits().values()) == before


def test_question_files_that_replace_the_old_one_are_used(pets, capsys):
    names = make_set(pets)
    extract("pets")
    before = splits()
    (pets / "questions.csv").unlink()
    assert splits() == before and "no longer has questions.csv" in capsys.readouterr().err
    ask_about(pets / "train.csv", names[:10])
    ask_about(pets / "test.csv", names[10:])
    assert Counter(splits().values())["test"] == 10


def test_a_path_that_is_out_of_date_follows_its_video(pets, small):
    write_videos(pets, names := [f"old/v{number}.mp4" for number in range(5)])
    ask_about(pets / "questions.csv", names)
    extract("pets")
    (pets / "old").rename(pets / "new")
    write_videos(pets, ["new/v2.mp4"])
    assert extract("pets") == Summary(done=1, cached=4)
    run = train(settings=small)
    (pets.parent / "asked.csv").write_text("clip,question\n" + "".join(f"old/v{n}.mp4,what is it\n" for n in range(5)))
    assert [row["video"] for row in predict(run, pets.parent / "asked.csv")] == [f"new/v{n}" for n in range(5)]
    assert Answerer.load(run).ask("old/v3", "what is it") == Answerer.load(run).ask("new/v3", "what is it")
    write_videos(pets, ["new/v1.mp4"])
    assert extract("pets") == Summary(done=1, cached=4)
    assert_own_features(pets, 5)


@pytest.mark.parametrize("arrives", ["before", "after"])
def test_a_deleted_video_does_not_give_way_to_another_of_its_name(pets, arrives):
    names = make_set(pets, 5)
    own = features_of((pets / "v0.mp4").read_bytes())
    if arrives == "before":
        write_videos(pets, ["week2/v0.mp4"])
    extract("pets")
    (pets / "v0.mp4").unlink()
    write_videos(pets, ["week2/v0.mp4"])
    ask_about(pets / "questions.csv", names + ["week2/v0.mp4"] * (arrives == "after"))
    extract("pets")
    assert FeatureCache().manifest().dataset().questions[0].video == "v0"
    np.testing.assert_array_equal(FeatureCache().features()["v0"], own)


def test_a_new_file_that_may_be_a_deleted_video_or_another_is_not_guessed_at(pets):
    names = make_set(pets, 5)
    own = features_of((pets / "v0.mp4").read_bytes())
    extract("pets")
    (pets / "v0.mp4").unlink()
    write_videos(pets, ["week2/v0.mp4"])
    with pytest.raises(ReelError, match="line 2: 'v0.mp4' could be v0.mp4, which was extracted and is gone, or week2"):
        extract("pets")
    ask_about(pets / "questions.csv", ["./v0.mp4", *names[1:]])
    assert extract("pets") == Summary(cached=5)
    np.testing.assert_array_equal(FeatureCache().features()["v0"], own)


def test_nor_is_one_that_arrived_before_there_were_questions(pets):
    write_videos(pets, ["v0.mp4"])
    extract("pets")
    (pets / "v0.mp4").unlink()
    write_videos(pets, ["clips/v0.mp4"])
    extract("pets")
    ask_about(pets / "questions.csv", ["v0"])
    with pytest.raises(ReelError, match="Write ./clips/v0.mp4 for that file"):
        extract("pets")
    ask_about(pets / "questions.csv", ["./clips/v0.mp4"])
    assert extract("pets") == Summary(cached=1)
    assert_own_features(pets, 1)


def test_what_a_training_video_once_was_never_becomes_a_test_video(pets):
    names = make_set(pets, 60)
    extract("pets")
    trained = [f"{video}.mp4" for video, split in splits().items() if split == "train"]
    earlier = [(pets / name).read_bytes() for name in trained]
    for name in trained:
        (pets / name).write_text(f"a longer take of {name}" * 5)
    extract("pets")
    again = [f"w{number}.mp4" for number in range(len(earlier))]
    for name, content in zip(again, earlier, strict=True):
        (pets / name).write_bytes(content)
    ask_about(pets / "questions.csv", names + again)
    extract("pets")
    assert {split for video, split in splits().items() if video.startswith("w")} == {"train"}


def test_imported_rows_follow_their_video_and_never_stay_with_its_place(pets):
    names = make_set(pets, 4)
    np.savez("theirs.npz", **{name[:-4]: np.full((4, 8), number + 1) for number, name in enumerate(names)})
    import_features(FeatureCache(), Path("theirs.npz"), "pets")
    imported = FeatureCache().features().spec.id
    move(names, pets, pets / "first")
    splits()  # read, as by `train`, but not recorded
    (pets / "first").rename(pets / "day1")
    extract("pets")
    write_videos(pets, ["v1.mp4"], "new")
    ask_about(pets / "questions.csv", [*(f"day1/{name}" for name in names), "v1.mp4"])
    extract("pets")
    found = {video: rows[0, 0] for video, rows in FeatureCache().features("pets", imported).items()}
    assert found == {f"day1/v{number}": number + 1 for number in range(4)}
    np.savez("later.npz", v1=np.full((4, 8), 9))
    later = import_features(FeatureCache(), Path("later.npz"), "pets").split()[4]
    assert list(FeatureCache().features("pets", later)) == ["v1"]


def test_videos_added_after_an_import_are_extracted_and_the_imported_rows_stay_theirs(pets):
    ask_about(pets / "questions.csv", names := [f"v{number}.mp4" for number in range(20)])
    np.savez("theirs.npz", **{name[:-4]: np.full((4, 8), number + 1) for number, name in enumerate(names)})
    import_features(FeatureCache(), Path("theirs.npz"), "pets")
    before, imported = splits(), FeatureCache().features().spec.id
    assert "none of the data set's videos" in reelqa("extract", "--dataset", "pets", status=1)
    write_videos(pets / "clips", names)
    assert extract("pets") == Summary(done=20)
    reelqa("cache", "gc", "--delete")
    assert FeatureCache().features("pets", imported)["clips/v7"][0, 0] == 8
    assert list(splits().values()) == list(before.values())


def test_an_import_names_videos_as_questions_do(pets):
    write_videos(pets, ["clips/007.mp4", "clips/Rex.mp4", "a.mp4", "x/a.mp4"])
    ask_about(pets / "questions.csv", ["7", "rex", "a.mp4", "x/a.mp4"])
    values = {"7": 1, "rex.mp4": 2, "a": 3, "x/a": 4}
    np.savez("theirs.npz", **{name: np.full((4, 8), value) for name, value in values.items()})
    import_features(FeatureCache(), Path("theirs.npz"), "pets")
    found = {video: rows[0, 0] for video, rows in FeatureCache().features().items()}
    assert found == {"clips/007": 1, "clips/Rex": 2, "a": 3, "x/a": 4}


def test_msvd_goes_by_the_numbers_of_its_mapping(pets, tmp_path):
    root, numbers = tmp_path / "msvd", {"abc_5_15": 1, "xyz_51_5": 2, "a1b_0_9": 3}
    write_videos(root, [f"YouTubeClips/{name}.avi" for name in numbers])
    (root / "youtube_mapping.txt").write_text("\r\n".join(f"{name} vid{number}" for name, number in numbers.items()))
    for number, split in enumerate(("train", "val", "test"), 1):
        (root / f"{split}_qa.json").write_text(json.dumps([{"video_id": number, "question": "who?", "answer": "a"}]))
    extract("msvd", root)
    ours = FeatureCache().features()
    export_features(FeatureCache(), "msvd", "clip", Path("out.pth"))
    exported = torch.load("out.pth", weights_only=True)
    import_features(other := FeatureCache(tmp_path / "other"), Path("out.pth"), "msvd", root)
    assert len(exported) == 3
    for name, number in numbers.items():
        np.testing.assert_array_equal(exported[number], ours[name])
        np.testing.assert_array_equal(other.features()[name], ours[name])


def declare_too_much(path):
    if path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file.create_dataset("v0", (10**9, 768), "f4", fillvalue=1)
    elif path.suffix == ".pth":
        torch.save({"v0": torch.ones(1, 768).expand(10**9, 768)}, path)
    else:
        with zipfile.ZipFile(path, "w") as archive, archive.open("v0.npy", "w") as member:
            np.lib.format.write_array_header_1_0(
                member, {"descr": "<f4", "fortran_order": False, "shape": (10**9, 768)}
            )


@pytest.mark.parametrize("suffix", [".h5", ".npz", ".pth"])
def test_a_small_file_that_declares_more_than_memory_is_refused_unread(pets, suffix):
    make_set(pets, 3)
    declare_too_much(path := Path(f"small{suffix}"))
    assert "the limit is 134,217,728 values" in reelqa("cache", "import", path, "--dataset", "pets", status=1)


@pytest.fixture
def small(roberta):
    return FAST | {"language_model": roberta, "width": 32, "epochs": 1}


@pytest.fixture
def run(pets, small):
    make_set(pets, 30)
    extract("pets", clip_model="small")
    return train(settings=small).folder


@pytest.mark.parametrize("content", ["another video".ljust(40), "longer" * 40, ""], ids=["same size", "other", "empty"])
def test_a_replaced_video_counts_as_not_extracted(run, pets, small, content):
    video = next(video for video, split in splits().items() if split == "test")
    answerer = Answerer.load(run)
    answerer.ask(video, "what is it")
    (pets / f"{video}.mp4").write_text(content)
    for use in lambda: train(settings=small), lambda: evaluate(run), lambda: answerer.ask(video, "what is it"):
        with pytest.raises(ReelError, match="[Cc]hanged since") as refusal:
            use()
    assert video not in FeatureCache().features()
    if content:
        assert "1 done, 29 cached" in follow_advice(str(refusal.value))
        assert answerer.ask(video, "what is it").answer and evaluate(run)["missing_features"] == 0


def test_a_video_that_was_only_touched_or_deleted_keeps_its_features(run, pets, monkeypatch):
    shutil.copy((pets / "v1.mp4").rename("v1.mp4"), pets)
    (pets / "v2.mp4").unlink()
    assert len(FeatureCache().features()) == 30 and evaluate(run, "train")["missing_features"] == 0
    monkeypatch.setattr("reelqa.common.content.content_key", None)  # and is hashed only once
    assert len(FeatureCache().features()) == 30


def test_a_training_video_in_another_encoding_is_pointed_out(run, pets):
    video = next(video for video, split in splits().items() if split == "train")
    write_videos(pets, [f"{video}.mp4"], "remuxed")
    ask_about(pets / "test.csv", [video])
    extract("pets", clip_model="small")
    printed = reelqa("evaluate", run)
    assert evaluate(run)["replaced_videos"] == 1 and "before their files changed" in printed


def test_a_run_resumes_after_its_videos_were_only_moved(run, pets):
    Run.open(run).save(history=None, calibration=None)
    move([path.name for path in pets.glob("*.mp4")], pets, pets / "clips")
    assert train(out=run, resume=True).history


@pytest.mark.parametrize("name", ["v1.mp4", "videos/v1.mp4", "../videos/v1.mp4"])
def test_predict_sees_the_videos_beside_a_folder_of_annotations(run, name):
    write_videos(Path("week3"), ["videos/v1.mp4"], "new")
    Path("week3/annotations").mkdir()
    (asked := Path("week3/annotations/q.csv")).write_text(f"video,question\n{name},what is it\n")
    assert "1 done" in follow_advice(reelqa("predict", run, asked, status=1))
    assert is_cached(Path("week3/videos/v1.mp4"))


def is_cached(video):
    return content_key(str(video)) in FeatureCache(FeatureCache().path / "loose").feature_sets()[0]


@pytest.mark.parametrize("place", ["v1.mp4", "clips/v1.mp4"])
def test_predict_never_answers_about_another_video_of_the_same_name(run, pets, place):
    write_videos(week := Path("week 2"), [place], "new")
    (week / "questions.csv").write_text("clip,question,answer\nv1.mp4,what is it,\n")
    refusal = reelqa("predict", run, week / "questions.csv", status=1)
    assert str(week / place) in refusal and str(pets / "v1.mp4") in refusal
    assert "1 done" in follow_advice(refusal) and is_cached(week / place)
    (week / "theirs.csv").write_text(f"clip,question\n{pets / 'v1.mp4'},what is it\n")
    (pets / "v1.mp4").rename("kept.mp4")
    assert predict(run, week / "theirs.csv")[0]["video"] == "v1"
    shutil.copy("kept.mp4", week / place)
    assert predict(run, week / "questions.csv")[0]["video"] == "v1"


def test_predict_names_the_set_that_lacks_features_and_a_command_that_makes_them(run, tmp_path):
    write_videos(tmp_path / "new", ["n1.mp4"])
    (asked := tmp_path / "new/asked.csv").write_text("video,question\nn1,what is it\n")
    extract("new", tmp_path / "new", clip_model="another")
    refusal = reelqa("predict", run, asked, "--dataset", "new", status=1)
    assert "has none for new" in refusal and "1 done" in follow_advice(refusal)
    assert "n1" in reelqa("predict", run, asked, "--dataset", "new")
    assert '"video": "n1"' in follow_advice(reelqa("predict", run, asked, status=1))


def test_ask_takes_the_names_that_questions_do_but_no_other_folders_file(run):
    answerer = Answerer.load(run)
    assert answerer.ask("V1.mp4", "what is it") == answerer.ask("v1", "what is it")
    Path("week2").mkdir()
    for name in "week2/v1.mp4", "wek2/v1.mov", "/unmounted/v1.mp4":
        with pytest.raises(ReelError, match=f"{name}: no such file"):
            answerer.ask(name, "what is it")
        Path("week2/asked.csv").write_text(f"video,question\n{name},what is it\n")
        with pytest.raises(ReelError, match=f"line 2: {name}: no such file"):
            predict(run, "week2/asked.csv")
    Path("data/pets/v1.mp4").unlink()
    assert answerer.ask("data/pets/v1.mp4", "what is it") == answerer.ask("v1", "what is it")


def test_a_generator_neither_skips_a_faulty_side_file_nor_ignores_a_given_one(pets, gpt2):
    make_set(pets, 6)
    (pets / "v0.srt").write_text("1\n00:00:00,000 --> 00:00:01,000\nhello\n")
    (pets / "v1.srt").write_text("<html>not found</html>")
    assert extract("pets") == Summary(done=6)
    settings = FAST | {"language_model": gpt2, "epochs": 1, "answer_tokens": 2}
    with pytest.raises(ReelError, match="v1.srt: .* --inputs without S"):
        train("gpt2", settings=settings)
    run = train("gpt2", settings=settings | {"inputs": "C"})
    with pytest.raises(ReelError, match="cannot use .*v0.srt"):
        Answerer.load(run).ask(pets / "v1.mp4", "what?", subtitles=pets / "v0.srt")
    with pytest.raises(ReelError, match="given for i3d features"):
        Answerer.load(run, weights={"i3d": "elsewhere.pt"})
    (pets / "v1.srt").unlink()
    answerer = Answerer.load(train("gpt2", settings=settings | {"inputs": "S"}))
    (pets / "v1.srt").write_text("<html>not found</html>")
    assert not answerer.ask(pets / "v1.mp4", "what?", subtitles=pets / "v0.srt").lacking
    make_set(Path("data/silent"), 3)
    extract("silent")
    assert evaluate(answerer.run, dataset="silent", model_metrics=False)["lacking_inputs"] == ["subtitles"]
    assert "which these videos lack" in reelqa(
        "predict", answerer.run.folder, "data/silent/questions.csv", "--dataset=silent"
    )
