"""`y[mask] = f(x[mask])` as one loop with a branch, which needs no list of positions and runs in SIMD lanes."""

import ast
from collections.abc import Callable

import numpy as np

from hybrid.frontends.script import intrinsics, tensors
from hybrid.frontends.script.context import Context
from hybrid.frontends.script.expressions import Call
from hybrid.frontends.script.operations import operate
from hybrid.frontends.script.selection import Array, Masked
from hybrid.frontends.script.trees import OPERATOR_NAMES
from hybrid.frontends.script.values import Static, Value, View


class _NotPointwise(Exception):
    pass


def may_be_mask(context: Context, key: ast.expr) -> bool:
    """Whether an index is worth a trial. One that calls something may give another mask each time."""
    if isinstance(key, ast.Tuple | ast.Slice) or any(isinstance(each, ast.Call) for each in ast.walk(key)):
        return False
    is_test = isinstance(key, ast.Compare | ast.UnaryOp) or isinstance(getattr(key, "op", None), ast.BitAnd | ast.BitOr)
    return is_test or (isinstance(key, ast.Name) and isinstance(context.frame.known(key.id), View))


def only_calls_ufuncs(context: Context, value_of: Callable[[ast.expr], Value], roots: list[ast.expr]) -> bool:
    def is_global(node: ast.expr) -> bool:
        if isinstance(node, ast.Attribute):
            return is_global(node.value)
        return isinstance(node, ast.Name) and context.frame.owner_of(node.id) is None

    calls = (node for root in roots for node in ast.walk(root) if isinstance(node, ast.Call))
    return all(is_global(c.func) and not c.keywords and _is_ufunc(value_of(c.func), len(c.args)) for c in calls)


def without_mask(
    context: Context, value_of: Callable[[ast.expr], Value], call: Call, place: Masked, key: ast.expr, node: ast.expr
) -> Value | None:
    """What the expression is with `x` for each `x[key]`, or None unless each element of that is from its own place."""
    mask = ast.dump(key)

    def mentions(node: ast.AST) -> bool:
        return any(isinstance(each, ast.Subscript) and ast.dump(each.slice) == mask for each in ast.walk(node))

    def spread(node: ast.expr) -> Value:
        if not mentions(node):
            if isinstance(value := value_of(node), tuple) or tensors.is_array(value):
                raise _NotPointwise
            return context.kept_number(value)
        with context.at(node):
            match node:
                case ast.Subscript(owner, index) if ast.dump(index) == mask and _has_shape(x := value_of(owner)):
                    return x
                case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in OPERATOR_NAMES:
                    return operate(context, OPERATOR_NAMES[type(op)], [spread(left), spread(right)])
                case ast.UnaryOp(op, operand) if type(op) in OPERATOR_NAMES:
                    return operate(context, OPERATOR_NAMES[type(op)], [spread(operand)])
                case ast.Call(function, args):
                    return call(node, value_of(function), [*map(spread, args)], {})
        raise _NotPointwise

    def _has_shape(value: Value) -> bool:
        is_alike = isinstance(value, View) and len(value.shape) == len(place.view.shape)
        return (
            is_alike and isinstance(value, Array) and all(map(context.writer.are_equal, value.shape, place.view.shape))
        )

    try:
        return spread(node)
    except _NotPointwise:
        return None


def _is_ufunc(called: Value, count: int) -> bool:
    function = called.value if isinstance(called, Static) else None
    is_operator = callable(function) and function in intrinsics.OPERATOR_OF
    return is_operator and (function is abs or (isinstance(function, np.ufunc) and function.nin == count))
