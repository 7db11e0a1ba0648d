"""Videos and weights for the stage-one benchmarks."""

import json
import os
import struct
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
from harness import Setup
from PIL import Image

from reelqa.common.files import file_sha256

# Suffix, codec, width, height, frames, rate and encoder options: like TGIF, MSR-VTT, MSVD and a phone.
KINDS = {
    "GIF": (".gif", "gif", 320, 180, 30, 10, {}),
    "MP4": (".mp4", "libx264", 320, 240, 450, 30, {"preset": "fast", "b": "350k"}),
    "AVI": (".avi", "libx264", 480, 360, 270, 30, {"preset": "veryfast", "profile": "main", "bf": "0", "b": "500k"}),
    "1080p": (".mp4", "libx264", 1920, 1080, 150, 30, {"preset": "superfast", "b": "6M"}),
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


def make_video(path: Path, codec: str, width: int, height: int, count: int, rate: int, options: dict) -> Path:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with av.open(path, "w") as container:
            stream = container.add_stream(codec, rate, options=options, width=width, height=height)
            stream.codec_context.pix_fmt = "rgb8" if codec == "gif" else "yuv420p"
            for pixels in scenery(width, height, count):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
            container.mux(stream.encode())
    return path


def samples(setup: Setup, kind: str) -> tuple[list[Path], str]:
    """Up to 16 different videos of a kind, and words that say where they are from."""
    suffix, *encoding = KINDS[kind]
    found = sorted(setup.videos.rglob(f"[!.]*{suffix}")) if setup.videos else []
    if suffix == ".mp4":
        found = [path for path in found[:200] if (_height(path) >= 1080) == (kind == "1080p")]
    if found:
        return found[:16], f"{len(found[:16])} given videos"
    return [make_video(setup.work / "samples" / f"{kind}{suffix}", *encoding)], "a generated video"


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
