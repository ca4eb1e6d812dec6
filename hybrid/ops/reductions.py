"""Operators that combine the cells along some axes: sums, extremes and their positions."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from hybrid.dispatch.kernel import Kernel, LibraryKernel, kernel
from hybrid.errors import ShapeError
from hybrid.frontends.script.intrinsics import grid, output_tensor
from hybrid.ir.dtypes import BOOL, INT64, DType
from hybrid.ops.loops import Index, Row, picked, position, product
from hybrid.ops.operands import Array, array, axis_of, dtype_of
from hybrid.ops.rows import Split, real, split_at


def _require_terms(name: str, x: Array, split: Split) -> None:
    if not split.terms(x):
        problem = f"{name} has no answer over the axes {split.inner} of the shape {x.shape}"
        raise ShapeError(problem, remedy="Reduce over at least one cell.")


@kernel
def _for_result(row: Index, split: Split, keep_dims: bool, filler: int) -> Index:
    """A row's index, or the rows' extents, with a filler for each reduced axis that is kept."""
    return picked(row + (filler,) * len(split.inner), split.order) if keep_dims else row


def _summed(dtype: DType) -> DType:
    return dtype if dtype.is_float or dtype.size >= 4 else INT64


@dataclass(frozen=True, eq=False)
class Reduction(Row):
    combine: Callable[[Any, Any], Any]
    start: float  # an infinity stands for the dtype's own extreme
    result: Callable[[DType], DType] = lambda dtype: dtype
    averages: bool = False

    def __call__(
        self,
        x: Any,
        axis: Any = None,
        keep_dims: bool = False,
        *,
        dim: Any = None,
        keepdim: bool = False,
        keepdims: bool = False,
    ) -> Any:
        """MindSpore's functions differ in their keywords, so each takes them all."""
        x = array(x)
        split, dtype = split_at(self.name, x, dim if axis is None else axis), self.result(dtype_of(self.name, x.dtype))
        if is_extreme := math.isinf(self.start):
            _require_terms(self.name, x, split)
        accumulator = dtype if is_extreme else split.accumulator(x, dtype)
        return _reducer(self, split, bool(keep_dims or keepdim or keepdims), accumulator, dtype.value)(x)


@cache
def _reducer(reduction: Reduction, split: Split, keep_dims: bool, accumulator: DType, dtype: str) -> Kernel:
    combine, averages, widen = Kernel(reduction.combine), reduction.averages, accumulator.numpy.type
    start = accumulator.convert(max(reduction.start, 0) if accumulator is BOOL else reduction.start)

    def reduce(x: Any) -> Any:
        rows, cells = picked(x.shape, split.outer), picked(x.shape, split.inner)
        shape = _for_result(rows, split, keep_dims, 1)
        y = output_tensor(shape, dtype)
        for i in grid(rows):
            total = start
            for j in grid(cells):
                total = combine(total, widen(x[picked(i + j, split.order)]))
            y[_for_result(i, split, keep_dims, 0)] = total / product(cells) if averages else total
        return y

    return LibraryKernel(reduction.name, reduce)


BY_CLASS = {
    "ReduceSum": Reduction("reduce_sum", lambda total, x: total + x, 0, _summed),
    "ReduceMean": Reduction("reduce_mean", lambda total, x: total + x, 0, real, averages=True),
    "ReduceProd": Reduction("reduce_prod", lambda total, x: total * x, 1, _summed),
    "ReduceMax": Reduction("reduce_max", lambda best, x: max(best, x), -math.inf),
    "ReduceMin": Reduction("reduce_min", lambda best, x: min(best, x), math.inf),
    "ReduceAll": Reduction("reduce_all", lambda so_far, x: so_far & x, True, lambda _: BOOL),
    "ReduceAny": Reduction("reduce_any", lambda so_far, x: so_far | x, False, lambda _: BOOL),
}


@cache
def _locator(name: str, better: Callable[[Any, Any], Any], split: Split, keep_dims: bool, dtype: str) -> Kernel:
    def locate(x: Any) -> Any:
        """Two plain reductions, so that both run in SIMD lanes. As in NumPy the first wins, and NaN beats all."""
        rows, cells = picked(x.shape, split.outer), picked(x.shape, split.inner)
        shape = _for_result(rows, split, keep_dims, 1)
        y = output_tensor(shape, dtype)
        for i in grid(rows):
            best = x[picked(i + (0,) * len(cells), split.order)]
            for j in grid(cells):
                best = better(best, x[picked(i + j, split.order)])
            first = product(cells)
            for j in grid(cells):
                value = x[picked(i + j, split.order)]
                first = min(first, position(j, cells) if (value == best) | (value != value) else product(cells))
            y[_for_result(i, split, keep_dims, 0)] = first
        return y

    return LibraryKernel(name, locate)


def _locate(name: str, better: Callable[[Any, Any], Any], x: Any, axis: Any, keep_dims: bool, dtype: Any) -> Any:
    x, result = array(x), dtype_of(name, dtype)
    split = split_at(name, x, None if axis is None else axis_of(name, axis, x.ndim))
    _require_terms(name, x, split)
    if not (result.is_integer and result.holds(split.terms(x) - 1)):
        raise ShapeError(f"{result} cannot hold the positions that {name} finds", remedy="Use int32 or int64.")
    return _locator(name, better, split, bool(keep_dims), result.value)(x)


def argmax(
    x: Any,
    axis: Any = None,
    keepdims: bool = False,
    *,
    dim: Any = None,
    keepdim: bool = False,
    output_type: Any = "int64",
) -> Any:
    """With no axis, the position among all the cells."""
    return _locate("argmax", np.maximum, x, dim if axis is None else axis, keepdims or keepdim, output_type)


def argmin(
    x: Any,
    axis: Any = None,
    keepdims: bool = False,
    *,
    dim: Any = None,
    keepdim: bool = False,
    output_type: Any = "int64",
) -> Any:
    return _locate("argmin", np.minimum, x, dim if axis is None else axis, keepdims or keepdim, output_type)
