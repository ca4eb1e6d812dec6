"""NumPy's functions and methods of whole tensors, written in the language. `k.interpret` runs these too.

An operand such as `a * b` reaches them unevaluated, so `cell` reads it without a tensor in between. It stays so
while it is in a parameter, as after `a = np.asarray(a)`, and is computed when it is given another name.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from hybrid.frontends.script.intrinsics import allocate, const_range, grid, inf, ninf
from hybrid.frontends.script.promotion import Scalar, common_type
from hybrid.frontends.script.scalar_rules import convert
from hybrid.ir.dtypes import DType

_PAIRWISE_BLOCK, _PRODUCT_BLOCK = 128, 512  # the terms that NumPy, and a BLAS, add one after another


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
    dtype = common_type(
        *(Scalar.of(each.dtype.type(0) if hasattr(each, "dtype") else each).type for each in (x, y))
    ).dtype
    return np.where(condition, convert(x, dtype), convert(y, dtype))[()]


def within_range(bound: Any, extreme: str, tensor: Any) -> Any:
    """A bound for `clip`, which lets a Python int lie beyond what it clips."""
    dtype = DType.of(np.asarray(tensor).dtype)
    if not (type(bound) is int and dtype.is_integer):
        return bound
    return min(bound, dtype.limits[1]) if extreme == "min" else max(bound, dtype.limits[0])


def is_strict() -> bool:
    return True


def is_one(extent: Any) -> bool:
    """Whether that is known while compiling."""
    return bool(extent == 1)


def layout(tensor: Any) -> tuple[int, ...]:
    """Its axes as they lie in memory, the outermost first."""
    return tuple(sorted(range(tensor.ndim), key=lambda axis: -abs(tensor.strides[axis])))


_PRIMITIVES = require, split_axes, room, zeros_within, cell, copy, where, within_range, is_strict, is_one, layout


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
    # At a bound the gradient goes to `a`, as in PyTorch. `maximum` and `minimum` would give it to a constant.
    raised = a if min is None else where(a == min, a, np.maximum(a, within_range(min, "max", a)))
    return raised if max is None else where(raised == max, raised, np.minimum(raised, within_range(max, "min", a)))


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


def _total(zero: Any, a: Any, axis: Any, keepdims: Any = False) -> Any:
    """A strict kernel adds floats as NumPy does: by pairs along the innermost folded axes, and in turn outside."""
    kept, folded, places = split_axes(a.ndim, axis)
    if not is_strict() or zero.dtype.kind != "f":
        return _fold(_add, zero, a, axis, keepdims)
    in_turn, by_pairs = _split_at_innermost(layout(a), folded, a.shape)
    arranged = _inverse(kept + in_turn + by_pairs)
    outer, most = _picked(a.shape, kept), _picked(room(a), kept)
    ones, zeros = (1,) * len(folded), (0,) * len(folded)
    shape, most = (_picked(outer + ones, places), _picked(most + ones, places)) if keepdims else (outer, most)
    totals = zeros_within(shape, most, zero.dtype)
    for at in grid(outer):
        total = zero
        for row in grid(_picked(a.shape, in_turn)):
            total = total + _pairwise(zero, a, at + row, by_pairs, arranged)
        totals[_picked(at + zeros, places) if keepdims else at] = total
    return totals if kept or keepdims else totals[()]


def _split_at_innermost(order: Any, folded: Any, shape: Any) -> Any:
    """The folded axes that lie outside a kept one in memory, and those that lie inside them all."""
    in_turn: Any = ()
    by_pairs: Any = ()
    for axis in order:
        if axis in folded:
            by_pairs = (*by_pairs, axis)
        elif not is_one(shape[axis]):
            in_turn, by_pairs = in_turn + by_pairs, ()
    return in_turn, by_pairs


def _inverse(order: Any) -> Any:
    return tuple(sum(at * (axis == wanted) for at, axis in enumerate(order)) for wanted in const_range(len(order)))


def _term(a: Any, at: Any, axes: Any, arranged: Any, number: Any) -> Any:
    """The cell that has this number among those along some axes, with `at` for the others."""
    along: Any = ()
    rest = number
    for axis in axes[:0:-1]:
        along, rest = (rest % a.shape[axis], *along), rest // a.shape[axis]
    return cell(a, _picked((*at, rest, *along) if axes else at, arranged))


def _pairwise(zero: Any, a: Any, at: Any, axes: Any, arranged: Any) -> Any:
    """NumPy halves a run until it has at most 128 terms. This visits the leaves of that tree in order."""
    count = math.prod(_picked(a.shape, axes))
    if not axes:
        return zero + _term(a, at, axes, arranged, 0)
    if count <= _PAIRWISE_BLOCK:
        return _block_sum(zero, a, at, axes, arranged, 0, count)
    depth, longest = 0, count
    while longest > _PAIRWISE_BLOCK:
        depth, longest = depth + 1, longest - longest // 16 * 8
    sums = allocate(math.prod(_picked(room(a), axes)) // 32 + 2, zero.dtype)
    for leaf in range(len(sums)):
        start, length = 0, count if leaf >> depth == 0 else 0
        for level in range(depth):
            half = length // 16 * 8 if length > _PAIRWISE_BLOCK else length
            start, length = (start + half, length - half) if leaf >> (depth - 1 - level) & 1 else (start, half)
        sums[leaf] = _block_sum(zero, a, at, axes, arranged, start, length)
    for level in range(depth):
        for pair in range(1 << (depth - 1 - level)):
            sums[2 * pair << level] += sums[(2 * pair + 1) << level]
    return sums[0]


def _block_sum(zero: Any, a: Any, at: Any, axes: Any, arranged: Any, start: Any, length: Any) -> Any:
    """In eight interleaved parts, and then the few terms that are left."""
    parts, whole = allocate(8, zero.dtype), length // 8
    for group in range(whole):
        for lane in range(8):
            parts[lane] += _term(a, at, axes, arranged, start + 8 * group + lane)
    total = ((parts[0] + parts[1]) + (parts[2] + parts[3])) + ((parts[4] + parts[5]) + (parts[6] + parts[7]))
    for number in range(start + 8 * whole, start + length):
        total = total + _term(a, at, axes, arranged, number)
    return total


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
    return _narrowed(_total(_widened(0, a.dtype), a, axis, keepdims), a.dtype)


def _prod(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    a = np.asarray(a)
    return _narrowed(_fold(_multiply, _widened(1, a.dtype), a, axis, keepdims), a.dtype)


def _mean(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    a = np.asarray(a)
    zero = np.float64(0) if a.dtype.kind in ("b", "i", "u") else _widened(0, a.dtype)
    return _narrowed(_total(zero, a, axis, keepdims) / _count(a, axis), a.dtype)


def _var(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: Any = False) -> Any:
    a = np.asarray(a)
    deviations = a - _mean(a, axis, keepdims=True)
    return _sum(deviations**2, axis, keepdims=keepdims) / max(_count(a, axis) - ddof, 0)


def _std(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: Any = False) -> Any:
    return _root(_var(a, axis, ddof=ddof, keepdims=keepdims))


def _root(squares: Any) -> Any:
    """Of a sum of squares. Its gradient at zero is 0, where that of `sqrt` would be NaN."""
    return where(squares == 0, 0, np.sqrt(squares))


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
    return _root(_sum((np.asarray(x) * 1.0) ** 2, axis, keepdims=keepdims))


def matmul(a: Any, b: Any) -> Any:
    a, b = np.asarray(a), np.asarray(b)
    require(0 < a.ndim < 3 and 0 < b.ndim < 3, "a product takes vectors and matrices", "Loop over the other axes.")
    if a.shape[-1] != b.shape[0]:
        raise ValueError("the shapes of a product's operands do not match")
    dtype = np.result_type(a.dtype, b.dtype)
    if a.ndim == b.ndim == 1:
        zero = dtype.type(0) if dtype.kind in ("b", "i", "u") else _widened(0, dtype)
        return _narrowed(_total(zero, a * b, None), dtype)
    left, right = a, b
    product = zeros_within(left.shape[:-1] + right.shape[1:], room(left)[:-1] + room(right)[1:], dtype)
    for at in grid(product.shape):
        if is_strict() and dtype.kind == "f" and right.shape[0] > _PRODUCT_BLOCK:
            product[at] = _sum(left[(*at[: left.ndim - 1], ...)] * right[(..., *at[left.ndim - 1 :])])
            continue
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
