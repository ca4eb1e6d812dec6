"""Writes operations on vector dtypes out lane by lane. The planner finds the SIMD in them again."""

from hybrid.errors import CompileError
from hybrid.frontends.tir import expr as tir
from hybrid.frontends.tir import stmt as st
from hybrid.frontends.tir.buffer import BufferLoad, BufferStore, Load, Store
from hybrid.frontends.tir.datatypes import element_of, lanes_of
from hybrid.frontends.tir.functor import find, map_children, rewrite
from hybrid.frontends.tir.node import Array, Node, Stmt


def scalarised(body: Stmt) -> Stmt:
    """An access to a Buffer of vectors gains a last index, for the lane."""
    if all(lanes_of(expr.dtype) == 1 for expr in find(body, tir.PrimExpr)):
        return body
    result: Stmt = rewrite(body, _Lanes().change)
    return result


class _Lanes:
    def __init__(self) -> None:
        self._variables: dict[tir.Var, list[tir.Var]] = {}

    def change(self, node: Node) -> Node | None:
        match node:
            case BufferStore():
                return self._store(node, [node.value.dtype, node.buffer.dtype, *(at.dtype for at in node.indices)])
            case Store():
                return self._store(node, [node.value.dtype, node.index.dtype])
            case st.LetStmt() | tir.Let() if lanes_of(node.var.dtype) > 1:
                body: Node = node.body
                for lane, var in reversed(list(enumerate(self._lanes_of(node.var)))):
                    body = node.replace(var=var, value=self._lane(node.value, lane), body=body)
                return body
            case tir.Shuffle() if lanes_of(node.dtype) == 1:
                return self._picked(node, 0)
        return None

    def _lanes_of(self, var: tir.Var) -> list[tir.Var]:
        lanes = [tir.Var(f"{var.name}_{lane}", element_of(var.dtype)) for lane in range(lanes_of(var.dtype))]
        return self._variables.setdefault(var, lanes)

    def _store(self, store: BufferStore | Store, dtypes: list[str]) -> Stmt | None:
        counts = set(map(lanes_of, dtypes)) - {1}
        if not counts:
            return None
        if len(counts) > 1:
            problem = f"a store mixes vectors of {' and '.join(map(str, sorted(counts)))} lanes"
            raise CompileError(problem, store.span, "Use vectors of one length.")
        # Every lane is read before any is written.
        name = tir.Var("lane", f"{element_of(store.value.dtype)}x{counts.pop()}")
        values = self._lanes_of(name)
        body = st.stmt_seq(*(self._access(store.replace(value=name), lane) for lane in range(len(values))))
        for lane, var in reversed(list(enumerate(values))):
            body = st.LetStmt(var, self._lane(store.value, lane), body, store.span)
        return body

    def _access(self, node: tir.PrimExpr | Stmt, lane: int) -> tir.PrimExpr | Stmt:
        scalar = map_children(node, lambda child: self._lane(child, lane))
        match node:
            case BufferLoad() | BufferStore() if lanes_of(node.buffer.dtype) > 1:
                return scalar.replace(indices=Array([*(self._lane(at, lane) for at in node.indices), tir.const(lane)]))
            case Load() | Store() if lanes_of(node.index.dtype) == 1:
                return scalar.replace(index=node.index + lane)
        return scalar

    def _picked(self, shuffle: tir.Shuffle, lane: int) -> tir.PrimExpr:
        lanes = [(vector, at) for vector in shuffle.vectors for at in range(lanes_of(vector.dtype))]
        index = shuffle.indices[lane]
        if not (isinstance(index, tir.IntImm) and 0 <= index.value < len(lanes)):
            problem = f"a shuffle of {len(lanes)} lanes cannot pick lane {index!r}"
            raise CompileError(problem, shuffle.span, "Use constants that are in range.")
        return self._lane(*lanes[index.value])

    def _lane(self, expr: tir.PrimExpr, lane: int) -> tir.PrimExpr:
        if lanes_of(expr.dtype) == 1:
            return expr
        match expr:
            case tir.Var():
                return self._lanes_of(expr)[lane]
            case tir.Broadcast():
                return expr.value
            case tir.Ramp():
                return expr.base + expr.stride * lane
            case tir.Shuffle():
                return self._picked(expr, lane)
        scalar = self._access(expr, lane).replace(dtype=str(element_of(expr.dtype)))
        assert isinstance(scalar, tir.PrimExpr)
        return scalar
