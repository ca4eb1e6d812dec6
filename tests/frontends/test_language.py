"""Each construct of the language means what it does in plain Python."""

import math
import textwrap

import numpy as np
import pytest

import hybrid
from hybrid.frontends.script import intrinsics
from hybrid.ir.traversal import operands, walk
from tests.support.agreement import agreed, assert_same, function_text, run_ir, translation_of

X = np.array([3, -1, 4, 0, 5, -9], "int32")
M = np.arange(12, dtype="int32").reshape(3, 4)

HELPERS = textwrap.dedent("""
    def bump(t):
        t[0] += 1
        return t[0] % 3
    def pair(v):
        if v < 0:
            return -v, 1
        return v, 0
    def find(t, wanted, missing=-1):
        for i in range(len(t)):
            if t[i] == wanted:
                return i
        return missing
    def halvings(v):
        n = 0
        while True:
            if v <= 1:
                return n
            v //= 2
            n += 1
    def checked(v):
        if v >= 0:
            return v
        raise ValueError("negative")
    def scale(row, by):
        row *= by
""")

# A body for f(x, m, n), with x = X, m = M and n = 2, and what it gives.
PROGRAMS = {
    "range with steps": ("s = 0 ;; for i in range(5, 0, -2): s = 10 * s + i ;; return s", 531),
    "run-time step": ("s = 0 ;; for i in range(x[4], -3, x[1] * n): s = 10 * s + i ;; return s", 5309),
    "zero step": ("for i in range(0, 5, x[3]): pass", ValueError),
    "bounds are read once": ("s = 0 ;; for i in range(x[0]): ;; > x[0] = 9 ;; > s += 1 ;; return s", 3),
    "triangular": ("s = 0 ;; for i in range(4): ;; > for j in range(i): s += 1 ;; return s", 6),
    "counter outlives its loop": ("for i in range(n + 1): pass ;; return i", 2),
    "counter is assigned": ("s = 0 ;; for i in range(3): ;; > i *= 2 ;; > s += i ;; return s", 6),
    "counter of an empty loop": ("for i in range(x[3]): pass ;; return i", UnboundLocalError),
    "hints": (
        "s = 0 ;; for i in parallel(2): ;; > for j in vectorize(1, 3): ;; >> for k in unroll(2): s += j ;; "
        "for i in serial(2, 0, -1): ;; > for j in reduce(2): ;; >> for k in bind('threadIdx.x', 2): s += 1 ;; return s",
        20,
    ),
    "range in a variable": ("r = range(x[0]) ;; x[0] = s = 0 ;; for i in r: ;; > for j in r: s += 1 ;; return s", 9),
    "grid in a variable": ("g = grid((2, 2)) ;; s = 0 ;; for a in g: ;; > for b in g: s += 1 ;; return s", 16),
    "grid indexing": ("s = 0 ;; for t in grid(m.shape): s += m[t] * t[-1] + m[(0,) + t[1:]] + t[0] ;; return s", 144),
    "grid unpacked": ("s = 0 ;; for i, j in grid((2, 2)): s = 10 * s + m[i, j] ;; return s", 145),
    "grid of rank 0": ("s = 0 ;; for t in grid(()): s += 1 + len(t) ;; return s", 1),
    "break from a grid": ("for i, j in grid(m.shape): ;; > if m[i, j] == 6: break ;; return i, j", (1, 2)),
    "const_range": ("s = 0 ;; for k in const_range(1, -1, -1): s = 10 * s + (x, m[1])[k][0] ;; return s", 43),
    "known jumps when unrolled": (
        "s = 0 ;; for k in const_range(9): ;; > if k == 1: continue ;; > if k == 4: break ;; > s += k ;; return s, k",
        (5, 4),
    ),
    "run-time jumps when unrolled": (
        "s = 0 ;; for k in const_range(6): ;; > if x[k] < 0: continue ;; > if x[k] == 0: break ;; > s += x[k] ;; "
        "return s, k",
        (7, 3),
    ),
    "mixed jumps when unrolled": (
        "s = 0 ;; for k in const_range(4): ;; > t = allocate(1, 'int32') ;; > if x[k] == 4: continue ;; "
        "> if k == 3: break ;; > t[0] += k + 1 ;; > s += t[0] ;; return s, k",
        (3, 3),
    ),
    "return from nested loops": ("for i, j in grid(m.shape): ;; > if m[i, j] == 6: return i, j ;; return 9, 9", (1, 2)),
    "return when unrolled": ("for v in (5, 4, 3): ;; > if x[2] == v: return v ;; return 0", 4),
    "loop else": (
        "s = 0 ;; for i in range(3): ;; > for v in x: ;; >> if v == i + 3: break ;; > else: s += 100 ;; "
        "while s < 2: s += 1 ;; else: s += 10 ;; return s",
        12,
    ),
    "while, break, continue": (
        "i = s = 0 ;; while i < 6: ;; > i += 1 ;; > if x[i - 1] < 0: continue ;; > if x[i - 1] == 0: break ;; "
        "> s += x[i - 1] ;; return s",
        7,
    ),
    "value from the last iteration": (
        "for i in range(6): ;; > if i > 0: x[i] += x[before] ;; > before = i ;; return x",
        [3, 2, 6, 6, 11, 2],
    ),
    "enumerate, zip, reversed": (
        "s = 0 ;; for i, (a, b) in enumerate(zip(reversed(x), range(2, 5)), 1): s += i * a * b ;; return s",
        12,
    ),
    "zip with a tuple": ("s = 0 ;; for a, b in zip(x, (1, 10)): s += a * b ;; return s", -7),
    "strict zip": ("for a, b in zip(x, m[0], strict=True): pass", ValueError),
    "rows": ("for row in m: row += row[1] ;; return m[2, 3]", 20),
    "row changed in a helper": ("scale(m[1], n) ;; return m[1, 3]", 14),
    "view in a variable": ("row = m[x[3]] ;; x[3] = 2 ;; for i in range(2): row -= 1 ;; return m[0][1]", -1),
    "swap": ("x[0], x[1] = x[1], x[0] ;; a, b = 1, n ;; for i in range(3): a, b = b, a + b ;; return x[0], b", (-1, 8)),
    "targets go left to right": ("i = 0 ;; i, x[i] = 1, 7 ;; return x", [3, 7, 4, 0, 5, -9]),
    "starred targets": ("a, *b, c = x ;; return a, len(b), b[1], c", (3, 4, 4, -9)),
    "chained assignment": ("x[0] = x[1] = x[0] + 1 ;; return x[1]", 4),
    "chained comparison": ("return 0 <= x[1] < x[99], x[1] < x[0] <= 3, x[0] in (1, 3)", (False, True, True)),
    "short circuits": ("return x[3] != 0 and 1 // x[3] > 0, x[3] or x[2], x[n] if n < 6 else x[99]", (False, 4, 4)),
    "choice of tuples": ("a, b = (x[0], x[1]) if x[0] < x[1] else (x[1], x[0]) ;; return a, b", (-1, 3)),
    "bits": ("return x[0] & 6 | 8 ^ 1, ~x[1], x[2] << n, x[5] >> 1, popcount(x[1])", (11, 0, 16, -5, 32)),
    "sizes": ("return len(m), m.ndim, m.size, m.shape[-1], len(m[0]), len(range(1, 6, 2))", (3, 2, 12, 4, 4, 3)),
    "negative indices": ("return x[-1], m[-1][-n], x[x[1]]", (-9, 10, -9)),
    "index too large": ("return x[n + 4]", IndexError),
    "index too small": ("x[x[5]] = 1", IndexError),
    "unused faults still happen": ("t = (x[9], 1) ;; return t[1]", IndexError),
    "run-time index of a tuple": ("return (10, 20, 30)[x[1]]", 30),
    "slices": ("x[1::2] = m[:, 0] ;; x[:-5] = 7 ;; return x", [7, 0, 4, 4, 5, 8]),
    "overlapping slices": ("x[1:] += x[:-1] ;; x[::-1] = x ;; return x", [-4, 5, 4, 3, 2, 3]),
    "ellipsis and broadcasting": ("m[...] = m[0] * 2 ;; m[..., 0] = n ;; m[1] += m[1, 1] ;; return m[1, 3]", 8),
    "slices that depend on data": ("x[: x[0]] = x[x[0] :] * 2 ;; return x", [0, 10, -18, 0, 5, -9]),
    "slices that do not fit": ("x[: x[0]] = x[: x[2]]", ValueError),
    "both sides are computed first": ("x[:3], x[3:] = x[3:] + 0, x[:3] + 0 ;; return x", [0, 5, -9, 3, -1, 4]),
    "arithmetic before a call": ("x[:] = x * 2 + bump(x) ;; return x", [7, -1, 9, 1, 11, -17]),
    "arithmetic in a variable": ("t = x[: x[0]] * 2 ;; x[0] = 0 ;; return sum(t), len(t)", (12, 3)),
    "arithmetic returned": ("return x + x[::-1]", [-6, 4, 4, 4, 4, -6]),
    "row from a tuple": ("m[0] = m[0, 3], 7, 8, m[0, 0] ;; return m[0, 0], m[0, 3]", (3, 0)),
    "annotations": (
        "'Text.' ;; s: int = 1 ;; with attr('key', 1), block_realize(x): ;; > if likely(n): s += max_num_threads() ;; "
        "return s",
        1025,
    ),
    "new tensors are zero": (
        "y = output_tensor(3, dtype='int8') ;; for i in range(2): ;; > t = allocate((1,), 'int8', 'local') ;; "
        "> t[0] += 1 ;; > y[i] = t[0] ;; return y",
        [1, 1, 0],
    ),
    "NumPy's new tensors": ("y = np.zeros_like(x) ;; y[:2] = np.zeros(2) + 1.5 ;; return y", [1, 1, 0, 0, 0, 0]),
    "shape from an argument": ("size = (len(x) - 1) // n + 1 ;; return output_tensor(size, x.dtype)", [0, 0, 0]),
    "shape from a float": ("half = n * 0.5 ;; return output_tensor(int(half), x.dtype)", [0]),
    "shape from a branch": ("size = 1 ;; if n > 1: size = 2 ;; return output_tensor(size, x.dtype)", [0, 0]),
    "tensor from a branch": ("if n == 2: t = x ;; else: t = m[0] ;; u = m if n < 0 else t ;; return u[0]", 3),
    "rank from a branch": ("if n == 2: return x[0] ;; return x[0, 0]", 3),
    "extremes": ("return inf('int8'), ninf('uint8'), ninf(x.dtype), np.iinfo('int16').max", (127, 0, -(2**31), 32767)),
    "ceil_div, power": ("return ceil_div(7, n), ceil_div(x[5], 2), power(x[0], 3), n**-1", (4, -4, 27, 0.5)),
    "built-ins": (
        "return *divmod(x[5], n), sum(x), min(x[0], n, 7), max((1, n)), np.clip(n, 3, 4)",
        (-5, 1, 2, 2, 2, 3),
    ),
    "float64 is not None": ("t = np.dtype('float64') ;; return t is None, t == 'float64'", (False, True)),
    "a list is not a tuple": ("return m.shape == (3, 4), m.shape == [3, 4]", (True, False)),
    "assert": ("assert x[0] == 3, 'holds' ;; assert x[1] > 0, '{fails}'", AssertionError),
    "raise": ("return checked(x[0]) + checked(x[1])", ValueError),
    "early returns": ("return *pair(x[1]), find(x, 4), find(x, 7), find(x, 7, missing=9)", (1, 1, 2, -1, 9)),
    "return from an endless loop": ("return halvings(x[4])", 2),
    "early return of a tensor": (
        "for i in range(6): ;; > if x[i] == 0: return x ;; > x[i] = 1 ;; return x",
        [1] * 3 + [0, 5, -9],
    ),
    "early return of nothing": ("for i in range(6): ;; > if x[i] == 0: return ;; > x[i] = 1", None),
    "operands go left to right": ("return x[0] + bump(x) * 10 + x[0] * 100", 413),
    "an index is evaluated once": ("m[0, bump(x)] += 10 ;; return x[0], m[0, 1]", (4, 11)),
    "the old value is read first": ("x[0] += bump(x) ;; return x[0]", 4),
    "calls are skipped": ("t = x[3] and bump(x) ;; u = bump(x) if x[3] else 0 ;; return x[0]", 3),
    "a call in a condition": ("s = 0 ;; while bump(x): s += 1 ;; return s", 2),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name):
    body, wanted = PROGRAMS[name]
    found = agreed(function_text(body, "x, m, n", HELPERS), X, M, 2, compiled=True)
    assert found is wanted or np.array_equal(found, wanted)


