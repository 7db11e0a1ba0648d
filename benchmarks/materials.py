"""Videos and weights for the stage-one benchmarks."""

import json
import os
import struct
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from itertools import islice
from pathlib import Path
from random import Random
from typing import NamedTuple

import av
import numpy as np
from harness import Setup
from PIL import Image

from reelqa.common.files import file_sha256


class Sort(NamedTuple):
    """Videos like those of one data set. Each takes one of the sizes and rates, and a length in the range."""

    suffix: str
    codec: str
    sizes: list[tuple[int, int]]
    rates: list[int]
    seconds: tuple[float, float]
    options: dict[str, str]
    count: int = 32


SORTS = {  # TGIF, MSR-VTT, MSVD and a phone
    "GIF": Sort(".gif", "gif", [(245, 138), (250, 250), (320, 180), (400, 225), (500, 281)], [10, 15], (1.6, 4), {}),
    "MP4": Sort(".mp4", "libx264", [(320, 240)], [24, 25, 30], (10, 20), {"preset": "fast", "b": "350k"}),
    "AVI": Sort(
        ".avi",
        "libx264",
        [(320, 240), (480, 270), (480, 360), (640, 360), (640, 480)],
        [25, 30],
        (4, 15),
        {"preset": "veryfast", "profile": "main", "bf": "0", "b": "500k"},
    ),
    "1080p": Sort(".mp4", "libx264", [(1920, 1080)], [30], (5, 5), {"preset": "superfast", "b": "6M"}, count=2),
}
ENOUGH = 12  # given videos of a sort, for them to be used as they are
VIT_B_32 = {
    "embed_dim": 512,
    "quick_gelu": True,
    "vision_cfg": {"image_size": 224, "layers": 12, "width": 768, "patch_size": 32},
    "text_cfg": {"width": 512, "heads": 8, "layers": 12},
}
VIT_L_14 = {
    "embed_dim": 768,
    "quick_gelu": True,
    "vision_cfg": {"image_size": 224, "layers": 24, "width": 1024, "patch_size": 14},
    "text_cfg": {"width": 768, "heads": 12, "layers": 12},
}
TINY_VIT = {
    "embed_dim": 32,
    "quick_gelu": True,
    "vision_cfg": {"image_size": 32, "layers": 1, "width": 64, "patch_size": 16},
    "text_cfg": {"width": 32, "heads": 2, "layers": 1},
}


def scenery(width: int, height: int, count: int, seed: int = 0) -> Iterator[np.ndarray]:
    """A camera's pan over smooth random colours."""
    colours = np.random.default_rng(seed).integers(256, size=(24, 32, 3), dtype=np.uint8)
    ground = np.asarray(Image.fromarray(colours).resize((2 * width, 2 * height), Image.Resampling.BICUBIC))
    for number in range(count):
        left, top = int(width * (1 + np.sin(number / 70)) / 2), int(height * (1 + np.cos(number / 110)) / 2)
        yield np.ascontiguousarray(ground[top : top + height, left : left + width])


def footage(source: Path, first: int) -> Iterator[av.VideoFrame]:
    """A video's frames from one of its first, again and again."""
    while True:
        with av.open(source) as container:
            yield from islice(container.decode(video=0), first, None)
        first = 0


def make_video(
    path: Path, codec: str, width: int, height: int, count: int, rate: int, options: dict, source: Path | None = None
) -> Path:
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    generated = (av.VideoFrame.from_ndarray(pixels, "rgb24") for pixels in scenery(width, height, count, count))
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, rate, options=options, width=width, height=height)
        stream.codec_context.pix_fmt = "rgb8" if codec == "gif" else "yuv420p"
        for number, frame in enumerate(islice(footage(source, count % 50), count) if source else generated):
            frame = frame.reformat(width, height, stream.codec_context.pix_fmt)
            frame.pts, frame.time_base, frame.pict_type = number, Fraction(1, rate), 0
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def samples(setup: Setup, kind: str) -> tuple[list[Path], str]:
    """Different videos of a sort, and words that say where they are from."""
    sort = SORTS[kind]
    given = sorted(setup.videos.rglob("[!.]*"))[:200] if setup.videos else []
    films = [path for path in given if path.suffix in (".mp4", ".avi")]
    found = [path for path in given if path.suffix == sort.suffix and (_height(path) >= 1080) == (kind == "1080p")]
    if len(found) >= min(ENOUGH, sort.count):
        return found[: sort.count], f"{len(found[: sort.count])} given videos"
    random, jobs = Random(0), []
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for number in range(sort.count):
            path, rate = setup.work / "samples" / f"{kind}-{number}{sort.suffix}", random.choice(sort.rates)
            shape = *random.choice(sort.sizes), round(rate * random.uniform(*sort.seconds)), rate
            source = films[number % len(films)] if films else None
            jobs.append(pool.submit(make_video, path, sort.codec, *shape, sort.options, source))
    return [job.result() for job in jobs], f"{sort.count} videos {'encoded from given ones' if films else 'generated'}"


def _height(path: Path) -> int:
    with av.open(path) as container:
        return container.streams.video[0].height


def copies(sources: list[Path], count: int, folder: Path) -> Path:
    """`count` copies that each carry a different comment, so that the cache cannot take them for one video."""
    folder.mkdir(parents=True, exist_ok=True)
    contents = [source.read_bytes() for source in sources]
    for number in range(count):
        suffix, content, mark = sources[number % len(sources)].suffix, contents[number % len(sources)], b"%08d" % number
        if suffix == ".gif":
            content = content[:-1] + b"!\xfe\x08" + mark + b"\0;"
        else:
            content += (b"JUNK" + struct.pack("<I", 8) if suffix == ".avi" else struct.pack(">I4s", 16, b"free")) + mark
        (folder / f"{number:05}{suffix}").write_bytes(content)
    return folder


def random_clip(folder: Path, config: dict, device: str = "cpu") -> str:
    """An open_clip folder whose weights file is named by its hash, as in the hub's cache."""
    if not (folder / "open_clip_config.json").exists():
        import open_clip
        import torch
        from safetensors.torch import save_file

        (folder / "blobs").mkdir(parents=True, exist_ok=True)
        with torch.device(device):
            save_file(open_clip.CLIP(**config).state_dict(), folder / "new")
        blob = (folder / "new").rename(folder / "blobs" / file_sha256(folder / "new"))
        os.symlink(blob.absolute(), folder / "open_clip_model.safetensors")
        (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config, "preprocess_cfg": {}}))
    return str(folder)


def vit_l_14(setup: Setup) -> tuple[str, str]:
    """The model's name for reelqa, and its name for open_clip."""
    if setup.random_weights:
        folder = random_clip(setup.work / "vit-l-14", VIT_L_14, setup.device)
        return folder, f"local-dir:{folder}"
    return "ViT-L-14", "hf-hub:timm/vit_large_patch14_clip_224.openai"


def notes(setup: Setup, *parts: str) -> str:
    return "; ".join(filter(None, [*parts, "random weights" if setup.random_weights else ""]))
