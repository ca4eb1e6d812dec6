"""Reductions that skip NaN, weighted means, medians and quantiles, and covariance."""

import math
from typing import Any

import numpy as np

from hybrid.frontends.arrays import primitives
from hybrid.frontends.arrays.axes import flat_index, normalized_axes, picked, reduction, sorted_axes
from hybrid.frontends.arrays.complex_numbers import conjugated, is_complex, root_of_squares, squared_modulus
from hybrid.frontends.arrays.primitives import (
    compile_time,
    element,
    elementwise,
    from_parts,
    implements,
    rearranged,
    require,
    room,
    zeros_within,
)
from hybrid.frontends.arrays.products import add_products
from hybrid.frontends.arrays.quicksort import count_numbers, order_of
from hybrid.frontends.arrays.reductions import (
    count,
    number_for_sums,
    reduce_blocks,
    require_terms,
    worst_value,
)
from hybrid.frontends.arrays.scans import without_nan
from hybrid.frontends.arrays.settings import is_inexact, known
from hybrid.frontends.arrays.ufuncs import cast


@implements(np.nansum)
def _nansum(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False) -> Any:
    return np.sum(without_nan(a, 0), axis, dtype, keepdims=keepdims)


@implements(np.nanprod)
def _nanprod(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False) -> Any:
    return np.prod(without_nan(a, 1), axis, dtype, keepdims=keepdims)


@implements(np.nanmean)
def _nanmean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False) -> Any:
    values = np.asarray(a)
    if not is_inexact(values.dtype):
        return np.mean(values, axis, dtype, keepdims=keepdims)
    total = _nansum(values, axis, dtype, keepdims=keepdims)
    mean = cast(total / np.sum(values == values, axis, keepdims=keepdims), total.dtype)
    return mean  # noqa: RET504 (the name computes it once, however it is then broadcast)


@implements(np.nanvar)
def _nanvar(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: Any = False) -> Any:
    values = np.asarray(a)
    if not is_inexact(values.dtype):
        return np.var(values, axis, ddof=ddof, keepdims=keepdims)
    mean = _nanmean(values, axis, keepdims=True)
    squares = np.sum(squared_modulus(np.where(values == values, values - mean, 0)), axis, keepdims=keepdims)
    freedom = np.sum(values == values, axis, keepdims=keepdims) - ddof
    variance = cast(np.where(freedom > 0, squares / freedom, math.nan), squares.dtype)
    return variance  # noqa: RET504


@implements(np.nanstd)
def _nanstd(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: Any = False) -> Any:
    return root_of_squares(_nanvar(a, axis, ddof=ddof, keepdims=keepdims))


def _extreme_number(better: Any, a: Any, axis: Any, keepdims: Any) -> Any:
    require_terms(a, axis)
    return reduce_blocks(_best_number, a, sorted_axes(axis, a.ndim), keepdims, a.dtype, better)


def _best_number(block: Any, better: Any) -> Any:
    worst = worst_value(better, block.dtype)
    best, has_number = worst, np.False_
    for at in np.ndindex(block.shape):
        value = element(block, at)
        best, has_number = better(best, value if value == value else worst), has_number | (value == value)
    return np.where(has_number, best, math.nan) if is_inexact(block.dtype) else best


