"""Proofs about values at a place in the program. False always means "not proved"."""

from collections.abc import Callable, Sequence
from functools import partial, reduce

from hybrid.analysis.affine import Instance, Question
from hybrid.analysis.places import Guard, Path, Place, access_paths
from hybrid.analysis.solver import decide
from hybrid.ir import build, linear
from hybrid.ir.dtypes import INT64
from hybrid.ir.nodes import Const, Expr, For, Load, Op, Stmt, Store
from hybrid.ir.traversal import jumps, touched


def proves(place: Place, condition: Expr) -> bool:
    def never_fails() -> bool:
        if proves not in place.memo:  # most places are asked many things, and the context is most of the work
            place.memo[proves] = (question := Question(place)), question.context()
        question, context = place.memo[proves]
        return bool(context.intersect(Instance(question, (), "").truth(condition, holds=False)).is_empty())

    return decide(never_fails, unknown=False)


def proves_less(place: Place, low: Expr, high: Expr, or_equal: bool = False) -> bool:
    if low.dtype is not INT64:
        return False
    if place.ranges.interval(low)[1] < place.ranges.interval(high)[0] + or_equal:
        return True
    if not or_equal and _is_digit_below(place, low, high):
        return True
    return proves(place, build.op("le" if or_equal else "lt", low, high))


def _is_digit_below(place: Place, digit: Expr, limit: Expr) -> bool:
    """For a quotient or a remainder by a size, which isl cannot reason about."""
    match digit:
        case Op("floordiv" | "mod" as name, (whole, size)) if not isinstance(size, Const):
            if place.ranges.interval(size)[0] <= 0 or touched((size, limit)):
                return False
            if name == "mod":
                return proves_less(place, size, limit, or_equal=True)
            return not place.ranges.may_wrap(count := linear.mul(limit, size)) and proves_less(place, whole, count)
    return False


def proves_between(place: Place, low: Expr, value: Expr, high: Expr) -> bool:
    """Whether `low <= value < high`."""
    return proves_less(place, low, value, or_equal=True) and proves_less(place, value, high)


def least(place: Place, *values: Expr) -> Expr:
    """Their minimum, without those that are proved never to decide it."""
    return _extreme("min", values, lambda kept, other: proves_less(place, kept, other, or_equal=True))


def greatest(place: Place, *values: Expr) -> Expr:
    return _extreme("max", values, lambda kept, other: proves_less(place, other, kept, or_equal=True))


def _extreme(name: str, values: Sequence[Expr], beats: Callable[[Expr, Expr], bool]) -> Expr:
    kept: list[Expr] = []
    for value in dict.fromkeys(part for whole in values for part in linear.arguments(name, whole)):
        if not any(beats(other, value) for other in kept):
            kept = [*(other for other in kept if not beats(value, other)), value]
    return reduce(partial(build.op, name), kept)


def is_always_reached(place: Place, path: Path) -> bool:
    """Whether control goes from the place to the end of the path, unless it faults or never ends."""
    return all(_is_entered(place.within(*path[:at]), frame) for at, frame in enumerate(path))


def _is_entered(place: Place, frame: For | Guard) -> bool:
    if isinstance(frame, For):
        return not jumps(frame.body) and proves_less(place, frame.start, frame.stop)
    test = frame.condition
    return test is not None and proves(place, test if frame.holds else build.op("invert", test))


def stays_in_range(place: Place, block: Sequence[Stmt]) -> bool:
    """Whether the block's accesses would be safe at this place, which need not be where they were proved."""
    return all(
        proves_between(place.within(*path), build.ZERO, index, extent)
        for node, path in access_paths(block)
        for index, extent in zip(node.indices, node.buffer.shape, strict=True)
    )


def is_in_range(place: Place, element: Load) -> bool:
    return stays_in_range(place, [Store(element.buffer, element.indices, element)])
