"""Python's ints in 64 bits: their bounds, and the checks that raise OverflowError where a result would be wrong.

A check that the bounds do not settle stands at the kernel's start if sizes and scalar arguments decide it, so that
index arithmetic stays affine. Only one that depends on data stays in its loop.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import product

from hybrid.analysis.ranges import Interval, Ranges, interval_of
from hybrid.errors import Span
from hybrid.frontends.checks import operate
from hybrid.frontends.script.promotion import MOST_CONSTANTS, Scalar, ScalarType
from hybrid.frontends.script.scalar_rules import ON_PYTHON_INTS
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import FLOAT64, INT64, DType
from hybrid.ir.traversal import may_fault, touched, transform, variables, walk

WHOLE = LOWEST, HIGHEST = -(2**63), 2**63 - 1
# A variable that grows by terms of 32 bits is taken to stay within this, as it does for a thousand million of them.
GROWN, _TERM = 2**62 - 2**33, 2**32
_LONGEST_CONSTANT = 1024  # bits
_LARGEST_END = 200  # nodes
_MODULAR = ("add", "sub", "mul", "neg", "lshift", "and", "or", "xor", "invert")  # low bits depend only on low bits

_TOO_LARGE = ir.Fault(
    OverflowError,
    "a Python int outgrows 64 bits here",
    "Use floats, or reduce it with `%` sooner. np.int64(...) and np.uint64(...) wrap.",
)
_NEGATIVE_SHIFT = ir.Fault(ValueError, "a shift count is negative")


def fitted(value: Scalar, dtype: DType, span: Span | None, remedy: str = "") -> ir.Expr:
    """A number of one type as an integer dtype, which it must fit. A float is truncated first."""
    lowest, highest = dtype.limits
    if value.dtype.is_float:
        problem = f"a float is NaN, or too large for {dtype}"
        fault = ir.Fault(OverflowError, problem, remedy or "Test it with `isfinite`, or clip it first.")
        if (number := value.constant) is not None:
            is_good = math.isfinite(number) and dtype.holds(int(number))
            return value.to(dtype) if is_good else faulting(fault, dtype, span)
        wide = value.dtype if not value.dtype.is_half else DType.FLOAT32
        bounds = build.const(_above(lowest - 1, wide), wide), build.const(highest + 1, wide)
        return build.cast(ir.Check(value.to(wide), bounds, fault, span=span), dtype)
    if value.type.is_exact_in(dtype):
        return value.to(dtype)
    remedy = remedy or "Use a wider dtype, or cast the other operand with int(...)."
    if value.constant is not None:
        return faulting(ir.Fault(OverflowError, f"{value.constant} does not fit in {dtype}", remedy), dtype, span)
    fault = ir.Fault(OverflowError, f"the integer {{0}} does not fit in {dtype}", remedy)
    if value.dtype is DType.UINT64:
        limits = build.const(0, value.dtype), build.const(highest + 1, value.dtype)
        unnamed = replace(fault, message=f"a uint64 does not fit in {dtype}")
        return build.cast(ir.Check(value.expr, limits, unnamed, span=span), dtype)
    return build.cast(_within(value.to(INT64), int(lowest), int(highest), fault, span), dtype)


def within_int64(value: Scalar, span: Span | None) -> Scalar:
    """For a number that depends on the path taken. A loop could otherwise give it ever more constants to be."""
    if value.type.is_python_int and not value.type.is_exact_in(INT64):
        return Scalar.typed(faulting(_TOO_LARGE, INT64, span), ScalarType(INT64, True, bounds=(0, 0)))
    return value


def faulting(fault: ir.Fault, dtype: DType, span: Span | None) -> ir.Expr:
    """Not a refusal, because the kernel may never get here."""
    return build.cast(ir.Check(build.ZERO, (), fault, span=span), dtype)


def _above(integer: int | float, dtype: DType) -> float:
    """The least float of a dtype that is greater than an integer at or below zero."""
    nearest = float(dtype.convert(integer))
    return nearest if nearest > integer else nearest * (1 - 2.0 ** -(24 if dtype.size == 4 else 53))


def _within(value: ir.Expr, low: int, high: int, fault: ir.Fault, span: Span | None) -> ir.Expr:
    """A Check's upper bound is exclusive, so it cannot let the greatest int64 through. Its complement can be."""
    if high < HIGHEST:
        return ir.Check(value, (ir.Const(max(low, LOWEST)), ir.Const(high + 1)), fault, span=span)
    return provided(build.op("ge", value, ir.Const(low)), value, _unnumbered(fault), span)


