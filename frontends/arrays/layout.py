"""Functions that move, repeat and pick elements."""

from typing import Any

import numpy as np

from hybrid.errors import ShapeError
from hybrid.frontends.arrays.axes import (
    Index,
    Integer,
    as_tuple,
    at_rank,
    broadcast_index,
    broadcast_shape,
    is_surely,
    normalized_axis,
    replaced,
)
from hybrid.frontends.arrays.grids import require_integers
from hybrid.frontends.arrays.primitives import astype, compile_time, element, implements, require, room, zeros_within
from hybrid.frontends.arrays.views import common_shape

_MOST_UNROLLED = 4


def _along(a: Any, axis: Any) -> Any:
    """The array and the axis to work along. With no axis, it is flattened."""
    return (np.ravel(a), 0) if axis is None else (np.asarray(a), normalized_axis(axis, np.ndim(a)))


def _resized(a: Any, axis: Any, length: Any, most: Any) -> Any:
    """Zeros like `a`, but for the length of one axis."""
    return zeros_within(replaced(a.shape, axis, length), replaced(room(a), axis, most), a.dtype)


@implements(np.roll)
def _roll(a: Any, shift: Any, axis: Any = None) -> Any:
    source = np.asarray(a)
    if axis is not None or source.ndim == 1:
        return _rolled(source, _shifts(shift, 0 if axis is None else axis, source.ndim))
    result = np.zeros(source.shape, source.dtype)
    _copy_rolled(np.ravel(result), np.ravel(source), 0, _shifts(shift, 0, 1)[0])
    return result


@compile_time
def _shifts(shift: Integer, axis: Any, rank: int) -> Index:
    """The total along each axis."""
    shifts, axes = as_tuple(shift), as_tuple(axis)
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ShapeError(f"cannot roll the axes {axis} by {shift}", remedy="Give one shift, or one for each axis.")
    totals = [0] * rank
    for each, amount in np.broadcast(np.array(axes, object), np.array(shifts, object)):
        totals[normalized_axis(each, rank)] += amount
    return tuple(totals)


def _rolled(a: Any, shifts: Any) -> Any:
    """Steps that are known go in one nest, which can be fused into its reader. Any other is two straight copies."""
    steps, result = _known_steps(shifts, a.shape), np.zeros_like(a)
    for at in np.ndindex(a.shape):
        result[at] = a[
            tuple(position - (0 if step is None else step) for position, step in zip(at, steps, strict=True))
        ]
    for axis, step in enumerate(steps):
        if step is None:
            before, result = result, np.zeros_like(a)
            _copy_rolled(result, before, axis, shifts[axis])
    return result


def _copy_rolled(target: Any, source: Any, axis: Any, shift: Any) -> None:
    head = shift % max(source.shape[axis], 1)
    _copy_run(target, head, source, 0, axis, source.shape[axis] - head)
    _copy_run(target, 0, source, source.shape[axis] - head, axis, head)


def _copy_run(target: Any, start: Any, source: Any, first: Any, axis: Any, length: Any) -> None:
    """Unlike slices it clamps nothing, so the analysis can see that some runs leave no zero of the target standing."""
    for at in np.ndindex(replaced(source.shape, axis, length)):
        target[replaced(at, axis, start + at[axis])] = source[replaced(at, axis, first + at[axis])]


@compile_time
def _known_steps(shifts: Index, shape: Index) -> Index:
    """Each shift as one from 0 to the extent, or None where that would need a division as the kernel runs."""
    return tuple(
        shift % max(extent, 1) if type(shift) is type(extent) is int else {0: 0, 1: 1, -1: extent - 1}.get(shift)
        for shift, extent in zip(shifts, shape, strict=True)
    )


@implements(np.tile)
def _tile(A: Any, reps: Any) -> Any:
    source, counts = np.asarray(A), as_tuple(reps)
    result = np.zeros(_scaled(source.shape, counts), source.dtype)
    if not result.ndim:
        return astype(source, None)
    width = at_rank(source.shape, 1)[-1]
    for row in np.ndindex(result.shape[:-1]):
        for block in _unrolled_if_few(counts[-1] if counts else 1):
            for j in range(width):
                result[(*row, block * width + j)] = source[_tiled_index(source.shape, (*counts[:-1], 1), (*row, j))]
    return result


