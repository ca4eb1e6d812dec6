"""What a small call costs through each interface, beside the same call in that interface's own library."""

from functools import cache
from operator import mul
from typing import Any

import numpy as np

import hybrid
from benchmarks.libraries import torch
from benchmarks.rows import (
    Function,
    Row,
)
from hybrid import ops


def multiply(a, b):
    c = hybrid.output_tensor(a.shape, a.dtype)
    for i in range(a.shape[0]):
        for j in range(a.shape[1]):
            c[i, j] = a[i, j] * b[i, j]
    return c


_KERNEL = hybrid.kernel(multiply)


class _Cell(hybrid.Cell):
    op = hybrid.UserDefined(_KERNEL, shape=lambda a, b: a, dtype=lambda a, b: a)

    def construct(self, a, b):
        return self.op(a, b)


@cache
def _module() -> Function:
    class Module(torch.nn.Module):
        def forward(self, a, b):
            return a * b

    return Module()


@cache
def _function() -> Function:
    class Multiply(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            return a * b

        @staticmethod
        def backward(ctx, dout):
            a, b = ctx.saved_tensors
            return dout * b, dout * a

    return Multiply.apply


def _call(function: Function, route: str, most: float, **more: Any) -> Row:
    """Ours may take `most` times as long as the peer's."""
    shapes = [(8, 8)] * 2
    return Row(function, shapes, shapes, routes=[route], compiled=[], repeats=200, target=1 / most, **more)


_BOTH = {"torch": [lambda a, b: _function()(a, b)], "wanted": (0, 1), "backward": True}
CALLS = {
    "kernel": _call(multiply, "kernel", 4, numpy=[np.multiply]),
    "Tensor*Tensor": _call(mul, "Tensor", 3, torch=[mul]),
    "x[2:5].T": _call(lambda a, b: a[2:5].T, "Tensor", 3, torch=[lambda a, b: a[2:5].T], is_view=True),
    "ops.reduce_sum": _call(lambda a, b: ops.reduce_sum(a, 1), "Tensor", 3, torch=[lambda a, b: torch.sum(a, 1)]),
    "Cell": _call(_Cell(), "Tensor", 3, torch=[lambda a, b: _module()(a, b)]),
    "jit": _call(
        lambda a, b: _KERNEL(a, b) + a, "jit", 1.5, reference=lambda a, b: a * b + a, jax=[lambda a, b: a * b + a]
    ),
    "to_torch": _call(multiply, "to_torch", 6, torch=[mul]),
    "to_jax": _call(multiply, "to_jax", 2, reference=mul, jax=[mul]),
    "to_torch+backward": _call(multiply, "to_torch", 2, **_BOTH),
    "vjp": _call(multiply, "kernel", 2, **_BOTH),
}
