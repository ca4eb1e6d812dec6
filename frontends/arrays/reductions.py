"""Functions that combine the elements along some axes: sums, moments, extremes and their positions."""

import math
from typing import Any

import numpy as np

from hybrid.frontends.arrays.axes import flat_index, normalized_axis, picked, reduction, sorted_axes
from hybrid.frontends.arrays.pairwise import pairwise_sum, summation_order
from hybrid.frontends.arrays.primitives import (
    compile_time,
    element,
    implements,
    is_strict,
    memory_order,
    rearranged,
    require,
    room,
    unsupported,
    zeros_within,
)
from hybrid.frontends.arrays.ufuncs import cast
from hybrid.ir.dtypes import BOOL, FLOAT32, DType


def _reduce(function: Any, a: Any, folded: Any, keepdims: Any, dtype: Any, *settings: Any) -> Any:
    """Gives `function(block, *settings)` for each block of elements along the `folded` axes."""
    kept, order = reduction(folded, a.ndim), reduction(folded, a.ndim, keepdims)
    if not order:
        return cast(function(rearranged(a, folded), *settings), dtype)
    result = zeros_within(picked(a.shape, order), picked(room(a), order), dtype)
    places = rearranged(result, kept) if keepdims else result
    for at in np.ndindex(places.shape):
        places[at] = function(element(rearranged(a, kept + folded), at), *settings)
    return result


def _fold(block: Any, combine: Any, start: Any) -> Any:
    total = start
    for at in np.ndindex(block.shape):
        total = combine(total, element(block, at))
    return total


def count(a: Any, axis: Any) -> Any:
    """The number of terms in each result of a reduction."""
    return math.prod(picked(a.shape, sorted_axes(axis, a.ndim)))


@compile_time
def number_for_sums(value: int, dtype: Any) -> Any:
    """A number of the dtype, except that 16-bit floats are summed and multiplied in 32 bits."""
    kind = DType.of(dtype)
    return (FLOAT32 if kind.is_half else kind).convert(value)


def _total_type(a: Any, dtype: Any) -> Any:
    """NumPy sums and multiplies integers in 64 bits. A 16-bit float has the type that its expressions have."""
    if dtype is not None:
        return np.dtype(dtype)
    return np.dtype(
        "uint64" if a.dtype.kind == "u" else "int64" if a.dtype.kind in ("b", "i") else a.dtype.type(0).dtype
    )


def _total(a: Any, axis: Any, keepdims: Any, dtype: Any, divisor: Any = None) -> Any:
    zero, folded, in_turn = number_for_sums(0, dtype), sorted_axes(axis, a.ndim), None
    if is_strict() and zero.dtype.kind == "f":
        folded, in_turn = summation_order(memory_order(a), folded, a.shape)
    return _reduce(_add_up, a, folded, keepdims, dtype, zero, in_turn, divisor)


def _add_up(block: Any, zero: Any, in_turn: Any, divisor: Any) -> Any:
    total = _fold(block, np.add, zero) if in_turn is None else pairwise_sum(block, zero, in_turn)
    return total if divisor is None else total / divisor


def _terms(a: Any, dtype: Any) -> Any:
    return np.asarray(a if dtype is None else cast(np.asarray(a), dtype))


@implements(np.sum, method="sum")
def _sum(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False) -> Any:
    a = _terms(a, dtype)
    return _total(a, axis, keepdims, _total_type(a, dtype))


@implements(np.prod, method="prod")
def _prod(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False) -> Any:
    a = _terms(a, dtype)
    kind = _total_type(a, dtype)
    return _reduce(_fold, a, sorted_axes(axis, a.ndim), keepdims, kind, np.multiply, number_for_sums(1, kind))


@implements(np.mean, method="mean")
def _mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False) -> Any:
    a = _terms(a, dtype)
    kind = _total_type(a, "float64" if dtype is None and a.dtype.kind in ("b", "i", "u") else dtype)
    return _total(a, axis, keepdims, kind, count(a, axis))


@implements(np.var, method="var")
def _var(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: Any = False) -> Any:
    values = np.asarray(a)
    squares = _sum((values - _mean(values, axis, keepdims=True)) ** 2, axis, keepdims=keepdims)
    variance = squares / max(count(values, axis) - ddof, 0)
    return variance  # noqa: RET504 (the name computes it once, however it is then broadcast)


