"""Chooses the tile of a contraction's results that a block computes, and brings its operands into shared memory."""

import math
from dataclasses import dataclass
from itertools import product

from hybrid.analysis.contractions import contractions, half_factors, is_reduction, shared_operands
from hybrid.analysis.places import band
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import FLOAT32
from hybrid.ir.traversal import allocated, find, loops_in, touched, variables
from hybrid.planning.gpu.costs import GpuCosts
from hybrid.planning.gpu.nests import Kinds, fixed_bytes, is_constant, loops_at
from hybrid.planning.gpu.phases import spread_cyclically
from hybrid.planning.schedule import give_up
from hybrid.planning.targets import VECTOR_BYTES
from hybrid.transforms.rewrites import Pad, Pipeline, Relayout, SetKind
from hybrid.transforms.rewrites.kinds import MATRIX, WARP

SMALLEST_SIDE = 8  # of a contraction that is worth tiles
_MOST_ACCUMULATORS = 256  # bytes in a thread
_OVERHEAD = 4  # of each term, in multiply-adds
_TERMS_AT_ONCE = 8  # that a warp turns; with more, two of its threads would store to one bank


@dataclass(frozen=True)
class Product:
    """The free loops in three groups. All columns share the rows' operands, and all rows the columns'."""

    batch: list[ir.For]
    rows: list[ir.For]
    columns: list[ir.For]  # the last is the one along which the results are contiguous, if any is
    reductions: list[ir.For]  # the longest first


@dataclass(frozen=True)
class Side:
    """A tile's rows or columns: so many runs of threads or warps, each of which has a run of elements."""

    repeats: int
    workers: int
    elements: int

    @property
    def length(self) -> int:
        return self.repeats * self.workers * self.elements


@dataclass(frozen=True)
class Tile:
    rows: Side
    columns: Side
    terms: int  # that are in shared memory at once
    threads: int
    on_tensor_cores: bool = False


def best_product(costs: GpuCosts, free: list[str]) -> Product:
    loops = [costs.schedule.loop(name) for name in free]
    body = loops[-1].body
    reductions = sorted(filter(is_reduction, loops_at(body)), key=lambda loop: -costs.work((loop,)))
    if not reductions or costs.work(reductions[:1]) < SMALLEST_SIDE or any(b.shape for b in allocated(body)):
        give_up("it has no reduction that is worth tiles")
    results = [use for use, _ in costs.sites(body) if not isinstance(use, ir.Load)]

    def distance(loop: ir.For) -> float:
        return sum(abs(costs.step(use, loop.var) or costs.target.shared_bytes) for use in results)

    products = []
    for each in contractions(loops, band(reductions[0]), sorted(loops, key=distance)):
        # The first of a pair is the more contiguous, and so makes the better columns.
        columns, rows = (sorted(each.loops(first, not first), key=distance, reverse=True) for first in (True, False))
        if min(costs.trips(*rows), costs.trips(*columns)) >= SMALLEST_SIDE:
            products.append(Product([loop for loop in loops if loop not in rows + columns], rows, columns, reductions))
    if not products:
        give_up("no two loops reread what the other steps through")
    return max(products, key=lambda each: min(costs.trips(*each.rows), costs.trips(*each.columns)))


def suits_tensor_cores(costs: GpuCosts, body: ir.Block) -> bool:
    """Whether all of its loops are sums of 16-bit products, and whatever lasts through them is a float32."""
    sums = loops_at(body)
    are_perfect = len(loops_in(body)) == sum(len(band(each)) for each in sums)
    if costs.schedule.program.strict or not are_perfect:
        return False
    cuts = body.index(sums[0]), body.index(sums[-1]) + 1
    lasting = {buffer for at in cuts for buffer in allocated(body) & touched(body[:at]) & touched(body[at:])}
    return all(half_factors(band(loop)[-1].body) for loop in sums) and all(each.dtype is FLOAT32 for each in lasting)


def best_tile(costs: GpuCosts, counts: tuple[int, int, int], body: ir.Block) -> Tile:
    """For so many batches, rows and columns. Large tiles load less for each term; small ones fill the device."""
    batches, height, length = counts
    tiles = _warp_tiles(costs, body) if suits_tensor_cores(costs, body) else _thread_tiles(costs, body)

    def time(tile: Tile) -> float:
        blocks = batches * math.ceil(height / tile.rows.length) * math.ceil(length / tile.columns.length)
        rows, columns = (side.length / side.workers for side in (tile.rows, tile.columns))
        if tile.on_tensor_cores:
            rows, columns = rows / 8, columns / 8
        return math.ceil(blocks / costs.target.multiprocessors) * (rows * columns + rows + columns + _OVERHEAD)

    return min(tiles, key=time)


