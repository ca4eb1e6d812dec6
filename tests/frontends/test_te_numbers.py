"""Literals in tensor expressions and builder programs: TVM's values, and an error for one that does not fit."""

import math
import operator
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hybrid
from hybrid import CompileError, ShapeError, nd, te, tir
from hybrid.compat import topi
from tests.frontends.test_ir_builder import run
from tests.frontends.test_tir import values
from tests.support import expressions

BYTES = np.uint8([0, 1, 127, 200, 255])
OPERATORS = "add sub mul floordiv mod and_ or_ xor lshift rshift lt ge eq"


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
def test_a_small_integer_beside_a_literal_is_int32(dtype):
    x = np.array([np.iinfo(dtype).min or 3, 1, 100, np.iinfo(dtype).max], dtype)
    wide = x.astype("int32")
    for function in map(vars(operator).get, OPERATORS.split()):
        assert_array_equal(values(lambda v, f=function: f(v, 9), x), function(wide, 9), strict=True)
    assert_array_equal(values(lambda v: 5 - v, x), 5 - wide, strict=True)
    assert_array_equal(values(lambda v: tir.max(v, 100) + v, x), np.maximum(wide, 100) + wide, strict=True)
    chosen = values(lambda v: tir.if_then_else(v > 1, v, 100) + v, x)
    assert_array_equal(chosen, np.where(x > 1, wide, 100) + wide, strict=True)
    assert_array_equal(values(lambda v: -v + v * v, x), -x + x * x, strict=True)


def test_float_literals():
    assert_array_equal(values(lambda v: v * 1000.0, np.float16([300])), np.float32([300_000]), strict=True)
    x = np.float64([3, 7])
    assert_array_equal(values(lambda v: v * 0.1, x), x * 0.1, strict=True)
    assert_array_equal(values(lambda v: v * (1.0 / tir.const(3)), x), x * (1 / 3), strict=True)


def test_select_keeps_the_dtype_that_holds_both_values():
    x = tir.Var("x", "uint8")
    assert [tir.Select(x > 0, x, other).dtype for other in (200, 300, -1, 0.5)] == ["uint8", *["int32"] * 2, "float32"]


def test_a_negative_literal_beside_an_unsigned_integer():
    x = np.uint32([6, 2**32 - 1])
    assert_array_equal(values(lambda v: (v & ~3) + -1, x), (x & np.uint32(2**32 - 4)) - 1, strict=True)
    assert_array_equal(values(lambda v: v / -2, x), x.astype("float32") / -2, strict=True)
    assert values(lambda v: v > -1, x).all()


def test_whole_tensors_and_topi():
    x, half = te.placeholder((5,), "uint8"), te.placeholder((5,), "float16")
    assert_array_equal(expressions.run([x, x - 128], BYTES), BYTES.astype("int32") - 128, strict=True)
    assert [each.dtype for each in (topi.add(x, 1), topi.maximum(x, 1), half * 0.5)] == ["int32", "int32", "float32"]
    assert [each.dtype for each in (topi.relu(x), topi.clip(x, 1, 9), topi.pad(x, [1]))] == ["uint8"] * 3
    assert topi.clip(half, 0.0, 6.0).dtype == "float16"
    assert_array_equal(expressions.run([x, topi.clip(x, -5, 300)], BYTES), BYTES)
    with pytest.raises(ShapeError, match=r'end the `compute` with `.astype\("uint8"\)`'):
        hybrid.build(y := x * 2, [x, y])(BYTES, BYTES.copy())


@pytest.mark.parametrize(
    ("dtype", "formula"),
    [
        ("uint8", lambda v: v + 1),
        ("uint8", lambda v: v * 1),
        ("int16", lambda v: (v * 3 + v) >> 2),
        ("float16", lambda v: abs(v * 0.5 - v)),
    ],
)
def test_a_pointer_takes_what_only_literals_have_widened(dtype, formula):
    def write(ib, x, y):
        with ib.for_range(0, 5) as i:
            y[i] = formula(x[i])

    assert_array_equal(run(write, [((5,), dtype)], BYTES.astype(dtype)), formula(BYTES.astype(dtype)), strict=True)


def test_a_pointer_refuses_other_wide_values():
    p = hybrid.ir_builder.create().pointer("uint8")
    for value in (p[0] + 300, p[0] + te.var("n") + 1, p[0] * 0.5, p[0].astype("int32") * p[1]):
        with pytest.raises(ValueError, match="holds uint8"):
            p[0] = value


