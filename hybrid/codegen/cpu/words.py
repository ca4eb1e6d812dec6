"""Finds an int32 that is put together from neighbouring small integers in memory, which one load can read whole."""

from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT32
from hybrid.ir.traversal import may_fault, touched


def word_in_memory(expr: ir.Expr) -> ir.Load | None:
    """The load of its lowest part."""
    parts = [_part(each) for each in linear.arguments("or", expr)] if expr.dtype is INT32 else []
    if not parts or not (first := parts[0]) or len(parts) * first[0].dtype.size != INT32.size:
        return None
    lowest, bits = first[0], 8 * first[0].dtype.size
    start = linear.offset(lowest.buffer, lowest.indices)
    for number, part in enumerate(parts):
        if not part or (part[0].buffer, part[1]) != (lowest.buffer, bits * number):
            return None
        if linear.sub(linear.offset(lowest.buffer, part[0].indices), start) != ir.Const(number):
            return None
    return lowest


def _part(expr: ir.Expr) -> tuple[ir.Load, int] | None:
    """A load's own bits, and how far they are shifted."""
    match expr:
        case ir.Op("lshift", (inner, ir.Const(int(shift)))) if (part := _part(inner)) and not part[1]:
            return part[0], shift
        case ir.Op("and", (ir.Cast(ir.Load() as load), ir.Const(mask))) if mask == 2 ** (8 * load.dtype.size) - 1:
            is_plain = load.dtype.is_integer and not (touched(load.indices) or may_fault(load))
            return (load, 0) if is_plain else None
    return None
