"""TVM's statements, and the function that holds them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from enum import IntEnum
from typing import Any

from hybrid.errors import CompileError, Span, user_span
from hybrid.frontends.tir.buffer import Buffer, as_indices
from hybrid.frontends.tir.datatypes import HANDLE, spelled
from hybrid.frontends.tir.expr import ExprOp, IterVar, Range, Var, as_expr, as_exprs, convert
from hybrid.frontends.tir.node import Array, Node, Stmt

__all__ = ["Allocate", "AssertStmt", "AttrStmt", "Evaluate", "LetStmt", "MatchBuffer", "Prefetch", "PrimFunc"]
__all__ += ["Break", "Continue", "For", "ForKind", "IfThenElse", "SeqStmt", "While", "stmt_list", "stmt_seq"]


class ForKind(IntEnum):
    SERIAL = 0
    PARALLEL = 1
    VECTORIZED = 2
    UNROLLED = 3
    THREAD_BINDING = 4


HINTS: dict[int, str] = dict(zip(ForKind, ("", "parallel", "vectorize", "unroll", "bind"), strict=True))  # the IR's


class For(Stmt):
    """The annotations "hint" and "fixed" are those of a loop of the IR, which is then made just as it is written."""

    Serial, Parallel, Vectorized, Unrolled = range(4)

    def __init__(
        self,
        loop_var: Var,
        min_val: object,
        extent: object,
        kind: int,
        body: Stmt,
        thread_binding: IterVar | None = None,
        annotations: Mapping[str, Any] | None = None,
        span: Span | None = None,
    ) -> None:
        self.loop_var, self.min, self.extent = loop_var, as_expr(min_val), as_expr(extent)
        self.kind, self.body, self.thread_binding = int(kind), as_stmt(body), thread_binding
        self.annotations, self.span = dict(annotations or {}), span or user_span()

    @property
    def for_type(self) -> int:
        return self.kind


class While(Stmt):
    def __init__(self, condition: object, body: Stmt, span: Span | None = None) -> None:
        self.condition, self.body, self.span = as_expr(condition), as_stmt(body), span or user_span()


class IfThenElse(Stmt):
    def __init__(
        self, condition: object, then_case: Stmt, else_case: Stmt | None = None, span: Span | None = None
    ) -> None:
        self.condition, self.then_case, self.span = as_expr(condition), as_stmt(then_case), span or user_span()
        self.else_case = None if else_case is None else as_stmt(else_case)


class Allocate(Stmt):
    """Memory for the length of the body, which reaches it through the pointer or any Buffer that has it as `data`.

    It starts at zero, unless the annotation "zeroed" is false.
    """

    def __init__(
        self,
        buffer_var: Var,
        dtype: object,
        extents: object,
        condition: object,
        body: Stmt,
        annotations: Mapping[str, Any] | None = None,
        span: Span | None = None,
    ) -> None:
        self.buffer_var, self.dtype, self.extents = buffer_var, spelled(dtype), as_exprs(extents)
        self.condition, self.body = as_expr(condition), as_stmt(body)
        self.annotations, self.span = dict(annotations or {}), span or user_span()

    @staticmethod
    def of(buffer: Buffer, body: Stmt, zeroed: bool = True) -> Allocate:
        annotations = {} if zeroed else {"zeroed": False}
        return Allocate(buffer.data, buffer.dtype, buffer.shape, True, body, annotations, buffer.span)


class MatchBuffer(Stmt):
    """In the body, `buffer` stands for the box of `source` that begins at `starts` and spans its last axes.

    Variables in the buffer's shape, strides and offset that have no value yet take those of the source.
    """

    def __init__(self, buffer: Buffer, source: Buffer, starts: object, body: Stmt, span: Span | None = None) -> None:
        self.buffer, self.source, self.starts = buffer, source, as_indices(source, starts)
        self.body, self.span = as_stmt(body), span or user_span()


class AttrStmt(Stmt):
    def __init__(self, node: Any, attr_key: str, value: object, body: Stmt, span: Span | None = None) -> None:
        self.node, self.attr_key, self.value = convert(node), attr_key, as_expr(value)
        self.body, self.span = as_stmt(body), span or user_span()


class LetStmt(Stmt):
    def __init__(self, var: Var, value: object, body: Stmt, span: Span | None = None) -> None:
        self.var, self.value, self.body, self.span = var, as_expr(value), as_stmt(body), span


class AssertStmt(Stmt):
    """Raises the built-in exception that `error` names."""

    def __init__(
        self,
        condition: object,
        message: object,
        body: Stmt,
        span: Span | None = None,
        *,
        error: str = "AssertionError",
        remedy: str = "",
    ) -> None:
        self.condition, self.message, self.body = as_expr(condition), as_expr(message), as_stmt(body)
        self.error, self.remedy, self.span = error, remedy, span or user_span()


class SeqStmt(Stmt):
    def __init__(self, seq: Iterable[Stmt], span: Span | None = None) -> None:
        self.seq, self.span = Array(map(as_stmt, seq)), span

    def __getitem__(self, position: int) -> Stmt:
        return self.seq[position]

    def __iter__(self) -> Iterator[Stmt]:
        return iter(self.seq)

    def __len__(self) -> int:
        return len(self.seq)


class Evaluate(Stmt):
    def __init__(self, value: object, span: Span | None = None) -> None:
        self.value, self.span = as_expr(value), span


class Prefetch(Stmt):
    """A hint, which is ignored."""

    def __init__(self, buffer: Buffer, bounds: Iterable[Range], span: Span | None = None) -> None:
        self.buffer, self.bounds, self.span = buffer, Array(bounds), span


class Break(Stmt): ...


class Continue(Stmt): ...


class PrimFunc(Node):
    """A Buffer among the parameters becomes a handle, which `buffer_map` maps to it."""

    def __init__(
        self,
        params: Iterable[Buffer | Var],
        body: Stmt,
        ret_type: object = None,
        buffer_map: Mapping[Var, Buffer] | None = None,
        attrs: Mapping[str, Any] | None = None,
        span: Span | None = None,
    ) -> None:
        self.buffer_map = dict(buffer_map or {})
        handles = []
        for given in params:
            param: Any = given.asobject() if isinstance(given, ExprOp) else given
            handles.append(param if isinstance(param, Var) else Var(param.name, HANDLE))
            if not isinstance(param, Var):
                self.buffer_map[handles[-1]] = param
        self.params, self.body, self.ret_type = Array(handles), as_stmt(body), ret_type
        self.attrs, self.span = None if attrs is None else dict(attrs), span

    @property
    def arguments(self) -> tuple[Buffer | Var, ...]:
        """The parameters, with each handle's Buffer in its place."""
        return tuple(self.buffer_map.get(param, param) for param in self.params)

    def with_body(self, new_body: Stmt, span: object = None) -> PrimFunc:
        return self.replace(body=as_stmt(new_body))

    def with_attr(self, attr_key_or_dict: str | Mapping[str, Any], attr_value: object = None) -> PrimFunc:
        added = {attr_key_or_dict: attr_value} if isinstance(attr_key_or_dict, str) else attr_key_or_dict
        converted = {key: value if isinstance(value, str) else convert(value) for key, value in added.items()}
        return self.replace(attrs=(self.attrs or {}) | converted)


def as_stmt(value: object) -> Stmt:
    if isinstance(value, Stmt):
        return value
    if isinstance(value, ExprOp):
        return Evaluate(value)
    problem = f"a {type(value).__name__} is used where a statement is needed"
    raise CompileError(problem, user_span(), "Give a statement, such as a builder's `get()`, or a call.")


def stmt_list(stmt: Stmt) -> list[Stmt]:
    return [leaf for part in stmt.seq for leaf in stmt_list(part)] if isinstance(stmt, SeqStmt) else [stmt]


def stmt_seq(*args: object) -> Stmt:
    """The statements in order, in a SeqStmt only if there are several."""
    parts = [leaf for arg in args for leaf in stmt_list(as_stmt(arg))]
    return SeqStmt(parts) if len(parts) > 1 else parts[0] if parts else Evaluate(0)
