"""Eight operators whose fast plan is far from their loops: scans, narrow types, grouped rows and scatters."""

import math
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from numpy.random import Generator

from benchmarks.libraries import functional, ml_dtypes, torch
from benchmarks.rows import (
    Array,
    Function,
    Row,
    normal,
    with_backward,
)
from benchmarks.tables.training import TRAINING, operator
from hybrid import exp, float32, grid, output_tensor

GROUP = 128  # the weights that share a scale


def causal_online(q, k, v):
    B, H, T, D = q.shape
    o = output_tensor(q.shape, q.dtype)
    for b in range(B):
        for h in range(H):
            for i in range(T):
                m = -np.inf
                total = 0.0
                acc = np.zeros(D, np.float32)
                for j in range(i + 1):
                    s = np.dot(q[b, h, i], k[b, h, j]) / math.sqrt(D)
                    m_new = max(m, s)
                    p = exp(s - m_new)
                    c = exp(m - m_new)
                    total = total * c + p
                    acc = acc * c + p * v[b, h, j]
                    m = m_new
                o[b, h, i] = acc / total
    return o


def moe_matmul(x, w, experts, gate):
    N, _ = x.shape
    y = output_tensor((N, w.shape[2]), x.dtype)
    for n in range(N):
        for s in range(experts.shape[1]):
            y[n] += gate[n, s] * (x[n] @ w[experts[n, s]])
    return y


