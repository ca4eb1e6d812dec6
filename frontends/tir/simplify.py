"""Simplifies an expression. Index arithmetic goes through the IR's own simplifier and prover, and is shown again."""

from collections.abc import Callable, Mapping
from contextlib import suppress

from hybrid.analysis.bounds import proves
from hybrid.errors import CompileError
from hybrid.frontends.checks import without_checks
from hybrid.frontends.tir import expr as tir
from hybrid.frontends.tir import intrinsics
from hybrid.frontends.tir.context import Context, Lowered
from hybrid.frontends.tir.expr import cast
from hybrid.frontends.tir.functor import find, map_children
from hybrid.frontends.tir.values import Values
from hybrid.frontends.tir.view import Viewer
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL, DType
from hybrid.transforms.passes.simplify import simplify_expr

_FOLDING_CALLS: dict[str, Callable[..., tir.PrimExpr]] = {
    **{f"tir.{name}": getattr(intrinsics, name) for name in ("likely", "floor", "ceil", "trunc", "round", "nearbyint")},
    **{f"tir.bitwise_{name}": getattr(tir, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    "tir.shift_left": tir.shift_left,
    "tir.shift_right": tir.shift_right,
    "tir.fabs": tir.absolute,
    "tir.pow": tir.power,
}
_FORMULA_NODES = (tir.Var, tir.IntImm, tir.BinaryOpExpr, tir.Not, tir.Cast, tir.Select)


def simplify(expr: object, ranges: Mapping[tir.Var, tir.Range] | None = None) -> tir.PrimExpr:
    """`ranges` confines some variables. A SizeVar is never negative."""
    done: dict[int, tir.PrimExpr] = {}

    def visit(old: tir.PrimExpr) -> tir.PrimExpr:
        if id(old) not in done:
            node = old
            if not _is_formula(node):
                node = map_children(node, visit)
                with suppress(CompileError):  # such as a division by zero, which a condition may guard
                    node = _folded(node)
            done[id(old)] = _through_ir(node, ranges or {}) if _is_formula(node) else node
        return done[id(old)]

    return visit(tir.as_expr(expr))


def _is_formula(expr: tir.PrimExpr) -> bool:
    nodes = find(expr, tir.PrimExpr)
    return all(isinstance(node, _FORMULA_NODES) and node.dtype in ("int32", "int64", "bool") for node in nodes)


def _folded(node: tir.PrimExpr) -> tir.PrimExpr:
    match node:
        case tir.BinaryOpExpr():
            return tir.BINARY[type(node)][1](node.a, node.b)
        case tir.Not():
            return tir.logical_not(node.a)
        case tir.Cast() if not isinstance(node, tir.ImplicitCast):
            return cast(node.value, node.dtype)
        case (
            tir.Select(condition=tir.IntImm(value=taken), true_value=then, false_value=otherwise)
            | tir.Call(name="if_then_else", args=[tir.IntImm(value=taken), then, otherwise])
        ):
            return then if taken else otherwise
        case tir.Call(op=op, args=args) if all(isinstance(arg, tir.Constant) for arg in args):
            return _FOLDING_CALLS[op.name](*args) if op.name in _FOLDING_CALLS else node
    return node


def _through_ir(expr: tir.PrimExpr, ranges: Mapping[tir.Var, tir.Range]) -> tir.PrimExpr:
    limits = [end for each in ranges.values() for end in (each.min, each.extent)]
    mentioned = dict.fromkeys([*ranges, *(var for each in (expr, *limits) for var in find(each, tir.Var))])
    context = Context([var for var in mentioned if isinstance(var, tir.SizeVar) and var not in ranges], set(), False)
    values = Values(context)
    induction_vars = {var: ir.Var(context.names.fresh(var.name)) for var in mentioned if var.dtype != "bool"}
    induction_vars = {var: induction_var for var, induction_var in induction_vars.items() if var not in context.sizes}
    context.values |= induction_vars
    lowest, highest = DType.INT32.limits
    anything = tir.Range(lowest, highest + 1)
    confined = {var: anything for var in induction_vars if var.dtype == "int32" and var not in ranges} | dict(ranges)
    for var, span in confined.items():
        start, extent = (without_checks(values.index(end)) for end in (span.min, span.extent))
        context.place = context.place.within(ir.For(induction_vars[var], start, linear.add(start, extent), ()))
    value = without_checks(values.value(expr, in_index=True))
    if context.block:  # it was too large to take in at once
        return expr
    value = _simplified(value, context)
    lowered = Lowered(context.place.program, (), {}, context.sizes | context.scalars | induction_vars, {})
    return cast(Viewer(lowered).expr(value), expr.dtype)


def _simplified(value: ir.Expr, context: Context) -> ir.Expr:
    value = simplify_expr(value, context.place.ranges)
    if value.dtype is not BOOL or isinstance(value, ir.Const):
        return value
    if proves(context.place, value):
        return build.TRUE
    return build.FALSE if proves(context.place, build.op("invert", value)) else value
