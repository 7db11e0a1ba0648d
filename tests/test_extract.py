"""Extraction from end to end: values, the cache's reuse, faults, and several processes."""

import errno
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from text_videos import make_set
from tiny_backbones import boxes_spec, clip_spec, i3d_spec, make_clip, make_i3d, make_timm
from toy import store
from videos import decode_all, numbered, write_clips, write_folder, write_gif, write_video

from reelqa.cache import FeatureCache, FeatureSpec, feature_set
from reelqa.common.errors import ReelError
from reelqa.common.ranks import Rank
from reelqa.common.records import Box, Clip, Person
from reelqa.extract import Extractor, Summary, extract
from reelqa.extract.kinds import kind_of
from reelqa.extract.pipeline import fill_cache
from reelqa.extract.pipeline.decoder_pool import DecoderPool, Job, Order, Signal
from reelqa.extract.pipeline.model_runner import ModelRunner
from reelqa.extract.pipeline.ranks import this_machine

pytestmark = pytest.mark.usefixtures("own_forkers")

CLIPS = 12
EARLIER = []
# No `__main__` guard, as in a user's first script.
SCRIPT = """
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it for a job in the background
from reelqa.cache import feature_set
from reelqa.extract import extract
feature_set.PUBLISH_SECONDS = float(sys.argv[4])
print(extract("own", sys.argv[1], cache=sys.argv[2], clip_model=sys.argv[3], workers=1, device="cpu"))
print("torch" in sys.modules)
"""
# Makes a decoder hang, crash or dawdle on opening a file with that word in its name.
FAULTS = """
import os, signal, sys, time
def sabotage(event, arguments):
    if event == "open" and "reelqa.extract.pipeline.decoder_worker" in sys.modules and "videos" in str(arguments[0]):
        name = os.path.basename(arguments[0])
        if "hang" in name:
            open(os.environ["HANGING"], "w").close()
            time.sleep(600)
        if "crash" in name:
            os.kill(os.getpid(), signal.SIGKILL)
        if "grows" in name:
            os.utime(arguments[0])
        time.sleep(float(os.environ.get("DAWDLE", 0)))
sys.addaudithook(sabotage)
"""


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    return write_clips(tmp_path_factory.mktemp("clips") / "videos", CLIPS)


@pytest.fixture(scope="module")
def undisturbed(clips, clip_model, tmp_path_factory):
    """A cache that one process has filled."""
    cache = tmp_path_factory.mktemp("undisturbed")
    assert extract("own", clips, cache=cache, clip_model=clip_model, workers=2, device="cpu") == Summary(done=CLIPS)
    return cache


@pytest.fixture
def videos(clips, tmp_path):
    return Path(shutil.copytree(clips, tmp_path / "videos"))