def _unnumbered(fault: ir.Fault) -> ir.Fault:
    return replace(fault, message=fault.message.replace("the integer {0}", "a negative integer"))


def provided(condition: ir.Expr, value: ir.Expr, fault: ir.Fault, span: Span | None) -> ir.Expr:
    return ir.Select(ir.Check(condition, (), fault, span=span), value, build.const(0, value.dtype), span=span)


def result_bounds(name: str, operands: Sequence[Interval]) -> Interval | None:
    """Of an operator on Python's ints, which never wrap. None if it may be of any size."""
    (a, b), (c, d) = operands[0], operands[-1]
    bits = max(max(low.bit_length(), high.bit_length()) for low, high in operands)
    match name:
        case "lshift" | "pow" if d >= 64:
            return None
        case "lshift":
            return interval_of("mul", [(a, b), (1 << max(c, 0), 1 << max(d, 0))])
        case "pow":
            most = max(-a, b, 1) ** max(d, 0)
            return -most if a < 0 and not (c == d and d % 2 == 0) else 0, most
        case "rshift":
            return min(a, 0) >> min(max(c, 0), 64), max(b, 0) >> min(max(c, 0), 64)
        case "and" if a >= 0 or c >= 0:
            return 0, min(high for low, high in operands if low >= 0)
        case "and" | "or" | "xor":
            return max(LOWEST, -(2**bits)) if min(a, c) < 0 else 0, min(2**bits - 1, max(b, d, HIGHEST))
        case "invert":
            return ~b, ~a
        case "floordiv" if c <= 0 <= d:
            return (min(a, 0), max(b, 0)) if c == 0 else (min(a, -b), max(b, -a))
        case "mod":
            return min(c + 1, 0), max(d - 1, 0)
        case "square":
            return 0, max(-a, b) ** 2
        case "sign" | "popcount":
            return (-1, 1) if name == "sign" else (0, 64)
        case "floor" | "ceil" | "trunc" | "round":
            return a, b
    return interval_of(name, list(operands))


