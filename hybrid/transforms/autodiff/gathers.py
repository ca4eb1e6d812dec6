"""Turns the scatter that is a stencil's or a convolution's adjoint, `dx[i + r] += v(i, r)`, into a gather.

With `p = i + r` as the loop variable, each element is summed by one iteration, so the loop can use vectors and threads.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations, pairwise, product

from hybrid.analysis.bounds import is_in_range, proves, proves_less
from hybrid.analysis.places import Place, nested
from hybrid.analysis.regions import hull, stretch_of
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.linear import Linear
from hybrid.ir.nodes import Indices
from hybrid.ir.rebuilding import Names, clone, map_accesses, redirect, substitute
from hybrid.ir.traversal import accesses, conjuncts, find, is_arithmetic, may_fault, touched, variables, vars_of
from hybrid.transforms.autodiff.pruning import pruned
from hybrid.transforms.autodiff.tapes import typical_elements

_LONGEST_STEP = 4  # of a strided scatter; as a gather, only one in this many of its terms is not zero
_MOST_TERMS = 32  # updates that are written out, each with its own copy of what it needs
_MOST_PHASES = 9  # each is a nest to compile


def overlapping_axes(elements: Sequence[Indices], loops: Sequence[ir.For]) -> list[int]:
    """The axes along which different iterations reach the same elements, by shifted or sliding indices."""
    loop_vars = {loop.var for loop in loops}
    return [
        axis
        for axis, indices in enumerate(zip(*elements, strict=True))
        if not touched(indices)
        and all(loop_vars & Linear.of(index).terms.keys() for index in indices)
        and (_slides(indices[0], loops) or not all(_are_apart(*pair, loops) for pair in combinations(set(indices), 2)))
    ]


def _slides(index: ir.Expr, loops: Sequence[ir.For]) -> bool:
    """Whether it moves with several loops, other than by whole tiles, as `8 * i + j` does where `j < 8`."""
    steps = Linear.of(index).terms
    moving = sorted((loop for loop in loops if loop.var in steps), key=lambda loop: abs(steps[loop.var]))
    for inner, outer in pairwise(moving):
        lengths = [
            n.value for n in linear.minimands(linear.distance(inner.start, inner.stop)) if isinstance(n, ir.Const)
        ]
        if not lengths or min(lengths) * abs(steps[inner.var]) > abs(steps[outer.var]):
            return True
    return False


def _are_apart(first: ir.Expr, second: ir.Expr, loops: Sequence[ir.For]) -> bool:
    """Whether two indices sweep slices that lie side by side, as `j` and `j + n` do, or that interleave."""
    moving, shift = [loop for loop in loops if loop.var in variables((first, second))], linear.sub(first, second)
    step = linear.slope(first, moving[0].var)
    if moving[1:] or moving[0].var in variables(shift) or not (isinstance(step, ir.Const) and step.value):
        return False
    if isinstance(shift, ir.Const) and shift.value % step.value:
        return True
    length = linear.mul(linear.extent(moving[0]), abs(int(step.value)))
    gaps = (Linear.of(linear.sub(linear.mul(shift, sign), length)) for sign in (1, -1))
    return any(min([gap.constant, *gap.terms.values()]) >= 0 for gap in gaps)


def as_gather(
    place: Place, loops: Sequence[ir.For], target: ir.Buffer, body: ir.Block, names: Names
) -> ir.Block | None:
    """The loops make a rectangular nest around the body, which only adds to the target."""
    updates = [update for update in find(body, ir.Update) if update.buffer == target]
    elements = [update.indices for update in updates]
    axes = overlapping_axes(elements, loops)
    pivots = {axis: pivot for axis in axes if (pivot := _pivot(place, loops, elements, axis))}
    sweeps = {axis: sweep for axis in pivots if (sweep := _sweep(place, loops, target, elements, axis, names))}
    element, *others = {tuple(sweeps[a].var if a in sweeps else i for a, i in enumerate(each)) for each in elements}
    if not axes or len(sweeps) < len(axes) or others or len(updates) > _MOST_TERMS or may_fault(elements[0]):
        return None
    swapped = {pivots[axis].var: sweeps[axis] for axis in axes}
    outer = [swapped.get(loop.var, loop) for loop in loops]
    free = [loop for loop in outer if loop.var in variables(element)]
    summed = [loop for loop in outer if loop.var not in variables(element)]
    within = place.within(*free, *summed)
    if touched(element) or not is_in_range(place.within(*free), ir.Load(target, element)):
        return None
    total = ir.Buffer(names.fresh(f"{target.name}_sum"), target.dtype)
    terms: list[ir.Stmt] = []
    for update in updates:
        solved = {pivots[axis].var: _solved(update.indices[axis], pivots[axis], sweeps[axis].var) for axis in axes}
        values = {loop_var: value for loop_var, (value, _) in solved.items()}
        tests = [test for _, own in solved.values() for test in own]
        term = clone(substitute(_alone(body, update, total), values), names)
        terms += _under(within, vars_of(sweeps.values()), tests, term)
    start = (ir.Allocate(total), ir.Store(total, (), build.const(0, total.dtype)))
    return nested(free, (*start, *nested(summed, terms), replace(updates[0], indices=element, value=ir.Load(total))))


def _pivot(place: Place, loops: Sequence[ir.For], elements: Sequence[Indices], axis: int) -> ir.For | None:
    """The longest loop that moves along the axis, if it moves along no other, in steps that make windows overlap."""
    moving = [loop for loop in loops if loop.var in variables([element[axis] for element in elements])]
    pivot = max(moving, key=lambda loop: typical_elements(place, (linear.extent(loop),)))
    steps = {linear.slope(element[axis], pivot.var) for element in elements}
    if any(pivot.var in variables(element[:axis] + element[axis + 1 :]) for element in elements):
        return None
    if steps <= {ir.Const(1), ir.Const(-1)}:
        return pivot
    match list(steps):
        case [ir.Const(step)] if 1 < step <= _LONGEST_STEP:
            starts = (substitute(element[axis], {pivot.var: build.ZERO}) for element in elements)
            window = hull(place, [stretch_of(place, start, loops) for start in starts])
            return pivot if window and typical_elements(place, (window.length,)) > step else None
    return None


def _sweep(
    place: Place, loops: Sequence[ir.For], target: ir.Buffer, elements: Sequence[Indices], axis: int, names: Names
) -> ir.For | None:
    """A loop over the elements that the updates can reach on an axis."""
    stretch = hull(place, [stretch_of(place, element[axis], loops) for element in elements])
    if stretch is None:
        return None
    start, stop, extent = stretch.low, linear.add(stretch.high, 1), target.shape[axis]
    start = build.ZERO if proves_less(place, start, build.ONE) else build.op("max", start, build.ZERO)
    stop = extent if proves_less(place, extent, stop, or_equal=True) else build.op("min", stop, extent)
    return ir.For(ir.Var(names.fresh("element")), start, stop, ())


def _solved(index: ir.Expr, loop: ir.For, position: ir.Var) -> tuple[ir.Expr, list[ir.Expr]]:
    """The value of the loop's variable for which the index is the position, and the tests that there is one."""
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
    """What one of the updates needs, with a scalar in place of its element."""
    others = iter([each is not update for each in accesses(body, update.buffer)])
    alone = map_accesses(body, update.buffer, lambda u: () if next(others) else replace(u, buffer=total, indices=()))
    return pruned(alone, {total})