@pytest.fixture
def faults(tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(FAULTS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    monkeypatch.setenv("HANGING", str(tmp_path / "hanging"))


@pytest.fixture
def start(tmp_path, clip_model):
    """Starts `extract` in a process of its own."""
    (tmp_path / "script.py").write_text(SCRIPT)
    started = []

    def start(data, cache, publish_seconds=30, **environment):
        command = [sys.executable, *map(str, (tmp_path / "script.py", data, cache, clip_model, publish_seconds))]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(command, env=os.environ | environment, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture(autouse=True)
def earlier_processes():
    """Other tests' answerers keep their decoder until they are collected."""
    EARLIER[:] = psutil.Process().children()


def decoder_processes():
    return [child for child in psutil.Process().children() if child not in EARLIER]


def are_gone(processes):
    try:
        return all(not process.is_running() or process.status() == psutil.STATUS_ZOMBIE for process in processes)
    except psutil.NoSuchProcess:
        return False


def cosines(ours, theirs) -> torch.Tensor:
    return torch.cosine_similarity(torch.tensor(np.array(ours)).double(), torch.as_tensor(theirs).double(), dim=-1)


def assert_same_features(cache, expected_cache):
    ours, theirs = FeatureCache(cache).features("own"), FeatureCache(expected_cache).features("own")
    assert set(ours) == set(theirs)
    for video in theirs:
        assert cosines(ours[video], np.array(theirs[video])).min() > 0.9999


def times_stored(cache) -> Counter:
    return Counter(key for found in FeatureCache(cache).feature_sets() for shard in found.shards for key in shard.keys)


@torch.no_grad()
def against_open_clip(name: str, features, paths) -> torch.Tensor:
    """Cosines to open_clip's fp32 result, with its PIL transform on a full decode."""
    import open_clip

    model, _, transform = open_clip.create_model_and_transforms(name)
    results = []
    for path in paths:
        frames = decode_all(path)
        chosen = (
            np.linspace(0, len(frames) - 1, 16).round() if len(frames) >= 16 else np.minimum(range(16), len(frames) - 1)
        )
        assert features.rows(path.stem).sources.tolist() == chosen.tolist()
        images = torch.stack([transform(Image.fromarray(frames[int(index)])) for index in chosen])
        results.append(cosines(features[path.stem], model.eval().encode_image(images)))
    return torch.cat(results)


def test_cached_rows_are_open_clips(undisturbed, clips, clip_model):
    features = FeatureCache(undisturbed).features("own")
    assert against_open_clip(f"local-dir:{clip_model}", features, clips.iterdir()).min() > 0.9995
    rows = features.rows("0")
    assert np.allclose(rows.times, rows.sources / 25)
    assert cosines(features["0"], np.array(features["1"])).min() < 0.999  # or the test above would show nothing


def test_real_clips_with_real_weights(real_data, tmp_path):
    paths = [*real_data.glob("gifs/*.gif"), *real_data.glob("msvd/*/*.avi")]
    (tmp_path / "videos").mkdir()
    for path in paths:
        (tmp_path / "videos" / path.name).symlink_to(path)
    assert extract("own", tmp_path / "videos", clip_model="ViT-B-32") == Summary(done=len(paths))
    found = against_open_clip("hf-hub:timm/vit_base_patch32_clip_224.openai", FeatureCache().features("own"), paths)
    print(f"cosine: mean {found.mean():.6f}, lowest {found.min():.6f}")
    assert found.mean() >= 0.9995 and found.min() >= 0.998


def test_extracting_again_or_a_copy_does_no_work_and_imports_no_torch(undisturbed, clips, videos, tmp_path, start):
    cache = Path(shutil.copytree(undisturbed, tmp_path / "cache"))
    files = {path for path in cache.rglob("*") if path.is_file()}
    assert start(clips, cache).communicate()[0] == f"0 done, {CLIPS} cached, 0 failed\nFalse\n"
    assert {path for path in cache.rglob("*") if path.is_file()} == files
    assert start(videos, cache).communicate()[0] == f"0 done, {CLIPS} cached, 0 failed\nFalse\n"


def test_only_what_changed_is_redone(undisturbed, videos, clip_model, tmp_path):
    cache = Path(shutil.copytree(undisturbed, tmp_path / "cache"))
    options = {"cache": cache, "clip_model": clip_model, "workers": 1}
    (videos / "train.csv").write_text("video,question,answer\n" + "".join(f"{n},what?,a\n" for n in range(CLIPS + 3)))
    assert extract("own", videos, limit=3, **options) == Summary(cached=3, missing=["12", "13", "14"])
    write_gif(videos / "12.gif", numbered(5))
    shutil.copy(videos / "12.gif", videos / "13.gif")
    write_video(videos / "0.mp4", numbered(20, 500))
    (videos / "1.mp4").unlink()  # cached, so no longer needed
    features = FeatureCache(undisturbed).features("own")
    [shard] = cache.glob("features/*/*.h5")
    shard.write_bytes(shard.read_bytes().replace(features["5"].tobytes(), bytes(features["5"].nbytes)))
    assert extract("own", videos, **options) == Summary(done=3, cached=CLIPS - 1, missing=["14"])
    assert extract("own", videos, **options) == Summary(cached=CLIPS + 2, missing=["14"])


@pytest.mark.parametrize(
    "device",
    ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))],
)
def test_all_three_kinds_from_one_pass_and_the_same_from_an_extractor(tmp_path, clip_model, device):
    root, frames = tmp_path / "videos", numbered(5)
    write_folder(root / "shot", frames)
    write_video(root / "empty.mp4", numbered(8))
    (root / "shot.people.csv").write_text(
        "time,name,left,top,right,bottom\n0,a,,,,\n0.4,b,10,20,90,200\n1,c,500,0,600,9\n"
    )
    i3d_file, timm_folder = make_i3d(tmp_path / "i3d.pt"), str(make_timm(tmp_path / "timm"))
    models = {"clip_model": clip_model, "i3d_weights": i3d_file, "i3d_stride": 4, "box_model": timm_folder}
    assert extract("own", root, features=["clip", "i3d", "boxes"], device=device, **models) == Summary(done=2)
    cached = {kind: FeatureCache().features("own", kind) for kind in ("clip", "i3d", "boxes")}
    assert cached["boxes"]["empty"].shape == (0, 512) and cached["i3d"]["empty"].shape == (1, 1024)

    boxes, cpu = cached["boxes"].rows("shot"), torch.device("cpu")
    assert boxes.sources.tolist() == [1] and np.allclose(boxes.times, [0.4])
    crop = Image.fromarray(frames[1][20:, 10:90]).resize((64, 64), Image.Resampling.BICUBIC)
    resnet = ModelRunner(kind_of(boxes_spec(timm_folder)), Path(timm_folder, "model.safetensors"), cpu, "fp32")
    assert cosines(boxes.values, resnet(torch.tensor(np.array(crop))[None])) > 0.9995
    motion = cached["i3d"].rows("shot")
    assert motion.sources.tolist() == [0, 4] and np.allclose(motion.times, [0, 4 / 3])
    scaled = [
        np.array(Image.fromarray(frame).resize((426, 256), Image.Resampling.BILINEAR))[16:240, 101:325]
        for frame in frames
    ]
    window = torch.tensor(np.array(scaled))[[0] * 5 + [1, 2, 3] + [4] * 8]
    assert (
        cosines(motion.values[1], ModelRunner(kind_of(i3d_spec(i3d_file)), i3d_file, cpu, "fp32")(window[None]))
        > 0.9995
    )

    moved = i3d_file.rename(tmp_path / "moved.pt")
    extractor = Extractor(
        [cached["clip"].spec, replace(cached["i3d"].spec, origin=str(moved)), cached["boxes"].spec], device
    )
    people = [Person(0, "a"), Person(0.4, "b", box=Box(10, 20, 90, 200))]
    for kind, rows in extractor.rows(root / "shot", people).items():
        assert cosines(rows.values, np.array(cached[kind]["shot"])).min() > 0.9995
        assert np.array_equal(rows.sources, cached[kind].rows("shot").sources)
    with pytest.raises(ReelError, match="people.csv: not a video"):
        extractor.rows(root / "shot.people.csv")
    assert len(extractor.rows(root / "empty.mp4")["clip"].values) == 16
    extractor.close()
    assert not decoder_processes()