@implements(np.nanmax)
def _nanmax(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return _extreme_number(np.maximum, np.asarray(a), axis, keepdims)


@implements(np.nanmin)
def _nanmin(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return _extreme_number(np.minimum, np.asarray(a), axis, keepdims)


def _with_numbers(a: Any, axis: Any) -> Any:
    if is_inexact(a.dtype) and not np.all(np.any(a == a, axis)):
        raise ValueError("a slice has nothing but NaN")
    return a


@implements(np.nanargmax)
def _nanargmax(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return np.argmax(without_nan(_with_numbers(np.asarray(a), axis), -math.inf), axis, keepdims=keepdims)


@implements(np.nanargmin)
def _nanargmin(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return np.argmin(without_nan(_with_numbers(np.asarray(a), axis), math.inf), axis, keepdims=keepdims)


@implements(np.ptp)
def _ptp(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    values = np.asarray(a)
    return np.subtract(np.max(values, axis, keepdims=keepdims), np.min(values, axis, keepdims=keepdims))


@implements(np.average)
def _average(a: Any, axis: Any = None, weights: Any = None, returned: Any = False, *, keepdims: Any = False) -> Any:
    a = np.asarray(a)
    if weights is None:
        mean = np.mean(a, axis, keepdims=keepdims)
        total = cast(count(a, axis), mean.dtype)
    else:
        weights = _aligned(np.asarray(weights), a, axis)
        dtype = np.result_type(a, weights) if is_inexact(a.dtype) else np.result_type(a, weights, "float64")
        total = np.sum(weights, axis, dtype, keepdims=keepdims)
        if np.any(total == 0):
            raise ZeroDivisionError("the weights add up to zero")
        mean = np.sum(cast(a, dtype) * weights, axis, keepdims=keepdims) / total
    if known(returned):
        return mean, np.full_like(mean, total) if mean.ndim else total
    return mean


def _aligned(weights: Any, a: Any, axis: Any) -> Any:
    """Weights have the array's shape, or else its extents along the axes."""
    problem, remedy = "the weights have the shape {}", "Give one for each element, or for each place along `axis`."
    chosen = normalized_axes(None if weights.ndim == a.ndim else axis, a.ndim)
    require(weights.shape == picked(a.shape, chosen), problem, remedy, weights.shape)
    return rearranged(weights, _placed(chosen, a.ndim))


@compile_time
def _placed(chosen: tuple[int, ...], rank: int) -> tuple[int | None, ...]:
    return tuple(chosen.index(axis) if axis in chosen else None for axis in range(rank))


def _gathered(block: Any) -> Any:
    keys = zeros_within((block.size,), (math.prod(room(block)),), block.dtype)
    for at in np.ndindex(block.shape):
        keys[flat_index(at, block.shape)] = element(block, at)
    return keys


def _middle(block: Any, dtype: Any, skips_nan: Any) -> Any:
    keys = _gathered(np.asarray(block))
    numbers = count_numbers(keys)
    if not numbers or (numbers < len(keys) and not skips_nan):
        return cast(math.nan, dtype)
    order = order_of(keys, numbers, np.array([(numbers - 1) // 2, numbers // 2]))
    low, high = cast(keys[order[(numbers - 1) // 2]], dtype), cast(keys[order[numbers // 2]], dtype)
    return low if numbers % 2 else (low + high) / 2


def _medians(a: Any, axis: Any, keepdims: Any, skips_nan: Any) -> Any:
    dtype = a.dtype if is_inexact(a.dtype) else np.dtype("float64")
    return reduce_blocks(_middle, a, sorted_axes(axis, a.ndim), keepdims, dtype, dtype, skips_nan)


@implements(np.median)
def _median(a: Any, axis: Any = None, *, overwrite_input: Any = False, keepdims: Any = False) -> Any:
    return _medians(np.asarray(a), axis, keepdims, False)


@implements(np.nanmedian)
def _nanmedian(a: Any, axis: Any = None, *, overwrite_input: Any = False, keepdims: Any = False) -> Any:
    return _medians(np.asarray(a), axis, keepdims, True)


@implements(np.quantile)
def _quantile(a: Any, q: Any, axis: Any = None, *, method: Any = "linear", keepdims: Any = False) -> Any:
    if method != "linear":
        primitives.unsupported("only linear quantiles are supported", "Index what `np.sort` gives.")
    a, shares = np.asarray(a), np.asarray(q)
    if not np.all((shares >= 0) & (shares <= 1)):
        raise ValueError("a quantile must be from 0 to 1, and a percentile from 0 to 100")
    # As in NumPy, a Python float adopts the array's dtype, and an integer picks an element.
    dtype = np.result_type(a, shares if shares.ndim else q) if is_inexact(shares.dtype) else a.dtype
    folded = sorted_axes(axis, a.ndim)
    kept, left = reduction(folded, a.ndim), reduction(folded, a.ndim, keepdims)
    result = zeros_within(shares.shape + picked(a.shape, left), room(shares) + picked(room(a), left), dtype)
    for at in np.ndindex(picked(a.shape, left)):
        block = element(rearranged(a, kept + folded), picked(at, kept) if known(keepdims) else at)
        _interpolate_ranks(result[(..., *at)], _gathered(np.asarray(block)), shares)
    return result if result.ndim else result[()]


def _interpolate_ranks(out: Any, keys: Any, shares: Any) -> None:
    numbers, last = count_numbers(keys), len(keys) - 1
    ranks = zeros_within((2 * shares.size,), (2 * math.prod(room(shares)),), "int64")
    for at in np.ndindex(shares.shape):
        k, below = flat_index(at, shares.shape), np.minimum(np.int64(last * shares[at]), last)
        ranks[2 * k], ranks[2 * k + 1] = below, min(below + 1, last)
    order = order_of(keys, numbers, ranks)
    for at in np.ndindex(shares.shape):
        k = flat_index(at, shares.shape)
        low, high = keys[order[ranks[2 * k]]], keys[order[ranks[2 * k + 1]]]
        if numbers <= last:
            out[at] = keys[order[last]]
        elif is_inexact(shares.dtype):
            part, gap = cast(last * shares[at] - ranks[2 * k], out.dtype), high - low
            out[at] = low + gap * part if part < 0.5 else high - gap * (1 - part)
        else:
            out[at] = low


@implements(np.percentile)
def _percentile(a: Any, q: Any, axis: Any = None, *, method: Any = "linear", keepdims: Any = False) -> Any:
    shares = (np.asarray(q) if np.ndim(q) else q) / 100
    return _quantile(a, shares, axis, method=method, keepdims=keepdims)


def _variables(a: Any, in_rows: Any) -> Any:
    """A matrix with a row for each variable."""
    require(a.ndim <= 2, "the observations have rank {}", "Give a vector or a matrix.", a.ndim)
    return np.ravel(a)[None] if a.ndim < 2 else a if known(in_rows) else a.T


def _covariance(m: Any, y: Any, rowvar: Any, ddof: Any, dtype: Any) -> Any:
    m = _variables(np.asarray(m), rowvar)
    if y is not None:
        y = np.asarray(y)
        m = np.concatenate((m, _variables(y, rowvar or (y.ndim == 2 and len(y) == 1))))
    m = cast(m, np.result_type(m, "float64") if dtype is None else dtype)
    centred = m - np.mean(m, 1, keepdims=True)
    (size, length), zero = centred.shape, number_for_sums(0, centred.dtype)
    matrix, scale = zeros_within((size, size), (room(centred)[0],) * 2, centred.dtype), 1 / float(max(length - ddof, 0))
    for i in range(size):
        for j in range(i + 1):
            matrix[i, j] = add_products(zero, centred[i], conjugated(centred[j]), 0, length) * scale
    for i in range(size):
        for j in range(i + 1, size):
            matrix[i, j] = conjugated(matrix[j, i])
    return matrix


@implements(np.cov)
def _cov(m: Any, y: Any = None, rowvar: Any = True, bias: Any = False, ddof: Any = None, *, dtype: Any = None) -> Any:
    matrix = _covariance(m, y, rowvar, (0 if bias else 1) if ddof is None else ddof, dtype)
    return np.squeeze(matrix)


@implements(np.corrcoef)
def _corrcoef(x: Any, y: Any = None, rowvar: Any = True, *, dtype: Any = None) -> Any:
    matrix = _covariance(x, y, rowvar, 1, dtype)
    if not np.squeeze(matrix).ndim:
        return matrix[0, 0] / matrix[0, 0]
    deviations = np.sqrt(np.diagonal(matrix).real)
    return elementwise(_within_unit, matrix / deviations[:, None] / deviations)


def _within_unit(r: Any) -> Any:
    return from_parts(np.clip(r.real, -1, 1), np.clip(r.imag, -1, 1)) if is_complex(r) else np.clip(r, -1, 1)
