"""What ordinary NumPy and Numba code is made of, against the same text run by Python itself."""

import copy

import numpy as np
import pytest

import hybrid
from tests.support.agreement import function_text, run_ir, translation_of

RNG = np.random.default_rng(0)
ARGUMENTS = {
    "x": RNG.standard_normal(7),
    "m": RNG.standard_normal((3, 4)).astype("float32"),
    "k": np.int32([2, 0, -1, 2]),
    "z": RNG.standard_normal(4) + 1j * RNG.standard_normal(4),
    "n": 5,
}
HEADER = (
    "import cmath, collections, math\nimport numpy as np\nPair = collections.namedtuple('Pair', 'a b', defaults=[7])"
)


def assert_alike(found, wanted):
    if isinstance(wanted, tuple | list):
        assert isinstance(found, tuple | list) and len(found) == len(wanted)
        for pair in zip(found, wanted, strict=True):
            assert_alike(*pair)
    elif wanted is None:
        assert found is None
    else:
        assert np.shape(found) == np.shape(wanted)
        assert not isinstance(wanted, np.ndarray) or found.dtype == wanted.dtype  # a number's may depend on the path
        np.testing.assert_allclose(
            found, wanted, rtol=500 * np.finfo(np.result_type(found, np.float32)).eps, atol=1e-12
        )


def kernel_of(body):
    return hybrid.kernel(function_text(body, ", ".join(ARGUMENTS), HEADER))


def check(body, compiled=False, **changed):
    exec(function_text(body, ", ".join(ARGUMENTS), HEADER), names := {})
    kernel = kernel_of(body)
    for run in (kernel if compiled else lambda *args: run_ir(kernel, *args), kernel.interpret):
        ours, theirs = (copy.deepcopy([*(ARGUMENTS | changed).values()]) for _ in range(2))
        with np.errstate(all="ignore"):
            assert_alike(run(*ours), names["f"](*theirs))
        assert_alike(ours, theirs)


