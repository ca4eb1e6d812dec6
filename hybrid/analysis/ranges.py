"""Interval arithmetic on indices: cheap, and sound but not exact. Exact questions go to isl."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from itertools import product

from hybrid.ir import build, linear
from hybrid.ir.dtypes import INT64, DType
from hybrid.ir.linear import Linear
from hybrid.ir.nodes import Cast, Check, Const, Expr, For, Op, Program, Select, Var
from hybrid.ir.traversal import Access, find, operands

Interval = tuple[int, int]
LARGEST_TENSOR = 2**47  # bytes
LARGEST_SIZE = 2**40  # a larger extent is always compiled as a constant
_LARGEST_SCALE = 2**26  # by which a count may multiply its sizes


@cache
def _whole(dtype: DType) -> Interval:
    low, high = (INT64 if dtype.is_float else dtype).limits
    return int(low), int(high)


_LOWEST, _HIGHEST = _whole(INT64)


@dataclass(frozen=True)
class Ranges:
    intervals: dict[Var, Interval]
    loops: dict[Var, For]
    shapes: list[tuple[Expr, ...]] = field(default_factory=list)  # of dense arguments, whose elements all have memory
    # By identity, since hashing an expression walks all of it. Each entry keeps its expression alive.
    _found: dict[int, tuple[Expr, Interval | None]] = field(default_factory=dict, init=False, compare=False)
    simplified: dict[int, tuple[Expr, Expr]] = field(default_factory=dict, init=False, compare=False)  # by `simplify`
    _bounds: dict[tuple[Expr, bool], Expr | None] = field(default_factory=dict, init=False, compare=False)

    @staticmethod
    def of(program: Program) -> Ranges:
        shapes = [each.shape for each in program.inputs + program.outputs if each.strides is None]
        return Ranges({size: (program.smallest_size, LARGEST_SIZE) for size, _ in program.sizes}, {}, shapes)

    @staticmethod
    def typical(program: Program) -> Ranges:
        """With each size at its typical value. For estimates, never for proofs."""
        return Ranges({size: (value, value) for size, value in program.sizes}, {})

    def with_parameters(self, scalars: Iterable[Var]) -> Ranges:
        """With these too among the values that `ceiling` and `floor` may be written in."""
        return Ranges(self.intervals | {var: _whole(var.dtype) for var in scalars}, self.loops, self.shapes)

    def within(self, *loops: For) -> Ranges:
        inner = Ranges(dict(self.intervals), dict(self.loops), self.shapes)
        for loop in loops:
            low = inner.interval(loop.start)[0]
            inner.intervals[loop.var] = low, max(low, inner.interval(loop.stop)[1] - 1)
            inner.loops[loop.var] = loop
            inner._found.clear()
        return inner

    def interval(self, expr: Expr) -> Interval:
        """The least and greatest values that an integer expression can have."""
        return self._unwrapped(expr) or _whole(expr.dtype)

    def may_wrap(self, expr: Expr) -> bool:
        return self._unwrapped(expr) is None

    def overflows(self, expr: Expr) -> bool:
        """Like `may_wrap` for any part, but trusting products of sizes and loop variables that have no large constant.

        Those count elements or iterations, and a count past 2**63 could be neither allocated nor finished.
        """
        doubtful = [op for op in find(expr, Op) if op.dtype is INT64 and self.may_wrap(op)]
        if not doubtful:
            return False
        sizes = {
            var: (2, 2) for var, (_, most) in self.intervals.items() if most == LARGEST_SIZE and var not in self.loops
        }
        small = Ranges(self.intervals | sizes, {}).within(*self.loops.values())
        return any(max(map(abs, small.interval(op))) > _LARGEST_SCALE for op in doubtful)

    def is_natural(self, expr: Expr) -> bool:
        """Whether a value that does not overflow is never negative."""
        match expr:
            case Op("add" | "mul" | "floordiv" | "mod", args) if all(map(self.is_natural, args)):
                return True
        return self.interval(expr)[0] >= 0

    def can_count(self, loop: For) -> bool:
        """Whether `linear.extent(loop)` is the true difference of its bounds. In `range(k, k + 3)` it may not be."""
        low, high = interval_of("sub", [self.interval(loop.stop), self.interval(loop.start)])
        return low >= _LOWEST and high <= _HIGHEST

    def tails(self, loop: For, width: int) -> set[int] | None:
        """How many iterations can be left after whole groups of `width`, other than none, where that is known."""
        trips = linear.extent(loop)
        exact = self.can_count(loop) and not any(map(self.may_wrap, find(trips, Op)))
        left_over = remainders(trips, width) if exact else None
        return None if left_over is None else left_over - {0}

    def _unwrapped(self, expr: Expr) -> Interval | None:
        if isinstance(expr, Const):
            return (value := int(expr.value)), value
        if isinstance(expr, Var):
            return self.intervals.get(expr) or _whole(expr.dtype)
        if id(expr) not in self._found:
            self._found[id(expr)] = expr, self._worked_out(expr)
        return self._found[id(expr)][1]

    def _worked_out(self, expr: Expr) -> Interval | None:
        match expr:
            case Op(name, args, dtype) if dtype is INT64:
                exact = [self._unwrapped(arg) for arg in args]
                # Linear forms look through these operators, so they must not hide an overflow.
                if None in exact and name in ("add", "sub", "mul", "neg"):
                    return None
                low, high = interval_of(name, [ends or (_LOWEST, _HIGHEST) for ends in exact])
                if name == "mul" and 0 <= low <= LARGEST_TENSOR < high:
                    high = min(high, self._as_count(expr) or high)
            case Cast(value, dtype) if dtype is INT64 and not value.dtype.is_float:
                low, high = self.interval(value)
            case Cast(value, dtype) if value.dtype.is_float and dtype.is_integer:
                (least, most), (lowest, highest) = _float_ends(value), _whole(dtype)
                low, high = int(max(lowest, min(least, 0))), int(min(highest, max(most, 0)))  # NaN gives 0
            case Check(value, (start, stop)):
                low, high = self.interval(value)
                low = max(low, self.interval(start)[0])
                high = max(low, min(high, self.interval(stop)[1] - 1))
            case Select(_, then, otherwise):
                ends = self.interval(then) + self.interval(otherwise)
                low, high = min(ends), max(ends)
            case _:
                return _whole(expr.dtype)
        return (low, high) if low >= _LOWEST and high <= _HIGHEST else None

    def _as_count(self, product: Expr) -> int | None:
        """A bound on the size of a slice of one tensor, whose extents are far from all being as large as they can."""
        (constant, factors), plain = linear.monomial(product), Ranges(self.intervals, {})
        if any(plain.interval(factor)[0] < 0 for factor in factors):
            return None
        for shape in self.shapes:
            covering = Counter(next((n for n in shape if _is_part(each, n)), None) for each in factors.elements())
            if covering <= Counter(shape) and all(plain.interval(extent)[0] > 0 for extent in shape):
                return abs(constant) * LARGEST_TENSOR
        return None

    def ceiling(self, expr: Expr) -> Expr | None:
        """An upper bound in terms of the program's sizes alone, to size a buffer by."""
        return self._bound(expr, upper=True)

    def floor(self, expr: Expr) -> Expr | None:
        return self._bound(expr, upper=False)

    def _is_fixed(self, expr: Expr) -> bool:
        if isinstance(expr, Var):
            return expr in self.intervals and expr not in self.loops
        return not isinstance(expr, Access) and all(map(self._is_fixed, operands(expr)))

    def _bound(self, expr: Expr, upper: bool) -> Expr | None:
        if (expr, upper) not in self._bounds:
            self._bounds[expr, upper] = self._new_bound(expr, upper)
        return self._bounds[expr, upper]

    def _new_bound(self, expr: Expr, upper: bool) -> Expr | None:
        if self._is_fixed(expr):
            return expr
        if self.may_wrap(expr):
            return None
        form = Linear.of(expr)
        parts: list[Expr | int] = [form.constant]
        for term, factor in form.terms.items():
            bound = self._term_bound(term, upper == (factor > 0))
            if bound is None:
                return None
            parts.append(linear.mul(bound, factor))
        return linear.add(*parts)

    def _term_bound(self, term: Expr, upper: bool) -> Expr | None:
        match term:
            case Var() if term in self.loops:
                loop = self.loops[term]
                return self._bound(linear.sub(loop.stop, 1) if upper else loop.start, upper)
            case Op("floordiv", (value, Const(divisor) as by)) if divisor > 0:
                bound = self._bound(value, upper)
                return bound and build.op("floordiv", bound, by)
            case Op("min" | "max" as name, args):
                bounds = [bound for arg in args if (bound := self._bound(arg, upper)) is not None]
                either_will_do = upper == (name == "min")
                constants = [bound for bound in bounds if isinstance(bound, Const)]
                if either_will_do and (len(bounds) == 1 or len(constants) == 1):
                    return (constants or bounds)[0]
                return build.op(name, *bounds) if len(bounds) == 2 else None
        return term if self._is_fixed(term) else None


