"""Removes the checks that are proved to pass, and the wrap-around of indices that are proved not to be negative.

A frontend checks every index. So an access is unchecked only if this pass has a proof for it.
"""

from dataclasses import replace

from hybrid.analysis.bounds import proves, proves_between, proves_less
from hybrid.analysis.places import Guard, Place, map_nested
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import map_operands


def remove_proved_checks(program: ir.Program) -> ir.Program:
    return replace(program, body=without_proved_checks(program.body, Place(program)))


def without_proved_checks(block: ir.Block, place: Place) -> ir.Block:
    result = []
    for stmt in block:
        stmt = map_operands(stmt, lambda operand: _expr(operand, place))  # noqa: B023
        result.append(map_nested(stmt, place, without_proved_checks))
        match stmt:
            case ir.If(condition, (*_, ir.Break() | ir.Continue())):
                place = place.within(Guard(condition, holds=False))
    return tuple(result)


def _expr(expr: ir.Expr, place: Place) -> ir.Expr:
    if isinstance(expr, ir.Select):
        condition = _expr(expr.condition, place)
        then = _expr(expr.then, place.within(Guard(condition)))
        otherwise = _expr(expr.otherwise, place.within(Guard(condition, holds=False)))
        return replace(expr, condition=condition, then=then, otherwise=otherwise)
    expr = map_operands(expr, lambda operand: _expr(operand, place))
    match expr:
        case ir.Op("wrap", (index, extent)):
            if proves_less(place, build.ZERO, index, or_equal=True):
                return index
            if proves_less(place, index, build.ZERO):
                return build.op("add", index, extent)
        case ir.Check(value, (low, high)) if proves_between(place, low, value, high):
            return value
        case ir.Check(value, ()) if proves(place, build.passes(expr)):
            return value
    return expr
