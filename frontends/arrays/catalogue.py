"""The whole library: importing its modules fills the registry."""

from hybrid.frontends.arrays import (  # noqa: F401  # noqa: F401
    bits,
    complex_numbers,
    constructors,
    conversions,
    floats,
    grids,
    joining,
    layout,
    linalg,
    padding,
    pointwise,
    products,
    reductions,
    scans,
    searching,
    selection,
    sorting,
    statistics,
    triangles,
    ufunc_methods,
    ufuncs,
    views,
)
from hybrid.frontends.arrays.primitives import DEFINITIONS, METHODS

__all__ = ["DEFINITIONS", "METHODS"]
