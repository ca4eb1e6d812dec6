"""A real GPU, through NVIDIA's driver.

It uses the device's primary context, as torch, CuPy and JAX do. That context is current only during each call, so any
thread may call, and no library's idea of the current device changes.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from hybrid.codegen.cpu.abi import WORD
from hybrid.codegen.cuda.abi import Kernel
from hybrid.errors import DeviceError
from hybrid.runtime import buffers
from hybrid.runtime.cuda import assertion, launch_entry
from hybrid.runtime.cuda import launch_program as layout
from hybrid.runtime.cuda.interface import Device, Stream
from hybrid.runtime.cuda.toolchain import binary, require_support
from hybrid.runtime.entry import entry

_IDLE_SHARE = 4  # at each wait, the pool gives back what it holds idle beyond this fraction of the memory
_SIGNATURES = 12000  # the release of CUDA whose form of each function `launch_program` calls
_TABLE = {
    layout.GET_CONTEXT: b"cuCtxGetCurrent",
    layout.PUSH_CONTEXT: b"cuCtxPushCurrent",
    layout.POP_CONTEXT: b"cuCtxPopCurrent",
    layout.STREAM_CONTEXT: b"cuStreamGetCtx",
    layout.ALLOCATE: b"cuMemAllocFromPoolAsync",
    layout.FREE: b"cuMemFreeAsync",
    layout.LAUNCH: b"cuLaunchKernelEx",
    layout.CLEAR: b"cuMemsetD8Async",
    layout.DOWNLOAD: b"cuMemcpyDtoHAsync",
    layout.SYNCHRONIZE: b"cuStreamSynchronize",
    layout.IS_CAPTURING: b"cuStreamIsCapturing",
}
_NO_GPU = "Run on the CPU, or set NUMBA_ENABLE_CUDASIM=1 to try the GPU path on the simulator."
_REMEDIES = {
    "CUDA_ERROR_NO_DEVICE": f"Check CUDA_VISIBLE_DEVICES. {_NO_GPU}",
    "CUDA_ERROR_INVALID_DEVICE": "Use a lower device number, or check CUDA_VISIBLE_DEVICES.",
    "CUDA_ERROR_STUB_LIBRARY": "Take the toolkit's `stubs` folder out of LD_LIBRARY_PATH.",
    "CUDA_ERROR_ILLEGAL_ADDRESS": "This process cannot use the GPU again. Start another, under `compute-sanitizer`.",
    "CUDA_ERROR_ASSERT": "A check failed on the GPU, perhaps in a CUDA graph. This process cannot use the GPU again.",
    "CUDA_ERROR_OUT_OF_MEMORY": "Let go of some tensors, or have other libraries empty their caches.",
    "CUDA_ERROR_NOT_INITIALIZED": 'CUDA does not survive a fork. Start processes with the "spawn" method.',
}


def _checked(function: Callable[..., Any], result: tuple[Any, ...]) -> Any:
    """Each of the driver's functions gives a status, and then its value if it has one."""
    if result[0]:
        raise _reported(result[0].name, function.__name__)
    return result[-1]


def _reported(error: str, source: str) -> DeviceError:
    return DeviceError(f"the GPU's driver reports {error} from {source}", remedy=_REMEDIES.get(error, ""))


def _ask(function: Callable[..., Any], *args: Any) -> Any:
    return _checked(function, function(*args))


