"""Saves each value that is read and then overwritten, so that the backward pass finds what the forward pass saw.

A tape lives as long as the buffer that it copies from, and has an axis for each loop in between. Every value that
might be needed gets one here: those that the backward pass never reads are pruned with the rest of its dead code.
A loop whose tapes would be endless, or too large for the caches, is then cut into stretches by `checkpoints`.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from hybrid.analysis.places import Guard, Place, loops_on, nested
from hybrid.analysis.ranges import Ranges
from hybrid.analysis.regions import Slab
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL, DType
from hybrid.ir.nodes import Indices
from hybrid.ir.operators import OPERATORS
from hybrid.ir.rebuilding import Names, map_operands
from hybrid.ir.traversal import find, jumps, operands, touched
from hybrid.transforms.autodiff.activity import BEATS, is_arm, is_saved, saved
from hybrid.transforms.autodiff.layout import Layout, Point, Site
from hybrid.transforms.autodiff.versions import slab_of

_MOST_UNUSED = 4096  # entries that a tape may have for a loop that can end at any time


@dataclass(frozen=True)
class TapeAxis:
    """The axis that a tape has for one loop."""

    tape: ir.Buffer
    loop: Point
    extent: ir.Expr | None  # None if nothing bounds the loop, so that the tape cannot be allocated
    entry: Indices  # the shape of what one iteration saves


def axis_for(place: Place, loop: ir.For) -> tuple[ir.Expr, ir.Expr] | None:
    """An index for each iteration of a loop, and an extent in terms of the program's sizes.

    Not of its scalars: a call's memory is laid out before they are known.
    """
    ranges = Ranges.of(place.program).within(*loops_on(place.path))
    start = ranges.floor(loop.start) if touched(loop.start) else loop.start
    if start is None:
        return None
    stops = linear.minimands(loop.stop)
    extents = [extent for stop in stops if (extent := ranges.ceiling(linear.sub(stop, start))) is not None]
    if jumps(loop.body):
        longest = max([_MOST_UNUSED, *(_typical(place, n) for buffer in place.program.inputs for n in buffer.shape)])
        extents = [extent for extent in extents if _typical(place, extent) <= longest]
    if not extents:
        return None
    extent = min(extents, key=lambda extent: _typical(place, extent))
    may_be_negative = ranges.interval(extent)[0] < 0
    return linear.sub(loop.var, start), build.op("max", extent, build.ZERO) if may_be_negative else extent


def _typical(place: Place, extent: ir.Expr) -> int:
    return Ranges.typical(place.program).interval(extent)[1]


def typical_elements(place: Place, shape: Sequence[ir.Expr]) -> int:
    return math.prod(_typical(place, extent) for extent in shape)


class Recorder:
    """Adds tapes to a program. `depth` is that of the block which a tape is to live for."""

    def __init__(self, layout: Layout, names: Names) -> None:
        self._layout, self._names = layout, names
        self.before: dict[Point, list[ir.Stmt]] = defaultdict(list)
        self.tape_axes: list[TapeAxis] = []
        self._made: dict[object, tuple[ir.Buffer, Indices]] = {}

    @property
    def endless(self) -> bool:
        return any(axis.extent is None for axis in self.tape_axes)

    def axes(self, point: Point, depth: int) -> dict[Point, tuple[ir.Expr, ir.Expr] | None]:
        loops = ((outer, outer.stmt) for outer in point.outer[depth:] if isinstance(outer.stmt, ir.For))
        return {outer: axis_for(self._layout.place(outer), loop) for outer, loop in loops}

    def slab(self, site: Site, anchor: Point) -> Slab:
        """What the access can reach while one statement around it runs."""
        inner = loops_on(site.point.path[len(anchor.path) :])
        return slab_of(self._layout.place(anchor), site.access.buffer, [site.access.indices], inner)

    def copy_slab(self, slab: Slab, anchor: Point, depth: int, indices: Indices) -> ir.Load:
        """Copies a slab ahead of a statement, and gives the copy of one of its elements."""
        if not slab.shape:
            return self.copy_value(slab.load(()), slab.whole, (), anchor, depth)
        keys = [(point, slab.whole, *slab.fixed.items()) for point in self._since_written(anchor, {slab.whole}, depth)]
        key = next((key for key in keys if key in self._made), keys[0])
        if key not in self._made:
            tape, entry = self._made[key] = self._new_tape(slab.whole, slab.whole.dtype, slab.shape, anchor, depth)
            element = build.loop_vars_for(replace(tape, shape=slab.shape), self._names)
            save = ir.Store(tape, entry + element, slab.load(element))
            self.before[anchor] += build.nest(element, slab.shape, [save])
        tape, entry = self._made[key]
        return ir.Load(tape, entry + slab.inside(indices))

    def copy_value(
        self, value: ir.Expr, source: ir.Buffer, guards: Sequence[Guard], anchor: Point, depth: int
    ) -> ir.Load:
        """Copies a value ahead of a statement, unless a copy that was made on the way there still holds it."""
        guards = () if isinstance(value, ir.Load) and not value.indices else guards  # a scalar can always be read
        tests = tuple((guard.condition, guard.holds) for guard in guards)
        for earlier in self._since_written(anchor, touched([value, *(test for test, _ in tests if test)]), depth):
            if made := self._made.get((earlier, value, ())) or self._made.get((earlier, value, tests)):
                return ir.Load(*made)
        made = self._made[anchor, value, tests] = self._new_tape(source, value.dtype, (), anchor, depth)
        self.before[anchor] += nested(guards, [ir.Store(*made, value)])
        return ir.Load(*made)

    def _since_written(self, point: Point, buffers: set[ir.Buffer], depth: int) -> Iterator[Point]:
        """This statement, and those that must have begun on the way to it, as far back as a write of the buffers."""
        for inner in reversed(point.chain[depth:]):
            if inner is not point and isinstance(inner.stmt, ir.For) and inner.written & buffers:
                return
            yield inner
            for earlier in reversed(self._layout.preceding(inner)):
                if earlier.written & buffers:
                    return
                yield earlier

    def _new_tape(
        self, source: ir.Buffer, dtype: DType, shape: Indices, anchor: Point, depth: int
    ) -> tuple[ir.Buffer, Indices]:
        axes = self.axes(anchor, depth)
        known = [axis or (build.ZERO, build.ONE) for axis in axes.values()]
        tape = ir.Buffer(self._names.fresh(f"{source.name}_tape"), dtype, (*(n for _, n in known), *shape))
        self.before[anchor.chain[depth]].append(ir.Allocate(tape))
        for number, (loop, axis) in enumerate(axes.items(), 1):
            self.tape_axes.append(TapeAxis(tape, loop, axis[1] if axis else None, tape.shape[number:]))
        return tape, tuple(index for index, _ in known)


def with_tapes(program: ir.Program, reused: Sequence[ir.Buffer]) -> tuple[ir.Program, list[TapeAxis]]:
    """`reused` are the outputs whose final values the backward pass is given."""
    layout = Layout(program)
    recorder = Recorder(layout, Names(program))
    unkept = set(program.outputs) - set(reused)

    def taped(expr: ir.Expr, point: Point, guards: tuple[Guard, ...]) -> ir.Expr:
        match expr:
            case ir.Select(_, ir.Load() as final) if is_saved(expr):
                final = map_operands(final, lambda index: taped(index, point, guards))
                return saved(final, final)
            case ir.Select(condition, then, otherwise):
                condition = taped(condition, point, guards)
                then = taped(then, point, (*guards, Guard(condition)))
                otherwise = taped(otherwise, point, (*guards, Guard(condition, holds=False)))
                return replace(expr, condition=condition, then=then, otherwise=otherwise)
        new = map_operands(expr, lambda operand: taped(operand, point, guards))
        if isinstance(new, ir.Load) and layout.is_overwritten(site := Site(point, new, guards)):
            return saved(_copy_of(layout, recorder, site), new)
        if isinstance(new, ir.Load) and (depth := _searched(layout, new.buffer, point)) is not None:
            return saved(recorder.copy_value(new, new.buffer, (), _reader(layout, new.buffer, point), depth), new)
        if source := _compared_across_passes(layout, expr, point):
            return saved(recorder.copy_value(new, source, guards, _runner(point), layout.depth(source)), new)
        return new

    changed: dict[Point, ir.Stmt | None] = {}
    for point in layout.points:
        stmt = map_operands(point.stmt, lambda operand: taped(operand, point, ()))  # noqa: B023
        if isinstance(stmt, ir.Store) and (kept := _kept_result(layout, point, unkept)):
            indices = stmt.indices if kept.buffer == stmt.buffer else kept.indices
            stmt = replace(stmt, value=saved(ir.Load(kept.buffer, indices), stmt.value))
        changed[point] = stmt
    return layout.edited(changed, recorder.before), recorder.tape_axes


def _kept_result(layout: Layout, point: Point, unkept: set[ir.Buffer]) -> ir.Store | None:
    """The store that puts a costly result where it stays. A derivative can often be had from it."""
    store = point.stmt
    assert isinstance(store, ir.Store)
    value = store.value
    if not (isinstance(value, ir.Op) and value.dtype.is_float):
        return None
    if OPERATORS[value.name].cost <= OPERATORS["max"].cost and value.name not in BEATS:
        return None
    places = [(point, store)]
    if not store.indices and len(layout.writes[store.buffer]) == 1:
        for later in layout.following(point):
            match later.stmt:
                case ir.Store(buffer, indices, ir.Load(source)) if source == store.buffer and not touched(indices):
                    if layout.depth(buffer) < len(point.path):
                        places.insert(0, (later, later.stmt))
    for at, stmt in places:
        is_filled = stmt.buffer not in unkept and _gradient_arm(at, layout.depth(stmt.buffer)) is None
        if is_filled and not layout.is_overwritten(Site(at, stmt)):
            return stmt
    return None


def _gradient_arm(point: Point, depth: int) -> int | None:
    """The depth of the first statement around this one that keeps it from being run, from a given depth on."""
    return next((at for at in range(depth, len(point.path)) if is_arm(point.path[at], True)), None)


def _runner(point: Point) -> Point:
    """The statement itself, or the branch around it if it stands alone in an arm that is never run."""
    return point.outer[-1] if point.path and is_arm(point.path[-1], True) else point


def _copy_of(layout: Layout, recorder: Recorder, site: Site) -> ir.Load:
    """Saves the one value each time that it is read, or else the slab around it once, whichever is less."""
    point, load = site.point, site.access
    assert isinstance(load, ir.Load)
    depth, place = layout.depth(load.buffer), layout.place(point)
    anchor = next((outer for outer in point.outer[depth:] if load.buffer not in outer.written), None)
    arm = _gradient_arm(_runner(point), depth)
    if arm is not None and (anchor is None or len(anchor.path) > arm):
        # No tape is filled in there. What the arm has not itself written can be saved ahead of it.
        own = (write for write in layout.writes[load.buffer] if point.outer[arm] in write.point.outer)
        if not any(is_arm(write.path[arm], True) and layout.may_precede(write, site, arm + 1) for write in own):
            anchor = point.outer[arm]
    if anchor is not None:
        slab, inner = recorder.slab(site, anchor), recorder.axes(point, len(anchor.path)).values()
        loads = {each for each in find(anchor.stmt, ir.Load) if each.buffer == load.buffer}
        singly = len(loads) * math.prod(typical_elements(place, axis[1:]) if axis else math.inf for axis in inner)
        if not singly < typical_elements(place, slab.shape) or arm is not None:
            return recorder.copy_slab(slab, anchor, depth, load.indices)
    return recorder.copy_value(load, load.buffer, site.guards, _runner(point), depth)


def _searched(layout: Layout, index: ir.Buffer, point: Point) -> int | None:
    """For an integer that a loop finds in a tensor which is later overwritten, as an argmax is, the tensor's depth.

    It takes less to save the integer than to save the tensor and search it again.
    """
    if index.shape or not index.dtype.is_integer:
        return None
    depth = layout.depth(index)
    searches = {write.point.chain[depth] for write in layout.writes[index] if loops_on(write.path[depth:])}
    inside = (each for each in layout.points if searches.intersection(each.chain))
    reads = (Site(each, load) for each in inside for load in find(operands(each.stmt), ir.Load) if load.indices)
    outer = (read for read in reads if layout.depth(read.access.buffer) < depth and layout.is_overwritten(read))
    found = max((layout.depth(read.access.buffer) for read in outer), default=None)
    return found if found is not None and _gradient_arm(_reader(layout, index, point), found) is None else None


def _reader(layout: Layout, scalar: ir.Buffer, point: Point) -> Point:
    """The outermost statement around a read in which a scalar does not change."""
    return next((outer for outer in point.outer[layout.depth(scalar) :] if scalar not in outer.written), point)


def _compared_across_passes(layout: Layout, expr: ir.Expr, point: Point) -> ir.Buffer | None:
    """For a comparison between a running value and one that its iteration makes, the running value.

    The two may well be equal, as in `m = max(m, s); if s == m`. They need not be if only one is computed again.
    """
    if not (isinstance(expr, ir.Op) and expr.dtype is BOOL and expr.args[0].dtype.is_float):
        return None
    computed = [load.buffer for load in find(expr, ir.Load) if load.dtype.is_float and layout.writes[load.buffer]]
    deepest = max(map(layout.depth, computed), default=0)
    running = (b for b in computed if layout.depth(b) < deepest and b in point.outer[deepest - 1].written)
    source = min(running, key=layout.depth, default=None)
    return source if source and _gradient_arm(_runner(point), layout.depth(source)) is None else None
