"""Running totals along an axis, and the differences and integrals of sampled values."""

from typing import Any

import numpy as np

from hybrid.frontends.arrays import primitives
from hybrid.frontends.arrays.axes import Index, movement, normalized_axes, normalized_axis
from hybrid.frontends.arrays.primitives import compile_time, element, implements, rearranged, require, room
from hybrid.frontends.arrays.reductions import total_type
from hybrid.frontends.arrays.settings import is_inexact, known, require_one_of, unrolled
from hybrid.frontends.arrays.ufuncs import cast, update
from hybrid.frontends.arrays.views import sliced


def scan(combine: Any, a: Any, axis: Any, dtype: Any) -> Any:
    along = normalized_axis(axis, a.ndim)
    before, length, after = a.shape[:along], a.shape[along], a.shape[along + 1 :]
    result = primitives.zeros_within(a.shape, room(a), dtype)
    if length:
        for i in np.ndindex(before):
            for j in np.ndindex(after):
                result[(*i, 0, *j)] = total = element(a, (*i, 0, *j))
                for k in range(1, length):
                    result[(*i, k, *j)] = total = combine(total, element(a, (*i, k, *j)))
    return result


def _running(combine: Any, a: Any, axis: Any, dtype: Any, out: Any) -> Any:
    kind = total_type(a, dtype)
    a = np.ravel(a) if (axis is None and a.ndim > 1) or not a.ndim else a
    result = scan(combine, cast(a, kind), 0 if axis is None else axis, kind)
    return result if out is None else update(out, result)


@implements(np.cumsum, method="cumsum")
def _cumsum(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
    return _running(np.add, np.asarray(a), axis, dtype, out)


@implements(np.cumprod, method="cumprod")
def _cumprod(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
    return _running(np.multiply, np.asarray(a), axis, dtype, out)


def without_nan(a: Any, filler: Any) -> Any:
    a = np.asarray(a)
    return np.asarray(np.where(a != a, filler, a)) if is_inexact(a.dtype) else a


@implements(np.nancumsum)
def _nancumsum(a: Any, axis: Any = None, dtype: Any = None) -> Any:
    return _cumsum(without_nan(a, 0), axis, dtype)


@implements(np.nancumprod)
def _nancumprod(a: Any, axis: Any = None, dtype: Any = None) -> Any:
    return _cumprod(without_nan(a, 1), axis, dtype)


def _heads(a: Any, axis: Any) -> Any:
    """All but the last along the axis."""
    return sliced(a, axis, None, -1)


def _tails(a: Any, axis: Any) -> Any:
    return sliced(a, axis, 1, None)


@implements(np.diff)
def _diff(a: Any, n: Any = 1, axis: Any = -1, prepend: Any = None, append: Any = None) -> Any:
    values = np.asarray(a)
    require(known(n) >= 0, "the order of a difference is {}", "Use 0 or more.", n)
    if known(n) == 0:
        return values
    along = normalized_axis(axis, values.ndim)
    if prepend is not None or append is not None:
        values = np.concatenate((*_border(prepend, values, along), values, *_border(append, values, along)), along)
    subtract = np.not_equal if values.dtype.kind == "b" else np.subtract
    for _ in unrolled(n - 1):
        values = subtract(_tails(values, along), _heads(values, along))
    return subtract(_tails(values, along), _heads(values, along))


def _border(given: Any, a: Any, axis: Any) -> Any:
    """No array, or one that can be joined to `a`."""
    if given is None:
        return ()
    border = np.asarray(given)
    return (border if border.ndim else np.broadcast_to(border, (*a.shape[:axis], 1, *a.shape[axis + 1 :])),)


@implements(np.ediff1d)
def _ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Any:
    values = np.ravel(ary)
    if to_begin is None and to_end is None:
        return values[1:] - values[:-1]
    return np.concatenate((*_end(to_begin, values.dtype), values[1:] - values[:-1], *_end(to_end, values.dtype)))


def _end(given: Any, dtype: Any) -> Any:
    if given is None:
        return ()
    primitives.require_same_kind(np.asarray(given).dtype, dtype)
    return (cast(np.ravel(given), dtype),)


@implements(np.gradient)
def _gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: Any = 1) -> Any:
    values = np.asarray(f)
    chosen = normalized_axes(axis, values.ndim)
    spacings = (1.0,) * len(chosen) if not varargs else varargs * len(chosen) if len(varargs) == 1 else varargs
    if len(spacings) != len(chosen):
        primitives.unsupported("`gradient` has the wrong number of spacings", "Give one, or one for each axis.")
    require_one_of("edge order", edge_order, 1, 2)
    slopes = tuple(_slopes(values, *pair, known(edge_order)) for pair in zip(chosen, spacings, strict=True))
    return slopes[0] if len(slopes) == 1 else slopes


def _slopes(values: Any, axis: Any, step: Any, edge_order: Any) -> Any:
    """Central differences, and one-sided ones at the two ends."""
    if np.ndim(step):
        primitives.unsupported("`gradient` takes only even spacing here", "Divide differences of slices yourself.")
    require(values.shape[axis] > edge_order, "there are too few samples for a gradient", "Give more than `edge_order`.")
    dtype = values.dtype if is_inexact(values.dtype) else np.dtype("float64")
    result = primitives.zeros_within(values.shape, room(values), dtype)
    order = movement(axis, 0, values.ndim)
    f, slopes = rearranged(values, order), rearranged(result, order)
    ahead, behind = _tails(_tails(values, axis), axis), _heads(_heads(values, axis), axis)
    _tails(_heads(result, axis), axis)[...] = (cast(ahead, dtype) - behind) / (2.0 * step)
    if edge_order == 1:
        slopes[0] = (cast(f[1], dtype) - f[0]) / step
        slopes[-1] = (cast(f[-1], dtype) - f[-2]) / step
    else:
        slopes[0] = -1.5 / step * cast(f[0], dtype) + 2.0 / step * f[1] + -0.5 / step * f[2]
        slopes[-1] = 0.5 / step * cast(f[-3], dtype) + -2.0 / step * f[-2] + 1.5 / step * f[-1]
    return result


@implements(np.trapezoid)
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1) -> Any:
    heights = np.asarray(y)
    along = normalized_axis(axis, heights.ndim)
    if x is not None:
        x = np.asarray(x)
        dx = rearranged(_diff(x), _lying_along(along, heights.ndim)) if x.ndim == 1 else _diff(x, 1, axis)
    return np.sum(dx * (_tails(heights, along) + _heads(heights, along)) / 2.0, axis)


@compile_time
def _lying_along(axis: int, rank: int) -> Index:
    return tuple(0 if each == axis else None for each in range(rank))
