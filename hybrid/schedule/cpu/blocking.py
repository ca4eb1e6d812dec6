"""The sizes of a contraction's cache blocks and tasks, and which of its operands are packed."""

import math
from dataclasses import dataclass
from functools import cached_property

from hybrid.analysis.lockstep import SHUFFLED_STRIDE
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import find, may_fault, touched, variables
from hybrid.schedule.cpu.costs import Costs
from hybrid.schedule.cpu.microkernel import CACHE_LINE, Tile
from hybrid.schedule.cpu.threads import TASKS_PER_THREAD

_PACKING_SHARE = 0.03  # of the work, that repacking for more tasks may add
_PANELS_PER_PACKED_ROW = 4  # that make packing a row operand worth its cost
_REUSE_WORTH_PACKING = 4  # register tiles


def evenly(total: int, most: int, granule: int = 1) -> int:
    """The size, up to about `most`, of the fewest equal blocks that cover `total`."""
    return granule * math.ceil(total / math.ceil(total / max(most, 1)) / granule)


@dataclass(frozen=True)
class Blocking:
    """A panel is one register tile's width of the lane operands, for the whole of the reduction.

    Everything is worked out at once, because the tile's loops are about to be rewritten.
    """

    batch_loops: list[str]  # each of their iterations has its own lane operands
    row_loops: list[str]  # these reread the lane operands; the tile's own row loop is last
    panels_per_block: int
    terms_per_block: int | None  # set if the reduction is too long to take whole
    packed_lanes: list[int]  # places among the tile's operands
    packed_rows: list[int]
    transposed_rows: list[int]
    row_blocks: int  # each packs the lane operands again


def choose_blocking(costs: Costs, tile: Tile, threads: bool, may_cut: bool) -> Blocking:
    return _Chooser(costs, tile, costs.machine.threads if threads else 1).blocking(may_cut)


@dataclass(frozen=True)
class _Chooser:
    costs: Costs
    tile: Tile
    threads: int

    @cached_property
    def batch_loops(self) -> list[ir.For]:
        stepping = variables(self.tile.lane_operands) - {self.tile.lane.var, self.tile.panel_loop.var}
        return [loop for loop in self.tile.free if loop.var in stepping]

    @cached_property
    def row_loops(self) -> list[ir.For]:
        stepping, row = variables(self.tile.lane_operands), self.tile.row
        return [*(loop for loop in self.tile.free if loop.var not in stepping and loop is not row), row]

    @cached_property
    def budget(self) -> int:
        """Half of L2, unless the threads' packed operands would then be larger than the operands themselves."""
        machine = self.costs.machine
        originals = sum(map(self.costs.bytes, touched(self.tile.lane_operands + self.tile.row_operands)))
        return min(machine.l2_bytes // 2, max(originals * 3 // 4 // machine.threads, machine.l1_bytes))

    def blocking(self, may_cut: bool) -> Blocking:
        costs, tile = self.costs, self.tile
        packed_lanes = [number for number, operand in enumerate(tile.lane_operands) if self._packs_lanes(operand)]
        packed_rows = [number for number, operand in enumerate(tile.row_operands) if self._packs_rows(operand)]
        transposed = [n for n in packed_rows if not self._is_contiguous(tile.row_operands[n], tile.reduction[-1])]
        panels, batches = math.ceil(costs.trips(tile.panel_loop) / tile.panel_trips), costs.trips(*self.batch_loops)
        term_bytes = tile.copies * tile.width * sum(operand.dtype.size for operand in tile.lane_operands)
        fitting = self.budget // (term_bytes * costs.trips(*tile.reduction))
        least = min(panels, _PANELS_PER_PACKED_ROW) if packed_rows else 1
        terms = None
        if may_cut and fitting < least:
            per_block = evenly(panels, _PANELS_PER_PACKED_ROW)
            terms = max(1, self.budget // (term_bytes * per_block))
        elif self.threads > 1:
            for_tasks = panels * batches // (self.threads * TASKS_PER_THREAD // 2)
            per_block = evenly(panels, min(fitting, max(least, for_tasks)))
        else:
            per_block = evenly(panels, fitting)
        batch_loops, row_loops = ([loop.name for loop in loops] for loops in (self.batch_loops, self.row_loops))
        row_blocks = self._row_blocks(batches * math.ceil(panels / per_block))
        return Blocking(batch_loops, row_loops, per_block, terms, packed_lanes, packed_rows, transposed, row_blocks)

    def _row_blocks(self, tasks: int) -> int:
        if self.threads == 1:
            return 1
        affordable = int(self.costs.trips(*self.row_loops) * _PACKING_SHARE / self.tile.packing_rows)
        needed, wanted = (math.ceil(count / tasks) for count in (self.threads, self.threads * TASKS_PER_THREAD))
        return max(needed, min(affordable, wanted))

    def _is_contiguous(self, operand: ir.Expr, loop: ir.For) -> bool:
        return all(self.costs.stride(load, loop.var) in (0, 1) for load in find(operand, ir.Load))

    def _packs_lanes(self, operand: ir.Expr) -> bool:
        ready = isinstance(operand, ir.Load) and self._is_contiguous(operand, self.tile.lane)
        reused = self.costs.trips(*self.row_loops) >= _REUSE_WORTH_PACKING * self.tile.rows
        return not may_fault(operand) and (reused or not ready)

    def _packs_rows(self, operand: ir.Expr) -> bool:
        """A plain operand that is contiguous along the reduction already has the layout that packing would give."""
        costs, tile = self.costs, self.tile
        if may_fault(operand) or not isinstance(operand, ir.Load):
            return not may_fault(operand)
        crosses = all(abs(costs.stride(operand, loop.var) or 0) > SHUFFLED_STRIDE for loop in tile.reduction)
        leaves_l1 = costs.trips(*tile.reduction) * CACHE_LINE > costs.machine.l1_bytes // 4
        return crosses and leaves_l1 and costs.trips(tile.panel_loop) > tile.panel_trips
