"""Brings a transposed convolution, however it is written, to the form of an ordinary one. Both planners call it.

A scatter becomes a gather before fusion, so that its fill and its epilogue can join it. The tests of remainders that
a strided gather has then become phases, which are a batch of plain convolutions with every second tap.
The groups of a grouped convolution become a batch too.
"""

from collections.abc import Iterator
from itertools import product

from hybrid.analysis.contractions import free_loops, is_contraction, tiled_reductions
from hybrid.analysis.lockstep import SHUFFLED_STRIDE
from hybrid.analysis.places import innermost, loops_on, statement_paths
from hybrid.analysis.scatters import Congruence, as_congruence, overlapping_axes
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.linear import Linear
from hybrid.ir.rebuilding import substitute
from hybrid.ir.traversal import (
    accesses,
    allocated_in,
    conjuncts,
    find,
    is_arithmetic,
    loops_in,
    results_of,
    variables,
)
from hybrid.planning.costs import Costs
from hybrid.planning.schedule import Schedule, give_up, is_scheduled, outermost_loops
from hybrid.planning.targets import Machine, Target
from hybrid.transforms.rewrites import Rectify, Simplify, Tighten
from hybrid.transforms.rewrites.guards import index_tests, is_ragged
from hybrid.transforms.rewrites.reindexing import Gather, Stride

_LONG_WINDOW = 32  # taps, that make a vector axis
_EDGE_SHARE = 8
_MOST_PHASES = 8  # along an axis; more are better taken as a row


def gather_scatters(schedule: Schedule, costs: Costs[Target]) -> None:
    for loop in loops_in(_nests(schedule)):
        if offset := _window_start(loop, {size for size, _ in schedule.program.sizes}):
            schedule.tries(Stride(loop.name, 1, offset))
    for position, test, _ in _congruences(schedule, costs):
        step, offset = test.solved(ir.Var(position)) or (1, build.ZERO)
        if step > 1 and not _picks_results(schedule.loop(position)):
            schedule.tries(Stride(position, step, offset))
    for names, first, axes in list(_scatters(schedule, costs)):
        with schedule.attempt(), schedule.optional(f"a gather for {names[first]}"):
            _gather(schedule, costs, names, first, axes)


def _nests(schedule: Schedule) -> list[ir.For]:
    return [nest for nest in outermost_loops(schedule.program.body) if not is_scheduled(nest)]


def _window_start(loop: ir.For, sizes: set[ir.Var]) -> ir.Expr | None:
    """For a sum over a clipped window, as `y[i : i + 3] += w` is, the index at which its weights begin."""
    starts = [start for start in linear.arguments("max", loop.start) if variables(start) and is_arithmetic(start)]
    if not starts or not all(isinstance(stmt, ir.Update) for stmt in innermost(loop)):
        return None
    indices = [index for use in accesses(loop.body) for index in use.indices]
    for start, stop, index in product(starts, linear.minimands(loop.stop), indices):
        differences = linear.sub(stop, start), linear.sub(linear.add(index, start), loop.var)
        if variables(differences) <= sizes and is_arithmetic(differences):
            return start
    return None


def _scatters(schedule: Schedule, costs: Costs[Target]) -> Iterator[tuple[list[str], int, tuple[int, ...]]]:
    """For each, the loops around it, the first of them that moves its window, and the axes that this moves along.

    Windows that lie side by side are no hindrance, except that the fill cannot join a product's tile.
    """
    for stmt, path in statement_paths(_nests(schedule)):
        if not (isinstance(stmt, ir.Update) and stmt.indices):
            continue
        loops = [loop for loop in loops_on(path) if stmt.buffer not in allocated_in(loop)]
        axes = overlapping_axes([use.indices for use in accesses(loops[-1:], stmt.buffer)], loops)
        if not axes and len(free := free_loops(stmt, path)) < len(loops) and is_contraction(stmt, free):
            axes = [axis for axis, index in enumerate(stmt.indices) if _is_tiled(costs, index, loops)]
        if moving := variables([stmt.indices[axis] for axis in axes]):
            yield [loop.name for loop in loops], [loop.var in moving for loop in loops].index(True), tuple(axes)


def _is_tiled(costs: Costs[Target], index: ir.Expr, loops: list[ir.For]) -> bool:
    steps = Linear.of(index).terms
    moving = sorted((loop for loop in loops if loop.var in steps), key=lambda loop: steps[loop.var])
    return len(moving) == 2 and costs.trips(moving[0]) == steps[moving[1].var] <= _MOST_PHASES


