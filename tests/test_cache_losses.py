"""Nothing that was extracted is lost, and what is damaged or missing is reported and affects only itself."""

import ctypes
import gc
import os
import resource
import shutil
import signal
import sys
from collections import deque
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil
import pytest
from text_videos import ask_about, features_of, follow_advice, make_set, reelqa, write_videos
from toy import FAST, SPEC, make_toy

from reelqa.cache import FeatureCache, Rows, feature_set, garbage, upkeep
from reelqa.cache.exchange import export_features
from reelqa.common.datasets import read_dataset
from reelqa.common.errors import ReelError
from reelqa.common.files import digest
from reelqa.extract import Summary, extract

EXTRACT = "extract", "--dataset", "pets"


@pytest.fixture
def cache(pets, monkeypatch):
    """Twelve training and eight test videos, each in a shard of its own."""
    monkeypatch.setattr(feature_set, "PUBLISH_SECONDS", 0)
    names = make_set(pets)
    (pets / "questions.csv").unlink()
    ask_about(pets / "train.csv", names[:12])
    ask_about(pets / "test.csv", names[12:])
    assert extract("pets", clip_model="small") == Summary(done=20)
    return FeatureCache()


def shards(cache):
    return sorted(cache.path.glob("features/*/*.h5"))


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("kind", ["videos", "questions"])
@pytest.mark.parametrize("harm", [flip_a_byte, Path.unlink])
@pytest.mark.parametrize("files", ["json", "json*"], ids=["one copy", "both copies"])
def test_a_damaged_manifest_costs_no_features(cache, kind, harm, files):
    before = shards(cache)
    for path in list(cache.path.glob(f"datasets/*/*/*.{kind}.{files}")):
        harm(path)
    verdict = reelqa("cache", "verify", status=1)
    reelqa("cache", "gc", "--delete")
    assert shards(cache) == before
    if files != "json":
        assert "0 done, 20 cached" in follow_advice(verdict)
    assert len(cache.features()) == 20 and "0 problems" in reelqa("cache", "verify")


def test_a_question_file_moved_away_drops_no_features_and_an_empty_folder_no_questions(cache, pets):
    before = shards(cache)
    for video in pets.glob("v[0-5].mp4"):
        video.unlink()
    away = (pets / "train.csv").rename("train.csv")
    assert "train.csv" in reelqa(*EXTRACT, "--clip-model", "small")
    reelqa("cache", "gc", "--delete")
    assert shards(cache) == before
    away.rename(pets / "train.csv")
    assert extract("pets", clip_model="small") == Summary(cached=20)
    for path in pets.iterdir():
        path.unlink()
    assert "no videos or question files" in reelqa(*EXTRACT, "--clip-model", "small", status=1)
    assert len(cache.manifest().dataset().questions) == 20


def test_boxes_outlive_a_people_file_that_was_left_behind_or_edited(cache, pets):
    for name in "v0", "v1":
        (pets / f"{name}.people.csv").write_text("time,left,top,right,bottom\n0,1,2,30,40\n")
    extract("pets", features=["boxes"])
    before = shards(cache)
    (pets / "clips").mkdir()
    (pets / "v0.mp4").rename(pets / "clips/v0.mp4")
    (pets / "v1.people.csv").write_text("time,left,top,right,bottom\n0,1,2,30,41\n")
    extract("pets", clip_model="small")
    upkeep.collect(cache, delete=True)
    assert shards(cache) == before


def test_gc_stops_where_an_extraction_has_overtaken_it(cache, monkeypatch):
    shutil.rmtree(cache.path / "datasets/pets")
    survey = garbage.survey
    monkeypatch.setattr(garbage, "survey", lambda cache: (survey(cache), extract("pets", clip_model="small"))[0])
    upkeep.collect(cache, delete=True)
    assert len(cache.features()) == 20


def test_a_damaged_key_is_a_loss_too(cache):
    shard = shards(cache)[3]
    key = shard.with_suffix(".keys").read_bytes()
    shard.write_bytes(shard.read_bytes().replace(key, bytes([key[0] ^ 1]) + key[1:]))
    upkeep.collect(cache, delete=True)
    assert "1 videos of pets lack their rows (v3)" in str(upkeep.verify(cache))


def test_shards_past_the_limit_of_mappings_are_mapped_again(cache, pets, monkeypatch):
    monkeypatch.setattr("reelqa.cache.shard._mapped", deque())
    monkeypatch.setattr("reelqa.cache.shard.MAX_MAPPED", 3)
    features = cache.features()
    for video in [*features] * 2:
        np.testing.assert_array_equal(features[video], features_of((pets / f"{video}.mp4").read_bytes()))
    if sys.platform == "linux":
        assert sum(str(cache.path) in mapping.path for mapping in psutil.Process().memory_maps()) <= 3