class DriverDevice(Device):
    def __init__(self, ordinal: int) -> None:
        super().__init__(ordinal)
        try:
            started = cu.cuInit(0)
        except RuntimeError:
            raise DeviceError("there is no GPU: NVIDIA's driver is not installed", remedy=_NO_GPU) from None
        _checked(cu.cuInit, started)
        handle = _ask(cu.cuDeviceGet, ordinal)

        def attribute(name: str) -> Any:
            return _ask(cu.cuDeviceGetAttribute, getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), handle)

        major, minor = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
        self.multiprocessors = attribute("MULTIPROCESSOR_COUNT")
        self.capability = major, minor
        self.name = _ask(cu.cuDeviceGetName, 256, handle).partition(b"\0")[0].decode()
        require_support(self.name, self.capability, _ask(cu.cuDriverGetVersion))
        if not attribute("MEMORY_POOLS_SUPPORTED"):
            problem = f"{self.name} has no stream-ordered memory pools, as some virtual GPUs do not"
            raise DeviceError(problem, remedy="Use another GPU, or run on the CPU.")
        self._context, self._is_forked = _ask(cu.cuDevicePrimaryCtxRetain, handle), False
        with self._beside_capture():
            pool = self._new_pool(_ask(cu.cuDeviceTotalMem, handle) // _IDLE_SHARE)
        self._functions: dict[tuple[bytes, int], int] = {}
        self.table = np.zeros(layout.TABLE_BYTES // WORD, np.uint64)
        self.table[layout.CONTEXT // WORD], self.table[layout.POOL // WORD] = int(self._context), int(pool)
        legacy = int(cu.CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM)
        for offset, name in _TABLE.items():
            found = cu.cuGetProcAddress(name, _SIGNATURES, legacy)
            self.table[offset // WORD] = int(_checked(cu.cuGetProcAddress, found[:2]))
        os.register_at_fork(after_in_child=self._note_fork)

    def _note_fork(self) -> None:
        self._is_forked, self.table[layout.CONTEXT // WORD] = True, 0
        self.current_streams.clear()

    def failure(self, code: int, source: str = "a kernel's launch") -> BaseException:
        if self._is_forked:
            problem = f"this process was forked after its parent began to use {self}"
            return DeviceError(problem, remedy=_REMEDIES["CUDA_ERROR_NOT_INITIALIZED"])
        return _reported(cu.CUresult(code).name, source)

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
            raise self.failure(layout.NOT_INITIALIZED)
        _checked(cu.cuCtxPushCurrent, cu.cuCtxPushCurrent(self._context))
        try:
            return _checked(function, function(*args))
        finally:
            cu.cuCtxPopCurrent()

    @cached_property
    def _memory(self) -> tuple[Callable[[int, int], int], ...]:
        """What allocates and what frees. Through the bindings, the two would take as long as the rest of a call."""
        native = launch_entry.addresses()
        in_context = partial(entry().invoke, native.in_context, buffers.address(self.table))
        return partial(in_context, native.allocate), partial(in_context, native.free)

    def allocate(self, size: int, stream: Stream) -> int:
        if (start := self._memory[0](size, stream)) < 0:
            raise self.failure(-start, "cuMemAllocFromPoolAsync")
        return start

    def free(self, address: int, stream: Stream) -> None:
        self._memory[1](address, stream)  # a finaliser cannot raise, and a broken context fails the next call too

    def holds(self, address: int) -> bool:
        attribute = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        with suppress(DeviceError):
            return bool(self._call(cu.cuPointerGetAttribute, attribute, address) == self.ordinal)
        return False

    def copy(self, target: int, source: int, size: int, stream: Stream) -> None:
        self._call(cu.cuMemcpyDtoDAsync, target, source, size, stream)

    def upload(self, target: int, host: int, size: int, stream: Stream) -> None:
        self._call(cu.cuMemcpyHtoDAsync, target, host, size, stream)
        self.synchronize(stream)

    def download(self, host: int, source: int, size: int, stream: Stream) -> None:
        self._call(cu.cuMemcpyDtoHAsync, host, source, size, stream)
        self.synchronize(stream)

    def load(self, kernel: Kernel) -> int:
        code = binary(kernel, self.capability)
        return self._function(code.cubin, code.entry, kernel.dynamic_bytes)

    def assertion(self) -> int:
        return self._function(assertion.PTX + b"\0", assertion.ENTRY, 0)

    def _function(self, image: bytes, name: str, dynamic_bytes: int) -> int:
        if (key := (image, dynamic_bytes)) not in self._functions:
            with self._beside_capture():
                function = self._call(cu.cuModuleGetFunction, self._call(cu.cuModuleLoadData, image), name.encode())
                if dynamic_bytes:
                    most = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                    self._call(cu.cuFuncSetAttribute, function, most, dynamic_bytes)
            self._functions[key] = int(function)
        return self._functions[key]

    def is_capturing(self, stream: Stream) -> bool:
        with suppress(DeviceError):  # finalisers ask too, and a broken context fails the next call anyway
            return bool(self._call(cu.cuStreamIsCapturing, stream))
        return False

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

    @contextmanager
    def _beside_capture(self) -> Iterator[None]:
        """For what is done once and needs no replay. While a stream is captured, the driver may otherwise refuse it."""
        exchange = cu.cuThreadExchangeStreamCaptureMode
        usual = self._call(exchange, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            yield
        finally:
            self._call(exchange, usual)