def test_rank_0_argument_is_updated_in_place():
    def count(x, total):
        for v in x:
            total += v
        return total[()] * 2

    assert agreed(count, X, np.array(1), compiled=True) == 6


def test_sparse_product():
    def product(starts, columns, values, x):
        y = output_tensor(len(starts) - 1, x.dtype)
        for row in range(len(y)):
            for at in range(starts[row], starts[row + 1]):
                y[row] += values[at] * x[columns[at]]
        return y

    found = agreed(product, np.array([0, 2, 2, 3]), np.array([0, 2, 4]), X[:3], X, compiled=True)
    assert found.tolist() == [5, 0, 20]


def test_only_arguments_that_shape_the_program_are_compiled_in():
    def pool(x, stride, weights, rate=0.5, *, shift=1):
        y = output_tensor(len(x) // stride, "float32")
        for i in range(len(y)):
            y[i] = x[i * stride] * rate + weights[1] + shift
        return y

    kernel = hybrid.kernel(pool)
    assert kernel(X, 2, (0, 1)).tolist() == [3.5, 4, 4.5]
    with hybrid.profile() as seen:
        assert kernel(X, 2, (0, 2), shift=0, rate=2.0).tolist() == [8, 10, 12]
    assert seen.compiles == 0
    assert kernel(X, 3, (0, 1)).tolist() == [3.5, 2]


def test_symbolic_shapes():
    def differences(x):
        y = output_tensor(ceil_div(len(x) - 1, 2), x.dtype)
        y[:] = x[1::2] - x[:-1:2]
        return y, x[::-1] * x.size

    kernel = hybrid.kernel(differences)
    for size in range(2, 9):
        agreed(kernel, np.arange(size) ** 2, compiled=True)


@pytest.mark.parametrize("name", intrinsics.MATH)
def test_every_spelling_of_a_function_is_one_operator(name):
    spellings = [f"hybrid.{name}", *[name] * (name != "round"), *[f"np.{name}"] * hasattr(np, name)]
    arguments = "x[0], x[1]" if name in ("atan2", "hypot", "copysign", "power") else "x[0]"
    x = np.array([1.75 if name == "acosh" else 0.75, 2.5]).astype("int32" if name == "popcount" else "float32")
    body = "return " + ", ".join(f"{spelling}({arguments})" for spelling in spellings)
    first, *others = agreed(function_text(body), x)
    assert_same(others, [first] * len(others))
    if hasattr(np, name):
        assert_same(first, getattr(np, name)(*x[: arguments.count("x")]), rtol=1e-6)
    if hasattr(math, name):
        wanted = getattr(math, name)(*x[: arguments.count("x")].tolist())
        assert_same(agreed(function_text(f"return math.{name}({arguments})"), x), np.asarray(wanted), rtol=1e-14)


def depth(expr):
    return 1 + max(map(depth, operands(expr)), default=0)


@pytest.mark.parametrize(
    "body",
    [
        "return " + " + ".join(["x[1] * 0.5"] * 180),
        "return " + " and ".join(["x[0] > 0"] * 500),
        "return x[0] in (" + ", ".join(map(str, range(500))) + ")",
        "return max(" + ", ".join(["x[0]", "x[2]"] * 250) + ")",
        "return " + "x[3] ** (" * 40 + "x[0]" + ")" * 40,
        "return " + "x[" * 60 + "3" + "]" * 60,
        "i = len(x) ;; " + "i = (i * i + i) % (i + n) ;; " * 100 + "return i",
        "t = x[0] ;; " + "t = t * t + t ;; " * 200 + "return t",
        "x[:] = " + " + ".join(["x[::-1]"] * 100),
    ],
    ids=["sum", "and", "in", "max", "powers", "indices", "shared index", "shared value", "slices"],
)
def test_long_expressions_stay_shallow_and_small(body):
    kernel = hybrid.kernel(function_text(body, "x, n"))
    nodes = list(walk(translation_of(kernel, X, 2).program.body))
    assert len(nodes) < 20 * len(body)
    assert max(map(depth, nodes)) < 60
    assert_same(run_ir(kernel, X.copy(), 2), kernel.interpret(X.copy(), 2))
