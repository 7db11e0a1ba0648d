import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from toy import SPEC, make_toy, store, write_questions

from reelqa.cache import FeatureCache, Rows, upkeep
from reelqa.cache.garbage import survey
from reelqa.cache.shard import Shard
from reelqa.common.datasets import read_dataset
from reelqa.common.errors import ReelError

KEYS = st.binary(min_size=16, max_size=16).map(bytes.hex) | st.just("ab" * 15 + "00")


def rows(count, seed=0):
    return Rows(
        np.random.default_rng(seed).normal(size=(count, 32)).astype("f2"), np.arange(count), np.arange(count) / 4
    )


def written(folder, videos):
    with FeatureCache(folder).feature_set(SPEC).writer() as writer:
        for key, found in videos.items():
            writer.add(key, found)
    return next(Path(folder).glob("features/*/*.h5"))


def read_back(folder, key):
    place = FeatureCache(folder).feature_set(SPEC).locate(key)
    return place and place[0].rows(place[1])


@pytest.fixture
def cache(tmp_path):
    cache = FeatureCache(tmp_path / "cache")
    cache.made = make_toy(tmp_path / "data", cache, sizes=(4, 2, 2))
    return cache


def shard_of(cache):
    [path] = cache.path.glob("features/*/*.h5")
    return path


def damage(path, video_number):
    with h5py.File(path) as file:
        offset = file["values"].id.get_offset() + int(file["offsets"][video_number]) * 64
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(b"oops")


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.dictionaries(KEYS, st.integers(0, 20), min_size=1, max_size=8))
def test_any_rows_come_back_and_plain_h5py_reads_the_same(counts):
    videos = {key: rows(count, seed) for seed, (key, count) in enumerate(counts.items())}
    with tempfile.TemporaryDirectory() as folder, h5py.File(written(folder, videos)) as file:
        for number, (key, expected) in enumerate(videos.items()):
            for ours, theirs in zip(read_back(folder, key), expected, strict=True):
                np.testing.assert_array_equal(ours, theirs)
            assert file["keys"][number].tobytes().hex() == key
            np.testing.assert_array_equal(file["values"][slice(*file["offsets"][number : number + 2])], expected.values)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.floats(0, 1, exclude_max=True), st.integers(1, 255), st.booleans())
def test_damage_anywhere_never_gives_wrong_values(where, flip, cut):
    videos = {f"{number:032x}": rows(3, number) for number in range(3)}
    with tempfile.TemporaryDirectory() as folder:
        path = written(folder, videos)
        data = bytearray(path.read_bytes())
        data[at := int(where * len(data))] ^= flip
        path.write_bytes(data[:at] if cut else data)
        for key, expected in videos.items():
            found = read_back(folder, key)
            assert found is None or all(map(np.array_equal, found, expected, strict=True))


@pytest.mark.parametrize("value", [np.nan, np.inf, 70_000.0])
def test_values_that_fp16_cannot_hold_are_not_stored(tmp_path, value):
    with pytest.raises(ValueError, match="not finite"):
        written(tmp_path, {"00" * 16: rows(2)._replace(values=np.full((2, 32), value))})
    assert not list(tmp_path.rglob("*.h5"))


def test_features_are_a_read_only_mapping_that_pickles_without_its_rows(cache):
    features = cache.features("toy", "clip")
    assert sorted(features) == sorted(cache.made) and "nothing" not in features
    np.testing.assert_array_equal(features["val1"], cache.made["val1"].astype("f2"))
    assert not features["val1"].flags.writeable
    assert features["val1"].tobytes() not in (pickled := pickle.dumps(features))
    np.testing.assert_array_equal(pickle.loads(pickled)["val1"], features["val1"])


def test_the_cache_and_the_help_need_no_torch(cache):
    program = (
        "import sys; from reelqa.cli import main\n"
        f"main(['cache', 'ls', '--cache', {str(cache.path)!r}], standalone_mode=False)\n"
        "assert 'torch' not in sys.modules"
    )
    assert "toy@" in subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True).stdout


def test_files_follow_the_umask(tmp_path):
    before = os.umask(0o002)
    try:
        make_toy(tmp_path / "data", tmp_path / "cache", sizes=(1, 1, 1))
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o666 for path in (tmp_path / "cache").rglob("*")} == {0o664}


def test_damaged_rows_are_found_refused_and_replaced(cache, tmp_path):
    damage(first := shard_of(cache), 1)
    [problem] = upkeep.verify(cache).problems
    assert "train1" in problem and first.name in problem
    features = cache.features()
    assert [video for video in cache.made if video not in features] == ["train1"]
    with pytest.raises(ReelError, match="train1.*damaged"):
        features["train1"]
    store(tmp_path / "data", cache, "toy", SPEC, {"train1": cache.made["train1"]})
    assert not upkeep.verify(cache).problems
    upkeep.collect(cache, delete=True)
    for video, values in cache.made.items():
        np.testing.assert_array_equal(cache.features()[video], values.astype("f2"))


