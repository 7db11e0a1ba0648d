"""The three backbones alone, on pixels that are already on the device."""

import copy
import json
from collections.abc import Callable, Iterator

import numpy as np
import torch
from harness import Row, Setup, reserved_mb, seconds, start_memory_count
from materials import notes, scenery, vit_l_14
from peers import by_openvino, channels_last, has_openvino
from safetensors.torch import save_file

from reelqa.cache import FeatureSpec
from reelqa.cache.spec import LOW_PRECISIONS
from reelqa.extract.kinds import kind_of, make_spec
from reelqa.extract.networks.plain_i3d import PlainI3D
from reelqa.extract.pipeline.model_runner import can_run, load_runners, pick_devices, pick_dtype

CLIP_FLOPS = 162e9  # ViT-L/14, one frame


def pixels_for(setup: Setup, gpu_count: int, cpu_count: int) -> torch.Tensor:
    count = gpu_count if setup.on_gpu else cpu_count
    return torch.from_numpy(np.stack(list(scenery(224, 224, 3 * count))[::3])).to(setup.device)


def scaled(pixels: torch.Tensor, mean: tuple[float, ...], std: tuple[float, ...]) -> torch.Tensor:
    return (
        ((pixels / 255 - pixels.new_tensor(mean, dtype=torch.float32)) / torch.tensor(std).to(pixels.device))
        .movedim(-1, 1)
        .contiguous()
    )


@torch.inference_mode()
def rates(setup: Setup, contenders: dict[str, tuple[Callable, torch.Tensor]]) -> dict[str, float]:
    """Items a second, the median of three turns each. A GPU runs many batches in a row, so that its clock settles."""
    batches, times = 12 if setup.on_gpu else 1, {name: [] for name in contenders}
    for turn in range(3):
        for name, (model, batch) in contenders.items():
            work = lambda: [model(batch) for _ in range(batches)]  # noqa: B023, E731
            times[name].append(seconds(work, setup.device, repeats=1, warm_up=turn == 0) / len(batch))
    return {name: batches / float(np.median(taken)) for name, taken in times.items()}


def peers_of(setup: Setup, library: str, model: torch.nn.Module, images: torch.Tensor, kept: str) -> dict:
    dtype = pick_dtype("auto", images.device)
    name = f"{library}, {str(dtype).removeprefix('torch.')}, channels-last"
    fast, inputs = channels_last(copy.deepcopy(model), images, dtype)
    peers = {name: (fast, inputs)}
    if setup.on_gpu:
        torch.backends.cudnn.benchmark = True
        peers[f"{name}, compiled"] = torch.compile(fast), inputs
    elif has_openvino() and images.ndim == 4:
        peers["OpenVINO"] = by_openvino(lambda: model, setup.work / f"openvino-{kept}"), images
    return peers


def compared(setup: Setup, specs: list[FeatureSpec], pixels: torch.Tensor, exact: torch.Tensor, peers: dict) -> list:
    """For each spec, a row's figures. `exact` are the fp32 features of the first pixels."""
    runners, figures = {}, []
    for spec in specs:
        start_memory_count(setup)
        before = reserved_mb(setup)
        [runner] = load_runners(kind_of(spec), pick_devices(setup.device)[:1])
        cosines = torch.cosine_similarity(runner(pixels)[: len(exact)].double(), exact.double())
        agreement = f"cosine to fp32: mean {cosines.mean():.6f}, lowest {cosines.min():.6f}"
        runners[spec.id] = runner, pixels
        figures.append({"note": agreement, "peak_mb": before and reserved_mb(setup) - before})
    found = rates(setup, runners | peers)
    baselines = {name: found[name] for name in peers}
    return [own | {"ours": found[spec.id], "baselines": baselines} for spec, own in zip(specs, figures, strict=True)]


def gpu_flops() -> float:
    """Sustained, in a large fp16 matrix product."""
    square = torch.randn(8192, 8192, device="cuda", dtype=torch.float16)
    return 200 * 2 * 8192**3 / seconds(lambda: [square.mm(square).shape for _ in range(200)], "cuda", 1)


@torch.no_grad()
def clip_tower(setup: Setup) -> Iterator[Row]:
    import open_clip

    name, open_clip_name = vit_l_14(setup)
    pixels = pixels_for(setup, 256, 16)
    images = scaled(pixels, open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD)
    with torch.device(setup.device):
        model = open_clip.create_model(open_clip_name, device=setup.device).visual.eval()
    precisions = ["auto", *(low for low in LOW_PRECISIONS if can_run(low, pixels.device))]
    specs = [make_spec("clip", {"model": name}, precision) for precision in precisions]
    peers = peers_of(setup, "open_clip", model, images, "clip")
    limit = gpu_flops() / CLIP_FLOPS if setup.on_gpu else None
    exact = model(images[: 32 if setup.on_gpu else 4])
    for precision, figures in zip(precisions, compared(setup, specs, pixels, exact, peers), strict=True):
        is_standard = precision == "auto"
        target = "1.2x" if setup.on_gpu else "1x"
        yield Row(
            name="CLIP ViT-L/14 tower" + ("" if is_standard else f", {precision}"),
            unit="frames/s",
            target=target if is_standard else "",
            limit=limit and limit * (1 if is_standard else 2),
            **figures | {"note": notes(setup, figures["note"])},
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
    exact, peers = model.to(setup.device)(windows), peers_of(setup, "plain modules", model, windows, "i3d")
    [figures] = compared(setup, [make_spec("i3d", {"model": file})], pixels, exact, peers)
    yield Row(name="I3D, random weights", unit="windows/s", target="2x" if setup.on_gpu else "", **figures)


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
    exact, peers = model.to(setup.device).eval()(crops), peers_of(setup, "timm", model, crops, "resnet")
    [figures] = compared(setup, [make_spec("boxes", {"model": folder})], pixels, exact, peers)
    yield Row(name="ResNet-152, random weights", unit="crops/s", target="1.3x" if setup.on_gpu else "", **figures)


BENCHMARKS = {"clip-tower": clip_tower, "i3d": i3d, "resnet": resnet}
