"""The first stage of a long sort: a sample sort, whose buckets threads sort by interpolation. All of it is stable.

The keys between two splitters are usually spread about evenly, so a key's value almost gives its place. A bucket where
they are not, or that is too large, is left unsorted for the second stage.
"""

from typing import Any

import numpy as np

from hybrid.frontends.arrays.primitives import element, empty, empty_within, room

_USUAL = 2048  # keys in a bucket, which then stay in a core's own caches
_MOST_BUCKETS = 2048
_SPAN = 16  # usual buckets in a task's share of the result, and in the largest bucket that it sorts
_BLOCK = 512  # keys, whose searches take each step together
_MOVES = 8  # for each key, after which insertion gives up


def bucket_count(vector: Any) -> Any:
    return min(room(vector)[0] // _USUAL + 2, _MOST_BUCKETS)


def sort_buckets(vector: Any, splitters: Any, keys: Any, order: Any) -> Any:
    """Fills `keys` and `order`. Gives where each bucket starts: one more than the splitters part, and one for NaN."""
    length, span = min(len(vector), room(vector)[0]), _SPAN * (room(vector)[0] // bucket_count(vector) + 1)
    count = len(splitters) + 2
    starts, grouped = empty(count + 2, "uint32"), empty_within(vector.shape, room(vector), "uint32")
    _counting_sort(_buckets_of(vector, splitters), len(vector), count, starts, grouped)
    for block in range((length + span - 1) // span):
        own_keys, own_order = empty(span, vector.dtype), empty(span, "uint32")
        first, last = block * span, min(block * span + span, length)
        # A bucket that two tasks share is sorted by both, so each writes only its own part.
        for bucket in range(count):
            start, stop = np.int64(starts[bucket]), np.int64(starts[bucket + 1])
            if start < last and stop > first:
                if stop - start <= span and bucket <= len(splitters):
                    _sort_bucket(vector, grouped[start:stop], own_keys, own_order)
                    for k in range(max(start, first), min(stop, last)):
                        keys[k], order[k] = own_keys[k - start], own_order[k - start]
                else:
                    for k in range(max(start, first), min(stop, last)):
                        keys[k], order[k] = vector[grouped[k]], grouped[k]
    return starts[:-1]


def _buckets_of(vector: Any, splitters: Any) -> Any:
    """Any map that keeps the order will do. Distances from the median, in float32, fill the most SIMD lanes."""
    length, count, middle = (
        min(len(vector), room(vector)[0]),
        len(splitters),
        np.float64(splitters[len(splitters) // 2]),
    )
    middle = middle if np.isfinite(middle) else np.float64(0)
    bounds = empty(2**16, "float32")  # so that no index of 16 bits needs a check
    bounds[:count] = splitters.astype("float64") - middle
    buckets = empty_within(vector.shape, room(vector), "uint16")
    for block in range((length + _BLOCK - 1) // _BLOCK):
        start, size, span = block * _BLOCK, min(_BLOCK, length - block * _BLOCK), np.int32(np.int64(count))
        distances, places = empty(_BLOCK, "float32"), empty(_BLOCK, "int32")
        for k in range(size):
            distances[k], places[k] = np.float64(element(vector, (start + k,))) - middle, 0
        while span > 0:
            half, span = (span + 1) >> 1, span >> 1
            for k in range(size):
                places[k] += np.where(bounds[np.uint16(places[k] + half - 1)] <= distances[k], half, 0)
        for k in range(size):
            buckets[start + k] = np.where(distances[k] == distances[k], np.uint16(places[k]), count + 1)
    return buckets


def _counting_sort(labels: Any, size: Any, count: Any, starts: Any, positions: Any) -> None:
    """Fills `positions`, in the order of `size` labels below `count`, and `starts`, which has room for two more."""
    for label in range(count + 2):
        starts[label] = 0
    for k in range(size):
        starts[np.int64(labels[k]) + 2] += 1
    total = np.uint32(0)
    for label in range(count + 2):
        starts[label] = total = total + starts[label]
    for k in range(size):  # each start moves on to the next label's
        after = np.int64(labels[k]) + 1
        place = starts[after]
        positions[place], starts[after] = np.uint32(np.int64(k)), place + 1


def _sort_bucket(vector: Any, positions: Any, keys: Any, order: Any) -> None:
    """A counting sort into twice as many slots as keys, which leaves few of them for insertion to move."""
    most = len(keys)
    size, given, slots = min(len(positions), most), empty(most, vector.dtype), empty(most, "uint32")
    for k in range(size):
        given[k] = vector[positions[k]]
    low = high = np.float64(vector[positions[0]] if size else 0)
    for k in range(size):
        low, high = np.minimum(low, np.float64(given[k])), np.maximum(high, np.float64(given[k]))
    starts, ranked, scale = empty(2 * most + 2, "uint32"), empty(most, "uint32"), (2 * size - 1) / (high - low)
    for k in range(size):
        guess = (np.float64(given[k]) - low) * scale
        slots[k] = np.uint32(np.int32(np.where(guess < 2 * size, guess, 0)))
    _counting_sort(slots, size, 2 * size, starts, ranked)
    for k in range(size):
        keys[k], order[k] = given[ranked[k]], positions[ranked[k]]
    _insert(keys, order, size)


def _insert(keys: Any, order: Any, size: Any) -> None:
    moves = np.int64(0)
    for k in range(1, size):
        if keys[k] < keys[k - 1]:
            key, position, place = keys[k], order[k], np.uint32(np.int64(k))
            while place and key < keys[place - 1]:
                keys[place], order[place], place = keys[place - 1], order[place - 1], place - 1
            keys[place], order[place] = key, position
            moves += k - np.int64(place)
            if moves > _MOVES * size:
                break
