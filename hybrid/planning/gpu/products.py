"""Chooses which free loops of a contraction are its rows and columns, and the tile of results that a block computes."""

import math
from dataclasses import dataclass
from itertools import product

from hybrid.analysis.contractions import contractions, half_factors, is_reduction
from hybrid.analysis.places import band
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import FLOAT32
from hybrid.ir.traversal import allocated, find, loops_in, touched
from hybrid.planning.gpu.costs import GpuCosts
from hybrid.planning.schedule import give_up
from hybrid.planning.targets import VECTOR_BYTES
from hybrid.transforms.rewrites.kinds import MATRIX, WARP

SMALLEST_SIDE = 8  # of a contraction that is worth tiles
_MOST_ACCUMULATORS = 256  # bytes in a thread
_OVERHEAD = 4  # of each term, in multiply-adds


@dataclass(frozen=True)
class Product:
    """The free loops in three groups. All columns share the rows' operands, and all rows the columns'."""

    batch: list[ir.For]
    rows: list[ir.For]
    columns: list[ir.For]  # the last is the one along which the results are contiguous, if any is
    reductions: list[ir.For]  # the longest first


@dataclass(frozen=True)
class Side:
    """A tile's rows or columns: so many runs of threads or warps, each of which has a run of cells."""

    repeats: int
    workers: int
    cells: int

    @property
    def length(self) -> int:
        return self.repeats * self.workers * self.cells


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
        return sum(abs(costs.step(use, loop.var) or costs.gpu.shared_bytes) for use in results)

    products = []
    for each in contractions(loops, band(reductions[0]), sorted(loops, key=distance)):
        # The first of a pair is the more contiguous, and so makes the better columns.
        columns, rows = (sorted(each.loops(first, not first), key=distance, reverse=True) for first in (True, False))
        if min(costs.trips(*rows), costs.trips(*columns)) >= SMALLEST_SIDE:
            products.append(Product([loop for loop in loops if loop not in rows + columns], rows, columns, reductions))
    if not products:
        give_up("no two loops reread what the other steps through")
    return max(products, key=lambda each: min(costs.trips(*each.rows), costs.trips(*each.columns)))


def loops_at(block: ir.Block) -> list[ir.For]:
    return [stmt for stmt in block if isinstance(stmt, ir.For)]


def suits_tensor_cores(costs: GpuCosts, body: ir.Block) -> bool:
    """Whether all of its loops are sums of 16-bit products, and whatever lasts through them is a float32."""
    sums = loops_at(body)
    if (
        not costs.gpu.tensor_cores
        or costs.schedule.program.strict
        or len(loops_in(body)) != sum(len(band(s)) for s in sums)
    ):
        return False
    first, last = body.index(sums[0]), body.index(sums[-1])
    lasting = allocated(body) & (
        touched(body[:first]) & touched(body[first:]) | touched(body[: last + 1]) & touched(body[last + 1 :])
    )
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
        return math.ceil(blocks / costs.gpu.multiprocessors) * (rows * columns + rows + columns + _OVERHEAD)

    return min(tiles, key=time)


def _thread_tiles(costs: GpuCosts, body: ir.Block) -> list[Tile]:
    threads, side = costs.gpu.block_threads, math.isqrt(costs.gpu.block_threads)
    totals = {update.buffer for loop in loops_at(body) for update in find(loop, ir.Update)}
    size = max(4, *(load.dtype.size for loop in loops_at(body) for load in find(loop, ir.Load) if load.indices))
    tiles = []
    for counts in product((1, 2, 4, 8), repeat=2):
        if (
            math.prod(counts) == 1
            or math.prod(counts) * sum(max(4, b.dtype.size) for b in totals) <= _MOST_ACCUMULATORS
        ):
            runs = [min(count, VECTOR_BYTES // size) for count in counts]
            rows, columns = (Side(count // run, side, run) for count, run in zip(counts, runs, strict=True))
            # Enough terms for every thread to fetch a vector, and so to hide that fetch behind.
            terms = 8 if min(counts) == 8 or costs.work(loops_at(body)) <= 8 else 16
            tiles.append(Tile(rows, columns, terms, threads))
    return tiles


def _warp_tiles(costs: GpuCosts, body: ir.Block) -> list[Tile]:
    warps, down = max(4, costs.gpu.block_threads // WARP), 2
    sums = loops_at(body)
    terms = MATRIX[2] * (
        1 if any(costs.work((loop,)) % (2 * MATRIX[2]) in range(1, MATRIX[2] + 1) for loop in sums) else 2
    )
    return [
        Tile(Side(rows, down, MATRIX[0]), Side(columns, warps // down, MATRIX[1]), terms, warps * WARP, True)
        for rows, columns in product((1, 2, 4), repeat=2)
        if rows * columns * len(sums) <= 16 or rows == columns == 1
    ]
