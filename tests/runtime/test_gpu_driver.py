"""The code that only a real GPU runs, against a fake of its driver. It shows what is asked, not that a GPU agrees."""

import functools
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

bindings = pytest.importorskip("cuda.bindings.driver")

from hybrid.runtime.cuda import driver_api as real_device  # noqa: E402
from tests.support.fake_driver import FakeCuPy, FakeDriver, FakeTorch  # noqa: E402

X, SIDE = sample(3, 5), 0x5000


@pytest.fixture
def driver(monkeypatch):
    try:
        bindings.cuInit(0)
    except RuntimeError:
        fake = FakeDriver()
    else:
        pytest.skip("a real driver would be given the fake's handles")
    monkeypatch.setenv("NUMBA_ENABLE_CUDASIM", "0")
    monkeypatch.setattr(real_device, "cu", fake)
    monkeypatch.setattr(real_device, "binary", fake.binary)
    monkeypatch.setattr(devices, "_opened", functools.cache(devices._opened.__wrapped__))
    yield fake
    assert not fake.contexts and not fake.events
    if not devices.absence():
        devices.find().free = lambda *_: None  # for garbage that is collected once this driver has gone


@pytest.fixture(params=[FakeTorch, FakeCuPy])
def library(request, driver, monkeypatch):
    return request.param(driver, monkeypatch)


def test_what_the_device_says_of_itself(driver):
    device = hybrid.nd.cuda(0)
    assert (device.device_name, device.compute_version, device.multi_processor_count) == ("a fake", "9.0", 108)
    assert "CUDA_ERROR_INVALID_DEVICE" in devices.absence(1)


@pytest.mark.parametrize(
    ("setting", "value", "message"),
    [
        ("capability", (7, 5), r"capability 7\.5.*8\.0 or later"),
        ("version", 12080, r"CUDA 12\.8.*580 or later"),
        ("has_pools", 0, "no stream-ordered memory pools"),
    ],
)
def test_a_gpu_that_cannot_run_our_code_is_refused(driver, setting, value, message):
    setattr(driver, setting, value)
    with pytest.raises(DeviceError, match=f"(?s){message}"):
        Tensor(X).to("cuda")


def test_every_kind_of_parameter_arrives(driver):
    @hybrid.kernel
    def mixed(x, small, count, wide):
        y = output_tensor(x.shape, "float64")
        for i, j in hybrid.grid(x.shape):
            y[i, j] = hybrid.float64(x[i, j] * small) + count + wide
        return y

    numbers = np.float32(2), -(2**40), np.float64(0.1)
    assert_array_equal(mixed(Tensor(X).to("cuda"), *numbers), mixed.interpret(X, *numbers))


def test_a_proved_kernel_is_one_allocation_and_one_launch(driver):
    x = Tensor(X).to("cuda")
    k.bump(x)
    driver.calls.clear()
    result = k.bump(x)
    assert [name for name in driver.calls if "Ctx" not in name] == ["cuMemAllocFromPoolAsync", "cuLaunchKernel"]
    assert_array_equal(result, X + 1)
    assert_array_equal(hybrid.Parameter(result), X + 1)


def test_faults_and_errors(driver):
    with pytest.raises(IndexError, match="index 7"):
        k.gather(Tensor(X).to("cuda"), Tensor([7]).to("cuda"))
    with pytest.raises(DeviceError, match=r"(?s)OUT_OF_MEMORY from cuMemAllocFromPoolAsync.*Let go"):
        hybrid.nd.empty((1 << 30,), "float32", hybrid.nd.cuda())


def test_a_profile_is_timed_by_events(driver):
    with hybrid.profile() as seen:
        k.bump(Tensor(X).to("cuda"))
    assert [(launch.device, launch.seconds) for launch in seen.launches] == [("cuda", 0.002)]


@pytest.mark.parametrize("stream", [0, SIDE])
def test_work_goes_to_the_callers_stream_and_nothing_waits(library, driver, stream):
    library.stream = stream
    x = library.array(X)
    result = k.add_into(x, k.bump(x))
    assert result is x and driver.launch_streams == [stream or 1] * 2
    assert not [name for name in driver.calls if "Synchronize" in name or "Event" in name or "Alloc" in name]
    assert_array_equal(library.read(result), X + (X + 1))


def test_a_graph_stays_on_the_callers_stream(library, driver):
    library.stream = SIDE
    x = library.array(X)
    result = Jit(lambda x: k.bump(k.bump(x)), fuse=lambda: False)(x)
    assert type(result) is type(x) and driver.launch_streams == [SIDE] * 2
    assert not [name for name in driver.calls if "Synchronize" in name or "Event" in name or "Alloc" in name]
    assert_array_equal(library.read(result), X + 1 + 1)


def test_streams_wait_for_each_other_where_arrays_mix(library, driver):
    library.stream = SIDE
    ours = k.bump(Tensor(X).to("cuda"))
    k.add_into(ours, library.array(X))
    assert driver.launch_streams == [1, SIDE]
    assert_array_equal(ours, X + 1 + X)


def test_a_dlpack_consumer_waits_for_our_work(driver):
    tensor = k.bump(Tensor(X).to("cuda"))
    tensor.__dlpack__(stream=SIDE)
    driver.drain(SIDE)
    assert_array_equal(driver.memory.blocks[tensor.storage().address].view("float32"), (X + 1).ravel())


@pytest.mark.parametrize("named", [SIDE, SIDE + 1, -1])
def test_memory_outlasts_a_dlpack_consumers_work(driver, named):
    tensor, seen = Tensor(X).to("cuda"), []
    cells = driver.memory.blocks[tensor.storage().address].view("float32")
    capsule = tensor.__dlpack__(stream=named)
    driver.give(SIDE, lambda: seen.extend(cells))
    del tensor, capsule
    driver.drain(1)
    driver.drain(SIDE)
    assert_array_equal(seen, X.ravel())
    assert not driver.memory.blocks


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_to_spawn(driver):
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
