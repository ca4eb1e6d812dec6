"""Buffers, and the loads and stores of every kind of memory.

A buffer is a shape and a layout for the memory behind a pointer. Buffers with the same `data` share that memory.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any, Protocol

from hybrid.errors import CompileError, ShapeError, Span, user_span
from hybrid.frontends.tir import expr as tir
from hybrid.frontends.tir.datatypes import HANDLE, element_of, lanes_of, spelled, with_lanes
from hybrid.frontends.tir.expr import Call, PrimExpr, Var, as_expr, as_exprs, cast
from hybrid.frontends.tir.node import Array, Node, PointerType, PrimType, Stmt

__all__ = ["Buffer", "BufferLoad", "BufferStore", "Load", "ProducerLoad", "ProducerStore", "Store", "decl_buffer"]


class Buffer(Node):
    READ, WRITE = 1, 2

    def __init__(
        self,
        shape: object,
        dtype: object = None,
        name: str = "buffer",
        data: Var | None = None,
        strides: object = None,
        elem_offset: object = None,
        scope: str = "",
        data_alignment: int = -1,
        offset_factor: int = 0,
        buffer_type: str = "",
        span: Span | None = None,
    ) -> None:
        self.name, self.span = name, span or user_span()
        self.shape, self.dtype = as_shape(shape, name), spelled(dtype or "float32")
        self.data = Var(name, PointerType(PrimType(self.dtype), scope)) if data is None else data
        self.strides = as_exprs(() if strides is None else strides)  # empty for a dense, row-major buffer
        if self.strides and len(self.strides) != len(self.shape):
            problem = f"`{name}` has rank {len(self.shape)}, but {len(self.strides)} strides"
            raise ShapeError(problem, self.span, "Give one stride for each axis.")
        if buffer_type not in ("", "default", "auto_broadcast"):
            raise CompileError(f"{buffer_type!r} is not a buffer type", self.span, 'Use "" or "auto_broadcast".')
        if elem_offset is None:
            elem_offset = Var(f"{name}_elem_offset") if offset_factor else 0
        self.elem_offset, self.buffer_type = as_expr(elem_offset), buffer_type
        self.data_alignment, self.offset_factor = data_alignment, offset_factor

    def scope(self) -> str:
        return (self.data.type_annotation.storage_scope if self.data.type_annotation else "") or "global"

    def vload(self, begin: object, dtype: object = None) -> PrimExpr:
        """The element at `begin`, or with a vector dtype the elements that start there."""
        return BufferLoad(self, self._lanes_at(begin, spelled(dtype or self.dtype)))

    def vstore(self, begin: object, value: object) -> BufferStore:
        lanes = lanes_of(as_expr(value).dtype)
        is_run = lanes > 1 and lanes_of(self.dtype) == 1
        return BufferStore(self, value, self._lanes_at(begin, f"{self.dtype}x{lanes}") if is_run else begin)

    def _lanes_at(self, begin: object, dtype: str) -> Array[PrimExpr]:
        if element_of(dtype) is not element_of(self.dtype):
            problem = f"`{self.name}` holds {self.dtype}, and cannot be read as {dtype}"
            raise CompileError(problem, user_span(), "Load it as it is, and use `.astype`.")
        element, lanes = as_indices(self, begin), lanes_of(dtype)
        if element and lanes > 1 == lanes_of(self.dtype) == lanes_of(element[-1].dtype):
            return Array([*element[:-1], tir.Ramp(element[-1], 1, lanes)])
        return element

    def access_ptr(self, access_mask: Any, ptr_type: str = HANDLE, content_lanes: int = 1, offset: object = 0) -> Call:
        """The address of an element, for an external call. The mask is "r", "w", "rw", or READ and WRITE combined."""
        if isinstance(access_mask, str):
            if not set(access_mask) <= set("rw"):
                raise CompileError(f"{access_mask!r} is not an access mask", user_span(), 'Use "r", "w" or "rw".')
            access_mask = self.READ * ("r" in access_mask) | self.WRITE * ("w" in access_mask)
        size = self.strides[0] * self.shape[0] if self.strides else reduce(tir.multiply, self.shape, as_expr(1))
        element = Call(self.dtype, "type_annotation", [])
        arguments = [element, self.data, tir.add(self.elem_offset, offset), size - offset, access_mask]
        return Call(ptr_type, "tvm_access_ptr", arguments)


decl_buffer = Buffer


class Producer(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def shape(self) -> Sequence[PrimExpr]: ...
    @property
    def dtype(self) -> str: ...


class ProducerLoad(PrimExpr):
    def __init__(self, producer: Producer, indices: Iterable[object], span: Span | None = None) -> None:
        self.producer: Any = producer
        self.indices, self.span = as_indices(producer, indices), span or user_span()
        self.dtype = producer.dtype


class BufferLoad(PrimExpr):
    def __init__(self, buffer: Buffer, indices: Iterable[object], span: Span | None = None) -> None:
        self.buffer, self.indices, self.span = buffer, as_indices(buffer, indices), span or user_span()
        lanes = max([lanes_of(buffer.dtype), *(lanes_of(index.dtype) for index in self.indices)])
        self.dtype = with_lanes(element_of(buffer.dtype), lanes)


class Load(PrimExpr):
    """Reads through a pointer. The index counts scalar elements."""

    def __init__(
        self, dtype: object, buffer_var: Var, index: object, predicate: object = True, span: Span | None = None
    ) -> None:
        self.dtype, self.buffer_var, self.index = spelled(dtype), buffer_var, as_expr(index)
        self.predicate, self.span = as_expr(True if predicate is None else predicate), span or user_span()


class BufferStore(Stmt):
    """The value is cast to the buffer's dtype when it is stored."""

    def __init__(self, buffer: Buffer, value: object, indices: object, span: Span | None = None) -> None:
        self.buffer, self.value = buffer, _stored(value, buffer.dtype)
        self.indices, self.span = as_indices(buffer, indices), span or user_span()


