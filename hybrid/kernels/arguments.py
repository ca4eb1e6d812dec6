"""A call's Python arguments: flattening them, describing them to a frontend, and making them fit to pass."""

from collections.abc import Collection, Hashable, Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np

from hybrid.errors import CompileError, Span
from hybrid.frontends.signature import Argument, ConstantArgument, ScalarArgument, TensorArgument
from hybrid.ir.dtypes import FLOAT64, INT64, DType
from hybrid.runtime.buffers import Array
from hybrid.tensor import Tensor

_OVERLAP_WORK = 10_000  # candidate solutions that NumPy may try


def unwrapped(leaf: Any) -> Any:
    return leaf.asnumpy() if isinstance(leaf, Tensor) else leaf


def flatten(values: Sequence[Any]) -> list[Any]:
    """The leaves of nested tuples and lists, with each Tensor as its array."""
    leaves = []
    for value in values:
        if isinstance(value, tuple | list):
            leaves += flatten(value)
        else:
            leaves.append(unwrapped(value))
    return leaves


def holds_tensor(values: Sequence[Any]) -> bool:
    return any(
        holds_tensor(value) if isinstance(value, tuple | list) else isinstance(value, Tensor) for value in values
    )


def nesting(values: Sequence[Any]) -> Hashable:
    return tuple(nesting(value) if isinstance(value, tuple | list) else None for value in values)


def leaf_key(leaf: Any, by_value: bool) -> object:
    """Leaves with equal keys have equal descriptions."""
    if isinstance(leaf, np.ndarray):
        return leaf.dtype, leaf.shape, leaf.strides, leaf.flags.aligned, type(leaf)
    if not by_value and (dtype := _run_time_dtype(leaf)):
        return type(leaf), dtype
    return ConstantArgument(leaf)


def _run_time_dtype(leaf: Any) -> DType | None:
    if isinstance(leaf, np.generic):
        return _supported(leaf.dtype)
    if isinstance(leaf, float):
        return FLOAT64
    if isinstance(leaf, int) and not isinstance(leaf, bool) and INT64.holds(leaf):
        # Knowing that an integer is small lets the analysis rule out overflow.
        return DType.INT32 if -(2**31) <= leaf < 2**31 else INT64
    return None


def _supported(dtype: np.dtype[Any]) -> DType | None:
    try:
        return DType.of(dtype)
    except ValueError:
        return None


def needs_copy(array: Array) -> bool:
    whole_elements = all(stride % array.itemsize == 0 for stride in array.strides)
    return not (array.dtype.isnative and array.flags.aligned and whole_elements)


def plain_copy(array: Array) -> Array:
    return np.array(array, array.dtype.newbyteorder("="), order="C")


def describe(named: dict[str, Any], by_value: Collection[int], span: Span) -> dict[str, Argument]:
    positions = count()
    return {name: _describe(name, value, positions, by_value, span) for name, value in named.items()}


def _describe(name: str, value: Any, positions: Iterator[int], by_value: Collection[int], span: Span) -> Argument:
    if isinstance(value, tuple | list):
        return tuple(_describe(name, item, positions, by_value, span) for item in value)
    position, leaf = next(positions), unwrapped(value)
    if isinstance(leaf, np.ndarray) and not isinstance(leaf, np.ma.MaskedArray):
        dtype = _supported(leaf.dtype)
        if dtype is None:
            problem = f"the argument `{name}` has dtype {leaf.dtype}, which kernels do not support"
            raise CompileError(problem, span, f"Convert it to one of {', '.join(map(str, DType))}.")
        if leaf.flags.c_contiguous or needs_copy(leaf):
            return TensorArgument(position, dtype, leaf.shape)
        strides = tuple(
            stride // leaf.itemsize if extent > 1 else 0
            for extent, stride in zip(leaf.shape, leaf.strides, strict=True)
        )
        return TensorArgument(position, dtype, leaf.shape, strides)
    if position not in by_value and (dtype := _run_time_dtype(leaf)):
        return ScalarArgument(position, dtype, weak=not isinstance(leaf, np.generic))
    is_array = hasattr(type(leaf), "__array__") and not isinstance(leaf, np.generic)
    if is_array or isinstance(leaf, dict | set):
        remedy = "Pass a NumPy array, a hybrid.Tensor, a number, or a tuple of them."
        kind = f"{type(leaf).__module__}.{type(leaf).__name__}".removeprefix("builtins.")
        raise CompileError(f"the argument `{name}` is a {kind}", span, remedy)
    return ConstantArgument(leaf)


def require_writable(name: str, array: Array, others: Sequence[tuple[str, Array]], span: Span | None) -> None:
    """Compiled code assumes that a cell which it writes has no second name."""
    if not array.flags.writeable:
        raise CompileError(f"the kernel writes `{name}`, which is read-only", span, "Pass a writable copy.")
    if _overlaps_itself(array):
        raise CompileError(f"the kernel writes `{name}`, whose cells overlap one another", span, "Pass a copy.")
    for other_name, other in others:
        if overlap(array, other):
            problem = f"the kernel writes `{name}`, which shares memory with `{other_name}`"
            raise CompileError(problem, span, "Pass a copy of one of them.")


def overlap(first: Array, second: Array) -> bool:
    try:
        return bool(np.shares_memory(first, second, max_work=_OVERLAP_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _overlaps_itself(array: Array) -> bool:
    if array.flags.forc:
        return False
    covered = array.itemsize
    for stride, extent in sorted(
        (abs(stride), n) for stride, n in zip(array.strides, array.shape, strict=True) if n > 1
    ):
        if stride < covered:
            return True
        covered += stride * (extent - 1)
    return False