def _thread_tiles(costs: GpuCosts, body: ir.Block) -> list[Tile]:
    threads, side = costs.target.block_threads, math.isqrt(costs.target.block_threads)
    totals = {update.buffer for loop in loops_at(body) for update in find(loop, ir.Update)}
    size = max(4, *(load.dtype.size for loop in loops_at(body) for load in find(loop, ir.Load) if load.indices))
    tiles, each_result = [], sum(max(4, total.dtype.size) for total in totals)
    for counts in product((1, 2, 4, 8), repeat=2):
        if math.prod(counts) == 1 or math.prod(counts) * each_result <= _MOST_ACCUMULATORS:
            runs = [min(count, VECTOR_BYTES // size) for count in counts]
            rows, columns = (Side(count // run, side, run) for count, run in zip(counts, runs, strict=True))
            # Enough terms for every thread to fetch a vector, and so to hide that fetch behind.
            terms = 8 if min(counts) == 8 or costs.work(loops_at(body)) <= 8 else 16
            tiles.append(Tile(rows, columns, terms, threads))
    return tiles


def _warp_tiles(costs: GpuCosts, body: ir.Block) -> list[Tile]:
    warps, down = max(4, costs.target.block_threads // WARP), 2
    sums = loops_at(body)
    is_odd = any(costs.work((loop,)) % (2 * MATRIX[2]) in range(1, MATRIX[2] + 1) for loop in sums)
    terms = MATRIX[2] * (1 if is_odd else 2)
    return [
        Tile(Side(rows, down, MATRIX[0]), Side(columns, warps // down, MATRIX[1]), terms, warps * WARP, True)
        for rows, columns in product((1, 2, 4), repeat=2)
        if rows * columns * len(sums) <= 16 or rows == columns == 1
    ]


class Operands:
    def __init__(self, costs: GpuCosts, tile: Tile, steps: str, room: int) -> None:
        """`steps` is the loop over tiles of terms, and `room` the bytes of shared memory that are left."""
        self._costs, self._schedule, self._tile, self._steps, self._room = costs, costs.schedule, tile, steps, room
        self.tiles: set[str] = set()

    def stage(self, rows: str, columns: str, terms: str) -> Kinds:
        """An operand that cannot be staged is read where it is. Gives the kinds for the nests that copy."""
        schedule, kinds = self._schedule, []
        for side, other in ((rows, columns), (columns, rows)):
            for operand in self._operands(rows, terms, ir.Var(side), ir.Var(other)):
                with schedule.attempt():
                    kinds += self._copy(rows, operand, side, terms)
        if self._tile.on_tensor_cores and len(self.tiles) < 2:
            give_up("the tensor cores' operands cannot be staged")
        return kinds

    def _operands(self, nest: str, terms: str, along: ir.Var, across: ir.Var) -> list[ir.Expr]:
        """A test of where a term lies, as at the border of a padded image, is worked out ahead too."""
        body = self._schedule.loop(terms).body
        if self._tile.on_tensor_cores:
            operands = list(half_factors(body) or ())
        else:
            operands = shared_operands(self._schedule.loop(nest), body, along, across)
            operands += [branch.condition for branch in find(body, ir.If) if not touched(branch.condition)]
        return [each for each in operands if variables(each) & {along, across, ir.Var(terms)} == {along, ir.Var(terms)}]

    def _copy(self, before: str, operand: ir.Expr, side: str, terms: str) -> Kinds:
        """Neighbouring threads read neighbouring elements. Each row of the tile is padded by one vector."""
        schedule, costs = self._schedule, self._costs
        loads = [load for load in find(operand, ir.Load) if load.indices]
        down, along = (sum(costs.waste(load, ir.Var(name)) for load in loads) for name in (side, terms))
        fastest_last = (side, terms) if along < down else (terms, side)
        layout = fastest_last if self._tile.on_tensor_cores else (terms, side)
        step = schedule.pack(before, operand, layout, f"{loads[0].buffer.name if loads else 'test'}_tile")
        schedule.apply(step)
        extents = tuple(costs.trips(schedule.loop(name)) for name in layout)
        schedule.apply(Relayout(self._steps, step.buffer, extents, (0, 1), VECTOR_BYTES // operand.dtype.size))
        if fixed_bytes(allocated(schedule.loop(self._steps).body)) > self._room:
            give_up("shared memory is full")
        fill = [step.twin(name) for name in fastest_last]
        schedule.reorder(fill)
        if layout != fastest_last and extents[0] > _TERMS_AT_ONCE:
            groups, fill[1] = schedule.split(fill[1], _TERMS_AT_ONCE, "group", "term")
            fill.insert(0, groups)
            schedule.reorder(fill)
        kinds = spread_cyclically(costs, fill, self._tile.threads)
        for each in kinds:
            if not is_constant(schedule.loop(each.loop)):
                schedule.apply(Pad(each.loop))
        self.tiles.add(step.buffer)
        return kinds

    def prefetch(self, copies: Kinds) -> Kinds:
        """Gives the kinds for the nests that fetch ahead, which are those of the nests that copy."""
        schedule = self._schedule
        nests = loops_at(schedule.loop(self._steps).body)[:-1]
        buffers = [schedule.fresh(f"{find(nest, ir.Store)[0].buffer.name}_next") for nest in nests]
        step = Pipeline(self._steps, tuple(nest.name for nest in nests), tuple(buffers))
        if not nests or self._costs.trips(schedule.loop(self._steps)) < 2 or not schedule.tries(step):
            return []
        owner = {loop.name: buffer for nest, buffer in zip(nests, buffers, strict=True) for loop in loops_in((nest,))}
        return [SetKind(step.twin(owner[each.loop], each.loop), each.kind, each.width) for each in copies]
