"""A contraction with few rows, whose operands both run along its terms, as in `x[i, k] * w[j, k]`.

Packing would then cost as much as the arithmetic. So the terms fill the lanes, and a small tile of results shares
each vector of them. The price is a sum across the lanes for every result.
"""

import math
from dataclasses import dataclass

from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.traversal import find, loops_in
from hybrid.planning.cpu.contractions.microkernel import Tile
from hybrid.planning.cpu.costs import CpuCosts
from hybrid.planning.cpu.threads import mark_shared, pays
from hybrid.planning.schedule import Schedule
from hybrid.transforms.rewrites import SetKind
from hybrid.transforms.rewrites.guards import is_ragged

_MOST_SHORT, _MOST_LONG = 6, 4  # results along the two sides of a tile
_ACROSS_LANES = 6  # cycles for each result
_SPLIT_LINES = 1.3  # how much slower a vector is to load, since rows start anywhere


@dataclass(frozen=True)
class InnerProducts:
    tile: Tile
    short: ir.For
    long: ir.For  # its operand is the larger, and is read only once
    sides: tuple[int, int]
    cycles: float


def as_inner_products(costs: CpuCosts, tile: Tile) -> InnerProducts | None:
    """The other way to tile this contraction, if it has one."""
    terms, operands = tile.reduction[-1], tile.lane_operands + tile.row_operands
    if is_ragged(tile.free[0]) or any(costs.stride(load, terms.var) not in (0, 1) for load in find(operands, ir.Load)):
        return None
    short, long = sorted((tile.row, tile.lane), key=costs.trips)
    registers, updates = costs.machine.vector_registers, len(find(terms, ir.Update))
    rows = math.ceil(costs.trips(short) / math.ceil(costs.trips(short) / _MOST_SHORT))
    columns = min(_MOST_LONG, (registers - 2 * len(operands)) // (rows * updates + 1))
    if columns < 2:
        return None
    fetching = sum(costs.own(operand) for operand in operands) / len(operands) * _SPLIT_LINES
    step = max(rows * columns * tile.arithmetic, (rows + columns) * fetching * len(operands) / 2) + 1
    vectors = costs.trips(*tile.reduction[:-1]) * math.ceil(costs.trips(terms) / costs.lanes(terms.body))
    each = vectors * step / (rows * columns) + _ACROSS_LANES * updates * costs.trips(*tile.reduction[:-1])
    return InnerProducts(tile, short, long, (rows, columns), costs.trips(*tile.free) * each)


def lay_out(schedule: Schedule, costs: CpuCosts, products: InnerProducts, threads: bool) -> None:
    tile, sides = products.tile, (products.short, products.long)
    terms = tile.reduction[-1]
    (short_tiles, rows), (long_tiles, columns) = (
        schedule.split(loop.name, size, "tile") for loop, size in zip(sides, products.sides, strict=True)
    )
    tasks = [*(loop.name for loop in tile.free if loop not in sides), long_tiles]
    schedule.reorder([*tasks, short_tiles, rows, columns])
    for loop in loops_in(schedule.loop(columns).body):
        schedule.hold_cells(loop.name)
    schedule.apply(SetKind(terms.name, LoopKind.VECTOR, costs.lanes(terms.body)))
    for name, size in zip((rows, columns), products.sides, strict=True):
        schedule.apply(SetKind(name, LoopKind.JAM, size))
    mark_shared(schedule, costs, tasks if threads and pays(costs, products.cycles) else [], products.cycles)
