"""The builder's statements, and programs in the style of TVM's and AKG's operators, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hybrid
from benchmarks.tables.core import matmul
from hybrid import CompileError, ir_builder, te, tir
from hybrid.frontends.tir.translate import translate
from hybrid.ir.traversal import loops_in
from hybrid.planning.cpu.planner import plan
from hybrid.transforms.passes.pipeline import BEFORE_SCHEDULING, run_passes
from tests.support.stages import HOST, translated

RANDOM = np.random.default_rng(0)


def run(write, results, *arrays, shapes=None):
    """`write(ib, *pointers)` gets the inputs and then the results, each of which is a (shape, dtype)."""

    def body(ins, outs):
        ib = ir_builder.create()
        write(ib, *map(ib.buffer_ptr, [*ins, *outs]))
        return ib.get()

    inputs = [
        te.placeholder(shape, x.dtype, "x") for x, shape in zip(arrays, shapes or map(np.shape, arrays), strict=True)
    ]
    made = te.extern([shape for shape, _ in results], inputs, body, dtype=[dtype for _, dtype in results], name="y")
    made = list(made) if len(results) > 1 else [made]
    outputs = [np.full(shape, 77, dtype) for shape, dtype in results]
    hybrid.build(te.create_schedule(made[0].op), [*inputs, *made])(*arrays, *outputs)
    return outputs if len(results) > 1 else outputs[0]


def launch(ib, **extents):
    axes = [te.thread_axis(tag.replace("_", ".")) for tag in extents]
    for axis, extent in zip(axes, extents.values(), strict=True):
        ib.scope_attr(axis, "thread_extent", extent)
    return axes


def barrier(ib, scope="shared"):
    ib.emit(tir.Call(None, "tir.tvm_storage_sync", tir.convert([scope])))


def test_structure():
    ib, n = ir_builder.create(), te.size_var("n")
    a = ib.allocate("float32", n, name="A", scope="local")
    with ib.for_range(0, n) as i:
        a[i] = a[i] + 1
        with ib.for_range(2, 10, for_type="unroll") as j:
            with ib.if_scope(tir.truncmod(j, 2) == 0):
                a[j] = 0
            with ib.else_scope():
                a[0] = a[j]
    body = ib.get()
    inner = body.body.body[1]
    assert [type(each) for each in (body, body.body, body.body.body)] == [tir.Allocate, tir.For, tir.SeqStmt]
    assert body.body.extent is n
    assert (inner.min.value, inner.extent.value, inner.kind) == (2, 8, tir.ForKind.UNROLLED)
    assert isinstance(inner.body.condition, tir.EQ)
    assert inner.body.then_case.index is j
    assert inner.body.else_case.index.value == 0
    assert str(body).splitlines()[:3] == [
        "allocate(A, float32, [n: int32]), storage_scope = local;",
        "for (i: int32, 0, n) {",
        "  A[i] = (A[i] + 1f32)",
    ]


def test_default_names_and_empty_nests():
    ib = ir_builder.create()
    names = []
    for _ in range(5):
        with ib.for_range(0, 1) as counter:
            names.append(counter.name)
    assert names == ["i", "j", "k", "i_0", "i_1"]
    ib = ir_builder.create()
    with ib.for_range_n([]) as counters:
        ib.emit(tir.call_packed("once"))
    assert counters == []
    assert isinstance(ib.get(), tir.Evaluate)


def test_misuse():
    ib = ir_builder.create()
    p = ib.pointer("float32")
    with pytest.raises(RuntimeError, match="can only follow"):
        ib.else_scope()
    with pytest.raises(ValueError, match="not a kind of loop"):
        ib.for_range(0, 1, kind="fast")
    with pytest.raises(RuntimeError, match="open scope"), ib.new_scope():
        ib.get()
    for value in (te.var("n"), tir.const(1, "float64"), ib.pointer("float16")[0]):
        with pytest.raises(ValueError, match=r"(?s)holds float32.*p\[0\] = value"):
            p[0] = value
    with pytest.raises(ValueError, match="holds int32"):
        ib.pointer("int32")[0] = 0.5
    with pytest.raises(CompileError, match="needs a Buffer, not a Tensor"):
        ib.load(te.placeholder((1,)), 0)


def test_stores_that_tvm_widens():
    def write(ib, x, y):
        y[0] = x[0] * 0.5

    assert run(write, [((1,), "float32")], np.array([3], "float16")) == 1.5


def escaped_counter(ib, x, y):
    with ib.for_range(0, 4) as i:
        pass
    y[0] = x[i]


def escaped_buffer(ib, x, y):
    with ib.new_scope():
        t = ib.allocate("int32", 1, "t")
    y[0] = t[0]


def unbounded(ib, x, y):
    y[0] = ib.allocate("int32", x[0])[0]


def rebound(ib, x, y):
    launch(ib, threadIdx_x=2)
    launch(ib, threadIdx_x=4)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (escaped_counter, "`i` is used outside the loop"),
        (escaped_buffer, "`t` is not an argument"),
        (unbounded, "has no bound"),
        (rebound, "larger extent"),
        (lambda ib, x, y: barrier(ib, "global"), "whole grid"),
        (lambda ib, x, y: ib.store(y, 0, x[x[0] / 2]), "must be an integer"),
        (lambda ib, x, y: ib.store(y, 0, tir.call_intrin("int32", "tir.shuffle", 1)), "not supported"),
        (lambda ib, x, y: ib.store(y, 0, tir.Load("int8", x.asobject(), 0).astype("int32")), "accessed as int8"),
    ],
)
def test_refusals(write, message):
    with pytest.raises(CompileError, match=message) as caught:
        run(write, [((4,), "int32")], np.zeros(4, "int32"))
    assert __file__ in str(caught.value)


@pytest.mark.parametrize("index", [-1, 12])
def test_an_index_out_of_range_names_its_line(index):
    def write(ib, x, at, y):
        y[0] = x[at[0]]

    with pytest.raises(IndexError, match=rf"(?s)index {index} is out of range for `x`, of 12.*y\[0\] = x\[at\[0\]\]"):
        run(write, [((1,), "float64")], np.zeros((3, 4)), np.array([index]))


@pytest.mark.parametrize("symbolic", [False, True])
def test_a_flat_product_is_planned_as_the_hybrid_one(symbolic):
    m, k, n = map(te.size_var, "mkn") if symbolic else (512, 512, 512)
    buffers = [tir.decl_buffer(shape, name=name) for name, shape in zip("abc", [(m, k), (k, n), (m, n)], strict=True)]
    ib = ir_builder.create()
    a, b, c = map(ib.buffer_ptr, buffers)
    with ib.for_range(0, m) as i, ib.for_range(0, n) as j:
        c[i * n + j] = 0.0
        with ib.for_range(0, k) as p:
            c[n * i + j] += a[p + i * k] * b[p * n + j]
    square = np.zeros((512, 512), "float32")

    def tile(program):
        scheduled = plan(run_passes(program, BEFORE_SCHEDULING), HOST).program
        return {(loop.kind, loop.width) for loop in loops_in(scheduled.body) if loop.kind.value in ("jam", "vector")}

    ours = tile(translate("product", buffers, ib.get(), outputs=buffers[2:]).program)
    assert {kind.value for kind, _ in ours} == {"jam", "vector"}
    assert symbolic or ours == tile(translated(matmul, square, square))


def test_akg_broadcast_and_reduce():
    def body(ins, outs):
        ib = ir_builder.create()
        with ib.for_range_n(ins[0].shape[:-1], "i") as i:
            ib.store(outs[0], i, 0)
            with ib.for_range(0, ins[0].shape[-1], name="k") as k:
                ib.store(outs[0], i, ib.load(outs[0], i) + ib.load(ins[0], [*i, k]) * ib.load(ins[1], k))
        return ib.get()

    x, w = te.placeholder((2, 3, 3000), "float16"), te.placeholder((3000,), "float16")
    y = te.extern(x.shape[:-1], [x, w], body)
    out = np.empty((2, 3), "float16")
    hybrid.build(te.create_schedule(y.op), [x, w, y])(np.ones((2, 3, 3000), "float16"), np.ones(3000, "float16"), out)
    assert_array_equal(out, 3000)  # adding in float16 would stop at 2048


def test_sparse_product_with_bounds_that_load():
    def write(ib, starts, columns, values, x, y):
        with ib.for_range(0, 5, kind="parallel") as row:
            total = ib.allocate("float64", (1,), scope="local")
            with ib.for_range(starts[row], starts[row + 1]) as at:
                total[0] += values[at] * x[columns[at]]
            y[row] = total[0]

    dense, x = RANDOM.random((5, 7)) * (RANDOM.random((5, 7)) < 0.4), RANDOM.random(7)
    rows, columns = dense.nonzero()
    starts = np.searchsorted(rows, range(6)).astype("int32")
    assert_allclose(
        run(write, [((5,), "float64")], starts, columns.astype("int32"), dense[rows, columns], x), dense @ x
    )


def test_while_loops():
    def collatz(ib, x, y):
        with ib.for_range(0, 4, kind="vectorize") as i:
            value = ib.allocate("int32", (1,), scope="local")
            value[0] = x[i]
            first = ib.let("first", value[0])
            with ib.while_loop(value[0] > 1):
                value[0] = tir.if_then_else(tir.floormod(value[0], 2) == 1, 3 * value[0] + 1, value[0] >> 1)
                y[i] += 1
            y[i] = y[i] * 100 + first

    assert_array_equal(run(collatz, [((4,), "int32")], np.array([1, 6, 7, 27], "int32")), [1, 806, 1607, 11127])


def test_insertion_sort_guards_its_loads():
    def write(ib, x, y):
        with ib.for_range(0, 3) as row, ib.for_range(0, 9) as i:
            j = ib.allocate("int32", 1, scope="local")
            j[0] = i
            with ib.while_loop(tir.all(j[0] > 0, y[row * 9 + j[0] - 1] > x[row, i])):
                y[row, j[0]] = y[row, j[0] - 1]
                j[0] -= 1
            y[row * 9 + j[0]] = x[row * 9 + i]

    x = RANDOM.random((3, 9))
    assert_array_equal(run(write, [((3, 9), "float64")], x), np.sort(x))


def test_scan_with_a_launch_for_each_level():
    n = te.size_var("n")

    def write(ib, x, y):
        levels = tir.ceil(tir.log2(n.astype("float64"))).astype("int64")
        with ib.new_scope():
            tx, bx, row = launch(ib, threadIdx_x=8, blockIdx_x=tir.ceildiv(n, 8), blockIdx_y=2)
            with ib.if_scope(bx * 8 + tx < n):
                y[row * n + bx * 8 + tx] = x[row * n + bx * 8 + tx]
        with ib.for_range(0, levels, dtype="int64") as level, ib.new_scope():
            half = 1 << level
            tx, bx, row = launch(ib, threadIdx_x=8, blockIdx_x=tir.ceildiv(n, 8).astype("int32"), blockIdx_y=2)
            at = ib.let("at", bx * 8 + tx)
            with ib.if_scope(tir.all(at < n, (at & half) != 0)):
                y[row * n + at] += y[row * n + at // half * half - 1]

    x = RANDOM.integers(-9, 9, (2, 37))
    assert_array_equal(run(write, [((2, 37), "int64")], x, shapes=[(2, n)]), x.cumsum(1))


def test_shared_memory_sum_with_atomics():
    def write(ib, x, y):
        mine = ib.allocate("int32", (1,), scope="local")
        tx, bx = launch(ib, threadIdx_x=16, blockIdx_x=4)
        part = ib.allocate("int32", (16,), scope="shared")
        mine[0] = tir.if_then_else(bx * 16 + tx < 50, x[bx * 16 + tx], 0)
        part[tx] = mine[0]
        barrier(ib)
        with ib.for_range(0, 4) as step:
            (again,) = launch(ib, threadIdx_x=16)
            with ib.if_scope(again < (8 >> step)):
                part[tx] += part[again + (8 >> step)]
            barrier(ib)
        with ib.if_scope(tx == 0):
            ib.emit(tir.call_intrin("int32", "tir.atomic_add", tir.address_of(y[0]), part[0] + mine[0]))

    x = RANDOM.integers(0, 99, 50).astype("int32")
    assert run(write, [((1,), "int32")], x) == x.sum() + x[::16].sum()


def test_compaction_by_an_atomic_counter():
    def write(ib, x, kept, count):
        (tx,) = launch(ib, threadIdx_x=20)
        with ib.if_scope(x[tx] > 0.5):
            address = tir.call_intrin("handle", "tir.address_of", count[0])
            kept[tir.call_intrin("int32", "tir.atomic_add", address, 1)] = x[tx]

    x = RANDOM.random(20)
    kept, count = run(write, [((20,), "float64"), ((1,), "int32")], x)
    assert sorted(kept[: count[0]]) == sorted(x[x > 0.5])


def test_scatter_and_suppression():
    def write(ib, boxes, order, alive):
        with ib.for_range(0, 12) as i:
            alive[order[i]] = True
        with ib.for_range(0, 12) as i, ib.if_scope(alive[order[i]]), ib.for_range(i + 1, 12) as j:
            a, b = order[i] * 2, order[j] * 2
            overlap = te.min(boxes[a + 1], boxes[b + 1]) - te.max(boxes[a], boxes[b])
            with ib.if_scope(overlap > 0.0):
                alive[order[j]] = False

    boxes, order = RANDOM.random((12, 1)) + np.array([0, 0.1]), RANDOM.permutation(12).astype("int32")
    kept = []
    for box in order:
        kept += [] if any(abs(boxes[box, 0] - boxes[other, 0]) < 0.1 for other in kept) else [box]
    assert list(np.flatnonzero(run(write, [((12,), "bool")], boxes, order))) == sorted(kept)


def test_an_allocation_that_grows_with_a_loop():
    def write(ib, x, y):
        with ib.for_range(0, 5) as i:
            row = ib.allocate("int64", i + 1, "row")
            with ib.for_range(0, i + 1) as j:
                row[j] += x[j]
            y[i] = row[i] + row[x[5]]

    assert_array_equal(run(write, [((5,), "int64")], np.array([1, 2, 3, 4, 5, 0])), [2, 3, 4, 5, 6])
    with pytest.raises(IndexError, match="`row`, of length 1"):
        run(write, [((5,), "int64")], np.array([1, 2, 3, 4, 5, 1]))


def test_external_calls():
    hybrid.register_func("tests.builder.double", lambda value: 2 * value, override=True)

    def write(ib, x, y):
        with ib.for_range(0, 3) as i:
            doubled = ib.extern_call(x[i], op_name="tests.builder.double")
            y[i] = tir.if_then_else(x[i] > 0, doubled, tir.call_pure_extern("float32", "expf", x[i]))

    assert_allclose(run(write, [((3,), "float32")], np.array([1, -1, 3], "float32")), [2, np.exp(-1), 6], rtol=1e-6)


def test_a_guard_proves_a_flat_index_on_a_symbolic_shape():
    x = te.placeholder([te.size_var(name) for name in "abc"])

    def body(ins, outs):
        ib, count = ir_builder.create(), x.shape[0] * x.shape[1] * x.shape[2]
        block, thread = launch(ib, blockIdx_x=(count + 7) // 8, threadIdx_x=8)
        with ib.if_scope((at := block * 8 + thread) < count):
            ib.buffer_ptr(outs[0])[at] = ib.buffer_ptr(ins[0])[at] + 1
        return ib.get()

    y, data = te.extern(x.shape, [x], body), RANDOM.random((2, 3, 5), "float32")
    module, out = hybrid.build(te.create_schedule(y.op), [x, y]), np.empty_like(data)
    module(data, out)
    assert_array_equal(out, data + 1)
    assert "pointer_i64(report" not in module.get_source()
