"""Other libraries' arrays, on either device: how a kernel borrows one, and how it gives a result of the same kind.

No library is imported here. One whose array we are given has been loaded already.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from functools import cache, lru_cache, partial
from operator import attrgetter
from typing import Any

import numpy as np

from hybrid.errors import CompileError, DeviceError, ShapeError
from hybrid.ir.dtypes import DType
from hybrid.runtime import LOADERS, dlpack
from hybrid.runtime.cuda import device as devices
from hybrid.runtime.cuda.array import ALLOCATORS, Addresses, DeviceArray, Home, Layout, Shape, Storage, layout_of
from hybrid.runtime.cuda.device import DEFAULT_STREAM, Device, Stream

_place = attrgetter("address", "shape", "strides")
_PROTOCOLS = ("__dlpack__", "__cuda_array_interface__")


class Watched(CompileError):
    """A framework is recording or tracing what is done with an array, so its memory cannot just be borrowed."""

    @staticmethod
    def by(framework: str) -> Watched:
        remedy = f"Pass it as an argument to a kernel, or to a function that `hybrid.to_{framework}` wraps."
        return Watched(f"this would hide from {framework} what is done with one of its arrays", remedy=remedy)


class Library:
    """Any library whose arrays support DLPack or `__cuda_array_interface__`. Calling it wraps a result."""

    framework = ""  # the name of its interceptor, if it has one
    global_generator: Any = None  # of random numbers

    def __init__(self, from_dlpack: Callable[[Any], Any] | None) -> None:
        """Without its own way to take an array, its results are Tensors."""
        self._from_dlpack = from_dlpack

    def borrow(self, array: Any) -> Storage:
        """The same memory, for the length of one call."""
        return shared(array)

    def is_plain(self, array: Any) -> bool:
        """Whether it has memory, and its library does not need to know what is computed from it."""
        return True

    def note_write(self, array: Any) -> None:
        """Told of each argument that a call is about to write."""

    def is_key(self, array: Any) -> bool:
        """Whether it stands for a generator of random numbers."""
        return False

    def is_complex(self, array: Any) -> bool:
        return isinstance(dtype := getattr(array, "dtype", None), np.dtype) and dtype.kind == "c"

    def to_pairs(self, array: Any) -> Any:
        """A real array, whose last axis has each element's two parts."""
        return self._viewable(array)[..., None].view(np.finfo(array.dtype).dtype)

    def from_pairs(self, pairs: Any) -> Any:
        return self._viewable(pairs).view(np.result_type(pairs.dtype, np.complex64))[..., 0]

    def write_back(self, array: Any, pairs: Any) -> None:
        """After a call that was given the array's pairs, in case those were a copy and it has written them."""

    @staticmethod
    def _viewable(array: Any) -> Any:
        if not (hasattr(array, "view") and isinstance(getattr(array, "dtype", None), np.dtype)):
            remedy = "Pass NumPy arrays or Tensors, or use the real and imaginary parts."
            raise ShapeError(f"a kernel cannot take or give a complex {dlpack.kind_of(array)}", remedy=remedy)
        return array

    def require_memory(self, array: Any) -> None:
        """Refuses an array whose memory does not tell all."""
        if not self.is_plain(array):
            raise Watched.by(self.framework)

    def __call__(self, array: Storage, is_scalar: bool = False) -> Any:
        return self._from_dlpack(dlpack.Exporter(array)) if self._from_dlpack else LOADERS["tensor"]().wrap(array)


class _Jax(Library):
    framework = "jax"

    def __init__(self) -> None:
        super().__init__(sys.modules["jax"].dlpack.from_dlpack)

    def borrow(self, array: Any) -> Storage:
        self.require_memory(array)
        return dlpack.imported(array, writable=False)

    def is_plain(self, array: Any) -> bool:
        return not isinstance(array, sys.modules["jax"].core.Tracer)

    def note_write(self, array: Any) -> None:
        raise Watched.by(self.framework)  # its operator writes a copy

    def is_key(self, array: Any) -> bool:
        dtypes = sys.modules["jax"].dtypes
        return not isinstance(array.dtype, np.dtype) and bool(dtypes.issubdtype(array.dtype, dtypes.prng_key))

    def to_pairs(self, array: Any) -> Any:
        return sys.modules["jax"].numpy.stack([array.real, array.imag], axis=-1)

    def from_pairs(self, pairs: Any) -> Any:
        return sys.modules["jax"].lax.complex(pairs[..., 0], pairs[..., 1])


