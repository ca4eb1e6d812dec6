"""The one way to rebuild the IR, so that no pass has to remember to recurse, and fresh names for what it adds."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from operator import is_not
from typing import Any, NamedTuple, TypeVar

from hybrid.ir import nodes as ir
from hybrid.ir.traversal import (
    BLOCK_FIELDS,
    OPERAND_FIELDS,
    SEQUENCES,
    Access,
    Tree,
    allocated,
    buffer_names_in,
    loops_in,
    statements,
)

N = TypeVar("N", bound=ir.Expr | ir.Stmt)
T = TypeVar("T", bound=Tree)


def _with(node: N, changes: Mapping[str, object]) -> N:
    """`dataclasses.replace`, in a fifth of the time. No node has anything to check when it is made."""
    copy = object.__new__(type(node))
    copy.__dict__.update(node.__dict__, **changes)
    copy.__dict__.pop(ir.FACTS, None)
    return copy


def map_operands(node: N, change: Callable[[ir.Expr], ir.Expr]) -> N:
    changes: dict[str, Any] = {}
    for name in OPERAND_FIELDS.get(type(node), ()):
        old = getattr(node, name)
        if isinstance(old, tuple):
            items = tuple(map(change, old))
            if any(map(is_not, old, items)):
                changes[name] = items
        elif (new := change(old)) is not old:
            changes[name] = new
    return _with(node, changes) if changes else node


def map_blocks(stmt: N, change: Callable[[ir.Block], Sequence[ir.Stmt]]) -> N:
    changes: dict[str, ir.Block] = {}
    for name in BLOCK_FIELDS.get(type(stmt), ()):
        old = getattr(stmt, name)
        if len(new := tuple(change(old))) != len(old) or any(map(is_not, old, new)):
            changes[name] = new
    return _with(stmt, changes) if changes else stmt


def transform(tree: T, change: Callable[[Any], Any], concerns: Callable[[Any], bool] | None = None) -> T:
    """Rebuild from the leaves up. `change` gives a node's replacement; for a statement that may be a tuple of them.

    `concerns` is a quick test of a statement. One that fails it is left whole.
    """
    rebuilder = _Rebuilder(change, concerns)
    rebuilt: T = rebuilder.several(tree) if isinstance(tree, SEQUENCES) else rebuilder.node(tree)
    return rebuilt


class _Rebuilder(NamedTuple):
    """Closures that call each other would be a cycle, which keeps the old tree until the collector runs."""

    change: Callable[[Any], Any]
    concerns: Callable[[Any], bool] | None

    def node(self, old: Any) -> Any:
        if type(old) in OPERAND_FIELDS:
            old = map_operands(old, self.node)
            if type(old) in BLOCK_FIELDS:
                old = map_blocks(old, self.several)
        return self.change(old)

    def several(self, items: Any) -> Any:
        result: list[Any] = []
        for item in items:
            new = self.node(item) if self.concerns is None or self.concerns(item) else item
            result += new if isinstance(new, tuple) else (new,)
        return tuple(result)


def substitute(tree: T, values: Mapping[ir.Var, ir.Expr]) -> T:
    return transform(tree, lambda node: values.get(node, node) if isinstance(node, ir.Var) else node)


def replace_each(tree: T, kind: type[N], change: Callable[[N], ir.Expr | ir.Stmt | ir.Block]) -> T:
    """`transform`, for the nodes of one kind."""
    return transform(tree, lambda node: change(node) if isinstance(node, kind) else node)


def map_accesses(tree: T, buffer: ir.Buffer, change: Callable[[Any], ir.Expr | ir.Stmt | ir.Block]) -> T:
    """`transform`, for the accesses of one buffer."""
    return transform(
        tree,
        lambda node: change(node) if isinstance(node, Access) and node.buffer.name == buffer.name else node,
        lambda stmt: buffer.name in buffer_names_in(stmt),
    )


def redirect(tree: T, old: ir.Buffer, new: ir.Buffer, indices: Callable[[ir.Indices], ir.Indices] = tuple) -> T:
    """Point every access of one buffer at another."""
    return map_accesses(tree, old, lambda access: replace(access, buffer=new, indices=indices(access.indices)))


def renamed(tree: T, new: Mapping[ir.Buffer, ir.Buffer]) -> T:
    """With other buffers in the accesses and allocations of these."""
    return transform(tree, lambda n: _with(n, {"buffer": new[n.buffer]}) if getattr(n, "buffer", None) in new else n)


def without_buffers(block: ir.Block, buffers: Collection[ir.Buffer]) -> ir.Block:
    """Without the statements that allocate and write these. A loop that is left empty goes too."""
    kept = (s for s in block if not (isinstance(s, ir.Allocate | ir.Store | ir.Update) and s.buffer in buffers))
    thinned = (map_blocks(stmt, lambda inner: without_buffers(inner, buffers)) for stmt in kept)
    return tuple(stmt for stmt in thinned if not isinstance(stmt, ir.For) or stmt.body)


def without_checks(expr: ir.Expr) -> ir.Expr:
    """Its value wherever it does not fault."""
    return replace_each(expr, ir.Check, lambda check: check.value)


def replace_expr(tree: T, old: ir.Expr, new: ir.Expr) -> T:
    read = buffer_names_in(old)
    return transform(
        tree,
        lambda node: new if type(node) is type(old) and node == old else node,
        (lambda stmt: read <= buffer_names_in(stmt)) if read else None,
    )


class Names:
    """Hands out names that nothing else has."""

    def __init__(self, program: ir.Program | None = None) -> None:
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


def clone(block: Sequence[ir.Stmt], names: Names) -> ir.Block:
    """A copy whose loops and buffers have fresh names, so that it can stand beside the original."""
    loop_vars = {loop.var: ir.Var(names.fresh(loop.name)) for loop in loops_in(block)}
    own = (stmt.buffer for stmt in statements(block) if isinstance(stmt, ir.Allocate))
    buffers = {buffer: replace(buffer, name=names.fresh(buffer.name)) for buffer in own}
    return renamed(with_loop_vars(tuple(block), loop_vars), buffers)


def with_loop_vars(tree: T, new: Mapping[ir.Var, ir.Var]) -> T:
    """With other variables for these loops."""

    def change(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt:
        if isinstance(node, ir.For):
            return replace(node, var=new.get(node.var, node.var))
        return new.get(node, node) if isinstance(node, ir.Var) else node

    return transform(tree, change)


def clone_loop(loop: ir.For, name: str, names: Names) -> ir.For:
    """Like `clone`, with this name for the loop itself."""
    return with_loop_vars(replace(loop, body=clone(loop.body, names)), {loop.var: ir.Var(name)})