def _under(place: Place, swept: set[ir.Var], tests: list[ir.Expr], block: ir.Block) -> ir.Block:
    """Runs the block only where the tests hold. Padding with zeros instead would make NaN of an infinite weight."""
    while len(block) == 1 and isinstance(branch := block[0], ir.If) and not branch.otherwise:
        own = conjuncts(branch.condition)
        if not is_arithmetic(own) or not all(variables(test) & swept for test in own):
            break
        tests, block = tests + own, branch.then
    condition = build.all_of(test for test in tests if not proves(place, test))
    return block if condition == build.TRUE else (ir.If(condition, block),)


@dataclass(frozen=True)
class _Phase:
    """Every `step`th tap of an axis, which `taps` counts from zero."""

    axis: int
    step: int
    taps: ir.For
    first_tap: int
    first_element: int
    index: ir.Expr  # among the elements that the phase reaches


def in_phases(
    place: Place, loops: Sequence[ir.For], target: ir.Buffer, body: ir.Block, names: Names
) -> ir.Block | None:
    """Splits a strided convolution's adjoint, `dx[2 * i + r] += v(i, r)`, into a gather for each remainder of `r`.

    The taps of one remainder reach every second element, in steps of one. In a single gather most terms would be zero.
    The loops make a rectangular nest around the body, which only adds to the target.
    """
    element, *others = (update.indices for update in accesses(body, target))
    by_axis = [phases for axis in overlapping_axes([element], loops) if (phases := _phases(loops, element, axis))]
    combinations = list(product(*by_axis))
    if others or not by_axis or len(combinations) > _MOST_PHASES:
        return None
    nests = [_gather(place, loops, target, body, phases, names) for phases in combinations]
    return None if None in nests else tuple(stmt for nest in nests for stmt in clone(nest or (), names))


