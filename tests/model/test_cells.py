"""The context, Parameters, and Cells in both modes."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hybrid
from hybrid import Parameter, Tensor, context, nn, ops
from tests.support.interpreting import interpreted

rng = np.random.default_rng(0)
X = rng.standard_normal((5, 4)).astype("float32")


@pytest.fixture(autouse=True)
def default_context():
    yield
    context.reset_context()


@pytest.fixture(params=[context.PYNATIVE_MODE, context.GRAPH_MODE], ids=["eager", "graph"])
def both_modes(request):
    context.set_context(mode=request.param)


class Block(nn.Cell):
    """It never calls `super().__init__`."""

    def __init__(self):
        self.layers = nn.SequentialCell(nn.Dense(4, 6, activation="relu"), nn.Dense(6, 4, has_bias=False))
        self.gain = Parameter(np.full(4, 2, "float32"), requires_grad=False)
        self.shift = 1.0

    def construct(self, x):
        return self.layers(x) * self.gain + self.shift

    def expected(self, x):
        first, bias, second, gain = (parameter.asnumpy() for parameter in self.get_parameters())
        return np.maximum(x @ first.T + bias, 0) @ second.T * gain + self.shift


def test_settings():
    assert [context.get_context(key) for key in ("mode", "device_target", "enable_graph_kernel")] == [1, "CPU", True]
    context.set_context(mode=context.GRAPH_MODE, save_graphs=2, graph_kernel_flags="--opt_level=2")
    assert (context.get_context("mode"), context.get_context("graph_kernel_flags")) == (0, "--opt_level=2")


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"enable_graph_kernels": True}, hybrid.CompileError, "Did you mean `enable_graph_kernel`"),
        ({"enable_graph_kernel": "no"}, hybrid.CompileError, "type bool"),
        ({"device_target": "TPU"}, hybrid.CompileError, "cannot be 'TPU'"),
        ({"device_target": "Ascend"}, hybrid.DeviceError, "no back end"),
        ({"device_target": "Ascend"}, hybrid.DeviceError, "no back end"),
    ],
)
def test_a_refused_setting_changes_nothing(settings, error, message):
    with pytest.raises(error, match=message):
        context.set_context(mode=context.GRAPH_MODE, **settings)
    assert context.get_context("mode") == context.PYNATIVE_MODE


def test_a_parameter_owns_its_values():
    parameter = Parameter(Tensor(X), name="w")
    before = parameter.asnumpy()
    assert parameter.set_data(np.float64(-X)).dtype == "float32"
    assert_array_equal([before, parameter.asnumpy()], [X, -X])
    assert not np.shares_memory(before, X) and not parameter.set_data(0).asnumpy().any()
    with pytest.raises(hybrid.ShapeError, match=r"w has the shape \(5, 4\), but is given \(4,\)"):
        parameter.set_data(X[0])
    assert repr(parameter.set_data(X[0], slice_shape=True)).startswith("Parameter(name='w', shape=(4,), dtype=float32")


def test_parameters_are_found_and_named():
    net = nn.Cell()
    net.own = Parameter(1.0, name="given")
    net.blocks = [Block()]
    net.heads = nn.CellList({"left": nn.Dense(1, 1, has_bias=False)})
    net.heads.append(nn.Dense(1, 1, has_bias=False))
    net.tied, net.blocks[0].parent = net.heads[0], net
    layers = ["blocks.0.layers.0.weight", "blocks.0.layers.0.bias", "blocks.0.layers.1.weight"]
    assert [each.name for each in net.trainable_params()] == ["given", *layers, "heads.left.weight", "heads.1.weight"]
    assert [each.name for each in net.untrainable_params()] == ["blocks.0.gain"]
    assert list(net.parameters_dict(recurse=False)) == ["own"] and len(net.heads.cells()) == 2
    assert not net.tied.training and net.set_train().tied.training


def test_cell_lists_act_like_lists():
    relu, tanh, sigmoid = nn.ReLU(), nn.Tanh(), nn.Sigmoid()
    cells = nn.SequentialCell([relu, relu])
    cells[1] = tanh
    cells.insert(0, sigmoid)
    cells += [relu]
    del cells[1]
    assert list(cells) == [sigmoid, tanh, relu] and isinstance(cells[1:], nn.SequentialCell) and len(cells[1:]) == 2
    with pytest.raises(hybrid.CompileError, match="cannot hold"):
        nn.CellList([nn.ReLU])


def test_every_change_to_a_model_is_seen(both_modes):
    net = Block()
    changes = [
        lambda: None,
        lambda: net.layers[0].bias.set_data(-1),
        lambda: net.gain.asnumpy().fill(3),
        lambda: setattr(net, "gain", Parameter(X[0])),
        lambda: setattr(net, "shift", 2.5),
        lambda: net.layers.__setitem__(1, nn.Dense(6, 4, has_bias=False)),
    ]
    for change in changes:
        change()
        assert_allclose(net(Tensor(X)), net.expected(X), rtol=1e-5, atol=1e-5)


def test_a_cell_updates_its_parameters(both_modes):
    class Counter(nn.Cell):
        def __init__(self):
            super().__init__()
            self.total = Parameter(np.zeros(4, "float32"))

        def construct(self, x):
            before = self.total * 1
            self.total += Tensor(x, hybrid.float32)[0]
            return before

    net = Counter()
    assert [net(Tensor(np.ones((1, 4)))).tolist()[0] for _ in range(3)] == [0, 1, 2]
    assert net.trainable_params()[0].tolist() == [3] * 4


def test_item_assignment_in_a_cell(both_modes):
    class Clean(nn.Cell):
        def construct(self, x):
            y = x * 2
            y[y < 0] = 0
            y[0] = x[1]
            return y

    assert_array_equal(Clean()(Tensor(X)), [X[1], *np.maximum(2 * X[1:], 0)])


def test_assigning_to_a_part_changes_the_whole(both_modes):
    def edit(x):
        row, picked = x[1], x[[0, 1]]
        x[1, 0] = 7
        row[1] = 8
        x[0][1:][0] += 1
        picked[0] = 9
        return x * 1

    cell, expected = nn.SequentialCell(edit), X.copy()
    edit(expected)
    assert_array_equal(cell(Tensor(X.copy())), expected)


def test_a_copy_of_a_part_stands_alone():
    whole = Tensor(X.copy())
    for part in (copy.deepcopy(whole[0]), pickle.loads(pickle.dumps(whole[0])), whole[0].copy()):
        part[0] = 99
    assert_array_equal(whole, X)


def test_numpy_inputs_give_tensors(both_modes):
    assert_array_equal(nn.ReLU()(X).asnumpy(), np.maximum(X, 0))
    assert_array_equal(nn.Identity()(x=X).asnumpy(), X)


def test_the_context_decides_the_launches():
    class Chain(nn.Cell):
        def construct(self, x):
            return ops.Mul()(nn.ReLU()(x + 1), 2.0)

    net, launches = Chain(), []
    for settings in ({}, {"mode": context.GRAPH_MODE}, {"enable_graph_kernel": False}):
        context.set_context(**settings)
        with hybrid.profile() as seen:
            assert_allclose(net(Tensor(X)), 2 * np.maximum(X + 1, 0))
        launches.append(len(seen.launches))
    assert launches == [3, 1, 3] and "relu" in net.explain(Tensor(X))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_copy_has_graphs_of_its_own(duplicate):
    context.set_context(mode=context.GRAPH_MODE)
    net = Block()
    before = net(Tensor(X)).asnumpy()
    other = duplicate(net)
    other.shift = 3.0
    assert_allclose([other(Tensor(X)), net(Tensor(X))], [before + 2, before], rtol=1e-5, atol=1e-5)
    assert other.trainable_params()[0].name == "layers.0.weight"


@pytest.mark.parametrize(
    ("cell", "function"),
    [
        (nn.GELU(), ops.GeLU()),
        (nn.LeakyReLU(0.5), lambda x: ops.leaky_relu(x, 0.5)),
        (nn.LogSoftmax(0), ops.LogSoftmax(0)),
        (nn.Dense(1, 1, activation="Log_Softmax").activation, ops.log_softmax),
    ],
)
def test_activation_cells(cell, function):
    assert_array_equal(interpreted(cell, X), interpreted(function, X))


def test_layer_norm_and_dense_take_initial_values():
    net = nn.SequentialCell(nn.Dense(4, 5, Tensor(X), 0.5), nn.LayerNorm((5,), gamma_init=2))
    hidden = X[None] @ X.T + 0.5
    expected = 2 * (hidden - hidden.mean(-1, keepdims=True)) / hidden.std(-1, keepdims=True)
    assert_allclose(net(Tensor(X[None])), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weight_init": X}, r"has the shape \(5, 4\)"),
        ({"bias_init": "random"}, "no initialiser 'random'"),
        ({"activation": "step"}, "no activation 'step'"),
    ],
)
def test_bad_dense_settings(settings, message):
    with pytest.raises(hybrid.HybridError, match=message):
        nn.Dense(5, 4, **settings)
