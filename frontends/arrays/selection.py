"""Functions that pick by a mask. How many they pick depends on data, but is never more than the mask has."""

import math
from typing import Any

import numpy as np

from hybrid.frontends.arrays import primitives
from hybrid.frontends.arrays.primitives import element, implements, require, room, zeros_within

_RUN = 32  # elements, which are skipped together if the mask has none of them


def _truths(a: Any) -> Any:
    a = np.asarray(a)
    return a if a.dtype.kind == "b" else a != 0


def _collect(mask: Any, count: Any, keep: Any) -> None:
    """Calls `keep(n, at)` for the nth index at which the mask holds.

    It may first be called with the same `n` for others, so that no branch need be predicted.
    """
    n = np.int64(0)
    for row in np.ndindex(mask.shape[:-1]):
        for start in range(0, mask.shape[-1], _RUN):
            stop, picked = min(start + _RUN, mask.shape[-1]), np.False_
            for k in range(start, stop):
                picked |= element(mask, (*row, k))
            if picked:
                for k in range(start, stop):
                    if 0 <= n < count:
                        keep(n, (*row, k))
                    n += element(mask, (*row, k))


def _positions(a: Any) -> Any:
    """One row for each axis."""
    mask = _truths(a)
    require(mask.ndim, "an array of rank 0 has no positions", "Use `np.atleast_1d`.")
    count = mask.sum()
    found = zeros_within((mask.ndim, count), (mask.ndim, math.prod(room(mask))), "int64")

    def keep(n: Any, at: Any) -> None:
        found[:, n] = at

    _collect(mask, count, keep)
    return found


@implements(np.nonzero, method="nonzero")
def nonzero(a: Any) -> Any:
    return tuple(_positions(a))


@implements(np.flatnonzero)
def _flatnonzero(a: Any) -> Any:
    return _positions(np.ravel(a))[0]


@implements(np.argwhere)
def _argwhere(a: Any) -> Any:
    return _positions(a).T


@implements(np.where)
def _where(condition: Any, x: Any = None, y: Any = None, /) -> Any:
    return nonzero(condition) if x is None and y is None else primitives.where(condition, x, y)


def compressed(a: Any, mask: Any) -> Any:
    """`a[mask]`, for a mask of its leading axes."""
    if a.ndim > mask.ndim:
        return a[nonzero(mask)].copy()
    truths = mask  # the name computes it once
    count = truths.sum()
    kept = zeros_within((count,), (math.prod(room(truths)),), a.dtype)

    def keep(n: Any, at: Any) -> None:
        kept[n] = element(a, at)

    _collect(truths, count, keep)
    return kept


@implements(np.extract)
def _extract(condition: Any, arr: Any) -> Any:
    return np.ravel(arr)[_flatnonzero(condition)]


@implements(np.compress)
def _compress(condition: Any, a: Any, axis: Any = None) -> Any:
    return np.take(a, nonzero(condition)[0], axis)
