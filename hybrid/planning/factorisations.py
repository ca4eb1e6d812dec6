"""The ways to part a factorisation's work by pivots, rows and columns, for both planners."""

from collections.abc import Callable, Sequence
from itertools import takewhile

from hybrid.analysis.factorisations import COLUMN, ROW, Factorisation, Leaf, placed_leaves
from hybrid.analysis.places import Place, loops_on
from hybrid.analysis.regions import tightest_range
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import allocated, find, loops_in, touched, variables, written
from hybrid.planning.schedule import Schedule, give_up
from hybrid.transforms.rewrites import Expand, Group, Separate, Shift
from hybrid.transforms.rewrites.regrouping import torn_buffers


def batch_of_matrices(schedule: Schedule, name: str) -> tuple[list[ir.For], ir.For, Place]:
    """The independent loops that choose a matrix, and the nest that works on one."""
    loops = schedule.band(name)
    batch = schedule.leading_parallel(list(takewhile(_chooses_matrix, loops[:-1])))
    _count_elements(schedule, loops[len(batch)])
    return batch, *schedule.find(loops[len(batch)].name)


def _chooses_matrix(loop: ir.For) -> bool:
    return any(loop.var in variables(load.indices[:ROW]) for load in find(loop, ir.Load))


def _count_elements(schedule: Schedule, nest: ir.For) -> None:
    """A loop over a slice that starts at the pivot, as in `x[k + 1:] -= ...`, takes its elements' own numbers."""
    for loop in loops_in(nest.body):
        match loop.body:
            case (ir.Update(buffer, (*_, index)),) if buffer in touched(find(nest, ir.Load)):
                if variables(start := linear.sub(index, loop.var)) == {nest.var}:
                    schedule.apply(Shift(loop.name, start))


class Regrouping:
    def __init__(self, schedule: Schedule, form: Factorisation) -> None:
        self._schedule, self._form = schedule, form

    def by_pivots(self, name: str, size: int, suffix: str) -> Group:
        """Looks right: a block of pivots finishes its own elements, and hands its terms to all later ones at once."""
        form = self._form
        return self.group(
            name, lambda leaf: linear.mul(leaf.pivot, form.sign) if leaf.pivot else form.key(leaf), size, suffix
        )

    def trailing(self, name: str, blocks: Group) -> str | None:
        """Gives a nest of their own to the terms for the elements that later blocks finish."""
        end = linear.add(blocks.corner, blocks.size)
        return self.separate(name, [build.op("lt", self._form.key(leaf), end) for leaf in self.leaves(name)], "later")

    def panels(self, name: str, blocks: Group) -> dict[int, str]:
        """Leaves the nest its square on the diagonal. Gives those below it and to its right, by their free axes."""
        form, end, found = self._form, linear.add(blocks.corner, blocks.size), {}
        for axis, suffix in ((ROW, "below"), (COLUMN, "right")) if len(form.ordered) > 1 else ():
            tests = [build.op("lt", form.along(leaf, axis), end) for leaf in self.leaves(name)]
            if beside := self.separate(name, tests, suffix):
                found[axis] = beside
        return found

    def in_strips(self, name: str, axis: int, size: int) -> str:
        return self.group(name, lambda leaf: self._form.along(leaf, axis), size, "strip").outer

    def leaves(self, name: str) -> list[Leaf]:
        return placed_leaves(self._schedule.loop(name), self._form.results) or give_up("a part of it has no results")

    def group(self, name: str, key: Callable[[Leaf], ir.Expr], size: int, suffix: str) -> Group:
        schedule = self._schedule
        sites = [(key(leaf), leaf.path) for leaf in self.leaves(name)]
        reach = tightest_range(schedule.find(name)[1], sites) or give_up("its elements have no known limits")
        step = Group(name, tuple(key for key, _ in sites), *reach, size, schedule.fresh(f"{name}_{suffix}"))
        self._regroup(step)
        return step

    def separate(self, name: str, tests: Sequence[ir.Expr], suffix: str) -> str | None:
        step = Separate(name, tuple(tests), self._schedule.fresh(f"{name}_{suffix}"))
        self._regroup(step)
        return step.second if any(loop.name == step.second for loop in loops_in(self._schedule.program.body)) else None

    def _regroup(self, step: Group | Separate) -> None:
        """A temporary that several groups would need first gets an element an iteration, laid out like a result."""
        for buffer, path in torn_buffers(self._schedule.loop(step.loop), step.keys):
            if len(buffer.shape) + len(loops_on(path)) > len((ROW, COLUMN)):
                give_up(f"{buffer.name} would outgrow the matrix")
            user = next(leaf for leaf in self.leaves(step.loop) if buffer in touched(leaf.stmt))
            for rank, loop in enumerate(reversed(loops_on(path)), len(buffer.shape)):
                axis = rank if loop.var in variables(user.element[COLUMN]) else 0
                self._schedule.apply(Expand(loop.name, buffer.name, axis, aligned=True))
        self._schedule.apply(step)


def starts_a_sum(leaf: Leaf, later: list[Leaf], nest: ir.For) -> bool:
    if not isinstance(store := leaf.stmt, ir.Store):
        return False
    summed = any(each.pivot and store.buffer in written((each.stmt,)) for each in later)
    return summed and (store.buffer in allocated(nest.body) or not touched(store.value) & written((nest,)))