def _unrolled_if_few(count: Any) -> Any:
    """A loop variable times a run-time size is beyond the analysis."""
    return tuple(range(count)) if _is_few(count) else range(count)


@compile_time
def _is_few(count: Integer) -> bool:
    return type(count) is int and count <= _MOST_UNROLLED


@compile_time
def _tiled_index(shape: Index, counts: Index, at: Index) -> Index:
    own = zip(broadcast_index(shape, at), shape, ((1,) * len(shape) + counts)[len(counts) :], strict=True)
    return tuple(position if count == 1 or extent == 0 else position % extent for position, extent, count in own)


@compile_time
def _scaled(shape: Index, counts: Index) -> Index:
    pairs = zip(at_rank(shape, len(counts)), at_rank(counts, len(shape)), strict=True)
    return tuple(extent * count for extent, count in pairs)


@implements(np.kron)
def _kron(a: Any, b: Any) -> Any:
    outer, inner = np.asarray(a), np.asarray(b)
    result = np.zeros(_scaled(outer.shape, inner.shape), np.result_type(outer, inner))
    for i in np.ndindex(outer.shape):
        for j in np.ndindex(inner.shape):
            result[_in_block(i, j, inner.shape)] = outer[i] * inner[j]
    return result[()]


@compile_time
def _in_block(block: Index, at: Index, shape: Index) -> Index:
    rank = max(len(block), len(at))
    parts = zip((0,) * (rank - len(block)) + block, (0,) * (rank - len(at)) + at, at_rank(shape, rank), strict=True)
    return tuple(number * extent + position for number, position, extent in parts)


@implements(np.repeat, method="repeat")
def _repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    source, along = _along(np.atleast_1d(a), axis)
    if np.ndim(repeats):
        return _repeat_each(source, np.broadcast_to(repeats, source.shape[along]), along)
    require(repeats >= 0, "the count is negative", "Give a count from 0 up.")
    result = _resized(source, along, source.shape[along] * repeats, room(source)[along] * repeats)
    for i in np.ndindex(source.shape[: along + 1]):
        for k in range(repeats):
            for j in np.ndindex(source.shape[along + 1 :]):
                result[replaced(i, along, i[along] * repeats + k) + j] = source[i + j]
    return result


def _repeat_each(a: Any, counts: Any, axis: Any) -> Any:
    require_integers(counts)
    least, total = np.int64(0), np.int64(0)
    for count in counts:
        least, total = min(least, np.int64(count)), total + np.int64(count)
    require(least >= 0, "a count is negative", "Give counts from 0 up.", if_reached=True)
    # Each position is put where its run starts, and then carried along the run, so no branch depends on a count.
    sources, start = np.zeros(int(total) + 1, "int64"), np.int64(0)
    for position, count in enumerate(counts):
        sources[np.uint64(start)] = position
        start += np.int64(count)
    latest = np.int64(0)
    for k in range(min(total, room(sources)[0])):
        sources[k] = latest = max(latest, sources[k])
    return np.take(a, sources[:-1], axis)


def _position(index: Any, extent: Any, last: Any) -> Any:
    """Counted from the start."""
    if not -extent <= index <= last:
        raise IndexError("the index is out of range")
    return min(max(int(index) + extent if index < 0 else int(index), 0), last)  # the clamp is for the analysis


@implements(np.delete)
def _delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    (source, along), indices = _along(arr, axis), np.asarray(obj)
    extent = source.shape[along]
    if indices.dtype.kind == "b":
        require(indices.shape == (extent,), "the mask's shape is {}", "Give one bool for each position.", indices.shape)
        return _compressed(source, ~indices, along)
    if is_surely(indices.size, 0):  # an empty list is one of floats
        return np.copy(source)
    require_integers(indices)
    if not is_surely(indices.size, 1):
        is_kept = np.ones(extent, bool)
        for at in np.ndindex(indices.shape):
            is_kept[indices[at]] = False
        return _compressed(source, is_kept, along)
    gap = _position(indices.item(), extent, extent - 1)
    result = _resized(source, along, max(extent - 1, 0), max(room(source)[along] - 1, 0))
    for at in np.ndindex(result.shape):
        result[at] = source[at] if at[along] < gap else source[replaced(at, along, at[along] + 1)]
    return result


def _compressed(a: Any, is_kept: Any, axis: Any) -> Any:
    return take_along(a, np.flatnonzero(is_kept), axis)


