"""A tensor of a tensor expression: one output of an operation, with a shape and a dtype but no values."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from hybrid.errors import CompileError, Span, user_span
from hybrid.frontends.tir.expr import ExprOp, PrimExpr, ProducerLoad
from hybrid.frontends.tir.node import Array, Node

if TYPE_CHECKING:
    from hybrid.frontends.te.operations import Operation


def _on_cells(name: str, rule: Callable[..., Any], *operands: Any) -> Any:
    if not any(isinstance(operand, Tensor) and operand.shape for operand in operands):
        return rule(*(operand() if isinstance(operand, Tensor) else operand for operand in operands))
    from hybrid.frontends.te.broadcasting import elementwise  # it makes operations, which make tensors

    return elementwise(name, rule, *operands)


def _both(name: str, rule: Callable[[Any, Any], Any]) -> tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]:
    return (lambda a, b: _on_cells(name, rule, a, b)), (lambda b, a: _on_cells(name, rule, a, b))


class Tensor(ExprOp, Node):
    """In an expression, one of rank 0 stands for its value. Arithmetic on any other gives a new tensor."""

    FIELDS = ("op", "value_index", "shape", "dtype")

    def __init__(self, op: Operation, value_index: int, shape: Array[PrimExpr], dtype: str) -> None:
        self.op, self.value_index, self.shape, self.dtype = op, value_index, shape, dtype

    @property
    def name(self) -> str:
        return self.op.name if self.op.num_outputs == 1 else f"{self.op.name}.v{self.value_index}"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def axis(self) -> Any:
        return getattr(self.op, "axis", Array())

    def __call__(self, *indices: object) -> PrimExpr:
        return ProducerLoad(self, indices)

    def __getitem__(self, indices: Any) -> Any:
        return TensorSlice(self, ())[indices]

    def __iter__(self) -> Any:
        raise TypeError(f"`{self.name}` is one symbolic tensor, and cannot be iterated or unpacked")

    def asobject(self) -> PrimExpr:
        return self()

    __add__, __radd__ = _both("add", operator.add)
    __sub__, __rsub__ = _both("subtract", operator.sub)
    __mul__, __rmul__ = _both("multiply", operator.mul)
    __truediv__, __rtruediv__ = _both("divide", operator.truediv)

    def __neg__(self) -> Any:
        return _on_cells("negative", operator.neg, self)

    def astype(self, dtype: object, span: object = None) -> Any:
        return _on_cells("cast", lambda cell: cell.astype(dtype), self)

    def __hash__(self) -> int:
        return id(self)

    def __eq__(self, other: object) -> Any:
        return self is other if self.shape or not isinstance(other, PrimExpr | int | float) else self() == other

    def __ne__(self, other: object) -> Any:
        return self is not other if self.shape or not isinstance(other, PrimExpr | int | float) else self() != other

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape!r}, op.name={self.op.name})"

    __str__ = __repr__


class TensorSlice(ExprOp):
    """A tensor with its first indices, as in `A[i]` of `A[i][j]`. A tensor intrinsic also takes slices among them."""

    def __init__(self, tensor: Tensor, indices: tuple[Any, ...], span: Span | None = None) -> None:
        self.tensor, self.indices, self.span = tensor, indices, span

    @property
    def dtype(self) -> str:
        return self.tensor.dtype

    def __getitem__(self, indices: Any) -> TensorSlice:
        more = tuple(indices) if isinstance(indices, tuple | list) else (indices,)
        given = TensorSlice(self.tensor, self.indices + more, user_span())
        if len(given.indices) > self.tensor.ndim:
            given.asobject()  # says what is wrong
        return given

    def __iter__(self) -> Any:
        raise TypeError(f"an element of `{self.tensor.name}` cannot be iterated or unpacked")

    def asobject(self) -> PrimExpr:
        if any(isinstance(index, slice) for index in self.indices):
            problem = f"a slice of `{self.tensor.name}` is used as a value"
            raise CompileError(
                problem, self.span, "Give one index for each axis; only a tensor intrinsic takes slices."
            )
        return ProducerLoad(self.tensor, self.indices, self.span)

    def __repr__(self) -> str:
        return f"{self.tensor.name}{list(self.indices)!r}"
