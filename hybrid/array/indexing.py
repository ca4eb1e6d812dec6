"""Kernels that read and write the elements that an index selects, by NumPy's rules. What is read is a new tensor."""

import operator
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from hybrid.array.functions import Shape, broadcast, dtype_of, numbers_of, outline, require_broadcast
from hybrid.dispatch.kernel import Kernel, LibraryKernel, kernel
from hybrid.errors import ShapeError
from hybrid.frontends.arrays.axes import Index, are_adjacent, broadcast_index
from hybrid.frontends.script.intrinsics import const_range, grid, output_tensor
from hybrid.runtime.arrays import Operand

_ARRAYS = (Operand, np.ndarray)


class _Axis(NamedTuple):
    """How one axis of the tensor is indexed."""

    kind: str  # "whole", "slice", "number" or "array"
    follows: int = 0  # the axis of the result that it moves with. For an array, the one after the last of them
    step: int = 1


class Selection(NamedTuple):
    axes: tuple[_Axis, ...]
    positions: list[Any]  # for each axis, a slice's start, a number or an array: changing these never recompiles
    shape: Shape


@kernel
def _element(axes: tuple[_Axis, ...], positions: Any, at: Index) -> Index:
    index: Index = ()
    for k in const_range(len(axes)):
        kind, follows, step = axes[k]
        if kind == "whole":
            index += (at[follows],)
        elif kind == "slice":
            index += (positions[k] + step * at[follows],)
        elif kind == "number":
            index += (positions[k],)
        else:
            index += (positions[k][broadcast_index(positions[k].shape, at[:follows])],)
    return index


@cache
def _reader(name: str, axes: tuple[_Axis, ...]) -> Kernel:
    def reader(x: Any, positions: Any, like: Any) -> Any:
        y = output_tensor(like.shape[1:], x.dtype)
        for at in grid(y.shape):
            y[at] = x[_element(axes, positions, at)]
        return y

    return LibraryKernel(name, reader)


@cache
def _writer(name: str, axes: tuple[_Axis, ...]) -> Kernel:
    def writer(x: Any, positions: Any, like: Any, value: Any) -> Any:
        for at in grid(like.shape[1:]):
            x[_element(axes, positions, at)] = value[broadcast_index(value.shape, at)]
        return x

    return LibraryKernel(name, writer)


def _masked_fill(x: Any, mask: Any, value: Any) -> Any:
    for at in grid(x.shape):
        if mask[at[: mask.ndim]]:
            x[at] = value[()]
    return x


_MASKED_FILL = LibraryKernel("masked_fill", _masked_fill)


def is_integer(item: Any) -> bool:
    if isinstance(item, _ARRAYS):
        return not item.shape and item.dtype.kind in "iu"
    return isinstance(item, int | np.integer) and not isinstance(item, bool)


def items_of(key: Any) -> list[Any]:
    """Each item as None, Ellipsis, a slice, an int or an array."""
    items: list[Any] = []
    for item in key if isinstance(key, tuple) else (key,):
        if isinstance(item, list | tuple | range):
            item = np.asarray(item, None if len(item) else np.int64)
        if isinstance(item, int | np.integer) and not isinstance(item, bool):
            item = operator.index(item)
        elif not (item is None or item is ... or isinstance(item, slice) or _is_index_array(item)):
            kind = f"a {item.dtype} tensor" if isinstance(item, _ARRAYS) else repr(item)
            remedy = "Use integers, slices, None, `...`, and tensors of integers or bools."
            raise ShapeError(f"{kind} cannot be an index", remedy=remedy)
        items.append(item)
    return items


def _is_index_array(item: Any) -> bool:
    return isinstance(item, _ARRAYS) and (item.dtype.kind in "iu" or (item.dtype == bool and item.shape != ()))


def _is_mask(item: Any) -> bool:
    return isinstance(item, _ARRAYS) and item.dtype == bool


