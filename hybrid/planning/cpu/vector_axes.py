"""Clears away what would keep a loop from being a good vector axis, before any nest is planned.

Contractions have their own rules, and so have nests with too little work to be worth more code.
"""

from collections.abc import Iterator

from hybrid.analysis.contractions import free_loops, is_contraction
from hybrid.analysis.lockstep import SHUFFLED_STRIDE
from hybrid.analysis.places import access_paths, loops_on, statement_paths
from hybrid.analysis.ranges import Ranges
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.rebuilding import substitute
from hybrid.ir.traversal import bounds_of, find, loops_in, operands, own_tensors, statements, touched, variables
from hybrid.planning.costs import CpuCosts
from hybrid.planning.schedule import Schedule, give_up, is_scheduled, outermost_loops
from hybrid.transforms.passes.guards import without_decided
from hybrid.transforms.rewrites import EliminateGuards, Expand, Limit, Pack, Simplify
from hybrid.transforms.rewrites.lengths import may_gain_by_limit

_LEAST_REUSE = 8
_MOST_PRIVATE_ELEMENTS = 128  # of which each lane can have its own, and still stay in the first cache
_USUAL_RADIUS = 4  # of a window whose size is an argument
_EDGE_SHARE = 4  # an edge is at most one in this many of a row's elements


def sink_row_sums(schedule: Schedule, costs: CpuCosts) -> None:
    """A sum of rows that are looked up, as in a sparse product, moves inside the loop along them.

    The result can then stay in registers. This comes before fusion, which merges its fill into the same loop.
    """
    for name in _open_loops(schedule, costs):
        with schedule.attempt():
            terms, place = schedule.find(name)
            match terms.body:
                case (ir.For(body=(ir.Update() as update,)) as row,) if loops_on(place.path):
                    loads = [load for load in find(update.value, ir.Load) if costs.stride(load, row.var) == 1]
                    is_looked_up = any(costs.stride(load, terms.var) is None for load in loads)
                    if is_looked_up and (costs.stride(update, terms.var), costs.stride(update, row.var)) == (0, 1):
                        schedule.reorder([row.name, name])


def prepare_vector_axes(schedule: Schedule, costs: CpuCosts) -> None:
    for rule in (_give_lanes_tensors, _peel, _split_by_divisor):
        for name in reversed(_open_loops(schedule, costs)):
            with schedule.attempt():
                rule(schedule, costs, schedule.loop(name))


def _open_loops(schedule: Schedule, costs: CpuCosts) -> list[str]:
    def is_open(nest: ir.For) -> bool:
        paths = list(statement_paths((nest,)))
        work = max(costs.trips(*loops_on(path)) for _, path in paths)
        contracts = (isinstance(s, ir.Update) and is_contraction(s, free_loops(s, path)) for s, path in paths)
        return work >= costs.target.launch_cycles and not is_scheduled(nest) and not any(contracts)

    return [loop.name for loop in loops_in([nest for nest in outermost_loops(schedule.program.body) if is_open(nest)])]