class Integers:
    """What one translation knows of its weak integers."""

    def __init__(self, sizes: Ranges) -> None:
        self._sizes, self._intervals = sizes, dict[ir.Var, Interval]()
        self._loops: dict[ir.Var, tuple[ir.Expr, ir.Expr] | None] = {}  # first and last values, if both are reached
        self.at_start: dict[ir.Expr, ir.Assert] = {}

    def count(self, counter: ir.Var, start: ir.Expr, stop: ir.Expr, may_leave: bool) -> None:
        low = self.interval(start)[0]
        self._intervals[counter] = low, max(low, self.interval(stop)[1] - 1)
        self._loops[counter] = None if may_leave else (start, build.op("sub", stop, build.ONE))

    def note(self, variable: ir.Buffer, bounds: Interval) -> None:
        """A variable is read, and has a value within these bounds."""
        low, high = self._intervals.get(ir.Var(variable.name), bounds)
        self._intervals[ir.Var(variable.name)] = min(low, bounds[0]), max(high, bounds[1])

    def interval(self, expr: ir.Expr) -> Interval:
        def named(node: ir.Expr) -> ir.Expr:
            is_variable = isinstance(node, ir.Load) and not node.indices and node.dtype is INT64
            return ir.Var(node.buffer.name) if isinstance(node, ir.Load) and is_variable else node

        return Ranges(self._sizes.intervals | self._intervals, {}).interval(transform(expr, named))

    def bounded(self, value: Scalar) -> Scalar:
        """With the bounds that its expression shows, if it is a Python int that has none."""
        if value.cases or not value.type.is_python_int or value.type.bounds:
            return value
        return replace(value, known=ScalarType(INT64, True, bounds=self.interval(value.expr)))

    def apply(self, name: str, operands: Sequence[Scalar], span: Span | None) -> Scalar:
        """An operator whose operands and result are Python ints."""
        types = [operand.type for operand in operands]
        results = _folded(name, types)
        if results and all(operand.constant is not None for operand in operands):
            return Scalar.of(results[0])
        args = [fitted(operand, INT64, span, _TOO_LARGE.remedy) for operand in operands]
        intervals = [each.interval if each.is_exact_in(INT64) else WHOLE for each in types]
        if name in ("lshift", "rshift") and intervals[1][0] < 0:
            args[1] = _within(args[1], 0, HIGHEST, _NEGATIVE_SHIFT, span)
        if (masked := _masked_operand(name, types)) is not None:
            args[masked] = _low_bits(args[masked])
        bounds = result_bounds(name, intervals)
        if name in ("add", "sub") and bounds and _is_growth(intervals):
            bounds = max(bounds[0], -GROWN), min(bounds[1], GROWN)
        if bounds and bounds[0] >= LOWEST and bounds[1] <= HIGHEST:
            few = results and len(set(results)) <= MOST_CONSTANTS
            constants = frozenset(map(ir.Const, results)) if results and few else None
            return Scalar.typed(operate(name, args, span), ScalarType(INT64, True, constants, bounds))
        low, high = bounds or WHOLE
        checked = self._checked(name, args, intervals, span)
        return Scalar.typed(checked, ScalarType(INT64, True, bounds=(max(low, LOWEST), min(high, HIGHEST))))

    def _checked(self, name: str, args: list[ir.Expr], intervals: list[Interval], span: Span | None) -> ir.Expr:
        result, ends = operate(name, args, span), [self._ends(arg) for arg in args]
        # A guard is likely to keep a shift or a power small, and the start of the kernel is outside it.
        is_steep = name in ("lshift", "pow") and not isinstance(args[1], ir.Const)
        if not is_steep and None not in ends and not may_fault(result):
            for fits in (_fits(name, corner) for corner in _corners(ends)):
                self.at_start |= {} if fits == build.TRUE else {fits: ir.Assert(fits, _TOO_LARGE, span=span)}
            return result
        for at in (0, 1) if name in ("add", "sub", "mul") else ():
            if room := _room(name, at, intervals[1 - at]):
                args[at] = _within(args[at], *room, _TOO_LARGE, span)
                return operate(name, args, span)
        return provided(_fits(name, args), result, _TOO_LARGE, span)

    def _ends(self, expr: ir.Expr) -> tuple[ir.Expr, ir.Expr] | None:
        """Its least and greatest values over the loops around it, in terms of sizes and scalar arguments."""
        if touched(expr) or may_fault(expr):
            return None
        if not variables(expr) & self._loops.keys():
            return expr, expr
        match expr:
            case ir.Var():
                first, last = (self._ends(end) if end else None for end in self._loops[expr] or (None, None))
                return first and last and (first[0], build.op("max", first[0], last[1]))
            case ir.Op("add" | "sub" | "mul" | "neg" | "min" | "max" as name, args) | ir.Op(
                "floordiv" as name, (_, ir.Const()) as args
            ):
                if None in (parts := [self._ends(arg) for arg in args]):
                    return None
                corners = [build.op(name, *corner) for corner in _corners(parts)]
                if name in ("add", "min", "max"):
                    return corners[0], corners[-1]
                least, greatest = (reduce(partial(build.op, extreme), corners) for extreme in ("min", "max"))
                return (least, greatest) if sum(1 for _ in walk(least)) <= _LARGEST_END else None
        low, high = self.interval(expr)
        return (ir.Const(low), ir.Const(high)) if max(-low, high) <= _TERM else None


