"""The one algorithm behind sorting and selection: a stable introsort of positions.

It gives positions, so a sorted array is a gather, and its gradient a scatter.
Partitions have no branch that depends on a key. A segment that holds no wanted rank is dropped, which is quickselect.
A long sort is left only what `buckets` has not finished.
"""

from typing import Any

import numpy as np

from hybrid.frontends.arrays.buckets import bucket_count, sort_buckets
from hybrid.frontends.arrays.primitives import empty, empty_within, is_often_over, require, room
from hybrid.frontends.arrays.reductions import worst_value
from hybrid.frontends.arrays.settings import is_inexact

_SHORT = 32  # a segment of up to this many is ranked by comparing every pair
_BLOCK = 8  # keys that are compared with a pivot together
_DEEPEST = 64  # partitions, after which a segment is left to heapsort
_MOST_RANKS = 32  # for more, it is faster to sort everything
_LONG = 2**14  # keys, over which they first go into buckets
_SAMPLES = 8  # for each bucket
_LONGEST = 2**31
# An unsigned index cannot count from the end, so its check is one comparison.
_position = np.uint32


def count_numbers(keys: Any) -> Any:
    """How many are not NaN."""
    return sum(int(key == key) for key in keys) if is_inexact(keys.dtype) else len(keys)


def order_of(vector: Any, numbers: Any, ranks: Any = None, deepest: Any = _DEEPEST) -> Any:
    """The positions that sort a vector, with NaN after its `numbers`. Given `ranks`, they only partition it at each."""
    length, highest = len(vector), worst_value(np.minimum, vector.dtype)
    require(length < _LONGEST, "there are too many elements to sort", "Sort fewer than 2**31 at a time.")
    order, descents = empty(room(vector)[0] + _SHORT, _position), 0
    for k in range(1, length):
        descents += not vector[k - 1] <= vector[k]
    is_reversed = descents == length - 1 and numbers == length
    for k in range(length + _SHORT):
        order[k] = _position(np.int64(length - 1 - k if is_reversed else k))
    if descents and not is_reversed:
        # No key after a segment is less than one in it. With this padding, whole SIMD vectors can be read past any.
        keys = empty(room(vector)[0] + _SHORT, vector.dtype)
        for k in range(_SHORT):
            keys[length + k] = highest
        has_buckets = ranks is None and is_often_over(room(vector)[0], _LONG)
        most = bucket_count(vector) if has_buckets else 1
        segments, count = empty_within((most, 2), (most, 2), "int64"), np.int64(1)
        if has_buckets and length > _LONG:
            count = _unsorted(keys, sort_buckets(vector, _splitters(vector, highest), keys, order), segments)
        else:
            segments[0] = 0, numbers
            for k in range(length):
                keys[k] = vector[k]
            if numbers < length:
                _scatter((vector, np.copy(order)), (keys, order), 0, numbers, length, _is_number, None)
        if room(vector)[0] <= _SHORT:
            _rank(keys, order, 0, numbers, room(vector)[0])
        else:
            for segment in range(count):
                _quicksort(keys, order, segments[segment, 0], segments[segment, 1], ranks, deepest)
    return order[:length]


def _splitters(vector: Any, highest: Any) -> Any:
    """Quantiles of a sample, which is taken by multiples of the golden ratio so that no period matches it."""
    count = _SAMPLES * bucket_count(vector)
    sample = empty(count, vector.dtype)
    for k in range(count):
        key = vector[np.int64(_position(np.int64(k)) * _position(0x9E3779B9)) * len(vector) >> 32]
        sample[k] = key if key == key else highest
    _heapsort(sample, np.zeros(count, _position), _position(0), _position(np.int64(count)))
    return sample[_SAMPLES::_SAMPLES].copy()


def _unsorted(keys: Any, starts: Any, segments: Any) -> Any:
    """Lists the buckets that are not yet in order, and counts them."""
    falls, count = np.zeros(len(segments), "bool"), np.int64(0)
    for bucket in range(len(segments)):
        for k in range(int(starts[bucket]) + 1, min(int(starts[bucket + 1]), len(keys))):
            falls[bucket] |= keys[k] < keys[k - 1]
    for bucket in range(len(segments)):
        segments[count] = starts[bucket], starts[bucket + 1]
        count += falls[bucket]
    return count


def _is_number(key: Any, _: Any) -> Any:
    return key == key


