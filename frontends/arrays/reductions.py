"""Functions that combine the elements along some axes: sums, moments, extremes and their positions, and products.

A strict kernel adds floats as NumPy does: by pairs along the innermost folded axes, and in turn outside them.
"""

import math
from typing import Any

import numpy as np

from hybrid.frontends.arrays import axes, primitives
from hybrid.frontends.arrays.axes import Axes, Index, broadcast_shape, picked, reduction, sorted_axes, unravel_index
from hybrid.frontends.arrays.complex_numbers import is_complex, root_of_squares, squared_modulus
from hybrid.frontends.arrays.primitives import compile_time, element, implements, is_strict, rearranged, require, room
from hybrid.frontends.arrays.ufuncs import cast
from hybrid.frontends.element_types import element_type
from hybrid.ir.dtypes import BOOL, FLOAT32, DType

_LONGEST_RUN = 128  # the terms that NumPy adds without halving them


def reduce_blocks(function: Any, a: Any, folded: Any, keepdims: Any, dtype: Any, *settings: Any) -> Any:
    """Gives `function(block, *settings)` for each block of elements along the `folded` axes."""
    kept, order = reduction(folded, a.ndim), reduction(folded, a.ndim, keepdims)
    if not order:
        return cast(function(rearranged(a, folded), *settings), dtype)
    result = primitives.zeros_within(picked(a.shape, order), picked(room(a), order), dtype)
    places = rearranged(result, kept) if keepdims else result
    for at in np.ndindex(places.shape):
        places[at] = function(element(rearranged(a, kept + folded), at), *settings)
    return result


def fold(block: Any, combine: Any, start: Any) -> Any:
    if primitives.source_of(block) is not None:
        return _fold_where(primitives.source_of(block), combine, start)
    total = start
    for at in np.ndindex(block.shape):
        total = combine(total, element(block, at))
    return total


def _fold_where(source: Any, combine: Any, start: Any) -> Any:
    (whole, mask), total = source, start
    for at in np.ndindex(mask.shape):
        if element(mask, at):
            total = combine(total, element(whole, at))
    return total


def count(a: Any, axis: Any) -> Any:
    """The number of terms in each result of a reduction."""
    if primitives.source_of(a) is not None and len(sorted_axes(axis, a.ndim)):
        return int(np.sum(primitives.source_of(a)[1]))
    return math.prod(picked(a.shape, sorted_axes(axis, a.ndim)))


@compile_time
def number_for_sums(value: int, dtype: Any) -> Any:
    """A number of the dtype, except that 16-bit floats are summed and multiplied in 32 bits."""
    kind = element_type(dtype)
    return (FLOAT32 if kind.is_half else kind).convert(value)


def total_type(a: Any, dtype: Any) -> Any:
    """NumPy sums and multiplies integers in 64 bits. A 16-bit float has the type that its expressions have."""
    if dtype is not None:
        return np.dtype(dtype)
    return np.dtype(
        "uint64" if a.dtype.kind == "u" else "int64" if a.dtype.kind in ("b", "i") else a.dtype.type(0).dtype
    )


def _total(a: Any, axis: Any, keepdims: Any, dtype: Any, divisor: Any = None) -> Any:
    zero, folded, in_turn = number_for_sums(0, dtype), sorted_axes(axis, a.ndim), None
    if is_strict() and zero.dtype.kind == "f":
        folded, in_turn = summation_order(primitives.memory_order(a), folded, a.shape)
    return reduce_blocks(_add_up, a, folded, keepdims, dtype, zero, in_turn, divisor)


def _add_up(block: Any, zero: Any, in_turn: Any, divisor: Any) -> Any:
    total = fold(block, np.add, zero) if in_turn is None else pairwise_sum(block, zero, in_turn)
    return total if divisor is None else total / divisor


def _terms(a: Any, dtype: Any) -> Any:
    return np.asarray(a if dtype is None else cast(np.asarray(a), dtype))


@implements(np.sum, method="sum")
def _sum(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False) -> Any:
    a = _terms(a, dtype)
    return _total(a, axis, keepdims, total_type(a, dtype))


@implements(np.prod, method="prod")
def _prod(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False) -> Any:
    a = _terms(a, dtype)
    kind = total_type(a, dtype)
    return reduce_blocks(fold, a, sorted_axes(axis, a.ndim), keepdims, kind, np.multiply, number_for_sums(1, kind))


@implements(np.mean, method="mean")
def _mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False) -> Any:
    a = _terms(a, dtype)
    kind = total_type(a, "float64" if dtype is None and a.dtype.kind in ("b", "i", "u") else dtype)
    return _total(a, axis, keepdims, kind, count(a, axis))


@implements(np.var, method="var")
def _var(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: Any = False) -> Any:
    values = np.asarray(a)
    squares = _sum(squared_modulus(values - _mean(values, axis, keepdims=True)), axis, keepdims=keepdims)
    variance = squares / max(count(values, axis) - ddof, 0)
    return variance  # noqa: RET504 (the name computes it once, however it is then broadcast)