class Torch(Library):
    """On a GPU, arguments and results stay in torch's own allocator and on its current stream, so nothing waits.

    Every use of torch's private functions is here.
    """

    framework = "torch"

    def __init__(self, torch: Any) -> None:
        super().__init__(torch.from_dlpack)
        self._torch = torch
        self.global_generator = torch.default_generator
        self._dtypes = {dtype.numpy: getattr(torch, str(dtype)) for dtype in DType}
        self._layout = lru_cache(maxsize=4096)(self._layout_of)
        self._spellings = cache(lambda dtype: getattr(torch, dtype.name))
        self._device = cache(partial(_shared_device, self.stream))
        ALLOCATORS[torch.Tensor] = self.empty

    def stream(self, ordinal: int) -> Stream:
        """The current one."""
        return self._torch._C._cuda_getCurrentRawStream(ordinal) or DEFAULT_STREAM

    def is_captured(self, ordinal: int) -> bool:
        return self._device(ordinal).is_captured()

    def home(self, device: Device) -> Home:
        """For calls on the current stream, whose results and temporaries are torch's tensors from the start."""
        return Home(self.stream(device.ordinal), partial(self._empty, device.ordinal), self._torch.Tensor.data_ptr)

    def _empty(self, ordinal: int, layout: Layout) -> Any:
        """torch parses the shape in two thirds of the time if it has its keyword."""
        return self._torch.empty(size=layout.shape, dtype=self._spellings(layout.dtype), device=ordinal)

    def require_memory(self, array: Any) -> None:
        super().require_memory(array)
        if array.is_neg() or array._is_zerotensor():
            raise ShapeError("this torch tensor's values are not in its memory", remedy="Pass `tensor.clone()`.")

    def borrow(self, array: Any) -> Storage:
        self.require_memory(array)
        if not (array.is_cuda or array.is_cpu) or array.layout is not self._torch.strided or array.is_nested:
            return dlpack.imported(array.detach())  # which says what is wrong with it
        layout = self._layout(array.dtype, array.shape, array.stride())
        if array.is_cuda:
            return self._view(layout, array)
        # DLPack takes several times as long, and `numpy()` would stop the tensor from ever being resized.
        return np.asarray(Addresses(layout, array.data_ptr(), array)).view(layout.dtype)

    def empty(self, layout: Layout, device: Device) -> DeviceArray:
        return self._view(layout, self._empty(device.ordinal, layout))

    def __call__(self, array: Storage, is_scalar: bool = False) -> Any:
        if isinstance(array, np.ndarray) and array.size and array.dtype.isbuiltin == 1 and array.flags.carray:
            return self._torch.from_numpy(array)
        if isinstance(array, self._torch.Tensor):  # from its `home`
            return array
        if isinstance(array, DeviceArray) and _is_all_of(array, self._torch.Tensor, self):
            return array.owner
        if isinstance(array, np.ndarray) and not array.size:  # NumPy's strides are not those that torch would choose
            return self._torch.empty(array.shape, dtype=self._dtypes[array.dtype], device="cpu")
        if min(array.strides, default=0) < 0:  # torch has no such view
            array = array.copy()
        return super().__call__(array)

    def note_write(self, array: Any) -> None:
        self._torch.autograd.graph.increment_version(array)

    def is_complex(self, array: Any) -> bool:
        return bool(array.dtype.is_complex)

    def to_pairs(self, array: Any) -> Any:
        return self._torch.view_as_real(array.resolve_conj())

    def write_back(self, array: Any, pairs: Any) -> None:
        if array.is_conj():  # a lazy conjugate, which `to_pairs` has worked out
            values = self.from_pairs(pairs)
            if not self._torch.equal(values, array) if pairs.is_inference() else pairs._version:
                array.copy_(values)

    def from_pairs(self, pairs: Any) -> Any:
        return self._torch.view_as_complex(pairs.contiguous())

    def is_plain(self, array: Any) -> bool:
        torch, forward_mode = self._torch, self._torch.autograd.forward_ad
        return not (
            (array.requires_grad and torch.is_grad_enabled())
            or type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
            or array.is_meta
            or torch._C._len_torch_dispatch_stack()
            or self.is_in_jit_trace()
            or torch._C._functorch.is_functorch_wrapped_tensor(array)
            or (forward_mode._current_level >= 0 and forward_mode.unpack_dual(array).tangent is not None)
        )

    def is_in_memory(self, array: Any) -> bool:
        is_wrapped = self._torch._C._functorch.is_functorch_wrapped_tensor(array)
        return not (array.is_meta or is_wrapped or array.is_neg() or array._is_zerotensor())

    def base_of(self, array: Any) -> Any:
        """The tensor that it is a view of, or else itself."""
        return array if array._base is None else array._base

    def is_in_jit_trace(self) -> bool:
        return bool(self._torch._C._is_tracing())

    def is_tracing(self) -> bool:
        """Whether `make_fx`, or whatever is built on it, is recording a graph."""
        return self._torch._C._get_dispatch_mode(self._torch._C._TorchDispatchModeKey.PROXY) is not None

    def is_transforming(self) -> bool:
        """Whether forward mode, or a transformation of `torch.func`, is under way."""
        torch = self._torch
        return bool(torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0)

    def is_watching(self) -> bool:
        """Whether anything but autograd has to be told of every call."""
        modes = self._torch._C
        is_in_mode = modes._len_torch_dispatch_stack() or modes._is_torch_function_mode_enabled() or modes._is_tracing()
        return bool(is_in_mode or self.is_transforming())

    def open_to_opcheck(self, kind: Any, overload_of: Callable[[Any], Any]) -> None:
        """Tells `opcheck` which registered operator an instance of this subclass of `CustomOpDef` stands for."""
        kind._opoverload = property(overload_of)

    def _view(self, layout: Layout, array: Any) -> DeviceArray:
        ordinal = array.get_device()
        return DeviceArray(layout, array.data_ptr(), self._device(ordinal), self.stream(ordinal), array)

    def _layout_of(self, torch_dtype: Any, shape: Shape, steps: Shape) -> Layout:
        for dtype, spelling in self._dtypes.items():
            if spelling == torch_dtype:
                return layout_of(dtype, tuple(shape), tuple(step * dtype.itemsize for step in steps), True)
        remedy = f"Convert it to one of {', '.join(map(str, DType))}."
        raise ShapeError(f"kernels do not support the dtype {torch_dtype}", remedy=remedy)