COMPLEX = [
    "return z + 1, 2 - z, z * z[::-1], z / z[::-1], 1 / z, -z, z**2, z**5, z**-2, z**0.5, 2**z, z ** z[0], z * x[:4]",
    "return abs(z), np.angle(z), z.conj(), z.real, z.imag, x.real, x.imag, z == z[0], z != 0, np.isfinite(z)",
    "return np.exp(z), np.log(z), np.sqrt(z), np.sin(z), np.cos(z), np.tan(z), np.sinh(z), np.cosh(z), np.tanh(z)",
    "return m * 1j, k * 1j, m[0] + z, m.astype(np.complex64) / 3j, np.complex64(z[0]) * 2.0, complex(x[0], n)",
    "return z.sum(), z.mean(), z.var(), z.prod(), np.linalg.norm(z), z @ z, m @ z, np.outer(z, z) @ np.outer(z, m[0])",
    "total = 0 ;; for v in z: ;; > total += v * v ;; return total",
    "w = 0j ;; for i in range(n): ;; > w = w * w + z[1] / 4 ;; > if abs(w) > 2: break ;; return w, i",
    "a, b = z[0], z[1] ;; for i in range(n): ;; > a, b = b * 1j, a + b ;; a = abs(a) ;; return a, b",
    "z[0] *= z[1] ;; z[1:] += 2j ;; z.real[2] = 9 ;; z.imag *= 2 ;; z[3] = z[3].imag + 1j * z[3].real ;; z[::-1] = z",
    "y = np.zeros((2, 4), complex) ;; y[0] = z ;; y[1, 1:] = 3 ;; return y.T, y.reshape(4, 2).imag, y.astype(bool)",
    "return np.where(x[:4] > 0, z, 0), z[0] if x[0] > 0 else 1, np.array([1j, 2]), np.full(2, 1j), z[k], z[z.real > 0]",
    "return cmath.exp(z[0]), cmath.sqrt(-4), cmath.polar(z[1]), cmath.rect(2, x[0]), 1j**n, np.power(z[0], n / 2)",
]
INDEXING = [
    "i = np.array(1) ;; row, same = m[i], m[i[()]] ;; row[0] = 9 ;; same[1] = 8 ;; m[i] += 1 ;; return row",
    "i = k[0, ...] ;; a, b, c = m[:, i], x[i, ...], x[i:] ;; m[0] = x[2] = 0 ;; return a, b, c",
    "a, b = m[np.copy(k[0])], m[np.argmax(k)] ;; m[:] = 0 ;; return a, b",
    "return x[k], m[k], m[:, k], m[k, k], m[k[:, None], k[:2]], m[1, k], m[[0, 2]], m[..., [1]], m[None, k, 1:]",
    "t = m.reshape(3, 2, 2) ;; j = k % 2 ;; return t[k, :, j], t[:, j, j], t[1, :, j], t[k, ..., j], t[:, 0, j]",
    "return x[x > 0], m[m > 0], m[m[:, 0] > 0], m[:, m[0] > 0], x[x > 9], m[m[:, 0] > -9, k[:3]], x[range(2)]",
    "return np.nonzero(m > 0), np.flatnonzero(k), np.argwhere(m < 0), np.where(x > 0), np.extract(m > 0, m)",
    "x[k] = m[0] ;; m[k, 1] = x[:4] ;; m[:, k] = 0.5",
    "x[k] += 1 ;; m[k[:2]] *= m[:2] ;; x[k[:3]] = x[:3] ;; k[k] = np.arange(4)",
    "x[x > 0] = 0 ;; m[m < 0] *= -2 ;; m[m[:, 0] > 1] = m[0] + 1 ;; k[k > 0] += 1",
    "up = x > 0 ;; x[up] = np.sqrt(x[up]) + n ;; k[k != 0] = 12 // k[k != 0] ;; x[~up] = x[~up][::-1]",
    "x[x[::-1] > 0] = -1 ;; m[m > 0] = m[m > 0].mean() ;; m[m < 0] = np.arange((m < 0).sum())",
    "y = x[k] ;; x[:] = 0 ;; y[0] = 5 ;; return y, (x[:4] + y)[k].sum()",
    "return x[x > 0] * m.ravel()[:7][x > 0], x[slice(1, n)], m[(slice(None), 1)], m.flat[5], 2 in k",
    "a, b = m[1:].strides ;; return a, np.lib.stride_tricks.as_strided(m[1:], (2, 2, 3), (a, b, b)) + 1",
    "y = np.zeros((2, 3)) ;; y.shape = 6 ;; y[k] = 1 ;; np.multiply(y, 2, y) ;; m.flat[::5] = 0 ;; return y",
]
LENGTHS = [
    "t = x > 0 ;; a = x[t] ;; t[0] = not t[0] ;; b = x[t] * x[::-1][t] ;; x[t] = b ;; t[:] = x < 0 ;; return a, x[t]",
    "t = x > 0 ;; a = x[t].sum() ;; for i in range(n): ;; > a += x[t].sum() ;; > t[i] = ~t[i] ;; return a, x[t]",
    "return x[x > 0] + x[x == x[0]], x[x > 0] * x[~(x <= 0)], x[: k[0]] - m[0, : k[0] - 1]",
    "t = 0 ;; for v in k: ;; > a = np.ones((v + 2, 4 - v)) * x[v] ;; > a[0] = 3 ;; > b = a.T * 2 ;; > t += b.ravel()[1]"
    " + (b @ a).sum() + a.reshape(4 - v, -1)[1, 0] + (a * 1j)[-1, 1:].imag.sum() ;; return t",
    "for i in range(3): ;; > m[:] = (m.reshape(3, 2**i, 2 ** (2 - i)) + np.ones((2**i, 2 ** (2 - i)))).T.reshape(3, 4)",
    "c = int((x > 0).sum()) ;; y = np.ones((c, 2)) ;; return y, x[:c], (np.arange(c), None), np.zeros((c, c + 1))",
    "t = 0.0 ;; for i in range(7): ;; > t += np.full(i * 300, x[i]).sum() ;; return t",
    "a = [] ;; for v in x: ;; > if v > 0: a.append(v) ;; return np.array(a), len(a), a[-1], sum(a), max(a), a",
    "a = [0] ;; for v in k: a.append(v) ;; return np.array(a), a[0] + k[0], a[1] * 2, 2 in a, a.index(2), a.count(2)",
    "a = [(1, 0.5)] ;; while len(a) < 300: ;; > i, v = a[-1] ;; > a.append((i + 1, v + i)) ;; return np.array(a)",
    "a = [n] ;; t = 0 ;; while a: ;; > v = a.pop() ;; > t += v ;; > if v: a += [v - 1, v // 3] ;; return t",
    "a = list(k) ;; a.insert(k[0], 9) ;; a.reverse() ;; a.remove(2) ;; a[k[1]] += 4 ;; return a.pop(k[0]), np.array(a)",
    "a = [] ;; for row in m: a.append(row * 2) ;; return np.array(a), a[1], np.sum(a)",
    "a = [v * v for v in x[x > 0]] ;; b = [i for i in range(k[0] + 3) if i % 2] ;; return np.array(a), x[b]",
    "return np.array([i * x[0] for i in range(200)]), np.array([[i, j] for i in range(2) for j in range(2)])",
    "a, b = [], [] ;; for i in k: ;; > a.append((i, x[i])) ;; > b.append([i, 2]) ;; return a[::-1], np.array(b[1:])",
    "def grow(to): to += [2] ;; a = [1] ;; b = (a, 2) ;; a *= 2 ;; grow(a) ;; return len(b[0])",
    "a = [1.5] ;; for v in x: a.append(v) ;; a.extend(v for v in x[:2]) ;; a.extend([i for i in k]) ;; return a",
    "a = [n] ;; while a: ;; > b = [] ;; > for v in a: ;; >> if v: b += [v // 2, 0] ;; > a = b ;; > x[0] += len(a)",
    "for i in range(40): ;; > if i < 2: x[0] += np.ones(i * i).sum() ;; > x[1] += np.ones(i * i).sum()",
    "s = list(m.shape) ;; t = s ;; s[0] = 2 ;; s.append(1) ;; return np.zeros(t), len(t)",
    "def add(to, v): ;; > if v > 0: to.append(v) ;; a = [] ;; for v in x: add(a, v) ;; return np.asarray(a)",
]
LISTS = [
    "s = [2, 3, 4] ;; s.append(s.pop() * s.pop()) ;; a = [1, 2, 3] ;; a[0] += a.pop() ;; return s, a + [a.pop()]",
    "a = [[0, 0], [1, 1]] ;; r = a[0] ;; for i in range(n): r[0] += 1 ;; for r in a: r[1] = 7 ;; return a[0][0], r[1]",
    "a = ([], []) ;; p, q = a ;; for i in range(n): p.append(i) ;; return len(a[0])",
    "a = [[] for _ in range(2)] ;; for v in k: a[v % 2].append(v) ;; return a[0], a[1]",
    "a = [1, 2] ;; c = a ;; if x[0] < 0: c = [5, 6] ;; a[0] = 7 ;; return c[0]",
    "a = [1, 2, 3] ;; for i, v in enumerate(a): ;; > if i < 2: a[i + 1] += v ;; return a",
    "a = [1.0, 2.0, 3.0] ;; x[x > 0] = a.pop() ;; b = [x, x * 2] ;; b.pop()[-1] = 9 ;; return len(a), len(b)",
    "a = [[1], [2]] ;; r = a[0] ;; a[0] += [4] ;; return len(r)",
    "a = [1, 2] ;; def g(v, to=a): return len(to) + v ;; a.append(3) ;; return g(0)",
    "y = x.copy() ;; def g(p=y): return p[0] ;; for i in range(n): y = y * 2 ;; return g(), y",
    "def g(): ;; > x[:] = -x ;; > return 1.0 ;; x[x > 0] += g()",
    "y = np.zeros(1) ;; for j in range(n): y = np.concatenate([y, np.ones(j * 9)]) ;; return y.sum()",
]
VARIABLES = [
    "a, b = x, x.copy() ;; for t in range(n): ;; > b[1:] = a[:-1] + a[1:] ;; > a, b = b, a ;; return a, b.sum()",
    "a, b, c = m ;; for t in range(n): ;; > c[:] = a - b ;; > old = a ;; > a = b ;; > b = c ;; > c = old ;; return a",
    "a, b = x, x * 2 ;; while a[0] < 9: ;; > b += a + 1 ;; > a, b = b, a ;; > if b[0] > 5: break ;; b[0] = 0",
    "a, b = x, k * 1.0 ;; if x[0] > 0: a, b = b, a ;; a[0] = 9 ;; return a, len(b)",
    "v = x ;; while len(v) > 1: ;; > v[0] += v[-1] ;; > v = v[1:-1] ;; return v",
    "row = m[0] if x[0] > 0 else m[2] ;; row += 1 ;; col = m[:, 0] if x[1] > 0 else x[:3] ;; col[:] = 0",
    "best = None ;; for row in m: ;; > if best is None or row[0] > best[0]: best = row ;; best[1] = 9",
    "total = 0 ;; for row in m: total = total + row ;; return total * np.ones(4, 'float32')",
    "y = x ;; for t in range(3): y = y[y > y.min()] * 2 ;; return y",
    "y = np.zeros(0) ;; for v in k: y = np.concatenate([y, x[: v + 1]]) ;; return y",
    "for i in range(n): y = x * i ;; return y",
    "p = (0, x[0]) ;; for i in range(7): ;; > if x[i] > p[1]: p = (i, x[i]) ;; return p",
    "p = (x, (1, 2)) ;; for i in range(n): p = (p[0] + p[1][0], p[1][::-1]) ;; return p",
    "r = range(3) if x[0] > 0 else range(6, 0, -2) ;; t = 0 ;; for i in r: t = 10 * t + i ;; return t",
    "for i in range(3): ;; > r = range(i) if x[i] > 0 else range(4, i, -1) ;; > for j in r: m[i, j - 1] += j",
    "g = np.exp if x[0] > 0 else np.cos ;; return g(x)",
    "def pick(v): ;; > if v[0] > 0: return v[:2] * 2 ;; > return v[1:] ;; return pick(x) + 1, pick(-x)",
    "if x[0] > 0: return x[:2], 1 ;; return np.zeros(0), 2",
    "def f(v, s=2, *r): return v * s + c + len(r) ;; c = 1 ;; a = f(x) ;; c = 5 ;; return a, f(x, 3, 4), f(s=0, v=1)",
    "fs = [lambda v, i=i: v + i for i in range(2)] ;; def twice(g, v): return g(g(v)) ;; return twice(fs[1], x)",
    "p = Pair(x[0], b=k) ;; q = Pair(1) ;; return p.a + q.b, p[1], isinstance(p.a, float), isinstance(k, np.ndarray)",
    "t = 0.0 ;; for i in range(2): t += (x, m[0])[i].sum() ;; return t, (x, m[1])[k[1]][2]",
    "both, j = (x, m[0] * 1.0), 0 ;; while both[0][0] < 9: ;; > both[j][0] += 1 + both[1 - j][1] ** 2 ;; > j = 1 - j",
    "both, j = (x, m[0]), 0 ;; for _ in (1, 2): ;; > while both[j][0] < 3: ;; >> both[j][0] += 2 ;; >> j = 1 - j",
    "def g(v): ;; > if v > 0: return None, 'up' ;; > return -v, 'down' ;; a, b = g(x[0]) ;; return a or 0, b == 'up'",
]


