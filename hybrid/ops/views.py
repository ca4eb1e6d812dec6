"""Where NumPy gives a view, we give a new tensor that knows its origin, and passes what is written to it back there."""

import operator
import weakref
from collections.abc import Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from hybrid.array.tensor import READER, Tensor
from hybrid.dispatch.parts import detached
from hybrid.frontends.arrays.axes import exchange, permutation
from hybrid.ops import indexing, layout
from hybrid.ops.operands import Shape, array
from hybrid.runtime.arrays import overlap


class _Indexed(NamedTuple):
    key: Any

    def read(self, whole: Any) -> Any:
        return indexing.read("getitem", whole, self.key)

    def write(self, whole: Any, part: Any) -> None:
        indexing.write("setitem", whole, self.key, part)

    def in_numpy(self, whole: Any, unknown: int | slice = 0) -> Any:
        """`unknown` stands for each index that has no value yet."""
        key = [_number_or(unknown, item) for item in self.key]
        return whole[tuple(key) if ... in key else (*key, ...)]  # a view, even of one cell

    def is_known(self) -> bool:
        return not any(map(_is_unknown, self.key))


def _is_unknown(item: Any) -> bool:
    return isinstance(item, Tensor) and READER.get() is not None


def _number_or(unknown: int | slice, item: Any) -> Any:
    return unknown if _is_unknown(item) else int(item) if hasattr(item, "ndim") else item


class _Transposed(NamedTuple):
    order: Shape

    def read(self, whole: Any) -> Any:
        return layout.transpose(whole, self.order)

    def write(self, whole: Any, part: Any) -> None:
        indexing.write("setitem", whole, ..., layout.transpose(part, np.argsort(self.order)))

    def in_numpy(self, whole: Any) -> Any:
        return whole.transpose(self.order)


class _Reshaped(NamedTuple):
    shape: Shape

    def read(self, whole: Any) -> Any:
        return layout.reshape(whole, self.shape)

    def write(self, whole: Any, part: Any) -> None:
        indexing.write("setitem", whole, ..., layout.reshape(part, whole.shape))

    def in_numpy(self, whole: Any) -> Any:
        return whole.reshape(self.shape, copy=False)


_Step = _Indexed | _Transposed | _Reshaped


class _Origin(NamedTuple):
    """The steps that lead to a part from a tensor of this shape, and the tensors on the way that may still be alive."""

    shape: Shape
    steps: tuple[_Step, ...] = ()
    sources: tuple[tuple[weakref.ref[Tensor], int], ...] = ()  # each with the number of steps before it

    def living(self) -> list[Tensor]:
        return [source for reference, _ in self.sources if (source := reference()) is not None]

    def refresh(self, part: Tensor) -> None:
        """Reads the part again from the outermost source, which every write to the others has reached."""
        for reference, depth in self.sources:
            if (cells := reference()) is not None:
                for step in self.steps[depth:]:
                    cells = step.read(cells)
                _write_alone(part, [_Indexed(...)], cells)
                return

    def may_overlap(self, other: "_Origin | None") -> bool:
        """With another part of the same tensor, or with all of it."""
        theirs = other.steps if other else ()
        shared = sum(takewhile(bool, map(operator.is_, self.steps, theirs)))
        cells = np.empty(self.shape, bool)  # never touched
        for step in self.steps[:shared]:
            cells = step.in_numpy(cells)
        return overlap(_reach(cells, self.steps[shared:]), _reach(cells, theirs[shared:]))

    def assign(self, key: Any, value: Any) -> None:
        """`part[key] = value`, done to each of the sources."""
        is_last_enough = key is ... and isinstance(self.steps[-1], _Indexed)
        steps = self.steps if is_last_enough else (*self.steps, _Indexed(key))
        for reference, depth in self.sources:
            if (source := reference()) is not None:
                _write_alone(source, steps[depth:], value)

    def is_view(self) -> bool:
        """NumPy's `reshape` copies cells that no strides can reach in order."""
        cells = np.empty(self.shape, bool)  # never touched
        try:
            for step in self.steps:
                cells = step.in_numpy(cells)
        except ValueError:
            return False
        return True


def _reach(cells: Any, steps: Sequence[_Step]) -> Any:
    """A view of all the cells that the steps may lead to."""
    for step in steps:
        if isinstance(step, _Indexed) and not step.is_known():
            return step.in_numpy(cells, unknown=slice(None))
        cells = step.in_numpy(cells)
    return cells


def _write_alone(whole: Tensor, steps: Sequence[_Step], value: Any) -> None:
    """The parts between are read again, since the whole may have changed."""
    parts = [whole]
    for step in steps[:-1]:
        parts.append(step.read(parts[-1]))
    with detached(whole):  # or the kernel would pass on all its cells
        for part, step in zip(parts[::-1], steps[::-1], strict=True):
            step.write(part, value)
            value = part


def _as_view(part: Tensor, x: Tensor, step: _Step) -> Tensor:
    before = x._origin or _Origin(x.shape)
    alive = (each for each in before.sources if each[0]() is not None)
    origin = _Origin(before.shape, (*before.steps, step), (*alive, (weakref.ref(x), len(before.steps))))
    if not (isinstance(step, _Reshaped) and before.steps) or origin.is_view():
        part._origin = origin
    return part


def getitem(x: Any, key: Any) -> Any:
    part, items = indexing.read("getitem", x := array(x), key), indexing.items_of(key)
    if isinstance(x, Tensor) and not any(getattr(item, "ndim", 0) for item in items):
        return _as_view(part, x, _Indexed(tuple(map(_as_it_is_now, items))))
    return part


def _as_it_is_now(item: Any) -> Any:
    """A tensor in an index may have changed by the time that the part is written."""
    if isinstance(item, slice):
        return slice(*(each if each is None else operator.index(each) for each in (item.start, item.stop, item.step)))
    if isinstance(item, Tensor) and READER.get() is None:  # outside a trace, it takes no kernel
        return Tensor(item.storage().copy())
    return item.copy() if isinstance(item, Tensor | np.ndarray) else item


def setitem(x: Any, key: Any, value: Any) -> Any:
    """A part passes the change on to the tensors that it came from, so that `x[i][j] = 0` changes `x`."""
    if not (isinstance(x, Tensor) and x._origin):
        return indexing.write("setitem", x, key, value)
    if isinstance(value, Tensor) and any(value is source for source in x._origin.living()):
        value = value.copy()  # the first of the writes would change it
    x._origin.assign(key, value)
    _write_alone(x, [_Indexed(key)], value)
    return x


def transposed(x: Tensor, axes: Any) -> Tensor:
    step = _Transposed(permutation(axes, x.ndim))
    return _as_view(step.read(x), x, step)


def swapped(x: Tensor, axis0: int, axis1: int) -> Tensor:
    return transposed(x, exchange(axis0, axis1, x.ndim))


def reshaped(x: Tensor, part: Tensor) -> Tensor:
    """`part` has the cells of `x`, in the same order."""
    return _as_view(part, x, _Reshaped(part.shape))
