"""Arithmetic on axes, shapes and indices. It runs while compiling, and on `topi`'s expressions too."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any

import numpy as np

from hybrid.errors import ShapeError
from hybrid.frontends.arrays.primitives import AxisError, compile_time

# These may be known only as the kernel runs.
Integer = Annotated[Any, "symbolic"]
Index = Annotated[tuple[Any, ...], "symbolic"]

Axes = tuple[int, ...]
Order = tuple[int | None, ...]  # for each axis of a result, the operand's axis. None is a new one, of extent 1


@compile_time
def normalized_axes(axis: Any, rank: int) -> Axes:
    """Counted from the start, in the order given. None means all of them."""
    try:
        given = [*map(operator.index, range(rank) if axis is None else axis if isinstance(axis, Iterable) else [axis])]
    except TypeError:
        raise AxisError(f"the axis is {axis!r}", remedy="Give an integer or a tuple of them.") from None
    if any(not -rank <= each < rank for each in given):
        remedy = f"Use axes from {-rank} to {rank - 1}." if rank else "Leave the axis out."
        raise AxisError(f"the axis {axis} is out of range for rank {rank}", remedy=remedy)
    axes = tuple(each % rank for each in given)
    if len(set(axes)) < len(axes):
        raise AxisError(f"an axis is given twice in {axis}", remedy="Name each axis once.")
    return axes


@compile_time
def normalized_axis(axis: Any, rank: int) -> int:
    if axis is None or len(axes := normalized_axes(axis, rank)) != 1:
        raise AxisError(f"this works along one axis, not {axis}", remedy="Give one integer.")
    return axes[0]


@compile_time
def sorted_axes(axis: Any, rank: int) -> Axes:
    return tuple(sorted(normalized_axes(axis, rank)))


@compile_time
def reduction(axes: Axes, rank: int, keepdims: bool = False) -> Order:
    """What is left when these axes are reduced."""
    return tuple(None if each in axes else each for each in range(rank) if keepdims or each not in axes)


@compile_time
def permutation(axes: Any, rank: int) -> Axes:
    """That of `np.transpose`."""
    order = normalized_axes(range(rank)[::-1] if axes is None else axes, rank)
    if len(order) != rank:
        raise AxisError(f"the axes {axes} are too few for rank {rank}", remedy="Name every axis once.")
    return order


@compile_time
def exchange(axis1: Any, axis2: Any, rank: int) -> Axes:
    """That of `np.swapaxes`."""
    first, second = normalized_axis(axis1, rank), normalized_axis(axis2, rank)
    return tuple({first: second, second: first}.get(axis, axis) for axis in range(rank))


@compile_time
def movement(source: Any, destination: Any, rank: int) -> Axes:
    """That of `np.moveaxis`."""
    moved, places = normalized_axes(source, rank), normalized_axes(destination, rank)
    if len(moved) != len(places):
        raise AxisError(f"cannot move the axes {source} to {destination}", remedy="Give as many of each.")
    others = (axis for axis in range(rank) if axis not in moved)
    return tuple(moved[places.index(place)] if place in places else next(others) for place in range(rank))


@compile_time
def expansion(axis: Any, rank: int) -> Order:
    """That of `np.expand_dims`."""
    total, old = rank + (len(axis) if isinstance(axis, tuple | list) else 1), iter(range(rank))
    added = normalized_axes([None] if axis is None else axis, total)
    return tuple(None if place in added else next(old) for place in range(total))


@compile_time
def squeezing(axis: Any, shape: Index) -> Axes:
    """That of `np.squeeze`."""
    ones = [place for place, extent in enumerate(shape) if extent == 1]
    dropped = normalized_axes(ones if axis is None else axis, len(shape))
    if not set(dropped) <= set(ones):
        raise ShapeError(f"cannot drop the axis {axis} of the shape {shape}", remedy="Name axes of extent 1.")
    return tuple(place for place in range(len(shape)) if place not in dropped)


@compile_time
def picked(items: Index, order: Order) -> Index:
    """The shape or index that has this order."""
    return tuple(1 if axis is None else items[axis] for axis in order)


@compile_time
def unpicked(at: Index, order: Order, rank: int) -> Index:
    """The operand's index, from that of a result which has this order."""
    return tuple(at[order.index(axis)] if axis in order else 0 for axis in range(rank))


