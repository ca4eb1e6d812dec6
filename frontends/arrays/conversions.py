"""Functions that give an array's elements in another dtype or order, or as Python's numbers, and that copy them."""

from typing import Any

import numpy as np

from hybrid.frontends.arrays import primitives
from hybrid.frontends.arrays.axes import as_tuple
from hybrid.frontends.arrays.primitives import astype, compile_time, implements, primitive, require
from hybrid.frontends.arrays.reductions import count


@primitive
def as_array(a: Any) -> Any:
    """`np.asarray` with one argument, except that a Tensor stays one."""
    return a if hasattr(a, "__array_function__") else np.asarray(a)


@compile_time
def is_column_major(order: Any) -> bool:
    """For a new array, whose elements are the same in any order."""
    if order not in (None, "C", "F", "K", "A"):
        primitives.unsupported(f"the order is {order!r}", 'Use "C" or "F".')
    return bool(order == "F")


@compile_time
def runs_by_columns(order: Any) -> bool:
    """For `reshape` and its like, where the order decides the values."""
    if order not in (None, "C", "F"):
        primitives.unsupported(f"the order {order!r} depends on how the array lies in memory", 'Use "C" or "F".')
    return bool(order == "F")


def _copied(a: Any, dtype: Any, order: Any) -> Any:
    if is_column_major(order):
        return astype(as_array(a).T, dtype).T
    return astype(a, dtype)


def _has_dtype(a: Any, dtype: Any) -> Any:
    return dtype is None or np.result_type(a) == np.dtype(dtype)


def _in_order(a: Any, order: Any) -> Any:
    """NumPy copies an array unless it lies in this order, which a kernel does not know."""
    if is_column_major(order):
        return primitives.standing_for(a.T, a).T
    return primitives.standing_for(a, a) if order == "C" else a


@implements(np.asarray, np.asanyarray)
def _asarray(a: Any, dtype: Any = None, order: Any = None) -> Any:
    if dtype is None and order is None:
        return as_array(a)
    return _in_order(as_array(a), order) if _has_dtype(as_array(a), dtype) else as_array(_copied(a, dtype, order))


@implements(np.ascontiguousarray)
def _ascontiguousarray(a: Any, dtype: Any = None) -> Any:
    return np.atleast_1d(_asarray(a, dtype, "C"))


@implements(np.asfortranarray)
def _asfortranarray(a: Any, dtype: Any = None) -> Any:
    return np.atleast_1d(_asarray(a, dtype, "F"))


@implements(np.array)
def _array(object: Any, dtype: Any = None, *, copy: Any = True, order: Any = "K", ndmin: Any = 0) -> Any:
    made = as_array(_copied(object, dtype, order)) if _is_true(copy) else _asarray(object, dtype, order)
    require(copy is None or copy or _has_dtype(object, dtype), "another dtype needs a copy", "Use `copy=None`.")
    return primitives.rearranged(made, _with_leading_axes(made.ndim, ndmin))


@compile_time
def _is_true(flag: Any) -> bool:
    return bool(flag)


@compile_time
def _with_leading_axes(rank: int, least: int) -> tuple[int | None, ...]:
    return (*[None] * (least - rank), *range(rank))


@implements(np.astype, method="astype")
def _astype(a: Any, dtype: Any, order: Any = "K", *, copy: Any = True) -> Any:
    return _copied(a, dtype, order) if _is_true(copy) or not _has_dtype(a, dtype) else _in_order(a, order)


@implements(method="copy")
def _copy_method(a: Any, order: Any = "K") -> Any:
    return _copied(a, None, order)


@implements(np.copy)
def _copy(a: Any, order: Any = "K") -> Any:
    return as_array(_copied(a, None, order))


@implements(np.positive)
def _positive(x: Any, /) -> Any:
    return astype(x, None)


@implements(method="flatten")
def _flatten(a: Any, order: Any = "C") -> Any:
    return astype(np.ravel(a, order), None)


@implements(method="fill")
def _fill(a: Any, value: Any) -> None:
    a[...] = value


@implements(np.copyto)
def _copyto(dst: Any, src: Any) -> None:
    primitives.require_same_kind(np.result_type(dst, src), dst.dtype)
    dst[...] = src


@implements(method="item")
def _item(a: Any, *index: Any) -> Any:
    a = as_array(a)
    require(len(index) > 0 or a.size == 1, "the shape {} is not that of one value", "Give an index.", a.shape)
    at = as_tuple(index[0] if len(index) == 1 else index or 0)
    value = np.ravel(a)[at] if len(at) == 1 else a[at]
    kind = a.dtype.kind
    return (
        bool(value)
        if kind == "b"
        else int(value)
        if kind in ("i", "u")
        else complex(value)
        if kind == "c"
        else float(value)
    )


@implements(np.shape)
def _shape(a: Any) -> Any:
    return as_array(a).shape


@implements(np.ndim)
def _ndim(a: Any) -> Any:
    return as_array(a).ndim


@implements(np.size)
def _size(a: Any, axis: Any = None) -> Any:
    return count(as_array(a), axis)
