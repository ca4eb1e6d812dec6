"""Tracing: what is traced once, what is noticed afterwards, and what is refused."""

import copy
import tracemalloc
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hybrid
from hybrid import Tensor, output_tensor
from hybrid.dispatch.arguments import ArrayType
from hybrid.dispatch.call import call_python
from hybrid.runtime import buffers
from tests.support.graph_kernels import add_into, bump, gather, launches, sample, scaled, unfused

X = np.float32([1, 2, 3])


def test_one_trace_for_each_signature():
    traces = []

    @hybrid.jit
    def twice(x):
        traces.append(x.shape)
        return bump(bump(x))

    for x in (X, X[:2], X + 1, X[:2] * 3, X[::-1], X.astype(">f4"), X[::-1]):
        result = twice(x)
        assert type(result) is np.ndarray
        assert_array_equal(result, x + 2)
    assert traces == [(3,), (2,), (3,), (3,)]
    assert isinstance(twice(Tensor(X)), Tensor)


def test_new_shapes_soon_stop_compiling():
    traced = hybrid.jit(lambda x: bump(x) - bump(x).mean(0))
    with hybrid.profile() as seen:
        for rows in range(40, 48):
            x = sample(rows, 70)
            assert_allclose(traced(x), x - x.mean(0), atol=1e-6)
    assert seen.compiles == 3


def test_nested_arguments_and_results():
    Pair = namedtuple("Pair", "first second")

    @hybrid.jit
    def shuffle(pair, table, *, label):
        return {"sum": [bump(pair.first), (scaled(table["x"][0], pair.second),)], label: Pair(None, table["x"][1])}

    other = X + 5
    result = shuffle(Pair(X, 2.0), {"x": [X, other]}, label="rest")
    assert_array_equal(result["sum"][0], X + 1)
    assert_array_equal(result["sum"][1][0], X * 2)
    assert result["rest"].first is None and result["rest"].second is other


def test_methods_nested_graphs_and_copies():
    inner = hybrid.jit(lambda x: bump(x))

    class Model:
        factor = 2.0

        @hybrid.jit
        def forward(self, x):
            return scaled(inner(x), self.factor)

    first, second = Model(), Model()
    second.factor = 3.0
    assert launches(first.forward, X) == ([pytest.approx(2 * (X + 1))], 1)
    assert_array_equal(second.forward(X), 3 * (X + 1))
    Model.factor = 4.0
    assert_array_equal(first.forward(X), 4 * (X + 1))
    first.factor = 5.0
    assert_array_equal(first.forward(X), 5 * (X + 1))
    assert "2 nodes in 1 group" in first.forward.explain(X)
    assert_array_equal(copy.deepcopy(inner)(X), X + 1)


def test_a_scalar_result_is_a_scalar_and_an_operand():
    last = hybrid.kernel(lambda x: x[-1])
    number, product = hybrid.jit(lambda x: (last(x), scaled(x, last(x))))(X)
    assert type(number) is np.float32 and number == 3
    assert_array_equal(product, X * 3)


def test_common_subexpressions_and_dead_nodes():
    def wasteful(x):
        scaled(x, 7.0)
        return scaled(bump(x), 0.0), scaled(bump(x), -0.0)

    (plus, minus), count = launches(unfused(wasteful), X)
    assert count == 3 and not np.signbit(plus).any() and np.signbit(minus).all()
    assert "shared: 1\n  dead nodes dropped: 1" in unfused(wasteful).explain(X)


def test_an_unused_gather_still_raises():
    traced = hybrid.jit(lambda x, rows: (gather(x, rows), bump(x))[1])
    assert_array_equal(traced(X[None], np.int32([0])), X[None] + 1)
    with pytest.raises(IndexError, match="table"):
        traced(X[None], np.int32([1]))


@pytest.mark.parametrize("trace", [hybrid.jit, unfused])
def test_results_alias_as_they_do_eagerly(trace):
    def several(x):
        once = bump(x)
        return bump(x), bump(x), once, once, x, np.zeros(3), scaled(x, 1.0)

    traced = trace(several)
    results, earlier = traced(X), traced(X)
    eager = several(X)
    assert [[np.shares_memory(a, b) for a in results] for b in (*results, X)] == [
        [np.shares_memory(a, b) for a in eager] for b in (*eager, X)
    ]
    assert [np.shares_memory(a, b) for a, b in zip(results, earlier, strict=True)].count(True) == 1


@pytest.mark.parametrize("aliased", [False, True])
def test_writes_keep_their_place(aliased):
    def update(x, y):
        before, twin = bump(y), bump(y)
        add_into(x, before)
        add_into(twin, x)
        add_into(x, before)
        bump(twin, out=before)
        return before, twin, bump(y)

    outcomes = []
    for function in (update, hybrid.jit(update)):
        x = X.copy()
        outcomes.append([*function(x, x[:] if aliased else X.copy()), x])
    assert_array_equal(*outcomes)


def test_state_is_updated_on_every_call():
    total, plain = Tensor(np.zeros(3, "float32")), np.zeros(3, "float32")
    functions = [
        lambda x: bump(add_into(total, x)),
        lambda x: add_into(plain, x) + 1,
        lambda x: add_into(Tensor(np.ones(3, "float32")), scaled(x, calls)),
    ]
    traced = list(map(hybrid.jit, functions))
    for calls in (1.0, 2.0, 2.0 + 1):
        assert_array_equal([function(X) for function in traced], [calls * X + 1] * 3)
    assert_array_equal(traced[2](X), 3 * X + 1)
    assert "runs eagerly, because add_into writes a NumPy array" in traced[1].explain(X)


