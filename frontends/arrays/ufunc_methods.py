"""`reduce`, `accumulate`, `outer` and `at`, for each of NumPy's ufuncs of two operands."""

from typing import Any

import numpy as np

from hybrid.frontends.arrays import primitives
from hybrid.frontends.arrays.axes import Index, Order, broadcast_shape, sorted_axes
from hybrid.frontends.arrays.primitives import CastingError, compile_time, element, implements, rearranged, require
from hybrid.frontends.arrays.reductions import count, fold, reduce_blocks
from hybrid.frontends.arrays.scans import scan
from hybrid.frontends.arrays.ufuncs import cast
from hybrid.frontends.element_types import element_type

# These have functions of their own, which sum in NumPy's order or start from a value that suits SIMD lanes.
_AS_FUNCTIONS: dict[Any, Any] = {np.add: np.sum, np.multiply: np.prod, np.maximum: np.max, np.minimum: np.min}
_AS_FUNCTIONS |= {np.fmax: np.nanmax, np.fmin: np.nanmin}
_IDEMPOTENT = (np.maximum, np.minimum, np.fmax, np.fmin)


@compile_time
def _total_type(ufunc: np.ufunc, operand: Any, asked: Any) -> Any:
    """The dtype in which NumPy folds an array of this one."""
    signature = (None if asked is None else element_type(asked).numpy, None, None)
    try:
        return ufunc.resolve_dtypes((None, operand, None), signature=signature, casting="unsafe", reduction=True)[0]
    except TypeError:
        raise CastingError(f"`{ufunc.__name__}` cannot fold {operand}", remedy="Cast it with `astype`.") from None


@compile_time
def _identity(ufunc: np.ufunc, dtype: Any) -> Any:
    return None if ufunc.identity is None else np.array(ufunc.identity).astype(dtype)[()]


@compile_time
def _function_for(ufunc: np.ufunc) -> Any:
    return _AS_FUNCTIONS.get(ufunc)


def _reduce(ufunc: Any, a: Any, axis: Any, dtype: Any, keepdims: Any, initial: Any) -> Any:
    kind, function = _total_type(ufunc, a.dtype, dtype), _function_for(ufunc)
    folded = sorted_axes(axis if a.ndim else None, a.ndim)
    a = np.asarray(cast(a, kind))
    if function is not None and initial is None:
        return cast(function(a, folded, keepdims=keepdims), kind)
    is_ordered = ufunc.identity is None and ufunc not in _IDEMPOTENT
    require(not is_ordered or len(folded) < 2, "the order of these terms matters", "Reduce along one axis.")
    start = _identity(ufunc, kind) if initial is None else primitives.astype(initial, kind)
    if start is not None:
        return reduce_blocks(fold, a, folded, keepdims, kind, ufunc, start)
    require(count(a, folded), "this reduction of no terms has no value", "Give `initial`.", if_reached=True)
    return reduce_blocks(_fold_from_first, a, folded, keepdims, kind, ufunc, is_ordered)


def _fold_from_first(block: Any, ufunc: Any, is_ordered: Any) -> Any:
    total = element(block, (0,) * block.ndim)
    if not is_ordered:
        return fold(block, ufunc, total)
    if block.ndim:
        for k in range(1, len(block)):
            total = ufunc(total, element(block, (k,)))
    return total


@compile_time
def _followed_by(rank: int, new: int) -> Order:
    return (*range(rank), *[None] * new)


def _at(ufunc: Any, a: Any, indices: Any, b: Any) -> None:
    """The copies are for operands that share memory with `a`. Where none does, fusion removes them."""
    keys = tuple(np.array(each) for each in (indices if isinstance(indices, tuple) else (indices,)))
    require(len(keys) <= a.ndim, "there are too many indices for rank {}", "Give one for each axis.", a.ndim)
    shape: Index = ()
    for key in keys:
        if key.dtype.kind not in ("i", "u"):
            primitives.unsupported("`at` needs integer indices", "Turn a mask into them with `np.nonzero`.")
        shape = broadcast_shape(shape, key.shape)
    rest = a.shape[len(keys) :]
    keys, values = tuple(np.broadcast_to(key, shape) for key in keys), np.broadcast_to(np.array(b), shape + rest)
    for i in np.ndindex(shape):
        row = tuple(key[i] for key in keys)
        for j in np.ndindex(rest):
            a[row + j] = a.dtype.type(ufunc(a[row + j], values[i + j]))  # `cast` would hide that it is a reduction


def _give_methods(ufunc: Any) -> None:
    @implements(ufunc.reduce)
    def reduce(array: Any, axis: Any = 0, dtype: Any = None, *, keepdims: Any = False, initial: Any = None) -> Any:
        return _reduce(ufunc, np.asarray(array), axis, dtype, keepdims, initial)

    @implements(ufunc.accumulate)
    def accumulate(array: Any, axis: Any = 0, dtype: Any = None) -> Any:
        array = np.asarray(array)
        kind = _total_type(ufunc, array.dtype, dtype)
        return scan(ufunc, cast(array, kind), axis, kind)

    @implements(ufunc.outer)
    def outer(A: Any, B: Any, /) -> Any:
        left, right = np.asarray(A), np.asarray(B)
        return ufunc(rearranged(left, _followed_by(left.ndim, right.ndim)), right)

    @implements(ufunc.at)
    def at(a: Any, indices: Any, b: Any, /) -> None:
        _at(ufunc, a, indices, b)


for _ufunc in dict.fromkeys(each for each in vars(np).values() if isinstance(each, np.ufunc)):
    if (_ufunc.nin, _ufunc.nout, _ufunc.signature) == (2, 1, None):
        _give_methods(_ufunc)
