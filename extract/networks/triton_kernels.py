"""Triton kernels for the steps that PyTorch would run in several passes over memory. fused_layers.py calls them."""

# mypy: ignore-errors

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def _fit(y, dtype: tl.constexpr):
    if dtype == tl.float8e4nv:
        y = tl.clamp(y, -448.0, 448.0)
    return y.to(dtype)


@triton.jit(do_not_specialize=["rows"])
def _norm(x, offset, out, rows, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (column < WIDTH)
    y = tl.load(x + row * WIDTH + column, inside, 0.0).to(tl.float32) + tl.load(offset + column, column < WIDTH, 0.0)
    y = tl.where(inside, y - tl.sum(y, 1, keep_dims=True) / WIDTH, 0.0)
    y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) / WIDTH + eps)
    tl.store(out + row * WIDTH + column, _fit(y, out.dtype.element_ty), inside)


def norm(x: torch.Tensor, offset: torch.Tensor, dtype: torch.dtype, eps: float) -> torch.Tensor:
    rows, width = x.shape
    out = torch.empty_like(x, dtype=dtype)
    _norm[(triton.cdiv(rows, 4),)](x, offset, out, rows, eps, width, triton.next_power_of_2(width), 4)
    return out


@triton.jit
def _attend(qkv, out, first, WIDTH: tl.constexpr, TOKENS: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr):
    """One head's output for the tokens from `first`. The class token's key opens the running softmax."""
    query, channel = first + tl.arange(0, QUERIES)[:, None], tl.arange(0, 64)[None, :]
    scale: tl.constexpr = 64**-0.5 * 1.4426950408889634  # for exp2
    q = tl.load(qkv + query * 3 * WIDTH + channel)
    top = tl.sum(q.to(tl.float32) * tl.load(qkv + WIDTH + channel).to(tl.float32), 1) * scale
    total = tl.full([QUERIES], 1.0, tl.float32)
    mixed = tl.zeros([QUERIES, 64], tl.float32) + tl.load(qkv + 2 * WIDTH + channel).to(tl.float32)
    for start in range(1, TOKENS, KEYS):
        keys = qkv + (start + tl.arange(0, KEYS)[:, None]) * 3 * WIDTH + WIDTH + channel
        scores = tl.dot(q, tl.load(keys).T)
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        weights, fade = tl.exp2(scores * scale - new_top[:, None]), tl.exp2(top - new_top)
        total = total * fade + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(q.dtype), tl.load(keys + WIDTH), mixed * fade[:, None])
        top = new_top
    end = tl.where(first > 0, TOKENS, 1)  # the class token's tile stores that token alone
    tl.store(out + query * WIDTH + channel, (mixed / total[:, None]).to(q.dtype), query < end)


@triton.jit
def _attention(qkv, out, WIDTH: tl.constexpr, TOKENS: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr):
    block, head, image = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    qkv += image * TOKENS * 3 * WIDTH + head * 64
    out += image * TOKENS * WIDTH + head * 64
    if block == TOKENS // QUERIES:
        _attend(qkv, out, block * 0, WIDTH, TOKENS, 16, KEYS)
    else:
        _attend(qkv, out, 1 + block * QUERIES, WIDTH, TOKENS, QUERIES, KEYS)


def attention(qkv: torch.Tensor) -> torch.Tensor:
    """[images, 1 + 64n, 3, heads, 64] -> [images, 1 + 64n, heads * 64].

    Library kernels pad 257 tokens to 384 on both sides. With the class token set apart, every tile is full.
    """
    images, tokens, _, heads, _ = qkv.shape
    out = qkv.new_empty(images, tokens, heads * 64)
    _attention[tokens // 64 + 1, heads, images](qkv, out, heads * 64, tokens, 64, 64)
    return out


@triton.jit(do_not_specialize=["rows"])
def _linear(x, weight, out, bias, scale, rows, N: tl.constexpr, K: tl.constexpr, SILU: tl.constexpr):
    TILE_M: tl.constexpr = x.block_shape[0]
    TILE_N: tl.constexpr = weight.block_shape[0]
    TILE_K: tl.constexpr = x.block_shape[1]
    tile = tl.program_id(0)
    m, n = tile // (N // TILE_N) * TILE_M, tile % (N // TILE_N) * TILE_N
    y = tl.zeros([TILE_M, TILE_N], tl.float32)
    for k in range(0, K, TILE_K):
        y = tl.dot(x.load([m, k]), weight.load([n, k]).T, y)
    if SILU:
        y = y * scale + tl.load(bias + n + tl.arange(0, TILE_N)[None, :]).to(tl.float32)
        y = tl.fdiv(y, 1 + tl.exp(-y))
    else:
        y = y * scale + out.load([m, n]).to(tl.float32)
    out.store([m, n], _fit(y, out.dtype))


def linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    scale: float,
    out: torch.Tensor,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """With a bias, out = silu(scale * x @ weight.T + bias); without, out += scale * x @ weight.T. For Hopper."""
    # With small tiles two blocks share a multiprocessor, and one's SiLU hides behind the other's products.
    m, n, k, rows = 128, 256 if bias is None else 128, 128 // x.element_size(), len(x)
    tiles = map(TensorDescriptor.from_tensor, (x, weight, out), ([m, k], [n, k], [m, n]), strict=True)
    grid = (triton.cdiv(rows, m) * (len(weight) // n),)
    _linear[grid](*tiles, bias, scale, rows, *weight.shape, bias is not None, num_warps=n // 32, num_stages=3)
    return out


@triton.jit(do_not_specialize=["cells", "T", "H", "W"])
def _max_pool(x, out, cells, T, H, W, C, KT: tl.constexpr, KS: tl.constexpr, ST: tl.constexpr, SS: tl.constexpr):
    cell = tl.program_id(0) * 32 + tl.arange(0, 32)[:, None]
    channel = tl.program_id(1) * 64 + tl.arange(0, 64)[None, :]
    inside = (cell < cells) & (channel < C)
    row, plane = cell // (W // SS), cell // (W // SS * (H // SS))
    t0, h0, w0 = plane % (T // ST) * ST, row % (H // SS) * SS, cell % (W // SS) * SS
    x += (((plane // (T // ST) * T + t0) * H + h0) * W + w0).to(tl.int64) * C + channel
    top = tl.zeros([32, 64], x.dtype.element_ty)
    for t in tl.static_range(-((KT - ST) // 2), KT - (KT - ST) // 2):
        for h in tl.static_range(-((KS - SS) // 2), KS - (KS - SS) // 2):
            for w in tl.static_range(-((KS - SS) // 2), KS - (KS - SS) // 2):
                there = (t0 + t >= 0) & (t0 + t < T) & (h0 + h >= 0) & (h0 + h < H) & (w0 + w >= 0) & (w0 + w < W)
                value = tl.load(x + ((t * H + h) * W + w) * C, inside & there, 0.0)
                top = tl.maximum(top, value, tl.PropagateNan.ALL).to(top.dtype)
    tl.store(out + cell.to(tl.int64) * C + channel, top, inside)


def max_pool(x: torch.Tensor, kernel: tuple[int, int], stride: tuple[int, int]) -> torch.Tensor:
    x = x.permute(0, 2, 3, 4, 1).contiguous()
    batch, frames, height, width, channels = x.shape
    out = x.new_empty(batch, frames // stride[0], height // stride[1], width // stride[1], channels)
    cells = out.numel() // channels
    _max_pool[triton.cdiv(cells, 32), triton.cdiv(channels, 64)](x, out, cells, *x.shape[1:], *kernel, *stride)
    return out.permute(0, 4, 1, 2, 3)
