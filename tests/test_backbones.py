"""Each backbone against its library's own result, on every device and at every precision that is here."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from tiny_backbones import boxes_spec, clip_spec, i3d_spec, make_clip, make_i3d, make_timm
from videos import decode_all

from reelqa.common.device import has_bf16
from reelqa.common.errors import ReelError
from reelqa.extract.kinds import i3d, kind_of
from reelqa.extract.networks import fused_layers as ops
from reelqa.extract.networks.i3d import I3D
from reelqa.extract.networks.plain_i3d import PlainI3D
from reelqa.extract.pipeline.model_runner import ModelRunner, can_run, pick_devices
from reelqa.extract.pipeline.one_video import as_runnable

CPU = torch.device("cpu")
gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
PATHS = [
    ("cpu", "fp32", 0.999999),
    ("cpu", "bf16", 0.998),
    pytest.param("cuda", "fp32", 0.999999, marks=gpu),
    pytest.param("cuda", "bf16", 0.998, marks=gpu),
    pytest.param("cuda", "auto", 0.9999, marks=gpu),
]
emulated = pytest.mark.skipif(not has_bf16(CPU), reason="emulated bf16 takes minutes for 3-D convolutions")
I3D_PATHS = [pytest.param(*path, marks=emulated) if path[:2] == ("cpu", "bf16") else path for path in PATHS]


def from_environment(name: str) -> Path:
    if not os.environ.get(name):
        pytest.skip(f"${name} is not set")
    return Path(os.environ[name])


def noise(*shape: int) -> torch.Tensor:
    """Blocks of random colour: unlike white noise, they give each image features of its own."""
    *outer, height, width = shape
    blocks = torch.randint(256, (*outer, height // 8, width // 8, 3), generator=torch.Generator().manual_seed(0))
    return blocks.repeat_interleave(8, -2).repeat_interleave(8, -3).to(torch.uint8)


def run(spec, pixels, device="cpu", precision="fp32") -> torch.Tensor:
    backbone = ModelRunner(kind_of(spec), kind_of(spec).weights(), pick_devices(device)[0], precision)
    return backbone(pixels.to(backbone.device)).cpu()


def agree(ours: torch.Tensor, theirs: torch.Tensor, cosine: float) -> None:
    assert torch.cosine_similarity(ours.double(), theirs.double()).min() >= cosine
    assert torch.allclose(ours.norm(dim=1), theirs.norm(dim=1), rtol=2 * (1 - cosine) ** 0.5)


@torch.no_grad()
def by_open_clip(folder: Path, pixels: torch.Tensor) -> torch.Tensor:
    import open_clip

    mean, std = torch.tensor(open_clip.OPENAI_DATASET_MEAN), torch.tensor(open_clip.OPENAI_DATASET_STD)
    model = open_clip.create_model(f"local-dir:{folder}").eval()
    return model.encode_image(((pixels / 255 - mean) / std).permute(0, 3, 1, 2))


@torch.no_grad()
def by_timm(name: str, pixels: torch.Tensor) -> torch.Tensor:
    import timm

    model = timm.create_model(name, pretrained=True, num_classes=0).eval()
    mean, std = (torch.tensor(model.pretrained_cfg[key]) for key in ("mean", "std"))
    return model(((pixels / 255 - mean) / std).permute(0, 3, 1, 2))


@pytest.mark.parametrize(("device", "precision", "cosine"), PATHS)
@pytest.mark.parametrize(
    "variant",
    [{}, {"quick_gelu": False}, {"pool_type": "avg"}, {"layers": [1, 1, 1, 1], "width": 16}],
    ids=["quick-gelu", "gelu", "other-vit", "resnet"],
)
def test_clip_matches_open_clip(tmp_path, variant, device, precision, cosine):
    folder, pixels = make_clip(tmp_path, **variant), noise(3, 64, 64)
    agree(run(clip_spec(str(folder)), pixels, device, precision), by_open_clip(folder, pixels), cosine)


@gpu
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(("precision", "cosine"), [("auto", 0.9999), ("bf16", 0.998), ("fp8", 0.995)])
def test_clip_with_the_shapes_that_the_kernels_take(tmp_path, monkeypatch, precision, cosine, fused):
    if not can_run(precision, pick_devices("cuda")[0]):
        pytest.skip("this GPU has no fp8")
    if not fused:
        monkeypatch.setattr(ops, "_kernels", lambda device: None)
    elif not ops._kernels(pick_devices("cuda")[0]):
        pytest.skip("needs an Ampere or newer GPU, and Triton")
    folder, pixels = make_clip(tmp_path, patch_size=4, width=256, head_width=64, layers=3), noise(5, 64, 64)
    agree(run(clip_spec(str(folder), precision), pixels, "cuda", precision), by_open_clip(folder, pixels), cosine)
    assert not ops._failed_kernels


def test_fp8_is_cached_apart_and_needs_its_hardware(tmp_path):
    folder = str(make_clip(tmp_path))
    assert len({clip_spec(folder, precision).id for precision in ("auto", "fp32", "fp16", "bf16")}) == 1
    assert clip_spec(folder, "fp8").id != clip_spec(folder).id
    with pytest.raises(ReelError, match="fp8 needs"):
        run(clip_spec(folder, "fp8"), noise(1, 64, 64), precision="fp8")


@pytest.mark.skipif(not can_run("int8", CPU), reason="needs an x86 CPU")
@pytest.mark.parametrize("has_bf16", sorted({False, has_bf16(CPU)}))
@pytest.mark.parametrize("variant", [{}, {"quick_gelu": False}, {"width": 96, "head_width": 32}], ids=str)
def test_int8_is_near_open_clip_whatever_else_is_in_the_batch(tmp_path, monkeypatch, variant, has_bf16):
    monkeypatch.setattr("reelqa.extract.pipeline.model_runner.has_bf16", lambda device: has_bf16)
    folder, pixels = make_clip(tmp_path, layers=3, **variant), noise(4, 64, 64)
    pixels[0] = 0
    ours = run(spec := clip_spec(str(folder), "int8"), pixels, precision="int8")
    agree(ours, by_open_clip(folder, pixels), 0.995)
    agree(run(spec, pixels[1:2], precision="int8"), ours[1:2], 0.9999)
    assert not torch.equal(ours, run(clip_spec(str(folder)), pixels, precision="auto"))


@pytest.mark.skipif(not can_run("int8", CPU), reason="needs an x86 CPU")
def test_int8_does_not_overflow_on_a_cpu_without_vnni():
    program = """if True:
        import torch
        from reelqa.extract.networks.cpu_layers import Int8Linear
        weight, x, total = torch.rand(96, 256) + 9, torch.rand(70, 256) + 9, torch.zeros(70, 96)
        Int8Linear(weight, None, torch.float32).add_to(total, x.clone())
        torch.testing.assert_close(total, x @ weight.T, rtol=0.01, atol=0)
    """
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}, check=True)


def test_int8_is_cached_apart_and_a_gpu_answers_with_standard_features(tmp_path, monkeypatch):
    folder, device = str(make_clip(tmp_path)), torch.device("cuda", 0)
    kind = kind_of(clip_spec(folder, "int8"))
    assert len({kind.spec.id, clip_spec(folder).id, clip_spec(folder, "fp8").id}) == 3
    with pytest.raises(ReelError, match="int8 needs .*--device cpu"):
        ModelRunner(kind, kind.weights(), device, "fp16")
    monkeypatch.setattr("reelqa.extract.pipeline.model_runner.pick_devices", lambda name: [device])
    assert as_runnable(kind, "cuda").spec == clip_spec(folder)


def test_the_batch_shrinks_until_it_fits(tmp_path):
    spec, pixels = clip_spec(str(make_clip(tmp_path))), noise(10, 64, 64)
    backbone = ModelRunner(kind_of(spec), kind_of(spec).weights(), CPU, "fp32")
    expected, model, room = backbone(pixels), backbone._fused, 3

    def small_memory(batch):
        if len(batch) > room:
            raise torch.OutOfMemoryError
        return model(batch)

    backbone._fused = small_memory
    assert torch.allclose(backbone(pixels), expected, atol=1e-5)
    room = 0
    with pytest.raises(ReelError, match="too little free memory"):
        backbone(pixels)


@pytest.mark.parametrize(
    ("local_rank", "local_ranks", "expected"), [(0, 1, [0, 1, 2, 3]), (1, 2, [1, 3]), (2, 4, [2]), (5, 8, [1])]
)
def test_ranks_divide_the_gpus(monkeypatch, local_rank, local_ranks, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    assert [device.index for device in pick_devices("cuda", local_rank, local_ranks)] == expected
    assert [device.index for device in pick_devices("cuda:1", local_rank, local_ranks)] == [1]


@pytest.mark.parametrize(("device", "precision", "cosine"), I3D_PATHS)
def test_i3d_matches_the_plain_network(tmp_path, device, precision, cosine):
    plain = PlainI3D().eval()
    file, pixels = make_i3d(tmp_path / "i3d.pt"), noise(2, 16, 32, 64)
    plain.load_state_dict(torch.load(file, weights_only=True))
    with torch.no_grad():
        agree(run(i3d_spec(file), pixels, device, precision), plain(pixels.movedim(-1, 1) / 127.5 - 1), cosine)


@pytest.fixture
def cricket(real_data):
    folder = real_data / "i3d"
    return torch.from_numpy(np.stack(decode_all(folder / "cricket.gif"))), np.load(folder / "expected.npz")


@pytest.mark.parametrize(("device", "precision", "cosine"), I3D_PATHS)
def test_i3d_feature_with_kinetics_weights(cricket, device, precision, cosine):
    frames, expected = cricket
    ours = run(i3d_spec(from_environment("REELQA_TEST_I3D")), frames[None, :16], device, precision)
    theirs = torch.from_numpy(expected["first16_feature"]).view(1, -1)
    agree(ours, theirs, cosine)
    assert precision != "fp32" or (ours - theirs).abs().max() < 1e-3


def test_i3d_logits_with_kinetics_weights(cricket):
    frames, expected = cricket
    weights = ops.read_weights(from_environment("REELQA_TEST_I3D"), CPU)
    padded = torch.cat([torch.full_like(frames[:1], 127.5, dtype=torch.float32), frames])  # SAME, for 79 frames
    pooled = torch.nn.functional.avg_pool3d(I3D(weights, torch.float32).feature_map(padded[None]), (2, 7, 7), 1)
    logits = weights["logits.conv3d.weight"].flatten(1) @ pooled.mean((0, 2, 3, 4)) + weights["logits.conv3d.bias"]
    assert np.abs(logits.numpy() - expected["logits"].ravel()).max() < 1e-3


@pytest.mark.parametrize("content", ["text", "other network", "wrong shape", "code"])
def test_a_file_that_is_not_i3d_is_refused(tmp_path, content):
    file = make_i3d(tmp_path / "weights.pt")
    weights = torch.load(file, weights_only=True) | {"Mixed_5c.b0.conv3d.weight": torch.zeros(384, 8, 1, 1, 1)}
    torch.save({"other network": {"fc.weight": torch.ones(1)}, "code": {"a": Path()}}.get(content, weights), file)
    if content == "text":
        file.write_text("<html>")
    with pytest.raises(ReelError, match="cannot load the i3d backbone"):
        ModelRunner(kind_of(i3d_spec(file)), file, CPU)


def test_i3d_weights_are_downloaded_once_and_verified(tmp_path, monkeypatch):
    served = tmp_path / "served.pt"
    monkeypatch.setattr(i3d.platformdirs, "user_cache_path", lambda name: tmp_path / name)
    monkeypatch.setattr(i3d, "URL", served.as_uri())
    with pytest.raises(ReelError, match="(?s)cannot download.*--i3d-weights"):
        i3d_spec()
    served.write_bytes(b"test content\n")
    with pytest.raises(ReelError, match="not the pinned file"):
        i3d_spec()
    monkeypatch.setattr(i3d, "GIT_BLOB", "d670460b4b4aece5915caf5c68d12f560a9fe3e4")  # by git hash-object
    spec = i3d_spec()
    served.unlink()
    assert i3d_spec() == spec
    assert spec.settings["weights"] == hashlib.sha256(b"test content\n").hexdigest()


@pytest.fixture(scope="module", params=["resnet152", "resnet10t"])
def box_model(request, tmp_path_factory):
    folder, pixels = make_timm(tmp_path_factory.mktemp("timm"), request.param), noise(2, 64, 64)
    return boxes_spec(str(folder)), pixels, by_timm(f"local-dir:{folder}", pixels)


@pytest.mark.parametrize(("device", "precision", "cosine"), PATHS)
def test_boxes_match_timm(box_model, device, precision, cosine):
    spec, pixels, expected = box_model
    assert spec.dim == expected.shape[1]
    agree(run(spec, pixels, device, precision), expected, cosine)


@pytest.mark.parametrize(("device", "precision", "cosine"), PATHS)
def test_boxes_match_timm_with_imagenet_weights(cricket, device, precision, cosine):
    pixels = cricket[0][::40]
    ours = run(boxes_spec("resnet50.a1_in1k"), pixels, device, precision)
    agree(ours, by_timm("resnet50.a1_in1k", pixels), min(cosine, 0.998))
