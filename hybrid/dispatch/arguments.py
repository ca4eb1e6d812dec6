"""The leaves of a call's arguments, as keys of a cache and as descriptions for a frontend."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from hybrid.errors import CompileError, Span
from hybrid.frontends.signature import ConstantArgument, Leaf, ScalarArgument, TensorArgument
from hybrid.ir.dtypes import FLOAT64, INT64, DType
from hybrid.runtime.arrays import Operand, needs_copy
from hybrid.runtime.cuda.array import DeviceArray, Storage


@dataclass(frozen=True, slots=True)
class ArrayType:
    """As a leaf, it stands for any dense array of its type. An extent may be a symbol."""

    shape: tuple[Any, ...]
    dtype: np.dtype[Any]

    @staticmethod
    def of(array: Any) -> "ArrayType":
        dtype = array.dtype
        return ArrayType(array.shape, dtype if dtype.isnative else dtype.newbyteorder())

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.kind in "fV"  # NumPy files bfloat16 under void

    def __str__(self) -> str:
        return f"{self.dtype} {self.shape}"


ARRAYS = (np.ndarray, Operand, DeviceArray, ArrayType)


def leaf_key(leaf: Any, by_value: bool) -> Any:
    """Leaves with equal keys have equal descriptions. Each array is given as its memory."""
    if isinstance(leaf, np.ndarray):
        return leaf.dtype, leaf.shape, leaf.strides, leaf.flags.aligned, type(leaf)
    if isinstance(leaf, DeviceArray):
        return leaf.flags, leaf.device
    if not by_value and (dtype := _run_time_dtype(leaf)):
        return type(leaf), dtype
    return ConstantArgument(leaf)


def describe(leaf: Any, position: int, by_value: bool, in_place: bool, name: str, span: Span) -> Leaf:
    """With `in_place` an array is its memory, whose strides count. Otherwise it is taken to be dense."""
    # A kernel would ignore a mask, and take a matrix's `*` for the element-wise product.
    if isinstance(leaf, ARRAYS) and not isinstance(leaf, np.ma.MaskedArray | np.matrix):
        if (dtype := _supported(leaf.dtype)) is None:
            problem = f"the argument `{name}` has dtype {leaf.dtype}, which kernels do not support"
            raise CompileError(problem, span, f"Convert it to one of {', '.join(map(str, DType))}.")
        is_memory = in_place and isinstance(leaf, np.ndarray | DeviceArray)
        return TensorArgument(position, dtype, leaf.shape, element_strides(leaf) if is_memory else None)  # type: ignore[arg-type]
    if not by_value and (dtype := _run_time_dtype(leaf)):
        return ScalarArgument(position, dtype, weak=not isinstance(leaf, np.generic))
    if isinstance(leaf, set) or (hasattr(type(leaf), "__array__") and not isinstance(leaf, np.generic)):
        remedy = "Pass a NumPy or DLPack array, a hybrid.Tensor, a number, or a tuple or dict of them."
        kind = f"{type(leaf).__module__}.{type(leaf).__name__}".removeprefix("builtins.")
        raise CompileError(f"the argument `{name}` is a {kind}", span, remedy)
    return ConstantArgument(leaf)


def element_strides(array: Storage) -> tuple[int, ...] | None:
    """None for an array that is dense, or will be once it is copied."""
    if array.flags.c_contiguous or needs_copy(array):
        return None
    pairs = zip(array.shape, array.strides, strict=True)
    return tuple(stride // array.itemsize if extent > 1 else 0 for extent, stride in pairs)


def as_number(scalar: Any) -> Any:
    return scalar.item() if isinstance(scalar, np.generic) else scalar


def _run_time_dtype(leaf: Any) -> DType | None:
    if isinstance(leaf, np.generic):
        return _supported(leaf.dtype)
    if isinstance(leaf, float):
        return FLOAT64
    if isinstance(leaf, int) and not isinstance(leaf, bool) and INT64.holds(leaf):
        # Knowing that an integer is small lets the analysis rule out overflow.
        return DType.INT32 if -(2**31) <= leaf < 2**31 else INT64
    return None


@lru_cache(maxsize=64)
def _supported(dtype: np.dtype[Any]) -> DType | None:
    try:
        return DType.of(dtype)
    except ValueError:
        return None
