"""The CPU's stand-ins against PyTorch's own operators."""

from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from reelqa.common.onednn import can_pack, has_onednn
from reelqa.train.heads import cpu_kernels
from reelqa.train.heads.cpu_kernels import CpuKernels

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@pytest.fixture
def packing_fp32(monkeypatch):
    """Also on a CPU where that is not the faster way."""
    if not has_onednn(torch.device("cpu")):
        pytest.skip("needs an x86 CPU")
    monkeypatch.setattr(
        cpu_kernels, "can_pack", lambda device, dtype: dtype == torch.float32 or can_pack(device, dtype)
    )


@DTYPES
@pytest.mark.parametrize("p", [0.1, 0.5])
def test_dropout_is_unbiased_independent_and_follows_the_seed(dtype, p):
    x = torch.ones(501, 999, dtype=dtype).T.requires_grad_()
    with CpuKernels():
        torch.manual_seed(0)
        first, second = F.dropout(x, p), torch.nn.Dropout(p)(x)
        torch.manual_seed(0)
        assert torch.equal(F.dropout(x, p), first) and F.dropout(x, p, training=False) is x
    torch.manual_seed(0)
    plain = F.dropout(x, p)
    assert not torch.equal(first, plain)
    torch.testing.assert_close(first.unique(), plain.unique(), rtol=1e-4, atol=0)
    is_dropped = first == 0
    assert is_dropped.float().mean() == pytest.approx(p, abs=0.003)
    for other in second == 0, is_dropped.roll(1, 0), is_dropped.roll(1, 1):
        assert (is_dropped & other).float().mean() == pytest.approx(p * p, abs=0.003)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)


@pytest.mark.parametrize("form", ["none", "boolean", "bias"])
def test_attention_is_torchs_but_for_what_is_dropped(monkeypatch, form):
    torch.manual_seed(0)
    inputs = torch.randn(3, 2, 4, 9, 8, requires_grad=True)
    visible = (torch.rand(2, 1, 9, 9) < 0.5) | torch.eye(9, dtype=torch.bool)
    mask = {"none": None, "boolean": visible, "bias": visible.log()}[form]
    rates = []
    monkeypatch.setattr(cpu_kernels, "dropout", lambda x, p: rates.append(p) or x)
    with CpuKernels():
        ours = F.scaled_dot_product_attention(*inputs, attn_mask=mask, dropout_p=0.1, scale=0.7, is_causal=False)
    theirs = F.scaled_dot_product_attention(*inputs, mask, scale=0.7)
    assert rates == [0.1]
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(found.square().sum(), inputs) for found in (ours, theirs)))


def test_a_query_that_sees_nothing_gets_zeros_as_in_torch():
    with CpuKernels(), torch.autocast("cpu", torch.bfloat16):
        for mask in torch.zeros(5, 5, dtype=torch.bool), torch.full((5, 5), -torch.inf):
            assert not F.scaled_dot_product_attention(*torch.randn(3, 1, 2, 5, 8), mask, 0.1).any()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoints_gradient_has_the_dropout_of_its_forward_pass(reentrant):
    def dropped(x):
        return F.dropout(F.scaled_dot_product_attention(x.detach(), x.detach(), x, dropout_p=0.5), 0.5)

    x = torch.rand(8, 4, 16, 64, requires_grad=True)
    with CpuKernels():
        total = checkpoint(dropped, x, use_reentrant=reentrant).sum()
    total.backward()
    torch.testing.assert_close((x.grad * x).sum(), total)  # it is linear in the values


@DTYPES
@pytest.mark.parametrize("make", [torch.nn.Linear, lambda inputs, outputs: Conv1D(outputs, inputs)], ids=["", "gpt2"])
def test_packed_products_are_torchs_and_follow_a_changed_weight(packing_fp32, dtype, make):
    if not cpu_kernels.can_pack(torch.device("cpu"), dtype):
        pytest.skip("needs an x86 CPU with this type")
    torch.manual_seed(0)
    layer, x, kernels = make(130, 200), torch.randn(7, 39, 260)[..., ::2], CpuKernels()
    with torch.no_grad(), torch.autocast("cpu", dtype, dtype != torch.float32, cache_enabled=False):
        for version in 1, 2:
            layer.weight.normal_(std=0.1), layer.bias.normal_()
            with kernels:
                ours = layer(x)
            assert len(kernels._packed) == version
            torch.testing.assert_close(ours, layer(x))


@torch.no_grad()
def test_unusual_products_are_torchs(packing_fp32):
    weight, x = torch.nn.Parameter(torch.randn(160, 160) / 10), torch.randn(300, 160)
    with torch.inference_mode():
        unversioned = torch.nn.Parameter(weight.clone())

    def products():
        bias = x[:160, 0]
        return [
            *(F.linear(x, weight, other) for other in (bias, bias[:1], x)),
            *(F.linear(other, weight) for other in (x[0], x[:1], x[:0])),
            torch.addmm(bias, x, weight),
            F.linear(x, unversioned),
        ]

    with CpuKernels():
        ours = products()
    torch.testing.assert_close(ours, products())


@torch.no_grad()
def test_a_matrix_is_packed_once_in_nested_contexts_and_never_for_a_few_rows(monkeypatch):
    monkeypatch.setattr(cpu_kernels, "can_pack", lambda *_: True)
    monkeypatch.setattr(cpu_kernels, "PackedMatrix", packing := Mock())
    layer, counts = torch.nn.Linear(160, 160), []
    with cpu_kernels.cpu_kernels():
        for rows in 40, 300, 300:
            with cpu_kernels.cpu_kernels():
                layer(torch.zeros(rows, 160))
            counts.append(packing.call_count)
    assert counts == [0, 1, 1]
