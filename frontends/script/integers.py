"""Python's ints in 64 bits: their bounds, and the checks that raise OverflowError where a result would be wrong.

Where only a huge run-time size could make a result overflow, the size is tested once, at the kernel's start. Index
arithmetic then stays affine, and a call that fails the test gets code for its exact shapes.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from typing import TypeVar

from hybrid.analysis.ranges import LARGEST_SIZE, Interval, Ranges, interval_of
from hybrid.errors import Span
from hybrid.frontends.checks import operate
from hybrid.frontends.script.promotion import MOST_CONSTANTS, Scalar, ScalarType
from hybrid.frontends.script.scalar_rules import ON_PYTHON_INTS
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import FLOAT64, INT64, DType
from hybrid.ir.rebuilding import transform
from hybrid.ir.traversal import find, is_arithmetic, variables

T = TypeVar("T")
WHOLE = LOWEST, HIGHEST = -(2**63), 2**63 - 1
# The bound that is given to a variable which a loop adds to. No program is likely to spell it.
GROWN = 2**62 - 2**33
_MOST_GROWTH, _MOST_ITERATIONS = 2**60, 2**48  # by one statement; and that a call could finish
_SMALL_TERM = 2**32
_LEAST_LIMIT = 2**12  # on a size
_NATURAL = ScalarType(INT64, True, bounds=(0, HIGHEST))
_SUM = "a sum of"
_LONGEST_CONSTANT = 1024  # bits
_MODULAR = ("add", "sub", "mul", "neg", "lshift", "and", "or", "xor", "invert")  # low bits depend only on low bits

_TOO_LARGE = ir.Fault(
    OverflowError,
    "a Python int outgrows 64 bits here",
    "Use floats, or reduce it with `%` sooner. np.int64(...) and np.uint64(...) wrap.",
)
_HUGE_SIZE = ir.Fault(OverflowError, "a size is too large for code with run-time sizes", "Compile for this shape.")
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
        unnamed = _TOO_LARGE if dtype is INT64 else replace(fault, message=f"a uint64 does not fit in {dtype}")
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
    unnumbered = replace(fault, message=fault.message.replace("the integer {0}", "a negative integer"))
    return provided(build.op("ge", value, ir.Const(low)), value, unnumbered, span)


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
        self._sizes, self.typical = sizes, dict[ir.Var, int]()
        self._variables: dict[ir.Var, Interval] = {}
        self._depths: dict[ir.Buffer, int] = {}  # for a variable that grows, the loops around where it starts
        self._loops: dict[ir.Var, ir.For] = {}
        self._open: list[list[ir.For] | None] = []  # the loops around this point; None for a `while`
        self._largest: dict[ir.Var, tuple[int, Span | None]] = {}  # what has been assumed of each size

    @property
    def assumptions(self) -> list[ir.Assert]:
        tests = ((build.op("le", size, ir.Const(most)), span) for size, (most, span) in self._largest.items())
        return [ir.Assert(test, _HUGE_SIZE, span=span) for test, span in tests]

    @contextmanager
    def within(self, nest: Sequence[ir.For] | None) -> Iterator[None]:
        """The loops of one `for` statement, or None for a `while`."""
        loops = [ir.For(loop.var, self._named(loop.start), self._named(loop.stop), ()) for loop in nest or ()]
        self._loops |= {loop.var: loop for loop in loops}
        self._open.append(None if nest is None else loops)
        try:
            yield
        finally:
            self._open.pop()

    @property
    def depth(self) -> int:
        return len(self._open)

    def iterations(self, depth: int) -> ir.Expr | None:
        """Of the one loop, at most, that is open and deeper than `depth`. None unless the sizes decide it."""
        if None in (nests := self._open[depth:]) or len(loops := [loop for nest in nests for loop in nest or ()]) > 1:
            return None
        count = build.op("max", linear.extent(loops[0]), build.ZERO) if loops else build.ONE
        return count if variables(count) <= self.typical.keys() and is_arithmetic(count) else None

    def note(self, variable: ir.Buffer, bounds: Interval, depth: int) -> None:
        """A variable is read, and has a value within these bounds."""
        low, high = self._variables.get(ir.Var(variable.name), bounds)
        self._variables[ir.Var(variable.name)] = min(low, bounds[0]), max(high, bounds[1])
        if max(-bounds[0], bounds[1]) == GROWN:
            self._depths[variable] = min(depth, self._depths.get(variable, depth))

    def narrow(self, variable: ir.Buffer, bounds: Interval) -> None:
        """One that is assigned once has turned out to be within these bounds too."""
        low, high = self._variables.get(ir.Var(variable.name), bounds)
        self._variables[ir.Var(variable.name)] = (
            min(max(low, bounds[0]), bounds[1]),
            max(min(high, bounds[1]), bounds[0]),
        )

    def depth_of(self, expr: ir.Expr) -> int:
        """The number of loops around this point in which the value cannot have grown."""
        grown = (self._depths[load.buffer] for load in find(expr, ir.Load) if load.buffer in self._depths)
        return min(grown, default=len(self._open))

    def interval(self, expr: ir.Expr) -> Interval:
        named = self._named(expr)
        return self._ranges(self._behind([named])).interval(named)

    def _named(self, expr: ir.Expr) -> ir.Expr:
        def named(node: ir.Expr) -> ir.Expr:
            if isinstance(node, ir.Load) and not node.indices and node.dtype is INT64:
                return ir.Var(node.buffer.name)
            return node

        return transform(expr, named)

    def _behind(self, exprs: Sequence[ir.Expr]) -> set[ir.Var]:
        """What they depend on, also through the bounds of loops."""
        found = variables(exprs)
        for loop in reversed(self._loops.values()):
            found |= variables((loop.start, loop.stop)) if loop.var in found else set()
        return found

    def _ranges(self, needed: set[ir.Var], largest_size: int = LARGEST_SIZE) -> Ranges:
        sizes = {size: (low, min(high, largest_size)) for size, (low, high) in self._sizes.intervals.items()}
        known = sizes | {var: self._variables[var] for var in needed if var in self._variables}
        return Ranges(known, {}).within(*(loop for loop in self._loops.values() if loop.var in needed))

    def _proved(self, claim: Callable[[Ranges], T | None], exprs: Sequence[ir.Expr], span: Span | None) -> T | None:
        """What the claim gives under the mildest limit on the sizes that lets it hold, if they are typically within."""
        needed = self._behind(exprs)
        sizes = sorted(needed & self.typical.keys(), key=lambda size: size.name)
        largest = LARGEST_SIZE
        while not (result := claim(self._ranges(needed, largest))):
            largest //= 2
            if not sizes or largest < 4 * max(self.typical[size] for size in sizes) or largest < _LEAST_LIMIT:
                return None
        for size in sizes if largest < LARGEST_SIZE else ():
            self._largest[size] = min(self._largest.get(size, (largest, span)), (largest, span), key=lambda x: x[0])
        return result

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
        args = with_low_bits(name, args, types)
        if name in ("and", "mod") and types[1].constant == ir.Const(2**64 - (name == "and")):
            return Scalar.typed(_within(low_bits(args[0]), 0, HIGHEST, _TOO_LARGE, span), _NATURAL)
        bounds = result_bounds(name, intervals)
        if name in ("add", "sub") and bounds and self._is_growth(args, intervals, span):
            bounds = max(bounds[0], -GROWN), min(bounds[1], GROWN)
        if fitting := _in_int64(bounds) or self._fitting_for_usual_sizes(name, args, intervals, span):
            constants = frozenset(map(ir.Const, results)) if results and len(set(results)) <= MOST_CONSTANTS else None
            return Scalar.typed(operate(name, args, span), ScalarType(INT64, True, constants, fitting))
        low, high = bounds or WHOLE
        checked = _checked(name, args, intervals, span)
        return Scalar.typed(checked, ScalarType(INT64, True, bounds=(max(low, LOWEST), min(high, HIGHEST))))

    def _fitting_for_usual_sizes(
        self, name: str, args: Sequence[ir.Expr], intervals: Sequence[Interval], span: Span | None
    ) -> Interval | None:
        named = [self._named(arg) for arg in args]

        def bounds(ranges: Ranges) -> Interval | None:
            return _in_int64(result_bounds(name, [*map(_overlap, map(ranges.interval, named), intervals)]))

        return self._proved(bounds, named, span)

    def _is_growth(self, args: Sequence[ir.Expr], intervals: Sequence[Interval], span: Span | None) -> bool:
        """Whether a term is added to a variable that grows, and the loops are too short for that to overflow."""
        magnitudes = [max(-low, high) for low, high in intervals]
        if magnitudes.count(GROWN) != 1:
            return False
        at = 1 - magnitudes.index(GROWN)
        term, around = self._named(args[at]), self._open[self.depth_of(args[1 - at]) :]
        loops = [loop for each in around for loop in each or ()]

        def is_short(ranges: Ranges) -> bool:
            trips = (max(1, ranges.interval(loop.stop)[1] - ranges.interval(loop.start)[0]) for loop in loops)
            low, high = _overlap(ranges.interval(term), intervals[at])
            count = _MOST_ITERATIONS if None in around else min(math.prod(trips), _MOST_ITERATIONS)
            return count * max(-low, high) <= _MOST_GROWTH

        return bool(self._proved(is_short, [term, *(loop.var for loop in loops)], span))


def _overlap(first: Interval, second: Interval) -> Interval:
    return max(first[0], second[0]), min(first[1], second[1])


def _in_int64(bounds: Interval | None) -> Interval | None:
    return bounds if bounds and bounds[0] >= LOWEST and bounds[1] <= HIGHEST else None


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


def keeps_low_bits(name: str, other: ScalarType) -> bool:
    """Whether the operator, with this right operand, makes only the low 63 bits of its left one matter."""
    if name == "and":
        return not other.dtype.is_float and 0 <= other.interval[0] <= other.interval[1] <= HIGHEST
    divisor = other.constant.value if other.constant else 0
    return name == "mod" and isinstance(divisor, int) and 0 < divisor <= HIGHEST and divisor.bit_count() == 1


def with_low_bits(name: str, args: Sequence[ir.Expr], types: Sequence[ScalarType]) -> list[ir.Expr]:
    """An operand that is masked, as in a hash, is free to wrap."""
    if not args[0].dtype.is_integer:
        return list(args)
    if keeps_low_bits(name, types[-1]):
        return [low_bits(args[0]), args[1]]
    return [args[0], low_bits(args[1])] if name == "and" and keeps_low_bits(name, types[0]) else list(args)


def low_bits(expr: ir.Expr) -> ir.Expr:
    """Without the checks for overflow that its low bits can do without."""
    match expr:
        case ir.Check(value, _, fault) | ir.Select(ir.Check(_, _, fault), value) if _is_of_high_bits(fault):
            return low_bits(value)
        case ir.Cast(value, dtype) if value.dtype.is_integer and dtype.is_integer and value.dtype.size == 8:
            return replace(expr, value=low_bits(value))
        case ir.Op("lshift", (value, count)):
            return replace(expr, args=(low_bits(value), count))
        case ir.Op(name, args) if name in _MODULAR:
            return replace(expr, args=tuple(map(low_bits, args)))
    return expr


def unchecked(value: Scalar) -> Scalar:
    """For a number of which only the low bits will be used."""
    if value.cases or not value.type.is_python_int or (wrapping := low_bits(value.expr)) == value.expr:
        return value
    return Scalar.typed(wrapping, ScalarType(INT64, True, bounds=WHOLE))


def _is_of_high_bits(fault: ir.Fault) -> bool:
    return fault == _TOO_LARGE or fault.message.startswith(_SUM)


def checked_sum(total: ir.Expr, dtype: DType, span: Span | None) -> ir.Expr:
    """A sum that was kept in int64, in the dtype of its terms."""
    problem = f"{_SUM} {dtype} that starts from a Python int comes to {{0}}, which does not fit in {dtype}"
    remedy = f"Start it from np.int64(0), or add int(...) of each term. Start it from np.{dtype}(0) to wrap."
    low, high = dtype.limits
    return build.cast(_within(total, int(low), int(high), ir.Fault(OverflowError, problem, remedy), span), dtype)


def _checked(name: str, args: Sequence[ir.Expr], intervals: Sequence[Interval], span: Span | None) -> ir.Expr:
    """Where it can, this checks an operand, which leaves the result affine."""
    for at in (0, 1) if name in ("add", "sub", "mul") else ():
        if room := _room(name, at, intervals[1 - at]):
            return operate(name, [*args[:at], _within(args[at], *room, _TOO_LARGE, span), *args[at + 1 :]], span)
    return provided(_fits(name, args), operate(name, args, span), _TOO_LARGE, span)


def _room(name: str, at: int, other: Interval) -> Interval | None:
    """The values of one operand for which the result fits, where the other is a constant or a small term."""
    low, high = other
    if name == "mul":
        return (-(HIGHEST // abs(low)), HIGHEST // abs(low)) if low == high and abs(low) > 1 else None
    if low != high and max(-low, high) > _SMALL_TERM:
        return None
    if name == "add":
        return LOWEST - low, HIGHEST - high
    return (LOWEST + high, HIGHEST + low) if at == 0 else (high - HIGHEST, low - LOWEST)


def _fits(name: str, args: Sequence[ir.Expr]) -> ir.Expr:
    """The condition on which an operator's result is within int64."""
    a, b, op = args[0], args[-1], build.op
    match name:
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
