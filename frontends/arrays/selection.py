"""Functions that pick by a mask. How many they pick depends on data, but is never more than the mask has."""

import math
from typing import Any

import numpy as np

from hybrid.frontends.arrays import primitives
from hybrid.frontends.arrays.primitives import element, empty, empty_within, implements, require, room
from hybrid.frontends.arrays.settings import unrolled

_WORD = 64  # elements of a mask, which become the bits of one integer
_BLOCK = 1024  # positions, which one task finds


@implements(np.flatnonzero)
def flatnonzero(a: Any) -> Any:
    """It counts, and then fills. Each block of the result knows the word that it starts in, so it can be a task."""
    a = np.asarray(a)
    words = _as_words(a if a.ndim == 1 else np.ravel(a if a.dtype.kind == "b" else a != 0))
    most, table = math.prod(room(a)), _set_bits()
    count: Any = np.int64(0)
    blocks = most // _BLOCK + 2
    firsts = empty_within((blocks, 2), (blocks, 2), "int64")
    for word in range(len(words)):
        firsts[(count + _BLOCK - 1) // _BLOCK] = word, count
        count += np.bitwise_count(words[word])
    found = empty_within((count,), (most,), "int64")
    for block in range((min(max(count, 0), most) + _BLOCK - 1) // _BLOCK):
        start, stop = block * _BLOCK, min(block * _BLOCK + _BLOCK, count)
        own, n = empty(_BLOCK + 3 * _WORD, "int64"), firsts[block, 1] - start + _WORD
        for word in range(max(firsts[block, 0], 0), len(words)):
            bits = element(words, (word,))
            if bits:
                n = _unpack(bits, word * _WORD, table, own, n)
                if n >= stop - start + _WORD:
                    break
        for k in range(start, stop):
            found[k] = own[k - start + _WORD]
    return found


def _set_bits() -> Any:
    """For each byte, the numbers of its bits that are set, from the lowest. They are the bytes of one integer."""
    table = np.zeros(256, "uint64")
    for byte in range(1, 256):
        table[byte] = (table[byte >> 1] + np.uint64(0x0101010101010101)) << np.uint64(8 * (byte & 1))
    return table


def _unpack(bits: Any, first: Any, table: Any, positions: Any, n: Any) -> Any:
    """Appends where its bits are set. Each byte stores a whole vector, so that no branch need be predicted."""
    for part in range(_WORD // 8):
        byte, at = np.uint8(bits >> np.uint64(8 * part)), min(max(n, 0), len(positions) - 8)
        for k in range(8):
            positions[at + k] = first + 8 * part + np.int64(table[byte] >> np.uint64(8 * k) & np.uint64(255))
        n += np.bitwise_count(byte)
    return n


def _as_words(vector: Any) -> Any:
    length, most = len(vector), room(vector)[0]
    words = empty_within(((length + _WORD - 1) // _WORD,), ((most + _WORD - 1) // _WORD,), "uint64")
    for word in range(len(words)):
        words[word] = _half_word(vector, word * _WORD) | _half_word(vector, word * _WORD + 32) << np.uint64(32)
    return words


def _half_word(vector: Any, start: Any) -> Any:
    """Halves fill twice as many SIMD lanes."""
    bits = np.uint32(0)
    for k in range(min(32, min(max(len(vector), 0), room(vector)[0]) - start)):
        bits |= np.uint32(element(vector, (start + k,)) != 0) << np.uint32(k)
    return np.uint64(bits)


def _positions(a: Any) -> Any:
    """One row for each axis."""
    a = np.asarray(a)
    require(a.ndim, "an array of rank 0 has no positions", "Use `np.atleast_1d`.")
    flat = flatnonzero(a)
    found = empty_within((a.ndim, len(flat)), (a.ndim, room(flat)[0]), "int64")
    for k in range(len(flat)):
        rest = np.uint64(flat[k])
        for axis in unrolled(a.ndim)[:0:-1]:
            rest, found[axis, k] = divmod(rest, np.uint64(max(a.shape[axis], 1)))
        found[0, k] = rest
    return found


@implements(np.nonzero, method="nonzero")
def nonzero(a: Any) -> Any:
    return (flatnonzero(a),) if np.ndim(a) == 1 else tuple(_positions(a))


@implements(np.argwhere)
def _argwhere(a: Any) -> Any:
    return _positions(a).T


@implements(np.where)
def _where(condition: Any, x: Any = None, y: Any = None, /) -> Any:
    return nonzero(condition) if x is None and y is None else primitives.where(condition, x, y)


@implements(np.extract)
def _extract(condition: Any, arr: Any) -> Any:
    return np.ravel(arr)[flatnonzero(condition)]


@implements(np.compress)
def _compress(condition: Any, a: Any, axis: Any = None) -> Any:
    return np.take(a, nonzero(condition)[0], axis)
