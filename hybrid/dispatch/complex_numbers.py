"""Programs and interceptors know only real numbers. To them a complex array is a real one, with a last axis of 2."""

from collections.abc import Callable, Iterable
from operator import is_
from typing import Any, NamedTuple

import numpy as np

from hybrid.dispatch import trees
from hybrid.dispatch.arguments import ArrayType
from hybrid.dispatch.placement import PLAIN
from hybrid.frontends.signature import ComplexArray, ComplexNumber
from hybrid.runtime.arrays import Operand, complex_view, real_view
from hybrid.runtime.cuda.array import DeviceArray
from hybrid.runtime.foreign import library_of


class ComplexScalar(NamedTuple):
    """A ComplexArray of rank 0, where NumPy would have a scalar."""

    pairs: Any


COMPLEX_NUMBERS = (complex, np.complexfloating)
IN_PAIRS = (ComplexArray, ComplexScalar)


def is_complex(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind == "c" and not isinstance(leaf, np.ma.MaskedArray | np.matrix)  # which are refused
    if isinstance(leaf, Operand):
        return leaf.pairs is not None
    if type(leaf) in PLAIN:
        return False
    if library := library_of(leaf):
        return library.is_complex(leaf)
    return isinstance(leaf, COMPLEX_NUMBERS)


def is_complex_array(leaf: Any) -> bool:
    return is_complex(leaf) and not isinstance(leaf, COMPLEX_NUMBERS)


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

    def __init__(self, others: Iterable[Any] = ()) -> None:
        """If any of `others` comes back as pairs, it is left for the Splitter that made it."""
        self._pairs: dict[int, Any] = {}
        self._wholes: dict[int, Any] = {id(leaf): ComplexArray(leaf) for leaf in others} if others else {}

    def operand(self, leaf: Any) -> ComplexArray | ComplexNumber:
        """As a kernel takes it."""
        if isinstance(leaf, COMPLEX_NUMBERS):
            return ComplexNumber(leaf.real, leaf.imag)
        return ComplexArray(self._pairs_of(leaf))

    def split(self, tree: Any, chosen: Callable[[Any], bool] = is_complex_array) -> Any:
        """With the chosen leaves in pairs. If there are none, it is the same object."""
        if isinstance(tree, trees.CONTAINERS):
            leaves, treedef = trees.flatten(tree)
            if not any(map(chosen, leaves)):
                return tree
            return trees.unflatten(treedef, [self.split(leaf, chosen) for leaf in leaves])
        if not chosen(tree):
            return tree
        is_scalar = isinstance(tree, COMPLEX_NUMBERS) or (isinstance(tree, Operand) and tree.is_scalar)
        return (ComplexScalar if is_scalar else ComplexArray)(self._pairs_of(tree))

    def joined(self, tree: Any) -> Any:
        """The other way round. None, as a gradient, stays None."""
        if not isinstance(tree, trees.CONTAINERS):
            return tree
        if isinstance(tree, IN_PAIRS):
            if (pairs := tree.pairs) is not None and id(pairs) not in self._wholes:
                self._wholes[id(pairs)] = whole = from_pairs(pairs, isinstance(tree, ComplexScalar))
                self._pairs[id(whole)] = pairs
            return self._wholes.get(id(pairs))
        if isinstance(tree, ComplexNumber) and all(type(part) is float for part in tree):
            return complex(*tree)
        before = [*tree.values()] if isinstance(tree, dict) else tree
        if all(map(is_, items := [*map(self.joined, before)], before)):
            return tree
        return trees.unflatten(trees.outermost(tree), items)

    def returned(self, tree: Any) -> Any:
        """`joined`, for the results of a call, which may also have written the pairs that it was given."""
        for whole in self._wholes.values():
            if library := library_of(whole):
                library.write_back(whole, self._pairs[id(whole)])
        return self.joined(tree)

    def _pairs_of(self, leaf: Any) -> Any:
        if id(leaf) not in self._pairs:
            self._pairs[id(leaf)] = pairs = to_pairs(leaf)
            self._wholes[id(pairs)] = leaf
        return self._pairs[id(leaf)]


def on_pairs(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a function of complex arrays for a caller that has them, and wants them, in pairs."""
    splitter = Splitter()
    args, kwargs = splitter.joined((args, kwargs))
    return splitter.split(function(*args, **kwargs))


def giving_pairs(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The same, where no argument is complex."""
    result = function(*args, **kwargs)
    return result if isinstance(result, Operand) and result.pairs is None else Splitter().split(result)
