"""Gives a search that remembers only a position, `if x[i] > x[at]: at = i`, a scalar for its best score too.

That is the form in which planners know an argmax.
"""

from dataclasses import replace

from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64
from hybrid.ir.traversal import Names, may_fault, substitute, touched, transform, variables


def remember_best_scores(program: ir.Program) -> ir.Program:
    names = Names(program)

    def change(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt:
        match node:
            case ir.For(body=(ir.If(ir.Op("lt" | "le" | "gt" | "ge") as test, (ir.Store() as keep,), ()),)):
                return _with_best(node, test, keep, names) or node
        return node

    return replace(program, body=transform(program.body, change))


def _with_best(loop: ir.For, test: ir.Op, keep: ir.Store, names: Names) -> ir.Stmt | None:
    at = ir.Load(keep.buffer, keep.indices)
    # An int32 position is the counter only if the counter is sure to fit.
    fits = all(isinstance(end, ir.Const) and at.dtype.holds(end.value) for end in (loop.start, loop.stop))
    if not (at.dtype is INT64 or (at.dtype.is_integer and fits)) or keep.value != build.cast(loop.var, at.dtype):
        return None
    if loop.var in variables(at) or touched(at.indices) or may_fault(at):
        return None
    for score, remembered in (test.args, test.args[::-1]):
        if keep.buffer in touched(score) or may_fault(score):
            continue
        if _unchecked(remembered) == substitute(score, {loop.var: build.cast(at, INT64)}):
            best = ir.Buffer(names.fresh("best"), score.dtype)
            compared = replace(test, args=tuple(score if arg is score else ir.Load(best) for arg in test.args))
            search = replace(loop, body=(ir.If(compared, (ir.Store(best, (), score), keep)),))
            runs = build.op("lt", loop.start, loop.stop)
            return ir.If(runs, (ir.Allocate(best), ir.Store(best, (), remembered), search), span=loop.span)
    return None


def _unchecked(expr: ir.Expr) -> ir.Expr:
    """What the expression is wherever its indices are in range and not negative."""

    def plain(index: ir.Expr, extent: ir.Expr) -> ir.Expr:
        match index:
            case ir.Op("wrap", (ir.Check(value), length)) if length == extent:  # a shorter view's check must stay
                return value
        return index

    def change(node: ir.Expr) -> ir.Expr:
        if isinstance(node, ir.Load):
            return replace(node, indices=tuple(map(plain, node.indices, node.buffer.shape)))
        return node

    return transform(expr, change)
