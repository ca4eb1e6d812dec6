"""A real GPU, through NVIDIA's driver.

It uses the device's primary context, as torch, CuPy and JAX do. That context is current only during each call, so any
thread may call, and no library's idea of the current device changes.
"""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from cuda.bindings import driver as cu

from hybrid.codegen.cuda.abi import Kernel
from hybrid.errors import DeviceError
from hybrid.ir.dtypes import FLOAT32, FLOAT64, INT64
from hybrid.ir.nodes import Buffer
from hybrid.runtime.cuda.interface import Device, Launcher, Stream
from hybrid.runtime.cuda.toolchain import OLDEST, binary

_OLDEST_DRIVER = 13000  # the assembler's binaries load on no earlier major version
_IDLE_SHARE = 4  # at each wait, the pool gives back what it holds idle beyond this fraction of the memory
_C_TYPES = {INT64: ctypes.c_int64, FLOAT32: ctypes.c_float, FLOAT64: ctypes.c_double}
_NO_GPU = "Run on the CPU, or set NUMBA_ENABLE_CUDASIM=1 to try the GPU path on the simulator."
_REMEDIES = {
    "CUDA_ERROR_NO_DEVICE": f"Check CUDA_VISIBLE_DEVICES. {_NO_GPU}",
    "CUDA_ERROR_INVALID_DEVICE": "Use a lower device number, or check CUDA_VISIBLE_DEVICES.",
    "CUDA_ERROR_STUB_LIBRARY": "Take the toolkit's `stubs` folder out of LD_LIBRARY_PATH.",
    "CUDA_ERROR_ILLEGAL_ADDRESS": "This process cannot use the GPU again. Start another, under `compute-sanitizer`.",
    "CUDA_ERROR_OUT_OF_MEMORY": "Let go of some tensors, or have other libraries empty their caches.",
    "CUDA_ERROR_NOT_INITIALIZED": 'CUDA does not survive a fork. Start processes with the "spawn" method.',
}


def _checked(function: Callable[..., Any], result: tuple[Any, ...]) -> Any:
    """Each of the driver's functions gives a status, and then its value if it has one."""
    if result[0]:
        name = result[0].name
        raise DeviceError(f"the GPU's driver reports {name} from {function.__name__}", remedy=_REMEDIES.get(name, ""))
    return result[-1]


def _ask(function: Callable[..., Any], *args: Any) -> Any:
    return _checked(function, function(*args))


