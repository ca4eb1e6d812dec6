"""What fusion needs to know about a nest."""

from collections.abc import Iterator

from hybrid.analysis.places import band
from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import allocated, blocks, find, loops_in, statements, variables
from hybrid.planning.schedule import Schedule
from hybrid.transforms.rewrites import Shift

LARGEST_NEST = 1500  # nodes that fusion may gather in one
LOSES_TILE = "it would cost a contraction its register tile"


def is_map(nest: ir.For) -> bool:
    """Whether it is a perfect nest around straight code that accumulates nothing, so that its loops are all alike."""
    body = band(nest)[-1].body
    own = allocated(body)
    return not loops_in(body) and all(
        stmt.buffer in own or (isinstance(stmt, ir.Store) and stmt.indices)
        for stmt in statements(body)
        if isinstance(stmt, ir.Store | ir.Update)
    )


def is_fill(nest: ir.For) -> bool:
    return all(isinstance(stmt, ir.Store) and isinstance(stmt.value, ir.Const) for stmt in band(nest)[-1].body)


def is_scheduled(stmt: ir.Stmt) -> bool:
    """Whether the user chose the order of some of its loops."""
    return any(loop.fixed for loop in loops_in((stmt,)))


def open_blocks(block: ir.Block) -> Iterator[ir.Block]:
    """The block and all of those inside it, outermost first, apart from what the user has scheduled."""
    yield block
    for stmt in block:
        if not (isinstance(stmt, ir.For) and stmt.fixed):
            for inner in blocks(stmt):
                yield from open_blocks(inner)


def count_by_cells(schedule: Schedule, name: str) -> None:
    """Shifts each loop of the nest's band until its counter is the index that it stores at, as in `y[i - 1]`."""
    for loop in schedule.band(name):
        own = allocated(loop.body)
        indices = [index for store in find(loop, ir.Store) if store.buffer not in own for index in store.indices]
        match [*{linear.sub(index, loop.var) for index in indices if loop.var in variables(index)}]:
            case [ir.Const(int(by))] if by:
                schedule.apply(Shift(loop.name, by))
