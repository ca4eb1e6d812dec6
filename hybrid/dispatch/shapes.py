"""When to compile for exact shapes, and when for a range of them.

A kernel's first two sets of shapes get code of their own. After that, the extents and strides that have changed are
left to run time. Code planned for ten rows is poor for a million, so each variant serves one band of sizes.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace

from hybrid.analysis.ranges import LARGEST_SIZE
from hybrid.frontends.signature import Argument, Size, TensorArgument, grouped_like
from hybrid.ir.nodes import SMALLEST_SIZE
from hybrid.runtime.bands import typical_size

Arguments = Mapping[str, Argument]

EXACT_VARIANTS = 2


def _map_numbers(arguments: Arguments, change: Callable[[int], int | Size]) -> dict[str, Argument]:
    def numbers(items: tuple[int | Size, ...]) -> tuple[int | Size, ...]:
        return tuple(change(item) if isinstance(item, int) else item for item in items)

    def visit(argument: Argument) -> Argument:
        if isinstance(argument, TensorArgument):
            return replace(
                argument, shape=numbers(argument.shape), strides=argument.strides and numbers(argument.strides)
            )
        return grouped_like(argument, map(visit, argument)) if isinstance(argument, tuple) else argument

    return {name: visit(argument) for name, argument in arguments.items()}


class ShapeHistory:
    def __init__(self) -> None:
        self._exact: dict[Hashable, list[list[int]]] = {}
        self._changed: dict[Hashable, set[int]] = {}

    def generalise(self, arguments: Arguments, among: Arguments | None = None) -> tuple[Arguments, tuple[int, ...]]:
        """The arguments to compile for, and the values that their sizes have in this call.

        `among` is a looser description of the same call, for the earlier calls to be compared by.
        """
        numbers: list[int] = []

        def note(number: int) -> int:
            numbers.append(number)
            return 0

        family = tuple(_map_numbers(among or arguments, note).items())
        exact = self._exact.setdefault(family, [])
        if numbers not in exact and len(exact) < EXACT_VARIANTS:
            exact.append(numbers)
        if numbers in exact:
            return arguments, ()
        changed = self._changed.setdefault(family, set())
        changed |= {place for earlier in exact for place, number in enumerate(numbers) if number != earlier[place]}
        # Numbers that have always differed by the same amount, such as n and n + 1, share a size.
        groups: dict[tuple[int, ...], list[int]] = {}
        for place in sorted(changed):
            if SMALLEST_SIZE <= abs(numbers[place]) <= LARGEST_SIZE:
                growth = tuple(abs(numbers[place]) - abs(earlier[place]) for earlier in exact)
                groups.setdefault(growth, []).append(place)
        sizes = tuple(min(abs(numbers[place]) for place in group) for group in groups.values())
        loose: list[int | Size] = list(numbers)
        for number, (group, size) in enumerate(zip(groups.values(), sizes, strict=True)):
            for place in group:
                loose[place] = Size(number, typical_size(size), abs(numbers[place]) - size, negated=numbers[place] < 0)
        remaining = iter(loose)
        return _map_numbers(arguments, lambda _: next(remaining)), sizes
