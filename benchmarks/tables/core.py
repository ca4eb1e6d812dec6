"""The kernels that libraries have tuned."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.libraries import functional, jax, lax, torch
from benchmarks.rows import (
    Array,
    Function,
    Indices,
    Loops,
    Row,
    everywhere,
    with_halide,
)
from hybrid import allocate, exp, output_tensor, rsqrt, tanh


def matmul(a, b):
    c = output_tensor((a.shape[0], b.shape[1]), a.dtype)
    for i in range(a.shape[0]):
        for j in range(b.shape[1]):
            c[i, j] = 0.0
            for k in range(a.shape[1]):
                c[i, j] = c[i, j] + a[i, k] * b[k, j]
    return c


def batched_matmul(a, b):
    c = output_tensor((a.shape[0], a.shape[1], b.shape[2]), a.dtype)
    for n in range(a.shape[0]):
        for i in range(a.shape[1]):
            for j in range(b.shape[2]):
                total = 0.0
                for k in range(a.shape[2]):
                    total += a[n, i, k] * b[n, k, j]
                c[n, i, j] = total
    return c


def conv2d(x, w):
    rows = x.shape[2] - w.shape[2] + 1
    cols = x.shape[3] - w.shape[3] + 1
    y = output_tensor((x.shape[0], w.shape[0], rows, cols), x.dtype)
    for n in range(x.shape[0]):
        for f in range(w.shape[0]):
            for i in range(rows):
                for j in range(cols):
                    for c in range(w.shape[1]):
                        for r in range(w.shape[2]):
                            for s in range(w.shape[3]):
                                y[n, f, i, j] += x[n, c, i + r, j + s] * w[f, c, r, s]
    return y


def softmax(x):
    y = output_tensor(x.shape, x.dtype)
    for i in range(x.shape[0]):
        peak = x[i, 0]
        for j in range(x.shape[1]):
            peak = max(peak, x[i, j])
        total = 0.0
        for j in range(x.shape[1]):
            y[i, j] = exp(x[i, j] - peak)
            total += y[i, j]
        for j in range(x.shape[1]):
            y[i, j] /= total
    return y


def layernorm(x, gain, bias):
    y = output_tensor(x.shape, x.dtype)
    n = x.shape[1]
    for i in range(x.shape[0]):
        mean = 0.0
        for j in range(n):
            mean += x[i, j]
        mean /= n
        spread = 0.0
        for j in range(n):
            spread += (x[i, j] - mean) ** 2
        scale = rsqrt(spread / n + 1e-5)
        for j in range(n):
            y[i, j] = (x[i, j] - mean) * scale * gain[j] + bias[j]
    return y


def bias_gelu(x, bias, residual):
    y = output_tensor(x.shape, x.dtype)
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            v = x[i, j] + bias[j]
            y[i, j] = 0.5 * v * (1 + tanh(0.7978845608 * (v + 0.044715 * v * v * v))) + residual[i, j]
    return y


def column_sum(x):
    y = output_tensor((x.shape[1],), x.dtype)
    for j in range(x.shape[1]):
        for i in range(x.shape[0]):
            y[j] += x[i, j]
    return y


def transpose(x):
    y = output_tensor((x.shape[1], x.shape[0]), x.dtype)
    for i in range(x.shape[1]):
        for j in range(x.shape[0]):
            y[i, j] = x[j, i]
    return y


def stencil(x):
    y = output_tensor((x.shape[0] - 2, x.shape[1] - 2), x.dtype)
    for i in range(1, x.shape[0] - 1):
        for j in range(1, x.shape[1] - 1):
            y[i - 1, j - 1] = 0.2 * (x[i, j] + x[i - 1, j] + x[i + 1, j] + x[i, j - 1] + x[i, j + 1])
    return y


def blur(x):
    across = allocate((x.shape[0], x.shape[1] - 2), x.dtype)
    y = output_tensor((x.shape[0] - 2, x.shape[1] - 2), x.dtype)
    for i in range(x.shape[0]):
        for j in range(x.shape[1] - 2):
            across[i, j] = (x[i, j] + x[i, j + 1] + x[i, j + 2]) / 3
    for i in range(y.shape[0]):
        for j in range(y.shape[1]):
            y[i, j] = (across[i, j] + across[i + 1, j] + across[i + 2, j]) / 3
    return y


def gather(table, rows):
    y = output_tensor((rows.shape[0], table.shape[1]), table.dtype)
    for i in range(rows.shape[0]):
        for j in range(table.shape[1]):
            y[i, j] = table[rows[i], j]
    return y


def pairwise_l1(a, b):
    d = output_tensor((a.shape[0], b.shape[0]), a.dtype)
    for i in range(a.shape[0]):
        for j in range(b.shape[0]):
            for k in range(a.shape[1]):
                d[i, j] += abs(a[i, k] - b[j, k])
    return d


def min_plus(a, b):
    d = output_tensor((a.shape[0], b.shape[1]), a.dtype)
    for i in range(a.shape[0]):
        for j in range(b.shape[1]):
            best = 3e38
            for k in range(a.shape[1]):
                best = min(best, a[i, k] + b[k, j])
            d[i, j] = best
    return d


def attention(q, k, v):
    y = output_tensor(q.shape, q.dtype)
    weight = allocate((k.shape[1],), q.dtype)
    for h in range(q.shape[0]):
        for i in range(q.shape[1]):
            peak = -3e38
            for j in range(k.shape[1]):
                weight[j] = 0.0
                for d in range(q.shape[2]):
                    weight[j] += q[h, i, d] * k[h, j, d]
                peak = max(peak, weight[j])
            total = 0.0
            for j in range(k.shape[1]):
                weight[j] = exp((weight[j] - peak) * 0.125)
                total += weight[j]
            for d in range(q.shape[2]):
                for j in range(k.shape[1]):
                    y[h, i, d] += weight[j] * v[h, j, d]
                y[h, i, d] /= total
    return y


def _conv2d(xp: ModuleType, x: Array, w: Array) -> Array:
    rows, cols = x.shape[2] - w.shape[2] + 1, x.shape[3] - w.shape[3] + 1
    taps = [(r, s) for r in range(w.shape[2]) for s in range(w.shape[3])]
    return sum(xp.einsum("ncij,fc->nfij", x[:, :, r : r + rows, s : s + cols], w[:, :, r, s]) for r, s in taps)


def _softmax(xp: ModuleType, x: Array) -> Array:
    e = xp.exp(x - xp.amax(x, -1)[..., None])
    return e / e.sum(-1)[..., None]


def normalised(xp: ModuleType, x: Array, gain: Array, bias: Array) -> Array:
    d = x - x.mean(-1)[:, None]
    return d / xp.sqrt((d * d).mean(-1)[:, None] + 1e-5) * gain + bias


def _bias_gelu(xp: ModuleType, x: Array, bias: Array, residual: Array) -> Array:
    v = x + bias
    return 0.5 * v * (1 + xp.tanh(0.7978845608 * (v + 0.044715 * v * v * v))) + residual


def _stencil(xp: ModuleType, x: Array) -> Array:
    return 0.2 * (x[1:-1, 1:-1] + x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:])


def _blur(xp: ModuleType, x: Array) -> Array:
    t = (x[:, :-2] + x[:, 1:-1] + x[:, 2:]) / 3
    return (t[:-2] + t[1:-1] + t[2:]) / 3


def _product(xp: ModuleType, a: Array, b: Array) -> Array:
    return a @ b


def _pairwise_l1(xp: ModuleType, a: Array, b: Array) -> Array:
    return xp.abs(a[:, None] - b[None]).sum(-1)


def _min_plus(xp: ModuleType, a: Array, b: Array) -> Array:
    return xp.amin(a[:, :, None] + b[None], 1)


def _attention(xp: ModuleType, q: Array, k: Array, v: Array) -> Array:
    return _softmax(xp, q @ xp.swapaxes(k, 1, 2) * 0.125) @ v


def _numpy_conv2d(x: Array, w: Array) -> Array:
    windows = sliding_window_view(x, w.shape[2:], axis=(2, 3))
    batch, _, rows, cols = windows.shape[:4]
    y = np.empty((batch, len(w), rows * cols), x.dtype)
    for image, out in zip(windows, y, strict=True):
        np.matmul(w.reshape(len(w), -1), image.transpose(0, 3, 4, 1, 2).reshape(-1, rows * cols), out=out)
    return y.reshape(batch, len(w), rows, cols)


def _numpy_softmax(x: Array) -> Array:
    y = x - x.max(-1, keepdims=True)
    np.exp(y, out=y)
    y /= y.sum(-1, keepdims=True)
    return y


def _numpy_layernorm(x: Array, gain: Array, bias: Array) -> Array:
    y = x - x.mean(-1, keepdims=True)
    y *= 1 / np.sqrt(np.vecdot(y, y) / x.shape[1] + 1e-5)[:, None]
    y *= gain
    y += bias
    return y


def _numpy_pairwise_l1(a: Array, b: Array) -> Array:
    columns = np.ascontiguousarray(b.T)
    difference = np.empty_like(columns)
    d = np.empty((len(a), len(b)), a.dtype)
    for row, out in zip(a, d, strict=True):
        np.subtract(row[:, None], columns, out=difference)
        np.abs(difference, out=difference).sum(0, out=out)
    return d


def _torch_attention(q: Array, k: Array, v: Array) -> Array:
    # The fused CPU kernel needs a batch axis.
    return functional.scaled_dot_product_attention(q[None], k[None], v[None], scale=0.125)[0].contiguous()


def _jax_attention(q: Array, k: Array, v: Array) -> Array:
    return jax.nn.dot_product_attention(*(x.swapaxes(0, 1) for x in (q, k, v)), scale=0.125).swapaxes(0, 1)


def channels_last(x: Array, w: Array, step: int = 1, padding: str = "VALID") -> Array:
    return lax.conv_general_dilated(x, w, (step, step), padding, dimension_numbers=("NHWC", "HWIO", "NHWC"))


def jax_convolutions(step: int = 1, padding: str = "VALID") -> list[Function]:
    def turned(x: Array, w: Array) -> Array:
        return channels_last(x.transpose(0, 2, 3, 1), w.transpose(2, 3, 1, 0), step, padding).transpose(0, 3, 1, 2)

    return [lambda x, w: lax.conv(x, w, (step, step), padding), turned]


def _by_rows(formula: Function, **better: Any) -> dict[str, Any]:
    """It broadcasts to a cube, which a compiler fuses into the reduction. The reference takes a row at a time."""
    plain = everywhere(formula)
    reference = {"reference": lambda a, b: np.concatenate([formula(np, row[None], b) for row in a])}
    return plain | reference | {"compiled": plain["torch"]} | better


def of_a_product(cells: int, a: Array, *_: Array) -> int:
    return 2 * cells * a.shape[-1]


def of_a_convolution(cells: int, x: Array, w: Array) -> int:
    return 2 * cells * w[0].size


def each_cell(operations: int) -> Callable[..., int]:
    return lambda cells, *_: operations * cells


ASSIGNS, ADDS = [Loops(zeros=False)], [Loops()]
BATCH, SQUARE = (16384, 4096), (8192, 8192)  # for a GPU: five times an H100's L2 cache
_PRODUCT = everywhere(_product, numba=ASSIGNS, operations=of_a_product)
_HALVES = {
    # BLAS has no float16 product, and NumPy's own loop is hundreds of times slower.
    "numpy": [lambda a, b: (a.astype("float32") @ b.astype("float32")).astype("float16")],
    "torch": [lambda a, b: a @ b, lambda a, b: (a.float() @ b.float()).half()],
}
_ROWS = {
    "matmul": Row(matmul, [(1024, 1024)] * 2, [(7, 19), (19, 37)], **_PRODUCT, gpu=[SQUARE] * 2),
    "batched_matmul": Row(
        batched_matmul, [(64, 128, 128)] * 2, [(3, 5, 7), (3, 7, 18)], **_PRODUCT, batched=(0, 1),
        gpu=[(256, 512, 512)] * 2,
    ),
    "matmul_f16": Row(
        matmul, [(1024, 1024)] * 2, [(7, 9), (9, 21)], dtype="float16", tolerance=4e-3, **_PRODUCT | _HALVES,
        gpu=[SQUARE] * 2,
    ),
    "conv2d": Row(
        conv2d, [(8, 64, 56, 56), (64, 64, 3, 3)], [(2, 3, 6, 20), (5, 3, 3, 2)], reference=partial(_conv2d, np),
        numpy=[_numpy_conv2d], torch=[lambda x, w: functional.conv2d(x, w).contiguous()], jax=jax_convolutions(),
        numba=ADDS, operations=of_a_convolution, gpu=[(128, 128, 58, 58), (128, 128, 3, 3)],
    ),
    "softmax": Row(
        softmax, [(4096, 1024)], [(5, 37)], reference=partial(_softmax, np), numpy=[_numpy_softmax],
        torch=[lambda x: x.softmax(-1)], jax=[lambda x: jax.nn.softmax(x)], numba=ASSIGNS, operations=each_cell(5),
        gpu=[BATCH],
    ),
    "layernorm": Row(
        layernorm, [(4096, 1024), (1024,), (1024,)], [(5, 37), (37,), (37,)],
        **everywhere(
            normalised,
            numpy=[_numpy_layernorm],
            torch=[lambda x, gain, bias: functional.layer_norm(x, gain.shape, gain, bias, 1e-5)],
        ),
        numba=ASSIGNS, operations=each_cell(8), gpu=[BATCH, BATCH[1:], BATCH[1:]],
    ),
    "bias_gelu": Row(
        bias_gelu, [(4096, 1024), (1024,), (4096, 1024)], [(5, 37), (37,), (5, 37)], numpy=[partial(_bias_gelu, np)],
        torch=[lambda x, bias, residual: functional.gelu(x + bias, approximate="tanh").add_(residual)],
        jax=[lambda x, bias, residual: jax.nn.gelu(x + bias, approximate=True) + residual], numba=ASSIGNS,
        operations=each_cell(11), batched=(0, 2), gpu=[BATCH, BATCH[1:], BATCH],
    ),
    "column_sum": Row(
        column_sum, [(4096, 4096)], [(9, 37)], numpy=[lambda x: x.sum(0), lambda x: np.ones(len(x), x.dtype) @ x],
        torch=[lambda x: x.sum(0), lambda x: x.new_ones(len(x)) @ x], jax=[lambda x: x.sum(0)], numba=ADDS,
        operations=lambda cells, x: x.size, gpu=[SQUARE],
    ),
    "transpose": Row(
        transpose, [(4096, 4096)], [(19, 37)], **everywhere(lambda xp, x: x.T), numba=ASSIGNS, gpu=[SQUARE],
    ),
    "stencil": Row(
        stencil, [(2048, 2048)], [(7, 37)], **everywhere(_stencil), numba=ASSIGNS, operations=each_cell(5),
        gpu=[SQUARE],
    ),
    "blur": Row(
        blur, [(2048, 2048)], [(7, 37)], **everywhere(_blur), numba=ASSIGNS, operations=each_cell(6), gpu=[SQUARE],
    ),
    "gather": Row(
        gather, [(50000, 128), Indices(65536, 50000)], [(9, 21), Indices(14, 9)],
        numpy=[lambda table, rows: table.take(rows, axis=0)], torch=[lambda table, rows: table.index_select(0, rows)],
        jax=[lambda table, rows: table[rows]], numba=ASSIGNS,
        bytes_read=lambda table, rows: len(np.unique(rows)) * table[0].nbytes + rows.nbytes, batched=(1,),
        gpu=[(1 << 19, 128), Indices(1 << 19, 1 << 19)],
    ),
    "pairwise_l1": Row(
        pairwise_l1, [(1024, 128)] * 2, [(5, 19), (21, 19)],
        **_by_rows(_pairwise_l1, numpy=[_numpy_pairwise_l1], torch=[lambda a, b: torch.cdist(a, b, p=1)]), numba=ADDS,
        operations=lambda cells, a, b: 3 * cells * a.shape[1], gpu=[(4096, 256)] * 2,
    ),
    "min_plus": Row(
        min_plus, [(512, 512)] * 2, [(5, 9), (9, 21)],
        **_by_rows(
            _min_plus,
            numpy=[lambda a, b: np.stack([(row[:, None] + b).min(0) for row in a])],
            torch=[
                lambda a, b: torch.cat([_min_plus(torch, rows, b) for rows in a.split(8)]),
                partial(_min_plus, torch),
            ],
        ),
        numba=ASSIGNS, operations=of_a_product, gpu=[(2048, 2048)] * 2,
    ),
    "attention": Row(
        attention, [(8, 512, 64)] * 3, [(2, 5, 6), (2, 19, 6), (2, 19, 6)], reference=partial(_attention, np),
        numpy=[
            lambda q, k, v: np.stack([_numpy_softmax(q[h] * 0.125 @ k[h].T) @ v[h] for h in range(len(q))]),
            lambda q, k, v: _numpy_softmax(q * 0.125 @ k.mT) @ v,
        ],
        torch=[_torch_attention],
        jax=[_jax_attention, lambda q, k, v: jax.nn.softmax(q @ k.swapaxes(1, 2) * 0.125) @ v],
        numba=[Loops("")],  # the heads share `weight`
        operations=lambda cells, q, k, v: cells * k.shape[1] * (4 * q.shape[2] + 5) // q.shape[2], batched=(0, 1, 2),
        gpu=[(64, 2048, 64)] * 3,
    ),
}  # fmt: skip
CORE = with_halide(_ROWS)

# The shapes for a multiple of the work. Both sizes are past two L2 caches of 1 MiB, and fit an L3 of 32 MiB.
_GROWN = {
    "matmul": lambda times: [(384 * times, 512), (512, 512)],
    "min_plus": lambda times: [(384 * times, 512), (512, 512)],
    "conv2d": lambda times: [(times, 64, 66, 66), (64, 64, 3, 3)],
    "attention": lambda times: [(4 * times, 512, 64)] * 3,
    "softmax": lambda times: [(272 * times, 1024)],
    "blur": lambda times: [(272 * times, 1024)],
    "column_sum": lambda times: [(544 * times, 1024)],
}
GROWTH = {
    f"{name}_x{times}": CORE[name].against(shapes=shapes(times), baseline=f"{name}_x1")
    for name, shapes in _GROWN.items()
    for times in (1, 10)
}
