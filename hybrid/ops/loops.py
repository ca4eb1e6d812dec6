"""What the operators' kernels share. The functions on index tuples are inlined and unrolled, so they leave no code."""

import pkgutil
from dataclasses import dataclass
from typing import Any

from hybrid.dispatch.kernel import kernel
from hybrid.frontends.script.intrinsics import const_range

Index = tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class Row:
    """An operator that is a row of a table. Like a function, it is pickled and copied by its name."""

    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"hybrid.ops:{self.name}",)


@kernel
def broadcast_shape(first: Index, second: Index) -> Index:
    first = (1,) * (len(second) - len(first)) + first
    second = (1,) * (len(first) - len(second)) + second
    shape: Index = ()
    for axis in const_range(len(first)):
        if first[axis] == 1:
            shape += (second[axis],)
        else:
            shape += (first[axis],)
    return shape


@kernel
def broadcast_index(shape: Index, at: Index) -> Index:
    """Where a tensor of this shape holds the cell `at` of a larger one. An extent of 1 is known while compiling."""
    index: Index = ()
    for axis in const_range(-len(shape), 0):
        if shape[axis] == 1:
            index += (0,)
        else:
            index += (at[axis],)
    return index


@kernel
def picked(items: Index, axes: tuple[int, ...]) -> Index:
    chosen: Index = ()
    for axis in axes:
        chosen += (items[axis],)
    return chosen


@kernel
def product(extents: Index) -> Any:
    total = 1
    for extent in extents:
        total *= extent
    return total


@kernel
def position(at: Index, extents: Index) -> Any:
    """In row-major order."""
    total = 0
    for axis in const_range(len(at)):
        total = total * extents[axis] + at[axis]
    return total
