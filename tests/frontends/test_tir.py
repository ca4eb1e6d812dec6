"""Expressions: their types, their folding, their text, and the values that they translate to."""

import math
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from hybrid import CompileError, ShapeError, te, tir
from hybrid.frontends.tir.simplify import simplify
from hybrid.frontends.tir.translate import translate
from hybrid.ir.verifier import verify
from tests.support.stages import HOST, interpreted, run_planned

X, Y, N = tir.Var("x"), tir.Var("y"), tir.SizeVar("n")


def mapped(function, *arrays, strict=False):
    """The program that applies a function to each element."""
    i, count = tir.Var("i"), len(arrays[0])
    inputs = [tir.decl_buffer(count, array.dtype) for array in arrays]
    value = function(*(buffer.vload(i) for buffer in inputs))
    out = tir.decl_buffer(count, value.dtype)
    body = tir.For(i, 0, count, tir.ForKind.SERIAL, out.vstore(i, value))
    program = translate("mapped", [*inputs, out], body, outputs=[out], strict=strict).program
    verify(program)
    return program


def values(function, *arrays, strict=False):
    return interpreted(mapped(function, *arrays, strict=strict), *arrays)[0]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("int8", 1, "int32"),
        ("uint16", np.uint8(1), "int32"),
        ("uint8", True, "int32"),
        ("uint32", 1, "uint32"),
        ("uint32", 2654435761, "uint32"),
        ("float16", 3, "float16"),
        ("float32", 2**70, "float32"),
        ("float64", 0.1, "float64"),
        ("int8", 200, "int32"),
        ("int32", 2**40, "int64"),
        ("int64", 0.5, "float32"),
        ("float16", 0.1, "float32"),
        ("float16", 1e6, "float32"),
        ("float32", np.float64(2), "float32"),
        ("bool", 1, "int32"),
        ("int64", "float16", "float16"),
        ("float16", "bfloat16", "float32"),
        ("uint8", "int16", "int16"),
        ("int32", "float32x4", "float32x4"),
    ],
)
def test_promotion(first, second, expected):
    a, b = tir.Var("a", first), tir.Var("b", second) if isinstance(second, str) else second
    assert (a + b).dtype == (b * a).dtype == tir.max(a, b).dtype == expected