@compile_time
def replaced(items: Index, axis: int, item: Integer) -> Index:
    return (*items[:axis], item, *items[axis + 1 :])


@compile_time
def as_tuple(items: Integer) -> Index:
    """From one integer or several."""
    return tuple(items) if np.ndim(items) else (items,)


@compile_time
def is_surely(number: Integer, value: int) -> bool:
    return bool(number == value)


@compile_time
def at_rank(shape: Index, rank: int) -> Index:
    """With ones before it, if it is shorter."""
    return (1,) * (rank - len(shape)) + shape


@compile_time
def broadcast_shape(first: Index, second: Index) -> Index:
    """The first's extents, except where they are missing or 1. The shapes broadcast if the other order agrees."""
    first, second = (1,) * (len(second) - len(first)) + first, (1,) * (len(first) - len(second)) + second
    return tuple(other if own == 1 else own for own, other in zip(first, second, strict=True))


@compile_time
def broadcast_index(shape: Index, at: Index) -> Index:
    """Where an array of this shape holds the element `at` of a larger one."""
    return tuple(0 if shape[axis] == 1 else at[axis] for axis in range(-len(shape), 0))


@compile_time
def flat_index(at: Index, shape: Index) -> Any:
    """The position in row-major order."""
    flat = at[0] if at else 0
    for position, extent in zip(at[1:], shape[1:], strict=True):
        flat = flat * extent + position
    return flat


@compile_time
def unravel_index(flat: Integer, shape: Index) -> Index:
    shape = tuple(1 if type(extent) is int and not extent else extent for extent in shape)  # nothing divides by zero
    wholes = (flat // math.prod(shape[axis + 1 :]) if shape[axis + 1 :] else flat for axis in range(len(shape)))
    return tuple(whole % shape[axis] if axis else whole for axis, whole in enumerate(wholes))


def completed_shape(old: Index, given: Index) -> Index:
    """The shape for `reshape`, with its -1 worked out. Sizes that are not known must still be compared."""
    above, below = list(old), []
    for extent in given:  # what they share is cancelled, so that no symbol is divided by itself
        if extent != 0 and extent in above:
            above.remove(extent)
        elif extent != -1:
            below.append(extent)
    size, known = math.prod(above), math.prod(below)
    new = tuple(size // known if extent == -1 and known != 0 else extent for extent in given)
    is_unequal = type(size) is type(known) is int and math.prod(old) != math.prod(new)
    if given.count(-1) > 1 or any(isinstance(extent, int) and extent < 0 for extent in new) or is_unequal:
        remedy = f"Give extents whose product is {math.prod(old)}, with at most one -1."
        raise ShapeError(f"cannot turn the shape {old} into {given}", remedy=remedy)
    return new


def matching_runs(old: Index, new: Index) -> list[tuple[Axes, Axes]]:
    """The shortest runs of axes that hold the same elements before and after a reshape. Those of extent 1 hold none."""

    def split(before: Axes, after: Axes) -> list[tuple[Axes, Axes]]:
        for i, j in ((i, j) for i in range(1, len(before)) for j in range(1, len(after))):
            halves = (before[:i], after[:j]), (before[i:], after[j:])
            if any(math.prod(picked(old, one)) == math.prod(picked(new, other)) for one, other in halves):
                return split(*halves[0]) + split(*halves[1])
        return [(before, after)]

    return split(*(tuple(axis for axis, extent in enumerate(shape) if not extent == 1) for shape in (old, new)))  # noqa: SIM201


def reshaping(old: Index, new: Index) -> Callable[[Index], Index]:
    """What gives the old index of each element of a reshaped array."""
    runs = [] if any(extent == 0 for extent in old) else matching_runs(old, new)

    def locate(at: Index) -> Index:
        index: dict[int, Any] = {}
        for before, after in runs:
            flat = flat_index(picked(at, after), picked(new, after))
            index.update(zip(before, unravel_index(flat, picked(old, before)), strict=True))
        return tuple(index.get(axis, 0) for axis in range(len(old)))

    return locate


def are_adjacent(places: Sequence[int]) -> bool:
    """Of the numbers and arrays in an index. If so, the arrays' axes take their place, and otherwise they go first."""
    return places[-1] - places[0] < len(places)