def test_python_calls_are_never_dropped_merged_or_reordered():
    seen = []

    def log(x, tag):
        seen.append((tag, x[0]))
        return [x[::-1]]

    def logged(x):
        kind = [ArrayType(x.shape, x.dtype)]
        call_python(log, [x, "a"], kind, "log")
        call_python(log, [x, "a"], kind, "log")
        return bump(call_python(log, [bump(x), "b"], kind, "log")[0])

    assert_array_equal(hybrid.jit(logged)(X), logged(X))
    assert seen == [("a", 1), ("a", 1), ("b", 2)] * 2
    with pytest.raises(hybrid.ShapeError, match=r"log gave float32 \(3,\), but declares float32 \(4,\)"):
        hybrid.jit(lambda x: call_python(log, [x, ""], [ArrayType((4,), x.dtype)], "log"))(X)


def test_captured_tensors_are_read_on_each_call():
    traces, weight, plain = [], hybrid.Parameter(Tensor(X.copy()), name="w"), X.copy()
    traced = hybrid.jit(lambda x: traces.append(None) or x * weight)
    derived = hybrid.jit(lambda x: x * plain + plain[::-1] * 2)
    for value in (X, X + 1, X * 5):
        weight.set_data(Tensor(value))
        plain[...] = value
        assert_array_equal(traced(X), X * value)
        assert_array_equal(derived(X), X * value + value[::-1] * 2)
    assert len(traces) == 1


def test_a_parameter_that_is_an_argument_can_be_set():
    weight, step = hybrid.Parameter(X), hybrid.jit(lambda weight: weight.set_data(weight * 2))
    assert step(step(weight)) is weight
    assert_array_equal(weight, X * 4)


def test_what_a_kernel_captures_is_watched():
    step = 1

    @hybrid.kernel
    def shifted(x):
        y = output_tensor(x.shape, x.dtype)
        for i in range(len(x)):
            y[i] = x[i] + step
        return y

    traced = hybrid.jit(lambda x: bump(shifted(x)))
    for step in (1, 5):
        assert_array_equal(traced(X), X + step + 1)


def test_numbers_can_decide_branches_without_recompiling():
    traced = hybrid.jit(lambda x, a, n: scaled(scaled(x, a if a > 0 else -2 * a), n))
    traced(X, 1.0, 1)
    with hybrid.profile() as seen:
        assert_array_equal([traced(X, 0.5, 3), traced(X, -4.0, 2)], [X * 1.5, X * 16])
    assert seen.compiles == 0


@pytest.mark.parametrize(
    "function",
    [
        lambda x: bump(x) if x[0] > 0 else x,
        lambda x: bump(x).asnumpy() * 2,
        lambda x: scaled(x, float(x.sum())),
        lambda x: np.fft.fft(x),
    ],
)
def test_looking_at_a_traced_value_is_refused_at_its_line(function):
    with pytest.raises(hybrid.CompileError, match="contents of a traced tensor") as caught:
        hybrid.jit(function)(X)
    assert (caught.value.span.file, caught.value.span.line) == (__file__, function.__code__.co_firstlineno)


def test_what_a_later_run_could_not_repeat_is_refused():
    kept, state = [], Tensor(X.copy())

    def refill(x, wrap=np.asarray):
        weights = np.ones(3, "float32")
        first = x * wrap(weights)
        weights += 1
        return first, x * weights

    for function, message in [
        (lambda x: kept.append(bump(x)), "keeps a traced tensor"),
        (lambda x: SimpleNamespace(y=bump(x)), "cannot return tensors inside a SimpleNamespace"),
        (lambda x: x + kept[0], "left over from tracing"),
        (refill, "Python changes an array after giving it to mul"),
        (lambda x: refill(x, Tensor), "Python changes an array after giving it to mul"),
        (lambda x: (add_into(state, x), state.asnumpy()), "contents of a traced tensor"),
    ]:
        with pytest.raises(hybrid.CompileError, match=message):
            hybrid.jit(function)(X)
    with pytest.raises(hybrid.CompileError, match="changes a list or dict that it is given"):
        hybrid.jit(lambda state: state.update(x=bump(state["x"])))({"x": X})
    with pytest.raises(hybrid.CompileError, match="MaskedArray"):
        hybrid.jit(bump)(np.ma.array(X))


def test_threads_share_a_trace():
    traces = []
    traced = hybrid.jit(lambda x: traces.append(None) or bump(bump(x)))
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(traced, [X + n for n in range(40)])), [X + n + 2 for n in range(40)])
    assert len(traces) == 1


@pytest.mark.parametrize(("trace", "tensors"), [(hybrid.jit, 1), (unfused, 2)])
def test_memory_is_reused_by_liveness(trace, tensors):
    def chain(x):
        for _ in range(12):
            x = bump(x)
        return x

    x, traced = sample(300_000), trace(chain)
    traced(x)
    buffers._idle.clear()
    tracemalloc.start()
    result = traced(x)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert round(peak / x.nbytes) == tensors
    assert_allclose(result, x + 12, rtol=1e-6)


def test_a_long_graph_is_cut_into_groups_that_share_a_compile():
    def chain(x):
        for _ in range(240):
            x = scaled(bump(x), -1.0)
        return x

    with hybrid.profile() as seen:
        assert_array_equal(hybrid.jit(chain)(X), X)
    assert (len(seen.launches), seen.compiles) == (10, 1)