def test_an_extractor_refuses_features_that_it_cannot_reproduce(tmp_path, clips, clip_model):
    spec, other = clip_spec(clip_model), str(make_clip(tmp_path, seed=1))
    with pytest.raises(ReelError, match="SHA-256 differs"):
        Extractor([replace(spec, origin=other)]).rows(clips / "0.mp4")
    with pytest.raises(ReelError, match="made by revision 0"):
        Extractor([replace(spec, settings=spec.settings | {"revision": 0})])
    imported = FeatureSpec(kind="clip", dim=32, settings={"imported": {"dataset": "own"}})
    with pytest.raises(ReelError, match="was imported"):
        Extractor([imported])
    made_by = {name: spec.settings[name] for name in ("weights", "config")}
    named = replace(imported, origin=clip_model, settings=imported.settings | made_by)
    assert [kind.spec for kind in Extractor([named])._kinds] == [spec]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": ["flow"]}, "unknown kind"),
        ({"features": ["clip", "boxes"]}, "has no boxes"),
        ({"i3d_stride": 2}, "--i3d-stride is for i3d features: add --features clip,i3d"),
        ({"features": ["i3d"]}, "--clip-model is for clip features"),
        ({"features": ["clip", "i3d"], "i3d_weights": "absent.pt"}, "do not exist"),
        ({"precision": "int4"}, "unknown precision"),
        ({"device": "tpu"}, "unknown device"),
        ({"workers": 0}, "--workers must be above 0"),
    ],
)
def test_mistaken_options(clips, clip_model, options, message):
    with pytest.raises(ReelError, match=message):
        extract("own", clips, clip_model=clip_model, **options)
    assert not decoder_processes()


def test_a_broken_hanging_or_crashing_video_costs_only_itself(videos, clip_model, faults):
    for number, name in enumerate(["0-hang", "1-crash", "2-grows"]):
        write_video(videos / f"{name}.mp4", numbered(3, 100 + number))
    for name in ("3-page.gif", "4-same-page.gif"):
        (videos / name).write_text("<html>")
    summary = extract("own", videos, clip_model=clip_model, workers=1, time_limit=3)
    assert (summary.done, summary.cached) == (CLIPS, 0) == (len(FeatureCache().features("own")), 0)
    causes = ["no progress for 3 seconds", "crashed", "changed while", "not a video", "not a video"]
    assert all(part in cause for part, (_, cause) in zip(causes, sorted(summary.failed.items()), strict=True))
    assert "failed: 1-crash: the decoder crashed" in str(summary)
    assert not decoder_processes()