def _corners(ends: Sequence[tuple[ir.Expr, ir.Expr] | None]) -> Iterable[tuple[ir.Expr, ...]]:
    return product(*(dict.fromkeys(each or ()) for each in ends))


def _folded(name: str, types: Sequence[ScalarType]) -> list[int] | None:
    """The results for each choice among constant operands."""
    results = []
    for choice in product(*(each.constants or () for each in types)):
        values = [int(each.value) for each in choice]
        last, bits = values[-1], max(value.bit_length() for value in values)
        if (name in ("floordiv", "mod") and not last) or (name in ("pow", "lshift", "rshift") and last < 0):
            return None
        if (bits * last if name == "pow" else bits + last * (name == "lshift")) > _LONGEST_CONSTANT:
            return None
        results.append(ON_PYTHON_INTS[name](*values))
    return results or None


def _is_growth(intervals: Sequence[Interval]) -> bool:
    small, large = sorted(max(-low, high) for low, high in intervals)
    return small <= _TERM and large == GROWN


def _masked_operand(name: str, types: Sequence[ScalarType]) -> int | None:
    """The operand of which only the low 63 bits matter, as in a hash. It is free to wrap."""
    if name == "and":
        return next((1 - at for at in (1, 0) if 0 <= types[at].interval[0] <= types[at].interval[1] <= HIGHEST), None)
    divisor = types[-1].constant
    return 0 if name == "mod" and divisor and divisor.value > 0 and int(divisor.value).bit_count() == 1 else None


def _low_bits(expr: ir.Expr) -> ir.Expr:
    match expr:
        case ir.Check(value, _, fault) | ir.Select(ir.Check(_, _, fault), value) if fault == _TOO_LARGE:
            return _low_bits(value)
        case ir.Op("lshift", (value, count)):
            return replace(expr, args=(_low_bits(value), count))
        case ir.Op(name, args) if name in _MODULAR:
            return replace(expr, args=tuple(map(_low_bits, args)))
    return expr


def _room(name: str, at: int, other: Interval) -> Interval | None:
    """The values of one operand for which the result fits, where the other is a constant or a small term."""
    low, high = other
    if name == "mul":
        return (-(HIGHEST // abs(low)), HIGHEST // abs(low)) if low == high and abs(low) > 1 else None
    if low != high and max(-low, high) > _TERM:
        return None
    if name == "add":
        return LOWEST - low, HIGHEST - high
    return (LOWEST + high, HIGHEST + low) if at == 0 else (high - HIGHEST, low - LOWEST)


def _fits(name: str, args: Sequence[ir.Expr]) -> ir.Expr:
    """The condition on which an operator's result is within int64."""
    a, b, op = args[0], args[-1], build.op
    match name:
        case "add" | "sub" if isinstance(b, ir.Const):
            step = int(b.value) if name == "add" else -int(b.value)
            return op("le", a, ir.Const(HIGHEST - step)) if step >= 0 else op("ge", a, ir.Const(LOWEST - step))
        case "add" | "sub":
            return op("eq", op("ge", op(name, a, b), a), op("ge" if name == "add" else "le", b, build.ZERO))
        case "neg" | "abs" | "floordiv":
            return op("ne", a, ir.Const(LOWEST))
        case "lshift":
            return op("eq", op("rshift", op("lshift", a, b), b), a)
    # An estimate in floats is far from the wrapped result exactly where that has lost a multiple of 2**64.
    estimate = operate(name, [build.cast(arg, FLOAT64) for arg in args], None)
    wrapped = build.cast(build.op(name, *args), FLOAT64)
    return op("lt", op("abs", op("sub", estimate, wrapped)), ir.Const(2.0**62, FLOAT64))