def _spelled_out(items: list[Any], shape: Shape) -> list[Any]:
    """One item for each axis, and any Nones. A mask becomes the positions that it picks, so its values are needed."""
    used = sum(item.ndim if _is_mask(item) else item is not None and item is not ... for item in items)
    ellipses = sum(item is ... for item in items)
    if used > len(shape) or ellipses > 1:
        problem = f"a tensor of shape {shape} is given {used} indices and {ellipses} `...`"
        raise ShapeError(problem, remedy="Give at most one index for each axis, and at most one `...`.")
    spelled: list[Any] = []
    items = items if ellipses else [*items, ...]
    for item in items:
        if _is_mask(item):
            covered = shape[sum(earlier is not None for earlier in spelled) :][: item.ndim]
            if item.shape != covered:
                raise ShapeError(f"a mask of shape {item.shape} indexes extents {covered}", remedy="Make them equal.")
            spelled += np.nonzero(np.asarray(item))
        else:
            spelled += [slice(None)] * (len(shape) - used) if item is ... else [item]
    return spelled


def selection_of(whole: Shape, key: Any) -> Selection:
    given = items_of(key)
    items = _spelled_out(given, whole)
    arrays = [item.shape for item in items if isinstance(item, _ARRAYS)]
    together = broadcast("an index", arrays)
    places = [place for place, item in enumerate(given) if isinstance(item, (int, *_ARRAYS))]
    is_placed = not arrays or not are_adjacent(places)
    shape = list(together if is_placed else ())
    arrays_end, axes, positions = len(shape), list[_Axis](), list[Any]()
    for item in items:
        if item is None:
            shape.append(1)
            continue
        extent = whole[len(axes)]
        if isinstance(item, slice):
            run = _run(item, extent)
            axes.append(_Axis("whole" if item == slice(None) else "slice", len(shape), run.step))
            positions.append(run.start)
            shape.append(len(run))
            continue
        if not is_placed:
            shape += together
            is_placed, arrays_end = True, len(shape)
        if isinstance(item, int) and not -extent <= item < extent:
            raise IndexError(f"index {item} is out of range for axis {len(axes)}, of length {extent}")
        axes.append(_Axis("number") if isinstance(item, int) else _Axis("array", arrays_end))
        positions.append(item)
    return Selection(tuple(axes), positions, tuple(shape))


def _run(item: slice, extent: int) -> range:
    if item.step is not None and not item.step:
        raise ShapeError("a slice's step cannot be zero", remedy="Use another step.")
    return range(extent)[item]


def beside(x: Any, positions: list[Any]) -> list[Any]:
    """A list or a mask has become a NumPy array, which has to go where the tensor is."""
    if not isinstance(x, Operand) or x.device == "cpu":
        return positions
    return [x.wrap(each).to(x.device) if isinstance(each, np.ndarray) else each for each in positions]


def read(name: str, x: Any, key: Any) -> Any:
    selection = selection_of(x.shape, key)
    return _reader(name, selection.axes)(x, beside(x, selection.positions), outline(selection.shape))


def write(name: str, x: Any, key: Any, value: Any) -> Any:
    if not isinstance(value, _ARRAYS):
        value = numbers_of(value, dtype_of(name, x.dtype))  # Python's go straight to the dtype, which an int has to fit
        value = beside(x, [value])[0] if value.ndim else value
    if _is_mask(key) and key.shape == x.shape[: key.ndim] and not value.ndim:
        return _MASKED_FILL(x, *beside(x, [key]), value)  # it needs no positions, so the mask may be traced
    selection = selection_of(x.shape, key)
    extra = max(value.ndim - len(selection.shape), 0)
    if extra and set(value.shape[:extra]) == {1}:
        value = value.reshape(value.shape[extra:])
    require_broadcast(name, value.shape, selection.shape)
    return _writer(name, selection.axes)(x, beside(x, selection.positions), outline(selection.shape), value)
