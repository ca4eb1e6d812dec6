"""The IR's own tools: constructors, index arithmetic, traversal, the printer, the verifier and the interpreter."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hybrid.errors import InternalError
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.build import FALSE, ONE, TRUE, ZERO, const, op
from hybrid.ir.dtypes import BOOL, FLOAT32, INT64, DType, promote
from hybrid.ir.interpreter import evaluate, interpret
from hybrid.ir.printer import show
from hybrid.ir.rebuilding import Names, clone, substitute
from hybrid.ir.traversal import jumps, may_fault, walk
from hybrid.ir.verifier import verify

i, j, n = ir.Var("i"), ir.Var("j"), ir.Var("n")
FOUR, HALF = const(4), const(0.5, FLOAT32)
X, Y = ir.Buffer("x", FLOAT32, (FOUR,)), ir.Buffer("y", FLOAT32, (FOUR,))
T, FLAG, NARROW = ir.Buffer("t", INT64), ir.Buffer("flag", BOOL), const(1, DType.FLOAT16)
FAULT = ir.Fault(IndexError, "{0} is not below {1}")
CHECKED = ir.Check(i, (ZERO, FOUR), FAULT)


def program(*body):
    return ir.Program("k", (X,), (Y,), body)


def loop(*body, var=i, stop=FOUR):
    return ir.For(var, ZERO, stop, body)


def store(value, index=ZERO):
    return ir.Store(Y, (index,), value)


def test_constants_compare_by_their_bits():
    assert const(math.nan, FLOAT32) == const(math.nan, FLOAT32)
    assert const(0.0, FLOAT32) != const(-0.0, FLOAT32)
    assert const(1) != const(1, DType.INT32)


def test_folding_wraps_and_keeps_faults():
    assert op("add", const(127, DType.INT8), const(1, DType.INT8)) == const(-128, DType.INT8)
    assert op("and", op("lt", i, n), FALSE) == FALSE
    assert may_fault(op("and", op("lt", CHECKED, n), FALSE))
    assert may_fault(linear.sub(CHECKED, CHECKED))
    assert may_fault(linear.mul(CHECKED, 0))


@pytest.mark.parametrize(
    ("first", "second", "joined"),
    [("bfloat16", "float16", "float32"), ("bfloat16", "int8", "bfloat16"), ("int16", "bfloat16", "float32")],
)
def test_bfloat16_promotes_as_float16_does(first, second, joined):
    assert promote(DType(first), DType(second)) is DType(joined)


def _combined(parts):
    binary = st.builds(op, st.sampled_from(["add", "sub", "mul", "floordiv", "mod"]), parts, parts)
    return binary | parts.map(lambda part: op("neg", part))


_INDICES = st.recursive(st.sampled_from([i, j, *map(const, (-3, 0, 1, 4, 2**62, -(2**63)))]), _combined, max_leaves=8)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(_INDICES, st.integers(-9, 9), st.integers(-9, 9))
def test_normal_form_and_slope_keep_values(expr, at_i, at_j):
    here, further = {"i": at_i, "j": at_j}, {"i": at_i + 1, "j": at_j}
    assert evaluate(linear.add(expr), here) == evaluate(expr, here)
    if (slope := linear.slope(expr, i)) is not None:
        assert INT64.convert(evaluate(expr, here) + evaluate(slope, here)) == evaluate(expr, further)


def test_a_split_index_is_put_back_together():
    assert linear.offset(ir.Buffer("m", FLOAT32, (n, FOUR)), (op("floordiv", i, FOUR), op("mod", i, FOUR))) == i


def test_walk_goes_in_program_order():
    assignment = ir.Store(T, (), op("add", i, j))
    assert list(walk(loop(assignment)))[1:] == [ZERO, FOUR, assignment, assignment.value, i, j]


def test_only_the_jumps_that_leave_a_block_count():
    assert jumps((ir.If(TRUE, (ir.Continue(),)), loop(ir.Break()))) == [ir.Continue()]


def test_substitution_is_simultaneous():
    assert substitute(op("sub", i, j), {i: j, j: i}) == op("sub", j, i)


def test_a_clone_can_stand_beside_its_original():
    first = program(loop(ir.Allocate(T), ir.Store(T, (), i), store(HALF, ir.Load(T))))
    verify(replace(first, body=first.body + clone(first.body, Names(first))))


@pytest.mark.parametrize(
    ("expr", "text"),
    [
        (op("mul", op("add", i, j), n), "(i + j) * n"),
        (op("sub", i, op("sub", j, n)), "i - (j - n)"),
        (op("sub", op("sub", i, j), n), "i - j - n"),
        (op("neg", op("add", i, j)), "-(i + j)"),
        (op("eq", op("lt", i, j), op("lt", j, n)), "(i < j) == (j < n)"),
        (op("add", ir.Select(op("lt", i, j), i, j), ONE), "(i if i < j else j) + 1"),
        (ir.Cast(op("min", CHECKED, n), FLOAT32), "float32(min(check(i, 0, 4), n))"),
    ],
)
def test_printed_expressions(expr, text):
    assert show(expr) == text


def test_printed_program():
    branch = ir.If(op("lt", i, ONE), (), (ir.Update(Y, (i,), ir.Load(X, (i,)), "max"),))
    assert show(program(replace(loop(branch), kind=ir.LoopKind.VECTOR, width=4))).splitlines() == [
        "def k(x: float32[4]) -> (y: float32[4]):",
        "    for i in vector[4](4):",
        "        if i < 1:",
        "            pass",
        "        else:",
        "            y[i] max= x[i]",
    ]


MALFORMED = {
    "i is declared twice": [loop(), loop()],
    "i is not in scope": [loop(), store(HALF, i)],
    "t is not in scope": [loop(ir.Allocate(T)), ir.Store(T, (), ONE)],
    "j is not in scope": [loop(ir.Allocate(ir.Buffer("row", FLOAT32, (j,))), var=j)],
    "each axis needs one index": [ir.Store(Y, (), HALF)],
    "indices are int64": [store(HALF, const(0, DType.INT32))],
    "a stored value has its buffer's dtype": [store(ONE)],
    "a condition is a bool": [ir.If(ONE, ())],
    "wrong number of operands": [store(ir.Op("add", (HALF,), FLOAT32))],
    "operands share one dtype": [store(ir.Op("add", (HALF, ONE), FLOAT32))],
    "wrong result dtype": [store(ir.Op("lt", (HALF, HALF), FLOAT32))],
    "xor does not take float32": [store(ir.Op("xor", (HALF, HALF), FLOAT32))],
    "exp does not take int64": [store(HALF, ir.Op("exp", (ONE,), INT64))],
    "add does not take bool": [ir.If(ir.Op("add", (TRUE, TRUE), BOOL), ())],
    "lt does not take float16": [ir.If(ir.Op("lt", (NARROW, NARROW), BOOL), ())],
    "both arms share one dtype": [store(ir.Select(TRUE, HALF, ONE))],
    "two bounds or none": [store(HALF, ir.Check(ONE, (FOUR,), FAULT))],
    "sub cannot reduce": [ir.Update(Y, (ZERO,), HALF, "sub")],
    "add cannot reduce bool": [ir.Allocate(FLAG), ir.Update(FLAG, (), TRUE, "add")],
    "a loop counts in int64": [loop(stop=HALF)],
    "bounds cannot fault": [loop(stop=ir.Check(ONE, (), FAULT))],
    "cannot change its bounds": [ir.Allocate(T), loop(ir.Store(T, (), i), stop=ir.Load(T))],
    "a jump needs a loop": [ir.If(TRUE, (ir.Break(),))],
}


@pytest.mark.parametrize("rule", MALFORMED)
def test_the_verifier_refuses(rule):
    with pytest.raises(InternalError, match=rule):
        verify(program(*MALFORMED[rule]))
    with pytest.raises(InternalError, match=rule):
        verify(program(ir.If(TRUE, (), tuple(MALFORMED[rule]))))


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (loop(store(HALF, i), stop=const(3)), InternalError, "never written"),
        (loop(store(ir.Load(Y, (i,)), i)), InternalError, "reads the unwritten element"),
        (store(HALF, const(-1)), InternalError, "unchecked index"),
        (loop(store(HALF, CHECKED), stop=const(5)), IndexError, "4 is not below 4"),
    ],
)
def test_the_interpreter_trusts_nothing(body, error, message):
    with pytest.raises(error, match=message):
        interpret(program(body), [np.zeros(4, np.float32)])


def test_select_evaluates_one_arm():
    assert evaluate(ir.Select(op("lt", i, FOUR), CHECKED, ZERO), {"i": 9}) == 0


def test_a_fill_writes_every_cell():
    (filled,) = interpret(program(*build.fill(Y, HALF, Names())), [np.zeros(4, np.float32)])
    assert filled.tolist() == [0.5] * 4
