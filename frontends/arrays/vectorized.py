"""The ufuncs that `numba.vectorize` makes from a formula and some signatures."""

from typing import Any

import numpy as np

from hybrid.frontends.arrays.primitives import compile_time, elementwise
from hybrid.frontends.arrays.ufuncs import cast


def in_loop_of(formula: Any, ufunc: Any, *operands: Any) -> Any:
    """The operands are cast to the first signature that fits them, and so is the result."""
    dtypes = _signature(ufunc, tuple(np.result_type(each) for each in operands))
    return cast(elementwise(formula, *[cast(*pair) for pair in zip(operands, dtypes, strict=False)]), dtypes[-1])


@compile_time
def _signature(ufunc: Any, dtypes: Any) -> Any:
    return ufunc.resolve_dtypes((*dtypes, None))
