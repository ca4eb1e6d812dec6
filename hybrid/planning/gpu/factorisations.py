"""Runs a factorisation a block of pivots at a time. Each block has these launches:

    its square on the diagonal, in one block of threads
    the panels below that and to its right, a strip to each block of threads
    its terms for all later elements: a contraction, which is planned like any other

A square or a strip is copied to shared memory, and goes a pivot at a time, with each pivot's terms on the threads.
"""

from collections.abc import Sequence
from itertools import takewhile

from hybrid.analysis.factorisations import COLUMN, ROW, Factorisation, Leaf, as_factorisation
from hybrid.analysis.places import access_paths, loops_on
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import allocated, bounds_of, loops_in, touched, variables, vars_of, written
from hybrid.planning.factorisations import Regrouping, batch_of_matrices, starts_a_sum
from hybrid.planning.gpu import nests
from hybrid.planning.gpu.costs import GpuCosts
from hybrid.planning.gpu.distribution import isolate
from hybrid.planning.gpu.free_nests import PlanAll
from hybrid.planning.gpu.phases import phases
from hybrid.planning.gpu.staging import stage_tiles
from hybrid.planning.schedule import give_up
from hybrid.transforms.rewrites import Rectify
from hybrid.transforms.rewrites.buffers import Clear


def plan_factorisation(costs: GpuCosts, name: str, plan_all: PlanAll) -> None:
    """Gives up unless the nest is a factorisation, or a batch of them."""
    schedule, gpu = costs.schedule, costs.target
    batch, nest, _ = batch_of_matrices(schedule, name)
    if not (form := _recognised(costs, nest.name)):
        around = list(takewhile(schedule.is_parallel, schedule.band(name)))
        beside = nests.loops_at(around[-1].body) if around and len(around[-1].body) > 1 else []
        found = next((each for each in beside if _recognised(costs, each.name)), None)
        return plan_all(isolate(costs, nests.names_of(around), (found or give_up("it is no factorisation")).name))
    size = 2 * gpu.warp if max(each.dtype.size for each in form.results) <= 4 else gpu.warp
    size = schedule.choices.size(f"pivots in a block of {name}", size, 2 * size)
    return _Blocking(costs, form, size, plan_all).plan(nests.names_of(batch), nest.name)


def _recognised(costs: GpuCosts, name: str) -> Factorisation | None:
    nest, place = costs.schedule.find(name)
    form = as_factorisation(place, nest, lambda terms: costs.trips(terms) >= costs.target.warp // 2)
    waits = (costs.schedule.is_ordered(loop) for loop in loops_in((nest,)) if loops_in(loop.body))
    return form if form and any(waits) else None


class _Blocking(Regrouping):
    def __init__(self, costs: GpuCosts, form: Factorisation, size: int, plan_all: PlanAll) -> None:
        super().__init__(costs.schedule, form)
        self._costs, self._size, self._plan_all = costs, size, plan_all

    def plan(self, batch: Sequence[str], name: str) -> None:
        schedule, form = self._schedule, self._form
        nest, leaves = schedule.loop(name), self.leaves(name)
        starts = [not leaf.pivot and starts_a_sum(leaf, leaves[at:], nest) for at, leaf in enumerate(leaves)]
        first = [name] * any(starts)
        if first:
            name = self.separate(name, [build.const(each, build.TRUE.dtype) for each in starts], "sums") or name
        blocks = self.by_pivots(name, self._size, "block")
        trailing = self.trailing(name, blocks)
        panels = {name: form.free} | {panel: axis for axis, panel in self.panels(name, blocks).items()}
        grids = {panel: self._grid(panel, axis) for panel, axis in panels.items()}
        if batch:
            schedule.distribute_nest(batch)
            *around, _ = self._with_batch(blocks.outer, len(batch))
            schedule.reorder([blocks.outer, *around])
            schedule.distribute_nest(around)
        first = [self._with_batch(each, len(batch))[0] for each in first]
        if trailing:
            first = self._clear_triangles(trailing) + first
            product = self._with_batch(trailing, len(batch))[0]
            self._plan_all([*self._copy_panels(product), product])
        for panel, grid in reversed(grids.items()):
            self._in_one_block(self._with_batch(grid, len(batch)), panel)
        self._plan_all(first)

    def _clear_triangles(self, name: str) -> list[str]:
        """Sums that make a triangle are tiled as the square around it. Gives the nests that fill the rest of that."""
        schedule, nest = self._schedule, self._schedule.loop(name)
        loops = loops_in((nest,))
        sums = sorted(each.name for each in written((nest,)) - self._form.results - allocated(nest.body))
        steps = [Clear(name, each, schedule.fresh(f"{each}_fill")) for each in sums]
        return [step.fill for step in steps if variables(bounds_of(loops)) & vars_of(loops) and schedule.tries(step)]

    def _copy_panels(self, name: str) -> list[str]:
        """So that the contraction does not write the tensor whose other elements it reads. Gives the copying nests."""
        schedule, copying = self._schedule, []
        nest = schedule.loop(name)
        for load, path in dict(reversed(access_paths((nest,)))).items():
            if isinstance(load, ir.Load) and load.buffer in written((nest,)) & self._form.results:
                axes = [loop.name for loop in loops_on(path) if loop.var in variables(load)]
                step = schedule.pack(name, load, axes, f"{load.buffer.name}_panel")
                copying += [step.twin(axes[0])] * schedule.tries(step)
        return copying

    def _with_batch(self, name: str, count: int) -> list[str]:
        around = loops_on(self._schedule.find(name)[1].path)
        return [*nests.names_of(around[len(around) - count :]), name]

    def _grid(self, name: str, free: int | None) -> str:
        if free is None:
            return self.group(name, lambda _: build.ZERO, 1, "square").outer
        return self.in_strips(name, free, self._costs.target.warp)

    def _in_one_block(self, grid: list[str], name: str) -> None:
        schedule, threads = self._schedule, self._costs.target.block_threads
        nest = schedule.loop(name)
        tensors = sorted((each for each in touched(nest) - allocated(nest.body) if each.shape), key=lambda b: b.name)
        pivots = self.by_pivots(name, 1, "pivot").outer
        is_first = [build.const(not leaf.pivot, build.TRUE.dtype) for leaf in self.leaves(name)]
        terms = self.separate(name, is_first, "terms")
        if len(self._form.ordered) > 1 and terms:
            with schedule.attempt():
                self.separate(name, [_is_on_diagonal(leaf) for leaf in self.leaves(name)], "rest")
        if terms:
            schedule.tries(Rectify(terms))
        # What is written comes first, and then what is only read of the same tensor, in another place.
        changed = [each for each in tensors if each in written((nest,))]
        kinds = stage_tiles(self._costs, pivots, changed + tensors, threads)
        nests.launch(schedule, grid, kinds + phases(self._costs, pivots, threads))


def _is_on_diagonal(leaf: Leaf) -> ir.Expr:
    return build.op("eq", leaf.element[ROW], leaf.element[COLUMN])
