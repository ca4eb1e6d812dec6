"""Whole programs on a GPU: the workloads, each frontend, built modules, models and fused graphs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hybrid
from benchmarks.tables.core import CORE
from benchmarks.tables.graphs import GRAPHS
from hybrid import CustomOp, DeviceError, Parameter, Tensor, context, nd, nn, ops, te
from hybrid.array.functions import kernel_for
from hybrid.compat import testing as tvm_testing
from hybrid.compat.modules import load_module
from hybrid.dispatch.kernel import forget_code
from tests.frontends.test_te_schedules import product_in_shared_tiles
from tests.support import graph_kernels as k
from tests.support.devices import calls_of, counted, on_gpu
from tests.support.graph_kernels import sample

X = sample(6, 10)
MODES = pytest.mark.parametrize("mode", [context.PYNATIVE_MODE, context.GRAPH_MODE], ids=["eager", "graph"])
pytestmark = [pytest.mark.usefixtures("gpu"), pytest.mark.emulated]


@pytest.mark.parametrize("name", CORE)
def test_workloads(name):
    work = CORE[name]
    inputs = work.inputs(small=True)
    result = hybrid.kernel(work.kernel)(*map(on_gpu, inputs))
    assert (result.device, result.dtype) == ("cuda:0", work.dtype)
    assert work.error(result.asnumpy(), inputs) < 1


def row_sums_by_compute(x):
    j = te.reduce_axis((0, x.shape[1]))
    return te.compute(x.shape[:1], lambda i: te.sum(x[i, j], axis=j))


def row_sums_by_builder(x):
    def body(inputs, outputs):
        ib = hybrid.ir_builder.create()
        source, totals = ib.buffer_ptr(inputs[0]), ib.buffer_ptr(outputs[0])
        with ib.for_range(0, x.shape[0]) as i, ib.for_range(0, x.shape[1]) as j:
            totals[i] += source[i * x.shape[1] + j]
        return ib.get()

    return te.extern(x.shape[:1], [x], body, dtype=x.dtype)


@pytest.mark.parametrize("function", [row_sums_by_compute, row_sums_by_builder])
def test_the_traced_kinds(function):
    kernel = hybrid.kernel(function)
    for x in (X, X[:5], X[:4].T):
        result = kernel(on_gpu(x))
        assert result.device == "cuda:0"
        assert_allclose(result, x.sum(1), rtol=1e-5)
    assert_allclose(kernel(X), X.sum(1), rtol=1e-5)


def vector_sum():
    n = te.var("n")
    a, b = te.placeholder((n,), name="a"), te.placeholder((n,), name="b")
    c = te.compute((n,), lambda i: a[i] + b[i], name="c")
    s = te.create_schedule(c.op)
    for axis, tag in zip(s[c].split(c.op.axis[0], 32), ("blockIdx.x", "threadIdx.x"), strict=True):
        s[c].bind(axis, te.thread_axis(tag))
    return s, [a, b, c]


def test_a_built_module(tmp_path):
    module, device = hybrid.build(*vector_sum(), "cuda", "llvm", name="add"), nd.cuda(0)
    module.export_library(tmp_path / "add.so")
    for function, n in ((module, 70), (module, 0), (load_module(tmp_path / "add.so"), 5)):
        a, c = nd.array(sample(n), device), nd.empty((n,), "float32", device)
        function(a, a, c)
        assert c.device == device
        assert_array_equal(c.numpy(), sample(n) * 2)
    module(a, c, c)
    device.sync()
    assert_array_equal(c.copyto(nd.cpu()).numpy(), sample(5) * 3)
    assert module.time_evaluator("add", device, number=2)(a, a, c).mean > 0
    assert_array_equal(hybrid.testing.mod_launch(module, [X[0], X[1], X[2]]), X[0] + X[1])
    (code,) = module.imported_modules
    assert code.type_key == "cuda" and "def add" in code.get_source()
    with pytest.raises(DeviceError, match="runs on cuda:0, but `b` is on the CPU"):
        module(a, nd.array(sample(5)), c)
    with pytest.raises(DeviceError, match="runs on the CPU, but `a` is on cuda:0"):
        hybrid.build(*vector_sum())(a, a, c)


def test_a_schedule_with_shared_tiles():
    left, right, out = sample(19, 11), sample(11, 17), nd.empty((19, 17), "float32", nd.gpu())
    hybrid.build(*product_in_shared_tiles(19, 11, 17), "cuda")(nd.array(left, nd.gpu()), on_gpu(right), out)
    assert_allclose(out.numpy(), left @ right, rtol=1e-4, atol=1e-5)


def test_nd_arrays_share_with_tensors():
    array = nd.array(X, nd.cuda())
    Tensor(array)[0] = 7.0
    nd.from_dlpack(array.to_dlpack())[1] = 8.0
    assert_array_equal(k.bump(array).numpy()[:3], [[8.0] * 10, [9.0] * 10, X[2] + 1])


def test_tvm_marks_follow_the_device():
    assert tvm_testing.requires_gpu() == [] and ("cuda", nd.cuda()) in tvm_testing.enabled_targets()


class Net(nn.Cell):
    def __init__(self):
        super().__init__()
        self.weight, self.calls = Parameter(sample(10, 4)), Parameter(np.zeros((), "int32"))
        self.shift = np.arange(8, dtype="float32")[::2]

    def construct(self, x):
        ops.assign_add(self.calls, 1)
        return k.softmax(ops.relu(x @ self.weight) + self.shift)[[2, 0]].reshape(-1)


@MODES
def test_the_target_runs_a_model_there_and_keeps_it_there(mode, gpu, monkeypatch):
    kernel_for.cache_clear()  # after other tests' shapes, a kernel may have run-time sizes, and checks of them
    forget_code(k.softmax)
    net, expected = Net(), Net()(Tensor(X)).asnumpy()
    context.set_context(device_target="GPU", mode=mode)
    x = Tensor(X)
    net(x)
    downloads = calls_of(monkeypatch, gpu, "download")
    with hybrid.profile() as seen:
        result = net(x)
    assert not downloads
    assert {launch.device for launch in seen.launches} == {"cuda"} and seen.compiles == 0
    assert {each.device for each in (result, *net.get_parameters())} == {"cuda:0"} and net.calls.item() == 2
    assert_allclose(result, expected, rtol=1e-5)
    net.weight.set_data(0.0)
    assert_allclose(net(x)[:4], k.softmax(net.shift[None])[0], rtol=1e-5)
    context.set_context(device_target="CPU")
    assert net.to("cpu")(Tensor(X)).device == "cpu"


@MODES
def test_tensors_that_were_moved_by_hand(mode):
    class Picks(nn.Cell):
        def construct(self, x):
            y = x * Tensor(2.0)
            y[0] = [float(n) for n in range(10)]
            return y[[0, 3]]

    context.set_context(mode=mode)
    assert_array_equal(Picks()(on_gpu(X)).to("cpu"), [np.arange(10), X[3] * 2])


def test_gradients_stay_there():
    def loss(x, w):
        return (k.softmax(x @ w) * x[:, :4]).sum()

    gradient, w = hybrid.grad(loss, argnums=(0, 1)), sample(10, 4)
    with hybrid.profile() as seen:
        found = gradient(on_gpu(X), on_gpu(w))
    assert {launch.device for launch in seen.launches} == {"cuda"} and {each.device for each in found} == {"cuda:0"}
    for pair in zip(found, gradient(Tensor(X), Tensor(w)), strict=True):
        assert_allclose(*pair, rtol=1e-4, atol=1e-6)


FUSED = {
    "chain": (GRAPHS["chain_of_8"].kernel, [(40, 64)] * 2, 1),
    "diamond with two results": (lambda x: ((t := k.smooth(x)) * t + ops.tanh(t), t), [(40, 64)], 1),
    "into a row sum": (lambda x: k.smooth(x).sum(1), [(40, 64)], 1),
    "softmax by ops": (lambda x: (e := ops.exp(x - x.max(-1, keep_dims=True))) / e.sum(-1, True), [(40, 64)], 1),
    "layernorm": (GRAPHS["residual_layernorm"].kernel, [(40, 64), (40, 64), (64,), (64,)], 1),
    "product and epilogue": (lambda x, w, b: ops.relu(x @ w + b), [(20, 9), (9, 17), (17,)], 1),
    "transpose": (lambda x: k.transpose(x * 2.0) + 1.0, [(40, 64)], 1),
}


@pytest.mark.parametrize("name", FUSED)
def test_fusion_leaves_few_launches(name, monkeypatch):
    function, shapes, launches = FUSED[name]
    arrays = [sample(*shape) for shape in shapes]
    with counted(monkeypatch) as seen:
        found, _ = k.launches(hybrid.jit(function), *map(on_gpu, arrays))
    assert ([launch.device for launch in seen.launches], seen.kernels) == (["cuda"], launches)
    for pair in zip(found, k.launches(function, *map(Tensor, arrays))[0], strict=True):
        assert_allclose(*pair, rtol=1e-4, atol=1e-5)


def test_the_graph_kernel_setting_decides_the_launches(monkeypatch):
    class Chain(nn.Cell):
        def construct(self, x):
            return ops.sqrt(ops.abs(x * x - x))

    for fuses, launches in ((False, 4), (True, 1)):
        context.set_context(device_target="GPU", mode=context.GRAPH_MODE, enable_graph_kernel=fuses)
        with counted(monkeypatch) as seen:
            result = Chain()(Tensor(X))
        assert seen.kernels == launches
        assert_allclose(result, np.sqrt(abs(X * X - X)), rtol=1e-5)


@pytest.mark.parametrize("wrap", [lambda function: function, hybrid.jit], ids=["eager", "graph"])
def test_a_pyfunc_gets_numpy_arrays_and_its_results_go_back(wrap):
    def sort_and_clear(x):
        ordered = np.sort(x)
        x[0] = 0
        return ordered

    op = ops.Custom(sort_and_clear, lambda shape: shape, lambda dtype: dtype, "pyfunc")
    result = wrap(lambda x: op(x) + 1.0)(x := on_gpu(X))
    assert result.device == "cuda:0" and not x.asnumpy()[0].any()
    assert_array_equal(result, np.sort(X) + 1)


@pytest.mark.parametrize("wrap", [lambda function: function, hybrid.jit], ids=["eager", "graph"])
def test_a_custom_op_takes_the_function_for_its_device(wrap):
    def on_the_gpu(inputs, params, outputs):
        k.scaled(inputs[0], 3.0 * (inputs[0].device == outputs[0].device == "cuda:0"), out=outputs[0])

    op = CustomOp("triple").add_inputs(1).add_outputs(1).set_compute(lambda inputs, *_: inputs[0] * 2)
    with pytest.raises(DeviceError, match="no compute function for cuda"):
        wrap(lambda x: op(x))(on_gpu(X))
    op.set_compute("cuda", on_the_gpu)
    assert_array_equal(wrap(lambda x: op(x))(on_gpu(X)), X * 3)
    assert_array_equal(wrap(lambda x: op(x))(Tensor(X)), X * 2)
    by_kernel = CustomOp("bump").add_inputs(1).add_outputs(1).set_compute(k.bump)
    assert wrap(lambda x: by_kernel(x))(on_gpu(X)).device == "cuda:0"
    context.set_context(device_target="GPU")
    assert_array_equal(wrap(lambda x: op(x))(Tensor(X)), X * 3)
    assert_array_equal(wrap(lambda x: op(x))(X), X * 2)
