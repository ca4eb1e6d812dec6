"""The whole library: importing its modules fills the registry."""

from hybrid.frontends.arrays import (  # noqa: F401
    bits,
    constructors,
    conversions,
    floats,
    grids,
    joining,
    layout,
    padding,
    pointwise,
    reductions,
    triangles,
    ufuncs,
    views,
)
from hybrid.frontends.arrays.primitives import DEFINITIONS, METHODS

__all__ = ["DEFINITIONS", "METHODS"]
