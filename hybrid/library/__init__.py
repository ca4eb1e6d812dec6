"""Stock operators, in the language itself. Each takes NumPy arrays, Tensors or te tensors, and gives the same."""

from typing import Any

import numpy as np

from hybrid.array.functions import launch
from hybrid.frontends.arrays.layout import take_along
from hybrid.library.fractal import BLOCK, fractal_matmul, from_fractal, shape_of, to_fractal

__all__ = ["BLOCK", "fractal_matmul", "from_fractal", "gather", "to_fractal"]


def gather(params: Any, indices: Any, axis: int = 0) -> Any:
    """NumPy's `take`: the axes of `indices` take the place of `axis`. An index out of range raises IndexError."""
    indices = np.asarray(indices) if isinstance(indices, np.generic) else indices
    shape_of("`params` of gather", params, least_rank=1)
    shape_of("`indices` of gather", indices)
    return launch("gather", take_along, params, indices, axis=axis)
