"""What the forward pass did not use reaches no gradient: padding, and the NaN of a branch that was not taken."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hybrid
from hybrid import Tensor
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import find, written
from hybrid.transforms.autodiff import distribution
from tests.support.differences import Call, check_gradients
from tests.support.stages import TINY, run_planned, translated

WINDOWS = {"plain": (1, 1, 0), "strided": (2, 1, 0), "dilated": (1, 2, 0), "padded": (1, 1, 1), "all": (2, 3, 2)}


def positive(*shape):
    """Infinities of one sign never cancel, so any NaN is a product with zero."""
    return np.random.default_rng(shape).uniform(1, 2, shape)


def window(stride, dilation, padding):
    return f"""
def f(x, w):
    y = output_tensor((w.shape[0], (x.shape[1] + {2 * padding - 2 * dilation - 1}) // {stride} + 1), x.dtype)
    for f, i, c, r in grid((*y.shape, *w.shape[1:])):
        if 0 <= {stride} * i + {dilation} * r - {padding} < x.shape[1]:
            y[f, i] += x[c, {stride} * i + {dilation} * r - {padding}] * w[f, c, r]
    return y
"""


def scattered(x, w, dy, stride, dilation, padding):
    """The result and both gradients, term by term."""
    y, dx, dw = map(np.zeros_like, (dy, x, w))
    for f, i, c, r in np.ndindex(*dy.shape, *w.shape[1:]):
        if 0 <= (at := stride * i + dilation * r - padding) < x.shape[1]:
            y[f, i] += x[c, at] * w[f, c, r]
            dx[c, at] += dy[f, i] * w[f, c, r]
            dw[f, c, r] += dy[f, i] * x[c, at]
    return y, dx, dw


def with_infinities(x):
    x[0, ..., 0] = x[-1, ..., -1] = np.inf
    return x


@pytest.mark.parametrize("name", WINDOWS)
def test_no_derivative_of_a_window_meets_padding(name):
    x, w = with_infinities(positive(3, 11)), with_infinities(positive(3, 3, 3))
    call = Call(translated(window(*WINDOWS[name]), x, w), [x, w])
    dy = with_infinities(positive(*call.outputs()[0].shape))
    reverse = call.backward({call.results[0]: dy}, reuse=False)
    for found, expected in zip(reverse.outputs(), scattered(x, w, dy, *WINDOWS[name])[1:], strict=True):
        assert_allclose(found, expected)
    u, v = positive(*x.shape), with_infinities(positive(*w.shape))
    (by_v, dx, _), (by_u, _, dw) = scattered(x, v, dy, *WINDOWS[name]), scattered(u, w, dy, *WINDOWS[name])
    for found, expected in zip(reverse.gradients(u, v), (dx, dw, by_u + by_v), strict=True):
        assert_allclose(found, expected)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_compiled_window_meets_no_padding(device, gpu):
    x, w, dy = (with_infinities(positive(*shape)) for shape in [(8, 33), (8, 8, 3), (8, 33)])
    _, pullback = hybrid.vjp(hybrid.kernel(window(1, 1, 1)), Tensor(x).to(device), Tensor(w).to(device))
    for found, expected in zip(pullback(Tensor(dy).to(device)), scattered(x, w, dy, 1, 1, 1)[1:], strict=True):
        assert_allclose(found.asnumpy(), expected)


# Each has the result `y`, and uses neither the first row of `a` nor the last column of `b` for it.
MASKED = {
    "product": "y = np.where(keep, a @ b, 0)",
    "overwritten": "y = a @ b\n    for i, j in grid(y.shape):\n        if not keep[i, j]:\n            y[i, j] = 0",
    "used twice": "y = np.where(keep, a @ b, 0) + np.where(keep, (a @ b) ** 2, 0)",
    "triangle": """t = np.zeros(keep.shape)
    for i in range(len(a)):
        for j in range(i + 5):
            for k in range(len(b)):
                t[i, j] += a[i, k] * b[k, j]
    y = np.where(keep, t, 0)""",
}


def masked_product(name):
    a, b, keep = positive(4, 5), positive(5, 8), np.ones((4, 8), bool)
    keep[0] = keep[:, -1] = False
    return f"import numpy as np\ndef f(a, b, keep):\n    {MASKED[name]}\n    return y\n", a, b, keep


@pytest.mark.parametrize(("name", "fewest_terms"), [*((name, 1) for name in MASKED), ("triangle", 1000)])
def test_a_product_leaks_no_nan_from_an_untaken_branch(name, fewest_terms, monkeypatch):
    monkeypatch.setattr(distribution, "FEWEST_TERMS", fewest_terms)
    source, a, b, keep = masked_product(name)
    reverse = check_gradients(Call(translated(source, a, b, keep), [a, b, keep]))
    assert any(op.name == "isnan" for op in find(reverse.program.body, ir.Op)) == (fewest_terms == 1)
    expected = reverse.outputs()
    a[0, 1], b[2, -1] = np.nan, np.inf
    for found, clean in zip(reverse.outputs(), expected, strict=True):
        assert_allclose(found, clean)
    b[3, 0] = np.inf  # this one is used
    assert not np.isfinite(reverse.outputs()[0][1:, 3]).any()


def test_a_repaired_product_compiled_and_differentiated_again(gpu, monkeypatch):
    monkeypatch.setattr(distribution, "FEWEST_TERMS", 1)
    source, a, b, keep = masked_product("product")
    call = Call(translated(source, a, b, keep), [a, b, keep])
    check_gradients(reverse := call.backward({call.results[0]: np.ones(keep.shape)}, reuse=False))
    expected = keep @ b.T, a.T @ keep
    a[0, 1], b[2, -1] = np.nan, np.inf
    *args, dy = (Tensor(each).to("cuda") for each in (a, b, keep, np.ones(keep.shape)))
    on_gpu = hybrid.vjp(hybrid.kernel(source), *args)[1](dy)
    for gradients in (run_planned(reverse.program, TINY, *reverse.arrays), on_gpu):
        for found, clean in zip(gradients[:2], expected, strict=True):
            assert_allclose(np.asarray(found), clean)


def test_an_unused_result_leaks_no_nan():
    _, pullback = hybrid.vjp(lambda x: (x + 1, x * np.inf), np.ones(2))
    assert pullback((np.ones(2), None))[0].tolist() == [1, 1]


CUT_OFF = """
def f(p, q):
    y = output_tensor(p.shape, p.dtype)
    for i in range(len(p)):
        for j in range(len(q)):
            gap = p[i] - q[j]
            weight = exp(-gap * gap)
            if weight > 0.3:
                y[i] += weight * weight
            {after}
    return y
"""


@pytest.mark.parametrize("after", ["pass", "y[i] += weight"])
def test_what_only_a_branch_uses_is_differentiated_inside_it(after):
    arrays = np.linspace(-2, 2, 5), np.linspace(-1.3, 1.9, 4)
    program = check_gradients(Call(translated(CUT_OFF.format(after=after), *arrays), arrays)).program
    assert (program.outputs[1] in written(find(program.body, ir.If))) == (after == "pass")


def test_a_value_that_two_branches_use_has_the_gradient_of_both():
    source = """
def f(x):
    y = output_tensor(x.shape, x.dtype)
    for i in range(len(x)):
        for j in range(len(x)):
            r = exp(x[i] * x[j])
            s = 1.0
            if r > 1.05:
                s = exp(-r)
            if r < 50:
                y[i] += r * s
    return y
"""
    x = np.array([0.1, 0.2, 0.3])
    check_gradients(Call(translated(source, x), (x,)))
