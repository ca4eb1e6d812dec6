"""What a kernel returns, built from its program's outputs. Every way of making a call ends here."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hybrid.dispatch.complex_numbers import from_pairs
from hybrid.dispatch.placement import Wrap
from hybrid.errors import CompileError, Span, unless_ours, user_span
from hybrid.frontends.signature import PADDED_FORM, ComplexArray, Result, Returns
from hybrid.runtime.buffers import SMALLEST_ALIGNED
from hybrid.runtime.cuda.array import DeviceArray, Storage, layout_of, on_host

# It takes an output, and for each of its first axes None or the array of rank 0 that says how much is in use.
Trim = Callable[[Any, Sequence[Any]], Any]


def trimmed(array: Storage, lengths: Sequence[Storage | None]) -> Storage:
    """It is dense, and keeps no allocation alive that is much larger than itself."""
    shape = list(array.shape)
    for axis, length in enumerate(lengths):
        if length is not None:
            shape[axis] = on_host(length).item()
    part: Storage
    if isinstance(array, DeviceArray):
        layout = layout_of(array.dtype, tuple(shape), array.strides, True)
        part = DeviceArray(layout, array.address, array.device, array.stream, array.owner)
    else:
        part = array[tuple(map(slice, shape))]
    is_worth_sharing = 2 * part.size >= array.size and part.size * part.itemsize >= SMALLEST_ALIGNED
    return part if is_worth_sharing and part.flags.c_contiguous else part.copy()


def returned(
    returns: Returns,
    leaves: Sequence[Any],
    outputs: Sequence[Any],
    out: Sequence[Any] | None = None,
    wrap: Wrap | None = None,
    trim: Trim = trimmed,
) -> Any:
    """A returned argument, or `out`, is itself. A complex one is left in pairs, for whoever split it to restore."""
    if returns is None:
        return None
    if isinstance(returns, tuple):
        items = []
        for each in returns:  # a comprehension would slow every call down, by making cells of the parameters
            items.append(returned(each, leaves, outputs, out, wrap, trim))
        is_table = returns and isinstance(returns[0], Result) and returns[0].is_column
        if is_table:
            return list(zip(*items, strict=True))
        return tuple(items) if type(returns) is tuple else type(returns)(*items)  # a named tuple
    kind = returns.kind
    if given := leaves if kind == "argument" else out:
        return ComplexArray(given[returns.index]) if returns.is_complex else given[returns.index]
    value = outputs[returns.index]
    if returns.extents and returns.is_trimmed:
        value = trim(value, _lengths(returns, outputs))
        if returns.if_empty and not value.shape[0]:
            return _empty_vector(value, returns.if_empty, wrap)
    if returns.is_complex:
        value = from_pairs(wrap(value) if wrap else value, kind == "scalar")
    elif wrap:
        value = wrap(value, kind == "scalar")
    elif kind == "scalar" and isinstance(value, np.ndarray):
        value = value[()]
    return list(value) if kind == "list" else value


def _empty_vector(like: Any, name: str, wrap: Wrap | None) -> Any:
    """Of the same kind, and on the same device."""
    dtype = np.dtype(name)
    part = np.finfo(dtype).dtype if dtype.kind == "c" else dtype
    shape = (0, 2) if dtype.kind == "c" else (0,)
    if isinstance(like, DeviceArray):
        layout = layout_of(part, shape, np.empty(shape, part).strides, True)
        empty = DeviceArray(layout, like.address, like.device, like.stream, like.owner)
    elif name != "float64":  # it has that dtype already
        empty = like.reshape(shape)
    else:
        empty = like.reshape(0).astype(name) if hasattr(like, "astype") else like.reshape(0).double()
    empty = wrap(empty) if wrap else empty
    return from_pairs(empty, False) if dtype.kind == "c" else empty


def _lengths(result: Result, outputs: Sequence[Any]) -> list[Any]:
    return [None if number is None else outputs[number] for number in result.extents]


def unknown_length(name: str, span: Span | None, needed_by: str) -> CompileError:
    problem = f"the length of what {name} returns depends on data, but {needed_by} must know shapes ahead"
    return CompileError(problem, unless_ours(span) or user_span(), PADDED_FORM)
