"""What the operators share: reading arguments by MindSpore's rules, and calling the array library on them."""

import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hybrid.array.functions import Shape, integers, require_supported
from hybrid.array.tensor import Tensor
from hybrid.ir.dtypes import FLOAT32, FLOAT64, DType, is_supported, promote

Array = Tensor | NDArray[Any]
NUMBERS = (int, float, np.generic)


@dataclass(frozen=True, eq=False)
class Row:
    """An operator that is a row of a table. Like a function, it is pickled and copied by its name."""

    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"hybrid.ops:{self.name}",)


def array(value: Any) -> Array:
    if isinstance(value, Tensor):
        return value
    if not isinstance(value, np.ndarray):
        return Tensor(value)
    require_supported(value)
    return value


def arrays(values: Sequence[Any], keep_numbers: bool = False) -> list[Any]:
    """Operands that meet. A list of Python floats is float32, unless its values would then be widened to float64."""
    keep_numbers = keep_numbers and not all(isinstance(value, NUMBERS) for value in values)
    operands: list[Any] = [value if keep_numbers and isinstance(value, NUMBERS) else array(value) for value in values]
    for place, value in enumerate(values):
        if operands[place] is not value and not hasattr(value, "dtype") and operands[place].dtype == np.float32:
            dtypes = (DType.of(each.dtype) for each in operands if hasattr(each, "dtype") and is_supported(each.dtype))
            if any(promote(dtype, FLOAT32) is FLOAT64 for dtype in dtypes):
                operands[place] = Tensor(value, FLOAT64)
    return operands


def axes_or_all(name: str, axis: Any) -> int | Shape | None:
    """To MindSpore, no axes mean all of them."""
    return axis if axis is None or type(axis) is int else integers(name, "axis", axis) or None
