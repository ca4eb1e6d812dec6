"""Along which thread axes the values of a launch can differ. Threads all read the same from one shared cell."""

from collections.abc import Iterator

from hybrid.ir import nodes as ir
from hybrid.ir.traversal import Tree, blocks, jumps, operands, touched, variables, written
from hybrid.transforms.passes.barriers.launch import Launch, is_bound

Axes = frozenset[ir.Var]


class Taint:
    """The axes of each private buffer. They only ever grow."""

    def __init__(self, launch: Launch, private: set[ir.Buffer]) -> None:
        self._counters = frozenset(axis.var for axis in launch.threads)
        self.buffers: dict[ir.Buffer, Axes] = dict.fromkeys(private, frozenset())

    def of(self, tree: Tree) -> Axes:
        return (self._counters & variables(tree)).union(*(self.buffers.get(buffer, ()) for buffer in touched(tree)))

    def spread(self, stmt: ir.Stmt, axes: Axes) -> bool:
        """Gives the axes to the private buffers that a statement writes, and says whether any were new."""
        grown = [buffer for buffer in written((stmt,)) if not axes <= self.buffers.get(buffer, axes)]
        for buffer in grown:
            self.buffers[buffer] |= axes
        return bool(grown)


def trace_values(launch: Launch, private: set[ir.Buffer]) -> Taint:
    """Follows the thread counters through assignments, and through the control flow around them."""
    taint = Taint(launch, private)

    def visit(block: ir.Block, control: Axes, around: Axes) -> Iterator[bool]:
        for stmt in block:
            axes = control | taint.of(steering(stmt))
            if isinstance(stmt, ir.Call):
                yield taint.spread(stmt, axes | around)  # each thread makes its own call
            elif isinstance(stmt, ir.Store | ir.Update):
                yield taint.spread(stmt, axes)
            for inner in blocks(stmt):
                yield from visit(inner, axes, around | {stmt.var} if is_bound(stmt) else around)

    while sum(visit(launch.body, frozenset(), frozenset())):
        pass
    return taint


def steering(stmt: ir.Stmt) -> list[ir.Expr]:
    """The expressions that decide what a statement does. For a loop they include the conditions of its jumps."""
    return operands(stmt) + (_jump_conditions(stmt.body) if isinstance(stmt, ir.For | ir.While) else [])


def _jump_conditions(block: ir.Block) -> list[ir.Expr]:
    branches = [stmt for stmt in block if isinstance(stmt, ir.If) and jumps((stmt,))]
    return [
        each for branch in branches for each in (branch.condition, *_jump_conditions(branch.then + branch.otherwise))
    ]
