"""vjp, grad and gradcheck on kernels and Python functions. The rules for loops are in test_autodiff.py."""

import copy
import math
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hybrid
from hybrid import CompileError, ShapeError, Tensor, exp, grad, gradcheck, ops, output_tensor, te, tir, vjp
from hybrid.dispatch.call import Call
from hybrid.dispatch.kernel import bind
from hybrid.tracing.derivations import Backward, Pure
from tests.support.framework_kernels import matmul

rng = np.random.default_rng(0)
X, Y, W = rng.standard_normal((3, 5))


@hybrid.kernel
def growth(x, rate=1.0):
    y = output_tensor(x.shape, x.dtype)
    for i in range(x.shape[0]):
        y[i] = exp(rate * x[i])
    return y


@hybrid.kernel
def scale_in_place(x, y):
    for i in range(x.shape[0]):
        x[i] *= y[i]
    return x


@hybrid.kernel
def dot(x, y):
    total = 0.0
    for i in range(x.shape[0]):
        total += x[i] * y[i]
    return total


@hybrid.kernel
def computed(x, rate):
    return te.compute(x.shape, lambda i: te.exp(rate * x[i]))


@hybrid.kernel
def built(inputs, attrs):
    def body(ins, outs):
        ib = hybrid.ir_builder.create()
        with ib.for_range(0, ins[0].shape[0], name="i") as i:
            ib.store(outs[0], i, tir.exp(ib.load(ins[0], i) * attrs["rate"]))
        return ib.get()

    return te.extern(inputs[0].shape, inputs, body, dtype=inputs[0].dtype)


def names(profile):
    return [launch.name for launch in profile.launches]


@pytest.mark.parametrize("kernel", [growth, computed, built], ids=lambda kernel: kernel.func_type)
def test_each_kind_to_second_order(kernel):
    def total(x):
        return dot(kernel(x, rate=0.5), W)

    assert_allclose(grad(total)(X), 0.5 * W * np.exp(0.5 * X))
    assert_allclose(grad(lambda x: dot(grad(total)(x), Y))(X), 0.25 * W * Y * np.exp(0.5 * X))


def test_a_backward_pass_is_called_as_a_kernel_is():
    pure = bind(hybrid.kernel(lambda x: np.exp(x)), [X]).operation.then(Pure)
    back, (y,) = pure.then(Backward, (0,), (0,)), Call(pure, [X]).dispatch()
    assert_allclose(Call(back, [X, y, W]).interpret()[0], W * y)
    assert_allclose(hybrid.jit(lambda *arrays: Call(back, arrays).dispatch())(X, y, W)[0], W * y)
    assert_allclose(Call(pure.then(Backward, (0,), (0,), False), [X, W[::-1]]).dispatch()[0], W[::-1] * y)
    with pytest.raises(ShapeError, match=r"needs an array of float64 \(5,\)"):
        Call(back, [X, y, W[:4]]).dispatch()


def test_new_sizes_share_code_and_captured_values_are_watched():
    gain = 2.0

    @hybrid.kernel
    def pairs(x):
        y = output_tensor((2 * x.shape[0],), x.dtype)
        for i in range(x.shape[0]):
            y[2 * i] = gain * x[i] * x[i]
        return y

    def check(size):
        x, dout = rng.standard_normal(size), rng.standard_normal(2 * size)
        assert_allclose(vjp(pairs, x)[1](dout)[0], 2 * gain * x * dout[::2])

    for size in (20, 21, 22):
        check(size)
    with hybrid.profile() as profile:
        check(23)
    assert profile.compiles == 0
    _, pullback = vjp(pairs, X)
    gain = 3.0
    check(23)
    with pytest.raises(CompileError, match="captures has changed"):
        pullback(np.ones(10))


def test_the_passes_never_come_from_different_traces():
    @hybrid.kernel
    def noisy(x):
        return te.compute(x.shape, lambda i: x[i] * np.random.rand())

    with pytest.raises(hybrid.CompileError, match="Pass that value as an argument"):
        vjp(noisy, X)[1](X)


def test_a_product_runs_only_what_is_asked_for_and_copies_nothing():
    a, b = rng.standard_normal((2, 300, 300))
    gradient = grad(lambda a, b: matmul(a, b)[0, 0])
    expected = np.zeros_like(a)
    expected[0] = b[:, 0]
    assert_allclose(gradient(a, b), expected)
    tracemalloc.start()
    try:
        gradient(a, b)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3.9 * a.nbytes  # the product, its cotangent, one gradient, and packing


