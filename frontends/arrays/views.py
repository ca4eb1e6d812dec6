"""Functions whose results share their operands' memory."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hybrid.errors import ShapeError
from hybrid.frontends.arrays import axes, primitives
from hybrid.frontends.arrays.axes import Axes, Index, as_tuple, normalized_axes, normalized_axis, permutation, picked
from hybrid.frontends.arrays.conversions import as_array, runs_by_columns
from hybrid.frontends.arrays.primitives import F, compile_time, implements, rearranged, require

VIEWS: set[Callable[..., Any]] = set()


def view(definition: F) -> F:
    """Marks a function that may give a view. On Tensors it runs as plain Python, so it must not call `np.asarray`."""
    VIEWS.add(definition)
    return definition


@implements(np.transpose)
def _transpose(a: Any, axes: Any = None) -> Any:
    a = as_array(a)
    return rearranged(a, permutation(axes, a.ndim))


@implements(method="transpose")
def _transpose_method(a: Any, *axes: Any) -> Any:
    return _transpose(a, None if not axes else axes[0] if len(axes) == 1 else axes)


@implements(np.swapaxes, method="swapaxes")
def _swapaxes(a: Any, axis1: Any, axis2: Any) -> Any:
    a = as_array(a)
    return rearranged(a, axes.exchange(axis1, axis2, a.ndim))


@implements(np.moveaxis)
def _moveaxis(a: Any, source: Any, destination: Any) -> Any:
    a = as_array(a)
    return rearranged(a, axes.movement(source, destination, a.ndim))


@implements(np.expand_dims)
def _expand_dims(a: Any, axis: Any) -> Any:
    a = as_array(a)
    return rearranged(a, axes.expansion(axis, a.ndim))


@implements(np.squeeze, method="squeeze")
def _squeeze(a: Any, axis: Any = None) -> Any:
    a = as_array(a)
    kept = axes.squeezing(axis, a.shape)
    require(axis is not None or 1 not in picked(a.shape, kept), "the rank depends on data", "Name the axes to drop.")
    return rearranged(a, kept)


@implements(np.reshape)
def _reshape(a: Any, shape: Any, order: Any = "C") -> Any:
    if runs_by_columns(order):
        return primitives.reshape(as_array(a).T, as_tuple(shape)[::-1]).T
    return primitives.reshape(a, shape)


@implements(method="reshape")
def _reshape_method(a: Any, *shape: Any, order: Any = "C") -> Any:
    return _reshape(a, shape[0] if len(shape) == 1 else shape, order)


@implements(np.ravel, method="ravel")
def _ravel(a: Any, order: Any = "C") -> Any:
    return primitives.ravel(as_array(a).T if runs_by_columns(order) else a)


def sliced(a: Any, axis: Any, start: Any, stop: Any, step: Any = 1) -> Any:
    """`a[start:stop:step]` along an axis, which is counted from the start."""
    if axis == a.ndim - 1:
        return a[..., start:stop:step]
    if axis == 0:
        return a[start:stop:step]
    return np.swapaxes(np.swapaxes(a, 0, axis)[start:stop:step], 0, axis)


@implements(np.flip)
@view
def _flip(m: Any, axis: Any = None) -> Any:
    m = as_array(m)
    for each in normalized_axes(axis, m.ndim):
        if not axes.is_surely(m.shape[each], 1):
            m = sliced(m, each, None, None, -1)
    return m if m.ndim else m[()]


@implements(np.flipud)
@view
def _flipud(m: Any) -> Any:
    return _flip(m, 0)


@implements(np.fliplr)
@view
def _fliplr(m: Any) -> Any:
    return _flip(m, 1)


@implements(np.rot90)
@view
def _rot90(m: Any, k: Any = 1, axes: Any = (0, 1)) -> Any:
    m = as_array(m)
    flipped, order = _rotation(k, axes, m.ndim)
    return np.transpose(_flip(m, flipped), order)


@compile_time
def _rotation(turns: int, plane: Any, rank: int) -> tuple[Axes, Axes]:
    """The axes to flip, and the transposition after that."""
    if len(plane := normalized_axes(plane, rank)) != 2:
        raise ShapeError(f"a rotation is given the axes {plane}", remedy="Give two.")
    order = axes.exchange(plane[0], plane[1], rank) if turns % 2 else tuple(range(rank))
    return ((), plane[1:], plane, plane[:1])[turns % 4], order


def _at_least(arrays: Any, *orders: Any) -> Any:
    """`orders` has the new axes for each rank that is too low."""
    given = tuple(as_array(each) for each in arrays)
    found = tuple(rearranged(each, orders[each.ndim]) if each.ndim < len(orders) else each for each in given)
    return found[0] if len(found) == 1 else found


@implements(np.atleast_1d)
@view
def _atleast_1d(*arys: Any) -> Any:
    return _at_least(arys, (None,))


@implements(np.atleast_2d)
@view
def _atleast_2d(*arys: Any) -> Any:
    return _at_least(arys, (None, None), (None, 0))


@implements(np.atleast_3d)
@view
def _atleast_3d(*arys: Any) -> Any:
    return _at_least(arys, (None, None, None), (None, 0, None), (0, 1, None))


def common_shape(*shapes: Any) -> Any:
    """What they broadcast to."""
    common: Index = ()
    for shape in shapes:
        fits = axes.broadcast_shape(common, shape) == axes.broadcast_shape(shape, common)
        require(fits, "cannot broadcast the shapes {} and {}", "Each extent must be the same or 1.", common, shape)
        common = axes.broadcast_shape(common, shape)
    return common


@implements(np.broadcast_shapes)
def _broadcast_shapes(*args: Any) -> Any:
    return common_shape(*[as_tuple(shape) for shape in args])


@implements(np.broadcast_arrays)
@view
def broadcast_arrays(*args: Any) -> Any:
    arrays = tuple(as_array(each) for each in args)
    shape = common_shape(*[each.shape for each in arrays])
    return tuple(each if _is_same(each.shape, shape) else np.broadcast_to(each, shape) for each in arrays)


@compile_time
def _is_same(first: Index, second: Index) -> bool:
    return first == second


@implements(np.array_split)
@view
def _array_split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> Any:
    ary = as_array(ary)
    along = normalized_axis(axis, ary.ndim)
    if np.ndim(indices_or_sections):
        cuts = tuple(indices_or_sections)
    else:
        counts = _counts_of_parts(indices_or_sections)
        least, longer = divmod(ary.shape[along], len(counts) + 1)
        cuts = tuple(count * least + min(count, longer) for count in counts)
    return [sliced(ary, along, start, stop) for start, stop in zip((None, *cuts), (*cuts, None), strict=True)]


@compile_time
def _counts_of_parts(sections: int) -> tuple[int, ...]:
    """For each cut, how many parts lie before it."""
    if sections < 1:
        raise ShapeError(f"cannot split an array into {sections} parts", remedy="Ask for one or more.")
    return tuple(range(1, int(sections)))


@implements(np.split)
@view
def _split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> Any:
    ary = as_array(ary)
    parts, length = _array_split(ary, indices_or_sections, axis), ary.shape[normalized_axis(axis, ary.ndim)]
    is_even = np.ndim(indices_or_sections) > 0 or length % len(parts) == 0
    require(is_even, "cannot split {} elements into {} equal parts", "Use `np.array_split`.", length, len(parts))
    return parts


@implements(np.hsplit)
@view
def _hsplit(ary: Any, indices_or_sections: Any) -> Any:
    return _split(ary, indices_or_sections, 1 if np.ndim(ary) > 1 else 0)


@implements(np.vsplit)
@view
def _vsplit(ary: Any, indices_or_sections: Any) -> Any:
    require(np.ndim(ary) > 1, "`vsplit` needs two or more axes", "Use `np.split`.")
    return _split(ary, indices_or_sections, 0)


@implements(np.diagonal, method="diagonal")
def _diagonal(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Any:
    a = as_array(a)
    plane, corner = normalized_axes((axis1, axis2), a.ndim), (max(-offset, 0), max(offset, 0))
    length = max(min(a.shape[plane[0]] - corner[0], a.shape[plane[1]] - corner[1]), 0)
    shape = (*picked(a.shape, axes.reduction(plane, a.ndim)), length)
    return primitives.remapped(a, shape, _on_diagonal, plane, corner)


@compile_time
def _on_diagonal(at: Index, plane: Axes, corner: Index) -> Index:
    others = iter(at)
    return tuple(corner[plane.index(axis)] + at[-1] if axis in plane else next(others) for axis in range(len(at) + 1))


@implements(sliding_window_view)
def _sliding_window_view(x: Any, window_shape: Any, axis: Any = None) -> Any:
    x, window = as_array(x), as_tuple(window_shape)
    along, shape = axes_of_window(axis, x.ndim, len(window)), x.shape
    for each, width in zip(along, window, strict=True):
        require(
            0 <= width <= shape[each], "the window {} does not fit the shape {}", "Make it smaller.", window, x.shape
        )
        shape = axes.replaced(shape, each, shape[each] - width + 1)
    return primitives.remapped(x, shape + window, _in_window, along)


@compile_time
def axes_of_window(axis: Any, rank: int, count: int) -> Axes:
    """An axis may be named more than once."""
    along = tuple(normalized_axis(each, rank) for each in (range(rank) if axis is None else as_tuple(axis)))
    if len(along) != count:
        raise ShapeError(f"a window of rank {count} is to slide along {len(along)} axes", remedy="Name one for each.")
    return along


@compile_time
def _in_window(at: Index, along: Axes) -> Index:
    index = list(at[: len(at) - len(along)])
    for axis, offset in zip(along, at[len(index) :], strict=True):
        index[axis] += offset
    return tuple(index)
