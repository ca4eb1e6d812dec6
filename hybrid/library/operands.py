"""Reading the shapes of operands, which may be te tensors with extents that are not known yet."""

from typing import Any

import numpy as np

from hybrid.array.tensor import Tensor
from hybrid.dispatch.placement import foreign_library
from hybrid.errors import ShapeError, user_span
from hybrid.frontends.te.tensor import Tensor as SymbolicTensor
from hybrid.frontends.tir.expr import IntImm
from hybrid.frontends.tir.functor import structural_equal

Extents = tuple[Any, ...]  # each an int or a te expression


def shape_of(title: str, operand: Any, least_rank: int = 0) -> Extents:
    if not isinstance(operand, Tensor | SymbolicTensor | np.ndarray) and not foreign_library(operand):
        remedy = "Pass a NumPy or DLPack array, a hybrid.Tensor or a te tensor."
        raise ShapeError(f"{title} is a {type(operand).__name__}", user_span(), remedy)
    shape = tuple(extent.value if isinstance(extent, IntImm) else extent for extent in operand.shape)
    if len(shape) < least_rank:
        raise ShapeError(f"{title} has the shape {shape}", user_span(), f"Give one of rank {least_rank} or more.")
    return shape


def dtype_name(operand: Any) -> str:
    return str(getattr(operand.dtype, "name", operand.dtype)).removeprefix("torch.")


def same(first: Any, second: Any) -> bool:
    """Whether two extents are certain to be equal."""
    if isinstance(first, int) or isinstance(second, int):
        return isinstance(first, int) and isinstance(second, int) and first == second
    return structural_equal(first, second)
