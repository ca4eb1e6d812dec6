"""A call gives the same result, or the same error, whatever shapes its kernel has met before.

HYBRID_FUZZ_CASES sets how many shapes each kernel is tried on, and HYBRID_FUZZ_SEED the seed.
"""

import os
import random

import numpy as np
import pytest

import hybrid
from hybrid import ops
from hybrid.dispatch.kernel import bind
from hybrid.ir.interpreter import interpret

SEED, CASES = int(os.environ.get("HYBRID_FUZZ_SEED", "0")), int(os.environ.get("HYBRID_FUZZ_CASES", "5"))
EXTENTS = (2, 2, 3, 3, 4, 5, 6, 9)

# Each is the body of a function of `x`, a float32 vector, and `u`, a uint8 one, whose lengths are `n` and `m`.
BODIES = {
    "derived_broadcast": "return x[1:] * u[1:]",
    "empty_reduction": "return u[3:].max()",
    "negative_extent": "return np.ones(n - 4) * u[0]",
    "divided_extent": "return np.ones(12 // (n - m))",
    "extent_in_a_branch": "if n > 3:\n        return np.ones(n - 3)[0]\n    return np.ones(1)[0]",
    "types_of_branches": "v = u[1] if n > 8 else x[0]\n    return np.full(1, v * v)",
    "named_condition": "share = 1 / n\n    v = u[1] if share < 0.12 else x[0]\n    return np.full(1, v * v)",
    "size_as_operand": "return np.maximum(u, n * 30)",
    "unrolled": "t = 0.0\n    for k in const_range(n - 4):\n        t += x[k]\n    return t",
    "tuple_length": "return len((1,) * (n // 4)) + (5, 6, 7)[m - 3]",
    "unreached_mismatch": "if x[0] > 1000:\n        x[:] = u\n    return x[0]",
    "te_broadcast": "return te.compute((n - 1,), lambda i: x[i + 1]) * te.compute((m - 1,), lambda i: u[i + 1])",
    "te_negative_extent": "return te.compute((n - 4,), lambda i: x[i] + u[i])",
    "te_python_branch": "return te.compute((n,), lambda i: x[i] if n == m else u[0] * 2)",
    "builder_auto_broadcast": """rest = te.compute((m - 1,), lambda i: u[i + 1])
    def body(ins, outs):
        ib = tir.ir_builder.create()
        with ib.for_range(0, n) as i:
            ib.store(outs[0], i, ib.load(ins[0], i))
        return ib.get()
    layout = tir.decl_buffer(rest.shape, "uint8", buffer_type="auto_broadcast")
    return te.extern((n,), [rest], body, in_buffers=[layout])""",
}


def source_of(name):
    return f"def {name}(x, u):\n    n, m = x.shape[0], u.shape[0]\n    {BODIES[name]}"


def vectors(n, m):
    return np.arange(1, n + 1, dtype="float32"), np.arange(199, 199 + m, dtype="uint8")


def outcome(function, *args):
    try:
        result = np.asarray(function(*args))
    except (ValueError, IndexError, ArithmeticError) as error:
        return type(error)
    return result.dtype, result.shape, result.tolist()


def first_call(source, *arrays):
    """What a new kernel translates, in the interpreter, which spares a compilation."""
    return interpret(bind(hybrid.kernel(source), arrays).operation.translate(arrays).program, arrays)[0]


def lengths(name):
    draw = random.Random(f"{name} {SEED}")
    pairs = [(draw.choice(EXTENTS), draw.choice(EXTENTS)) for _ in range(CASES)]
    return [(7, 7), (8, 8), (10, 10), (2, 5), *pairs]


@pytest.mark.parametrize("name", BODIES)
def test_kernels(name):
    kernel = hybrid.kernel(source := source_of(name))
    for n, m in lengths(name):
        assert outcome(kernel, *vectors(n, m)) == outcome(first_call, source, *vectors(n, m)), (n, m)


def test_graphs():
    def function(x, u):
        return ops.relu(x[1:] - 3) * u[1:] + x[2:].sum()

    def plain(x, u):
        return np.maximum(x[1:] - 3, 0) * u[1:] + x[2:].sum()

    traced = hybrid.jit(function)
    for n, m in lengths("graph"):
        arrays = vectors(n, m)
        wanted = outcome(plain, *arrays)
        assert outcome(traced, *map(hybrid.Tensor, arrays)) == (hybrid.ShapeError if wanted is ValueError else wanted)


def test_a_differentiated_call_has_the_types_of_its_exact_shapes():
    nudge = hybrid.kernel(
        "def f(x, y):\n    v = x[0] if len(x) > 5 else y[0]\n    return np.full(1, v + 1e-10 - v) * y"
    )
    for n in (2, 3, 6):
        arrays = np.ones(n, "float32"), np.ones(1)
        assert hybrid.vjp(nudge, *arrays)[0] == nudge.interpret(*arrays)


def test_a_number_that_another_call_needed_is_not_a_constant():
    source = "def f(u, k):\n    if len(u) == 2:\n        return np.ones(k, 'uint8')[0]\n    return u[0] if k else 0.5"
    kernel = hybrid.kernel(source)
    kernel(np.ones(2, "uint8"), 1)
    assert outcome(kernel, np.ones(3, "uint8"), 1) == outcome(hybrid.kernel(source), np.ones(3, "uint8"), 1)


def test_a_branch_on_a_size_needs_no_compile_for_each_shape():
    kernel = hybrid.kernel("def f(x, y):\n    if len(x) == len(y):\n        x += y\n    else:\n        x += y[0]")
    with hybrid.profile() as seen:
        for n in range(2, 16):
            kernel(x := np.zeros(n), np.arange(1.0, 6))
            assert x.tolist() == ([1, 2, 3, 4, 5] if n == 5 else [1] * n)
    assert seen.compiles <= 3
