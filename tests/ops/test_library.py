"""The stock operators, on signed random data that shows a wrong layout."""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hybrid
from benchmarks.tables.products import FRACTAL
from hybrid import ShapeError, Tensor, ops, te
from hybrid.ir.nodes import LoopKind
from hybrid.ir.traversal import loops_in
from hybrid.library import fractal_matmul, from_fractal, gather, to_fractal
from hybrid.planning.cpu.planner import plan
from hybrid.planning.targets import Machine
from tests.support.interpreting import interpreting
from tests.support.stages import TINY, canonical, run_planned, translated

ORDERS = {"zZ": (0, 2, 1, 3), "zN": (2, 0, 1, 3), "nZ": (0, 2, 3, 1), "nN": (2, 0, 3, 1)}
AVX512 = Machine(64, 32, 48 << 10, 1 << 20, threads=2)
SMALL_CACHES = Machine(64, 32, 1 << 10, 8 << 10, threads=3, launch_cycles=1)


def sample(*shape, dtype="float32"):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)


def whole_numbers(*shape):
    return np.random.default_rng(sum(shape)).integers(-4, 5, shape).astype("float32")


def blocked(matrix, layout, height=16, width=16):
    *batch, rows, columns = matrix.shape
    blocks = matrix.reshape(*batch, rows // height, height, columns // width, width)
    return blocks.transpose(*range(len(batch)), *(len(batch) + axis for axis in ORDERS[layout])).copy()


def through_the_interpreter(operator, *args):
    """The operator's one kernel, run as IR: every layout would take too long to compile."""
    with interpreting():
        return operator(*args)


@pytest.mark.parametrize(("left", "right", "result"), list(product(ORDERS, repeat=3)))
def test_every_layout_and_transposition(left, right, result):
    a, b = whole_numbers(2, 6), whole_numbers(6, 12)
    for flip_x, flip_y in [(False, False), (True, True)] if result[0] == "z" else [(True, False), (False, True)]:
        x = blocked(a.T, left, 2, 1) if flip_x else blocked(a, left, 1, 2)
        y = blocked(b.T, right, 3, 2) if flip_y else blocked(b, right, 2, 3)
        found = through_the_interpreter(fractal_matmul, x, y, None, None, left, right, result, flip_x, flip_y)
        assert_array_equal(found, blocked(a @ b, result, 1, 3), strict=True)


@pytest.mark.parametrize(("dtype", "out_dtype"), [("float16", None), ("bfloat16", "float32")])
def test_long_sums_are_kept_in_float32(dtype, out_dtype):
    a, b = sample(32, 2048, dtype=dtype), sample(2048, 80, dtype=dtype)
    found = fractal_matmul(blocked(a, "zZ"), blocked(b, "nZ"), out_dtype=out_dtype)
    assert found.dtype == (out_dtype or dtype)
    assert_allclose(found, blocked(a.astype("float64") @ b.astype("float64"), "zN"), rtol=6e-4, atol=1e-3)


@pytest.mark.parametrize(("height", "width"), [(1, 16), (5, 16), (16, 1)])
def test_short_blocks_give_gevm_and_gemv(height, width):
    a, b = whole_numbers(1, 48 if width == 1 else height, 32), whole_numbers(1, 32, 1 if width == 1 else 48)
    found = fractal_matmul(blocked(a, "zZ", height), blocked(b, "nZ", 16, width))
    assert_array_equal(found, blocked(a @ b, "zN", height, width), strict=True)


@pytest.mark.parametrize(("layout", "left", "right"), [("zN", (2, 1), (3,)), ("zZ", (3,), (2, 1)), ("nN", (), (2, 3))])
def test_batches_broadcast_and_a_bias_is_added(layout, left, right):
    a, b = whole_numbers(*left, 4, 2), whole_numbers(*right, 2, 6)
    x, y, rows = blocked(a, "zZ", 2, 2), blocked(b, "nZ", 2, 2), whole_numbers(2, 3, 1, 6)
    for bias, given in ((rows, blocked(rows, layout, 1, 2)), (rows[0, 0, 0], rows[0, 0, 0])):
        found = through_the_interpreter(fractal_matmul, x, y, given, None, "zZ", "nZ", layout)
        assert_array_equal(found, blocked(a @ b + bias, layout, 2, 2), strict=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"left_format": "ZZ"}, "`left_format` of fractal_matmul is 'ZZ'"),
        ({"out_format": None}, "`out_format` of fractal_matmul is None"),
        ({"transpose_x": True}, "has 2 blocks of 16 columns, but `y` .* has 3 blocks of 16 rows"),
        ({"y": sample(3, 1, 16, 8)}, "3 blocks of 8 rows"),
        ({"y": sample(3, 3, 1, 16, 16)}, r"batch axes \(2,\) and \(3,\)"),
        ({"x": sample(32, 48)}, "rank 4 or more"),
        ({"x": [1.0]}, "`x` of fractal_matmul is a list"),
        ({"y": sample(3, 1, 16, 16, dtype="int8")}, "`y` of fractal_matmul is int8"),
        ({"out_dtype": "int32"}, "`out_dtype` of fractal_matmul is int32"),
        ({"b": sample(17)}, r"bias of fractal_matmul has the shape \(17,\)"),
        ({"b": sample(3, 1, 1, 16)}, "bias of fractal_matmul has the shape"),
        ({"has_bias": True}, "`b` is None"),
        ({"attrs": {"bypass": 3}}, "bypass"),
    ],
)
def test_a_bad_product_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        fractal_matmul(**{"x": sample(2, 2, 3, 16, 16), "y": sample(3, 1, 16, 16)} | change)