def test_arguments_of_every_sort():
    def f(pair, table, count, unused, label):
        return {"sum": dot(*pair) * count, "more": (table["x"][table["at"]], table["at"] + 1, label)}

    out, pullback = vjp(f, [X, Y], {"x": W, "at": np.array([1, 1, 3])}, 3, X, "text")
    assert_allclose(out["sum"], 3 * X @ Y)
    assert type(out["more"][0]) is np.ndarray
    pair, table, count, unused, label = pullback({"more": (np.ones(3), None, None), "sum": 2.0})
    assert_allclose(pair, [6 * Y, 6 * X])
    assert_array_equal(table["x"], [0, 2, 0, 1, 0])
    assert_array_equal(unused, np.zeros(5))
    assert (table["at"], count, label) == (None, None, None)


def test_each_gradient_is_of_its_arguments_kind():
    x, y = grad(dot, (0, 1))(Tensor(X), Y.astype(">f8")[::-1])
    assert (type(x), type(y)) == (Tensor, np.ndarray)
    assert_allclose([x.asnumpy(), y], [Y[::-1], X])
    assert type(vjp(dot, X, Y)[0]) is np.float64
    assert type(vjp(dot, X, Tensor(Y))[0]) is Tensor


@pytest.mark.parametrize("kernel", [growth, computed, lambda x, rate: ops.exp(x * (1 - (1 - rate)))])
def test_python_floats_are_differentiated_and_stay_weak(kernel):
    x = X.astype("float32")
    out, pullback = vjp(kernel, x, 0.5)
    dx, drate = pullback(W)
    assert (out.dtype, dx.dtype, type(drate)) == ("float32", "float32", float)
    assert_allclose(drate, (W * X * np.exp(0.5 * X)).sum(), rtol=1e-5)


def test_functions_of_numbers():
    def f(a):
        return a * a * a if a > 0 else -a

    assert (grad(f)(2.0), grad(f)(-2.0), grad(grad(f))(2.0)) == (12, -1, 12)
    assert grad(lambda n, a: n * a, (0, 1))(2, 0.5) == (None, 2)
    assert grad(lambda x: x * grad(lambda y: x * y * y)(1.0))(3.0) == 12


def test_floats_that_kernels_need_as_numbers_are_refused():
    @hybrid.kernel
    def stretched(x, factor):
        return output_tensor((int(x.shape[0] * factor),), x.dtype)

    @hybrid.kernel
    def chosen(x, rate):
        return te.compute(x.shape, lambda i: x[i] * math.sqrt(rate))

    for kernel in (stretched, chosen):
        with pytest.raises(CompileError, match=r"lambda x: f\(x, 0.5\)"):
            vjp(kernel, X, 2.0)


def test_aliased_arguments():
    assert_allclose(grad(lambda x: dot(x, x))(X), 2 * X)
    assert_allclose(grad(dot, (0, 1))(X, X), [X, X])
    with pytest.raises(CompileError, match="shares memory"):
        vjp(lambda x: scale_in_place(x, x), X)


def test_gradients_are_new_arrays():
    first, second = vjp(lambda x, y: (x, y), X, Y)[1]((W, W))
    assert_array_equal([first, second], [W, W])
    assert not any(np.shares_memory(*pair) for pair in ((first, second), (first, W), (second, W)))


def test_writes_leave_the_callers_arrays_alone():
    def f(x, y):
        before = dot(x, x)
        scale_in_place(x, y)
        growth(x, out=y)
        return before + dot(y, W)

    x, y, weighted = X.copy(), Y.copy(), W * np.exp(X * Y)
    for gradient in (grad(f, (0, 1)), hybrid.jit(grad(f, (0, 1)))):
        assert_allclose(gradient(x, y), [2 * X + weighted * Y, weighted * X])
    out, pullback = vjp(scale_in_place, x, y)
    assert_allclose([out, *pullback(W)], [X * Y, W * Y, W * X])
    assert_array_equal([x, y], [X, Y])