@implements(np.std, method="std")
def _std(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: Any = False) -> Any:
    return root_of_squares(_var(a, axis, ddof=ddof, keepdims=keepdims))


@implements(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
    x = np.asarray(x) * 1.0
    if _is_euclidean(ord, len(sorted_axes(axis, x.ndim))):
        return root_of_squares(_sum(squared_modulus(x), axis, keepdims=keepdims))
    if len(sorted_axes(axis, x.ndim)) != 1 or not _is_one_of(ord, 1, math.inf):
        primitives.unsupported("this order of norm is not supported", "Write it with `sum` or `max`.")
    return (_sum if _is_one_of(ord, 1) else _max)(abs(x), axis, keepdims=keepdims)


@compile_time
def _is_euclidean(ord: Any, rank: int) -> bool:
    return ord is None or (ord, rank) in ((2, 1), ("fro", 2))


@compile_time
def _is_one_of(ord: Any, *orders: Any) -> bool:
    return ord in orders


@compile_time
def worst_value(better: Any, dtype: Any) -> Any:
    """The value that no other is worse than."""
    if np.dtype(dtype).kind == "c":
        primitives.unsupported("complex numbers have no order in a kernel", "Compare `abs(z)` or `z.real`.")
    kind = DType.of(dtype)
    return kind.convert(math.inf if better is np.minimum else False if kind is BOOL else -math.inf)


def require_terms(a: Any, axis: Any) -> None:
    problem = "an empty tensor has no least or greatest value"
    require(count(a, axis), problem, "Reduce over at least one element.", if_reached=True)


def _extreme(better: Any, a: Any, axis: Any, keepdims: Any) -> Any:
    require_terms(a, axis)
    return reduce_blocks(fold, a, sorted_axes(axis, a.ndim), keepdims, a.dtype, better, worst_value(better, a.dtype))


@implements(np.max, np.amax, method="max")
def _max(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return _extreme(np.maximum, np.asarray(a), axis, keepdims)


@implements(np.min, np.amin, method="min")
def _min(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return _extreme(np.minimum, np.asarray(a), axis, keepdims)


@implements(np.any, method="any")
def _any(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    a = _terms(a, bool)
    return reduce_blocks(fold, a, sorted_axes(axis, a.ndim), keepdims, bool, np.bitwise_or, np.False_)


@implements(np.all, method="all")
def _all(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    a = _terms(a, bool)
    return reduce_blocks(fold, a, sorted_axes(axis, a.ndim), keepdims, bool, np.bitwise_and, np.True_)


def position_of_extreme(a: Any, better: Any, axis: Any, keepdims: Any, dtype: Any) -> Any:
    values = np.asarray(a)
    folded = sorted_axes(None if axis is None else axes.normalized_axis(axis, values.ndim), values.ndim)
    require_terms(values, folded)
    fits = np.dtype(dtype).kind in ("i", "u") and count(values, folded) - 1 <= np.iinfo(dtype).max
    require(fits, "{} cannot hold the positions", "Use int32 or int64.", dtype)
    return reduce_blocks(_first_position, values, folded, keepdims, dtype, better)


def _first_position(block: Any, better: Any) -> Any:
    """Two plain reductions, so that both run in SIMD lanes. As in NumPy the first wins, and NaN beats all."""
    best, first = fold(block, better, worst_value(better, block.dtype)), block.size
    for at in np.ndindex(block.shape):
        value = element(block, at)
        first = min(first, axes.flat_index(at, block.shape) if (value == best) | (value != value) else block.size)
    return np.int64(first)


@implements(np.argmax, method="argmax")
def _argmax(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return position_of_extreme(a, np.maximum, axis, keepdims, "int64")


@implements(np.argmin, method="argmin")
def _argmin(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return position_of_extreme(a, np.minimum, axis, keepdims, "int64")


@compile_time
def summation_order(in_memory: Axes, folded: Axes, shape: Index) -> tuple[Axes, int]:
    """The folded axes as they lie in memory, and how many of them lie outside a kept one."""
    order, in_turn = list[int](), 0
    for axis in in_memory:
        if axis in folded:
            order.append(axis)
        elif shape[axis] != 1:
            in_turn = len(order)
    return tuple(order), in_turn


def pairwise_sum(block: Any, zero: Any, in_turn: Any) -> Any:
    total = zero
    for at in np.ndindex(block.shape[:in_turn]):
        total = total + _by_pairs(element(block, at), zero)
    return total


def _by_pairs(terms: Any, zero: Any) -> Any:
    """NumPy halves a run until it is short. This visits the leaves of that tree in order."""
    count = terms.size
    if not terms.ndim:
        return zero + terms
    if count <= _LONGEST_RUN:
        return _run_sum(terms, zero, 0, count)
    depth, longest = 0, count
    while longest > _LONGEST_RUN:
        depth, longest = depth + 1, longest - longest // 16 * 8
    sums = np.zeros(math.prod(room(terms)) // 32 + 2, zero.dtype)
    for leaf in range(len(sums)):
        start, length = 0, count if leaf >> depth == 0 else 0
        for level in range(depth):
            half = length // 16 * 8 if length > _LONGEST_RUN else length
            start, length = (start + half, length - half) if leaf >> (depth - 1 - level) & 1 else (start, half)
        sums[leaf] = _run_sum(terms, zero, start, length)
    for level in range(depth):
        for pair in range(1 << (depth - 1 - level)):
            sums[2 * pair << level] += sums[(2 * pair + 1) << level]
    return sums[0]


def _run_sum(terms: Any, zero: Any, start: Any, length: Any) -> Any:
    """In eight interleaved parts, and then the few terms that are left."""
    parts, whole = np.zeros(8, zero.dtype), length // 8
    for group in range(whole):
        for lane in range(8):
            parts[lane] += element(terms, unravel_index(start + 8 * group + lane, terms.shape))
    total = ((parts[0] + parts[1]) + (parts[2] + parts[3])) + ((parts[4] + parts[5]) + (parts[6] + parts[7]))
    for number in range(start + 8 * whole, start + length):
        total = total + element(terms, unravel_index(number, terms.shape))
    return total


_LONGEST_CHAIN = 512  # the terms that a BLAS adds one after another


@implements(np.matmul)
def matmul(a: Any, b: Any) -> Any:
    """The last two axes are a matrix, and any before them broadcast."""
    left, right = np.asarray(a), np.asarray(b)
    fits = left.ndim and right.ndim and left.shape[-1] == right.shape[-2:][0]
    remedy = "The first must have as many columns as the second has rows."
    require(fits, "cannot multiply the shapes {} and {}", remedy, left.shape, right.shape)
    batch, remedy = broadcast_shape(left.shape[:-2], right.shape[:-2]), "Each extent must be the same or 1."
    fits = batch == broadcast_shape(right.shape[:-2], left.shape[:-2])
    require(fits, "cannot broadcast the batch axes of {} and {}", remedy, left.shape, right.shape)
    dtype = np.result_type(left, right)
    if left.ndim == right.ndim == 1:
        return np.sum(left * right, dtype=None if dtype.kind not in ("b", "i", "u") else dtype)
    if (is_complex(left) or is_complex(right)) and not _is_short(room(left)[-1]):
        return _complex_product(left, right, dtype)
    # A vector has no rows on the left and no columns on the right, so its nest has no such loop.
    rows, columns = left.shape[-2:-1], right.shape[-2:][1:]
    most = broadcast_shape(room(left)[:-2], room(right)[:-2]) + room(left)[-2:-1] + room(right)[-2:][1:]
    product = primitives.zeros_within(batch + rows + columns, most, dtype)
    for n in np.ndindex(batch):
        in_left, in_right = axes.broadcast_index(left.shape[:-2], n), axes.broadcast_index(right.shape[:-2], n)
        for i in np.ndindex(rows):
            for j in np.ndindex(columns):
                if is_strict() and dtype.kind == "f" and left.shape[-1] > _LONGEST_CHAIN:
                    total = np.sum(left[(*in_left, *i, ...)] * right[(*in_right, ..., *j)])
                else:
                    total = number_for_sums(0, dtype)
                    for k in range(left.shape[-1]):
                        total += left[(*in_left, *i, k)] * right[(*in_right, k, *j)]
                product[n + i + j] = total
    return product


@compile_time
def _is_short(terms: axes.Integer) -> bool:
    """Whether a complex product's sums cost less than the memory that its four real ones would go through."""
    return isinstance(terms, int) and terms <= 8


def _complex_product(left: Any, right: Any, dtype: Any) -> Any:
    """From real ones, which get register tiles. As in NumPy, a real operand's zeros meet the other's infinities."""
    a, b = left.real, right.real
    real = matmul(a, b) - matmul(left.imag, right.imag)
    imag = matmul(a, right.imag) + matmul(left.imag, b)
    product = np.zeros_like(real, dtype)
    product.real[...], product.imag[...] = real, imag
    return product


def transposed_matmul(a: Any, b: Any, transpose_a: Any, transpose_b: Any) -> Any:
    """MindSpore's form. A vector is its own transpose."""
    return matmul(a.mT if transpose_a and a.ndim > 1 else a, b.mT if transpose_b and b.ndim > 1 else b)


@implements(np.dot, method="dot")
def _dot(a: Any, b: Any) -> Any:
    left, right = np.asarray(a), np.asarray(b)
    if not (left.ndim and right.ndim):
        return left * right
    if right.ndim > 2 and left.ndim > 1:
        primitives.unsupported(
            "`dot` of a matrix and a stack of them is not supported", "Use `@`, which pairs the stacks up."
        )
    return matmul(left, right)


@implements(np.outer)
def _outer(a: Any, b: Any) -> Any:
    return np.ravel(a)[:, None] * np.ravel(b)
