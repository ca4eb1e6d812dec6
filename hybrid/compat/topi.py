"""The commonest operators of TOPI, as plain tensor expressions. Its schedules are not needed: the planner schedules."""

import builtins
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import accumulate
from typing import Any

from hybrid import te, tir
from hybrid.errors import ShapeError, user_span
from hybrid.frontends.arrays.axes import (
    Order,
    expansion,
    flat_index,
    normalized_axis,
    permutation,
    picked,
    reduction,
    sorted_axes,
    squeezing,
    unpicked,
    unravel_index,
)
from hybrid.frontends.te.tensor import broadcast_element, broadcast_shape, elementwise
from hybrid.frontends.tir.datatypes import element_of
from hybrid.frontends.tir.expr import as_expr, as_exprs, literal, truth
from hybrid.frontends.tir.simplify import simplify

_UNARY = "abs ceil cos erf exp floor isnan log log2 log10 round rsqrt sigmoid sin sqrt tan tanh trunc"
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(tir, name) for name in f"{_UNARY} add subtract multiply power".split()},
    "divide": tir.div,
    "floor_divide": tir.floordiv,
    "mod": tir.truncmod,
    "floor_mod": tir.floormod,
    "maximum": tir.max,
    "minimum": tir.min,
    "negative": operator.neg,
    "identity": operator.pos,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "logical_and": tir.all,
    "logical_or": tir.any,
    "where": lambda condition, x, y: tir.Select(truth(condition), x, y),
    "clip": lambda x, low, high: tir.max(tir.min(x, _bound(high, x)), _bound(low, x)),
}

BROADCAST, COMM_REDUCE, ELEMWISE, INJECTIVE = "broadcast", "comm_reduce", "elemwise", "injective"  # for `tag=`

__all__ = ["cast", "full", "full_like", "matmul", "max", "min", "prod", "sum"]
__all__ += ["broadcast_to", "concatenate", "expand_dims", "reshape", "squeeze", "transpose"]
__all__ += _ELEMENTWISE


def _bound(value: Any, x: Any) -> Any:
    """TOPI's `clip` gives a number the dtype of the tensor. One that is out of that range widens the result."""
    number, dtype = literal(value), as_expr(x).dtype
    return tir.const(number, dtype) if number is not None and element_of(dtype).holds(number) else value


def get_const_int(expr: object) -> int:
    return operator.index(simplify(expr))  # type: ignore[arg-type]


def get_const_tuple(in_tuple: Sequence[object]) -> tuple[Any, ...]:
    """Python's ints, where the items are constants."""
    return tuple(each.value if isinstance(each, tir.IntImm) else each for each in map(simplify, in_tuple))


globals().update({name: partial(elementwise, name, rule) for name, rule in _ELEMENTWISE.items()})


def cast(x: Any, dtype: object) -> Any:
    return elementwise("cast", partial(tir.cast, dtype=dtype), x)


def full(shape: Any, dtype: object, fill_value: object) -> Any:
    return te.compute(shape, lambda *_: tir.cast(fill_value, dtype), "T_full")


def full_like(x: te.Tensor, fill_value: object) -> Any:
    return full(x.shape, x.dtype, fill_value)


def broadcast_to(data: te.Tensor, shape: Any) -> Any:
    if not tir.structural_equal(broadcast_shape(shape, data.shape), as_exprs(shape)):
        raise ShapeError(f"cannot broadcast {data.shape} to {shape}", user_span(), "Only an extent of 1 can grow.")
    return te.compute(shape, lambda *at: broadcast_element(data, at), "T_broadcast_to")


def _reduced(reducer: Callable[..., Any], data: te.Tensor, axis: Any = None, keepdims: bool = False) -> Any:
    folded = {each: te.reduce_axis((0, data.shape[each]), f"k{each}") for each in sorted_axes(axis, data.ndim)}
    order = reduction(tuple(folded), data.ndim, keepdims)

    def element(*at: tir.Var) -> Any:
        indices = (folded.get(each, index) for each, index in enumerate(unpicked(at, order, data.ndim)))
        return reducer(data(*indices), list(folded.values()))

    return te.compute(picked(tuple(data.shape), order), element, f"{data.name}_red")


_PRODUCT = te.comm_reducer(operator.mul, partial(tir.const, 1), "prod")
sum, max, min, prod = (partial(_reduced, reducer) for reducer in (te.sum, te.max, te.min, _PRODUCT))