def test_writes_to_the_functions_own_tensors():
    def f(x, y):
        y[1:] = x[:-1]
        return dot(y, y)

    assert_allclose(grad(lambda x: f(x, ops.zeros(5, "float64")))(X), [*2 * X[:-1], 0])
    with pytest.raises(CompileError, match="no Tensor or argument"):
        grad(lambda x: dot(scale_in_place(np.ones(5), x), W))(X)


def test_later_changes_do_not_alter_a_pullback():
    x, y, captured = X.copy(), Y.copy(), Tensor(W.copy())
    out, pullback = vjp(lambda x, y: growth(x * y * captured), x, y)
    x[:] = y[:] = out[:] = captured.asnumpy()[:] = 7
    for _ in range(2):
        assert_allclose(pullback(np.ones(5)), np.exp(X * Y * W) * W * [Y, X])


def test_a_buffer_that_is_reused_while_the_function_runs():
    def f(x):
        factors, weights = np.empty(5), hybrid.Parameter(np.ones(5))
        for factor in (2, 3):
            factors[:] = factor
            x = x * factors * weights
            weights.set_data(5)
        return dot(x, W)

    assert_allclose(grad(f)(X), 30 * W)


def test_a_write_between_vjp_and_pullback_in_a_graph():
    @hybrid.jit
    def f(x, alias):
        _, pullback = vjp(dot, x, x)
        scale_in_place(alias, W)
        return pullback(1.0)[0]

    x = X.copy()
    assert_allclose(f(x, x), X)


@pytest.mark.parametrize(
    "escape",
    [
        lambda x: np.fft.fft(x),
        lambda x: np.roots(x),
        lambda x: x.asnumpy(),
        lambda x: math.sin(x[0]),
        lambda x: Tensor([x[0], x[1]]),
        lambda x: np.zeros(2).__setitem__(0, x[0]),
        lambda x: hybrid.Parameter(x),
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: copy.deepcopy(x).tolist(),
        lambda x: growth.interpret(x),
        lambda x: ops.Custom(np.sin, (5,), "float64", "pyfunc")(x),
        lambda x: grad(lambda y: dot(y, np.asarray(x)))(Y),
    ],
)
def test_an_escape_is_refused_at_its_line(escape):
    with pytest.raises(CompileError, match="bprop") as raised:
        vjp(escape, X)
    assert raised.value.span.line == escape.__code__.co_firstlineno


def test_python_may_look_at_what_has_no_gradient():
    def f(x, y):
        assert f"{x[0]:.2f}" == f"{X[0]:.2f}"
        with pytest.raises(ValueError, match="read-only"):
            y.asnumpy()[0] = 0
        return dot(x, np.sin(y) * np.asarray(x > 0) * ops.stop_gradient(x).asnumpy())

    assert_allclose(grad(f)(X, Y), np.sin(Y) * (X > 0) * X)


def test_misuse():
    _, pullback = vjp(lambda x: (growth(x), x), X)
    for dout in (W, (W,), (W[:4], W), (1.0, W)):
        with pytest.raises(ShapeError, match="cotangent"):
            pullback(dout)
    with pytest.raises(ShapeError, match="one float"):
        grad(growth)(X)
    with pytest.raises(ShapeError, match="holds a float"):
        grad(lambda x: x * 1.5)(3)
    with pytest.raises(CompileError, match="argument 2"):
        grad(dot, 2)(X, Y)
    with pytest.raises(CompileError, match="returns a range"):
        vjp(lambda x: range(3), X)


def test_backward_is_fused_in_a_graph():
    def f(x, y):
        return ops.tanh(growth(x) * y + x).sum()

    slope = 1 - np.tanh(np.exp(X) * Y + X) ** 2
    through_vjp = hybrid.jit(lambda x, y: vjp(f, x, y)[1](1.0)[0])
    for gradient in (hybrid.jit(grad(f)), grad(hybrid.jit(f)), through_vjp):
        with hybrid.profile() as profile:
            assert_allclose(gradient(X, Y), slope * (np.exp(X) * Y + 1))
        assert len(profile.launches) == 1, names(profile)


def test_on_a_gpu(gpu):
    def f(x, y):
        return dot(growth(scale_in_place(x, y)), y)

    x, y = Tensor(X).to("cuda"), Tensor(Y).to("cuda")
    with hybrid.profile() as profile:
        gradients = grad(f)(x, y), hybrid.jit(grad(f))(x, y), vjp(f, x, y)[1](1.0)[0]
    assert {each.device for each in gradients} == {x.device}
    assert "cpu" not in {launch.device for launch in profile.launches}
    assert_allclose(gradients, [Y * Y * np.exp(X * Y)] * 3)


