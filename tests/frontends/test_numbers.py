"""Where a number could silently differ from plain Python's: each case gives NumPy's answer, or raises."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hybrid
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import FLOAT64
from hybrid.ir.printer import show
from hybrid.ir.traversal import find, loops_in, walk
from tests.support.agreement import function_text, run_ir
from tests.support.devices import on_gpu
from tests.support.stages import canonical
from tests.support.undecorated import undecorated

f32, i8, i32, i64, u8 = np.float32, np.int8, np.int32, np.int64, np.uint8
STAMPS = i64([1700000000123456790, 1700000000123456789])
EACH = "y = np.zeros(len(x), '{}') ;; for i in range(len(x)): ;; > {} ;; return y".format


def both(body, *args, parameters="x"):
    """From the kernel, and from the undecorated function."""
    source = function_text(body, parameters)
    return [
        run(*(np.copy(a) if isinstance(a, np.ndarray) else a for a in args))
        for run in (hybrid.kernel(source), undecorated(source))
    ]


UNFUSED = [
    "return np.sqrt(x * x - x * x)",
    "y = x * x ;; y -= x * x ;; return y",
    "y = x.copy() ;; for i in range(len(x)): y[i] -= 0.3 * x[i] ;; return y",
    EACH("float32", "t = -(x[i] * 0.3) ;; > t += x[i] * 0.3 ;; > y[i] = t"),
    "t = x[0] ;; for _ in range(200): t += 2.9 * t * (1 - t) ;; return t",
    "y = x * x ;; for _, i in grid((2, len(x))): ;; > y[i] -= x[i] * x[i] ;; > y[i] = abs(y[i]) ** 0.5 ;; return y",
    "y = x.copy() ;; for _ in range(2): ;; > y[:] = x * x ;; > y -= x * x ;; > x[0] = y[1] + 1 ;; return y",
]


@pytest.mark.parametrize("body", UNFUSED)
def test_only_an_accumulation_fuses_its_multiply(body):
    assert_array_equal(*both(body, np.random.default_rng(0).random(100, f32)), strict=True)


@pytest.mark.parametrize("body", UNFUSED[:3])
def test_nor_does_a_gpu_fuse_any_other(body, gpu):
    x, source = np.random.default_rng(0).random(40, f32), function_text(body)
    assert_array_equal(hybrid.kernel(source)(on_gpu(x)).asnumpy(), undecorated(source)(x), strict=True)


def test_fusion_makes_no_multiply_add():
    x = np.random.default_rng(0).random(100, f32)
    assert not hybrid.jit(lambda a, b: a * a - b * b)(x, x.copy()).any()


@pytest.mark.parametrize(
    "body",
    [
        "t = 0.0 ;; for v in x: t += v * v ;; return t",
        "t, i = 0.0, 0 ;; while i < 5: ;; > t += x[i] * x[i] ;; > i += 1 ;; return t",
        "y = np.zeros(20, 'float32') ;; for i, r in grid((9, 3)): y[i + r] += x[i] * x[r] ;; return y",
        "for k in range(9): ;; > x[k] /= 2 ;; > for i in range(k + 1, 9): x[i] -= x[k] * x[k]",
    ],
)
def test_a_reduction_may_still_fuse(body):
    assert find(canonical(function_text(body), np.ones(9, f32)).body, ir.Update)


# A body for f(x), and its argument.
SAME = {
    "math has Python's range": ("return math.log(math.exp(x[0]) + 1)", f32([100])),
    "and gives a Python float": (
        "return (math.sqrt(x[0]) * x[0], math.pow(x[0], 30), math.fabs(x[0]) / 3)",
        f32([1e3]),
    ),
    "of any dtype": ("return math.sqrt(x[0]), math.hypot(x[0], x[0])", u8([200])),
    "NumPy's functions give NumPy's numbers": ("return x[0] * np.abs(-2), x[0] * np.sqrt(2.0)", u8([200])),
    "round gives an exact number": ("t = 2**24 ;; for v in x: t += round(v) ;; return t", f32([0.9, 1.2, 2.5])),
    "a minimum from infinity": ("t = math.inf ;; for v in x: t = min(t, v) ;; return t", STAMPS),
    "a search from infinity": (
        "t, at = math.inf, -1 ;; for i, v in enumerate(x): ;; > if v < t: t, at = v, i ;; return int(t), at",
        STAMPS,
    ),
    "a maximum from a float zero": ("t = 0.0 ;; for v in x: t = max(t, v) ;; return int(t) - 1", STAMPS),
    "a literal beside bytes": (EACH("int64", "v = x[i] if x[i] else 200 ;; > y[i] = v * 2"), u8([0, 1, 200])),
    "a literal from max": (EACH("int64", "y[i] = max(x[i], 100) + 100"), i8([5, 100, 101])),
    "a literal from a call": (EACH("int64", "y[i] = (sum((x[i],)) if x[i] else 100) * 3"), i8([0, 7])),
    "two dtypes": (EACH("int64", "v = x[i] if i else np.int16(x[i]) ;; > y[i] = v * v"), u8([200, 200])),
    "a Python float beside float32": (EACH("float64", "y[i] = x[i] if x[i] > 0 else 0.1"), f32([0, 0.1])),
    "a clipped probability": (EACH("float32", "y[i] = 1 - min(1 - 1e-9, x[i])"), f32([1, 0.5])),
    "a large float beside float32": (EACH("float64", "v = x[i] or 1e30 ;; > y[i] = v * v"), f32([0, 3])),
    "a large int beside float32": (EACH("int64", "y[i] = int(x[i] if x[i] else 2**24 + 1)"), f32([0, 3])),
    "a byte sum that fits": ("t = 0 ;; for v in x: t += v ;; return t, sum(x)", i8([100, 100, -120])),
    "a byte sum that is meant to wrap": ("t = np.uint8(0) ;; for v in x: t += v ;; return t", u8([200, 200])),
    "a checksum": ("t = 0 ;; for v in x: t = (t + v) & 255 ;; return t", u8([200, 200])),
    "a hash": ("h = 1 ;; for v in x: h = (h * 6364136223846793005 + int(v)) & 0xFFFFFFFF ;; return h", u8([7, 9, 4])),
    "a hash of a counter": (EACH("int64", "y[i] = (i * 6364136223846793005 + 1) % 2**48"), u8([0] * 9)),
    "a mask in the next statement": (
        "h = 7 ;; for v in x: ;; > h = h * 25214903917 + 11 ;; > h &= (1 << 48) - 1 ;; return h",
        u8([0] * 5),
    ),
    "a mask of 64 bits": ("return (int(x[0]) * 31) & 0xFFFFFFFFFFFFFFFF, int(np.uint64(x[1]) << 63) & 255", u8([3, 1])),
    "a byte sum that is masked": ("t = 0 ;; for v in x: t += v ;; return t & 0xFF", u8([200, 200])),
    "a guarded power": ("t = 0 ;; for i in range(100_000): ;; > if i < 9: t += i**4 ;; return t", u8([0])),
    "round gives an int": ("return np.int64(2**60 + 1) + round(x[0]), np.uint8(200) * round(x[0])", f32([3.2])),
    "a clamped factor of a huge float": ("return max(x[0], 0.0) * math.exp(x[1])", f32([-2, 100])),
    "a huge factor of a zero start": (
        "h = 0.0 ;; for i in range(2): ;; > a = math.exp(x[i]) ;; > h = a * h + x[i] ;; return h",
        f32([100, 0]),
    ),
    "an infinite factor of a zero start": (
        "h = 0.0 ;; for i in range(2): h = math.exp(x[i]) * h + x[1] ;; return math.isnan(h)",
        f32([np.inf, 0]),
    ),
    "a negative int is compared with a uint64": (
        "v = -1 ;; if x[0] < 1: v = x[0] ;; return x[0] > v",
        np.array([5], np.uint64),
    ),
    "max compares in float32": (
        "v = 1e-50 ;; if x[0] > 1: v = np.int64(x[0]) ;; return float(max(x[0], v)) * 1e50",
        f32([0]),
    ),
    "a product of clamped factors": ("t = 1.0 ;; for v in x: t *= min(0.9, v) ;; return math.log(t)", f32([1] * 2000)),
    "constants are exact": ("a = 2**62 ;; b = a * 4 ;; return b // 8", u8([0])),
    "a cell is divided as a number": ("x[0] /= 2 ;; return x[0]", i32([7])),
    "an array is narrowed in place": ("x += np.int64(300) ;; return x", i8([1])),
    "clip takes any bounds": ("return np.clip(x, -5, 300), x.clip(3, 1000)", u8([0, 255])),
    "a list with one name grows": ("a = [1] ;; for v in (2, 3): a += [v] ;; a *= 2 ;; return sum(a)", u8([0])),
    "a copy of a list is another": ("a = [1] ;; b = a[:] ;; a += [2] ;; return len(b)", u8([0])),
    "an extent is 1 only at run time": (
        "for k in range(4): x[k + 1 :] -= x[k + 1 :, k : k + 1] * x[k : k + 1] ;; return x",
        np.arange(16).reshape(4, 4),
    ),
    "either of two may be": (
        "t = 0 ;; for k in range(1, 4): t += (x[:k] * x[: 1 + (k == 1) * 4]).sum() + (x[: k % 2] + x[:1]).sum() "
        ";; return t",
        np.arange(1, 6),
    ),
}


@pytest.mark.parametrize("name", SAME)
def test_the_answer_is_numpys(name):
    body, x = SAME[name]
    source = function_text(body)
    kernel, wanted = hybrid.kernel(source), undecorated(source)(x.copy())
    for found in (kernel(x.copy()), kernel.interpret(x.copy())):
        for a, b in zip(*(each if isinstance(each, tuple) else (each,) for each in (found, wanted)), strict=True):
            is_float = np.asarray(b).dtype.kind == "f"
            assert np.asarray(a).tolist() == (
                pytest.approx(np.asarray(b).tolist(), rel=1e-15, abs=0) if is_float else np.asarray(b).tolist()
            )


NUMPY_RAISES = {
    "a literal": ("return x[0] + 300", u8([1])),
    "a negative literal": ("return x & -1", u8([1])),
    "a size": ("return x[0] * len(x)", np.ones(200, i8)),
    "a counter": (EACH("int64", "y[i] = x[i] * i"), np.ones(300, u8)),
    "a modulus": ("return x[0] % 256", u8([1])),
    "a store": (EACH("uint8", "y[i] = i"), np.ones(300)),
    "a fill": ("return np.full(3, -1, 'uint8')", u8([1])),
    "a cast": ("return np.int8(int(x[0]))", u8([200])),
    "a maximum": ("return np.maximum(x, 300)", u8([1])),
    "a wider number in a signed cell": (EACH("int8", "y[i] = x[i]"), i64([1, 300])),
    "a wider sum in a signed cell": (
        "y = np.zeros(1, 'int32') ;; for v in x: y[0] += v ;; return y",
        np.full(9, 2**29),
    ),
    "a float in a signed cell": (EACH("int8", "y[i] = x[i]"), f32([1, 128])),
    "NaN as an int": (EACH("int64", "y[i] = int(x[i])"), f32([1] * 20 + [math.nan])),
    "infinity as an int": ("t = math.inf ;; if x[0]: t = x[0] ;; return int(t)", i64([0])),
}


@pytest.mark.parametrize("name", NUMPY_RAISES)
def test_an_integer_that_does_not_fit_raises(name):
    body, x = NUMPY_RAISES[name]
    source = function_text(body)
    for run in (undecorated(source), hybrid.kernel(source).interpret):
        with pytest.raises((OverflowError, ValueError)):
            run(x)
    with pytest.raises(OverflowError, match=r"does not fit|too large"):
        hybrid.kernel(source)(x)


@pytest.mark.parametrize("name", ["a counter", "NaN as an int"])
def test_and_raises_on_a_gpu(name, gpu):
    body, x = NUMPY_RAISES[name]
    with pytest.raises(OverflowError):
        hybrid.kernel(function_text(body))(on_gpu(x)).asnumpy()


# A body for f(x, n), an n for which it fits, and one for which the kernel raises although Python goes on.
BEYOND_US = {
    "a product": ("t = 1 ;; for i in range(1, n): t *= i ;; return t", 21, 22),
    "a recurrence": ("a, b = 0, 1 ;; for i in range(n): a, b = b, a + b ;; return b", 91, 92),
    "a shift": ("return 1 << n", 62, 63),
    "a power": ("return 3**n", 39, 40),
    "a window": ("return sum(min(i + n, 3) for i in range(3))", 2**63 - 3, 2**63 - 1),
    "a sum of data": ("return sum(int(v) << 55 for v in x[:n])", 2, 3),
    "a byte sum": ("t = 0 ;; for v in x[:n]: t += v ;; return t", 2, 3),
    "a built-in byte sum": ("return sum(v for v in x[:n])", 2, 3),
    "a byte sum in a tuple": ("t = k = 0 ;; for v in x[:n]: t, k = t + v, k + 1 ;; return t", 2, 3),
    "a conditional byte sum": ("t = 0 ;; for v in x[:n]: t = t + v if v > 3 else t ;; return t", 2, 3),
    "an unrolled byte sum": ("t = 0 ;; t = t + x[0] + x[1] ;; t = np.uint8(n) + t ;; return t // 2", 55, 56),
    "an int64 among floats": ("return np.int64(n) if x[0] else 0.5", 2**53, 2**53 + 1),
}


@pytest.mark.parametrize("name", BEYOND_US)
def test_a_result_that_would_be_wrong_raises(name):
    body, fits, too_large = BEYOND_US[name]
    source, x = function_text(body, "x, n"), u8([100, 100, 100])
    kernel = hybrid.kernel(source)
    assert run_ir(kernel, x, fits).item() == undecorated(source)(x, fits)
    with pytest.raises(OverflowError, match=r"np.int64\(0\)" if "byte" in name else None):
        kernel(x, too_large)


def test_a_search_that_ends_early_is_not_checked_to_its_end():
    body = "for i in range(2, n): ;; > if i * i > n: return 0 ;; > if n % i == 0: return i ;; return 0"
    assert hybrid.kernel(function_text(body, "n"))(3**39) == 3


@pytest.mark.parametrize(
    "body",
    [
        "x /= 2",
        "x[1:] += 0.5",
        "y = np.zeros(3, 'uint8') ;; y += x",
    ],
)
def test_an_update_that_cannot_be_in_place_is_refused(body):
    with pytest.raises(hybrid.CompileError, match="in place"):
        hybrid.kernel(function_text(body))(np.arange(3))


# Each is one loop with no check of an integer, no float64 and no record of a variable's type.
EVERYDAY = [
    ("t = 0.0 ;; for v in x: ;; > if v > 0: t += v ;; return x[0] * sqrt(t / len(x) + 1e-5)", f32),
    ("t = -3e38 ;; for v in x: t = max(t, v) ;; return t * 0.5", f32),
    (EACH("float32", "y[i] = min(max(x[i] + 3, 0), 6) / 6"), f32),
    (EACH("float32", "y[i] = math.exp(x[i])"), f32),
    (EACH("float32", "c = math.cos(x[i]) ;; > y[i] = x[i] * c + c * x[0]"), f32),
    (EACH("float32", "y[i] = x[i] / (math.sqrt(x[i]) if x[i] > 0 else 1.0)"), f32),
    (EACH("float32", "y[i] = round(x[i]) * x[0]"), f32),
    (EACH("float32", "v = min(max(x[i], 0), 1.5) ;; > d = v - int(v) ;; > y[i] = (1 - d) * d"), f32),
    (EACH("float32", "y[i] = x[i] * np.log(max(x[i], 0.5))"), f32),
    ("t = math.inf ;; for v in x: t = min(t, v) ;; return t", i64),
    ("t = 0 ;; for v in x: t += max(v, 0) ;; return t", i32),
    (EACH("int32", "y[i] = x[i] * (i + 1) + len(x)"), i32),
    (EACH("uint8", "y[i] = min(max(int(x[i]) + 5, 0), 255)"), i32),
    ("t = 0 ;; for v in x: t += int(v) ;; return t", i32),
]


@pytest.mark.parametrize(("body", "dtype"), EVERYDAY)
def test_everyday_code_pays_for_none_of_this(body, dtype):
    x = np.arange(1, 20).astype(dtype) // 3 if dtype is not f32 else np.linspace(-1, 2, 19, dtype=f32)
    inside = [node for loop in loops_in(canonical(function_text(body), x).body) for node in walk(loop)]
    assert not any(getattr(node, "dtype", None) is FLOAT64 for node in inside)
    assert not any(isinstance(node, ir.Check) and node.dtype.is_integer for node in inside)
    assert "_kind" not in "".join(map(show, inside))
    assert_allclose(*both(body, x), rtol=2e-6)


@pytest.mark.parametrize(
    "step",
    [
        "t += np.sqrt(max(v, 0))",
        "t -= np.log(max(v, 1e-7))",
        "t += min(v, cap)",
        "t += v if v > 0 else math.exp(v) - 1",
        "t += v if v > 0 else np.float64(v)",
        "y[0] += v if v > 0 else np.float64(v)",
        "y[0] -= np.log(max(v, cap / 9))",
    ],
)
def test_a_sum_of_terms_whose_type_varies_is_a_reduction(step):
    source = function_text(f"t, y = 0.0, np.zeros(1, x.dtype) ;; for v in x: {step} ;; return t + y[0]", "x, cap")
    x = np.full(300_000, 0.9, f32)
    assert_allclose(hybrid.kernel(source)(x, 5.0), len(x) * float(undecorated(source)(x[:1], 5.0)), rtol=2e-6)


def test_a_size_that_makes_a_product_overflow_gets_its_own_code():
    kernel = hybrid.kernel(function_text("t = 0 ;; for i in range(len(x)): ;; > if i < 9: t = i**5 ;; return t"))
    assert [kernel(np.zeros(n, bool)) for n in (3, 4, 5, 6, 100_000)] == [32, 243, 1024, 3125, 8**5]


def test_a_long_sum_of_python_ints_is_checked():
    body = "t = 0 ;; for a, b in grid((n, n)): t += int(x[0]) ;; return t"
    short, long = (canonical(function_text(body, "x, n"), np.ones(1, "uint32"), n) for n in (1000, 50_000))
    assert not find(short.body, ir.Check) and find(long.body, ir.Check)


def test_a_gradient_flows_through_each_case():
    kernel = hybrid.kernel(function_text("t = 0.0 ;; for v in x: t += math.log(1 - min(1 - 1e-9, v)) ;; return t"))
    assert_allclose(hybrid.grad(kernel)(f32([0.5, 2])), [-2, 0])


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_the_greatest_integer_is_not_returned_as_a_float(dtype):
    @hybrid.kernel
    def first_or_half(x):
        return x[0] if x[0] > 0 else 0.5

    assert first_or_half(np.array([2**62], dtype)) == 2**62
    with pytest.raises(OverflowError, match="cannot be returned exactly"):
        first_or_half(np.array([np.iinfo(dtype).max], dtype))
