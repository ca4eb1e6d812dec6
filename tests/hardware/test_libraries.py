"""The real torch, CuPy and JAX."""

import multiprocessing

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hybrid
from hybrid import Tensor
from tests.support import graph_kernels as k

X = k.sample(300, 500)
_DELAY = 10**9  # cycles: long enough for work on the wrong stream to overtake
pytestmark = pytest.mark.emulated


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int64"])
def test_torch_tensors_of_any_layout(torch, dtype):
    x = (torch.tensor(X, device="cuda") * 9).to(getattr(torch, dtype))
    for view in (x, x.T, x[1:, 1::3], x.ravel()[1:], x[0].expand(4, 500), x[:0]):
        assert torch.equal(k.bump(view), view + 1)
    out = torch.empty_like(x).T.contiguous().T
    assert k.bump(x, out=out) is out and torch.equal(out, x + 1)
    with pytest.raises(hybrid.DeviceError):
        k.add_into(x, x.cpu())


def test_a_torch_side_stream(torch):
    x, ours = torch.zeros(X.shape, device="cuda"), Tensor(X).to("cuda")
    k.add_into(k.bump(x), ours)
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        torch.cuda._sleep(_DELAY)
        result = k.bump(x.fill_(2))
        assert not side.query()  # so the call did not wait
        k.add_into(ours, result)
    assert_array_equal(ours, X + 3)


def test_a_torch_graph_captures_a_launch(torch):
    x, graph = torch.zeros(X.shape, device="cuda"), torch.cuda.CUDAGraph()
    k.bump(x)
    with torch.cuda.graph(graph):
        result = k.bump(x)
    x.fill_(4)
    graph.replay()
    assert torch.equal(result, x + 1)


def test_tensors_share_memory_with_torch(torch):
    ours = k.bump(Tensor(X).to("cuda"))
    theirs = torch.from_dlpack(ours)
    assert theirs.data_ptr() == Tensor(theirs).storage().address == ours.storage().address
    assert_array_equal(theirs.cpu(), X + 1)
    assert_allclose(hybrid.jit(lambda x: k.softmax(x * 2.0))(theirs).cpu(), (theirs * 2).softmax(1).cpu(), rtol=1e-4)


def test_cupy_on_a_side_stream(real_gpu):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.asarray(X)[::-1, ::2]
        result = k.add_into(k.bump(x), x)
        assert type(result) is cupy.ndarray
        assert_array_equal(result.get(), (X + 1 + X)[::-1, ::2])


def test_jax(real_gpu, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX cannot use a GPU")
    x = jax.numpy.asarray(X) * 2
    result = k.bump(x)
    assert isinstance(result, jax.Array) and result.devices() == x.devices()
    assert_array_equal(result, X * 2 + 1)


def test_a_spawned_process_takes_and_gives_tensors():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        result = pool.apply(k.bump, [Tensor(X).to("cuda")])
    assert result.device == "cuda:0"
    assert_array_equal(np.asarray(result), X + 1)
