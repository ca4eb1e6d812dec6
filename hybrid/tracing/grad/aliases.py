"""Memory that a differentiated function can get at by a name that its tape does not see."""

import sys
from collections.abc import Iterator, Sequence
from functools import cached_property
from types import FrameType
from typing import Any

from hybrid.array.ownership import owns_its_memory
from hybrid.array.tensor import Tensor
from hybrid.array.tracer import Tracer, may_overlap
from hybrid.dispatch.call import eagerly
from hybrid.dispatch.kernel import Kernel
from hybrid.dispatch.placement import storage_of
from hybrid.frontends.guards.reach import Reach
from hybrid.runtime.arrays import overlap
from hybrid.runtime.cuda.array import device_of
from hybrid.tracing.grad.steps import is_array, native

_MOST_COPIED = 1 << 20  # bytes. Copying and comparing more takes longer than finding out whether that is needed
_BYTES_FOR_AN_OBJECT = 1 << 13  # as many take as long as one step of that search


class Aliases:
    def __init__(self, function: Any, leaves: Sequence[Any]) -> None:
        """The leaves are those of its arguments, and its weights."""
        self._function, self._leaves = function, leaves

    @property
    def _roots(self) -> list[Any]:
        return [self._function, *(leaf for leaf in self._leaves if not is_array(leaf))]

    @cached_property
    def reach(self) -> Reach:
        with eagerly():
            return Reach(self._roots)

    def at_risk(self) -> list[Any]:
        """The arguments and weights that the function might change unseen."""
        if isinstance(self._function, Kernel):
            return []
        arrays = (native(leaf) for leaf in self._leaves if is_array(leaf))
        shared = [x for x in arrays if not isinstance(x, Tensor) or (x.has_memory and not owns_its_memory(x))]
        if (size := sum(each.size * each.dtype.itemsize for each in shared)) <= _MOST_COPIED:
            return shared
        with eagerly():
            reach = Reach(self._roots, most_objects=size // _BYTES_FOR_AN_OBJECT)
        return shared if reach.unguardable else [each for each in shared if _is_named(each, reach)]

    def has_another_name(self, tensor: Tensor, outermost: FrameType | None) -> bool:
        """Asked while the function runs, in the frames inside `outermost`. Their variables count too."""
        if not tensor.has_memory or owns_its_memory(tensor):
            return False
        with eagerly():
            return _is_named(tensor, Reach([*self._roots, *_variables(outermost)]))


def _is_named(array: Any, reach: Reach) -> bool:
    """A Tensor and its views are one name, since the tape knows what each of them is."""
    root = array.root if isinstance(array, Tensor) else None
    names = [
        *reach.arrays,
        *(each for each in reach.tensors if each.root is not root),
        *(loan() for loan in reach.loans),
    ]
    return any(share_memory(name, array) for name in names)


def share_memory(first: Any, second: Any) -> bool:
    if isinstance(first, Tracer) or isinstance(second, Tracer):
        return may_overlap(first, second)
    with eagerly():
        first, second = storage_of(first), storage_of(second)
    return device_of(first) is device_of(second) and overlap(first, second)


def _variables(outermost: FrameType | None) -> Iterator[Any]:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame is not outermost:
        if not str(frame.f_globals.get("__name__")).startswith("hybrid."):
            yield from frame.f_locals.values()
        frame = frame.f_back
