"""A pointer that a builder hands out: indexing it reads a cell, and assigning to an index emits a store."""

from collections.abc import Callable
from typing import Any

from hybrid.errors import CompileError, user_span
from hybrid.frontends.tir import expr as tir
from hybrid.frontends.tir import stmt as st
from hybrid.frontends.tir.buffer import Buffer
from hybrid.frontends.tir.datatypes import element_of, lanes_of
from hybrid.frontends.tir.promotion import cast, is_widened_by_literals, literal


class BufferVar(tir.ExprOp):
    """One index counts elements from the start; several name a cell of the buffer's shape."""

    def __init__(self, emit: Callable[[st.Stmt], None], pointer: tir.Var, dtype: str, buffer: Buffer | None) -> None:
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
            return tir.BufferLoad(self._shaped(), index)
        offset = self._offset(index)
        return tir.Load(self._dtype_at(offset), self._pointer, offset)

    def __setitem__(self, index: Any, value: object) -> None:
        if isinstance(index, list | tuple):
            self._emit(st.BufferStore(self._shaped(), self._content(value, self[index].dtype), index))
        else:
            offset = self._offset(index)
            self._emit(st.Store(self._pointer, self._content(value, self._dtype_at(offset)), offset))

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
