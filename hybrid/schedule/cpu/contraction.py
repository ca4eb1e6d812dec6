"""Tiles a contraction for threads, cache and registers.

    tasks:  the batch loops, a block of lanes, a block of rows
        pack the lane operands of the block, which stay in L2
        rows, a register tile at a time: these row operands stay in L1
            each packed panel
                the reduction, on a tile of accumulators

A reduction that is too long for that is first cut into blocks, with the results waiting in memory between them.
"""

import math

from hybrid.analysis.places import loops_on, node_paths
from hybrid.errors import ScheduleError
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.traversal import allocated, find, loops_in, may_fault, touched, variables
from hybrid.schedule.cpu.costs import SHUFFLED_STRIDE, Costs
from hybrid.schedule.cpu.microkernel import Tile, best_tile, is_contiguous, shared_operands
from hybrid.schedule.cpu.streaming import Plan
from hybrid.schedule.cpu.threads import TASKS_PER_THREAD, mark_shared, pays
from hybrid.schedule.rewrites import Pack, SetKind
from hybrid.schedule.schedule import Schedule, around_loops, has_loops

_PACKING_SHARE = 0.03  # of the work, that repacking for more tasks may add
_PANELS_PER_PACKED_ROW = 4  # that make packing a row operand worth its cost
_TILES_PER_ROW_BLOCK = 8  # so that a transposed row operand is read a few cache lines at a time
_REUSE_WORTH_PACKING = 4
_MOST_BLOCK_ROWS = 512


def _evenly(total: int, most: int, granule: int = 1) -> int:
    """The size, up to about `most`, of the fewest equal blocks that cover `total`."""
    return granule * math.ceil(total / math.ceil(total / max(most, 1)) / granule)


