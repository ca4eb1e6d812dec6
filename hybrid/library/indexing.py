"""Picking slices of a tensor by their positions."""

from typing import Any

import numpy as np

from hybrid.library.operands import dtype_name, shape_of
from hybrid.ops.indexing import gatherer


def gather(params: Any, indices: Any, axis: int = 0) -> Any:
    """NumPy's `take`: the axes of `indices` take the place of `axis`. An index out of range raises IndexError."""
    rank = len(shape_of("`params` of gather", params, least_rank=1))
    indices = np.asarray(indices) if isinstance(indices, np.generic) else indices
    shape_of("`indices` of gather", indices)
    return gatherer(rank, dtype_name(indices), axis)(params, indices)
