"""Functions that make, pick and fill the diagonals and triangles of matrices."""

from typing import Any

import numpy as np

from hybrid.frontends.arrays import primitives
from hybrid.frontends.arrays.axes import Index, unravel_index
from hybrid.frontends.arrays.conversions import as_array
from hybrid.frontends.arrays.primitives import compile_time, element, implements, require
from hybrid.frontends.arrays.views import view

_TINY = 8


@implements(np.eye)
def _eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = "float64", order: Any = "C") -> Any:
    result = np.zeros((N, N if M is None else M), dtype, order)
    if _is_tiny(result.shape):  # one nest, which is fused into its reader and unrolled into constants
        for i, j in np.ndindex(result.shape):
            result[i, j] = j - i == k
    else:
        for i in range(max(-k, 0), min(len(result), result.shape[1] - k)):
            result[i, i + k] = 1
    return result


@compile_time
def _is_tiny(shape: Index) -> bool:
    return all(type(extent) is int and extent <= _TINY for extent in shape)


@implements(np.identity)
def _identity(n: Any, dtype: Any = None) -> Any:
    return _eye(n, n, 0, "float64" if dtype is None else dtype)


@implements(np.diag)
@view
def _diag(v: Any, k: Any = 0) -> Any:
    v = as_array(v)
    require(v.ndim in (1, 2), "`diag` takes a vector or a matrix, not the shape {}", "Use `np.diagonal`.", v.shape)
    return np.diagflat(v, k) if v.ndim == 1 else np.diagonal(v, k)


@implements(np.diagflat)
def _diagflat(v: Any, k: Any = 0) -> Any:
    v = np.ravel(v)
    result = np.zeros((len(v) + abs(k), len(v) + abs(k)), v.dtype)
    for i in range(len(v)):
        result[i + max(-k, 0), i + max(k, 0)] = v[i]
    return result


@implements(np.fill_diagonal)
def _fill_diagonal(a: Any, val: Any, wrap: Any = False) -> None:
    """The values are repeated if they are too few."""
    fits = a.ndim == 2 or (a.ndim > 2 and a.shape[1:] == a.shape[:-1])
    require(fits, "the shape {} has no main diagonal", "Give a matrix, or make the extents equal.", a.shape)
    if wrap:
        primitives.unsupported("`wrap` is not supported", "Fill each block of rows in a loop.")
    values = np.asarray(val, a.dtype)
    for i in range(min(a.shape) if values.size else 0):
        a[(i,) * a.ndim] = values[unravel_index(i % max(values.size, 1), values.shape)]


@implements(np.trace, method="trace")
def _trace(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None) -> Any:
    return np.sum(np.diagonal(a, offset, axis1, axis2), -1, dtype)


@implements(np.tri)
def _tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = "float64") -> Any:
    result = np.zeros((max(N, 0), max(N if M is None else M, 0)), dtype)
    for i, j in np.ndindex(result.shape):
        result[i, j] = j - i <= k
    return result


def _triangle(m: Any, k: Any, is_lower: Any) -> Any:
    require(m.ndim, "a number has no triangles", "Give a matrix.")
    m = np.broadcast_to(m, m.shape * 2) if m.ndim == 1 else m
    result = np.zeros_like(m)
    for at in np.ndindex(m.shape):
        is_kept = at[-1] - at[-2] <= k if is_lower else at[-1] - at[-2] >= k
        result[at] = element(m, at) if is_kept else m.dtype.type(0)
    return result


@implements(np.tril)
def _tril(m: Any, k: Any = 0) -> Any:
    return _triangle(np.asarray(m), k, True)


@implements(np.triu)
def _triu(m: Any, k: Any = 0) -> Any:
    return _triangle(np.asarray(m), k, False)


def _count(rows: Any, columns: Any, k: Any, is_lower: Any) -> Any:
    """Of the elements that a triangle has in the first rows: an unbounded triangle's, less the corners that are cut."""
    last = k if is_lower else k - 1
    sides = max(rows + last, 0), max(last, 0), max(rows + last - columns, 0), max(last - columns, 0)
    return _area(sides, (rows, columns), is_lower)


@compile_time
def _area(sides: Index, shape: Index, is_lower: bool) -> Any:
    """It has no checks for overflow, so it stays a formula of the sizes."""
    whole, top, right, both = (side * (side + 1) // 2 for side in sides)
    below = whole - top - right + both
    return below if is_lower else shape[0] * shape[1] - below


def _triangle_indices(n: Any, k: Any, m: Any, is_lower: Any) -> Any:
    height, width = max(n, 0), max(n if m is None else m, 0)
    k = min(max(k, -height), width)
    rows = np.zeros(_count(height, width, k, is_lower), np.int64)
    columns = np.zeros_like(rows)
    for i in range(height):
        first, last = (0, min(i + k + 1, width)) if is_lower else (max(i + k, 0), width)
        start, length = _count(i, width, k, is_lower), max(last - first, 0)
        rows[start : start + length] = i
        for j, _ in enumerate(columns[start : start + length]):
            columns[start : start + length][j] = first + j
    return rows, columns


@implements(np.tril_indices)
def _tril_indices(n: Any, k: Any = 0, m: Any = None) -> Any:
    return _triangle_indices(n, k, m, True)


@implements(np.triu_indices)
def _triu_indices(n: Any, k: Any = 0, m: Any = None) -> Any:
    return _triangle_indices(n, k, m, False)


@implements(np.tril_indices_from)
def _tril_indices_from(arr: Any, k: Any = 0) -> Any:
    rows, columns = arr.shape
    return _tril_indices(rows, k, columns)


@implements(np.triu_indices_from)
def _triu_indices_from(arr: Any, k: Any = 0) -> Any:
    rows, columns = arr.shape
    return _triu_indices(rows, k, columns)


@implements(np.diag_indices)
def _diag_indices(n: Any, ndim: Any = 2) -> Any:
    return (np.arange(n),) * ndim