def test_a_video_that_costs_an_nvdec_decoder_goes_to_the_cpu(clips, clip_model, tmp_path, monkeypatch):
    (tmp_path / "PyNvVideoCodec.py").write_text("import os; open(os.environ['CRASHED'], 'w'); os._exit(1)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CRASHED", str(tmp_path / "crashed"))
    job = Job(
        str(write_video(tmp_path / "a.mp4", numbered(20))), [Order(Clip("a", ""), [kind_of(clip_spec(clip_model))])]
    )
    with closing(DecoderPool(0, 60)) as decoders:
        decoders.start(iter([job]))
        decoders.add_nvdec(0, 1)
        *_, (_, chunk), (_, last) = filter(None, decoders.messages())
    assert (tmp_path / "crashed").exists() and len(chunk.items) == 16 and last is Signal.END


def test_features_that_are_not_finite_are_never_stored(clips, tmp_path):
    file = make_clip(tmp_path / "clip") / "open_clip_model.safetensors"
    weights = load_file(file)
    save_file(weights | {"visual.proj": weights["visual.proj"] * 1e9}, file)
    summary = extract("own", clips, clip_model=file.parent, limit=1)
    assert summary == Summary(failed={"0": "its clip features are not finite in fp16"})
    assert not FeatureCache().feature_sets()


def test_a_full_disk_or_read_only_cache_ends_with_a_message(clips, clip_model, monkeypatch):
    room, write = [4], Path.write_bytes

    def write_while_there_is_room(path, data):
        if b"\x89HDF" in bytes(data[:1024]):
            if not room[0]:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            room[0] -= 1
        return write(path, data)

    monkeypatch.setattr(Path, "write_bytes", write_while_there_is_room)
    monkeypatch.setattr(feature_set, "PUBLISH_SECONDS", 0)
    with pytest.raises(ReelError, match="No space left"):
        extract("own", clips, clip_model=clip_model)
    assert len(FeatureCache().features("own")) == 4 and not decoder_processes()
    monkeypatch.setattr(fill_cache.os, "access", lambda path, mode: False)
    with pytest.raises(ReelError, match="read-only"):
        extract("own", clips, clip_model=clip_model)


def test_ctrl_c_keeps_finished_work_and_leaves_no_process(videos, tmp_path, start, faults):
    write_video(videos / "z-hang.mp4", numbered(3))
    process = start(videos, tmp_path / "cache", DAWDLE="0.25")
    wait_for((tmp_path / "hanging").exists)
    children = psutil.Process(process.pid).children(recursive=True)
    wait_for(lambda: psutil.Process(process.pid).cpu_percent(0.7) < 5)  # the model has caught up
    process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in process.communicate()[1] and process.returncode
    assert len(children) == 2 and are_gone(children)
    assert len(FeatureCache(tmp_path / "cache").features("own")) >= CLIPS - 1


def test_kills_at_random_moments_lose_and_damage_nothing(clip_model, tmp_path, start, faults):
    """Three runs at once. REELQA_TEST_KILLS=30 gives the full check."""
    kills, chance, cache = int(os.environ.get("REELQA_TEST_KILLS", 3)), random.Random(0), tmp_path / "cache"
    videos = write_clips(tmp_path / "videos", 10 * kills, frames=4)
    for _ in range(kills // 3):
        shards = len(list(cache.glob("features/*/*.h5")))
        runs = [start(videos, cache, publish_seconds=0, DAWDLE="0.3") for _ in range(3)]
        wait_for(lambda shards=shards: len(list(cache.glob("features/*/*.h5"))) > shards)
        for process in runs:
            time.sleep(chance.uniform(0, 0.5))
            children = psutil.Process(process.pid).children(recursive=True)
            assert process.poll() is None
            process.kill()
            wait_for(lambda children=children: are_gone(children))
    [found] = FeatureCache(cache).feature_sets()
    assert all(shard.intact(n) for shard in found.shards for n in range(len(shard.keys))) and not found.unreadable
    kept = len(found.index)
    assert 0 < kept < 10 * kills
    assert extract("own", videos, cache=cache, clip_model=clip_model) == Summary(done=10 * kills - kept, cached=kept)
    extract("own", videos, cache=tmp_path / "undisturbed", clip_model=clip_model)
    assert_same_features(cache, tmp_path / "undisturbed")


def test_two_ranks_fill_the_cache_with_no_video_twice(videos, undisturbed, clip_model, tmp_path, faults):
    """One rank fails a video and is done seconds before the other, which torchrun must not be led to kill."""
    broken, slow = (
        next(n for n in range(99) if Rank(rank, 2).owns(f"{word}{n}")) for rank, word in enumerate(["a", "hang"])
    )
    (videos / f"a{broken}.gif").write_text("<html>")
    write_video(videos / f"hang{slow}.mp4", numbered(3))
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    options = ["--dataset", "own", "--data", videos, "--clip-model", clip_model, "--device", "cpu", "--time-limit", 4]
    command = [sys.executable, *torchrun, Path(__file__).parents[1] / "cli.py", "extract", *options]
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300)
    done = [int(count) for count in re.findall(r"(\d+) done, 0 cached, 1 failed", result.stdout)]
    assert result.returncode and len(done) == 2 and sum(done) == CLIPS and min(done) > 0, result.stderr
    assert times_stored(None) == times_stored(undisturbed)
    assert_same_features(None, undisturbed)


