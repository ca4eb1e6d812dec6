"""Builds a statement from `with` blocks and stores, with the spellings of TVM 0.6, TVM 0.8 and AKG."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeVar

from hybrid.errors import CompileError, HybridError, user_span
from hybrid.frontends.tir import expr as tir
from hybrid.frontends.tir import intrinsics
from hybrid.frontends.tir import stmt as st
from hybrid.frontends.tir.buffer import Buffer, BufferLoad, BufferStore, Load, Store
from hybrid.frontends.tir.datatypes import element_of, lanes_of, spelled
from hybrid.frontends.tir.expr import cast, literal
from hybrid.frontends.tir.node import PointerType, PrimType, Stmt
from hybrid.frontends.tir.reducers import is_widened_by_literals
from hybrid.ir.dtypes import INT32

T = TypeVar("T")
_Wrapper = Callable[[Stmt], Stmt]
_KINDS = {hint or "serial": kind for kind, hint in st.HINTS.items() if kind != st.ForKind.THREAD_BINDING}


class ScopeError(HybridError, RuntimeError):
    """A builder's scopes are used out of order."""


class BufferVar(tir.ExprOp):
    """A pointer: indexing it reads an element, and assigning to an index emits a store.

    One index counts elements from the start; several name an element of the buffer's shape.
    """

    def __init__(self, emit: Callable[[Stmt], None], pointer: tir.Var, dtype: str, buffer: Buffer | None) -> None:
        self._emit, self._pointer, self._buffer, self.dtype = emit, pointer, buffer, dtype

    def asobject(self) -> tir.Var:
        return self._pointer

    asnode = asobject

    def __eq__(self, other: object) -> bool:
        return self is other

    def __ne__(self, other: object) -> bool:
        return self is not other

    __hash__ = tir.ExprOp.__hash__
    __iter__ = None  # indexing never runs out, so Python must not iterate by it

    def __repr__(self) -> str:
        return self._pointer.name

    def __getitem__(self, index: Any) -> tir.PrimExpr:
        if isinstance(index, list | tuple):
            return BufferLoad(self._shaped(), index)
        offset = self._offset(index)
        return Load(self._dtype_at(offset), self._pointer, offset)

    def __setitem__(self, index: Any, value: object) -> None:
        if isinstance(index, list | tuple):
            self._emit(BufferStore(self._shaped(), self._content(value, self[index].dtype), index))
        else:
            offset = self._offset(index)
            self._emit(Store(self._pointer, self._content(value, self._dtype_at(offset)), offset))

    def _shaped(self) -> Buffer:
        if self._buffer is None:
            problem = f"`{self!r}` has no shape, so it takes one index"
            raise CompileError(problem, user_span(), "Work out the flat index, or use `buffer_ptr`.")
        return self._buffer

    def _offset(self, index: object) -> tir.PrimExpr:
        offset, lanes = tir.as_expr(index), lanes_of(self.dtype)
        return offset if lanes == 1 else tir.Ramp(offset * lanes, 1, lanes)

    def _dtype_at(self, offset: tir.PrimExpr) -> str:
        lanes = lanes_of(offset.dtype)
        return self.dtype if lanes == 1 else f"{element_of(self.dtype)}x{lanes}"

    def _content(self, value: object, dtype: str) -> tir.PrimExpr:
        number, element = literal(value), element_of(dtype)
        is_integer = isinstance(number, int) and element.is_integer  # `cast` refuses one that does not fit
        if number is not None and (element.is_float or element.convert(number) == number or is_integer):
            return cast(number, dtype)
        expr = tir.as_expr(value)
        if expr.dtype != dtype and not is_widened_by_literals(expr, dtype):
            problem = f"data type does not match content type: `{self!r}` holds {dtype}, and is given {expr.dtype}"
            raise CompileError(problem, user_span(), f'Convert the value with `.astype("{dtype}")`.')
        return cast(expr, dtype)


