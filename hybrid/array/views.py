"""The steps from a tensor to a view of it. Each can be taken on memory, or else read and written by kernels.

NumPy works out every view's strides. Where it cannot be given the memory, it is given a ghost of it.
"""

import operator
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from hybrid.array import indexing
from hybrid.array.functions import launch, outline, reordered, shaped
from hybrid.dispatch.call import INTERCEPTOR
from hybrid.errors import CompileError, user_span
from hybrid.runtime.arrays import Operand
from hybrid.runtime.buffers import Array, address
from hybrid.runtime.cuda.array import Addresses, DeviceArray, Shape, Storage, layout_of

_GHOST_ADDRESS = 1 << 60
_BOUNDS = (int, type(None))


class Index(NamedTuple):
    """Integers, slices and None, with one `...` so that NumPy gives an array."""

    key: tuple[Any, ...]
    is_dynamic: bool = False  # some of the integers are tensors, whose values are hidden

    def of(self, array: Array) -> Any:
        return array[
            tuple(0 if isinstance(item, Operand) else item for item in self.key) if self.is_dynamic else self.key
        ]

    def read(self, whole: Any) -> Any:
        return indexing.read("getitem", whole, self.key)

    def write(self, whole: Any, view: Any) -> None:
        indexing.write("setitem", whole, self.key, view)


class Transpose(NamedTuple):
    order: Shape
    is_dynamic: bool = False

    def of(self, array: Array) -> Any:
        return array.transpose(self.order)

    def read(self, whole: Any) -> Any:
        return launch("transpose", reordered, whole, order=self.order)

    def write(self, whole: Any, view: Any) -> None:
        inverse = tuple(map(self.order.index, range(len(self.order))))
        indexing.write("setitem", whole, ..., Transpose(inverse).read(view))


class Reshape(NamedTuple):
    shape: Shape
    is_dynamic: bool = False

    def of(self, array: Array) -> Any:
        """Raises ValueError where no strides reach the elements in order."""
        return array.reshape(self.shape, copy=False)

    def read(self, whole: Any) -> Any:
        return launch("reshape", shaped, whole, outline(self.shape), by=np.reshape)

    def write(self, whole: Any, view: Any) -> None:
        indexing.write("setitem", whole, ..., Reshape(whole.shape).read(view))


class Broadcast(NamedTuple):
    shape: Shape
    is_dynamic: bool = False

    def of(self, array: Array) -> Any:
        return np.broadcast_to(array, self.shape, subok=True)

    def read(self, whole: Any) -> Any:
        return launch("broadcast_to", shaped, whole, outline(self.shape), by=np.broadcast_to)

    def write(self, whole: Any, view: Any) -> None:
        raise CompileError("a broadcast tensor is read-only", user_span(), "Write to a `.copy()` of it.")


Step = Index | Transpose | Reshape | Broadcast
METHODS: dict[type, str] = {Index: "__getitem__", Transpose: "transpose", Reshape: "reshape"}  # Tensor's, for each


def index_of(key: Any) -> Index | None:
    """The index as it is now, whatever later happens to the tensors in it. None for an advanced one, which copies."""
    items, is_dynamic, has_ellipsis = [], False, False
    for item in key if type(key) is tuple else (key,):
        if type(item) is slice:
            if not (type(item.start) in _BOUNDS and type(item.stop) in _BOUNDS and type(item.step) in _BOUNDS):
                item = slice(*(n if n is None else operator.index(n) for n in (item.start, item.stop, item.step)))
        elif item is ...:
            has_ellipsis = True
        elif type(item) not in _BOUNDS:
            if not indexing.is_integer(item):
                return None
            if isinstance(item, Operand) and (interceptor := INTERCEPTOR.get()) and interceptor.hides_values:
                is_dynamic = True
            else:
                item = operator.index(item)
        items.append(item)
    return Index(tuple(items) if has_ellipsis else (*items, ...), is_dynamic)


def sparing_last_axis(key: Any) -> tuple[Any, ...]:
    """The same index, for an array that has one more axis at its end."""
    items = key if type(key) is tuple else (key,)
    return (*items, slice(None)) if any(item is ... for item in items) else (*items, ..., slice(None))


def with_last_axis(step: Step, extent: int) -> Step:
    """The same for a step."""
    if isinstance(step, Index):
        return Index(sparing_last_axis(step.key), step.is_dynamic)
    return type(step)((*step[0], len(step[0]) if isinstance(step, Transpose) else extent))


def viewed(array: Storage, step: Step) -> Any:
    if isinstance(array, np.ndarray):
        return step.of(array)
    view = step.of(ghost(array.dtype, array.shape, array.strides))
    layout = layout_of(array.dtype, view.shape, view.strides, array.flags.writeable and view.flags.writeable)
    return DeviceArray(layout, array.address + address(view) - _GHOST_ADDRESS, array.device, array.stream, array.owner)


def followed(array: Storage, steps: Iterable[Step]) -> Storage:
    """A copy is made where the array does not lie as the one on which the steps were taken."""
    for step in steps:
        try:
            array = viewed(array, step)
        except ValueError:
            array = viewed(array.copy(), step)
    return array


class Ghost(np.ndarray):
    """An array with a shape and strides, but no memory. Reading an element would crash the process."""

    def __repr__(self) -> str:
        return f"<the layout of {self.dtype} {self.shape}>"

    __str__ = __repr__


@lru_cache(maxsize=4096)
def ghost(dtype: np.dtype[Any], shape: Shape, strides: Shape | None = None) -> Ghost:
    return np.asarray(Addresses(layout_of(dtype, shape, strides, True), _GHOST_ADDRESS, None)).view(dtype, Ghost)