@implements(np.std, method="std")
def _std(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: Any = False) -> Any:
    return _root(_var(a, axis, ddof=ddof, keepdims=keepdims))


@implements(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
    x = np.asarray(x) * 1.0
    if _is_euclidean(ord, len(sorted_axes(axis, x.ndim))):
        return _root(_sum(x**2, axis, keepdims=keepdims))
    if len(sorted_axes(axis, x.ndim)) != 1 or not _is_one_of(ord, 1, math.inf):
        unsupported("this order of norm is not supported", "Write it with `sum` or `max`.")
    return (_sum if _is_one_of(ord, 1) else _max)(abs(x), axis, keepdims=keepdims)


@compile_time
def _is_euclidean(ord: Any, rank: int) -> bool:
    return ord is None or (ord, rank) in ((2, 1), ("fro", 2))


@compile_time
def _is_one_of(ord: Any, *orders: Any) -> bool:
    return ord in orders


def _root(squares: Any) -> Any:
    """Of a sum of squares. Its gradient at zero is 0, where that of `sqrt` would be NaN."""
    root = np.where(squares == 0, 0, np.sqrt(squares))
    return root  # noqa: RET504


@compile_time
def _identity(better: Any, dtype: Any) -> Any:
    """The value that no other is worse than."""
    kind = DType.of(dtype)
    return kind.convert(math.inf if better is np.minimum else False if kind is BOOL else -math.inf)


def _require_terms(a: Any, axis: Any) -> None:
    problem = "an empty tensor has no least or greatest value"
    require(count(a, axis), problem, "Reduce over at least one element.", if_reached=True)


def _extreme(better: Any, a: Any, axis: Any, keepdims: Any) -> Any:
    _require_terms(a, axis)
    return _reduce(_fold, a, sorted_axes(axis, a.ndim), keepdims, a.dtype, better, _identity(better, a.dtype))


@implements(np.max, np.amax, method="max")
def _max(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return _extreme(np.maximum, np.asarray(a), axis, keepdims)


@implements(np.min, np.amin, method="min")
def _min(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return _extreme(np.minimum, np.asarray(a), axis, keepdims)


@implements(np.any, method="any")
def _any(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    a = _terms(a, bool)
    return _reduce(_fold, a, sorted_axes(axis, a.ndim), keepdims, bool, np.bitwise_or, np.False_)


@implements(np.all, method="all")
def _all(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    a = _terms(a, bool)
    return _reduce(_fold, a, sorted_axes(axis, a.ndim), keepdims, bool, np.bitwise_and, np.True_)


def position_of_extreme(a: Any, better: Any, axis: Any, keepdims: Any, dtype: Any) -> Any:
    values = np.asarray(a)
    folded = sorted_axes(None if axis is None else normalized_axis(axis, values.ndim), values.ndim)
    _require_terms(values, folded)
    fits = np.dtype(dtype).kind in ("i", "u") and count(values, folded) - 1 <= np.iinfo(dtype).max
    require(fits, "{} cannot hold the positions", "Use int32 or int64.", dtype)
    return _reduce(_first_position, values, folded, keepdims, dtype, better)


def _first_position(block: Any, better: Any) -> Any:
    """Two plain reductions, so that both run in SIMD lanes. As in NumPy the first wins, and NaN beats all."""
    best, first = _fold(block, better, _identity(better, block.dtype)), block.size
    for at in np.ndindex(block.shape):
        value = element(block, at)
        first = min(first, flat_index(at, block.shape) if (value == best) | (value != value) else block.size)
    return np.int64(first)


@implements(np.argmax, method="argmax")
def _argmax(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return position_of_extreme(a, np.maximum, axis, keepdims, "int64")


@implements(np.argmin, method="argmin")
def _argmin(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return position_of_extreme(a, np.minimum, axis, keepdims, "int64")


def _as_ufunc_method(ufunc: Any, function: Any) -> None:
    @implements(ufunc.reduce)
    def reduce(array: Any, axis: Any = 0, *, keepdims: Any = False) -> Any:
        return function(array, axis, keepdims=keepdims)


_UFUNCS = np.add, np.multiply, np.maximum, np.minimum, np.logical_or, np.logical_and
for _pair in zip(_UFUNCS, (_sum, _prod, _max, _min, _any, _all), strict=True):
    _as_ufunc_method(*_pair)
