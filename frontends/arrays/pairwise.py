"""A strict kernel adds floats as NumPy does: by pairs along the innermost folded axes, and in turn outside them."""

import math
from typing import Any

import numpy as np

from hybrid.frontends.arrays.axes import Axes, Index, unravel_index
from hybrid.frontends.arrays.primitives import compile_time, element, room

_LONGEST_RUN = 128  # the terms that NumPy adds without halving them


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
