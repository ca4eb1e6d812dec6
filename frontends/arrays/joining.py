"""Functions that join arrays end to end."""

from typing import Any

import numpy as np

from hybrid.frontends.arrays import primitives
from hybrid.frontends.arrays.axes import Index, Integer, normalized_axis, picked, reduction, replaced
from hybrid.frontends.arrays.grids import bounds_of, is_count
from hybrid.frontends.arrays.primitives import implements, require, room, zeros_within
from hybrid.frontends.arrays.ufuncs import cast


@implements(np.concatenate)
def _concatenate(arrays: Any, axis: Any = 0, *, dtype: Any = None) -> Any:
    parts = tuple(np.ravel(each) if axis is None else np.asarray(each) for each in arrays)
    require(len(parts), "there is nothing to join", "Give one or more arrays.")
    first, rank = parts[0], parts[0].ndim
    along, kind = normalized_axis(0 if axis is None else axis, rank), np.result_type(*parts) if dtype is None else dtype
    others = reduction((along,), rank)
    length = most = 0
    for part in parts:
        fits = part.ndim == rank and picked(part.shape, others) == picked(first.shape, others)
        require(fits, "cannot join the shapes {} and {}", "Make their other axes agree.", first.shape, part.shape)
        primitives.require_same_kind(part.dtype, kind)
        length, most = length + part.shape[along], most + room(part)[along]
    result, start = zeros_within(replaced(first.shape, along, length), replaced(room(first), along, most), kind), 0
    for part in parts:
        for at in np.ndindex(part.shape):
            result[replaced(at, along, start + at[along])] = part[at] if dtype is None else cast(part[at], kind)
        start = start + part.shape[along]
    return result


@primitives.compile_time
def _inserted(items: Index, axis: int, item: Integer) -> Index:
    return (*items[:axis], item, *items[axis:])


@implements(np.stack)
def _stack(arrays: Any, axis: Any = 0, *, dtype: Any = None) -> Any:
    parts = tuple(np.asarray(each) for each in arrays)
    require(len(parts), "there is nothing to join", "Give one or more arrays.")
    first, kind = parts[0], np.result_type(*parts) if dtype is None else dtype
    along, place = normalized_axis(axis, first.ndim + 1), 0
    result = zeros_within(_inserted(first.shape, along, len(parts)), _inserted(room(first), along, len(parts)), kind)
    for part in parts:
        require(
            part.shape == first.shape, "cannot stack the shapes {} and {}", "Make them equal.", first.shape, part.shape
        )
        primitives.require_same_kind(part.dtype, kind)
        for at in np.ndindex(first.shape):
            result[_inserted(at, along, place)] = part[at] if dtype is None else cast(part[at], kind)
        place = place + 1
    return result


@implements(np.hstack)
def _hstack(tup: Any, *, dtype: Any = None) -> Any:
    parts = [np.atleast_1d(each) for each in tup]
    return _concatenate(parts, 1 if parts and parts[0].ndim > 1 else 0, dtype=dtype)


@implements(np.vstack)
def _vstack(tup: Any, *, dtype: Any = None) -> Any:
    return _concatenate([np.atleast_2d(each) for each in tup], 0, dtype=dtype)


@implements(np.dstack)
def _dstack(tup: Any) -> Any:
    return _concatenate([np.atleast_3d(each) for each in tup], 2)


def _as_columns(a: Any) -> Any:
    return a if a.ndim > 1 else np.atleast_2d(a).T


@implements(np.column_stack)
def _column_stack(tup: Any) -> Any:
    return _concatenate([_as_columns(np.asarray(each)) for each in tup], 1)


@implements(np.append)
def _append(arr: Any, values: Any, axis: Any = None) -> Any:
    return _concatenate((arr, values), axis)


def _piece(item: Any) -> Any:
    if isinstance(item, str):
        primitives.unsupported("a string in `r_` or `c_` is not supported", "Use `np.concatenate`.")
    if not isinstance(item, slice):
        return item
    start, stop, step = bounds_of(item)
    return np.linspace(start, stop, int(abs(step))) if is_count(step) else np.arange(start, stop, step)


def _pieces(key: Any) -> Any:
    """Of one dtype, which Python's numbers adopt."""
    pieces = [_piece(item) for item in (key if isinstance(key, tuple) else (key,))]
    return [np.asarray(piece, np.result_type(*pieces)) for piece in pieces]


@implements((np.r_, "getitem"))
def _r(key: Any) -> Any:
    return _concatenate([np.atleast_1d(piece) for piece in _pieces(key)], 0)


@implements((np.c_, "getitem"))
def _c(key: Any) -> Any:
    return _concatenate([_as_columns(piece) for piece in _pieces(key)], -1)
