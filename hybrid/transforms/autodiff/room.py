"""Gives a backward pass the checks of its capacities.

Pruning drops a check whose value is not used, since the forward pass has passed it. But a backward pass may be run
with less room than that had. So it starts with as much of the forward pass as those checks depend on.
"""

from dataclasses import replace

from hybrid.errors import OutOfRoom
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64
from hybrid.ir.rebuilding import Names, clone, transform
from hybrid.ir.traversal import find, operands, touched
from hybrid.transforms.autodiff.forward import prepared
from hybrid.transforms.autodiff.pruning import pruned


def with_room_checked(backward: ir.Program, forward: ir.Program) -> ir.Program:
    marker = ir.Buffer(Names(forward).fresh("longest"), INT64)

    def marked(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt | ir.Block:
        if not isinstance(node, ir.Stmt):
            return node
        checked = (each for each in operands(node) if any(c.fault.error is OutOfRoom for c in find(each, ir.Check)))
        return *(ir.Update(marker, (), build.cast(each, INT64), "max", span=node.span) for each in checked), node

    body = (*map(ir.Allocate, forward.outputs), ir.Store(marker, (), build.ZERO), *transform(forward.body, marked))
    needed = pruned(prepared(replace(forward, outputs=(marker,), body=body))[0].body, [marker])
    if marker not in touched(needed):
        return backward
    names = Names(replace(backward, body=(*backward.body, ir.Allocate(marker), *needed)))
    return replace(backward, body=(*clone((ir.Allocate(marker), *needed), names), *backward.body))