def _phases(loops: Sequence[ir.For], element: tuple[ir.Expr, ...], axis: int) -> list[_Phase]:
    form, by_loop_var = Linear.of(element[axis]), {loop.var: loop for loop in loops}
    match sorted(form.terms.items(), key=lambda term: term[1]):
        case [(ir.Var() as tap, 1), (ir.Var() as position, step)] if step > 1 and {tap, position} <= by_loop_var.keys():
            taps = by_loop_var[tap]
        case _:
            return []
    if not (isinstance(taps.start, ir.Const) and isinstance(taps.stop, ir.Const)):
        return []
    every = range(int(taps.start.value), int(taps.stop.value))
    if len(every) <= step or tap in variables(element[:axis] + element[axis + 1 :]):
        return []
    phases = []
    for number, first_tap in enumerate(every[:step]):
        shift, first_element = divmod(first_tap + form.constant, step)
        own = replace(taps, start=build.ZERO, stop=ir.Const(len(every[number::step])))
        phases.append(_Phase(axis, step, own, first_tap, first_element, linear.add(position, tap, shift)))
    return phases


def _gather(
    place: Place, loops: Sequence[ir.For], target: ir.Buffer, body: ir.Block, phases: Sequence[_Phase], names: Names
) -> ir.Block | None:
    """The gather is made for a tensor of only the elements that the phases reach, and then pointed at the target."""
    by_axis, taps = {phase.axis: phase for phase in phases}, {phase.taps.var: phase.taps for phase in phases}
    shape = tuple(
        linear.ceil_div(linear.sub(extent, phase.first_element), phase.step) if (phase := by_axis.get(axis)) else extent
        for axis, extent in enumerate(target.shape)
    )
    part = ir.Buffer(names.fresh(f"{target.name}_phase"), target.dtype, shape)

    def in_part(indices: tuple[ir.Expr, ...]) -> tuple[ir.Expr, ...]:
        return tuple(by_axis[axis].index if axis in by_axis else index for axis, index in enumerate(indices))

    def in_target(indices: tuple[ir.Expr, ...]) -> tuple[ir.Expr, ...]:
        return tuple(
            linear.add(linear.mul(index, phase.step), phase.first_element) if (phase := by_axis.get(axis)) else index
            for axis, index in enumerate(indices)
        )

    values = {phase.taps.var: linear.add(linear.mul(phase.taps.var, phase.step), phase.first_tap) for phase in phases}
    scatter = redirect(substitute(body, values), target, part, in_part)
    gather = as_gather(place, [taps.get(loop.var, loop) for loop in loops], part, scatter, names)
    return gather and redirect(gather, part, target, in_target)
