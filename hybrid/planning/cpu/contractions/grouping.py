"""Groups the rows that choose their matrix by data, as in a mixture of experts, so that each group is a contraction.

for n in range(count):                 for each matrix g, and each block of the rows that choose it:
    y[n] += x[n] @ w[expert[n]]            multiply those rows of x by w[g]
                                           add the products to their rows of y
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from hybrid.analysis.contractions import has_contraction
from hybrid.analysis.places import band, loops_on, statement_paths
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import accesses, allocated, find, loops_in, touched, variables, vars_of
from hybrid.planning.costs import CpuCosts
from hybrid.planning.schedule import Schedule, give_up, is_scheduled, outermost_loops
from hybrid.transforms.rewrites import Stage, Substitute
from hybrid.transforms.rewrites.sorting import Sort, is_lookup

_FEWEST_ROWS = 8  # in a group, on average
_MOST_ROWS = 384  # in a block
_GRANULE = 24  # rows, which make whole register tiles
_SMALLEST_SIDE = 16  # of a matrix


@dataclass(frozen=True)
class _Choice:
    matrices: ir.Buffer
    axis: int
    rows: list[ir.For]  # that the index varies with
    loops: list[ir.For]  # those, and any between them


def group_rows(schedule: Schedule, costs: CpuCosts) -> None:
    for nest in outermost_loops(schedule.program.body):
        for choice in () if is_scheduled(nest) else _chosen_matrices(costs, nest):
            with schedule.attempt():
                _group(schedule, costs, choice)
                break


def _chosen_matrices(costs: CpuCosts, nest: ir.For) -> Iterator[_Choice]:
    sums = [(stmt, loops_on(path)) for stmt, path in statement_paths((nest,)) if isinstance(stmt, ir.Update)]
    for update, around in sums:
        for use in (use for use in accesses(update) if len(use.indices) > 2 and touched(use.indices)):
            scalars = {stmt.buffer: stmt.value for stmt in find(nest, ir.Store) if not stmt.indices}
            for axis, index in enumerate(use.indices):
                index = scalars.get(index.buffer, index) if isinstance(index, ir.Load) else index
                rows = [loop for loop in around if loop.var in variables(index)]
                others = variables(use.indices[:axis] + use.indices[axis + 1 :])
                sides = [loop for loop in around if loop.var in others and costs.trips(loop) >= _SMALLEST_SIDE]
                is_shared = costs.trips(*rows) >= _FEWEST_ROWS * costs.typical(use.buffer.shape[axis])
                if rows and is_lookup(index, rows[0], ()) and is_shared and sides[1:] and not others & vars_of(rows):
                    yield _Choice(use.buffer, axis, rows, around[around.index(rows[0]) : around.index(rows[-1]) + 1])


def _group(schedule: Schedule, costs: CpuCosts, choice: _Choice) -> None:
    matrices, axis = choice.matrices, choice.axis
    names = schedule.perfect([loop.name for loop in choice.loops])
    outer = [name for name, loop in zip(names, choice.loops, strict=True) if loop in choice.rows]
    schedule.reorder([*outer, *(name for name in names if name not in outer)])
    average = costs.trips(*choice.rows) / costs.typical(matrices.shape[axis])
    row_bytes = sum(map(costs.bytes, allocated(schedule.loop(outer[-1]).body))) + costs.bytes(matrices) ** 0.5
    most = min(_MOST_ROWS, 1.25 * average, costs.target.l3_bytes / 4 / row_bytes)
    size = schedule.choices.size(f"rows of {outer[0]} in a block", _GRANULE * (int(most) // _GRANULE + 1), 1 << 12)
    schedule.apply(step := Sort(outer[0], len(outer), matrices.name, axis, size, schedule.fresh(f"{outer[0]}_sorted")))
    for nest in schedule.nests_in(step.rows):
        for product in _separated(schedule, nest) if loops_in(nest.body) else ():
            _make_dense(schedule, product)
    pieces = schedule.distribute(step.rows, lambda *pair: any(loops_in(loop.body) for loop in loops_in(pair)))
    if not any(len(schedule.band(piece)) > 1 and has_contraction(schedule.loop(piece)) for piece in pieces):
        give_up("its products cannot be taken out")


def _separated(schedule: Schedule, nest: ir.For) -> list[str]:
    """Two products in one nest, as a gradient has, each get their own."""
    loops = band(nest)
    if loops_in(loops[-1].body) or len({frozenset(variables(each.indices)) for each in find(nest, ir.Update)}) < 2:
        return [nest.name]
    for scalar in sorted(buffer.name for buffer in allocated(loops[-1].body)):
        schedule.tries(Substitute(nest.name, scalar))
    return schedule.distribute_nest([loop.name for loop in loops], lambda *_: True)


def _make_dense(schedule: Schedule, name: str) -> None:
    """The nest works on copies of the rows that it writes, which are sure to be apart."""
    nest = schedule.loop(name)
    writes = (use for use in accesses(nest) if not isinstance(use, ir.Load) and touched(use.indices))
    for buffer, use in {use.buffer: use for use in writes}.items():
        axes = tuple(axis for axis, index in enumerate(use.indices) if variables(index) & vars_of(loops_in((nest,))))
        step = Stage(name, buffer.name, schedule.fresh(f"{buffer.name}_rows"), axes)
        if not (isinstance(use, ir.Update) and schedule.tries(replace(step, partial=True))):
            schedule.tries(step)
