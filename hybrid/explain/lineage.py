"""Which scheduled loops each loop became.

No step says so, and spans cannot: a merged loop has only one, and the axes of a `grid` share theirs. So the steps are
applied again, to a program whose spans are serial numbers. A new loop descends from the loop whose number it took. A
loop that disappears lives on in the loops that newly enclose its statements.
"""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import dropwhile, permutations

from hybrid.analysis.places import is_seldom_taken, loops_on, statement_paths
from hybrid.errors import Span
from hybrid.ir import nodes as ir
from hybrid.ir.rebuilding import map_blocks
from hybrid.ir.traversal import blocks, loops_in, statements, touched, variables
from hybrid.transforms.rewrites import Step

Origins = dict[str, frozenset[str]]  # for a loop's name, the names of the unscheduled loops that it does the work of
_Homes = dict[Span, tuple[ir.For, ...]]  # for a statement's number, the unscheduled loops around it
_Nests = dict[Span, list[list[ir.For]]]  # for a statement's number, the loops around each of its copies


@dataclass(frozen=True)
class Route:
    """The loops around one statement, outermost first, before and after scheduling."""

    statement: ir.Stmt  # as it is now
    before: tuple[ir.For, ...]
    after: tuple[ir.For, ...]


@dataclass(frozen=True)
class Lineage:
    routes: list[Route]  # one for each copy of a statement that is left
    origins: Origins
    subjects: list[frozenset[str]]  # for each step, the unscheduled loops that it concerns
    endings: dict[str, Step]  # for an unscheduled loop, the last step that took a statement out of it for good


def trace(unscheduled: ir.Program, steps: Sequence[Step]) -> Lineage:
    homes: _Homes = {}

    def numbered(block: ir.Block, around: tuple[ir.For, ...]) -> ir.Block:
        def number(stmt: ir.Stmt) -> ir.Stmt:
            if blocks(stmt) or isinstance(stmt, ir.Allocate):
                within = (*around, stmt) if isinstance(stmt, ir.For) else around
                return map_blocks(stmt, lambda inner: numbered(inner, within))
            homes[mark := _mark(f"statement {len(homes)}")] = around
            return replace(stmt, span=mark)

        return tuple(map(number, block))

    program = replace(unscheduled, body=numbered(unscheduled.body, ()))
    origins = {loop.name: frozenset({loop.name}) for loop in loops_in(program.body)}
    subjects: list[frozenset[str]] = []
    endings: dict[str, Step] = {}
    for step in steps:
        old = replace(program, body=_with_marked_loops(program.body))
        program = step.apply(old)
        before, after = _nests(old, homes), _nests(program, homes)
        subjects.append(origins.get(step.loop, frozenset()))
        origins = _still_housed(_inherited(origins, program, before, after), after, homes)
        for mark in before:
            had, has = (_loops_of(nests.get(mark, [])) for nests in (before, after))
            if len(has) < len(had):
                endings |= {loop.name: step for loop in homes[mark]}
    return Lineage(list(_routes(unscheduled, program, homes, origins)), origins, subjects, endings)


def _routes(unscheduled: ir.Program, program: ir.Program, homes: _Homes, origins: Origins) -> Iterator[Route]:
    usual = ((stmt, path) for stmt, path in statement_paths(program.body) if not is_seldom_taken(path))
    paths = [(stmt, tuple(loops_on(path))) for stmt, path in usual if not blocks(stmt)]
    yield from (Route(stmt, homes[stmt.span], around) for stmt, around in paths if stmt.span in homes)
    # A step may do a loop's work in reductions of its own making. The copies that it adds are no part of that work.
    nests = {s.name: (*loops_on(path), s) for s, path in statement_paths(unscheduled.body) if isinstance(s, ir.For)}
    for stmt, around in paths:
        if isinstance(stmt, ir.Update) and stmt.span not in homes and around:
            yield from (Route(stmt, nests[name], around) for name in sorted(origins[around[-1].name]))


def _mark(label: str) -> Span:
    return Span("", 0, 0, 0, label)


def _with_marked_loops(block: ir.Block) -> ir.Block:
    nested = (map_blocks(stmt, _with_marked_loops) for stmt in block)
    return tuple(replace(stmt, span=_mark(stmt.name)) if isinstance(stmt, ir.For) else stmt for stmt in nested)


def _nests(program: ir.Program, marks: _Homes) -> _Nests:
    nests: _Nests = defaultdict(list)
    for stmt, path in statement_paths(program.body):
        if stmt.span in marks and not blocks(stmt):
            nests[stmt.span].append(loops_on(path))
    return nests


def _loops_of(nests: list[list[ir.For]]) -> dict[str, ir.For]:
    return {loop.name: loop for nest in nests for loop in nest}


def _still_housed(origins: Origins, nests: _Nests, homes: _Homes) -> Origins:
    """Where merged loops have been cut apart again, each keeps only the origins of its own statements."""
    housed: dict[str, set[str]] = defaultdict(set)
    for mark, copies in nests.items():
        for name in _loops_of(copies):
            housed[name] |= {loop.name for loop in homes[mark]}
    return {name: each & housed[name] if name in housed else each for name, each in origins.items()}


def _inherited(origins: Origins, program: ir.Program, before: _Nests, after: _Nests) -> Origins:
    nothing: frozenset[str] = frozenset()
    heirs = {
        loop.name: origins.get(loop.name, nothing) | origins.get(loop.span.text if loop.span else "", nothing)
        for loop in loops_in(program.body)
    }
    wrappers: Origins = defaultdict(frozenset)
    for mark in before.keys() & after.keys():
        had, has = _loops_of(before[mark]), _loops_of(after[mark])
        continued = {*has, *(loop.span.text for loop in has.values() if loop.span)}
        lost, gained = [name for name in had if name not in continued], [name for name in has if name not in had]
        for name in gained:
            if blocked := _blocked_by(has[name], after[mark], had):
                wrappers[name] |= origins[lost[-1] if lost else blocked.name]  # waves stand in for a table's columns
        for position, name in enumerate(lost):
            for heir in [gained[position]] if len(lost) == len(gained) else gained:
                heirs[heir] |= origins[name]
    return heirs | wrappers | dict.fromkeys(_spare_loops(program, origins), nothing)


def _blocked_by(new: ir.For, copies: list[list[ir.For]], old: Container[str]) -> ir.For | None:
    """If a new loop was put around the one whose number it took, it counts blocks of the first loop that it bounds."""
    for nest in copies:
        inside = list(dropwhile(lambda loop: loop is not new, nest))[1:]
        if new.span and any(loop.name == new.span.text for loop in inside):
            return next((k for k in inside if k.name in old and new.var in variables((k.start, k.stop))), None)
    return None


def _spare_loops(program: ir.Program, old: Container[str]) -> Iterator[str]:
    """Where a test of the data chooses between a nest and a new copy of it, the copy is for the unusual case."""
    for test in statements(program.body):
        if isinstance(test, ir.If) and touched(test.condition):
            for usual, spare in permutations(map(loops_in, blocks(test))):
                kept = {loop.name for loop in usual}
                copies = (loop for loop in spare if loop.span and loop.span.text in kept)
                yield from (loop.name for loop in copies if loop.name not in old)
