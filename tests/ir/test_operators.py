"""Every operator and cast, in the table and in scalar and vector code, against NumPy on awkward values."""

import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import special

from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL, FLOAT32, FLOAT64, DType
from hybrid.ir.operators import OPERATORS
from hybrid.runtime import host, native
from tests.support.stages import interpreted, run_scheduled

COMPUTED = [dtype for dtype in DType if not dtype.is_half]
WIDTHS = [1, 8]


def in_float64(function):
    return lambda *args: function(*(arg.astype(np.float64) for arg in args)).astype(args[0].dtype)


def power(base, exponent):
    return in_float64(np.power)(base, exponent) if base.dtype.kind == "f" else base ** np.maximum(exponent, 0)


def rounded(function):
    return lambda x: function(x) if x.dtype.kind == "f" else x


def dot_product(*parts):
    def dot(*words):
        a, b = (word.view(part).reshape(len(word), -1).astype("int32") for word, part in zip(words, parts, strict=True))
        return (a * b).sum(1, "int32")

    return dot


def dot_bfloats(*words):
    a, b = (word.view(DType.BFLOAT16.numpy).reshape(-1, 2).astype("float32") for word in words)
    products = np.where(abs(a) < 2.0**-126, a * 0, a) * np.where(abs(b) < 2.0**-126, b * 0, b)
    return products[:, 0] + products[:, 1]


def log_gamma(x):
    return np.where(np.isinf(x), np.inf, np.where(abs(x) < 1e-300, -np.log(abs(x)), special.gammaln(x)))


def split_mix(word):
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9
    word = (word ^ word >> 27) * 0x94D049BB133111EB
    return word ^ word >> 31


