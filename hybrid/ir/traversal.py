"""The one way to visit and rebuild the IR, so that no pass has to remember to recurse."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from operator import is_not
from typing import Any, TypeVar

from hybrid.ir.nodes import (
    Allocate,
    Assert,
    Block,
    Break,
    Buffer,
    Call,
    Cast,
    Check,
    Continue,
    Expr,
    For,
    If,
    Indices,
    Load,
    Op,
    Poll,
    Program,
    Select,
    Stmt,
    Store,
    Update,
    Var,
    While,
    Window,
)

Tree = Expr | Stmt | Sequence[Expr | Stmt]
Access = Load | Store | Update | Window
N = TypeVar("N", bound=Expr | Stmt)
T = TypeVar("T", bound=Tree)

_OPERAND_FIELDS: dict[type, tuple[str, ...]] = {
    Load: ("indices",),
    Op: ("args",),
    Cast: ("value",),
    Select: ("condition", "then", "otherwise"),
    Check: ("value", "bounds"),
    Store: ("value", "indices"),
    Update: ("value", "indices"),
    For: ("start", "stop"),
    While: ("condition",),
    If: ("condition",),
    Assert: ("condition",),
    Window: ("indices", "shape"),
    Call: ("args",),
    Poll: ("cost",),
}
_BLOCK_FIELDS: dict[type, tuple[str, ...]] = {For: ("body",), While: ("body",), If: ("then", "otherwise")}
_CHILDREN_LAST_FIRST = {kind: (*names, *_BLOCK_FIELDS.get(kind, ()))[::-1] for kind, names in _OPERAND_FIELDS.items()}
_SEQUENCES = (tuple, list)


def operands(node: Expr | Stmt) -> list[Expr]:
    """The expressions directly under a node, in the order that they are evaluated."""
    found: list[Expr] = []
    for name in _OPERAND_FIELDS.get(type(node), ()):
        value = getattr(node, name)
        found += value if isinstance(value, tuple) else (value,)
    return found


def value_operands(node: Expr | Stmt) -> list[Expr]:
    """The operands that are not indices."""
    return [] if isinstance(node, Load) else [node.value] if isinstance(node, Store | Update) else operands(node)


def blocks(node: Expr | Stmt) -> list[Block]:
    names = _BLOCK_FIELDS.get(type(node))
    return [getattr(node, name) for name in names] if names else []


def walk(tree: Tree) -> Iterator[Expr | Stmt]:
    """Every node, parents first, in program order."""
    pending = list(reversed(tree)) if isinstance(tree, _SEQUENCES) else [tree]
    while pending:
        node: Any = pending.pop()
        yield node
        for name in _CHILDREN_LAST_FIRST.get(type(node), ()):
            child = getattr(node, name)
            if isinstance(child, tuple):
                pending += child[::-1]
            else:
                pending.append(child)


def statements(block: Sequence[Stmt]) -> Iterator[Stmt]:
    """Like `walk`, without the cost of entering expressions."""
    for stmt in block:
        yield stmt
        for name in _BLOCK_FIELDS.get(type(stmt), ()):
            yield from statements(getattr(stmt, name))


def find(tree: Tree, kind: type[N]) -> list[N]:
    return [node for node in walk(tree) if isinstance(node, kind)]


def loops_in(block: Sequence[Stmt]) -> list[For]:
    return [stmt for stmt in statements(block) if isinstance(stmt, For)]


def vars_of(loops: Iterable[For]) -> set[Var]:
    return {loop.var for loop in loops}


def bounds_of(loops: Iterable[For]) -> list[Expr]:
    return [bound for loop in loops for bound in (loop.start, loop.stop)]


def accesses(tree: Tree, buffer: Buffer | None = None) -> list[Access]:
    return [n for n in walk(tree) if isinstance(n, Access) and (buffer is None or n.buffer.name == buffer.name)]


def touched(tree: Tree) -> set[Buffer]:
    return {access.buffer for access in accesses(tree)}


def written(block: Sequence[Stmt]) -> set[Buffer]:
    found = set()
    for stmt in statements(block):
        if isinstance(stmt, Store | Update):
            found.add(stmt.buffer)
        elif isinstance(stmt, Call):
            found |= {arg.buffer for arg in stmt.args if isinstance(arg, Window) and arg.writable}
    return found


def calls_out(block: Sequence[Stmt]) -> bool:
    return any(isinstance(stmt, Call) for stmt in statements(block))


def reach(access: Access) -> tuple[Expr, ...]:
    """The indices that confine an access, for analysis. A window is taken to touch its whole buffer."""
    return () if isinstance(access, Window) else access.indices


def allocated(block: Sequence[Stmt]) -> set[Buffer]:
    return {stmt.buffer for stmt in statements(block) if isinstance(stmt, Allocate)}


def results_of(block: Sequence[Stmt]) -> list[Buffer]:
    """The buffers that it writes and that outlive it, in the order of their names."""
    return sorted(written(block) - allocated(block), key=lambda buffer: buffer.name)


def unstable(block: Sequence[Stmt]) -> set[Buffer]:
    """The buffers that cannot be read ahead of it: those that it writes, or allocates."""
    return written(block) | allocated(block)


def own_tensors(block: Sequence[Stmt]) -> list[Buffer]:
    """The tensors that the block itself allocates, and not a statement nested in it."""
    return [stmt.buffer for stmt in block if isinstance(stmt, Allocate) and stmt.buffer.shape]


def conflict(first: Sequence[Stmt], second: Sequence[Stmt]) -> bool:
    """Whether one writes a buffer that the other uses."""
    return bool(written(first) & touched(second) or touched(first) & written(second))


def node_count(tree: Tree) -> int:
    return sum(1 for _ in walk(tree))


def variables(tree: Tree) -> set[Var]:
    return set(find(tree, Var))


def conjuncts(condition: Expr) -> list[Expr]:
    """The tests that must all hold."""
    if isinstance(condition, Op) and condition.name == "and":
        return [test for arg in condition.args for test in conjuncts(arg)]
    return [condition]


def may_fault(tree: Tree) -> bool:
    return any(isinstance(node, Check | Assert | Call) for node in walk(tree))


def is_arithmetic(tree: Tree) -> bool:
    """Whether it is made of constants and variables alone, so that it has the same value wherever they do."""
    return not any(isinstance(node, Access | Check | Assert | Call) for node in walk(tree))


def jumps(block: Sequence[Stmt]) -> list[Break | Continue]:
    """The breaks and continues that leave this block."""
    found: list[Break | Continue] = []
    for stmt in block:
        if isinstance(stmt, Break | Continue):
            found.append(stmt)
        elif isinstance(stmt, If):
            found += jumps(stmt.then) + jumps(stmt.otherwise)
    return found


def _with(node: N, changes: Mapping[str, object]) -> N:
    """`dataclasses.replace`, in a fifth of the time. No node has anything to check when it is made."""
    copy = object.__new__(type(node))
    vars(copy).update(vars(node), **changes)
    return copy


def map_operands(node: N, change: Callable[[Expr], Expr]) -> N:
    changes: dict[str, Any] = {}
    for name in _OPERAND_FIELDS.get(type(node), ()):
        old = getattr(node, name)
        if isinstance(old, tuple):
            items = tuple(map(change, old))
            if any(map(is_not, old, items)):
                changes[name] = items
        elif (new := change(old)) is not old:
            changes[name] = new
    return _with(node, changes) if changes else node


def map_blocks(stmt: N, change: Callable[[Block], Sequence[Stmt]]) -> N:
    if type(stmt) not in _BLOCK_FIELDS:
        return stmt
    return _with(stmt, {name: tuple(change(getattr(stmt, name))) for name in _BLOCK_FIELDS[type(stmt)]})


def transform(tree: T, change: Callable[[Any], Any]) -> T:
    """Rebuild from the leaves up. `change` gives a node's replacement; for a statement that may be a tuple of them."""

    def node(old: Any) -> Any:
        return change(map_blocks(map_operands(old, node), several))

    def several(items: Any) -> Any:
        result: list[Any] = []
        for item in items:
            new = node(item)
            result += new if isinstance(new, tuple) else (new,)
        return tuple(result)

    rebuilt: T = several(tree) if isinstance(tree, _SEQUENCES) else node(tree)
    return rebuilt


