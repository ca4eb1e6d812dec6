"""One kernel for each kind of plan. Each is its own reference: NumPy runs it, undecorated, in float64."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator

from hybrid.dispatch.kernel import kernel
from hybrid.tracing.grad.functions import grad

Function = Callable[..., Any]


def swish(x: Any, bias: Any) -> Any:
    return (x + bias) / (1 + np.exp(-x - bias))


def transpose(x: Any) -> Any:
    return x.T.copy()


def stencil(x: Any) -> Any:
    return x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:] - 4 * x[1:-1, 1:-1]


def gather(table: Any, rows: Any) -> Any:
    return table[rows]


def column_sum(x: Any) -> Any:
    return x.sum(0)


def softmax(x: Any) -> Any:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def running_sum(x: Any) -> Any:
    return np.cumsum(x, 1)


def product(a: Any, b: Any) -> Any:
    return a @ b


def attention(q: Any, k: Any, v: Any) -> Any:
    return softmax(q @ k.T / 8) @ v


def sparse_product(starts: Any, columns: Any, values: Any, x: Any) -> Any:
    y = np.zeros(len(starts) - 1, x.dtype)
    for i in range(len(y)):
        for k in range(starts[i], starts[i + 1]):
            y[i] += values[k] * x[columns[k]]
    return y


def time_warping(cost: Any) -> Any:
    table = np.zeros_like(cost)
    for i in range(1, cost.shape[0]):
        for j in range(1, cost.shape[1]):
            table[i, j] = abs(cost[i, j]) + min(table[i - 1, j - 1], table[i - 1, j], table[i, j - 1])
    return table


def _energy(bias: Any, x: Any) -> Any:
    return (np.tanh(x + bias) ** 2).sum()


def _energy_gradient(bias: Any, x: Any) -> Any:
    y = np.tanh(x + bias)
    return (2 * y * (1 - y * y)).sum(0)


@dataclass(frozen=True)
class Case:
    expected: Function
    inputs: Callable[[Generator, int], list[Any]]  # for a size, which is the side of a square input
    tolerance: float = 1e-4  # of the largest result
    loss: Function | None = None  # of which it is the gradient

    def compiled(self) -> Function:
        return grad(kernel(self.loss)) if self.loss else kernel(self.expected)


def _normal(rng: Generator, *shapes: tuple[int, ...], dtype: str = "float32") -> list[Any]:
    return [rng.standard_normal(shape, np.float32).astype(dtype, copy=False) for shape in shapes]


def _square(rng: Generator, n: int) -> list[Any]:
    return _normal(rng, (n, n))


def _sparse(rng: Generator, n: int) -> list[Any]:
    starts = np.cumsum([0, *rng.integers(0, 64, 2 * n)])
    return [starts, rng.integers(0, n, starts[-1]), *_normal(rng, (starts[-1],), (n,))]


CASES = {
    "swish": Case(swish, lambda rng, n: _normal(rng, (n, n), (n,))),
    "transpose": Case(transpose, _square, tolerance=0),
    "stencil": Case(stencil, _square),
    "gather": Case(gather, lambda rng, n: [*_square(rng, n), rng.integers(0, n, n)], tolerance=0),
    "column sum": Case(column_sum, _square),
    "softmax": Case(softmax, _square),
    "running sum": Case(running_sum, _square),
    "product": Case(product, lambda rng, n: _normal(rng, (n, n // 4), (n // 4, n))),
    "float16 product": Case(product, lambda rng, n: _normal(rng, (n, n // 4), (n // 4, n), dtype="float16"), 4e-3),
    "attention": Case(attention, lambda rng, n: _normal(rng, *[(n, min(n, 64))] * 3)),
    "sparse product": Case(sparse_product, _sparse),
    "time warping": Case(time_warping, lambda rng, n: _square(rng, n // 4)),
    "gradient": Case(_energy_gradient, lambda rng, n: _normal(rng, (n,), (n, n)), loss=_energy),
}
