"""The sizes of a contraction's cache blocks and tasks, and which of its operands are packed.

Every way of dividing the work repeats something: more blocks of rows pack the lane operands again, more blocks of lanes
fetch the row operands again, and more blocks of terms revisit the results. The cheapest sum wins.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from hybrid.analysis.lockstep import SHUFFLED_STRIDE
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import find, may_fault, touched, variables, vars_of
from hybrid.planning.costs import CpuCosts
from hybrid.planning.cpu.contractions.microkernel import Tile, elements_of
from hybrid.planning.cpu.threads import TASKS_PER_THREAD
from hybrid.planning.targets import CACHE_LINE
from hybrid.transforms.rewrites.guards import index_tests

_REUSE_WORTH_PACKING = 4  # register tiles
_PANELS = (1, 2, 3, 4, 6, 8, 16, 32, 64)  # in a block
_FETCH = 1 / 16  # cycles for each byte from beyond L2
_UNHIDDEN = 1 / 16  # the share of that which a tile's arithmetic does not hide
_EXPOSED = 1 / 2  # the same from far away, or where the operand is packed, with no arithmetic beside
_NEW_RUN = 20  # cycles before the prefetcher has found a run of memory
_LATE = 0.15  # the share of a task by which the last thread ends after the others
_LATE_IF_UNCOUNTED, _LATE_IF_UNEVEN = 0.5, 1.0
_TASK = 200  # cycles


def evenly(total: int, most: int, granule: int = 1) -> int:
    """The size, up to about `most`, of the fewest equal blocks that cover `total`."""
    return granule * math.ceil(total / math.ceil(total / max(most, 1)) / granule)


def partition(trips: Sequence[int], pieces: int, granule: int = 1) -> tuple[int, int]:
    """For about this many pieces of a nest: which of its loops is split, and by what. Those before it stay whole."""
    depth = 0
    while trips[depth] <= pieces and depth < len(trips) - 1:
        depth, pieces = depth + 1, math.ceil(pieces / trips[depth])
    return depth, evenly(trips[depth], math.ceil(trips[depth] / pieces), granule if depth == len(trips) - 1 else 1)


@dataclass(frozen=True)
class Blocking:
    """A panel is one register tile's width of the lane operands, for the whole of the reduction.

    Everything is worked out at once, because the tile's loops are about to be rewritten.
    """

    batch_loops: list[str]  # each of their iterations has its own lane operands
    row_loops: list[str]  # these reread the lane operands; the tile's own row loop is last
    packed_lanes: list[int]  # places among the tile's operands
    packed_rows: list[int]
    transposed_rows: list[int]
    panels_per_block: int
    row_blocks: int
    term_blocks: int  # one after another, with the results waiting in memory
    term_parts: int  # on threads, each with results of its own
    cycles: float

    @property
    def divides_terms(self) -> bool:
        return self.term_blocks > 1 or self.term_parts > 1

    def describe(self) -> str:
        if self.term_parts > 1:
            return f"{self.term_parts} tasks of terms"
        return f"{self.panels_per_block} panels each, {self.row_blocks} of rows, {self.term_blocks} of terms"


def blockings(costs: CpuCosts, tile: Tile, threads: bool) -> list[Blocking]:
    """The best first."""
    return sorted(_Chooser(costs, tile, costs.target.threads if threads else 1).all(), key=lambda each: each.cycles)


class _Chooser:
    def __init__(self, costs: CpuCosts, tile: Tile, threads: int) -> None:
        self.costs, self.tile, self.threads = costs, tile, threads
        machine, stepping = costs.target, variables(tile.lane_operands)
        self.batch_loops = [loop for loop in tile.free if loop.var in stepping - {tile.lane.var, tile.panel_loop.var}]
        self.row_loops = [*(loop for loop in tile.free if loop.var not in stepping and loop is not tile.row), tile.row]
        self.batches = costs.trips(*self.batch_loops)
        self.panels = math.ceil(costs.trips(tile.panel_loop) / tile.panel_trips)
        lane_bytes = (elements_of(costs, each, tile.reduction) * each.dtype.size for each in tile.lane_operands)
        self.panel_bytes = tile.copies * tile.width * sum(lane_bytes)
        updates = find(tile.reduction[-1], ir.Update)
        self.result_bytes = costs.trips(*tile.free) * sum(update.buffer.dtype.size for update in updates)

        # Tests that tie two long loops together leave some tasks with far less to do than others.
        long_loops = {loop.var for loop in tile.free + tile.reduction if costs.trips(loop) > tile.width}
        self.is_uneven = any(len(variables(test) & long_loops) > 1 for test in index_tests(tile.reduction[-1].body))
        # Half of L2, unless the threads' packed operands would then be larger than the operands themselves.
        originals = sum(map(costs.bytes, touched(tile.lane_operands + tile.row_operands)))
        self.budget = min(machine.l2_bytes // 2, max(originals * 3 // 4 // machine.threads, machine.l1_bytes))
        # A block of lanes may read a piece of each row of a matrix that is not in L2.
        contiguous = [operand for operand in tile.lane_operands if self._is_contiguous(operand, tile.lane)]
        self.reads_short_runs = sum(map(costs.bytes, touched(contiguous))) > machine.l2_bytes

        self.packed_lanes = [number for number, each in enumerate(tile.lane_operands) if self._packs_lanes(each)]
        self.packed_rows = [number for number, each in enumerate(tile.row_operands) if self._packs_rows(each)]

    def all(self) -> Iterator[Blocking]:
        costs, tile = self.costs, self.tile
        transposed = [n for n in self.packed_rows if not self._runs_along_terms(tile.row_operands[n])]
        batch_loops, row_loops = ([loop.name for loop in loops] for loops in (self.batch_loops, self.row_loops))
        fixed = batch_loops, row_loops, self.packed_lanes, self.packed_rows, transposed
        alone: list[float] = []
        for per_block in sorted({evenly(self.panels, most) for most in _PANELS}):
            needed = math.ceil(per_block * self.panel_bytes / self.budget)
            for term_blocks in sorted({1, min(needed, costs.trips(*tile.reduction))}):
                alone.append(self._work(per_block, 1, term_blocks))
                for row_blocks in self._counts():
                    cycles = self._shared(per_block, row_blocks, term_blocks)
                    yield Blocking(*fixed, per_block, row_blocks, term_blocks, 1, cycles)
        terms = costs.trips(tile.reduction[0])
        for parts in self._counts() if self.threads > 1 and self.result_bytes <= self.budget else ():
            size = evenly(terms, math.ceil(terms / parts))
            if (parts := math.ceil(terms / size)) > 1:
                work = min(alone) + parts * (2 * tile.finishing + self.result_bytes / 32)
                combining = parts * self.result_bytes / 16
                yield Blocking(*fixed, 1, 1, 1, parts, self._spread(work, parts, size / terms) + combining)

    def _counts(self) -> list[int]:
        most = self.threads * TASKS_PER_THREAD if self.threads > 1 else 16
        return sorted({n for power in range(most.bit_length()) for n in (1 << power, 3 << power) if n <= most})

    def _shared(self, per_block: int, row_blocks: int, term_blocks: int) -> float:
        """Cycles from start to end, on all the threads."""
        trips = [self.costs.trips(loop) for loop in self.row_loops]
        depth, size = partition(trips, row_blocks, self.tile.rows)
        whole = math.prod(trips[:depth])
        row_blocks, row_share = whole * math.ceil(trips[depth] / size), min(1, size / trips[depth]) / whole
        tasks = self.batches * math.ceil(self.panels / per_block) * row_blocks
        lane_share = min(1, per_block * self.tile.panel_trips / self.costs.trips(self.tile.panel_loop))
        share = row_share * lane_share / self.batches
        work = self._work(per_block, row_blocks, term_blocks)
        if term_blocks > 1:  # the results are filled, and then revisited
            leave_l2 = self.result_bytes * share > self.budget
            work += self.result_bytes * _FETCH * (term_blocks if leave_l2 else 1)
        return self._spread(work, tasks, share)

    def _spread(self, work: float, tasks: int, largest_share: float) -> float:
        if self.threads == 1:
            return work
        is_counted = isinstance(self.tile.panel_loop.stop, ir.Const)
        late = _LATE_IF_UNEVEN if self.is_uneven else _LATE if is_counted else _LATE_IF_UNCOUNTED
        # The work is so many of the largest task, and a remainder.
        rounds, left_over = divmod(round(1 / largest_share, 6), self.threads)
        busiest = (rounds + min(1, left_over)) * largest_share
        return (work + tasks * _TASK) * (busiest + late * largest_share)

    def _work(self, per_block: int, row_blocks: int, term_blocks: int) -> float:
        """Cycles on one core."""
        tile, lane_blocks = self.tile, math.ceil(self.panels / per_block)
        lane_bytes = self.batches * self.panels * self.panel_bytes
        runs = self.batches * lane_blocks * self.costs.trips(*tile.reduction) if self.reads_short_runs else 0
        lanes = tile.packing + lane_bytes * _FETCH + runs * _NEW_RUN * (lane_blocks > 1)
        revisiting = (term_blocks - 1) * 2 * tile.finishing
        work = tile.cycles + row_blocks * lanes + lane_blocks * self.row_fetching + revisiting
        # A block that overflows its part of L2 is fetched again for each tile of rows.
        overflow = max(0, 1 - self.budget * term_blocks / (per_block * self.panel_bytes))
        return work + overflow * lane_bytes * _FETCH / 2 * self.costs.trips(*self.row_loops) / tile.rows

    @cached_property
    def row_fetching(self) -> float:
        """Cycles to bring in the row operands once, and to pack those that are packed."""
        costs, tile, total = self.costs, self.tile, 0.0
        for number, operand in enumerate(tile.row_operands):
            elements = elements_of(costs, operand, tile.free + tile.reduction)
            size = min(elements * operand.dtype.size, sum(map(costs.bytes, touched(operand))))
            is_exposed = size > (costs.target.l2_bytes if number in self.packed_rows else costs.target.l3_bytes // 4)
            total += size * _FETCH * (1 if size > costs.target.l3_bytes else _EXPOSED if is_exposed else _UNHIDDEN)
            if number in self.packed_rows:
                at_once = costs.lanes(tile.reduction[-1].body) if self._runs_along_terms(operand) else tile.rows
                total += elements * (2 + costs.own(operand)) / at_once
        return total

    def _is_contiguous(self, operand: ir.Expr, loop: ir.For) -> bool:
        return all(self.costs.stride(load, loop.var) in (0, 1) for load in find(operand, ir.Load))

    def _runs_along_terms(self, operand: ir.Expr) -> bool:
        strides = [self.costs.stride(load, self.tile.reduction[-1].var) for load in find(operand, ir.Load)]
        return all(stride is not None and abs(stride) <= SHUFFLED_STRIDE for stride in strides)

    def _packs_lanes(self, operand: ir.Expr) -> bool:
        ready = isinstance(operand, ir.Load) and self._is_contiguous(operand, self.tile.lane)
        tiles = self.costs.trips(*self.row_loops) / self.tile.rows
        reused = tiles >= _REUSE_WORTH_PACKING or (tiles > 2 and self.reads_short_runs)
        return reused or not ready

    def _packs_rows(self, operand: ir.Expr) -> bool:
        """A plain operand that is contiguous along the reduction already has the layout that packing would give."""
        costs, tile = self.costs, self.tile
        if may_fault(operand) or not isinstance(operand, ir.Load):
            return not may_fault(operand)
        strides = (costs.stride(operand, loop.var) for loop in tile.reduction)
        is_looked_up = variables(find(operand.indices, ir.Load)) & vars_of(tile.reduction)
        crosses = bool(is_looked_up) or all(abs(stride or 0) > SHUFFLED_STRIDE for stride in strides)
        leaves_l1 = costs.trips(*tile.reduction) * CACHE_LINE > costs.target.l1_bytes // 4
        return crosses and leaves_l1 and costs.trips(tile.panel_loop) > tile.panel_trips
