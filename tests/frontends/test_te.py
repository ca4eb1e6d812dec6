"""What tensor expressions mean, with no schedule."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hybrid
from benchmarks.tables.core import matmul
from hybrid import te, tir
from hybrid.frontends.te.lowering import lower_schedule
from hybrid.ir.nodes import LoopKind
from hybrid.ir.traversal import loops_in
from hybrid.planning.cpu.planner import plan
from hybrid.transforms.passes.pipeline import BEFORE_SCHEDULING, run_passes
from tests.support.expressions import assert_close, product, run, sample
from tests.support.stages import HOST, canonical, interpreted


def test_rank_zero_and_several_outputs():
    x, scale = te.placeholder((5,)), te.placeholder(())
    double = te.compute((), lambda: scale() * 2)
    low, high = te.compute((5,), lambda i: (x[i] - double, (x[i] > 0).astype("int8")))
    data = sample(5)
    results = run([x, scale, low, high], data, np.array(1.5, "float32"))
    assert_array_equal(results[0], data - 3)
    assert_array_equal(results[1], (data > 0).astype("int8"))


def test_every_way_to_index():
    x = te.placeholder((3, 4))
    y = te.compute((4, 3), lambda *at: x[at[1], at[0]] + x(at[1], at[0]) + x[at[1]][at[0]] + x[at[::-1]])
    data = sample(3, 4)
    assert_close(run([x, y], data), 4 * data.T)


def test_arithmetic_on_whole_tensors_broadcasts():
    x, bias, scale = te.placeholder((3, 4)), te.placeholder((4,), "int8"), te.placeholder(())
    data, offsets = sample(3, 4), sample(4, dtype="int8")
    y = 1 - scale * (x + bias.astype("float32")) / 4 + x[0, 0] * -x
    result = run([x, bias, scale, y], data, offsets, np.array(2, "float32"))
    assert_close(result, 1 - (data + offsets) / 2 - data[0, 0] * data)


def test_a_combiner_may_use_the_cell_and_other_tensors():
    x, caps = te.placeholder((6,), "int32"), te.placeholder((3,), "int32")
    k = te.reduce_axis((0, 6))
    y = te.compute((3,), lambda i: te.comm_reducer(lambda a, b: te.min(a + b, caps[i]), lambda _: i)(x[k], k))
    s = te.create_schedule(y.op)
    s.cache_write(y, "local")
    assert_array_equal(run([x, caps, y], np.ones(6, "int32"), np.int32([4, 9, 7]), schedule=s), [4, 7, 7])


def test_lower_adds_the_inputs_that_are_left_out():
    y = te.compute((3,), lambda i: X[i, 0], "y")
    assert [each.name for each in hybrid.lower(te.create_schedule(y.op), [y])["main"].params] == ["y", "x"]


def test_reducers_with_where_and_init():
    x, first = te.placeholder((4, 9)), te.placeholder((4,))
    k = te.reduce_axis((2, 9))
    total = te.compute((4,), lambda i: te.sum(x[i, k], axis=k, where=x[i, k] > 0, init=first[i]))
    peak = te.compute((4,), lambda i: te.max(x[i, k], axis=k))
    data, start = sample(4, 9), sample(4)
    data[0], data[1, 5] = -np.inf, np.nan
    results = run([x, first, total, peak], data, start)
    assert_close(results[0], start + np.where(data > 0, data, 0)[:, 2:].sum(1))
    assert_array_equal(results[1], data[:, 2:].max(1))


def argmax_of(x):
    def better(a, b):
        return tir.Select(a[1] >= b[1], a[0], b[0]), tir.Select(a[1] >= b[1], a[1], b[1])

    argmax = te.comm_reducer(better, lambda at, score: (te.const(-1, at), te.min_value(score)))
    k = te.reduce_axis((0, x.shape[1]), "k")
    return te.compute(x.shape[:1], lambda i: argmax((k, x[i, k]), axis=k), "best")


def test_argmax_keeps_the_first_of_a_tie():
    x, data = te.placeholder((6, 40), "int32"), sample(6, 40, dtype="int32") // 20
    where, best = run([x, *argmax_of(x)], data)
    assert_array_equal(where, data.argmax(1))
    assert_array_equal(best, data.max(1))


def test_half_sums_round_once():
    x = te.placeholder((3, 5000), "float16")
    k = te.reduce_axis((0, 5000))
    y = te.compute((3,), lambda i: te.sum(x[i, k], axis=k))
    assert_array_equal(run([x, y], np.ones((3, 5000), "float16")), [5000] * 3)  # in float16 it would stop at 2048


def test_reductions_inside_expressions():
    x = te.placeholder((5, 7))
    k, m = te.reduce_axis((0, 7)), te.reduce_axis((0, 7))
    spread = te.compute((5,), lambda i: te.sum((x[i, k] - te.sum(x[i, m], axis=m) / 7) ** 2, axis=k) / 7)
    before = te.compute((5,), lambda i: te.if_then_else(i > 0, te.sum(x[i - 1, k], axis=k), -1))
    data = sample(5, 7)
    results = run([x, spread, before], data)
    assert_close(results[0], data.var(1))
    assert_close(results[1], [-1, *data.sum(1)[:-1]])


def test_reduction_ranges_that_depend_on_the_cell():
    starts, values = te.placeholder((5,), "int32"), te.placeholder((10,))

    def row(i):
        k = te.reduce_axis((starts[i], starts[i + 1]))
        return te.sum(values[k], axis=k)

    data, edges = sample(10), np.array([0, 3, 3, 9, 10], "int32")
    wanted = [data[a:b].sum() for a, b in zip(edges, edges[1:], strict=False)]  # noqa: RUF007
    assert_close(run([starts, values, te.compute((4,), row)], edges, data), wanted)


@pytest.mark.parametrize("rows", [1, 2, 9])
def test_scan_with_two_states_and_a_reduction_in_its_step(rows):
    m = te.size_var("m")
    x, w = te.placeholder((m, 4), "float64"), te.placeholder((4, 4), "float64")
    h, count = te.placeholder((m, 4), "float64"), te.placeholder((m,), "int32")
    k = te.reduce_axis((0, 4))
    mixed = te.compute((m, 4), lambda t, i: te.sum(h[t - 1, k] * w[k, i], axis=k))
    updates = [
        te.compute((m, 4), lambda t, i: te.tanh(mixed[t, i] + x[t, i])),
        te.compute((m,), lambda t: count[t - 1] + t),
    ]
    firsts = [te.compute((1, 4), lambda _, i: x[0, i]), te.compute((1,), lambda _: 0)]
    data, weights = sample(rows, 4, dtype="float64"), sample(4, 4, dtype="float64")
    states, counts = run([x, w, *te.scan(firsts, updates, [h, count])], data, weights, shapes=[(rows, 4), (rows,)])
    wanted = [data[0]]
    for row in data[1:]:
        wanted.append(np.tanh(wanted[-1] @ weights + row))
    assert_close(states, wanted)
    assert_array_equal(counts, np.arange(rows).cumsum())


def test_scan_with_two_initial_rows():
    state = te.placeholder((12,), "int32")
    series = te.scan(te.compute((2,), lambda t: t), te.compute((12,), lambda t: state[t - 1] + state[t - 2]), state)
    assert_array_equal(run([series]), [0, 1, 1, 2, 3, 5, 8, 13, 21, 34, 55, 89])


def test_scan_that_reads_the_present_faults():
    state = te.placeholder((4,), name="state")
    series = te.scan(te.compute((1,), lambda t: 1.0), te.compute((4,), lambda t: state[t] + 1), state)
    with pytest.raises(IndexError, match="row 1 of `state`"):
        run([series])


def test_state_cannot_leave_its_scan():
    state = te.placeholder((4,), name="state")
    update = te.compute((4,), lambda t: state[t - 1] + 1, "update")
    series = te.scan(te.compute((1,), lambda t: 1.0), update, state)
    with pytest.raises(hybrid.CompileError, match="`leak` needs the state"):
        run([te.compute((4,), lambda t: series[t] + update[t], "leak")])


def test_an_index_out_of_range_names_the_tensor_and_line():
    x = te.placeholder((4,), name="x")
    y = te.compute((4,), lambda i: x[i - 1])
    with pytest.raises(IndexError, match=r"(?s)-1.*`x`.*x\[i - 1\]"):
        run([x, y], sample(4))


def test_a_tensor_is_only_computed_where_it_is_read():
    x = te.placeholder((9,))
    ahead = te.compute((9,), lambda i: x[i + 1])
    twice = te.compute((9,), lambda i: ahead[i] * 2)
    y = te.compute((8,), lambda i: twice[i] - x[i])
    s = te.create_schedule(y.op)
    s[twice].compute_at(s[y], s[y].split(y.op.axis[0], 3)[0])
    data = sample(9)
    for schedule in (None, s):
        assert_close(run([x, y], data, schedule=schedule), 2 * data[1:] - data[:-1])


def test_an_unscheduled_product_gets_the_plan_of_the_hybrid_one():
    a, b, c = product(256, 256, 256)
    ours = run_passes(lower_schedule(te.create_schedule(c.op), [a, b, c]).program, BEFORE_SCHEDULING)
    theirs = canonical(matmul, sample(256, 256), sample(256, 256))
    kinds = [[(loop.kind, loop.width) for loop in loops_in(plan(each, HOST).program.body)] for each in (ours, theirs)]
    assert kinds[0] == kinds[1] and any(kind is LoopKind.JAM for kind, _ in kinds[0])


def test_a_long_pipeline():
    x = y = te.placeholder((3,), "int32")
    for _ in range(150):
        y = te.compute((3,), lambda i: y[i] + 1)
    assert_array_equal(run([x, y], np.zeros(3, "int32")), [150] * 3)


def test_tags():
    x = te.placeholder((3,))
    with te.tag_scope("ewise"):
        assert te.compute((3,), lambda i: x[i]).op.tag == "ewise"
        with pytest.raises(ValueError, match="inside"):
            te.compute((3,), lambda i: x[i], tag="other")
    assert te.compute((3,), lambda i: x[i]).op.tag == ""


X = te.placeholder((3, 4), name="x")
STATE = te.placeholder((3, 4), name="state")


@pytest.mark.parametrize(
    ("declare", "error", "words"),
    [
        (lambda: te.compute((3, 4), lambda i: X[i, 0]), hybrid.CompileError, "rank 2, but its function takes 1"),
        (lambda: te.compute((3,), lambda i, j: X[i, j]), hybrid.CompileError, "rank 1, but its function takes 2"),
        (lambda: te.compute((3,), lambda i: X[i]), hybrid.CompileError, "`x` has rank 2"),
        (lambda: te.compute((3,), lambda i: X[i, 0:2]), hybrid.CompileError, "slice"),
        (lambda: te.compute((3,), lambda i: None), hybrid.CompileError, "NoneType"),
        (lambda: te.placeholder((-1,)), hybrid.ShapeError, "shape"),
        (lambda: te.scan(X, te.placeholder((3, 5)), STATE), hybrid.ShapeError, "rows"),
        (lambda: te.scan([X, X], X, STATE), hybrid.CompileError, "2 inits"),
        (lambda: te.extern((3,), [], lambda ins, outs: 0), hybrid.CompileError, "dtype"),
        (lambda: te.extern((3,), [X], lambda ins, outs: 0, in_buffers=[]), RuntimeError, "1 inputs, but 0 buffers"),
        (lambda: run([te.compute((3,), lambda i: X[i, 0])]), hybrid.CompileError, "`x` is needed"),
        (lambda: hybrid.lower(te.create_schedule(X.op), [X, X]), hybrid.CompileError, "twice"),
        (lambda: te.create_schedule(3), hybrid.ScheduleError, "int"),
    ],
)
def test_bad_declarations(declare, error, words):
    with pytest.raises(error, match=words):
        declare()


def test_a_hash_in_an_index_wraps_as_it_does_outside():
    table, keys = te.placeholder((13,)), te.placeholder((4,), "int32")
    found = te.compute((4,), lambda i: table[(keys[i] * 1103515245 + 7) % 13])
    data, values = sample(13), np.int32([5, 77777, 123456, 99])
    assert_array_equal(run([table, keys, found], data, values), data[(values * np.int32(1103515245) + 7) % 13])


def test_an_expression_may_be_deep_along_any_operand():
    x = te.placeholder((3,), "int32")

    def climb(i):
        value = x[i]
        for _ in range(300):
            value = te.max(-1000, 1 + value)
        return value

    data = sample(3, dtype="int32")
    program = lower_schedule(te.create_schedule((y := te.compute((3,), climb)).op), [x, y]).program
    assert_array_equal(interpreted(program, data)[0], data + 300)


def test_shared_parts_of_an_expression_are_visited_once():
    x, k = te.placeholder((3,)), te.reduce_axis((0, 3))
    value = te.sum(x[k], axis=k)
    for _ in range(40):
        value = value * value
    y = te.compute((), lambda: value)
    schedule = te.create_schedule(y.op)
    schedule.rfactor(y, k)
    assert tir.structural_equal(value, value)
    assert interpreted(lower_schedule(schedule, [x, y]).program, np.float32([1, -3, 1]))[0] == 1


def test_part_of_a_shape_is_a_list():
    shape = te.placeholder((2, 3, 4)).shape[:-1]
    shape.append(5)
    assert te.placeholder(shape + (6,)).shape == (2, 3, 5, 6)  # noqa: RUF005


def test_extern_refuses_one_buffer_for_two_tensors():
    x, buffer = te.placeholder((4,)), tir.decl_buffer((4,))
    with pytest.raises(hybrid.CompileError, match="shares its pointer"):
        te.extern((4,), [x], lambda ins, outs: tir.Evaluate(0), in_buffers=buffer, out_buffers=buffer)


def test_extern_refuses_a_buffer_of_another_shape():
    with pytest.raises(hybrid.ShapeError, match="stands for a tensor of"):
        te.extern((4,), [te.placeholder((4,))], lambda ins, outs: tir.Evaluate(0), in_buffers=tir.decl_buffer((3,)))


def test_binds_do_not_lay_out_a_temporary():
    x = te.placeholder((4, 3))
    middle = x + 1
    y, binds = middle * 2, {middle: tir.decl_buffer((4, 3), strides=[8, 1])}
    program = lower_schedule(te.create_schedule(y.op), [x, y], binds=binds).program
    assert (interpreted(program, np.ones((4, 3), "float32"))[0] == 4).all()


def test_an_output_that_is_bound_to_an_input_buffer_keeps_its_old_values():
    x, buffer = te.placeholder((4,)), tir.decl_buffer((4,))
    y, data = te.compute((4,), lambda i: x[i] + 1), np.arange(8, dtype="float32")
    hybrid.build(te.create_schedule(y.op), [buffer], binds={x: buffer, y: buffer})(data[::2])
    assert data.tolist() == [1, 1, 3, 3, 5, 5, 7, 7]
