"""NumPy's functions, comprehensions and reassigned tensors in kernels, against the same text run by Python itself."""

import copy
import math

import numpy as np
import pytest

import hybrid
from tests.support.agreement import agreed, assert_same, function_text

RNG = np.random.default_rng(0)
X, M = RNG.standard_normal(4).astype("float32"), RNG.standard_normal((3, 4)).astype("float32")


def kernel_of(body):
    return hybrid.kernel(function_text(body, "x, m", "import math\nimport numpy as np"))


def check(body, *args, compiled=False):
    exec(function_text(body, "x, m"), names := {"np": np, "math": math})
    copies = copy.deepcopy(args)
    assert_same(agreed(kernel_of(body), *args, rtol=1e-5, compiled=compiled), names["f"](*copies), 1e-5)


REDUCTIONS = [
    *(f"m.{name}({axis})" for name in ("sum", "prod", "mean", "max", "min", "any", "all") for axis in ("", "0", "-1")),
    *("np.sum(m * x, axis=1)", "np.amax(m[1:])", "x.argmax()", "np.argmin(m[:, 1])", "(m > 0).sum()"),
    *("x.dot(x)", "x @ x", "m @ x", "x[:3] @ m", "m[:, :3] @ (m + m)"),
]


@pytest.mark.parametrize("dtype", ["float32", "int8", "uint16"])
def test_reductions_and_products(dtype):
    x, m = (np.abs(40 * each).astype(dtype) for each in (X, M))
    check(f"return {', '.join(REDUCTIONS)}", x, m)


