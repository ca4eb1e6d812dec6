"""Calls on a GPU: where they run, what they give back, and what they refuse."""

import copy
import gc
import pickle
import threading

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hybrid
from hybrid import CompileError, DeviceError, Tensor, context, output_tensor
from hybrid.dispatch.kernel import bind
from hybrid.dispatch.placement import place
from hybrid.runtime.cuda import device as devices
from hybrid.runtime.cuda.executable import DeviceExecutable
from tests.support import graph_kernels as k
from tests.support.devices import calls_of, on_gpu, view_of
from tests.support.graph_kernels import sample

X = sample(6, 10)
pytestmark = [pytest.mark.usefixtures("gpu"), pytest.mark.emulated]


def assert_on_gpu(tensor, expected):
    assert type(tensor) is Tensor and tensor.device == "cuda:0"
    assert_allclose(tensor.asnumpy(), expected, rtol=1e-6, strict=True)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "float16", ml_dtypes.bfloat16, "float64"])
@pytest.mark.parametrize("shape", [(), (0, 3), (3, 5)])
def test_a_tensor_goes_there_and_back(dtype, shape):
    values = abs(np.asarray(sample(*shape)) * 9).astype(dtype)
    host = Tensor(np.asarray(values))
    there = host.to("cuda")
    assert (host.device, there.device, there.shape, there.dtype) == ("cpu", "cuda:0", shape, dtype)
    assert there.to("GPU") is there and there.to("cpu").device == "cpu"
    for each in (there, there.to("cpu"), pickle.loads(pickle.dumps(there)), copy.deepcopy(there)):
        assert each.asnumpy().tobytes() == values.tobytes()


def test_a_tensor_says_where_it_is():
    assert repr(Tensor([1, 2]).to(hybrid.nd.cuda(0))) == "Tensor([1, 2], dtype=int64, device=cuda:0)"
    assert_on_gpu(Tensor(on_gpu(X), "float64"), X.astype("float64"))
    with pytest.raises(DeviceError, match="'tpu' is not a device"):
        Tensor(X).to("tpu")
    with pytest.raises(DeviceError):
        Tensor(X).to("cuda:99")


def test_a_call_runs_where_its_arguments_are():
    with hybrid.profile() as seen:
        assert_on_gpu(k.scaled(on_gpu(X), 2.5), X * 2.5)
        assert_array_equal(k.scaled(X, 2.5), X * 2.5)
    assert [(launch.name, launch.device) for launch in seen.launches] == [("scaled", "cuda"), ("scaled", "cpu")]


@pytest.mark.parametrize(
    "number", [3, -(2**40), 0.1, np.float32(0.1), np.float16(0.5), np.uint64(2**63 + 5), np.int8(-3)]
)
def test_numbers_are_passed_on_each_call(number):
    x = X.astype("float64")
    for factor in (number, type(number)(2)):
        assert_on_gpu(k.scaled(on_gpu(x), factor), k.scaled.interpret(x, factor))


def test_a_number_may_steer_the_launches():
    @hybrid.kernel
    def relax(x, steps):
        assert steps < 5, "too many steps"
        for _ in range(steps):
            for i in range(x.shape[0]):
                x[i] = x[i] * 2 + 1

    for steps in (0, 3, 1, 3):
        relax(x := on_gpu(np.zeros(70, "int32")), steps)
        assert_on_gpu(x, np.full(70, 2**steps - 1, "int32"))
    for _ in range(2):
        with pytest.raises(AssertionError, match="too many steps"):
            relax(x, 5)


def test_many_shapes_share_their_code():
    kernel = hybrid.kernel(k.bump)
    with hybrid.profile() as seen:
        for rows in (3, 4, 5, 6, 7, 9, 0):
            assert_on_gpu(kernel(on_gpu(x := sample(rows, rows + 1))), x + 1)
    assert seen.compiles <= 4


@pytest.mark.parametrize("view", [X.T, X[::-1, 1::3], X[2], np.broadcast_to(X[0], (3, 10))], ids=range(4))
def test_strided_arguments_are_not_copied(view, gpu, monkeypatch):
    x = on_gpu(view)
    with hybrid.profile() as seen:
        result = k.bump(x)
    assert [launch.name for launch in seen.launches] == ["bump"]
    assert_on_gpu(result, view + 1)
    assert_on_gpu(x, view)


def test_wide_accesses_are_used_only_on_aligned_arrays(monkeypatch):
    whole, kernel = on_gpu(values := sample(4101)), hybrid.kernel(k.bump)
    assert_on_gpu(kernel(view_of(whole, np.s_[4:4100])), values[4:4100] + 1)
    executable = (
        (call := bind(kernel, [view_of(whole, np.s_[:4096])])).operation.launcher(place(call.leaves)[0]).executable
    )
    assert isinstance(executable, DeviceExecutable) and executable.build.module.aligned
    assert "_general" not in vars(executable)
    assert_on_gpu(kernel(view_of(whole, np.s_[1:4097])), values[1:4097] + 1)
    assert "_general" in vars(executable)


