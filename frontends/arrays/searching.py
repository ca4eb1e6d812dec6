"""Finding values among sorted ones, and what is built on that: bins, counts, interpolation and membership."""

import math
from typing import Any

import numpy as np

from hybrid.frontends.arrays import primitives
from hybrid.frontends.arrays.axes import flat_index
from hybrid.frontends.arrays.complex_numbers import is_complex
from hybrid.frontends.arrays.primitives import element, empty_within, implements, require, room, zeros_within
from hybrid.frontends.arrays.reductions import fold, reduce_blocks
from hybrid.frontends.arrays.settings import is_inexact, known, require_one_of
from hybrid.frontends.arrays.ufuncs import cast

_BLOCK = 512
_FEW_SEARCHES = 8
_SHORT_COUNT = 2**14  # a run whose count fits in 16 bits, which fill more SIMD lanes than 64
_FEW = 32  # with up to this many candidates, comparing with each is faster than a search


def each_element(function: Any, a: Any, dtype: Any, *settings: Any) -> Any:
    """`function(value, *settings)` for each element. Unlike those of `elementwise`, the settings may be arrays."""
    return reduce_blocks(function, a, (), False, dtype, *settings)


def _is_before(other: Any, value: Any, side: Any) -> Any:
    """Whether a value goes after this element of a sorted vector. It is false for NaN."""
    if is_complex(other) or is_complex(value):
        primitives.unsupported("complex numbers have no order in a kernel", "Search for `abs(z)` or `z.real`.")
    a, b = cast(other, np.result_type(other, value)), cast(value, np.result_type(other, value))
    return a < b if side == "left" else a <= b


def _probe(ordered: Any, place: Any) -> Any:
    return ordered[min(max(place, 0), len(ordered) - 1)]  # the limits spare it a check


def _bisect(ordered: Any, value: Any, side: Any) -> Any:
    place, span = np.int64(0), np.int64(len(ordered))
    while span > 0:
        half, span = (span + 1) >> 1, span >> 1
        other = _probe(ordered, place + half - 1)
        place += half * (_is_before(other, value, side) if value == value else side == "right" or other == other)
    return place


