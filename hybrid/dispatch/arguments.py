"""A call's Python arguments: flattening them, and describing them to a frontend."""

import sys
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from hybrid.array.tensor import Tensor
from hybrid.errors import CompileError, Span
from hybrid.frontends.script.source import Source
from hybrid.frontends.signature import Argument, ConstantArgument, ScalarArgument, TensorArgument, grouped_like
from hybrid.ir.dtypes import FLOAT64, INT64, DType
from hybrid.runtime.arrays import needs_copy
from hybrid.runtime.cuda.array import DeviceArray, Storage

_SEQUENCES = (tuple, list)


def unwrapped(leaf: Any) -> Any:
    return leaf.storage() if isinstance(leaf, Tensor) else leaf


def flatten(values: Sequence[Any]) -> list[Any]:
    """The leaves of nested tuples and lists, with each Tensor as its array."""
    leaves = []
    for value in values:
        if isinstance(value, tuple | list):
            leaves += flatten(value)
        else:
            leaves.append(unwrapped(value))
    return leaves


def leaves_of(values: Sequence[Any]) -> list[Any]:
    """Like `flatten`, for Tensors that may have no data."""
    return [leaf for value in values for leaf in (leaves_of(value) if isinstance(value, tuple | list) else [value])]


def are_symbolic(args: Sequence[Any], kwargs: Mapping[str, Any], source: Source) -> bool:
    """Whether a call is on te tensors, variables or constants. There are none until their module has been loaded."""
    node = getattr(sys.modules.get("hybrid.frontends.tir.node"), "Node", None)
    if node is None or not (_holds(args, node) or (kwargs and _holds(kwargs.values(), node))):
        return False
    if _holds([*args, *kwargs.values()], (np.ndarray, Tensor)):
        remedy = "Pass only te values to declare a stage, or only arrays and numbers to run the kernel."
        raise source.error(source.tree, "the arguments mix te values with arrays", remedy)
    return True


def _holds(values: Iterable[Any], kind: type | tuple[type, ...]) -> bool:
    for value in values:  # noqa: SIM110 (every call comes here, and a generator is slower)
        if isinstance(value, kind) or (isinstance(value, _SEQUENCES) and _holds(value, kind)):
            return True
    return False


def holds_tensor(values: Sequence[Any]) -> bool:
    return _holds(values, Tensor)


def taken_apart(values: Sequence[Any]) -> tuple[Sequence[Any], Hashable]:
    """The leaves, and how they were nested: None if they were not."""
    for value in values:
        if isinstance(value, _SEQUENCES):
            return leaves_of(values), _nesting(values)
    return values, None


def _nesting(values: Sequence[Any]) -> Hashable:
    return tuple([(type(value), _nesting(value)) if isinstance(value, _SEQUENCES) else None for value in values])


def leaf_key(leaf: Any, by_value: bool) -> object:
    """Leaves with equal keys have equal descriptions."""
    if isinstance(leaf, np.ndarray):
        return leaf.dtype, leaf.shape, leaf.strides, leaf.flags.aligned, type(leaf)
    if isinstance(leaf, DeviceArray):
        return leaf.flags, leaf.device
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


def describe(
    named: dict[str, Any], by_value: Collection[int], span: Span, leaves: Sequence[Any] | None
) -> dict[str, Argument]:
    """`leaves` has each array as its memory. Without them, arrays and Tensors are taken to be dense."""
    positions = count()

    def described(name: str, value: Any) -> Argument:
        position = next(positions)
        value = value if leaves is None else leaves[position]
        if isinstance(value, Tensor | np.ndarray | DeviceArray) and not _has_own_arithmetic(value):
            dtype = _supported(value.dtype)
            if dtype is None:
                problem = f"the argument `{name}` has dtype {value.dtype}, which kernels do not support"
                raise CompileError(problem, span, f"Convert it to one of {', '.join(map(str, DType))}.")
            return TensorArgument(position, dtype, value.shape, None if leaves is None else _strides(unwrapped(value)))
        if position not in by_value and (dtype := _run_time_dtype(value)):
            return ScalarArgument(position, dtype, weak=not isinstance(value, np.generic))
        is_array = hasattr(type(value), "__array__") and not isinstance(value, np.generic)
        if is_array or isinstance(value, dict | set):
            remedy = "Pass a NumPy or DLPack array, a hybrid.Tensor, a number, or a tuple of them."
            kind = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
            raise CompileError(f"the argument `{name}` is a {kind}", span, remedy)
        return ConstantArgument(value)

    return {name: _map_leaves(partial(described, name), value) for name, value in named.items()}


def _has_own_arithmetic(array: object) -> bool:
    """A kernel would ignore a mask, and take a matrix's `*` for the element-wise product."""
    return isinstance(array, np.ma.MaskedArray | np.matrix)


def _map_leaves(change: Callable[[Any], Argument], value: Any) -> Argument:
    """A closure that called itself would be a cycle, and keep the call's arrays alive until the next collection."""
    if isinstance(value, _SEQUENCES):
        return grouped_like(value, (_map_leaves(change, item) for item in value))
    return change(value)


def _strides(array: Storage) -> tuple[int, ...] | None:
    """None for an array that is dense, or will be once it is copied."""
    if array.flags.c_contiguous or needs_copy(array):
        return None
    pairs = zip(array.shape, array.strides, strict=True)
    return tuple(stride // array.itemsize if extent > 1 else 0 for extent, stride in pairs)
