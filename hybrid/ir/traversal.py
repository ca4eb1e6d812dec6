"""The one way to visit the IR, so that no analysis has to remember to recurse, and what is asked of it most."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from hybrid.ir import nodes as ir

Tree = ir.Expr | ir.Stmt | Sequence[ir.Expr | ir.Stmt]
Access = ir.Load | ir.Store | ir.Update | ir.Window
N = TypeVar("N", bound=ir.Expr | ir.Stmt)

OPERAND_FIELDS: dict[type, tuple[str, ...]] = {
    ir.Load: ("indices",),
    ir.Op: ("args",),
    ir.Cast: ("value",),
    ir.Select: ("condition", "then", "otherwise"),
    ir.Check: ("value", "bounds"),
    ir.Store: ("value", "indices"),
    ir.Update: ("value", "indices"),
    ir.For: ("start", "stop"),
    ir.While: ("condition",),
    ir.If: ("condition",),
    ir.Assert: ("condition",),
    ir.Window: ("indices", "shape"),
    ir.Call: ("args",),
    ir.Poll: ("cost",),
}
BLOCK_FIELDS: dict[type, tuple[str, ...]] = {ir.For: ("body",), ir.While: ("body",), ir.If: ("then", "otherwise")}
_CHILDREN_LAST_FIRST = {kind: (*names, *BLOCK_FIELDS.get(kind, ()))[::-1] for kind, names in OPERAND_FIELDS.items()}
SEQUENCES = (tuple, list)


def operands(node: ir.Expr | ir.Stmt) -> list[ir.Expr]:
    """The expressions directly under a node, in the order that they are evaluated."""
    found: list[ir.Expr] = []
    for name in OPERAND_FIELDS.get(type(node), ()):
        value = getattr(node, name)
        found += value if isinstance(value, tuple) else (value,)
    return found


def value_operands(node: ir.Expr | ir.Stmt) -> list[ir.Expr]:
    """The operands that are not indices."""
    return (
        [] if isinstance(node, ir.Load) else [node.value] if isinstance(node, ir.Store | ir.Update) else operands(node)
    )


def blocks(node: ir.Expr | ir.Stmt) -> list[ir.Block]:
    names = BLOCK_FIELDS.get(type(node))
    return [getattr(node, name) for name in names] if names else []


def walk(tree: Tree) -> Iterator[ir.Expr | ir.Stmt]:
    """Every node, parents first, in program order."""
    pending = list(reversed(tree)) if isinstance(tree, SEQUENCES) else [tree]
    while pending:
        node: Any = pending.pop()
        yield node
        for name in _CHILDREN_LAST_FIRST.get(type(node), ()):
            child = getattr(node, name)
            if isinstance(child, tuple):
                pending += child[::-1]
            else:
                pending.append(child)


def statements(block: Sequence[ir.Stmt]) -> Iterator[ir.Stmt]:
    """Like `walk`, without the cost of entering expressions."""
    for stmt in block:
        yield stmt
        for name in BLOCK_FIELDS.get(type(stmt), ()):
            yield from statements(getattr(stmt, name))


def find(tree: Tree, kind: type[N]) -> list[N]:
    return [node for node in walk(tree) if isinstance(node, kind)]


def loops_in(block: Sequence[ir.Stmt]) -> list[ir.For]:
    return [stmt for stmt in statements(block) if isinstance(stmt, ir.For)]


def vars_of(loops: Iterable[ir.For]) -> set[ir.Var]:
    return {loop.var for loop in loops}


def bounds_of(loops: Iterable[ir.For]) -> list[ir.Expr]:
    return [bound for loop in loops for bound in (loop.start, loop.stop)]


def accesses(tree: Tree, buffer: ir.Buffer | None = None) -> list[Access]:
    return [n for n in walk(tree) if isinstance(n, Access) and (buffer is None or n.buffer.name == buffer.name)]


def touched(tree: Tree) -> set[ir.Buffer]:
    return {access.buffer for access in accesses(tree)}


def written(block: Sequence[ir.Stmt]) -> set[ir.Buffer]:
    found = set()
    for stmt in statements(block):
        if isinstance(stmt, ir.Store | ir.Update):
            found.add(stmt.buffer)
        elif isinstance(stmt, ir.Call):
            found |= {arg.buffer for arg in stmt.args if isinstance(arg, ir.Window) and arg.writable}
    return found


def calls_out(block: Sequence[ir.Stmt]) -> bool:
    return any(isinstance(stmt, ir.Call) for stmt in statements(block))


def reach(access: Access) -> tuple[ir.Expr, ...]:
    """The indices that confine an access, for analysis. A window is taken to touch its whole buffer."""
    return () if isinstance(access, ir.Window) else access.indices


def allocated(block: Sequence[ir.Stmt]) -> set[ir.Buffer]:
    return {stmt.buffer for stmt in statements(block) if isinstance(stmt, ir.Allocate)}


def results_of(block: Sequence[ir.Stmt]) -> list[ir.Buffer]:
    """The buffers that it writes and that outlive it, in the order of their names."""
    return sorted(written(block) - allocated(block), key=lambda buffer: buffer.name)


def unstable(block: Sequence[ir.Stmt]) -> set[ir.Buffer]:
    """The buffers that cannot be read ahead of it: those that it writes, or allocates."""
    return written(block) | allocated(block)


def own_tensors(block: Sequence[ir.Stmt]) -> list[ir.Buffer]:
    """The tensors that the block itself allocates, and not a statement nested in it."""
    return [stmt.buffer for stmt in block if isinstance(stmt, ir.Allocate) and stmt.buffer.shape]


def conflict(first: Sequence[ir.Stmt], second: Sequence[ir.Stmt]) -> bool:
    """Whether one writes a buffer that the other uses."""
    return bool(written(first) & touched(second) or touched(first) & written(second))


def node_count(tree: Tree) -> int:
    return sum(1 for _ in walk(tree))


def variables(tree: Tree) -> set[ir.Var]:
    return set(find(tree, ir.Var))


def conjuncts(condition: ir.Expr) -> list[ir.Expr]:
    """The tests that must all hold."""
    if isinstance(condition, ir.Op) and condition.name == "and":
        return [test for arg in condition.args for test in conjuncts(arg)]
    return [condition]


def may_fault(tree: Tree) -> bool:
    return any(isinstance(node, ir.Check | ir.Assert | ir.Call) for node in walk(tree))


def is_arithmetic(tree: Tree) -> bool:
    """Whether it is made of constants and variables alone, so that it has the same value wherever they do."""
    return not any(isinstance(node, Access | ir.Check | ir.Assert | ir.Call) for node in walk(tree))


def jumps(block: Sequence[ir.Stmt]) -> list[ir.Break | ir.Continue]:
    """The breaks and continues that leave this block."""
    found: list[ir.Break | ir.Continue] = []
    for stmt in block:
        if isinstance(stmt, ir.Break | ir.Continue):
            found.append(stmt)
        elif isinstance(stmt, ir.If):
            found += jumps(stmt.then) + jumps(stmt.otherwise)
    return found
