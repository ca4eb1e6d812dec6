"""Computes in float32 what was asked for in float64, where the result cannot tell.

Python's `math` functions work in float64. `y[i] = math.exp(x[i])` rounds the result at once, so for float32 it may as
well be float32's `exp`. `total += math.exp(x[i])` stays as it is, since there the float64 range and digits show.
"""

import math
from collections import Counter
from dataclasses import replace

import numpy as np

from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import FLOAT32, FLOAT64, promote
from hybrid.ir.operators import OPERATORS, Rule
from hybrid.ir.traversal import Access, allocated, find, transform

_EXACT = ("neg", "abs", "sign", "copysign", "min", "max", "floor", "ceil", "trunc", "round")


def narrow_floats(program: ir.Program) -> ir.Program:
    def change(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt:
        match node:
            case ir.Cast(value, dtype) if value.dtype is FLOAT64 and dtype is not FLOAT64:
                is_rounded = dtype.is_float and not program.strict
                if narrow := _exactly(value) or (is_rounded and _rounded(value)):
                    return build.cast(narrow, dtype)
            case ir.Op(name, args) if args[0].dtype is FLOAT64 and OPERATORS[name].rule in (
                Rule.COMPARE,
                Rule.CLASSIFY,
            ):
                return _on_float32(node) or node
        return node

    return replace(program, body=transform(_with_narrow_variables(program.body), change))


def _with_narrow_variables(block: ir.Block) -> ir.Block:
    """A variable that is rounded to float32 wherever it is read is rounded as it is assigned instead."""
    reads = Counter(load.buffer for load in find(block, ir.Load) if load.dtype is FLOAT64)
    reads.subtract(
        cast.value.buffer for cast in find(block, ir.Cast) if cast.dtype is FLOAT32 and isinstance(cast.value, ir.Load)
    )
    local = allocated(block) - {update.buffer for update in find(block, ir.Update)}
    narrow = {b: replace(b, dtype=FLOAT32) for b in local if b.dtype is FLOAT64 and not b.shape and not reads[b]}

    def change(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt:
        match node:
            case ir.Store(buffer, _, value) if buffer in narrow:
                return replace(node, buffer=narrow[buffer], value=build.cast(value, FLOAT32))
            case ir.Cast(ir.Load(buffer) as load, dtype) if buffer.dtype is dtype:
                return load
        is_moved = isinstance(node, Access | ir.Allocate) and node.buffer in narrow
        return (
            replace(node, buffer=narrow[node.buffer]) if isinstance(node, Access | ir.Allocate) and is_moved else node
        )

    return transform(block, change) if narrow else block


def _exactly(expr: ir.Expr) -> ir.Expr | None:
    """The float32 expression that has the very same value, if there is one."""
    match expr:
        case ir.Const(value):
            return narrow if (narrow := build.const(value, FLOAT32)).value == value or math.isnan(value) else None
        case ir.Cast(value) if promote(value.dtype, FLOAT32) is FLOAT32:
            return build.cast(value, FLOAT32)
        case ir.Op(name) if name in _EXACT:
            return _on_float32(expr)
        case ir.Select(condition, then, otherwise) if (a := _exactly(then)) and (b := _exactly(otherwise)):
            return ir.Select(condition, a, b, span=expr.span)
        case ir.Check(value, (ir.Const(low), ir.Const(high))) if narrow_value := _exactly(value):
            return replace(expr, value=narrow_value, bounds=(_rounded_up(low), _rounded_up(high)))
    return None


def _rounded(expr: ir.Expr) -> ir.Expr | None:
    """A float32 expression that is as close to the value as a math function has to be."""
    match expr:
        case ir.Op("neg" | "abs" as name, (value,)) if narrow := _rounded(value):
            return build.op(name, narrow, span=expr.span)
        case ir.Op(name) if name == "pow" or (OPERATORS[name].rule is Rule.FLOAT and not OPERATORS[name].symbol):
            return _on_float32(expr)
        case ir.Select(condition, then, otherwise) if any(arms := [_rounded(then), _rounded(otherwise)]):
            a, b = (narrow or build.cast(arm, FLOAT32) for narrow, arm in zip(arms, (then, otherwise), strict=True))
            return ir.Select(condition, a, b, span=expr.span)
    return None


def _on_float32(op: ir.Op) -> ir.Expr | None:
    args = [narrow for arg in op.args if (narrow := _exactly(arg))]
    return build.op(op.name, *args, span=op.span) if len(args) == len(op.args) else None


def _rounded_up(bound: float) -> ir.Const:
    nearest = FLOAT32.convert(bound)
    return build.const(nearest if float(nearest) >= bound else np.nextafter(nearest, np.float32(math.inf)), FLOAT32)
