"""What a small call costs through each interface, beside the same call in that interface's own library."""

import sys
import timeit

import numpy as np

import hybrid
from benchmarks import report
from hybrid import Tensor, ops

CALLS, REPEATS = 200, 7


def multiply(a, b):
    c = hybrid.output_tensor(a.shape, a.dtype)
    for i in range(a.shape[0]):
        for j in range(a.shape[1]):
            c[i, j] = a[i, j] * b[i, j]
    return c


def pairs(side: int):
    """For each interface: our call, the yardstick's name, its call, and how many of those ours may cost."""
    import jax
    import torch

    kernel = hybrid.kernel(multiply)

    class Cell(hybrid.Cell):
        op = hybrid.UserDefined(kernel, shape=lambda a, b: a, dtype=lambda a, b: a)

        def construct(self, a, b):
            return self.op(a, b)

    class Module(torch.nn.Module):
        def forward(self, a, b):
            return a * b

    class Multiply(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            return a * b

        @staticmethod
        def backward(ctx, dout):
            a, b = ctx.saved_tensors
            return dout * b, dout * a

    x = np.random.default_rng(0).random((side, side), "float32")
    ours, theirs, in_jax = Tensor(x), torch.tensor(x), jax.numpy.array(x)
    leaves = [torch.tensor(x, requires_grad=True) for _ in range(2)]
    cell, module, operator = Cell(), Module(), hybrid.to_torch(kernel)
    graph, compiled = hybrid.jit(lambda a, b: kernel(a, b) + a), jax.jit(lambda a, b: a * b + a)
    custom_call, native = jax.jit(hybrid.to_jax(kernel)), jax.jit(lambda a, b: a * b)

    def both_passes(function):
        return lambda: torch.autograd.grad(function(*leaves), leaves, theirs)

    def in_xla(function):
        return lambda: function(in_jax, in_jax).block_until_ready()

    by_function = "`autograd.Function`", both_passes(Multiply.apply), 2
    return {
        "a kernel": (lambda: kernel(x, x), "`np.multiply`", lambda: np.multiply(x, x), 4),
        "`Tensor * Tensor`": (lambda: ours * ours, "torch", lambda: theirs * theirs, 3),
        "`x[2:5].T`": (lambda: ours[2:5].T, "torch", lambda: theirs[2:5].T, 3),
        "`ops.reduce_sum`": (lambda: ops.reduce_sum(ours, 1), "`torch.sum`", lambda: torch.sum(theirs, 1), 3),
        "a primitive in a Cell": (lambda: cell(ours, ours), "`torch.nn.Module`", lambda: module(theirs, theirs), 3),
        "`jit`": (lambda: graph(x, x), "`jax.jit`", in_xla(compiled), 1.5),
        "`to_torch`": (lambda: operator(theirs, theirs), "torch", lambda: theirs * theirs, 6),
        "`to_torch`, both passes": (both_passes(operator), *by_function),
        "`vjp`, both passes": (lambda: hybrid.vjp(kernel, x, x)[1](x), *by_function),
        "`to_jax`": (in_xla(custom_call), "`jax.jit`", in_xla(native), 2),
    }


def small_calls(rounds: int) -> str:
    body = []
    for name, (ours, yardstick, theirs, most) in pairs(8).items():
        if not np.allclose(ours(), theirs()):
            sys.exit(f"the result of {name} is wrong")
        seconds = [[timeit.timeit(call, number=CALLS) for call in (ours, theirs)] for _ in range(rounds * REPEATS)]
        own, other = np.min(seconds, axis=0) / CALLS * 1e6
        body.append([name, f"{own:.1f}", yardstick, f"{other:.2f}", f"{own / other:.1f}x", f"{most}x"])
    return report.paragraphs(
        "Microseconds for a call on 8x8 float32, with the output's allocation.",
        report.markdown_table(["interface", "hybrid", "yardstick", "its time", "ratio", "target"], body),
    )
