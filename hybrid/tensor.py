"""The model layer's array."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hybrid.errors import ShapeError
from hybrid.ir.dtypes import DType


class Tensor:
    """An array on the CPU. One made from a NumPy array of the same dtype shares its memory.

    Python floats become float32, as they do in MindSpore.
    """

    def __init__(self, data: Any, dtype: Any = None) -> None:
        array = np.asarray(data)
        if dtype is None:
            has_own_dtype = hasattr(data, "dtype")
            dtype = "float32" if array.dtype == np.float64 and not has_own_dtype else array.dtype
        try:
            self._array = array.astype(DType.of(dtype).numpy, copy=False)
        except (TypeError, ValueError):
            problem = f"cannot make a Tensor of dtype {dtype} from {type(data).__name__} data"
            raise ShapeError(problem, remedy=f"Give numbers, and one of {', '.join(map(str, DType))}.") from None

    @property
    def shape(self) -> tuple[int, ...]:
        return self._array.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._array.dtype

    @property
    def ndim(self) -> int:
        return self._array.ndim

    @property
    def size(self) -> int:
        return self._array.size

    def asnumpy(self) -> NDArray[Any]:
        """The values, without a copy."""
        return self._array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self._array, dtype, copy=copy)

    def __repr__(self) -> str:
        return f"Tensor({np.array2string(self._array, separator=', ', prefix='Tensor(')}, dtype={self.dtype})"