@pytest.mark.parametrize(
    "body",
    [
        "return np.ones(3), np.ones((2, 2), dtype=bool), np.full(2, 7), np.full((2, 4), x), np.arange(len(x))",
        "return np.ones_like(m), np.full_like(x, np.inf), np.full(3, x[0]), np.zeros_like(x * 2)",
        "y = m.copy() ;; y[0] = 1 ;; z = np.copy(y[:, 1]) ;; y.fill(2) ;; return m, y, z",
        "return (9 * x).astype(np.int32), x[0].astype('float64'), m.astype('float16'), m.clip(0, 1)",
        "return np.where(m > 0, m, 0), np.where(x > 0, 1, 2), np.where(x[0] > 0, x, m), np.linalg.norm(m - x)",
        "t = m.T ;; m[0, 1] = 9 ;; t[3] = 5 ;; return t, m, m.T @ m, (m + 1).T[::2, 1]",
        "m[:, :3] = m[:, :3].T ;; m.T[0] += x[1:] ;; return m",
        "return m - m.mean(1)[:, None], x[None, :, None], m[..., None].T[0, 1:], np.outer(x, x[:2]), x[None][-1]",
        "return m.sum(0, keepdims=True), m.max(keepdims=True), m.var(1, ddof=1), x.std(), np.clip(x, 0, None)",
        "return np.array([x[0], 2]), np.array([[1, 2], [3, 4]]), np.array((1.5, x[1]), 'int32'), np.arange(7, 1, -2)",
        "x[0] = -np.inf ;; return np.logaddexp(x, x[0]), np.logaddexp(x[1], 200)",
        "return m.sum((0, 1)), m[None].mean((2, 0), keepdims=True), m[..., None].var((0, -1)), m.max(())",
        "return np.linalg.norm(m, axis=1), np.linalg.norm(x * 0)",
        "return np.sum([x[0], x[1]]), np.mean((1, 2)), np.dot([1, 2, 3, 4], x), np.max(x[0]), np.zeros_like(x[0])",
        "y = x.clip(None, None) ;; y[0] = 9 ;; np.asarray(m)[0] = 9 ;; return x, y, m",
        "a = np.array(1.0) ;; b = a ;; a += 1 ;; return b[()]",
        "return np.float32(np.logaddexp(np.uint8(3), np.uint8(200)))",
        "for i in range(3): ;; > x[: i + 1] += m[i:, : i + 1].mean(0) + m[:i, : i + 1].T @ x[:i] ;; return x",
        "for i in range(3): ;; > m[:i] -= m[:i].max(1, keepdims=True) + np.ones_like(x[:i]).sum() ;; return m",
        "x[2] = np.nan ;; return x.argmax(), x.argmin(), x.max()",
        "for i, j in np.ndindex(m.shape): ;; > m[i, j] = i ;; for at in np.ndindex(2, 2): ;; > m[at] = 5 ;; return m",
        "for v in x[:0]: ;; > m[0] = v - x[:0].max() ;; return m",
        "y = np.zeros((3, 4)) ;; y.reshape(2, 6)[1, 1:] = 5 ;; y.ravel()[::5] += 1 ;; return y, m.reshape(-1, 2).T",
        "m.reshape(3, 2, 2).swapaxes(0, 2)[1] = 7 ;; np.expand_dims(x, 0).squeeze()[0] = 3 ;; return m, x",
        "b = np.broadcast_to(x, (2, 4)) ;; x[0] = 5 ;; f = m.flatten() ;; m[0] = 1 ;; return b, f",
        "np.add(m, x, out=m) ;; np.multiply(x[::-1], 2, out=x) ;; np.copyto(m[0], x) ;; return m, x",
        "for i in range(1, 4): ;; > x[i] = np.concatenate([x[:i], m[:i].ravel()]).argmax() ;; return x",
        "return m[1], m[:, ::-2], (m * 2)[1:, 0]",
        "return m[0, : int(x[0] > -9) + 1].copy().sum()",
        "return sum(v * v for v in x), sum([m[i, j] for i in range(3) for j in range(i) if x[j] > 0])",
        "return max(abs(v) for v in x), min(v for v in (x[0], x[1])), math.prod(n for n in m.shape)",
        "return any(x[i] < 9 for i in range(99)), all(v > 0 for row in m for v in row), any(x > 9), all((x[0], 1))",
        "return any(m[i, j] < 9 for i in range(99) for j in range(2))",
        "v = 5 ;; a, b = (v + 1 for v in x[:2]) ;; return a, b, v, sum(x for x in x)",
        "return m[tuple(n - 1 for n in m.shape)], [x[i] * 2 for i in range(3)][1], len([n for n in (1, 2) if n > 1])",
        "return sum(max(v * w for v in row) for row, w in zip(m, x))",
        "for i in range(3): ;; > if x[i] > 0 and sum(v for v in m[i]) > 0: ;; >> x[i] = 7 ;; return x",
    ],
)
def test_numpy_and_comprehensions(body):
    check(body, X, M)


@pytest.mark.parametrize(
    "body",
    [
        "h = x ;; for row in m: ;; > h = np.tanh(h * row) ;; return h, x",
        "h = np.zeros_like(x) ;; for row in m: ;; > h[0] = 1 ;; > h = h[::-1] + row ;; h /= 2 ;; return h",
        "a, b = x, x * 2 ;; for row in m: ;; > a, b = b, a + row ;; return a, b",
        "a, b = x * 3, x * 2 ;; for row in m: ;; > a, b = b, a ;; return a, b",
        "h = x.copy() ;; old = h ;; for r in m: ;; > last = h ;; > h = h + r ;; > r[:] = last ;; return h, old, m",
        "h = x.copy() ;; for row in m: ;; > new = np.zeros_like(h) ;; > new[1:] = h[:-1] ;; > h = new ;; return h",
        "h = x.copy() ;; for v in h: ;; > h = h + v ;; return h",
        "h = x * 2 ;; for row in m: ;; > h = h + 1 ;; > if row[0] > 0: ;; >> continue ;; > h = h * 2 ;; return h",
        "h = x * 2 ;; while True: ;; > h = h * 2 ;; > if abs(h).max() > 9: ;; >> break ;; > h = h + 1 ;; return h",
        "h = x * 2 ;; for row in m: ;; > for v in row: ;; >> if v > 0: ;; >>> h = h + v ;; return h",
        "if x[0] > 0: ;; > h = m[0] * 2 ;; else: ;; > h = x ;; return h",
        "old = x ;; if x[1] < 9: ;; > old = x ;; > x = x * 2 ;; return old, x",
        "if x[0] > 0: ;; > return x * 2 ;; return -x",
        "h = x ;; for row in m: ;; > h[0] = 1 ;; > h = h + row ;; return h",
        "h = x ;; for row in m: ;; > x[0] = 1 ;; > h = h + row ;; return h",
        "h = x * 2 ;; for row in m: ;; > m[0] = h ;; > h = row",
        "h = x * 2 ;; for row in m: ;; > h[0] = 1 ;; > if h[1] > 0: ;; >> h = x",
        "if x[0] > 0: ;; > x = m[0] ;; x[0] = 1",
        "for row in m: ;; > x = x[1:] ;; return x",
        "for row in m: ;; > x = x + np.ones(4) ;; return x",
        "h = 0 ;; for row in m: ;; > h = h + row ;; return h",
        "return len([v for v in x if v > 0])",
        "return x[: int(x[0])]",
        "return sum(row for row in m)",
        "return sum(m)",
        "return x[x > 0]",
    ],
)
def test_tensor_variables_in_loops_and_branches(body):
    check(body, X, M)
    check(body, -X, -M)


