"""Long float sums keep their accuracy on each target, and a strict one has NumPy's bits."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hybrid
from hybrid.ir.printer import show
from hybrid.planning.gpu.planner import plan
from hybrid.planning.targets import Gpu
from hybrid.transforms.passes.pipeline import AFTER_SCHEDULING, run_passes
from hybrid.transforms.passes.summation import chains
from tests.support.agreement import function_text, run_ir
from tests.support.simulating import agrees, module_of
from tests.support.stages import SHORT_CHAINS, TINY, TINY_GPU, canonical, run_planned, translated

TENTH = np.float32(0.1)
SCATTER = "y = np.zeros((3, x.shape[1]), x.dtype) ;; for i in range(len(x)): y[int32(x[i, 0] > 9)] += x[i] ;; return y"


def test_the_gradient_of_a_broadcast():
    x = np.full((500_000, 3), TENTH)
    _, pullback = hybrid.vjp(lambda x, bias: x + bias, x, x[0].copy())
    assert_allclose(pullback(x)[1], len(x) * float(TENTH), rtol=2e-6)


def test_a_product_whose_terms_come_in_blocks():
    """On a tiny machine the results wait in memory between many blocks."""
    a = np.full((13, 40_000), TENTH)
    program = translated(function_text("return a @ b", "a, b"), a, b := np.ones((40_000, 19), "float32"))
    assert_allclose(run_planned(program, TINY, a, b)[0], 40_000 * float(TENTH), rtol=4e-6)


def test_a_row_whose_length_is_data():
    body = "y = np.zeros((2, 99), x.dtype) ;; for i in range(2): ;; "
    body += "> for k in range(at[i], at[i + 1]): y[i] += x[k] ;; return y"
    found = hybrid.kernel(function_text(body, "x, at"))(np.full((50_003, 99), TENTH), np.array([0, 3, 50_003]))
    assert_allclose(found[:, 7], np.array([3, 50_000]) * float(TENTH), rtol=2e-6)


@pytest.mark.parametrize("body", ["return x.sum()", "return x.sum(0)[0]", f"{SCATTER}.sum(0)[0]"])
def test_infinities_and_nan_are_kept(body):
    kernel = hybrid.kernel(function_text(body))
    for first, last in [(math.inf, 1), (1, -math.inf), (math.inf, -math.inf), (3e38, 3e38)]:
        x = np.ones((40_000, 70), "float32")
        x[0, 0], x[-1, 0] = first, last
        with np.errstate(all="ignore"):
            assert_array_equal(kernel(x), x[:, 0].sum())


@pytest.mark.parametrize(
    ("body", "shape", "dtype", "sign"),
    [
        ("return x.sum()", (30, 200), "float32", "_lost"),
        ("return x.sum(1)", (2, 2500), "float64", "_lost"),
        ("return x.sum(0)", (300, 9), "float32", "_part"),
        ("return x @ x.T", (32, 80), "float32", "_part"),
        (SCATTER, (600, 5), "float32", "_wide"),
    ],
)
def test_each_kind_of_sum_on_a_gpu(body, shape, dtype, sign, monkeypatch):
    x = np.random.default_rng(0).integers(-4, 5, shape).astype(dtype)
    planned = plan(canonical(function_text(body), x), TINY_GPU).program
    usual = show(run_passes(planned, AFTER_SCHEDULING))
    monkeypatch.setattr(chains, "LIMITS", SHORT_CHAINS)
    assert show(run_passes(planned, AFTER_SCHEDULING)).count(sign) > usual.count(sign)
    agrees(planned, [x], tolerance=0)


def test_tensor_cores_add_in_parts(monkeypatch):
    x = np.random.default_rng(0).integers(-2, 3, (16, 160)).astype("float16")
    planned = plan(canonical(function_text("return x @ x.T"), x), Gpu(multiprocessors=1, block_threads=64)).program
    usual = module_of(planned)
    monkeypatch.setattr(chains, "LIMITS", SHORT_CHAINS)
    assert "matrix" in show(planned) and agrees(planned, [x], tolerance=0) != usual


@pytest.mark.parametrize(
    ("shape", "axis", "order"),
    [
        ((7,), None, "C"),
        ((100,), None, "C"),
        ((1031,), None, "C"),
        ((300, 3), 0, "C"),
        ((300, 3), 0, "F"),
        ((5, 3, 140), (0, 2), "C"),
    ],
)
def test_a_strict_sum_has_numpys_bits(shape, axis, order):
    x = np.asarray(np.random.default_rng(0).random(shape, "float32"), order=order)
    kernel = hybrid.kernel(function_text(f"return (x * x).mean({axis})"), strict=True)
    assert_array_equal(kernel(x) if order == "F" else run_ir(kernel, x), (x * x).mean(axis), strict=True)
    assert_array_equal(kernel.interpret(x), (x * x).mean(axis), strict=True)


def test_a_strict_loop_keeps_its_order():
    x = np.full(5000, TENTH)
    kernel = hybrid.kernel(function_text("t = 0.0 ;; for v in x: t += v ;; return t"), strict=True)
    assert kernel(x) == x.cumsum()[-1] != x.sum()


@pytest.mark.parametrize("ends", [(0, 2**63 - 1), (2**63 - 9, 2**63 - 1), (-(2**63), 2**63 - 1)])
def test_a_sum_between_bounds_near_the_ends_of_int64_still_checks_its_indices(ends):
    def segment(values, ends):
        total = np.float32(0)
        for k in range(ends[0], ends[1]):
            total += values[k]
        return total

    kernel, values = hybrid.kernel(segment), np.ones(5000, "float32")
    assert kernel(values, np.array([7, 4999])) == 4992
    with pytest.raises(IndexError):
        kernel(values, np.array(ends))
