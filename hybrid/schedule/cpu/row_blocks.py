"""Brings to light the contractions inside a loop over rows, by giving each its own loop over a block of the rows.

In attention, one row's scores are a matrix-vector product. A block of rows makes them a matrix product.
"""

from collections.abc import Callable

from hybrid.ir import nodes as ir
from hybrid.ir.traversal import allocated, find, loops_in, variables
from hybrid.schedule.arrange import arrange
from hybrid.schedule.cpu.blocking import evenly
from hybrid.schedule.cpu.costs import Costs
from hybrid.schedule.cpu.threads import Sharing, pays
from hybrid.schedule.fusion.nests import tiled_reductions
from hybrid.schedule.schedule import Schedule, around_loops, give_up, has_loops

_FEWEST_ROWS, _MOST_ROWS = 24, 256  # in a block
_USUAL_TILE_ROWS = 6


def open_up(
    schedule: Schedule, costs: Costs, is_contraction: Callable[[str], bool], name: str, threads: bool
) -> Sharing:
    """The nests of a block are the result's `inside`. Gives up unless one of them is a contraction."""
    loops = schedule.band(name)
    if tiled_reductions(loops[0]):
        give_up("its contractions already have loops of their own")
    free = schedule.leading_parallel(loops) if any(map(_rereads, loops)) else []
    if not free or not _rereads(free[-1]):
        give_up("no independent loop rereads an operand")
    *outer, row = free
    cycles = costs.best(loops[:1])
    threads = threads and pays(costs, cycles)
    # A scalar that crosses a cut inside an inner loop will need a cell for each of that loop's iterations.
    longest = max(costs.trips(loop) for loop in loops_in(row.body))
    row_bytes = max(4 * longest, sum(map(costs.bytes, allocated(row.body))))
    most = min(_MOST_ROWS, costs.machine.l2_bytes // 2 // row_bytes)
    if threads:
        most = min(most, costs.trips(*free) // (2 * costs.machine.threads))
    blocks, rows = schedule.split(row.name, evenly(costs.trips(row), max(most, _FEWEST_ROWS), _USUAL_TILE_ROWS))
    pieces = schedule.distribute(rows, lambda before, after: _is_deep(before) or _is_deep(after))
    for piece in pieces:
        arrange(schedule, inside=piece)
    pieces = [part for piece in pieces for part in _separated(schedule, is_contraction, piece)]
    _require_contraction(is_contraction, pieces)
    return Sharing([], [*(loop.name for loop in outer), blocks] if threads else [], cycles, inside=pieces)


def _require_contraction(is_contraction: Callable[[str], bool], nests: list[str]) -> None:
    if not any(map(is_contraction, nests)):
        give_up("no contraction came to light")


def _separated(schedule: Schedule, is_contraction: Callable[[str], bool], name: str) -> list[str]:
    """Parts a contraction from what consumes its results in order, such as a running maximum."""
    loops = schedule.band(name)
    if len(loops) > 1 and loops_in(loops[-1].body) and not all(map(schedule.is_parallel, loops)):
        with schedule.attempt():
            pieces = schedule.distribute(loops[-1].name, lambda before, _: has_loops(before))
            for loop in reversed(loops[:-1]):
                pieces = schedule.distribute(loop.name, around_loops)
            _require_contraction(is_contraction, pieces)
            return pieces
    return [name]


def _is_deep(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.For) and bool(loops_in(stmt.body))


def _rereads(row: ir.For) -> bool:
    """Whether a reduction two loops down reads a matrix that is the same for every iteration of this loop."""
    return any(
        row.var not in variables(load) and {middle.var, inner.var} <= variables(load)
        for middle in loops_in(row.body)
        for inner in loops_in(middle.body)
        if find(inner, ir.Update)
        for load in find(inner, ir.Load)
    )
