"""Products of vectors and matrices."""

from typing import Any

import numpy as np

from hybrid.frontends.arrays.axes import broadcast_index, broadcast_shape
from hybrid.frontends.arrays.primitives import implements, is_strict, require, room, unsupported, zeros_within
from hybrid.frontends.arrays.reductions import number_for_sums

_LONGEST_RUN = 512  # the terms that a BLAS adds one after another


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
    # A vector has no rows on the left and no columns on the right, so its nest has no such loop.
    rows, columns = left.shape[-2:-1], right.shape[-2:][1:]
    most = broadcast_shape(room(left)[:-2], room(right)[:-2]) + room(left)[-2:-1] + room(right)[-2:][1:]
    product = zeros_within(batch + rows + columns, most, dtype)
    for n in np.ndindex(batch):
        in_left, in_right = broadcast_index(left.shape[:-2], n), broadcast_index(right.shape[:-2], n)
        for i in np.ndindex(rows):
            for j in np.ndindex(columns):
                if is_strict() and dtype.kind == "f" and left.shape[-1] > _LONGEST_RUN:
                    total = np.sum(left[(*in_left, *i, ...)] * right[(*in_right, ..., *j)])
                else:
                    total = number_for_sums(0, dtype)
                    for k in range(left.shape[-1]):
                        total += left[(*in_left, *i, k)] * right[(*in_right, k, *j)]
                product[n + i + j] = total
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
        unsupported("`dot` of a matrix and a stack of them is not supported", "Use `@`, which pairs the stacks up.")
    return matmul(left, right)


@implements(np.outer)
def _outer(a: Any, b: Any) -> Any:
    return np.ravel(a)[:, None] * np.ravel(b)