def _places(ordered: Any, values: Any, side: Any) -> Any:
    """`searchsorted`, in row-major order.

    The searches of a block take each step together, so none waits for memory or a branch. They cover only the span
    between the block's least and greatest values, which is short if the values are in order.
    """
    values = np.ravel(values)
    places = zeros_within(values.shape, room(values), "int64")
    if room(values)[0] <= _FEW_SEARCHES:
        for k in range(len(values)):
            places[k] = _bisect(ordered, values[k], side)
        return places
    for block in range((len(values) + _BLOCK - 1) // _BLOCK):
        start, stop = block * _BLOCK, min(block * _BLOCK + _BLOCK, len(values))
        least = greatest = values[start]
        for k in range(start, stop):
            least, greatest = np.minimum(least, values[k]), np.maximum(greatest, values[k])
        first = _bisect(ordered, least, side) if least == least else np.int64(0)
        last = _bisect(ordered, greatest, side)
        for k in range(start, stop):
            places[k] = first if values[k] == values[k] else last
        span = last - first
        while span > 0:
            half, span = (span + 1) >> 1, span >> 1
            for k in range(start, stop):
                places[k] += half * _is_before(_probe(ordered, places[k] + half - 1), values[k], side)
    return places


def _each_placed(function: Any, ordered: Any, values: Any, side: Any, dtype: Any, *settings: Any) -> Any:
    """`function(value, place, *settings)` for each value, and its place in a sorted vector."""
    if not values.ndim:
        return cast(function(values[()], _bisect(ordered, values[()], side), *settings), dtype)
    places, result = _places(ordered, values, side), zeros_within(values.shape, room(values), dtype)
    for at in np.ndindex(values.shape):
        result[at] = function(values[at], places[flat_index(at, values.shape)], *settings)
    return result


def _place(value: Any, place: Any) -> Any:
    return place


@implements(np.searchsorted, method="searchsorted")
def _searchsorted(a: Any, v: Any, side: Any = "left", sorter: Any = None) -> Any:
    require_one_of("side", side, "left", "right")
    ordered = np.asarray(a)
    require(ordered.ndim == 1, "only a vector can be searched", "Search each row in a loop.")
    if sorter is not None:
        order = np.asarray(sorter)
        require(order.shape == ordered.shape, "the sorter has the wrong shape", "Give what `argsort` gives.")
        if np.any((order < 0) | (order >= len(ordered))):
            raise ValueError("the sorter has an index that is out of range")
        ordered = np.take(ordered, order)
    values = np.asarray(v)
    return _places(ordered, values, side) if values.ndim == 1 else _each_placed(_place, ordered, values, side, "int64")


@implements(np.digitize)
def _digitize(x: Any, bins: Any, right: Any = False) -> Any:
    edges = np.asarray(bins)
    require(edges.ndim == 1, "the bins must be a vector", "Give their edges.")
    falls = np.any(edges[1:] < edges[:-1])
    if falls and np.any(edges[1:] > edges[:-1]):
        raise ValueError("the bins must rise or fall throughout")
    places = _searchsorted(np.where(falls, edges[::-1], edges), x, "left" if known(right) else "right")
    return np.where(falls, len(edges) - places, places)


@implements(np.bincount)
def _bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Any:
    bins = np.asarray(x)
    require(bins.ndim == 1, "`bincount` takes a vector", "Flatten it with `ravel`.")
    if is_inexact(bins.dtype):
        primitives.unsupported("`bincount` takes integers", "Convert them with `astype`.")
    lowest, highest = np.int64(0), np.int64(-1)
    for value in bins:
        lowest, highest = min(lowest, np.int64(value)), max(highest, np.int64(value))
    if lowest < 0 or minlength < 0:
        raise ValueError("`bincount` takes no negative number")
    counts = np.zeros(max(int(highest) + 1, minlength), "int64" if weights is None or room(bins) == (0,) else "float64")
    if weights is not None:
        weights = np.asarray(weights)
        require(weights.shape == bins.shape, "the weights have the wrong shape", "Give one for each element.")
    for k in range(len(bins)):
        counts[_natural(bins[k])] += 1 if weights is None else np.float64(element(weights, (k,)))
    return counts


def _natural(index: Any) -> Any:
    """One that is known not to be negative. An index that cannot count from the end is checked by one comparison."""
    return np.int64(index) & (2**63 - 1)


@implements(np.histogram)
def _histogram(a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    a = np.asarray(a)
    values = cast(a, "uint8") if a.dtype.kind == "b" else a
    if isinstance(bins, str):
        primitives.unsupported("`histogram` cannot choose its bins here", "Give their count or their edges.")
    is_even = not np.ndim(bins)
    edges = _even_edges(values, bins, range) if is_even else _given_edges(np.asarray(bins))
    if weights is not None:
        weights = np.asarray(weights)
        require(weights.shape == values.shape, "the weights have the wrong shape", "Give one for each element.")
    counts = _count_in_bins(values, edges, is_even, weights)
    if known(density):
        return counts / cast(edges[1:] - edges[:-1], "float64") / np.sum(counts), edges
    return counts, edges


def _given_edges(edges: Any) -> Any:
    require(edges.ndim == 1, "the bins must be a number or a vector", "Give their count or their edges.")
    if np.any(edges[1:] < edges[:-1]):
        raise ValueError("the edges of the bins must rise")
    return edges


def _even_edges(values: Any, count: Any, limits: Any) -> Any:
    require(count > 0, "there must be at least one bin", "Give a count from 1 up.")
    if limits is not None:
        low, high = limits
    elif values.size:
        low, high = np.min(values), np.max(values)
    else:
        low, high = values.dtype.type(0), values.dtype.type(1)
    if not (low <= high and np.isfinite(low) and np.isfinite(high)):
        raise ValueError("the range of the bins must be finite and in order")
    margin, common = 0.5 if low == high else 0.0, np.result_type(low, high, values)
    edges = np.linspace(low - margin, high + margin, count + 1, dtype=common if is_inexact(common) else "float64")
    if np.any(edges[1:] <= edges[:-1]):
        raise ValueError("there are too many bins for the range")
    return edges


def _count_in_bins(values: Any, edges: Any, is_even: Any, weights: Any) -> Any:
    """A bin holds its lower edge, and the last one its upper edge too. One more takes whatever is outside them."""
    values, weights, count = np.ravel(values), None if weights is None else np.ravel(weights), len(edges) - 1
    require(count < 2**31 - 1, "there are too many bins", "Use fewer than 2**31.")
    dtype = np.dtype("int64") if weights is None else weights.dtype
    totals = zeros_within(edges.shape, room(edges), np.result_type(dtype, "float64") if is_inexact(dtype) else dtype)
    low, high, places = edges[0], edges[-1], None if is_even else _places(edges, values, "right")
    scale = count / (np.float64(high) - low)
    # By how many bins rounding may have moved an edge, or an estimate.
    doubt = (
        8 * (np.finfo(edges.dtype).eps * np.float64(max(abs(low), abs(high))) + np.finfo(edges.dtype).tiny) * scale
        if is_even
        else 0
    )
    for block in range((len(values) + _BLOCK - 1) // _BLOCK):
        start, stop = block * _BLOCK, min(block * _BLOCK + _BLOCK, min(len(values), room(values)[0]))
        bins = empty_within((_BLOCK,), (_BLOCK,), "uint32")
        for k in range(start, stop):
            value = element(values, (k,))
            found = (
                _estimate((np.float64(value) - low) * scale, count, doubt)
                if is_even
                else min(element(places, (k,)), count) - 1
            )
            bins[k - start] = np.uint32(np.where((low <= value) & (value <= high) & (count > 0), found, count))
        for k in range(start, stop):
            place = np.int64(bins[k - start])
            if is_even and place > count:
                place = _even_bin(element(values, (k,)), edges)
            totals[_natural(place)] += 1 if weights is None else element(weights, (k,))
    return totals[:count].astype(dtype)


def _estimate(position: Any, count: Any, doubt: Any) -> Any:
    """The bin, or more than `count` if the position is too near an edge to tell."""
    whole = np.floor(position)
    is_sure = (position - whole > doubt) & (position - whole < 1 - doubt)
    return np.int32(np.where(is_sure, whole, count + 1))


def _even_bin(value: Any, edges: Any) -> Any:
    last, share = len(edges) - 2, (np.float64(value) - edges[0]) / (np.float64(edges[-1]) - edges[0])
    place = np.minimum(np.int64(share * (last + 1)), last)
    return min(place + np.int64(value >= edges[place + 1]) - np.int64(value < edges[place]), last)


@implements(np.interp)
def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    knots, heights = np.asarray(xp), np.asarray(fp)
    fits = knots.ndim == 1 and knots.shape == heights.shape
    require(fits, "`xp` and `fp` have the shapes {} and {}", "Give vectors of one length.", knots.shape, heights.shape)
    points, dtype = np.asarray(x), np.result_type(heights, "float64")
    require(
        len(knots) or not points.size, "there is nothing to interpolate", "Give at least one point.", if_reached=True
    )
    return _each_placed(
        _interpolated, cast(knots, "float64"), points, "right", dtype, knots, heights, left, right, dtype
    )


def _interpolated(value: Any, place: Any, knots: Any, heights: Any, left: Any, right: Any, dtype: Any) -> Any:
    x, last = np.float64(value), len(knots) - 1
    below = max(place - 1, 0)
    above = min(below + 1, last)
    x0, x1 = np.float64(knots[below]), np.float64(knots[above])
    y0, y1 = cast(heights[below], dtype), cast(heights[above], dtype)
    if x != x and last:
        return cast(x, dtype)
    if x < x0:
        return y0 if left is None else cast(left, dtype)
    if x > x1:
        return y1 if right is None else cast(right, dtype)
    if below == last or x == x0:
        return y0
    slope = (y1 - y0) / (x1 - x0)
    y = slope * (x - x0) + y0
    if y != y:  # an infinite height or knot can still give a number from the other end
        y = slope * (x - x1) + y1
    return y0 if y != y and y0 == y1 else y


@implements(np.isin)
def _isin(element: Any, test_elements: Any, assume_unique: Any = False, invert: Any = False) -> Any:
    values, candidates = np.asarray(element), np.ravel(test_elements)
    if room(candidates)[0] <= _FEW:
        return np.asarray(each_element(_is_among, values, "bool", candidates, invert))
    found, is_done = np.zeros_like(values, "bool"), False
    if not is_inexact(np.result_type(values, candidates, "int64")):
        is_done = _look_up_in_table(found, values, candidates, invert)
    if not is_done:
        ordered = np.sort(candidates)
        found[...] = _each_placed(_is_found, ordered, values, "left", "bool", ordered, invert)
    return found


def _look_up_in_table(found: Any, values: Any, candidates: Any, invert: Any) -> Any:
    """For integers. Gives False if the candidates lie too far apart for a table."""
    most, low, high = 4 * (math.prod(room(values)) + room(candidates)[0]), np.int64(2**63 - 1), np.int64(-(2**63))
    for candidate in candidates:
        low, high = min(low, np.int64(candidate)), max(high, np.int64(candidate))
    span = np.uint64(high - low)  # a difference that wraps is right as an unsigned number
    if span >= most:
        return False
    table = zeros_within((int(span) + 2,), (most + 1,), "bool")
    for candidate in candidates:
        table[np.int64(candidate) - low] = True
    for at in np.ndindex(values.shape):
        found[at] = table[min(np.uint64(np.int64(values[at]) - low), span + 1)] != bool(invert)
    return True


def _is_among(value: Any, candidates: Any, invert: Any) -> Any:
    return fold(candidates == value, np.bitwise_or, np.False_) != bool(invert)


def _is_found(value: Any, place: Any, ordered: Any, invert: Any) -> Any:
    return (len(ordered) > 0 and _probe(ordered, place) == value) != bool(invert)


@implements(np.count_nonzero)
def _count_nonzero(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    a = np.asarray(a)
    if axis is not None or known(keepdims) or not a.ndim or room(a)[-1] < _BLOCK:
        return np.sum(cast(a, bool), axis, keepdims=keepdims)
    total = np.int64(0)
    for at in np.ndindex(a.shape[:-1]):
        for run in range((a.shape[-1] + _SHORT_COUNT - 1) // _SHORT_COUNT):
            count = np.uint16(0)
            for k in range(run * _SHORT_COUNT, min(run * _SHORT_COUNT + _SHORT_COUNT, a.shape[-1])):
                count += element(a, (*at, k)) != 0
            total += count
    return total
