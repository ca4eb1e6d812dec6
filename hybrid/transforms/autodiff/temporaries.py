"""Removes needless tensors: those that only name a cheap formula, and those that are only made to be saved.

Array code makes one for each step of an expression. Each would be recomputed, and have a cotangent to fill and read.
"""

from dataclasses import replace

from hybrid.analysis.places import access_paths, band, lone_store, loops_on, nested
from hybrid.analysis.regions import Map, as_map
from hybrid.ir import nodes as ir
from hybrid.ir.operators import COSTLY, OPERATORS
from hybrid.ir.rebuilding import map_accesses, map_blocks, redirect
from hybrid.ir.traversal import find, is_arithmetic, jumps, may_fault, node_count, touched, variables, vars_of, written
from hybrid.transforms.autodiff.layout import Layout, Point
from hybrid.transforms.passes.scalars import remove_unread
from hybrid.transforms.passes.simplify import simplify

_LARGEST = 80  # nodes


def inline_maps(program: ir.Program) -> ir.Program:
    def visit(block: ir.Block) -> ir.Block:
        stmts, uses = list(block), [touched(stmt) for stmt in block]
        for buffer in [stmt.buffer for stmt in block if isinstance(stmt, ir.Allocate) and stmt.buffer.shape]:
            users = [at for at, used in enumerate(uses) if buffer in used]
            whole = as_map(stmts[users[0]]) if users[1:] else None
            if whole and whole.buffer == buffer and _pays(whole, stmts[users[0] + 1 : users[-1] + 1]):
                for at in users[1:]:
                    stmts[at] = _inlined(stmts[at], whole)
                    uses[at] = touched(stmts[at])
        return tuple(map_blocks(stmt, visit) for stmt in stmts)

    return simplify(remove_unread(replace(program, body=visit(program.body))))


def _inlined(stmt: ir.Stmt, whole: Map) -> ir.Stmt:
    return map_accesses(stmt, whole.buffer, lambda load: whole.at(load.indices))


def _pays(whole: Map, stretch: list[ir.Stmt]) -> bool:
    """Whether it is arithmetic on indices, or else each of its elements is read at most once."""
    value, reads = whole.value, access_paths(stretch, whole.buffer)
    if {whole.buffer, *touched(value)} & written(stretch) or whole.buffer in touched(value):
        return False
    if may_fault(value) or node_count(value) > _LARGEST or not all(is_arithmetic(load.indices) for load, _ in reads):
        return False
    if any(OPERATORS[op.name].cost >= COSTLY for op in find(value, ir.Op)):
        return False
    is_once = all(vars_of(loops_on(path)) <= variables(load.indices) for load, path in reads)
    return (is_once and len(reads) == 1) or (not touched(value) and (is_once or value.dtype.is_integer))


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
