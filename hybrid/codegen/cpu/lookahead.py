"""Says which cells to fetch before they are wanted, where no hardware prefetcher could guess them."""

import math
from dataclasses import replace

from hybrid.analysis.lockstep import Varying
from hybrid.analysis.ranges import Ranges
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import accesses, find, loops_in, may_fault, touched, transform, variables

_DISTANCE = 16  # lookups
_SMALLEST_TABLE = 1 << 20  # bytes; a smaller one is in a near cache anyway


def anticipated(loop: ir.For) -> list[ir.Load]:
    """The cells that an iteration of a vector loop was asked to fetch. They may lie outside their tensors."""
    cells = []
    for name, distance in loop.ahead:
        for use in (use for use in accesses(loop.body) if use.buffer.name == name):
            is_plain = not (touched(use.indices) or may_fault(use.indices) or loops_in(loop.body))
            if is_plain and linear.slope(linear.offset(use.buffer, use.indices), loop.var) == build.ONE:
                cells.append(_flat(use.buffer, linear.add(linear.offset(use.buffer, use.indices), distance)))
                break
    return cells


def _flat(buffer: ir.Buffer, offset: ir.Expr) -> ir.Load:
    return ir.Load(replace(buffer, shape=(linear.product(buffer.shape),), strides=None), (offset,))


def upcoming(program: ir.Program, load: ir.Load, varying: Varying) -> ir.Load | None:
    """The same part of the row that a later cell of the list of rows names. It may lie outside the table.

    The list is read only where the load itself has just read it, so it has a last cell to stop at.
    """
    rows = [index for index in load.indices if touched(index)]
    if load.buffer not in program.inputs or len(rows) != 1 or varying.affects(rows[0]):
        return None
    typical = Ranges.typical(program)
    if load.buffer.dtype.size * math.prod(typical.interval(n)[1] for n in load.buffer.shape) < _SMALLEST_TABLE:
        return None
    match find(row := transform(rows[0], _unchecked), ir.Load):
        case [lookup] if lookup.buffer in program.inputs and lookup.buffer.strides is None and variables(lookup):
            # The list is taken as flat, so that the end of one of its rows looks into the next.
            ahead = linear.add(linear.offset(lookup.buffer, lookup.indices), _DISTANCE)
            last = linear.sub(linear.product(lookup.buffer.shape), 1)
            cell = _flat(lookup.buffer, build.op("max", build.op("min", ahead, last), build.ZERO))
            later = transform(row, lambda node: cell if node == lookup else node)
            return replace(load, indices=tuple(later if index is rows[0] else index for index in load.indices))
    return None


def _unchecked(node: ir.Expr) -> ir.Expr:
    match node:
        case ir.Check(value) | ir.Op("wrap", (value, _)):
            return value
    return node
