"""Functions that make arrays, and that move elements without changing them."""

from typing import Any

import numpy as np

from hybrid.frontends.arrays import primitives
from hybrid.frontends.arrays.axes import (
    Index,
    Integer,
    broadcast_index,
    exchange,
    expansion,
    movement,
    normalized_axis,
    permutation,
    picked,
    reduction,
    squeezing,
)
from hybrid.frontends.arrays.primitives import astype, compile_time, implements, rearranged, require, room, zeros_within


@implements(np.ones)
def _ones(shape: Any, dtype: Any = "float64") -> Any:
    return _full(shape, 1, dtype)


@implements(np.full)
def _full(shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    result = np.zeros(shape, astype(fill_value, None).dtype if dtype is None else dtype)
    result[...] = fill_value
    return result


@implements(np.zeros_like, np.empty_like)
def _zeros_like(a: Any, dtype: Any = None) -> Any:
    a = np.asarray(a)
    return zeros_within(a.shape, room(a), a.dtype if dtype is None else dtype)


@implements(np.ones_like)
def _ones_like(a: Any, dtype: Any = None) -> Any:
    return _full_like(a, 1, dtype)


@implements(np.full_like)
def _full_like(a: Any, fill_value: Any, dtype: Any = None) -> Any:
    result = _zeros_like(a, dtype)
    result[...] = fill_value
    return result


@implements(np.arange)
def _arange(*bounds: Any, dtype: Any = "int64") -> Any:
    counts = np.zeros(len(range(*bounds)), dtype)
    for k, count in enumerate(range(*bounds)):
        counts[k] = count
    return counts


@implements(np.eye)
def _eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = "float64") -> Any:
    result = np.zeros((N, N if M is None else M), dtype)
    for i, j in np.ndindex(result.shape):
        result[i, j] = j - i == k
    return result


@implements(np.identity)
def _identity(n: Any, dtype: Any = "float64") -> Any:
    return _eye(n, n, 0, dtype)


@implements(np.diag)
def _diag(v: Any) -> Any:
    v = np.asarray(v)
    if v.ndim != 1:
        primitives.unsupported("`diag` takes only a vector here", "Read a matrix's diagonal as `a[i, i]` in a loop.")
    result = np.zeros((len(v), len(v)), v.dtype)
    for i in range(len(v)):
        result[i, i] = primitives.element(v, (i,))
    return result


@implements(np.array)
def _array(object: Any, dtype: Any = None) -> Any:
    made = astype(object, dtype)
    return made if made.ndim else _full((), made, dtype)


@implements(np.copy, np.positive, method="copy")
def _copy(a: Any) -> Any:
    return astype(a, None)


@implements(method="fill")
def _fill(a: Any, value: Any) -> None:
    a[...] = value


@implements(np.copyto)
def _copyto(dst: Any, src: Any) -> None:
    primitives.require_same_kind(np.result_type(dst, src), dst.dtype)
    dst[...] = src


@implements(np.transpose)
def _transpose(a: Any, axes: Any = None) -> Any:
    a = np.asarray(a)
    return rearranged(a, permutation(axes, a.ndim))


@implements(method="transpose")
def _transpose_method(a: Any, *axes: Any) -> Any:
    return _transpose(a, None if not axes else axes[0] if len(axes) == 1 else axes)


@implements(np.swapaxes, method="swapaxes")
def _swapaxes(a: Any, axis1: Any, axis2: Any) -> Any:
    a = np.asarray(a)
    return rearranged(a, exchange(axis1, axis2, a.ndim))


@implements(np.moveaxis)
def _moveaxis(a: Any, source: Any, destination: Any) -> Any:
    a = np.asarray(a)
    return rearranged(a, movement(source, destination, a.ndim))


@implements(np.expand_dims)
def _expand_dims(a: Any, axis: Any) -> Any:
    a = np.asarray(a)
    return rearranged(a, expansion(axis, a.ndim))


@implements(np.squeeze, method="squeeze")
def _squeeze(a: Any, axis: Any = None) -> Any:
    a = np.asarray(a)
    kept = squeezing(axis, a.shape)
    require(axis is not None or 1 not in picked(a.shape, kept), "the rank depends on data", "Name the axes to drop.")
    return rearranged(a, kept)


