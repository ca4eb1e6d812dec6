"""Finds strided vector stores that together fill a stretch of memory, to be shuffled and stored together."""

from collections import defaultdict
from itertools import takewhile

from hybrid.analysis.lockstep import SHUFFLED_STRIDE, Varying
from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.ir.linear import Linear
from hybrid.ir.traversal import accesses, jumps, may_fault, touched

_FEWEST_TURNED, _MOST_TURNED = 3, 16


def interleaved_stores(block: ir.Block, varying: Varying) -> list[list[int]]:
    """Each group's positions in the block, in the order of their cells. All may wait for the last to be reached.

    Either the group fills the gaps between the lanes, or those are wide, and it gives each lane a short row.
    """
    fields: dict[tuple[ir.Buffer, ir.Expr, int], dict[int, int]] = defaultdict(dict)
    for position, stmt in enumerate(block):
        if isinstance(stmt, ir.Store) and stmt.indices and not (touched(stmt.indices) or may_fault(stmt.indices)):
            offset = Linear.of(linear.offset(stmt.buffer, stmt.indices))
            start = Linear(offset.terms).expr()
            match linear.slope(start, varying.counter):
                case ir.Const(int(step)) if step >= 2:
                    fields[stmt.buffer, start, step][offset.constant] = position
    groups = []
    for (buffer, _, step), positions in fields.items():
        while positions:
            cells = takewhile(positions.__contains__, range(min(positions), min(positions) + min(step, _MOST_TURNED)))
            group = [positions.pop(cell) for cell in cells]
            stretch = block[min(group) : max(group) + 1]
            is_enough = len(group) >= (step if step <= SHUFFLED_STRIDE else _FEWEST_TURNED)
            if is_enough and len(group) == len(accesses(stretch, buffer)) and not jumps(stretch):
                groups.append(group)
    return groups
