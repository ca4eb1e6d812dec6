"""Finds strided vector stores that together fill a stretch of memory, to be shuffled and stored as whole vectors."""

from collections import defaultdict

from hybrid.analysis.lockstep import SHUFFLED_STRIDE, Varying
from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.ir.linear import Linear
from hybrid.ir.traversal import accesses, jumps, may_fault, touched


def interleaved_stores(block: ir.Block, varying: Varying) -> list[list[int]]:
    """Each group's positions in the block, in the order of their cells. All may wait for the last to be reached."""
    fields: dict[tuple[ir.Buffer, ir.Expr, int], dict[int, int]] = defaultdict(dict)
    for position, stmt in enumerate(block):
        if isinstance(stmt, ir.Store) and stmt.indices and not (touched(stmt.indices) or may_fault(stmt.indices)):
            offset = Linear.of(linear.offset(stmt.buffer, stmt.indices))
            start = Linear(offset.terms).expr()
            match linear.slope(start, varying.counter):
                case ir.Const(int(step)) if 2 <= step <= SHUFFLED_STRIDE:
                    fields[stmt.buffer, start, step][offset.constant] = position
    groups = []
    for (buffer, _, step), positions in fields.items():
        while positions:
            cells = range(min(positions), min(positions) + step)
            group = [positions.pop(cell) for cell in cells if cell in positions]
            stretch = block[min(group) : max(group) + 1]
            if len(group) == step == len(accesses(stretch, buffer)) and not jumps(stretch):
                groups.append(group)
    return groups