def substitute(tree: T, values: Mapping[Var, Expr]) -> T:
    return transform(tree, lambda node: values.get(node, node) if isinstance(node, Var) else node)


def replace_each(tree: T, kind: type[N], change: Callable[[N], Expr | Stmt | Block]) -> T:
    """`transform`, for the nodes of one kind."""
    return transform(tree, lambda node: change(node) if isinstance(node, kind) else node)


def map_accesses(tree: T, buffer: Buffer, change: Callable[[Any], Expr | Stmt | Block]) -> T:
    """`transform`, for the accesses of one buffer."""
    return transform(tree, lambda n: change(n) if isinstance(n, Access) and n.buffer.name == buffer.name else n)


def redirect(tree: T, old: Buffer, new: Buffer, indices: Callable[[Indices], Indices] = tuple) -> T:
    """Point every access of one buffer at another."""
    return map_accesses(tree, old, lambda access: replace(access, buffer=new, indices=indices(access.indices)))


def renamed(tree: T, new: Mapping[Buffer, Buffer]) -> T:
    """With other buffers in the accesses and allocations of these."""
    return transform(tree, lambda n: _with(n, {"buffer": new[n.buffer]}) if getattr(n, "buffer", None) in new else n)


def without_buffers(block: Block, buffers: Collection[Buffer]) -> Block:
    """Without the statements that allocate and write these."""
    kept = (stmt for stmt in block if not (isinstance(stmt, Allocate | Store | Update) and stmt.buffer in buffers))
    return tuple(map_blocks(stmt, lambda inner: without_buffers(inner, buffers)) for stmt in kept)


