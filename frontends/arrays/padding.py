"""`np.pad`, as one loop nest that can be fused into its reader. The planner peels the margins off its rows."""

from typing import Any

import numpy as np

from hybrid.errors import ShapeError
from hybrid.frontends.arrays import primitives
from hybrid.frontends.arrays.axes import Index, Integer, is_surely
from hybrid.frontends.arrays.primitives import astype, compile_time, implements, require, room, zeros_within


@implements(np.pad)
def _pad(array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Any:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        primitives.unsupported("this mode of `pad` is not supported", "Use constant, edge, reflect, symmetric or wrap.")
    is_zero = primitives.is_python_int(constant_values) and constant_values == 0
    require(mode == "constant" or is_zero, "`constant_values` needs the constant mode", "Leave it out.")
    if isinstance(pad_width, np.ndarray):
        primitives.unsupported("the widths of `pad` cannot be an array here", "Give a tuple, as in `(w[0], w[1])`.")
    source = np.asarray(array)
    widths = _pairs(pad_width, source.ndim)
    for extent, (before, after) in zip(source.shape, widths, strict=True):
        require(min(before, after) >= 0, "the widths {} are negative", "Use a slice to cut an array.", widths)
        fits = mode == "constant" or extent > 0 or before + after == 0
        require(fits, "an empty axis cannot be extended", "Use the constant mode.")
    result = zeros_within(_widened(source.shape, widths), _widened(room(source), widths), source.dtype)
    if mode == "constant":
        _fill(result, source, widths, astype(constant_values, source.dtype))
    else:
        for at in np.ndindex(result.shape):
            result[at] = source[tuple(_origin(mode, *each) for each in zip(at, source.shape, widths, strict=True))]
    return result


@compile_time
def _pairs(widths: Integer, rank: int) -> Index:
    try:
        return tuple(map(tuple, np.broadcast_to(np.array(widths, object), (max(rank, 1), 2))[:rank]))
    except ValueError:
        raise ShapeError(f"the widths {widths} do not suit rank {rank}", remedy="Give a pair for each axis.") from None


@compile_time
def _widened(shape: Index, widths: Index) -> Index:
    return tuple(before + extent + after for extent, (before, after) in zip(shape, widths, strict=True))


def _fill(result: Any, source: Any, widths: Any, constants: Any) -> None:
    """A corner has the constant of the last axis that it lies outside."""
    sides = np.broadcast_to(constants, (max(source.ndim, 1), 2)) if np.ndim(constants) else None
    for at in np.ndindex(result.shape):
        index = tuple(position - before for position, (before, _) in zip(at, widths, strict=True))
        value, is_inside = constants if sides is None else sides[0, 0], True
        for axis, position in enumerate(index):
            is_inside = is_inside and 0 <= position < source.shape[axis]
            if sides is not None:
                value = sides[axis, 0] if position < 0 else sides[axis, 1] if position >= source.shape[axis] else value
        result[at] = source[index] if is_inside else value


def _origin(mode: Any, place: Any, extent: Any, width: Any) -> Any:
    """The position along one axis of the element that is copied to a place."""
    position = place - width[0]
    if is_surely(width[0], 0) and is_surely(width[1], 0):
        return position
    if mode == "wrap":
        position = position if 0 <= position < extent else position % max(extent, 1)
    elif mode != "edge":
        repeated = 1 if mode == "symmetric" else 0  # whether the edge is in the mirror image too
        period = max(2 * (extent - 1 + repeated), 1)
        turn = position % period
        position = position if 0 <= position < extent else min(turn, period - repeated - turn)
    return min(max(position, 0), extent - 1)  # in the other modes too, since it proves the index in range
