"""The operator table. A row gives an operator's type rule, value, cost, derivative and, for a reducer, its identity.

A back end spells an operator by its name. Every operator is total: a zero divisor is caught by a Check around it.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np

from hybrid.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType, Number


class Rule(Enum):
    """Which operands an operator takes once they are promoted, and what it gives."""

    NUMBER = auto()  # any number, and gives the same
    BITS = auto()  # integers or bool
    FLOAT = auto()  # converts integers to floats first
    COMPARE = auto()  # any dtype, and gives bool
    CLASSIFY = auto()  # floats, and gives bool
    BIT_CAST = auto()  # one kind of float or unsigned integer, and gives the other with the same bits


# `derivative(f, y, *operands)` gives the partial derivative by each operand, where `y` is the result. They are formulas
# with Python's arithmetic, and `f` has `select`, `dtype` and every row by name. A test stands for 1 or 0.
Derivative = Callable[..., Any]

# These read each 32-bit operand as several narrow numbers, of these dtypes.
DOT_PRODUCTS = {
    "dot_bytes": (DType.UINT8, DType.INT8),
    "dot_signed_bytes": (DType.INT8, DType.INT8),
    "dot_unsigned_bytes": (DType.UINT8, DType.UINT8),
    "dot_halves": (DType.INT16, DType.INT16),
    "dot_bfloats": (DType.BFLOAT16, DType.BFLOAT16),  # gives a float32, and takes every subnormal number for zero
}
SMALLEST_NORMAL = 2.0**-126  # of a float32 or a bfloat16
# For each bit cast, the result's dtype by the operand's. Nothing is computed, so a 16-bit float can take part.
BIT_CASTS = {"to_bits": {each: DType(f"uint{8 * each.size}") for each in DType if each.is_float}}
BIT_CASTS["from_bits"] = {DType.UINT16: DType.FLOAT16, DType.UINT32: FLOAT32, DType.UINT64: FLOAT64}
BIT_CASTS["bfloat16_from_bits"] = {DType.UINT16: DType.BFLOAT16}
# The finaliser of SplitMix64. Each round takes the exclusive or of a word and its shift, and multiplies that.
HASH_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
_ONLY_ON = {"wrap": {INT64}, "hash": {DType.UINT64}}
GRADIENT_MARKS = ("stop_gradient", "refuse_gradient")  # identities, which only differentiation sees
_ONLY_ON |= {name: {FLOAT32, FLOAT64} for name in GRADIENT_MARKS}
_ONLY_ON |= {name: {INT32} for name in DOT_PRODUCTS} | {name: set(results) for name, results in BIT_CASTS.items()}
_ON_BOOLS = frozenset({"and", "or", "xor", "invert", "abs", "min", "max"})


@dataclass(frozen=True)
class Operator:
    name: str
    arity: int
    rule: Rule
    function: Callable[..., Any]  # on NumPy scalars of one dtype
    symbol: str = ""  # in Python, where it is not spelled as a call
    cost: int = 1  # roughly, in SIMD instructions
    identity: Callable[[DType], Number] | None = None  # set for the operators that can reduce
    derivative: Derivative | None = None  # set for the operators that can take floats to a float

    def takes(self, operand: DType) -> bool:
        """Whether the IR may apply it to this dtype. A frontend converts any other operand first."""
        if operand is BOOL:
            return self.rule is Rule.COMPARE or self.name in _ON_BOOLS
        if self.name in _ONLY_ON:
            return operand in _ONLY_ON[self.name]
        if operand.is_float:
            return self.rule is not Rule.BITS and not operand.is_half
        return self.rule not in (Rule.FLOAT, Rule.CLASSIFY)

    def result(self, operand: DType) -> DType:
        if self.rule is Rule.BIT_CAST:
            return BIT_CASTS[self.name][operand]
        if self.name == "dot_bfloats":
            return FLOAT32
        return BOOL if self.rule in (Rule.COMPARE, Rule.CLASSIFY) else operand

    def evaluate(self, *args: Any) -> Any:
        with np.errstate(all="ignore"):
            return self.function(*args)


def _nothing(dtype: DType) -> Number:
    return -0.0 if dtype.is_float else 0


def _lowest(dtype: DType) -> Number:
    return -math.inf if dtype.is_float else dtype.limits[0]


def _highest(dtype: DType) -> Number:
    return math.inf if dtype.is_float else dtype.limits[1]


def _power(base: Any, exponent: Any) -> Any:
    dtype = DType.of(base.dtype)
    if dtype.is_float:
        return dtype.convert(np.float64(base) ** np.float64(exponent))
    return dtype.convert(pow(int(base), max(int(exponent), 0), 2**64))


def _power_of_a_half(base: Any) -> Any:
    return abs(base if base == -math.inf else np.sqrt(base))


def _popcount(value: Any) -> Any:
    return type(value)((int(value) % 2 ** (8 * value.itemsize)).bit_count())


def _dot_product(name: str) -> Operator:
    def dot(*words: Any) -> Any:
        pairs = zip(words, DOT_PRODUCTS[name], strict=True)
        return np.dot(*(np.array([word]).view(dtype.numpy).astype(np.int32) for word, dtype in pairs))

    return Operator(name, 2, Rule.BITS, _dot_bfloats if name == "dot_bfloats" else dot)


def _dot_bfloats(*words: Any) -> Any:
    def flushed(value: Any) -> Any:
        return np.float64(value * (abs(value) >= SMALLEST_NORMAL))

    total = np.float64(-0.0)
    for shift in (0, 16):  # the upper halves come first
        a, b = (flushed(np.uint32(int(word) << shift & 0xFFFF0000).view(np.float32)) for word in words)
        total = flushed(np.float32(total + a * b))
    return np.float32(total)


def _bit_cast(name: str) -> Operator:
    return Operator(name, 1, Rule.BIT_CAST, lambda x: x.view(BIT_CASTS[name][DType.of(x.dtype)].numpy), cost=0)


def _hash(value: Any) -> Any:
    word = int(value)
    for shift, factor in HASH_ROUNDS:
        word = (word ^ word >> shift) * factor % 2**64
    return np.uint64(word)


def _log_gamma(x: Any) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):
        return math.inf


def _gamma(x: Any) -> float:
    try:
        return math.gamma(x)
    except (ValueError, OverflowError):
        return math.nan if x <= -1 else math.copysign(math.inf, x)


def _math(name: str, function: Callable[..., Any], cost: int, derivative: Derivative, arity: int = 1) -> Operator:
    """Evaluated in float64 and rounded, so that float32 results are as good as they can be."""

    def rounded(*args: Any) -> Any:
        return type(args[0])(function(*map(np.float64, args)))

    return Operator(name, arity, Rule.FLOAT, rounded, cost=cost, derivative=derivative)


def _flat(f: Any, y: Any, *operands: Any) -> Any:
    return (0,) * len(operands)


def _of_min(f: Any, y: Any, a: Any, b: Any) -> Any:
    """A tie goes to the first operand."""
    return f.invert(f.lt(b, a)), f.lt(b, a)


def _of_max(f: Any, y: Any, a: Any, b: Any) -> Any:
    return f.invert(f.gt(b, a)), f.gt(b, a)


def _of_quotient(f: Any, y: Any, a: Any, b: Any) -> Any:
    """One division serves both, and it leaves any loop in which the divisor stays the same."""
    return 1 / b, -(a * (1 / b)) * (1 / b)


def _of_power(f: Any, y: Any, base: Any, exponent: Any) -> Any:
    """At a base of zero the formulas would multiply zero by infinity, where the power is in fact flat."""
    nonzero = f.select(f.eq(base, 0), 1, base)
    return exponent * f.pow(f.select(f.eq(exponent, 0), nonzero, base), exponent - 1), y * f.log(nonzero)


def _of_atan2(f: Any, y: Any, a: Any, b: Any) -> Any:
    """The operands are scaled so that their squares neither overflow nor vanish. Zero at the origin, as in PyTorch."""
    range_ = math.frexp(f.dtype.limits[1])[1]
    far, step = 2.0 ** (range_ // 4), 2.0 ** (range_ * 5 // 8)
    size = f.max(f.abs(a), f.abs(b))
    scale = f.select(f.gt(size, far), 1 / step, f.select(f.lt(size, 1 / far), step, 1))
    a, b = a * scale, b * scale
    inverse = f.select(f.eq(size, 0), 0, 1 / (a * a + b * b))
    return b * inverse * scale, -a * inverse * scale


def _of_hypot(f: Any, y: Any, a: Any, b: Any) -> Any:
    """Zero at the origin, as for `abs`."""
    return f.select(f.eq(y, 0), 0, a / y), f.select(f.eq(y, 0), 0, b / y)


def _of_logaddexp(f: Any, y: Any, a: Any, b: Any) -> Any:
    """Equal infinities share the gradient, as any equal operands do. `exp(a - y)` would magnify the error in `y`."""
    gap = f.select(f.isnan(a - b) & f.eq(a, b), 0, a - b)
    return f.sigmoid(gap), f.sigmoid(-gap)


_DIGAMMA_SHIFT = 10  # from here up, the terms of the series below are enough for float64
_DIGAMMA_SERIES = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12)  # Bernoulli's B(2k) / 2k


def _digamma(f: Any, x: Any) -> Any:
    """An asymptotic series, at an argument that is first reflected to be positive and then shifted upward."""
    is_negative = f.lt(x, 0)
    positive = f.select(is_negative, 1 - x, x)
    inverse = 1 / (positive + _DIGAMMA_SHIFT)
    series = 0
    for coefficient in reversed(_DIGAMMA_SERIES):
        series = (series + coefficient) * f.square(inverse)
    result = f.log(positive + _DIGAMMA_SHIFT) - 0.5 * inverse - series
    for step in reversed(range(_DIGAMMA_SHIFT)):
        result = result - 1 / (positive + step if step else positive)
    fraction = x - f.round(x)
    reflection = f.select(f.eq(fraction, 0), math.nan, math.pi / f.tan(math.pi * fraction))
    return result - f.select(is_negative, reflection, 0)


_LIBRARY_CALL = 300  # a function that is called once for each lane

_ROWS = (
    Operator("add", 2, Rule.NUMBER, operator.add, "+", identity=_nothing, derivative=lambda *_: (1, 1)),
    Operator("sub", 2, Rule.NUMBER, operator.sub, "-", derivative=lambda *_: (1, -1)),
    Operator("mul", 2, Rule.NUMBER, operator.mul, "*", identity=lambda _: 1, derivative=lambda f, y, a, b: (b, a)),
    Operator("div", 2, Rule.FLOAT, operator.truediv, "/", cost=8, derivative=_of_quotient),
    Operator("floordiv", 2, Rule.NUMBER, operator.floordiv, "//", cost=8, derivative=_flat),
    Operator("mod", 2, Rule.NUMBER, operator.mod, "%", cost=8, derivative=lambda f, y, a, b: (1, -f.floordiv(a, b))),
    Operator("pow", 2, Rule.NUMBER, _power, "**", cost=80, derivative=_of_power),
    Operator("square", 1, Rule.NUMBER, lambda x: x * x, derivative=lambda f, y, x: 2 * x),
    Operator("cube", 1, Rule.NUMBER, lambda x: x * x * x, cost=2, derivative=lambda f, y, x: 3 * (x * x)),
    Operator("pow_half", 1, Rule.FLOAT, _power_of_a_half, cost=12, derivative=lambda f, y, x: 0.5 / y),
    Operator("neg", 1, Rule.NUMBER, operator.neg, "-", derivative=lambda *_: -1),
    Operator("abs", 1, Rule.NUMBER, abs, derivative=lambda f, y, x: f.sign(x)),
    Operator("sign", 1, Rule.NUMBER, np.sign, cost=3, derivative=_flat),
    Operator("min", 2, Rule.NUMBER, np.minimum, cost=2, identity=_highest, derivative=_of_min),
    Operator("max", 2, Rule.NUMBER, np.maximum, cost=2, identity=_lowest, derivative=_of_max),
    # `if b < a: a = b` and its mirror, which skip a NaN where min and max keep it.
    Operator("lesser", 2, Rule.NUMBER, lambda a, b: b if b < a else a, identity=_highest, derivative=_of_min),
    Operator("greater", 2, Rule.NUMBER, lambda a, b: b if b > a else a, identity=_lowest, derivative=_of_max),
    # Python's rule for a negative index.
    Operator("wrap", 2, Rule.BITS, lambda index, extent: index + extent if index < 0 else index, cost=2),
    Operator("and", 2, Rule.BITS, operator.and_, "&", identity=lambda _: -1),
    Operator("or", 2, Rule.BITS, operator.or_, "|", identity=lambda _: 0),
    Operator("xor", 2, Rule.BITS, operator.xor, "^", identity=lambda _: 0),
    Operator("invert", 1, Rule.BITS, operator.invert, "~"),
    Operator("lshift", 2, Rule.BITS, operator.lshift, "<<"),
    Operator("rshift", 2, Rule.BITS, operator.rshift, ">>"),
    Operator("popcount", 1, Rule.BITS, _popcount),
    Operator("hash", 1, Rule.BITS, _hash, cost=12),  # one to one, and each bit of the operand upsets all of the result
    *map(_dot_product, DOT_PRODUCTS),
    *map(_bit_cast, BIT_CASTS),
    Operator("stop_gradient", 1, Rule.NUMBER, lambda x: x, cost=0, derivative=_flat),
    Operator("refuse_gradient", 1, Rule.NUMBER, lambda x: x, cost=0),
    Operator("lt", 2, Rule.COMPARE, operator.lt, "<"),
    Operator("le", 2, Rule.COMPARE, operator.le, "<="),
    Operator("gt", 2, Rule.COMPARE, operator.gt, ">"),
    Operator("ge", 2, Rule.COMPARE, operator.ge, ">="),
    Operator("eq", 2, Rule.COMPARE, operator.eq, "=="),
    Operator("ne", 2, Rule.COMPARE, operator.ne, "!="),
    Operator("isnan", 1, Rule.CLASSIFY, np.isnan),
    Operator("isinf", 1, Rule.CLASSIFY, np.isinf),
    Operator("isfinite", 1, Rule.CLASSIFY, np.isfinite),
    Operator("floor", 1, Rule.NUMBER, np.floor, derivative=_flat),
    Operator("ceil", 1, Rule.NUMBER, np.ceil, derivative=_flat),
    Operator("trunc", 1, Rule.NUMBER, np.trunc, derivative=_flat),
    Operator("round", 1, Rule.NUMBER, np.round, derivative=_flat),
    Operator("sqrt", 1, Rule.FLOAT, np.sqrt, cost=10, derivative=lambda f, y, x: 0.5 / y),
    Operator("rsqrt", 1, Rule.FLOAT, lambda x: 1 / np.sqrt(x), cost=18, derivative=lambda f, y, x: -0.5 * y * y * y),
    Operator("copysign", 2, Rule.FLOAT, np.copysign, derivative=lambda f, y, a, b: (f.sign(a) * f.copysign(1, b), 0)),
    _math("cbrt", np.cbrt, 60, lambda f, y, x: 1 / (3 * y * y)),
    _math("exp", np.exp, 15, lambda f, y, x: y),
    _math("exp2", np.exp2, 15, lambda f, y, x: math.log(2) * y),
    _math("expm1", np.expm1, 20, lambda f, y, x: f.exp(x)),
    _math("log", np.log, 25, lambda f, y, x: 1 / x),
    _math("log2", np.log2, 25, lambda f, y, x: math.log2(math.e) / x),
    _math("log10", np.log10, 25, lambda f, y, x: math.log10(math.e) / x),
    _math("log1p", np.log1p, 30, lambda f, y, x: 1 / (1 + x)),
    _math("logaddexp", np.logaddexp, 35, _of_logaddexp, arity=2),
    _math("tanh", np.tanh, 25, lambda f, y, x: 1 - y * y),
    _math("sigmoid", lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x))), 25, lambda f, y, x: y * (1 - y)),
    _math("erf", math.erf, 30, lambda f, y, x: 2 / math.sqrt(math.pi) * f.exp(-x * x)),
    _math("erfc", math.erfc, _LIBRARY_CALL, lambda f, y, x: -2 / math.sqrt(math.pi) * f.exp(-x * x)),
    _math("lgamma", _log_gamma, _LIBRARY_CALL, lambda f, y, x: _digamma(f, x)),
    _math("tgamma", _gamma, _LIBRARY_CALL, lambda f, y, x: y * _digamma(f, x)),
    _math("sin", np.sin, 30, lambda f, y, x: f.cos(x)),
    _math("cos", np.cos, 30, lambda f, y, x: -f.sin(x)),
    _math("tan", np.tan, 40, lambda f, y, x: 1 + y * y),
    _math("atan", np.arctan, 30, lambda f, y, x: 1 / (1 + x * x)),
    _math("atan2", np.arctan2, 40, _of_atan2, arity=2),
    _math("asin", np.arcsin, 50, lambda f, y, x: f.rsqrt((1 - x) * (1 + x))),
    _math("acos", np.arccos, 50, lambda f, y, x: -f.rsqrt((1 - x) * (1 + x))),
    _math("sinh", np.sinh, 45, lambda f, y, x: f.cosh(x)),
    _math("cosh", np.cosh, 25, lambda f, y, x: f.sinh(x)),
    _math("asinh", np.arcsinh, 55, lambda f, y, x: 1 / f.hypot(x, 1)),
    _math("acosh", np.arccosh, 45, lambda f, y, x: f.rsqrt(x - 1) * f.rsqrt(x + 1)),
    _math("atanh", np.arctanh, 40, lambda f, y, x: 1 / ((1 - x) * (1 + x))),
    _math("hypot", np.hypot, 25, _of_hypot, arity=2),
)
OPERATORS = {row.name: row for row in _ROWS}
COSTLY = OPERATORS["exp"].cost  # from here up, a value is quicker to load than to work out again
MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}  # the same ordering, with its operands swapped
OPPOSITE = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}  # unless an operand is NaN


def may_reorder(dtype: DType, strict: bool) -> bool:
    """Whether the terms of a reduction may be taken in any order. Even a float maximum can tell, by a zero's sign."""
    return not (strict and dtype.is_float)
