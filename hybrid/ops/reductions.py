"""The library's reductions, with MindSpore's keywords and dtypes."""

from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

from hybrid.array.functions import Function, as_array, kernel_for, launch, setting
from hybrid.array.operands import dtype_of
from hybrid.frontends.arrays.reductions import position_of_extreme
from hybrid.ops.operands import Row, array, axes_or_all


@dataclass(frozen=True, eq=False)
class Reduction(Row):
    definition: Function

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
        axis = axes_or_all(self.name, dim if axis is None else axis)
        return _reducer(self, axis, bool(keep_dims or keepdim or keepdims))(array(x))


@lru_cache(maxsize=1024)
def _reducer(row: Reduction, axis: Any, keepdims: bool) -> Function:
    return kernel_for(row.name, row.definition, 1, as_array, axis=axis, keepdims=keepdims)


def _total(function: Any, x: Any, axis: Any, keepdims: Any) -> Any:
    """MindSpore keeps a dtype of 32 bits, and makes any narrower integer an int64."""
    dtype = np.result_type(x)
    return function(x, axis, dtype if dtype.itemsize >= 4 or dtype.kind in ("f", "V") else "int64", keepdims=keepdims)


BY_CLASS = {
    "ReduceSum": Reduction("reduce_sum", partial(_total, np.sum)),
    "ReduceProd": Reduction("reduce_prod", partial(_total, np.prod)),
    "ReduceMean": Reduction("reduce_mean", np.mean),
    "ReduceMax": Reduction("reduce_max", np.max),
    "ReduceMin": Reduction("reduce_min", np.min),
    "ReduceAll": Reduction("reduce_all", np.all),
    "ReduceAny": Reduction("reduce_any", np.any),
}


@dataclass(frozen=True, eq=False)
class Position(Row):
    """With no axis, it is the position among all the elements."""

    better: Function

    def __call__(
        self,
        x: Any,
        axis: Any = None,
        keepdims: bool = False,
        *,
        dim: Any = None,
        keepdim: bool = False,
        output_type: Any = "int64",
    ) -> Any:
        settings = {"axis": setting(dim if axis is None else axis), "keepdims": bool(keepdims or keepdim)}
        dtype = dtype_of(self.name, output_type).value
        return launch(self.name, position_of_extreme, array(x), better=self.better, dtype=dtype, **settings)


argmax, argmin = Position("argmax", np.maximum), Position("argmin", np.minimum)
