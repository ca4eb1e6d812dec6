"""The whole library: importing its modules fills the registry."""

from hybrid.frontends.arrays import bits, floats, layout, pointwise, reductions, ufuncs  # noqa: F401
from hybrid.frontends.arrays.primitives import DEFINITIONS, METHODS

__all__ = ["DEFINITIONS", "METHODS"]
