"""Each construct of the language, differentiated on the IR and compared with differences or a known answer."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hybrid
from hybrid import te
from hybrid.frontends.te.lowering import lower_schedule
from hybrid.ir.dtypes import FLOAT64
from hybrid.ir.operators import GRADIENT_MARKS, OPERATORS
from hybrid.ir.traversal import allocated, loops_in
from hybrid.transforms.autodiff.backward import backward
from tests.support import gradient_kernels
from tests.support.checkpointing import shorten_stretches
from tests.support.differences import Call, applied, check_gradients
from tests.support.stages import TINY, run_planned

FLOAT_ROWS = [row for row in OPERATORS.values() if row.takes(FLOAT64) and row.result(FLOAT64) is FLOAT64]
FLOAT_ROWS = [row for row in FLOAT_ROWS if row.name not in GRADIENT_MARKS]  # which differences do not see


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def call_of(function, *args, strict=False):
    return Call.of(hybrid.kernel(function, strict=strict), *args)


def elementwise(body, *arrays):
    """`body` gives `y[i]` from `x[i]` and `w[i]`."""
    lines = "".join(f"        {line}\n" for line in body.split("; "))
    head = f"def f({', '.join('xw'[: len(arrays)])}):\n    y = output_tensor(x.shape, x.dtype)\n"
    return call_of(f"{head}    for i in range(x.shape[0]):\n{lines}    return y\n", *map(np.array, arrays))


@pytest.mark.parametrize("row", FLOAT_ROWS, ids=lambda row: row.name)
def test_every_operator_has_first_and_second_derivatives(row):
    points = np.array([[-2.3, -0.6, 0.2, 0.7, 1.4, 3.1], [0.9, -1.7, 1.3, -0.4, 0.6, 2.2]])[: row.arity]
    is_defined = [np.isfinite(row.evaluate(*point)) for point in points.T]
    call = applied(row.name, *points[:, is_defined])
    check_gradients(call, reuse=True)
    check_gradients(check_gradients(call, reuse=False))


@pytest.mark.parametrize(
    ("name", "points", "expected"),
    [
        ("pow", [[0, 0, 0, -2], [0, 1, 2, 3]], [[0, 1, 0, 12], [0, 0, 0, np.nan]]),
        ("abs", [[0]], [[0]]),
        ("hypot", [[0], [0]], [[0], [0]]),
        ("sqrt", [[0]], [[np.inf]]),
        ("asinh", [[1e200]], [[1e-200]]),
    ],
)
def test_derivatives_at_special_points(name, points, expected):
    assert_allclose(applied(name, *points).gradients(np.ones(len(points[0]))), expected)


@pytest.mark.parametrize("name", gradient_kernels.CASES)
def test_constructs(name):
    function, *args = gradient_kernels.CASES[name]
    check_gradients(call_of(function, *args))


@pytest.mark.parametrize("name", ["rnn", "newton", "softmax_loss"])
def test_constructs_twice_and_compiled(name, monkeypatch):
    shorten_stretches(monkeypatch)
    function, *args = gradient_kernels.CASES[name]
    reverse = check_gradients(call_of(function, *args), reuse=False)
    check_gradients(reverse)
    for actual, expected in zip(run_planned(reverse.program, TINY, *reverse.arrays), reverse.outputs(), strict=False):
        assert_allclose(actual, expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("name", ["newton", "ragged_product", "nested_whiles"])
def test_a_loop_that_outlasts_its_tapes_is_replayed(name, monkeypatch):
    shorten_stretches(monkeypatch)
    function, *args = gradient_kernels.CASES[name]
    reverse = check_gradients(call_of(function, *args))
    assert any("stretch" in loop.name for loop in loops_in(reverse.program.body))


@pytest.mark.parametrize(
    ("x", "expected"), [([2, -1, 4], [-4, 8, -2]), ([2, 0, 4], [0, 8, 0]), ([0, 3, 0], [0, 0, 0]), ([], [])]
)
def test_a_product_with_zeros(x, expected):
    assert_array_equal(call_of(gradient_kernels.product, np.array(x, float)).gradients([1]), [expected])


@pytest.mark.parametrize(
    "step", ["m = max(m, x[i, j])", "m = max(x[i, j], m)", "if x[i, j] > m: m = x[i, j]", "m = -min(-m, -x[i, j])"]
)
def test_the_earliest_of_equal_terms_wins(step):
    source = f"""def f(x):
    y = output_tensor((1,), x.dtype)
    m = x[0, 0]
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            {step}
    y[0] = m
    return y