class Contractions:
    def __init__(self, schedule: Schedule, costs: Costs, plan: Plan) -> None:
        """`plan` is for the nests that are left over, such as the copies that pack."""
        self._schedule, self._costs, self._plan = schedule, costs, plan

    def plan(self, name: str, threads: bool) -> bool:
        """Gives whether the nest is a contraction or holds one. If so it is now planned."""
        tile = best_tile(self._schedule, self._costs, name)
        with self._schedule.attempt():
            if tile:
                self._tile(tile, threads and pays(self._costs, tile.cycles))
            else:
                self._open_up(name, threads)
            return True
        return False

    def _tile(self, tile: Tile, threads: bool, may_cut: bool = True) -> None:
        costs = self._costs
        # The packed operands of all threads together take no more room than the operands themselves.
        originals = sum(map(costs.bytes, touched(tile.lane_operands + tile.row_operands)))
        budget = min(
            costs.machine.l2_bytes // 2, max(originals // costs.machine.threads * 3 // 4, costs.machine.l1_bytes)
        )
        panels = math.ceil(costs.trips(tile.lane) / tile.width)
        least = (
            min(panels, _PANELS_PER_PACKED_ROW) if any(self._packs_row(tile, each) for each in tile.row_operands) else 1
        )
        panel_bytes = tile.width * sum(each.dtype.size for each in tile.lane_operands)
        depth = costs.trips(*tile.reduction)
        if may_cut and depth * panel_bytes * least > budget:
            with self._schedule.attempt():
                panels_per_block = _evenly(panels, _PANELS_PER_PACKED_ROW)
                self._cut_reduction(tile, threads, panels_per_block, max(1, budget // (panel_bytes * panels_per_block)))
                return
        most = max(1, budget // (depth * panel_bytes))
        if threads:
            batches = costs.trips(*self._batch_loops(tile))
            most = min(most, max(least, panels * batches // (costs.machine.threads * TASKS_PER_THREAD // 2)))
        self._tile_registers(tile, threads, _evenly(panels, most))

    def _batch_loops(self, tile: Tile) -> list[ir.For]:
        return [loop for loop in tile.free if loop is not tile.lane and loop.var in variables(tile.lane_operands)]

    def _row_loops(self, tile: Tile) -> list[ir.For]:
        """The loops that reread the lane operands, with the tile's own row loop last."""
        others = [loop for loop in tile.free if loop is not tile.row and loop.var not in variables(tile.lane_operands)]
        return [*others, tile.row]

    def _packs_row(self, tile: Tile, operand: ir.Expr) -> bool:
        """A plain row operand that is contiguous along the reduction already has the layout that packing would give."""
        if may_fault(operand) or self._costs.trips(tile.lane) <= tile.width * isinstance(operand, ir.Load):
            return False
        if not isinstance(operand, ir.Load):
            return True
        far = all(abs(self._costs.stride(operand, loop.var) or 0) > SHUFFLED_STRIDE for loop in tile.reduction)
        return far and self._costs.trips(*tile.reduction) * 64 > self._costs.machine.l1_bytes // 4

    def _row_blocks(self, tile: Tile, threads: bool, tasks: int) -> int:
        """How many blocks to cut the rows into. Each packs the lane operands again."""
        if not threads:
            return 1
        cores, rows = self._costs.machine.threads, self._costs.trips(*self._row_loops(tile))
        affordable = int(rows * _PACKING_SHARE / tile.packing_rows)
        return max(math.ceil(cores / tasks), min(affordable, math.ceil(cores * TASKS_PER_THREAD / tasks)))

    def _partition(self, names: list[str], pieces: int, granule: int = 1) -> tuple[list[str], list[str]]:
        """Outer loops that make about this many pieces of a nest, and the loops within a piece."""
        outer: list[str] = []
        while pieces > 1 and names:
            trips = self._costs.trips(self._schedule.loop(names[0]))
            if trips > pieces or len(names) == 1:
                size = _evenly(trips, math.ceil(trips / pieces), granule if len(names) == 1 else 1)
                block, inner = self._schedule.split(names[0], size)
                return [*outer, block], [inner, *names[1:]]
            outer, names, pieces = [*outer, names[0]], names[1:], math.ceil(pieces / trips)
        return outer, names

    def _cut_reduction(self, tile: Tile, threads: bool, panels: int, depth: int) -> None:
        schedule, costs = self._schedule, self._costs
        row_loops = self._row_loops(tile)
        lane_blocks, lanes = schedule.split(tile.lane.name, panels * tile.width)
        tasks = [*(loop.name for loop in self._batch_loops(tile)), lane_blocks]
        pieces = self._row_blocks(tile, threads, costs.trips(*map(schedule.loop, tasks)))
        pieces = max(pieces, math.ceil(costs.trips(*row_loops) / _MOST_BLOCK_ROWS))
        row_blocks, rows = self._partition([loop.name for loop in row_loops], pieces, tile.rows)
        schedule.reorder([*tasks, *row_blocks, *rows, lanes])
        for name in reversed([*rows, lanes]):
            nests = schedule.distribute(name, around_loops)
        main = next(
            n for n in nests if any(loop.name == tile.reduction[0].name for loop in loops_in((schedule.loop(n),)))
        )
        free = [loop.name for loop in schedule.band(main)[: len(rows) + 1]]
        blocks, terms = self._partition(
            [loop.name for loop in tile.reduction], math.ceil(costs.trips(*tile.reduction) / depth)
        )
        schedule.reorder([*blocks, *free, *terms])
        inner = best_tile(schedule, costs, free[0])
        if inner is None:
            raise ScheduleError("a block is not worth tiling")
        self._tile(inner, threads=False, may_cut=False)
        for name in nests:
            if name != main:
                self._plan(name, False)
        mark_shared(schedule, costs, tasks + row_blocks if threads else [], tile.cycles)

    def _tile_registers(self, tile: Tile, threads: bool, panels_per_block: int) -> None:
        schedule, costs = self._schedule, self._costs
        row_loops = self._row_loops(tile)
        packs_row = [self._packs_row(tile, operand) for operand in tile.row_operands]
        transposed = [
            packs and not is_contiguous(costs, each, tile.reduction[-1].var)
            for each, packs in zip(tile.row_operands, packs_row, strict=True)
        ]
        reuse = costs.trips(*row_loops) / tile.rows
        packs_lane = [
            not may_fault(operand)
            and (
                reuse >= _REUSE_WORTH_PACKING
                or not isinstance(operand, ir.Load)
                or not is_contiguous(costs, operand, tile.lane.var)
            )
            for operand in tile.lane_operands
        ]
        all_panels, lanes = schedule.split(tile.lane.name, tile.width, "panel", "lane")
        lane_blocks, panels = schedule.split(all_panels, panels_per_block)
        tasks = [*(loop.name for loop in self._batch_loops(tile)), lane_blocks]
        tiles, rows = schedule.split(tile.row.name, tile.rows, "tile", "row")
        pieces = self._row_blocks(tile, threads, costs.trips(*map(schedule.loop, tasks)))
        row_blocks, within = self._partition([*(loop.name for loop in row_loops[:-1]), tiles], pieces)
        if any(transposed):
            within[-1:] = schedule.split(within[-1], _TILES_PER_ROW_BLOCK, "group")
        schedule.reorder([*tasks, *row_blocks, *within, panels, rows, lanes])

        reduction = [loop.name for loop in tile.reduction]
        copies = []
        # Packing changes the body, so each operand is looked up again. It keeps its place in the list.
        for number in (number for number, packs in enumerate(packs_lane) if packs):
            copies += self._pack(within[0], lanes, rows, number, [panels, *reduction, lanes], reduction[-1])
        for number in (number for number, packs in enumerate(packs_row) if packs):
            before, layout = (
                (within[-1], [within[-1], *reduction, rows]) if transposed[number] else (panels, [rows, *reduction])
            )
            copies += self._pack(before, rows, lanes, number, layout, reduction[-1])
        for loop in loops_in(schedule.loop(lanes).body):
            schedule.hold_cells(loop.name)
        schedule.apply(SetKind(lanes, LoopKind.VECTOR, tile.width))
        schedule.apply(SetKind(rows, LoopKind.JAM, tile.rows))
        for name in copies:
            self._plan(name, False)
        mark_shared(schedule, costs, tasks + row_blocks if threads else [], tile.cycles)

    def _pack(self, before: str, along: str, across: str, number: int, layout: list[str], innermost: str) -> list[str]:
        """Gives the nest that fills the packed buffer, if the operand could be packed."""
        schedule = self._schedule
        nest = schedule.loop(before)
        candidates = shared_operands(nest, schedule.loop(innermost).body, ir.Var(along), ir.Var(across))
        if number >= len(candidates):
            return []
        operand = candidates[number]
        node, path = next((at, path) for at, (node, path) in enumerate(node_paths((nest,))) if node is operand)
        axes = tuple(name for name in layout if ir.Var(name) in variables(operand))
        step = Pack(before, node, axes, schedule.fresh(f"{find(operand, ir.Load)[0].buffer.name}_packed"))
        return (
            [step.twin(loop.name) for loop in loops_on(path) if loop.name in axes][:1] if schedule.tries(step) else []
        )

    def _open_up(self, name: str, threads: bool) -> None:
        """Finds contractions among the statements of a row loop, by giving each its own loop over a block of rows."""
        schedule, costs = self._schedule, self._costs
        loops = schedule.band(name)
        free = schedule.leading_parallel(loops) if any(map(_rereads, loops)) else []
        if not free or not _rereads(free[-1]) or costs.trips(free[-1]) < 4:
            raise ScheduleError("no independent loop rereads an operand")
        *outer, row = free
        cycles = costs.best(loops[:1])
        threads = threads and pays(costs, cycles)
        longest = max(costs.trips(loop) for loop in loops_in(row.body))
        row_bytes = sum(costs.bytes(buffer) if buffer.shape else buffer.dtype.size for buffer in allocated(row.body))
        most = min(_MOST_BLOCK_ROWS // 2, max(24, costs.machine.l2_bytes // 2 // max(row_bytes, 4 * longest)))
        if threads:
            most = min(most, max(24, costs.trips(*outer, row) // (2 * costs.machine.threads)))
        blocks, rows = schedule.split(row.name, _evenly(costs.trips(row), most, granule=6))
        pieces = schedule.distribute(rows, lambda before, after: _is_deep(before) or _is_deep(after))
        pieces = [part for piece in pieces for part in self._separated(piece)]
        if not any(best_tile(schedule, costs, piece) for piece in pieces):
            raise ScheduleError("no contraction came to light")
        for piece in pieces:
            self._plan_piece(piece)
        mark_shared(schedule, costs, [*(loop.name for loop in outer), blocks] if threads else [], cycles)

    def _plan_piece(self, name: str) -> None:
        if tile := best_tile(self._schedule, self._costs, name):
            with self._schedule.attempt():
                self._tile(tile, threads=False)
                return
        self._plan(name, False)

    def _separated(self, name: str) -> list[str]:
        """Parts a contraction from what consumes its results in order, such as a running maximum."""
        schedule = self._schedule
        loops = schedule.band(name)
        if len(loops) < 2 or not loops_in(loops[-1].body) or all(map(schedule.is_parallel, loops)):
            return [name]
        with schedule.attempt():
            pieces = schedule.distribute(loops[-1].name, lambda before, _: has_loops(before))
            for loop in reversed(loops[:-1]):
                pieces = schedule.distribute(loop.name, around_loops)
            if not any(best_tile(schedule, self._costs, piece) for piece in pieces):
                raise ScheduleError("no contraction came to light")
            return pieces
        return [name]


def _is_deep(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.For) and bool(loops_in(stmt.body))


def _rereads(row: ir.For) -> bool:
    """Whether a reduction two loops down reads a matrix that is the same for every iteration of this loop."""
    return any(
        row.var not in variables(load) and {middle.var, inner.var} <= variables(load)
        for middle in loops_in(row.body)
        for inner in loops_in(middle.body)
        if find(inner, ir.Update)
        for load in find(inner, ir.Load)
    )
