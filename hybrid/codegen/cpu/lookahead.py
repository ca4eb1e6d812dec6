"""Says which row a lookup will want a few iterations from now, since no hardware prefetcher can guess that."""

import math
from dataclasses import replace

from hybrid.analysis.lockstep import Varying
from hybrid.analysis.ranges import Ranges
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import find, touched, transform, variables

_DISTANCE = 16  # lookups
_SMALLEST_TABLE = 1 << 20  # bytes; a smaller one is in a near cache anyway


def upcoming(program: ir.Program, load: ir.Load, varying: Varying) -> ir.Load | None:
    """The same part of the row that a later cell of the list of rows names. It may lie outside the table."""
    rows = [index for index in load.indices if touched(index)]
    if load.buffer not in program.inputs or len(rows) != 1 or varying.affects(rows[0]):
        return None
    typical = Ranges.typical(program)
    if load.buffer.dtype.size * math.prod(typical.interval(n)[1] for n in load.buffer.shape) < _SMALLEST_TABLE:
        return None
    match find(row := transform(rows[0], _unchecked), ir.Load):
        case [lookup] if lookup.buffer in program.inputs and lookup.buffer.strides is None and variables(lookup):
            # The list is taken as flat, so that the end of one of its rows looks into the next.
            flat = replace(lookup.buffer, shape=(linear.product(lookup.buffer.shape),))
            ahead = linear.add(linear.offset(lookup.buffer, lookup.indices), _DISTANCE)
            at = build.op("max", build.op("min", ahead, linear.sub(flat.shape[0], 1)), build.ZERO)
            later = transform(row, lambda node: ir.Load(flat, (at,)) if node == lookup else node)
            return replace(load, indices=tuple(later if index is rows[0] else index for index in load.indices))
    return None


def _unchecked(node: ir.Expr) -> ir.Expr:
    match node:
        case ir.Check(value) | ir.Op("wrap", (value, _)):
            return value
    return node
