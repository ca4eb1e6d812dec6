"""Vector code touches nothing outside its arrays. They lie against unreadable pages, so a failure is a crash."""

import ctypes
import mmap

import numpy as np
import pytest

import hybrid
from hybrid.driver import pipeline
from hybrid.ir.nodes import LoopKind
from hybrid.runtime.executable import Executable
from hybrid.transforms.rewrites import SetKind
from tests.support.stages import canonical, interpreted, run_scheduled

PROT_NONE = 0
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def fenced(array, at_end):
    """A copy that has an unreadable page just after it, or just before."""
    room = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
    for page in (0, mmap.PAGESIZE + room):
        assert _mprotect(memory.ctypes.data + page, mmap.PAGESIZE, PROT_NONE) == 0
    start = mmap.PAGESIZE + (room - array.nbytes) * at_end
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def vectorised(function, arrays, width):
    return SetKind("i", LoopKind.VECTOR, width).apply(canonical(function, *arrays))


def check(function, *arrays, width=8, uses=()):
    """`function` writes to its arguments, and its loop `i` is vectorised."""
    program = vectorised(function, arrays, width)
    executable = Executable(pipeline.build_scheduled(program, (), program))
    for intrinsic in uses:
        assert intrinsic in executable.build.module.source
    for at_end in (False, True):
        copies = [fenced(array, at_end) for array in arrays]
        executable.run(copies, (), executable.extents())
        np.testing.assert_equal(copies, interpreted(program, *arrays))


def ramp(shape, dtype="float32"):
    return (np.arange(np.prod(shape)) % 101).reshape(shape).astype(dtype)


def spaced_loads(out, plain, by2, by3, by4, by7, backwards):
    n = out.shape[1]
    for i in range(n):
        out[0, i] = by2[2 * i]
        out[1, i] = by3[3 * i]
        out[2, i] = by4[4 * i]
        out[3, i] = by7[7 * i]
        out[4, i] = backwards[n - 1 - i]
        out[5, i] = plain[i]


def spaced_stores(x, plain, by3, backwards):
    n = x.shape[0]
    for i in range(n):
        plain[i] = x[i]
        by3[3 * i] = x[i]
        backwards[n - 1 - i] += x[i]


SHAPES = [("float32", 16, 8), ("float32", 19, 16), ("float64", 9, 4), ("int8", 37, 32), ("int16", 3, 8), ("bool", 9, 8)]


@pytest.mark.parametrize(("dtype", "n", "width"), SHAPES)
def test_spaced_loads(dtype, n, width):
    sources = [ramp(step * (n - 1) + 1, dtype) for step in (1, 2, 3, 4, 7, 1)]
    check(spaced_loads, ramp((6, n), dtype), *sources, width=width, uses=["_by2", "_by3", "_reversed"])


@pytest.mark.parametrize(("dtype", "n", "width"), SHAPES)
def test_spaced_stores(dtype, n, width):
    check(spaced_stores, *(ramp(step * (n - 1) + 1, dtype)[::-1].copy() for step in (1, 1, 3, 1)), width=width)


@pytest.mark.parametrize(("dtype", "n", "width"), SHAPES[:3])
def test_pairs_are_shuffled(dtype, n, width):
    def pairs(x, triples, summed, turned, crossed):
        for i in range(n):
            summed[i, 0] += x[i, 1] * triples[i, 2]
            summed[i, 1] += x[n - 1 - i, 0]
            first = turned[i, 0]
            turned[i, 0] = turned[i, 1]
            turned[i, 1] = turned[i, 1] + first
            if x[i, 0] > 4:
                crossed[i, 0] = x[n - 1 - i, 1]
                crossed[i, 1] = crossed[i, 0] + 1  # which must see the store before it

    arrays = [ramp((n, length), dtype) for length in (2, 3, 2, 2, 2)]
    check(pairs, *arrays, width=width, uses=["field1_of2_reversed", "field2_of3", "store_interleaved_2(summed"])


