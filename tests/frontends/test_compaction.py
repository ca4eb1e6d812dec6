"""A reduction of `x[mask]` goes through `x` under the mask, unless something has changed in between."""

import warnings

import numpy as np
import pytest

import hybrid
from hybrid.ir.traversal import allocated
from tests.support.agreement import agreed, function_text, translation_of

X = np.array([[3, -1, 4.5], [0, 5, -9]])
Y = np.array([[1, np.nan, 2], [np.inf, 7, -np.inf]])

IN_ONE_PASS = [
    "return x[x > 0].sum(), y[x > 0].prod(), np.mean(y[x > 0])",
    "return x[x > 9].sum(), x[x > 9].mean(), (x[x > 9] > 0).all()",
    "return x[x > 9].max()",
    "m = x > 0 ;; v = y[m] ;; w = v * x[m] + 1 ;; return w.min(), w.std(), np.abs(v).max()",
    "s = 0.0 ;; for i in range(2): ;; > v = y[i][x[i] > i] ;; > s += v.sum(0) ;; return s",
    "k = (x * 50).astype('int8') ;; return k[x > 0].sum(), k[x > 0].mean(), (x + 1j)[x > 0].sum()",
]
COMPACTED = [
    "v = x[x > 0] ;; x[0, 0] = 100 ;; return v.sum()",
    "m = x > 0 ;; v = x[m] ;; m[0, 0] = False ;; return v.sum()",
    "v = x[x > 0] ;; v[0] = 100 ;; return v.sum()",
    "v = x[x > 0] ;; w = v[1:] ;; w += 1 ;; return v.mean()",
    "v = x[x > 0] ;; w = v * 2 ;; x[0, 0] = 100 ;; return (w + v).sum()",
    "v = x[x > 0] ;; s = 0.0 ;; for i in range(2): ;; > s += v.sum() ;; > x[0, 0] += 1 ;; return s",
    "v = x[x > 0] ;; return v.sum(), v",
    "v = x[x > 0] ;; return v.sum(), len(v), v[-1], v.argmax()",
    "v = x[x > 0] ;; return (v * np.arange(3)).sum(), v[::-1][:2].sum(), v.sum(keepdims=True)",
    "return (x[x > 0] * x[x < 1]).sum()",
    "return x[x[:, 0] > 0].sum(0)",
]


@pytest.mark.parametrize("body", IN_ONE_PASS + COMPACTED)
def test_it_gives_numpys_answer(body):
    kernel = hybrid.kernel(function_text(body, "x, y"))
    with warnings.catch_warnings(action="ignore"):  # of the mean of nothing
        if "max()" in body and "> 9" in body:
            with pytest.raises(ValueError, match="empty"):
                kernel(X, Y)
        else:
            agreed(kernel, X, Y, rtol=1e-14)
    words = [each for each in allocated(translation_of(kernel, X, Y).program.body) if each.dtype.name == "UINT64"]
    assert bool(words) == (body in COMPACTED)


@pytest.mark.parametrize(
    ("unused", "fault"),
    [("v = k[x[k] > 0]", IndexError), ("v = k[k > 0] ** (k[0] - 1)", ValueError), ("v = k[k > 0] ** k[0]", None)],
)
def test_a_selection_that_is_not_needed_still_faults(unused, fault):
    kernel = hybrid.kernel(function_text(f"{unused} ;; return x[x > 0].sum()", "x, k"))
    assert agreed(kernel, X[0], np.array([0, 3])) == (fault or 7.5)


def test_the_gradient_does_not_look_at_what_is_left_out():
    found = hybrid.grad(hybrid.kernel(lambda x: np.log(x[x > 0]).mean()))(X)
    np.testing.assert_allclose(found, [[1 / 9, 0, 1 / 13.5], [0, 1 / 15, 0]])