@pytest.mark.parametrize("body", COMPLEX + INDEXING + LENGTHS + LISTS + VARIABLES)
def test_programs(body):
    check(body)


@pytest.mark.parametrize(
    ("body", "count"),
    [
        ("y = x[x > 0] ;; c = len(y) ;; return np.zeros(2 * c + 1).sum(), np.ones(y.size // 2).sum()", 0),
        ("a = [] ;; for v in x: ;; > if v > 0: a.append(v) ;; return np.array(a).sum()", 0),
        ("for i in range(7): x[i] = np.ones(i + 1).sum()", 0),
        ("return np.ones(k[0]).sum()", 1),
    ],
)
def test_only_a_length_with_no_bound_needs_a_capacity(body, count):
    assert translation_of(kernel_of(body), *ARGUMENTS.values()).capacities == count


@pytest.mark.parametrize(("count", "scalars"), [(16, 1), (17, 0)])
def test_an_argument_that_ends_many_slices_is_compiled_in(count, scalars):
    kernel = kernel_of(" ;; ".join(["x[:n] = 1"] * count))
    assert len(translation_of(kernel, *ARGUMENTS.values()).program.scalars) == scalars


def test_a_named_tuple_is_returned_as_one():
    kernel = kernel_of("return Pair(x + 1, m + 1)")
    assert [kernel(*ARGUMENTS.values()).b.shape for _ in range(2)] == [(3, 4)] * 2


