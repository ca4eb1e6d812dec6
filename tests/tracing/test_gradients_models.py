"""Gradients in the model layer: Cells, Parameters, `bprop`, MindSpore's names, and every stock operator."""

import copy
import inspect

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hybrid
from hybrid import CompileError, Parameter, ShapeError, Tensor, context, grad, gradcheck, nn, ops, output_tensor, vjp
from hybrid.ops import formulas, reductions
from tests.support.interpreting import interpreting

rng = np.random.default_rng(0)
X, Y, W = rng.uniform(0.2, 0.9, (3, 2, 3))


@pytest.fixture(params=[context.PYNATIVE_MODE, context.GRAPH_MODE], ids=["eager", "graph"])
def mode(request):
    context.set_context(mode=request.param)
    yield
    context.set_context(mode=context.PYNATIVE_MODE)


def times(x, y):
    z = output_tensor(x.shape, x.dtype)
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            z[i, j] = x[i, j] * y[i, j]
    return z


class Scaled(nn.Cell):
    def __init__(self):
        self.weight, self.unused, self.calls = Parameter(W), Parameter(W), Parameter(0, requires_grad=False)
        self.times = ops.Custom(times)

    def construct(self, x, y):
        ops.assign_add(self.calls, 1)
        return self.times(x, self.weight) * y


class Gradients(nn.Cell):
    def __init__(self, net, **settings):
        self.net, self.weights, self.grad = net, tuple(net.trainable_params()), ops.GradOperation(**settings)

    def construct(self, *inputs):
        return self.grad(self.net, self.weights)(*inputs)


def test_grad_operation(mode):
    net, x, y = Scaled(), Tensor(X), Tensor(Y)
    assert_allclose(Gradients(net)(x, y), W * Y)
    assert_allclose(ops.GradOperation(get_all=True)(net)(x, y), [W * Y, W * X])
    assert_allclose(Gradients(net, get_by_list=True)(x, y), [X * Y, 0 * W])
    both = Gradients(net, get_all=True, get_by_list=True, sens_param=True)
    assert_allclose(both(x, y, y), np.array([[W * Y, W * X], [X * Y, 0 * W]]) * Y)
    net.weight.set_data(2.0)
    assert_allclose(both(x, y, y)[0][0], 2 * Y * Y)
    assert net.calls.item() == 5


def test_value_and_grad():
    net = Scaled()
    (loss, extra), (dx, dweight) = ops.value_and_grad(lambda x: (net(x, Y), x * x), 0, net.weight, True)(Tensor(X))
    assert_allclose([loss, extra, dx, dweight], [X * Y * W, X * X, W * Y, X * Y])
    assert_allclose(ops.grad(net, (1, 0))(X, Y), [W * X, W * Y])


def test_a_weight_cannot_escape_or_change_unseen():
    weight = Parameter(W)
    for escape in (weight.asnumpy, weight.clone, lambda: copy.deepcopy(weight)):
        with pytest.raises(CompileError, match="bprop"):
            ops.grad(escape, None, weight)()

    @hybrid.kernel
    def captures(x):
        return hybrid.te.compute(x.shape, lambda i, j: x[i, j] * float(weight.asnumpy().sum()))

    with pytest.raises(CompileError, match="captures a tensor"):
        ops.grad(captures, None, weight)(X)

    def overwrites():
        square = weight * weight
        weight.set_data(square)
        return weight * square

    assert_allclose(ops.grad(overwrites, None, weight)(), 4 * W**3)
    assert_allclose(weight, W * W)


def doubled(x, y, out, dout):
    return 2 * ops.Custom(times)(dout, y), None


class Doubled(nn.Cell):
    def construct(self, x, y):
        return x * y

    def bprop(self, *arguments):
        return doubled(*arguments)


@pytest.mark.parametrize(
    "op",
    [
        ops.Custom(times, bprop=doubled),
        hybrid.UserDefined(times, bprop=doubled),
        ops.Custom(np.multiply, lambda x, _: x, lambda x, _: x, "pyfunc", doubled),
        Doubled(),
    ],
)
def test_bprop_replaces_the_gradient(op):
    def f(x, y):
        return (op(x, y) * x).sum()

    for gradient in (grad(f, (0, 1)), hybrid.jit(grad(f, (0, 1)))):
        assert_allclose(gradient(X, Y), [3 * X * Y, 0 * Y])
    assert_allclose(grad(lambda x: grad(f)(x, Y).sum())(X), 4 * Y)


def test_bprop_with_several_results_and_a_write():
    def square_in_place(x, y):
        z = output_tensor(y.shape, y.dtype)
        for i in range(x.shape[0]):
            for j in range(x.shape[1]):
                x[i, j] *= x[i, j]
                z[i, j] = y[i, j]
        return z, x

    def bprop(x, y, out, dout):
        dout[1][...] = dout[1] * 2 * x
        return dout[1], dout[0]

    def f(x, y):
        ops.Custom(square_in_place, bprop=bprop)(x, y)
        return x

    dout = W.copy()
    out, pullback = vjp(f, X, Y)
    assert_allclose([out, *pullback(dout), dout], [X * X, 2 * X * W, 0 * Y, W])


@pytest.mark.parametrize("gradients", [lambda x: None, lambda x: (x,), lambda x: (x, x, x), lambda x: (x, x[0])])
def test_a_bprop_must_fit_the_inputs(gradients):
    _, pullback = vjp(ops.Custom(times, bprop=lambda x, y, out, dout: gradients(x)), X, Y)
    with pytest.raises(ShapeError, match="the bprop of times gives"):
        pullback(W)


