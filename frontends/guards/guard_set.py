"""Whether what Python could see while it was traced is still the same."""

import pickle
import random
from collections.abc import Callable, Iterable
from itertools import chain
from operator import call, is_

from hybrid.array.tensor import Tensor
from hybrid.errors import HybridError
from hybrid.frontends.guards.reach import Reach
from hybrid.runtime.cuda.array import Storage, on_host


class Contents:
    """What an array holds now."""

    def __init__(self, array: Storage) -> None:
        self.array, self._layout, self._bytes = array, (array.shape, array.dtype), on_host(array).tobytes("A")

    def unchanged(self) -> bool:
        array = on_host(self.array)
        if (array.shape, array.dtype) != self._layout:
            return False
        if array.flags.forc and not array.dtype.hasobject:  # compared in place
            return self._bytes.startswith(array.ravel("K").view("uint8").data)
        return self._bytes == array.tobytes("A")


def _snapshot(loan: Callable[[], Storage]) -> object:
    try:
        array = on_host(loan())
    except (HybridError, BufferError):
        return None
    return array.shape, array.dtype, array.tobytes()


def owner(array: Storage) -> object:
    """The object whose memory an array views."""
    found: object = array
    while (base := getattr(found, "base", None)) is not None:
        found = base
    return found


def random_states(generators: Iterable[object]) -> bytes:
    return pickle.dumps([each.random() if isinstance(each, random.SystemRandom) else each for each in generators])


class Guard:
    """Covers the places in reach, the Tensors that Python has read, and the arrays that it may have read.

    Nothing shows whether NumPy computed with an array, so its contents are compared.
    """

    def __init__(self, reach: Reach, read: Iterable[Tensor]) -> None:
        self._readings = reach.readings
        found = self._read()
        self._lengths, self._objects = list(map(len, found)), list(chain.from_iterable(found))
        self._tensors = [(tensor, tensor.storage()) for tensor in read]
        self._loans = [(loan, _snapshot(loan)) for loan in reach.loans]
        self._contents = list(map(Contents, (*reach.arrays, *(array for _, array in self._tensors))))

    def _read(self) -> list[tuple[object, ...]]:
        return list(map(tuple, map(call, self._readings)))

    def holds(self) -> bool:
        found = self._read()
        if list(map(len, found)) != self._lengths or not all(map(is_, chain.from_iterable(found), self._objects)):
            return False
        if self._loans and any(_snapshot(loan) != seen for loan, seen in self._loans):
            return False
        return not self._contents or (
            all(tensor.storage() is array for tensor, array in self._tensors)
            and all(contents.unchanged() for contents in self._contents)
        )