def int4_matmul(x, packed, scale, zero):
    M, K = x.shape
    N = packed.shape[0]
    y = output_tensor((M, N), x.dtype)
    for m in range(M):
        for n in range(N):
            acc = 0.0
            for k in range(K):
                q = (packed[n, k // 2] >> (4 * (k % 2))) & 15
                acc += x[m, k] * ((float32(q) - 8) * scale[n, k // GROUP] + zero[n, k // GROUP])
            y[m, n] = acc
    return y


def linear(x, w):
    y = output_tensor((x.shape[0], w.shape[0]), x.dtype)
    for i in range(x.shape[0]):
        for j in range(w.shape[0]):
            acc = 0.0
            for k in range(x.shape[1]):
                acc += x[i, k] * w[j, k]
            y[i, j] = acc
    return y


def conv3d(x, w):
    N, C, D, H, W = x.shape
    F, _, K, _, _ = w.shape
    y = output_tensor((N, F, D, H, W), x.dtype)
    for n, o, d, h, v in grid(y.shape):
        for c, a, b, e in grid((C, K, K, K)):
            dd, hh, vv = d + a - K // 2, h + b - K // 2, v + e - K // 2
            if 0 <= dd < D and 0 <= hh < H and 0 <= vv < W:
                y[n, o, d, h, v] += x[n, c, dd, hh, vv] * w[o, c, a, b, e]
    return y


def conv_transpose(x, w, stride=2, pad=1):
    N, C, H, W = x.shape
    _, F, K, _ = w.shape
    Ho, Wo = (H - 1) * stride - 2 * pad + K, (W - 1) * stride - 2 * pad + K
    y = output_tensor((N, F, Ho, Wo), x.dtype)
    for n, o, c, i, j, a, b in grid((N, F, C, H, W, K, K)):
        r, s = i * stride - pad + a, j * stride - pad + b
        if 0 <= r < Ho and 0 <= s < Wo:
            y[n, o, r, s] += x[n, c, i, j] * w[c, o, a, b]
    return y


def conv_transpose_gather(x, w, stride=2, pad=1):
    N, C, H, W = x.shape
    _, F, K, _ = w.shape
    y = output_tensor((N, F, (H - 1) * stride - 2 * pad + K, (W - 1) * stride - 2 * pad + K), x.dtype)
    for n, o, r, s in grid(y.shape):
        for c, a, b in grid((C, K, K)):
            i, j = r + pad - a, s + pad - b
            if i % stride == 0 and j % stride == 0 and 0 <= i // stride < H and 0 <= j // stride < W:
                y[n, o, r, s] += x[n, c, i // stride, j // stride] * w[c, o, a, b]
    return y


def _moe_inputs(rng: Generator, tokens: int, width: int, experts: int) -> list[Any]:
    x, w, gate = normal(rng, (tokens, width), (experts, width, width), (tokens, 2))
    return [x, w * 0.05, rng.random((tokens, experts)).argsort()[:, :2].copy(), gate]


def _torch_moe(x: Array, w: Array, experts: Array, gate: Array) -> Array:
    y = x.new_zeros(len(x), w.shape[2])
    for expert, matrix in enumerate(w.unbind()):
        n, s = torch.where(experts == expert)
        y.index_add_(0, n, x[n] @ matrix * gate[n, s, None])
    return y


def _int4_inputs(rng: Generator, rows: int, outputs: int, terms: int) -> list[Any]:
    x, zero = normal(rng, (rows, terms), (outputs, terms // GROUP))
    x, scale, zero = (each.astype(ml_dtypes.bfloat16) for each in (x, rng.random(zero.shape) / 100, zero / 100))
    return [x, rng.integers(0, 256, (outputs, terms // 2), "uint8"), scale, zero]


def _dequantised_product(x: Array, packed: Array, scale: Array, zero: Array) -> Array:
    q = np.stack([packed & 15, packed >> 4], -1).reshape(*scale.shape, GROUP)
    return x @ ((q - 8.0) * scale[..., None] + zero[..., None]).reshape(len(q), -1).T


@cache
def _in_torchs_layout(packed: Array, scale: Array, zero: Array) -> tuple[Any, ...]:
    """A model would repack its weights once, so this is not timed."""
    q = torch.stack([packed & 15, packed >> 4], -1).flatten(1).int()
    return torch._convert_weight_to_int4pack_for_cpu(q, 1), GROUP, torch.stack([scale.T, zero.T], -1).contiguous()


def _torch_int4(x: Array, *weights: Array) -> Array:
    return torch._weight_int4pack_mm_for_cpu(x, *_in_torchs_layout(*weights))


def _torch_linear(x: Array, w: Array) -> Array:
    return functional.linear(x, w)


def _torch_transposed(x: Array, w: Array) -> Array:
    return functional.conv_transpose2d(x, w, stride=2, padding=1)


def _int4(rows: int) -> Row:
    more = {"dtype": "bfloat16", "tolerance": 2e-2, "make": _int4_inputs, "reference": _dequantised_product}
    more["gpu"] = (rows, 28672, 8192)
    return operator(int4_matmul, (rows, 4096, 4096), (min(rows, 2), 16, GROUP), _torch_int4, 0, **more)


def _transposed(kernel: Function) -> Row:
    shapes, small = [(8, 128, 16, 16), (128, 64, 4, 4)], [(1, 2, 3, 4), (2, 3, 4, 4)]
    return operator(
        kernel,
        shapes,
        small,
        _torch_transposed,
        2,
        output=lambda x, w: (len(x), w.shape[1], 2 * x.shape[2], 2 * x.shape[3]),
        gpu=[(128, 256, 32, 32), (256, 128, 4, 4)],
    )


_ROWS = {
    "causal_online": replace(TRAINING["causal"], kernel=causal_online),
    "moe_matmul": operator(
        moe_matmul, (1024, 512, 8), (5, 4, 3), _torch_moe, 0, wanted=(0, 1, 3), make=_moe_inputs, gpu=(16384, 1024, 16),
    ),
    "int4_one_row": _int4(1),
    "int4_16_rows": _int4(16),
    "bfloat16_linear": operator(
        linear, [(1024, 1024)] * 2, [(5, 7), (3, 7)], _torch_linear, 2, dtype="bfloat16", tolerance=2e-2,
        # Without the processor's bfloat16 instructions, the second is many times as fast.
        torch=[_torch_linear, lambda x, w: _torch_linear(x.float(), w.float()).bfloat16()],
        output=lambda x, w: (len(x), len(w)), gpu=[(8192, 8192)] * 2,
    ),
    "conv3d": operator(
        conv3d, [(2, 32, 16, 32, 32), (32, 32, 3, 3, 3)], [(1, 2, 2, 3, 4), (2, 2, 3, 3, 3)],
        lambda x, w: functional.conv3d(x, w, padding=1), 2, gpu=[(8, 64, 16, 64, 64), (64, 64, 3, 3, 3)],
    ),
    "conv_transpose": _transposed(conv_transpose),
    "conv_transpose_gather": _transposed(conv_transpose_gather),
}  # fmt: skip
PLANNING = with_backward(_ROWS)
