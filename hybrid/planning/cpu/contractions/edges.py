"""A contraction whose loops make a triangle, or whose terms are guarded, is tiled as the rectangle around it.

Tiles that are wholly outside are skipped. A test of results alone leaves the reduction and guards their stores.
A test of terms becomes the reduction's bounds, of which the rows of a tile share what they have in common.
"""

from collections.abc import Sequence

from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import loops_in, variables
from hybrid.planning.cpu.costs import CpuCosts
from hybrid.planning.schedule import Schedule, outermost_loops
from hybrid.transforms.rewrites import Rectify, Skip, Speculate, Tighten
from hybrid.transforms.rewrites.guards import counter_tests, is_ragged

_MASKING = 4  # terms that take as long as making a tile's masks
_MASKED, _BLENDED = 1.3, 2.5  # how much slower a masked term is, with registers for masks and without
_WITH_MASK_REGISTERS = 64  # bytes in a vector
_ALONE = 1.2  # how much more a term costs where a row of the tile takes it alone


def square_up(schedule: Schedule, name: str) -> None:
    if is_ragged(schedule.loop(name)):
        schedule.apply(Rectify(name))


def tested_first(schedule: Schedule, terms: list[str]) -> list[str]:
    """Of a reduction's loops, those that are tested go outermost, so that the tests are made least often."""
    tested = variables(counter_tests(schedule.loop(terms[-1]).body))
    with schedule.attempt():
        schedule.reorder(order := sorted(terms, key=lambda name: ir.Var(name) not in tested))
        return order
    return terms


def slowdown(costs: CpuCosts, reduction: Sequence[ir.For], row: ir.For, lane: ir.For, rows: int) -> float:
    """What the tests of terms multiply the time of a tile with this many rows by."""
    terms = {loop.var for loop in reduction}
    tests = [test for test in counter_tests(reduction[-1].body) if variables(test) & terms]
    untested = costs.trips(*(loop for loop in reduction if loop.var not in variables(tests)))
    if lane.var in variables(tests):
        return (_MASKED if costs.machine.vector_bytes >= _WITH_MASK_REGISTERS else _BLENDED) + _MASKING / untested
    by_row = [test for test in tests if row.var in variables(test)]
    if any(linear.slope(linear.as_negative(test) or test, row.var) is None for test in by_row):
        return 1 + 2 * _ALONE
    return 1 + _ALONE * rows / costs.trips(row) / 2 * bool(by_row)


def skip_outside(schedule: Schedule, name: str) -> None:
    if counter_tests(schedule.loop(name).body):
        schedule.tries(Skip(name))


def restore_bounds(schedule: Schedule, name: str) -> None:
    """For a part of the rectangle that gets no tile."""
    if counter_tests(schedule.loop(name).body):
        schedule.apply(Tighten(name))


def settle_tests(schedule: Schedule, tile: Sequence[str]) -> None:
    """Takes the tests out of the loops inside a register tile, and keeps the cells of those loops in registers."""
    inside = outermost_loops(schedule.loop(tile[-1]).body)
    tested = [loop.name for loop in inside if counter_tests(loop.body)]
    if tested:
        schedule.apply(Tighten(tile[-1], lanes=True))
    for loop in loops_in(schedule.loop(tile[-1]).body):
        schedule.hold_cells(loop.name)
    for name in tested:
        schedule.tries(Speculate(name, tuple(tile)))
