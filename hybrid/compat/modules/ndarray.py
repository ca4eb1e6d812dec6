"""TVM's array, which is a thin cover for NumPy's or a GPU's, and the registered functions that kernels pass it to."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from hybrid.compat.modules.devices import Device, cpu, cuda, opened
from hybrid.errors import HybridError, ShapeError
from hybrid.ir.dtypes import DType
from hybrid.runtime import dlpack
from hybrid.runtime.buffers import Array
from hybrid.runtime.cuda.array import DeviceArray, Storage, empty_on, on_host
from hybrid.runtime.external import FUNCTIONS

Function = Callable[..., Any]


class NDArray:
    """It shares the memory of `data`, whose last axis holds the lanes if the dtype is a vector, as "float32x4" is."""

    def __init__(self, data: Storage, lanes: int = 1) -> None:
        self._data, self._lanes = data, lanes

    @property
    def shape(self) -> tuple[int, ...]:
        return self._data.shape if self._lanes == 1 else self._data.shape[:-1]

    @property
    def dtype(self) -> str:
        return self._data.dtype.name + (f"x{self._lanes}" if self._lanes > 1 else "")

    @property
    def device(self) -> Device:
        return cuda(self._data.device.ordinal) if isinstance(self._data, DeviceArray) else cpu()

    ctx = context = device

    def numpy(self) -> Array:
        """A copy. On the CPU, `np.asarray` gives the memory itself."""
        return self._data.to_host() if isinstance(self._data, DeviceArray) else self._data.copy()

    asnumpy = numpy

    def storage(self) -> Storage:
        """The memory, wherever it is. It is not public."""
        return self._data

    def copyfrom(self, source_array: Any) -> NDArray:
        source = np.asarray(source_array, self._data.dtype)  # a Python int that does not fit raises
        if source.shape != self._data.shape:
            raise ShapeError(f"cannot copy an array of shape {source.shape} into one of shape {self._data.shape}")
        if not self._data.flags.writeable:
            raise ShapeError("cannot copy into a read-only array")
        self._data[...] = source
        return self

    def copyto(self, target: NDArray | Device) -> NDArray:
        return (empty(self.shape, self.dtype, target) if isinstance(target, Device) else target).copyfrom(self)

    def same_as(self, other: object) -> bool:
        return self is other

    def __setitem__(self, where: Any, value: Any) -> None:
        values = on_host(self._data)
        values[where] = value
        if values is not self._data:
            self._data[...] = values

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(on_host(self._data), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return dlpack.exported(self._data, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.place_of(self._data)

    @staticmethod
    def from_dlpack(source: Any) -> NDArray:
        return from_dlpack(source)

    def to_dlpack(self) -> Any:
        return self.__dlpack__()

    def __repr__(self) -> str:
        return f"<nd.NDArray shape={self.shape}, {self.device}>\n{on_host(self._data)!r}"

    def __str__(self) -> str:
        return str(on_host(self._data))


def empty(shape: Any, dtype: Any = "float32", device: Device | None = None, *, ctx: Device | None = None) -> NDArray:
    gpu = opened(device or ctx)
    vector = re.fullmatch(r"(\w+\d)x([1-9]\d*)", dtype) if isinstance(dtype, str) else None
    lanes = int(vector[2]) if vector else 1
    try:
        element = DType.of(vector[1] if vector else dtype)
    except (TypeError, ValueError):
        remedy = f"Use one of {', '.join(map(str, DType))}."
        raise ShapeError(f"an array cannot have the dtype {dtype}", remedy=remedy) from None
    try:
        extents = tuple(map(operator.index, shape if isinstance(shape, Iterable) else (shape,)))
    except TypeError:
        raise ShapeError(f"an array cannot have the shape {shape}", remedy="Give integers.") from None
    if min(extents, default=0) < 0:
        raise ShapeError(f"an array cannot have the shape {extents}")
    return NDArray(empty_on(gpu, extents if lanes == 1 else (*extents, lanes), element.numpy), lanes)


def array(arr: Any, device: Device | None = None, *, ctx: Device | None = None) -> NDArray:
    """A copy of anything that NumPy takes for an array."""
    source = arr if isinstance(arr, NDArray) else np.asarray(arr)
    return empty(source.shape, source.dtype, device or ctx).copyfrom(source)


def from_dlpack(source: Any) -> NDArray:
    """Shares the memory of a DLPack capsule, or of an object that can make one."""
    exporter = source if hasattr(source, "__dlpack__") else dlpack.Capsule(source)
    if dlpack.is_on_gpu(exporter):
        return NDArray(dlpack.imported(exporter))
    try:
        data = np.from_dlpack(exporter)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ShapeError(f"cannot share the memory of a {type(source).__name__}: {error}") from None
    # NumPy takes a capsule that has no version for read-only, where everyone else writes through it.
    unversioned = exporter is not source and "versioned" not in repr(source)
    return NDArray(np.asarray(_Writable(data)) if unversioned else data)


class _Writable:
    def __init__(self, data: Array) -> None:
        self._owner = data
        self.__array_interface__ = data.__array_interface__ | {"data": (data.ctypes.data, False)}


class RegistryError(HybridError, ValueError, RuntimeError):
    """A name is taken, or is not known. TVM raises a RuntimeError for the one and a ValueError for the other."""


@dataclass(frozen=True)
class _Packed:
    function: Function

    def __call__(self, *args: Any) -> Any:
        return self.function(*(NDArray(arg) if isinstance(arg, np.ndarray) else arg for arg in args))


def register_func(func_name: str | Function, f: Function | None = None, override: bool = False) -> Any:
    """Call it with a name and a function, or use it as a decorator, with a name or without."""
    if callable(func_name):
        return register_func(func_name.__name__, func_name, override)
    if not isinstance(func_name, str) or not (f is None or callable(f)):
        raise RegistryError("register_func takes a name and a function")
    if f is None:
        return partial(register_func, func_name, override=override)
    if func_name in FUNCTIONS and not override:
        raise RegistryError(f"`{func_name}` is already registered", remedy="Pass override=True to replace it.")
    FUNCTIONS[func_name] = _Packed(f)
    return f


def get_global_func(name: str, allow_missing: bool = False) -> Function | None:
    """The function as kernels see it: NumPy arrays reach it as NDArrays."""
    if name not in FUNCTIONS and not allow_missing:
        raise RegistryError(f"no function is registered as `{name}`", remedy="Register it with `register_func`.")
    return FUNCTIONS.get(name)