def _quicksort(keys: Any, order: Any, first: Any, last: Any, ranks: Any, deepest: Any) -> None:
    """The first side of a partition is taken next, so a stack of where the segments stop is all that is needed."""
    pairs, spares = (keys, order), (empty(len(keys), keys.dtype), empty(len(order), _position))
    stops, depths = np.zeros(_DEEPEST + 1, _position), np.zeros(_DEEPEST + 1, _position)
    start, top, stops[0] = first, _position(0), last
    while start < last:
        stop, depth = np.int64(stops[top]), depths[top]
        if stop - start > 1 and _is_wanted(ranks, start, stop):
            if stop - start <= _SHORT:
                _rank(keys, order, start, stop, _SHORT)
            elif depth >= deepest:
                _heapsort(keys, order, _position(start), _position(stop))
            else:
                pivot, depths[top] = _pivot(keys, start, stop), depth + 1
                less, equal = _copy_and_count(pairs, spares, start, stop, pivot)
                if less:
                    _scatter(spares, pairs, start, start + less, stop, np.less, pivot)
                    top += 1
                    stops[top], depths[top] = start + less, depth + 1
                else:  # the pivot is the least, so all that equal it are finished
                    if start + equal < stop:
                        _scatter(spares, pairs, start, start + equal, stop, np.equal, pivot)
                    start += equal
                continue
        start, top = stop, top - 1


def _is_wanted(ranks: Any, start: Any, stop: Any) -> Any:
    return ranks is None or len(ranks) > _MOST_RANKS or any(start <= rank < stop for rank in ranks)


def _pivot(keys: Any, start: Any, stop: Any) -> Any:
    """The median of three keys, at irregular fractions of the segment so that no period in the data matches them."""
    a, b, c = tuple(keys[_position(start + ((stop - start) * part >> 10))] for part in (241, 523, 787))
    low, high = a if a < b else b, b if a < b else a
    middle = c if c < high else high
    return middle if low < middle else low


def _scatter(source: Any, target: Any, start: Any, middle: Any, stop: Any, goes_first: Any, pivot: Any) -> None:
    """Moves keys with their positions to either side of `middle`, and keeps their order on each."""
    first = np.int64(start)
    for k in range(max(start, 0), min(stop, len(source[0]))):
        is_first = goes_first(source[0][k], pivot)
        place = _position(first if is_first else middle + k - first)
        target[0][place], target[1][place] = source[0][k], source[1][k]
        first += is_first


def _copy_and_count(source: Any, target: Any, start: Any, stop: Any, pivot: Any) -> Any:
    """Gives how many keys are less than the pivot, and how many equal it. All before the segment are less."""
    keys, less, equal = source[0], 0, 0
    for block in range(max(start, 0) // _BLOCK, min(stop + _BLOCK - 1, len(keys)) // _BLOCK):
        for k in range(block * _BLOCK, (block + 1) * _BLOCK):
            target[0][k], target[1][k] = keys[k], source[1][k]
            less, equal = less + (keys[k] < pivot), equal + (keys[k] == pivot)
    return less - start % _BLOCK, min(equal, stop - start)


def _rank(keys: Any, order: Any, start: Any, stop: Any, most: Any) -> None:
    """Each position goes after those with lesser keys, and then after those with the same key that have gone."""
    positions, lesser, gone = np.zeros(most, _position), np.zeros(most, "int64"), np.zeros(most, _position)
    first = min(max(start, 0), len(keys) - _SHORT)
    for i in range(most):
        positions[i], count = order[first + i], 0
        for j in range(min(stop - start, most)):
            count += keys[first + j] < keys[first + i]
        lesser[i] = count
    for i in range(min(stop - start, most)):
        rank = _position(lesser[i])
        order[_position(np.int64(start)) + rank + gone[rank]] = positions[i]
        gone[rank] += 1


def _heapsort(keys: Any, order: Any, start: Any, stop: Any) -> None:
    """The first steps build the heap, and each later one takes its greatest out."""
    unbuilt, size = (stop - start) // 2, stop - start
    while size > 1:
        if unbuilt:
            unbuilt -= 1
        else:
            size -= 1
            _swap(keys, order, start, start + size)
        parent = unbuilt
        while 2 * parent + 1 < size:
            left, right = start + 2 * parent + 1, start + min(2 * parent + 2, size - 1)
            child = right if _precedes(keys, order, left, right) else left
            if _precedes(keys, order, child, start + parent):
                break
            _swap(keys, order, child, start + parent)
            parent = child - start


def _precedes(keys: Any, order: Any, i: Any, j: Any) -> Any:
    """Positions settle ties, which makes heapsort stable."""
    return (keys[i] < keys[j]) | ((keys[i] == keys[j]) & (order[i] < order[j]))


def _swap(keys: Any, order: Any, i: Any, j: Any) -> None:
    keys[i], keys[j], order[i], order[j] = keys[j], keys[i], order[j], order[i]