class ProducerStore(Stmt):
    def __init__(self, producer: Producer, value: object, indices: object, span: Span | None = None) -> None:
        self.producer: Any = producer
        self.value, self.indices = _stored(value, producer.dtype), as_indices(producer, indices)
        self.span = span or user_span()


def _stored(value: object, dtype: str) -> PrimExpr:
    return value.asobject() if isinstance(value, tir.ExprOp) else cast(value, dtype)


class Store(Stmt):
    """Writes through a pointer. The index counts scalar elements."""

    def __init__(
        self, buffer_var: Var, value: object, index: object, predicate: object = True, span: Span | None = None
    ) -> None:
        self.buffer_var, self.value, self.index = buffer_var, as_expr(value), as_expr(index)
        self.predicate, self.span = as_expr(True if predicate is None else predicate), span or user_span()


def as_indices(target: Producer, indices: object) -> Array[PrimExpr]:
    element, rank = as_exprs(indices), len(target.shape)
    if len(element) != rank:
        given = f"{len(element)} {'index' if len(element) == 1 else 'indices'}"
        problem = f"`{target.name}` has rank {rank}, but is given {given}"
        raise CompileError(problem, user_span(), "Use one index for each axis.")
    return element


def as_shape(shape: object, name: str) -> Array[PrimExpr]:
    """A whole float counts as an integer, since TVM's programs write `(n / block, block)`."""
    extents = Array(
        as_expr(int(each.value)) if isinstance(each, tir.FloatImm) and each.value.is_integer() else each
        for each in as_exprs(shape)
    )
    for extent in extents:
        if "int" not in extent.dtype or (isinstance(extent, tir.IntImm) and extent.value < 0):
            problem = f"`{name}` cannot have the shape {extents!r}"
            raise ShapeError(problem, user_span(), "Extents are integers that are not negative; divide with `//`.")
    return extents
