"""The baseline for `extract`: PyAV in order, open_clip's PIL transform, a worker for each core, large batches.

Usage: plain_extract.py VIDEOS OPEN_CLIP_NAME DEVICE OUT.npy
"""

import os
import sys
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import av
import numpy as np
import open_clip
import torch
from PIL import Image


def sixteen_frames(path: Path) -> list[Image.Image]:
    with av.open(path) as container:
        stream = container.streams.video[0]
        stream.thread_count = 1  # the workers already fill the cores
        wanted = np.linspace(0, stream.frames - 1, 16).round().astype(int).tolist()
        kept = {n: frame.to_image(threads=1) for n, frame in enumerate(container.decode(stream)) if n in wanted}
    return [kept.get(index, kept[max(kept)]) for index in wanted]  # a header may promise too many


class Videos(torch.utils.data.Dataset):
    def __init__(self, folder: str, transform: Callable) -> None:
        self.paths, self.transform = sorted(Path(folder).iterdir()), transform

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.stack([self.transform(frame) for frame in sixteen_frames(self.paths[index])])


@torch.inference_mode()
def main(folder: str, name: str, device: str, out: str) -> None:
    on_gpu = device.startswith("cuda")
    model, _, transform = open_clip.create_model_and_transforms(name, device=device)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    videos = torch.utils.data.DataLoader(
        Videos(folder, transform), None, num_workers=cores, pin_memory=on_gpu, prefetch_factor=4
    )
    batch, features = [], []
    with torch.autocast("cuda", torch.float16) if on_gpu else nullcontext():
        for number, frames in enumerate(videos, 1):
            batch.append(frames.to(device, non_blocking=True))
            if len(batch) == (16 if on_gpu else 1) or number == len(videos):
                features.append(model.eval().encode_image(torch.cat(batch)).half())
                batch = []
    np.save(out, torch.cat(features).cpu().numpy())


if __name__ == "__main__":
    main(*sys.argv[1:])
