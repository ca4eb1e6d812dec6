"""Changes of a loop's variable: to the element that a scatter reaches, or to the iterations that pass a test."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from hybrid.analysis.bounds import greatest, is_in_range, least, proves
from hybrid.analysis.dependence import carried, sole_reducer
from hybrid.analysis.places import Guard, Path, Place, band, loops_on, map_statements, nested, statement_paths
from hybrid.analysis.ranges import LARGEST_SIZE, Ranges
from hybrid.analysis.regions import hull, stretch_of, tightest_range
from hybrid.ir import build, linear, traversal
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64
from hybrid.ir.linear import Linear
from hybrid.ir.nodes import Indices
from hybrid.ir.operators import may_reorder
from hybrid.ir.printer import show
from hybrid.ir.rebuilding import Names, clone, map_accesses, map_operands, replace_each, substitute
from hybrid.ir.traversal import accesses, bounds_of, conjuncts, is_arithmetic, may_fault, touched, variables, vars_of
from hybrid.transforms.passes.guards import guarded
from hybrid.transforms.passes.scalars import without_unread
from hybrid.transforms.passes.simplify import simplify_block
from hybrid.transforms.rewrites.guards import is_work
from hybrid.transforms.rewrites.step import Step, replace_loop

_LONGEST_STEP = 4  # of a scatter with several updates or loops of taps, whose remainders no one stride can skip
_MOST_TERMS = 32  # updates that are written out, each with its own copy of what it needs


@dataclass(frozen=True)
class Gather(Step):
    """A scatter of windows runs over the elements that it reaches, so that each has one iteration's terms.

    for i in range(n):                    for p in range(2 * n + 1):
        for a in range(3):                    for a in range(3):
            y[2 * i + a] += f(i, a)               if (p - a) % 2 == 0 and 0 <= (p - a) // 2 < n:
                                                      y[p] += f((p - a) // 2, a)
    """

    depth: int  # how many loops of the perfect nest take part
    axes: tuple[int, ...]  # of the tensor, that get loops of their own
    summary = "turn the scatter in {loop} into a gather"

    def rewrite(self, program: ir.Program, nest: ir.For, place: Place) -> ir.Program:
        loops = band(nest)[: max(1, self.depth)]
        self.editable(program, loops[-1].name)
        results = traversal.results_of(nest.body)
        if len(results) != 1 or not sole_reducer(accesses(nest, target := results[0])):
            raise self.refusal("it does more than accumulate into one tensor", nest)
        if not may_reorder(target.dtype, program.strict):
            raise self.refusal("strict=True keeps the order of its terms", nest)
        if may_fault(nest) or touched(bounds_of(loops)) or variables(bounds_of(loops)) & vars_of(loops):
            raise self.refusal("it can fault, or its loops do not make a rectangle", nest)
        if not (gather := as_gather(place, loops, target, self.axes, loops[-1].body, Names(program))):
            raise self.refusal("an element does not tell which iterations reach it", nest)
        return replace_loop(program, self.loop, *nested(gather.free, gather.terms))


@dataclass(frozen=True)
class Gathered:
    free: list[ir.For]  # the loops over elements
    element: Indices
    terms: ir.Block  # all of the element's updates


def as_gather(
    place: Place, loops: Sequence[ir.For], target: ir.Buffer, axes: Collection[int], body: ir.Block, names: Names
) -> Gathered | None:
    """The loops make a rectangular nest around the body, which only accumulates into the target."""
    updates = accesses(body, target)
    elements = [update.indices for update in updates]
    if not set(axes) <= set(range(len(target.shape))):
        return None
    pivots = {axis: pivot for axis in axes if (pivot := _pivot(place, loops, elements, axis))}
    sweeps = {axis: sweep for axis in pivots if (sweep := _sweep(place, loops, target, elements, axis, names))}
    element, *others = {tuple(sweeps[a].var if a in sweeps else i for a, i in enumerate(each)) for each in elements}
    if not axes or len(sweeps) < len(set(axes)) or others or len(updates) > _MOST_TERMS or not is_arithmetic(element):
        return None
    if may_fault(elements[0]) or variables([i for each in elements for i in each]) & vars_of(traversal.loops_in(body)):
        return None
    swapped = {pivots[axis].var: sweeps[axis] for axis in axes}
    outer = [swapped.get(loop.var, loop) for loop in loops]
    free = [loop for loop in outer if loop.var in variables(element)]
    summed = [loop for loop in outer if loop.var not in variables(element)]
    if not is_in_range(place.within(*free), ir.Load(target, element)):
        return None
    within, terms = place.within(*free, *summed), list[ir.Stmt]()
    for number, indices in enumerate(elements):
        values, tests = {}, list[ir.Expr]()
        for axis, pivot in pivots.items():
            if not (solution := linear.solved(indices[axis], pivot.var, sweeps[axis].var)):
                return None
            value, remainder = solution
            values[pivot.var] = value
            tests += [] if remainder == build.ZERO else [build.op("eq", remainder, build.ZERO)]
            tests += build.op("le", pivot.start, value), build.op("lt", value, pivot.stop)
        if any(map(within.ranges.overflows, tests)):
            return None
        term = _alone(body, target, number, element, place.ranges.within(*loops))
        terms += _under(within, vars_of(sweeps.values()), tests, clone(substitute(term, values), names))
    return Gathered(free, element, nested(summed, terms))


def _pivot(place: Place, loops: Sequence[ir.For], elements: Sequence[Indices], axis: int) -> ir.For | None:
    """The loop that goes furthest along the axis, if it does so in even steps and moves along no other."""
    typical = Ranges.typical(place.program).within(*place.ranges.loops.values())
    indices = {element[axis] for element in elements}
    moving = [loop for loop in loops if loop.var in variables([*indices])]

    def reach(loop: ir.For) -> int:
        step = typical.interval(linear.slope(elements[0][axis], loop.var) or build.ONE)
        return max(map(abs, step)) * (typical.interval(linear.extent(loop))[1] - 1)

    pivot = max(reversed(moving), key=reach, default=None)
    if pivot is None or any(pivot.var in variables(element[:axis] + element[axis + 1 :]) for element in elements):
        return None
    steps = {linear.slope(index, pivot.var) for index in indices}
    match list(steps):
        case [ir.Const(step)] if step > 1:
            return pivot if step <= _LONGEST_STEP or (len(indices), len(moving)) == (1, 2) else None
    return pivot if steps <= {build.ONE, ir.Const(-1)} else None


def _sweep(
    place: Place, loops: Sequence[ir.For], target: ir.Buffer, elements: Sequence[Indices], axis: int, names: Names
) -> ir.For | None:
    """A loop over the elements that the updates can reach on an axis."""
    stretch = hull(place, [stretch_of(place, element[axis], loops) for element in elements])
    if stretch is None:
        return None
    start, stop = (
        greatest(place, build.ZERO, stretch.low),
        least(place, target.shape[axis], linear.add(stretch.high, 1)),
    )
    span = next((loop.span for loop in loops if loop.var in variables(elements[0][axis])), None)
    return ir.For(ir.Var(names.fresh("element")), start, stop, (), span=span)


def _alone(body: ir.Block, target: ir.Buffer, number: int, element: Indices, ranges: Ranges) -> ir.Block:
    """What one of the target's updates needs, with that pointed at the element."""
    is_kept = iter([at == number for at in range(len(accesses(body, target)))])
    alone = map_accesses(body, target, lambda update: replace(update, indices=element) if next(is_kept) else ())
    return without_unread(simplify_block(alone, ranges), traversal.allocated(body))


def _under(place: Place, swept: set[ir.Var], tests: list[ir.Expr], block: ir.Block) -> ir.Block:
    """Runs the block only where the tests hold. Padding with zeros instead would make NaN of an infinite weight."""
    while len(block) == 1 and isinstance(branch := block[0], ir.If) and not branch.otherwise:
        own = conjuncts(branch.condition)
        if not is_arithmetic(own) or not all(variables(test) & swept for test in own):
            break
        tests, block = tests + own, branch.then
    return (ir.If(build.all_of(needed), block),) if (needed := _needed(place, tests)) else block


def _needed(place: Place, tests: Sequence[ir.Expr]) -> list[ir.Expr]:
    """The same condition, without the tests that follow from earlier ones, or a needless min or max."""
    needed: list[ir.Expr] = []
    for test in tests:
        if not proves(here := place.within(*map(Guard, needed)), test):
            needed += _needed(here, parts) if (parts := _parts(here, test)) else [test]
    return needed


def _parts(place: Place, test: ir.Expr) -> list[ir.Expr]:
    """`a < min(b, c)` is `a < b` and `a < c`. `a < max(b, c)` is one of those, if the other adds nothing."""
    excess = None if place.ranges.overflows(test) else linear.as_negative(test)
    for term, factor in Linear.of(excess or 0).terms.items():
        if excess and isinstance(term, ir.Op) and term.name in ("min", "max"):
            others = (linear.add(excess, linear.mul(linear.sub(arg, term), factor)) for arg in term.args)
            parts = [build.op("lt", other, build.ZERO) for other in others]
            if any(map(place.ranges.overflows, parts)):
                return []
            if (term.name == "max") == (factor > 0):
                return parts
            if enough := [part for part in parts if proves(place.within(Guard(test)), part)]:
                return enough[:1]
    return []


@dataclass(frozen=True)
class Stride(Step):
    """A loop that does nothing unless its variable is `step * n + offset` runs over `n` instead.

        for a in range(4):                  for a in range(-1, 2):
            if (p - a) % 2 == 0:                if 0 <= 2 * a + p < 4:
                f((p - a) // 2, a)                  f(-a, 2 * a + p)

    The offset may use the loops around it, and those inside that make a perfect nest with it.
    """

    step: int
    offset: ir.Expr

    def describe(self) -> str:
        if self.step == 1:
            return f"count {self.loop} from {show(self.offset)}"
        return f"visit only one in {self.step} iterations of {self.loop}, from {show(self.offset)}"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        loops, used = band(loop), variables(self.offset)
        loops = loops[: 1 + max((at for at, each in enumerate(loops) if each.var in used), default=0)]
        known = place.ranges.intervals.keys() | vars_of(loops[1:])
        if not (0 < self.step <= LARGEST_SIZE and is_arithmetic(self.offset) and used <= known):
            raise self.refusal("that is not a step and an index made of sizes and loop variables", loop)
        if touched(bounds_of(loops)) or loop.var in variables(bounds_of(loops)):
            raise self.refusal("its loops do not make a rectangle", loop)
        step, distance = ir.Const(self.step), linear.sub(loop.var, self.offset)
        passes, inside = build.op("eq", build.op("mod", distance, step), build.ZERO), place.within(*loops)
        work = [path for stmt, path in statement_paths(loops[-1].body) if is_work(stmt)]
        if not all(proves(inside.within(*path), passes) for path in work):
            raise self.refusal("the other iterations have work too", loop)
        for depth, each in enumerate(loops) if loops[1:] else ():
            self.require_free(carried(place.within(*loops[:depth]), each), loop)
        start, stop = self._range(loops, place, work)
        loops[0] = replace(loop, start=start, stop=stop)
        value, inside = linear.add(linear.mul(loop.var, step), self.offset), place.within(*loops)
        if inside.ranges.overflows(value):
            raise self.refusal("its variable may not fit in 64 bits", loop)
        tests = build.op("le", loop.start, value), build.op("lt", value, loop.stop)
        body = substitute(loops[-1].body, {loop.var: value})
        body = guarded(body, build.all_of(_needed(inside, tests)))
        body = simplify_block(map_statements(body, inside, _with_whole_parts_out), inside.ranges)
        return replace_loop(program, self.loop, *nested(loops, body))

    def _range(self, loops: list[ir.For], place: Place, work: list[Path]) -> tuple[ir.Expr, ir.Expr]:
        """Limits that hold wherever the loop runs keep its nest a rectangle, but may be far too wide for a triangle."""
        loop, inside = loops[0], place.within(*loops)
        moving = [loop, *(each for each in loops_on(inside.path) if each.var in variables(self.offset))]
        if self.step == 1 or all(place.ranges.ceiling(bound) == bound for bound in bounds_of(moving)):
            number = build.op("floordiv", linear.sub(loop.var, self.offset), ir.Const(self.step))
            if reach := tightest_range(Place(place.program), [(number, inside.path + path) for path in work]):
                return reach
        start, stop = (linear.ceil_div(linear.sub(bound, self.offset), self.step) for bound in (loop.start, loop.stop))
        if loops[1:] or any(map(place.ranges.overflows, (start, stop))):
            raise self.refusal("its new range has no known limits", loop)
        return start, stop


def _with_whole_parts_out(stmt: ir.Stmt, place: Place) -> ir.Stmt:
    """`(2 * a + p) // 2` becomes `a + p // 2`, and `(2 * a + p) % 2` becomes `p % 2`. Tests that must hold go."""

    def change(op: ir.Op) -> ir.Expr:
        match op:
            case ir.Op("floordiv" | "mod", (value, ir.Const(int(n)) as by)) if op.dtype is INT64 and n > 1:
                form = Linear.of(value)
                whole = Linear({term: k // n for term, k in form.terms.items() if k % n == 0}).expr()
                rest = linear.sub(value, linear.mul(whole, n))
                if is_arithmetic(value) and not any(map(place.ranges.may_wrap, (value, whole, rest))):
                    part = build.op(op.name, rest, by)
                    return part if op.name == "mod" else linear.add(whole, part)
        return op

    stmt = map_operands(stmt, lambda operand: replace_each(operand, ir.Op, change))
    if isinstance(stmt, ir.If) and is_arithmetic(stmt.condition):
        return replace(stmt, condition=build.all_of(t for t in conjuncts(stmt.condition) if not proves(place, t)))
    return stmt
