"""Removes the checks that are proved to pass, and the wrap-around of indices that are proved not to be negative.

A frontend checks every index. So an access is unchecked only if this pass has a proof for it.
"""

from dataclasses import replace

from hybrid.analysis.bounds import proves, proves_between, proves_less
from hybrid.analysis.places import Guard, Place, nested_blocks
from hybrid.analysis.values import Values
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import allocated, map_blocks, map_operands, written


def remove_proved_checks(program: ir.Program) -> ir.Program:
    return replace(program, body=without_proved_checks(program.body, Place(program)))


def without_proved_checks(block: ir.Block, place: Place) -> ir.Block:
    return _block(block, place, Values.behind_checks(block))


def _block(block: ir.Block, place: Place, values: Values) -> ir.Block:
    """The conditions and bounds of `place` are written in the names that `values` gives."""
    result = []
    for stmt in block:
        changing = written((stmt,)) | allocated((stmt,)) if values.followed else ()
        values = values.without(changing) if isinstance(stmt, ir.While) else values
        stmt = map_operands(stmt, lambda operand: _expr(operand, place, values))  # noqa: B023
        frames = [_named(frame, values) for _, frame in nested_blocks(stmt)]
        result.append(_nested(stmt, place, frames, values.without(changing if isinstance(stmt, ir.For) else ())))
        match stmt:
            case ir.If(_, (*_, ir.Break() | ir.Continue())):
                place = place.within(frames[1])
        values = values.after(stmt) if isinstance(stmt, ir.Store) else values.without(changing)
    return tuple(result)


def _nested(stmt: ir.Stmt, place: Place, frames: list[ir.For | Guard], values: Values) -> ir.Stmt:
    remaining = iter(frames)
    return map_blocks(stmt, lambda block: _block(block, place.within(next(remaining)), values.without(())))


def _named(frame: ir.For | Guard, values: Values) -> ir.For | Guard:
    if isinstance(frame, ir.For):
        return map_operands(frame, values.of)
    return frame if frame.condition is None else Guard(values.of(frame.condition), frame.holds)


def _expr(expr: ir.Expr, place: Place, values: Values) -> ir.Expr:
    if isinstance(expr, ir.Select):
        condition = _expr(expr.condition, place, values)
        test = values.of(condition)
        then = _expr(expr.then, place.within(Guard(test)), values)
        otherwise = _expr(expr.otherwise, place.within(Guard(test, holds=False)), values)
        return replace(expr, condition=condition, then=then, otherwise=otherwise)
    expr = map_operands(expr, lambda operand: _expr(operand, place, values))
    match expr:
        case ir.Op("wrap", (index, extent)):
            if proves_less(place, build.ZERO, values.of(index), or_equal=True):
                return index
            if proves_less(place, values.of(index), build.ZERO):
                return build.op("add", index, extent)
        case ir.Check(value, (low, high)) if proves_between(place, *map(values.of, (low, value, high))):
            return value
        case ir.Check(value, ()) if proves(place, values.of(build.passes(expr))):
            return value
    return expr
