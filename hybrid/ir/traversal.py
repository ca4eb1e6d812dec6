"""The one way to visit the IR, so that no analysis has to remember to recurse, and what is asked of it most."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, TypeVar

from hybrid.ir import nodes as ir
from hybrid.ir.nodes import remembered

Tree = ir.Expr | ir.Stmt | Sequence[ir.Expr | ir.Stmt]
Access = ir.Load | ir.Store | ir.Update | ir.Window
_Jump = ir.Break | ir.Continue
N = TypeVar("N", bound=ir.Expr | ir.Stmt)
T = TypeVar("T")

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
_OPERANDS_LAST_FIRST = {kind: names[::-1] for kind, names in OPERAND_FIELDS.items()}
_FAULTING = frozenset({ir.Check, ir.Assert, ir.Call})
_NOT_ARITHMETIC = _FAULTING | {ir.Load, ir.Store, ir.Update, ir.Window}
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


def _roots(tree: Tree) -> Sequence[ir.Expr | ir.Stmt]:
    return tree if isinstance(tree, SEQUENCES) else (tree,)


@remembered
def _descendants(root: ir.Expr | ir.Stmt) -> tuple[ir.Expr | ir.Stmt, ...]:
    if type(root) in BLOCK_FIELDS:
        return tuple(walk([*operands(root), *chain(*blocks(root))]))
    found, pending = [], operands(root)[::-1]
    while pending:
        found.append(node := pending.pop())
        for name in _OPERANDS_LAST_FIRST.get(type(node), ()):
            child = getattr(node, name)
            if isinstance(child, tuple):
                pending += child[::-1]
            else:
                pending.append(child)
    return tuple(found)


def walk(tree: Tree) -> Iterator[ir.Expr | ir.Stmt]:
    """Every node, parents first, in program order."""
    found: list[ir.Expr | ir.Stmt] = []
    for root in _roots(tree):
        found.append(root)
        if type(root) in OPERAND_FIELDS:
            found += _descendants(root)
    return iter(found)


@remembered
def _nested_statements(stmt: ir.Stmt) -> tuple[ir.Stmt, ...]:
    return tuple(statements(chain(*blocks(stmt))))


def statements(block: Iterable[ir.Stmt]) -> Iterator[ir.Stmt]:
    """Like `walk`, without the cost of entering expressions."""
    for stmt in block:
        yield stmt
        if type(stmt) in BLOCK_FIELDS:
            yield from _nested_statements(stmt)


def _gathering(own: Callable[[ir.Expr | ir.Stmt], Iterable[T]]) -> Callable[[ir.Expr | ir.Stmt], frozenset[T]]:
    """What is found in a node's own expressions, and in those of the statements that are nested in it."""

    @remembered
    def gathered(node: ir.Expr | ir.Stmt) -> frozenset[T]:
        found = frozenset(own(node))
        return found.union(*map(gathered, chain(*blocks(node)))) if type(node) in BLOCK_FIELDS else found

    return gathered


def _own_nodes(node: ir.Expr | ir.Stmt) -> Iterator[ir.Expr | ir.Stmt]:
    return walk(operands(node) if type(node) in BLOCK_FIELDS else node)


def _own_writes(stmt: ir.Expr | ir.Stmt) -> list[ir.Buffer]:
    if isinstance(stmt, ir.Call):
        return [arg.buffer for arg in stmt.args if isinstance(arg, ir.Window) and arg.writable]
    return [stmt.buffer] if isinstance(stmt, ir.Store | ir.Update) else []


# Of one node. These are remembered, so asking them of each statement of a block costs little.
buffers_in = _gathering(lambda root: [node.buffer for node in _own_nodes(root) if isinstance(node, Access)])
buffer_names_in = remembered(lambda node: frozenset(buffer.name for buffer in buffers_in(node)))
_variables_under = _gathering(lambda root: [node for node in _own_nodes(root) if isinstance(node, ir.Var)])
_written_in = _gathering(_own_writes)
allocated_in = _gathering(lambda stmt: [stmt.buffer] if isinstance(stmt, ir.Allocate) else [])
_kinds_in = _gathering(lambda root: map(type, _own_nodes(root)))


def variables_in(node: ir.Expr | ir.Stmt) -> frozenset[ir.Var]:
    return frozenset((node,)) if isinstance(node, ir.Var) else _variables_under(node)


def _union(gathered: Callable[[Any], frozenset[T]], roots: Iterable[ir.Expr | ir.Stmt]) -> set[T]:
    found: set[T] = set()
    found.update(*map(gathered, roots))
    return found


def _has_any(tree: Tree, kinds: frozenset[type]) -> bool:
    return not all(map(kinds.isdisjoint, map(_kinds_in, _roots(tree))))


def find(tree: Tree, kind: type[N]) -> list[N]:
    return [node for node in walk(tree) if isinstance(node, kind)]


@remembered
def _nested_loops(stmt: ir.Stmt) -> list[ir.For]:
    return loops_in(chain(*blocks(stmt)))


def loops_in(block: Iterable[ir.Stmt]) -> list[ir.For]:
    found: list[ir.For] = []
    for stmt in block:
        if type(stmt) in BLOCK_FIELDS:
            found += [stmt, *_nested_loops(stmt)] if isinstance(stmt, ir.For) else _nested_loops(stmt)
    return found


def vars_of(loops: Iterable[ir.For]) -> set[ir.Var]:
    return {loop.var for loop in loops}


def bounds_of(loops: Iterable[ir.For]) -> list[ir.Expr]:
    return [bound for loop in loops for bound in (loop.start, loop.stop)]


def accesses(tree: Tree, buffer: ir.Buffer | None = None) -> list[Access]:
    return [n for n in walk(tree) if isinstance(n, Access) and (buffer is None or n.buffer.name == buffer.name)]


def touched(tree: Tree) -> set[ir.Buffer]:
    return _union(buffers_in, _roots(tree))


def written(block: Sequence[ir.Stmt]) -> set[ir.Buffer]:
    return _union(_written_in, block)


def calls_out(block: Sequence[ir.Stmt]) -> bool:
    return any(ir.Call in _kinds_in(stmt) for stmt in block)


def reach(access: Access) -> tuple[ir.Expr, ...]:
    """The indices that confine an access, for analysis. A window is taken to touch its whole buffer."""
    return () if isinstance(access, ir.Window) else access.indices


def allocated(block: Sequence[ir.Stmt]) -> set[ir.Buffer]:
    return _union(allocated_in, block)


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
    return _union(variables_in, _roots(tree))


def conjuncts(condition: ir.Expr) -> list[ir.Expr]:
    """The tests that must all hold."""
    if isinstance(condition, ir.Op) and condition.name == "and":
        return [test for arg in condition.args for test in conjuncts(arg)]
    return [condition]


def may_fault(tree: Tree) -> bool:
    return _has_any(tree, _FAULTING)


def is_arithmetic(tree: Tree) -> bool:
    """Whether it is made of constants and variables alone, so that it has the same value wherever they do."""
    return not _has_any(tree, _NOT_ARITHMETIC)


def jumps(block: Sequence[ir.Stmt]) -> list[ir.Break | ir.Continue]:
    """The breaks and continues that leave this block."""
    found: list[ir.Break | ir.Continue] = []
    for stmt in block:
        if isinstance(stmt, _Jump):
            found.append(stmt)
        elif isinstance(stmt, ir.If):
            found += _jumps_from(stmt)
    return found


@remembered
def _jumps_from(branch: ir.If) -> list[_Jump]:
    return jumps(branch.then + branch.otherwise)
