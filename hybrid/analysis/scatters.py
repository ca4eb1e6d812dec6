"""Recognises scatters whose windows overlap, and the tests of remainders that the gather of a strided one has."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise

from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64
from hybrid.ir.linear import Linear
from hybrid.ir.nodes import Indices
from hybrid.ir.traversal import touched, variables


def overlapping_axes(elements: Sequence[Indices], loops: Sequence[ir.For]) -> list[int]:
    """The axes along which different iterations reach the same elements, by shifted or sliding indices."""
    loop_vars = {loop.var for loop in loops}
    return [
        axis
        for axis, indices in enumerate(zip(*elements, strict=True))
        if not touched(indices)
        and all(loop_vars & Linear.of(index).terms.keys() for index in indices)
        and (_slides(indices[0], loops) or not all(_are_apart(*pair, loops) for pair in combinations(set(indices), 2)))
    ]


def _slides(index: ir.Expr, loops: Sequence[ir.For]) -> bool:
    """Whether it moves with several loops, other than by whole tiles, as `8 * i + j` does where `j < 8`."""
    steps = Linear.of(index).terms
    moving = sorted((loop for loop in loops if loop.var in steps), key=lambda loop: abs(steps[loop.var]))
    for inner, outer in pairwise(moving):
        lengths = [
            n.value for n in linear.minimands(linear.distance(inner.start, inner.stop)) if isinstance(n, ir.Const)
        ]
        if not lengths or min(lengths) * abs(steps[inner.var]) > abs(steps[outer.var]):
            return True
    return False


def _are_apart(first: ir.Expr, second: ir.Expr, loops: Sequence[ir.For]) -> bool:
    """Whether two indices sweep slices that lie side by side, as `j` and `j + n` do, or that interleave."""
    moving, shift = [loop for loop in loops if loop.var in variables((first, second))], linear.sub(first, second)
    step = linear.slope(first, moving[0].var)
    if moving[1:] or moving[0].var in variables(shift) or not (isinstance(step, ir.Const) and step.value):
        return False
    if isinstance(shift, ir.Const) and shift.value % step.value:
        return True
    length = linear.mul(linear.extent(moving[0]), abs(int(step.value)))
    gaps = (Linear.of(linear.sub(linear.mul(shift, sign), length)) for sign in (1, -1))
    return any(min([gap.constant, *gap.terms.values()]) >= 0 for gap in gaps)


@dataclass(frozen=True)
class Congruence:
    """The test that a value is a multiple of a constant."""

    value: ir.Expr
    modulus: int

    def solved(self, var: ir.Var) -> tuple[int, ir.Expr] | None:
        """A step and an offset, such that it only holds where the variable is `step * n + offset`."""
        slope = linear.slope(self.value, var)
        if not (isinstance(slope, ir.Const) and (factor := int(slope.value))):
            return None
        common = math.gcd(factor, self.modulus)
        step, rest = self.modulus // common, linear.sub(linear.mul(var, factor), self.value)
        if step == 1:
            return 1, build.ZERO
        inverse = factor // common if abs(factor) == common else pow(factor // common, -1, step)
        return step, linear.mul(build.op("floordiv", rest, ir.Const(common)) if common > 1 else rest, inverse)


def as_congruence(test: ir.Expr) -> Congruence | None:
    for a, b in (test.args, test.args[::-1]) if isinstance(test, ir.Op) and test.name == "eq" else ():
        match a, b:
            case ir.Op("mod", (value, ir.Const(int(modulus)))), ir.Const() if a.dtype is INT64 and modulus > 1:
                return Congruence(linear.sub(value, b), modulus)
            case ir.Op("and", (value, ir.Const(int(mask)))), ir.Const() if a.dtype is INT64 and mask > 0:
                return None if mask & (mask + 1) else Congruence(linear.sub(value, b), mask + 1)
    return None