def test_a_lost_record_of_format_1_costs_no_features(tmp_path):
    cache = FeatureCache(shutil.copytree(Path(__file__).with_name("format-1") / "cache", tmp_path / "cache"))
    [part] = cache.path.glob("datasets/*/*/*.videos.json")
    part.unlink()
    earlier = b'{"format":1,"videos":{}}'
    part.with_name(f"00000000-{digest(earlier)}.videos.json").write_bytes(earlier)
    assert "All features are kept" in upkeep.collect(cache, delete=True) and shards(cache)


def test_boxes_outlive_a_people_file_that_was_moved_away(cache, pets):
    for name in "v0", "v1":
        (pets / f"{name}.people.csv").write_text("time,left,top,right,bottom\n0,1,2,30,40\n")
    extract("pets", features=["boxes"])
    away = (pets / "v0.people.csv").rename("v0.people.csv")
    assert extract("pets", features=["boxes"]).done == 1
    extract("pets", clip_model="small")
    upkeep.collect(cache, delete=True)
    away.rename(pets / "v0.people.csv")
    assert extract("pets", features=["boxes"]) == Summary(cached=20)


def test_gc_takes_a_replaced_videos_rows_only_once_there_are_new_ones_and_a_dropped_sets(cache, pets):
    (pets / "v0.mp4").write_text("broken download")
    assert list(extract("pets", clip_model="small").failed) == ["v0"]
    upkeep.collect(cache, delete=True)
    assert len(shards(cache)) == 20
    write_videos(pets, ["v0.mp4"], "second take")
    assert extract("pets", clip_model="small").done == 1
    upkeep.collect(cache, delete=True)
    assert len(shards(cache)) == 20 and not upkeep.verify(cache).problems
    shutil.rmtree(cache.path / "datasets/pets")
    upkeep.collect(cache, delete=True)
    assert [path.name for path in cache.path.glob("features/*/*")] == ["spec.json"]


def test_verify_and_export_say_what_a_deleted_shard_held(cache):
    shards(cache)[3].unlink()
    reelqa("cache", "gc", "--delete")
    refusal = reelqa("cache", "export", "--out", "all.npz", status=1)
    assert "1 of the 20 videos of pets (v3)" in refusal and not Path("all.npz").exists()
    assert "19 videos" in reelqa("cache", "export", "--out", "most.npz", "--skip-missing")
    verdict = reelqa("cache", "verify", status=1)
    assert "missing. 1 videos of pets lack their rows (v3)" in verdict
    assert "1 done, 19 cached" in follow_advice(verdict) and "0 problems" in reelqa("cache", "verify")


def test_a_shard_that_is_gone_with_its_receipt_is_missed_too(cache, pets):
    write_videos(pets, ["v3.mp4"], "second take")
    extract("pets", clip_model="small")
    shard = shards(cache)[-1]
    shard.unlink()
    shard.with_suffix(".keys").unlink()
    assert "1 done, 19 cached" in follow_advice(reelqa("cache", "verify", status=1))


def test_a_trial_or_a_failed_video_is_no_loss(pets):
    make_set(pets)
    (pets / "v1.mp4").write_text("broken")
    extract("pets", limit=5)
    assert not upkeep.verify(FeatureCache()).problems
    shutil.rmtree(FeatureCache().path / "features")
    extract("pets", limit=1)
    assert not upkeep.verify(FeatureCache()).problems


def test_a_deleted_shard_of_format_1_is_noticed(tmp_path):
    cache = FeatureCache(shutil.copytree(Path(__file__).with_name("format-1") / "cache", tmp_path / "cache"))
    shards(cache)[0].unlink()
    [problem] = upkeep.verify(cache).problems
    assert "20 videos have no features" in problem


@pytest.mark.parametrize("damaged", ['{"format": 2, "ki', "", "[]", '{"format": 2}', None])
def test_a_damaged_spec_affects_only_its_own_set_until_extract_mends_it(cache, damaged):
    [spec] = cache.path.glob("features/*/spec.json")
    extract("pets", clip_model="large")
    spec.unlink() if damaged is None else spec.write_text(damaged)
    assert str(spec) in reelqa("cache", "verify", status=1)
    assert "large" in (listed := reelqa("cache", "ls")) and str(spec) in listed
    reelqa("cache", "gc", "--delete")
    assert extract("pets", clip_model="large") == Summary(cached=20)
    assert extract("pets", clip_model="small") == Summary(cached=20)
    assert "40 entries intact, 0 problems" in reelqa("cache", "verify")


