"""Reads a nest as a product of rows and columns, and chooses the tile of its results that a block computes."""

import math
from dataclasses import dataclass, replace
from itertools import product

from hybrid.analysis.contractions import Term, contractions, is_reduction
from hybrid.analysis.places import band
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import DType
from hybrid.ir.generations import NARROWEST_ASYNC_COPY
from hybrid.ir.traversal import allocated, find, loops_in, may_fault, touched, variables
from hybrid.planning.gpu.costs import GpuCosts
from hybrid.planning.gpu.nests import is_constant, loops_at
from hybrid.planning.schedule import give_up
from hybrid.planning.targets import VECTOR_BYTES
from hybrid.transforms.passes.summation.chains import LIMITS
from hybrid.transforms.rewrites.kinds import MATRIX, MATRIX_BYTES, WARP
from hybrid.transforms.rewrites.plain_sums import most_terms

SMALLEST_SIDE = 8  # of a contraction that is worth tiles
_LONG_STAGES = 3  # of the longest kind that must fit. More stages of a shorter kind hide the wait for memory better
_MOST_ACCUMULATORS = 256  # bytes in a thread, if two blocks of the usual size are to share a multiprocessor
_OVERHEAD = 4  # of each term, in a thread's multiply-adds
_WARP_GRIDS = (2, 2), (1, 4), (4, 1), (2, 4), (4, 2)  # the warps down a block's tile, and across it
# What a multiprocessor gets through in a cycle: bytes of factors multiplied, read from shared memory, and from L2.
_MATRIX_RATE, _SHARED_RATE, _CACHE_RATE = 2048, 128, 32
_BUSY_WARPS = 8  # on a multiprocessor, so that some compute while others wait at a barrier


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
    terms: int  # in a stage of shared memory
    threads: int
    on_tensor_cores: bool = False

    def describe(self) -> str:
        return (
            f"{self.rows.length} x {self.columns.length} x {self.terms} on {self.rows.workers} x {self.columns.workers}"
        )


def best_product(costs: GpuCosts, free: list[str]) -> Product:
    loops = [costs.schedule.loop(name) for name in free]
    body = loops[-1].body
    reductions = sorted(filter(is_reduction, loops_at(body)), key=lambda loop: -costs.work((loop,)))
    if not reductions or costs.work(reductions[:1]) < SMALLEST_SIDE or any(b.shape for b in allocated(body)):
        give_up("it has no reduction that is worth tiles")
    results = [use for use, _ in costs.sites(body) if not isinstance(use, ir.Load)]
    fewest = 2 if _streams_weights(costs, reductions[0]) else SMALLEST_SIDE

    def distance(loop: ir.For) -> float:
        return sum(abs(costs.step(use, loop.var) or costs.target.shared_bytes) for use in results)

    products = []
    for each in contractions(loops, band(reductions[0]), sorted(loops, key=distance)):
        # The first of a pair is the more contiguous, and so makes the better columns.
        columns, rows = (sorted(each.loops(first, not first), key=distance, reverse=True) for first in (True, False))
        shorter, longer = sorted((costs.trips(*rows), costs.trips(*columns)))
        if shorter >= SMALLEST_SIDE or (shorter >= fewest and longer >= costs.target.block_threads):
            products.append(Product([loop for loop in loops if loop not in rows + columns], rows, columns, reductions))
    if not products:
        give_up("no two loops reread what the other steps through")
    return max(products, key=lambda each: min(costs.trips(*each.rows), costs.trips(*each.columns)))


def _streams_weights(costs: GpuCosts, reduction: ir.For) -> bool:
    """Whether a long sum of products reads so large a tensor that even two rows had better share it."""
    gpu, is_long = costs.target, costs.work((reduction,)) >= costs.target.block_threads
    is_large = any(costs.bytes(buffer) >= VECTOR_BYTES * gpu.busy_threads for buffer in touched(reduction))
    return is_long and is_large and Term.of(band(reduction)[-1].body) is not None


