"""Reading and writing parts of a tensor, by NumPy's rules for an index. A part that is read is a new tensor."""

import operator
from functools import cache
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from hybrid.array.tensor import Tensor
from hybrid.dispatch.kernel import Kernel, LibraryKernel, kernel
from hybrid.errors import ShapeError
from hybrid.frontends.arrays.axes import Index, broadcast_index
from hybrid.frontends.arrays.primitives import require_same_kind
from hybrid.frontends.script.intrinsics import const_range, grid, output_tensor
from hybrid.frontends.script.promotion import Scalar, ScalarType, common_type
from hybrid.ir.dtypes import DType, promote
from hybrid.ops.operands import Array, Shape, array, broadcast, dtype_of, integers, outline, require_broadcast


class _Axis(NamedTuple):
    """How one axis of the tensor is indexed."""

    kind: str  # "whole", "slice", "number" or "array"
    follows: int = 0  # the axis of the part that it moves with. For an array, the one after the last of them
    step: int = 1


class _Part(NamedTuple):
    axes: tuple[_Axis, ...]
    positions: list[Any]  # for each axis, a slice's start, a number or an array: changing these never recompiles
    shape: Shape


@kernel
def _cell(axes: tuple[_Axis, ...], positions: Any, at: Index) -> Index:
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
            y[at] = x[_cell(axes, positions, at)]
        return y

    return LibraryKernel(name, reader)


@cache
def _writer(name: str, axes: tuple[_Axis, ...], sign: int) -> Kernel:
    """With a sign of 1 or -1, the value is added or subtracted."""

    def writer(x: Any, positions: Any, like: Any, value: Any) -> Any:
        for at in grid(like.shape[1:]):
            cell, new = _cell(axes, positions, at), value[broadcast_index(value.shape, at)]
            x[cell] = x[cell] + new if sign > 0 else x[cell] - new if sign < 0 else new
        return x

    return LibraryKernel(name, writer)


@kernel
def masked_fill(x: Any, mask: Any, value: Any) -> Any:
    for at in grid(x.shape):
        if mask[at[: mask.ndim]]:
            x[at] = value[()]
    return x


def items_of(key: Any) -> list[Any]:
    """Each item as None, Ellipsis, a slice, an int or an array."""
    items: list[Any] = []
    for item in key if isinstance(key, tuple) else (key,):
        if isinstance(item, list | tuple | range):
            item = np.asarray(item, None if len(item) else np.int64)
        if isinstance(item, int | np.integer) and not isinstance(item, bool):
            item = operator.index(item)
        elif not (item is None or item is ... or isinstance(item, slice) or _is_index_array(item)):
            kind = f"a {item.dtype} tensor" if isinstance(item, Tensor | np.ndarray) else repr(item)
            remedy = "Use integers, slices, None, `...`, and tensors of integers or bools."
            raise ShapeError(f"{kind} cannot be an index", remedy=remedy)
        items.append(item)
    return items


def _is_index_array(item: Any) -> bool:
    return isinstance(item, Tensor | np.ndarray) and (item.dtype.kind in "iu" or (item.dtype == bool and item.ndim > 0))


def _is_mask(item: Any) -> TypeGuard[Array]:
    return isinstance(item, Tensor | np.ndarray) and item.dtype == bool


def _spelled_out(items: list[Any], shape: Shape) -> list[Any]:
    """One item for each axis, and any Nones. A mask becomes the positions that it picks, so its values are needed."""
    used = sum(item.ndim if _is_mask(item) else item is not None and item is not ... for item in items)
    ellipses = sum(item is ... for item in items)
    if used > len(shape) or ellipses > 1:
        problem = f"a tensor of shape {shape} is given {used} indices and {ellipses} `...`"
        raise ShapeError(problem, remedy="Give at most one index for each axis, and at most one `...`.")
    spelled: list[Any] = []
    for item in items if ellipses else [*items, ...]:
        if _is_mask(item):
            covered = shape[sum(earlier is not None for earlier in spelled) :][: item.ndim]
            if item.shape != covered:
                raise ShapeError(f"a mask of shape {item.shape} indexes extents {covered}", remedy="Make them equal.")
            spelled += np.nonzero(np.asarray(item))
        else:
            spelled += [slice(None)] * (len(shape) - used) if item is ... else [item]
    return spelled


