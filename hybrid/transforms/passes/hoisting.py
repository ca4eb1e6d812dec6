"""Hoists the checks of a nest whose safety depends only on run-time scalars and sizes, as with `x[i + k]`.

The nest is written out twice, under one test ahead of it. The checks are proved away where the test passes, and stay
where it fails. The test is a guess from interval arithmetic; the proofs are the usual ones.
"""

from dataclasses import replace
from typing import TypeGuard

from hybrid.analysis.bounds import is_always_reached, proves_less
from hybrid.analysis.places import Guard, Place, loops_on, map_nested, node_paths
from hybrid.analysis.ranges import Ranges
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64
from hybrid.ir.traversal import Names, accesses, clone, find, touched, transform, variables
from hybrid.transforms.passes.checks import without_proved_checks
from hybrid.transforms.passes.simplify import simplify_expr


def hoist_checks(program: ir.Program) -> ir.Program:
    if not (program.scalars or program.sizes):
        return program
    names = Names(program)

    def visit(block: ir.Block, place: Place) -> ir.Block:
        result = list[ir.Stmt]()
        for stmt in block:
            if isinstance(stmt, ir.For | ir.While):
                *ahead, nest = _with_conversions_ahead(stmt, place, names)
                result += *ahead, versioned(nest, place)
            else:
                result.append(map_nested(stmt, place, visit))
        return tuple(result)

    def versioned(nest: ir.Stmt, place: Place) -> ir.Stmt:
        test = _all_in_range(program, nest)
        if isinstance(test, ir.Const):
            return nest
        passed = place.within(Guard(test))
        fast = without_proved_checks((nest,), passed)
        if len(find(fast, ir.Check)) == len(find(nest, ir.Check)):
            return nest
        slow = transform(clone((nest,), names), lambda n: replace(n, hint="") if isinstance(n, ir.For) else n)
        return ir.If(test, _with_known_limits(fast, passed), slow, span=nest.span)

    return replace(program, body=visit(program.body, Place(program)))


def _is_conversion(node: ir.Node) -> TypeGuard[ir.Check]:
    return isinstance(node, ir.Check) and node.fault.error is OverflowError


def _with_conversions_ahead(nest: ir.Stmt, place: Place, names: Names) -> ir.Block:
    """Whether a scalar argument fits a dtype, as in `x[i] + k`, is checked once if the nest is sure to ask."""
    program, found = place.program, dict[ir.Check, None]()
    parameters = {*program.scalars, *(size for size, _ in program.sizes)}
    for node, path in node_paths((nest,)):
        if (
            _is_conversion(node)
            and not touched(node)
            and variables(node) <= parameters
            and is_always_reached(place, path)
        ):
            found[node] = None
    if not found:
        return (nest,)
    results = {check: ir.Buffer(names.fresh("checked"), check.dtype) for check in found}
    ahead = (stmt for check, result in results.items() for stmt in (ir.Allocate(result), ir.Store(result, (), check)))
    return *ahead, transform(nest, lambda node: node.value if isinstance(node, ir.Check) and node in found else node)


def _all_in_range(program: ir.Program, nest: ir.Stmt) -> ir.Expr:
    """A condition on the parameters, under which the nest's unguarded indices neither wrap nor fault."""
    known = Ranges.of(program).with_parameters(program.scalars)
    conditions: dict[ir.Expr, None] = {}
    for node, path in node_paths((nest,)):
        low: ir.Expr
        match node:
            case ir.Op("wrap", (ir.Check(value), high)):
                low = build.ZERO
            case ir.Check(value, (low, high)) if value.dtype is INT64:
                pass
            case _:
                continue
        is_guarded = any(isinstance(frame, Guard) and frame.condition is not None for frame in path)
        if is_guarded and not _is_conversion(node):  # which a guard seldom protects
            continue
        ranges = known.within(*loops_on(path))
        for name, end, limit in (("ge", ranges.floor(value), low), ("lt", ranges.ceiling(value), high)):
            if end is not None and ranges.floor(limit) == limit:
                condition = simplify_expr(build.op(name, end, limit), known)
                conditions |= {} if isinstance(condition, ir.Const) else {condition: None}
    return build.all_of(conditions)


def _with_known_limits(block: ir.Block, place: Place) -> ir.Block:
    """Writes `range(n)` over `x[i]` as `range(min(n, len(x)))`, so that the planner knows how long it may be."""
    result = []
    for stmt in block:
        if isinstance(stmt, ir.For) and variables((stmt.start, stmt.stop)) & set(place.program.scalars):
            stmt = _limited(stmt, place)
        result.append(map_nested(stmt, place, _with_known_limits))
    return tuple(result)


def _limited(loop: ir.For, place: Place) -> ir.For:
    for access in accesses(loop.body):
        for index, extent in zip(access.indices, access.buffer.shape, strict=True):
            first = linear.sub(loop.var, index)  # the counter's value at the axis's first cell
            if isinstance(first, ir.Const):
                end = linear.add(first, extent)
                if proves_less(place, first, loop.start, or_equal=True) and proves_less(
                    place, loop.stop, end, or_equal=True
                ):
                    return replace(loop, start=build.op("max", loop.start, first), stop=build.op("min", loop.stop, end))
    return loop