def _rearranged(a: te.Tensor, order: Order, name: str) -> Any:
    return te.compute(picked(tuple(a.shape), order), lambda *at: a(*unpicked(at, order, a.ndim)), name)


def transpose(a: te.Tensor, axes: Any = None) -> Any:
    return _rearranged(a, permutation(axes, a.ndim), "T_transpose")


def expand_dims(a: te.Tensor, axis: int, num_newaxis: int = 1) -> Any:
    place = normalized_axis(axis, a.ndim + 1)
    return _rearranged(a, expansion([*range(place, place + num_newaxis)], a.ndim), "T_expand_dims")


def squeeze(a: te.Tensor, axis: Any = None) -> Any:
    return _rearranged(a, squeezing(axis, get_const_tuple(a.shape)), "T_squeeze")


def concatenate(a_tuple: Sequence[te.Tensor], axis: int = 0) -> Any:
    first, *others = a_tuple
    along = normalized_axis(axis, first.ndim)
    for other in others:
        gaps = [
            simplify(a - b) for each, (a, b) in enumerate(zip(first.shape, other.shape, strict=False)) if each != along
        ]
        if other.ndim != first.ndim or any(isinstance(gap, tir.IntImm) and gap for gap in gaps):
            raise ShapeError(f"cannot join {first.shape} and {other.shape}", user_span(), "Make the other axes agree.")
    *starts, total = accumulate((part.shape[along] for part in a_tuple), initial=tir.const(0))

    def element(*at: tir.Var) -> Any:
        value = first(*at)
        for part, start in zip(others, starts[1:], strict=True):
            value = tir.if_then_else(at[along] >= start, part(*at[:along], at[along] - start, *at[along + 1 :]), value)
        return value

    return te.compute([*first.shape[:along], simplify(total), *first.shape[along + 1 :]], element, "T_concat")


def reshape(a: te.Tensor, newshape: Any) -> Any:
    shape = as_exprs(newshape)
    excess = simplify(reduce(operator.mul, shape, 1) - reduce(operator.mul, a.shape, 1))
    if isinstance(excess, tir.IntImm) and excess:
        raise ShapeError(f"cannot reshape {a.shape} to {shape}", user_span(), "Keep the number of elements.")
    old = get_const_tuple(a.shape)
    return te.compute(shape, lambda *at: a(*unravel_index(flat_index(at, tuple(shape)), old)), "T_reshape")


def matmul(a: te.Tensor, b: te.Tensor, transp_a: bool = False, transp_b: bool = False) -> Any:
    left, right = (-1 if transposed else 1 for transposed in (transp_a, transp_b))
    (rows, inner), (other, columns) = a.shape[::left], b.shape[::right]
    if isinstance(excess := simplify(inner - other), tir.IntImm) and excess:
        raise ShapeError(f"cannot multiply {a.shape} by {b.shape}", user_span(), "Make the inner extents agree.")
    k = te.reduce_axis((0, inner), "k")
    return te.compute((rows, columns), lambda i, j: te.sum(a[(i, k)[::left]] * b[(k, j)[::right]], k), "T_matmul")


def blas_matmul(lhs: te.Tensor, rhs: te.Tensor, transa: bool = False, transb: bool = False) -> Any:
    return matmul(lhs, rhs, transa, transb)


def dense(data: te.Tensor, weight: te.Tensor, bias: te.Tensor | None = None) -> Any:
    product = matmul(data, weight, transp_b=True)
    return product if bias is None else elementwise("dense", tir.add, product, bias)


def relu(x: te.Tensor) -> Any:
    return elementwise("relu", tir.max, x, tir.const(0, x.dtype))


def softmax(x: te.Tensor, axis: int = -1) -> Any:
    powers = elementwise("softmax_exp", lambda value, top: tir.exp(value - top), x, max(x, axis, keepdims=True))
    return elementwise("softmax_norm", tir.div, powers, sum(powers, axis, keepdims=True))


def pad(data: te.Tensor, pad_before: Any, pad_after: Any = None, pad_value: Any = 0.0, name: str = "PadInput") -> Any:
    axes = list(zip(pad_before, data.shape, pad_after or pad_before, strict=True))

    def element(*at: tir.Var) -> Any:
        indices = [index - before for index, (before, _, _) in zip(at, axes, strict=True)]
        inside = (tir.all(index >= 0, index < extent) for index, extent in zip(indices, data.shape, strict=True))
        return tir.if_then_else(tir.all(True, *inside), data(*indices), tir.cast(pad_value, data.dtype))

    return te.compute([simplify(builtins.sum(parts)) for parts in axes], element, name)
