"""Complex arguments and results, through each interface."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hybrid
from hybrid import ShapeError, Tensor
from tests.support.agreement import run_ir
from tests.support.interpreting import interpreting


def values(*shape, seed=0):
    real, imag = np.random.default_rng(seed).standard_normal((2, *shape))
    return real + 1j * imag


Z, W, COTANGENT = (values(3, 4, seed=seed) for seed in range(3))


def mixed(z, w):
    return z * w.conj() + z * z


MIXED = hybrid.kernel(mixed)


@hybrid.kernel
def turn(z, by):
    z[:] *= by
    return z


def assert_same(found, wanted):
    if not isinstance(wanted, tuple):
        return assert_allclose(np.asarray(found), np.asarray(wanted), rtol=1e-5, strict=True)
    for pair in zip(found, wanted, strict=True):
        assert_same(*pair)


@pytest.mark.parametrize(
    "args", [(Z[::-1, ::2], W[:, :2]), (Z.astype("complex64"), 2 + 1j), (Z.astype("complex64"), W[0, 0]), (Z[0, 0], 1j)]
)
def test_arguments_have_numpys_meaning(args):
    found, wanted = run_ir(hybrid.kernel(lambda z, w: z * w), *args), args[0] * args[1]
    assert type(found) is type(wanted)
    assert_same(found, wanted)


def test_writes_reach_the_callers_arrays():
    for _ in range(2):
        z, out = Z.copy().T, np.empty_like(Z)
        assert turn(z, 2j) is z and MIXED(Z, W, out=out) is out
        assert_same((z, out, MIXED(Z, W)), (Z.T * 2j, mixed(Z, W), mixed(Z, W)))
    with pytest.raises(ShapeError, match="`out` is real"):
        MIXED(Z, W, out=np.empty((3, 4, 2)))


def through_views(z, w):
    c = z * w
    c[0], c[1, 1] = w[1], 3
    c.real[2] = 5
    element = c[0, 0]
    c.T[::2] *= 1j
    return c, element


def test_tensors():
    z = Tensor(Z)
    with interpreting():
        assert_same(through_views(z, Tensor(W)), through_views(Z, W))
    assert np.shares_memory(z.imag.asnumpy(), Z) and Tensor([1j]).dtype == np.complex64
    assert_same(pickle.loads(pickle.dumps(z.T)), Z.T)
    with pytest.raises(ShapeError, match="complex"):
        hybrid.Parameter(Z)


def test_a_graph():
    found = hybrid.jit(through_views)(Z, W)
    assert list(map(type, found)) == [np.ndarray, np.complex128]
    assert_same(found, through_views(Z, W))


def test_on_a_gpu(gpu):
    found = MIXED(Tensor(Z).to("cuda"), Tensor(W).to("cuda"))
    assert found.device != "cpu"
    assert_same(found.T, mixed(Z, W).T)


def test_gradients_are_torchs():
    torch = pytest.importorskip("torch")
    tensors = [torch.tensor(each, requires_grad=True) for each in (Z, W)]
    found, wanted = (torch.autograd.grad(f(*tensors), tensors, torch.tensor(COTANGENT)) for f in (MIXED, mixed))
    wanted = tuple(each.resolve_conj() for each in wanted)
    assert_same(found, wanted)
    assert_same(hybrid.vjp(MIXED, Z, W)[1](COTANGENT), wanted)
    lazy = torch.tensor(Z).conj()
    assert turn(lazy, 2j) is lazy
    assert_same(lazy.resolve_conj(), Z.conj() * 2j)


def test_gradients_under_jax_are_its_own():
    jax = pytest.importorskip("jax")
    z, w, cotangent = (jax.numpy.asarray(each, "complex64") for each in (Z, W, COTANGENT))
    assert_same(*(jax.vjp(f, z, w)[1](cotangent) for f in (MIXED, mixed)))
