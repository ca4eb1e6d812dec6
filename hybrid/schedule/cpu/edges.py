"""A contraction whose loops make a triangle, or whose terms are guarded, is tiled as the rectangle around it.

Tiles that are wholly outside are skipped. A test of results alone leaves the reduction and guards their stores.
A test of terms becomes the reduction's bounds, of which the rows of a tile share what they have in common.
"""

from collections.abc import Sequence

from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import loops_in, variables
from hybrid.schedule.rewrites import Rectify, Skip, Speculate, Tighten
from hybrid.schedule.rewrites.rectangles import counter_tests, is_ragged
from hybrid.schedule.schedule import Schedule, outermost_loops

_MASKED = 4  # how much slower a tile is if each lane tests each term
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


def slowdown(reduction: Sequence[ir.For], row: ir.For, lane: ir.For, rows_share: float) -> float:
    """What the tests of terms multiply a tile's time by. `rows_share` is the share of all rows that one tile has."""
    terms = {loop.var for loop in reduction}
    tests = [test for test in counter_tests(reduction[-1].body) if variables(test) & terms]
    if lane.var in variables(tests):
        return _MASKED
    by_row = [test for test in tests if row.var in variables(test)]
    if any(linear.slope(linear.as_negative(test) or test, row.var) is None for test in by_row):
        return 1 + 2 * _ALONE
    return 1 + _ALONE * rows_share / 2 * bool(by_row)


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
        schedule.apply(Tighten(tile[-1], spare=True))
    for loop in loops_in(schedule.loop(tile[-1]).body):
        schedule.hold_cells(loop.name)
    for name in tested:
        schedule.tries(Speculate(name, tuple(tile)))
