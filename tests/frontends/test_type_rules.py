"""The type of every value, and the rules for integers and floats."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest

import hybrid
from hybrid.ir.dtypes import DType
from tests.support.agreement import agreed, assert_same, function_text, run_ir

bf16, f16, f32, f64 = ml_dtypes.bfloat16, np.float16, np.float32, np.float64
i8, i16, i32, i64, u8, u32, u64 = np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint32, np.uint64
DTYPES = [dtype.numpy for dtype in DType]
NUMPY_DTYPES = [dtype for dtype in DTYPES if dtype != bf16]
OPERATORS = ["+", "-", "*", "/", "//", "%", "**", "&", "|", "^", "<<", ">>", "<", "<=", "==", "!="]


def numpy_results(expressions, **values):
    """Those of the expressions that NumPy defines, with its results."""
    results = {}
    for expression in expressions:
        try:
            results[expression] = eval(expression, {"np": np}, values)
        except TypeError:
            pass
    return results


@pytest.mark.parametrize("left", NUMPY_DTYPES, ids=str)
def test_promotion_is_numpys(left):
    expressions = [f"a {op} b" for op in OPERATORS] + ["np.minimum(a, b)", "np.maximum(a, b)"]
    for right in NUMPY_DTYPES:
        a, b = left.type(7), right.type(2)
        wanted = numpy_results(expressions, a=a, b=b)
        found = agreed(function_text(f"return {', '.join(wanted)}", "a, b"), a, b, strict=True)
        assert_same(found, list(wanted.values()))


@pytest.mark.parametrize("dtype", NUMPY_DTYPES, ids=str)
def test_python_numbers_are_weak(dtype):
    for weak, spelling in [(True, "True"), (2, "2"), (2, "b"), (2.0, "2.0"), (2.0, "b")]:
        pairs = [f"a {op} {spelling}" for op in OPERATORS] + [f"{spelling} {op} a" for op in OPERATORS]
        with np.errstate(all="ignore"):
            wanted = numpy_results(pairs, a=dtype.type(3), b=weak)
        found = agreed(function_text(f"return {', '.join(wanted)}", "a, b"), dtype.type(3), weak, strict=True)
        assert_same(found, list(wanted.values()))


@pytest.mark.parametrize("dtype", NUMPY_DTYPES[1:], ids=str)
def test_unary_functions_have_numpys_types(dtype):
    expressions = ["-a", "+a", "~a", "abs(a)", "np.sign(a)", "np.sqrt(a)", "np.exp(a)", "np.isnan(a)", "np.square(a)"]
    with np.errstate(all="ignore"):
        wanted = numpy_results(expressions, a=dtype.type(4))
    found = agreed(function_text(f"return {', '.join(wanted)}", "a"), dtype.type(4), strict=True)
    assert_same(found, list(wanted.values()), rtol=1e-3)


def extremes(dtype):
    low, high = DType.of(dtype).limits
    special = [math.nan, -math.inf, -0.0, 0.1, -2.5] if DType.of(dtype).is_float else [0, 1]
    return (
        np.array([low, high, *special]).astype(dtype)
        if "float" in dtype.name
        else np.array([low, high, *special], dtype)
    )


@pytest.mark.parametrize("left", DTYPES, ids=str)
def test_extreme_values_agree(left):
    body = (
        "y = output_tensor((len(a), len(b), 9), 'float64') ;; for i, j in grid(y.shape[:2]): ;; > p, q = a[i], b[j] ;; "
        "> y[i, j] = p + q, p * q, p / q, p < q, p == q, max(p, q), p // q if q else 0, p % q if q else 0, q > 0.1 ;; "
        "z = output_tensor(a.shape, b.dtype) ;; z[:] = a ;; return y, z"
    )
    kernel = hybrid.kernel(function_text(body, "a, b"), strict=True)
    for right in DTYPES:
        agreed(kernel, extremes(left), extremes(right))


# A body for f(a, b, n) with n = 300, the cells that a and b hold, and the result with its type.
RULES = {
    "literals are weak": ("return a[0] * 0.1", f32(1), 0, f32(0.1)),
    "arguments and sizes are weak": ("return a[0] / n * len(a)", f32(600), 0, f32(2)),
    "counters are weak": ("for i in range(3): t = a[0] * i ;; return t", i8(100), 0, i8(-56)),
    "math on weak values is weak": ("return a[0] * sqrt(n + 100) * float(b[0])", f32(1), f64(2), f32(40)),
    "weak values alone": ("return n / 8, n // 8, True + True", 0, 0, (f64(37.5), i64(37), i64(2))),
    "a cast is strong": ("return a[0] * np.float64(2), int32(n) + b[0]", f32(1), i8(1), (f64(2), i32(301))),
    "a store casts": ("a[0] = b[0] ;; return a[0]", i8(0), f32(-2.9), i8(-2)),
    "an accumulator adopts": ("t = 0.0 ;; for i in range(n): t += a[0] ;; return t", f32(1), 0, f32(300)),
    "so does what reads it": (
        "t = 0.0 ;; for i in range(n): ;; > u = t + b[0] ;; > t += a[0] ;; return float(u) == 300",
        f32(1),
        i16(1),
        True,
    ),
    "a reused name does not join": (
        "t = b[0] ;; u = t * 2 ;; t = a[0] ;; return t + 1, u",
        i8(127),
        f64(1),
        (i8(-128), f64(2)),
    ),
    "a known branch does not join": ("t = b[0] ;; if a.ndim == 1: t = a[0] ;; return t + 1", i8(127), f64(1), i8(-128)),
    "unrolled copies do not join": (
        "s = 0 ;; for x in (b, a): ;; > t = x[0] ;; > s = int(t + 1) ;; return s",
        i8(127),
        f64(1),
        i64(-128),
    ),
    "floor division": ("return a[0] // b[0], a[0] % b[0], -a[0] % -b[0]", i32(-7), i32(2), (i32(-4), i32(1), i32(-1))),
    "overflow wraps": ("return a[0] + 1, b[0] - 1", i32(2**31 - 1), u8(0), (i32(-(2**31)), u8(255))),
    "the one quotient that overflows": (
        "return a[0] // b[0], a[0] % b[0]",
        i64(-(2**63)),
        i64(-1),
        (i64(-(2**63)), i64(0)),
    ),
    "comparisons are exact": ("return a[0] > b[0], a[0] == 2**64 - 1, b[0] < n", u64(2**64 - 1), i8(-1), (True,) * 3),
    "a divisor is not wrapped": ("return a[0] // n", u8(200), 0, OverflowError),
    "a hash stays unsigned": (
        "h = 2166136261 ;; for v in a: h = (h ^ v) * 16777619 ;; return h",
        u32(97),
        0,
        u32(0xE40C292C),
    ),
    "zero divisor": ("return a[0] % b[0]", i32(1), i32(0), ZeroDivisionError),
    "negative power": ("return a[0] ** b[0]", i32(2), i32(-1), ValueError),
    "casts saturate": (
        "return int8(a[0]), uint8(-a[0]), int64(a[0]), int32(b[0])",
        f32(1e30),
        f32("nan"),
        (i8(127), u8(0), i64(2**63 - 1), i32(0)),
    ),
    "floats never raise": (
        "return a[0] / 0, log(a[0] - 1), sqrt(-n), 1 / (n - n)",
        f32(1),
        0,
        (f32("inf"), f32("-inf"), f64("nan"), f64("inf")),
    ),
    "min and max keep NaN": ("return max(a[0], b[0]), min(b[0], a[0])", f32(1), f32("nan"), (f32("nan"),) * 2),
    "a comparison skips NaN": ("m = a[0] ;; if b[0] > m: m = b[0] ;; return m", f32(1), f32("nan"), f32(1)),
    "parentheses are kept": ("return (a[0] + b[0]) - a[0]", f32(2**24), f32(1), f32(0)),
    "rounding": ("return round(a[0]), math.floor(-a[0]), int(-a[0])", f32(2.5), 0, (i64(2), i64(-3), i64(-2))),
    "infinity": ("return math.inf > a[0], ninf(a.dtype), float('inf')", f32(1), 0, (True, f32("-inf"), f64("inf"))),
    "bools": ("return a[0] + a[0], a[0] + 1, ~a[0], not a[0]", True, 0, (True, i64(2), False, False)),
}


@pytest.mark.parametrize("name", RULES)
def test_rule(name):
    body, a, b, wanted = RULES[name]
    assert_same(agreed(function_text(body, "a, b, n"), np.array([a]), np.array([b]), 300, compiled=True), wanted)


# Plain Python has no one type for these, and rounds 16-bit floats at every step.
COMPILED_RULES = {
    "branches join": ("t = a[0] ;; if b[0] < 0: t = b[0] ;; return t", i8(1), f32(1), f32(1)),
    "a constant widens": ("t = -1 ;; if a[0] > 9: t = a[0] ;; return t", u8(1), 0, i16(-1)),
    "a float constant widens": ("return 1e300 if a[0] > 0 else a[0]", f32(1), 0, f64(1e300)),
    "a copied constant widens": ("t = 1000 if b[0] else 0 ;; u = t if b[0] else a[0] ;; return u", i8(1), 1, i16(1000)),
    "max widens": ("return max(a[0], 300), min(a[0], n)", u8(1), 0, (i16(300), i32(1))),
    "halves are computed in float32": ("a[0] = a[0] + b[0] + b[0] ;; return a[0]", f16(2048), f16(1), f32(2050)),
    "so are bfloat16s": ("t = a[0] ;; for i in range(n): t += b[0] ;; return t", bf16(256), bf16(1), f32(556)),
    "a cast always rounds": ("return float16(a[0] + b[0]), bfloat16(n + 1)", f16(2048), f16(1), (f32(2048), f32(300))),
}


@pytest.mark.parametrize("name", COMPILED_RULES)
def test_compiled_rule(name):
    body, a, b, wanted = COMPILED_RULES[name]
    kernel = hybrid.kernel(function_text(body, "a, b, n"))
    assert_same(run_ir(kernel, np.array([a]), np.array([b]), 300), wanted)
    assert_same(kernel(np.array([a]), np.array([b]), 300), wanted)


@pytest.mark.parametrize(
    "body", ["return max(a[0], n)", "return n if n else a[0]", "if a[0] > 9: n = a[0] ;; return n"]
)
def test_a_join_never_wraps_a_run_time_integer(body):
    kernel = hybrid.kernel(function_text(body, "a, n"))
    assert [kernel(u8([1]), n) for n in (200, 300, 2**40)] == [200, 300, 2**40]


@pytest.mark.parametrize(("dtype", "stuck"), [(f16, 2048), (bf16, 256)])
def test_only_strict_rounds_each_step_of_a_reduction(dtype, stuck):
    def total(x):
        y = output_tensor(1, x.dtype)
        for v in x:
            y[0] += v
        return y

    x = np.ones(3072, dtype)
    assert agreed(total, x, strict=True, compiled=True)[0] == stuck
    assert hybrid.kernel(total)(x)[0] == 3072


def test_bfloat16_promotes_as_float16_does():
    wanted = {f16: f32, f32: f32, f64: f64, i8: bf16, i16: f32, i32: f64, bf16: bf16, float: bf16, int: bf16}
    for other, result in wanted.items():
        assert_same(agreed(lambda a, b: a * b, bf16(3), other(2), strict=True), result(6))


def test_strict_gives_the_bits_of_plain_python():
    def dot(a, b):
        total = 0.0
        for p, q in zip(a, b, strict=True):
            total += p * q + 0.1
        return total

    for dtype in (bf16, f16, f32, f64):
        agreed(dot, *np.random.default_rng(0).normal(size=(2, 200)).astype(dtype), strict=True, compiled=True)


def test_kahan_summation_survives():
    def kahan(x):
        total = lost = 0.0
        for v in x:
            term = v - lost
            new = total + term
            lost = (new - total) - term
            total = new
        return total

    assert agreed(kahan, f32([2**24, *itertools.repeat(1, 100)]), compiled=True) == 2**24 + 100


def test_a_constant_beyond_int64_is_never_wrapped_by_a_variable():
    least = hybrid.kernel(function_text("t = 10**19 ;; for v in a: t = v if v < t else t ;; return t", "a"))
    assert_same(least(u64([5, 3])), u64(3))
    least = hybrid.kernel(function_text("t = 10**19 ;; for v in range(n): t = v if v < t else t ;; return t", "n"))
    assert (least(3), least(0)) == (0, 10**19)


def test_an_explicit_cast_rounds_in_a_reduction():
    body = "t = float32(2**24) ;; for v in x: t = float32(t + v) ;; return t"
    assert agreed(function_text(body), np.ones(8), compiled=True) == 2**24
