"""`np.where` of numbers gives an array of rank 0. A kernel holds it as a number until some use can tell."""

import numpy as np
import pytest

import hybrid
from hybrid.frontends.script import unboxing
from tests.support.agreement import agreed, function_text

X = np.array([3, -1, 4, 0, 5, -9], "int32")
M = np.arange(12, dtype="int32").reshape(3, 4)
HELPERS = "def bump(t):\n    t += 1\ndef flag(v):\n    return np.where(v > 0, 1, 0)\n"

# What each of these bodies gives under NumPy is the oracle.
BODIES = [
    "r = m[np.where(x[0] > 0, 1, 0)] ;; r[0] = 99 ;; return m[1, 0], r[0]",
    "r = m[np.select([x[0] > 0], [1])] ;; r[0] = 99 ;; return m[1, 0]",
    "k = flag(x[0]) ;; r = m[k, 1:] ;; m[1, 1] = 99 ;; return r[0]",
    "r = m[flag(x[0]) + 0] ;; r[0] = 99 ;; return m[1, 0]",
    "k = 2 ;; for v in x: ;; > r = m[k] ;; > r += 10 ;; > if v < 0: k = flag(v) ;; return m",
    "k = flag(x[0]) if x[1] < 0 else 2 ;; r = m[k] ;; r[0] = 99 ;; return m",
    "ks = flag(x[0]), 0 ;; r = m[ks[0]] ;; r[0] = 99 ;; return m",
    "t = flag(x[0]) ;; u = t ;; t += 5 ;; return u + 0",
    "t = flag(x[0]) ;; ts = [t, t] ;; ts[0] += 5 ;; return t + ts[1]",
    "t = flag(x[0]) ;; bump(t) ;; return t + 0",
    "t = np.where(x[0] > 0, np.float32(1), 0) ;; t += np.float64(0.1) ;; return t + 0",
    "t = flag(x[0]) ;; a = np.asarray(t) ;; a[...] = 7 ;; return t + 0",
    "t = flag(x[0]) ;; a = t.reshape(1) ;; a[0] = 7 ;; return t + 0",
    "t = flag(x[0]) ;; t[...] = 7 ;; return t[()]",
    "t = flag(x[0]) ;; np.add(x[0], 2, out=t) ;; return t + 0",
    "t = np.where(x[0] > 0, 1j, 2) ;; u = t ;; t *= 2 ;; return u + 0",
    "h = np.int32(0) ;; for v in x: ;; > h = np.where(v > 0, h, v) ;; > h += v ;; return h + 0",
    "return isinstance(flag(x[0]), np.ndarray), isinstance(flag(x[0]) + 1, np.ndarray)",
]


@pytest.mark.parametrize("body", BODIES)
def test_a_use_that_can_tell(body):
    namespace = {"np": np}
    exec(text := function_text(body, "x, m", HELPERS), namespace)
    np.testing.assert_equal(agreed(text, X, M), namespace["f"](X.copy(), M.copy()))


@pytest.mark.parametrize("made", ["flag(x[0])", "np.array(x[0])"])
def test_a_list_that_grows_would_change_with_it(made):
    body = f"t = {made} ;; ts = [] ;; for v in x: ;; > ts.append(t) ;; > t += v ;; return ts[0]"
    with pytest.raises(hybrid.CompileError, match="put in a list"):
        hybrid.kernel(function_text(body, "x", HELPERS))(X)


@pytest.mark.parametrize(("use", "is_boxed"), [("m[0, 0] += x[h % 6] * m[h, 0]", False), ("m[0] += m[h]", True)])
def test_only_such_a_use_makes_it_a_tensor(use, is_boxed, monkeypatch):
    answers, ask = [], unboxing.is_boxed
    monkeypatch.setattr(unboxing, "is_boxed", lambda *args: answers.append(ask(*args)) or answers[-1])
    agreed(function_text(f"h = 0 ;; for v in x: ;; > h = np.where(v > h, 1, 0) ;; > {use}", "x, m"), X, M)
    assert answers[-1] == is_boxed


@pytest.mark.parametrize("array", ["np.array(x[4])", "np.where(x[0] > 0, x[4], 0)"])
def test_an_array_that_was_picked_is_not_changed_in_place(array):
    def text(body):
        return function_text(f"s = {array} ;; {body}", "x, m")

    for body in ("t = max(s, x[0]) ;; t += 1", "t = s or x[0] ;; t += 1", "t = min([9, s, 7]) ;; s += 1"):
        with pytest.raises(hybrid.CompileError, match=r"in place|would change with it"):
            hybrid.kernel(text(f"{body} ;; return s + t"))(X, M)
    assert (
        agreed(text("for i in range(3): ;; > s += 1 ;; > m[i, 0] = max(s, 7) ;; return m[min(s, 2)].sum()"), X, M) == 38
    )