def test_many_shards_are_written_without_listing_and_read_without_hdf5_or_descriptors(tmp_path, monkeypatch):
    write_videos(tmp_path / "data", [f"{number}.mp4" for number in range(300)])
    cache, dataset = FeatureCache(), read_dataset("many", tmp_path / "data")
    monkeypatch.setattr(feature_set, "PUBLISH_SECONDS", 0)
    with (
        cache.recording(dataset) as manifest,
        cache.feature_set(SPEC).writer(manifest.flush) as writer,
        patch("os.scandir", wraps=os.scandir) as scanned,
        patch("os.listdir", wraps=os.listdir) as listed,
    ):
        for clip in dataset.clips.values():
            writer.add(manifest.identify(clip), Rows(np.full((1, 32), int(clip.id)), [0], [0]))
    assert len(shards(cache)) == 300 and not (scanned.called or listed.called)
    monkeypatch.setattr("h5py.File", None)  # it takes a millisecond a shard
    before = psutil.Process().num_fds()
    held = dict(cache.features())
    assert psutil.Process().num_fds() <= before
    gc.collect()
    assert [held[str(number)][0, 0] for number in range(300)] == list(range(300))


@pytest.mark.parametrize("suffix", [".h5", ".pth", ".npz"])
@pytest.mark.parametrize("room", [100, 9000, 70_000])
def test_a_full_disk_ends_an_export_with_a_message(toy, tmp_path, suffix, room):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(ReelError, match=f"cannot write .*{suffix}: File too large"):
            export_features(FeatureCache(toy.cache), None, "clip", tmp_path / f"out{suffix}")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_batch_system_or_a_closed_terminal_keeps_finished_videos(pets, monkeypatch, usual_handlers, number):
    make_set(pets)
    add = feature_set.ShardWriter.add

    def add_until_stopped(writer, key, rows):
        add(writer, key, rows)
        if len(writer._pending) == 7:
            assert signal.getsignal(number) != signal.SIG_DFL  # which would end the tests
            signal.raise_signal(number)

    monkeypatch.setattr(feature_set.ShardWriter, "add", add_until_stopped)
    assert "Finished work is kept" in reelqa(*EXTRACT, status=128 + number)
    with pytest.raises(KeyboardInterrupt):
        extract("pets")
    assert len(FeatureCache().features()) == 14 and signal.getsignal(number) == signal.SIG_DFL


@contextmanager
def forbidden(*paths):
    """As if these were another user's, made with umask 077. Root gives up its right to ignore that meanwhile."""
    if os.geteuid() == 0 and sys.platform != "linux":
        pytest.skip("root may read anything")
    modes = {path: path.stat().st_mode for path in paths}
    libc, header, rights = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    if is_root := os.geteuid() == 0:
        libc.capget(header, rights)
        fewer = (ctypes.c_uint32 * 6)(rights[0] & ~0b110, *rights[1:])  # DAC_OVERRIDE and DAC_READ_SEARCH
        assert libc.capset(header, fewer) == 0
    for path in paths:
        path.chmod(0)
    try:
        yield
    finally:
        if is_root:
            libc.capset(header, rights)
        for path, mode in modes.items():
            path.chmod(mode)


@pytest.mark.parametrize("closed", ["data/toy/train.csv", "data/toy", "data"])
def test_a_colleague_trains_from_the_cache_alone(roberta, tmp_path, closed):
    make_toy(tmp_path / "data/toy", None, sizes=(6, 2, 2))
    settings = [f"--set={name}={value}" for name, value in (FAST | {"language_model": roberta, "width": 32}).items()]
    with forbidden(tmp_path / closed):
        assert "test: 4 questions" in reelqa("train", "--out", tmp_path / "run", "--epochs", 1, *settings)
        assert "what colour" in reelqa("ask", tmp_path / "run", "test0", "what colour is it")


@pytest.mark.parametrize("closed", ["folders", "files"])
def test_what_another_user_hides_affects_only_itself(cache, pets, tmp_path, closed):
    mine = set(cache.path.rglob("*"))
    make_set(tmp_path / "theirs", 3)
    write_videos(tmp_path / "theirs", ["v0.mp4", "v1.mp4"], "theirs")
    extract("birds", tmp_path / "theirs", clip_model="large")
    extract("birds", tmp_path / "theirs", clip_model="small")
    theirs = sorted(set(cache.path.rglob("*")) - mine)
    hidden = (
        [path for path in theirs if path.parent not in theirs] if closed == "folders" else filter(Path.is_file, theirs)
    )
    with forbidden(*hidden):
        assert "pets@" in (listed := reelqa("cache", "ls")) and "Permission denied" in listed
        assert extract("pets", clip_model="small") == Summary(cached=20)
        assert "20 entries intact, 0 problems" in reelqa("cache", "verify")
        reelqa("cache", "gc", "--delete")
        np.testing.assert_array_equal(cache.features()["v3"], features_of((pets / "v3.mp4").read_bytes()))
    assert all(path.exists() for path in theirs)


def test_a_strict_umask_leaves_a_shared_caches_folders_open_and_its_files_closed(tmp_path):
    (shared := tmp_path / "shared").mkdir()
    shared.chmod(0o2775)
    before = os.umask(0o077)
    try:
        make_toy(tmp_path / "data", shared, sizes=(1, 1, 1))
    finally:
        os.umask(before)
    assert {(path.is_dir(), path.stat().st_mode & 0o777) for path in shared.rglob("*")} == {
        (True, 0o770),
        (False, 0o600),
    }
