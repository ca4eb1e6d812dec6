"""Operators that move cells without changing them. Each makes a new tensor."""

import math
from collections.abc import Sequence
from functools import cache, reduce
from typing import Any

from hybrid.array.tensor import Tensor
from hybrid.dispatch.kernel import Kernel, LibraryKernel, kernel
from hybrid.errors import ShapeError
from hybrid.frontends.script.intrinsics import const_range, grid, output_tensor
from hybrid.ir.dtypes import promote
from hybrid.ops.loops import Index, broadcast_index, picked, position, product
from hybrid.ops.operands import (
    Array,
    Shape,
    array,
    arrays,
    axes_of,
    axis_of,
    dtype_of,
    integers,
    outline,
    require_broadcast,
)

# Runs of axes that hold the same cells: where one starts and stops in the input, and then in the result.
_Runs = tuple[tuple[int, int, int, int], ...]


@kernel
def _recount(at: Index, extents: Index, other_extents: Index) -> Index:
    """The index that has the same row-major position among other extents."""
    index: Index = ()
    for axis in const_range(len(other_extents)):
        whole = position(at, extents) // product(other_extents[axis + 1 :])
        index += (whole % other_extents[axis] if axis else whole,)
    return index


@cache
def _reshaper(runs: _Runs) -> Kernel:
    def reshape(x: Any, like: Any) -> Any:
        shape: Index = ()
        for start, stop, first, last in runs:
            # An extent that comes from the input lets the compiler prove the indices in range for every size.
            shape += (product(x.shape[start:stop]),) if last == first + 1 else like.shape[1:][first:last]
        y = output_tensor(shape, x.dtype)
        for at in grid(shape):
            index: Index = ()
            for start, stop, first, last in runs:
                index += _recount(at[first:last], shape[first:last], x.shape[start:stop])
            y[at] = x[index]
        return y

    return Kernel(reshape)


def _runs(old: Shape, new: Shape) -> _Runs:
    runs, start, first = [], 0, 0
    while start < len(old) or first < len(new):
        if old[start : start + 1] == (1,):
            stop, last = start + 1, first
        elif new[first] == 1:
            stop, last = start, first + 1
        else:
            stop, last = start + 1, first + 1
            while difference := math.prod(old[start:stop]) - math.prod(new[first:last]):
                stop, last = (stop + 1, last) if difference < 0 else (stop, last + 1)
        runs.append((start, stop, first, last))
        start, first = stop, last
    return tuple(runs)


_EMPTY = LibraryKernel("reshape", lambda x, like: output_tensor(like.shape[1:], x.dtype))