def test_a_cut_shard_is_set_aside_and_a_damaged_manifest_restored(cache):
    path, part = shard_of(cache), cache.manifest().parts("videos")[-1]
    path.write_bytes(path.read_bytes()[:-100])
    part.write_bytes(part.read_bytes().replace(b"train1", b"train9"))
    with pytest.raises(ReelError, match="has no clip features"):
        cache.features()
    assert len(upkeep.verify(cache).problems) == 2
    [still] = upkeep.verify(cache).problems
    assert "8 videos of toy lack their rows" in still
    assert [reason for _, reason in survey(cache)[0]] == ["set aside as damaged"]


def test_gc_shows_first_and_spares_what_is_needed(cache, tmp_path):
    needed = shard_of(cache)
    written(cache.path, {"00" * 16: rows(2)})
    [orphan] = set(cache.path.glob("features/*/*.h5")) - {needed}
    (fresh := needed.with_name(".a.tmp")).touch()
    (stale := needed.with_name(".b.tmp")).touch()
    os.utime(stale, (0, 0))
    assert orphan.name in upkeep.collect(cache) and orphan.exists()
    with cache.recording(read_dataset("toy", tmp_path / "data")):
        assert "is running" in upkeep.collect(cache, delete=True) and orphan.exists()
    upkeep.collect(cache, delete=True)
    assert [path.exists() for path in (needed, fresh, orphan, stale)] == [True, True, False, False]


def test_two_folders_under_one_name_are_never_mixed(cache, tmp_path, monkeypatch):
    theirs = make_toy(tmp_path / "other/data/toy", cache, sizes=(4, 2, 2), seed=1)
    with pytest.raises(ReelError, match=r"(?s)Choose one.*toy@.*toy@"):
        cache.features("toy")
    for root, made in (tmp_path / "data", cache.made), (tmp_path / "other/data/toy", theirs):
        np.testing.assert_array_equal(
            cache.features(cache.manifest_of("toy", root).ref)["val0"], made["val0"].astype("f2")
        )
    monkeypatch.chdir(tmp_path / "other")  # here, data/toy says which is meant
    np.testing.assert_array_equal(cache.features("toy")["val0"], theirs["val0"].astype("f2"))


def test_a_copied_folder_is_the_same_data_set(cache, tmp_path):
    shutil.copytree(tmp_path / "data", tmp_path / "copy")
    store(tmp_path / "copy", cache, "toy", SPEC, {"val0": cache.made["val0"]})
    assert len(cache.manifests()) == 2 and len(cache.features("toy")) == 8


def test_another_folder_at_the_same_path_does_not_lend_its_questions(cache, tmp_path):
    (tmp_path / "data").rename(tmp_path / "moved")
    shutil.copytree(tmp_path / "moved", tmp_path / "data")
    assert len(cache.manifest().dataset().questions) == 16
    write_questions(tmp_path / "data/train.csv", [("train0", "someone else's?", "yes")])
    with pytest.raises(ReelError, match="is not the folder"):
        cache.manifest().dataset()


def test_a_question_file_added_after_extraction_is_used(tmp_path):
    made = make_toy(tmp_path / "data", tmp_path / "unused", sizes=(4, 2, 2))
    for path in (tmp_path / "data").glob("*.csv"):
        path.unlink()
    store(tmp_path / "data", None, "toy", SPEC, made)
    assert not FeatureCache().manifest().dataset().questions
    os.utime(FeatureCache().manifest().parts("questions")[0], (0, 0))  # the clock may not have ticked since
    write_questions(tmp_path / "data/test.csv", [("val0.mp4", "new?", "yes")])
    assert [(q.video, q.text) for q in FeatureCache().manifest().dataset().questions] == [("val0", "new?")]


def test_several_fitting_feature_sets_are_listed(cache, tmp_path):
    other = replace(SPEC, settings={"toy": 2})
    store(tmp_path / "data", cache, "toy", other, {"val0": np.ones((16, 32))})
    with pytest.raises(ReelError, match=f"(?s)--features ID.*{other.id}"):
        cache.features()
    assert list(cache.features("toy", other.id)) == ["val0"]


def test_unknown_format_versions_are_refused_and_left_alone(cache, tmp_path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr("reelqa.cache.shard.FORMAT", 7)
        newer = written(tmp_path / "newer", {"00" * 16: rows(2)})
    with pytest.raises(ReelError, match="format version 7"):
        Shard(newer)
    spec = shard_of(cache).with_name("spec.json")
    spec.write_text(spec.read_text().replace('"format": 3', '"format": 7'))
    with pytest.raises(ReelError, match="format version 7"):
        cache.feature_set(SPEC)
    for either in cache, FeatureCache(tmp_path / "newer"):
        assert "format version 7" in str(upkeep.verify(either)) and not survey(either)[0]
