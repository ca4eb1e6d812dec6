"""An array in a GPU's memory. It has as much of NumPy's interface as the code that both devices share asks for."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np

from hybrid.runtime.buffers import Array, address, empty
from hybrid.runtime.cuda import device as devices
from hybrid.runtime.cuda.interface import DEFAULT_STREAM, Device, Stream
from hybrid.runtime.entry import recognise_device_arrays

Shape = tuple[int, ...]
T = TypeVar("T")


class Layout:
    """How elements lie in memory, with the names of NumPy's flags. Strides count bytes. It compares by identity."""

    __slots__ = ("c_contiguous", "dtype", "nbytes", "shape", "strides", "writeable")

    def __init__(self, dtype: np.dtype[Any], shape: Shape, strides: Shape | None, writeable: bool) -> None:
        dense = tuple(dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        self.dtype, self.shape, self.writeable = dtype, shape, writeable
        self.strides = dense if strides is None else strides
        self.nbytes = dtype.itemsize * math.prod(shape)
        steps = zip(shape, self.strides, dense, strict=True)
        self.c_contiguous = not self.nbytes or all(extent == 1 or own == usual for extent, own, usual in steps)


@lru_cache(maxsize=8192)
def layout_of(dtype: np.dtype[Any], shape: Shape, strides: Shape | None, writeable: bool, /) -> Layout:
    """Equal arguments give the same object, so that a call is looked up without hashing its shapes again."""
    return Layout(dtype, shape, strides, writeable)


class Allocation:
    """Memory from a device's pool, which goes back when the last array that views it has gone."""

    __slots__ = ("_device", "_stream", "address")

    def __init__(self, device: Device, size: int, stream: Stream) -> None:
        self.address, self._device, self._stream = 0, device, stream
        if size:
            if device.current_streams:
                refuse_default_stream(device)
            self.address = device.allocate(size, stream)

    def __del__(self) -> None:
        if self.address and self._device.current_streams:
            self._device.after_capture(self._device.free, self.address, self._stream)
        elif self.address:
            self._device.free(self.address, self._stream)


class DeviceArray:
    """Every use of the memory is ordered on `stream`: work on another stream waits for it, and then is waited for."""

    __slots__ = ("address", "device", "flags", "owner", "stream")  # `entry_program` reads them in this order

    def __init__(self, flags: Layout, address: int, device: Device, stream: Stream, owner: object) -> None:
        self.flags, self.address, self.device, self.stream, self.owner = flags, address, device, stream, owner

    @staticmethod
    def empty(layout: Layout, device: Device, stream: Stream = DEFAULT_STREAM) -> DeviceArray:
        """The layout must be dense."""
        memory = Allocation(device, layout.nbytes, stream)
        return DeviceArray(layout, memory.address, device, stream, memory)

    @property
    def shape(self) -> Shape:
        return self.flags.shape

    @property
    def strides(self) -> Shape:
        return self.flags.strides

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.flags.dtype

    @property
    def itemsize(self) -> int:
        return self.flags.dtype.itemsize

    @property
    def ndim(self) -> int:
        return len(self.flags.shape)

    @property
    def size(self) -> int:
        return math.prod(self.flags.shape)

    @property
    def base(self) -> object:
        return self.owner

    def copy(self) -> DeviceArray:
        """A dense one."""
        home = home_of([self], self.device, self.stream)
        result: DeviceArray = home.empty(layout_of(self.dtype, self.shape, None, True))
        result[...] = self
        return result

    def __setitem__(self, _: Any, source: Storage) -> None:
        """`array[...] = source`, for a source of the same shape and dtype, here or on the host. They do not overlap."""
        if not (size := self.flags.nbytes):
            return
        if isinstance(source, DeviceArray):
            run_ordered(self._copy_from, source, (source, self))
        elif self.flags.c_contiguous:
            _refuse_upload(self.device)
            dense = np.asarray(source, self.dtype, order="C")
            self.device.upload(self.address, address(dense), size, self.stream)
        else:
            self[...] = moved(source, self.device)

    def _copy_from(self, source: DeviceArray, stream: Stream) -> None:
        if self.flags.c_contiguous and source.flags.c_contiguous:
            self.device.copy(self.address, source.address, self.flags.nbytes, stream)
            return
        from hybrid.runtime.cuda.copies import strided_copy  # a process that has no GPU never loads it

        ends = (source.address, source.strides), (self.address, self.strides)
        strided_copy(self.device, self.shape, self.itemsize, *ends, stream)

    def to_host(self) -> Array:
        self.device.refuse_capture("Python reads an array's values", "Read them outside the graph.")
        dense, result = self if self.flags.c_contiguous else self.copy(), np.empty(self.shape, self.dtype)
        if result.size:
            self.device.download(address(result), dense.address, result.nbytes, dense.stream)
        return result

    def addresses(self) -> Addresses:
        return Addresses(self.flags, self.address, self)

    def interface(self) -> dict[str, Any]:
        """Its `__cuda_array_interface__`."""
        own = {"typestr": self.dtype.str, "strides": None if self.flags.c_contiguous else self.strides}
        return self.addresses().__array_interface__ | own | {"stream": self.stream}

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self.to_host(), self.device.ordinal)

    def __repr__(self) -> str:
        return f"<{self.dtype} {self.shape} on {self.device}>"


