"""NumPy makes a float64 vector of an empty list, whatever its items would have been.

An array that a kernel makes of a list has the dtype and rank of its items. Wherever that could be seen, the kernel
first checks that the list had any. Its length and elements show nothing, and a caller is given NumPy's empty vector.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hybrid.frontends.arrays.catalogue import METHODS
from hybrid.frontends.element_types import ElementType
from hybrid.frontends.script.context import Context
from hybrid.frontends.script.values import Static, Value, View, nested
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.transforms.passes.simplify import simplify_expr

_FAULT = ir.Fault(
    ValueError,
    "this list is empty, so NumPy makes it a vector of float64, and the kernel has compiled it for its items",
    "Give its dtype, as in `np.array(found, np.int64)`. For pairs, add `.reshape(-1, 2)`.",
)
_COUNTING = (len, enumerate, zip, reversed)
_COPYING = (np.array, np.asarray, np.copy, np.sort, METHODS["copy"])
_CASTING = (np.array, METHODS["astype"])
_RESHAPING = (np.reshape, np.ravel, METHODS["reshape"], METHODS["ravel"], METHODS["flatten"])


def note(context: Context, array: View, if_empty: ElementType) -> View:
    """Where the array has no rows, NumPy's is a vector of this dtype."""
    length, is_alike = array.shape[0], len(array.shape) == 1 and array.dtype is if_empty
    if not (is_alike or context.frame.is_hidden or _has_items(context, length) == build.TRUE):
        context.of_lists[array.buffer] = array, if_empty
    return array


def _has_items(context: Context, length: ir.Expr) -> ir.Expr:
    return simplify_expr(build.op("ne", length, build.ZERO), context.ranges)


def require_items(context: Context, *values: object) -> None:
    """Before a use that shows their dtypes or ranks. The library's own uses were checked at the user's call of it."""
    if context.of_lists and not (context.frames and context.frame.is_hidden):
        for view in nested(values):
            if isinstance(view, View) and not view.remap and view.buffer in context.of_lists:
                length = context.of_lists[view.buffer][0].shape[0]
                context.writer.emit(ir.Assert(_has_items(context, length), _FAULT, span=context.span))


def has_rows(context: Context, view: View) -> bool:
    """Whether its rank is in doubt."""
    return view.buffer in context.of_lists and len(context.of_lists[view.buffer][0].shape) > 1


def dtype_if_empty(context: Context, value: Value) -> ElementType | None:
    """None unless it is the whole of such an array."""
    array, dtype = context.of_lists.get(value.buffer, (None, None)) if isinstance(value, View) else (None, None)
    return dtype if value == array else None


def call(
    context: Context, target: Any, args: Sequence[Value], named: Mapping[str, Value], translate: Callable[[], Value]
) -> Value:
    """A call of one of NumPy's or Python's functions. A few of them hand the doubt on to their result, or settle it."""
    if target in _COUNTING:
        return translate()
    if args and isinstance(array := args[0], View) and (if_empty := dtype_if_empty(context, array)):
        others = [*args[1:], *named.values()]
        if target in _RESHAPING and array.dtype is if_empty:
            return translate()
        is_cast = target in _CASTING and len(others) == 1 and named.keys() <= {"dtype"} and others != [Static(None)]
        if is_cast or (target in _COPYING and not others):
            result = translate()
            assert isinstance(result, View)
            return note(context, result, result.dtype if is_cast else if_empty)
    require_items(context, *args, *named.values())
    return translate()