def _part(whole: Shape, key: Any) -> _Part:
    given = items_of(key)
    items = _spelled_out(given, whole)
    arrays = [item.shape for item in items if isinstance(item, Tensor | np.ndarray)]
    together = broadcast("an index", arrays)
    # The arrays' axes take the place of the first of them, unless something stands between them: then they go first.
    places = [place for place, item in enumerate(given) if isinstance(item, int | Tensor | np.ndarray)]
    is_placed = not arrays or places[-1] - places[0] >= len(places)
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
    return _Part(tuple(axes), positions, tuple(shape))


def _run(item: slice, extent: int) -> range:
    if item.step is not None and not item.step:
        raise ShapeError("a slice's step cannot be zero", remedy="Use another step.")
    return range(extent)[item]


def beside(x: Array, positions: list[Any]) -> list[Any]:
    """A list or a mask has become a NumPy array, which has to go where the tensor is."""
    if not isinstance(x, Tensor) or x.device == "cpu":
        return positions
    return [Tensor(each).to(x.device) if isinstance(each, np.ndarray) else each for each in positions]


def read(name: str, x: Array, key: Any) -> Any:
    part = _part(x.shape, key)
    return _reader(name, part.axes)(x, beside(x, part.positions), outline(part.shape))


def write(name: str, x: Any, key: Any, value: Any, sign: int = 0) -> Any:
    if not isinstance(x, Tensor | np.ndarray):
        raise ShapeError(f"{name} cannot change a {type(x).__name__}", remedy="Pass a Tensor or a Parameter.")
    if sign:
        require_same_kind(_sum_dtype(name, x, value), x.dtype)
    if not isinstance(value, Tensor | np.ndarray):
        value = _literal(name, value, x)
    elif value is x:
        value = value.copy()  # a kernel's written argument may have no second name
    if _is_mask(key) and key is not x and key.shape == x.shape[: key.ndim] and not value.ndim:
        return masked_fill(x, key, value)  # which needs no positions, so the mask can be a traced tensor
    part = _part(x.shape, key)
    require_broadcast(name, value.shape, part.shape)
    return _writer(name, part.axes, sign)(x, beside(x, part.positions), outline(part.shape), value)


def _sum_dtype(name: str, x: Array, value: Any) -> DType:
    if type(value) in (bool, int, float):
        return common_type(ScalarType(dtype_of(name, x.dtype)), Scalar.of(value).type).dtype
    return promote(dtype_of(name, x.dtype), dtype_of(name, array(value).dtype))


def _literal(name: str, value: Any, x: Array) -> Array:
    """Python's numbers go straight to the dtype, which an int has to fit."""
    literal = Tensor(value, dtype_of(name, x.dtype))
    return literal.to(x.device) if isinstance(x, Tensor) else literal.asnumpy()


def assign(variable: Any, value: Any) -> Any:
    return write("assign", variable, ..., value)


def assign_add(variable: Any, value: Any) -> Any:
    return write("assign_add", variable, ..., value, sign=1)


def assign_sub(variable: Any, value: Any) -> Any:
    return write("assign_sub", variable, ..., value, sign=-1)


def window(x: Any, begin: Any, size: Any) -> Any:
    """MindSpore's `slice`. A size of -1 reaches the end of its axis."""
    x, starts, sizes = array(x), integers("slice", "begin", begin), integers("slice", "size", size)
    stops = [end if count == -1 else start + count for start, count, end in zip(starts, sizes, x.shape, strict=False)]
    fits = all(0 <= start <= stop <= end for start, stop, end in zip(starts, stops, x.shape, strict=False))
    if not (fits and len(starts) == len(sizes) == x.ndim):
        problem = f"slice cannot take the size {sizes} at {starts} from the shape {x.shape}"
        raise ShapeError(problem, remedy="Give a start and a size for each axis, which stay inside it.")
    return read("slice", x, tuple(map(slice, starts, stops)))


def strided_slice(x: Any, begin: Any, end: Any, strides: Any) -> Any:
    bounds = [integers("strided_slice", "bound", each) for each in (begin, end, strides)]
    if len(set(map(len, bounds))) > 1:
        raise ShapeError(f"strided_slice is given {begin}, {end} and {strides}", remedy="Make them one length.")
    return read("strided_slice", array(x), tuple(map(slice, *bounds)))
