"""Gives the ends of a row their own loops, so that the clamps, wraps and guards of a window leave its interior."""

from hybrid.analysis.lockstep import SHUFFLED_STRIDE
from hybrid.analysis.ranges import Ranges
from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import loops_in, operands, statements
from hybrid.planning.cpu.costs import CpuCosts
from hybrid.planning.schedule import Schedule, give_up
from hybrid.transforms.passes.settling import settled
from hybrid.transforms.rewrites import EliminateGuards, Simplify

_EDGE_SHARE = 4  # an edge is at most one in this many of a row's cells


def peel_edges(schedule: Schedule, costs: CpuCosts, loop: ir.For) -> None:
    edges = _Edges(schedule.program, costs, loop)
    for stmt in statements(loop.body):
        for operand in operands(stmt):
            settled(operand, loop.var, edges.less)
    start, stop = max(edges.starts, key=costs.typical), min(edges.stops, key=costs.typical)
    if (start, stop) == (loop.start, loop.stop) or not costs.vectorisable(loop):
        give_up("it has no edges that keep it from being a vector axis")
    name = loop.name if start == loop.start else schedule.cut(loop.name, start)
    if stop != loop.stop:
        schedule.cut(name, stop)
    schedule.apply(EliminateGuards(name))
    schedule.apply(Simplify(name))
    interior = schedule.loop(name)
    strides = [costs.stride(access, interior.var) for access in costs.memory_accesses(interior.body)]
    if any(stride and abs(stride) > SHUFFLED_STRIDE for stride in strides):
        give_up("it would not be the vector axis")


class _Edges:
    """Says how a comparison comes out in the middle of a row, and notes from where, or up to where, that holds."""

    def __init__(self, program: ir.Program, costs: CpuCosts, loop: ir.For) -> None:
        self._costs, self._loop = costs, loop
        self._ranges = Ranges.of(program).within(*loops_in(loop.body))
        self.starts, self.stops = [loop.start], [loop.stop]

    def less(self, a: ir.Expr, b: ir.Expr) -> bool | None:
        match linear.slope(difference := linear.sub(a, b), self._loop.var):
            case ir.Const(int(slope)) if slope > 0:
                return self._is_negative(difference, slope)
            case ir.Const(int(slope)) if slope < 0:
                opposite = self._is_negative(linear.sub(-1, difference), -slope)
                return None if opposite is None else not opposite
        return None

    def _is_negative(self, rising: ir.Expr, slope: int) -> bool | None:
        loop, typical = self._loop, self._costs.typical
        shortfall = linear.sub(linear.mul(loop.var, slope), rising)
        least, most = self._ranges.floor(shortfall), self._ranges.ceiling(shortfall)
        if least is None or most is None:
            return None
        earliest, latest = linear.ceil_div(least, slope), linear.ceil_div(most, slope)
        margin = self._costs.trips(loop) // _EDGE_SHARE
        if typical(latest) <= typical(loop.start) + margin:
            self.starts.append(latest)
            return False
        if typical(earliest) >= typical(loop.stop) - margin:
            self.stops.append(earliest)
            return True
        return None
