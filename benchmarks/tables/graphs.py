"""Graphs of stock operators and kernels, for `jit` to fuse."""

from typing import Any

import hybrid
from benchmarks.libraries import functional
from benchmarks.rows import (
    Function,
    Row,
    everywhere,
)
from benchmarks.tables.core import normalised
from hybrid import exp, ops, output_tensor


@hybrid.kernel
def swish(x):
    y = output_tensor(x.shape, x.dtype)
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            y[i, j] = x[i, j] / (1 + exp(-1.702 * x[i, j]))
    return y


def _chain(xp, x, y):
    return xp.abs(xp.tanh(x * 1.5 + y) - 0.5) * x * 0.25 + 1.0


def residual_layernorm(x, residual, gain, bias):
    total = x + residual
    centred = total - total.mean(-1, keep_dims=True)
    return centred * ops.rsqrt((centred * centred).mean(-1, keep_dims=True) + 1e-5) * gain + bias


def mlp(x, w1, b1, w2, b2):
    return swish(x @ w1 * 0.03125 + b1) @ w2 + b2


def _mlp(xp, x, w1, b1, w2, b2):
    hidden = x @ w1 * 0.03125 + b1
    return hidden / (1 + xp.exp(-1.702 * hidden)) @ w2 + b2


def _residual_layernorm(xp, x, residual, gain, bias):
    return normalised(xp, x + residual, gain, bias)


def _graph(function: Function, shapes: Any, small: Any, formula: Function, **better: Any) -> Row:
    return Row(function, shapes, small, **everywhere(formula, **better), routes=["jit", "unfused"]).against(
        "torch.compile", "jax.jit"
    )


BATCH, ROW, WEIGHTS = (4096, 1024), (1024,), (1024, 1024)
GRAPHS = {
    "chain_of_8": _graph(lambda x, y: _chain(ops, x, y), [BATCH] * 2, [(5, 37)] * 2, _chain),
    "residual_layernorm": _graph(
        residual_layernorm, [BATCH, BATCH, ROW, ROW], [(5, 37), (5, 37), (37,), (37,)], _residual_layernorm,
        torch=[lambda x, residual, gain, bias: functional.layer_norm(x + residual, gain.shape, gain, bias, 1e-5)],
    ),
    "mlp": _graph(mlp, [BATCH, WEIGHTS, ROW, WEIGHTS, ROW], [(7, 19), (19, 37), (37,), (37, 9), (9,)], _mlp),
}  # fmt: skip