def test_constants_fold_and_act_as_numbers():
    three = tir.const(3)
    assert all(each is N for each in (N + 0, 1 * N, N - 0, N // 1, tir.Range(0, N).extent))
    assert [three * 2 - 1, -7 // three, tir.truncdiv(-7, three), tir.truncmod(-7, three), 1 << three] == [
        5,
        -3,
        -2,
        -1,
        8,
    ]
    assert (list(range(three)), "abcd"[three], np.zeros([three]).shape, float(three / 2)) == ([0, 1, 2], "d", (3,), 1.5)
    assert three in {3}
    assert (tir.const(2**16) * 2**16).value == 2**32
    assert (tir.const(100, "int8") + tir.const(100, "int8")).value == -56
    assert tir.convert([1, 2])[:1] + [5] == [1, 5]  # noqa: RUF005


def test_truth():
    assert X == X
    assert X != Y
    assert X not in (Y, None, "x", tir.Var("p", "handle"))
    with pytest.raises(ValueError, match="if_then_else"):
        bool(X < Y)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: X // 0, "by zero"),
        (lambda: X << 32, "by 32 bits"),
        (lambda: tir.Var("f", "float32") & 1, "needs integers"),
        (lambda: X.astype("float7"), "not a supported dtype"),
        (lambda: tir.exp([X]), "a list is used"),
        (lambda: tir.all(), "no conditions"),
        (lambda: tir.sum(X, axis=Y), "cannot reduce over"),
        (lambda: tir.sum(X), "either an axis or more operands"),
        (lambda: tir.Var("p", "handle") + 1, "as a number"),
        (lambda: tir.decl_buffer((2, 2)).vload(0), "has rank 2"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(CompileError, match=message) as caught:
        make()
    assert caught.value.span.file == __file__


def test_text():
    assert str(X * X + Y) == "((x: int32*x) + y: int32)"
    assert repr(tir.any(X // 2 < 1, X.astype("int64") == 3)) == "((floordiv(x, 2) < 1) || (cast(int64, x) == 3i64))"
    assert repr(tir.exp(X + tir.Var("x"))) == "@tir.exp(cast(float32, (x + x_1)), dtype=float32)"


def test_reducers():
    k = tir.IterVar((0, N), "k", tir.IterVar.CommReduce)
    largest = tir.max(k.astype("float32"), axis=k, where=k > 1, init=2)
    assert (largest.axis[0], largest.init[0].value) == (k, 2.0)
    assert largest.combiner.identity_element[0].value == -math.inf
    assert isinstance(tir.min(X, Y, 3), tir.Min)
    argmax = tir.comm_reducer(
        lambda a, b: (tir.Select(a[1] >= b[1], a[0], b[0]), tir.max(a[1], b[1])), lambda _, t: (-1, tir.min_value(t))
    )
    assert [each.dtype for each in argmax((k, k * 0.5), axis=k)] == ["int32", "float32"]


def test_functors():
    buffer, other = tir.decl_buffer((N,), name="A"), tir.decl_buffer((N,), name="B")
    loop = tir.For(X, 0, N, tir.ForKind.SERIAL, buffer.vstore(X, tir.Load("float32", buffer.data, Y)))
    assert repr(tir.substitute(loop, {Y: X + 1, buffer: other}).body) == "B[x] = B[(x + 1)]"
    seen = []
    tir.post_order_visit(X * Y + X, seen.append)
    assert list(map(repr, seen)) == ["x", "y", "(x*y)", "((x*y) + x)"]
    assert repr(tir.ir_transform(X * Y + X, None, lambda node: node.a - node.b, ["tir.Mul"])) == "((x - y) + x)"
    function = tir.PrimFunc([buffer, Y], loop)
    assert tir.structural_equal(function, pickle.loads(pickle.dumps(function)))
    assert not tir.structural_equal(X - Y, Y - X)


def test_tensors_are_compared_by_identity():
    a, b, i = te.placeholder((4,)), te.placeholder((4,)), tir.Var("i")
    assert tir.structural_equal(a[i] + 1, a[i] + 1) and not tir.structural_equal(a[i], b[i])


def test_a_whole_float_is_an_extent():
    assert tir.decl_buffer((8 / 2, 3)).shape[0].dtype == "int32"
    with pytest.raises(ShapeError):
        tir.decl_buffer((7 / 2,))


def test_a_pointer_is_a_parameter():
    pointer = tir.ir_builder.create().pointer("float32")
    assert tir.PrimFunc([pointer], tir.Evaluate(0)).params[0] is pointer.asobject()


def test_simplify():
    assert repr(simplify(tir.decl_buffer((N,), name="A").vload((X * 4 + 2) // 4 + 2 - 1))) == "A[(x + 1)]"
    assert simplify((X * 8 + Y) % 8, {Y: tir.Range(8)}) is Y
    assert (simplify(N >= 0), simplify(tir.all(X < Y, Y < X))) == (True, False)
    assert all(isinstance(simplify(each), tir.GE) for each in (X >= 0, tir.Var("wide", "int64") >= 2**31))


def test_math_functions():
    x = np.array([0.1, 0.5, 0.9])
    names = "exp exp2 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh atanh sqrt floor ceil trunc"
    for name in names.split():
        assert_allclose(values(getattr(tir, name), x), getattr(np, name)(x), err_msg=name)
    for name in ("atan2", "hypot", "copysign", "power"):
        assert_allclose(values(getattr(tir, name), x, -x), getattr(np, name)(x, -x), err_msg=name)
    assert_allclose(values(tir.exp10, x), 10**x)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_functions_that_are_written_out(dtype):
    info = np.finfo(dtype)
    below_half = np.nextafter(np.array(0.5, dtype), np.array(0, dtype))
    ends = [0, info.smallest_subnormal, info.tiny, 2 * info.tiny, below_half, 0.5, 1, 2.5, 7, info.max, np.inf, np.nan]
    a, b = (each.ravel() for each in np.meshgrid(*[np.array([*ends, *np.negative(ends)], dtype)] * 2))
    with np.errstate(all="ignore"):
        rounded = np.where(abs(a - np.trunc(a)) >= 0.5, np.trunc(a) + np.sign(a), np.trunc(a))
        cases = [(tir.nextafter, np.nextafter(a, b)), (tir.fmod, np.fmod(a, b)), (lambda x, _: tir.round(x), rounded)]
        cases.append((lambda x, _: tir.ldexp(x, -3), np.ldexp(a, -3)))
    for function, expected in cases:
        assert_array_equal(run_planned(mapped(function, a, b), HOST, a, b)[0], expected, strict=True)


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
def test_integer_division(dtype):
    a, b = (each.ravel().astype(dtype) for each in np.meshgrid(range(-7, 8), [-3, -1, 2, 7]))
    expected = {tir.floordiv: a // b, tir.floormod: a % b, tir.truncmod: np.fmod(a, b), tir.div: np.trunc(a / b)}
    for function, wanted in expected.items():
        assert_array_equal(values(function, a, b), wanted)
        with pytest.raises(ZeroDivisionError, match=r"test_tir\.py"):
            values(function, a, 0 * b)
    assert_array_equal(
        values(tir.clz, np.array([0, 1, 5, -1], dtype)), np.array([0, -1, -3, -8 * a.itemsize]) + 8 * a.itemsize
    )


def test_widths():
    big = np.array([2**30, -1], "int32")
    assert_array_equal(values(lambda x: (x * 4).astype("int64"), big), [0, -4])
    for unsigned in ("uint32", "uint64"):
        assert_array_equal(values(lambda x, u: x < u, big, np.array([5, 5], unsigned)), [False, True])
    assert_array_equal(values(lambda x: tir.q_multiply_shift(x, 3 * 2**29, 31, -1), big), [3 * 2**27, 0])
    half = np.array([2048], "float16")
    assert values(lambda x: x + 1 + 1, half) == 2050
    assert values(lambda x, n: x / n, half, np.array([2**20])) == 2**-9
    assert values(lambda x: x + 1 + 1, half, strict=True) == 2048


def test_long_and_shared_expressions():
    def newton(x):
        root = x
        for _ in range(40):
            root = (root + x / root) * 0.5
        return root

    x = np.array([2.0, 9.0])
    assert_allclose(values(newton, x), np.sqrt(x))
    assert_array_equal(values(lambda value: sum([value] * 2000), x), 2000 * x)


@pytest.mark.parametrize("choose", [tir.Select, tir.if_then_else])
def test_a_long_chain_of_choices(choose):
    def first_above(x):
        found = tir.const(-1, "int64")
        for limit in reversed(range(100)):
            found = choose(x < limit, limit * 100 // (limit - x), found)
        return found

    x = np.array([-1, 0, 24, 49, 50, 98, 99])
    assert_array_equal(values(first_above, x), [0, 100, 2500, 5000, 5100, 9900, -1])
