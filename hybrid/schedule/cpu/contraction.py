"""Tiles a contraction for threads, cache and registers.

    tasks:  the batch loops, a block of lanes, a block of rows
        pack the lane operands of the block, which stay in L2
        rows, a register tile at a time: these row operands stay in L1
            each packed panel
                the reduction, on a tile of accumulators

A reduction that is too long for that is first cut into blocks, with the results waiting in memory between them.
"""

import math
from dataclasses import replace

from hybrid.analysis.places import loops_on, node_paths
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.traversal import find, variables
from hybrid.passes.guards import tests_on
from hybrid.schedule.arrange import has_contraction
from hybrid.schedule.cpu import edges
from hybrid.schedule.cpu.blocking import Blocking, choose_blocking, evenly
from hybrid.schedule.cpu.costs import Costs
from hybrid.schedule.cpu.microkernel import Tile, best_tile, shared_operands
from hybrid.schedule.cpu.streaming import Streaming
from hybrid.schedule.cpu.threads import mark_shared, pays
from hybrid.schedule.rewrites import Pack, SetKind
from hybrid.schedule.schedule import Schedule, around_loops, give_up

_TILES_PER_GROUP = 8  # so that a transposed row operand is read a few cache lines at a time
_MOST_WAITING_ROWS = 512  # whose results wait between the blocks of a reduction


