"""Memory that a differentiated function can get at by a name that its tape does not see."""

import sys
from collections.abc import Iterator, Sequence
from functools import cached_property
from types import FrameType
from typing import Any

from hybrid.array.ownership import owns_its_memory
from hybrid.array.tensor import Tensor
from hybrid.dispatch.call import eagerly
from hybrid.dispatch.kernel import Kernel
from hybrid.frontends.guards.reach import Reach
from hybrid.runtime.arrays import overlap
from hybrid.runtime.cuda.array import Storage, device_of
from hybrid.tracing.grad.steps import is_array, native

_MOST_COPIED = 1 << 20  # bytes. Copying and comparing more takes longer than finding out whether that is needed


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
        if sum(each.size * each.dtype.itemsize for each in shared) <= _MOST_COPIED or self.reach.unguardable:
            return shared
        return [each for each in shared if _is_named(each, self.reach)]

    def has_another_name(self, tensor: Tensor, outermost: FrameType | None) -> bool:
        """Asked while the function runs, in the frames inside `outermost`. Their variables count too."""
        if not tensor.has_memory or owns_its_memory(tensor):
            return False
        with eagerly():
            return _is_named(tensor, Reach([*self._roots, *_variables(outermost)]))


def _is_named(array: Any, reach: Reach) -> bool:
    """A Tensor and its views are one name, since the tape knows what each of them is."""
    root = array.root if isinstance(array, Tensor) else None
    with eagerly():
        memory: Storage = array.storage() if isinstance(array, Tensor) else array
        names = [*reach.arrays, *(loan() for loan in reach.loans)]
        names += [each.storage() for each in reach.tensors if each.root.has_memory and each.root is not root]
    return any(device_of(name) is device_of(memory) and overlap(name, memory) for name in names)


def _variables(outermost: FrameType | None) -> Iterator[Any]:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame is not outermost:
        if not str(frame.f_globals.get("__name__")).startswith("hybrid."):
            yield from frame.f_locals.values()
        frame = frame.f_back
