"""Each schedule step changes the code and keeps the values, or is refused with its axis and the reason."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hybrid
from benchmarks.adapters import ADAPTERS
from benchmarks.tables.products import FRONTENDS
from hybrid import te
from hybrid.frontends.te.lowering import lower_schedule
from hybrid.ir.traversal import allocated
from tests.frontends.test_te import argmax_of
from tests.support.expressions import assert_close, lowered_text, product, run, sample
from tests.support.stages import interpreted


def blur(rows=13, columns=37):
    x = te.placeholder((rows + 2, columns + 2), "int32", "x")
    across = te.compute((rows + 2, columns), lambda i, j: x[i, j] + x[i, j + 1] + x[i, j + 2], "across")
    y = te.compute((rows, columns), lambda i, j: across[i, j] + across[i + 1, j] + across[i + 2, j], "y")
    return x, across, y, te.create_schedule(y.op)


def blurred(data):
    across = data[:, :-2] + data[:, 1:-1] + data[:, 2:]
    return across[:-2] + across[1:-1] + across[2:]


def tiled_producer(s, x, across, y):
    s[across].compute_at(s[y], s[y].tile(*y.op.axis, 4, 8)[1])


def producer_under_a_fused_loop(s, x, across, y):
    outer, _ = s[y].split(s[y].fuse(*y.op.axis), 16)
    s[across].compute_at(s[y], outer)
    s[y].parallel(outer)


def scoped(s, x, across, y):
    s[across].set_scope("shared")
    s[across].compute_at(s[y], y.op.axis[0])


def read_cache(s, x, across, y):
    s[across].compute_at(s[y], y.op.axis[0])
    s[s.cache_read(x, "local", [across])].compute_at(s[across], across.op.axis[0])


def write_cache_in_tiles(s, x, across, y):
    s[y].tile(*y.op.axis, 4, 8)
    s.cache_write(y, "local")
    s[y].unroll(s[y].split(s[y].op.axis[1], 8)[1])


def group(s, x, across, y):
    s.create_group(across, s.cache_read(x, "local", [across]), include_inputs=True).compute_at(s[y], y.op.axis[0])


def gpu_style(s, x, across, y):
    block, thread = s[y].split(y.op.axis[1], 8)
    s[y].bind(block, te.thread_axis("blockIdx.x"))
    s[y].bind(thread, threads := te.thread_axis("threadIdx.x"))
    s[across].compute_at(s[y], block)
    s[across].bind(across.op.axis[1], threads)


STEPS = {
    "split": (lambda s, x, a, y: s[y].split(y.op.axis[1], factor=8), "for j.outer in range(5)"),
    "split in parts": (lambda s, x, a, y: s[y].split(y.op.axis[0], nparts=3), "for i.outer in range(3)"),
    "inner part first": (
        lambda s, x, a, y: s[y].reorder(*s[y].split(y.op.axis[0], 4)[::-1]),
        "(-1 * i.inner + 16) // 4",
    ),
    "fuse": (lambda s, x, a, y: s[y].fuse(*y.op.axis), "for i.j.fused in range(481)"),
    "parallel": (lambda s, x, a, y: s[y].parallel(y.op.axis[0]), "in parallel"),
    "parallel innermost": (lambda s, x, a, y: s[y].parallel(s[y].fuse(*y.op.axis)), "in parallel"),
    "vectorize": (lambda s, x, a, y: s[y].vectorize(s[y].split(y.op.axis[1], 4)[1]), "for j.inner in vector[4]"),
    "vectorize outer": (lambda s, x, a, y: s[y].vectorize(s[y].split(y.op.axis[0], 2)[1]), "for i.inner in vector[2]"),
    "unroll": (lambda s, x, a, y: s[y].unroll(s[y].split(y.op.axis[0], 3)[1]), "for i.inner in unroll[3](3)"),
    "pragma": (lambda s, x, a, y: s[y].pragma(y.op.axis[0], "auto_unroll_max_step", 40), "in unroll[37]"),
    "inline": (lambda s, x, a, y: s[a].compute_inline(), "x[i_2 + 2, j_2 + 2]"),
    "compute_at": (tiled_producer, "across: int32[6, 8]"),
    "compute_at fused": (producer_under_a_fused_loop, "across: int32[4, 37]"),
    "set_scope": (scoped, "across: int32[3, 37] in shared"),
    "cache_read": (read_cache, "x.local: int32[39] in local"),
    "cache_write": (write_cache_in_tiles, "y.local: int32[4, 5, 4, 8] in local"),
    "group": (group, "x.local: int32[3, 39]"),
    "bind": (gpu_style, "on blockIdx.x"),
}


@pytest.mark.parametrize("name", STEPS)
def test_step_changes_the_code_and_keeps_the_values(name):
    (step, evidence), (x, across, y, s) = STEPS[name], blur()
    assert evidence not in lowered_text(s, [x, y])
    step(s, x, across, y)
    module, data, out = hybrid.build(s, [x, y]), sample(15, 39, dtype="int32"), np.empty((13, 37), "int32")
    assert evidence in lowered_text(s, [x, y]) + module.get_source("ir")
    module(data, out)
    assert_array_equal(out, blurred(data))


def test_compute_root_undoes_an_attachment_and_hints_change_nothing():
    x, across, y, s = blur()
    plain = lowered_text(s, [x, y])
    s[across].compute_at(s[y], y.op.axis[0])
    s[across].compute_root()
    s[y].prefetch(x, y.op.axis[0], 1)
    s[across].double_buffer()
    s[across].storage_align(across.op.axis[0], 16, 8)
    s[y].pragma(y.op.axis[0], "anything")
    assert lowered_text(s, [x, y]) == plain


def test_one_build_of_fused_symbolic_axes_serves_every_size():
    x, across, y, s = blur(te.size_var("rows"), te.size_var("columns"))
    parts, rest = s[y].split(s[y].fuse(*y.op.axis), nparts=3)
    _, lanes = s[y].split(rest, 8)
    s[y].parallel(parts)
    s[y].vectorize(lanes)
    s[across].compute_at(s[y], parts)
    module = hybrid.build(s, [x, y])
    assert "in parallel" in module.get_source("ir")
    with hybrid.profile() as seen:
        for shape in [(0, 5), (5, 0), (1, 1), (7, 1), (3, 50), (41, 9)]:
            data, out = sample(shape[0] + 2, shape[1] + 2, dtype="int32"), np.empty(shape, "int32")
            module(data, out)
            assert_array_equal(out, blurred(data))
    assert seen.compiles == 0


def test_symbolic_factor():
    n = te.size_var("n")
    x = te.placeholder((n,))
    y = te.compute((n,), lambda i: x[i] + 1)
    s = te.create_schedule(y.op)
    s[y].parallel(s[y].split(y.op.axis[0], n // 4)[0])
    module = hybrid.build(s, [x, y])
    for size in (0, 3, 4, 23):
        module(data := sample(size), out := np.empty(size, "float32"))
        assert_array_equal(out, data + 1)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_reduction_loop_outside_the_others(dtype):
    a, b, c = product(13, 3000, 21, dtype)
    s = te.create_schedule(c.op)
    (down, across, row, lane), (block, term) = s[c].tile(*c.op.axis, 4, 8), s[c].split(c.op.reduce_axis[0], 7)
    s[c].reorder(down, block, across, term, row, lane)
    s[c].vectorize(lane)
    s[c].parallel(down)
    left, right = np.abs(sample(13, 3000, dtype=dtype)), np.abs(sample(3000, 21, dtype=dtype))
    wanted = left.astype("float64") @ right.astype("float64")
    assert_close(run([a, b, c], left, right, schedule=s), wanted, rtol=1e-5 if dtype == "float32" else 6e-4)


@pytest.mark.parametrize("row", FRONTENDS.values(), ids=FRONTENDS)
def test_the_benchmarks_products(row):
    left, right = sample(7, 19), sample(19, 128)
    function = ADAPTERS[row.routes[0]].prepare(row.kernel, row)
    assert_close(function(left, right), left @ right)


@pytest.mark.parametrize(("dtype", "part", "position"), [("float32", 0, 0), ("float32", 1, 1), ("float16", 1, -1)])
def test_rfactor_lets_threads_share_a_sum(dtype, part, position):
    x, k = te.placeholder((3, 10_001), dtype), te.reduce_axis((1, 10_001), "k")
    y = te.compute((3,), lambda i: te.sum(x[i, k], axis=k, where=k % 2 == 0, init=7.0), "y")
    s = te.create_schedule(y.op)
    parts = s.rfactor(y, s[y].split(k, 3)[part], position)
    s[parts].parallel(parts.op.axis[position])
    assert "y.rf" in lowered_text(s, [x, y])
    assert_array_equal(run([x, y], np.ones((3, 10_001), dtype), schedule=s), np.full(3, 5007, dtype))


def test_rfactor_of_an_argmax():
    x, data = te.placeholder((5, 43)), sample(5, 43)
    where, best = argmax_of(x)
    s = te.create_schedule(where.op)
    parts, _ = s.rfactor(where, s[where].split(where.op.reduce_axis[0], 4)[1])
    s[parts].vectorize(parts.op.axis[0])
    assert_array_equal(run([x, where, best], data, schedule=s), [data.argmax(1), data.max(1)])


def test_reduction_across_threads_with_a_store_predicate():
    x, k = te.placeholder((9, 70)), te.reduce_axis((0, 70), "k")
    y = te.compute((9,), lambda i: te.sum(x[i, k], axis=k), "y")
    s, threads = te.create_schedule(y.op), te.thread_axis("threadIdx.x")
    parts = s.rfactor(y, s[y].split(k, 16)[1])
    s[y].bind(s[y].op.axis[0], te.thread_axis("blockIdx.x"))
    s[y].bind(s[y].op.reduce_axis[0], threads)
    s[parts].compute_at(s[y], s[y].op.reduce_axis[0])
    s[y].set_store_predicate(threads.var.equal(0))
    data = sample(9, 70)
    assert_close(run([x, y], data, schedule=s), data.sum(1))


def product_in_shared_tiles(rows, terms, columns):
    a, b, c = product(rows, terms, columns)
    s = te.create_schedule(c.op)
    shared = [s.cache_read(each, "shared", [c]) for each in (a, b)]
    local = [s.cache_read(each, "local", [c]) for each in shared]
    tile = s.cache_write(c, "local")
    blocks, threads = ([te.thread_axis(f"{kind}Idx.{axis}") for axis in "yx"] for kind in ("block", "thread"))
    *grid, row, column = s[c].tile(*c.op.axis, 16, 16)
    *team, row, column = s[c].tile(row, column, 4, 4)
    for axis, thread in zip(grid + team, blocks + threads, strict=True):
        s[c].bind(axis, thread)
    s[tile].compute_at(s[c], team[1])
    block, term = s[tile].split(*s[tile].op.reduce_axis, 8)
    s[tile].reorder(block, term, *s[tile].op.axis)
    for copy in local:
        s[copy].compute_at(s[tile], term)
    for copy in shared:
        s[copy].compute_at(s[tile], block)
        for axis, thread in zip(s[copy].op.axis, threads, strict=True):
            s[copy].bind(s[copy].split(axis, nparts=4)[0], thread)
    return s, [a, b, c]


def test_a_block_of_threads_fetches_shared_tiles_together():
    s, tensors = product_in_shared_tiles(35, 21, 19)
    text = lowered_text(s, tensors)
    assert "a.shared: float32[16, 8] in shared" in text and "b.shared: float32[8, 16] in shared" in text
    assert "c.local: float32[4, 4, 4, 4] in local" in text and "a.shared.local: float32[4] in local" in text
    left, right = sample(35, 21), sample(21, 19)
    assert_close(run(tensors, left, right, schedule=s), left @ right)


def test_store_predicate_leaves_the_other_cells():
    x = te.placeholder((7,), "int32")
    inner = te.compute((7,), lambda i: x[i] + 1)
    y = te.compute((7,), lambda i: inner[i] + 10)
    s = te.create_schedule(y.op)
    s[inner].set_store_predicate(inner.op.axis[0] > 1)
    s[y].set_store_predicate(s[y].split(y.op.axis[0], 3)[1].var < 2)
    assert_array_equal(run([x, y], np.arange(7, dtype="int32"), schedule=s), [10, 10, 99, 14, 15, 99, 17])


def test_schedule_inside_a_scan():
    x, state = te.placeholder((6, 19), "int32"), te.placeholder((6, 19), "int32", "state")
    doubled = te.compute((6, 19), lambda t, i: state[t - 1, 18 - i] * 2, "doubled")
    shifted = te.compute((6, 19), lambda t, i: doubled[t, i] + 1, "shifted")
    update = te.compute((6, 19), lambda t, i: shifted[t, i] + x[t, i], "update")
    series = te.scan(te.compute((1, 19), lambda _, i: x[0, i]), update, state)
    s = te.create_schedule(series.op)
    outer, lanes = s[update].split(update.op.axis[1], 4)
    s[doubled].compute_inline()
    s[shifted].compute_at(s[update], outer)
    s[s.cache_read(state, "local", [doubled])].compute_at(s[update], outer)
    s[update].parallel(outer)
    s[update].vectorize(lanes)
    s[series].split(series.op.scan_axis, 2)
    with pytest.raises(hybrid.ScheduleError, match="part of a scan's step"):
        s.cache_write(update, "local")
    wanted = data = sample(6, 19, dtype="int32")
    for t in range(1, 6):
        wanted = np.vstack([wanted[:t], wanted[t - 1, ::-1] * 2 + 1 + data[t], wanted[t + 1 :]])
    assert "state.local: int32[4]" in lowered_text(s, [x, series])
    assert_array_equal(run([x, series], data, schedule=s), wanted)


@hybrid.kernel
def running_totals(x):
    y = output_tensor(x.shape, x.dtype)
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            y[i, j] = x[i, j] + (y[i - 1, j] if i > 0 else 0)
    return y


def test_a_hybrid_function_is_scheduled_by_its_dependences():
    x = te.placeholder((9, 21), "int32")
    squares = te.compute(x.shape, lambda i, j: x[i, j] * x[i, j], "squares")
    y = running_totals(squares)
    s, (i, j) = te.create_schedule(y.op), y.op.axis
    outer, lanes = s[y].split(j, 8)
    s[y].reorder(outer, i)
    s[y].parallel(outer)
    s[y].vectorize(lanes)
    s[squares].compute_at(s[y], outer)
    data = sample(9, 21, dtype="int32")
    assert "squares: int32[9, 8]" in lowered_text(s, [x, y])
    assert_array_equal(run([x, y], data, schedule=s), (data * data).cumsum(0))
    s[y].parallel(i)
    with pytest.raises(hybrid.ScheduleError, match=r"parallelise `i`.*write and use the same element"):
        hybrid.lower(s, [x, y])


def test_a_vector_loop_that_cannot_be_made_warns():
    x, across, y, s = blur()
    s[across].compute_at(s[y], y.op.axis[0])
    s[y].vectorize(y.op.axis[0])
    with pytest.warns(RuntimeWarning, match="`i` of `y` is not vectorised"):
        result = run([x, y], data := sample(15, 39, dtype="int32"), schedule=s)
    assert_array_equal(result, blurred(data))


def two_readers(s, a, scaled, c, d):
    s[scaled].compute_at(s[d], d.op.axis[0])


def stale_axis(s, a, scaled, c, d):
    s[c].split(c.op.axis[0], 2)
    s[c].unroll(c.op.axis[0])


def threads_in_lanes(s, a, scaled, c, d):
    s[d].vectorize(d.op.axis[0])
    s[d].parallel(d.op.axis[1])


def inside_an_inlined_stage(s, a, scaled, c, d):
    s[scaled].compute_inline()
    s[s.cache_read(a, "local", [scaled])].compute_at(s[scaled], scaled.op.axis[0])


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (lambda s, a, scaled, c, d: s[c].split(c.op.axis[0], 0), "split `i` of `c`: 0 is not a positive"),
        (lambda s, a, scaled, c, d: s[c].split(c.op.axis[0]), "exactly one of"),
        (lambda s, a, scaled, c, d: s[c].split(d.op.axis[0], 2), "not an axis of this stage"),
        (stale_axis, "unroll `i` of `c`: it has already been split"),
        (lambda s, a, scaled, c, d: s[c].fuse(c.op.axis[0], *c.op.reduce_axis), "fuse `k` of `c`: it does not come"),
        (lambda s, a, scaled, c, d: s[c].parallel(s[c].fuse(*s[c].leaf_iter_vars)), "`i.j.fused.k.fused`"),
        (lambda s, a, scaled, c, d: s[c].reorder(c.op.axis[0], c.op.axis[0]), "`i` of `c`: it is named twice"),
        (lambda s, a, scaled, c, d: s[c].parallel(*c.op.reduce_axis), "(?s)`k` of `c`.*same element.*rfactor"),
        (lambda s, a, scaled, c, d: s[c].vectorize(*c.op.reduce_axis), "vectorise `k`"),
        (lambda s, a, scaled, c, d: s[c].bind(*c.op.axis), "not a thread axis"),
        (lambda s, a, scaled, c, d: s[c].compute_inline(), "inline `c`: it is a reduction"),
        (lambda s, a, scaled, c, d: s[d].compute_inline(), "inline `d`: it is an argument"),
        (lambda s, a, scaled, c, d: s[a].compute_inline(), "it is a placeholder"),
        (lambda s, a, scaled, c, d: s[d].compute_at(s[c], c.op.axis[0]), "compute `d` at `i` of `c`"),
        (lambda s, a, scaled, c, d: s[c].compute_at(s[c], c.op.axis[0]), "`c` in `c`"),
        (two_readers, "`scaled` at `i` of `d`: scaled is also read"),
        (inside_an_inlined_stage, "that stage is inlined"),
        (threads_in_lanes, "parallelise `j` of `d`: it is inside the vector loop"),
        (lambda s, a, scaled, c, d: s.rfactor(c, c.op.axis[0]), "factor `i` of `c`: it is not a reduction axis"),
        (lambda s, a, scaled, c, d: s.cache_read(a, "local", [d]), "does not read that tensor"),
        (lambda s, a, scaled, c, d: s.cache_write(a, "local"), "not a `compute`"),
        (lambda s, a, scaled, c, d: s[te.placeholder((1,), name="other")], "`other` is not part of this schedule"),
    ],
)
def test_illegal_steps(step, words):
    a, k = te.placeholder((6, 6), name="a"), te.reduce_axis((0, 6), "k")
    scaled = te.compute((6, 6), lambda i, j: a[i, j] * 2, "scaled")
    c = te.compute((6, 6), lambda i, j: te.sum(scaled[i, k] * a[k, j], axis=k), "c")
    d = te.compute((6, 6), lambda i, j: c[i, j] + scaled[5 - i, 0], "d")
    s = te.create_schedule(d.op)
    with pytest.raises(hybrid.ScheduleError, match=words):
        step(s, a, scaled, c, d)
        hybrid.lower(s, [a, d])


def test_an_argument_that_is_attached_is_whole_and_free_of_races():
    x, across, y, s = blur()
    s[across].compute_at(s[y], y.op.axis[0])
    data = sample(15, 39, dtype="int32")
    assert_array_equal(run([x, across, y], data, schedule=s)[0], data[:, :-2] + data[:, 1:-1] + data[:, 2:])
    s[y].parallel(y.op.axis[0])
    with pytest.raises(hybrid.ScheduleError, match="same element of across"):
        hybrid.lower(s, [x, across, y])
    corner = te.compute((2,), lambda i: across[i, i])
    s = te.create_schedule(corner.op)
    s[across].compute_at(s[corner], corner.op.axis[0])
    with pytest.raises(hybrid.ScheduleError, match="all of across is needed"):
        hybrid.lower(s, [x, across, corner])


def test_reordering_a_search_would_change_its_ties():
    x, (k, m) = te.placeholder((3, 3)), (te.reduce_axis((0, 3), name) for name in "km")
    last = te.comm_reducer(lambda old, new: hybrid.tir.Select(new > 0, new, old), lambda dtype: te.const(0, dtype))
    y = te.compute((), lambda: last(x[k, m], axis=[k, m]), "y")
    s = te.create_schedule(y.op)
    s[y].reorder(m, k)
    with pytest.raises(hybrid.ScheduleError, match="reorder `m` of `y`"):
        hybrid.lower(s, [x, y])


def test_the_loops_of_a_sparse_row_can_be_split_and_reordered():
    rows, dense = te.placeholder((4,), "int32"), te.placeholder((9, 8), "int32")
    y = te.compute((3, 8), lambda i, j: te.sum(dense[(k := te.reduce_axis((rows[i], rows[i + 1]))), j], axis=k))
    s = te.create_schedule(y.op)
    s[y].reorder(*s[y].split(y.op.reduce_axis[0], 4), y.op.axis[1])
    s[y].vectorize(y.op.axis[1])
    s[y].parallel(s[y].split(y.op.axis[0], 2)[0])
    data = sample(9, 8, dtype="int32")
    got = run([rows, dense, y], np.int32([0, 3, 3, 9]), data, schedule=s)
    assert_array_equal(got, [data[:3].sum(0), np.zeros(8), data[3:].sum(0)])


def test_a_stage_that_is_too_large_to_inline_stays_in_memory():
    x = y = te.placeholder((3,), "int32")
    for _ in range(30):
        y = te.compute((3,), lambda i: y[i] * y[i])
    s = te.create_schedule(y.op)
    te.AutoInlineInjective(s)
    program = lower_schedule(s, [x, y]).program
    assert 0 < len(allocated(program.body)) < 5
    assert interpreted(program, np.int32([-1, 0, 2]))[0].tolist() == [1, 0, 0]
