"""Element-wise operations on whole tensors, which broadcast as NumPy's do."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from hybrid.errors import ShapeError, user_span
from hybrid.frontends.te.declarations import compute
from hybrid.frontends.te.tensor import Tensor
from hybrid.frontends.tir.expr import IntImm, PrimExpr, as_exprs
from hybrid.frontends.tir.simplify import simplify


def _is(extent: PrimExpr, value: int) -> bool:
    return isinstance(extent, IntImm) and extent.value == value


def broadcast_shape(first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    longer, shorter = sorted((as_exprs(first), as_exprs(second)), key=len, reverse=True)
    shape = list(longer)
    for axis, extent in enumerate(shorter, len(longer) - len(shorter)):
        if _is(shape[axis], 1):
            shape[axis] = extent
        elif not (_is(extent, 1) or _is(simplify(extent - shape[axis]), 0)):
            raise ShapeError(f"cannot broadcast {first} with {second}", user_span(), "Use the same extent, or 1.")
    return shape


def broadcast_cell(operand: Any, indices: Sequence[Any]) -> Any:
    if not isinstance(operand, Tensor):
        return operand
    own = zip(indices[len(indices) - operand.ndim :], operand.shape, strict=True)
    return operand(*(0 if _is(extent, 1) else index for index, extent in own))


def elementwise(name: str, rule: Callable[..., Any], *operands: Any) -> Any:
    shapes = [operand.shape for operand in operands if isinstance(operand, Tensor)]
    if not shapes:
        return rule(*operands)
    shape: list[Any] = reduce(broadcast_shape, shapes, [])
    return compute(shape, lambda *at: rule(*(broadcast_cell(operand, at) for operand in operands)), f"T_{name}")
