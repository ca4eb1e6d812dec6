"""NumPy's functions and methods of whole tensors, written in the language. `k.interpret` runs these too.

An operand such as `a * b` reaches them unevaluated, so `cell` reads it without a tensor in between.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from hybrid.frontends.script.intrinsics import allocate, grid, inf, ninf
from hybrid.frontends.script.promotion import Scalar, join
from hybrid.frontends.script.scalar_rules import convert
from hybrid.ir.dtypes import DType


# The translator knows these four by identity.
def require(condition: Any, problem: str, remedy: str) -> None:
    """Refuses the call unless something holds that is known while compiling."""
    if not condition:
        raise ValueError(problem)


def cell(tensor: Any, at: Any) -> Any:
    return tensor[at]


def copy(a: Any, dtype: Any = None) -> Any:
    kind = DType.of(np.asarray(a).dtype if dtype is None else dtype)
    return np.array(convert(a, kind)) if isinstance(a, np.ndarray) else convert(a, kind)


def where(condition: Any, x: Any, y: Any, /) -> Any:
    dtype = join(*(Scalar.of(each.dtype.type(0) if hasattr(each, "dtype") else each).type for each in (x, y))).dtype
    return np.where(condition, convert(x, dtype), convert(y, dtype))[()]


def _zeros(shape: Any, dtype: Any = "float64") -> Any:
    return allocate(shape, dtype)


def _ones(shape: Any, dtype: Any = "float64") -> Any:
    return _full(shape, 1, dtype)


def _full(shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    tensor = allocate(shape, copy(fill_value).dtype if dtype is None else dtype)
    tensor[...] = fill_value
    return tensor


def _zeros_like(a: Any, dtype: Any = None) -> Any:
    return allocate(a.shape, a.dtype if dtype is None else dtype)


def _ones_like(a: Any, dtype: Any = None) -> Any:
    return _full_like(a, 1, dtype)


def _full_like(a: Any, fill_value: Any, dtype: Any = None) -> Any:
    return _full(a.shape, fill_value, a.dtype if dtype is None else dtype)


def _fill(a: Any, value: Any) -> None:
    a[...] = value


def _clip(a: Any, min: Any = None, max: Any = None) -> Any:
    raised = a if min is None else np.maximum(a, min)
    return raised if max is None else np.minimum(raised, max)


def _clip_function(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    return _clip(a, min if a_min is None else a_min, max if a_max is None else a_max)


def _count(a: Any, axis: Any) -> Any:
    """The number of terms in each result of a reduction."""
    require(axis is None or axis in tuple(range(-a.ndim, a.ndim)), "the axis is out of range", "Give one, or none.")
    return a.size if axis is None else a.shape[axis]


def _fold(combine: Any, start: Any, a: Any, axis: Any, keepdims: Any = False) -> Any:
    length = _count(a, axis)
    if axis is None or a.ndim == 1:
        total = start
        for at in grid(a.shape):
            total = combine(total, cell(a, at))
        return _full((1,) * a.ndim, total, start.dtype) if keepdims else total
    axis %= a.ndim
    kept = (0,) if keepdims else ()
    totals = allocate(a.shape[:axis] + (1,) * len(kept) + a.shape[axis + 1 :], start.dtype)
    for at in grid(a.shape[:axis] + a.shape[axis + 1 :]):
        total = start
        for k in range(length):
            total = combine(total, cell(a, (*at[:axis], k, *at[axis:])))
        totals[at[:axis] + kept + at[axis:]] = total
    return totals


def _widened(number: Any, dtype: Any) -> Any:
    """NumPy sums and multiplies integers in 64 bits."""
    if dtype.kind == "u":
        return np.uint64(number)
    return np.int64(number) if dtype.kind in ("b", "i") else dtype.type(number)


def _add(a: Any, b: Any) -> Any:
    return a + b


def _multiply(a: Any, b: Any) -> Any:
    return a * b


def _sum(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return _fold(_add, _widened(0, a.dtype), a, axis, keepdims)


def _prod(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return _fold(_multiply, _widened(1, a.dtype), a, axis, keepdims)


def _mean(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    zero = np.float64(0) if a.dtype.kind in ("b", "i", "u") else a.dtype.type(0)
    return _fold(_add, zero, a, axis, keepdims) / _count(a, axis)


def _var(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: Any = False) -> Any:
    deviations = a - _mean(a, axis, keepdims=True)
    return _sum(deviations**2, axis, keepdims=keepdims) / (_count(a, axis) - ddof)


def _std(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: Any = False) -> Any:
    return np.sqrt(_var(a, axis, ddof=ddof, keepdims=keepdims))


def _max(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    if _count(a, axis) == 0:
        raise ValueError("an empty tensor has no greatest value")
    return _fold(max, ninf(a.dtype), a, axis, keepdims)


def _min(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    if _count(a, axis) == 0:
        raise ValueError("an empty tensor has no least value")
    return _fold(min, inf(a.dtype), a, axis, keepdims)


def _any(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return _fold(max, np.False_, a != 0, axis, keepdims)


def _all(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return _fold(min, np.True_, a != 0, axis, keepdims)


def _first_position(a: Any, extreme: Any) -> Any:
    require(a.ndim == 1, "argmax and argmin take a vector", "Loop over the other axes.")
    values, length = a, a.size
    wanted, position = extreme(values), length
    for k in range(length):
        position = min(position, k if values[k] == wanted or values[k] != values[k] else length)
    return np.int64(position)


def _argmax(a: Any) -> Any:
    return _first_position(a, _max)


def _argmin(a: Any) -> Any:
    return _first_position(a, _min)


def _norm(x: Any) -> Any:
    return np.sqrt(_sum((x * 1.0) ** 2))


def matmul(a: Any, b: Any) -> Any:
    require(0 < a.ndim < 3 and 0 < b.ndim < 3, "a product takes vectors and matrices", "Loop over the other axes.")
    if a.shape[-1] != b.shape[0]:
        raise ValueError("the shapes of a product's operands do not match")
    dtype = np.result_type(a.dtype, b.dtype)
    if a.ndim == b.ndim == 1:
        return _fold(_add, dtype.type(0), a * b, None)
    left, right = a, b
    product = allocate(left.shape[:-1] + right.shape[1:], dtype)
    for at in grid(product.shape):
        for k in range(right.shape[0]):
            product[at] += left[(*at[: left.ndim - 1], k)] * right[(k, *at[left.ndim - 1 :])]
    return product


def _outer(a: Any, b: Any) -> Any:
    require(a.ndim == b.ndim == 1, "outer takes two vectors", "Broadcast them with `None` indices.")
    return a[:, None] * b


def _logaddexp(a: Any, b: Any, /) -> Any:
    """Equal operands may be infinite."""
    return np.maximum(a, b) + np.log1p(np.exp(-abs(where(a == b, 0, a - b))))


def _arange(*bounds: Any, dtype: Any = "int64") -> Any:
    counts = allocate(len(range(*bounds)), dtype)
    for k, count in enumerate(range(*bounds)):
        counts[k] = count
    return counts


METHODS: dict[str, Callable[..., Any]] = {
    "sum": _sum,
    "prod": _prod,
    "mean": _mean,
    "var": _var,
    "std": _std,
    "max": _max,
    "min": _min,
    "any": _any,
    "all": _all,
    "argmax": _argmax,
    "argmin": _argmin,
    "dot": matmul,
    "clip": _clip,
    "copy": copy,
    "astype": copy,
    "fill": _fill,
}
DEFINED_AS: dict[object, Callable[..., Any]] = {
    **{getattr(np, name): method for name, method in METHODS.items() if hasattr(np, name)},
    np.zeros: _zeros,
    np.empty: _zeros,
    np.ones: _ones,
    np.full: _full,
    np.arange: _arange,
    np.zeros_like: _zeros_like,
    np.empty_like: _zeros_like,
    np.ones_like: _ones_like,
    np.full_like: _full_like,
    np.amax: _max,
    np.amin: _min,
    np.linalg.norm: _norm,
    np.matmul: matmul,
    np.where: where,
    np.array: copy,
    np.clip: _clip_function,
    np.outer: _outer,
    np.logaddexp: _logaddexp,
}


def is_written_in_the_language(function: Any) -> bool:
    return getattr(function, "__module__", None) == __name__ and function not in (require, cell, copy, where)
