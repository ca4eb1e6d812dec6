"""Saves each value that is read and then overwritten, so that the backward pass finds what the forward pass saw.

A tape lives as long as the buffer that it copies from, and has an axis for each loop in between. Every value that
might be needed gets one here: those that the backward pass never reads are pruned with the rest of its dead code.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from hybrid.analysis.places import Guard
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL
from hybrid.ir.operators import OPERATORS
from hybrid.ir.traversal import Names, find, map_operands, touched
from hybrid.transforms.autodiff.extrema import BEATS
from hybrid.transforms.autodiff.layout import Layout, Point, Site
from hybrid.transforms.autodiff.markers import is_arm, is_saved, saved
from hybrid.transforms.autodiff.recorder import Endless, Recorder, typical_cells


def with_tapes(program: ir.Program, reused: Sequence[ir.Buffer]) -> tuple[ir.Program, list[Endless]]:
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
    return layout.edited(changed, recorder.before), recorder.endless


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
        singly = len(loads) * math.prod(typical_cells(place, axis[1:]) if axis else math.inf for axis in inner)
        if not singly < typical_cells(place, slab.shape) or arm is not None:
            return recorder.copy_slab(slab, anchor, depth, load.indices)
    return recorder.copy_value(load, load.buffer, site.guards, _runner(point), depth)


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