def _give_lanes_tensors(schedule: Schedule, costs: CpuCosts, loop: ir.For) -> None:
    """Each element of a small tensor that belongs to one iteration becomes a vector."""
    tensors = own_tensors(loop.body)
    elements = sum(costs.bytes(tensor) // tensor.dtype.size for tensor in tensors)
    if not 0 < elements <= _MOST_PRIVATE_ELEMENTS or not schedule.is_parallel(loop):
        return
    before = costs.best((loop,))
    _, lanes = schedule.split(loop.name, costs.lanes(loop.body))
    for tensor in tensors:
        schedule.apply(Expand(lanes, tensor.name, len(tensor.shape)))
    _turn_operands(schedule, costs, lanes)
    axis = schedule.loop(lanes)
    if not costs.vectorisable(axis) or costs.as_vector_axis(axis) / costs.trips(axis) > before / costs.trips(loop) / 2:
        give_up("the loops inside it are the better vector axes")


def _turn_operands(schedule: Schedule, costs: CpuCosts, lanes: str) -> None:
    """A short row that each iteration reads again and again is copied with the lanes last."""

    def packs() -> Iterator[Pack]:
        for node, path in access_paths((schedule.loop(lanes),)):
            if isinstance(node, ir.Load) and abs(costs.stride(node, ir.Var(lanes)) or 0) > SHUFFLED_STRIDE:
                inner = loops_on(path)[1:]
                axes = [loop for loop in inner if loop.var in variables(node)]
                elements = costs.trips(*axes)
                if axes and elements <= _MOST_PRIVATE_ELEMENTS and costs.trips(*inner) >= _LEAST_REUSE * elements:
                    order = (*(loop.name for loop in axes), lanes)
                    yield schedule.pack(lanes, node, order, f"{node.buffer.name}_packed")

    while any(map(schedule.tries, packs())):
        pass


def _peel(schedule: Schedule, costs: CpuCosts, loop: ir.For) -> None:
    """Where a row is only a vector or two, masks are cheaper than loops for its ends. Gathers never are."""
    strides = [costs.stride(access, loop.var) for access in costs.memory_accesses(loop.body)]
    is_long = costs.trips(loop) > (1 if None in strides else 4) * costs.lanes(loop.body)
    is_along_rows = all(abs(stride or 0) <= SHUFFLED_STRIDE for stride in strides)
    if is_long and is_along_rows and not touched((loop.start, loop.stop)):
        peel_edges(schedule, costs, loop)


def _split_by_divisor(schedule: Schedule, costs: CpuCosts, loop: ir.For) -> None:
    """With `j` as `2 * a + b`, the indices `j // 2` and `j % 2` take even steps."""
    uneven = [i for use in costs.memory_accesses(loop.body) if costs.stride(use, loop.var) is None for i in use.indices]
    divisions = [op for op in find(uneven, ir.Op) if op.name in ("floordiv", "mod") and loop.var in variables(op)]
    divisors = [int(by.value) for op in divisions if isinstance(by := op.args[1], ir.Const) and by.dtype.is_integer]
    if not divisors or not 2 <= (divisor := min(divisors)) < costs.trips(loop) or not costs.vectorisable(loop):
        return
    before = costs.best((loop,))
    if schedule.find(loop.name)[1].ranges.tails(loop, divisor) != set():
        left_over = build.op("mod", linear.extent(loop), ir.Const(divisor))
        schedule.cut(loop.name, linear.sub(loop.stop, left_over))
    groups, _ = schedule.split(loop.name, divisor)
    schedule.apply(Simplify(groups))
    if costs.best((schedule.loop(groups),)) > before / 2:
        give_up("its steps are no more even than they were")


def peel_edges(schedule: Schedule, costs: CpuCosts, loop: ir.For) -> None:
    """Gives the ends of a row their own loops, so that the clamps, wraps and guards of a window leave its interior."""
    edges = _Edges(schedule.program, costs, loop)
    for stmt in statements(loop.body):
        for operand in operands(stmt):
            without_decided(operand, loop.var, edges.less)
    start, stop = max(edges.starts, key=edges.typical), min(edges.stops, key=edges.typical)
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
        radii = variables(bounds_of(loops_in(loop.body))) & {each for each in program.scalars if each.dtype.is_integer}
        self._costs, self._loop = costs, loop
        self._guesses = {radius: build.const(_USUAL_RADIUS, radius.dtype) for radius in radii}
        self._ranges = Ranges.of(program).with_parameters(radii).within(*loops_in(loop.body))
        self.starts, self.stops = [loop.start], [loop.stop]

    def typical(self, index: ir.Expr) -> int:
        return self._costs.typical(substitute(index, self._guesses))

    def less(self, a: ir.Expr, b: ir.Expr) -> bool | None:
        match linear.slope(difference := linear.sub(a, b), self._loop.var):
            case ir.Const(int(slope)) if slope > 0:
                return self._is_negative(difference, slope)
            case ir.Const(int(slope)) if slope < 0:
                opposite = self._is_negative(linear.sub(-1, difference), -slope)
                return None if opposite is None else not opposite
        return None

    def _is_negative(self, rising: ir.Expr, slope: int) -> bool | None:
        loop, typical = self._loop, self.typical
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


def limit_lengths(schedule: Schedule) -> None:
    """A loop whose length is data gets a known limit, so that its indices need no checks."""
    for loop in loops_in(schedule.program.body):
        if may_gain_by_limit(loop):
            schedule.tries(Limit(loop.name, schedule.fresh(f"{loop.name}_length")))
