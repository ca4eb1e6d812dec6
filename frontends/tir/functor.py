"""The one way to visit and rebuild trees. Buffers, axes, combiners and tensors are leaves: they are shared."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from hybrid.frontends.tir import expr as tir
from hybrid.frontends.tir import stmt as st
from hybrid.frontends.tir.buffer import Buffer, BufferLoad, BufferStore, Load, Store
from hybrid.frontends.tir.expr import ExprOp, PrimExpr, Var, as_expr
from hybrid.frontends.tir.node import Array, Node, Stmt

__all__ = ["ir_transform", "post_order_visit", "structural_equal", "substitute"]

N = TypeVar("N", bound=Node)

_DECLARATIONS = ("loop_var", "var", "buffer_var", "node", "params")
_Child = PrimExpr | Stmt


def _fields(node: Node) -> Iterator[tuple[str, Any]]:
    return (field for field in vars(node).items() if field[0] not in _DECLARATIONS)


def children(node: Node, kind: Any = _Child) -> list[Any]:
    """The expressions and statements directly under a node, or its leaves of another kind. Not what it declares."""
    values = (value if isinstance(value, tuple) else (value,) for _, value in _fields(node))
    return [item for items in values for item in items if isinstance(item, kind)]


def post_order(roots: Iterable[N], below: Callable[[N], Iterable[N]]) -> Iterator[N]:
    """Every node of a graph once, after those below it. Its depth costs no stack."""
    seen: set[int] = set()
    for root in roots:
        pending = [(root, False)]
        while pending:
            node, is_entered = pending.pop()
            if is_entered:
                yield node
            elif id(node) not in seen:
                seen.add(id(node))
                pending += [(node, True), *((child, False) for child in reversed([*below(node)]))]


def walk(*trees: Node) -> Iterator[Node]:
    return post_order(trees, children)


def find(tree: Node, kind: type[N]) -> list[N]:
    return [node for node in walk(tree) if isinstance(node, kind)]


def post_order_visit(stmt: Node, fvisit: Callable[[Any], object]) -> None:
    for node in walk(stmt):
        fvisit(node)


def map_children(node: N, change: Callable[[Any], Any]) -> N:
    changes: dict[str, object] = {}
    for name, old in _fields(node):
        if isinstance(old, tuple):
            items = Array(change(item) if isinstance(item, _Child) else item for item in old)
            if any(new is not item for new, item in zip(items, old, strict=True)):
                changes[name] = items
        elif isinstance(old, _Child) and (new := change(old)) is not old:
            changes[name] = new
    return node.replace(**changes) if changes else node


def rewrite(tree: Node, change: Callable[[Any], Any] = lambda _: None, done: dict[int, Any] | None = None) -> Any:
    """Rebuilds from the leaves up. `change` gives a node's replacement, or None to keep it. Spans are kept.

    `done` has the replacements that are known already, by the ids of the nodes, and gains the others.
    """
    done = {} if done is None else done
    for node in walk(tree):
        if id(node) not in done:
            rebuilt = map_children(node, lambda child: done[id(child)])
            replacement = change(rebuilt)
            done[id(node)] = rebuilt if replacement is None else replacement
    return done[id(tree)]


def ir_transform(
    stmt: Node,
    preorder: Callable[[Any], Any] | None,
    postorder: Callable[[Any], Any] | None,
    only_enable: Sequence[str] | None = None,
) -> Any:
    """Where `preorder` gives a replacement, the node is not entered. `only_enable` names classes, as "tir.For"."""
    enabled = {name.rpartition(".")[2] for name in only_enable or ()}

    def visit(node: Node) -> Node:
        is_enabled = not enabled or type(node).__name__ in enabled
        result: Node | None = preorder(node) if preorder and is_enabled else None
        if result is None:
            node = map_children(node, visit)
            result = postorder(node) if postorder and is_enabled else None
        return node if result is None else result

    return visit(stmt)


def substitute(node: Any, vmap: Mapping[Any, Any]) -> Any:
    """Replaces variables by expressions, and Buffers, with their pointers, by other Buffers."""
    buffers: dict[Buffer, Buffer] = {old: new for old, new in vmap.items() if isinstance(old, Buffer)}
    values: dict[PrimExpr, PrimExpr] = {old.data: new.data for old, new in buffers.items()}
    values |= {as_expr(old): as_expr(new) for old, new in vmap.items() if not isinstance(old, Buffer)}

    def buffer(old: Buffer) -> Buffer:
        if old not in buffers:
            buffers[old] = map_children(old, lambda extent: rewrite(extent, change))
        return buffers[old]

    def change(node: Node) -> Node | None:
        match node:
            case Var():
                return values.get(node)
            case Load() | Store() | st.Allocate() if node.buffer_var in values:
                return node.replace(buffer_var=values[node.buffer_var])
            case BufferLoad() | BufferStore() if buffer(node.buffer) is not node.buffer:
                return node.replace(buffer=buffer(node.buffer))
            case st.MatchBuffer():
                return node.replace(buffer=buffer(node.buffer), source=buffer(node.source))
            case tir.Call() if any(isinstance(arg, Buffer) for arg in node.args):
                return node.replace(args=Array(buffer(arg) if isinstance(arg, Buffer) else arg for arg in node.args))
        return None

    return rewrite(as_expr(node) if isinstance(node, ExprOp) else node, change)


def structural_equal(lhs: Any, rhs: Any, map_free_vars: bool = False) -> bool:
    """Whether two trees are the same, apart from the names of the variables that they declare."""
    paired: dict[int, object] = {}
    compared: set[tuple[int, int, bool]] = set()  # trees share their parts, and one difference ends the comparison

    def pair(a: object, b: object) -> bool:
        is_taken = id(a) not in paired and any(b is other for other in paired.values())
        return not is_taken and paired.setdefault(id(a), b) is b

    def same(a: Any, b: Any, declares: bool) -> bool:
        if isinstance(a, list | tuple) and isinstance(b, list | tuple):
            return len(a) == len(b) and all(same(x, y, declares) for x, y in zip(a, b, strict=True))
        if isinstance(a, dict) and isinstance(b, dict):
            return same(list(a.items()), list(b.items()), declares)
        if not (isinstance(a, Node) and isinstance(b, Node)):
            return type(a) is type(b) and (a is b or repr(a) == repr(b))
        if type(a) is not type(b):
            return False
        if "outputs" in vars(a):  # an operation, whose tensors refer back to it
            return a is b
        if isinstance(a, Var) and isinstance(b, Var):
            return a.dtype == b.dtype and (pair(a, b) if declares or id(a) in paired else a is b)
        if (id(a), id(b), declares) in compared:
            return True
        compared.add((id(a), id(b), declares))
        names = [name for name in a.stored_fields() if not (name == "name" and isinstance(a, Buffer))]
        names.sort(key=lambda name: not _declares(a, name))
        return all(same(getattr(a, name), getattr(b, name), declares or _declares(a, name)) for name in names)

    return same(tir.convert(lhs), tir.convert(rhs), map_free_vars)


def _declares(node: Node, field: str) -> bool:
    if field == "buffer_var":
        return isinstance(node, st.Allocate)
    return field in ("loop_var", "var", "params", "buffer_map", "lhs", "rhs")
