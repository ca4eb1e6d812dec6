"""Flat offsets, strides, boxes and vectors name the cells that they would in TVM's memory."""

import ctypes
import random
from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from hybrid import CompileError, ir_builder, tir
from hybrid.frontends.tir.translate import translate
from hybrid.ir import nodes as ir
from hybrid.ir.interpreter import interpret
from hybrid.ir.traversal import find
from hybrid.transforms.passes.pipeline import BEFORE_SCHEDULING, run_passes


def prepared(buffers, body):
    return run_passes(translate("test", buffers, body).program, BEFORE_SCHEDULING)


@pytest.mark.parametrize("seed", range(60))
def test_random_offsets(seed):
    draw = random.Random(seed)
    sizes = {name: draw.randint(1, 4) for name in "lmn"}
    extents = [tir.SizeVar(name) + draw.choice([0, 0, 1]) if seed % 2 else tir.const(sizes[name]) for name in sizes]
    actual = [size + isinstance(extent, tir.Add) for size, extent in zip(sizes.values(), extents, strict=True)]
    terms = [
        "(i * m + j) * n + k",
        "i * m * n",
        "j * n",
        "k",
        "k",
        "n - 1 - k",
        "j * (n + 1)",
        "i",
        "n",
        "-n",
        "1",
        "-1",
    ]
    offset = " + ".join(draw.sample(terms, draw.randint(1, 3)))
    guard = draw.choice(["k >= 0", "k > 0", "k < n - 1", "j > 0"])

    source, copy = (tir.decl_buffer(extents, "int64") for _ in range(2))
    ib = ir_builder.create()
    with ib.for_range_n(extents) as at:
        names = dict(zip("ijklmn", [*at, *extents], strict=True))
        with ib.if_scope(eval(guard, names)):
            ib.store(copy, at, ib.buffer_ptr(source)[eval(offset, names)])
    program = prepared([source, copy], ib.get())

    x, out, expected = np.arange(np.prod(actual)).reshape(actual), *np.zeros((2, *actual), "int64")
    for at in product(*map(range, actual)):
        names = dict(zip("ijklmn", [*at, *actual], strict=True))
        expected[at] = eval(offset, names) if eval(guard, names) else 0
    if expected.min() >= 0 and expected.max() < x.size:
        interpret(program, [x, out], sizes)
        assert_array_equal(out, expected, offset)
    else:
        with pytest.raises(IndexError):
            interpret(program, [x, out], sizes)


@pytest.mark.parametrize("n", [9, tir.SizeVar("n")])
def test_a_guarded_stencil_needs_no_division_or_check(n):
    source, result = (tir.decl_buffer((n, n)) for _ in range(2))
    ib = ir_builder.create()
    with ib.for_range_n([n, n, 3, 3]) as (i, j, di, dj):
        row, column = i + di - 1, j + dj - 1
        with ib.if_scope(tir.all(row >= 0, row < n, column >= 0, column < n)):
            ib.buffer_ptr(result)[i * n + j] += ib.buffer_ptr(source)[row * n + column]
    body = prepared([source, result], ib.get()).body
    assert not find(body, ir.Check)
    assert not {"floordiv", "mod"} & {op.name for op in find(body, ir.Op)}


def test_a_loop_through_several_axes_needs_no_division():
    sizes = tuple(map(tir.SizeVar, "lmn"))
    result, ib = tir.decl_buffer(sizes, "int64"), ir_builder.create()
    with ib.for_range(0, sizes[0]) as plane, ib.for_range(0, sizes[2] * sizes[1], dtype="int64") as at:
        ib.buffer_ptr(result)[plane * sizes[1] * sizes[2] + at] = at
    program, out = prepared([result], ib.get()), np.zeros((2, 3, 4), "int64")
    interpret(program, [out], {"l": 2, "m": 3, "n": 4})
    assert_array_equal(out.reshape(2, 12), [range(12)] * 2)
    assert {op.name for op in find(program.body, ir.Op)} == {"add", "mul"}