def sine(factor):
    def bprop(x, out, dout):
        slopes = np.cos(x)
        slopes[-1] *= factor
        return (slopes * dout,)

    return ops.Custom(np.sin, lambda x: x, lambda x: x, "pyfunc", bprop)


@pytest.mark.parametrize("size", [5, 500])
def test_gradcheck_finds_a_slightly_wrong_cell(size):
    x = np.linspace(0, 1, size, dtype="float32")
    assert gradcheck(lambda n, pair: sine(1)(pair[1]), 3, (0.5, x))
    with pytest.raises(AssertionError, match=r"argument 1\[1\] is \S+ (at \[4(99)?\]|along)(?s:.*)bprop of sin"):
        gradcheck(lambda n, pair: sine(1.01)(pair[1]), 3, (0.5, x))


def test_gradcheck_allows_for_rounding_but_not_for_errors():
    def through_float32(factor):
        return lambda x: sine(factor)(x.astype("float32")).astype("float64")

    assert gradcheck(through_float32(1), X)
    for factor in (1.1, 0, math.nan):
        with pytest.raises(hybrid.HybridError, match=r"at \[4\]"):
            gradcheck(through_float32(factor), X)
    with pytest.raises(ShapeError, match="no float"):
        gradcheck(ops.sqrt, np.arange(3))


@hybrid.kernel
def square_and_add(y, x):
    for i in range(y.shape[0]):
        y[i] = y[i] * y[i] + x[i]


def test_a_kernel_that_writes_a_part_changes_the_whole():
    def f(x):
        z = x * 1
        square_and_add(z[1], x[0])
        square_and_add(z[2][1:], z[1, :2])
        matmul(x[:1], x, out=z[:1])
        return z

    x = rng.standard_normal((3, 3))
    for found in (f(Tensor(x)), hybrid.jit(f)(x), vjp(f, x)[0], hybrid.jit(lambda x: vjp(f, x)[0])(x)):
        assert_allclose(found, f(x))
    assert gradcheck(f, x)


def test_a_recurrence_whose_length_is_an_argument():
    kernel = hybrid.kernel("def f(x, steps):\n    for _ in range(steps):\n        x = sin(x[::-1])\n    return x")
    for steps in (-1, 3):
        assert hybrid.gradcheck(kernel, np.array([0.5, 1.0, 2.0]), steps)


@pytest.mark.parametrize("size", [2, 200_000], ids=["copied", "searched"])
def test_an_argument_may_not_change_through_another_name(size):
    a = np.ones(size)

    def f(x):
        y = (x * x).sum()
        a[:] = 0
        return y

    assert_array_equal(grad(f)(a.copy())[:2], [2, 2])
    a[:] = 1
    with pytest.raises(CompileError, match="another name"):
        grad(f)(a)


def test_a_weight_may_not_change_through_an_array_that_shares_it():
    weight = hybrid.Parameter(X)
    memory = weight.asnumpy()

    def f():
        y = (weight * weight).sum()
        memory[:] = 0
        return y

    with pytest.raises(CompileError, match="another name"):
        hybrid.ops.grad(f, None, weight)()


def test_a_written_tensor_may_not_share_its_memory():
    def f(x):
        buffer = np.zeros(5)
        hybrid.Tensor(buffer)[:] = x * 3
        return (x * (buffer * 2)).sum()

    with pytest.raises(CompileError, match="another array shares"):
        grad(f)(X)


def test_a_weight_on_another_thread():
    weight = hybrid.Parameter(X)

    def f(x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(lambda: (weight * weight).sum()).result() + (x * weight).sum()

    with pytest.raises(CompileError, match="another thread"):
        hybrid.ops.grad(f, None, weight)(Y)


def test_a_weight_counts_through_its_views():
    weight = hybrid.Parameter(np.arange(4.0).reshape(2, 2))
    tied = weight.T
    (of_row,), (whole, column) = hybrid.ops.grad(lambda row: (row * tied[1]).sum(), (0,), [weight, tied[1]])(weight[0])
    assert (of_row.tolist(), whole.tolist(), column.tolist()) == ([1, 3], [[1, 3], [0, 1]], [3, 1])
