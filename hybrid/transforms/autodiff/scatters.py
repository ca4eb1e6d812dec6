"""Frees an innermost loop that only its scattered terms tie together, by handing them over to loops of their own.

    for s:                              for s:
        p = costly(s)                       p = costly(s)
        d[t - 1, s] += p                    first[s], second[s] = p, 1 - p
        if s > 0:                       for s:  d[t - 1, s] += first[s]
            d[t - 1, s - 1] += 1 - p    for s:  if s > 0:  d[t - 1, s - 1] += second[s]

Each of these loops can use vectors. The terms whose elements depend on data share one more loop, which cannot.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace

from hybrid.analysis.bounds import stays_in_range
from hybrid.analysis.contractions import costly_parts
from hybrid.analysis.dependence import carried
from hybrid.analysis.lockstep import varying_in
from hybrid.analysis.places import Guard, Place, nested, operand_paths
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.rebuilding import Names, clone, map_blocks
from hybrid.ir.traversal import allocated, conjuncts, find, is_arithmetic, jumps, loops_in, touched, variables, written
from hybrid.transforms.autodiff.layout import Layout, Point, Site
from hybrid.transforms.autodiff.pruning import pruned
from hybrid.transforms.autodiff.tapes import axis_for, typical_elements

_ROW_LENGTHS = range(12, 2**14)  # from about a vector, to what stays in cache
_MOST_ROWS = 12  # each is a loop to compile


def hand_over_scatters(program: ir.Program, adjoint_loops: Collection[str]) -> ir.Program:
    layout, names = Layout(program), Names(program)
    changed: dict[Point, ir.Stmt | None] = {}
    before: dict[Point, ir.Block] = {}
    after: dict[Point, ir.Block] = {}
    for point in layout.points:
        loop = point.stmt
        if not (isinstance(loop, ir.For) and loop.name in adjoint_loops) or loops_in(loop.body) or jumps(loop.body):
            continue
        place = layout.place(point)
        if not ((axis := axis_for(place, loop)) and typical_elements(place, axis[1:]) in _ROW_LENGTHS):
            continue
        if not 0 < len(updates := _ties(layout, point, loop)) <= _MOST_ROWS:
            continue
        if summed := _with_sums_in_scalars(place, point, loop, updates, names):
            changed[point], before[point] = None, summed
            continue
        rows = {update.point: build.twin(update.access.buffer, "_terms", names, axis[1:]) for update in updates}
        entries = {at: ir.Load(row, axis[:1]) for at, row in rows.items()}
        if scatters := _scatters(place, point, loop, updates, entries):
            changed[point] = None
            before[point] = (*map(ir.Allocate, rows.values()), _filling(point, loop, entries, names))
            after[point] = tuple(stmt for scatter in scatters for stmt in clone((scatter,), names))
    return layout.edited(changed, before, after)


def _ties(layout: Layout, point: Point, loop: ir.For) -> list[Site]:
    """The updates that keep the loop from using vectors, if nothing else does and all of them can wait for its end."""
    dependences, varying = carried(Place(replace(layout.program, strict=False), point.path), loop), varying_in(loop)
    if any(dependence.reducer != "add" for dependence in dependences):
        return []
    tied = [dependence.buffer for dependence in dependences]
    nodes = [(at, node) for at in _inside(point) for node in (at.stmt, *(expr for expr, _ in operand_paths(at.stmt)))]
    uses = [Site(at, n) for at, n in nodes if isinstance(n, ir.Load | ir.Store | ir.Update) and n.buffer in tied]
    others = [use for use in uses if not (isinstance(use.access, ir.Update) and use.access.op == "add")]
    moving = {use.access.buffer for use in uses if use not in others and varying.affects(use.access.indices)}
    updates = [use for use in uses if use not in others and use.access.buffer in moving]
    pairs = ((a, b) for a in updates for b in others if a.access.buffer == b.access.buffer)
    return [] if any(layout.may_precede(*pair, len(point.path)) for pair in pairs) else updates


def _with_sums_in_scalars(place: Place, point: Point, loop: ir.For, ties: list[Site], names: Names) -> ir.Block | None:
    """If sums into single elements are all that ties the loop, each needs a scalar, and no row."""
    start: list[ir.Stmt] = []
    finish: list[ir.Stmt] = []
    changed: dict[Point, ir.Stmt] = {}
    for tie in ties:
        update = tie.access
        is_still = is_arithmetic(update.indices) and loop.var not in variables(update.indices)
        if is_still and isinstance(update, ir.Update):
            total = build.twin(update.buffer, "_sum", names, ())
            start += ir.Allocate(total), ir.Store(total, (), build.const(0, total.dtype))
            changed[tie.point] = replace(update, buffer=total, indices=())
            finish.append(replace(update, value=ir.Load(total)))
    rest = replace(loop, body=_with(point.blocks[0], changed))
    if not finish or any(each.buffer.shape for each in carried(place, rest)) or not stays_in_range(place, finish):
        return None
    return *start, rest, *finish


def _filling(point: Point, loop: ir.For, entries: dict[Point, ir.Load], names: Names) -> ir.For:
    """The loop, with each term stored in its row. A term in a branch that is not taken is zero."""
    terms = {at: build.twin(entry.buffer, "_one", names, ()) for at, entry in entries.items()}
    stores = {at: ir.Store(terms[at], (), s.value, span=s.span) for at in terms if isinstance(s := at.stmt, ir.Update)}
    zeros = (ir.Store(term, (), build.const(0, term.dtype)) for term in terms.values())
    saves = (ir.Store(entry.buffer, entry.indices, ir.Load(terms[at])) for at, entry in entries.items())
    return replace(loop, body=(*map(ir.Allocate, terms.values()), *zeros, *_with(point.blocks[0], stores), *saves))


def _scatters(
    place: Place, point: Point, loop: ir.For, updates: list[Site], entries: dict[Point, ir.Load]
) -> list[ir.For] | None:
    """The loops that add the rows to their elements, if those pay."""
    regular, irregular = [], dict[Point, ir.Stmt]()
    for update in updates:
        assert isinstance(update.access, ir.Update)
        adding = replace(update.access, value=entries[update.point])
        guards = [frame for frame in update.path[len(point.path) + 1 :] if isinstance(frame, Guard)]
        test = build.all_of(test for guard in guards for test in _index_tests(guard))
        own = replace(loop, body=nested([] if test == build.TRUE else [Guard(test)], [adding]))
        if is_arithmetic(adding.indices) and stays_in_range(place, [own]):
            regular.append(own)
        else:
            irregular[update.point] = adding
    if not irregular:
        return regular
    # They find their elements again, under all of their tests.
    results, private = written(list(irregular.values())), allocated(loop.body)
    writes = (at for at in _inside(point) if isinstance(at.stmt, ir.Store | ir.Update))
    work = pruned(_with(point.blocks[0], {at: irregular.get(at) for at in writes if at.written - private}), results)
    is_stale = touched(find(work, ir.Load)) & point.written - private
    if is_stale or costly_parts(work) or not costly_parts(loop):
        return None
    return [*regular, replace(loop, body=work)]


def _index_tests(guard: Guard) -> list[ir.Expr]:
    """The tests of loop variables that are sure to hold behind a guard."""
    match guard.condition:
        case ir.Select(first, second, ir.Const(False)) if guard.holds:
            return _index_tests(Guard(first)) + _index_tests(Guard(second))
        case None:
            return []
        case condition:
            return list(filter(is_arithmetic, conjuncts(condition if guard.holds else build.op("invert", condition))))


def _inside(point: Point) -> list[Point]:
    return [each for block in point.blocks for inner in block for each in (inner, *_inside(inner))]


def _with(points: list[Point], changed: Mapping[Point, ir.Stmt | None]) -> ir.Block:
    def rebuilt(point: Point) -> ir.Block:
        stmt, inner = changed.get(point, point.stmt), (_with(block, changed) for block in point.blocks)
        return (map_blocks(stmt, lambda _: next(inner)),) if stmt else ()

    return tuple(stmt for point in points for stmt in rebuilt(point))
