"""The real torch's allocator and CUDA graphs, and XLA's real GPU runtime."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hybrid
from tests.support import dynamic_kernels as dynamic
from tests.support import framework_kernels as kernels
from tests.support.graph_kernels import sample

X, INDEX = sample(1000), np.array([4, -1, 0], "int32")


@hybrid.kernel
def differences(x):
    """It needs a temporary as large as its argument."""
    now = x.copy()
    for _ in range(3):
        now[1:] = now[1:] - now[:-1]
    return now[::1000].copy()


@pytest.fixture
def compiling():
    pytest.importorskip("torch", minversion="2.13")
    with warnings.catch_warnings(action="ignore"):  # torch warns of its own deprecations as it compiles
        yield


@pytest.fixture
def jax(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    module = pytest.importorskip("jax")
    if module.default_backend() != "gpu":
        pytest.skip("this JAX cannot use a GPU")
    return module


def test_temporaries_come_from_torch(torch):
    x = torch.tensor(values := sample(1 << 22), device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert_array_equal(differences(x).cpu(), differences.__wrapped__(values))
    assert torch.cuda.max_memory_allocated() - before >= x.nbytes


def test_a_graph_replays_both_passes_of_a_gather(torch):
    x, index = torch.tensor(X, device="cuda", requires_grad=True), torch.tensor(INDEX, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = kernels.gather(kernels.wave(x), index)
        (gradient,) = torch.autograd.grad(y.sum(), x)
    index += 1
    graph.replay()
    wanted = (torch.sin(2 * (leaf := x.detach().requires_grad_())) * leaf)[index]
    torch.testing.assert_close((y, gradient), (wanted, *torch.autograd.grad(wanted.sum(), leaf)))
    with pytest.raises(IndexError):
        kernels.gather(x, index + 1000)


def test_an_index_fault_in_a_replay_is_an_assertion_on_the_gpu(torch, run_python):
    program = """
        import os, torch
        from tests.support.framework_kernels import gather

        x, index = torch.ones(5, device="cuda"), torch.zeros(3, dtype=torch.int32, device="cuda")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            gather(x, index)
        index += 5
        try:
            graph.replay()
            torch.cuda.synchronize()
        except RuntimeError as error:
            print(error, flush=True)
        os._exit(0)
    """
    assert "device-side assert" in run_python(program)


def test_each_replay_draws_a_key_and_a_captured_array_is_refused(torch):
    x, seen = torch.ones(3, device="cuda"), set()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = dynamic.globally_noisy(x)
        with pytest.raises(hybrid.DeviceError, match="copies from the host"):
            dynamic.scaling()[1](x)
    for _ in range(3):
        graph.replay()
        seen.update(result.tolist())
    assert len(seen) == 9


@pytest.mark.usefixtures("compiling")
def test_reduce_overhead_follows_a_captured_value(torch):
    factor, x, index = 2.0, torch.tensor(X, device="cuda"), torch.tensor(INDEX, device="cuda")
    scaled = hybrid.kernel(lambda x: x * factor)
    compiled = torch.compile(lambda x: kernels.gather(scaled(x), index), mode="reduce-overhead", fullgraph=True)
    for factor in [2.0] * 4 + [3.0] * 4:
        assert_array_equal(compiled(x).cpu(), X[INDEX] * factor)


@pytest.mark.usefixtures("compiling")
def test_reduce_overhead_leaves_out_what_it_cannot_capture(torch):
    (held, scaled), x, counts = dynamic.scaling(), torch.ones(3, device="cuda"), torch.tensor([40], device="cuda")

    @torch.compile(mode="reduce-overhead", fullgraph=True)
    def compiled(x):
        return scaled(x + 1), dynamic.globally_noisy(x + 1), dynamic.TEMPORARY(x + 1, counts)

    seen = set()
    for _ in range(4):
        held.weights += 1
        total, noise, through = (each.tolist() for each in compiled(x))
        assert_allclose([total, through], [2 * held.weights.sum(), 40 * np.sin(2) ** 2], rtol=1e-5)
        seen.update(noise)
    assert len(seen) == 12


def test_a_batch_of_gradients_between_xlas_own_operators(jax):
    def gradients(wave):
        return jax.jit(jax.vmap(jax.value_and_grad(lambda x: (wave(jax.numpy.tanh(x)) ** 2).sum())))

    x = jax.numpy.asarray(sample(300, 5000))
    for found, wanted in zip(gradients(kernels.wave)(x), gradients(lambda x: jax.numpy.sin(2 * x) * x)(x), strict=True):
        assert found.devices() == x.devices()
        assert_allclose(found, wanted, rtol=1e-3, atol=1e-5)


def test_temporaries_and_faults_under_jax(jax):
    x = sample(1 << 22)
    assert_array_equal(jax.jit(differences)(x), differences.__wrapped__(x))
    with pytest.raises(jax.errors.JaxRuntimeError, match="IndexError: index 1004"):
        jax.jit(kernels.gather)(X, INDEX + 1000 * (INDEX == 4).astype("int32")).block_until_ready()
    assert_array_equal(jax.jit(kernels.gather)(X, INDEX), X[INDEX])
