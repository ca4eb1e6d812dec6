"""Runs a factorisation a block of pivots at a time, so that nearly all of its work becomes contractions.

    a strip of the elements that do not wait for one another, on threads
        a block of pivots
            the terms whose pivots are in earlier blocks: a contraction
            the triangle of terms that is left, in order, with the strip in the lanes

Where both rows and columns wait, as in a factorisation, the blocks go outside. Each finishes its square on the
diagonal, and then the strips to the right of that and below it. With one right-hand side, the order is the one that
reads the matrix along its rows.
"""

from hybrid.analysis.factorisations import ROW, Factorisation, Leaf, as_factorisation, placed_leaves
from hybrid.analysis.places import loops_on
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import find, loops_in, variables
from hybrid.planning.costs import CpuCosts
from hybrid.planning.cpu.precomputation import stage_results, turn_crossed
from hybrid.planning.cpu.threads import mark_shared, pays
from hybrid.planning.factorisations import Regrouping, batch_of_matrices, starts_a_sum
from hybrid.planning.schedule import PlanNest, Schedule, give_up

_BLOCK_VECTORS, _STRIP_VECTORS = 2, 4
_FEWEST_BLOCKS = 3
_STREAMED_BLOCK = 64  # pivots, where there is one right-hand side
_BYTES_PER_CYCLE = 32  # that one core reads from a shared cache
_MANY_BLOCKS = 32  # with more, the triangles are so small a share that blocks and strips can be twice as wide


def plan_factorisation(schedule: Schedule, costs: CpuCosts, plan_nest: PlanNest, name: str, threads: bool) -> None:
    """Gives up unless the nest is a factorisation, or a batch of them."""
    batch, nest, place = batch_of_matrices(schedule, name)
    lanes = costs.lanes(nest.body)
    if not (form := as_factorisation(place, nest, lambda terms: costs.trips(terms) >= _fewest_pivots(lanes))):
        give_up("it is not a factorisation")
    cycles = costs.best((schedule.loop(name),))
    threads = threads and pays(costs, cycles)
    by_batch = threads and costs.trips(*batch) >= costs.target.threads
    sums = [leaf for leaf in placed_leaves(nest, form.results) if leaf.pivot]
    pivots = max(costs.trips(leaf.term_loop) for leaf in sums)
    unit, looks_right = lanes * (1 + (pivots >= _MANY_BLOCKS * _BLOCK_VECTORS * lanes)), False
    if is_vector := len(form.axes) == 1:
        if not schedule.is_ordered(nest):
            give_up("nothing waits")
        looks_right = not all(_is_contiguous(costs, leaf, leaf.term_loop) for leaf in sums)
        if all(_is_contiguous(costs, leaf, loops_on(leaf.path)[-1]) for leaf in sums):
            # Each term is read once, and in order, so blocks serve only to give the threads work.
            unit = max(_STREAMED_BLOCK // _BLOCK_VECTORS, lanes * costs.target.threads)
            panel_bytes = _BLOCK_VECTORS * unit * pivots / 2 * costs.target.vector_bytes / lanes
            if by_batch or not (threads and pays(costs, panel_bytes / _BYTES_PER_CYCLE)):
                give_up("its blocks are too small to share")
    unit = schedule.choices.size(f"width of the blocks of {name}", unit, max(4 * lanes, 2 * unit))
    blocking = _Blocking(schedule, form, unit)
    frames = [(blocking.looking_right if looks_right else blocking.run)(nest.name), *blocking.strips]
    for piece in [loop.name for frame in frames for loop in schedule.nests_in(frame)]:
        if piece not in frames:
            is_triangle = is_vector and schedule.is_ordered(schedule.loop(piece))
            plan_nest(piece, threads and not (by_batch or blocking.strips or is_triangle))
    if by_batch:
        mark_shared(schedule, costs, [loop.name for loop in batch], cycles)
    for strips in blocking.strips if threads and not by_batch else ():
        mark_shared(schedule, costs, [strips], cycles)


def _fewest_pivots(lanes: int) -> int:
    return _FEWEST_BLOCKS * _BLOCK_VECTORS * lanes


def _is_contiguous(costs: CpuCosts, leaf: Leaf, loop: ir.For) -> bool:
    return all(costs.stride(load, loop.var) in (-1, 0, 1) for load in find(leaf.stmt, ir.Load))


class _Blocking(Regrouping):
    def __init__(self, schedule: Schedule, form: Factorisation, unit: int) -> None:
        super().__init__(schedule, form)
        self._unit = unit
        self.strips: list[str] = []

    def run(self, name: str) -> str:
        """Gives the loop over blocks."""
        form = self._form
        if form.free:
            self._cut_strips(name, form.free)
        blocks = self.group(name, form.key, _BLOCK_VECTORS * self._unit, "block")
        for axis, beside in self.panels(name, blocks).items():
            self._cut_strips(beside, axis)
            self._part_terms(beside, blocks.corner, axis)
        self._part_terms(name, blocks.corner, form.free)
        return blocks.outer

    def looking_right(self, name: str) -> str:
        blocks = self.by_pivots(name, _BLOCK_VECTORS * self._unit, "block")
        return blocks.outer if self.trailing(name, blocks) else give_up("nothing waits")

    def _cut_strips(self, name: str, axis: int) -> None:
        self.strips.append(self.in_strips(name, axis, _STRIP_VECTORS * self._unit))

    def _part_terms(self, name: str, corner: ir.Expr, free: int | None) -> None:
        """The terms of earlier blocks go first. Each part then gets the layout that it needs."""
        schedule = self._schedule
        nest, leaves = schedule.loop(name), self.leaves(name)
        tests = [
            build.op("lt", linear.mul(leaf.pivot, self._form.sign), corner)
            if leaf.pivot
            else build.const(starts_a_sum(leaf, leaves[position:], nest), build.TRUE.dtype)
            for position, leaf in enumerate(leaves)
        ]
        triangle = self.separate(name, tests, "triangle") or give_up("nothing waits")
        nest, place = schedule.find(name)
        for loop in loops_in((nest,)):
            if find(loop, ir.Update) and not loops_in(loop.body):
                with schedule.attempt():
                    self._as_contraction(loop.name, len(place.path))
        if free == ROW:
            turn_crossed(schedule, triangle, variables([leaf.element[ROW] for leaf in self.leaves(triangle)]))

    def _as_contraction(self, innermost: str, depth: int) -> None:
        """The update gets a nest of its own, with its terms innermost, that writes nothing that it reads."""
        schedule = self._schedule
        loop, place = schedule.find(innermost)
        loops, update = [*loops_on(place.path[depth:]), loop], find(loop, ir.Update)[0]
        is_term = [each.var not in variables(update.indices) for each in loops]
        if is_term == sorted(is_term):
            names = schedule.perfect([each.name for each in loops[:-1]])
        else:
            nested = schedule.perfect([each.name for each in loops])
            names = sorted(nested, key=lambda name: is_term[nested.index(name)])
            schedule.reorder(names)
        if len(loops) > 2:
            stage_results(schedule, names[0])
