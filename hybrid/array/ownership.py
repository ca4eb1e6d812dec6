"""Whether an array has only one name. Like NumPy's reuse of temporaries, this goes by counts of references."""

import dis
import sys
from types import FrameType
from typing import Any

import numpy as np

from hybrid.runtime.buffers import Lease
from hybrid.runtime.cuda.array import Allocation, DeviceArray


def owns_its_memory(array: Any) -> bool:
    """Whether no other array, or view, shares the memory of this Tensor or NumPy array."""
    link = array._array if array.base is None and not isinstance(array, np.ndarray) else array.base
    while isinstance(link, np.ndarray | DeviceArray | Allocation):
        if sys.getrefcount(link) > 3:  # the link before it, `link` itself, and this call
            return False
        link = getattr(link, "base", None)
    return link is None or isinstance(link, Lease)


def is_local_accumulator(array: Any, references: int, frame: FrameType) -> bool:
    """Whether the frame is at `total += ...`, and that local variable is the only way to the array.

    Giving the variable a new tensor then means just what an update in place would. `references` is the array's count
    as `__iadd__` or `__array_ufunc__` begins.
    """
    if references > _COUNTS[isinstance(array, np.ndarray)] or not owns_its_memory(array):
        return False
    ahead = [each.opname for each in dis.get_instructions(frame.f_code) if each.offset >= frame.f_lasti]
    return ahead[0] == "BINARY_OP" and ahead[1].startswith("STORE_FAST")


class _Probe:
    def __iadd__(self, other: object) -> Any:
        return sys.getrefcount(self)

    def __array_ufunc__(self, ufunc: object, method: str, *inputs: Any, **kwargs: Any) -> int:
        return sys.getrefcount(inputs[0])


def _count_with_one_name(make: Any) -> int:
    total = make()
    total += _Probe()
    return int(total)


_COUNTS = _count_with_one_name(_Probe), _count_with_one_name(lambda: np.zeros(1))
