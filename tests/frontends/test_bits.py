"""Views as another dtype, the functions that take floats apart, Python's `math`, and `stop_gradient` in a kernel."""

import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hybrid
from hybrid import CompileError, ops, te
from hybrid.dispatch.trees import leaves_of
from tests.ir.test_operators import assert_agrees, awkward
from tests.support.agreement import agreed, function_text
from tests.support.differences import Call
from tests.support.interpreting import interpreting
from tests.support.undecorated import undecorated


def as_numpy_does(body, *args, parameters="x", **options):
    text = function_text(body, parameters)
    found, wanted = agreed(text, *args, **options), undecorated(text)(*args)
    for ours, theirs in zip(leaves_of(found), leaves_of(wanted), strict=True):
        assert (np.shape(ours), np.asarray(ours).dtype) == (np.shape(theirs), np.asarray(theirs).dtype)
        assert np.asarray(ours).tobytes() == np.asarray(theirs).tobytes(), (ours, theirs)


@pytest.mark.parametrize("source", ["uint8", "float16", "complex64"])
def test_views_of_every_size(source):
    x = (np.arange(32).reshape(2, 16) * 7 + 20).astype(source)
    as_numpy_does("return x.view(np.int8), x.view('float16'), x.view(np.uint32), x[1].view(complex), x.view()", x)


def test_a_number_keeps_all_its_bits():
    body = "return x[0].view(np.float32).view(np.int32), np.uint32(0xFFC00123).view(np.float32).view(np.uint32)"
    as_numpy_does(body, np.uint32([0xFFC12345]), compiled=True)


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ("x.view(np.int32)[0] = 1", "cannot be written"),
        ("bits = x.view(np.int32) ;; x[0] = 2 ;; return bits[0]", "Take the view again"),
        ("return x[0].view(np.int64)", "another size"),
    ],
)
def test_a_view_that_would_differ_is_refused(body, problem):
    with pytest.raises(CompileError, match=problem):
        hybrid.kernel(function_text(body))(np.ones(2, "float32"))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_floats_at_the_ends_of_their_range(dtype):
    info = np.finfo(dtype)
    values = [*awkward(hybrid.ir.dtypes.DType(dtype)), info.tiny, -0.75 * info.tiny]
    x, y = np.array([*itertools.product(values, repeat=2)], dtype).T.copy()
    span = info.maxexp - info.minexp + info.nmant
    n = np.resize(
        [0, 3, info.minexp - info.nmant, info.maxexp, span - 1, span, -span, 1 - span, -(2**40), -1, 1], len(x)
    )
    text = function_text(
        "return *np.frexp(x), *np.modf(x), np.ldexp(x, n), np.nextafter(x, y), np.spacing(x)", "x, y, n"
    )
    kernel = hybrid.kernel(text)
    for found, wanted in zip(kernel(x, y, n), undecorated(text)(x, y, n), strict=True):
        assert_agrees(found, wanted, dtype)
    assert "in range" not in kernel.compile(x, y, n).ir


@pytest.mark.parametrize(
    ("call", "cases"),
    [
        ("round(a, 2), round(a, -1), round(a, 0)", [(2.675, 0), (0.125, 0), (0.285, 0), (-25.0, 0), (1e300, 0)]),
        ("round(a, -1), round(a, 3), round(np.float64(a) / 8, 1)", [(25, 0), (35, 0), (-16, 0)]),
        ("math.frexp(a), math.ldexp(a, b), math.modf(a), math.fmod(a, b)", [(-2.75, 2), (5e-324, 1080), (-0.0, -3)]),
        ("math.degrees(a), math.radians(a), math.log(a, b), math.hypot(a, b, 12), math.nextafter(a, b)", [(3.0, 4)]),
        ("math.isclose(a, b), math.isclose(a, b, abs_tol=1)", [(1.0, 1 + 1e-10), (0.0, 0.5), (math.inf, 1.0)]),
        ("math.gcd(a, b), math.lcm(a, b, 2), math.isqrt(abs(a))", [(-12, 18), (0, 0), (2**60 - 1, 3)]),
        ("math.comb(a, b), math.perm(a, min(b, 3)), math.factorial(a % 21)", [(66, 33), (20, 0), (2, 3)]),
        ("math.lgamma(a), math.gamma(a), math.cbrt(b)", [(5.0, -27.0), (-0.5, 0.0)]),
    ],
)
def test_pythons_math(call, cases):
    for case in cases:
        as_numpy_does(f"return {call}", *case, parameters="a, b")


def test_an_integer_function_raises_where_python_would_or_it_overflows():
    kernel = hybrid.kernel(function_text("return math.factorial(x)"))
    with interpreting():
        for n, error in ((-1, ValueError), (21, OverflowError), (2.0, TypeError)):
            with pytest.raises(error):
                kernel(n)


def test_a_stopped_gradient_is_stopped_at_every_order():
    def product(x):
        total = 0.0
        for i in range(len(x)):
            total += x[i] ** 2 * ops.stop_gradient(x[i])
        frozen, _ = ops.stop_gradient((x, 1))
        return total + (frozen * x).sum()

    x = np.array([2.0, -3.0])
    call = Call.of(hybrid.kernel(product), x)
    assert_allclose(call.gradients(np.ones(()))[0], 2 * x * x + x)
    assert_allclose(call.backward({call.results[0]: np.ones(())}, reuse=False).gradients(np.ones(2))[0], 2 * x)


def test_stop_gradient_copies_and_leaves_no_code():
    def shifted(x):
        before = ops.stop_gradient(x)
        x += 1
        return before

    assert_array_equal(agreed(shifted, np.float16([1, 2])), np.float16([1, 2]), strict=True)
    assert "stop_gradient" not in hybrid.kernel(shifted).compile(np.ones(2)).ir


def test_the_new_operators_are_stored_and_shown():
    @hybrid.script
    def mixed(x):
        y = output_tensor(x.shape, "float32")
        for i in range(x.shape[0]):
            half = np.int16(x.view(np.int16)[i] + 1).view(np.float16)
            y[i] = ops.stop_gradient(math.lgamma(half)) + (np.float32(x[i]).view(np.uint32) >> 23)
        return y

    source = te.placeholder((3,), "float16")
    source, result = hybrid.load_json(hybrid.save_json([source, mixed(source)]))
    x, y = np.float16([0.5, 3, 7]), np.zeros(3, "float32")
    hybrid.build(te.create_schedule(result.op), [source, result])(x, y)
    assert_allclose(y, mixed.interpret(x), rtol=1e-3)
