"""Functions that give the coordinates of a grid's points, and that convert between indices and flat positions."""

import math
from typing import Any

import numpy as np

from hybrid.frontends.arrays import axes, primitives
from hybrid.frontends.arrays.axes import Order, as_tuple
from hybrid.frontends.arrays.conversions import as_array, runs_by_columns
from hybrid.frontends.arrays.primitives import compile_time, elementwise, implements, rearranged, require
from hybrid.frontends.arrays.views import broadcast_arrays, view


@compile_time
def _along(axis: int, rank: int) -> Order:
    """What lays a vector along this axis."""
    return tuple(0 if each == axis else None for each in range(rank))


def _crossed(vectors: Any) -> Any:
    return tuple(rearranged(vector, _along(axis, len(vectors))) for axis, vector in enumerate(vectors))


@implements(np.meshgrid)
@view
def _meshgrid(*xi: Any, copy: Any = True, sparse: Any = False, indexing: Any = "xy") -> Any:
    require(indexing in ("xy", "ij"), "the indexing is {}", 'Use "xy" or "ij".', indexing)
    grids = _crossed([np.reshape(as_array(each), -1) for each in xi])
    if indexing == "xy" and len(xi) > 1:
        grids = tuple(np.swapaxes(each, 0, 1) for each in grids)
    if not sparse:
        grids = broadcast_arrays(*grids)
    return tuple(each.copy() for each in grids) if copy else grids


def _grid(vectors: Any, is_sparse: Any) -> Any:
    return _crossed(vectors) if is_sparse else np.stack(broadcast_arrays(*_crossed(vectors)))


@implements(np.indices)
def _indices(dimensions: Any, dtype: Any = "int64", sparse: Any = False) -> Any:
    require(min(0, *dimensions) == 0, "the shape {} has a negative extent", "Use extents from 0 up.", dimensions)
    return _grid([np.arange(extent).astype(dtype) for extent in dimensions], sparse)


@implements(np.fromfunction)
def _fromfunction(function: Any, shape: Any, *, dtype: Any = "float64") -> Any:
    return function(*[each.copy() for each in broadcast_arrays(*_indices(shape, dtype, True))])


def bounds_of(key: Any) -> Any:
    return 0 if key.start is None else key.start, key.stop, 1 if key.step is None else key.step


def is_count(step: Any) -> Any:
    """In these slices an imaginary step is a number of points, the last of which is the stop."""
    return np.result_type(step).kind == "c"


def _points(key: Any, dtype: Any) -> Any:
    start, stop, step = bounds_of(key)
    if is_count(step):
        count = int(abs(step))
        return np.arange(count).astype(dtype) * ((stop - start) / max(count - 1, 1)) + start
    count = (
        len(range(start, stop, step))
        if np.result_type(start, stop, step).kind != "f"
        else math.ceil((stop - start) / step)
    )
    require((stop - start) / step > -1, "a slice of a grid runs backwards", "Give its step the other sign.")
    return np.arange(count).astype(dtype) * step + start


def _sliced_grid(key: Any, is_sparse: Any) -> Any:
    keys = key if isinstance(key, tuple) else (key,)
    dtype = np.result_type(*[abs(each) if is_count(each) else each for one in keys for each in bounds_of(one)])
    if isinstance(key, tuple):
        return _grid([_points(each, dtype) for each in keys], is_sparse)
    return _points(key, dtype) if is_count(bounds_of(key)[2]) else np.arange(*bounds_of(key))


@implements((np.mgrid, "getitem"))
def _mgrid(key: Any) -> Any:
    return _sliced_grid(key, False)


@implements((np.ogrid, "getitem"))
def _ogrid(key: Any) -> Any:
    return _sliced_grid(key, True)


def require_integers(indices: Any) -> None:
    if indices.dtype.kind not in ("i", "u"):
        primitives.unsupported("this needs integer indices", "Convert them with `astype`.")


def _require_within(positions: Any, extent: Any) -> None:
    is_inside = np.all((positions >= 0) & (positions < extent))
    require(
        is_inside, "an index is outside the shape", "Give indices from 0 to one less than the extent.", if_reached=True
    )


@implements(np.unravel_index)
def _unravel_index(indices: Any, shape: Any, order: Any = "C") -> Any:
    indices, direction = np.asarray(indices), -1 if runs_by_columns(order) else 1
    require_integers(indices)
    extents = as_tuple(shape)[::direction]
    _require_within(indices, math.prod(extents))
    found = tuple(np.zeros_like(indices, np.int64) for _ in extents)
    for at in np.ndindex(indices.shape):
        for each, position in zip(
            found, axes.unravel_index(int(primitives.element(indices, at)), extents), strict=True
        ):
            each[at] = position
    return tuple(each[()] for each in found[::direction])


@implements(np.ravel_multi_index)
def _ravel_multi_index(multi_index: Any, dims: Any, mode: Any = "raise", order: Any = "C") -> Any:
    direction = -1 if runs_by_columns(order) else 1
    index, extents = tuple(np.asarray(each) for each in multi_index)[::direction], as_tuple(dims)[::direction]
    require(
        len(index) == len(extents), "{} indices are given for the shape {}", "Give one for each axis.", len(index), dims
    )
    if mode not in ("raise", "wrap", "clip"):
        primitives.unsupported("the mode must be one of raise, wrap and clip", "Give one mode for all axes.")
    require(mode == "raise" or math.prod(extents) > 0, "the shape {} has no elements", "Give extents from 1 up.", dims)
    flat = np.int64(0)
    for positions, extent in zip(index, extents, strict=True):
        require_integers(positions)
        if mode == "raise":
            _require_within(positions, extent)
        flat = flat * extent + elementwise(_wrapped if mode == "wrap" else _clipped, positions, extent)
    return flat


def _wrapped(position: Any, extent: Any) -> Any:
    return np.int64(position) % extent


def _clipped(position: Any, extent: Any) -> Any:
    return np.minimum(np.maximum(np.int64(position), 0), extent - 1)
