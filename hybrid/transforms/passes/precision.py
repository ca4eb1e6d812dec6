"""Computes in float32 what was asked for in float64, where the result cannot tell.

Python's `math` functions work in float64. `y[i] = math.exp(x[i])` rounds the result at once, so for float32 it may as
well be float32's `exp`. `total += math.exp(x[i])` stays as it is, since there the float64 range and digits show.
"""

import math
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np

from hybrid.analysis.ranges import Ranges
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64, promote
from hybrid.ir.operators import OPERATORS, Rule
from hybrid.ir.rebuilding import Names, replace_expr, transform
from hybrid.ir.traversal import allocated, find, touched

_EXACT = ("neg", "abs", "sign", "copysign", "min", "max", "floor", "ceil", "trunc", "round")
_MOST_EXPONENT = math.log(np.finfo(np.float64).max)


def narrow_floats(program: ir.Program) -> ir.Program:
    def change(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt:
        match node:
            case ir.Cast(value, dtype) if value.dtype is FLOAT64 and dtype is not FLOAT64:
                is_rounded = dtype.is_float and not program.strict
                if narrow := _exactly(value) or (is_rounded and _rounded(value)):
                    return build.cast(narrow, dtype)
            case ir.Cast(value, dtype) if value.dtype is INT64 and (whole := _whole(value)):
                # Vectors convert a float32 to a narrow integer far faster than to an int64. An int has no minus zero.
                if dtype.is_float:
                    return build.cast(build.op("add", whole, build.const(0, FLOAT32)), dtype)
                if dtype.is_integer and all(map(dtype.holds, Ranges({}, {}).interval(value))):
                    return build.cast(whole, dtype)
            case ir.Op(_, args, dtype) if args[0].dtype is FLOAT64 and dtype is BOOL:
                return _on_float32(node) or node
        return node

    return replace(program, body=transform(_with_narrow_variables(program), change))


def _with_narrow_variables(program: ir.Program) -> ir.Block:
    """A variable that is rounded to float32 wherever it is read is rounded as it is assigned instead."""
    block, names = program.body, Names(program)
    reads = Counter(load.buffer for load in find(block, ir.Load) if load.dtype is FLOAT64)
    roundings: defaultdict[ir.Buffer, dict[ir.Expr, ir.Buffer]] = defaultdict(dict)
    for cast in find(block, ir.Cast):
        if variable := _variable_rounded_by(cast):
            reads[variable] -= 1
            if cast not in (forms := roundings[variable]):
                name = names.fresh(variable.name) if forms else variable.name
                forms[cast] = replace(variable, name=name, dtype=FLOAT32)
    local = allocated(block) - {update.buffer for update in find(block, ir.Update)}
    local -= {s.buffer for s in find(block, ir.Store) if len(roundings[s.buffer]) > 1 and s.buffer in touched(s.value)}
    narrow = {scalar: forms for scalar, forms in roundings.items() if forms and scalar in local and not reads[scalar]}

    def change(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt | ir.Block:
        match node:
            case ir.Allocate(buffer) if buffer in narrow:
                return tuple(replace(node, buffer=each) for each in narrow[buffer].values())
            case ir.Store(buffer, _, value) if buffer in narrow:
                values = ((each, replace_expr(form, ir.Load(buffer), value)) for form, each in narrow[buffer].items())
                return tuple(replace(node, buffer=each, value=rounded) for each, rounded in values)
            case ir.Cast() if (variable := _variable_rounded_by(node)) in narrow:
                return ir.Load(narrow[variable][node], (), span=node.span)
        return node

    return transform(block, change) if narrow else block


def _variable_rounded_by(cast: ir.Cast) -> ir.Buffer | None:
    """`a` in `float32(a)`, and in `float32(a * 0.0)`, which is the first step of `h = a * h + x` after `h = 0.0`."""
    match cast.value:
        case ir.Load(v, ()) | ir.Op("mul", (ir.Load(v, ()), ir.Const(0)) | (ir.Const(0), ir.Load(v, ()))):
            return v if v.dtype is FLOAT64 and cast.dtype is FLOAT32 else None
    return None


def _exactly(expr: ir.Expr) -> ir.Expr | None:
    """The float32 expression that has the very same value, if there is one."""
    match expr:
        case ir.Const(value):
            return narrow if (narrow := build.const(value, FLOAT32)).value == value or math.isnan(value) else None
        case ir.Cast(value) if promote(value.dtype, FLOAT32) is FLOAT32:
            return build.cast(value, FLOAT32)
        case ir.Op(name) if name in _EXACT:
            return _on_float32(expr)
        case ir.Op("mul", (ir.Op("exp", (x,)), ir.Const(0) as zero) | (ir.Const(0) as zero, ir.Op("exp", (x,)))):
            if narrow_power := _exactly(x):
                is_finite = build.op("lt", narrow_power, _rounded_up(_MOST_EXPONENT))
                return ir.Select(is_finite, build.cast(zero, FLOAT32), build.const(math.nan, FLOAT32), span=expr.span)
        case ir.Select(condition, then, otherwise) if (a := _exactly(then)) and (b := _exactly(otherwise)):
            return ir.Select(condition, a, b, span=expr.span)
        case ir.Check(value, (ir.Const(low), ir.Const(high))) if narrow_value := _exactly(value):
            return replace(expr, value=narrow_value, bounds=(_rounded_up(low), _rounded_up(high)))
    return None


def _whole(expr: ir.Expr) -> ir.Expr | None:
    """The float32 expression that has the same value as an int64 one, such as `round(x)`, if there is one."""
    match expr:
        case ir.Cast(ir.Check(ir.Op("floor" | "ceil" | "trunc" | "round")) as checked) if checked.dtype is FLOAT32:
            return checked
        case ir.Op("min" | "max" as name, args) if any(map(_whole, args)):
            parts = [part for arg in args if (part := _exactly(arg) if isinstance(arg, ir.Const) else _whole(arg))]
            return build.op(name, *parts, span=expr.span) if len(parts) == 2 else None
        case ir.Check(value, (ir.Const(low), ir.Const(high))) if whole := _whole(value):
            return replace(expr, value=whole, bounds=(_rounded_up(low), _rounded_up(high)))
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
