"""Programs and interceptors know only real numbers. To them a complex array is a real one, with a last axis of 2."""

from typing import Any

import numpy as np

from hybrid.dispatch.arguments import ArrayType
from hybrid.dispatch.placement import PLAIN
from hybrid.frontends.signature import ComplexArray, ComplexNumber
from hybrid.runtime.arrays import Operand, complex_view, real_view
from hybrid.runtime.cuda.array import DeviceArray
from hybrid.runtime.foreign import library_of

_SEALED = (ComplexArray, ComplexNumber)


def is_complex(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind == "c" and not isinstance(leaf, np.ma.MaskedArray | np.matrix)  # which are refused
    if isinstance(leaf, Operand):
        return leaf.pairs is not None
    if type(leaf) in PLAIN:
        return False
    if library := library_of(leaf):
        return library.is_complex(leaf)
    return isinstance(leaf, complex | np.complexfloating)


def to_pairs(array: Any) -> Any:
    """An array of the same kind. It has the same memory, unless it is one of JAX's."""
    if isinstance(array, np.ndarray):
        return real_view(array)
    if isinstance(array, Operand):
        return array.pairs
    library = library_of(array)
    return library.to_pairs(array) if library else real_view(np.asarray(array))


def from_pairs(pairs: Any, is_scalar: bool = False) -> Any:
    if isinstance(pairs, np.ndarray):
        return complex_view(pairs)[()] if is_scalar else complex_view(pairs)
    if isinstance(pairs, DeviceArray):
        return complex_view(pairs)
    if isinstance(pairs, Operand):
        return pairs.as_complex(is_scalar)
    if isinstance(pairs, ArrayType):
        return ArrayType(pairs.shape[:-1], np.result_type(pairs.dtype, np.complex64))
    library = library_of(pairs)
    assert library is not None
    return library.from_pairs(pairs)


class Splitter:
    """Takes complex values apart, and puts them together again. An array that comes back is the one that went in."""

    def __init__(self) -> None:
        self._pairs: dict[int, Any] = {}
        self._wholes: dict[int, Any] = {}

    def split(self, leaf: Any) -> ComplexArray | ComplexNumber:
        if isinstance(leaf, complex | np.complexfloating):
            return ComplexNumber(leaf.real, leaf.imag)
        if id(leaf) not in self._pairs:
            self._pairs[id(leaf)] = pairs = to_pairs(leaf)
            self._wholes[id(pairs)] = leaf
        return ComplexArray(self._pairs[id(leaf)])

    def joined(self, tree: Any) -> Any:
        if type(tree) is ComplexArray:
            return self._wholes[id(tree.pairs)] if id(tree.pairs) in self._wholes else from_pairs(tree.pairs)
        return tuple(map(self.joined, tree)) if type(tree) is tuple else tree
