"""Folds constants, puts indices in normal form, and removes control flow whose outcome is known.

Keeps every value to the bit, and every fault.
"""

import math
from dataclasses import replace

from hybrid.analysis.ranges import Ranges
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL, INT64, DType, promote
from hybrid.ir.linear import Linear
from hybrid.ir.operators import GRADIENT_MARKS, OPPOSITE
from hybrid.ir.rebuilding import map_blocks, map_operands, substitute, transform
from hybrid.ir.traversal import is_arithmetic, jumps, may_fault, operands

_LEAVES, _LINEAR = (ir.Var, ir.Const), ("add", "sub", "mul", "neg")
_MOST_JUMPS = 16  # each continue that becomes a branch nests the rest of the loop one level deeper


def simplify(program: ir.Program) -> ir.Program:
    return replace(program, body=simplify_block(program.body, Ranges.of(program)))


def remove_gradient_stops(program: ir.Program) -> ir.Program:
    """For a program that will be run and not differentiated, where they would only hide patterns."""

    def change(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt:
        return node.args[0] if isinstance(node, ir.Op) and node.name in GRADIENT_MARKS else node

    return replace(program, body=transform(program.body, change))


def simplify_expr(expr: ir.Expr, ranges: Ranges) -> ir.Expr:
    if _is_settled(expr):
        return expr
    if id(expr) not in ranges.simplified:  # the copies of an unrolled body share most of their nodes
        ranges.simplified[id(expr)] = expr, _simplified(expr, ranges)
    return ranges.simplified[id(expr)][1]


def _simplified(expr: ir.Expr, ranges: Ranges) -> ir.Expr:
    simple = _folded(map_operands(expr, lambda operand: simplify_expr(operand, ranges)), ranges)
    if simple != expr:
        return simple
    if not _consults_ranges(expr) and all(map(_is_settled, operands(expr))):
        ir.facts_of(expr)[_is_settled] = True
    return expr


def _is_settled(expr: ir.Expr) -> bool:
    """Whether it has been found to be as simple as it can be, under any ranges. Most are simplified many times."""
    return isinstance(expr, _LEAVES) or _is_settled in ir.facts_of(expr)


def _consults_ranges(expr: ir.Expr) -> bool:
    return isinstance(expr, ir.Op) and expr.args[0].dtype is INT64 and expr.name not in _LINEAR


def _folded(expr: ir.Expr, ranges: Ranges) -> ir.Expr:
    match expr:
        case ir.Op("invert", (test,)) if test.dtype is BOOL:
            return _negated(test)
        case ir.Op(name, args):
            folded = build.op(name, *args, span=expr.span)
            return _index(folded, ranges) if isinstance(folded, ir.Op) and args[0].dtype is INT64 else folded
        case ir.Cast(ir.Const() as value, dtype):
            return build.cast(value, dtype)
        case ir.Cast(ir.Cast(ir.Load() | ir.Op() as half, wide), dtype) if dtype is half.dtype and dtype.is_half:
            return half if promote(wide, dtype) is wide else expr
        case ir.Cast(ir.Cast(value, DType.FLOAT32), DType.FLOAT64) if value.dtype.is_half:
            return build.cast(value, DType.FLOAT64)
        case ir.Select(condition, then, otherwise):
            return _choice(condition, then, otherwise)
    return expr


def _choice(condition: ir.Expr, then: ir.Expr, otherwise: ir.Expr) -> ir.Expr:
    """A test of indices and sizes need not short-circuit. As a plain `and`, its parts can be moved one by one."""
    if then == otherwise and not may_fault(condition):
        return then
    if otherwise == build.FALSE and is_arithmetic(then):
        return build.op("and", condition, then)
    if then == build.TRUE and is_arithmetic(otherwise):
        return build.op("or", condition, otherwise)
    return build.select(condition, then, otherwise)


def _negated(test: ir.Expr) -> ir.Expr:
    match test:
        case ir.Op(name, (a, _)) if name in OPPOSITE and a.dtype is INT64:
            return replace(test, name=OPPOSITE[name])
        case ir.Op("or", args):
            return build.op("and", *map(_negated, args))
    return build.op("invert", test, span=test.span)


def _index(expr: ir.Op, ranges: Ranges) -> ir.Expr:
    if expr.name in _LINEAR:
        return linear.add(expr)
    if len(expr.args) != 2 or may_fault(expr):
        return expr
    if expr.name in ("min", "max") and (fewer := _without_shifted_copies(expr, ranges)):
        return fewer
    a, b = expr.args
    if expr.name in ("floordiv", "mod") and isinstance(b, ir.Const) and (parts := _divided(a, int(b.value), ranges)):
        return parts[expr.name == "mod"]
    (a_low, a_high), (b_low, b_high) = ranges.interval(a), ranges.interval(b)
    at_most, below = a_high <= b_low or a == b, a_high < b_low
    at_least, above = a_low >= b_high or a == b, a_low > b_high
    outcomes = {  # for each operator, pairs of a fact and the value that follows from it
        "min": ((at_most, a), (at_least, b)),
        "max": ((at_least, a), (at_most, b)),
        "lt": ((below, build.TRUE), (at_least, build.FALSE)),
        "le": ((at_most, build.TRUE), (above, build.FALSE)),
        "gt": ((above, build.TRUE), (at_most, build.FALSE)),
        "ge": ((at_least, build.TRUE), (below, build.FALSE)),
        "eq": ((a == b, build.TRUE), (below or above, build.FALSE)),
        "ne": ((below or above, build.TRUE), (a == b, build.FALSE)),
        "mod": ((a_low >= 0 and below, a), (b == build.ONE, build.ZERO)),
        "floordiv": ((a_low >= 0 and below, build.ZERO), (b == build.ONE, a)),
    }
    return next((value for holds, value in outcomes.get(expr.name, ()) if holds), expr)


def _without_shifted_copies(extreme: ir.Op, ranges: Ranges) -> ir.Expr | None:
    """`min(n, i + 1, i + 2)` is `min(n, i + 1)`. The rows of a tile on a triangle's edge make many of these."""
    parts, sign = linear.arguments(extreme.name, extreme), 1 if extreme.name == "min" else -1
    best: dict[object, tuple[int, ir.Expr]] = {}
    for part in parts:
        form = Linear.of(part)
        key = part if ranges.may_wrap(part) else frozenset(form.terms.items())
        if key not in best or sign * form.constant < best[key][0]:
            best[key] = sign * form.constant, part
    return linear.extreme(extreme.name, (part for _, part in best.values())) if len(best) < len(parts) else None


def simplify_block(block: ir.Block, ranges: Ranges) -> ir.Block:
    result: list[ir.Stmt] = []
    for stmt in block:
        result += _stmt(map_operands(stmt, lambda operand: simplify_expr(operand, ranges)), ranges)
        if result and isinstance(result[-1], ir.Break | ir.Continue):
            break
    return tuple(result)


def _stmt(stmt: ir.Stmt, ranges: Ranges) -> ir.Block:
    match stmt:
        case ir.For():
            return _loop(stmt, ranges)
        case ir.While(ir.Const(False)) | ir.Assert(ir.Const(True)):
            return ()
        case ir.While(_, body):
            return (replace(stmt, body=simplify_block(_without_continues(body), ranges)),)
        case ir.If(ir.Const(taken), then, otherwise):
            return simplify_block(then if taken else otherwise, ranges)
        case ir.If():
            return _branch(map_blocks(stmt, lambda arm: simplify_block(arm, ranges)))
    return (stmt,)


def _loop(loop: ir.For, ranges: Ranges) -> ir.Block:
    if ranges.interval(loop.stop)[1] <= ranges.interval(loop.start)[0]:
        return ()
    if set(linear.arguments("max", loop.start)) & set(linear.minimands(loop.stop)):
        return ()
    body = _without_continues(loop.body)
    runs_once = isinstance(loop.start, ir.Const) and linear.extent(loop) == build.ONE and not jumps(body)
    if runs_once and loop.kind not in ir.GPU_KINDS:
        return simplify_block(substitute(body, {loop.var: loop.start}), ranges)
    body = simplify_block(body, ranges.within(loop))
    return (map_blocks(loop, lambda _: body),) if body else ()


def _without_continues(body: ir.Block) -> ir.Block:
    """Turns `if c: continue` and what follows into the two arms of one branch, which can be vectorised."""
    return body if len(jumps(body)) > _MOST_JUMPS else _as_branches(body)


def _as_branches(body: ir.Block) -> ir.Block:
    for position, stmt in enumerate(body):
        rest = body[position + 1 :]
        match stmt:
            case ir.Continue():
                return body[:position]
            case ir.If(_, (*_, ir.Continue())):
                then, otherwise = stmt.then, stmt.otherwise + rest
            case ir.If(_, _, (*_, ir.Continue())):
                then, otherwise = stmt.then + rest, stmt.otherwise
            case ir.If() if not rest:
                then, otherwise = stmt.then, stmt.otherwise
            case _:
                continue
        return (*body[:position], replace(stmt, then=_as_branches(then), otherwise=_as_branches(otherwise)))
    return body


def _branch(branch: ir.If) -> ir.Block:
    match branch.then, branch.otherwise:
        case (), ():
            return (branch,) if may_fault(branch.condition) else ()
        case (), otherwise:
            opposite = _negated(branch.condition)
            return (replace(branch, condition=opposite, then=otherwise, otherwise=()),)
        case (ir.Store() as first,), (ir.Store() as second,):
            if (first.buffer, first.indices) == (second.buffer, second.indices) and not may_fault(first.indices):
                return (replace(first, value=ir.Select(branch.condition, first.value, second.value)),)
    return (branch,)


def _divided(value: ir.Expr, divisor: int, ranges: Ranges) -> tuple[ir.Expr, ir.Expr] | None:
    """The quotient and the remainder, if they are simpler, as for `(32 * i + j) // 32`. The value must not fault."""
    if divisor < 2 or ranges.may_wrap(value):
        return None
    form = Linear.of(value)
    for unit in sorted({divisor, *(math.gcd(divisor, factor) for factor in form.terms.values())} - {1}, reverse=True):
        units, rest = _in_units(form, unit)
        low, high = ranges.interval(rest)
        if low // unit == high // unit and not ranges.may_wrap(rest):
            units, rest = linear.add(units, low // unit), linear.sub(rest, low // unit * unit)
            if unit == divisor:
                return units, rest
            per = ir.Const(divisor // unit)
            return build.op("floordiv", units, per), linear.add(linear.mul(build.op("mod", units, per), unit), rest)
    return None


def _in_units(form: Linear, unit: int) -> tuple[ir.Expr, ir.Expr]:
    whole = {term: factor // unit for term, factor in form.terms.items() if factor % unit == 0}
    rest = {term: factor for term, factor in form.terms.items() if term not in whole}
    return Linear(whole).expr(), Linear(rest, form.constant).expr()