@pytest.mark.parametrize("layout", ORDERS)
def test_conversions_pad_with_zeros_and_crop(layout):
    matrix = sample(2, 19, 40, dtype="float16")
    padded = np.pad(matrix, [(0, 0), (0, 13), (0, 8)])
    assert_array_equal(to_fractal(matrix, layout), blocked(padded, layout), strict=True)
    assert_array_equal(from_fractal(blocked(padded, layout), layout, (19, 40)), matrix, strict=True)
    small = np.arange(24).reshape(4, 6)
    assert_array_equal(through_the_interpreter(to_fractal, small, layout, (2, 3)), blocked(small, layout, 2, 3))
    assert_array_equal(through_the_interpreter(from_fractal, blocked(small, layout, 2, 3), layout), small)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: to_fractal(sample(4)), "rank 2 or more"),
        (lambda: to_fractal(sample(4, 4), "zZ", 0), "block cannot have the size 0"),
        (lambda: from_fractal(sample(1, 1, 4, 4), "zZ", (5, 4)), r"shape \(5, 4\) from a matrix of \(4, 4\)"),
        (lambda: gather(sample(4, 4), sample(2)), "integer indices, not float32"),
        (lambda: gather(sample(4, 4), np.int32([0]), 2), "axis 2 of gather is out of range"),
        (lambda: gather(sample(4, 4), [0]), "`indices` of gather is a list"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(ShapeError, match=message):
        call()


@pytest.mark.parametrize(
    ("axis", "shape", "dtype"), [(0, (7,), "int32"), (1, (2, 3), "uint8"), (-1, (), "int64"), (1, (0,), "int32")]
)
def test_gather_is_take(axis, shape, dtype):
    params = sample(5, 6, 37)
    indices = np.random.default_rng(0).integers(-5 * (dtype != "uint8"), 5, shape).astype(dtype)[()]
    assert_array_equal(gather(params, indices, axis), np.take(params, indices, axis), strict=True)


@pytest.mark.parametrize("index", [6, -7])
def test_gather_checks_its_indices(index):
    with pytest.raises(IndexError, match=f"index {index} is out of range for axis 1 of `x`, of length 6$"):
        gather(sample(9, 6), np.int32([0, index]), 1)


def test_operators_compose_on_te_tensors_of_unknown_size():
    rows, count = te.size_var("rows"), te.size_var("count")
    table, picks = te.placeholder((rows, 32)), te.placeholder((te.size_var("batch"), count), "int32")
    weights = te.placeholder((2, 3, 16, 16))
    result = from_fractal(fractal_matmul(to_fractal(gather(table, picks)), weights), "zN")
    module = hybrid.build(te.create_schedule(result.op), [table, picks, weights, result])
    a, b, indices = whole_numbers(9, 32), whole_numbers(32, 48), np.arange(40, dtype="int32").reshape(2, 20) % 9
    found = np.full((2, 32, 48), np.nan, "float32")
    module(a, indices, blocked(b, "nZ"), found)
    assert_array_equal(found, np.pad(a[indices] @ b, [(0, 0), (0, 12), (0, 0)]))


def test_operators_fuse_with_their_neighbours():
    a, b, indices = whole_numbers(32, 32), whole_numbers(32, 16), np.int32([3, 0, 3])
    layer = hybrid.jit(lambda x, y: ops.relu(fractal_matmul(x, y)))
    lookup = hybrid.jit(lambda table, indices: gather(table, indices) * 2)
    with hybrid.profile() as seen:
        activations, rows = layer(Tensor(blocked(a, "zZ")), Tensor(blocked(b, "nZ"))), lookup(a, indices)
    assert_array_equal(activations.asnumpy(), blocked(np.maximum(a @ b, 0), "zN"))
    assert_array_equal(rows, a[indices] * 2)
    assert len(seen.launches) == 2


def blocked_product(x, y):
    z = output_tensor((y.shape[1], x.shape[0], x.shape[2], y.shape[2]), x.dtype)
    for n1, m1, m, n, k1, k in grid((*z.shape, x.shape[1], x.shape[3])):
        z[n1, m1, m, n] += x[m1, k1, m, k] * y[k1, n1, n, k]
    return z


def test_a_short_lane_loop_is_laid_side_by_side_to_fill_the_tile():
    x = np.empty((64, 64, 16, 16), "float16")
    loops = loops_in(plan(canonical(blocked_product, x, x), AVX512).program.body)
    tile = [(loop.kind, loop.width) for loop in loops if loop.kind is not LoopKind.SERIAL and loops_in(loop.body)]
    assert tile[-3:] == [(LoopKind.JAM, 6), (LoopKind.JAM, 4), (LoopKind.VECTOR, 16)]


@pytest.mark.parametrize(("machine", "width"), [(TINY, 3), (SMALL_CACHES, 16)])
def test_such_a_tile_is_right_at_its_edges(machine, width):
    a, b = whole_numbers(21, 100), whole_numbers(100, 7 * width)
    x, y = blocked(a, "zZ", 7, 5), blocked(b, "nZ", 5, width)
    assert_array_equal(run_planned(translated(blocked_product, x, y), machine, x, y)[0], blocked(a @ b, "zN", 7, width))


def test_the_benchmark_has_the_right_reference():
    workload = FRACTAL["nN_nZ_zN"]
    inputs = workload.inputs(small=True)
    assert workload.error(workload.kernel(*inputs), inputs) <= 1
