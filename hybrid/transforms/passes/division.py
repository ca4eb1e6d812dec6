"""Takes apart `//` and `%` of an index by a constant, so that `(32 * i + j) // 32` is `i` again."""

import math

from hybrid.analysis.ranges import Ranges
from hybrid.ir import build, linear
from hybrid.ir.linear import Linear
from hybrid.ir.nodes import Const, Expr


def divided(value: Expr, divisor: int, ranges: Ranges) -> tuple[Expr, Expr] | None:
    """The quotient and the remainder, if the form of the value makes them simpler. It must not be able to fault."""
    if divisor < 2 or ranges.may_wrap(value):
        return None
    form = Linear.of(value)
    for unit in sorted({divisor, *(math.gcd(divisor, factor) for factor in form.terms.values())} - {1}, reverse=True):
        units, rest = _in_units(form, unit)
        low, high = ranges.interval(rest)
        if low // unit == high // unit and not ranges.may_wrap(rest):
            units, rest = linear.add(units, low // unit), linear.sub(rest, low // unit * unit)
            if unit == divisor:
                return units, rest
            per = Const(divisor // unit)
            return build.op("floordiv", units, per), linear.add(linear.mul(build.op("mod", units, per), unit), rest)
    return None


def _in_units(form: Linear, unit: int) -> tuple[Expr, Expr]:
    whole = {term: factor // unit for term, factor in form.terms.items() if factor % unit == 0}
    rest = {term: factor for term, factor in form.terms.items() if term not in whole}
    return Linear(whole).expr(), Linear(rest, form.constant).expr()