class DriverDevice(Device):
    def __init__(self, ordinal: int) -> None:
        try:
            started = cu.cuInit(0)
        except RuntimeError:
            raise DeviceError("there is no GPU: NVIDIA's driver is not installed", remedy=_NO_GPU) from None
        _checked(cu.cuInit, started)
        if (version := _ask(cu.cuDriverGetVersion)) < _OLDEST_DRIVER:
            problem = f"NVIDIA's driver supports CUDA {version // 1000}.{version % 1000 // 10}, and hybrid needs 13.0"
            raise DeviceError(problem, remedy="Install a driver of release 580 or later, or run on the CPU.")
        handle = _ask(cu.cuDeviceGet, ordinal)

        def attribute(name: str) -> Any:
            return _ask(cu.cuDeviceGetAttribute, getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), handle)

        major, minor = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
        self.multiprocessors = attribute("MULTIPROCESSOR_COUNT")
        self.ordinal, self.capability = ordinal, (major, minor)
        self.name = _ask(cu.cuDeviceGetName, 256, handle).partition(b"\0")[0].decode()
        if self.capability < OLDEST:
            problem = f"{self.name} has compute capability {major}.{minor}"
            raise DeviceError(problem, remedy="Use a GPU of 8.0 or later, or run on the CPU.")
        if not attribute("MEMORY_POOLS_SUPPORTED"):
            problem = f"{self.name} has no stream-ordered memory pools, as some virtual GPUs do not"
            raise DeviceError(problem, remedy="Use another GPU, or run on the CPU.")
        self._context, self._is_forked = _ask(cu.cuDevicePrimaryCtxRetain, handle), False
        self._pool = self._new_pool(_ask(cu.cuDeviceTotalMem, handle) // _IDLE_SHARE)
        self._functions: dict[bytes, Any] = {}
        os.register_at_fork(after_in_child=lambda: setattr(self, "_is_forked", True))

    def _new_pool(self, kept: int) -> Any:
        """One of our own, because the default pool's settings belong to the whole process."""
        properties = cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self.ordinal
        pool = self._call(cu.cuMemPoolCreate, properties)
        threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        self._call(cu.cuMemPoolSetAttribute, pool, threshold, cu.cuuint64_t(kept))
        return pool

    def _call(self, function: Callable[..., Any], *args: Any) -> Any:
        if self._is_forked:
            problem = f"this process was forked after its parent began to use {self}"
            raise DeviceError(problem, remedy=_REMEDIES["CUDA_ERROR_NOT_INITIALIZED"])
        _checked(cu.cuCtxPushCurrent, cu.cuCtxPushCurrent(self._context))
        try:
            return _checked(function, function(*args))
        finally:
            cu.cuCtxPopCurrent()

    def allocate(self, size: int, stream: Stream) -> int:
        return int(self._call(cu.cuMemAllocFromPoolAsync, size, self._pool, stream))

    def free(self, address: int, stream: Stream) -> None:
        with suppress(DeviceError):  # a finaliser cannot raise, and a broken context fails the next call too
            self._call(cu.cuMemFreeAsync, address, stream)

    def holds(self, address: int) -> bool:
        attribute = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        with suppress(DeviceError):
            return bool(self._call(cu.cuPointerGetAttribute, attribute, address) == self.ordinal)
        return False

    def clear(self, address: int, size: int, stream: Stream) -> None:
        self._call(cu.cuMemsetD8Async, address, 0, size, stream)

    def copy(self, target: int, source: int, size: int, stream: Stream) -> None:
        self._call(cu.cuMemcpyDtoDAsync, target, source, size, stream)

    def upload(self, target: int, host: int, size: int, stream: Stream) -> None:
        self._call(cu.cuMemcpyHtoDAsync, target, host, size, stream)
        self.synchronize(stream)

    def download(self, host: int, source: int, size: int, stream: Stream) -> None:
        self._call(cu.cuMemcpyDtoHAsync, host, source, size, stream)
        self.synchronize(stream)

    def load(self, kernel: Kernel) -> Launcher:
        code = binary(kernel, self.capability)
        if code.cubin not in self._functions:
            module = self._call(cu.cuModuleLoadData, code.cubin)
            self._functions[code.cubin] = self._call(cu.cuModuleGetFunction, module, code.entry.encode())
        function, parameters = self._functions[code.cubin], _Parameters(kernel)
        threads, call = kernel.threads, self._call

        def launch(blocks: int, arguments: Sequence[int | float], stream: Stream) -> None:
            with parameters.lock:  # the driver has copied them by the time that it returns
                parameters.fill(*arguments)
                call(cu.cuLaunchKernel, function, blocks, 1, 1, threads, 1, 1, 0, stream, parameters.address, 0)

        return launch

    def order(self, earlier: Stream, later: Stream) -> None:
        with self._event(earlier, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING) as event:
            self._call(cu.cuStreamWaitEvent, later, event, 0)

    def synchronize(self, stream: Stream | None) -> None:
        if stream is None:
            self._call(cu.cuCtxSynchronize)
        else:
            self._call(cu.cuStreamSynchronize, stream)

    def seconds(self, work: Callable[[], object], stream: Stream) -> float:
        with self._event(stream) as start:
            work()
            with self._event(stream) as stop:
                self._call(cu.cuEventSynchronize, stop)
                return float(self._call(cu.cuEventElapsedTime, start, stop)) / 1000

    @contextmanager
    def _event(self, stream: Stream, flags: int = 0) -> Iterator[Any]:
        """One that stands after what the stream holds now."""
        event = self._call(cu.cuEventCreate, int(flags))
        try:
            self._call(cu.cuEventRecord, event, stream)
            yield event
        finally:
            self._call(cu.cuEventDestroy, event)


class _Parameters:
    """Room for a kernel's arguments. `address` is that of an array of pointers to them, which the driver takes."""

    def __init__(self, kernel: Kernel) -> None:
        kinds = [INT64 if isinstance(each, Buffer) else each.dtype for each in kernel.parameters]
        fields = [(f"p{number}", _C_TYPES[kind]) for number, kind in enumerate(kinds)]
        layout = type("Arguments", (ctypes.Structure,), {"_fields_": fields})
        self._values = layout()
        start = ctypes.addressof(self._values)
        self._pointers = (ctypes.c_void_p * len(fields))(*(start + getattr(layout, name).offset for name, _ in fields))
        self.fill, self.address, self.lock = self._values.__init__, ctypes.addressof(self._pointers), threading.Lock()
