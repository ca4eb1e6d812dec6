"""Brings to light the contractions inside a loop over rows, by giving each its own loop over a block of the rows.

In attention, one row's scores are a matrix-vector product. A block of rows makes them a matrix product.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from hybrid.analysis.contractions import rereads_matrix, tiled_reductions
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import allocated, loops_in, variables
from hybrid.planning.arrange import arrange_within
from hybrid.planning.cpu.contractions.blocking import evenly
from hybrid.planning.cpu.costs import CpuCosts
from hybrid.planning.cpu.threads import Sharing, pays
from hybrid.planning.schedule import Schedule, around_loops, give_up, has_loops
from hybrid.transforms.rewrites import Move, Unfold

_FEWEST_ROWS, _MOST_ROWS = 24, 256  # in a block
_USUAL_TILE_ROWS = 6
_USUAL_TILE_VECTORS = 4
_CLEARLY = 0.8  # of the usual layout's cycles, that the other must beat

TileCycles = Callable[[str], float | None]  # of a nest, if it is a contraction


def open_up(schedule: Schedule, costs: CpuCosts, tiled: TileCycles, name: str, threads: bool) -> Sharing:
    """The nests of a block are the result's `unplanned`. Gives up unless one of them is a contraction."""
    loops = schedule.band(name)
    if tiled_reductions(loops[0]):
        give_up("its contractions already have loops of their own")
    free = schedule.leading_parallel(loops) if any(map(rereads_matrix, loops)) else []
    if not free or not rereads_matrix(free[-1]):
        give_up("no independent loop rereads an operand")
    cycles = costs.best(loops[:1])
    threads = threads and pays(costs, cycles)
    *outer, row = (loop.name for loop in free)
    _free_rescaled_sums(schedule, row)
    arrange_within(schedule, row)
    most = costs.trips(*free) // (2 * costs.machine.threads) if threads else _MOST_ROWS
    usual, across = (_Opening(schedule, costs, tiled, row, most, rows_last) for rows_last in (False, True))
    usual_cycles = usual.cycles()
    if usual_cycles == math.inf:
        give_up("no contraction came to light")
    blocks, pieces = (across if across.cycles() < _CLEARLY * usual_cycles else usual).apply()
    return Sharing([], [*outer, blocks] if threads else [], cycles, unplanned=pieces)


@dataclass(frozen=True)
class _Opening:
    schedule: Schedule
    costs: CpuCosts
    tiled: TileCycles
    row: str
    most_rows: int
    rows_last: bool  # in each temporary, which suits work that can only be vectorised across the rows

    def apply(self) -> tuple[str, list[str]]:
        """Gives the loop over blocks, and the nests in it."""
        schedule, costs, row = self.schedule, self.costs, self.schedule.loop(self.row)
        # A scalar that crosses a cut inside an inner loop will need an element for each of that loop's iterations.
        longest = max(costs.trips(loop) for loop in loops_in(row.body))
        row_bytes = max(4 * longest, sum(map(costs.bytes, allocated(row.body))))
        most = min(_MOST_ROWS, self.most_rows, costs.machine.l2_bytes // 2 // row_bytes)
        granule = _USUAL_TILE_VECTORS * costs.machine.vector_bytes // 4 if self.rows_last else _USUAL_TILE_ROWS
        blocks, rows = schedule.split(self.row, evenly(costs.trips(row), max(most, _FEWEST_ROWS), granule))
        pieces = schedule.distribute(rows, lambda before, after: _is_deep(before) or _is_deep(after), self.rows_last)
        return blocks, [part for piece in pieces for part in self._separated(piece)]

    def cycles(self) -> float:
        """Infinite unless some nest is a contraction."""
        schedule, costs, total = self.schedule, self.costs, math.inf
        with schedule.attempt():
            blocks, pieces = self.apply()
            tiled = {piece: self.tiled(piece) for piece in pieces}
            if any(tiled.values()):
                each = sum(cycles or costs.best((schedule.loop(piece),)) for piece, cycles in tiled.items())
                total = costs.trips(schedule.loop(blocks)) * each
            give_up("it was only a question")
        return total

    def _separated(self, name: str) -> list[str]:
        """Parts a contraction from what consumes its results in order, such as a running maximum."""
        schedule, loops = self.schedule, self.schedule.band(name)
        if len(loops) > 1 and loops_in(loops[-1].body) and not all(map(schedule.is_parallel, loops)):
            with schedule.attempt():
                pieces = schedule.distribute(loops[-1].name, lambda before, _: has_loops(before))
                for loop in reversed(loops[:-1]):
                    pieces = schedule.distribute(loop.name, around_loops, self.rows_last)
                if not any(map(self.tiled, pieces)):
                    give_up("no contraction came to light")
                return pieces
        return [name]


def _free_rescaled_sums(schedule: Schedule, row: str) -> None:
    """An online softmax rescales its sums at each term. With the scales worked out first, they still make a tile."""
    for terms in loops_in(schedule.loop(row).body):
        for lanes in (stmt for stmt in terms.body if isinstance(stmt, ir.For) and not loops_in(stmt.body)):
            results = [stmt for stmt in lanes.body if isinstance(stmt, ir.Store | ir.Update) and stmt.indices]
            if results and terms.var not in variables([index for result in results for index in result.indices]):
                schedule.tries(Unfold(lanes.name))
                if lanes is not terms.body[-1]:
                    before, after = map(len, schedule.neighbours(lanes.name))
                    schedule.tries(Move(lanes.name, (*range(before), *range(before + 1, before + 1 + after), before)))


def _is_deep(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.For) and bool(loops_in(stmt.body))
