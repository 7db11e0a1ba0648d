"""The baseline for `extract`: PyAV in order, open_clip's PIL transform, a worker for each core, large batches.

Usage: plain_extract.py VIDEOS OPEN_CLIP_NAME DEVICE WAY OUT.npy
WAY is the weights' type (float16, bfloat16, float32), or a folder in which OpenVINO keeps its model.
"""

import os
import sys
from collections.abc import Callable
from pathlib import Path

import av
import numpy as np
import torch
from peers import by_openvino
from PIL import Image
from torchvision import transforms

CLIP_TRANSFORM = transforms.Compose(  # open_clip's, which takes seconds to import where only OpenVINO is needed
    [
        transforms.Resize(224, transforms.InterpolationMode.BICUBIC),
        transforms.CenterCrop(224),
        transforms.ToTensor(),
        transforms.Normalize((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),
    ]
)


def sixteen_frames(path: Path) -> list[Image.Image]:
    with av.open(path) as container:
        stream = container.streams.video[0]
        stream.thread_count = 1  # the workers already fill the cores
        wanted = np.linspace(0, stream.frames - 1, 16).round().astype(int).tolist()
        kept = {n: frame.to_image(threads=1) for n, frame in enumerate(container.decode(stream)) if n in wanted}
    return [kept.get(index, kept[max(kept)]) for index in wanted]  # a header may promise too many


class Videos(torch.utils.data.Dataset):
    def __init__(self, folder: str, transform: Callable, dtype: torch.dtype) -> None:
        self.paths = sorted(path for path in Path(folder).iterdir() if path.suffix != ".csv")
        self.transform, self.dtype = transform, dtype

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.stack([self.transform(frame) for frame in sixteen_frames(self.paths[index])]).to(self.dtype)


def load(name: str, device: str, way: str) -> tuple[Callable, torch.dtype]:
    def tower() -> torch.nn.Module:
        import open_clip

        with torch.device(device):  # its random weights are then drawn there, which is faster
            return open_clip.create_model(name, device=device).visual.eval()

    if os.sep in way:
        return by_openvino(tower, Path(way)), torch.float32
    return tower().to(getattr(torch, way)), getattr(torch, way)


@torch.no_grad()
def extract(folder: str, name: str, device: str, way: str) -> torch.Tensor:
    """[videos, 16, dim], in the order of the files' names."""
    on_gpu = device.startswith("cuda")
    model, dtype = load(name, device, way)
    videos = Videos(folder, CLIP_TRANSFORM, dtype)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    loader = torch.utils.data.DataLoader(videos, None, num_workers=cores, pin_memory=on_gpu, prefetch_factor=4)
    batch, features = [], []
    for number, frames in enumerate(loader, 1):
        batch.append(frames.to(device, non_blocking=True))
        if len(batch) == (16 if on_gpu else 1) or number == len(videos):
            features.append(model(torch.cat(batch)).half())
            batch = []
    return torch.cat(features).unflatten(0, (-1, 16))


if __name__ == "__main__":
    np.save(sys.argv[5], extract(*sys.argv[1:5]).cpu().numpy())