def separable_term(reduction: ir.For, rows: set[ir.Var], columns: set[ir.Var]) -> Term | None:
    """Its term, if each factor, and each test of the terms, belongs to the rows or else to the columns."""
    loops = band(reduction)
    if not (term := Term.of(loops[-1].body)) or may_fault(reduction):
        return None
    parts = *term.factors, *(test for test in term.tests if any(loop.var in variables(test) for loop in loops))
    return None if any(variables(part) & rows and variables(part) & columns for part in parts) else term


def factor_dtype(costs: GpuCosts, body: ir.Block) -> DType | None:
    """The widest in which this GPU's tensor cores would take the factors, if they can do all of the body's loops."""
    sums, found = loops_at(body), list[DType]()
    if costs.schedule.program.strict or len(loops_in(sums)) > sum(len(band(each)) for each in sums):
        return None
    for loops in map(band, sums):
        term, count = Term.of(loops[-1].body), most_terms(loops, costs.schedule.find(loops[0].name)[1])
        dtypes = term.matrix_dtypes(count) if term else None
        if not dtypes or dtypes[0] not in costs.target.generation.tensor_cores:
            return None
        found += dtypes
    return found[0] if len({dtype.size for dtype in found}) == 1 else None


def term_counts(dtype: DType | None) -> list[int]:
    """How many terms a stage may hold, the most first. The dtype is that of the tensor cores' factors, if any."""
    return [count * MATRIX_BYTES // dtype.size for count in (4, 2, 1)] if dtype else [16, 8]


def best_tile(
    costs: GpuCosts, counts: tuple[int, int, int], body: ir.Block, dtype: DType | None, is_wide: bool
) -> Tile:
    """For so many batches, rows and columns. Large tiles load less for each term; small ones fill the device.

    `is_wide` says that whole vectors of every operand go straight to shared memory, and so need no registers.
    """
    (batches, height, length), gpu = counts, costs.target
    side = math.isqrt(gpu.block_threads)
    if dtype:
        grids = [grid for grid in _WARP_GRIDS if math.prod(grid) <= max(4, gpu.block_threads // WARP)]
        tiles = _warp_tiles(costs, body, grids, dtype, is_wide)
    else:
        skinny = [(side // 4, side * 4)] * (height < side) + [(side * 4, side // 4)] * (length < side)
        tiles = _thread_tiles(costs, body, [(side, side), *skinny])

    def time(tile: Tile) -> float:
        blocks = batches * math.ceil(height / tile.rows.length) * math.ceil(length / tile.columns.length)
        turns, fetched = math.ceil(blocks / gpu.multiprocessors), tile.rows.length + tile.columns.length
        rows, columns = (each.length / each.workers for each in (tile.rows, tile.columns))
        if not dtype:
            return turns * (rows * columns + rows + columns + _OVERHEAD * max(1, 2 * fetched / tile.threads))
        warps = tile.threads // WARP
        cycles = warps * (rows * columns / _MATRIX_RATE + (rows + columns) / _SHARED_RATE) + fetched / _CACHE_RATE
        return turns * cycles * (1 if turns * warps >= _BUSY_WARPS else 1.25)

    ranked = {tile.describe(): tile for tile in sorted(tiles, key=time)}
    return costs.schedule.choices.one_of(f"tile of {loops_at(body)[0].name}", ranked)


def exact_tile(costs: GpuCosts, height: int, length: int, body: ir.Block, threads: int) -> Tile:
    """For a contraction that is one tile, inside a block that has so many threads."""
    dtype = factor_dtype(costs, body) if threads % WARP == 0 else None

    def grids(workers: int) -> list[tuple[int, int]]:
        return [(down, workers // down) for down in range(1, workers + 1) if workers % down == 0]

    on_tensor_cores = _warp_tiles(costs, body, grids(threads // WARP), dtype, is_wide=False) if dtype else []
    for tiles in (on_tensor_cores, _thread_tiles(costs, body, grids(threads))):
        if exact := [tile for tile in tiles if (tile.rows.length, tile.columns.length) == (height, length)]:
            return min(exact, key=lambda tile: height // tile.rows.workers + length // tile.columns.workers)
    return give_up("no tile has that shape")


def _thread_tiles(costs: GpuCosts, body: ir.Block, grids: list[tuple[int, int]]) -> list[Tile]:
    totals = {update.buffer for loop in loops_at(body) for update in find(loop, ir.Update)}
    size = max(4, *(load.dtype.size for loop in loops_at(body) for load in find(loop, ir.Load) if load.indices))
    tiles, each_result = [], sum(max(4, total.dtype.size) for total in totals)
    for grid, counts in product(grids, product((1, 2, 4, 8), repeat=2)):
        if math.prod(counts) == 1 or math.prod(counts) * each_result <= _MOST_ACCUMULATORS:
            runs = [min(count, VECTOR_BYTES // size) for count in counts]
            rows, columns = (Side(n // run, workers, run) for n, workers, run in zip(counts, grid, runs, strict=True))
            tile = Tile(rows, columns, 0, math.prod(grid))
            # Operands that wait in registers would crowd a full tile of accumulators.
            is_crowded = math.prod(counts) * each_result == _MOST_ACCUMULATORS and not _are_copied(costs, body)
            tiles.append(_with_terms(costs, tile, body, term_counts(None), size, not is_crowded))
    return tiles


def _are_copied(costs: GpuCosts, body: ir.Block) -> bool:
    sums, loads = loops_at(body), {load for load in find(loops_at(body), ir.Load) if load.indices}
    are_plain = len(loads) <= 2 * len(sums) and all(load.dtype.size >= NARROWEST_ASYNC_COPY for load in loads)
    return are_plain and costs.target.generation.async_copies


def _warp_tiles(
    costs: GpuCosts, body: ir.Block, grids: list[tuple[int, int]], dtype: DType, is_wide: bool
) -> list[Tile]:
    """A warp gets 64 x 64 results only where its threads have little else to hold, and the block has few warps."""
    sums, gpu, tiles = loops_at(body), costs.target, []
    is_wide = is_wide and gpu.generation.async_copies
    longest = LIMITS.gpu_tile.longest * term_counts(dtype)[-1]  # a longer sum gets a second set of accumulators
    is_short = not dtype.is_float or all(all(map(is_constant, band(s))) and costs.work((s,)) <= longest for s in sums)
    for (down, across), rows, columns in product(grids, (1, 2, 4), (1, 2, 4, 8)):
        tile = Tile(Side(rows, down, MATRIX[0]), Side(columns, across, MATRIX[1]), 0, down * across * WARP, True)
        is_roomy = is_wide and is_short and 2 * tile.threads <= gpu.block_threads
        held = len(sums) * 4 * tile.rows.length * tile.columns.length // tile.threads
        if held <= _MOST_ACCUMULATORS * (1 + is_roomy) or rows == columns == 1:
            tiles.append(_with_terms(costs, tile, body, term_counts(dtype), dtype.size, is_wide))
    return tiles


def _with_terms(costs: GpuCosts, tile: Tile, body: ir.Block, counts: list[int], size: int, may_be_long: bool) -> Tile:
    """The most that leave room for a pipeline, and that fit each sum and the innermost loop that it was made of."""
    lengths = []
    for loop in (band(each)[-1] for each in loops_at(body)):
        remainders = (op.args for op in find(loop, ir.Op) if op.name == "mod")
        periods = [int(by.value) for value, by in remainders if value == loop.var and isinstance(by, ir.Const)]
        lengths += [costs.trips(loop)] * (costs.trips(loop) < counts[-1])
        lengths += [length for length in (costs.trips(loop), *sorted(periods)[:1]) if length % counts[-1] == 0]

    def suits(count: int) -> bool:
        stage = (tile.rows.length + tile.columns.length) * (count * size + VECTOR_BYTES)
        stages = _LONG_STAGES if count == counts[0] else 2
        return stages * stage <= costs.target.shared_bytes and all(length % count == 0 for length in lengths)

    return replace(tile, terms=next(filter(suits, counts[not may_be_long :]), counts[-1]))