@pytest.mark.parametrize("n", [16, 21])
def test_guards_become_masks(n):
    def neighbours(x, out, shorter):
        for i in range(x.shape[0]):
            out[i] = (x[i - 3] if i >= 3 else 0) + (x[i + 5] if i + 5 < x.shape[0] else 0)
            if i < shorter.shape[0]:
                shorter[i] = x[2 * i] if 2 * i < x.shape[0] else x[x.shape[0] - 1 - i]

    check(neighbours, ramp(n), ramp(n), ramp(n - 6), uses=["masked"])


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_a_gather_skips_the_lanes_that_are_turned_off(dtype):
    def lookup(table, index, out):
        for i in range(index.shape[0]):
            if 0 <= index[i] < table.shape[0]:
                out[i] = table[index[i]]

    index = np.array([0, 9, 10, -1, 4, 2**40, -(2**62), 9, 11, 0, 10])
    check(lookup, ramp(10, dtype), index, ramp(11, dtype), uses=["gather_masked"])


def test_a_load_that_no_lane_wants_is_not_made():
    def unwanted(x, where, out):
        for i in range(x.shape[0]):
            if x[i] < 0:
                out[i] = x[where[0]] // where[1]

    check(unwanted, ramp(11, "int64"), np.array([11, 0]), ramp(11, "int64"))


@pytest.mark.parametrize(("rows", "width"), [(8, 8), (19, 8), (16, 16), (4, 4)])
def test_transposed_loads(rows, width):
    def transpose(x, out):
        for i in range(x.shape[0]):
            for j in const_range(x.shape[1]):
                out[j, i] = x[i, j]

    check(transpose, ramp((rows, 13)), ramp((13, rows)), width=width, uses=["load_columns"])


@pytest.mark.parametrize(("wide", "narrow"), [("int64", "uint8"), ("int64", "int32"), ("int32", "int16")])
@pytest.mark.parametrize("n", [9, 16])
def test_a_narrowing_store_from_one_lane_writes_one_cell(wide, narrow, n):
    def narrowing(x, out, last):
        for i in range(x.shape[0]):
            out[i] = x[i] * x[i] >> 3
            if i == 8:
                last[i] = x[i] * 3 >> 1

    check(narrowing, ramp(n, wide), ramp(n, narrow), ramp(9, narrow))


def test_a_fault_names_the_first_bad_lane():
    def lookup(table, index, out):
        for i in range(index.shape[0]):
            out[i] = table[index[i]]

    arrays = ramp(10), np.array([0, 1, 2, 3, 4, 5, 6, 7, 8, 12, 13]), ramp(11)
    with pytest.raises(IndexError, match="12"):
        run_scheduled(vectorised(lookup, arrays, 8), *arrays)


def test_a_variable_may_have_the_name_of_a_generated_one():
    def clash(x, out):
        for i_first in range(x.shape[0]):
            for i in range(x.shape[1]):
                out[i_first, i] = x[i_first, i] + i_first

    check(clash, ramp((3, 19)), ramp((3, 19)))


@pytest.mark.parametrize(
    ("bounds", "k", "kind", "width", "trips"),
    [
        ("k[0], k[0] + 4", 2**63 - 2, LoopKind.VECTOR, 4, 0),
        ("k[0], k[0] + 4", 2**63 - 2, LoopKind.SERIAL, 1, 0),
        ("k[0], k[0] + 4", 2**63 - 2, LoopKind.JAM, 3, 0),
        ("max(min(3 * k[0], 9), 0)", (2**64 + 2) // 3, LoopKind.JAM, 3, 2),
    ],
)
def test_bounds_that_wrap(bounds, k, kind, width, trips):
    source, k = f"def f(k):\n  s = 0\n  for i in range({bounds}):\n    s += 1\n  return s", np.int64([k])
    assert run_scheduled(SetKind("i", kind, width).apply(canonical(source, k)), k)[0] == trips


def test_strict_keeps_the_sign_of_the_first_zero():
    source = "def f(x):\n  m = -1.0\n  for v in x:\n    if v > m:\n      m = v\n  return m"
    x = np.full(200, -1, "float32")
    x[37], x[38:] = -0.0, 0.0
    assert np.signbit(hybrid.kernel(source, strict=True)(x))