def test_writing_in_place():
    target = on_gpu(np.zeros((6, 20), "float32"))
    k.add_into(view_of(target, np.s_[:, ::2]), on_gpu(X))
    k.add_into(view_of(target, np.s_[:, 1::2]), view_of(target, np.s_[:, ::2]))  # they interleave, but share no cell
    assert_on_gpu(target, X.repeat(2, 1))
    for other in (np.s_[:, ::2], np.s_[:, 3:13]):
        with pytest.raises(CompileError, match="writes `target`, which shares memory with `x`"):
            k.add_into(view_of(target, np.s_[:, ::2]), view_of(target, other))
    with pytest.raises(CompileError, match="elements overlap one another"):
        k.add_into(on_gpu(np.broadcast_to(X[0], (6, 10))), on_gpu(X))


def test_out():
    out, wide, square = on_gpu(X * 0), on_gpu(np.zeros((6, 20), "float32")), on_gpu(X[:, :6].copy())
    assert k.bump(on_gpu(X), out=out) is out
    assert_on_gpu(out, X + 1)
    k.bump(on_gpu(X), out=view_of(wide, np.s_[::-1, ::2]))
    assert_on_gpu(wide, np.stack([X[::-1] + 1, 0 * X], 2).reshape(6, 20))
    k.transpose(square, out=square)
    assert_on_gpu(square, X[:, :6].T)
    with pytest.raises(hybrid.ShapeError, match="`out` is float32"):
        k.bump(on_gpu(X), out=square)


@pytest.mark.parametrize(
    "call",
    [
        lambda: k.add_into(on_gpu(X), X),
        lambda: k.add_into(Tensor(X.copy()), on_gpu(X)),
        lambda: on_gpu(X) + Tensor(X),
        lambda: k.bump(on_gpu(X), out=X.copy()),
        lambda: k.bump(X, out=on_gpu(X)),
        lambda: k.add_into(np.array(1.0), on_gpu(np.array(1.0))),
        lambda: hybrid.jit(lambda a, b: a + b)(on_gpu(X), Tensor(X)),
    ],
)
def test_arguments_on_different_devices_are_refused(call):
    with pytest.raises(DeviceError, match=r"(?s)(CPU.*cuda:0|cuda:0.*CPU)"):
        call()


@pytest.mark.emulated(False)
def test_two_gpus():
    if reason := devices.absence(1):
        pytest.skip(reason)
    result = k.bump(on_gpu(X).to("cuda:1"))
    assert result.device == "cuda:1"
    assert_array_equal(result, X + 1)
    with pytest.raises(DeviceError, match="on cuda:0, but the call's other arguments are on cuda:1"):
        on_gpu(X) + result


def test_a_bad_index_is_an_index_error():
    table, rows, bad = on_gpu(X), on_gpu(np.array([5, -1, 0], "int32")), on_gpu(np.array([0, 6, 1], "int32"))
    with pytest.raises(IndexError, match=r"(?s)index 6 .*`table`.*core\.py"):
        k.gather(table, bad)
    assert_on_gpu(k.gather(table, rows), X[[5, -1, 0]])


def test_other_faults_keep_their_classes():
    @hybrid.kernel
    def quotients(x, y):
        z = output_tensor(x.shape, x.dtype)
        for i in range(x.shape[0]):
            assert x[i] >= 0, "negative"
            z[i] = x[i] // y[i]
        return z

    for x, y, error in ([4, 5], [2, 0], ZeroDivisionError), ([4, -5], [2, 1], AssertionError):
        with pytest.raises(error):
            quotients(on_gpu(np.array(x)), on_gpu(np.array(y)))


def test_all_memory_goes_back(gpu, monkeypatch):
    x, bad = on_gpu(X), on_gpu(np.array([9], "int32"))
    gc.collect()
    calls = calls_of(monkeypatch, gpu, "allocate", "free")
    k.sum_and_difference(k.softmax(x))
    with pytest.raises(IndexError):
        k.gather(x, bad)
    assert calls.count("allocate") == calls.count("free") >= 5


def test_threads_may_call_at_once():
    results = {}

    def work(number):
        results[number] = [k.scaled(on_gpu(X), float(number)).asnumpy() for _ in range(3)]

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    for number in range(4):
        assert_array_equal(results[number], [X * number] * 3)


def test_interpreting_copies_to_the_host_and_back():
    target = on_gpu(X)
    assert_on_gpu(k.add_into.interpret(target, on_gpu(X)), X * 2)
    assert_on_gpu(target, X * 2)