EXACT = {
    **{name: getattr(np, name) for name in ("add", "mod", "square", "abs", "sign", "invert", "sqrt", "copysign")},
    **{name: getattr(np, name) for name in ("isnan", "isinf", "isfinite")},
    **{name: rounded(getattr(np, name)) for name in ("floor", "ceil", "trunc", "round")},
    **{name: getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor")},
    **{name: getattr(np.ndarray, f"__{name}__") for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    **{name: getattr(np.ndarray, f"__{name}__") for name in ("sub", "mul", "floordiv", "neg", "lshift", "rshift")},
    "div": np.divide,
    "min": np.minimum,
    "max": np.maximum,
    "cube": lambda x: x * x * x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "pow_half": lambda x: in_float64(np.power)(x, np.full_like(x, 0.5)),
    "lesser": lambda old, new: np.where(new < old, new, old),
    "greater": lambda old, new: np.where(new > old, new, old),
    "wrap": lambda index, extent: np.where(index < 0, index + extent, index),
    "dot_bytes": dot_product("uint8", "int8"),
    "dot_signed_bytes": dot_product("int8", "int8"),
    "dot_unsigned_bytes": dot_product("uint8", "uint8"),
    "dot_bfloats": dot_bfloats,
    "dot_halves": dot_product("int16", "int16"),
    "hash": split_mix,
    "to_bits": lambda x: x.view(f"u{x.itemsize}"),
    "from_bits": lambda x: x.view(f"f{x.itemsize}"),
    "bfloat16_from_bits": lambda x: x.view(DType.BFLOAT16.numpy),
    "stop_gradient": np.copy,
    "refuse_gradient": np.copy,
    "popcount": lambda x: np.bitwise_count(x.view(f"u{x.itemsize}")).astype(x.dtype),
}
_SAME_NAME = ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tan", "sinh", "cosh", "tanh")
_INVERSES = ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")
WITHIN_4_ULP = {
    **{name: in_float64(getattr(np, name)) for name in (*_SAME_NAME, "hypot", "cbrt")},
    **{f"a{name}": in_float64(getattr(np, f"arc{name}")) for name in _INVERSES},
    **{name: in_float64(np.vectorize(getattr(math, name))) for name in ("erf", "erfc")},
    "sigmoid": in_float64(lambda x: np.where(x < 0, np.exp(x) / (1 + np.exp(x)), 1 / (1 + np.exp(-x)))),
    "pow": power,
    "tgamma": in_float64(special.gamma),
}
# A result below 1 is only within 4 ULP of 1, as NumPy's and Python's are.
CANCELLING = {"logaddexp": in_float64(np.logaddexp), "lgamma": in_float64(log_gamma)}


@pytest.fixture(autouse=True)
def quiet_floats():
    with np.errstate(all="ignore"):
        yield


def awkward(dtype):
    if dtype is BOOL:
        return np.array([False, True, True])
    lowest, highest = dtype.limits
    if dtype.is_integer:
        bits = 8 * dtype.size
        values = [0, 1, 2, 3, 7, -1, -2, -7, bits - 1, bits, 100, lowest, lowest + 1, highest - 1, highest]
        return np.array([value for value in values if dtype.holds(value)], dtype.numpy)
    tiny = np.finfo(dtype.numpy).smallest_subnormal
    sizes = [0.0, tiny, 0.1, 0.5, 1.0, 1.5, 2.5, 3.0, 100.0, 1e10, highest, math.inf]
    return np.array([*sizes, *(-size for size in sizes), math.nan], dtype.numpy)


def cast_inputs(dtype):
    """The ends of every dtype's range, and the ties of the narrow floats, each with its neighbours."""
    if dtype.is_half:
        return np.arange(2**16 - 1, dtype=np.uint16).view(dtype.numpy)
    if not dtype.is_float:
        near = [sign * (2**bits + by) for bits in range(65) for by in (-1, 0, 1) for sign in (1, -1)]
        ties = [
            2049,
            2051,
            257,
            259,
            65519,
            65520,
            2**30 + 2**22 + 1,
            2**60 + 2**52 + 1,
            -(2**60 + 2**52 + 1),
            2**53 + 2**29 + 1,
        ]
        return np.array([0, *(value for value in near + ties if dtype.holds(value))], dtype.numpy)
    ties = [1 + 2.0**-11, 1 + 3 * 2.0**-11, 1 + 2.0**-8, 1 + 3 * 2.0**-8, 1 + 2.0**-24, 2.0**-25, 3 * 2.0**-25, 65520]
    ends = [2.0**bits + by for bits in (-14, 7, 8, 15, 16, 31, 32, 63, 64, 128) for by in (-1, 0, 1)]
    values = np.concatenate([awkward(dtype), np.array(ties + ends).astype(dtype.numpy)])
    values = np.concatenate([values, np.nextafter(values, np.inf), np.nextafter(values, -np.inf)])
    return np.concatenate([values, -values[1:]])


def cast_by_numpy(values, target):
    if not (DType.of(values.dtype).is_float and target.is_integer):
        return values.astype(target.numpy)
    lowest, highest = target.limits
    whole = [0 if math.isnan(x) else int(max(lowest, min(x, highest))) for x in values.astype(np.float64).tolist()]
    return np.array(whole, target.numpy)


def elementwise(arrays, expressions, width):
    """A program with an output for each of the expressions that `expressions` makes from the loaded values."""
    i, shape = ir.Var("i"), (ir.Const(len(arrays[0])),)
    inputs = tuple(ir.Buffer(f"x{number}", DType.of(array.dtype), shape) for number, array in enumerate(arrays))
    values = expressions(*(ir.Load(buffer, (i,)) for buffer in inputs))
    stores = tuple(ir.Store(ir.Buffer(f"y{n}", value.dtype, shape), (i,), value) for n, value in enumerate(values))
    loop = ir.For(i, build.ZERO, shape[0], stores, ir.LoopKind.VECTOR if width > 1 else ir.LoopKind.SERIAL, width)
    return ir.Program("elementwise", inputs, tuple(store.buffer for store in stores), (loop,), strict=True)


def assert_agrees(got, expected, what, ulps=0, signed_zeros=True):
    assert got.dtype == expected.dtype, what
    if not DType.of(got.dtype).is_float:
        return np.testing.assert_array_equal(got, expected, what)
    if ulps:
        close = np.abs(got - expected) <= ulps * np.abs(np.spacing(expected))
        got = np.where(close & np.isfinite(got) & (expected != 0), expected, got)
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(got, expected, what)
    if signed_zeros:
        np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]), what)


def assert_agrees_beside_one(got, expected, units=2):
    assert got.dtype == expected.dtype
    np.testing.assert_allclose(got, expected, *[units * np.finfo(got.dtype).eps] * 2)