class CuPy(Library):
    """As with torch, memory and the stream are the library's own."""

    def __init__(self, cupy: Any) -> None:
        super().__init__(cupy.from_dlpack)
        self._cupy, self._device = cupy, cache(partial(_shared_device, self._stream))

    def _stream(self, ordinal: int) -> Stream:
        return self._cupy.cuda.get_current_stream(ordinal).ptr or DEFAULT_STREAM

    def borrow(self, array: Any) -> DeviceArray:
        layout, ordinal = layout_of(array.dtype, array.shape, array.strides, True), array.device.id
        return dlpack.checked(DeviceArray(layout, array.data.ptr, self._device(ordinal), self._stream(ordinal), array))

    def empty(self, layout: Layout, device: Device) -> DeviceArray:
        with self._cupy.cuda.Device(device.ordinal):
            return self.borrow(self._cupy.empty(layout.shape, layout.dtype))

    def __call__(self, array: Storage, is_scalar: bool = False) -> Any:
        if isinstance(array, DeviceArray) and _is_all_of(array, self._cupy.ndarray, self):
            return array.owner
        return super().__call__(array)


def _is_all_of(array: DeviceArray, kind: type, library: Library) -> bool:
    """Whether its owner is one of the library's arrays, and it is no view of a part of that."""
    whole = library.borrow(array.owner) if isinstance(array.owner, kind) else None
    return isinstance(whole, DeviceArray) and _place(whole) == _place(array)


def real_device(ordinal: int) -> Device:
    if devices.is_simulated():
        remedy = "Unset NUMBA_ENABLE_CUDASIM, or pass a hybrid.Tensor."
        raise DeviceError("the simulator cannot use an array on a real GPU", remedy=remedy)
    return devices.find(ordinal)


def _shared_device(current_stream: Callable[[int], Stream], ordinal: int) -> Device:
    """It is told how to find a library's stream, so that it can see when that is being captured."""
    (device := real_device(ordinal)).current_streams.append(current_stream)
    return device


def is_array(value: object) -> bool:
    """Whether it offers its memory in one of the two ways."""
    return any(hasattr(value, name) for name in _PROTOCOLS)


def shared(array: Any) -> Storage:
    """The memory of any library's array, for as long as the result is kept."""
    if library := library_of(array):
        library.require_memory(array)
    if not hasattr(array, "__cuda_array_interface__") or hasattr(array, "__dlpack__"):
        return dlpack.imported(array, writable=not _is_jax(type(array)))
    interface = array.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise ShapeError(f"this {dlpack.kind_of(array)} has a mask", remedy="Pass a plain array.")
    (start, is_read_only), strides = interface["data"], interface.get("strides")
    device = devices.holder(start) if start else devices.find()
    if (stream := interface.get("stream") or DEFAULT_STREAM) != DEFAULT_STREAM:
        device.order(stream, DEFAULT_STREAM)
    dtype, shape = np.dtype(interface["typestr"]), tuple(interface["shape"])
    layout = layout_of(dtype, shape, None if strides is None else tuple(strides), not is_read_only)
    return dlpack.checked(DeviceArray(layout, start, device, DEFAULT_STREAM, dlpack.Loan(array, device)))


_LIBRARIES: dict[type, Library | None] = {}


def library_of(value: Any) -> Library | None:
    """None for what is no array, and for NumPy's arrays and scalars."""
    kind = type(value)
    if kind not in _LIBRARIES:
        _LIBRARIES[kind] = None if isinstance(value, np.ndarray | np.generic | type) else _library_for(value)
        if isinstance(library := _LIBRARIES[kind], Torch | CuPy):
            ALLOCATORS[kind] = library.empty
    return _LIBRARIES[kind]


def _library_for(value: Any) -> Library | None:
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and isinstance(value, torch.Tensor):
        return torch_library()
    if cupy and isinstance(value, cupy.ndarray):
        return CuPy(cupy)
    if _is_jax(type(value)):
        return _Jax()
    if all(inspect.getattr_static(value, name, None) is None for name in _PROTOCOLS):  # a constant may be anything
        return None
    home = value.__array_namespace__() if hasattr(value, "__array_namespace__") else type(value)
    return Library(getattr(home, "from_dlpack", None))


@cache
def torch_library() -> Torch:
    return Torch(sys.modules["torch"])


def _is_jax(kind: type) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and issubclass(kind, (jax.Array, jax.core.Tracer))
