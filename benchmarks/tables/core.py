"""The benchmark kernels, written as a user would: textbook loop order and no hints.

A new row is one entry in CORE. Its reference takes an array namespace first, so NumPy, torch and jax.numpy
can all run it; a peer that knows a better formulation lists that in its own module.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import numpy as np

import hybrid
from hybrid import allocate, exp, output_tensor, rsqrt, tanh

Array = Any  # of NumPy, torch or JAX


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


def _layernorm(xp: ModuleType, x: Array, gain: Array, bias: Array) -> Array:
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


@dataclass(frozen=True)
class Indices:
    """An int32 vector of `count` values below `bound`."""

    count: int
    bound: int


@dataclass(frozen=True)
class Transposed:
    """A matrix of this shape that is the transposed view of a contiguous one."""

    shape: tuple[int, int]


@dataclass(frozen=True)
class Made:
    """An input that has to have some structure."""

    make: Callable[[np.random.Generator], np.ndarray]


Argument = tuple[int, ...] | Indices | Transposed | Made


@dataclass(frozen=True)
class Workload:
    kernel: Callable[..., Array]
    reference: Callable[..., Array]
    shapes: Sequence[Argument]  # for timing
    small: Sequence[Argument]  # for checking against plain Python
    dtype: str = "float32"
    by_rows: bool = False  # the reference broadcasts to a cube, so it gets its first argument a row at a time
    tolerance: float = field(default=1e-4, kw_only=True)  # of the largest magnitude

    def inputs(self, small: bool = False) -> list[np.ndarray]:
        rng = np.random.default_rng(0)

        def make(argument: Argument) -> np.ndarray:
            if isinstance(argument, Indices):
                return rng.integers(0, argument.bound, argument.count, dtype="int32")
            if isinstance(argument, Made):
                return argument.make(rng)
            if isinstance(argument, Transposed):
                return make(argument.shape[::-1]).T
            return rng.standard_normal(argument).astype(self.dtype)

        return [make(argument) for argument in (self.small if small else self.shapes)]

    def result_shape(self, inputs: Sequence[np.ndarray]) -> tuple[int, ...]:
        from hybrid.dispatch.kernel import bind, result_types  # most peers' processes never load the compiler

        return result_types(bind(hybrid.kernel(self.kernel), inputs))[0].shape

    def expected(self, inputs: Sequence[np.ndarray]) -> np.ndarray:
        """The reference's result in float64."""
        first, *rest = [x.astype("float64") if x.dtype.kind == "f" else x for x in inputs]
        if self.by_rows:
            return np.concatenate([self.reference(np, row[None], *rest) for row in first])
        return np.ascontiguousarray(self.reference(np, first, *rest))

    def deviation(self, result: np.ndarray, expected: np.ndarray) -> float:
        """Largest deviation from `expected`, as a share of what is allowed; infinite for NaN or a wrong shape."""
        if result.shape != expected.shape:
            return math.inf
        if result.dtype.kind != "f":
            return 0.0 if np.array_equal(result, expected) else math.inf
        allowed = (4e-3 if self.dtype == "float16" else self.tolerance) * max(expected.max(), -expected.min())
        difference = result - expected
        share = float(max(difference.max(), -difference.min()) / allowed)
        return math.inf if math.isnan(share) else share

    def error(self, result: np.ndarray, inputs: Sequence[np.ndarray]) -> float:
        """Largest deviation from the float64 reference, as a share of what is allowed."""
        return self.deviation(result, self.expected(inputs))


CORE = {
    "matmul": Workload(matmul, _product, [(1024, 1024)] * 2, [(7, 19), (19, 37)]),
    "batched_matmul": Workload(batched_matmul, _product, [(64, 128, 128)] * 2, [(3, 5, 7), (3, 7, 18)]),
    "matmul_f16": Workload(matmul, _product, [(1024, 1024)] * 2, [(7, 9), (9, 21)], "float16"),
    "conv2d": Workload(conv2d, _conv2d, [(8, 64, 56, 56), (64, 64, 3, 3)], [(2, 3, 6, 20), (5, 3, 3, 2)]),
    "softmax": Workload(softmax, _softmax, [(4096, 1024)], [(5, 37)]),
    "layernorm": Workload(layernorm, _layernorm, [(4096, 1024), (1024,), (1024,)], [(5, 37), (37,), (37,)]),
    "bias_gelu": Workload(bias_gelu, _bias_gelu, [(4096, 1024), (1024,), (4096, 1024)], [(5, 37), (37,), (5, 37)]),
    "column_sum": Workload(column_sum, lambda xp, x: x.sum(0), [(4096, 4096)], [(9, 37)]),
    "transpose": Workload(transpose, lambda xp, x: x.T, [(4096, 4096)], [(19, 37)]),
    "stencil": Workload(stencil, _stencil, [(2048, 2048)], [(7, 37)]),
    "blur": Workload(blur, _blur, [(2048, 2048)], [(7, 37)]),
    "gather": Workload(gather, lambda xp, t, r: t[r], [(50000, 128), Indices(65536, 50000)], [(9, 21), Indices(14, 9)]),
    "pairwise_l1": Workload(pairwise_l1, _pairwise_l1, [(1024, 128)] * 2, [(5, 19), (21, 19)], by_rows=True),
    "min_plus": Workload(min_plus, _min_plus, [(512, 512)] * 2, [(5, 9), (9, 21)], by_rows=True),
    "attention": Workload(attention, _attention, [(8, 512, 64)] * 3, [(2, 5, 6), (2, 19, 6), (2, 19, 6)]),
}

HEADLINE = ("matmul", "min_plus", "softmax", "bias_gelu", "column_sum")