class Contractions:
    def __init__(self, schedule: Schedule, costs: Costs, streaming: Streaming) -> None:
        self._schedule, self._costs, self._streaming = schedule, costs, streaming

    def plan(self, name: str, threads: bool, may_cut: bool = True) -> bool:
        """Gives whether the nest is a contraction. If so it is now planned."""
        with self._schedule.attempt():
            tile = self._tile_for(name)
            self._lay_out(tile, threads and pays(self._costs, tile.cycles), may_cut)
            return True
        return False

    def recognises(self, name: str) -> bool:
        found = False
        with self._schedule.attempt():
            found = bool(self._tile_for(name))
            give_up("it was only a question")
        return found

    def _tile_for(self, name: str) -> Tile:
        """Gives up unless there is a tile that beats the nest as it stands."""
        schedule, costs = self._schedule, self._costs
        if not has_contraction(schedule.loop(name)):
            give_up("no two loops reread each other's operands")
        untiled = costs.best((schedule.loop(name),))
        edges.square_up(schedule, name)
        tile = best_tile(schedule, costs, name)
        if tile is None or tile.cycles >= untiled:
            give_up("no tile pays")
        return tile

    def _lay_out(self, tile: Tile, threads: bool, may_cut: bool) -> None:
        schedule, costs = self._schedule, self._costs
        blocking = choose_blocking(costs, tile, threads, may_cut)
        if blocking.terms_per_block:
            with schedule.attempt():
                tasks = self._cut_reduction(tile, blocking, blocking.terms_per_block)
                return mark_shared(schedule, costs, tasks if threads else [], tile.cycles)
            blocking = choose_blocking(costs, tile, threads, may_cut=False)
        tasks = self._tile_registers(tile, blocking)
        return mark_shared(schedule, costs, tasks if threads else [], tile.cycles)

    def _partition(self, names: list[str], pieces: int, granule: int = 1) -> tuple[list[str], list[str]]:
        """Outer loops that make about this many pieces of a nest, and the loops within a piece."""
        outer: list[str] = []
        while pieces > 1:
            trips, is_last = self._costs.trips(self._schedule.loop(names[0])), len(names) == 1
            if trips > pieces or is_last:
                size = evenly(trips, math.ceil(trips / pieces), granule if is_last else 1)
                block, inner = self._schedule.split(names[0], size)
                return [*outer, block], [inner, *names[1:]]
            outer, names, pieces = [*outer, names[0]], names[1:], math.ceil(pieces / trips)
        return outer, names

    def _split_lanes(self, tile: Tile, trips: int, *suffixes: str) -> tuple[str, list[str]]:
        """The loop over blocks of the panel loop, and the one or two loops across a block."""
        blocks, inner = self._schedule.split(tile.panel_loop.name, trips, *suffixes)
        return blocks, [inner, tile.lane.name] if tile.outer_lane else [inner]

    def _cut_reduction(self, tile: Tile, blocking: Blocking, terms_per_block: int) -> list[str]:
        """Gives the loops over tasks."""
        schedule, costs = self._schedule, self._costs
        term_blocks = math.ceil(costs.trips(*tile.reduction) / terms_per_block)
        height = costs.trips(*map(schedule.loop, blocking.row_loops))
        lane_blocks, lanes = self._split_lanes(tile, blocking.panels_per_block * tile.panel_trips)
        pieces = max(blocking.row_blocks, math.ceil(height / _MOST_WAITING_ROWS))
        row_blocks, rows = self._partition(blocking.row_loops, pieces, tile.rows)
        tasks = [*blocking.batch_loops, lane_blocks, *row_blocks]
        schedule.reorder([*tasks, *rows, *lanes])

        for name in reversed([*rows, *lanes]):
            nests = schedule.distribute(name, around_loops)
        main = schedule.holding(nests, tile.reduction[0].name)
        free = [loop.name for loop in schedule.band(main)[: len(rows) + len(lanes)]]
        blocks, terms = self._partition([loop.name for loop in tile.reduction], term_blocks)
        schedule.reorder([*blocks, *free, *terms])
        if not self.plan(main, threads=False, may_cut=False):
            give_up("a block is not worth tiling")
        for name in nests:
            if name != main:
                edges.restore_bounds(schedule, name)
                self._streaming.plan(name, threads=False)
        return tasks

    def _tile_registers(self, tile: Tile, blocking: Blocking) -> list[str]:
        """Gives the loops over tasks."""
        schedule = self._schedule
        all_panels, across = self._split_lanes(tile, tile.panel_trips, "panel", "lane")
        lanes = across[-1]
        lane_blocks, panels = schedule.split(all_panels, blocking.panels_per_block)
        tiles, rows = schedule.split(tile.row.name, tile.rows, "tile", "row")
        row_blocks, within = self._partition([*blocking.row_loops[:-1], tiles], blocking.row_blocks)
        if blocking.transposed_rows:
            within[-1:] = schedule.split(within[-1], _TILES_PER_GROUP, "group")
        tasks = [*blocking.batch_loops, lane_blocks, *row_blocks]
        schedule.reorder([*tasks, *within, panels, rows, *across])

        for name in (within[0], rows):
            edges.skip_outside(schedule, name)

        terms = edges.tested_first(schedule, [loop.name for loop in tile.reduction])
        copies = []
        for number in blocking.packed_lanes:
            copies += self._pack(within[0], [panels, *terms, *across], terms[-1], (lanes, rows), number)
        for number in blocking.packed_rows:
            by_group = number in blocking.transposed_rows
            before, layout = (within[-1], [within[-1], *terms, rows]) if by_group else (panels, [rows, *terms])
            copies += self._pack(before, layout, terms[-1], (rows, lanes), number)
        edges.settle_tests(schedule, [rows, *across])
        schedule.apply(SetKind(lanes, LoopKind.VECTOR, tile.width))
        if tile.outer_lane:
            schedule.apply(SetKind(across[0], LoopKind.JAM, tile.copies))
        schedule.apply(SetKind(rows, LoopKind.JAM, tile.rows))
        for name in copies:
            edges.restore_bounds(schedule, name)
            self._streaming.plan(name, threads=False)
        return tasks

    def _pack(self, before: str, layout: list[str], innermost: str, sides: tuple[str, str], number: int) -> list[str]:
        """Packs an operand that varies with the first of `sides` alone. Gives the nest that does it, if one can."""
        schedule = self._schedule
        nest = schedule.loop(before)
        # Each step rebuilds the body, so the operand is found again by its place in the list.
        for operand in shared_operands(nest, schedule.loop(innermost).body, *map(ir.Var, sides))[number : number + 1]:
            node, path = next((at, path) for at, (node, path) in enumerate(node_paths((nest,))) if node is operand)
            axes = tuple(name for name in layout if ir.Var(name) in variables(operand))
            step = Pack(before, node, axes, schedule.fresh(f"{find(operand, ir.Load)[0].buffer.name}_packed"))
            if schedule.tries(step) or (tests_on(path) and schedule.tries(replace(step, tested=True))):
                return [step.twin(loop.name) for loop in loops_on(path) if loop.name in axes][:1]
        return []
