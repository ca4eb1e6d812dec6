"""Chooses a contraction's register tile: some rows by a vector of columns, whose results stay in registers.

Where the lane loop is too short to fill a tile's width, several iterations of a second loop lie side by side in it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hybrid.analysis.contractions import Contraction, contractions
from hybrid.analysis.lockstep import varying_in
from hybrid.analysis.places import band
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.operators import DOT_PRODUCTS
from hybrid.ir.powers_of_two import power_of_two_above
from hybrid.ir.rebuilding import map_blocks, map_operands
from hybrid.ir.traversal import bounds_of, find, is_arithmetic, loops_in, statements, value_operands, variables
from hybrid.planning.costs import CpuCosts, instructions
from hybrid.planning.schedule import Schedule
from hybrid.planning.targets import CACHE_LINE
from hybrid.transforms.rewrites.guards import index_tests
from hybrid.transforms.rewrites.kinds import WIDEST_VECTOR, control_obstacle

_MOST_ROWS = 12
_MASKING = 4  # terms that take as long as making a tile's masks
_MASKED, _BLENDED = 1.3, 2.5  # how much slower a masked term is, with registers for masks and without
_WITH_MASK_REGISTERS = 64  # bytes in a vector
_ALONE = 1.2  # how much more a term costs where a row of the tile takes it alone
FUSED = ("mul", "square", *DOT_PRODUCTS)  # with the addition that takes them
_LINE_CYCLES = 2  # to reach into a cache line, however little of it is wanted
_DOWN_COLUMNS = 1  # cycles for each element of a matrix beyond L2, of which a tile takes a few from each row
LATENCY = 4  # cycles before an accumulator can take its next term


@dataclass(frozen=True)
class Tile:
    free: list[ir.For]
    reduction: list[ir.For]
    row: ir.For
    lane: ir.For
    lane_operands: list[ir.Expr]  # vary with the lanes and not with the rows
    row_operands: list[ir.Expr]
    rows: int
    width: int
    cycles: float  # for the whole nest
    packing: float  # the part of them that packs the lane operands
    finishing: float  # and the part that starts and stores the results
    arithmetic: float  # cycles for one register and one term
    outer_lane: ir.For | None  # the second loop; the whole lane loop then fits in `width`
    copies: int  # of the lane loop, side by side

    def describe(self) -> str:
        copies = f" by {self.copies} of {self.outer_lane.name}" if self.outer_lane else ""
        return f"{self.rows} of {self.row.name}{copies} by {self.width} of {self.lane.name}"

    @property
    def panel_loop(self) -> ir.For:
        """The loop that is cut into tiles from left to right."""
        return self.outer_lane or self.lane

    @property
    def panel_trips(self) -> int:
        """How many of that loop's iterations are in one tile."""
        return self.copies if self.outer_lane else self.width


def free_and_summed(schedule: Schedule, costs: CpuCosts, name: str) -> tuple[list[ir.For], list[ir.For]]:
    """The independent loops that head a nest, and the perfect nest of the longest reduction in them. Or none."""
    loops = schedule.band(name)
    free = schedule.leading_parallel(loops) if loops_in(loops[0].body) else []
    inner = [stmt for stmt in free[-1].body if isinstance(stmt, ir.For)] if free else []
    if not inner or variables(bounds_of(free)) & {f.var for f in free}:
        return [], []
    reduction = band(max(inner, key=lambda loop: costs.trips(*loops_in((loop,)))))
    return ([], []) if loops_in(reduction[-1].body) or not find(reduction[-1], ir.Update) else (free, reduction)


def tiles_of(schedule: Schedule, costs: CpuCosts, name: str) -> list[Tile]:
    """The best first."""
    loops = schedule.band(name)
    free, reduction = free_and_summed(schedule, costs, name) if loops[1:] and loops_in(loops[1].body) else ([], [])
    usable = [loop for loop in free if costs.trips(loop) > 1 and not control_obstacle(loop, LoopKind.VECTOR)]
    tiles = [tile for contraction in contractions(free, reduction, usable) for tile in _tiles(costs, contraction)]
    return sorted(tiles, key=lambda tile: tile.cycles)


