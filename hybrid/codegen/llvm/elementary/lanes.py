"""LLVM scalars and vectors with Python's operators, so that an algorithm reads like its formula, and the steps on them
that lose nothing: rounding to an integer, powers of two, and sums and products with their errors.

Every operation is emitted as written, with no fast-math flags: the algorithms rely on each rounding.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from llvmlite import ir

from hybrid.codegen.llvm.emitter import I32, call_intrinsic, lanes_of, numbers, several

_FMA_FEATURES = frozenset({"fma", "fma4", "avx512f", "neon"})
_CURRENT_ROUNDING = I32(4)
_AROUND_ONE = 0b0011
_NAN_IF_NEGATIVE = 0b1100


@dataclass(frozen=True)
class Format:
    """An IEEE binary format."""

    width: int
    fraction_bits: int
    bias: int
    element: ir.Type


SINGLE = Format(32, 23, 127, ir.FloatType())
DOUBLE = Format(64, 52, 1023, ir.DoubleType())


def _operator(on_integers: str, on_floats: str = "") -> Callable[[Lanes, Operand], Lanes]:
    def apply(a: Lanes, b: Operand) -> Lanes:
        return a.wrap(getattr(a.builder, on_integers if a._is_integer else on_floats)(a.value, a.like(b).value))

    return apply


class Lanes:
    """Floats, unsigned integers or a mask. A Python number next to one becomes a constant of its type."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value, features: frozenset[str]) -> None:
        self.builder, self.value, self.features = builder, value, features
        self.is_vector, self.count = isinstance(value.type, ir.VectorType), lanes_of(value)
        self.element: ir.Type = value.type.element if self.is_vector else value.type

    @property
    def format(self) -> Format:
        return {"float": SINGLE, "double": DOUBLE}[str(self.element)]

    @property
    def has_fma(self) -> bool:
        """Whether `mul_add` rounds only once."""
        return not self.features.isdisjoint(_FMA_FEATURES)

    def wrap(self, value: ir.Value) -> Lanes:
        return Lanes(self.builder, value, self.features)

    def like(self, operand: Operand) -> Lanes:
        if isinstance(operand, Lanes):
            return operand
        return self.wrap(ir.Constant(self.value.type, operand if self._is_integer else float(operand)))

    def to(self, format_: Format) -> Lanes:
        if format_ is self.format:
            return self
        convert = self.builder.fpext if format_ is DOUBLE else self.builder.fptrunc
        return self.wrap(convert(self.value, several(format_.element, self.count)))

    def bits(self) -> Lanes:
        return self.wrap(self.builder.bitcast(self.value, several(ir.IntType(self.format.width), self.count)))

    def as_float(self) -> Lanes:
        format_ = SINGLE if self.element.width == SINGLE.width else DOUBLE
        return self.wrap(self.builder.bitcast(self.value, several(format_.element, self.count)))

    def mul_add(self, factor: Operand, term: Operand) -> Lanes:
        return self._intrinsic("fma" if self.has_fma else "fmuladd", factor, term)

    def with_sign_of(self, other: Lanes) -> Lanes:
        return self._intrinsic("copysign", other)

    def at_most(self, limit: float) -> Lanes:
        """NaN stays NaN, here and in `at_least`."""
        return where(self > limit, limit, self)

    def at_least(self, limit: float) -> Lanes:
        return where(self < limit, limit, self)

    def equals(self, other: Operand) -> Lanes:
        return self._compare("==", other)

    def is_finite(self) -> Lanes:
        return abs(self) < math.inf

    def __abs__(self) -> Lanes:
        return self._intrinsic("fabs")

    def __neg__(self) -> Lanes:
        return self.wrap(self.builder.fneg(self.value))

    def __invert__(self) -> Lanes:
        return self ^ -1

    def __rsub__(self, other: float) -> Lanes:
        return self.like(other) - self

    def __lt__(self, other: Operand) -> Lanes:
        return self._compare("<", other)

    def __gt__(self, other: Operand) -> Lanes:
        return self._compare(">", other)

    __add__, __sub__ = _operator("add", "fadd"), _operator("sub", "fsub")
    __mul__, __truediv__ = _operator("mul", "fmul"), _operator("udiv", "fdiv")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")

    @property
    def _is_integer(self) -> bool:
        return isinstance(self.element, ir.IntType)

    def _compare(self, relation: str, other: Operand) -> Lanes:
        compare = self.builder.icmp_unsigned if self._is_integer else self.builder.fcmp_ordered
        return self.wrap(compare(relation, self.value, self.like(other).value))

    def _intrinsic(self, name: str, *others: Operand) -> Lanes:
        args = [self.value, *(self.like(other).value for other in others)]
        return self.wrap(call_intrinsic(self.builder, name, self.value.type, args, [self.value.type]))


Operand = Lanes | float


def where(mask: Lanes, chosen: Operand, otherwise: Lanes) -> Lanes:
    return mask.wrap(mask.builder.select(mask.value, otherwise.like(chosen).value, otherwise.value))


def polynomial(x: Lanes, coefficients: Sequence[float]) -> Lanes:
    """Horner's rule; the constant term comes first."""
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.mul_add(x, coefficient)
    return result


