"""TVM's devices and arrays, which are thin covers for the runtime's, and the registered functions that take them."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from hybrid.errors import DeviceError, HybridError, ShapeError
from hybrid.ir.dtypes import DType
from hybrid.runtime import dlpack, foreign
from hybrid.runtime.buffers import Array, address
from hybrid.runtime.cuda import device as gpus
from hybrid.runtime.cuda.array import DeviceArray, Storage, empty_on, host_view, layout_of, on_host
from hybrid.runtime.executable import FUNCTIONS

# DLPack's number for each kind of device, with its own name and then those of the targets that run on it.
_KINDS = {
    1: ("cpu", "llvm", "c", "stackvm"),
    2: ("cuda", "gpu", "nvptx"),
    4: ("opencl", "cl"),
    7: ("vulkan",),
    8: ("metal",),
    9: ("vpi",),
    10: ("rocm",),
    11: ("opengl",),
    12: ("ext_dev",),
    14: ("hexagon",),
    15: ("webgpu",),
}
_NUMBERS = {name: number for number, names in _KINDS.items() for name in names}
_CPU, _CUDA = _NUMBERS["cpu"], _NUMBERS["cuda"]
_Function = Callable[..., Any]


@dataclass(frozen=True)
class Device:
    device_type: int
    device_id: int = 0

    @property
    def exist(self) -> bool:
        return self.device_type == _CPU or (self.device_type == _CUDA and not gpus.absence(self.device_id))

    @property
    def device_name(self) -> str | None:
        return gpu.name if (gpu := opened(self)) else None

    @property
    def compute_version(self) -> str | None:
        return "{}.{}".format(*gpu.capability) if (gpu := opened(self)) else None

    @property
    def multi_processor_count(self) -> int | None:
        return gpu.multiprocessors if (gpu := opened(self)) else None

    def sync(self) -> None:
        """Waits for the calls that have been made. One on the CPU ends only when its work has."""
        if gpu := opened(self):
            gpu.synchronize(gpus.DEFAULT_STREAM)

    def __repr__(self) -> str:
        return f"{_KINDS[self.device_type][0]}({self.device_id})"


def device(dev_type: Any, dev_id: int = 0) -> Device:
    """From a device's name or number, or from a target that runs on it, such as "llvm -mcpu=skylake"."""
    if isinstance(dev_type, Device):
        return dev_type
    if isinstance(dev_type, int) and dev_type in _KINDS:
        return Device(dev_type, dev_id)
    spelling = dev_type.get("kind") if isinstance(dev_type, Mapping) else dev_type
    name = str(spelling).strip().partition(" ")[0]
    if name not in _NUMBERS:
        raise DeviceError(f"{dev_type!r} is not a device or a target", remedy='Use "llvm" for the CPU, or "cuda".')
    return Device(_NUMBERS[name], dev_id)


def cpu(dev_id: int = 0) -> Device:
    return device("cpu", dev_id)


def cuda(dev_id: int = 0) -> Device:
    return device("cuda", dev_id)


def is_gpu(place: Any) -> bool:
    """`place` is a device, a target, or None for the CPU. One with no back end is refused."""
    kind = _CPU if place is None else device(place).device_type
    if kind not in (_CPU, _CUDA):
        remedy = 'Use the target "llvm" or "cuda". Thread bindings and barriers mean the same on both.'
        raise DeviceError(f"{device(place)} is not available: hybrid has no back end for it", remedy=remedy)
    return kind == _CUDA


def opened(place: Any) -> gpus.Device | None:
    """The runtime's GPU, or None for the CPU."""
    return gpus.find(device(place).device_id) if is_gpu(place) else None


class NDArray(dlpack.Exporter):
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
    if library := foreign.library_of(source):
        library.require_memory(source)
    exporter = source if hasattr(source, "__dlpack__") else dlpack.Capsule(source)
    if dlpack.is_on_gpu(exporter):
        return NDArray(dlpack.imported(exporter))
    try:
        data = np.from_dlpack(exporter)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ShapeError(f"cannot share the memory of a {type(source).__name__}: {error}") from None
    # NumPy takes a capsule that has no version for read-only, where everyone else writes through it.
    if exporter is not source and "versioned" not in repr(source):
        data = host_view(layout_of(data.dtype, data.shape, data.strides, True), address(data), data)
    return NDArray(data)


class RegistryError(HybridError, ValueError, RuntimeError):
    """A name is taken, or is not known. TVM raises a RuntimeError for the one and a ValueError for the other."""


def _call_packed(function: _Function, *args: Any) -> Any:
    return function(*(NDArray(arg) if isinstance(arg, np.ndarray) else arg for arg in args))


def register_func(func_name: str | _Function, f: _Function | None = None, override: bool = False) -> Any:
    """Call it with a name and a function, or use it as a decorator, with a name or without."""
    if callable(func_name):
        return register_func(func_name.__name__, func_name, override)
    if not isinstance(func_name, str) or not (f is None or callable(f)):
        raise RegistryError("register_func takes a name and a function")
    if f is None:
        return partial(register_func, func_name, override=override)
    if func_name in FUNCTIONS and not override:
        raise RegistryError(f"`{func_name}` is already registered", remedy="Pass override=True to replace it.")
    FUNCTIONS[func_name] = partial(_call_packed, f)
    return f


def get_global_func(name: str, allow_missing: bool = False) -> _Function | None:
    """The function as kernels see it: NumPy arrays reach it as NDArrays."""
    if name not in FUNCTIONS and not allow_missing:
        raise RegistryError(f"no function is registered as `{name}`", remedy="Register it with `register_func`.")
    return FUNCTIONS.get(name)
