"""Splits the adjoint of a strided convolution, `dx[2 * i + r] += v(i, r)`, into one gather for each remainder of `r`.

The taps of one remainder reach every second cell, in steps of one. As a single gather, most terms would be zero.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

from hybrid.analysis.places import Place
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.linear import Linear
from hybrid.ir.traversal import Names, accesses, clone, redirect, substitute, variables
from hybrid.transforms.autodiff.gathers import as_gather, overlapping_axes

_MOST_PHASES = 9  # each is a nest to compile


@dataclass(frozen=True)
class _Phase:
    """Every `step`th tap of an axis, which `taps` counts from zero."""

    axis: int
    step: int
    taps: ir.For
    first_tap: int
    first_cell: int
    index: ir.Expr  # among the cells that the phase reaches


def in_phases(
    place: Place, loops: Sequence[ir.For], target: ir.Buffer, body: ir.Block, names: Names
) -> ir.Block | None:
    """The loops make a rectangular nest around the body, which only adds to the target."""
    cell, *others = (update.indices for update in accesses(body, target))
    by_axis = [phases for axis in overlapping_axes([cell], loops) if (phases := _phases(loops, cell, axis))]
    combinations = list(product(*by_axis))
    if others or not by_axis or len(combinations) > _MOST_PHASES:
        return None
    nests = [_gather(place, loops, target, body, phases, names) for phases in combinations]
    return None if None in nests else tuple(stmt for nest in nests for stmt in clone(nest or (), names))


def _phases(loops: Sequence[ir.For], cell: tuple[ir.Expr, ...], axis: int) -> list[_Phase]:
    form, by_counter = Linear.of(cell[axis]), {loop.var: loop for loop in loops}
    match sorted(form.terms.items(), key=lambda term: term[1]):
        case [(ir.Var() as tap, 1), (ir.Var() as position, step)] if step > 1 and {tap, position} <= by_counter.keys():
            taps = by_counter[tap]
        case _:
            return []
    if not (isinstance(taps.start, ir.Const) and isinstance(taps.stop, ir.Const)):
        return []
    every = range(int(taps.start.value), int(taps.stop.value))
    if len(every) <= step or tap in variables(cell[:axis] + cell[axis + 1 :]):
        return []
    phases = []
    for number, first_tap in enumerate(every[:step]):
        shift, first_cell = divmod(first_tap + form.constant, step)
        own = replace(taps, start=build.ZERO, stop=ir.Const(len(every[number::step])))
        phases.append(_Phase(axis, step, own, first_tap, first_cell, linear.add(position, tap, shift)))
    return phases


def _gather(
    place: Place, loops: Sequence[ir.For], target: ir.Buffer, body: ir.Block, phases: Sequence[_Phase], names: Names
) -> ir.Block | None:
    """The gather is made for a tensor of only the cells that the phases reach, and then pointed at the target."""
    by_axis, taps = {phase.axis: phase for phase in phases}, {phase.taps.var: phase.taps for phase in phases}
    shape = tuple(
        linear.ceil_div(linear.sub(extent, phase.first_cell), phase.step) if (phase := by_axis.get(axis)) else extent
        for axis, extent in enumerate(target.shape)
    )
    part = ir.Buffer(names.fresh(f"{target.name}_phase"), target.dtype, shape)

    def in_part(indices: tuple[ir.Expr, ...]) -> tuple[ir.Expr, ...]:
        return tuple(by_axis[axis].index if axis in by_axis else index for axis, index in enumerate(indices))

    def in_target(indices: tuple[ir.Expr, ...]) -> tuple[ir.Expr, ...]:
        return tuple(
            linear.add(linear.mul(index, phase.step), phase.first_cell) if (phase := by_axis.get(axis)) else index
            for axis, index in enumerate(indices)
        )

    values = {phase.taps.var: linear.add(linear.mul(phase.taps.var, phase.step), phase.first_tap) for phase in phases}
    scatter = redirect(substitute(body, values), target, part, in_part)
    gather = as_gather(place, [taps.get(loop.var, loop) for loop in loops], part, scatter, names)
    return gather and redirect(gather, part, target, in_target)
