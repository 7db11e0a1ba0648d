"""The three backbones alone, on pixels that are already on the device."""

import json
from collections.abc import Callable, Iterator

import numpy as np
import torch
from harness import Row, Setup, seconds
from materials import notes, scenery, vit_l_14
from safetensors.torch import save_file

from reelqa.cache import FeatureSpec
from reelqa.extract.kinds import kind_of, make_spec
from reelqa.extract.networks.plain_i3d import PlainI3D
from reelqa.extract.pipeline.model_runner import has_fp8, load_runners, pick_devices

CLIP_FLOPS = 162e9  # ViT-L/14, one frame


def pixels_for(setup: Setup, gpu_count: int, cpu_count: int) -> torch.Tensor:
    count = gpu_count if setup.device.startswith("cuda") else cpu_count
    return torch.from_numpy(np.stack(list(scenery(224, 224, 3 * count))[::3])).to(setup.device)


def scaled(pixels: torch.Tensor, mean: tuple[float, ...], std: tuple[float, ...]) -> torch.Tensor:
    return (
        ((pixels / 255 - pixels.new_tensor(mean, dtype=torch.float32)) / torch.tensor(std).to(pixels.device))
        .movedim(-1, 1)
        .contiguous()
    )


@torch.inference_mode()
def rate(setup: Setup, model: Callable, batch: torch.Tensor) -> float:
    """Items a second. A GPU runs many batches in a row, so that its clock settles under the load."""
    batches = 12 if batch.is_cuda else 1
    work = lambda: [model(batch) for _ in range(batches)]  # noqa: E731
    return batches * len(batch) / seconds(work, setup.device, repeats=2 if batch.is_cuda else 1)


def ours(
    setup: Setup, spec: FeatureSpec, pixels: torch.Tensor, exact: torch.Tensor, precision: str = "auto"
) -> tuple[dict, str]:
    """A row's figures for the product's backbone, and its agreement with the `exact` fp32 features."""
    before = torch.cuda.memory_allocated() if pixels.is_cuda else 0
    [backbone] = load_runners(kind_of(spec), pick_devices(setup.device)[:1], precision)
    if pixels.is_cuda:
        torch.cuda.reset_peak_memory_stats()
    figures = {"ours": rate(setup, backbone, pixels)}
    if pixels.is_cuda:
        figures["peak_mb"] = (torch.cuda.max_memory_allocated() - before) / 2**20
    cosine = torch.cosine_similarity(backbone(pixels)[: len(exact)].double(), exact.double()).min()
    return figures, f"lowest cosine to fp32 {cosine:.6f}"


@torch.no_grad()
def clip_tower(setup: Setup) -> Iterator[Row]:
    import open_clip

    name, open_clip_name = vit_l_14(setup)
    pixels = pixels_for(setup, 256, 2)
    images = scaled(pixels, open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD)
    with torch.device(setup.device):
        model = open_clip.create_model(open_clip_name, device=setup.device).visual.eval()
    exact = model(images[:32])
    dtype, limit = torch.float16 if pixels.is_cuda else torch.float32, None
    baseline = rate(setup, model.to(dtype), images.to(dtype))
    if pixels.is_cuda:
        square = torch.randn(8192, 8192, device=setup.device, dtype=dtype)
        limit = (
            200
            * 2
            * 8192**3
            / seconds(lambda: [square.mm(square).shape for _ in range(200)], setup.device, 1)
            / CLIP_FLOPS
        )
    for precision, target in [("auto", "1.45x"), ("fp8", "2x")][: 1 + has_fp8(pixels.device)]:
        figures, agreement = ours(setup, make_spec("clip", {"model": name}, precision), pixels, exact, precision)
        yield Row(
            name="CLIP ViT-L/14 tower" + (", fp8" if precision == "fp8" else ""),
            unit="frames/s",
            baseline=baseline,
            baseline_name=f"open_clip, {'fp16' if pixels.is_cuda else 'fp32'} weights",
            target=target if pixels.is_cuda else "",
            limit=limit and limit * (2 if precision == "fp8" else 1),
            note=notes(setup, agreement),
            **figures,
        )


@torch.no_grad()
def i3d(setup: Setup) -> Iterator[Row]:
    model, file = PlainI3D().eval(), setup.work / "i3d.pt"
    for weight in model.parameters():
        if weight.ndim > 1:
            torch.nn.init.kaiming_normal_(weight)
    torch.save(model.state_dict(), file)
    pixels = pixels_for(setup, 32 + 15, 16).unfold(0, 16, 1).movedim(-1, 1).contiguous()
    windows = scaled(pixels, (0.5,) * 3, (0.5,) * 3)
    figures, agreement = ours(setup, make_spec("i3d", {"model": file}), pixels, model.to(setup.device)(windows))
    yield Row(
        name="I3D",
        unit="windows/s",
        baseline=rate(setup, model, windows),
        baseline_name=f"fp32, batch {len(pixels)}",
        target="2.5x" if pixels.is_cuda else "",
        note=f"{agreement}; random weights",
        **figures,
    )


@torch.no_grad()
def resnet(setup: Setup) -> Iterator[Row]:
    import timm

    model, folder = timm.create_model("resnet152", num_classes=0, zero_init_last=False), setup.work / "resnet152"
    for name, weight in model.named_parameters():
        if name.endswith("bn3.weight"):
            weight.fill_(0.1)  # at 1, fifty random blocks outgrow fp16
    folder.mkdir(exist_ok=True)
    save_file(model.state_dict(), folder / "model.safetensors")
    config = {"architecture": "resnet152", "num_features": 2048, "pretrained_cfg": model.pretrained_cfg}
    (folder / "config.json").write_text(json.dumps(config))
    pixels = pixels_for(setup, 256, 8)
    crops = scaled(pixels, model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    figures, agreement = ours(
        setup, make_spec("boxes", {"model": folder}), pixels, model.to(setup.device).eval()(crops)
    )
    yield Row(
        name="ResNet-152",
        unit="crops/s",
        baseline=rate(setup, model, crops),
        baseline_name=f"timm, fp32, batch {len(pixels)}",
        target="3.5x" if pixels.is_cuda else "",
        note=f"{agreement}; random weights",
        **figures,
    )


BENCHMARKS = {"clip-tower": clip_tower, "i3d": i3d, "resnet": resnet}