def test_compiled():
    body = "h = x ;; for row in m: ;; > h = h * sum(v * v for v in row if v < 1) + (m @ h).max() ;; return h, m[1]"
    check(body, X, M, compiled=True)


@pytest.mark.parametrize("body", ["return x[:0].max()", "return min(v for v in x if v > 9)"])
def test_faults(body):
    assert agreed(kernel_of(body), X, M) is ValueError


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a, b = x * 2, x * 3 ;; for row in m: ;; > a[0] = b[1] ;; > a = b = row + 1", "may or may not name"),
        ("g = (v for v in x)", "this use of a generator"),
        ("return m.sum(2)", "axis 2 is out of range"),
        ("return m.sum((0, -2))", "given twice"),
        ("return np.max(x[0], x[1])", "use np.maximum"),
        ("return np.array([[1], [2, 3]])", "equal lengths"),
        ("m.T.reshape(-1)[0] = 1", "makes a view or a copy"),
        ("r = m.reshape(-1) ;; m[0] = 1 ;; return r", "reshape or other view is read later"),
        ("np.broadcast_to(x, (2, 4))[0] = 1", "a broadcast tensor cannot be written"),
        ("return m.sum(initial=1)", "wrong arguments for sum"),
        ("return np.linalg.norm(m, 2)", "order of norm"),
    ],
)
def test_refusals(body, message):
    with pytest.raises(hybrid.CompileError, match=message):
        kernel_of(body)(X.copy(), M.copy())


def test_interpret_keeps_the_rest_of_numpy():
    assert kernel_of("return m[:0].sum(initial=2)").interpret(X, M) == 2
    assert kernel_of("return np.linalg.norm(m, 2)").interpret(X, M) == np.linalg.norm(M, 2)


def test_variance_with_no_degrees_of_freedom():
    assert agreed(kernel_of("return x.var(ddof=5)"), X, M) == np.inf


def test_16_bit_floats_are_summed_in_32():
    x = np.full(4, 60000, "float16")
    kernel = hybrid.kernel(function_text("return x.mean(), (x / x)[:, None].sum(0)", "x"), strict=True)
    assert_same(agreed(kernel, x), (np.float16(60000), np.float16([4])))


def test_gradients_at_ties_and_at_zero():
    kernel = kernel_of("return np.logaddexp(x, 0).sum() + np.logaddexp(m, m[0]).sum() + np.linalg.norm(x)")
    dx, dm = hybrid.grad(kernel, (0, 1))(np.zeros(2), np.ones((2, 1)))
    assert (dx.tolist(), dm.tolist()) == ([0.5, 0.5], [[1.5], [0.5]])