@pytest.mark.parametrize("strides", [(8, 2), (1, 2), (tir.Var("s"), tir.Var("t"))])
def test_declared_strides_and_offset(strides):
    source, result = tir.decl_buffer((2, 3), "int64", strides=strides, elem_offset=5), tir.decl_buffer((3, 2), "int64")
    ib = ir_builder.create()
    with ib.for_range_n([2, 3]) as (i, j):
        ib.store(result, [j, i], ib.buffer_ptr(source)[5 + i * strides[0] + j * strides[1]])
    x, out = np.arange(6).reshape(2, 3), np.zeros((3, 2), "int64")
    interpret(prepared([source, result], ib.get()), [x, out], {"s": 1, "t": 2})
    assert_array_equal(out, x.T)


def test_an_offset_between_elements_is_a_fault():
    source = tir.decl_buffer((2, 3), "int64", strides=(8, 2))
    with pytest.raises(IndexError, match="between the elements"):
        interpret(prepared([source], tir.Store(source.data, 1, 3)), [np.zeros((2, 3), "int64")])


def test_broadcasting_and_reshaping():
    m, n = tir.SizeVar("m"), tir.SizeVar("n")
    source, result = tir.decl_buffer((m, n), "int64", buffer_type="auto_broadcast"), tir.decl_buffer((6,), "int64")
    ib = ir_builder.create()
    with ib.for_range_n([2, 3]) as (i, j):
        ib.buffer_ptr(result, shape=(2, 3))[i, j] = source.vload([i, j])
    out = np.zeros(6, "int64")
    interpret(prepared([source, result], ib.get()), [np.array([[4], [5]]), out], {"m": 2, "n": 1})
    assert_array_equal(out, [4, 4, 4, 5, 5, 5])


def test_vectors():
    x, pairs = tir.decl_buffer((2, 4), "int64"), tir.decl_buffer((2,), "int64x2")
    ib = ir_builder.create()
    with ib.for_range(0, 2) as i:
        held = ib.let("held", x.vload([i, 0], "int64x2") * 10 + tir.Ramp(i, 1, 2))
        ib.emit(x.vstore([i, 1], x.vload([i, 0], "int64x3")))
        ib.buffer_ptr(pairs)[i] = tir.Shuffle([held], [1, 0])
        ib.store(pairs, i, pairs.vload(i) + 1)
    data, out = np.arange(8).reshape(2, 4), np.zeros((2, 2), "int64")
    interpret(prepared([x, pairs], ib.get()), [data, out])
    assert_array_equal(data, [[0, 0, 1, 2], [4, 4, 5, 6]])
    assert_array_equal(out, [[12, 1], [53, 42]])


def test_a_box_is_passed_as_an_array_or_an_address():
    whole, step = tir.decl_buffer((4, 6), "int64"), tir.Var("step")
    box = tir.decl_buffer((2, 3), "int64", strides=(step, 1), offset_factor=1)

    def mark(array, address, step):
        array += 1
        ctypes.cast(address, ctypes.POINTER(ctypes.c_int64))[step] = 7

    call = tir.call_packed("mark", box, box.access_ptr("w", offset=1), step)
    data = np.zeros((4, 6), "int64")
    interpret(prepared([whole], tir.MatchBuffer(box, whole, [1, 2], call)), [data], functions={"mark": mark})
    assert_array_equal(data[1:3, 2:5], [[1, 1, 1], [1, 7, 1]])
    assert data.sum() == 12
    with pytest.raises(IndexError):
        interpret(prepared([whole], tir.MatchBuffer(box, whole, [3, 2], call)), [data], functions={"mark": mark})
    dense = tir.decl_buffer((2, 3), "int64")
    with pytest.raises(CompileError, match="does not have the strides"):
        prepared([whole], tir.MatchBuffer(dense, whole, [1, 2], tir.call_packed("mark", dense.data)))
