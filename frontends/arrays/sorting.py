"""Sorting and partitioning along an axis, and the distinct values of an array. Every sort is stable, with NaN last."""

from typing import Any

import numpy as np

from hybrid.frontends.arrays import primitives
from hybrid.frontends.arrays.primitives import empty_within, implements, require, room, zeros_within
from hybrid.frontends.arrays.quicksort import count_numbers, order_of
from hybrid.frontends.arrays.settings import known, require_one_of


def _ordered(a: Any, axis: Any, kth: Any, gives_positions: Any) -> Any:
    values = np.ravel(a) if axis is None else np.asarray(a)
    along = 0 if axis is None else axis
    result = empty_within(values.shape, room(values), "int64" if gives_positions else values.dtype)
    rows, ordered = np.moveaxis(values, along, -1), np.moveaxis(result, along, -1)
    ranks = None if kth is None else _ranks(np.ravel(kth), rows)
    for at in np.ndindex(rows.shape[:-1]):
        order = order_of(rows[at], count_numbers(rows[at]), ranks)
        for k in range(len(order)):
            ordered[(*at, k)] = order[k] if gives_positions else rows[(*at, order[k])]
    return result


def _ranks(kth: Any, rows: Any) -> Any:
    if kth.dtype.kind not in ("i", "u"):
        primitives.unsupported("`kth` must be an integer", "Convert it with `int`.")
    ranks, length = kth.astype("int64"), rows.shape[-1]
    for k in range(len(ranks)):
        if rows.size and not -length <= ranks[k] < length:
            raise ValueError("`kth` is out of range")
        ranks[k] += length if ranks[k] < 0 else 0
    return ranks


def _check_kind(kind: Any) -> None:
    require_one_of("kind of sort", kind, None, "quicksort", "mergesort", "heapsort", "stable")


@implements(np.sort)
def _sort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    _check_kind(kind)
    return _ordered(a, axis, None, False)


@implements(np.argsort, method="argsort")
def _argsort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    _check_kind(kind)
    a = np.asarray(a)
    return _ordered(a if a.ndim else np.ravel(a), axis, None, True)


@implements(np.partition)
def _partition(a: Any, kth: Any, axis: Any = -1, kind: Any = "introselect") -> Any:
    require_one_of("kind of partition", kind, "introselect")
    return _ordered(a, axis, kth, False)


@implements(np.argpartition, method="argpartition")
def _argpartition(a: Any, kth: Any, axis: Any = -1, kind: Any = "introselect") -> Any:
    require_one_of("kind of partition", kind, "introselect")
    return _ordered(a, axis, kth, True)


@implements(method="sort")
def _sort_in_place(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> None:
    a[...] = _sort(a, axis, kind)


@implements(method="partition")
def _partition_in_place(a: Any, kth: Any, axis: Any = -1, kind: Any = "introselect") -> None:
    a[...] = _partition(a, kth, axis, kind)


@implements(np.lexsort)
def _lexsort(keys: Any, axis: Any = -1) -> Any:
    """A stable sort by each key in turn, so the last one counts most."""
    first = np.asarray(keys[0])
    result = zeros_within(first.shape, room(first), "int64")
    rows = np.moveaxis(result, axis, -1)
    rows[...] = np.arange(room(rows)[-1])[: rows.shape[-1]]
    for key in keys:
        values = np.asarray(key)
        require(values.shape == first.shape, "the keys differ in shape", "Give keys of one shape.")
        for at in np.ndindex(rows.shape[:-1]):
            rows[at] = np.take(rows[at], _argsort(np.take(np.moveaxis(values, axis, -1)[at], rows[at])))
    return result


@implements(np.unique)
def _unique(
    ar: Any,
    return_index: Any = False,
    return_inverse: Any = False,
    return_counts: Any = False,
    *,
    equal_nan: Any = True,
) -> Any:
    source = np.asarray(ar)
    values = np.ravel(source)
    order = order_of(values, count_numbers(values))
    ordered, is_first = values[order], empty_within(values.shape, room(values), "bool")
    is_first[:1] = True
    for k in range(1, len(values)):
        is_first[k] = (ordered[k] != ordered[k - 1]) & ((ordered[k - 1] == ordered[k - 1]) | (not equal_nan))
    starts = np.flatnonzero(is_first)
    extras = (order[starts].astype("int64"),) if known(return_index) else ()
    extras += (_shaped_like(_numbered(order, is_first), source),) if known(return_inverse) else ()
    extras += (_gaps(starts, len(values)),) if known(return_counts) else ()
    distinct = ordered[starts]
    return (distinct, *extras) if extras else distinct


def _numbered(order: Any, is_first: Any) -> Any:
    """The number of the run that each position was sorted into."""
    numbers, run = empty_within(is_first.shape, room(is_first), "int64"), np.int64(-1)
    for k in range(len(is_first)):
        numbers[order[k]] = run = run + is_first[k]
    return numbers


def _gaps(starts: Any, end: Any) -> Any:
    gaps = empty_within(starts.shape, room(starts), "int64")
    for k in range(len(starts)):
        gaps[k] = (starts[k + 1] if k + 1 < len(starts) else end) - starts[k]
    return gaps


def _shaped_like(flat: Any, a: Any) -> Any:
    return flat if a.ndim == 1 else np.copy(np.reshape(flat, a.shape))
