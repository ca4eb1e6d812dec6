"""NumPy's rule for the dtype of an update in place."""

from typing import Any

import numpy as np

from hybrid.errors import ShapeError
from hybrid.ir.dtypes import DType


class CastingError(ShapeError, TypeError):
    """NumPy's is a TypeError."""


def require_same_kind(name: str, result: Any, target: Any) -> None:
    found, wanted = DType.of(result), DType.of(target)
    if not wanted.is_float and (found.is_float or not np.can_cast(found.numpy, wanted.numpy, "same_kind")):
        remedy = "Convert an operand with `astype`, or make a new tensor, as in `x = x / 2`."
        raise CastingError(f"{name} gives {found}, which cannot be stored in a tensor of {wanted}", remedy=remedy)
