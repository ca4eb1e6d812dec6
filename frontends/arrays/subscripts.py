"""Einstein's notation, worked out while compiling. A label is a number, and an array has one for each axis."""

import math
from collections import Counter
from typing import Any

from hybrid.errors import ShapeError
from hybrid.frontends.arrays.axes import Axes, Index, normalized_axes
from hybrid.frontends.arrays.primitives import Unsupported, compile_time

Labels = tuple[int, ...]  # the axes of an ellipsis count up to -1
_TYPICAL_EXTENT = 100  # for one that is not known


@compile_time
def parsed(subscripts: Any, ranks: tuple[int, ...]) -> tuple[tuple[Labels, ...], Labels]:
    """The labels of each operand, and of the result."""
    if not isinstance(subscripts, str):
        raise Unsupported("`einsum` takes its subscripts as a string here", remedy="Write them as in 'ij,jk->ik'.")
    given, arrow, wanted = subscripts.replace(" ", "").partition("->")
    if len(terms := given.split(",")) != len(ranks):
        raise ShapeError(f"{subscripts!r} does not have {len(ranks)} operands", remedy="Give subscripts for each.")
    inputs = tuple(map(_labels, terms, ranks))
    uses = Counter(label for labels in inputs for label in labels)
    unnamed = sum(label < 0 for label in uses)
    if not arrow:
        return inputs, tuple(sorted(label for label, count in uses.items() if label < 0 or count == 1))
    output = _labels(wanted, len(wanted.replace("...", "")) + unnamed)
    if len(set(output)) < len(output) or not uses.keys() >= set(output):
        raise ShapeError(f"the result's subscripts are {wanted!r}", remedy="Use the operands' letters, once each.")
    return inputs, output


def _labels(term: str, rank: int) -> Labels:
    before, ellipsis, after = term.partition("...")
    unnamed = rank - len(before + after)
    if not all(letter.isascii() and letter.isalpha() for letter in before + after):
        raise ShapeError(f"the subscripts {term!r} are not all letters", remedy="Use letters, and at most one `...`.")
    if unnamed < 0 or (unnamed and not ellipsis):
        raise ShapeError(
            f"the subscripts {term!r} do not fit rank {rank}", remedy="Give a letter for each axis, or `...`."
        )
    return (*map(ord, before), *range(-unnamed, 0), *map(ord, after))


@compile_time
def extents(wanted: Labels, inputs: tuple[Labels, ...], shapes: Index) -> Index:
    """For each label, the first of its extents that is not 1."""
    pairs = [pair for labels, shape in zip(inputs, shapes, strict=True) for pair in zip(labels, shape, strict=True)]
    return tuple(next((extent for own, extent in pairs if own == label and extent != 1), 1) for label in wanted)


@compile_time
def broadcast_extents(shape: Index, full: Index) -> Index:
    """`shape`, with the extents of `full` where it has 1."""
    return tuple(other if own == 1 else own for own, other in zip(shape, full, strict=True))


@compile_time
def summed(inputs: tuple[Labels, ...], output: Labels) -> Labels:
    return tuple(dict.fromkeys(label for labels in inputs for label in labels if label not in output))


@compile_time
def own_index(at: Index, order: Labels, labels: Labels, shape: Index = ()) -> Index:
    """An operand's index, where `at` has a position for each label in `order`. Its `shape` says where it broadcasts."""
    return tuple(0 if shape and shape[axis] == 1 else at[order.index(label)] for axis, label in enumerate(labels))


@compile_time
def axes_of(wanted: Labels, labels: Labels) -> Axes:
    return tuple(map(labels.index, wanted))


@compile_time
def relabelling(labels: Labels, output: Labels) -> tuple[tuple[Axes, ...], Axes]:
    """The pairs of axes to give `np.diagonal` in turn, and the order of the axes that are then left."""
    diagonals = []
    while repeated := [label for label in labels if labels.count(label) > 1]:
        diagonals.append(pair := tuple(axis for axis, label in enumerate(labels) if label == repeated[0])[:2])
        labels = (*(label for axis, label in enumerate(labels) if axis not in pair), repeated[0])
    return tuple(diagonals), axes_of(output, labels)


@compile_time
def chain(inputs: tuple[Labels, ...], output: Labels, shapes: Index) -> tuple[int, tuple[tuple[int, Labels], ...]]:
    """The operand to start from. Then each one to multiply by, the cheapest first, with the labels that are left."""
    every = summed(inputs, ())
    sizes = {label: size if isinstance(size, int) else _TYPICAL_EXTENT
             for label, size in zip(every, extents(every, inputs, shapes), strict=True)}  # fmt: skip

    def work(*operands: Labels) -> int:
        return math.prod(sizes[label] for label in summed(operands, ()))

    def starting_from(first: int) -> tuple[int, int, tuple[tuple[int, Labels], ...]]:
        labels, total, steps = inputs[first], 0, []
        pending = {place: each for place, each in enumerate(inputs) if place != first}
        while pending:
            cost, place = min((work(labels, each), place) for place, each in pending.items())
            both = summed((labels, pending.pop(place)), ())
            needed = summed((output, *pending.values()), ())
            labels, total = tuple(label for label in both if label in needed) if pending else output, total + cost
            steps.append((place, labels))
        return total, first, tuple(steps)

    return min(map(starting_from, range(len(inputs))))[1:]


@compile_time
def paired_axes(axes: Any, left_rank: int, right_rank: int) -> tuple[Axes, Axes]:
    """The axes that `tensordot` sums over."""
    left, right = axes if isinstance(axes, tuple | list) else (range(-axes, 0), range(axes))
    return normalized_axes(left, left_rank), normalized_axes(right, right_rank)


@compile_time
def pairing(left: Axes, right: Axes, left_rank: int, right_rank: int) -> tuple[tuple[Labels, Labels], Labels]:
    """The labels for a sum over these axes of two operands, which keeps all their others."""
    first = tuple(range(left_rank))
    second = tuple(left[right.index(axis)] if axis in right else left_rank + axis for axis in range(right_rank))
    return (first, second), summed((first, second), left)
