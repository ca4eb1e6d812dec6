"""What a call knows and asks of its arrays: whole aligned elements, and no second name for one that is written."""

from collections.abc import Sequence
from functools import cache
from typing import Any, TypeVar

import numpy as np

from hybrid.errors import CompileError, Span
from hybrid.runtime.cuda.array import DeviceArray, Storage, layout_of
from hybrid.runtime.cuda.interface import Device

_OVERLAP_WORK = 10_000  # candidate solutions that NumPy may try
S = TypeVar("S", bound=Storage)


def needs_copy(array: Storage) -> bool:
    if isinstance(array, DeviceArray):
        return False  # it would have been refused
    whole_elements = all(stride % array.itemsize == 0 for stride in array.strides)
    return not (array.dtype.isnative and array.flags.aligned and whole_elements)


def plain_copy(array: Storage) -> Any:
    if isinstance(array, DeviceArray):
        return array.copy()
    return np.array(array, array.dtype.newbyteorder("="), order="C")


def real_view(array: S) -> Any:
    """Of a complex array, with a last axis for each element's two parts."""
    if not isinstance(array, DeviceArray):
        return array[..., None].view(array.real.dtype)
    part = np.finfo(array.dtype).dtype
    return _laid_out(array, part, (*array.shape, 2), (*array.strides, part.itemsize))


def complex_view(pairs: S) -> Any:
    """The other way round. The last axis is dense."""
    dtype = _complex_of(pairs.dtype)
    if not isinstance(pairs, DeviceArray):
        return pairs.view(dtype)[..., 0]
    return _laid_out(pairs, dtype, pairs.shape[:-1], pairs.strides[:-1])


@cache
def _complex_of(part: np.dtype[Any]) -> np.dtype[Any]:
    return np.result_type(part, np.complex64).newbyteorder(part.byteorder)


def _laid_out(
    array: DeviceArray, dtype: np.dtype[Any], shape: tuple[int, ...], strides: tuple[int, ...]
) -> DeviceArray:
    layout = layout_of(dtype, shape, strides, array.flags.writeable)
    return DeviceArray(layout, array.address, array.device, array.stream, array.owner)


def require_writable(name: str, array: Storage, others: Sequence[tuple[str, Storage]], span: Span | None) -> None:
    """Compiled code assumes that an element which it writes has no second name."""
    if not array.flags.writeable:
        raise CompileError(f"the kernel writes `{name}`, which is read-only", span, "Pass a writable copy.")
    if _overlaps_itself(array):
        raise CompileError(f"the kernel writes `{name}`, whose elements overlap one another", span, "Pass a copy.")
    for other_name, other in others:
        if overlap(array, other):
            problem = f"the kernel writes `{name}`, which shares memory with `{other_name}`"
            raise CompileError(problem, span, "Pass a copy of one of them.")


def overlap(first: Storage, second: Storage) -> bool:
    """They are on one device."""
    elements: tuple[Any, Any] = first, second
    if isinstance(first, DeviceArray) and isinstance(second, DeviceArray):
        if first.flags.c_contiguous and second.flags.c_contiguous:
            ends = first.address + first.flags.nbytes, second.address + second.flags.nbytes
            return max(first.address, second.address) < min(ends)
        elements = first.addresses(), second.addresses()
    try:
        return bool(np.shares_memory(*elements, max_work=_OVERLAP_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _overlaps_itself(array: Storage) -> bool:
    if array.flags.c_contiguous:
        return False
    covered = array.itemsize
    axes = ((abs(stride), extent) for stride, extent in zip(array.strides, array.shape, strict=True) if extent > 1)
    for stride, extent in sorted(axes):
        if stride < covered:
            return True
        covered += stride * (extent - 1)
    return False


class Operand:
    """The base of Tensor. It may have a shape and a dtype, but no memory."""

    has_memory = True
    is_weak = False  # it stands for a Python number, and takes the dtype of the tensors that it meets
    is_scalar = False  # NumPy would have a scalar in its place, so `+=` gives a new one
    pairs: Any = None  # a complex one's real tensor, whose last axis has each element's two parts

    @property
    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def dtype(self) -> np.dtype[Any]:
        raise NotImplementedError

    @property
    def device(self) -> str:
        raise NotImplementedError

    def storage(self) -> Storage:
        raise NotImplementedError

    def settle(self, device: Device | None) -> None:
        raise NotImplementedError

    def as_complex(self, is_scalar: bool = False) -> Any:
        """The complex tensor that has this one as its `pairs`."""
        raise NotImplementedError

    @staticmethod
    def _of(data: Any, dtype: Any = None) -> Any:
        """A Tensor of any data."""
        raise NotImplementedError

    @staticmethod
    def wrap(array: Storage, is_scalar: bool = False) -> Any:
        """A plain Tensor of a result, with nothing checked."""
        raise NotImplementedError
