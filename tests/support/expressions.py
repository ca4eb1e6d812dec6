"""Builds and runs tensor expressions."""

import numpy as np

import hybrid
from hybrid import te
from hybrid.frontends.te.lowering import lower_schedule
from hybrid.ir.printer import show

rng = np.random.default_rng(0)


def sample(*shape, dtype="float32"):
    return (rng.standard_normal(shape) if "float" in dtype else rng.integers(-50, 50, shape)).astype(dtype)


def run(tensors, *inputs, schedule=None, shapes=None):
    """The tensors after the inputs are outputs. They start as junk."""
    outputs = tensors[len(inputs) :]
    shapes = shapes or [[int(n) for n in tensor.shape] for tensor in outputs]
    arrays = [np.full(shape, 99, tensor.dtype) for shape, tensor in zip(shapes, outputs, strict=True)]
    hybrid.build(schedule or te.create_schedule([tensor.op for tensor in outputs]), tensors)(*inputs, *arrays)
    return arrays[0] if len(arrays) == 1 else arrays


def lowered_text(schedule, tensors):
    return show(lower_schedule(schedule, tensors).program)


def product(rows, terms, columns, dtype="float32"):
    a, b = te.placeholder((rows, terms), dtype, "a"), te.placeholder((terms, columns), dtype, "b")
    k = te.reduce_axis((0, terms), "k")
    return a, b, te.compute((rows, columns), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), "c")


def assert_close(actual, wanted, rtol=1e-5, atol=1e-5):
    np.testing.assert_allclose(actual, wanted, rtol=rtol, atol=atol)
