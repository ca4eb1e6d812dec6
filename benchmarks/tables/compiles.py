"""Programs that are long, or that grow long as they are unrolled or differentiated."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from itertools import accumulate
from operator import add, mul
from types import ModuleType

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.rows import (
    BACKWARD,
    Array,
    Function,
    Row,
    in_torch,
    uniform,
)
from benchmarks.tables.core import CORE
from benchmarks.tables.graphs import swish
from benchmarks.tables.training import TRAINING
from hybrid import const_range, ops, output_tensor


def _scalar_chain(length: int) -> tuple[list[str], Function]:
    steps = [f"  v = v * x[i, (j + {n}) % 64] + {n}.5" for n in range(length)]

    def reference(x: Array) -> Array:
        v = reduce(lambda v, n: v * np.roll(x[:, :64], -n, 1) + n + 0.5, range(length), 1.0)
        return np.pad(v, [(0, 0), (0, x.shape[1] - 64)])

    return ["for i in range(len(x)):", " for j in range(64):", "  v = 1.0", *steps, "  y[i, j] = v"], reference


def _stores(length: int) -> tuple[list[str], Function]:
    lines = ["for i in range(len(x)):", *(f" y[i, {n}] = x[i, {n}] * y[i, {n + 1}] + {n}" for n in range(length))]
    return lines, lambda x: np.pad(np.tile(np.arange(length), (len(x), 1)), [(0, 0), (0, x.shape[1] - length)])


def _nests(length: int) -> tuple[list[str], Function]:
    nest = ["for i in range(1, len(x)):", " for j in range(x.shape[1]):"]
    lines = [line for n in range(length) for line in (*nest, f"  y[i, j] = y[i - 1, j] * 0.{n}5 + x[i, j]")]
    last = float(f"0.{length - 1}5")
    return lines, lambda x: np.stack([*accumulate(x[1:], lambda y, row: y * last + row, initial=0 * x[0])])


def _statements(body: Callable[[int], tuple[list[str], Function]], length: int) -> Row:
    lines, reference = body(length)
    source = "\n ".join(["def f(x):", "y = output_tensor(x.shape, x.dtype)", *lines, "return y"])
    return Row(source, [uniform(512, 256)], [uniform(3, 256)], reference=reference)


def _graph(nodes: int) -> Row:
    """Of random operators, so that no two groups can share a compile."""

    def graph(xp: ModuleType, activation: Function, softmax: Function, x: Array) -> Array:
        steps = [add, mul, lambda x, y: x - 0.5, lambda x, y: xp.maximum(x, y)]
        steps += [lambda x, y, each=each: each(x) for each in (xp.tanh, xp.abs, activation, softmax)]
        values = [x, x]
        for choice in np.random.default_rng(0).integers(len(steps), size=nodes):
            values = [values[-1], steps[choice](values[-1], values[-2])]
        return values[-1]

    reference = partial(graph, np, lambda x: x / (1 + np.exp(-1.702 * x)), CORE["softmax"].reference)
    return Row(lambda x: graph(ops, swish, ops.softmax, x), [(512, 256)], [(3, 5)], reference=reference, routes=["jit"])


def _grown(name: str, row: Callable[[int], Row], *lengths: int) -> dict[str, Row]:
    return {f"{name}_{length}": replace(row(length), baseline=f"{name}_{lengths[0]}") for length in lengths}


LENGTHS = {
    **_grown("scalar_statements", partial(_statements, _scalar_chain), 20, 200),
    **_grown("stores", partial(_statements, _stores), 20, 200),
    **_grown("nests", partial(_statements, _nests), 20, 200),
    **_grown("graph", _graph, 50, 500),
}


def median_network(x):
    """A 5x5 median filter, by an unrolled odd-even sort."""
    y = output_tensor((x.shape[0] - 4, x.shape[1] - 4), x.dtype)
    for i in range(y.shape[0]):
        for j in range(y.shape[1]):
            v = np.zeros(25, x.dtype)
            for k in const_range(25):
                v[k] = x[i + k // 5, j + k % 5]
            for phase in const_range(25):
                for k in const_range(phase % 2, 24, 2):
                    v[k], v[k + 1] = min(v[k], v[k + 1]), max(v[k], v[k + 1])
            y[i, j] = v[12]
    return y


def unrolled_sum(x, w):
    y = output_tensor((len(x) - len(w) + 1,), x.dtype)
    for i in range(len(y)):
        for k in const_range(len(w)):
            y[i] += w[k] * x[i + k]
    return y


def _unrolled_gradient(terms: int) -> Row:
    reference = partial(in_torch, lambda x, w: x.unfold(0, len(w), 1) @ w, (0, 1))
    return Row(
        unrolled_sum,
        [(5000,), (terms,)],
        [(9,), (3,)],
        reference=reference,
        wanted=(0, 1),
        backward=True,
        output=lambda x, w: (len(x) - len(w) + 1,),
    )


SLOW = {
    "median_network": Row(
        median_network, [(512, 512)], [(6, 7)], reference=lambda x: np.median(sliding_window_view(x, (5, 5)), (2, 3))
    ),
    **_grown("unrolled_gradient", _unrolled_gradient, 25, 50, 100),
    "stack_300": Row(
        lambda *arrays: ops.stack(arrays), [(64, 32)] * 300, [(2, 3)] * 4, reference=lambda *arrays: np.stack(arrays),
        routes=["Tensor"],
    ),
    **{name: TRAINING[name] for name in ("flash_blocked", "flash_blocked" + BACKWARD)},
}  # fmt: skip
