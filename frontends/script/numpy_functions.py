"""NumPy's functions and methods of whole tensors, written in the language. `k.interpret` runs these too.

An operand such as `a * b` reaches them unevaluated, so `cell` reads it without a tensor in between. It stays so
while it is in a parameter, as after `a = np.asarray(a)`, and is computed when it is given another name.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from hybrid.frontends.script.intrinsics import allocate, grid, inf, ninf
from hybrid.frontends.script.promotion import Scalar, join
from hybrid.frontends.script.scalar_rules import convert
from hybrid.ir.dtypes import DType


class Unsupported(ValueError):
    """A form of call that a kernel lacks. `k.interpret` leaves it to NumPy."""


# The translator knows these by identity.
def require(condition: Any, problem: str, remedy: str) -> None:
    """Refuses the call unless something holds that is known while compiling."""
    if not condition:
        raise Unsupported(problem)


def split_axes(rank: int, axis: Any) -> tuple[tuple[int, ...], ...]:
    """The axes that a reduction keeps, those that it folds, and where each axis is among the two in a row."""
    folded = tuple(sorted(normalize_axis_tuple(range(rank) if axis is None else axis, rank)))
    kept = tuple(number for number in range(rank) if number not in folded)
    return kept, folded, tuple(map((kept + folded).index, range(rank)))


def room(tensor: Any) -> Any:
    """A bound on the shape that does not depend on data, as that of `x[:i]` does."""
    return tensor.shape


def zeros_within(shape: Any, room: Any, dtype: Any) -> Any:
    return allocate(shape, dtype)


def cell(tensor: Any, at: Any) -> Any:
    return tensor[at]


def copy(a: Any, dtype: Any = None) -> Any:
    kind = DType.of(np.asarray(a).dtype if dtype is None else dtype)
    return np.array(convert(a, kind)) if isinstance(a, np.ndarray) else convert(a, kind)


def where(condition: Any, x: Any, y: Any, /) -> Any:
    dtype = join(*(Scalar.of(each.dtype.type(0) if hasattr(each, "dtype") else each).type for each in (x, y))).dtype
    return np.where(condition, convert(x, dtype), convert(y, dtype))[()]


_PRIMITIVES = require, split_axes, room, zeros_within, cell, copy, where


def _zeros(shape: Any, dtype: Any = "float64") -> Any:
    return allocate(shape, dtype)


def _ones(shape: Any, dtype: Any = "float64") -> Any:
    return _full(shape, 1, dtype)


def _full(shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    tensor = allocate(shape, copy(fill_value).dtype if dtype is None else dtype)
    tensor[...] = fill_value
    return tensor


def _array(object: Any, dtype: Any = None) -> Any:
    made = copy(object, dtype)
    return made if made.ndim else _full((), made, dtype)


def _zeros_like(a: Any, dtype: Any = None) -> Any:
    a = np.asarray(a)
    return zeros_within(a.shape, room(a), a.dtype if dtype is None else dtype)


def _ones_like(a: Any, dtype: Any = None) -> Any:
    return _full_like(a, 1, dtype)


def _full_like(a: Any, fill_value: Any, dtype: Any = None) -> Any:
    tensor = _zeros_like(a, dtype)
    tensor[...] = fill_value
    return tensor


def _fill(a: Any, value: Any) -> None:
    a[...] = value


def _clip(a: Any, min: Any = None, max: Any = None) -> Any:
    if min is None and max is None:
        return copy(a)
    raised = a if min is None else np.maximum(a, min)
    return raised if max is None else np.minimum(raised, max)


def _clip_function(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    return _clip(a, min if a_min is None else a_min, max if a_max is None else a_max)


def _picked(items: Any, positions: Any) -> Any:
    return tuple(items[position] for position in positions)


def _count(a: Any, axis: Any) -> Any:
    """The number of terms in each result of a reduction."""
    return math.prod(_picked(a.shape, split_axes(a.ndim, axis)[1]))


def _fold(combine: Any, start: Any, a: Any, axis: Any, keepdims: Any = False) -> Any:
    a = np.asarray(a)
    kept, folded, places = split_axes(a.ndim, axis)
    if not kept:
        total = start
        for at in grid(a.shape):
            total = combine(total, cell(a, at))
        return _full((1,) * a.ndim, total, start.dtype) if keepdims else total
    outer, inner, most = _picked(a.shape, kept), _picked(a.shape, folded), _picked(room(a), kept)
    ones, zeros = (1,) * len(folded), (0,) * len(folded)
    shape, most = (_picked(outer + ones, places), _picked(most + ones, places)) if keepdims else (outer, most)
    totals = zeros_within(shape, most, start.dtype)
    for at in grid(outer):
        total = start
        for term in grid(inner):
            total = combine(total, cell(a, _picked(at + term, places)))
        totals[_picked(at + zeros, places) if keepdims else at] = total
    return totals


def _widened(number: Any, dtype: Any) -> Any:
    """NumPy sums and multiplies integers in 64 bits, and 16-bit floats in 32."""
    if dtype.kind == "u":
        return np.uint64(number)
    return np.int64(number) if dtype.kind in ("b", "i") else np.result_type(dtype, np.float32).type(number)


def _narrowed(total: Any, dtype: Any) -> Any:
    """A result that was found in float32 for a 16-bit float, in the type that expressions of that float have."""
    if dtype.itemsize != 2 or dtype.kind in ("i", "u"):
        return total
    own = dtype.type(0).dtype
    return total if own == total.dtype else copy(total, own)


def _add(a: Any, b: Any) -> Any:
    return a + b


def _multiply(a: Any, b: Any) -> Any:
    return a * b


def _sum(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    a = np.asarray(a)
    return _narrowed(_fold(_add, _widened(0, a.dtype), a, axis, keepdims), a.dtype)


def _prod(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    a = np.asarray(a)
    return _narrowed(_fold(_multiply, _widened(1, a.dtype), a, axis, keepdims), a.dtype)


def _mean(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    a = np.asarray(a)
    zero = np.float64(0) if a.dtype.kind in ("b", "i", "u") else _widened(0, a.dtype)
    return _narrowed(_fold(_add, zero, a, axis, keepdims) / _count(a, axis), a.dtype)


def _var(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: Any = False) -> Any:
    a = np.asarray(a)
    deviations = a - _mean(a, axis, keepdims=True)
    return _sum(deviations**2, axis, keepdims=keepdims) / max(_count(a, axis) - ddof, 0)


def _std(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: Any = False) -> Any:
    return np.sqrt(_var(a, axis, ddof=ddof, keepdims=keepdims))


def _max(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    a = np.asarray(a)
    if _count(a, axis) == 0:
        raise ValueError("an empty tensor has no greatest value")
    return _fold(max, ninf(a.dtype), a, axis, keepdims)


def _min(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    a = np.asarray(a)
    if _count(a, axis) == 0:
        raise ValueError("an empty tensor has no least value")
    return _fold(min, inf(a.dtype), a, axis, keepdims)


def _any(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return _fold(max, np.False_, np.asarray(a) != 0, axis, keepdims)


def _all(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return _fold(min, np.True_, np.asarray(a) != 0, axis, keepdims)


def _first_position(a: Any, extreme: Any) -> Any:
    a = np.asarray(a)
    require(a.ndim == 1, "argmax and argmin take a vector", "Loop over the other axes.")
    values, length = a, a.size
    wanted, position = extreme(values), length
    for k in range(length):
        position = min(position, k if values[k] == wanted or values[k] != values[k] else length)
    return np.int64(position)


def _argmax(a: Any) -> Any:
    return _first_position(a, _max)


def _argmin(a: Any) -> Any:
    return _first_position(a, _min)


def _norm(x: Any, *, axis: Any = None, keepdims: Any = False) -> Any:
    squares = _sum((np.asarray(x) * 1.0) ** 2, axis, keepdims=keepdims)
    return where(squares == 0, 0, np.sqrt(squares))  # so that the gradient at zero is not NaN


def matmul(a: Any, b: Any) -> Any:
    a, b = np.asarray(a), np.asarray(b)
    require(0 < a.ndim < 3 and 0 < b.ndim < 3, "a product takes vectors and matrices", "Loop over the other axes.")
    if a.shape[-1] != b.shape[0]:
        raise ValueError("the shapes of a product's operands do not match")
    dtype = np.result_type(a.dtype, b.dtype)
    if a.ndim == b.ndim == 1:
        zero = dtype.type(0) if dtype.kind in ("b", "i", "u") else _widened(0, dtype)
        return _narrowed(_fold(_add, zero, a * b, None), dtype)
    left, right = a, b
    product = zeros_within(left.shape[:-1] + right.shape[1:], room(left)[:-1] + room(right)[1:], dtype)
    for at in grid(product.shape):
        for k in range(right.shape[0]):
            product[at] += left[(*at[: left.ndim - 1], k)] * right[(k, *at[left.ndim - 1 :])]
    return product


def _outer(a: Any, b: Any) -> Any:
    a, b = np.asarray(a), np.asarray(b)
    require(a.ndim == b.ndim == 1, "outer takes two vectors", "Broadcast them with `None` indices.")
    return a[:, None] * b


def _logaddexp(a: Any, b: Any, /) -> Any:
    """`max` and `abs` would give the wrong gradient where the operands are equal."""
    high, low = where(a > b, a, b) * 1.0, where(a > b, b, a) * 1.0
    return high + np.log1p(np.exp(where(np.isinf(high) & (high == low), 0, low - high)))


def _arange(*bounds: Any, dtype: Any = "int64") -> Any:
    counts = allocate(len(range(*bounds)), dtype)
    for k, count in enumerate(range(*bounds)):
        counts[k] = count
    return counts


METHODS: dict[str, Callable[..., Any]] = {
    "sum": _sum,
    "prod": _prod,
    "mean": _mean,
    "var": _var,
    "std": _std,
    "max": _max,
    "min": _min,
    "any": _any,
    "all": _all,
    "argmax": _argmax,
    "argmin": _argmin,
    "dot": matmul,
    "clip": _clip,
    "copy": copy,
    "astype": copy,
    "fill": _fill,
}
DEFINED_AS: dict[object, Callable[..., Any]] = {
    **{getattr(np, name): method for name, method in METHODS.items() if hasattr(np, name)},
    np.zeros: _zeros,
    np.empty: _zeros,
    np.ones: _ones,
    np.full: _full,
    np.arange: _arange,
    np.zeros_like: _zeros_like,
    np.empty_like: _zeros_like,
    np.ones_like: _ones_like,
    np.full_like: _full_like,
    np.amax: _max,
    np.amin: _min,
    np.linalg.norm: _norm,
    np.matmul: matmul,
    np.where: where,
    np.array: _array,
    np.clip: _clip_function,
    np.outer: _outer,
    np.logaddexp: _logaddexp,
}


def is_written_in_the_language(function: Any) -> bool:
    return getattr(function, "__module__", None) == __name__ and function not in _PRIMITIVES