recognise_device_arrays(DeviceArray)
Storage = Array | DeviceArray

# By the class of an array's owner: what makes room among that library's arrays, on its current stream.
ALLOCATORS: dict[type, Callable[..., DeviceArray]] = {}


class Home(NamedTuple):
    """The stream that a call runs on, and where its results and temporaries come from."""

    stream: Stream
    empty: Callable[[Layout], Any]
    address_of: Callable[[Any], int] = attrgetter("address")


def home_of(arrays: Iterable[DeviceArray], device: Device, stream: Stream = DEFAULT_STREAM) -> Home:
    """What is computed from torch's or CuPy's arrays is in that library's memory, which its CUDA graphs can hold."""
    for array in arrays:
        if allocate := ALLOCATORS.get(type(array.owner)):
            return Home(stream, partial(allocate, device=device))
    return Home(stream, lambda layout: DeviceArray.empty(layout, device, stream))


def run_ordered(work: Callable[[T, Stream], object], argument: T, arrays: Sequence[DeviceArray]) -> None:
    """Calls `work(argument, stream)` with the arrays' stream.

    If they have several, it takes the first that a caller chose. That one waits for the others, and then they for it.
    """
    streams = {array.stream for array in arrays}
    if DEFAULT_STREAM in streams:
        refuse_default_stream(arrays[0].device)
    if len(streams) < 2:
        work(argument, streams.pop() if streams else DEFAULT_STREAM)
        return
    device, stream = arrays[0].device, next(array.stream for array in arrays if array.stream != DEFAULT_STREAM)
    streams.remove(stream)
    for other in streams:
        device.order(other, stream)
    try:
        work(argument, stream)
    finally:
        for other in streams:
            device.order(stream, other)


def refuse_default_stream(device: Device) -> None:
    """A graph would go without the work that is given to it."""
    problem = "Tensors are in hybrid's own memory, and run on the default stream"
    device.refuse_capture(problem, "Give the call only arrays of the library that is capturing.")


def _refuse_upload(device: Device) -> None:
    problem = "this copies from the host, as a call does for a captured array, a random key or an array of rank 0"
    device.refuse_capture(problem, "Put it on the GPU beforehand, and pass it as an argument.")


def device_of(array: object) -> Device | None:
    """None for the CPU."""
    return array.device if isinstance(array, DeviceArray) else None


def first_device(leaves: Iterable[object]) -> Device | None:
    return next(filter(None, map(device_of, leaves)), None)


def empty_on(device: Device | None, shape: Shape, dtype: np.dtype[Any]) -> Storage:
    return empty(shape, dtype) if device is None else DeviceArray.empty(layout_of(dtype, shape, None, True), device)


def on_host(array: Storage) -> Array:
    return array.to_host() if isinstance(array, DeviceArray) else array


def moved(array: Storage, device: Device | None) -> Storage:
    """The array itself if it is there already, and otherwise a dense copy."""
    if device_of(array) is device:
        return array
    host = on_host(array)
    if device is None:
        return host
    _refuse_upload(device)
    result = empty_on(device, host.shape, host.dtype.newbyteorder("="))
    result[...] = host
    return result


def _restored(array: Array, ordinal: int) -> Storage:
    """Pickles hold this name, so it must not move."""
    return moved(array, devices.find(ordinal))


def host_view(layout: Layout, start: int, owner: object) -> Array:
    """Of the host's memory at an address. It keeps the owner alive."""
    return np.asarray(Addresses(layout, start, owner)).view(layout.dtype)


class Addresses:
    """Shows NumPy where an array's elements are, as unsigned integers. Reading a GPU's would crash the process."""

    def __init__(self, layout: Layout, start: int, owner: object) -> None:
        self._owner = owner
        self.__array_interface__ = {
            "data": (start, not layout.writeable),
            "shape": layout.shape,
            "strides": layout.strides,
            "typestr": f"=u{layout.dtype.itemsize}",
            "version": 3,
        }