def test_a_scan_keeps_the_dtype_of_its_state():
    x, state = te.placeholder((5,), "uint8"), te.placeholder((5,), "uint8")
    mean = te.compute((5,), lambda t: (state[t - 1] + 1 + x[t]) // 2)
    y = te.scan(te.compute((1,), lambda _: 0), te.compute((5,), lambda t: mean[t]), state)
    x, y = hybrid.load_json(hybrid.save_json([x, y]))
    assert_array_equal(expressions.run([x, y], BYTES), np.uint8([0, 1, 64, 132, 194]), strict=True)


def test_a_literal_in_a_combiner_does_not_round_each_step():
    x, k = te.placeholder((5000,), "float16"), te.reduce_axis((0, 5000))
    total = te.comm_reducer(lambda a, b: a + b * 1.0, lambda dtype: te.const(0, dtype))
    assert expressions.run([x, te.compute((), lambda: total(x[k], axis=k))], np.ones(5000, "float16")) == 5000


BYTE, WORD, LONG, K = te.var("b", "uint8"), te.var("w", "uint32"), te.var("l", "int64"), te.reduce_axis((0, 4))


@pytest.mark.parametrize(
    "make",
    [
        lambda: te.const(256, "uint8"),
        lambda: te.const(-1, "uint32"),
        lambda: te.const(1e10, "int32"),
        lambda: te.const(2**64),
        lambda: tir.IntImm("int32", 2**31),
        lambda: tir.decl_buffer((1,), "int8").vstore(0, 128),
        lambda: operator.setitem(hybrid.ir_builder.create().pointer("uint8"), 0, -1),
        lambda: te.max(BYTE, axis=K, init=300),
        lambda: te.max(BYTE, axis=K, init=te.const(300)),
        lambda: te.comm_reducer(te.max, lambda _: -1)(BYTE, axis=K),
        lambda: te.max(WORD, -1),
        lambda: te.if_then_else(WORD > 0, WORD, -1),
        lambda: WORD // -2,
        lambda: te.min(LONG, 2**63),
        lambda: topi.full((2,), "int8", 200),
        lambda: topi.pad(te.placeholder((2,), "uint8"), [1], pad_value=-1),
        lambda: nd.empty((1,), "uint8").copyfrom([300]),
    ],
)
def test_a_number_that_does_not_fit_raises(make):
    with pytest.raises(OverflowError):
        make()


def test_a_cast_of_a_constant_wraps_and_an_infinity_is_an_extreme():
    assert [te.const(300).astype("uint8").value, (~te.const(1, "uint8")).value] == [44, 254]
    assert te.min(BYTE, axis=K, init=math.inf).init[0].value == 255


@pytest.mark.parametrize("init", [0.5, LONG, te.var("f", "float32")])
def test_an_integer_reduction_refuses_an_init_that_it_would_change(init):
    with pytest.raises(CompileError, match="reduces uint8, but its `init` is"):
        te.max(BYTE, axis=K, init=init)


def test_counters_past_their_dtype():
    def constant_bounds(ib, x, y):
        with ib.for_range(2**31 - 1, 2**31 + 1) as i:
            y[i - (2**31 - 1)] = (i + x[0]).astype("int64")

    def loaded_bounds(ib, x, y):
        with ib.for_range(x[0], x[0] + 2) as i:
            y[0] = i

    def byte_counter(ib, x, y):
        with ib.for_range(0, x[0], dtype="uint8") as i:
            y[0] = i.astype("int32")

    assert run(constant_bounds, [((2,), "int64")], np.int32([1])).tolist() == [2**31, 2**31 + 1]
    for write, last, top in ((loaded_bounds, 2**31 - 2, 2**31 - 1), (byte_counter, 256, 255)):
        assert run(write, [((1,), "int32")], np.int64([last])) == top
        with pytest.raises(OverflowError, match="counts past"):
            run(write, [((1,), "int32")], np.int64([last + 1]))


def test_a_size_past_int32_is_refused_only_where_it_would_wrap():
    x = te.placeholder((te.size_var("n"), 0))
    long = np.empty((2**31, 0), "float32")
    assert expressions.run([x, te.compute((), lambda: x.shape[0].astype("int64"))], long) == 2**31
    with pytest.raises(ShapeError, match="used as an int32"):
        expressions.run([x, te.compute((), lambda: x.shape[0])], long)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_fma_does_not_round_its_product(dtype):
    a, b = np.random.default_rng(0).standard_normal((2, 20)).astype(dtype)
    a, b, c = np.append(a, np.inf).astype(dtype), np.append(b, 2).astype(dtype), np.append(-a * b, 1).astype(dtype)
    exact = [float(Fraction(x) * Fraction(y) + Fraction(z)) for x, y, z in np.transpose([a, b, c])[:-1].tolist()]
    fused = values(lambda *operands: tir.call_pure_extern(dtype, "fma", *operands), a, b, c)
    assert_array_equal(fused, np.array([*exact, np.inf], dtype), strict=True)