def test_pairs_from_a_short_slice_of_a_long_tensor():
    kernel = hybrid.kernel(lambda x, k: (x[: k[0], None] * x[: k[0]]).copy())
    assert_alike(kernel(np.ones(2_000_000), np.array([3])), np.ones((3, 3)))


@pytest.mark.parametrize("body", VARIABLES[3:])
def test_the_other_paths(body):
    check(body, x=-ARGUMENTS["x"], n=2)


@pytest.mark.parametrize(
    "body",
    [
        "a, b = x * 1, x * 2 ;; for t in range(3): ;; > b[1:] = a[:-1] * a[1:] ;; > a, b = b, a ;; return a @ b",
        "y = x * 1 ;; y[y > 0] **= 2 ;; y[[0, 0, 3]] += x[:3] ;; return (y[y < 1] ** 2).sum() + x[[1, 1]].prod()",
        "a = [] ;; for v in x: ;; > if v > 0: a.append(v * v) ;; return np.cumsum(np.array(a)).sum()",
    ],
)
def test_gradients_and_the_gpu(body, gpu):
    exec(text := function_text(body, "x", HEADER), names := {})
    x, f, kernel = ARGUMENTS["x"], names["f"], hybrid.kernel(text)
    slopes = [(f(x + step) - f(x - step)) / 2e-6 for step in 1e-6 * np.eye(len(x))]
    np.testing.assert_allclose(hybrid.grad(kernel)(x), slopes, atol=1e-6)
    assert_alike(kernel(hybrid.Tensor(x).to("cuda")).item(), f(x))


