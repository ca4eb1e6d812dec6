"""Finds the contraction in a nest, and chooses among the ways to tile it."""

from hybrid.analysis.contractions import has_contraction
from hybrid.ir.traversal import loops_in
from hybrid.planning.cpu.contractions import edges, inner_products
from hybrid.planning.cpu.contractions.microkernel import Tile, best_tile
from hybrid.planning.cpu.contractions.panels import Panels
from hybrid.planning.cpu.contractions.terms import cheapen, split_groups
from hybrid.planning.cpu.costs import CpuCosts
from hybrid.planning.cpu.streams.driver import Streaming
from hybrid.planning.cpu.threads import mark_shared, pays
from hybrid.planning.schedule import Schedule, around_loops, give_up, outermost_loops

_LONG_SUM = 16  # terms


class Contractions:
    def __init__(self, schedule: Schedule, costs: CpuCosts, streaming: Streaming) -> None:
        self._schedule, self._costs, self._streaming = schedule, costs, streaming
        self._panels = Panels(schedule, costs, streaming, self._plan_part)

    def plan(self, name: str, threads: bool) -> bool:
        """Gives whether the nest is a contraction. If so it is now planned."""
        schedule = self._schedule
        with schedule.attempt():
            name = split_groups(schedule, self._costs, name)
            if not has_contraction(schedule.loop(name)):
                give_up("no two loops reread each other's operands")
            for approach in (self._sum_by_sum, self._with_cheaper_terms, self._as_it_is, self._further_in):
                with schedule.attempt():
                    approach(name, threads)
                    return True
            give_up("no tile pays")
        return False

    def cycles(self, name: str) -> float | None:
        """What the nest would take, if it is a contraction."""
        schedule, found = self._schedule, None
        if has_contraction(schedule.loop(name)):
            with schedule.attempt():
                found = self._tile_for(name, self._untiled(name)).cycles
                give_up("it was only a question")
        return found

    def _untiled(self, name: str) -> float:
        return self._costs.best((self._schedule.loop(name),))

    def _tile_for(self, name: str, untiled: float) -> Tile:
        """Gives up unless there is a tile that beats the nest as it was."""
        edges.square_up(self._schedule, name)
        tile = best_tile(self._schedule, self._costs, name)
        if tile is None or tile.cycles >= untiled:
            give_up("no tile pays")
        return tile

    def _plan_part(self, name: str, may_cut: bool) -> bool:
        with self._schedule.attempt():
            self._panels.lay_out(self._tile_for(name, self._untiled(name)), threads=False, may_cut=may_cut)
            return True
        return False

    def _as_it_is(self, name: str, threads: bool) -> None:
        schedule, costs = self._schedule, self._costs
        tile = self._tile_for(name, self._untiled(name))
        products = inner_products.as_inner_products(costs, tile)
        if products and schedule.choices.whether(f"inner products for {name}", products.cycles < tile.cycles):
            with schedule.attempt():
                return inner_products.lay_out(schedule, costs, products, threads)
        return self._panels.lay_out(tile, threads, may_cut=True)

    def _with_cheaper_terms(self, name: str, threads: bool) -> None:
        untiled, steps = self._untiled(name), len(self._schedule.steps)
        others = cheapen(self._schedule, self._costs, name)
        if len(self._schedule.steps) == steps:
            give_up("its terms are as cheap as they get")
        self._panels.lay_out(self._tile_for(name, untiled), threads, may_cut=True)
        for other in others:
            self._streaming.plan(other, threads)

    def _sum_by_sum(self, name: str, threads: bool) -> None:
        """Several long sums for each result, as in a recurrent cell, are a contraction each."""
        schedule, costs = self._schedule, self._costs
        free = schedule.leading_parallel(schedule.band(name))
        inside = outermost_loops(free[-1].body) if len(free) > 1 else []
        if sum(costs.trips(*loops_in((loop,))) >= _LONG_SUM for loop in inside) < 2:
            give_up("it has only one long sum")
        pieces = [name]
        for loop in reversed(free):
            pieces = schedule.distribute(loop.name, around_loops)
        if sum(self.cycles(piece) is not None for piece in pieces) < 2:
            give_up("its sums are no contractions apart")
        for piece in pieces:
            if not self.plan(piece, threads):
                self._streaming.plan(piece, threads)

    def _further_in(self, name: str, threads: bool) -> None:
        """The loops around a contraction, such as one over time, stay as they are."""
        schedule, costs = self._schedule, self._costs
        outer, *inner = schedule.band(name)
        if len(inner) < 2:
            give_up("there is no room for a contraction")
        may_share = threads and costs.trips(outer) >= 2 * costs.machine.threads and schedule.is_parallel(outer)
        cycles = costs.trips(outer) * (self.cycles(inner[0].name) or self._untiled(inner[0].name)) if may_share else 0
        shares = may_share and pays(costs, cycles)
        if not self.plan(inner[0].name, threads and not shares):
            give_up("there is no contraction further in")
        mark_shared(schedule, costs, [name] if shares else [], cycles)