@implements(method="reshape")
def _reshape_method(a: Any, *shape: Any) -> Any:
    return np.reshape(a, shape[0] if len(shape) == 1 else shape)


@implements(method="flatten")
def _flatten(a: Any) -> Any:
    return astype(np.ravel(a), None)


@implements(np.concatenate)
def _concatenate(arrays: Any, axis: Any = 0) -> Any:
    parts = tuple(np.ravel(each) if axis is None else np.asarray(each) for each in arrays)
    require(len(parts), "there is nothing to join", "Give one or more arrays.")
    first, rank = parts[0], parts[0].ndim
    along = normalized_axis(0 if axis is None else axis, rank)
    others = reduction((along,), rank)
    length = most = 0
    for part in parts:
        fits = part.ndim == rank and picked(part.shape, others) == picked(first.shape, others)
        require(fits, "cannot join the shapes {} and {}", "Make their other axes agree.", first.shape, part.shape)
        length, most = length + part.shape[along], most + room(part)[along]
    shape, bound = _replaced(first.shape, along, length), _replaced(room(first), along, most)
    result, start = zeros_within(shape, bound, np.result_type(*parts)), 0
    for part in parts:
        for at in np.ndindex(part.shape):
            result[_replaced(at, along, start + at[along])] = part[at]
        start = start + part.shape[along]
    return result


@compile_time
def _replaced(items: Index, axis: int, item: Integer) -> Index:
    return (*items[:axis], item, *items[axis + 1 :])


@implements(np.stack)
def _stack(arrays: Any, axis: Any = 0) -> Any:
    parts = tuple(np.asarray(each) for each in arrays)
    for part in parts:
        shapes = parts[0].shape, part.shape
        require(part.shape == parts[0].shape, "cannot stack the shapes {} and {}", "Make them equal.", *shapes)
    return _concatenate(tuple(rearranged(part, expansion(axis, part.ndim)) for part in parts), axis)


@implements(np.tile)
def _tile(A: Any, reps: Any) -> Any:
    source = np.asarray(A)
    counts = _as_tuple(reps)
    result = np.zeros(_tiled_shape(source.shape, counts), source.dtype)
    for at in np.ndindex(result.shape):
        result[at] = source[_tiled_index(source.shape, counts, at)]
    return result


@compile_time
def _as_tuple(counts: Integer) -> Index:
    return tuple(counts) if isinstance(counts, tuple | list) else (counts,)


@compile_time
def _tiled_shape(shape: Index, counts: Index) -> Index:
    shape, counts = (1,) * (len(counts) - len(shape)) + shape, (1,) * (len(shape) - len(counts)) + counts
    return tuple(extent * count for extent, count in zip(shape, counts, strict=True))


@compile_time
def _tiled_index(shape: Index, counts: Index, at: Index) -> Index:
    own = zip(broadcast_index(shape, at), shape, ((1,) * len(shape) + counts)[len(counts) :], strict=True)
    return tuple(position if count == 1 or extent == 0 else position % extent for position, extent, count in own)


@implements(np.take, method="take")
def _take(a: Any, indices: Any, axis: Any = None) -> Any:
    source = np.ravel(a) if axis is None else np.asarray(a)
    result = take_along(source, np.asarray(indices), 0 if axis is None else axis)
    return result if result.ndim else result[()]


def take_along(a: Any, indices: Any, axis: Any) -> Any:
    """`np.take` along an axis, as an array of any rank."""
    if indices.dtype.kind not in ("i", "u"):
        primitives.unsupported("this needs integer indices", "Convert them with `astype`.")
    along = normalized_axis(axis, a.ndim)
    before, after = a.shape[:along], a.shape[along + 1 :]
    most = room(a)[:along] + room(indices) + room(a)[along + 1 :]
    result = zeros_within(before + indices.shape + after, most, a.dtype)
    for i in np.ndindex(before):
        for j in np.ndindex(indices.shape):
            for k in np.ndindex(after):
                result[i + j + k] = a[(*i, primitives.element(indices, j), *k)]
    return result