def test_the_target_moves_tensors_and_leaves_numpy_alone():
    context.set_context(device_target="GPU")
    x, out = Tensor(X), Tensor(X * 0)
    assert_on_gpu(x + X, X * 2)
    k.bump(x, out=out)
    assert_on_gpu(out, X + 1)
    assert x.device == "cuda:0" and type(k.bump(X)) is np.ndarray
    with pytest.raises(DeviceError, match="writes `target`, which is on the CPU"):
        k.add_into(X.copy(), x)


def test_compiling_and_explaining_need_no_gpu(monkeypatch):
    monkeypatch.setattr(devices, "find", None)
    x = np.empty((4096, 1024), "float32")
    compiled, report = k.softmax.compile(x, target="cuda"), k.softmax.explain(x, target="cuda")
    assert "block(" in compiled.ir.replace("[1]", "") and "def softmax" in compiled.source
    assert "threads a block" in report and "the call does not wait" in report
    assert k.bump.compile(x.T, target="cuda").ir != k.bump.compile(x.T.copy(), target="cuda").ir
    with pytest.raises(DeviceError, match="no PTX"):
        _ = k.bump.compile(X, target="cpu").ptx


class Lent:
    """Another library's array, which knows DLPack."""

    def __init__(self, tensor):
        self.tensor, self.streams = tensor, []
        self.shape, self.dtype, self.__dlpack_device__ = tensor.shape, tensor.dtype, tensor.__dlpack_device__

    def __dlpack__(self, **options):
        self.streams.append(options.get("stream"))
        return self.tensor.__dlpack__(**options)

    @staticmethod
    def from_dlpack(source):
        return Lent(Tensor.from_dlpack(source))


class Described:
    """One that has only the array interface."""

    def __init__(self, tensor, **changes):
        self.tensor, self.__cuda_array_interface__ = tensor, tensor.__cuda_array_interface__ | changes


@pytest.mark.parametrize("dtype", ["float32", ml_dtypes.bfloat16])
def test_dlpack_arrays_are_borrowed_and_given_back_in_kind(dtype, gpu, monkeypatch):
    x = Lent(on_gpu(values := X.astype(dtype)[:, ::2]))
    calls = calls_of(monkeypatch, gpu, "copy", "upload", "download", "synchronize")
    result = k.bump(x)
    assert set(calls) == {"synchronize"}  # before the lender may reuse the memory
    assert type(result) is Lent and x.streams == [1]
    assert_array_equal(result.tensor.asnumpy(), k.bump(values))
    k.add_into(x, result)
    assert_array_equal(x.tensor.asnumpy(), k.add_into(values.copy(), k.bump(values)))


def test_graphs_and_operators_give_back_the_same_kind():
    op, rows = hybrid.CustomOp("bump").add_inputs(1).add_outputs(1).set_compute(k.bump), Lent(on_gpu(np.arange(6)))
    for function in (hybrid.jit(lambda x: x * 1.0 + 1.0), op, lambda x: hybrid.library.gather(k.bump(x), rows)):
        assert_on_gpu(function(Lent(on_gpu(X))).tensor, X + 1)


def test_the_array_interface():
    x = on_gpu(X.T)
    k.add_into(Described(x), Described(on_gpu(X.T.copy())))
    assert_on_gpu(k.bump(Described(x)), X.T * 2 + 1)
    assert Tensor(Described(x)).storage().address == x.storage().address
    assert not hasattr(Tensor(X), "__cuda_array_interface__")
    with pytest.raises(CompileError, match="read-only"):
        k.add_into(Described(x, data=(x.storage().address, True)), on_gpu(X.T))
    with pytest.raises(hybrid.ShapeError, match="not aligned"):
        k.bump(Described(x, data=(x.storage().address + 1, False)))
    with pytest.raises(DeviceError, match="no GPU holds the address"):
        k.bump(Described(x, data=(X.ctypes.data, False)))


def test_exporting_to_the_host_takes_a_copy():
    assert_array_equal(np.from_dlpack(on_gpu(X), device="cpu"), X)
    with pytest.raises(BufferError):
        np.from_dlpack(on_gpu(X), device="cpu", copy=False)


def test_cpu_users_never_load_cuda_and_the_gpu_is_never_faked(run_python):
    program = """
        import sys, hybrid, numpy as np
        hybrid.ops.relu(hybrid.Tensor(np.ones(3, "float32")))
        for_a_gpu = "cuda.bindings", "cuda.core", "hybrid.codegen.cuda", "hybrid.planning.gpu"
        print([name for name in sys.modules if name.startswith(for_a_gpu)])
        try:
            hybrid.context.set_context(device_target="GPU")
        except hybrid.DeviceError as error:
            print(bool(error.remedy), hybrid.context.get_context("device_target"), hybrid.nd.cuda().exist)
    """
    assert run_python(program, NUMBA_ENABLE_CUDASIM="0", CUDA_VISIBLE_DEVICES="") == "[]\nTrue CPU False"