def _tiles(costs: CpuCosts, contraction: Contraction) -> Iterator[Tile]:
    """The tile of each width that fills the registers. The columns go in the lanes."""
    free, reduction, row, lane = contraction.free, contraction.reduction, contraction.row, contraction.column
    body, lane_operands, row_operands = reduction[-1].body, contraction.column_operands, contraction.row_operands
    # Only an operand's value reaches the tile, however wide the arithmetic behind it.
    at_hand = {operand: ir.Load(ir.Buffer("operand", operand.dtype)) for operand in lane_operands + row_operands}
    lanes, varying = costs.lanes(_replaced(body, at_hand)), varying_in(lane)
    height, length, depth = costs.trips(row), costs.trips(lane), costs.trips(*reduction)
    accumulators = len({(update.buffer, update.indices) for update in find(body, ir.Update)})
    shared = {*lane_operands, *row_operands}
    work = (stmt for stmt in statements(body) if not (isinstance(stmt, ir.If) and is_arithmetic(stmt.condition)))
    arithmetic = sum(_arithmetic(stmt, shared, costs, lane, lanes) for stmt in work)
    finish = _finishing(costs, free[-1].body, reduction[0], row, lane, lanes)
    packing = sum(1 + costs.own(operand, varying, lanes) for operand in lane_operands)
    rereading = costs.trips(*(loop for loop in free if loop.var not in variables(lane_operands)))
    scattered = sum(_scattering(costs, load, [row, *reduction]) for load in find(row_operands, ir.Load))
    computed = (operand for operand in row_operands if not isinstance(operand, ir.Load))
    decoding = sum(elements_of(costs, each, free + reduction) * (1 + costs.own(each)) / lanes / 2 for each in computed)
    # Copies of the lane loop take long to compile, and a nest that is over as soon as it starts never repays that.
    is_brief = costs.trips(*free) * depth * arithmetic / lanes < costs.target.launch_cycles
    stepped = set() if is_brief else {loop.var for loop in contraction.loops(rows=False, columns=True)} - {lane.var}
    outer_lanes = [loop for loop in free if loop.var in stepped - variables(index_tests(body))]
    sides = free, reduction, row, lane, lane_operands, row_operands

    def step(rows: int, vectors: int) -> float:
        loads = (rows * len(row_operands) + vectors * len(lane_operands)) / 2
        return rows and max(rows * vectors * arithmetic, loads, LATENCY) + 0.5 + loads / 8

    for vectors, width, outer, copies in _widths(costs, lane, outer_lanes, lanes):
        temporaries = 2 if arithmetic <= 0.5 else 4 if arithmetic <= 1 else 5
        spare = costs.target.vector_registers - vectors * len(lane_operands) - temporaries
        most = min(_MOST_ROWS, height, spare // (vectors * accumulators))
        if most < 2:
            continue
        last = length % width and max(lanes, power_of_two_above(length % width)) / max(lanes, width)
        panels, columns = length // width + last, length
        if outer:
            panels, columns = math.ceil(costs.trips(outer) / copies), length * costs.trips(outer)
        heights = (most, math.ceil(height / math.ceil(height / most)))
        steps = {rows: height // rows * step(rows, vectors) + step(height % rows, vectors) for rows in heights}
        rows = min(steps, key=steps.__getitem__)
        each_term = steps[rows] / height * _slowdown(costs, reduction, row, lane, rows)
        all_rows = costs.trips(*free) / columns
        packed = all_rows / rereading * panels * depth * vectors * packing
        finishing = all_rows * panels * vectors * finish
        cycles = all_rows * depth * (panels * each_term + scattered) + packed + decoding + finishing
        yield Tile(*sides, rows, width, cycles, packed, finishing, arithmetic, outer, copies)


def elements_of(costs: CpuCosts, operand: ir.Expr, loops: Sequence[ir.For]) -> int:
    return costs.trips(*(loop for loop in loops if loop.var in variables(operand)))


def _replaced(body: ir.Block, values: dict[ir.Expr, ir.Load]) -> ir.Block:
    def replacement(expr: ir.Expr) -> ir.Expr:
        return values.get(expr) or map_operands(expr, replacement)

    return tuple(map_blocks(map_operands(stmt, replacement), lambda inner: _replaced(inner, values)) for stmt in body)


def _widths(
    costs: CpuCosts, lane: ir.For, outer_lanes: list[ir.For], lanes: int
) -> Iterator[tuple[int, int, ir.For | None, int]]:
    """Each way to fill a row of the tile: its registers, the lane loop's width, the second loop, and its iterations."""
    whole = power_of_two_above(costs.trips(lane))
    for vectors in (1, 2, 4):
        if (vectors == 1 or vectors * lanes <= whole) and min(vectors * lanes, whole) <= WIDEST_VECTOR:
            yield vectors, min(vectors * lanes, whole), None, 1
        each = max(1, whole // lanes)
        for outer in outer_lanes:
            if (copies := min(vectors // each, costs.trips(outer))) > 1 and not control_obstacle(outer, LoopKind.JAM):
                yield copies * each, whole, outer, copies


def _scattering(costs: CpuCosts, load: ir.Load, loops: list[ir.For]) -> float:
    """Extra cycles for each element, where a loop over rows and those over terms read it in short runs."""
    strides = [(costs.stride(load, loop.var), costs.trips(loop)) for loop in loops]
    run, line = 1, CACHE_LINE // load.dtype.size
    for stride, trips in sorted((abs(stride or 0), trips) for stride, trips in strides):
        run += stride * (trips - 1) if stride <= run else 0
    is_far = costs.bytes(load.buffer) > costs.target.l2_bytes
    goes_down = is_far and all(abs(stride or 0) > 4 * line for stride, _ in strides[1:])
    return _LINE_CYCLES * max(0, 1 / run - 1 / line) + _DOWN_COLUMNS * goes_down if load.indices else 0


def _finishing(costs: CpuCosts, body: ir.Block, reduction: ir.For, row: ir.For, lane: ir.For, lanes: int) -> float:
    """Cycles to start one register of the tile and to store it."""
    rest = [stmt for stmt in body if stmt is not reduction]
    results = [ir.Store(u.buffer, u.indices, build.const(0, u.buffer.dtype)) for u in find(reduction, ir.Update)]
    stores = rest if find(rest, ir.Store) else results
    cycles = costs.lock_step(stores, varying_in(lane), lanes)
    strides = [(costs.stride(use, lane.var), costs.stride(use, row.var)) for use in costs.memory_accesses(results)]
    # Where neither the lanes nor the rows are neighbours in memory, every element is in a cache line of its own.
    if any(1 not in pair for pair in strides):
        return 2 * cycles
    return cycles - sum(lanes for across, _ in strides if across != 1)  # a tile is turned in registers


def _arithmetic(node: ir.Expr | ir.Stmt, shared: set[ir.Expr], costs: CpuCosts, lane: ir.For, lanes: int) -> float:
    """Cycles for one register of the tile, with the shared operands at hand."""
    if node in shared:
        return 0
    if isinstance(node, ir.Load):
        return 2 * costs.own(node, varying_in(lane), lanes)
    term = node.value if isinstance(node, ir.Update) and node.op == "add" else None
    is_fused = isinstance(term, ir.Op) and term.name in FUSED and term not in shared
    own = 0 if isinstance(node, ir.Check) else instructions(node) - is_fused
    return own / 2 + sum(_arithmetic(part, shared, costs, lane, lanes) for part in value_operands(node))


def _slowdown(costs: CpuCosts, reduction: Sequence[ir.For], row: ir.For, lane: ir.For, rows: int) -> float:
    """What the tests of terms multiply the time of a tile with this many rows by."""
    terms = {loop.var for loop in reduction}
    tests = [test for test in index_tests(reduction[-1].body) if variables(test) & terms]
    untested = costs.trips(*(loop for loop in reduction if loop.var not in variables(tests)))
    if lane.var in variables(tests):
        return (_MASKED if costs.target.vector_bytes >= _WITH_MASK_REGISTERS else _BLENDED) + _MASKING / untested
    by_row = [test for test in tests if row.var in variables(test)]
    if any(linear.slope(linear.as_negative(test) or test, row.var) is None for test in by_row):
        return 1 + 2 * _ALONE
    return 1 + _ALONE * rows / costs.trips(row) / 2 * bool(by_row)