def _gather(schedule: Schedule, costs: Costs[Target], names: list[str], first: int, axes: tuple[int, ...]) -> None:
    """The loops from the `first` inward move the window. Those around them take part if they can."""
    target, *others = results_of(schedule.loop(names[first]).body)
    if others or any(schedule.is_ordered(schedule.loop(name)) for name in names[first:]):
        give_up("it is not only a scatter")
    for start in range(first + 1):
        with schedule.attempt():
            loops = _isolated(schedule, names[start:], target)
            before = {loop.name for loop in loops_in(schedule.program.body)}
            schedule.apply(Gather(loops[0], len(loops), axes))
            sweeps = [loop for loop in loops_in(schedule.program.body) if loop.name not in before]
            _bound_long_windows(schedule, costs, sweeps[len(axes) - 1])
            return
    give_up("it has no gather")


def _isolated(schedule: Schedule, names: list[str], target: ir.Buffer) -> list[str]:
    """Makes a perfect nest of the loops. A product whose results are scattered is stored first, by its own nest."""
    if len(schedule.band(names[0])) < len(names) and is_ragged(schedule.loop(names[0])):
        schedule.apply(Rectify(names[0]))
    if tiled_reductions(schedule.loop(names[0])):
        pieces = schedule.distribute(names[-1])
        names = [*names[:-1], next(each for each in pieces if accesses(schedule.loop(each), target))]
    return schedule.perfect(names)


def _bound_long_windows(schedule: Schedule, costs: Costs[Target], sweep: ir.For) -> None:
    """Where the edges are much of the row, as in a product of polynomials, each element takes just its own terms."""
    taps = [loop for loop in loops_in(sweep.body) if loop.var in variables(index_tests(sweep.body))]
    is_plain = not any(map(as_congruence, index_tests(sweep.body)))
    if is_plain and taps and costs.trips(taps[-1]) >= max(_LONG_WINDOW, costs.trips(sweep) // _EDGE_SHARE):
        strides = [costs.stride(use, taps[-1].var) for use in accesses(sweep)]
        if isinstance(costs.target, Machine) and any(abs(stride or 0) > SHUFFLED_STRIDE for stride in strides):
            give_up("its terms would lie along a diagonal")
        schedule.apply(Tighten(taps[-1].name))


def _congruences(schedule: Schedule, costs: Costs[Target]) -> Iterator[tuple[str, Congruence, list[str]]]:
    """Each test of a remainder, with the loop that goes furthest in it, and its loops inside that one.

    The program may change between one and the next.
    """

    def found() -> Iterator[tuple[str, Congruence, list[str]]]:
        for stmt, path in statement_paths(_nests(schedule)):
            tests = conjuncts(stmt.condition) if isinstance(stmt, ir.If) and not stmt.otherwise else []
            for test in filter(None, map(as_congruence, tests)):
                steps = Linear.of(test.value).terms
                loops = [loop for loop in loops_on(path) if loop.var in steps]
                if loops and is_arithmetic(test.value):
                    at = loops.index(max(loops, key=lambda loop: costs.trips(loop) * abs(steps[loop.var])))
                    yield loops[at].name, test, [loop.name for loop in loops[at + 1 :]]

    left = {position for position, _, _ in found()}
    while left and (first := next((each for each in found() if each[0] in left), None)):
        left.remove(first[0])
        yield first


def _picks_results(loop: ir.For) -> bool:
    """Whether each iteration has its own elements, and some loop inside it their terms."""
    indices = (i for result in results_of(loop.body) for use in accesses(loop, result) for i in use.indices)
    return bool(loops_in(loop.body)) and any(loop.var in Linear.of(index).terms for index in indices)


def split_phases(schedule: Schedule, costs: Costs[Target]) -> None:
    """With `i` as `2 * p + phase`, which taps pass `(i - tap) % 2 == 0` depends on the phase alone."""
    for position, test, taps in _congruences(schedule, costs):
        with schedule.attempt():
            if not taps or test.modulus > costs.trips(schedule.loop(position)):
                give_up("it has no taps, or too few positions")
            start, tap = schedule.loop(position).start, ir.Var(taps[-1])
            _, phase = schedule.split(position, test.modulus, "step", "phase")
            value = substitute(test.value, {ir.Var(position): linear.add(start, ir.Var(phase))})
            step, offset = Congruence(linear.add(value), test.modulus).solved(tap) or give_up("it is not linear")
            if test.modulus <= _MOST_PHASES:  # every phase then counts its taps from zero
                offset = build.op("mod", offset, ir.Const(step))
            schedule.apply(Stride(tap.name, step, offset))


def split_groups(schedule: Schedule, costs: Costs[Target], name: str) -> str:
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
