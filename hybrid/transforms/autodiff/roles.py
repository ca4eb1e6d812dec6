"""Marks each loop of a backward pass as recomputed or adjoint, so that `explain` can show the two apart.

The mark is the class of the loop's span, which every later pass and fusion keeps.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import astuple, replace

from hybrid.ir import nodes as ir
from hybrid.ir.rebuilding import map_blocks
from hybrid.ir.traversal import statements, touched, written
from hybrid.transforms.autodiff.activity import reached
from hybrid.transforms.results import AdjointSpan, RecomputedSpan


def with_roles(program: ir.Program, seeds: Collection[ir.Buffer]) -> ir.Program:
    """A loop is adjoint if it writes anything that the seeds flow into, or a gradient."""
    feeds: defaultdict[ir.Buffer, list[ir.Buffer]] = defaultdict(list)
    for write in statements(program.body):
        if isinstance(write, ir.Store | ir.Update):
            for source in touched(write.value):
                feeds[source].append(write.buffer)
    cotangents = reached(seeds, feeds) | set(program.outputs)

    def marked(stmt: ir.Stmt) -> ir.Stmt:
        stmt = map_blocks(stmt, lambda block: tuple(map(marked, block)))
        if not (stmt.span and isinstance(stmt, ir.For | ir.While)):
            return stmt
        role = AdjointSpan if written((stmt,)) & cotangents else RecomputedSpan
        return replace(stmt, span=role(*astuple(stmt.span)))

    span = program.span and AdjointSpan(*astuple(program.span))
    return replace(program, body=tuple(map(marked, program.body)), span=span)