def nearest_integer(x: Lanes, factor: float, offset: int = 0) -> tuple[Lanes, Lanes]:
    """n = round(x * factor) as a float, and an integer whose low bits are n + offset.

    The sum with a constant whose last place is 1 does the rounding, so |n| must be well below that constant.
    """
    shifter = 1.5 * 2.0**x.format.fraction_bits + offset
    shifted = x.mul_add(factor, shifter)
    return shifted - shifter, shifted.bits()


def half_power_of_two(x: Lanes, factor: float) -> tuple[Lanes, Lanes]:
    """n = round(x * factor), and 2**(n - 1), which must be a normal number."""
    n, biased = nearest_integer(x, factor, x.format.bias - 1)
    return n, _from_exponent_field(biased)


class PowerOfTwo:
    """2**n for n = round(x * factor), which may lie almost twice as far out as the format's exponents."""

    def __init__(self, x: Lanes, factor: float) -> None:
        self.n, self._twice_biased = nearest_integer(x, factor, 2 * x.format.bias)

    def times(self, y: Lanes) -> Lanes:
        """y * 2**n for y near 1, rounded once even if it is subnormal."""
        if _has_avx512(y):
            return _per_register("scalef", [y, self.n])
        half = self._twice_biased >> 1
        return y * _from_exponent_field(half) * _from_exponent_field(self._twice_biased - half)


def _from_exponent_field(biased: Lanes) -> Lanes:
    return (biased << biased.as_float().format.fraction_bits).as_float()


def decompose(x: Lanes) -> tuple[Lanes, Lanes]:
    """k and m with x = 2**k * m and m in [0.75, 1.5).

    Where log(x) is not finite, k is log(x), and m is NaN only if k is.
    """
    if _has_avx512(x):
        m = _per_register("getmant", [x], I32(_AROUND_ONE | _NAN_IF_NEGATIVE))  # 1 for zeros and +inf
        return _per_register("getexp", [x]) - _per_register("getexp", [m]), m
    places, bias = x.format.fraction_bits, x.format.bias
    subnormal = x < 2.0 ** (1 - bias)
    # Adding half to the fraction carries into the exponent exactly when the significand reaches 1.5.
    half = 1 << (places - 1)
    carried = where(subnormal, x * 2.0**places, x).bits() + half
    m = ((carried & ((1 << places) - 1)) + ((bias << places) - half)).as_float()
    # Few targets convert 64-bit integers, so read the exponent as the last places of a float.
    shifter = 2.0**places
    shifted = ((carried >> places) | x.like(shifter).bits()).as_float()
    k = shifted - where(subnormal, shifter + bias + places, x.like(shifter + bias))
    k = where(x < math.inf, k, x)
    return where(x.equals(0), -math.inf, where(x < 0, math.nan, k)), m


def is_integer(x: Lanes) -> Lanes:
    """True for the infinities too. llvm.floor would be a call per lane on SSE2."""
    shifter = 2.0**x.format.fraction_bits
    size = abs(x).at_most(shifter)
    return (size + shifter - shifter).equals(size)


def sum_and_error(large: Lanes, small: Lanes) -> tuple[Lanes, Lanes]:
    """`large` must be a multiple of the last place of `small`, as it is when it is the larger, or zero."""
    total = large + small
    return total, small - (total - large)


def product_and_error(a: Lanes, b: Lanes) -> tuple[Lanes, Lanes]:
    """Without FMA the error term is itself rounded, far below its leading bits."""
    product = a * b
    if a.has_fma:
        return product, a.mul_add(b, -product)
    a_high, a_low = _halves(a)
    b_high, b_low = _halves(b)
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


def _halves(x: Lanes) -> tuple[Lanes, Lanes]:
    high = (x.bits() & -(1 << (x.format.fraction_bits // 2 + 1))).as_float()
    return high, x - high


def _has_avx512(x: Lanes) -> bool:
    narrowest = 128 if "avx512vl" in x.features else 512
    return "avx512f" in x.features and x.count * x.format.width >= narrowest


def _per_register(instruction: str, operands: list[Lanes], *immediates: ir.Value) -> Lanes:
    """An instruction of AVX-512. LLVM splits only its generic operations, so halve the operands until they fit."""
    x = operands[0]
    width = x.count * x.format.width
    if width > 512:
        low, high = (
            _per_register(instruction, [_shuffle(operand, operand, half) for operand in operands], *immediates)
            for half in (range(x.count // 2), range(x.count // 2, x.count))
        )
        return _shuffle(low, high, range(x.count))
    every_lane = ir.IntType(max(x.count, 8))(-1)
    args = [*(operand.value for operand in operands), *immediates, x.value, every_lane]
    if width == 512:
        args.append(_CURRENT_ROUNDING)
    name = f"x86.avx512.mask.{instruction}.{'ps' if x.format is SINGLE else 'pd'}.{width}"
    return x.wrap(call_intrinsic(x.builder, name, x.value.type, args, []))


def _shuffle(first: Lanes, second: Lanes, picks: range) -> Lanes:
    return first.wrap(first.builder.shuffle_vector(first.value, second.value, numbers(I32, picks)))
