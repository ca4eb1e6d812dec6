"""Gives values buffers of their own, so that fewer are overwritten and the backward pass has less to save."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from hybrid.analysis.bounds import proves_between
from hybrid.analysis.liveness import overwrites
from hybrid.analysis.places import Place, band, map_nested, nested
from hybrid.analysis.regions import Map, Slab, as_map
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import Indices
from hybrid.ir.rebuilding import Names, map_blocks, redirect, renamed, replace_each
from hybrid.ir.traversal import accesses, find, is_arithmetic, jumps, loops_in, operands, touched, variables, written
from hybrid.transforms.autodiff.layout import Layout, Site


def split_versions(program: ir.Program) -> ir.Program:
    """Starts a new buffer wherever a block replaces all of one of its own, so that the old values stay at hand."""
    names = Names(program)

    def visit(block: ir.Block) -> ir.Block:
        latest = {stmt.buffer: stmt.buffer for stmt in block if isinstance(stmt, ir.Allocate)}
        used: set[ir.Buffer] = set()
        result: list[ir.Stmt] = []
        for stmt in block:
            if isinstance(stmt, ir.Update) and stmt.buffer in latest and not stmt.indices:
                stmt = as_store(stmt)
            target, mentioned = _replaced(stmt), touched(stmt)
            stmt = renamed(stmt, latest) if mentioned & latest.keys() else stmt
            if target in latest and target in used:
                old, latest[target] = latest[target], build.twin(target, "", names)
                result.append(ir.Allocate(latest[target]))
                stmt = _storing_to(stmt, old, latest[target])
            used |= mentioned
            result.append(map_blocks(stmt, visit))
        return tuple(result)

    return replace(program, body=visit(program.body))


def as_store(update: ir.Update) -> ir.Store:
    value = build.op(update.op, ir.Load(update.buffer, update.indices), update.value, span=update.span)
    return ir.Store(update.buffer, update.indices, value, span=update.span)


def _replaced(stmt: ir.Stmt) -> ir.Buffer | None:
    """The buffer of which the statement writes every element once, as the last thing that it does with that element."""
    loops = band(stmt) if isinstance(stmt, ir.For) else []
    *work, last = (loops[-1].body if loops else ()) or (stmt,)
    whole = as_map(nested(loops, [last])[0])
    if whole is None or whole.buffer in written(work) or jumps(work):
        return None
    return whole.buffer if len({access.indices for access in accesses(stmt, whole.buffer)}) == 1 else None


def _storing_to(stmt: ir.Stmt, old: ir.Buffer, new: ir.Buffer) -> ir.Stmt:
    return replace_each(stmt, ir.Store, lambda store: replace(store, buffer=new) if store.buffer == old else store)


def localise_slabs(program: ir.Program) -> ir.Program:
    """Gives an iteration that works on its own row or element of a tensor a private copy of it.

    The values that pass through the row then belong to the iteration, so its backward pass can recompute them. The
    tensor itself is written once, which leaves its cotangent unchanged.
    """
    names = Names(program)

    def visit(block: ir.Block, place: Place) -> ir.Block:
        own = [*(() if place.path else program.outputs), *(s.buffer for s in block if isinstance(s, ir.Allocate))]
        stmts = list(block)
        for buffer in own:
            stmts = _localised(stmts, place, buffer, names) if buffer.shape else stmts
        return tuple(map_nested(stmt, place, visit) for stmt in stmts)

    return replace(program, body=visit(program.body, Place(program)))


def slab_of(place: Place, buffer: ir.Buffer, elements: Collection[Indices], inner: Sequence[ir.For]) -> Slab:
    """One that holds the elements for as long as the inner loops run, and is in range at the place."""
    moving = {loop.var for loop in inner}
    fixed = {}
    for axis, (index, *others) in enumerate(zip(*elements, strict=True)):
        is_still = is_arithmetic(index) and not (set(others) - {index} or variables(index) & moving)
        if is_still and proves_between(place, build.ZERO, index, buffer.shape[axis]):
            fixed[axis] = index
    return Slab(buffer, fixed)


def _localised(stmts: list[ir.Stmt], place: Place, buffer: ir.Buffer, names: Names) -> list[ir.Stmt]:
    result: list[ir.Stmt] = []
    start: Map | None = None  # what the buffer holds, where that is a formula of the inputs
    unread: ir.Stmt | None = None  # the nest that stored it, until something else touches the buffer
    for stmt in stmts:
        if isinstance(stmt, ir.For) and _is_reworked(stmt, buffer) and (new := _own(stmt, place, buffer, start, names)):
            if unread and overwrites(place, (new,), buffer):
                result = [each for each in result if each is not unread]
            elif not start and overwrites(place, (new,), buffer):
                # With the old values in a tensor of their own, the loop need not be run to save them.
                old = build.twin(buffer, "_old", names)
                result = [ir.Allocate(old), *redirect(result, buffer, old)]
                element = build.loop_vars_for(old, names)
                new = _own(stmt, place, buffer, Map(buffer, element, ir.Load(old, element)), names) or new
            stmt = new
        result.append(stmt)
        if buffer in written((stmt,)):
            start = as_map(stmt)
            start = start if start and touched(start.value) <= set(place.program.inputs) else None
            unread = stmt if start else None
        elif buffer in touched(stmt):
            unread = None
    return result


def _is_reworked(loop: ir.For, buffer: ir.Buffer) -> bool:
    """Stores and sums alone need no old values, and leave the cotangent as it is."""
    reads = (isinstance(use, ir.Load) or getattr(use, "op", "add") != "add" for use in accesses(loop, buffer))
    return buffer in written(loop.body) and any(reads)


def _own(loop: ir.For, place: Place, buffer: ir.Buffer, start: Map | None, names: Names) -> ir.For | None:
    """The loop with a private slab, as far in as each iteration has a slab to itself."""
    inside = place.within(loop)
    slab = slab_of(inside, buffer, [use.indices for use in accesses(loop.body, buffer)], loops_in(loop.body))
    if jumps(loop.body) or not _is_apart(place, loop, slab):
        return None
    match [stmt for stmt in loop.body if buffer in touched(stmt)]:
        case [ir.For() as only] if deeper := _own(only, inside, buffer, start, names):
            return replace(loop, body=tuple(deeper if stmt is only else stmt for stmt in loop.body))
    if len(slab.shape) > 1 and _fills_a_table(place.program, loop, buffer):
        return None
    private = build.twin(buffer, "_own", names, slab.shape)
    copy_in = build.define(private, lambda at: start.at(slab.outside(at)) if start else slab.load(at), names)
    copy_out = build.for_each(private, names, lambda at: ir.Store(buffer, slab.outside(at), ir.Load(private, at)))
    body = redirect(loop.body, buffer, private, slab.inside)
    return replace(loop, body=(ir.Allocate(private), *copy_in, *body, *copy_out))


def _fills_a_table(program: ir.Program, loop: ir.For, buffer: ir.Buffer) -> bool:
    """Whether elements are made from others that stay as they are. Shared, the tables can be filled side by side."""
    layout = Layout(replace(program, body=(loop,)))
    loads = ((point, load) for point in layout.points for load in find(operands(point.stmt), ir.Load))
    reads = [Site(point, load) for point, load in loads if load.buffer == buffer]
    elements = {write.access.indices for write in layout.writes[buffer]}
    return any(read.access.indices not in elements for read in reads) and not any(map(layout.is_overwritten, reads))


def _is_apart(place: Place, loop: ir.For, slab: Slab) -> bool:
    """Whether an axis follows this loop alone. With `x[i + j]`, a later `i` would come back to the same slab."""
    outer = set(place.ranges.loops)
    indices = (index for index in slab.fixed.values() if not variables(index) & outer)
    return any(isinstance(slope := linear.slope(index, loop.var), ir.Const) and slope.value for index in indices)
