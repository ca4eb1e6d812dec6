"""Removes the tensors that are only made to be saved."""

from dataclasses import replace

from hybrid.analysis.places import band, lone_store, nested
from hybrid.analysis.regions import as_map
from hybrid.ir import nodes as ir
from hybrid.ir.rebuilding import redirect
from hybrid.ir.traversal import is_arithmetic, jumps, touched, variables, vars_of
from hybrid.transforms.autodiff.layout import Layout, Point


def build_on_tapes(program: ir.Program) -> ir.Program:
    """A tensor whose final values are copied to an entry of a tape is made there in the first place.

    for t:                              for t:
        g[:] = ...                          tape[t, :] = ...
        tape[t, :] = g[:]
    """
    while True:
        layout = Layout(program)
        if not (changed := next(filter(None, (_without_copy(layout, point) for point in layout.points)), None)):
            return program
        program = changed


def _without_copy(layout: Layout, point: Point) -> ir.Program | None:
    if not (found := _saving(layout, point)):
        return None
    source, tape, entry = found
    block = [*layout.preceding(point), point, *layout.following(point)]
    homes = {each.stmt.buffer: each for each in layout.points if isinstance(each.stmt, ir.Allocate)}
    if homes.get(source) not in block or jumps([each.stmt for each in block]):
        return None
    if any(source in later.written for later in layout.following(point)):
        return None
    if tape not in homes or homes[tape] in block or any(tape in touched(o.stmt) for o in block if o is not point):
        return None
    removed: dict[Point, ir.Stmt | None] = {point: None, homes[source]: None}
    twins = []
    for other in layout.following(point):
        match _saving(layout, other):
            case (same, twin, at) if (same, twin.shape, at) == (source, tape.shape, entry) and twin in homes:
                if homes[twin] in layout.following(homes[tape]):
                    removed |= {other: None, homes[twin]: None}
                    twins.append(twin)
    body = redirect(layout.edited(removed).body, source, tape, lambda indices: (*entry, *indices))
    for twin in twins:
        body = redirect(body, twin, tape)
    return replace(layout.program, body=body)


def _saving(layout: Layout, point: Point) -> tuple[ir.Buffer, ir.Buffer, ir.Indices] | None:
    """For a nest that copies all of a tensor to another that nothing else writes: the two, and the leading indices."""
    if not (isinstance(point.stmt, ir.For) and (store := lone_store(point.stmt)) and isinstance(store.value, ir.Load)):
        return None
    source, element, loops = store.value.buffer, store.value.indices, band(point.stmt)
    entry = store.indices[: len(store.indices) - len(element)]
    whole = as_map(nested(loops, [ir.Store(source, element, store.value)])[0])
    is_alike = store.indices[len(entry) :] == element and store.buffer.shape[len(entry) :] == source.shape
    is_still = is_arithmetic(entry) and not variables(entry) & vars_of(loops)
    is_copy = whole and is_alike and is_still and len(layout.writes[store.buffer]) == 1
    return (source, store.buffer, entry) if is_copy else None