def replace_expr(tree: T, old: Expr, new: Expr) -> T:
    return transform(tree, lambda node: new if type(node) is type(old) and node == old else node)


class Names:
    """Hands out names that nothing else has."""

    def __init__(self, program: Program | None = None) -> None:
        self._taken: set[str] = set()
        self._counts: dict[str, int] = {}
        if program:
            self._taken = {item.name for item in program.inputs + program.outputs + program.scalars}
            self._taken |= {size.name for size, _ in program.sizes}
            self._taken |= {loop.name for loop in loops_in(program.body)}
            self._taken |= {buffer.name for buffer in allocated(program.body)}

    def __contains__(self, name: str) -> bool:
        return name in self._taken

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._counts[wanted] = self._counts.get(wanted, 1) + 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._taken.add(name)
        return name


def clone(block: Sequence[Stmt], names: Names) -> Block:
    """A copy whose loops and buffers have fresh names, so that it can stand beside the original."""
    loop_vars = {loop.var: Var(names.fresh(loop.name)) for loop in loops_in(block)}
    own = (stmt.buffer for stmt in statements(block) if isinstance(stmt, Allocate))
    buffers = {buffer: replace(buffer, name=names.fresh(buffer.name)) for buffer in own}
    return renamed(with_loop_vars(tuple(block), loop_vars), buffers)


def with_loop_vars(tree: T, new: Mapping[Var, Var]) -> T:
    """With other variables for these loops."""

    def change(node: Expr | Stmt) -> Expr | Stmt:
        if isinstance(node, For):
            return replace(node, var=new.get(node.var, node.var))
        return new.get(node, node) if isinstance(node, Var) else node

    return transform(tree, change)


def clone_loop(loop: For, name: str, names: Names) -> For:
    """Like `clone`, with this name for the loop itself."""
    return with_loop_vars(replace(loop, body=clone(loop.body, names)), {loop.var: Var(name)})