def test_a_bprop_cannot_hide_a_weight():
    net = Scaled()
    net.bprop = doubled
    with pytest.raises(CompileError, match="not among the inputs"):
        ops.grad(net, None, net.weight)(X, Y)


def test_stop_gradient_holds_at_every_order():
    def f(x):
        return (x * x * ops.StopGradient()(x)).sum()

    assert_allclose([grad(f)(X), grad(lambda x: grad(f)(x).sum())(X)], [2 * X * X, 2 * X])


def test_custom_op():
    def declared(compute):
        op = hybrid.CustomOp("times").add_input("x", legal_dtypes="float32").add_input("y").add_output("z")
        return op.set_compute(compute)

    x, y = X.astype("float32"), Y.astype("float32")
    assert gradcheck(declared(hybrid.kernel(times)), x, y)
    with pytest.raises(CompileError, match="plain Python"):
        vjp(declared(lambda inputs, params, outputs: [inputs[0]]), x, y)


def written(op):
    return lambda x, y: op(x * 1, y)


WITHOUT_FLOATS = ("bitwise_and", "bitwise_or", "bitwise_xor", "invert")
USES = {
    **{row.name: lambda x, y, row=row: row(*(x, y[0], y)[: row.arity]) for row in formulas.BY_CLASS.values()},
    **{row.name: lambda x, y, row=row: row(x, 1) for row in reductions.BY_CLASS.values()},
    **dict.fromkeys(WITHOUT_FLOATS),
    "acosh": lambda x, y: ops.acosh(x + 1),
    "select": lambda x, y: ops.select(x > y, x, y),
    "pow": ops.pow,
    "cast": lambda x, y: ops.cast(x, "float64"),
    "addn": lambda x, y: ops.addn([x, y, x]),
    "clip": lambda x, y: ops.clip(x, 0.4, y),
    "gelu": lambda x, y: (ops.gelu(x), ops.gelu(y, "tanh")),
    "elu": lambda x, y: ops.elu(x - y),
    "leaky_relu": lambda x, y: ops.leaky_relu(x - y),
    "softmax": lambda x, y: (ops.softmax(x), ops.softmax(y, 0)),
    "log_softmax": lambda x, y: ops.log_softmax(x),
    "layer_norm": lambda x, y: ops.LayerNorm()(x, y[0], y[1]),
    "matmul": lambda x, y: (ops.matmul(x, y, transpose_b=True), x.reshape(2, 1, 3) @ y[0]),
    "bias_add": lambda x, y: ops.bias_add(x, y[0]),
    "reshape": lambda x, y: ops.reshape(x, (3, 2)),
    "flatten": lambda x, y: ops.flatten(x),
    "expand_dims": lambda x, y: ops.expand_dims(x, 0),
    "squeeze": lambda x, y: ops.squeeze(x[:1]),
    "transpose": lambda x, y: ops.transpose(x, (1, 0)),
    "swapaxes": lambda x, y: ops.swapaxes(x, 0, 1),
    "broadcast_to": lambda x, y: ops.broadcast_to(x, (2, 2, 3)),
    "tile": lambda x, y: ops.tile(x, (2, 2)),
    "concat": lambda x, y: ops.concat([x, y], 1),
    "stack": lambda x, y: ops.stack([x, y]),
    "gather": lambda x, y: ops.gather(x, np.array([2, 2, 0]), 1),
    "one_hot": lambda x, y: ops.one_hot(np.array([1, 0]), 3, x, y),
    "window": lambda x, y: ops.slice(x, (0, 1), (2, 2)),
    "strided_slice": lambda x, y: ops.strided_slice(x, (0, 2), (2, 0), (1, -1)),
    "getitem": lambda x, y: x[x > 0.5],
    "setitem": written(lambda x, y: ops.setitem(x, np.array([1, 1]), y)),
    **{op.__name__: written(op) for op in (ops.assign, ops.assign_add, ops.assign_sub)},
    **dict.fromkeys(["argmax", "argmin", "zeros", "ones", "full", "shape", "depend"]),
}


def test_every_stock_function_has_a_use_here():
    stock = [each for each in ops.catalogue.STOCK.values() if not inspect.isclass(each)]
    assert {getattr(each, "__name__", None) or each.name for each in stock} <= USES.keys()


@pytest.mark.parametrize("name", [name for name, use in USES.items() if use])
def test_stock_operator(name):
    """In the IR interpreter, since a compile for each pass of each operator would take most of a minute."""
    with interpreting():
        assert gradcheck(lambda x, y: (USES[name](x, y), x), X, Y)


def test_a_weight_that_is_passed_as_an_argument():
    weight = Parameter(W)

    def loss(x, w):
        return x * w * weight

    for args, kwargs in (((X, weight), {}), ((X,), {"w": weight})):
        assert_allclose(ops.grad(loss, None, weight)(*args, **kwargs), 2 * X * W)
    assert_allclose(ops.grad(loss, 1, weight)(X, weight), [X * W, 2 * X * W])
    with pytest.raises(CompileError, match="argument of a graph"):
        hybrid.jit(ops.grad(loss, None, weight))(X, weight)
    step = hybrid.jit(ops.grad(loss, None, weight))
    assert_allclose(step(X, Parameter(W)), X * W)
    with pytest.raises(CompileError, match="argument of a graph"):
        step(X, weight)
