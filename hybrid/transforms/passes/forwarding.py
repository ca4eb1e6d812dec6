"""Stores a slice's new values straight into it, where none of them reads a cell that another one replaces.

`x[i] -= f * x[k]` arrives as two nests, the first of which fills a temporary, in case the two rows are one.
It leaves as the loop that a person would write.
"""

from collections import Counter
from dataclasses import replace

from hybrid.analysis.dependence import carried
from hybrid.analysis.places import Place, band, loops_on, map_nested
from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import accesses, find, may_fault, substitute, touched, variables


def forward_temporaries(program: ir.Program) -> ir.Program:
    uses = Counter(access.buffer for access in accesses(program.body))

    def visit(block: ir.Block, place: Place) -> ir.Block:
        kept: list[ir.Stmt] = []
        for stmt in (map_nested(stmt, place, visit) for stmt in block):
            match kept[-2:], stmt:
                case [ir.Allocate(temporary), ir.For() as fill], ir.For() as copy if uses[temporary] == 2:
                    if nest := _forwarded(place, temporary, band(fill), band(copy)):
                        kept[-2:] = [nest]
                        continue
            kept.append(stmt)
        return tuple(kept)

    return replace(program, body=visit(program.body, Place(program, ())))


def _forwarded(place: Place, temporary: ir.Buffer, fills: list[ir.For], copies: list[ir.For]) -> ir.For | None:
    """One nest that does the work of both, if the second only copies what the first stores."""
    first, second = _lone_store(fills), _lone_store(copies)
    own, counters = (tuple(loop.var for loop in loops) for loops in (fills, copies))
    if not (first and second) or _bounds(fills) != _bounds(copies):
        return None
    if (first.buffer, first.indices, second.value) != (temporary, own, ir.Load(temporary, counters)):
        return None
    if second.buffer in touched([*second.indices, *_bounds(copies)]) or may_fault(second.indices):
        return None
    body: ir.Block = (replace(second, value=substitute(first.value, dict(zip(own, counters, strict=True)))),)
    for depth in reversed(range(len(copies))):
        nest = replace(copies[depth], body=body)
        if carried(place.within(*copies[:depth]), nest):
            return None
        body = (nest := _counting_cells(place, nest, second.indices),)
    return nest


def _lone_store(loops: list[ir.For]) -> ir.Store | None:
    """All that the perfect nest does, unless the user has said how it should run."""
    match loops[-1].body:
        case (ir.Store() as store,) if not any(loop.fixed or loop.hint for loop in loops):
            return store
    return None


def _bounds(loops: list[ir.For]) -> list[ir.Expr]:
    return [bound for loop in loops for bound in (loop.start, loop.stop)]


def _counting_cells(place: Place, loop: ir.For, indices: tuple[ir.Expr, ...]) -> ir.For:
    """Where the slice's start moves with outer counters, as in `a[i, k + 1:]`, the loop starts there too."""
    outer = {each.var for each in loops_on(place.path)}
    for shift in (linear.sub(index, loop.var) for index in indices if loop.var in variables(index)):
        start, stop = linear.add(loop.start, shift), linear.add(loop.stop, shift)
        is_moving = set() < variables(shift) <= outer and not touched(shift)
        if is_moving and not any(map(place.ranges.may_wrap, find([loop.start, loop.stop, start, stop], ir.Op))):
            body = substitute(loop.body, {loop.var: linear.sub(loop.var, shift)})
            return replace(loop, start=start, stop=stop, body=body)
    return loop