"""
    for winners in ([0, 41, 79], [33, 34, 70]):
        x, expected = np.zeros((2, 40)), np.zeros((2, 40))
        x.flat[winners], expected.flat[winners[0]] = 1, 5
        call = call_of(source, x)
        reverse = call.backward({call.results[0]: np.array([5.0])})
        assert_array_equal(reverse.outputs()[0], expected)
    assert_array_equal(run_planned(reverse.program, TINY, *reverse.arrays)[0], expected)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y[i] = max(x[i], w[i])", [[1], [0]]),
        ("y[i] = min(w[i], x[i])", [[0], [1]]),
        ("y[i] = max(x[i], 0) + min(0, w[i])", [[0], [0]]),
        ("y[i] = max(x[i], x[i])", [[1], [0]]),
    ],
)
def test_a_tie_goes_to_the_first_operand_or_to_a_constant(body, expected):
    assert_array_equal(elementwise(body, [0.0], [0.0]).gradients([1]), expected)


@pytest.mark.parametrize(
    "body",
    [
        "y[i] = sqrt(x[i]) * w[i] if x[i] > 0 else 0",
        "t = sqrt(x[i]) * w[i]; y[i] = t + t * t * 0 if x[i] > 0 else 0",
        "t = sqrt(x[i]); u = t * w[i]; if x[i] > 0: y[i] = u + 0 * u * t",
    ],
)
def test_an_untaken_branch_leaks_no_nan(body):
    dx, dw = elementwise(body, [-1.0, 0, 4], [3.0, 3, 3]).gradients([1, 1, 1])
    assert_array_equal([dx, dw], [[0, 0, 0.75], [0, 0, 2]])


def test_a_zero_cotangent_leaks_no_nan_and_keeps_its_own_derivative():
    call = elementwise("y[i] = log(x[i])", [0.0, 4])
    reverse = call.backward({call.results[0]: np.zeros(2)})
    assert_array_equal(reverse.outputs(), [[0, 0]])
    assert_array_equal(reverse.gradients([0, 1])[1], [0, 0.25])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_gradients_are_summed_in_float32(dtype):
    call = elementwise("y[i] = x[i] * w[0]", np.ones(2304, dtype), np.ones(1, dtype))
    dx, dw = call.gradients(np.ones(2304))
    assert dx.dtype == dw.dtype == dtype
    assert (dx == 1).all()
    assert dw[0] == 2304


def test_sizes_and_scalars_stay_symbolic():
    n, rate = te.var("n"), te.var("rate", "float64")
    x = te.placeholder((n,), "float64", "x")
    state, first = te.placeholder((n,), "float64", "state"), te.compute((1,), lambda _: x[0])
    y = te.scan(first, te.compute((n,), lambda t: te.tanh(state[t - 1] * rate + x[t])), state, inputs=[x])
    program = lower_schedule(te.create_schedule(y.op), [x, rate, y]).program
    for size in (1, 2, 7):
        reverse = check_gradients(Call(program, [normal(size)], {"n": size, "rate": 0.7}))
        assert [len(output.shape) for output in reverse.program.outputs] == [1, 0]


def test_a_scheduled_nest_loses_its_marks():
    a, b, k = te.placeholder((6, 5), "float64", "a"), te.placeholder((5, 7), "float64", "b"), te.reduce_axis((0, 5))
    c = te.compute((6, 7), lambda i, j: te.sum(te.exp(a[i, k]) * b[k, j], axis=k))
    schedule = te.create_schedule(c.op)
    outer, _, _, lanes = schedule[c].tile(*c.op.axis, 4, 4)
    schedule[c].parallel(outer)
    schedule[c].vectorize(lanes)
    reverse = check_gradients(Call(lower_schedule(schedule, [a, b, c]).program, [normal(6, 5), normal(5, 7)]))
    assert not any(loop.fixed or loop.hint for loop in loops_in(reverse.program.body))


def test_threads_with_barriers_and_shared_memory():
    def tree_product(source, result):
        ib = hybrid.ir_builder.create()
        x, y, thread = ib.buffer_ptr(source), ib.buffer_ptr(result), te.thread_axis("threadIdx.x")
        ib.scope_attr(thread, "thread_extent", 4)
        shared = ib.allocate("float64", (4,), name="shared", scope="shared")
        shared[thread] = x[thread]
        for half in (2, 1):
            ib.emit(hybrid.tir.call_intrin("int32", "tir.tvm_storage_sync", "shared"))
            with ib.if_scope(thread < half):
                shared[thread] = shared[thread] * shared[thread + half]
        with ib.if_scope(thread < 1):
            y[0] = shared[0]
        return ib.get()

    x = te.placeholder((4,), "float64", "x")
    y = te.extern((1,), [x], lambda ins, outs: tree_product(ins[0], outs[0]), dtype="float64")
    call = Call(lower_schedule(te.create_schedule(y.op), [x, y]).program, [np.array([2.0, 3, 5, 7])])
    assert_array_equal(call.gradients([1]), [[105, 70, 42, 30]])
    assert not any(buffer.scope for buffer in allocated(check_gradients(call).program.body))


def test_a_call_of_python_is_refused_with_its_line():
    x = te.placeholder((4,), "float64", "x")
    y = te.extern((4,), [x], lambda ins, outs: hybrid.tir.call_packed("opaque", ins[0], outs[0]), dtype="float64")
    program = lower_schedule(te.create_schedule(y.op), [x, y]).program
    with pytest.raises(hybrid.CompileError, match=r"(?s)`opaque` cannot be differentiated.*call_packed.*bprop"):
        backward(program, program.inputs, program.outputs)
