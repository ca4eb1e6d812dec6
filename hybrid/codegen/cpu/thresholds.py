"""A test that rises or falls with the counter divides the lanes at one point, which scalar arithmetic can find."""

from hybrid.analysis.ranges import Ranges
from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import find, may_fault, substitute, touched


def threshold(test: ir.Op, counter: ir.Var, first: ir.Var, ranges: Ranges) -> tuple[ir.Expr, bool] | None:
    """How many lanes come before the point, which may be outside the vector, and whether the test holds in them."""
    excess = linear.as_negative(test)
    if excess is None or touched(test) or may_fault(test) or any(map(ranges.may_wrap, (*test.args, excess))):
        return None
    slope, at_first = linear.slope(excess, counter), substitute(excess, {counter: first})
    if not isinstance(slope, ir.Const) or not slope.value:
        return None
    # A falling value is negative where its complement, which rises, is not.
    shortfall = linear.sub(0, at_first) if slope.value > 0 else linear.add(at_first, 1)
    count = linear.ceil_div(shortfall, abs(int(slope.value)))
    return None if any(map(ranges.may_wrap, find(count, ir.Op))) else (count, slope.value > 0)