def _is_part(length: Expr, extent: Expr) -> bool:
    """Whether it has the form of a slice's length, which is never more than the extent."""
    step = 1
    match length:
        case Op("floordiv", (dividend, Const(int(divisor)))) if divisor > 0:
            length, step = dividend, divisor
    return isinstance(excess := linear.sub(length, extent), Const) and excess.value < step


def _float_ends(expr: Expr) -> tuple[float, float]:
    """The least and greatest values, other than NaN, of a float that is clamped."""
    match expr:
        case Const(value) if not math.isnan(value):
            return value, value
        case Check(value, (Const(start), Const(stop))):
            low, high = _float_ends(value)
            return max(low, start), min(high, math.nextafter(stop, -math.inf))
        case Cast(value) if value.dtype.is_float and value.dtype.size < expr.dtype.size:
            return _float_ends(value)
        case Op("min" | "max" as name, args):
            low, high = map(min if name == "min" else max, *map(_float_ends, args))
            return low, high
        case Op("floor" | "ceil" | "trunc" | "round", (value,)):
            low, high = _float_ends(value)
            return math.floor(low) if math.isfinite(low) else low, math.ceil(high) if math.isfinite(high) else high
    return -math.inf, math.inf


def interval_of(name: str, args: list[Interval]) -> Interval:
    match name, args:
        case "add", [(a, b), (c, d)]:
            return a + c, b + d
        case "sub", [(a, b), (c, d)]:
            return a - d, b - c
        case "neg", [(a, b)]:
            return -b, -a
        case "mul", [first, second]:
            corners = [x * y for x, y in product(first, second)]
            return min(corners), max(corners)
        case "floordiv", [first, second] if second[0] > 0 or second[1] < 0:
            corners = [x // y for x, y in product(first, second)]
            return min(corners), max(corners)
        case "mod", [_, (c, d)] if c > 0:
            return 0, d - 1
        case "mod", [_, (c, d)] if d < 0:
            return c + 1, 0
        case "and", [_, (c, d)] if c >= 0:
            return 0, d
        case "or" | "xor", [(a, b), (c, d)] if min(a, c) >= 0:
            return 0, (1 << max(b, d).bit_length()) - 1
        case "lshift", [(a, b), (c, d)] if min(a, c) >= 0 and b.bit_length() + d < 64:
            return a << c, b << d
        case "min", [(a, b), (c, d)]:
            return min(a, c), min(b, d)
        case "max", [(a, b), (c, d)]:
            return max(a, c), max(b, d)
        case "abs", [(a, b)]:
            return max(0, a, -b), max(-a, b)
        case "wrap", [(a, b), (c, d)]:
            return (a, b) if a >= 0 else (min(0, a + c), max(b, d - 1))
    return _LOWEST, _HIGHEST


def congruent(expr: Expr, modulus: int) -> Linear:
    """A form that has the same remainder, in which `x % modulus` has become `x`, and so may cancel it."""
    for term, factor in (form := Linear.of(expr)).terms.items():
        match term:
            case Op("mod", (value, Const(period))) if factor % modulus and period and period % modulus == 0:
                return congruent(linear.add(expr, linear.mul(linear.sub(value, term), factor)), modulus)
    return form


def remainders(expr: Expr, modulus: int) -> set[int] | None:
    """The values that `expr % modulus` can take, where the form of the expression shows that they are few.

    Unless the modulus is a power of two, this holds only where no part of the expression overflows.
    """
    form = congruent(expr, modulus)
    found = {form.constant % modulus}
    for term, factor in form.terms.items():
        if factor % modulus == 0:
            continue
        if not (isinstance(term, Op) and term.name in ("min", "max")):
            return None
        first, second = (remainders(arg, modulus) for arg in term.args)
        if first is None or second is None:
            return None
        found = {(so_far + factor * choice) % modulus for so_far in found for choice in first | second}
    return found
