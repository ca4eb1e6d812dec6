"""Turns the scatter that is a stencil's or a convolution's adjoint, `dx[i + r] += v(i, r)`, into a gather.

With `p = i + r` as the counter, each cell is summed by one iteration, so the loop can run in vectors and on threads.
"""

from collections.abc import Sequence
from dataclasses import replace

from hybrid.analysis.bounds import proves, proves_less, stays_in_range
from hybrid.analysis.places import Place, nested
from hybrid.analysis.regions import hull, stretch_of
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.linear import Linear
from hybrid.ir.traversal import (
    Names,
    clone,
    conjuncts,
    find,
    is_arithmetic,
    may_fault,
    substitute,
    touched,
    transform,
    variables,
)
from hybrid.transforms.autodiff.maps import Indices
from hybrid.transforms.autodiff.pruning import pruned
from hybrid.transforms.autodiff.recorder import typical_cells

_LONGEST_STEP = 4  # of a strided scatter; as a gather, only one in this many of its terms is not zero
_MOST_TERMS = 32  # updates that are written out, each with its own copy of what it needs


def overlapping_axes(cells: Sequence[Indices], loops: Sequence[ir.For]) -> list[int]:
    """The axes along which different iterations reach the same cells, by shifted or sliding indices."""
    counters = {loop.var for loop in loops}
    return [
        axis
        for axis, indices in enumerate(zip(*cells, strict=True))
        if not touched(indices)
        and all(moving := [counters & Linear.of(index).terms.keys() for index in indices])
        and (len(set(indices)) > 1 or len(moving[0]) > 1)
    ]


def as_gather(
    place: Place, loops: Sequence[ir.For], target: ir.Buffer, body: ir.Block, names: Names
) -> ir.Block | None:
    """The loops make a rectangular nest around the body, which only adds to the target."""
    updates = [update for update in find(body, ir.Update) if update.buffer == target]
    cells = [update.indices for update in updates]
    axes = overlapping_axes(cells, loops)
    pivots = {axis: pivot for axis in axes if (pivot := _pivot(place, loops, cells, axis))}
    sweeps = {axis: sweep for axis in pivots if (sweep := _sweep(place, loops, target, cells, axis, names))}
    new_cells = {tuple(sweeps[a].var if a in sweeps else index for a, index in enumerate(cell)) for cell in cells}
    if not axes or len(sweeps) < len(axes) or len(new_cells) > 1 or len(updates) > _MOST_TERMS or may_fault(cells[0]):
        return None
    [cell] = new_cells
    swapped = {pivots[axis].var: sweeps[axis] for axis in axes}
    outer = [swapped.get(loop.var, loop) for loop in loops]
    free = [loop for loop in outer if loop.var in variables(cell)]
    summed = [loop for loop in outer if loop.var not in variables(cell)]
    within = place.within(*free, *summed)
    if touched(cell) or not stays_in_range(place.within(*free), [ir.Store(target, cell, build.const(0, target.dtype))]):
        return None
    total = ir.Buffer(names.fresh(f"{target.name}_sum"), target.dtype)
    terms: list[ir.Stmt] = []
    for update in updates:
        solved = {pivots[axis].var: _solved(update.indices[axis], pivots[axis], sweeps[axis].var) for axis in axes}
        values = {counter: value for counter, (value, _) in solved.items()}
        tests = [test for _, own in solved.values() for test in own]
        terms += _under(
            within,
            {sweep.var for sweep in sweeps.values()},
            tests,
            clone(substitute(_alone(body, update, total), values), names),
        )
    start = (ir.Allocate(total), ir.Store(total, (), build.const(0, total.dtype)))
    return nested(free, (*start, *nested(summed, terms), replace(updates[0], indices=cell, value=ir.Load(total))))


def _pivot(place: Place, loops: Sequence[ir.For], cells: Sequence[Indices], axis: int) -> ir.For | None:
    """The longest loop that moves along the axis, if it moves along no other, in steps that make its cells overlap."""
    moving = [loop for loop in loops if loop.var in variables([cell[axis] for cell in cells])]
    pivot = max(moving, key=lambda loop: typical_cells(place, (linear.extent(loop),)))
    steps = {linear.slope(cell[axis], pivot.var) for cell in cells}
    if any(pivot.var in variables(cell[:axis] + cell[axis + 1 :]) for cell in cells):
        return None
    if steps <= {ir.Const(1), ir.Const(-1)}:
        return pivot
    match list(steps):
        case [ir.Const(step)] if 1 < step <= _LONGEST_STEP:
            starts = (substitute(cell[axis], {pivot.var: build.ZERO}) for cell in cells)
            window = hull(place, [stretch_of(place, start, loops) for start in starts])
            return pivot if window and typical_cells(place, (window.length,)) > step else None
    return None


def _sweep(
    place: Place, loops: Sequence[ir.For], target: ir.Buffer, cells: Sequence[Indices], axis: int, names: Names
) -> ir.For | None:
    """A loop over the cells that the updates can reach on an axis."""
    stretch = hull(place, [stretch_of(place, cell[axis], loops) for cell in cells])
    if stretch is None:
        return None
    start, stop, extent = stretch.low, linear.add(stretch.high, 1), target.shape[axis]
    start = build.ZERO if proves_less(place, start, build.ONE) else build.op("max", start, build.ZERO)
    stop = extent if proves_less(place, extent, stop, or_equal=True) else build.op("min", stop, extent)
    return ir.For(ir.Var(names.fresh("cell")), start, stop, ())


def _solved(index: ir.Expr, loop: ir.For, position: ir.Var) -> tuple[ir.Expr, list[ir.Expr]]:
    """The value of the loop's counter for which the index is the position, and the tests that there is one."""
    step, value = linear.slope(index, loop.var), linear.sub(position, substitute(index, {loop.var: build.ZERO}))
    assert isinstance(step, ir.Const)
    tests = []
    if step.value > 1:
        tests.append(build.op("eq", build.op("mod", value, step), build.ZERO))
        value = build.op("floordiv", value, step)
    else:
        value = linear.mul(value, step)
    return value, [*tests, build.op("le", loop.start, value), build.op("lt", value, loop.stop)]


def _alone(body: ir.Block, update: ir.Update, total: ir.Buffer) -> ir.Block:
    """What one of the updates needs, with a scalar in place of its cell."""
    others = iter([each is not update for each in find(body, ir.Update) if each.buffer == update.buffer])

    def change(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt | ir.Block:
        if isinstance(node, ir.Update) and node.buffer == update.buffer:
            return () if next(others) else replace(node, buffer=total, indices=())
        return node

    return pruned(transform(body, change), {total})


def _under(place: Place, swept: set[ir.Var], tests: list[ir.Expr], block: ir.Block) -> ir.Block:
    """Runs the block only where the tests hold. Padding with zeros instead would make NaN of an infinite weight."""
    while len(block) == 1 and isinstance(branch := block[0], ir.If) and not branch.otherwise:
        own = conjuncts(branch.condition)
        if not is_arithmetic(own) or not all(variables(test) & swept for test in own):
            break
        tests, block = tests + own, branch.then
    condition = build.all_of(test for test in tests if not proves(place, test))
    return block if condition == build.TRUE else (ir.If(condition, block),)
