"""The Triton kernels against PyTorch in fp32, on a GPU and in Triton's interpreter, and the way out when one fails."""

import runpy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from reelqa.extract.networks import fused_layers as ops
from reelqa.extract.pipeline.model_runner import can_run

TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 2e-2}


def interpreted_kernels(monkeypatch) -> SimpleNamespace:
    """A copy of kernels.py that NumPy runs. TRITON_INTERPRET would have to be set before anything imports Triton."""
    if torch.cuda.is_available():
        pytest.skip("the interpreter leaves Triton unable to compile for the GPU in this process")
    triton = pytest.importorskip("triton")
    from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

    def widened(tile):
        """The interpreter keeps bf16 as its bits, and would multiply them as integers."""
        if tile.dtype != triton.language.bfloat16:
            return tile
        return TensorHandle((tile.data.astype(np.uint32) << 16).view(np.float32), triton.language.float32)

    dot = InterpreterBuilder.create_dot
    monkeypatch.setattr(InterpreterBuilder, "create_dot", lambda s, a, b, *rest: dot(s, widened(a), widened(b), *rest))
    monkeypatch.setattr(triton.JITFunction, "__call__", lambda s, *a, **k: InterpretedFunction(s.fn)(*a, **k))
    monkeypatch.setattr(triton.JITFunction, "run", lambda s, *a, **k: InterpretedFunction(s.fn).run(*a, **k))
    return SimpleNamespace(**runpy.run_path(ops.__file__.replace("fused_layers.py", "triton_kernels.py")))


@pytest.fixture(params=["interpreter", "gpu"])
def device(request):
    if request.param == "gpu" and not (torch.cuda.is_available() and ops._kernels(torch.device("cuda"))):
        pytest.skip("needs an Ampere or newer GPU, and Triton")
    torch.manual_seed(0)
    return torch.device("cuda" if request.param == "gpu" else "cpu")


@pytest.fixture
def kernels(device, monkeypatch):
    """Called directly, so that PyTorch cannot stand in for them."""
    return ops._kernels(device) if device.type == "cuda" else interpreted_kernels(monkeypatch)


def assert_close(ours, theirs, tolerance):
    torch.testing.assert_close(ours.float(), theirs, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_norm_kernel(kernels, device, dtype):
    x, offset = torch.randn(7, 80, device=device).to(dtype), torch.randn(80, device=device)
    expected = F.layer_norm(x.float() + offset, (80,))
    assert_close(kernels.norm(x, offset, dtype, 1e-5), expected, TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_attention_kernel(kernels, device, dtype):
    for tokens in (65, 257, 577) if device.type == "cuda" else (129,):
        qkv = torch.randn(2, tokens, 3, 2, 64, device=device).to(dtype)
        expected = F.scaled_dot_product_attention(*qkv.float().permute(2, 0, 3, 1, 4)).transpose(1, 2).flatten(2)
        assert_close(kernels.attention(qkv), expected, TOLERANCES[dtype])


@pytest.mark.parametrize(("kernel", "stride"), [((1, 3), (1, 2)), ((3, 3), (1, 1)), ((3, 3), (2, 2)), ((2, 2), (2, 2))])
def test_max_pool_kernel(kernels, device, kernel, stride):
    x = torch.rand((3, 80, 4, 14, 10) if device.type == "cuda" else (2, 8, 4, 2, 4), device=device).half()
    assert torch.equal(kernels.max_pool(x, kernel, stride).float(), ops.max_pool(x.float(), kernel, stride))


@pytest.mark.parametrize(
    ("operands", "activations", "stream"),
    [
        (torch.float16, torch.float16, torch.float16),
        (torch.bfloat16, torch.bfloat16, torch.float32),
        (ops.FP8, torch.float16, torch.float16),
    ],
    ids=["fp16", "bf16", "fp8"],
)
def test_linear_kernel(kernels, device, operands, activations, stream):
    if device.type == "cuda" and not (ops._is_hopper(device) and can_run("fp8", device)):
        pytest.skip("needs a Hopper GPU")
    x, weight = (torch.randn(rows, 256, device=device).to(operands) for rows in (130, 256))
    bias, residual = torch.randn(256, device=device).to(activations), torch.randn(130, 256, device=device).to(stream)
    product, tolerance = x.float() @ weight.float().T / 16, 2e-2 if operands == ops.FP8 else TOLERANCES[activations]
    activated = kernels.linear(x, weight, 1 / 16, torch.empty_like(residual, dtype=activations), bias)
    assert_close(activated, F.silu(product + bias), tolerance)
    assert_close(kernels.linear(x, weight, 1 / 16, residual.clone()), residual + product, tolerance)


def layers() -> dict[str, torch.Tensor]:
    """The result of every layer that has a kernel, in bf16."""
    torch.manual_seed(0)
    x, weight, residual = torch.randn(5, 256).bfloat16(), torch.randn(256, 256) / 16, torch.randn(5, 256)
    ops.Linear(weight, None, x.dtype).add_to(residual, x)
    return {
        "add_to": residual,
        "activated": ops.Linear(weight, weight[0], x.dtype).activated(x, True, x.dtype),
        "norm": ops.norm(x, weight[1], x.dtype),
        "attention": ops.attention(torch.randn(1, 65, 3, 1, 64).bfloat16()),
        "max_pool": ops.max_pool(x.abs().view(1, 5, 4, 8, 8), (1, 3), (1, 2)),
    }


def use_kernels(monkeypatch, run_kernel) -> list[str]:
    """Make the CPU pass for a Hopper whose kernels are `run_kernel(name, ...)`. Returns the names, as they are run."""
    called = []

    class Kernels:
        def __getattr__(self, name):
            called.append(name)
            return lambda *arguments: run_kernel(name, *arguments)

    monkeypatch.setattr(ops, "_kernels", lambda device: Kernels())
    monkeypatch.setattr(ops, "_is_hopper", lambda device: True)
    monkeypatch.setattr(ops, "_failed_kernels", set())
    return called


def test_the_layers_reach_their_kernels_in_bf16(monkeypatch):
    plain, kernels = layers(), interpreted_kernels(monkeypatch)
    called = use_kernels(monkeypatch, lambda name, *arguments: getattr(kernels, name)(*arguments))
    torch.testing.assert_close(layers(), plain, atol=3e-2, rtol=3e-2)
    assert called == ["linear", "linear", "norm", "attention", "max_pool"] and not ops._failed_kernels


def test_a_kernel_that_does_not_compile_gives_way_to_pytorch(monkeypatch, capsys):
    def fail(name, *arguments):
        raise RuntimeError("PassManager::run failed")

    plain, called = layers(), use_kernels(monkeypatch, fail)
    for _ in range(2):
        torch.testing.assert_close(layers(), plain, atol=0, rtol=0)
    assert called == ["linear", "norm", "attention", "max_pool"]
    assert capsys.readouterr().err.count("PassManager::run failed); using PyTorch") == 4


def test_lack_of_memory_is_not_held_against_a_kernel(monkeypatch):
    def fail(name, *arguments):
        raise torch.OutOfMemoryError

    use_kernels(monkeypatch, fail)
    with pytest.raises(torch.OutOfMemoryError):
        layers()
    assert not ops._failed_kernels
