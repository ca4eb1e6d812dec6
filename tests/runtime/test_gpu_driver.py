"""The code that only a real GPU runs, on the emulator. It shows what is asked, not that a GPU agrees."""

import ctypes
import os

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hybrid
from hybrid import DeviceError, Tensor, output_tensor
from hybrid.runtime.cuda import device as devices
from hybrid.runtime.cuda import toolchain
from hybrid.tracing.jit.jit import Jit
from tests.support import graph_kernels as k
from tests.support.graph_kernels import sample

pytest.importorskip("cuda.bindings.driver")

from tests.support.emulator.device import Pose, call, recorded, start
from tests.support.emulator.libraries import FakeCuPy, FakeTorch, cells_at, side_stream

pytestmark = pytest.mark.usefixtures("emulator")
X = sample(3, 5)


@pytest.fixture(params=[FakeTorch, FakeCuPy])
def library(request, monkeypatch):
    return request.param(monkeypatch)


def launch_streams(calls):
    return [stream for name, stream in calls if name.startswith("cuLaunchKernel")]


def waits_and_allocations(calls):
    return [name for name, _ in calls if "Synchronize" in name or "Event" in name or "Alloc" in name]


def test_what_the_device_says_of_itself():
    device = hybrid.nd.cuda(0)
    assert (device.device_name, device.compute_version, device.multi_processor_count) == ("the emulator", "9.0", 132)
    assert "CUDA_ERROR_INVALID_DEVICE" in devices.absence(1)


@pytest.mark.parametrize(
    ("emulator", "message"),
    [
        (Pose((7, 0)), r"7\.0, and hybrid needs 7\.5"),
        (Pose(version=11080), r"CUDA 11\.8, and hybrid needs 12\.0"),
        (Pose(has_pools=False), "no stream-ordered memory pools"),
    ],
    indirect=["emulator"],
)
def test_a_gpu_that_cannot_run_our_code_is_refused(message):
    with pytest.raises(DeviceError, match=f"(?s){message}"):
        Tensor(X).to("cuda")


def test_every_kind_of_parameter_arrives():
    @hybrid.kernel
    def mixed(x, small, count, wide):
        y = output_tensor(x.shape, "float64")
        for i, j in hybrid.grid(x.shape):
            y[i, j] = hybrid.float64(x[i, j] * small) + count + wide
        return y

    numbers = np.float32(2), -(2**40), np.float64(0.1)
    assert_array_equal(mixed(Tensor(X).to("cuda"), *numbers), mixed.interpret(X, *numbers))


def test_a_proved_kernel_is_one_allocation_and_one_launch():
    x = Tensor(X).to("cuda")
    k.bump(x)
    with recorded() as calls:
        result = k.bump(x)
    assert [name for name, _ in calls if "Ctx" not in name] == ["cuMemAllocFromPoolAsync", "cuLaunchKernelEx"]
    assert_array_equal(result, X + 1)
    assert_array_equal(hybrid.Parameter(result), X + 1)


def test_faults_and_errors():
    x, bad = Tensor(X).to("cuda"), Tensor([7]).to("cuda")
    with recorded() as calls, pytest.raises(IndexError, match="index 7"):
        k.gather(x, bad)
    assert [name for name, _ in calls if "Synchronize" in name] == ["cuStreamSynchronize"]
    with pytest.raises(DeviceError, match=r"(?s)OUT_OF_MEMORY from cuMemAllocFromPoolAsync.*Let go"):
        hybrid.nd.empty((1 << 33,), "float32", hybrid.nd.cuda())


def test_a_profile_is_timed_by_events():
    with hybrid.profile() as seen:
        k.bump(Tensor(X).to("cuda"))
    assert [(launch.device, launch.seconds) for launch in seen.launches] == [("cuda", 0.001)]


@pytest.mark.parametrize("on_side", [False, True])
def test_work_goes_to_the_callers_stream_and_nothing_waits(library, on_side):
    library.stream = stream = side_stream() if on_side else 0
    x = library.array(X)
    with recorded() as calls:
        result = k.add_into(x, k.bump(x))
    assert result is x and launch_streams(calls) == [stream or 1] * 2
    assert not waits_and_allocations(calls)
    assert_array_equal(library.read(result), X + (X + 1))


def test_a_graph_stays_on_the_callers_stream(library):
    library.stream = side = side_stream()
    x = library.array(X)
    with recorded() as calls:
        result = Jit(lambda x: k.bump(k.bump(x)), fuse=lambda: False)(x)
    assert type(result) is type(x) and launch_streams(calls) == [side] * 2
    assert not waits_and_allocations(calls)
    assert_array_equal(library.read(result), X + 1 + 1)


def test_streams_wait_for_each_other_where_arrays_mix(library):
    library.stream = side = side_stream()
    with recorded() as calls:
        ours = k.bump(Tensor(X).to("cuda"))
        k.add_into(ours, library.array(X))
    assert launch_streams(calls) == [1, side]
    assert_array_equal(ours, X + 1 + X)


def test_a_dlpack_consumer_waits_for_our_work():
    tensor = k.bump(Tensor(X).to("cuda"))
    capsule = tensor.__dlpack__(stream=(side := side_stream()))
    call("cuStreamSynchronize", side)
    assert_array_equal(cells_at(tensor.storage().address, X.shape, X.dtype), X + 1)


@pytest.mark.parametrize("named", ["its own", "another", "none"])
def test_memory_outlasts_a_dlpack_consumers_work(named):
    tensor, seen, side = Tensor(X).to("cuda"), np.zeros_like(X), side_stream()
    address = tensor.storage().address
    capsule = tensor.__dlpack__(stream={"its own": side, "another": side_stream(), "none": -1}[named])
    call("cuMemcpyDtoHAsync", seen.ctypes.data, address, X.nbytes, side)
    del tensor, capsule
    call("cuStreamSynchronize", 0)
    call("cuStreamSynchronize", side)
    assert_array_equal(seen, X)
    assert not start().emulator_is_live(ctypes.c_uint64(address))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_to_spawn():
    x = Tensor(X).to("cuda")
    if (child := os.fork()) == 0:
        try:
            x.asnumpy()
        except DeviceError as error:
            os._exit(7 if "spawn" in error.remedy else 1)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    assert_array_equal(x, X)


def test_binaries_are_cached_by_content_and_capability(monkeypatch, tmp_path):
    made = []
    monkeypatch.setenv("HYBRID_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(toolchain, "assemble", lambda kernel, capability: made.append(capability) or len(made))
    first, second = (each.compile(X, target="cuda")._build.module.kernels[0] for each in (k.bump, k.smooth))
    asked = [(first, (9, 0)), (first, (8, 0)), (second, (9, 0))] * 2
    assert [toolchain.binary(*pair) for pair in asked] == [1, 2, 3] * 2