def check_operators(dtype, width, run, names=OPERATORS, every=1):
    rows = [OPERATORS[name] for name in names if OPERATORS[name].takes(dtype)]
    pairs = [*itertools.product(awkward(dtype), repeat=2)][::every]
    arrays = [np.array(column, dtype.numpy) for column in zip(*pairs, *pairs[:2], strict=True)]
    assert len(arrays[0]) % 8, "there must be a tail"
    program = elementwise(arrays, lambda *args: [build.op(row.name, *args[: row.arity]) for row in rows], width)
    for row, got in zip(rows, run(program, *arrays), strict=False):
        expected = (EXACT | WITHIN_4_ULP | CANCELLING)[row.name](*arrays[: row.arity])
        if row.name in CANCELLING:
            assert_agrees_beside_one(got, expected, 4 if row.name == "lgamma" else 2)
            continue
        # Which of two zeros NumPy takes for the greater depends on the processor.
        assert_agrees(got, expected, row.name, 4 * (row.name in WITHIN_4_ULP), row.name not in ("min", "max"))


def check_casts(source, targets, width, run, every=1):
    values = cast_inputs(source)[::every].copy()
    program = elementwise([values], lambda x: [ir.Cast(x, target) for target in targets], width)
    for target, got in zip(targets, run(program, values), strict=False):
        assert_agrees(got, cast_by_numpy(values, target), f"{source} to {target}")


def test_every_operator_has_a_reference():
    assert set(EXACT | WITHIN_4_ULP | CANCELLING) == set(OPERATORS)


@pytest.mark.parametrize("dtype", COMPUTED, ids=str)
def test_the_table(dtype):
    check_operators(dtype, 1, interpreted)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("dtype", COMPUTED, ids=str)
def test_compiled_operators(dtype, width):
    check_operators(dtype, width, run_scheduled)


@pytest.mark.parametrize("source", DType, ids=str)
def test_interpreted_casts(source):
    check_casts(source, list(DType), 1, interpreted, every=128 if source.is_half else 1)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("source", DType, ids=str)
def test_compiled_casts(source, width):
    check_casts(source, list(DType), width, run_scheduled)


@pytest.mark.parametrize("width", WIDTHS)
def test_float16_without_its_instructions(width, monkeypatch):
    plain = SimpleNamespace(**vars(host.target()) | {"features": frozenset()})
    monkeypatch.setattr(native, "target", lambda: plain)
    check_casts(DType.FLOAT16, [FLOAT32], width, run_scheduled)
    for source in (FLOAT32, FLOAT64):
        check_casts(source, [DType.FLOAT16], width, run_scheduled)


@pytest.mark.parametrize("dtype", COMPUTED, ids=str)
def test_a_reducer_leaves_a_value_as_it_is_given_its_identity(dtype):
    for row in OPERATORS.values():
        if row.identity and row.takes(dtype):
            identity = dtype.convert(build.identity(row.name, dtype).value)
            got = np.array([row.evaluate(value, identity) for value in awkward(dtype)])
            assert_agrees(got, awkward(dtype), row.name)


@pytest.mark.parametrize("dtype", [BOOL, DType.INT8, DType.UINT64, FLOAT32], ids=str)
def test_vector_reductions(dtype):
    values = np.resize([1, -2, 1, 2, -1, 1, 1], 21).astype(dtype.numpy)
    i, x = ir.Var("i"), ir.Buffer("x", DType.of(values.dtype), (ir.Const(len(values)),))
    reducers = [row.name for row in OPERATORS.values() if row.identity and row.takes(dtype)]
    totals = [ir.Buffer(f"total_{name}", dtype) for name in reducers]
    outputs = tuple(ir.Buffer(f"out_{name}", dtype) for name in reducers)
    updates = tuple(ir.Update(total, (), ir.Load(x, (i,)), name) for total, name in zip(totals, reducers, strict=True))
    body = (
        *map(ir.Allocate, totals),
        *(ir.Store(total, (), build.identity(name, dtype)) for total, name in zip(totals, reducers, strict=True)),
        ir.For(i, build.ZERO, x.shape[0], updates, ir.LoopKind.VECTOR, 8),
        *(ir.Store(output, (), ir.Load(total)) for output, total in zip(outputs, totals, strict=True)),
    )
    program = ir.Program("reduce", (x,), outputs, body)
    np.testing.assert_equal(run_scheduled(program, values), interpreted(program, values))


@pytest.mark.parametrize("dtype", COMPUTED, ids=str)
def test_constants_keep_their_bits(dtype):
    values, index = awkward(dtype), np.zeros(1, np.int64)
    program = elementwise([index], lambda _: [build.const(value.item(), dtype) for value in values], 1)
    assert_agrees(np.concatenate(run_scheduled(program, index)[:-1]), values, "constants")