def reshape(x: Any, shape: Any) -> Any:
    """One extent may be -1, to be worked out from the others."""
    x, given = array(x), integers("reshape", "shape", shape)
    known = math.prod(extent for extent in given if extent != -1)
    new = tuple(x.size // known if extent == -1 and known else extent for extent in given)
    if given.count(-1) > 1 or min(new, default=0) < 0 or math.prod(new) != x.size:
        remedy = f"Give extents whose product is {x.size}, with at most one -1."
        raise ShapeError(f"reshape cannot turn the shape {x.shape} into {given}", remedy=remedy)
    return (_reshaper(_runs(x.shape, new)) if x.size else _EMPTY)(x, outline(new))


def flatten(x: Any, *, start_dim: int = 1, end_dim: int = -1) -> Any:
    """Merges the axes from `start_dim` to `end_dim`: by default, all but the batch."""
    shape = (x := array(x)).shape
    if len(shape) < 2 and (start_dim, end_dim) == (1, -1):
        return reshape(x, (x.size, 1))
    start, stop = axis_of("flatten", start_dim, len(shape)), axis_of("flatten", end_dim, len(shape)) + 1
    if start >= stop:
        raise ShapeError(f"flatten is given the axes {start_dim} to {end_dim}", remedy="Give the earlier one first.")
    return reshape(x, (*shape[:start], math.prod(shape[start:stop]), *shape[stop:]))


def expand_dims(x: Any, axis: int) -> Any:
    shape = (x := array(x)).shape
    place = axis_of("expand_dims", axis, len(shape) + 1)
    return reshape(x, (*shape[:place], 1, *shape[place:]))


def squeeze(x: Any, axis: Any = None) -> Any:
    shape = (x := array(x)).shape
    ones = [place for place, extent in enumerate(shape) if extent == 1]
    dropped = (axis is not None and axes_of("squeeze", axis, len(shape))) or ones
    if not set(dropped) <= set(ones):
        raise ShapeError(f"squeeze cannot drop the axis {axis} of the shape {shape}", remedy="Name axes of extent 1.")
    return reshape(x, [extent for place, extent in enumerate(shape) if place not in dropped])


@cache
def _transposer(order: Shape) -> Kernel:
    inverse = tuple(map(order.index, range(len(order))))

    def transpose(x: Any) -> Any:
        y = output_tensor(picked(x.shape, order), x.dtype)
        for at in grid(y.shape):
            y[at] = x[picked(at, inverse)]
        return y

    return Kernel(transpose)


def permutation(rank: int, axes: Any) -> Shape:
    order = axes_of("transpose", range(rank)[::-1] if axes is None else axes, rank)
    if len(order) != rank:
        raise ShapeError(f"transpose is given the axes {axes} for rank {rank}", remedy="Name every axis once.")
    return order


def exchange(rank: int, axis0: int, axis1: int) -> Shape:
    first, second = (axis_of("swapaxes", axis, rank) for axis in (axis0, axis1))
    return tuple({first: second, second: first}.get(axis, axis) for axis in range(rank))


def transpose(x: Any, input_perm: Any = None) -> Any:
    """With no permutation, reverses the axes."""
    return _transposer(permutation((x := array(x)).ndim, input_perm))(x)


def swapaxes(x: Any, axis0: int, axis1: int) -> Any:
    return transpose(x := array(x), exchange(x.ndim, axis0, axis1))


@cache
def _repeater(name: str, cycles: tuple[bool, ...]) -> Kernel:
    """`cycles` says which of the input's axes start again when they run out."""

    def repeat(x: Any, like: Any) -> Any:
        y = output_tensor(like.shape[1:], x.dtype)
        for at in grid(y.shape):
            own = broadcast_index(x.shape, at)
            index: Index = ()
            for axis in const_range(x.ndim):
                index += (own[axis] % x.shape[axis] if cycles[axis] else own[axis],)
            y[at] = x[index]
        return y

    return LibraryKernel(name, repeat)


def broadcast_to(x: Any, shape: Any) -> Any:
    """An extent of -1 keeps the input's."""
    x, given = array(x), integers("broadcast_to", "shape", shape)
    own = (-1,) * (len(given) - x.ndim) + x.shape
    target = tuple(kept if extent == -1 else extent for extent, kept in zip(given, own, strict=False))
    require_broadcast("broadcast_to", x.shape, target)
    return _repeater("broadcast_to", (False,) * x.ndim)(x, outline(target))


def tile(x: Any, multiples: Any) -> Any:
    x, counts = array(x), integers("tile", "multiples", multiples)
    counts, own = (1,) * (x.ndim - len(counts)) + counts, (1,) * (len(counts) - x.ndim) + x.shape
    target = tuple(count * extent for count, extent in zip(counts, own, strict=True))
    cycles = tuple(counts[axis] > 1 and own[axis] > 1 for axis in range(-x.ndim, 0))
    return _repeater("tile", cycles)(x, outline(target))


def full(size: Any, fill_value: Any, dtype: Any = None) -> Any:
    return _repeater("full", ())(Tensor(fill_value, dtype), outline(integers("full", "shape", size)))


def zeros(size: Any, dtype: Any = None) -> Any:
    return full(size, 0.0, dtype)


def ones(size: Any, dtype: Any = None) -> Any:
    return full(size, 1.0, dtype)


@cache
def _joiner(axis: int, dtype: str, adds_axis: bool) -> Kernel:
    def join(parts: Any) -> Any:
        offsets: Index = (0,)
        for part in parts:
            offsets += (offsets[-1] + (1 if adds_axis else part.shape[axis]),)
        after = axis if adds_axis else axis + 1
        y = output_tensor((*parts[0].shape[:axis], offsets[-1], *parts[0].shape[after:]), dtype)
        for k in const_range(len(parts)):
            for at in grid(parts[k].shape):
                y[(*at[:axis], offsets[k] + (0 if adds_axis else at[axis]), *at[after:])] = parts[k][at]
        return y

    return LibraryKernel("stack" if adds_axis else "concat", join)


def _join(name: str, tensors: Sequence[Any], axis: int, adds_axis: bool) -> Any:
    if not isinstance(tensors, tuple | list) or not tensors:
        raise ShapeError(f"{name} needs a tuple or list of one or more tensors", remedy=f"Call it as {name}([x, y]).")
    parts: list[Array] = arrays(tensors)
    place = axis_of(name, axis, parts[0].ndim + adds_axis)
    shapes = [part.shape for part in parts]
    if len({(len(shape), shape[:place], shape[place + (not adds_axis) :]) for shape in shapes}) > 1:
        remedy = "Give tensors of one shape." if adds_axis else f"They may differ only along axis {place}."
        raise ShapeError(f"{name} cannot join the shapes {', '.join(map(str, shapes))}", remedy=remedy)
    dtype = reduce(promote, (dtype_of(name, part.dtype) for part in parts))
    return _joiner(place, dtype.value, adds_axis)(parts)


def concat(tensors: Sequence[Any], axis: int = 0) -> Any:
    return _join("concat", tensors, axis, adds_axis=False)


def stack(tensors: Sequence[Any], axis: int = 0) -> Any:
    return _join("stack", tensors, axis, adds_axis=True)
