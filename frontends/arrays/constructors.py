"""Functions that make arrays of one value, and of evenly spaced ones."""

import math
from typing import Any

import numpy as np

from hybrid.frontends.arrays import primitives
from hybrid.frontends.arrays.conversions import is_column_major
from hybrid.frontends.arrays.primitives import astype, implements, require, room, zeros_within
from hybrid.frontends.arrays.ufuncs import cast


@implements(np.ndarray)
def _ndarray(shape: Any, dtype: Any = "float64", *, order: Any = "C") -> Any:
    return np.zeros(shape, dtype, order)


@implements(np.ones)
def _ones(shape: Any, dtype: Any = None, order: Any = "C") -> Any:
    return _full(shape, 1, "float64" if dtype is None else dtype, order)


@implements(np.full)
def _full(shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C") -> Any:
    result = np.zeros(shape, astype(fill_value, None).dtype if dtype is None else dtype, order)
    result[...] = fill_value
    return result


@implements(np.zeros_like, np.empty_like)
def _zeros_like(a: Any, dtype: Any = None, order: Any = "K", *, shape: Any = None) -> Any:
    a = np.asarray(a)
    kind = a.dtype if dtype is None else dtype
    if shape is None and not is_column_major(order):
        return zeros_within(a.shape, room(a), kind)
    return np.zeros(a.shape if shape is None else shape, kind, "F" if is_column_major(order) else "C")


@implements(np.ones_like)
def _ones_like(a: Any, dtype: Any = None, order: Any = "K", *, shape: Any = None) -> Any:
    return _full_like(a, 1, dtype, order, shape=shape)


@implements(np.full_like)
def _full_like(a: Any, fill_value: Any, dtype: Any = None, order: Any = "K", *, shape: Any = None) -> Any:
    result = _zeros_like(a, dtype, order, shape=shape)
    result[...] = fill_value
    return result


@implements(np.arange)
def _arange(start: Any = 0, stop: Any = None, step: Any = None, dtype: Any = None) -> Any:
    first, last = (0, start) if stop is None else (start, stop)
    stride = 1 if step is None else step
    common = np.result_type(np.int64, first, last, stride)
    kind = common if dtype is None else np.dtype(dtype)
    if common.kind == "f":
        distance = last - first
        return _progression(max(math.ceil(distance / stride), int(distance * stride > 0)), first, stride, kind)
    if kind.kind not in ("i", "u"):
        return _progression(len(range(first, last, stride)), first, stride, kind)
    counts = np.zeros(len(range(first, last, stride)), kind)
    for k, count in enumerate(range(first, last, stride)):
        counts[k] = kind.type(np.int64(count))
    return counts


def _progression(length: Any, start: Any, step: Any, dtype: Any) -> Any:
    """As in NumPy, the first two terms are rounded to the dtype, and their difference gives the others."""
    terms, first, second = np.zeros(length, dtype), dtype.type(start), dtype.type(start + step)
    for k in range(len(terms)):
        terms[k] = first if k == 0 else second if k == 1 else first + dtype.type(np.int64(k)) * (second - first)
    return terms


@implements(np.linspace)
def _linspace(
    start: Any, stop: Any, num: Any = 50, endpoint: Any = True, retstep: Any = False, dtype: Any = None, axis: Any = 0
) -> Any:
    kind, gaps = np.result_type(start, stop, 1.0), num - 1 if endpoint else num
    first, last = astype(start, kind), astype(stop, kind)
    distance = last - first
    step = distance / max(gaps, 1)
    samples = np.zeros((num, *np.shape(step)), kind)
    if np.any(step == 0):  # it may have underflowed
        for k in range(num):
            samples[k] = kind.type(k) / max(gaps, 1) * distance + first
    else:
        for k in range(num):
            samples[k] = kind.type(k) * step + first
    if endpoint and num > 1:
        samples[-1] = last
    if dtype is not None:
        samples = astype(np.floor(samples) if np.dtype(dtype).kind in ("i", "u") else samples, dtype)
    samples = np.moveaxis(samples, 0, axis)
    return (samples, step if gaps > 0 else math.nan) if retstep else samples


@implements(np.logspace)
def _logspace(
    start: Any, stop: Any, num: Any = 50, endpoint: Any = True, base: Any = 10.0, dtype: Any = None, axis: Any = 0
) -> Any:
    if np.ndim(base):
        primitives.unsupported("`logspace` takes one base here", "Use `np.power` of `np.linspace`.")
    return astype(np.power(base, _linspace(start, stop, num, endpoint, axis=axis)), dtype)


@implements(np.geomspace)
def _geomspace(start: Any, stop: Any, num: Any = 50, endpoint: Any = True, dtype: Any = None, axis: Any = 0) -> Any:
    kind = np.result_type(np.asarray(start), np.asarray(stop), 1.0)
    sign = np.sign(astype(start, kind))
    first, last = cast(np.asarray(start), kind) / sign, cast(np.asarray(stop), kind) / sign
    problem = "a geometric sequence cannot start or end at zero"
    require(np.all(sign != 0) & np.all(last != 0), problem, "Use `np.linspace`.", if_reached=True)
    samples = _logspace(np.log10(first), np.log10(last), num, endpoint, 10.0, kind)
    if num > 0:
        samples[0] = first
    if endpoint and num > 1:
        samples[-1] = last
    return astype(np.moveaxis(samples * sign, 0, axis), kind if dtype is None else dtype)
