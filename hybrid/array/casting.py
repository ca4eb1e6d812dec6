"""NumPy's rule for the dtype of an update in place."""

from typing import Any

from hybrid.errors import ShapeError
from hybrid.ir.dtypes import DType, fits_in_place


class CastingError(ShapeError, TypeError):
    """NumPy's is a TypeError."""


def require_same_kind(name: str, result: Any, target: Any) -> None:
    found, wanted = DType.of(result), DType.of(target)
    if not fits_in_place(found, wanted):
        remedy = "Convert an operand with `astype`, or make a new tensor, as in `x = x / 2`."
        raise CastingError(f"{name} gives {found}, which cannot be stored in a tensor of {wanted}", remedy=remedy)
