"""Finds the contraction in a nest, makes its terms cheaper where it can, and chooses among the ways to tile it."""

from hybrid.analysis.contractions import has_contraction
from hybrid.analysis.places import band, loops_on, statement_paths
from hybrid.errors import ScheduleError
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import find, loops_in, touched, variables
from hybrid.planning.cpu.contractions.microkernel import Tile, as_inner_products, best_tile, lay_out_inner_products
from hybrid.planning.cpu.contractions.panels import Panels
from hybrid.planning.cpu.costs import CpuCosts
from hybrid.planning.cpu.streaming import Streaming
from hybrid.planning.cpu.threads import mark_shared, pays
from hybrid.planning.schedule import Schedule, give_up, outermost_loops
from hybrid.transforms.rewrites import GroupTerms, Rectify, Simplify, VersionOnNan
from hybrid.transforms.rewrites.dot_products import small_factors
from hybrid.transforms.rewrites.guards import is_ragged
from hybrid.transforms.rewrites.versioning import extrema_of

_LONG_SUM = 16  # terms
_SMALL_SHARE = 1 / 16  # of the work, that looking through the operands may add
_WORTH_TWO_VERSIONS = 20  # times the work that is worth threads


class Contractions:
    def __init__(self, schedule: Schedule, costs: CpuCosts, streaming: Streaming) -> None:
        self._schedule, self._costs, self._streaming = schedule, costs, streaming
        self._panels = Panels(schedule, costs, streaming, self._plan_part)

    def plan(self, name: str, threads: bool) -> None:
        """As a contraction if it is one, and otherwise as a stream."""
        with self._schedule.attempt():
            return self.lay_out(name, threads)
        return self._streaming.plan(name, threads)

    def lay_out(self, name: str, threads: bool) -> None:
        """Gives up unless the nest is a contraction."""
        name = split_groups(self._schedule, self._costs, name)
        if not has_contraction(self._schedule.loop(name)):
            give_up("no two loops reread each other's operands")
        for approach in (self._sum_by_sum, self._with_cheaper_terms, self._as_it_is, self._further_in):
            with self._schedule.attempt():
                return approach(name, threads)
        raise ScheduleError("no tile pays")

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
        if is_ragged(self._schedule.loop(name)):
            self._schedule.apply(Rectify(name))
        tile = best_tile(self._schedule, self._costs, name)
        if tile is None or tile.cycles >= untiled:
            give_up("no tile pays")
        return tile

    def _plan_part(self, name: str, may_cut: bool) -> None:
        self._panels.lay_out(self._tile_for(name, self._untiled(name)), threads=False, may_cut=may_cut)

    def _as_it_is(self, name: str, threads: bool) -> None:
        schedule, costs = self._schedule, self._costs
        tile = self._tile_for(name, self._untiled(name))
        products = as_inner_products(costs, tile)
        if products and schedule.choices.whether(f"inner products for {name}", products.cycles < tile.cycles):
            with schedule.attempt():
                return lay_out_inner_products(schedule, costs, products, threads)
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
        """Several long sums for each result, as in an LSTM cell, are a contraction each."""
        schedule, costs = self._schedule, self._costs
        free = schedule.leading_parallel(schedule.band(name))
        inside = outermost_loops(free[-1].body) if len(free) > 1 else []
        if sum(costs.trips(*loops_in((loop,))) >= _LONG_SUM for loop in inside) < 2:
            give_up("it has only one long sum")
        pieces = schedule.distribute_nest([loop.name for loop in free])
        if sum(self.cycles(piece) is not None for piece in pieces) < 2:
            give_up("its sums are no contractions apart")
        for piece in pieces:
            self.plan(piece, threads)

    def _further_in(self, name: str, threads: bool) -> None:
        """The loops around a contraction, such as one over time, stay as they are."""
        schedule, costs = self._schedule, self._costs
        outer, *inner = schedule.band(name)
        if len(inner) < 2:
            give_up("there is no room for a contraction")
        may_share = threads and costs.trips(outer) >= 2 * costs.machine.threads and schedule.is_parallel(outer)
        cycles = costs.trips(outer) * (self.cycles(inner[0].name) or self._untiled(inner[0].name)) if may_share else 0
        shares = may_share and pays(costs, cycles)
        self.lay_out(inner[0].name, threads and not shares)
        mark_shared(schedule, costs, [name] if shares else [], cycles)


def cheapen(schedule: Schedule, costs: CpuCosts, name: str) -> list[str]:
    """Gives the nests that this adds, which still need a plan."""
    before = {loop.name for loop in loops_in(schedule.program.body)}
    _version_on_nan(schedule, costs, name)
    _group(schedule, costs, name)
    return [loop.name for loop in _new_nests(schedule.program.body, before)]


def split_groups(schedule: Schedule, costs: CpuCosts, name: str) -> str:
    """A loop that picks an operand by `f // 32`, as a grouped convolution does, rereads it within each group.

    Gives the nest's outermost loop.
    """
    terms = [update.value for update in find(schedule.loop(name), ir.Update)]
    quotients = [op.args for op in find(find(terms, ir.Load), ir.Op) if op.name == "floordiv"]
    for loop in schedule.leading_parallel(schedule.band(name)) if quotients else ():
        match list({divisor for value, divisor in quotients if value == loop.var}):
            case [ir.Const(int(size))] if 1 < size < costs.trips(loop) and loop.start == build.ZERO:
                groups, _ = schedule.split(loop.name, size, "group")
                schedule.apply(Simplify(groups))
                name = groups if name == loop.name else name
    return name


def _new_nests(block: ir.Block, before: set[str]) -> list[ir.For]:
    nests = outermost_loops(block)
    return [new for nest in nests for new in (_new_nests(nest.body, before) if nest.name in before else [nest])]


def _version_on_nan(schedule: Schedule, costs: CpuCosts, name: str) -> None:
    """A minimum that keeps NaN takes three instructions, and one that need not takes one."""
    nest = schedule.loop(name)
    if updates := extrema_of(nest):
        cycles, machine = costs.best((nest,)), costs.machine
        looking = sum(map(costs.bytes, touched([update.value for update in updates]))) / machine.vector_bytes
        if looking < cycles * _SMALL_SHARE and cycles > _WORTH_TWO_VERSIONS * machine.launch_cycles:
            schedule.tries(VersionOnNan(name, schedule.fresh(f"{name}_careful")))


def _group(schedule: Schedule, costs: CpuCosts, name: str) -> None:
    """Small integers go through dot-product instructions, along the longest loop of their sum that allows it."""
    for stmt, path in statement_paths((schedule.loop(name),)):
        if not isinstance(stmt, ir.Update) or not (around := loops_on(path)):
            continue
        # The reduction is the longest perfect nest around the update that leaves its element where it is.
        nests = (loops for loop in around[1:] if (loops := band(loop))[-1] is around[-1])
        loops = next((loops for loops in nests if not variables(stmt.indices) & {loop.var for loop in loops}), [])
        if loops and small_factors(stmt, {loop.var for loop in loops}):
            along = max(loops, key=costs.trips)
            sizes = (size for size in (4, 2) if size <= min(costs.machine.dot_terms, costs.trips(along)))
            any(schedule.tries(GroupTerms(name, loops[0].name, along.name, size)) for size in sizes)
