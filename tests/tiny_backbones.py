"""Tiny random backbones, saved in the layouts that the hub uses, so that tests take the real code paths."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from reelqa.extract.kinds import make_spec


def clip_spec(model, precision="auto"):
    return make_spec("clip", {"model": model}, precision)


def i3d_spec(file="rgb_imagenet.pt"):
    return make_spec("i3d", {"model": file})


def boxes_spec(model):
    return make_spec("boxes", {"model": model})


def make_clip(folder: Path, seed: int = 0, *, quick_gelu: bool = True, **vision) -> Path:
    """Write an open_clip model with 32-d embeddings to `folder`. `vision` changes the image tower's settings."""
    import open_clip

    config = {
        "embed_dim": 32,
        "quick_gelu": quick_gelu,
        "vision_cfg": {"image_size": 64, "patch_size": 16, "width": 64, "head_width": 32, "layers": 2} | vision,
        "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 32, "heads": 2, "layers": 1},
    }
    preprocess = {
        "mean": list(open_clip.OPENAI_DATASET_MEAN),
        "std": list(open_clip.OPENAI_DATASET_STD),
        "interpolation": "bicubic",
        "resize_mode": "shortest",
    }
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        _save(open_clip.CLIP(**config), folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config, "preprocess_cfg": preprocess}))
    return folder


def make_open_clip(folder: Path, config: dict) -> Path:
    """Write a model of any of open_clip's families to `folder`. `config` is its "model_cfg"."""
    import open_clip

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = open_clip.create_model(f"local-dir:{folder}", pretrained_text=False)
        _save(model, folder / "open_clip_model.safetensors")
    return folder


def make_timm(folder: Path, architecture: str = "resnet10t", seed: int = 0, size: int = 64) -> Path:
    """Write a timm model for crops of `size` pixels to `folder`."""
    import timm

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = timm.create_model(architecture)
        _save(model, folder / "model.safetensors")
    config = {
        "architecture": architecture,
        "num_classes": model.num_classes,
        "num_features": model.num_features,
        "pretrained_cfg": model.pretrained_cfg | {"input_size": [3, size, size]},
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def make_i3d(file: Path, seed: int = 0) -> Path:
    """Write random weights with the names and shapes of `rgb_imagenet.pt`. I3D has no smaller form."""
    from reelqa.extract.networks.i3d import units

    generator, weights = torch.Generator().manual_seed(seed), {}
    for name, outputs, inputs, size in units():
        kernel = torch.randn(outputs, inputs, size, size, size, generator=generator)
        weights[f"{name}.conv3d.weight"] = kernel * (2 / kernel[0].numel()) ** 0.5
        for part, middle in {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}.items():
            weights[f"{name}.bn.{part}"] = middle + torch.rand(outputs, generator=generator) * 0.2 - 0.1
    file.parent.mkdir(parents=True, exist_ok=True)
    torch.save(weights, file)
    return file


def make_videomae(folder: Path) -> Path:
    from transformers import VideoMAEConfig, VideoMAEForVideoClassification

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    torch.manual_seed(0)
    config = VideoMAEConfig(image_size=32, patch_size=16, num_frames=4, initializer_range=0.1, **sizes)
    VideoMAEForVideoClassification(config).save_pretrained(folder)
    pixels = {"size": 32, "crop_size": 32, "image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels))
    return folder


def _save(model: torch.nn.Module, file: Path) -> None:
    # Fresh biases and norms are all 0 or 1, which would hide a mistake in folding them.
    state = model.state_dict()
    for name, value in state.items():
        if value.ndim == 1 and value.is_floating_point():
            value.add_(torch.rand_like(value) * 0.2 - (0 if name.endswith("running_var") else 0.1))
    file.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: value.contiguous().clone() for name, value in state.items()}, file)
