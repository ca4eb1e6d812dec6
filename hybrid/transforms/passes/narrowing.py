"""Narrows each loop of a nest to the iterations in which something happens, and drops the tests that this decides.

Assumes that the nest has no jumps, and that its bounds neither load nor overflow.
"""

from dataclasses import replace

from hybrid.analysis.bounds import greatest, least, proves
from hybrid.analysis.limits import limits
from hybrid.analysis.places import Guard, Path, Place, loops_on, map_nested, statement_paths
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.linear import Linear
from hybrid.ir.traversal import conjuncts, map_operands, may_fault, substitute, touched, transform, variables
from hybrid.transforms.passes.simplify import simplify_expr


def narrowed(place: Place, nest: ir.For) -> ir.Block:
    """Each loop then counts from the corner of its tile, so that interval arithmetic can see how short it is."""
    outer = {loop.var for loop in loops_on(place.path)}
    return _from_corners(
        tuple(_loop(each, place) for each in _reached((nest,), place) if isinstance(each, ir.For)), place, outer
    )


def _reached(block: ir.Block, place: Place) -> ir.Block:
    """Without the statements that never run, and the loops and buffers that only they needed."""
    kept: list[ir.Stmt] = []
    for stmt in (map_nested(stmt, place, _reached) for stmt in block):
        match stmt:
            case ir.For(body=()):
                pass
            case ir.If(condition, (), ()) if not may_fault(condition):
                pass
            case _ if isinstance(stmt, ir.For | ir.Allocate) or not proves(place, build.FALSE):
                kept.append(stmt)
    used = touched(kept)
    return tuple(stmt for stmt in kept if not isinstance(stmt, ir.Allocate) or stmt.buffer in used)


def _effects(loop: ir.For) -> list[Path]:
    return [
        path
        for stmt, path in statement_paths((loop,))
        if not isinstance(stmt, ir.For | ir.Allocate) and (not isinstance(stmt, ir.If) or may_fault(stmt.condition))
    ]


def _block(block: ir.Block, place: Place) -> ir.Block:
    return tuple(new for stmt in block for new in _stmt(stmt, place))


def _stmt(stmt: ir.Stmt, place: Place) -> ir.Block:
    match stmt:
        case ir.For():
            loop = _loop(stmt, place)
            return substitute(loop.body, {loop.var: loop.start}) if linear.extent(loop) == build.ONE else (loop,)
        case ir.If(condition, then, otherwise):
            test = _undecided(condition, place)
            if isinstance(test, ir.Const):
                return _block(then if test.value else otherwise, place)
            return (map_nested(replace(stmt, condition=test), place, _block),)
    return (map_operands(stmt, lambda operand: _value(operand, place)),)


def _loop(loop: ir.For, place: Place) -> ir.For:
    starts, stops = limits(place, [(loop.var, path) for path in _effects(loop)])
    # To skip an empty iteration at the very start of a nest is not worth making every tile's start uneven.
    starts = [start for start in starts if not isinstance(start, ir.Const)] or starts
    loop = replace(loop, start=greatest(place, loop.start, *starts), stop=least(place, loop.stop, *stops))
    return replace(loop, body=_block(loop.body, place.within(loop)))


def _value(expr: ir.Expr, place: Place) -> ir.Expr:
    if not isinstance(expr, ir.Select):
        return map_operands(expr, lambda operand: _value(operand, place))
    arms = ((expr.then, True), (expr.otherwise, False))
    then, otherwise = (_value(arm, place.within(Guard(expr.condition, holds))) for arm, holds in arms)
    return build.select(_undecided(expr.condition, place), then, otherwise)


def _undecided(condition: ir.Expr, place: Place) -> ir.Expr:
    if may_fault(condition):
        return condition
    if proves(place, build.op("invert", condition)):
        return build.FALSE
    return build.all_of(test for test in conjuncts(condition) if not proves(place, test))


def _from_corners(block: ir.Block, place: Place, outer: set[ir.Var]) -> ir.Block:
    def moved(stmt: ir.Stmt) -> ir.Stmt:
        if not isinstance(stmt, ir.For):
            return stmt
        start = Linear.of(stmt.start)
        terms: dict[ir.Expr, int] = {term: factor for term, factor in start.terms.items() if term in outer}
        if not terms:
            return stmt
        is_fixed = variables(stmt.start) & {loop.var for loop in loops_on(place.path)} <= outer
        corner = stmt.start if is_fixed else Linear(terms).expr()
        loop = replace(stmt, start=linear.sub(stmt.start, corner), stop=linear.distance(corner, stmt.stop))
        body = substitute(stmt.body, {stmt.var: linear.add(corner, stmt.var)})
        ranges = place.ranges.within(loop)
        folded = transform(body, lambda node: simplify_expr(node, ranges) if isinstance(node, ir.Op) else node)
        return replace(loop, body=folded)

    return tuple(map_nested(moved(stmt), place, lambda body, at: _from_corners(body, at, outer)) for stmt in block)
