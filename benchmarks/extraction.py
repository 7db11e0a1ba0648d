"""Stage one from end to end, its decoder alone, and how both scale."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import av
import numpy as np
from harness import CLI, Row, Setup, run_command, seconds
from materials import TINY_VIT, copies, make_video, notes, random_clip, samples, vit_l_14
from peers import has_openvino

from reelqa.cache import FeatureCache, Rows
from reelqa.common.datasets import read_dataset
from reelqa.common.records import Clip
from reelqa.extract import Crop, UniformFrames
from reelqa.extract.decode.video import DecodeOptions
from reelqa.extract.kinds import make_spec
from reelqa.extract.pipeline.decoder_pool import has_nvdec
from reelqa.extract.pipeline.decoder_worker import decode

MANY = 40_000


def run_extract(
    videos: Path, cache: Path, model: str, device: str, *more: object, **environment: str
) -> tuple[float, float]:
    options = ["--dataset", "own", "--data", videos, "--cache", cache, "--clip-model", model, "--device", device]
    return run_command([*CLI, "extract", *options, *more], env=os.environ | environment)


def end_to_end(kind: str, setup: Setup) -> Iterator[Row]:
    """Both sides are whole commands, timed from start to exit. What is built once for a model is there already."""
    import torch

    from reelqa.extract.pipeline.model_runner import can_run, pick_dtype

    if not setup.on_gpu and kind != "AVI":
        return  # on a CPU the model takes all the time, whatever the videos
    count, (name, open_clip_name) = setup.count or (3000 if setup.on_gpu else 16), vit_l_14(setup)
    (sources, origin), device = samples(setup, kind), torch.device(setup.device)
    dtype = str(pick_dtype("auto", device)).removeprefix("torch.")
    ways = {"OpenVINO": str(setup.work / "openvino-clip")} if has_openvino() and not setup.on_gpu else {}
    ways[f"open_clip, {dtype}, a worker for each core"] = dtype  # last, so that its features stay for `agreement`
    variants = {"": ([], {})}
    if can_run("int8", device):
        variants[", int8"] = ["--precision", "int8"], {}
    if setup.on_gpu and kind != "GIF" and has_nvdec():
        variants[", without NVDEC"] = [], {"REELQA_NVDEC": "0"}
    with tempfile.TemporaryDirectory(dir=setup.work) as folder:
        scratch = Path(folder)
        videos, one = copies(sources, count, scratch / "videos"), copies(sources, 1, scratch / "one")
        plain = partial(run_plain, open_clip_name, setup.device, scratch / "plain.npy")
        run_extract(one, scratch / "warm", name, setup.device)
        if "OpenVINO" in ways:
            plain(one, ways["OpenVINO"])
        baselines = {label: count / plain(videos, way) for label, way in ways.items()}
        for variant, (options, environment) in variants.items():
            cache = scratch / f"cache{variant}"
            elapsed, peak_mb = run_extract(videos, cache, name, setup.device, *options, **environment)
            yield Row(
                name=f"extract, ViT-L/14, {kind}{variant}",
                unit="videos/s",
                ours=count / elapsed,
                baselines=baselines,
                target="2.5x" if setup.on_gpu else "2x open_clip" if options else "1.45x open_clip",
                peak_mb=peak_mb,
                note=notes(setup, f"{count:,} distinct copies of {origin}", agreement(cache, scratch / "plain.npy")),
            )


def run_plain(model: str, device: str, out: Path, videos: Path, way: str) -> float:
    script = Path(__file__).with_name("plain_extract.py")
    elapsed, _ = run_command([sys.executable, script, videos, model, device, way, out])
    return elapsed


def agreement(cache: Path, plain: Path) -> str:
    features = FeatureCache(cache).features("own")
    a, b = np.stack([features[video] for video in sorted(features)], dtype="f4"), np.load(plain).astype("f4")
    cosines = (a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)
    return f"cosine to open_clip's: mean {cosines.mean():.5f}, lowest {cosines.min():.5f}"


def start_up(setup: Setup) -> Iterator[Row]:
    with tempfile.TemporaryDirectory(dir=setup.work) as scratch:
        one, model = copies(samples(setup, "GIF")[0], 1, Path(scratch, "one")), vit_l_14(setup)[0]
        times = [run_extract(one, Path(scratch, f"cache-{turn}"), model, setup.device)[0] for turn in range(3)]
    bare = f"import torch; torch.zeros(1, device={setup.device!r})"
    note = notes(setup, f"`python -c {bare!r}` takes {run_command([sys.executable, '-c', bare])[0]:.1f} s")
    yield Row(name="extract, one GIF", unit="s", ours=sorted(times)[1], target="4 s" if setup.on_gpu else "", note=note)


def decoding(setup: Setup) -> Iterator[Row]:
    """One core, from a file to sixteen crops of 224x224."""
    import torch
    from plain_extract import sixteen_frames
    from torchvision import transforms

    torch.set_num_threads(1)
    crop = transforms.Compose(
        [transforms.Resize(224, transforms.InterpolationMode.BICUBIC), transforms.CenterCrop(224)]
    )
    samplers = {"clip": UniformFrames(count=16, crop=Crop(size=224))}

    def ours(path: Path) -> None:
        decode(str(path), [(Clip("", ""), samplers)], lambda message: None, DecodeOptions())

    def in_order(path: Path) -> None:
        np.stack([crop(frame) for frame in sixteen_frames(path)])

    def by_decord(path: Path) -> None:
        import decord

        reader = decord.VideoReader(str(path), num_threads=1)
        frames = reader.get_batch(np.linspace(0, len(reader) - 1, 16).round().astype(int)).asnumpy()
        np.stack([crop(transforms.functional.to_pil_image(frame)) for frame in frames])

    for kind in ("GIF", "MP4", "AVI", "1080p"):
        sources, origin = samples(setup, kind)

        def rate(read: Callable, sources: list[Path] = sources) -> float:
            return len(sources) / seconds(lambda: [read(path) for path in sources], repeats=1)

        baselines = {"PyAV in order, PIL": rate(in_order)}
        if kind in ("MP4", "1080p") and find_spec("decord"):  # it opens no GIF, and misreads MSVD's AVIs
            baselines["decord, PIL"] = rate(by_decord)
        yield Row(
            name=f"decoding to crops, {kind}",
            unit="videos/s",
            ours=rate(ours),
            baselines=baselines,
            target="" if kind == "AVI" else "1.5x",
            note=f"{origin}, one core",
        )


def tiny_set(setup: Setup, count: int, folder: Path) -> tuple[Path, str]:
    """`count` very small videos and a very small model, so that only the bookkeeping is measured."""
    source = make_video(setup.work / "samples/tiny.gif", "gif", 32, 32, 2, 10, {})
    return copies([source], count, folder), random_clip(setup.work / "tiny-vit", TINY_VIT)


def all_cached(setup: Setup) -> Iterator[Row]:
    count = setup.count or MANY
    with tempfile.TemporaryDirectory(dir=setup.work) as scratch:
        videos, _ = tiny_set(setup, count, Path(scratch, "videos"))
        model = random_clip(setup.work / "tiny-vit-768", TINY_VIT | {"embed_dim": 768})
        cache, dataset = FeatureCache(Path(scratch, "cache")), read_dataset("own", videos)
        rows = Rows(np.ones((16, 768), np.float16), np.arange(16), np.arange(16) / 10)
        spec = make_spec("clip", {"model": model})
        with cache.recording(dataset) as manifest, cache.feature_set(spec).writer() as writer:
            for clip in dataset.clips.values():
                writer.add(manifest.identify(clip), rows)
        elapsed, peak_mb = run_extract(videos, cache.path, model, "cpu")
    yield Row(
        name=f"extract, {count:,} videos all cached",
        unit="s",
        ours=elapsed,
        target="5 s",
        peak_mb=peak_mb,
        note="16 rows of 768 each, every checksum tested; the memory is mostly mapped shards",
    )


def scale(setup: Setup) -> Iterator[Row]:
    large = setup.count or (MANY if setup.on_gpu else MANY // 4)
    with tempfile.TemporaryDirectory(dir=setup.work) as scratch:
        runs = []
        for count in (large // 400 + 1, large // 10, large):
            videos, model = tiny_set(setup, count, Path(scratch, f"videos-{count}"))
            runs.append((count, *run_extract(videos, Path(scratch, f"cache-{count}"), model, setup.device)))
            shutil.rmtree(videos)
    (few, start_up, _), *runs = runs
    small_ms, large_ms = (1000 * (elapsed - start_up) / (count - few) for count, elapsed, _ in runs)
    row = partial(Row, note="tiny videos and model")
    fewer = f"ours with {large // 10:,} videos"
    name = f"extract, {large:,} videos"
    yield row(
        name=f"{name}: time after start-up",
        unit="ms a video",
        ours=large_ms,
        baselines={fewer: small_ms},
        target="0.83x",
    )
    yield row(name=f"{name}: memory", unit="MB", ours=runs[1][2], baselines={fewer: runs[0][2]}, target="flat")


def repeated(short: Path, times: int, path: Path) -> Path:
    """A video of four seconds, again and again."""
    path.parent.mkdir(exist_ok=True)
    with av.open(short) as reader, av.open(path, "w") as writer:
        stream = writer.add_stream_from_template(reader.streams.video[0])
        packets = [(bytes(p), p.pts, p.dts, p.is_keyframe, p.time_base) for p in reader.demux(video=0) if p.size]
        for repeat in range(times):
            for data, pts, dts, is_keyframe, time_base in packets:
                packet, shift = av.Packet(data), int(4 * repeat / time_base)
                packet.pts, packet.dts, packet.is_keyframe = pts + shift, dts + shift, is_keyframe
                packet.stream, packet.time_base = stream, time_base
                writer.mux(packet)
    return path


def four_seconds(setup: Setup) -> Path:
    return make_video(setup.work / "samples/short.mp4", "libx264", 640, 360, 120, 30, {"preset": "veryfast", "b": "1M"})


def spans(setup: Setup) -> Iterator[Row]:
    """Of 8 seconds each. Most start between two keyframes, as no separate clip does."""
    count, hour = setup.count or 200, repeated(four_seconds(setup), 900, setup.work / "spans/hour.mp4")
    rows = (f"hour,what is it,it,{start},{start + 8}" for start in np.linspace(0, 3582, count).round())
    (hour.parent / "test.csv").write_text("\n".join(["video,question,answer,start,end", *rows]))
    clips = copies([repeated(four_seconds(setup), 2, setup.work / "samples/eight.mp4")], count, setup.work / "clips")
    models = {"a tiny CLIP": random_clip(setup.work / "tiny-clip", TINY_VIT)}
    for name, model in (models if setup.random_weights else models | {"ViT-B/32": "ViT-B-32"}).items():
        options = ["--clip-model", model, "--device", setup.device, "--cache", tempfile.mkdtemp(dir=setup.work)]
        (ours, peak_mb), (theirs, _) = (
            run_command([*CLI, "extract", "--dataset", folder.name, "--data", folder, *options])
            for folder in (hour.parent, clips)
        )
        yield Row(
            name=f"{count} spans of a one-hour video, {name}",
            unit="s",
            ours=ours,
            baselines={"as separate clips": theirs},
            target="0.5x, under 1,500 MB",
            peak_mb=peak_mb,
        )
    hour.unlink()


def long_video(setup: Setup) -> Iterator[Row]:
    hour = repeated(four_seconds(setup), 900, setup.work / "hour.mp4")
    program = "import sys; from reelqa.extract import sample_frames; sample_frames(sys.argv[1])"
    elapsed, peak_mb = run_command([sys.executable, "-c", program, hour])
    note = f"640x360, 108,000 frames, {hour.stat().st_size / 2**20:,.0f} MB; took {elapsed:.1f} s"
    hour.unlink()
    yield Row(name="16 frames from a one-hour video", unit="MB", ours=peak_mb, target="under 1,000", note=note)


BENCHMARKS = {
    **{f"extract-{kind.lower()}": partial(end_to_end, kind) for kind in ("GIF", "MP4", "AVI")},
    "start-up": start_up,
    "decoding": decoding,
    "all-cached": all_cached,
    "scale": scale,
    "long-video": long_video,
    "spans": spans,
}
