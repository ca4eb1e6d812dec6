"""The whole library: importing its modules fills the registry."""

from hybrid.frontends.arrays import (  # noqa: F401
    bits,
    complex_numbers,
    constructors,
    conversions,
    floats,
    grids,
    joining,
    layout,
    padding,
    pointwise,
    reductions,
    selection,
    triangles,
    ufuncs,
    views,
)
from hybrid.frontends.arrays.primitives import DEFINITIONS, METHODS

__all__ = ["DEFINITIONS", "METHODS"]
