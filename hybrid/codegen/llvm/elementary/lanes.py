"""LLVM scalars and vectors with Python's operators, so that an algorithm reads like its formula.

Every operation is emitted as written, with no fast-math flags: the algorithms rely on each rounding.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from llvmlite import ir

from hybrid.codegen.llvm.emitter import I32, call_external, call_intrinsic, lanes_of, several

_FMA_FEATURES = frozenset({"fma", "fma4", "avx512f", "neon"})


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

    def nearest_integer(self, factor: float, offset: int = 0) -> tuple[Lanes, Lanes]:
        """n = round(self * factor) as a float, and an integer whose low bits are n + offset.

        The sum with a constant whose last place is 1 does the rounding, so |n| must be well below that constant.
        """
        shifter = 1.5 * 2.0**self.format.fraction_bits + offset
        shifted = self.mul_add(factor, shifter)
        return shifted - shifter, shifted.bits()

    def sqrt(self) -> Lanes:
        return self._intrinsic("sqrt")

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


def sum_and_error(large: Lanes, small: Lanes) -> tuple[Lanes, Lanes]:
    """`large` must be a multiple of the last place of `small`, as it is when it is the larger, or zero."""
    total = large + small
    return total, small - (total - large)


def rarely(needed: Lanes, instead: Callable[[], Sequence[Lanes]], *usual: Lanes) -> list[Lanes]:
    """The usual values, or others from behind a branch that is skipped unless some lane needs them."""
    builder, test, before = needed.builder, needed.value, needed.builder.block
    if needed.is_vector:
        test = call_intrinsic(builder, "vector.reduce.or", needed.element, [test], [test.type])
    with builder.if_then(test, likely=False):
        rare, inside = instead(), builder.block
    phis = [builder.phi(each.value.type) for each in usual]
    for phi, first, second in zip(phis, usual, rare, strict=True):
        phi.add_incoming(first.value, before)
        phi.add_incoming(second.value, inside)
    return list(map(needed.wrap, phis))


def libm_call(name: str, *args: Lanes) -> Lanes:
    """The C function `name`, or its float32 twin, of every lane."""
    x = args[0]
    builder = x.builder
    symbol = f"{name}f" if x.format is SINGLE else name
    if not x.is_vector:
        return x.wrap(call_external(builder, symbol, x.element, [arg.value for arg in args]))

    return outlined(f"{symbol}.by_lane", partial(_lane_by_lane, symbol), *args)  # LLVM unrolls that loop


def outlined(name: str, compute: Callable[..., Lanes], *args: Lanes) -> Lanes:
    """A call of the module's one copy of a computation, whose operands and result have one type."""
    x, module = args[0], args[0].builder.module
    if (function := module.globals.get(symbol := f"{name}.{x.count}x{x.element}")) is None:
        function = ir.Function(module, ir.FunctionType(x.value.type, [x.value.type] * len(args)), symbol)
        function.linkage = "internal"
        for attribute in ("noinline", "nounwind"):
            function.attributes.add(attribute)
        inner = ir.IRBuilder(function.append_basic_block())
        inner.ret(compute(*(Lanes(inner, arg, x.features) for arg in function.args)).value)
    return x.wrap(x.builder.call(function, [arg.value for arg in args]))


def _lane_by_lane(symbol: str, *args: Lanes) -> Lanes:
    x, builder = args[0], args[0].builder
    slots = [_spill(arg) for arg in args]
    before = builder.block
    loop, after = builder.append_basic_block("lane"), builder.append_basic_block("done")
    builder.branch(loop)
    builder.position_at_end(loop)
    lane = builder.phi(I32)
    elements = [builder.gep(slot, [lane]) for slot in slots]
    operands = [builder.load(element) for element in elements]
    builder.store(call_external(builder, symbol, x.element, operands), elements[0])
    following = builder.add(lane, I32(1))
    lane.add_incoming(I32(0), before)
    lane.add_incoming(following, loop)
    builder.cbranch(builder.icmp_unsigned("<", following, I32(x.count)), loop, after)
    builder.position_at_end(after)
    return x.wrap(builder.load(builder.bitcast(slots[0], x.value.type.as_pointer()), align=x.format.width // 8))


def _spill(x: Lanes) -> ir.Value:
    builder = x.builder
    slot = builder.alloca(x.element, I32(x.count))
    builder.store(x.value, builder.bitcast(slot, x.value.type.as_pointer()), align=x.format.width // 8)
    return slot
