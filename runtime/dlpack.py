"""Sharing memory with other libraries.

NumPy speaks DLPack for us. It knows neither bfloat16 nor GPUs, so a capsule is relabelled on its way in or out.
"""

import ctypes
from contextlib import suppress
from typing import Any

import numpy as np

from hybrid.errors import DeviceError, ShapeError
from hybrid.ir.dtypes import DType, is_bfloat16
from hybrid.runtime.buffers import Array, address
from hybrid.runtime.cuda import device as devices
from hybrid.runtime.cuda.array import Addresses, DeviceArray, Storage, layout_of
from hybrid.runtime.cuda.device import DEFAULT_STREAM, Device, Stream

CPU, CUDA = 1, 2  # DLDeviceType
_IN_HOST_MEMORY = (CPU, 3)  # the second is pinned memory
_IN_DEVICE_MEMORY = (CUDA, 13)  # and managed memory
_UNSIGNED, _BFLOAT = 1, 4  # DLDataTypeCode
_UNORDERED = -1  # the stream of a consumer that wants no waiting
_HEADER_BYTES = {b"dltensor": 0, b"dltensor_versioned": 32}

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Labels(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
    )


def _labels(capsule: Any) -> _Labels:
    name = _name_of(capsule)
    return _Labels.from_address(_pointer_of(capsule, name) + _HEADER_BYTES[name])


def place_of(array: Storage) -> tuple[int, int]:
    return (CUDA, array.device.ordinal) if isinstance(array, DeviceArray) else (CPU, 0)


def exported(array: Storage, **options: Any) -> Any:
    """What `__dlpack__(**options)` gives."""
    if isinstance(array, DeviceArray):
        return _exported_from_device(array, **options)
    if not is_bfloat16(array.dtype):
        return array.__dlpack__(**options)
    capsule = array.view(np.uint16).__dlpack__(**options)
    _labels(capsule).code = _BFLOAT
    return capsule


def _exported_from_device(
    array: DeviceArray, stream: Stream | None = None, max_version: Any = None, dl_device: Any = None, copy: Any = None
) -> Any:
    version = {} if max_version is None else {"max_version": max_version}
    if dl_device is not None and tuple(dl_device) != place_of(array):
        if copy is False or dl_device[0] != CPU:
            raise BufferError(f"an array on {array.device} cannot be shared with the device {dl_device}")
        return exported(array.to_host(), **version)
    array = array.copy() if copy else array
    stream = stream or DEFAULT_STREAM
    if stream not in (_UNORDERED, array.stream):
        array.device.order(array.stream, stream)
    # Waiting for that stream would not do: it may be gone by then, and the one that JAX names is not where it computes.
    owner = array if stream == array.stream else Loan(array, array.device, None)
    capsule = exported(np.asarray(Addresses(array.flags, array.address, owner)).view(array.dtype), **version)
    labels = _labels(capsule)
    labels.device_type, labels.device_id = place_of(array)
    return capsule


class Exporter:
    """What another library's `from_dlpack` takes."""

    def __init__(self, array: Storage) -> None:
        self._data = array

    def __dlpack__(self, **options: Any) -> Any:
        return exported(self._data, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return place_of(self._data)


class Capsule:
    """Gives a bare capsule the protocol."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: Any) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        labels = _labels(self._capsule)
        return labels.device_type, labels.device_id


def is_on_gpu(source: Any) -> bool:
    with suppress(AttributeError, KeyError, ValueError):  # it is no exporter, no capsule, or one that has been used
        return source.__dlpack_device__()[0] in _IN_DEVICE_MEMORY
    return False


class _Relabelled:
    """Shows NumPy an array as being on the host, and a bfloat16 one as its bits."""

    def __init__(self, source: Any, **options: Any) -> None:
        self._source, self._options = source, options
        self.is_bfloat = self.has_flags = False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._source.__dlpack__(**options, **self._options)
        labels, self.has_flags = _labels(capsule), _HEADER_BYTES[_name_of(capsule)] > 0
        labels.device_type, labels.device_id = CPU, 0
        if labels.code == _BFLOAT:
            labels.code, self.is_bfloat = _UNSIGNED, True
        return capsule

    def view(self) -> Array:
        try:
            array = np.from_dlpack(self)
        except (BufferError, RuntimeError, TypeError) as error:
            problem = f"this {kind_of(self._source)} cannot be shared: {error}"
            raise ShapeError(problem, remedy="Pass a plain, dense array.") from None
        return array.view(DType.BFLOAT16.numpy) if self.is_bfloat else array


class Loan:
    """Keeps memory until the borrower's stream, or with None every stream, is done: its owner may reuse it at once."""

    def __init__(self, owner: object, device: Device, stream: Stream | None = DEFAULT_STREAM) -> None:
        self._owner, self._device, self._stream = owner, device, stream

    def __del__(self) -> None:
        self._device.after_capture(_wait_and_let_go, self._device, self._stream, self._owner)


def _wait_and_let_go(device: Device, stream: Stream | None, _owner: object) -> None:
    with suppress(DeviceError):  # a finaliser cannot raise, and a broken context fails the next call too
        device.synchronize(stream)


def kind_of(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"


def imported(source: Any, writable: bool = True) -> Storage:
    """An array that shares the memory. One on a GPU is ready for work on the default stream."""
    if not hasattr(source, "__dlpack_device__"):
        problem = f"a {kind_of(source)} does not support DLPack"
        raise ShapeError(problem, remedy="Pass the array itself, not a capsule.")
    kind, ordinal = source.__dlpack_device__()
    if kind in _IN_HOST_MEMORY:
        return _Relabelled(source).view()
    if kind not in _IN_DEVICE_MEMORY:
        problem = f"this {kind_of(source)} is on neither the CPU nor an NVIDIA GPU"
        raise DeviceError(problem, remedy="Copy it to one of them first.")
    device, relabelled = devices.find(ordinal), _Relabelled(source, stream=DEFAULT_STREAM)
    loan = Loan(cells := relabelled.view(), device)
    writable &= cells.flags.writeable or not relabelled.has_flags
    layout, start = layout_of(cells.dtype, cells.shape, cells.strides, writable), address(cells)
    del cells  # a traceback that printed it would read device memory
    return checked(DeviceArray(layout, start, device, DEFAULT_STREAM, loan))


def checked(array: DeviceArray) -> DeviceArray:
    """An array from elsewhere, if kernels can use it."""
    if array.size and not array.device.holds(array.address):
        remedy = "The simulator cannot use a real GPU's memory: unset NUMBA_ENABLE_CUDASIM, or pass a hybrid.Tensor."
        raise DeviceError(f"this array is not in the memory of {array.device} ({array.device.name})", remedy=remedy)
    if not array.dtype.isnative:
        raise ShapeError(f"this array on {array.device} has its bytes swapped", remedy="Pass one that does not.")
    if array.size and any(offset % array.itemsize for offset in (array.address, *array.strides)):
        raise ShapeError(f"the cells of this array on {array.device} are not aligned", remedy="Pass a dense copy.")
    return array