@implements(np.insert)
def _insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Any:
    (source, along), indices = _along(arr, axis), np.asarray(obj)
    require_integers(indices)
    require(indices.ndim < 2, "the indices have the shape {}", "Give one index or a vector of them.", indices.shape)
    new, extent = np.array(values, source.dtype, ndmin=source.ndim), source.shape[along]
    if not is_surely(indices.size, 1):
        return _insert_each(source, indices, np.broadcast_to(new, replaced(source.shape, along, len(indices))), along)
    new = new if indices.ndim else np.moveaxis(new, 0, along)
    start, count = _position(indices.item() if indices.ndim else obj, extent, extent), new.shape[along]
    result = _resized(source, along, extent + count, room(source)[along] + room(new)[along])
    _copy_run(result, 0, source, 0, along, start)
    _copy_run(result, start, np.broadcast_to(new, replaced(source.shape, along, count)), 0, along, count)
    _copy_run(result, start + count, source, start, along, extent - start)
    return result


def _insert_each(a: Any, indices: Any, new: Any, axis: Any) -> Any:
    """A counting sort by position, in which each old element follows the new ones that go before it."""
    extent = a.shape[axis]
    places = zeros_within((extent + 2,), (room(a)[axis] + 2,), np.int64)
    for index in indices:
        places[_position(index, extent, extent) + 1] += 1
    for position in range(extent):
        places[position + 1] += places[position] + 1
    result = _resized(a, axis, extent + len(indices), room(a)[axis] + room(indices)[0])
    origins = zeros_within((result.shape[axis],), (room(result)[axis],), np.int64)  # the new ones follow the old
    for k, index in enumerate(indices):
        position = _position(index, extent, extent)
        origins[places[position]] = extent + k
        places[position] += 1
    for position in range(extent):
        origins[places[position]] = position
    for at in np.ndindex(result.shape):
        origin = origins[at[axis]]
        result[at] = a[replaced(at, axis, origin)] if origin < extent else new[replaced(at, axis, origin - extent)]
    return result


@implements(np.take, method="take")
def _take(a: Any, indices: Any, axis: Any = None) -> Any:
    source, along = _along(a, axis)
    result = take_along(source, np.asarray(indices), along)
    return result if result.ndim else result[()]


def take_along(a: Any, indices: Any, axis: Any) -> Any:
    """`np.take` along an axis, as an array of any rank."""
    require_integers(indices)
    along = normalized_axis(axis, a.ndim)
    before, after = a.shape[:along], a.shape[along + 1 :]
    most = room(a)[:along] + room(indices) + room(a)[along + 1 :]
    result = zeros_within(before + indices.shape + after, most, a.dtype)
    for i in np.ndindex(before):
        for j in np.ndindex(indices.shape):
            if _is_empty(after):  # nothing is read, but NumPy still checks the index
                _position(element(indices, j), a.shape[along], a.shape[along] - 1)
            for k in np.ndindex(after):
                result[i + j + k] = a[(*i, element(indices, j), *k)]
    return result


@compile_time
def _is_empty(shape: Index) -> bool:
    return 0 in shape


def _lined_up(a: Any, indices: Any, axis: Any) -> Any:
    """The shape of the elements that are picked. The other axes of the array and the indices broadcast."""
    require_integers(indices)
    require(
        a.ndim == indices.ndim, "the shapes {} and {} differ in rank", "Add axes with None.", a.shape, indices.shape
    )
    return common_shape(indices.shape, replaced(a.shape, axis, 1))


def _picked_index(a: Any, indices: Any, axis: Any, at: Any) -> Any:
    own = broadcast_index(a.shape, at)
    return (*own[:axis], indices[broadcast_index(indices.shape, at)], *own[axis + 1 :])


@implements(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    (source, along), positions = _along(arr, axis), np.asarray(indices)
    shape = _lined_up(source, positions, along)
    result = zeros_within(shape, broadcast_shape(room(positions), replaced(room(source), along, 1)), source.dtype)
    for at in np.ndindex(shape):
        result[at] = source[_picked_index(source, positions, along, at)]
    return result


@implements(np.put_along_axis)
def _put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> None:
    (target, along), positions = _along(arr, axis), np.copy(indices)  # they and the values may be part of the target
    new = np.broadcast_to(astype(values, target.dtype), _lined_up(target, positions, along))
    for at in np.ndindex(new.shape):
        target[_picked_index(target, positions, along, at)] = new[at]