class IRBuilder:
    def __init__(self) -> None:
        # Each open scope holds statements, and wrappers that cover the rest of that scope.
        self._scopes: list[list[Stmt | _Wrapper]] = [[]]
        self._unnamed_loops = 0

    def emit(self, stmt: Stmt | tir.ExprOp | _Wrapper) -> None:
        """Adds a statement, a call, or a function that is given the rest of the scope and wraps it."""
        self._scopes[-1].append(stmt if callable(stmt) and not isinstance(stmt, tir.ExprOp) else st.as_stmt(stmt))

    def get(self) -> Stmt:
        if len(self._scopes) > 1:
            raise ScopeError("`get` is called inside an open scope", user_span(), "Call it after the `with` blocks.")
        return _joined(self._scopes[0])

    @contextmanager
    def _scope(self, value: T, wrap: _Wrapper) -> Iterator[T]:
        self._scopes.append([])
        try:
            yield value
        finally:
            items = self._scopes.pop()
        self.emit(wrap(_joined(items)))

    def new_scope(self) -> AbstractContextManager[None]:
        """Ends the reach of the allocations and attributes that are made in it."""
        return self._scope(None, lambda body: body)

    def for_range(
        self,
        begin: object,
        end: object,
        name: str = "i",
        dtype: object = "int32",
        kind: str = "serial",
        *,
        for_type: str = "",
    ) -> AbstractContextManager[tir.Var]:
        kind, span = for_type or kind, user_span()
        if kind not in _KINDS:
            raise CompileError(f"{kind!r} is not a kind of loop", span, f"Use one of {', '.join(_KINDS)}.")
        if name == "i":
            name = "ijk"[self._unnamed_loops] if self._unnamed_loops < 3 else f"i_{self._unnamed_loops - 3}"
            self._unnamed_loops += 1
        start, stop = tir.as_exprs([begin, end])
        is_wide = any(isinstance(each, tir.IntImm) and not INT32.holds(each.value) for each in (start, stop))
        var = tir.Var(name, "int64" if is_wide and spelled(dtype) == "int32" else dtype)
        return self._scope(var, lambda body: st.For(var, start, stop - start, _KINDS[kind], body, span=span))

    @contextmanager
    def for_range_n(
        self, extents: object, prefix_name: str = "i", dtype: object = "int32", for_type: str = "serial"
    ) -> Iterator[list[tir.Var]]:
        """A loop for each extent. Gives the list of their induction variables."""
        with ExitStack() as loops:
            yield [
                loops.enter_context(self.for_range(0, extent, f"{prefix_name}{axis}", dtype, for_type))
                for axis, extent in enumerate(tir.as_exprs(extents))
            ]

    def while_loop(self, condition: object) -> AbstractContextManager[None]:
        test, span = tir.as_expr(condition), user_span()
        return self._scope(None, lambda body: st.While(test, body, span))

    def if_scope(self, cond: object) -> AbstractContextManager[None]:
        test, span = tir.as_expr(cond), user_span()
        return self._scope(None, lambda body: st.IfThenElse(test, body, None, span))

    def else_scope(self) -> AbstractContextManager[None]:
        scope = self._scopes[-1]
        branch = scope[-1] if scope else None
        if not isinstance(branch, st.IfThenElse) or branch.else_case is not None:
            raise ScopeError("`else_scope` can only follow an `if_scope`", user_span(), "Put it directly after one.")

        def complete(body: Stmt) -> Stmt:
            scope.pop()
            return branch.replace(else_case=body)

        return self._scope(None, complete)

    def scope_attr(self, node: object, attr_key: str, value: object) -> None:
        """An attribute of the rest of the scope. "thread_extent" runs that once for each index of a thread axis."""
        setting, span = tir.as_expr(value), user_span()
        self.emit(lambda body: st.AttrStmt(node, attr_key, setting, body, span))

    def let(self, var_name: str, value: object) -> tir.Var:
        """A name for the value as it is now."""
        expr, span = tir.as_expr(value), user_span()
        var = tir.Var(var_name, expr.dtype)
        self.emit(lambda body: st.LetStmt(var, expr, body, span))
        return var

    def allocate(self, dtype: object, shape: object, name: str = "buf", scope: str | None = "") -> BufferVar:
        """Zeroed memory for the rest of the scope."""
        buffer = Buffer(shape, dtype, name, scope=scope or "")
        self.emit(lambda body: st.Allocate.of(buffer, body))
        return self.buffer_ptr(buffer)

    def pointer(self, content_type: object, name: str = "ptr", scope: str = "") -> BufferVar:
        var = tir.Var(name, PointerType(PrimType(content_type), scope))
        return BufferVar(self.emit, var, spelled(content_type), None)

    def buffer_ptr(self, buf: Buffer, shape: object = None) -> BufferVar:
        """With a shape, several indices name an element of that shape rather than of the buffer's own."""
        buffer = _buffer(buf, "buffer_ptr")
        shaped = buffer if shape is None else Buffer(shape, buffer.dtype, buffer.name, buffer.data)
        return BufferVar(self.emit, buffer.data, buffer.dtype, shaped)

    def load(self, buf: Buffer | BufferVar, index: object) -> tir.PrimExpr:
        return buf[index] if isinstance(buf, BufferVar) else _buffer(buf, "load").vload(index)

    def store(self, buf: Buffer | BufferVar, index: object, value: object) -> None:
        if isinstance(buf, BufferVar):
            buf[index] = value
        else:
            self.emit(_buffer(buf, "store").vstore(index, value))

    def likely(self, expr: object) -> tir.PrimExpr:
        return intrinsics.likely(expr)

    def extern_call(self, *args: object, op_name: str = "", dtype: object = "float32") -> tir.PrimExpr:
        return intrinsics.call_extern(dtype, op_name, *args)


def create() -> IRBuilder:
    return IRBuilder()


def _joined(items: list[Stmt | _Wrapper]) -> Stmt:
    rest: list[Stmt] = []  # last first
    for item in reversed(items):
        rest = [st.as_stmt(item(st.stmt_seq(*reversed(rest))))] if callable(item) else [*rest, item]
    return st.stmt_seq(*reversed(rest))


def _buffer(given: Any, method: str) -> Buffer:
    if not isinstance(given, Buffer):
        remedy = "Use the Buffers that `extern` passes to its function, or one from `decl_buffer`."
        raise CompileError(f"`{method}` needs a Buffer, not a {type(given).__name__}", user_span(), remedy)
    return given
