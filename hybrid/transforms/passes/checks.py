"""Removes the checks that are proved to pass, and the wrap-around of indices that are proved not to be negative.

A frontend checks every index. So an access is unchecked only if this pass has a proof for it. Values in memory get
names, so that a proof can use what a test or a clamp has shown about an index.

A nest whose safety depends only on run-time scalars and sizes, as with `x[i + k]`, is versioned: written out twice,
under one test ahead of it. The test is a guess from interval arithmetic; the proofs are the usual ones.
"""

import math
from dataclasses import replace
from functools import partial
from typing import TypeGuard

from hybrid.analysis.bounds import is_always_reached, proves, proves_between, proves_less
from hybrid.analysis.places import Guard, Place, loops_on, map_nested, map_statements, node_paths
from hybrid.analysis.ranges import Ranges
from hybrid.analysis.scalar_ranges import LAST_RESORTS, scalar_ranges
from hybrid.analysis.values import Values, behind_checks, map_knowing
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL, FLOAT64, INT64
from hybrid.ir.rebuilding import Names, clone, map_operands, replace_each
from hybrid.ir.traversal import accesses, find, may_fault, touched, variables
from hybrid.transforms.passes.simplify import simplify_expr


def remove_proved_checks(program: ir.Program) -> ir.Program:
    return replace(program, body=without_proved_checks(program.body, Place(program)))


def without_proved_checks(block: ir.Block, place: Place) -> ir.Block:
    return map_knowing(block, place, Values(behind_checks(block)), _stmt)


def bound_scalars(program: ir.Program) -> ir.Program:
    """Proves what it can of the checks that are left, from the ranges of the scalars that are assigned repeatedly.

    A loop that stops at such a scalar is given its limit, as in `range(min(n, len(x)))`, for the planner to see.
    """
    followed = behind_checks(program.body)
    if not (ranges := scalar_ranges(program, followed) if followed else {}):
        return program

    def change(stmt: ir.Stmt, place: Place, values: Values) -> ir.Stmt:
        stmt = _stmt(stmt, place, values)
        if isinstance(stmt, ir.For) and not stmt.fixed:
            start, stop = _limited("max", stmt.start, place, values), _limited("min", stmt.stop, place, values)
            return replace(stmt, start=start, stop=stop)
        return stmt

    return replace(program, body=map_knowing(program.body, Place(program), Values(followed, ranges), change))


def _limited(extreme: str, bound: ir.Expr, place: Place, values: Values) -> ir.Expr:
    if not touched(bound) & values.ranges.keys():
        return bound
    known = values.knowing(place, formula := values.of(bound)).ranges
    limit = known.ceiling(formula) if extreme == "min" else known.floor(formula)
    is_near = limit is not None and min(map(abs, known.interval(limit))) < min(LAST_RESORTS) // 4
    return linear.extreme(extreme, (bound, limit)) if limit and is_near and not known.may_wrap(limit) else bound


def _stmt(stmt: ir.Stmt, place: Place, values: Values) -> ir.Stmt:
    return map_operands(stmt, lambda operand: _expr(operand, place, values))


def _expr(expr: ir.Expr, place: Place, values: Values) -> ir.Expr:
    if isinstance(expr, ir.Select):
        condition = _expr(expr.condition, place, values)
        test = values.of(condition)
        then = _expr(expr.then, values.within(place, Guard(test)), values)
        otherwise = _expr(expr.otherwise, values.within(place, Guard(test, holds=False)), values)
        return replace(expr, condition=condition, then=then, otherwise=otherwise)
    expr = map_operands(expr, lambda operand: _expr(operand, place, values))
    match expr:
        case ir.Op("wrap", (index, extent)):
            place = values.knowing(place, formula := values.of(index))
            if proves_less(place, build.ZERO, formula, or_equal=True):
                return index
            if proves_less(place, formula, build.ZERO):
                return build.op("add", index, extent)
        case ir.Check(value, (low, high)):
            # For an index, 0 is as good a bound, and it cannot wrap as the negative of a length that is data might.
            lows = (build.ZERO, low) if touched(high) and high.dtype is INT64 and low == linear.sub(0, high) else (low,)
            for each in lows:
                formulas = [values.of(part) for part in (each, value, high)]
                if proves_between(values.knowing(place, *formulas), *formulas):
                    return value
        case ir.Op("eq", (test, build.TRUE)):
            return test
        case ir.Check(ir.Op("lt", (ir.Op("abs", (error,)), ir.Const(limit))), ()) if not may_fault(error):
            # A product of Python ints is checked by an estimate in floats.
            if 2 * _magnitude(error, place, values) < limit:
                return build.TRUE
        case ir.Check(value, ()):
            test = values.of(value if value.dtype is BOOL else build.passes(expr))
            if proves(values.knowing(place, test), test):
                return build.TRUE if value.dtype is BOOL and not may_fault(value) else value
    return expr


def _magnitude(expr: ir.Expr, place: Place, values: Values) -> float:
    """A bound on the size of a polynomial in integers, but for rounding."""
    match expr:
        case ir.Const(number):
            return abs(number)
        case ir.Cast(whole, dtype) if whole.dtype is INT64 and dtype is FLOAT64:
            formula = values.of(whole)
            return max(map(abs, values.knowing(place, formula).ranges.interval(formula)))
        case ir.Op("add" | "sub" | "mul" as name, args, dtype) if dtype is FLOAT64:
            first, second = (_magnitude(arg, place, values) for arg in args)
            return first * second if name == "mul" else first + second
    return math.inf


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
        slow = replace_each(clone((nest,), names), ir.For, lambda loop: replace(loop, hint=""))
        return ir.If(test, map_statements(fast, passed, _with_known_limits), slow, span=nest.span)

    return replace(program, body=visit(program.body, Place(program)))


def _is_conversion(node: ir.Node) -> TypeGuard[ir.Check]:
    return isinstance(node, ir.Check) and node.fault.error is OverflowError


def _with_conversions_ahead(nest: ir.Stmt, place: Place, names: Names) -> ir.Block:
    """Whether a scalar argument fits a dtype, as in `x[i] + k`, is checked once if the nest is sure to ask."""
    parameters = {*place.program.scalars, *(size for size, _ in place.program.sizes)}
    results: dict[ir.Check, ir.Buffer] = {}
    for node, path in node_paths((nest,)):
        is_fixed = _is_conversion(node) and not touched(node) and variables(node) <= parameters
        if isinstance(node, ir.Check) and is_fixed and node not in results and is_always_reached(place, path):
            results[node] = ir.Buffer(names.fresh("checked"), node.dtype)
    ahead = (stmt for check, result in results.items() for stmt in (ir.Allocate(result), ir.Store(result, (), check)))
    return *ahead, replace_each(nest, ir.Check, lambda check: check.value if check in results else check)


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


def _with_known_limits(loop: ir.Stmt, place: Place) -> ir.Stmt:
    """Writes `range(n)` over `x[i]` as `range(min(n, len(x)))`, so that the planner knows how long it may be."""
    if not (isinstance(loop, ir.For) and variables((loop.start, loop.stop)) & set(place.program.scalars)):
        return loop
    at_most = partial(proves_less, place, or_equal=True)
    for access in accesses(loop.body):
        for index, extent in zip(access.indices, access.buffer.shape, strict=True):
            first = linear.sub(loop.var, index)  # the loop variable's value at the axis's first element
            end = linear.add(first, extent)
            if isinstance(first, ir.Const) and at_most(first, loop.start) and at_most(loop.stop, end):
                return replace(loop, start=build.op("max", loop.start, first), stop=build.op("min", loop.stop, end))
    return loop
