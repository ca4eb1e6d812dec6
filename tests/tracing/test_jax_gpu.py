"""`to_jax` on the emulator. JAX lowers each call by its rule for CUDA, and XLA's CPU runtime calls the handler.

So the handler meets real call frames. XLA's GPU runtime, which needs a GPU, takes no part: see tests/hardware.
"""

import ctypes
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hybrid
from tests.support import framework_kernels as kernels
from tests.support.graph_kernels import sample

jax = pytest.importorskip("jax")
pytest.importorskip("cuda.bindings.driver")

from cuda.pathfinder import find_nvidia_header_directory  # noqa: E402

from hybrid.tracing.jax import operator, xla  # noqa: E402
from tests.support.emulator import compiler  # noqa: E402
from tests.support.emulator.device import recorded  # noqa: E402
from tests.support.emulator.libraries import side_stream  # noqa: E402

jnp = jax.numpy
pytestmark = pytest.mark.usefixtures("emulator")


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    path = tmp_path_factory.mktemp("xla") / "adapter.so"
    headers = ["-I", jax.ffi.include_dir(), "-I", find_nvidia_header_directory("cudart")]
    subprocess.run(
        ["cc", "-shared", "-fPIC", *headers, compiler.HERE / "xla.c", compiler.library(), "-o", path], check=True
    )
    return path


@pytest.fixture
def one_gpu(monkeypatch):
    """JAX has one, and the tests get the platforms that handlers are registered for."""
    registered, devices = [], jax.local_devices
    gpus = [SimpleNamespace(local_hardware_id=0)]
    monkeypatch.setattr(jax, "local_devices", lambda backend: gpus if backend == "cuda" else devices(backend=backend))
    monkeypatch.setattr(xla, "_register", registered.append)
    return registered


@pytest.fixture
def runtime(one_gpu, adapter, monkeypatch):
    """What `jax.jit` compiles from now on runs on the emulator, on a stream of its own."""
    library, stream = ctypes.CDLL(adapter), side_stream()
    ctypes.c_void_p.in_dll(library, "handler").value = xla.handler().address
    ctypes.c_void_p.in_dll(library, "stream").value = stream
    monkeypatch.setattr(xla, "_TARGET", f"emulated_{stream}")
    jax.ffi.register_ffi_target(xla._TARGET, jax.ffi.pycapsule(library.on_emulator), platform="cpu")
    rules = jax._src.interpreters.mlir._platform_specific_lowerings
    monkeypatch.setitem(rules["cpu"], operator._primitive, rules["cuda"][operator._primitive])

    def run(function, *args):
        compiled = jax.jit(lambda *given: function(*given)).lower(*args).compile()
        with recorded() as run.calls:
            results = jax.block_until_ready(compiled(*args))
        assert {each for name, each in run.calls if name == "cuLaunchKernelEx"} == {stream}
        assert not [name for name, _ in run.calls if "Pool" in name or "Event" in name or "CtxSync" in name]
        run.last_result_bytes = ctypes.c_size_t.in_dll(library, "last_result_bytes").value
        return results

    return run


def test_lowering_for_cuda_gives_a_custom_call(one_gpu):
    text = jax.jit(kernels.wave).trace(sample(5)).lower(lowering_platforms=("cuda",)).as_text()
    assert f"custom_call @{xla._TARGET}" in text and one_gpu == ["CUDA"]


def test_lowering_for_a_gpu_that_jax_does_not_have_is_refused():
    with pytest.raises(hybrid.DeviceError, match="JAX has no such GPU"):
        jax.jit(kernels.wave).trace(sample(6)).lower(lowering_platforms=("cuda",))


def test_numbers_arrive_and_nothing_waits(runtime):
    x = sample(5)
    assert_allclose(runtime(lambda x: kernels.wave(x, 0.3, -2), x), np.sin(x * 0.3) * x - 2, rtol=1e-5)
    assert [name for name, _ in runtime.calls].count("cuStreamSynchronize") == 1  # the adapter's own


def test_a_batch_of_gradients(runtime):
    def gradients(wave):
        return jax.vmap(jax.value_and_grad(lambda x: (wave(x) ** 2).sum()))

    x = sample(3, 5)
    for found, wanted in zip(
        runtime(gradients(kernels.wave), x), gradients(lambda x: jnp.sin(2 * x) * x)(x), strict=True
    ):
        assert_allclose(found, wanted, rtol=1e-4, atol=1e-6)


def test_temporaries_are_one_more_result(runtime):
    @hybrid.kernel
    def steps(x):
        now = x.copy()
        for _ in range(3):
            now[1:] = now[1:] + now[:-1]
        return now[::2] * 2

    x = sample(100_000)
    assert_array_equal(runtime(steps, x), steps.__wrapped__(x))
    assert runtime.last_result_bytes >= x.nbytes


def test_an_index_fault_is_an_error(runtime):
    x, index = sample(5), np.array([4, -1, 0], "int32")
    assert_array_equal(runtime(kernels.gather, x, index), x[index])
    with pytest.raises(IndexError) as direct:
        kernels.gather(x, index + 3 * (index == 4).astype("int32"))
    with pytest.raises(jax.errors.JaxRuntimeError) as through_xla:
        runtime(kernels.gather, x, index + 3 * (index == 4).astype("int32"))
    assert f"IndexError: {direct.value}" in str(through_xla.value)