def test_only_the_videos_that_an_earlier_decoder_misread_are_redone(videos, clip_model, monkeypatch):
    for name, frame in zip(["0.0", "0.25", "0.5"], numbered(3), strict=True):
        write_folder(videos / "decimals", [frame], f"{name}.png")
    shutil.copytree(videos / "decimals", videos / "deleted")
    write_folder(videos / "deleted", numbered(1), "0.75.png")
    old = {name: np.ones((16, 32)) for name in ["decimals", "deleted", *map(str, range(CLIPS))]}
    with monkeypatch.context() as earlier:
        earlier.setattr("reelqa.cache.shard.DECODING", 1)
        store(videos, None, "own", clip_spec(clip_model), old)
    shutil.rmtree(videos / "deleted")
    assert (FeatureCache().features()["decimals"] == 1).all()
    assert extract("own", videos, clip_model=clip_model) == Summary(done=1, cached=CLIPS + 1)
    assert [video for video, values in FeatureCache().features().items() if (values != 1).any()] == ["decimals"]
    monkeypatch.setattr(fill_cache, "decodes_differently", None)  # each video is looked at once
    assert extract("own", videos, clip_model=clip_model) == Summary(cached=CLIPS + 2)


def test_a_shell_from_srun_is_one_process_and_a_real_rank_says_its_share(pets, monkeypatch):
    make_set(pets)
    step = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0", "SLURM_PTY_PORT": "40000", "SLURM_TASK_PID": "1"}
    for name, value in step.items():
        monkeypatch.setenv(name, value)
    assert str(extract("pets")) == "20 done, 0 cached, 0 failed"
    monkeypatch.setenv("SLURM_TASK_PID", str(os.getpid()))  # started by another srun, from that shell
    assert re.fullmatch(r"0 done, \d cached, 0 failed \(share 1 of 4\)", str(extract("pets")))


def test_the_number_of_ranks_may_change(clips, clip_model, monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "1")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "3")
    first = extract("own", clips, clip_model=clip_model).done
    monkeypatch.delenv("SLURM_STEP_NUM_TASKS")
    assert 0 < first < CLIPS and extract("own", clips, clip_model=clip_model) == Summary(CLIPS - first, first)


def test_ranks_on_one_machine_divide_its_cores(monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 16)
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16), raising=False)
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", "4(x12),3")
    assert this_machine(Rank(5, 51, 1)) == (4, 1, 4) and this_machine(Rank()) == (16, 0, 1)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    assert this_machine(Rank(5, 51, 1)) == (16, 1, 4)


def test_a_dask_cluster_fills_the_cache_with_no_video_twice(clips, undisturbed, clip_model, tmp_path):
    distributed = pytest.importorskip("distributed")
    quiet = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(tmp_path)}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **quiet) as cluster:
        options = {"cache": tmp_path / "cache", "clip_model": clip_model, "scheduler": cluster.scheduler_address}
        assert extract("own", clips, **options) == Summary(done=CLIPS)
        cluster.scale(1)
        wait_for(lambda: len(cluster.scheduler.workers) == 1)
        assert extract("own", clips, **options) == Summary(cached=CLIPS)
    assert times_stored(tmp_path / "cache") == times_stored(undisturbed)
    assert_same_features(tmp_path / "cache", undisturbed)
