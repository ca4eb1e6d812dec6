"""What the usual variant of a module takes for granted, collected as needed. The general variant takes nothing."""

import math

from hybrid.analysis.ranges import Ranges, congruent
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir

HEADROOM = 2**20  # what may be added to a size or an offset without its leaving 32 bits
LARGEST_COUNT = 2**31 - HEADROOM


class Assumptions:
    def __init__(self, program: ir.Program, general: bool) -> None:
        self._general = general
        self._typical, self._at_typical = dict(program.sizes), Ranges.typical(program)
        self._conditions: dict[ir.Expr, None] = {}
        self._multiples: dict[ir.Var, int] = {}
        self.aligned: set[ir.Buffer] = set()
        self.ranges = Ranges.of(program)
        small = [size for size in self._typical if self.at_most(size, LARGEST_COUNT)]
        self.ranges = Ranges(self.ranges.intervals | dict.fromkeys(small, (program.smallest_size, LARGEST_COUNT)), {})

    def condition(self) -> ir.Expr:
        remainders = (build.op("mod", size, ir.Const(n)) for size, n in self._multiples.items())
        return build.all_of([*self._conditions, *(build.op("eq", left, build.ZERO) for left in remainders)])

    def at_most(self, count: ir.Expr, limit: int) -> bool:
        """Whether a value is known to be within a limit, or will be taken to be because it typically is."""
        if self.ranges.interval(count)[1] <= limit:
            return True
        if self._general or self._at_typical.interval(count)[1] > limit:
            return False
        self._conditions[build.op("le", count, ir.Const(limit))] = None
        return True

    def is_small(self, buffer: ir.Buffer) -> bool:
        """Whether 32 bits hold the offset of each of its elements."""
        if buffer.strides is None:
            return self.at_most(linear.product(buffer.shape), LARGEST_COUNT)
        reaches = (linear.mul(build.op("abs", step), n) for step, n in zip(buffer.strides, buffer.shape, strict=True))
        return self.at_most(linear.add(*reaches), LARGEST_COUNT)

    def is_aligned(self, argument: ir.Buffer | None, offset: ir.Expr, elements: int) -> bool:
        """Whether an address is a multiple of `elements`. The base of any buffer but an argument is."""
        needed = self._needed(offset, elements)
        if needed is None or (self._general and (needed or argument)):
            return False
        for size, multiple in needed:
            self._multiples[size] = max(multiple, self._multiples.get(size, 1))
        if argument:
            self.aligned.add(argument)
        return True

    def _needed(self, value: ir.Expr, divisor: int) -> list[tuple[ir.Var, int]] | None:
        """The sizes that must be multiples, and of what, for a power of two to divide the value, if any will do."""
        form = congruent(value, divisor)
        if form.constant % divisor:
            return None
        return _all([self._by_term(term, divisor // math.gcd(divisor, k)) for term, k in form.terms.items()])

    def _by_term(self, term: ir.Expr, divisor: int) -> list[tuple[ir.Var, int]] | None:
        match term:
            case _ if divisor == 1:
                return []
            case ir.Var() if term in self._typical and self._typical[term] % divisor == 0:
                return [(term, divisor)]
            case ir.Op("min" | "max" | "mod" | "wrap", parts):
                return _all([self._needed(part, divisor) for part in parts])
            case ir.Select(_, then, otherwise):
                return _all([self._needed(then, divisor), self._needed(otherwise, divisor)])
            case ir.Check(value):
                return self._needed(value, divisor)
            case ir.Op("mul", factors):
                ways = [way for factor in factors if (way := self._needed(factor, divisor)) is not None]
                return min(ways, key=len, default=None)
        return None


def _all(parts: list[list[tuple[ir.Var, int]] | None]) -> list[tuple[ir.Var, int]] | None:
    return None if None in parts else [need for part in parts for need in part or ()]