def test_a_length_in_floats_on_run_time_sizes():
    kernel = hybrid.kernel(lambda v: np.arange(0.0, len(v), 1.0) * v)
    for size in (40, 41, 43, 47):
        assert_alike(kernel(np.ones(size)), np.arange(float(size)))


FOUND = "a, pairs = [i for i in range(7) if x[i] > n], [(v, v) for v in m.flat if v > n] ;; "


@pytest.mark.parametrize(
    "body",
    [
        "return np.array(a), np.asarray(pairs), np.sort(a), np.array(a, 'int8'), np.array(pairs).astype(complex), x[a]",
        "p = np.array(pairs) ;; return len(p), p.size, p.shape[0], sum(u for u, v in p), np.array(a).shape, p.copy()",
        "return np.array(a, int).sum(), np.array(pairs, 'float64').reshape(-1, 2), np.array([v * 1j for v in a])",
    ],
)
@pytest.mark.parametrize("n", [0, 9])
def test_an_array_of_an_empty_list_is_a_vector_of_floats(body, n):
    check(FOUND + body, n=n)


@pytest.mark.parametrize(
    "body",
    [
        "return np.concatenate([k, a])",
        "return k[:1] + a",
        "return np.array(pairs).ndim",
        "return np.array(a)[::-1]",
        "b = np.arange(2) ;; for _ in range(n): ;; > b = np.array(a) ;; return b",
    ],
)
def test_an_empty_list_raises_where_its_dtype_or_rank_would_show(body):
    check(FOUND + body, n=0)
    with pytest.raises(ValueError, match="this list is empty"):
        run_ir(kernel_of(FOUND + body), *(ARGUMENTS | {"n": 9}).values())


def test_an_array_of_an_empty_list_is_no_index_though_the_list_itself_is():
    def by_array(x, keep):
        return x[np.array([i for i in range(len(keep)) if keep[i]])]

    def by_list(x, keep):
        return x[[i for i in range(len(keep)) if keep[i]]]

    x, some, none = np.arange(3.0), np.array([True, False, True]), np.zeros(3, bool)
    assert hybrid.kernel(by_array)(x, some).tolist() == [0, 2]
    assert hybrid.kernel(by_list)(x, none).tolist() == []
    with pytest.raises(ValueError, match="list is empty"):
        hybrid.kernel(by_array)(x, none)
